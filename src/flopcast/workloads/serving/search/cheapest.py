"""Finding the cheapest deployments that meet a serving job's limits."""

import time
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.job.schema import Job, Plan, PrefillSplit, Top
from flopcast.job.validate import checked_job, checked_value
from flopcast.results.effects import with_input_warnings
from flopcast.results.result import Result, amended
from flopcast.workloads.serving.forecast import Fleet, fleets_of, forecast, leaner_settings, predict_serving
from flopcast.workloads.serving.replica import Degrees
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.choices import (
    Choice,
    candidates_of,
    chooses_formats,
    has_choices,
    has_load,
    marked,
    searched,
    services_of,
    trials_for,
    with_cheapest_prefill_gpus,
)
from flopcast.workloads.serving.search.frontier import FrontierPoint, explore, frontier_of
from flopcast.workloads.serving.search.hourly import Hourly, hourly_of
from flopcast.workloads.serving.search.margin import FleetMargin, margin_of
from flopcast.workloads.serving.search.ranking import in_order
from flopcast.workloads.serving.search.rental import Rental, rental_of
from flopcast.workloads.serving.search.routers import OtherRouter, other_router
from flopcast.workloads.serving.search.sizes import order_of
from flopcast.workloads.serving.search.space import splits
from flopcast.workloads.serving.search.trials import Candidate, Trial, Trials
from flopcast.workloads.serving.search.verdicts import (
    Unmet,
    against_larger,
    against_one_pool,
    closest_of,
    cost_of_memory_margin,
    left_out,
    share_with_pools,
    smallest_near,
    unmet_by,
    verdict_on,
)

ONLY_TIGHT = "No fleet keeps the margin, so these are tight: a little more load, or another seed, may miss a limit."
ONLY_TIGHT_MEMORY = "No fleet keeps a margin of memory, so these are tight: the engine may not start."
TRY_POOLS = "Separate prefill and decode pools may need fewer GPUs; try --disaggregated."
# A search of separate pools is slow. They get one, or else a mention, if they promise under this share of the cost.
WORTH_A_SEARCH, WORTH_A_MENTION = 0.6, 0.7
MOST_RUNNER_UP, FEW_GPUS = 1.25, 4  # a row may cost this many times the winner, or as much as this many GPUs more


class FleetResult(Result, frozen=True, kw_only=True):
    plans: list[ServingPrediction]  # cheapest first; empty when nothing fits or nothing meets the limits
    margin: FleetMargin | None = None  # of the winner, if it is tight, or its load has a rate or is drawn at random
    rental: Rental | None = None  # of the winner, unless the job gives its GPUs
    pools: ServingPrediction | None = None  # the winner with `serve.disaggregated`, where that saves much
    other_router: OtherRouter | None = None
    hourly: Hourly | None = None
    closest: ServingPrediction | None = None
    unmet: Unmet | None = None
    fixes: list[ServingPrediction] | None = None  # when nothing fits, nearby jobs that do, cheapest first
    frontier: list[FrontierPoint] | None = None  # when the job gives no load
    layouts: int
    simulated: int
    seconds: float
    warnings: list[str]


def search_fleet(job: Job | Mapping[str, Any], top: int = 5) -> FleetResult:
    started_s = time.perf_counter()
    job, top = checked_job(job), checked_value(top, Top, "top")
    found = _exactly(job) if _is_one_deployment(job) else _search(job, top, in_detail=True)
    fixes = _fixes(job) if found.closest and not found.closest.fits else None
    return structs.replace(with_input_warnings(job, found), fixes=fixes, seconds=time.perf_counter() - started_s)


def cheapest_fleet(job: Job) -> FleetResult:
    """The winner of `search_fleet` alone, for a study. What a plan leaves open in a closed loop is searched too."""
    if _is_one_deployment(job) and (job.plan.prefill or not _leaves_a_choice(job)):
        return with_input_warnings(job, _exactly(job))
    return with_input_warnings(job, _search(job, 1, in_detail=False))


def keeps_margin(job: Job) -> bool:
    """The job's own deployment holds, as a search's winner must."""
    service = Service(job, Notes()).with_memory_margin()
    candidate = Candidate(service, *fleets_of(service))
    return candidate.starts and trials_for(service).judge(candidate).passes


