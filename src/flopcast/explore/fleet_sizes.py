"""The cheapest number of replicas of each split, for a given load."""

import math
from collections.abc import Iterator
from functools import partial

from flopcast.errors import InputError
from flopcast.explore.fleet_space import splits, worth_trying
from flopcast.explore.fleet_trials import Trial, Trials, fewest, fewest_for_load, price_of
from flopcast.forecast.service import Service
from flopcast.forecast.serving import Fleet
from flopcast.job.schema import MAX_GPUS, Split
from flopcast.serving.pool import Role
from flopcast.serving.replica import Degrees

MOST_SPARE = 1000  # times the fewest replicas: with more, each would be idle almost always
RESIZE_SHARE, MOST_RESIZES = 0.02, 30
NEAR_MISS = 1.1  # a first look that exceeds a limit by less may be wrong about it
AMPLE = 4  # times the fewest replicas: requests then seldom wait


def ample(service: Service, degrees: Degrees, role: Role) -> Fleet:
    return Fleet(degrees, service.load.clients or AMPLE * fewest_for_load(service, degrees, role))


def together(
    trials: Trials,
    service: Service,
    candidates: list[Degrees],
    top: int,
    rivals: list[Trial],
    prefill: Fleet | None = None,
) -> Iterator[Trial]:
    """The most promising split first. Once there are enough winners, one that cannot hope to beat them is dropped."""
    load, costs = service.load, sorted(each.cost[0] for each in rivals)
    role: Role = "decode" if prefill else "both"
    is_limited_burst = load.requests and (service.serve.max_ttft_s or service.serve.max_tpot_s)
    hoped = {each: fewest_for_load(service, each, role, service.serve.max_tpot_s) for each in candidates}
    for degrees in sorted(candidates, key=lambda each: each.gpus * hoped[each]):
        most = min(load.clients or MAX_GPUS, MAX_GPUS // 2 // degrees.gpus)
        if load.offered_rate and len(costs) >= top:
            affordable = costs[top - 1] / price_of(service) + 1e-6 - (prefill.gpus if prefill else 0)
            most = min(most, int(affordable // degrees.gpus))
        given = service.job.plan.dp or (service.job.system.gpus or 0) // degrees.gpus
        if most < (given or hoped[degrees]) and load.offered_rate:
            continue
        if given or not (load.offered_rate or load.clients or is_limited_burst):
            first = trials.run(service, Fleet(degrees, given or 1), prefill)
            best = first if first.passes else trials.tuned(first)
        else:
            best = _smallest(trials, service, Fleet(degrees, hoped[degrees]), most, prefill)
        if best:
            costs = sorted([*costs, best.cost[0]])
            yield best


def _smallest(trials: Trials, service: Service, hoped: Fleet, most: int, prefill: Fleet | None) -> Trial | None:
    """Under the engine's own batch limits, and then under others if they let it do with fewer replicas."""
    degrees = hoped.degrees
    if not (alone := trials.alone(service, Fleet(degrees, 1), prefill)).passes:
        return None
    least = fewest_for_load(service, degrees, "decode" if prefill else "both")

    def search(first: int, most: int, **batch: int) -> tuple[Trial | None, Trial | None]:
        def attempt(replicas: int) -> Trial:
            return trials.run(service, Fleet(degrees, replicas), prefill, sampled=True, **batch)

        return fewest(attempt, Trial.worst, least, first, most, alone.worst())

    failing, best = search(hoped.replicas, min(most, service.load.clients or MOST_SPARE * least))
    if failing and (tuned := trials.tuned(failing)):
        return search(tuned.fleet.replicas - 1, tuned.fleet.replicas - 1, **tuned.batch)[1] or tuned
    return best


def apart(
    trials: Trials, service: Service, candidates: list[Degrees], top: int, rivals: list[Trial]
) -> Iterator[Trial]:
    """The prefill pool alone sets TTFT, so it is sized first, and then the decode pool behind it."""
    if service.job.system.gpus:
        raise InputError("system.gpus: a search sizes separate pools itself; leave it out, or fix dp in each plan.")
    fixed, best, nearest = service.job.plan.prefill or Split(), None, None
    if not candidates:
        return
    decode = ample(service, candidates[0], "decode")
    probes = Trials()  # their decode pool is a stand-in, so they say nothing of what is within reach

    def excess(trial: Trial) -> float:
        return max(trial.load_share, trial.excess.get("max_ttft_s", 0))

    def attempt(degrees: Degrees, replicas: int) -> Trial:
        return probes.run(service, decode, Fleet(degrees, replicas))

    for degrees in sorted(
        worth_trying(service, splits(service, fixed, None, "plan.prefill")), key=lambda each: each.gpus
    ):
        least = fixed.dp or fewest_for_load(service, degrees, "prefill")
        most = fixed.dp or (best.gpus - decode.gpus - 1 if best else MOST_SPARE * least * degrees.gpus) // degrees.gpus
        lone = probes.alone(service, decode, Fleet(degrees, least))
        nearest = min(nearest or lone, lone, key=lambda each: each.reached["max_ttft_s"])
        if excess(lone) <= 1 and (
            found := fewest(partial(attempt, degrees), excess, least, least, most, excess(lone))[1]
        ):
            best = min(best or found, found, key=lambda each: each.gpus)
    if chosen := best or nearest:
        yield from together(trials, service, candidates, top, rivals, chosen.prefill)


def confirmed(trials: Trials, winner: Trial) -> Trial | None:
    """A winner at a rate or on a trace, simulated in full. That may take a few replicas more, or fewer."""
    service = winner.service
    if not (service.load.rate or service.load.trace):
        return winner
    plan = service.job.plan
    is_free = {"plan": not (plan.dp or service.job.system.gpus), "prefill": not (plan.prefill and plan.prefill.dp)}

    def resized(trial: Trial, pool: str, sign: int, *, sampled: bool = False) -> Trial | None:
        own = trial.fleet if pool == "plan" else trial.prefill
        if not own or not is_free[pool] or own.replicas + sign < 1:
            return None
        other = Fleet(own.degrees, own.replicas + sign * math.ceil(RESIZE_SHARE * own.replicas))
        fleet, prefill = (other, trial.prefill) if pool == "plan" else (trial.fleet, other)
        return trials.run(service, fleet, prefill, sampled=sampled, **trial.batch)

    def smaller(trial: Trial) -> Trial | None:
        look = resized(trial, "plan", -1, sampled=True)
        return resized(trial, "plan", -1) if look and look.worst() < NEAR_MISS else None

    best = first = trials.run(service, winner.fleet, winner.prefill, sampled=False, **winner.batch)
    for _ in range(MOST_RESIZES):
        if not best.passes:
            is_prefill = best.prefill and best.excess.get("max_ttft_s", 0) > 1
            if (larger := resized(best, "prefill" if is_prefill else "plan", 1)) is None:
                return None
            best = larger
        elif first.passes and (fewer := smaller(best)) and fewer.passes:
            best = fewer
        else:
            break
    return best if best.passes else None
