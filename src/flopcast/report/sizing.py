"""The sizes that fit, and strong scaling, as text and as pages with charts."""

from collections.abc import Sequence
from typing import get_args

from msgspec import structs

from flopcast.base.num import DAY_S
from flopcast.report.figures import RANGES_KEY
from flopcast.report.text import (
    assumed_text,
    detail,
    duration,
    figure,
    joined,
    keyed_table,
    listing,
    long_duration,
    merged_warnings,
    paragraph,
    short,
    stacked,
)
from flopcast.report.training import (
    LAYOUT_WORDS,
    heading,
    heading_lines,
    layout_cells,
    limit_text,
    prediction_text,
    run_unit,
)
from flopcast.report.training_page import layout_rows, prediction_page, prediction_plots, throughput_spec
from flopcast.report.visual.bars import Bar, bar_chart, thinned
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import (
    LIKELY_MEANS,
    Figure,
    Page,
    dollars,
    likely,
    optional_figure,
    price_text,
    sentence,
    tables_of,
    times,
)
from flopcast.report.visual.plane import ChartAxis, Dot, Plane, linear, logarithmic
from flopcast.studies.sizing import Scaling, ScalingPoint, Sizing
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.variants import Outcome

# For each field: the answer, and what is said when there is none.
_VERDICTS = {
    "system.gpus": ("Fewest GPUs that fit: {:,}", "No count of GPUs that was tried fits."),
    "train.global_batch": (
        "Largest batch without gradient accumulation: {:,} sequences",
        "Not even one sequence a step fits. `flopcast train` lists changes that help.",
    ),
    "train.seq_len": (
        "Longest sequence that fits: {:,} tokens",
        "Not even the shortest sequence fits. `flopcast train` lists changes that help.",
    ),
}
_NAMES = {"system.gpus": "GPUs", "train.global_batch": "Sequences a step", "train.seq_len": "Tokens a sequence"}
_OUTCOMES = {"fits": "blue", "tight": "teal", "too slow": "amber", "out of memory": "red", "no layout": "grey"}


def sizing_text(sizing: Sizing) -> str:
    tried = [f"Tried for {sizing.field} ({sizing.seconds:.1f} s)"]
    for outcome in get_args(Outcome):
        if values := [str(trial.value) for trial in sizing.tried if trial.outcome == outcome]:
            tried.append(listing(values, ", ", f"  {outcome}", 17))
    tried += [detail(paragraph(note, "  -", 4)) for note in sizing.assumed]
    title = "Plan" if sizing.best else "Closest"
    return prediction_text(_shown(sizing), title, paragraph(_verdict(sizing)), stacked(*tried))


def _verdict(sizing: Sizing) -> str:
    answer, none = _VERDICTS[sizing.field]
    if sizing.value is None and sizing.closest and sizing.closest.fits and not sizing.closest.is_safe:
        return "Nothing that was tried keeps the memory margin. The closest is tight; --headroom 0 accepts such plans."
    if (deadline := sizing.deadline_days) is not None:
        unit, per_day = run_unit(deadline)
        allowed = f"{deadline * per_day:g} {unit}"
        answer = f"Fewest GPUs that finish in {allowed}: {{:,}}"
        if (nearest := sizing.closest) and nearest.fits:
            reached = f"{long_duration((nearest.days or 0) * DAY_S)}, on {nearest.job.system.gpus:,} GPUs"
            way_out = "A larger batch, a faster GPU or a higher --max-gpus may help."
            none = f"No count of GPUs that was tried finishes in {allowed}. The best is {reached}. {way_out}"
    return none if sizing.value is None else answer.format(sizing.value)


def scaling_text(scaling: Scaling) -> str:
    results = [point.best for point in scaling.points if point.best]
    failures = "\n".join(
        paragraph(f"{point.gpus:,} GPUs: {point.reason or point.outcome}") for point in scaling.points if not point.best
    )
    if not results:
        verdict = "Nothing fits. `flopcast fewest-gpus` finds a count that does."
        return joined(verdict, failures, assumed_text(scaling.assumed))
    first, last = (f"{result.job.system.gpus:,}" for result in (results[0], results[-1]))
    plans = [{"GPUs": f"{result.job.system.gpus:,}"} | layout_cells(result) for result in results]
    is_superlinear = any(round(point.efficiency or 0, 2) > 1 for point in scaling.points)
    remark = f"Efficiency passes 100% where {first} GPUs are held back, as by a lack of memory."
    return joined(
        heading(results[0], first if first == last else f"{first} to {last}"),
        f"Strong scaling, against {first} GPUs (searched in {scaling.seconds:.1f} s)\n{_speeds(scaling.points)}",
        paragraph(remark) if is_superlinear else "",
        "The best layout at each count\n" + keyed_table(plans, *LAYOUT_WORDS),
        failures,
        assumed_text(_assumed(scaling)),
    )