def _is_one_deployment(job: Job) -> bool:
    """A closed loop, a plan and no limits ask for that deployment's speed."""
    serve = job.serve
    assert serve is not None
    has_more = serve.max_ttft_s or serve.max_tpot_s or has_choices(serve) or serve.hourly_rates
    has_pools_to_size = serve.disaggregated and not job.plan.prefill
    return bool(serve.concurrency) and job.plan != Plan() and not (has_more or has_pools_to_size)


def _leaves_a_choice(job: Job) -> bool:
    return not (job.plan.tp and job.plan.pp) or len(candidates_of(job, services_of(job)[0][0])) > 1


def _search(job: Job, top: int, *, in_detail: bool) -> FleetResult:
    """The winner comes first, and is the same for any `top`. Margins are given up only if nothing keeps them."""
    services, warnings = services_of(job)
    services, tightness = with_cheapest_prefill_gpus(job, services), []
    choices = first_tries = [searched(job, each.with_memory_margin(), trials_for(each)) for each in services]
    spare = choices[0].trials.spare
    if not any(each.winner for each in choices):
        choices = [searched(job, each, first.trials) for each, first in zip(services, first_tries, strict=True)]
    if spare and not any(each.winner for each in choices):
        choices, tightness = [searched(job, each, Trials(each.serve, 0.0)) for each in services], [ONLY_TIGHT]
    rows = _rows(choices, top)
    layouts = sum(len(each.candidates) for each in choices)
    warnings += (rows[0][1] if rows else choices[0]).service.export_warnings()
    plans = [marked(trial.result) if chooses_formats(job) else trial.result for trial, _ in rows if trial.result]
    found = FleetResult(plans=plans, layouts=layouts, simulated=0, seconds=0, warnings=warnings)
    if not rows:
        return _counted(_with_closest(found, job, choices), choices + first_tries)
    winner, choice = rows[0]
    if not winner.candidate._replace(service=winner.candidate.service.with_memory_margin()).starts:
        tightness.append(ONLY_TIGHT_MEMORY)
    warnings, is_sized = [*tightness, *left_out(job, choices, rows), *warnings], in_detail and has_load(job)
    if is_sized and not tightness:
        warnings += cost_of_memory_margin(job, winner, choice, services[choices.index(choice)])
    if spare or tightness:
        margin = margin_of(winner, choice.ranking, spare, is_kept=not tightness, in_detail=is_sized)
        found = structs.replace(found, margin=margin)
    if in_detail:
        found = _in_detail(found, job, winner, choice, choices)
    found = _counted(structs.replace(found, warnings=warnings), choices + first_tries)
    is_free = is_sized and job.plan == Plan() and not job.system.gpus
    return _with_other_pooling(found, job, winner, choices) if is_free else found


def _with_other_pooling(found: FleetResult, job: Job, winner: Trial, choices: list[Choice]) -> FleetResult:
    """Compares the winner with the other way to pool its GPUs, unless the job rules separate pools out."""
    serve = job.serve
    assert serve is not None
    if serve.disaggregated is False:
        return found
    other = structs.replace(job, serve=structs.replace(serve, disaggregated=not serve.disaggregated))
    if serve.disaggregated:
        remark = against_one_pool(found.plans[0], _search(other, 1, in_detail=False).plans)
        return structs.replace(found, warnings=[*found.warnings, remark])
    if (share := share_with_pools(winner, choices)) >= WORTH_A_SEARCH:
        return structs.replace(found, warnings=[*found.warnings, TRY_POOLS]) if share < WORTH_A_MENTION else found
    try:
        apart = _search(other, 1, in_detail=False)
    except InputError:  # the engine cannot launch them
        return found
    is_safe = not {ONLY_TIGHT, ONLY_TIGHT_MEMORY} & set(apart.warnings)
    cheaper = (each for each in apart.plans if is_safe and order_of(each)[0] < order_of(found.plans[0])[0])
    return structs.replace(found, pools=next(cheaper, None), simulated=found.simulated + apart.simulated)


