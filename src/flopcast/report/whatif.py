"""Ranked changes of hardware, as text and as a page with charts."""

from collections.abc import Callable

from msgspec import structs

from flopcast.report import training
from flopcast.report.field_names import name_of
from flopcast.report.figures import MEASURES, RANGES_KEY, ranged_figure
from flopcast.report.forecasts import forecast_page, forecast_plots
from flopcast.report.studies import NAME_WIDTH, SPEEDUPS, heading_of, layout_text, layouts_table, speedup_text
from flopcast.report.text import (
    assumed_text,
    counted,
    detail,
    duration,
    figure,
    joined,
    keyed_table,
    paragraph,
    stacked,
    with_warnings_of,
)
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import (
    Figure,
    Page,
    capitalized,
    likely,
    tables_of,
    times,
)
from flopcast.results.likely import is_within_error, likely_range
from flopcast.studies.best import WORKING, Forecast, is_by_fleet_size
from flopcast.studies.whatif import HardwareChange, WhatIf
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.training.result import Prediction

_LEAST_GAIN = 1.005


def whatif_text(found: WhatIf) -> str:
    base, changes = found.baseline, _ranked(found)
    works = found.outcome in WORKING
    now = _speed(base) if found.outcome == "fits" else f"{found.outcome.upper()}. {found.reason}"
    now += f" {_speed(base)}" if found.outcome == "tight" else ""
    rows = [
        {"change": change.change[:NAME_WIDTH], "": change.detail, **_gain_cells(change, found)} for change in changes
    ]
    title = f"Each resource {found.factor:g} times as good (searched in {found.seconds:.1f} s)"
    key = f"The speed-up is in {SPEEDUPS[found.measure]}." if works else ""
    if any("same plan" in row for row in rows):
        key += ' "Same plan" is without a new search.'
    moved = {each.change: each.result for each in changes if each.result and each.plan not in (None, base.job.plan)}
    layouts = ({"baseline": base} if works else {}) | moved
    troubled = [each for each in changes if works and each.reason and each.reason != found.reason]
    return joined(
        heading_of(base),
        paragraph(now, "Baseline", 10),
        paragraph(_whatif_verdict(found).replace("×", "x")) if found.outcome == "fits" else "",
        f"{title}\n{keyed_table(rows, 'change', '')}" if rows else "",
        paragraph(key),
        "\n".join(paragraph(f"{each.change}: {each.reason}") for each in troubled),
        detail(layouts_table("The layouts that differ" if moved else "Every change keeps the layout", layouts)),
        detail(stacked(*(_unseen_difference(name, base, result) for name, result in moved.items()))),
        "\n".join(paragraph(f"{name}: {why.rstrip('.')}.", "Not tried", 10) for name, why in found.skipped.items()),
        assumed_text(found.assumed),
    )


def _speed(result: Forecast) -> str:
    if isinstance(result, Prediction):
        step = f"{duration(result.step_time_s)} a step ({likely(*result.step_time_range_s)})"
        return f"{step}, {figure(result.tokens_per_s)} tokens/s, {result.mfu:.1%} MFU"
    assert isinstance(result, ServingPrediction)
    rate = f"{figure(result.tokens_per_s_per_gpu or 0)} output tokens/s a GPU"
    rate += f" ({likely(*ends, figure)})" if (ends := likely_range(result, "tokens_per_s_per_gpu")) else ""
    return f"{counted(result.gpus, 'GPU')}, {rate}, {duration(result.latency_s or 0)} a request"


def _gain_cells(change: HardwareChange, found: WhatIf) -> dict[str, str]:
    result = change.result
    if result is None or not result.fits:
        return {"speed-up": change.outcome}
    unranked = "now fits" if change.outcome == "fits" else change.outcome
    cells = {"speed-up": unranked if change.speedup is None else speedup_text(change.speedup, change.outcome)}
    if isinstance(result, ServingPrediction):
        return cells | {"GPUs": f"{result.gpus:,}", "latency s": figure(result.latency_s or 0)}
    if change.same_plan_speedup is not None:
        cells["same plan"] = f"{change.same_plan_speedup:.2f}x"
    return cells | {"step s": figure(result.step_time_s or 0)}


def _unseen_difference(name: str, base: Forecast, result: Forecast) -> str:
    """The fields that set a layout apart, where its row of the table is the same as the baseline's."""
    if not (isinstance(base, Prediction) and isinstance(result, Prediction)):
        return ""
    is_alike = training.layout_cells(base) == training.layout_cells(result)
    return paragraph(_changed_fields(base, result), f"  {name}", NAME_WIDTH) if is_alike else ""


def _changed_fields(base: Forecast, result: Forecast, named: Callable[[str], str] = str) -> str:
    fields = structs.asdict(result.job.plan).items()
    return "; ".join(f"{named(field)} {value}" for field, value in fields if value != getattr(base.job.plan, field))


