"""How long a collective takes, given where its group's ranks sit.

Ranks are numbered with tp innermost, then cp, dp and pp, as in Megatron, torchtitan and nanotron. Consecutive
ranks fill one fast domain after another.
"""

import numpy as np
from msgspec import Struct

from flopcast.hardware.cluster import Cluster
from flopcast.lower.placement import CollectiveKind
from flopcast.num import Array, Num, maximum, minimum, smooth_max


class Group(Struct, frozen=True):
    size: Num
    together: Num  # members in each fast domain that the group touches
    inside_bytes_s: Num
    ring_bytes_s: Num
    hop_s: Num  # a ring advances at the pace of its slowest link


def together(cluster: Cluster, size: Num, stride: Num) -> Array:
    """How many of `size` ranks that lie `stride` apart share a domain. Where that varies, the fewest."""
    members, room = np.asarray(size, np.int64), np.maximum(1, cluster.domain // np.asarray(stride, np.int64))
    return members if cluster.gpus <= cluster.domain else np.gcd(members, room)


def group_of(cluster: Cluster, size: Num, stride: Num, most_nics: int | None = None) -> Group:
    """The group of `size` ranks that lie `stride` apart."""
    local = together(cluster, size, stride) * 1.0
    crosses = local < size
    inside_bytes_s: Num = cluster.scale_up.bytes_s
    if cluster.mesh_peers:  # only the links to fellow members carry the group's traffic
        inside_bytes_s = inside_bytes_s * np.clip((local - 1) / cluster.mesh_peers, 1 / cluster.mesh_peers, 1)
    # A group runs one ring through the NIC of each member in the domain.
    nics_bytes_s = minimum(local, most_nics or np.inf) * cluster.scale_out.bytes_s
    ring_bytes_s = minimum(np.where(crosses, nics_bytes_s, np.inf), np.where(local > 1, inside_bytes_s, np.inf))
    hop_s = np.where(crosses, cluster.scale_out.hop_s, cluster.scale_up.hop_s)[()]
    return Group(size * 1.0, local, inside_bytes_s, ring_bytes_s, hop_s)


def collective_s(cluster: Cluster, kind: CollectiveKind, size_bytes: Num, group: Group) -> Num:
    """`size_bytes` is the whole buffer, as in nccl-tests. A group of one, or an empty buffer, costs nothing."""
    n, local, architecture = group.size, group.together, cluster.chip.architecture
    transfer_s, hops = size_bytes * (n - 1) / n / group.ring_bytes_s, n - 1
    if kind == "all_to_all":
        inside_s = size_bytes * (local - 1) / n / group.inside_bytes_s
        transfer_s, hops = maximum(inside_s, size_bytes * (n - local) / n / cluster.scale_out.bytes_s), 1.0
    elif kind == "all_reduce":
        # Across domains NCCL switches to a tree, whose depth grows only with the logarithm of their number.
        transfer_s, hops = 2 * transfer_s, 2 * minimum(hops, local - 1 + 2 * np.log2(n / local))
    # NCCL's protocol for small messages gets half the bandwidth. The one for large messages is slow to start.
    transfer_s = transfer_s + minimum(transfer_s, architecture.large_message_start_s)
    # Several slices are under way at once, so one's delay passes while another is sent.
    time_s = architecture.collective_floor_s + smooth_max(transfer_s, hops * group.hop_s)
    return time_s * (n > 1) * (size_bytes > 0)


def send_s(cluster: Cluster, size_bytes: Num, group: Group) -> Num:
    """A message between neighbours in a group, over the slowest link that any pair of them has."""
    crosses = group.together < group.size
    inside_bytes_s = cluster.scale_up.bytes_s / (cluster.mesh_peers or 1)
    bytes_s = np.where(crosses, cluster.scale_out.bytes_s, inside_bytes_s)
    return (cluster.chip.architecture.collective_floor_s + group.hop_s + size_bytes / bytes_s) * (group.size > 1)
