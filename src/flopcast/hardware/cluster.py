"""GPUs and the tiers of links between them: by default a fast domain (NVLink or its like), and NICs beyond it."""

import math

from msgspec import Struct, structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import GIB, divisors
from flopcast.hardware.catalogue import load_chip
from flopcast.hardware.chip import Chip
from flopcast.hardware.network import Tier, grid_columns, load_fabric, tiers_of, with_delays, with_hop
from flopcast.job.schema import System

RAIL_SWITCH_PORTS = 32  # the ports that face the nodes: half of a 64-port switch
_TWO_TIER_FIELDS = ("nvlink_domain", "scale_out", "scale_out_gbps_per_gpu", "nics_per_node", "oversubscription")
_PCIE_FIELDS = ("peer_access", "nvlink_bridges")
_ON_ETHERNET = {"tcp", "ethernet"}  # the same NICs serve both


class Cluster(Struct, frozen=True, kw_only=True):
    chip: Chip
    gpus: int
    gpus_per_node: int
    host_memory_bytes: float  # of one node
    tiers: tuple[Tier, ...]
    rails: bool  # NICs reach only their own counterparts in other nodes

    @property
    def domain(self) -> int:
        return int(min(self.tiers[0].gpus, self.gpus))


def load_cluster(
    system: System, gpus: int, notes: Notes, used_per_node: int | None = None, *, group_gpus: int | None = None
) -> tuple[Cluster, System]:
    """The cluster, and the `system` section with every default filled in.

    `group_gpus` is the size of the largest group that communicates, if that is less than `gpus`.
    """
    chip, gpu_field = load_chip(system.gpu, notes)
    if system.in_facility:
        from flopcast.job.facility import disclose

        disclose(system, chip.power_w, notes)
    if system.instance:
        from flopcast.hardware.instances import on_instance

        system = on_instance(structs.replace(system, gpu=gpu_field), gpus, notes)
    per_node = notes.default("system.gpus_per_node", system.gpus_per_node, chip.architecture.gpus_per_node)
    system = structs.replace(system, gpu=gpu_field, gpus=gpus, gpus_per_node=per_node)
    if used_per_node and (system.tiers or used_per_node > per_node):
        cause = "system.tiers says where the GPUs sit" if system.tiers else f"a node has only {per_node}"
        raise InputError(f"kernel.gpus_per_node_used: is {used_per_node}, but {cause}; change one of them.")
    group_gpus = group_gpus or gpus
    if system.tiers is None:
        chip = _on_pcie(chip, group_gpus, notes) if chip.lacks_links else chip
        tiers, system = _usual_tiers(system, chip, gpus, per_node, used_per_node or per_node, notes)
    elif given := [name for name in (*_TWO_TIER_FIELDS, *_PCIE_FIELDS) if getattr(system, name) is not None]:
        raise InputError(f"system.{given[0]}: system.tiers already describes the network; give one or the other.")
    else:
        tiers, specs = tiers_of(system.tiers, gpus, chip.architecture.link, notes)
        system, domain = structs.replace(system, tiers=specs), int(min(tiers[0].gpus, gpus))
        occupied = _occupied(domain, per_node, gpus, notes)
        tiers = [structs.replace(tier, gpus=tier.gpus / domain * occupied) for tier in tiers]
    if system.latency_ratio:
        tiers = [with_delays(tier, system.latency_ratio) for tier in tiers]
    # Whoever rents part of a node gets that part of its memory.
    usual_host_bytes = chip.host_memory_bytes * min(gpus, per_node)
    cluster = Cluster(
        chip=chip,
        gpus=gpus,
        gpus_per_node=per_node,
        host_memory_bytes=system.host_memory_gb * GIB if system.host_memory_gb else usual_host_bytes,
        tiers=tuple(tiers),
        rails=bool(system.rails),
    )
    if cluster.rails and gpus > 1 and tiers[0].gpus < min(2, per_node):
        raise InputError("system.rails: data changes rails inside a domain, but a domain has one GPU; turn them off.")
    if group_gpus > 1 and not tiers[0].fabric.is_measured:
        notes.warn(f"No timing covers collectives over {tiers[0].fabric.name}: its constants are guesses.")
    units_below = [1, *(tier.gpus for tier in tiers[:-1])]
    used = (tier for tier, below in zip(tiers, units_below, strict=True) if min(group_gpus, tier.gpus) > below)
    for caveat in dict.fromkeys(tier.fabric.caveat for tier in used if tier.fabric.caveat):
        notes.warn(caveat)
    return cluster, system


def _on_pcie(chip: Chip, gpus: int, notes: Notes) -> Chip:
    """The chip as a PCIe card, whatever link its architecture usually has."""
    if gpus > 1:
        rate = f"PCIe, {chip.scale_up_bytes_s / 1e9:g} GB/s"
        notes.assume("links in a node", rate, "scale_up_gb_s_per_direction gives faster ones")
    return chip if chip.is_pcie else structs.replace(chip, architecture=structs.replace(chip.architecture, link="pcie"))