def _assumed(scaling: Scaling) -> list[str]:
    """Without the notes on plans, since each count has a split of the layers of its own."""
    notes = (note for point in scaling.points if point.best for note in point.best.assumed)
    return [*scaling.assumed, *dict.fromkeys(note for note in notes if not note.startswith("plan."))]


def _speeds(points: Sequence[ScalingPoint]) -> str:
    unit, per_day = run_unit(max((point.best.days or 0 for point in points if point.best), default=0) or None)
    rows = [
        {"GPUs": f"{point.gpus:,}", "step s": figure(best.step_time_s), "speed-up": figure(point.speedup or 0)}
        | {"efficiency": f"{point.efficiency:.0%}", "MFU": f"{best.mfu:.0%}"}
        | {unit: optional_figure(best.days and best.days * per_day)}
        | {"GPU-hours": optional_figure(best.gpu_hours), "cost": optional_figure(best.cost_usd, "${}")}
        for point in points
        if (best := point.best)
    ]
    return keyed_table(rows)


def _shown(sizing: Sizing) -> Prediction:
    result = sizing.best or sizing.closest
    assert result
    return result


def sizing_page(sizing: Sizing) -> Page:
    page, name = prediction_page(_shown(sizing)), _NAMES[sizing.field]
    rows = [
        {name: f"{trial.value:,}", "outcome": trial.outcome}
        | {"step": duration(trial.step_time_s) if trial.step_time_s else ""}
        | {"run": long_duration(trial.days * DAY_S) if trial.days else "", "why": trial.reason or ""}
        for trial in sizing.tried
    ]
    verdict = sentence(_verdict(sizing)) + ("" if sizing.best else " The closest is shown.")
    answer = [] if sizing.value is None else [Figure(name, f"{sizing.value:,}", f"of {len(rows):,} values tried")]
    return structs.replace(
        page,
        kind="Sizing",
        verdict=f"{verdict} {page.verdict}",
        is_bad=sizing.value is None,
        figures=[*answer, *page.figures][:6],
        tables=tables_of("Values tried", rows),
        assumed=[*sizing.assumed, *page.assumed],
        warnings=sizing.warnings,
    )


def sizing_plots(sizing: Sizing) -> list[Plot]:
    own = [plot for plot in prediction_plots(_shown(sizing)) if plot.name != "scaling"]
    return [Plot("tried", lambda: _tried(sizing)), *own]


def _tried(sizing: Sizing) -> Chart:
    """Values without a time lie along the bottom."""
    if sizing.deadline_days:
        unit, per_day = run_unit(sizing.deadline_days)
        deadline = sizing.deadline_days * per_day
        timed = {trial.value: trial.days * per_day for trial in sizing.tried if trial.days}
    else:
        unit, deadline = "seconds a step", None
        timed = {trial.value: trial.step_time_s for trial in sizing.tried if trial.step_time_s}
    heights = [*timed.values(), *([deadline] if deadline else [])]
    y = linear(unit, heights) if timed else ChartAxis("", 0.0, 1.0, ticks=[])
    dots = []
    for trial in sizing.tried:
        amount, is_answer = timed.get(trial.value), trial.value == sizing.value
        tip = f"{trial.value:,}: {trial.outcome}{optional_figure(amount, ', {} ' + unit)}"
        label, size = (f"{trial.value:,}", 220) if is_answer else ("", 70)
        dots.append(Dot(trial.value, amount or 0.0, tip, trial.outcome, label, size))
    plane = Plane(
        logarithmic(_NAMES[sizing.field], (dot.x for dot in dots)), y, _OUTCOMES, wide=True, height=190 if timed else 30
    )
    if deadline and timed:
        plane.rule(f"deadline {deadline:g} {unit}", y=deadline)
    plane.dots(dots)
    return plane.chart("Values tried", "Each with its best layout. Those that have no time lie on the axis.")