def _new_layout(base: Forecast, result: Forecast | None) -> str:
    """Empty if it is the baseline's. Where the split is the same, the fields that differ."""
    if result is None or not result.fits or result.job.plan == base.job.plan:
        return ""
    return layout_text(result) if layout_text(result) != layout_text(base) else _changed_fields(base, result, name_of)


def _gain(change: HardwareChange) -> str:
    if change.speedup:
        return times(change.speedup) + (", tight" if change.outcome == "tight" else "")
    return "now fits" if change.outcome == "fits" else change.outcome


def _telling(found: WhatIf) -> list[HardwareChange]:
    """The changes that gain, most first. Under a factor below 1, those that lose, and first any that stop the job."""
    if found.factor >= 1:
        return [change for change in found.changes if (change.speedup or 0) >= _LEAST_GAIN]
    losses = [change for change in _ranked(found) if (change.speedup or 0) <= 1 / _LEAST_GAIN]
    return losses if found.outcome in WORKING else []


def _ranked(found: WhatIf) -> list[HardwareChange]:
    return found.changes if found.factor >= 1 else found.changes[::-1]


def _effect(found: WhatIf, change: HardwareChange) -> str:
    if not (change.speedup and change.result):
        return f"the job is then {change.outcome}"
    if is_by_fleet_size(found.baseline.job, found.measure):
        before, after = (result.job.system.gpus or 1 for result in (found.baseline, change.result))
        return f"the load takes {counted(after, 'GPU')} in place of {before:,}"
    is_throughput = found.measure == "tokens_per_s_per_gpu"
    return f"{times(change.speedup)} {'the tokens from each GPU' if is_throughput else 'as fast'}"


def _whatif_verdict(found: WhatIf) -> str:
    if found.outcome != "fits":
        mends = ", or ".join(change.change for change in found.changes if change.outcome == "fits")
        way_out = f"It works with better {mends}." if mends else "No single change mends that."
        return f"Baseline: {found.outcome}. {way_out}"
    if not (telling := _telling(found)):
        return f"None of these changes makes it {'faster' if found.factor >= 1 else 'slower'}."
    first, *others = telling
    lead = f"Better {first.change} pays most" if found.factor >= 1 else f"Worse {first.change} hurts most"
    verdict = f"{lead} ({first.detail}): {_effect(found, first)}."
    if rivals := ", ".join(each.change for each in others if _is_near(each.speedup, first.speedup)):
        return f"{verdict} It is too close to call against {rivals}."
    return verdict


def _is_near(one: float | None, other: float | None) -> bool:
    """Changes to one machine share most of their error, as layouts do."""
    return bool(one and other and is_within_error(one / other))


def _outcome_cells(result: Forecast | None, measure: str) -> dict[str, str]:
    if result is None or not result.fits:
        return {}
    gpus = {"GPUs": f"{result.job.system.gpus:,}"} if result.job.serve else {}
    return gpus | {MEASURES[measure].name: ranged_figure(result, measure)}


def whatif_page(found: WhatIf) -> Page:
    base = forecast_page(found.baseline)
    rows = [
        {"change": each.change, "from and to": each.detail, "speed-up": _gain(each)}
        | _outcome_cells(each.result, found.measure)
        | {"same plan": times(each.same_plan_speedup) if each.same_plan_speedup else ""}
        | {"new layout": _new_layout(found.baseline, each.result), "why": each.reason or ""}
        for each in _ranked(found)
    ]
    note = f"The speed-up is in {SPEEDUPS[found.measure]}. {RANGES_KEY}"
    skipped = [{"change": name, "why": why} for name, why in found.skipped.items()]
    now = [structs.replace(shown, label=f"{shown.label} now") for shown in base.figures[:1]]
    return structs.replace(
        base,
        kind="Hardware changes",
        verdict=_whatif_verdict(found),
        is_bad=found.outcome != "fits",
        figures=[*(Figure(capitalized(each.change), _gain(each), each.detail) for each in _telling(found)[:3]), *now],
        tables=tables_of(f"Each resource {found.factor:g} times as good", rows, note) + tables_of("Not tried", skipped),
        assumed=found.assumed,
        warnings=with_warnings_of(found.warnings, {change.change: change.result for change in found.changes}),
    )


def whatif_plots(found: WhatIf) -> list[Plot]:
    own = [plot for plot in forecast_plots(found.baseline) if plot.name in ("step_time", "busy_time", "memory")]
    return [Plot("changes", lambda: _changes(found)), *own]


def _changes(found: WhatIf) -> Chart | None:
    rows = []
    for each in _ranked(found):
        if each.speedup:
            group = "with a new layout" if _new_layout(found.baseline, each.result) else "same layout"
            rows.append(Bar(each.change, each.speedup, f"{_gain(each)} · {each.detail}", group))
    change = f"one resource {found.factor:g} times as good"
    note = f"Speed-up in {MEASURES[found.measure].name} with {change}, and the layout searched anew."
    colours = {"same layout": "blue", "with a new layout": "teal"}
    title = "Which change pays most" if found.factor >= 1 else "Which loss hurts most"
    return bar_chart(title, note, rows, colours, start=1, limit=(1, "baseline"), wide=True)
