"""Finding the fastest plans: screen them all, then simulate in order of bound until no other can win."""

import time
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, structs

from flopcast.errors import InputError
from flopcast.explore.fixes import Fix, fixes_for
from flopcast.explore.portions import remembered_portions
from flopcast.explore.race import Race
from flopcast.explore.screen import Screen
from flopcast.explore.variants import is_serving, training_job
from flopcast.forecast.evidence import general_error
from flopcast.forecast.resolve import set_up
from flopcast.forecast.result import Prediction, Result
from flopcast.forecast.training import prediction_of
from flopcast.job.schema import Degree, Job
from flopcast.job.validate import checked_value
from flopcast.notes import Notes
from flopcast.software.profile import ANYTHING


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
    found = _search(job, top, counts=True)
    fixes = fixes_for(job, found.closest, fastest_plan) if found.closest else None
    return structs.replace(found, fixes=fixes, seconds=time.perf_counter() - started_s)


def fastest_plan(job: Job) -> Prediction:
    """The best plan, with the search's warnings, or the closest if none fits. It looks for no fixes."""
    found = _search(job, top=1, counts=False)
    result = found.closest or found.plans[0]
    return structs.replace(result, warnings=result.warnings + found.warnings)


def _search(job: Job, top: int, *, counts: bool) -> SearchResult:
    """With `counts`, every layout's memory is computed. Without, only that of layouts that may win."""
    started_s = time.perf_counter()
    fixed, notes = job.plan, Notes()
    setup = set_up(job, gpus_of(job, notes), notes)
    work = setup.work
    if job.research:
        stack = structs.replace(work.machine.stack, launch=ANYTHING)
        work = structs.replace(work, machine=structs.replace(work.machine, stack=stack))
    race, layouts, fitting, leanest = Race(work, fixed, top), 0, 0, []
    for portion in remembered_portions(work, fixed):
        screen = Screen(work, portion, fixed)
        if counts:
            screen.weigh()
        for rows, rough_s in screen.rounds():
            if not len(rows := rows[rough_s <= race.cutoff_s]):
                break
            race.enter(*screen.bounded(rows))
        layouts, fitting = layouts + len(screen.plans), fitting + int(screen.fits.sum())
        least = int(screen.reserved_bytes.argmin())
        leanest.append((screen.reserved_bytes[least], screen.plans.take([least])))

    winners, _, gap = race.finish()
    results = [prediction_of(setup, each, fixed.stage_layers) for each in winners]
    if job.research:
        results = _with_launchable(results, job, top)
    closest = min(leanest, key=lambda each: each[0])[1]
    stopped = f"The search stopped after {race.simulated} simulations; an untried plan may beat the last by {gap:.1%}."
    return SearchResult(
        plans=_ranked(results),
        closest=None if results else prediction_of(setup, closest, fixed.stage_layers),
        layouts=layouts,
        fitting=fitting,
        simulated=race.simulated,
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
        launchable = _search(structs.replace(job, research=None), top, counts=False).plans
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
