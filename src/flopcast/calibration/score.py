"""How far forecasts lie from measurements: where one parts from its own, and the scores by suite and metric."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Annotated, Any

from msgspec import Meta, to_builtins

from flopcast.base.errors import InputError, quoted, unknown
from flopcast.base.notes import Notes
from flopcast.calibration.cases import PUBLISHED, Case, Source, read_cases
from flopcast.job.calibration import load_calibration
from flopcast.job.validate import checked_value
from flopcast.results.result import Result
from flopcast.workloads.dispatch import predict

_RANGES = {
    "step_time_s": "step_time_range_s",
    "ttft_s": "ttft_range_s",
    "tpot_s": "tpot_range_s",
    "output_tokens_per_s": "output_tokens_per_s_range",
}
# Each breakdown, and the totals whose gap it can explain.
_BREAKDOWNS = {
    "step_breakdown_s": ("step_time_s",),
    "breakdown_s": ("time_s",),
    "memory_breakdown_gib": ("peak_memory_gib", "peak_reserved_gib"),
}
ALL_SUITES = "all"


class Comparison(Result, frozen=True, kw_only=True):
    id: str
    suite: str
    metric: str
    measured: float
    forecast: float | None
    error_percent: float  # above zero where the forecast is too high; infinite where there is none
    forecast_range: tuple[float, float] | None = None
    inside_range: bool | None = None


class Outcome(Result, frozen=True, kw_only=True):
    id: str
    suite: str
    place: str
    comparisons: list[Comparison]
    ran: bool | None = None  # it finished, or else ran out of memory
    fits: bool | None = None
    error: str | None = None
    warnings: list[str] = []  # noqa: RUF012


class Part(Result, frozen=True, kw_only=True):
    name: str
    forecast: float
    measured: float | None = None
    change_to_close_percent: float | None = None  # of this part alone; None if even removing it would not do


class Gap(Result, frozen=True, kw_only=True):
    """How far a measurement lies above the forecast, and the parts of the forecast, in the breakdown's unit."""

    breakdown: str
    total: str | None  # None where only parts were measured
    gap: float | None
    unexplained: float | None  # what is left of the gap after the measured parts
    parts: list[Part]


def forecast_of(case: Case) -> dict[str, Any] | InputError:
    try:
        result: dict[str, Any] = to_builtins(predict(case.job))
    except InputError as error:
        return error
    return result


def look_up(result: Any, metric: str) -> float | None:
    """The number at a path such as `stages.0.state_gib`."""
    for step in metric.split("."):
        if isinstance(result, list | tuple):
            result = {str(index): each for index, each in enumerate(result)}
        result = result.get(step) if isinstance(result, Mapping) else None
    return float(result) if isinstance(result, int | float) and not isinstance(result, bool) else None


def outcome_of(case: Case, forecast: dict[str, Any] | InputError) -> Outcome:
    result = {} if isinstance(forecast, InputError) else forecast
    comparisons = [_comparison(case, metric, result) for metric in case.measured if metric != "oom"]
    ran = True if "step_time_s" in case.measured else None
    if "oom" in case.measured:
        ran = not case.measured["oom"]
    error = forecast if isinstance(forecast, InputError) else None
    if "shortfall_gib" in result and any(each.forecast is None for each in comparisons):
        ways_out = "; ".join(result["would_fit"]) or "the plan that ran"
        error = InputError(
            f"the job lacks {result['shortfall_gib']:.3g} GiB a GPU, so it has no speed; --set one of: {ways_out}."
        )
    elif result and (missing := [each.metric for each in comparisons if each.forecast is None]):
        error = unknown("measured", "key of this job's result:", missing[0], _paths(result))
    elif result and ran is not None and "fits" not in result:
        error = InputError("measured.oom: this kind of job has no verdict on fit; remove it.")
    return Outcome(
        id=case.id,
        suite=case.suite,
        place=case.place,
        comparisons=comparisons,
        ran=ran,
        fits=result.get("fits"),
        error=None if error is None else str(error),
        warnings=result.get("warnings", []),
    )


def _comparison(case: Case, metric: str, result: dict[str, Any]) -> Comparison:
    measured, forecast, limits = case.measured[metric], look_up(result, metric), result.get(_RANGES.get(metric, ""))
    return Comparison(
        id=case.id,
        suite=case.suite,
        metric=metric,
        measured=measured,
        forecast=forecast,
        error_percent=math.inf if forecast is None else 100 * (forecast / measured - 1),
        forecast_range=(limits[0], limits[1]) if limits else None,
        inside_range=bool(limits and limits[0] <= measured <= limits[1]) if metric in _RANGES else None,
    )


