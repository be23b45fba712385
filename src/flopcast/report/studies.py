"""Ranked hardware changes and compared GPUs, as text and as pages with charts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import structs

from flopcast.report import rl, serving, training
from flopcast.report.field_names import name_of
from flopcast.report.figures import MEASURES, RANGES_KEY, ranged_figure
from flopcast.report.forecasts import forecast_page, forecast_plots
from flopcast.report.serving_page import fleet_name
from flopcast.report.text import (
    assumed_text,
    counted,
    detail,
    duration,
    figure,
    joined,
    keyed_table,
    paragraph,
    printable,
    short,
    software_name,
    stacked,
    table,
    with_warnings_of,
)
from flopcast.report.training import run_unit
from flopcast.report.training_page import split_text
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import (
    LIKELY_MEANS,
    Figure,
    Page,
    capitalized,
    likely,
    price_text,
    ranged,
    tables_of,
    times,
)
from flopcast.results.likely import is_too_close, is_within_error, likely_range
from flopcast.studies.best import WORKING, Forecast, is_by_fleet_size
from flopcast.studies.compare import GpuComparison, GpuRow, deciding_keys
from flopcast.studies.whatif import HardwareChange, WhatIf
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.training.result import Prediction

NAME_WIDTH = 20
_SPEEDUPS = {
    "step_time_s": "the step time",
    "tokens_per_s_per_gpu": "output tokens a second for each GPU",
    "latency_s": "a request's mean latency, since every fleet has as many GPUs",
}
_LEAST_GAIN = 1.005
_WINNERS = {"fastest": "Fastest", "cheapest": "Cheapest", "least_energy": "Least energy"}
_COMPARED = (
    *("step_time_s", "cost_usd", "days", "energy_kwh"),
    *("tokens_per_s_per_gpu", "usd_per_million_tokens", "latency_s", "energy_j_per_token"),
)


def whatif_text(found: WhatIf) -> str:
    base, changes = found.baseline, _ranked(found)
    works = found.outcome in WORKING
    now = _speed(base) if found.outcome == "fits" else f"{found.outcome.upper()}. {found.reason}"
    now += f" {_speed(base)}" if found.outcome == "tight" else ""
    rows = [
        {"change": change.change[:NAME_WIDTH], "": change.detail, **_gain_cells(change, found)} for change in changes
    ]
    title = f"Each resource {found.factor:g} times as good (searched in {found.seconds:.1f} s)"
    key = f"The speed-up is in {_SPEEDUPS[found.measure]}." if works else ""
    if any("same plan" in row for row in rows):
        key += ' "Same plan" is without a new search.'
    moved = {each.change: each.result for each in changes if each.result and each.plan not in (None, base.job.plan)}
    layouts = ({"as it is": base} if works else {}) | moved
    return joined(
        _heading(base),
        paragraph(now, "As it is", 10),
        paragraph(_whatif_verdict(found).replace("×", "x")) if found.outcome == "fits" else "",
        f"{title}\n{keyed_table(rows, 'change', '')}" if rows else "",
        paragraph(key),
        "\n".join(paragraph(f"{each.change}: {each.reason}") for each in changes if works and each.reason),
        detail(_layouts("The layouts that differ" if moved else "Every change keeps the layout", layouts)),
        detail(stacked(*(_unseen_difference(name, base, result) for name, result in moved.items()))),
        "\n".join(paragraph(f"{name}: {why.rstrip('.')}.", "Not tried", 10) for name, why in found.skipped.items()),
        assumed_text(found.assumed),
    )


def comparison_text(found: GpuComparison) -> str:
    fitting = [row for row in found.gpus if row.plan]
    first = _subject(found)
    longest_days = max((row.days for row in fitting if row.days), default=None)
    most_kwh = max((row.energy_kwh or 0 for row in fitting), default=0)
    rows = [_figures(row, longest_days, most_kwh) for row in fitting]
    figures = keyed_table(rows, "GPU") if fitting else "  The job fits on none of them."
    return joined(
        _heading(first, "each GPU", _counts(found)).replace(" x each GPU", " of each GPU"),
        "\n".join(paragraph(_leaders_text(best, key), label, 14) for label, key, best in _leaders(found)),
        f"Each with its best layout (searched in {found.seconds:.1f} s)\n{figures}",
        paragraph(f"The speed-up is in {_SPEEDUPS[found.measure]}." if fitting else ""),
        _layouts("Layouts", {row.gpu: row.result for row in fitting if row.result}),
        "\n".join(paragraph(f"{row.gpu}: {row.outcome}. {row.reason}") for row in found.gpus if not row.plan),
        assumed_text(found.assumed),
    )


def _subject(found: GpuComparison) -> Forecast:
    """A result for the heading, which names every stack that the GPUs got."""
    first, *_ = results = [row.result for row in found.gpus if row.result]
    stacks = dict.fromkeys(software_name(result.job.software) for result in results)
    return structs.replace(first, job=structs.replace(first.job, software=" or ".join(stacks)))


def _counts(found: GpuComparison) -> str | None:
    """Under a limit of megawatts, each GPU has a count of its own."""
    counts = sorted({row.gpus for row in found.gpus if row.gpus})
    return f"{counts[0]:,} to {counts[-1]:,}" if len(counts) > 1 else None


def _leaders_text(leaders: list[GpuRow], key: str) -> str:
    best, *others = leaders
    name, form, _ = MEASURES[key]
    text = f"{best.gpu}: {name} {_amount(best, key)}"
    rivals = ", ".join(f"{row.gpu} at {form(getattr(row, key))}" for row in others)
    return f"{text}; too close to call against {rivals}" if others else text


def _amount(row: GpuRow, key: str) -> str:
    return ranged(getattr(row, key), (row.ranges or {}).get(key), MEASURES[key].text_of)


def _heading(result: Forecast, gpu: str | None = None, count: str | None = None) -> str:
    result = structs.replace(result, gpu_name=gpu or result.gpu_name)
    if isinstance(result, Prediction):
        return training.heading(result, count)
    if isinstance(result, RlPrediction):
        return "\n".join(map(paragraph, rl.heading_lines(result)))
    return serving.heading(result.to_dict(), has_load=True)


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
    cells = {"speed-up": unranked if change.speedup is None else _marked(change.speedup, change.outcome)}
    if isinstance(result, ServingPrediction):
        return cells | {"GPUs": f"{result.gpus:,}", "latency s": figure(result.latency_s or 0)}
    if change.same_plan_speedup is not None:
        cells["same plan"] = f"{change.same_plan_speedup:.2f}x"
    return cells | {"step s": figure(result.step_time_s or 0)}


def _marked(speedup: float, outcome: str) -> str:
    return f"{speedup:.2f}x" + (" tight" if outcome == "tight" else "")


def _figures(row: GpuRow, longest_days: float | None, most_kwh: float) -> dict[str, str]:
    def cell(value: float | None, scale: float = 1.0, form: Any = figure) -> str:
        return "" if value is None else str(form(value * scale))

    cells = {"GPU": row.gpu[:NAME_WIDTH], "speed-up": _marked(row.speedup or 1.0, row.outcome)}
    if row.tokens_per_s_per_mw:
        cells |= {"GPUs": f"{row.gpus:,}", "tok/s/MW": short(row.tokens_per_s_per_mw)}
    if row.step_time_s is not None:
        unit, per_day = run_unit(longest_days)
        cells |= {"step s": cell(row.step_time_s), unit: cell(row.days, per_day), "$/hour": cell(row.usd_per_gpu_hour)}
        energy = {"MWh": cell(row.energy_kwh, 1e-3)} if most_kwh >= 1000 else {"kWh": cell(row.energy_kwh)}
        return cells | {"dollars": cell(row.cost_usd, form=short)} | energy
    cells |= {"GPUs": f"{row.gpus:,}", "tok/s/GPU": cell(row.tokens_per_s_per_gpu), "latency s": cell(row.latency_s)}
    return cells | {"$/Mtok": cell(row.usd_per_million_tokens), "J/token": cell(row.energy_j_per_token)}


def _layouts(title: str, results: dict[str, Forecast]) -> str:
    if not results:
        return ""
    names = [printable(name)[:NAME_WIDTH] for name in results]
    if trained := [result for result in results.values() if isinstance(result, Prediction)]:
        rows = [{"": name} | training.layout_cells(result) for name, result in zip(names, trained, strict=True)]
        return f"{title}\n{keyed_table(rows, '', *training.LAYOUT_WORDS)}"
    pools = (
        _layout(result) if result.job.rl else serving.pools_text(result.to_dict()["job"]["plan"])
        for result in results.values()
    )
    return f"{title}\n" + table(list(zip(names, pools, strict=True)), "<<")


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
    return _layout(result) if _layout(result) != _layout(base) else _changed_fields(base, result, name_of)


def _layout(result: Forecast | None) -> str:
    if result is None or not result.fits:
        return ""
    if isinstance(result, RlPrediction):
        [cells] = rl.ranking_rows([result])
        return f"{cells['GPUs']}, engine tp{cells['gen tp']}, trainer {cells['trainer']}"
    return split_text(result) if isinstance(result, Prediction) else fleet_name(result.job.plan)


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
        return f"As it is: {found.outcome}. {way_out}"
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
    note = f"The speed-up is in {_SPEEDUPS[found.measure]}. {RANGES_KEY}"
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
    return bar_chart(title, note, rows, colours, start=1, limit=(1, "as it is"), wide=True)


def comparison_page(found: GpuComparison) -> Page:
    first = next(row.result for row in found.gpus if row.result)
    base = forecast_page(structs.replace(first, gpu_name="each GPU"))
    title, subtitle = base.title, base.subtitle
    if isinstance(subject := _subject(found), Prediction):
        title, subtitle = training.heading_lines(subject, _counts(found))
    leaders, figures, deciding = _leaders(found), [], (found.measure, deciding_keys(found)["cheapest"])
    for label, key, best in leaders:
        if ends := (best[0].ranges or {}).get(key):
            what, form, _ = MEASURES[key]
            names, note = " or ".join(row.gpu for row in best), f"{what}, {likely(*ends, form)}"
            figures.append(Figure(f"{label}: {names}", form(getattr(best[0], key)), note))
    rows = [
        {"GPU": row.gpu, "GPUs": f"{row.gpus:,}" if row.gpus else "", "layout": _layout(row.result)}
        | {"$ a GPU-hour": "" if row.usd_per_gpu_hour is None else f"{row.usd_per_gpu_hour:,.2f}"}
        | {"speed-up": times(row.speedup) if row.speedup else row.outcome}
        | {
            MEASURES[key].name: _amount(row, key) if key in deciding else MEASURES[key].text_of(value)
            for key in _COMPARED
            if (value := getattr(row, key))
        }
        | {"why": row.reason or ""}
        for row in found.gpus
    ]
    said = [_lead(label.lower(), best) for label, _, best in leaders if label != _WINNERS["least_energy"]]
    against = next((f"Speed-ups are over {row.gpu}." for row in found.gpus if row.speedup == 1), "")
    tokens = getattr(first, "tokens", None)
    return Page(
        kind="GPU comparison",
        title=title.replace(f" x {first.gpu_name}", " of each GPU"),
        subtitle=subtitle + (f", {short(tokens)} in all" if tokens else ""),
        verdict=f"Of {counted(len(rows), 'GPU')}, {', and '.join(said)}."
        if said
        else "The job works on none of these GPUs.",
        is_bad=not said,
        figures=figures,
        price=price_text({row.gpu: row.usd_per_gpu_hour for row in found.gpus}),
        trust=f"{LIKELY_MEANS} A gap within it is too close to call." if said else "",
        limit=f"On {first.gpu_name}: {base.limit}",
        tables=tables_of("Each with its best layout", rows, against),
        assumed=found.assumed,
        warnings=with_warnings_of(found.warnings, {row.gpu: row.result for row in found.gpus}),
    )


def _leaders(found: GpuComparison) -> list[tuple[str, str, list[GpuRow]]]:
    """Each winner's label and deciding figure; its GPU, and then those that the forecast cannot tell from it."""
    rows, leaders = {row.gpu: row for row in found.gpus}, []
    is_priced = sum(row.usd_per_gpu_hour is not None for row in found.gpus) > 1
    for winner, key in deciding_keys(found).items():
        if (name := getattr(found, winner)) and (is_priced or winner != "cheapest") and getattr(rows[name], key):
            names = [name, *(found.too_close_to_call or {}).get(winner, ())]
            leaders.append((_WINNERS[winner], key, [rows[each] for each in names]))
    return leaders