def _counted(found: FleetResult, choices: list[Choice]) -> FleetResult:
    return structs.replace(found, simulated=sum(trials.simulated for trials in {each.trials for each in choices}))


def _rows(choices: list[Choice], top: int) -> list[tuple[Trial, Choice]]:
    """Each GPU and format's winner has a place before any other split has."""
    rows = sorted(((each.winner, each) for each in choices if each.winner), key=_row_order)
    if 0 < len(rows) < top:
        best = rows[0][0]
        bar = best.cost * max(MOST_RUNNER_UP, 1 + FEW_GPUS / best.candidate.gpus)
        room = top - len(rows)
        others = [(trial, choice) for own, choice in rows for trial in choice.ranking.runners_up(own, bar, 1 + room)]
        rows[1:] = sorted(rows[1:] + sorted(others, key=_row_order)[:room], key=_row_order)
    return rows[:top]


def _row_order(row: tuple[Trial, Choice]) -> tuple[float, bool, float]:
    return in_order(row[0])


def _in_detail(found: FleetResult, job: Job, winner: Trial, choice: Choice, choices: list[Choice]) -> FleetResult:
    assert job.serve is not None
    found = structs.replace(found, rental=None if job.system.gpus else rental_of(winner.candidate))
    if not has_load(job):
        explore([sizes for each in choices for sizes in each.ranking.shallowest])
        trials = [trial for each in choices for trial in each.trials.done]
        return structs.replace(found, frontier=frontier_of(trials, winner))
    is_free, spare = not (job.plan.dp or job.system.gpus), choice.trials.spare
    return structs.replace(
        found,
        other_router=other_router(winner, choice.ranking, spare) if is_free else None,
        hourly=hourly_of(winner, choice.ranking, spare, job.serve.hourly_rates),
    )


def _with_closest(found: FleetResult, job: Job, choices: list[Choice]) -> FleetResult:
    if not (closest := closest_of(choices)):
        return structs.replace(found, closest=_leanest(choices[0].service, choices[0].candidates))
    shown = smallest_near(closest, job, choices)
    unmet = unmet_by(shown)
    warnings = [verdict_on(shown, unmet), *against_larger(unmet, closest)]
    return structs.replace(found, closest=shown, unmet=unmet, warnings=warnings)


def _exactly(job: Job) -> FleetResult:
    result = predict_serving(job)
    plans, closest = ([result], None) if result.fits else ([], result)
    return FleetResult(plans=plans, closest=closest, layouts=1, simulated=len(plans), seconds=0, warnings=[])


def _leanest(service: Service, candidates: list[Degrees]) -> ServingPrediction:
    plan, gpus = service.job.plan, service.job.system.gpus
    deepest = {each._replace(pp=1): each for each in candidates}.values()
    degrees = max(deepest, key=lambda each: service.memory(each, service.settings(1, Notes(), each)).fit.spare_bytes)
    prefill = Fleet(splits(service, plan.prefill, None, "plan.prefill")[-1], 1) if plan.prefill else None
    return forecast(service, Fleet(degrees, plan.dp or max(1, (gpus or 0) // degrees.gpus)), prefill)


def _fixes(job: Job) -> list[ServingPrediction]:
    assert job.serve is not None
    changes = {
        f"serve.{name}={value}": structs.replace(job, serve=structs.replace(job.serve, **change))
        for change in leaner_settings(services_of(job)[0][0])
        for name, value in change.items()
    }
    if job.plan != Plan() or job.system.gpus:
        plan = Plan(prefill=job.plan.prefill and PrefillSplit())
        changes["more GPUs"] = structs.replace(job, plan=plan, system=structs.replace(job.system, gpus=None))
    fixes = []
    for change, other in changes.items():
        try:
            found = _exactly(other) if _is_one_deployment(other) else _search(other, 1, in_detail=False)
        except InputError:
            continue  # a format that the chip lacks, or a load that only the given plan can take
        is_format = change.startswith(("serve.weights", "serve.kv_cache"))
        fixes += [amended(marked(each) if is_format else each, change=change) for each in found.plans]
    return sorted(fixes, key=lambda each: -(each.tokens_per_s_per_gpu or 0))