def _paths(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key != "job":
                yield from _paths(inner, f"{path}.{key}" if path else str(key))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path


def gaps_of(case: Case, result: dict[str, Any]) -> list[Gap]:
    gaps = []
    for breakdown, totals in _BREAKDOWNS.items():
        parts: dict[str, float] = result.get(breakdown, {})
        measured = {name: case.measured[path] for name in parts if (path := f"{breakdown}.{name}") in case.measured}
        total = next((each for each in totals if each in case.measured and each in result), None)
        if not parts or not (total or measured):
            continue
        gap = case.measured[total] - result[total] if total else None
        left = None if gap is None else gap - sum(size - parts[name] for name, size in measured.items())
        shown = [
            Part(name=name, forecast=size, measured=measured[name])
            if name in measured
            else Part(name=name, forecast=size, change_to_close_percent=_change_percent(size, left))
            for name, size in sorted(parts.items(), key=lambda each: -each[1])
            if size > 0 or name in measured
        ]
        gaps.append(Gap(breakdown=breakdown, total=total, gap=gap, unexplained=left, parts=shown))
    return gaps


def _change_percent(size: float, gap: float | None) -> float | None:
    return None if gap is None or size + gap < 0 else 100 * gap / size


class Score(Result, frozen=True, kw_only=True):
    suite: str
    metric: str
    count: int
    error_percent: float  # the median of the absolute errors; for `oom`, the share of wrong verdicts
    p90_percent: float | None = None
    bias_percent: float | None = None  # the median of the signed errors
    inside_range_percent: float | None = None
    wrong: int | None = None


class Validation(Result, frozen=True, kw_only=True):
    scores: list[Score]
    overall: list[Score]
    worst: list[Comparison]
    unanswered: list[str]
    cases: list[Outcome]
    gaps: list[Gap] | None = None  # of a single case
    assumed: list[str]
    warnings: list[str]


def validate(
    sources: Source | Iterable[Source] | None = None,
    fields: Mapping[str, Any] | None = None,
    *,
    case: str | None = None,
    worst: int = 5,
) -> Validation:
    """Score forecasts against measurements: files, or runs as dicts with `job` and `measured`.

    Without sources, the published runs that ship with flopcast. `fields` such as {"calibration": "my.json"} are set in
    every job. `case` keeps only the case of that id. A job that cannot be forecast counts as wrong, and is named in
    `unanswered`; a file that cannot be read raises InputError.
    """
    notes = Notes()
    worst = checked_value(worst, Annotated[int, Meta(ge=0, le=10**6)], "worst")
    if sources is None:
        notes.assume("cases", "the published runs that ship with flopcast")
        sources = PUBLISHED
    cases = cases_of(sources, fields, notes)
    return score_cases(cases if case is None else [_named(cases, case)], worst, notes)


def cases_of(sources: Source | Iterable[Source], fields: Mapping[str, Any] | None, notes: Notes) -> list[Case]:
    fields = dict(fields or {})
    if fields.get("calibration") is not None:  # a bad file is one error, and a good one is read once
        given = checked_value(to_builtins(fields["calibration"], enc_hook=str), str | dict[str, Any], "calibration")
        fields["calibration"] = to_builtins(load_calibration(given))
    return read_cases([sources] if isinstance(sources, str | PathLike | Mapping) else sources, fields, notes)


def _named(cases: list[Case], name: str) -> Case:
    found = [each for each in cases if each.id == name] or [each for each in cases if each.id.endswith(f"/{name}")]
    if not found:
        raise unknown("case", "id", name, [each.id for each in cases])
    if len({each.id for each in found}) > 1:
        raise InputError(f"case: {quoted(name)} ends both {found[0].id} and {found[-1].id}; give the whole id.")
    if len(found) > 1:
        raise InputError(f"case: {quoted(name)} is at {found[0].place} and at {found[1].place}; give each its own id.")
    return found[0]


def score_cases(cases: Sequence[Case], worst: int = 5, notes: Notes | None = None) -> Validation:
    notes, gaps = (notes or Notes()).copy(), None
    outcomes, suites = [], defaultdict(list)
    for case in cases:
        forecast = forecast_of(case)
        outcomes.append(outcome_of(case, forecast))
        suites[case.suite].append(outcomes[-1])
        if len(cases) == 1 and not isinstance(forecast, InputError):
            gaps = gaps_of(case, forecast)
            notes.assumed += forecast["assumed"]
            notes.warnings += forecast["warnings"]
    if len(cases) > 1 and (warned := [each for each in outcomes if each.warnings]):
        share = f"{len(warned):,} of {len(cases):,} forecasts"
        notes.warn(f"There are warnings on {share}; --case ID shows them. On {warned[0].id}: {warned[0].warnings[0]}")
    answered = (each for outcome in outcomes for each in outcome.comparisons if each.forecast is not None)
    return Validation(
        scores=[score for suite, members in suites.items() for score in _scores(suite, members)],
        overall=list(_scores(ALL_SUITES, outcomes)),
        worst=sorted(answered, key=lambda each: -abs(each.error_percent))[:worst],
        unanswered=[each.id for each in outcomes if each.error],
        cases=outcomes,
        gaps=gaps,
        assumed=notes.assumed,
        warnings=notes.warnings,
    )


def _scores(suite: str, outcomes: list[Outcome]) -> Iterator[Score]:
    by_metric = defaultdict(list)
    for outcome in outcomes:
        for comparison in outcome.comparisons:
            by_metric[comparison.metric].append(comparison)
    for metric, comparisons in by_metric.items():
        errors = [each.error_percent for each in comparisons]
        sizes, inside = sorted(map(abs, errors)), [each.inside_range for each in comparisons]
        yield Score(
            suite=suite,
            metric=metric,
            count=len(errors),
            error_percent=statistics.median(sizes),
            p90_percent=sizes[math.ceil(0.9 * len(sizes)) - 1],
            bias_percent=statistics.median(errors),
            inside_range_percent=None if None in inside else 100 * inside.count(True) / len(inside),
        )
    if verdicts := [each for each in outcomes if each.ran is not None]:
        wrong = sum(each.fits is not each.ran for each in verdicts)
        yield Score(
            suite=suite, metric="oom", count=len(verdicts), error_percent=100 * wrong / len(verdicts), wrong=wrong
        )