def _lead(quality: str, leaders: list[GpuRow]) -> str:
    *others, last = (row.gpu for row in leaders)
    if not others:
        return f"{last} is the {quality}"
    return f"the {quality} is too close to call between {', '.join(others)} and {last}"


def comparison_plots(found: GpuComparison) -> list[Plot]:
    keys = [key for key in _COMPARED if any(getattr(row, key) for row in found.gpus)]
    return [Plot(key, partial(_compared, found, key)) for key in keys]


def _compared(found: GpuComparison, key: str) -> Chart | None:
    name, form, is_more_better = MEASURES[key]
    known = sorted(
        (row for row in found.gpus if getattr(row, key)), key=lambda each: getattr(each, key), reverse=is_more_better
    )
    rows: list[Bar] = []
    for row in known:
        value, ends = getattr(row, key), (row.ranges or {}).get(key)
        group = "too close to call" if is_too_close(row.result, known[0].result, key) else "others"
        rows.append(Bar(row.gpu, value, ranged(value, ends, form), group if rows else "best", ends))
    note = f"{'More' if is_more_better else 'Less'} is better."
    note += " The thin line is the likely range." if rows[0].range else ""
    return bar_chart(capitalized(name), note, rows, {"best": "blue", "too close to call": "teal", "others": "sky"})
