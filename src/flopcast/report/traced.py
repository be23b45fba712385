"""A priced trace, as text and as a page with charts."""

from collections.abc import Sequence

from flopcast.base.num import GIB
from flopcast.report.kernel import BOUNDS, bound_group, bound_text
from flopcast.report.text import (
    assumed_text,
    byte_size,
    counted,
    detail,
    duration,
    figure,
    joined,
    listing,
    paragraph,
    printable,
    table,
)
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import LIKELY_MEANS, Figure, Page, likely, optional_figure, tables_of
from flopcast.report.visual.roofline import RoofOp, Roofs, roofline
from flopcast.workloads.traced.result import TracePrediction, TraceRow

NAME_WIDTH = 27
_SHORT_BOUNDS = {"shared memory": "shared"}
_MOST_BARS = 12


def trace_text(result: TracePrediction, top: int = 12) -> str:
    where = result.gpu_name if result.gpus == 1 else f"each of {result.gpus:,} {result.gpu_name}"
    mode, other = ("compiled", "eager") if result.compiled else ("eager", "compiled")
    other_s = result.eager_time_s if result.compiled else result.compiled_time_s
    verdict = "fits" if result.fits else "does not fit"
    parts = [f"{name.replace('_', ' ')} {duration(time_s)}" for name, time_s in result.breakdown_s.items()]
    facts = {
        "Time": f"{duration(result.time_s)} {mode} ({likely(*result.time_range_s)}), {duration(other_s)} {other}",
        "Limit": result.bound,
        "Work": f"{_flops(result.flops)}FLOP, {_flops(result.matmul_flops)}FLOP of it in GEMMs and attention",
        "Traffic": f"{byte_size(result.hbm_bytes)} to and from memory",
        "Memory": f"{byte_size(result.peak_memory_bytes)} at the peak, which {verdict}",
        "Links": ", ".join(f"{axis} {byte_size(size)}" for axis, size in result.link_bytes.items()),
        "Unpriced": ", ".join(result.unpriced),
    }
    lines = [paragraph(text, label, 9) for label, text in facts.items() if text]
    lines.insert(2, listing(parts, ", ", "Spent", 9))
    ops = _table("Op", result.by_op, top)
    return joined(
        paragraph(f"{result.name} on {where}"),
        "\n".join(lines),
        joined(_table("Scope", result.by_scope, top), detail(ops)) if len(result.by_scope) > 1 else ops,
        assumed_text(result.assumed),
    )


def _table(title: str, rows: list[TraceRow], top: int) -> str:
    cells = [
        (
            _shortened(printable(row.name), keeps_end=title == "Scope"),
            f"{row.calls:,.0f}",
            _flops(row.flops).strip(),
            byte_size(row.hbm_bytes),
            figure(row.intensity) if row.intensity >= 1 else f"{row.intensity:.2f}",
            duration(row.time_s),
            _SHORT_BOUNDS.get(row.bound, row.bound),
        )
        for row in rows[:top]
    ]
    if rest := rows[top:]:
        cells.append((f"{len(rest)} more", "", "", "", "", duration(sum(row.time_s for row in rest)), ""))
    return table([(title, "Calls", "FLOPs", "Bytes", "FLOP/B", "Time", "Limit"), *cells], "<>>>>><") if rows else ""


def _shortened(name: str, *, keeps_end: bool) -> str:
    if len(name) <= NAME_WIDTH:
        return name
    return f"..{name[2 - NAME_WIDTH :]}" if keeps_end else f"{name[: NAME_WIDTH - 2]}.."


def _flops(count: float) -> str:
    prefixes = (("E", 1e18), ("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))
    prefix, scale = next((unit for unit in prefixes if float(f"{count:.3g}") >= unit[1]), ("", 1.0))
    return f"{figure(count / scale)} {prefix}"


def trace_page(result: TracePrediction) -> Page:
    modes = f"It takes {duration(result.eager_time_s)} run eagerly, and {duration(result.compiled_time_s)} compiled."
    if result.unpriced:
        modes += f" That leaves out {counted(len(result.unpriced), 'kind')} of op without a rule."
    rate = result.flops / result.time_s if result.time_s else 0.0
    each_gpu = ". Every figure is for one GPU" if result.gpus > 1 else ""
    links = [
        Figure("Communication", byte_size(size), f"over the {axis} axis") for axis, size in result.link_bytes.items()
    ]
    return Page(
        kind="Traced program",
        title=f"{result.name} on {f'{result.gpus:,} × ' if result.gpus > 1 else ''}{result.gpu_name}",
        subtitle=f"The charts and tables show it {'compiled' if result.compiled else 'run eagerly'}{each_gpu}",
        verdict=modes if result.fits else f"It does not fit in memory. {modes}",
        is_bad=not result.fits,
        figures=[
            Figure("Time", duration(result.time_s), likely(*result.time_range_s)),
            Figure("TFLOP/s", figure(rate / 1e12), f"{_flops(result.flops)}FLOP in all"),
            Figure("Memory traffic", byte_size(result.hbm_bytes)),
            Figure("Peak memory", f"{figure(result.peak_memory_bytes / GIB)} GiB"),
            *links[:2],
        ],
        trust=LIKELY_MEANS,
        limit=bound_text(result.bound),
        tables=[
            *tables_of("By op", _rows("op", result.by_op, result.time_s)),
            *tables_of("By scope", _rows("scope", result.by_scope, result.time_s)),
            *tables_of("Ops without a rule", [{"op": name} for name in result.unpriced]),
        ],
        assumed=result.assumed,
        warnings=result.warnings,
    )


def _rows(key: str, rows: Sequence[TraceRow], total_s: float) -> list[dict[str, str]]:
    return [
        {key: row.name, "calls": f"{row.calls:,.0f}"}
        | {"time": duration(row.time_s), "share": f"{row.time_s / (total_s or 1):.1%}"}
        | {
            "GFLOP": optional_figure(row.flops / 1e9 or None),
            "bytes": byte_size(row.hbm_bytes) if row.hbm_bytes else "",
        }
        | {"FLOPs a byte": optional_figure(row.intensity or None), "limit": row.bound}
        for row in rows
    ]


def trace_plots(result: TracePrediction) -> list[Plot]:
    # Scopes place each layer on the roofline; a program without any has only its kinds of op.
    rows = max(result.by_scope, result.by_op, key=len)
    ops = [RoofOp(row.name, bound_group(row.bound), row.time_s, row.flops, row.hbm_bytes) for row in rows]
    return [
        Plot("scopes", lambda: _longest("scopes", result.by_scope, result.time_s)),
        Plot("ops", lambda: _longest("ops", result.by_op, result.time_s)),
        Plot("roofline", lambda: roofline(ops, Roofs({"": result.peak_flops_s}, result.memory_bytes_s), BOUNDS)),
    ]


def _longest(what: str, rows: Sequence[TraceRow], total_s: float) -> Chart | None:
    shown = [
        Bar(row.name, row.time_s, f"{duration(row.time_s)} · {row.time_s / total_s:.0%}", bound_group(row.bound))
        for row in rows[:_MOST_BARS]
        if row.time_s
    ]
    return bar_chart(f"The longest {what}", "Coloured by what limits each.", shown, BOUNDS) if len(shown) > 1 else None
