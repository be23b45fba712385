"""Finding the cheapest deployments that meet a serving job's limits."""

import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta, structs

from flopcast.errors import InputError
from flopcast.explore.fleet_frontier import FrontierPoint, busiest, frontier_of
from flopcast.explore.fleet_sizes import ample, apart, confirmed, together
from flopcast.explore.fleet_space import splits, worth_trying
from flopcast.explore.fleet_trials import Trial, Trials
from flopcast.forecast.result import Result
from flopcast.forecast.service import Service
from flopcast.forecast.serving import Fleet, forecast, predict_serving
from flopcast.forecast.serving_fixes import leaner_settings
from flopcast.forecast.serving_result import ServingPrediction
from flopcast.job.schema import Job, Offer, Plan, Split
from flopcast.job.validate import checked_job, checked_value
from flopcast.notes import Notes
from flopcast.serving.replica import Degrees

FEWEST_KEPT = 5  # a full simulation may reorder those that a first look ranked


class Unmet(Result, frozen=True, kw_only=True):
    """The limit that binds."""

    field: str
    limit: float
    best: float  # the best that any deployment reached


class FleetResult(Result, frozen=True, kw_only=True):
    plans: list[ServingPrediction]  # cheapest first; empty when nothing fits or nothing meets the limits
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
    job, top = checked_job(job), checked_value(top, Annotated[int, Meta(ge=1, le=1000)], "top")
    found = _answer(job, max(top, FEWEST_KEPT))
    fixes = _fixes(job) if found.closest and not found.closest.fits else None
    plans = found.plans[:top]
    warnings = [*found.warnings, *_gpus_left_out(job, plans)]
    return structs.replace(found, plans=plans, fixes=fixes, warnings=warnings, seconds=time.perf_counter() - started_s)


def cheapest_fleet(job: Job, *, quick: bool = False) -> FleetResult:
    """For a study: it looks for no fixes, and searches what a plan leaves open in a closed loop too.

    A `quick` search simulates in full only the deployment that a first look ranks best.
    """
    if _is_one_deployment(job) and (job.plan.prefill or not _leaves_a_choice(job)):
        return _exactly(job)
    found = _search(job, 1 if quick else FEWEST_KEPT, quick=quick)
    return _search(job, FEWEST_KEPT) if quick and found.simulated and not found.plans else found


def _gpus_left_out(job: Job, plans: list[ServingPrediction]) -> Iterator[str]:
    """For each GPU that is named and has none of the plans: its best, or why it has none."""
    if not (plans and job.serve and job.serve.other_gpus):
        return
    shown = {(each.gpu_name, each.job.system.usd_per_gpu_hour) for each in plans}
    for service in _services(job):
        if (service.chip.name, service.job.system.usd_per_gpu_hour) in shown:
            continue
        alone = structs.replace(job, system=service.job.system, serve=structs.replace(job.serve, other_gpus=None))
        found = cheapest_fleet(alone, quick=True)
        if found.plans:
            best = found.plans[0]
            cost = f"${best.usd_per_million_tokens:.3g} a million output tokens"
            why = f"Its best takes {best.gpus:,} GPU{'s' * (best.gpus > 1)} and {cost}."
        else:
            why = " ".join(found.warnings) or "No layout fits in its memory."
        yield f"{service.chip.name} is not among the cheapest. {why}"


def _answer(job: Job, top: int) -> FleetResult:
    return _exactly(job) if _is_one_deployment(job) else _search(job, top)


def _is_one_deployment(job: Job) -> bool:
    """A closed loop, a plan and no limits ask for that deployment's speed."""
    serve = job.serve
    assert serve is not None
    has_more = (
        serve.max_ttft_s or serve.max_tpot_s or serve.other_gpus or (serve.disaggregated and not job.plan.prefill)
    )
    return bool(serve.concurrency) and job.plan != Plan() and not has_more


def _leaves_a_choice(job: Job) -> bool:
    return not (job.plan.tp and job.plan.pp) or len(splits(next(_services(job)), job.plan, job.system.gpus)) > 1


def _search(job: Job, top: int, *, quick: bool = False) -> FleetResult:
    serve, trials, winners = job.serve, Trials(quick=quick), list[Trial]()
    assert serve is not None
    has_load, is_apart = serve.concurrency or serve.rate or serve.trace, serve.disaggregated or job.plan.prefill
    if is_apart and not (serve.rate or serve.trace):
        raise InputError("serve.rate: missing; separate pools are sized for a rate or a trace, so give one.")
    gpus = None if is_apart else job.system.gpus
    spaces = [(each, splits(each, job.plan, gpus)) for each in _services(job)]
    for service, candidates in spaces:
        own = worth_trying(service, candidates)
        size = busiest if not has_load else apart if is_apart else together
        winners = sorted([*winners, *size(trials, service, own, top, winners)], key=lambda each: each.cost)[:top]
    winners = sorted(filter(None, (confirmed(trials, each) for each in winners)), key=lambda each: each.cost)
    found = FleetResult(
        plans=[each.result() for each in winners],
        frontier=None if has_load else frontier_of(trials.done),
        layouts=sum(len(candidates) for _, candidates in spaces),
        simulated=len(trials.done),
        seconds=0,
        warnings=[],
    )
    if winners:
        return found
    if trials.done:
        closest, unmet, warning = _binding(trials.done)
        asked = next(service for service, _ in spaces if service.job is closest.service.job)
        if has_load and closest.service is not asked:  # it was tried with one request at a time
            prefill = closest.prefill and ample(asked, closest.prefill.degrees, "prefill")
            closest = trials.run(asked, ample(asked, closest.fleet.degrees, "decode" if prefill else "both"), prefill)
        return structs.replace(found, closest=closest.result(), unmet=unmet, warnings=[warning])
    return structs.replace(found, closest=_leanest(*spaces[0]))


