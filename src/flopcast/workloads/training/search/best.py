"""Finding the fastest plans: screen them all, then simulate in order of bound until no other can win."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.progress import count_done
from flopcast.job.edit import edited
from flopcast.job.schema import Degree, Job, Plan, Top, model_parallel_gpus
from flopcast.job.validate import checked_value
from flopcast.results.effects import with_input_warnings
from flopcast.results.evidence import general_error
from flopcast.results.result import Result, amended
from flopcast.software.profile import ANYTHING
from flopcast.workloads.training.fit import NO_MARGIN, Margin, default_margin
from flopcast.workloads.training.forecast import prediction_of
from flopcast.workloads.training.launch import job_warnings
from flopcast.workloads.training.launch.defaults import usual_software
from flopcast.workloads.training.memory import capacity_bytes
from flopcast.workloads.training.plans import Plans
from flopcast.workloads.training.resolve import Setup, set_up
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.fixes import Fix, fixes_for, way_to_the_margin
from flopcast.workloads.training.search.nearby import advice, faster_nearby
from flopcast.workloads.training.search.race import Preference, Race
from flopcast.workloads.training.search.screen import Screen, remembered_portions
from flopcast.workloads.training.search.variants import training_job
from flopcast.workloads.training.written_plan import gpus_to_fill

ONLY_TIGHT = "Every layout that the job allows is tight in memory. `flopcast fewest-gpus` finds a safe count."


class SearchResult(Result, frozen=True, kw_only=True):
    """The best training plans for a job. docs/results.md explains each key."""

    plans: list[Prediction]  # best first; empty when nothing fits
    closest: Prediction | None = None  # when nothing fits, the plan that needs the least memory
    fixes: list[Fix] | None = None  # when nothing fits, nearby jobs that do, cheapest first
    nearby: list[Fix] | None = None  # a nearby batch, or fewer GPUs, that trains much faster
    margin_cost: float | None = None  # the share by which the memory margin lengthens the winner's step
    layouts: int
    fitting: int
    simulated: int
    gap: float  # a plan that was not simulated could be this share faster than the last one listed
    seconds: float
    warnings: list[str]


def search_training(job: Job | Mapping[str, Any], top: int) -> SearchResult:
    started_s = time.perf_counter()
    job, top = training_job(job), checked_value(top, Top, "top")
    found = _search(job, top, exhaustive=True)
    fixes = fixes_for(job, found.closest, fastest_plan) if found.closest else None
    nearby = faster_nearby(job, found.plans[0], fastest_plan) if found.plans else []
    warnings = [*found.warnings, *(advice(fix, found.plans[0]) for fix in nearby)]
    if ONLY_TIGHT in warnings and (way_out := way_to_the_margin(job, found.plans[0], fastest_plan)):
        warnings[warnings.index(ONLY_TIGHT)] = f"No layout keeps the memory margin. To keep it, {way_out}."
    seconds = time.perf_counter() - started_s
    found = structs.replace(found, fixes=fixes, nearby=nearby or None, warnings=warnings, seconds=seconds)
    return with_input_warnings(job, found)


def quick_search(job: Job, top: int = 1) -> SearchResult:
    """For studies. It looks for no fixes."""
    return _search(job, top, exhaustive=False)


def fastest_plan(job: Job) -> Prediction:
    """The best plan, with the search's warnings, or the closest if none fits."""
    found = quick_search(job)
    result = found.closest or found.plans[0]
    result = amended(result, warnings=list(dict.fromkeys(result.warnings + found.warnings)))
    return with_input_warnings(job, result, is_searched=True)


def _search(job: Job, top: int, *, exhaustive: bool) -> SearchResult:
    """An exhaustive search counts the layouts that fit, and prices the margin. Otherwise only contenders are sized."""
    started_s, notes = time.perf_counter(), Notes()
    setup = set_up(job, gpus_of(job, notes), notes)
    if setup.work.trainer and job.plan.zero is None and (setup.work.machine.cluster.gpus > 1 or job.plan.offload):
        return _over_zero_stages(job, setup.work.machine.stack.launch.zero, top, exhaustive=exhaustive)
    margin = default_margin(setup) if job.system.headroom_gib is None else NO_MARGIN
    try:
        scan = _scan(setup, job.plan, ({NO_MARGIN: 1} if exhaustive else {}) | {margin: top}, exhaustive=exhaustive)
    except InputError as refusal:
        software, why = usual_software(setup.train, job.plan, setup.work.machine.cluster.chip)
        if job.software or not why:
            raise
        raise InputError(f"{refusal} The software is {software} by default: {why}.") from None
    race, warnings = scan.races[margin], job_warnings(setup.work)
    winners, _, gap = race.finish()
    if not winners and scan.fitting:
        # The fastest of the tight plans would be the likeliest to fail, and the leanest may be very slow.
        share = min(margin.flat_share, margin.pipeline_share, capacity_bytes(setup.work) / scan.least_bytes - 1) / 2
        [race] = _scan(setup, job.plan, {Margin(share, share): top}, exhaustive=False).races.values()
        winners, _, gap = race.finish()
        warnings.append(ONLY_TIGHT)
    results = [prediction_of(setup, plan, job.plan.stage_layers) for plan in winners]
    if job.research:
        results = _with_launchable(results, job, top)
    margin_cost = None
    if exhaustive and margin is not NO_MARGIN and winners and results[0].is_safe:
        bare = scan.races[NO_MARGIN]
        margin_cost = max(0.0, round(race.step_time_s(winners[0]) / bare.step_time_s(bare.finish().winners[0]) - 1, 9))
    if gap:
        untried = f"an untried plan may beat the last by {gap:.1%}"
        warnings.append(f"The search stopped after {race.simulated} simulations; {untried}.")
    return SearchResult(
        plans=with_near_ties(results),
        closest=None if results else prediction_of(setup, scan.leanest, job.plan.stage_layers),
        margin_cost=margin_cost,
        layouts=scan.layouts,
        fitting=scan.fitting,
        simulated=race.simulated,
        gap=gap,
        seconds=time.perf_counter() - started_s,
        warnings=warnings,
    )


