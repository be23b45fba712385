"""One job on several GPUs, as text and as a page with charts."""

from functools import partial
from typing import Any

from msgspec import structs

from flopcast.base.errors import and_joined
from flopcast.report import training
from flopcast.report.figures import MEASURES
from flopcast.report.forecasts import forecast_page
from flopcast.report.studies import NAME_WIDTH, SPEEDUPS, heading_of, layout_text, layouts_table, speedup_text
from flopcast.report.text import (
    assumed_text,
    counted,
    figure,
    joined,
    keyed_table,
    paragraph,
    short,
    software_name,
    with_warnings_of,
)
from flopcast.report.training import run_unit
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
from flopcast.results.likely import is_too_close
from flopcast.studies.best import Forecast
from flopcast.studies.compare import GpuComparison, GpuRow, deciding_keys
from flopcast.workloads.training.result import Prediction

_WINNERS = {"fastest": "Fastest", "cheapest": "Cheapest", "least_energy": "Least energy"}
_COMPARED = (
    *("step_time_s", "cost_usd", "days", "energy_kwh"),
    *("tokens_per_s_per_gpu", "usd_per_million_tokens", "latency_s", "energy_j_per_token"),
)


def comparison_text(found: GpuComparison) -> str:
    fitting = [row for row in found.gpus if row.plan]
    first = _subject(found)
    longest_days = max((row.days for row in fitting if row.days), default=None)
    most_kwh = max((row.energy_kwh or 0 for row in fitting), default=0)
    rows = [_figures(row, longest_days, most_kwh) for row in fitting]
    figures = keyed_table(rows, "GPU") if fitting else "  The job fits on none of them."
    return joined(
        heading_of(first, "each GPU", _counts(found)).replace(" x each GPU", " of each GPU"),
        "\n".join(paragraph(_leaders_text(best, key), label, 14) for label, key, best in _leaders(found)),
        f"Each with its best layout (searched in {found.seconds:.1f} s)\n{figures}",
        paragraph(f"The speed-up is in {SPEEDUPS[found.measure]}." if fitting else ""),
        layouts_table("Layouts", {row.gpu: row.result for row in fitting if row.result}),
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


def _figures(row: GpuRow, longest_days: float | None, most_kwh: float) -> dict[str, str]:
    def cell(value: float | None, scale: float = 1.0, form: Any = figure) -> str:
        return "" if value is None else str(form(value * scale))

    cells = {"GPU": row.gpu[:NAME_WIDTH], "speed-up": speedup_text(row.speedup or 1.0, row.outcome)}
    if row.tokens_per_s_per_mw:
        cells |= {"GPUs": f"{row.gpus:,}", "tok/s/MW": short(row.tokens_per_s_per_mw)}
    if row.step_time_s is not None:
        unit, per_day = run_unit(longest_days)
        cells |= {"step s": cell(row.step_time_s), unit: cell(row.days, per_day), "$/hour": cell(row.usd_per_gpu_hour)}
        energy = {"MWh": cell(row.energy_kwh, 1e-3)} if most_kwh >= 1000 else {"kWh": cell(row.energy_kwh)}
        return cells | {"dollars": cell(row.cost_usd, form=short)} | energy
    cells |= {"GPUs": f"{row.gpus:,}", "tok/s/GPU": cell(row.tokens_per_s_per_gpu), "latency s": cell(row.latency_s)}
    return cells | {"$/Mtok": cell(row.usd_per_million_tokens), "J/token": cell(row.energy_j_per_token)}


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
        {"GPU": row.gpu, "GPUs": f"{row.gpus:,}" if row.gpus else "", "layout": layout_text(row.result)}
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
    gpus = and_joined(row.gpu for row in leaders)
    return f"{gpus} is the {quality}" if len(leaders) == 1 else f"the {quality} is too close to call between {gpus}"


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
