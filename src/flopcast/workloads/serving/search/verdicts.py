"""What a search says of the fleets that it does not show: those that miss a limit, cost more or are tight."""

from collections.abc import Iterator

from flopcast.job.schema import Job
from flopcast.results.result import Result
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.choices import Choice, changed_outputs, chooses_formats, searched
from flopcast.workloads.serving.search.ranking import in_order
from flopcast.workloads.serving.search.space import fitting
from flopcast.workloads.serving.search.trials import Trial
from flopcast.workloads.serving.speed import reached_by, seconds

WORTH_A_RISK = 0.02  # of the cost: a smaller saving from tight memory goes unsaid
WORTH_POOLS = 0.7  # separate pools are advised if they would need less than this share of one pool's GPUs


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


def promise_of_pools(winner: Trial, choice: Choice) -> list[str]:
    """For a winner with one pool. The queueing model gives this hint for free, where a search of pools is slow."""
    load = choice.service.load
    if not load.offered_rate or load.lengths.output <= 1 or choice.service.serve.batching == "static":
        return []
    prefills, decodes = zip(*(sizes.gpus_apart() for sizes in choice.ranking.shallowest), strict=True)
    is_promising = min(prefills) + min(decodes) < WORTH_POOLS * winner.candidate.gpus
    return ["Separate prefill and decode pools may need fewer GPUs; try --disaggregated."] if is_promising else []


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
