"""Forecasts against measurements, as text and as pages with charts."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

from msgspec import structs

from flopcast.calibration.score import Comparison, Gap, Outcome, Part, Score, Validation
from flopcast.report.field_names import name_of, unitless_name_of
from flopcast.report.text import (
    assumed_text,
    counted,
    duration,
    figure,
    joined,
    keyed_table,
    paragraph,
    printable,
    titled_tables,
)
from flopcast.report.visual.bars import MOST_BARS, Bar, bar_chart, thinned
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import Figure, Page, capitalized, sentence, tables_of
from flopcast.report.visual.plane import Dot, Plane, logarithmic
from flopcast.report.visual.theme import SERIES

_NAME_WIDTH = 34
_LEAST_SHOWN = 0.002  # of the breakdown's total
_SCORE_KEY = (
    "Error is the median of |forecast / measured - 1|, and p90 its 90th percentile. A bias above zero means forecasts "
    "are too high. In range is the share of runs inside their likely range."
)
_PUBLISHED = "These runs also set flopcast's constants, so expect larger errors on another cluster."
MOST_METRICS, MOST_DOTS = 6, 600
_NEAR = 1.1  # the band around agreement


def validation_text(found: Validation) -> str:
    if len(found.cases) == 1:
        return joined(_case_text(found.cases[0]), *map(_gap_text, found.gaps or []), assumed_text(found.assumed))
    return joined(_scores_text(found), paragraph(_SCORE_KEY), _worst_text(found), assumed_text(found.assumed))


def _scores_text(found: Validation) -> str:
    counts = Counter(case.suite for case in found.cases)
    groups = [(suite, count, [each for each in found.scores if each.suite == suite]) for suite, count in counts.items()]
    if len(groups) > 1:
        groups.append(("All suites", len(found.cases), found.overall))
    tables = {"": [["", "n", "error", "p90", "bias", "in range"]]}
    for suite, count, scores in groups:
        fits = (score for score in scores if score.wrong is not None)
        verdicts = "".join(f", {score.wrong} of {score.count:,} verdicts on fit wrong" for score in fits)
        rows = [[_name(score.metric), *_score_cells(score).values()] for score in scores if score.wrong is None]
        tables[f"{suite}: {counted(count, 'case')}{verdicts}"] = rows
    return "\n".join(titled_tables(tables, "<>>>>>"))


def _score_cells(score: Score) -> dict[str, str]:
    return {
        "n": f"{score.count:,}",
        "error": percent_text(score.error_percent),
        "p90": percent_text(score.p90_percent),
        "bias": percent_text(score.bias_percent, "+"),
        "in range": "" if score.inside_range_percent is None else f"{score.inside_range_percent:.0f}%",
    }


def _worst_text(found: Validation) -> str:
    misses = [
        paragraph("{case}: {metric} measured {measured}, forecast {forecast}".format(**row), f"{row['error']:>9}", 11)
        for row in map(_comparison_row, found.worst)
    ]
    misjudged = _misjudged(found)
    misses += [
        paragraph(f"{case.id}: {_fit_verdict(case)}", f"{'fit':>9}", 11) for case in misjudged[: len(found.worst)]
    ]
    worst = "\n".join(["Worst (--case ID shows where one parts from its forecast)", *misses]) if misses else ""
    count = len(found.unanswered)
    return joined(worst, paragraph(f"No answer for {count:,} of the cases, which count as wrong.") if count else "")


def _misjudged(found: Validation) -> list[Outcome]:
    return [case for case in found.cases if None not in (case.ran, case.fits) and case.fits != case.ran]


def _case_text(outcome: Outcome) -> str:
    rows, remarks = [], []
    for comparison in outcome.comparisons:
        row = _comparison_row(comparison)
        rows.append({"": _name(comparison.metric)} | {key: row[key] for key in ("measured", "forecast", "error")})
        if comparison.forecast_range:
            where = "inside" if comparison.inside_range else "OUTSIDE"
            remarks.append(f"{comparison.metric} is {where} the range of {row['likely']}.")
    if None not in (outcome.ran, outcome.fits):
        remarks.append(f"Memory: {_fit_verdict(outcome)}.")
    return joined(paragraph(outcome.id), keyed_table(rows, "") if rows else "", "\n".join(map(paragraph, remarks)))


def _fit_verdict(outcome: Outcome) -> str:
    really = "it ran" if outcome.ran else "it ran out of memory"
    if outcome.fits == outcome.ran:
        return f"{really}, as forecast"
    return f"{really}, but was forecast {'to fit' if outcome.fits else 'not to fit'}"


def _gap_text(gap: Gap) -> str:
    def amount(number: float | None, sign: str = "") -> str:
        return "" if number is None else ("-" if number < 0 else sign) + _amount_text(gap.breakdown, abs(number))

    rows = []
    for part in _shown_parts(gap):
        row = {gap.breakdown: part.name, "forecast": amount(part.forecast), "measured": "", "gap": "", "change": ""}
        if part.measured is not None:
            row |= {"measured": amount(part.measured), "gap": amount(part.measured - part.forecast, "+")}
        elif gap.gap is not None:
            row["change"] = percent_text(part.change_to_close_percent, "+") or "too small"
        rows.append(row)
    figures = keyed_table(rows, gap.breakdown)
    if not (lead := _gap_size(gap)):
        return figures
    if any(row["measured"] for row in rows):
        lead += f" The measured parts leave {amount(gap.unexplained, '+')} of that unexplained."
    return f"{paragraph(f'{lead} To close the gap, one part alone would have to change by this much:')}\n{figures}"


def _shown_parts(gap: Gap) -> list[Part]:
    least = _LEAST_SHOWN * sum(part.forecast for part in gap.parts)
    return [part for part in gap.parts if part.measured is not None or part.forecast >= least]


def _gap_size(gap: Gap) -> str:
    if gap.gap is None or gap.total is None:
        return ""
    total, side = unitless_name_of(gap.total), "above" if gap.gap > 0 else "below"
    return f"The measured {total} is {_amount_text(gap.breakdown, abs(gap.gap))} {side} the forecast."


def _amount_text(metric: str, number: float | None) -> str:
    if number is None:
        return "none"
    keys = metric.split(".")
    if any(key.endswith("_s") and not key.endswith(("_per_s", "_gb_s")) for key in keys):
        return duration(number)
    return figure(number) + (" GiB" if any(key.endswith("_gib") for key in keys) else "")


def percent_text(number: float | None, sign: str = "") -> str:
    if number is None or math.isinf(number):
        return "" if number is None else "no answer"
    return f"{number:{sign}.1f}%" if abs(number) < 999.95 else f"{1 + number / 100:.3g}x"


def _name(text: str) -> str:
    return printable(text if len(text) <= _NAME_WIDTH else f"...{text[3 - _NAME_WIDTH :]}")


def _main(scores: Sequence[Score]) -> list[Score]:
    return sorted((score for score in scores if score.wrong is None), key=lambda each: -each.count)[:MOST_METRICS]


def _comparison_row(compared: Comparison) -> dict[str, str]:
    amounts = {name: _amount_text(compared.metric, getattr(compared, name)) for name in ("measured", "forecast")}
    ends = " to ".join(_amount_text(compared.metric, end) for end in compared.forecast_range or ())
    error = percent_text(compared.error_percent, "+")
    return {"case": compared.id, "metric": compared.metric, **amounts, "likely": ends, "error": error}


def _worded_rows(comparisons: Sequence[Comparison]) -> list[dict[str, str]]:
    return [_comparison_row(each) | {"metric": unitless_name_of(each.metric)} for each in comparisons]


def validation_page(found: Validation) -> Page:
    page = _case_page(found.cases[0]) if len(found.cases) == 1 else _scores_page(found)
    if found.unanswered:
        unanswered = f"{counted(len(found.unanswered), 'case')} got no answer, which counts as wrong."
        page = structs.replace(page, verdict=f"{page.verdict} {unanswered}".strip(), is_bad=True)
    misjudged = _misjudged(found)
    problems = [
        {"case": case.id, "what": case.error or _fit_verdict(case)}
        for case in found.cases
        if case.error or case in misjudged
    ]
    is_published = any("published runs" in note for note in found.assumed)
    return structs.replace(
        page,
        trust=_PUBLISHED if is_published else "",
        tables=page.tables + tables_of("No answer, or a wrong verdict on fit", problems),
        assumed=found.assumed,
        warnings=found.warnings,
    )


def _case_page(case: Outcome) -> Page:
    rows = _worded_rows([each for each in case.comparisons if each.forecast is not None])
    said = ["The {metric} is forecast at {forecast}, and was measured at {measured}.".format(**row) for row in rows[:1]]
    if ranged := next((each for each in case.comparisons[:1] if each.forecast_range), None):
        said.append(f"That is {'inside' if ranged.inside_range else 'outside'} the likely range.")
    if None not in (case.ran, case.fits):
        said.append(sentence(_fit_verdict(case)))
    figures = [Figure(capitalized(row["metric"]), row["error"], "forecast against measured") for row in rows]
    return Page(
        kind="Validation",
        title=case.id,
        subtitle=f"One case of the suite {case.suite}",
        verdict=" ".join(said),
        figures=figures[:MOST_METRICS],
        tables=tables_of("Measured and forecast", [row | {"case": ""} for row in rows]),
    )


def _scores_page(found: Validation) -> Page:
    main = _main(found.overall)
    figures = [
        Figure(capitalized(unitless_name_of(s.metric)), percent_text(s.error_percent), _spread_text(s)) for s in main
    ]
    figures += [Figure("Wrong on fit", f"{s.wrong:,}", f"of {s.count:,}") for s in found.overall if s.wrong is not None]
    verdict = "" if main or found.unanswered else f"{counted(len(_misjudged(found)), 'verdict')} on fit went wrong."
    if main and math.isfinite(main[0].error_percent):
        error, count = percent_text(main[0].error_percent), counted(main[0].count, "measurement")
        verdict = f"The median error in {unitless_name_of(main[0].metric)} is {error}, over {count}."
    scores = [{"suite": s.suite, "metric": unitless_name_of(s.metric)} | _score_cells(s) for s in found.scores]
    worst = _worded_rows(found.worst)
    return Page(
        kind="Validation",
        title="Forecasts against measurements",
        subtitle=f"{counted(len(found.cases), 'case')} in {counted(len({c.suite for c in found.cases}), 'suite')}",
        verdict=verdict,
        figures=figures[:MOST_METRICS],
        limit="The largest miss is {error}, in the {metric} of {case}.".format(**worst[0]) if worst else "",
        tables=tables_of("The worst", worst) + tables_of("Scores", scores, _SCORE_KEY),
    )


def _spread_text(score: Score) -> str:
    return f"median of {score.count:,}; p90 {percent_text(score.p90_percent)}"


def validation_plots(found: Validation) -> list[Plot]:
    if len(found.cases) == 1:
        gaps = [Plot(gap.breakdown, partial(_gap, gap)) for gap in found.gaps or ()]
        return [Plot("errors", lambda: _case_errors(found.cases[0].comparisons)), *gaps]
    metrics = [Plot(f"agreement_{score.metric}", partial(_agreement, found, score)) for score in _main(found.overall)]
    return [*metrics, Plot("errors", lambda: _errors(found.scores))]


def _agreement(found: Validation, score: Score) -> Chart | None:
    metric = score.metric
    pairs = [
        c for case in found.cases for c in case.comparisons if c.metric == metric and c.measured > 0 and c.forecast
    ]
    if not pairs:
        return None
    suites = list(dict.fromkeys(comparison.suite for comparison in pairs))
    colours = dict(zip(suites, SERIES, strict=False)) if len(suites) <= len(SERIES) else {"": "blue"}
    dots, size = [], 55 if len(pairs) < 100 else 24
    # In order of error, so that thinning keeps the spread and both extremes.
    for pair in thinned(sorted(pairs, key=lambda comparison: comparison.error_percent), MOST_DOTS):
        tip, group = f"{pair.id}: {percent_text(pair.error_percent, '+')}", pair.suite if pair.suite in colours else ""
        dots.append(Dot(pair.measured, pair.forecast or 0, tip, group, size=size))
    axis = logarithmic("measured", (value for dot in dots for value in dot[:2]))
    plane, (low, high) = Plane(axis, axis._replace(title="forecast"), colours, height=260), axis[1:3]
    corners = sorted((low, low * _NEAR, high / _NEAR, high))
    plane.band((x, max(low, x / _NEAR), min(high, x * _NEAR)) for x in corners)
    plane.line([Dot(low, low), Dot(high, high)], color="muted", strokeWidth=1)
    plane.dots(dots, opacity=0.85, strokeWidth=0.5)
    note = f"Median error {percent_text(score.error_percent)}. On the line they agree; the band is 10% either way."
    note += f" {len(dots):,} of {len(pairs):,} are drawn." if len(dots) < len(pairs) else ""
    return Chart(capitalized(name_of(metric)), note, plane.spec())


def score_name(score: Score) -> str:
    return f"{score.suite}: {unitless_name_of(score.metric)}"


def _errors(scores: Sequence[Score]) -> Chart | None:
    rows = []
    for score in scores:
        if (p90 := score.p90_percent) is not None and math.isfinite(p90):
            text, ends = f"{score.error_percent:.1f}% · p90 {percent_text(p90)}", (score.error_percent, p90)
            rows.append(Bar(score_name(score), score.error_percent, text, range=ends))
    note = "The bar is the median of the absolute errors, and the line reaches their 90th percentile."
    note += f" The first {MOST_BARS} of {len(rows):,}." if len(rows) > MOST_BARS else ""
    return bar_chart("Error by suite", note, rows, wide=True)


def _case_errors(comparisons: Sequence[Comparison]) -> Chart | None:
    rows = [
        Bar(unitless_name_of(c.metric), c.error_percent, percent_text(c.error_percent, "+"))
        for c in comparisons
        if c.forecast is not None
    ]
    note = "Above zero, the forecast is too high."
    return bar_chart("Error", note, rows, limit=(0, "measured")) if len(rows) > 1 else None


def _gap(gap: Gap) -> Chart | None:
    rows = []
    for part in _shown_parts(gap):
        rows.append(Bar(name_of(part.name), part.forecast, _amount_text(gap.breakdown, part.forecast), "forecast"))
        if part.measured is not None:
            rows.append(Bar("measured", part.measured, _amount_text(gap.breakdown, part.measured), "measured"))
    note = _gap_size(gap) or "The parts of the forecast, and any that were measured."
    return bar_chart(
        capitalized(unitless_name_of(gap.breakdown)), note, rows, {"forecast": "blue", "measured": "amber"}
    )
