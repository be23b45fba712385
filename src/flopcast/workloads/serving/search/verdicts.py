"""What a search says of the fleets that it does not show: those that miss a limit, cost more or are tight."""

from collections.abc import Iterator

from msgspec import structs

from flopcast.job.schema import Job
from flopcast.results.result import Result
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.choices import Choice, changed_outputs, chooses_formats, has_load, searched
from flopcast.workloads.serving.search.ranking import in_order
from flopcast.workloads.serving.search.sizes import order_of
from flopcast.workloads.serving.search.space import fitting
from flopcast.workloads.serving.search.trials import Trial, Trials
from flopcast.workloads.serving.speed import reached_by, seconds

WORTH_A_RISK = 0.02  # of the cost: a smaller saving from tight memory goes unsaid
NEAR_THE_BEST = 1.25  # the fleet that is shown for a limit out of reach may take this many times the best time


class Unmet(Result, frozen=True, kw_only=True):
    """The limit that binds."""

    field: str
    limit: float
    best: float  # what the closest deployment reaches


def _miss(result: ServingPrediction) -> float:
    unmet = unmet_by(result)
    return unmet.limit / unmet.best if unmet.field in ("serve.rate", "serve.trace") else unmet.best / unmet.limit


def unmet_by(result: ServingPrediction) -> Unmet:
    """The rate if it is overloaded, or else the limit that it misses by the most."""
    serve, reached = result.job.serve, reached_by(result)
    assert serve is not None
    limits = {name: limit for name in reached if (limit := getattr(serve, name))}
    if result.overloaded or not limits:
        field, rate = ("serve.trace", result.peak.requests_per_s) if result.peak else ("serve.rate", serve.rate or 0.0)
        return Unmet(field=field, limit=rate, best=result.max_requests_per_s or 0.0)
    name = max(limits, key=lambda each: reached[each] / limits[each])
    return Unmet(field=f"serve.{name}", limit=limits[name], best=reached[name])


def verdict_on(closest: ServingPrediction, unmet: Unmet) -> str:
    if unmet.field in ("serve.rate", "serve.trace"):
        load = f"{unmet.limit:,.4g} requests a second" + (" at the trace's peak" if closest.peak else "")
        return f"No deployment keeps up with {load}: the closest serves {unmet.best:,.4g}. Allow more GPUs."
    statistic = (closest.job.serve and closest.job.serve.limits_on) or "mean"
    reached = f"a {statistic} {unmet.field.split('_')[1].upper()} of {seconds(unmet.best)}"
    when = " at the trace's peak" if closest.peak and unmet.best in (closest.peak.ttft_s, closest.peak.tpot_s) else ""
    return f"No deployment meets {unmet.field} {seconds(unmet.limit)}: the closest has {reached}{when}."


def cost_of_memory_margin(job: Job, winner: Trial, choice: Choice, loose: Service) -> list[str]:
    if fitting(loose, choice.candidates) == fitting(choice.service, choice.candidates):
        return []
    tight = searched(job, loose, choice.trials).winner
    if tight is None or (saving := 1 - tight.cost / winner.cost) < WORTH_A_RISK:
        return []
    fleet = f"A fleet of {_gpus(tight.candidate.gpus)} would cost {saving:.0%} less"
    return [f"{fleet}, but it fits by less than the forecast's error. A headroom of 0 allows it."]


def share_with_pools(winner: Trial, choices: list[Choice]) -> float:
    """What separate pools would cost if neither had a queue, over a winner with one pool. It takes no simulation."""
    service = winner.candidate.service
    if not service.load.offered_rate or service.load.lengths.output <= 1 or service.serve.batching == "static":
        return 1.0

    def cost(choice: Choice) -> float:
        prefills, decodes = zip(*(sizes.gpus_apart() for sizes in choice.ranking.shallowest), strict=True)
        return float(min(prefills) + min(decodes)) * (choice.service.job.system.usd_per_gpu_hour or 1.0)

    return min(cost(each) for each in choices if each.ranking.shallowest) / winner.cost


def against_one_pool(winner: ServingPrediction, plans: list[ServingPrediction]) -> str:
    """`plans` are those of the same search without separate pools."""
    if not plans:
        return "No fleet with one pool meets the limits."
    pools, one = (each.usd_per_hour or each.gpus for each in (winner, plans[0]))
    outcome = f"save {1 - pools / one:.0%}" if pools < one else "do not pay here"
    return f"One pool would take {_gpus(plans[0].gpus)}, so separate pools {outcome}."


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count:,} GPUs"


def left_out(job: Job, choices: list[Choice], rows: list[tuple[Trial, Choice]]) -> Iterator[str]:
    """For each GPU that has none of the plans, and for the formats that leave the model's outputs as they are."""
    shown = [choice for _, choice in rows]
    for name in dict.fromkeys(each.service.chip.name for each in choices):
        if all(each.service.chip.name != name for each in shown):
            own = [each for each in choices if each.service.chip.name == name]
            yield f"On {name}: {_best_of(own)}"
    exact = [each for each in choices if not changed_outputs(each.service)]
    if chooses_formats(job) and exact and all(changed_outputs(each.service) for each in shown):
        yield f"With the model as published: {_best_of(exact)}"


def _best_of(choices: list[Choice]) -> str:
    """Their best fleet, or why they have none."""
    if (winners := [each.winner for each in choices if each.winner]) and (best := min(winners, key=in_order).result):
        cost = f" and ${best.usd_per_million_tokens:.3g} a million output tokens" if best.usd_per_million_tokens else ""
        return f"{_gpus(best.gpus)}{cost} at best."
    if not (closest := closest_of(choices)):
        return "No layout fits in its memory with room to spare."
    unmet = unmet_by(closest)
    return (
        verdict_on(closest, unmet) if unmet.best >= unmet.limit or closest.overloaded else "No fleet keeps the margin."
    )


def closest_of(choices: list[Choice]) -> ServingPrediction | None:
    nearest = [candidate.forecast() for each in choices if (candidate := each.ranking.closest())]
    return min(nearest, key=lambda each: (bool(each.overloaded), _miss(each)), default=None)


def smallest_near(closest: ServingPrediction, job: Job, choices: list[Choice]) -> ServingPrediction:
    """The cheapest fleet that does nearly as well, since the very best times take replicas that are mostly idle."""
    serve = job.serve
    assert serve is not None
    missed = {name: each for name, each in reached_by(closest).items() if each > (getattr(serve, name) or each)}
    if closest.overloaded or not (missed and has_load(job)) or job.system.gpus or job.plan.dp:
        return closest
    eased = structs.replace(serve, **{name: NEAR_THE_BEST * each for name, each in missed.items()})
    winners = (searched(job, each.service, Trials(eased, each.trials.spare)).winner for each in choices)
    near = (each.result for each in winners if each and each.result and _miss(each.result) > 1)
    return min([closest, *near], key=lambda each: order_of(each)[0])


def against_larger(unmet: Unmet, closest: ServingPrediction) -> list[str]:
    """`unmet` is that of `smallest_near`."""
    best = reached_by(closest).get(unmet.field.removeprefix("serve."), unmet.best)
    return [f"It would take {_gpus(closest.gpus)} to reach {seconds(best)}."] if best < unmet.best else []
