"""GPUs joined by two tiers of links: a fast domain (NVLink or its like), and a NIC per GPU beyond it."""

from msgspec import Struct, structs

from flopcast.bundled import bundled, entry
from flopcast.errors import unknown
from flopcast.hardware.catalogue import load_chip
from flopcast.hardware.chip import Chip
from flopcast.job.schema import System
from flopcast.notes import Notes
from flopcast.num import divisors


class Link(Struct, frozen=True):
    bytes_s: float  # what a large collective gets, per GPU and direction
    hop_s: float


class Cluster(Struct, frozen=True, kw_only=True):
    chip: Chip
    gpus: int
    domain: int  # the job's GPUs in each fast domain
    mesh_peers: int | None  # set where the fast links go from GPU to GPU, with no switch
    scale_up: Link
    scale_out: Link


def load_cluster(system: System, gpus: int, notes: Notes) -> tuple[Cluster, System]:
    """The cluster, and the `system` section with every default filled in."""
    chip, gpu_field = load_chip(system.gpu, notes)
    usual = chip.architecture
    per_node = notes.default("system.gpus_per_node", system.gpus_per_node, usual.gpus_per_node)
    # A domain is one node, unless the chip's own reaches past its usual node or stops short of it.
    same_as_node = chip.domain_size in (None, usual.gpus_per_node)
    domain = notes.default(
        "system.nvlink_domain", system.nvlink_domain, per_node if same_as_node else chip.domain_size or per_node
    )
    fabric_name = notes.default("system.scale_out", system.scale_out, "infiniband").lower()
    gbps = notes.default(
        "system.scale_out_gbps_per_gpu", system.scale_out_gbps_per_gpu, int(usual.scale_out_gbps_per_gpu)
    )
    fabrics = bundled("hardware/fabrics.toml")
    if fabric_name not in fabrics:
        raise unknown("system.scale_out", "network", fabric_name, fabrics)
    fabric = entry(fabrics, fabric_name)

    rings = 1
    if usual.link_topology == "torus":
        rings = 2  # the catalogue gives one link, and a ring runs both ways
        notes.warn(f"{chip.name}'s torus is priced as one two-way ring per group, which understates its links.")
    cluster = Cluster(
        chip=chip,
        gpus=gpus,
        domain=_occupied(domain, per_node, gpus, notes),
        mesh_peers=max(1, (chip.domain_size or usual.gpus_per_node) - 1) if usual.link_topology == "mesh" else None,
        scale_up=Link(rings * chip.scale_up_bytes_s * usual.link_efficiency, usual.link_hop_s),
        scale_out=Link(gbps * 1e9 / 8 * fabric["efficiency"], fabric["hop_s"]),
    )
    resolved = structs.replace(
        system,
        gpu=gpu_field,
        gpus=gpus,
        gpus_per_node=per_node,
        nvlink_domain=domain,
        scale_out=fabric_name,
        scale_out_gbps_per_gpu=float(gbps),
    )
    return cluster, resolved


def _occupied(domain: int, per_node: int, gpus: int, notes: Notes) -> int:
    """Schedulers give a job the same share of each rack: 512 GPUs sit 64 to a domain of 72."""
    if gpus <= domain or domain <= per_node or gpus % domain == 0:
        return domain
    even = max(share for share in divisors(gpus) if share <= domain)
    if 2 * even <= domain:
        return domain
    notes.assume("GPUs used in each domain", even, f"of {domain}, so that the job divides evenly")
    return even
