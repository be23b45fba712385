"""What a derived chip brings to a job beside a datasheet's figures: its own power draw, and its links."""

import math
from typing import Any

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.hardware.architecture import Architecture
from flopcast.hardware.chip import Chip
from flopcast.hardware.network import load_fabric
from flopcast.hardware.silicon.derive import Derived
from flopcast.hardware.silicon.records import Part

GRID_LINK = "die-to-die"
# A large 16-bit GEMM in tiles of 128 x 256, as in cost/gemm.py: L2 sends both sides, and L1 the longer one twice.
_TILE_BYTES_PER_FLOP = {"l2": (128 + 256) / (128 * 256), "l1": (128 + 2 * 256) / (128 * 256)}
# About the switching power of the catalogue's A100 and H100 at the full clock, over what their budgets leave for it.
USUAL_LOAD_POWER_RATIO = 2.0
_LEAST_OVERDRAW = 1.05  # where the limit does not bind, the clock's slope is taken this near to the operating point


def completed(chip: Chip, derived: Derived, notes: Notes) -> Chip:
    """`chip` has the design's datasheet figures, and the constants of its architecture."""
    allowances, parts = derived.allowances, derived.design.parts
    for name in ("core", "hbm", "scale_up", "scale_out"):
        if name in allowances and (given := allowances[name].given).get("utilization", 1) < 1:
            notes.warn(f"{given.prefix}utilization lowers the peak, and measured efficiencies apply on top of that.")
    if (array := allowances["core"].given.get("array")) and "registers" in parts:
        chip = _with_architecture(chip, {"matrix_unit": tuple(array)})
    elif array:  # the usual registers keep pace with the usual array only
        notes.warn(f"{allowances['core'].given.prefix}array has no effect: the chip has no `registers` part.")
    if links := allowances.get("scale_up"):
        grid, field = links.given.get("grid"), f"{links.given.prefix}link"
        link = notes.default(field, links.given.get("link"), GRID_LINK if grid else chip.architecture.link).lower()
        topology = load_fabric(link, field, between_domains=False).topology
        if (topology == "grid") != bool(grid) or topology == "torus":
            suits = GRID_LINK if grid else "one with a switch, such as nvlink-4"
            raise InputError(f"{field}: {link} forms a {topology}, which does not suit this chip; choose {suits}.")
        chip = _with_architecture(chip, {"link": link} | ({"gpus_per_node": grid[0] * grid[1]} if grid else {}))
        chip = structs.replace(chip, grid_columns=grid and grid[1], scale_up_hop_s=links.given.get("latency"))
    if links := allowances.get("scale_out"):
        chip = _with_architecture(chip, {"scale_out_gbps_per_gpu": 8 * (parts["scale_out"].bytes_s or 0) / 1e9})
        chip = structs.replace(chip, scale_out_hop_s=links.given.get("latency"))
    if _switching_w(parts["core"]) and _switching_w(derived.design.memory):
        chip = _with_own_power(chip, derived, notes)
    else:
        notes.assume("power", f"drawn as on {chip.architecture.name} chips", "that of the core or of HBM is not known")
    notes.assume("kernels", f"as efficient as {chip.architecture.name}'s")
    return chip


def _with_own_power(chip: Chip, derived: Derived, notes: Notes) -> Chip:
    """cost/energy.py and cost/device.py count power as shares of what GEMMs draw at the full clock."""
    parts, core = derived.design.parts, derived.design.parts["core"]
    assert core.flops_s and chip.power_w
    if unknown := [name for name in (*_TILE_BYTES_PER_FLOP, "registers") if not _switching_w(parts.get(name))]:
        notes.assume(f"the power of {', '.join(unknown)}", "within the core's")
    idle_w = sum(part.leakage_w for part in parts.values())
    on_chip_j = sum(size * _byte_j(parts.get(name)) for name, size in _bytes_per_flop(chip.architecture).items())
    ratio = _load_power_ratio(derived, notes)
    gemm_w = idle_w + ratio * (_switching_w(core) + on_chip_j * core.flops_s)
    byte_j = _byte_j(parts.get("hbm")) + _byte_j(parts.get("l2")) + derived.design.dies.j_per_byte
    memory_w = ratio * byte_j * derived.design.gpu["memory_gb_s"] * 1e9
    shares = {
        "w_per_tflops": gemm_w / (core.flops_s / 1e12),
        "hbm_power_share": memory_w / gemm_w,
        "idle_power_share": idle_w / gemm_w,
        # A step's communication is not told apart by link, so the kind that draws more stands for both.
        "link_power_share": max(_switching_w(parts.get(name)) for name in ("scale_up", "scale_out")) / gemm_w,
        "hot_power_ratio": 1.0,  # budgets are of sustained power
    }
    chip = structs.replace(_with_architecture(chip, shares), tdp_w=gemm_w)
    if (curve := derived.allowances["core"].curve) is None or core.voltage_v is None:
        return chip
    overdraw = max(_LEAST_OVERDRAW, shares["w_per_tflops"] / chip.limit_w_per_tflops)
    full = curve.at_voltage(core.voltage_v)
    slowdown = full.clock / curve.at_power(full.power / overdraw).clock
    return structs.replace(chip, clock_exponent=math.log(slowdown) / math.log(overdraw))


def _load_power_ratio(derived: Derived, notes: Notes) -> float:
    """A file with a limit apart from its budget has already said what the chip draws under load."""
    if (given := derived.whole.get("load_power_ratio")) or "power_w" in derived.design.chip:
        return float(given or 1.0)
    why = "as real GPUs switch more than their budgets under load, and throttle; 1 keeps the parts' own figures"
    return notes.default(f"{derived.whole.prefix}load_power_ratio", None, USUAL_LOAD_POWER_RATIO, why)


def _bytes_per_flop(architecture: Architecture) -> dict[str, float]:
    """An x by y array streams 2y / x elements for each 2y - 1 FLOPs."""
    x, y = architecture.matrix_unit
    return _TILE_BYTES_PER_FLOP | {"registers": 2 * (2 * y / x) / (2 * y - 1)}


def _switching_w(part: Part | None) -> float:
    """The part's power at its full rate, without leakage."""
    return max(0.0, (part.power_w.taken or 0.0) - part.leakage_w) if part and part.power_w else 0.0


def _byte_j(part: Part | None) -> float:
    return _switching_w(part) / part.bytes_s if part and part.bytes_s else 0.0


def _with_architecture(chip: Chip, constants: dict[str, Any]) -> Chip:
    return structs.replace(chip, architecture=structs.replace(chip.architecture, **constants))