def _exactly(job: Job) -> FleetResult:
    result = predict_serving(job)
    plans, closest = ([result], None) if result.fits else ([], result)
    return FleetResult(plans=plans, closest=closest, layouts=1, simulated=len(plans), seconds=0, warnings=[])


def _services(job: Job) -> Iterator[Service]:
    """One for each kind of GPU."""
    serve = job.serve
    assert serve is not None
    offers = [Offer(gpu=job.system.gpu, usd_per_gpu_hour=job.system.usd_per_gpu_hour), *(serve.other_gpus or ())]
    if len(offers) > 1 and not all(each.usd_per_gpu_hour for each in offers):
        raise InputError("system.usd_per_gpu_hour: GPUs are compared by price; give one for each, as --price 2.5,3.5.")
    searched: dict[str, Any] = (
        {} if serve.concurrency or serve.rate or serve.trace else {"concurrency": 1, "requests": 1}
    )
    for offer in offers:
        own = structs.replace(serve, other_gpus=None, disaggregated=None, **searched)
        yield Service(
            structs.replace(job, system=structs.replace(job.system, **structs.asdict(offer)), serve=own), Notes()
        )


def _binding(trials: list[Trial]) -> tuple[Trial, Unmet, str]:
    """The limit that is farthest out of reach on its own, or else the one that the closest deployment misses."""
    trials = [each for each in trials if not each.passes] or trials  # a full run has overruled those that passed
    stable = [each for each in trials if each.load_share < 1]
    closest = min(stable or trials, key=lambda each: max(each.excess.values()) if stable else each.load_share)
    serve, rate = closest.service.serve, closest.service.load.offered_rate or 0.0
    if not stable:
        best = rate / closest.load_share
        message = (
            f"No deployment keeps up with {rate:.3g} requests a second: the best serves {best:.3g}. Allow more GPUs."
        )
        return closest, Unmet(field="serve.trace" if serve.trace else "serve.rate", limit=rate, best=best), message
    least = {name: min(each.excess[name] for each in stable) for name in closest.excess if name != "rate"}
    is_alone = max(least.values()) > 1
    excess = least if is_alone else {name: closest.excess[name] for name in least}
    name = max(excess, key=excess.__getitem__)
    closest, limit = min(stable, key=lambda each: each.excess[name]) if is_alone else closest, getattr(serve, name)
    best, what = closest.reached[name], f"{serve.limits_on or 'mean'} {name[4:8].upper()}"
    beside = "" if is_alone or len(least) == 1 else " beside the other limit"
    message = f"No deployment meets serve.{name} {limit:g} s{beside}: the best {what} within reach is {best:.3g} s."
    return closest, Unmet(field=f"serve.{name}", limit=limit, best=best), message


def _leanest(service: Service, candidates: list[Degrees]) -> ServingPrediction:
    serve, plan, gpus = service.settings(1, Notes()), service.job.plan, service.job.system.gpus
    degrees = min(candidates, key=lambda each: service.shortfall_bytes(service.memory(each, serve)))
    prefill = Fleet(splits(service, plan.prefill, None, "plan.prefill")[-1], 1) if plan.prefill else None
    return forecast(service, Fleet(degrees, plan.dp or max(1, (gpus or 0) // degrees.gpus)), prefill)


def _fixes(job: Job) -> list[ServingPrediction]:
    assert job.serve is not None
    changes = {
        f"serve.{name}={value}": structs.replace(job, serve=structs.replace(job.serve, **change))
        for change in leaner_settings(next(_services(job)))
        for name, value in change.items()
    }
    if job.plan != Plan() or job.system.gpus:
        plan = Plan(prefill=job.plan.prefill and Split())
        changes["more GPUs"] = structs.replace(job, plan=plan, system=structs.replace(job.system, gpus=None))
    fixes = []
    for change, other in changes.items():
        try:
            fixes += [structs.replace(each, change=change) for each in _answer(other, top=1).plans]
        except InputError:
            continue  # a format that the chip lacks, or a load that only the given plan can take
    return sorted(fixes, key=lambda each: -(each.tokens_per_s_per_gpu or 0))
