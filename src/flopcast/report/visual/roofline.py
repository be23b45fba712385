"""A roofline, for the kernels of a training step, of one operation or of a traced program."""

from collections.abc import Sequence
from typing import NamedTuple

from flopcast.hardware.chip import Chip
from flopcast.report.text import duration, figure
from flopcast.report.visual.chart import Chart
from flopcast.report.visual.plane import Dot, Plane, logarithmic

KINDS = {"matrix products": "blue", "attention": "violet", "other kernels": "teal"}
_MOST_DOTS, _MOST_LABELS = 300, 16


class Op(NamedTuple):
    name: str
    kind: str  # one of KINDS
    time_s: float
    flops: float
    hbm_bytes: float


def roofline(ops: Sequence[Op], chip: Chip, note: str = "") -> Chart | None:
    counted = sorted((op for op in ops if op.flops and op.hbm_bytes and op.time_s), key=lambda op: -op.time_s)
    if not (shown := counted[:_MOST_DOTS]):
        return None
    total_s, memory_tb_s, dots, named = sum(op.time_s for op in ops), chip.memory_bytes_s / 1e12, [], set[str]()
    for op in shown:
        x, y, share = op.flops / op.hbm_bytes, op.flops / op.time_s / 1e12, op.time_s / total_s
        tip = f"{op.name}: {duration(op.time_s)} ({share:.1%}), {figure(y)} TFLOP/s, {figure(x)} FLOPs a byte"
        label = op.name if len(named) < _MOST_LABELS and op.name not in named else ""
        named.add(op.name)
        dots.append(Dot(x, y, tip, op.kind, label, 36 + 420 * (op.time_s / shown[0].time_s)))
    peaks = _peaks_tflops(chip, max(dot.y for dot in dots))
    ridge = max(peaks.values()) / memory_tb_s
    x_axis = logarithmic("FLOPs for each byte to or from HBM", [*(dot.x for dot in dots), ridge / 20, ridge * 8])
    heights = [*(dot.y for dot in dots), x_axis.low * memory_tb_s, 1.3 * max(peaks.values())]
    plane = Plane(x_axis, logarithmic("TFLOP/s reached", heights), KINDS, wide=True, height=300)
    for unit, peak in peaks.items():
        corners = [(x_axis.low, x_axis.low * memory_tb_s), (peak / memory_tb_s, peak), (x_axis.high, peak)]
        plane.line([Dot(*each) for each in corners], color="muted", strokeWidth=1.5)
        name = {
            "type": "text",
            "color": "muted",
            "align": "right",
            "dy": -9,
            "text": f"{unit} peak {figure(peak)} TFLOP/s",
        }
        plane.add(name, [{"x": x_axis.high, "y": peak}])
    slope = {"type": "text", "color": "muted", "align": "right", "dy": -9, "text": f"HBM {figure(memory_tb_s)} TB/s"}
    plane.add(slope, [{"x": ridge / 10, "y": ridge / 10 * memory_tb_s}])
    plane.dots(dots, opacity=0.85)
    absent = 1 - sum(op.time_s for op in shown) / total_s
    left_out = f" Kernels with no FLOP count, or too small to draw, take {absent:.1%} of the time." * (absent > 5e-4)
    note = f"Under the slope, memory limits a kernel; under the flat, arithmetic. Area shows time.{left_out} {note}"
    return Chart("Roofline", note.strip(), plane.spec())


def _peaks_tflops(chip: Chip, highest: float) -> dict[str, float]:
    """The 16-bit peak, and that of a narrower format if a kernel passes it."""
    peaks = {unit: rate / 1e12 for unit, rate in chip.peak_flops_s.items()}
    above = min((unit for unit in peaks if peaks[unit] >= highest), key=peaks.__getitem__, default=chip.half_unit)
    return {
        unit: peaks[unit] for unit in (chip.half_unit, above if highest > peaks[chip.half_unit] else chip.half_unit)
    }
