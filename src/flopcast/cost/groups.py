"""Where a group's ranks sit in the network, and so which links it gets.

Consecutive ranks fill one unit of a tier after another. Every GPU is in some such group, and all run at once, so a
group has the links of its own members and no more.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from msgspec import Struct

from flopcast.base.num import Array, Num, maximum, minimum, where
from flopcast.cost.routing import grid_traffic
from flopcast.hardware.cluster import Cluster
from flopcast.hardware.network import Fabric, Tier


class TierSpan(Struct, frozen=True):
    """A group at one tier of the network."""

    fabric: Fabric
    below: Num  # its members in each unit of the tier below
    units: Num  # how many of those units this tier joins for it
    used: Num  # 1 if the group spans several units, and so uses this tier; else 0
    gpu_bytes_s: Num  # the line rate of each member at this tier
    link_bytes_s: Num  # the line rate of the one link to a neighbour
    ring_hops: Num  # to pass once through all the units, a dimension at a time on a torus
    distance: Num  # links between two of the units, on average
    crowding: Num = 1.0  # how many times slower than `gpu_bytes_s` pieces go straight to their owners
    step_hops: Num = 1.0  # links between neighbours of a ring, on average

    @property
    def small_step_s(self) -> Num:
        return self.fabric.small_hop_s * self.step_hops

    @property
    def large_step_s(self) -> Num:
        return self.fabric.large_hop_s + self.fabric.small_hop_s * (self.step_hops - 1)


class Group(Struct, frozen=True, eq=False, dict=True):
    size: Num
    spans: tuple[TierSpan, ...]
    rails: bool
    queued_bytes: Num = 0.0  # what each step of a ring waits for at a NIC
    nic_s_per_byte: Num = 0.0

    @cached_property
    def routes(self) -> dict[Any, Any]:
        """Where cost/collectives.py keeps what it has worked out for this group, which holds for every size."""
        return {}

    @cached_property
    def leaves_domain(self) -> bool | Array:
        return self.spans[0].units < self.size


def together(cluster: Cluster, size: Num, stride: Num) -> Array:
    """How many of `size` ranks that lie `stride` apart share a domain. Where that varies, the fewest."""
    return _together(cluster.tiers[0], cluster.gpus, size, stride)


def _together(tier: Tier, gpus: int, size: Num, stride: Num) -> Array:
    members = np.asarray(size, np.int64)
    if gpus <= tier.gpus:
        return members
    room = np.maximum(1, int(tier.gpus) // np.asarray(stride, np.int64))
    # A group that reaches from end to end of the job is spread evenly. Any other may start anywhere in a unit.
    return np.where(members * stride >= gpus, members // -(-members // room), np.gcd(members, room))


def group_of(
    cluster: Cluster, size: Num, stride: Num, most_nics: float | None = None, *, in_training: bool = False
) -> Group:
    """The group of `size` ranks that lie `stride` apart. Its rings meet queues in training only."""
    build = _group if isinstance(size, np.ndarray) or isinstance(stride, np.ndarray) else _one_group
    return build(cluster.tiers, cluster.gpus, cluster.rails, size, stride, most_nics, in_training)


def _group(
    tiers: tuple[Tier, ...], gpus: int, rails: bool, size: Any, stride: Any, most_nics: float | None, in_training: bool
) -> Group:
    spans: list[TierSpan] = []
    below: Num = 1.0
    queued_bytes: Num = 0.0
    nic_s_per_byte: Num = 0.0
    units_below = 1.0
    for index, tier in enumerate(tiers):
        members = maximum(below, 1.0 * _together(tier, gpus, size, stride))
        share = minimum(1.0, most_nics / below) if most_nics and index else 1.0
        all_units = min(tier.gpus, gpus) / units_below
        if tier.fabric.topology == "grid":
            spans.append(_grid_span(tier, below, members / below, share, all_units, stride / units_below))
        else:
            spans.append(_span(tier, below, members / below, share, all_units))
        if in_training and tier.fabric.queued_bytes:
            used = spans[-1].used
            queued_bytes = maximum(queued_bytes, used * tier.fabric.queued_bytes)
            nic_s_per_byte = maximum(
                nic_s_per_byte, used / min(tier.bytes_s * tier.gpus_per_nic, tier.fabric.nic_bytes_s)
            )
        below, units_below = members, tier.gpus
        if gpus <= tier.gpus:
            break
    return Group(size * 1.0, tuple(spans), rails, queued_bytes, nic_s_per_byte)


_one_group: Callable[..., Group] = lru_cache(maxsize=1024)(_group)


def _span(tier: Tier, below: Num, units: Num, share: Num, all_units: float) -> TierSpan:
    used, rate = where(units > 1, 1.0, 0.0), tier.bytes_s * share
    match tier.fabric.topology:
        case "switch":
            return TierSpan(tier.fabric, below, units, used, rate, rate, units - 1, 1.0)
        case "mesh":  # only the links to fellow members carry the group's messages
            link = rate / tier.peers
            return TierSpan(
                tier.fabric, below, units, used, link * np.clip(units - 1, 1, tier.peers), link, units - 1, 1.0
            )
    # The axes of a job share out a torus's dimensions. Each dimension is a ring that runs both ways.
    most = tier.dimensions if tier.fabric.topology == "torus" else 1
    dimensions = maximum(1.0, np.log2(units) * min(1.0, most / max(1.0, np.log2(all_units))))
    side = units ** (1 / dimensions)
    distance = maximum(1.0, dimensions * side / 4)
    return TierSpan(
        tier.fabric, below, units, used, 2 * dimensions * rate, rate, dimensions * (side - 1), distance, distance
    )


def _grid_span(tier: Tier, below: Num, units: Num, share: Num, all_units: float, stride: Num) -> TierSpan:
    """Every group of the axis is routed at once, and the busiest link sets the rate of them all."""
    loads, rate = grid_traffic(math.ceil(all_units), tier.columns, units, stride), tier.bytes_s * share
    rates, hops = (rate / loads.ring, rate / loads.chain), (units - 1) * loads.step_hops
    used, crowding = where(units > 1, 1.0, 0.0), loads.all_to_all / loads.ring
    return TierSpan(tier.fabric, below, units, used, *rates, hops, loads.distance, crowding, loads.step_hops)
