"""Finding the fastest plans: screen them all, then simulate in order of bound until no other can win."""

import time
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, structs

from flopcast.errors import InputError
from flopcast.explore.fixes import Fix, fixes_for
from flopcast.explore.screen import Screened, screen
from flopcast.explore.space import legal_plans
from flopcast.explore.variants import is_serving, training_job
from flopcast.forecast.evidence import general_error
from flopcast.forecast.resolve import set_up
from flopcast.forecast.result import Prediction, Result
from flopcast.forecast.training import batch_of, prediction_of
from flopcast.job.schema import Degree, Job, Plan
from flopcast.job.validate import checked_value
from flopcast.notes import Notes
from flopcast.software.profile import ANYTHING
from flopcast.training.plans import distinct_rows
from flopcast.training.step import step_time_s
from flopcast.training.tasks import Tasks
from flopcast.training.workload import Workload

SIMULATIONS_PER_RESULT = 100  # a count, not a time limit, so that a job always gives the same answer
_ROUNDING = 1 + 1e-9  # an exact bound may differ from its simulation in the last digits


class SearchResult(Result, frozen=True, kw_only=True):
    plans: list[Prediction]  # best first; empty when nothing fits
    closest: Prediction | None = None  # when nothing fits, the plan that needs the least memory
    fixes: list[Fix] | None = None  # when nothing fits, nearby jobs that do, cheapest first
    layouts: int
    fitting: int
    simulated: int
    gap: float  # a plan that was not simulated could be this share faster than the last one listed
    seconds: float
    warnings: list[str]


def search(job: Job | Mapping[str, Any], top: int = 5) -> Any:
    """The `top` fastest plans that fit. Plan fields that the job gives are fixed, and the rest are searched.

    Where the GPUs can be split at least `top` ways, each result is the best plan for a different split.
    A training job gives a `SearchResult`. A serving job gives a `FleetResult`: the cheapest that meet its limits.
    Raises InputError for bad input, and when the software can launch no plan at all.
    """
    if is_serving(job):
        from flopcast.explore.fleet import search_fleet

        return search_fleet(job, top)
    started_s = time.perf_counter()
    job, top = training_job(job), checked_value(top, Annotated[int, Meta(ge=1, le=1000)], "top")
    found = _search(job, top)
    fixes = fixes_for(job, found.closest, fastest_plan) if found.closest else None
    return structs.replace(found, fixes=fixes, seconds=time.perf_counter() - started_s)


def fastest_plan(job: Job) -> Prediction:
    """The best plan, with the search's warnings, or the closest if none fits. It looks for no fixes."""
    found = _search(job, top=1)
    result = found.closest or found.plans[0]
    return structs.replace(result, warnings=result.warnings + found.warnings)


def _search(job: Job, top: int) -> SearchResult:
    started_s = time.perf_counter()
    fixed, notes = job.plan, Notes()
    setup = set_up(job, gpus_of(job, notes), notes)
    work = setup.work
    if job.research:
        stack = structs.replace(work.machine.stack, launch=ANYTHING)
        work = structs.replace(work, machine=structs.replace(work.machine, stack=stack))
    screened = screen(work, legal_plans(work, fixed), fixed)
    winners, simulated, gap = _fastest(setup.work, screened, fixed, top)

    results = [prediction_of(setup, screened.fitting.take([row]), fixed.stage_layers) for row in winners]
    if job.research:
        results = _with_launchable(results, job, top)
    stopped = f"The search stopped after {simulated} simulations; an untried plan may beat the last by {gap:.1%}."
    return SearchResult(
        plans=_ranked(results),
        closest=None if results else prediction_of(setup, screened.leanest, fixed.stage_layers),
        layouts=screened.layouts,
        fitting=len(screened.fitting),
        simulated=simulated,
        gap=gap,
        seconds=time.perf_counter() - started_s,
        warnings=[stopped] if gap else [],
    )


def _ranked(results: list[Prediction]) -> list[Prediction]:
    ranked = sorted(results, key=lambda each: each.step_time_s)
    limit_s = ranked[0].step_time_s * (1 + general_error("layout_error")) if ranked else 0.0
    return [*ranked[:1], *(structs.replace(each, too_close_to_call=each.step_time_s <= limit_s) for each in ranked[1:])]


def _with_launchable(results: list[Prediction], job: Job, top: int) -> list[Prediction]:
    """The whole space is narrowed more than the software's own, whose winners it must not lose."""
    try:
        launchable = _search(structs.replace(job, research=None), top).plans
    except InputError:
        return results

    def split(result: Prediction) -> tuple[int | None, ...]:
        return result.job.plan.tp, result.job.plan.cp, result.job.plan.pp, result.job.plan.ep

    for new in launchable:
        if all(new.step_time_s < each.step_time_s for each in results if split(each) == split(new)):
            new = structs.replace(new, too_close_to_call=None, job=structs.replace(new.job, research=True))
            results = [new, *(each for each in results if split(each) != split(new))]
    return sorted(results, key=lambda each: each.step_time_s)[:top]


def gpus_of(job: Job, notes: Notes) -> int:
    plan = job.plan
    if job.system.gpus is None and plan.dp is None:
        raise InputError("system.gpus: missing; a search needs the number of GPUs (--gpus 512).")
    degrees = (plan.dp or 1) * (plan.tp or 1) * (plan.pp or 1) * (plan.cp or 1)
    gpus = notes.default("system.gpus", job.system.gpus, degrees, "the product of the degrees given")
    return int(checked_value(gpus, Degree, "system.gpus"))


def _fastest(work: Workload, screened: Screened, fixed: Plan, top: int) -> tuple[list[int], int, float]:
    """The winners' rows, the number of simulations, and the gap that is left if those ran out."""
    plans, bound_s = screened.fitting, screened.bound_s
    if not len(plans):
        return [], 0, 0.0
    splits, family = distinct_rows(plans.tp, plans.cp, plans.pp, plans.ep)
    if len(splits) < top:
        splits, family = distinct_rows(family, plans.micro_batch, plans.virtual_stages, plans.zero)
    top = min(top, len(splits))
    best_s = np.full(len(splits), np.inf)  # per family
    best_row: dict[int, int] = {}
    cutoff_s, simulated, gap = np.inf, 0, 0.0
    for index in np.argsort(bound_s, kind="stable"):
        if bound_s[index] * _ROUNDING >= cutoff_s:
            break
        if bound_s[index] * _ROUNDING >= best_s[family[index]]:
            continue
        if simulated >= SIMULATIONS_PER_RESULT * top and len(best_row) >= top:
            gap = float(1 - bound_s[index] / cutoff_s)
            break
        row, simulated = int(index), simulated + 1
        batch = batch_of(work, plans.take([row]), fixed.stage_layers)
        if (time_s := step_time_s(Tasks(batch))) < best_s[family[index]]:
            best_s[family[index]], best_row[int(family[index])] = time_s, row
            if len(best_row) >= top:
                cutoff_s = np.sort(best_s[list(best_row)])[top - 1]
    return [best_row[each] for each in sorted(best_row, key=lambda each: best_s[each])[:top]], simulated, gap