def scaling_page(scaling: Scaling) -> Page:
    points = [(point, point.best) for point in scaling.points if point.best]
    failures = [
        {"GPUs": f"{point.gpus:,}", "why": point.reason or point.outcome} for point in scaling.points if not point.best
    ]
    failed = tables_of("Counts without a layout", failures)
    if not points:
        return Page(
            kind="Strong scaling",
            title="Strong scaling",
            subtitle="",
            verdict="Nothing fits at any of these counts.",
            is_bad=True,
            tables=failed,
            assumed=scaling.assumed,
            warnings=scaling.warnings,
        )
    (first, base), (last, most) = points[0], points[-1]
    title, subtitle = heading_lines(base, f"{first.gpus:,} to {last.gpus:,}" if last is not first else None)
    gain, efficiency = times(last.speedup or 1), f"{last.efficiency:.0%}"
    ends = {point.gpus: result for point, result in (points[0], points[-1])}
    layouts = layout_rows([result for _, result in points])
    rows = [{"GPUs": f"{point.gpus:,}"} | row for (point, _), row in zip(points, layouts, strict=True)]
    return Page(
        kind="Strong scaling",
        title=title.replace(" x ", " × "),
        subtitle=subtitle,
        verdict=f"{last.gpus:,} GPUs are {gain} as fast as {first.gpus:,}: an efficiency of {efficiency}.",
        price=price_text({base.gpu_name: base.job.system.usd_per_gpu_hour}),
        trust=LIKELY_MEANS,
        figures=[
            Figure("Efficiency", efficiency, f"{gain} on {times(last.gpus / first.gpus)} the GPUs"),
            *(
                Figure(f"Step on {gpus:,}", duration(end.step_time_s), likely(*end.step_time_range_s))
                for gpus, end in ends.items()
            ),
            Figure(f"Tokens a second on {last.gpus:,}", short(most.tokens_per_s), f"{most.mfu:.1%} MFU"),
        ],
        limit=f"On {last.gpus:,} GPUs: {limit_text(most)}.",
        tables=tables_of("The best layout at each count", rows, RANGES_KEY) + failed,
        assumed=_assumed(scaling),
        warnings=[*scaling.warnings, *merged_warnings({f"{p.gpus:,} GPUs": result.warnings for p, result in points})],
    )


def scaling_plots(scaling: Scaling) -> list[Plot]:
    if not (plans := [point.best for point in scaling.points if point.best]):
        return []
    note = "The best layout at each count, with its MFU and its likely range."
    return [
        Plot("scaling", lambda: Chart("Throughput", note, throughput_spec(plans, plans[0]))),
        Plot("efficiency", lambda: _efficiency(scaling)),
        Plot("cost", lambda: _cost(plans)),
        prediction_plots(plans[-1])[0],
    ]


def _efficiency(scaling: Scaling) -> Chart | None:
    points = thinned([point for point in scaling.points if point.efficiency], 16)
    rows = [Bar(f"{point.gpus:,} GPUs", point.efficiency or 0, f"{point.efficiency:.0%}") for point in points]
    note = f"Speed for each GPU, against that on {points[0].gpus:,}."
    return bar_chart("Efficiency", note, rows, limit=(1, "perfect scaling"))


def _cost(plans: list[Prediction]) -> Chart | None:
    is_priced, dots = all(plan.cost_usd for plan in plans), []
    unit, per_day = run_unit(max((plan.days or 0 for plan in plans), default=0))
    for plan in plans:
        if plan.days and (spent := plan.cost_usd if is_priced else plan.gpu_hours):
            gpus = f"{plan.job.system.gpus:,}"
            amount = dollars(spent) if is_priced else f"{short(spent)} GPU-hours"
            tip = f"{gpus} GPUs: {long_duration(plan.days * DAY_S)}, {amount}"
            dots.append(Dot(plan.days * per_day, spent, tip, label=gpus))
    if len(dots) < 2:
        return None
    plane = Plane(
        logarithmic(unit, (d.x for d in dots)), linear("dollars" if is_priced else "GPU-hours", (d.y for d in dots))
    )
    plane.line(dots)
    plane.dots(dots)
    return plane.chart("What finishing sooner costs", "The whole run, at each count of GPUs.")