def _over_zero_stages(job: Job, stages: tuple[int, ...], top: int, *, exhaustive: bool) -> SearchResult:
    """Under the Trainer, sharding changes the formats of the weights, so each ZeRO stage is a search of its own."""
    searches, refusals = [], []
    for zero in stages:
        try:
            searches.append(_search(edited(job, {"plan.zero": zero}), top, exhaustive=exhaustive))
        except InputError as refusal:
            refusals.append(refusal)
    if not searches:
        raise refusals[0]

    def merit(result: Prediction) -> tuple[bool, bool, float]:
        return not result.fits, not result.is_safe, result.step_time_s if result.fits else result.peak_reserved_gib

    best = min(searches, key=lambda search: merit(search.closest or search.plans[0]))
    plans = sorted((plan for search in searches for plan in search.plans), key=merit)
    plans = [amended(plan, too_close_to_call=None) for plan in plans if plan.is_safe == plans[0].is_safe]
    counts = {name: sum(getattr(search, name) for search in searches) for name in ("layouts", "fitting", "simulated")}
    return structs.replace(best, plans=with_near_ties(plans[:top]), **counts)


class _Scan(NamedTuple):
    races: dict[Margin, Race]
    layouts: int
    fitting: int
    leanest: Plans
    least_bytes: float  # the memory that the leanest plan reserves


def _scan(setup: Setup, fixed: Plan, tops: Mapping[Margin, int], *, exhaustive: bool) -> _Scan:
    """One pass over the space, which enters the promising plans in a race for each margin."""
    work, preference = setup.work, Preference(setup)
    if setup.job.research:
        stack = structs.replace(work.machine.stack, launch=ANYTHING)
        work = structs.replace(work, machine=structs.replace(work.machine, stack=stack))
    races = {margin: Race(work, fixed, top, preference) for margin, top in tops.items()}
    layouts, fitting, leanest = 0, 0, []
    for portion in remembered_portions(work, fixed):
        screen = Screen(work, portion, fixed)
        if exhaustive:
            screen.weigh()
        for rows, rough_s in screen.rounds():
            if not (may_win := rough_s <= max(race.cutoff_s for race in races.values())).any():
                break
            rows, rough_s = rows[may_win], rough_s[may_win]
            rough_s = rough_s * preference.handicap(screen.plans.take(rows))
            screen.weigh(rows[rough_s <= max(race.cutoff_s for race in races.values())])
            for margin, race in races.items():
                race.enter(*screen.bounded(rows[rough_s <= race.cutoff_s], margin))
        layouts, fitting = layouts + len(screen.plans), fitting + int(screen.fits.sum())
        count_done("layout", len(screen.plans))
        least = int(np.where(screen.fits | ~screen.fits.any(), screen.reserved_bytes, np.inf).argmin())
        leanest.append((not screen.fits[least], float(screen.reserved_bytes[least]), screen.plans.take([least])))
    _, least_bytes, plan = min(leanest, key=lambda each: each[:2])
    return _Scan(races, layouts, fitting, plan, least_bytes)


def with_near_ties(ranked: list[Prediction]) -> list[Prediction]:
    """Marks the plans that may really be as fast as the first."""
    limit_s = ranked[0].step_time_s * (1 + general_error("layout_error")) if ranked else 0.0
    return [*ranked[:1], *(amended(result, too_close_to_call=result.step_time_s <= limit_s) for result in ranked[1:])]


def _with_launchable(results: list[Prediction], job: Job, top: int) -> list[Prediction]:
    """A research search prunes harder than the stack's own search, so the winners of that one are merged in."""
    try:
        launchable = _search(structs.replace(job, research=None), top, exhaustive=False).plans
    except InputError:
        return results

    def split(result: Prediction) -> tuple[int | None, ...]:
        return result.job.plan.tp, result.job.plan.cp, result.job.plan.pp, result.job.plan.ep

    for new in (result for result in launchable if result.is_safe or not any(other.is_safe for other in results)):
        if all(new.step_time_s < kept.step_time_s for kept in results if split(kept) == split(new)):
            new = amended(new, too_close_to_call=None, job=structs.replace(new.job, research=True))
            results = [new, *(kept for kept in results if split(kept) != split(new))]
    return sorted(results, key=lambda each: each.step_time_s)[:top]


def gpus_of(job: Job, notes: Notes) -> int:
    plan = job.plan
    if job.system.gpus is None and plan.dp is None:
        if filled := gpus_to_fill(job):
            return int(checked_value(notes.default("system.gpus", None, filled, "whole instances"), Degree, "plan"))
        if job.train and job.train.lora_rank and not (plan.tp or plan.pp or plan.cp or plan.ep):
            return int(notes.default("system.gpus", None, 1, "for LoRA; --gpus N gives more"))
        raise InputError("system.gpus: missing; a search needs the number of GPUs (--gpus 512).")
    degrees = (plan.dp or 1) * model_parallel_gpus(plan)
    gpus = notes.default("system.gpus", job.system.gpus, degrees, "the product of the degrees given")
    return int(checked_value(gpus, Degree, "system.gpus"))