def _usual_tiers(
    system: System, chip: Chip, gpus: int, per_node: int, used: int, notes: Notes
) -> tuple[list[Tier], System]:
    usual = chip.architecture
    # A domain is one node, unless the chip's own reaches past its usual node or stops short of it.
    usual_domain = per_node if chip.domain_size in (None, usual.gpus_per_node) else chip.domain_size or per_node
    domain = notes.default("system.nvlink_domain", system.nvlink_domain, usual_domain)
    name = notes.default("system.scale_out", system.scale_out, chip.nics.kind if chip.nics else "infiniband").lower()
    fabric = with_hop(load_fabric(name, "system.scale_out", between_domains=True), chip.scale_out_hop_s)
    if (gbps := system.scale_out_gbps_per_gpu) is None:
        nic_gbps = usual.scale_out_gbps_per_gpu
        if chip.nics and (chip.nics.kind == name or {chip.nics.kind, name} == _ON_ETHERNET):
            nic_gbps = chip.nics.gbps
            system = structs.replace(system, nics_per_node=system.nics_per_node or min(chip.nics.count, per_node))
        gbps = nic_gbps * (system.nics_per_node or per_node) / per_node
        notes.assume("system.scale_out_gbps_per_gpu", f"{gbps:g}")
    nics = system.nics_per_node or per_node
    if gpus > domain:
        layout = f"{'on' if system.rails else 'no'} rails, oversubscription {system.oversubscription or 1:g}"
        notes.assume("NICs", f"{nics} a node of {gbps * per_node / nics:g} Gb/s, {layout}")

    scale_up = Tier(
        gpus=max(1, _occupied(domain, per_node, gpus, notes) * used // per_node),
        bytes_s=chip.scale_up_bytes_s,
        fabric=with_hop(load_fabric(_link(system, chip, min(gpus, domain), notes), "system.gpu"), chip.scale_up_hop_s),
        dimensions=usual.torus_dimensions,
        peers=max(1, (chip.domain_size or usual.gpus_per_node) - 1),
        columns=grid_columns(domain, chip.grid_columns, "system.nvlink_domain") if chip.grid_columns else 1,
    )
    # GPUs that share a NIC share its rate, but a GPU whose neighbours are idle has it all.
    nic_bytes_s = gbps * 1e9 / 8 * per_node / nics * math.ceil(used * nics / per_node) / used
    bytes_s = min(nic_bytes_s, chip.host_link_bytes_s * fabric.host_link_share / fabric.efficiency)
    bytes_s /= math.hypot(1, bytes_s * used / fabric.node_bytes_s)
    row = Tier(gpus=scale_up.gpus * RAIL_SWITCH_PORTS, bytes_s=bytes_s, fabric=fabric, gpus_per_nic=max(1, used / nics))
    spine = structs.replace(row, gpus=math.inf, bytes_s=min(bytes_s, nic_bytes_s / (system.oversubscription or 1)))
    # On rails, a row of domains shares one switch for each NIC position, below the oversubscribed spine.
    rails = [row] if system.rails and system.oversubscription else []
    resolved = structs.replace(system, nvlink_domain=domain, scale_out=name, scale_out_gbps_per_gpu=float(gbps))
    bridges = _bridges(chip, scale_up) if system.nvlink_bridges else []
    return [*bridges, scale_up, *rails, spine], resolved


def _link(system: System, chip: Chip, gpus: int, notes: Notes) -> str:
    """The name of the fabric inside a domain."""
    usual = chip.architecture.link
    if chip.is_pcie and system.peer_access is not None:
        return "pcie-peer" if system.peer_access else "pcie-host"
    if chip.is_pcie and gpus > 1:
        usual_access = "false" if usual == "pcie-host" else "not known, so a rate between those with and without it"
        notes.assume("system.peer_access", usual_access)
        if chip.bridge and system.nvlink_bridges is None:
            notes.assume("system.nvlink_bridges", False)
    return usual


def _bridges(chip: Chip, pcie: Tier) -> list[Tier]:
    """The tier below PCIe, unless the job has one GPU on each node."""
    if chip.bridge is None:
        raise InputError(f"system.nvlink_bridges: no bridge is known for {chip.name}; leave it out.")
    gpus = math.gcd(chip.bridge.gpus, int(pcie.gpus))
    fabric = load_fabric("nvlink-bridge", "system.nvlink_bridges")
    return [Tier(gpus=gpus, bytes_s=chip.bridge.gb_s * 1e9, fabric=fabric)] if gpus > 1 else []


def _occupied(domain: int, per_node: int, gpus: int, notes: Notes) -> int:
    """Schedulers give a job the same share of each rack: 512 GPUs sit 64 to a domain of 72."""
    if gpus <= domain or domain <= per_node or gpus % domain == 0:
        return domain
    even = max((share for share in divisors(gpus) if share <= domain and share % per_node == 0), default=0)
    if 2 * even <= domain:
        return domain
    notes.assume("GPUs used in each domain", even, f"of {domain}, so that the job divides evenly")
    return even
