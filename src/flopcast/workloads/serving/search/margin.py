"""How much more load a search's winner takes within its limits, and what its margin costs."""

import math
from bisect import bisect_left

import numpy as np

from flopcast.base.num import Array
from flopcast.results.result import Result
from flopcast.workloads.serving.search.guesses import Guesses, Point
from flopcast.workloads.serving.search.ranking import Ranking
from flopcast.workloads.serving.search.trials import Excess, Trial, Trials
from flopcast.workloads.serving.speed import reached_by

FULL_RUNS, FACTORS = 4, 200  # in search of the highest rate: simulations at most, and the loads to choose from
WORTH_A_RUN = 1.06  # a full simulation is tried if the model expects this many times the first look's load to hold
CALM = 0.85  # of the capacity and of the limit on TTFT: beyond it, a first look may understate the queue
AIM = 0.98  # of the limits, so that the first full simulation is likely to pass
SHORT_OF_THE_LIMIT = 0.9  # after a miss, the next rate goes this share of the way to the estimated highest
UNDER_CAPACITY = 0.98  # any closer, and a queue takes longer to settle than a simulation lasts


class FleetMargin(Result, frozen=True, kw_only=True):
    is_kept: bool  # if not, the plans meet the limits only without it
    spare_capacity: float
    requests_per_s_within_limits: float | None = None  # the highest mean rate, for a rate or a trace
    gpus_without: int | None = None  # about as many as the same split would need without the margin


def margin_of(winner: Trial, ranking: Ranking, spare: float, *, is_kept: bool, in_detail: bool) -> FleetMargin:
    if not in_detail:
        return FleetMargin(is_kept=is_kept, spare_capacity=spare)
    candidate, service, without = winner.candidate, winner.candidate.service, None
    if is_kept and not (service.job.plan.dp or service.job.system.gpus):
        without = ranking.resized(winner, candidate, Trials(service.serve, 0.0, is_rough=True))
    highest = _highest_rate(winner, ranking.sizes_of(winner).guesses) if service.load.offered_rate else None
    return FleetMargin(
        is_kept=is_kept,
        spare_capacity=spare,
        requests_per_s_within_limits=highest,
        gpus_without=without and without.gpus,
    )


def _highest_rate(winner: Trial, guesses: Guesses) -> float:
    """A rate that a simulation has found within the limits."""
    assert winner.result is not None
    candidate, limits = winner.candidate, guesses.trials.limits
    load, deployment = candidate.service.load, candidate.deployment
    rate, statistic = load.offered_rate or 0.0, candidate.service.serve.limits_on or "mean"
    most = UNDER_CAPACITY * deployment.max_rate(load) / (load.peak_rate or rate)  # times the job's own rate
    if not limits:
        return max(rate, _rounded_down(most * rate))
    own = np.array(Excess.of(reached_by(winner.result), limits, 0.0)[:2])
    looked, likely = guesses.trials.surge, _likely_most_load(guesses, guesses.point_of(candidate), own, most)
    is_calm = max(winner.excess.ttft, winner.excess.rate) < CALM
    if is_calm and 1 < looked <= likely < WORTH_A_RUN * looked:  # the first look and the model agree on about this
        return _rounded_down(rate * looked)
    tried = rate * max(likely, min(looked, most))
    for _ in range(FULL_RUNS):
        if (tried := _rounded_down(tried)) <= rate:
            break
        reached = deployment.serve(load.faster(tried / rate)).reached(statistic)
        if max(excess := np.array(Excess.of(reached, limits, 0.0)[:2])) <= 1:
            return tried
        # A queue's delay goes as 1 / (1 - load), so its reciprocal lies near a line.
        before, after = 1 / own[excess > 1], 1 / excess[excess > 1]
        tried = rate + SHORT_OF_THE_LIMIT * (tried - rate) * float(min((before - 1) / (before - after)))
    return rate


def _likely_most_load(guesses: Guesses, point: Point, own: Array, most: float) -> float:
    """As a factor on the job's own load, by the model scaled to what that reached. A first look passed at `point`."""
    load = point.load / guesses.trials.surge

    def modelled(factor: float) -> Array:
        return np.array([max(1e-12, each) for each in guesses.modelled(point._replace(load=load * factor))[:2]])

    factors = np.geomspace(1, max(1, most), FACTORS)
    passing = bisect_left(factors, AIM, key=lambda each: max(own * modelled(each) / modelled(1.0)))
    return float(factors[max(0, passing - 1)])


def _rounded_down(value: float) -> float:
    """To the three digits that are shown."""
    places = 2 - math.floor(math.log10(value))
    return round(math.floor(value * 10.0**places) / 10.0**places, places)
