"""A roofline, for the kernels of a training step, of one operation or of a traced program."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flopcast.hardware.chip import Chip
from flopcast.precision.recipe import load_recipe, recipe_names
from flopcast.report.text import duration, figure
from flopcast.report.visual.chart import Chart
from flopcast.report.visual.plane import Dot, Plane, logarithmic

KINDS = {"GEMMs": "blue", "attention": "violet", "other kernels": "teal"}
_MOST_DOTS, _MOST_LABELS = 300, 16


class RoofOp(NamedTuple):
    name: str
    kind: str  # sets its colour
    time_s: float
    flops: float
    hbm_bytes: float


class Roofs(NamedTuple):
    peaks_flops_s: Mapping[str, float]  # by name
    memory_bytes_s: float


def roofs_of(chip: Chip, number_format: str | None) -> Roofs:
    """The 16-bit peak, and that of the units which multiply in this recipe or type."""
    unit = load_recipe(number_format).unit if number_format in recipe_names() else number_format
    peaks = {name: chip.peak_flops_s[name] for name in (chip.half_unit, unit) if name in chip.peak_flops_s}
    return Roofs(
        {name: rate for name, rate in peaks.items() if name == chip.half_unit or rate != peaks[chip.half_unit]},
        chip.memory_bytes_s,
    )


def roofline(ops: Sequence[RoofOp], roofs: Roofs, colours: Mapping[str, str] = KINDS) -> Chart | None:
    counted = sorted((op for op in ops if op.flops and op.hbm_bytes and op.time_s), key=lambda op: -op.time_s)
    if not (shown := counted[:_MOST_DOTS]):
        return None
    total_s, memory_tb_s, dots = sum(op.time_s for op in ops), roofs.memory_bytes_s / 1e12, []
    for rank, op in enumerate(shown):
        x, y, share = op.flops / op.hbm_bytes, op.flops / op.time_s / 1e12, op.time_s / total_s
        tip = f"{op.name}: {duration(op.time_s)} ({share:.1%}), {figure(y)} TFLOP/s, {figure(x)} FLOPs a byte"
        label = op.name if rank < _MOST_LABELS else ""
        dots.append(Dot(x, y, tip, op.kind, label, 50 + 350 * op.time_s / shown[0].time_s))
    peaks = {unit: rate / 1e12 for unit, rate in roofs.peaks_flops_s.items()}
    ridge = max(peaks.values()) / memory_tb_s
    x_axis = logarithmic("FLOPs for each byte to or from memory", [*(dot.x for dot in dots), ridge / 40, ridge * 16])
    heights = [*(dot.y for dot in dots), x_axis.low * memory_tb_s, 1.8 * max(peaks.values())]
    plane = Plane(x_axis, logarithmic("TFLOP/s reached", heights), colours, wide=True, height=320)
    for unit, peak in peaks.items():
        corners = [(x_axis.low, x_axis.low * memory_tb_s), (peak / memory_tb_s, peak), (x_axis.high, peak)]
        plane.line([Dot(*corner) for corner in corners], color="muted", strokeWidth=1.5)
        name = f"{unit} peak {figure(peak)} TFLOP/s".strip()
        plane.text(name, peak / memory_tb_s, peak)
    plane.text(f"memory {figure(memory_tb_s)} TB/s", ridge / 10, ridge / 10 * memory_tb_s)
    plane.dots(dots, opacity=0.85)
    absent = 1 - sum(op.time_s for op in shown) / total_s
    note = "Under the slope, memory limits an op; under the flat, arithmetic. Larger dots take more time."
    note += f" Ops that are not drawn, such as those that only move data, take {absent:.1%}." if absent > 5e-4 else ""
    return plane.chart("Roofline", note)
