"""A job in phases, as text and as a page with a chart."""

from flopcast.report.figures import MEASURES
from flopcast.report.rl import arrangement_parts
from flopcast.report.text import assumed_text, duration, joined, keyed_table, listing, paragraph, short
from flopcast.report.training import plan_flags
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import (
    LIKELY_MEANS,
    Figure,
    Page,
    dollars,
    likely,
    optional_figure,
    price_text,
    ranged,
    tables_of,
)
from flopcast.results.likely import likely_range
from flopcast.workloads.phases import Phase, PhasedPrediction
from flopcast.workloads.training.result import Prediction

_days = MEASURES["days"].text_of


def phases_text(found: PhasedPrediction) -> str:
    plans = [f"{paragraph(phase.name)}\n{listing(_plan(phase), ' ', indent=2)}" for phase in found.phases]
    rows = [row | {"phase": row["phase"][:18]} for row in _rows(found)]
    return joined(paragraph(_verdict(found)), keyed_table(rows, "phase"), "\n".join(plans), assumed_text(found.assumed))


def _verdict(found: PhasedPrediction) -> str:
    if found.days is None:
        names = ", ".join(phase.name for phase in found.phases if not phase.result.fits)
        return f"Too little memory for {names}, so there is no total. `flopcast search` on one phase lists what fits."
    cost = "" if found.cost_usd is None else f" and costs {ranged(found.cost_usd, found.cost_range_usd, dollars)}"
    models = ", ".join(dict.fromkeys(phase.result.model_name for phase in found.phases))
    return f"In all, {models} takes {ranged(found.days, found.days_range, _days)}{cost}."


def _rows(found: PhasedPrediction) -> list[dict[str, str]]:
    def whole(days: float | None, gpu_hours: float | None, usd: float | None) -> dict[str, str]:
        return {"time": _days(days or 0), "cost": dollars(usd) if usd else "", "GPU-hours": optional_figure(gpu_hours)}

    rows = []
    for phase in found.phases:
        result = phase.result
        row = {"phase": phase.name, "GPUs": f"{result.job.system.gpus:,} {result.gpu_name}"}
        if result.fits:
            row |= whole(result.days, result.gpu_hours, result.cost_usd) | {"step": duration(result.step_time_s or 0)}
        rows.append(row if result.fits else row | {"time": "does not fit"})
    return rows + ([{"phase": "in all"} | whole(found.days, found.gpu_hours, found.cost_usd)] if found.days else [])


def _plan(phase: Phase) -> list[str]:
    if isinstance(phase.result, Prediction):
        return plan_flags(phase.result)
    return [f"{part}: {', '.join(words)}." for part, words in arrangement_parts(phase.result).items()]


def phases_page(found: PhasedPrediction) -> Page:
    prices = {phase.name: phase.result.job.system.usd_per_gpu_hour for phase in found.phases}
    if len(set(prices.values())) == 1:
        prices = {"every phase": prices[found.phases[0].name]}
    figures = (
        [] if found.days is None else [Figure("Time", _days(found.days), f"{short(found.gpu_hours or 0)} GPU-hours")]
    )
    if found.cost_usd is not None:
        ends = found.cost_range_usd
        figures.append(Figure("Cost", dollars(found.cost_usd), likely(*ends, dollars) if ends else ""))
    plans = [{"phase": phase.name, "plan": " ".join(_plan(phase))} for phase in found.phases]
    return Page(
        kind="A job in phases",
        title=found.phases[0].result.model_name,
        subtitle=", then ".join(phase.name for phase in found.phases),
        verdict=_verdict(found),
        is_bad=not found.fits,
        figures=figures,
        price=price_text(prices),
        trust=LIKELY_MEANS if found.fits else "",
        tables=[*tables_of("Each phase", _rows(found)), *tables_of("Their plans", plans)],
        assumed=found.assumed,
        warnings=found.warnings,
        job=found.job,
    )


def phases_plots(found: PhasedPrediction) -> list[Plot]:
    return [Plot("phases", lambda: _times(found))]


def _times(found: PhasedPrediction) -> Chart | None:
    rows = []
    for phase in found.phases:
        if (days := phase.result.days) and (ends := likely_range(phase.result, "days")):
            rows.append(Bar(phase.name, days, ranged(days, ends, _days), "", ends))
    return bar_chart("Time of each phase", "The thin line is the likely range.", rows, wide=True)
