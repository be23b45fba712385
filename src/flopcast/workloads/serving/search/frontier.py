"""With no load given: the trade between each user's tokens a second and each GPU's."""

import math

from flopcast.base.num import HOUR_S
from flopcast.job.schema import Plan
from flopcast.results.result import Result
from flopcast.workloads.serving.replica import written
from flopcast.workloads.serving.search.sizes import Sizes
from flopcast.workloads.serving.search.trials import Trial

LEAST_GAIN = 1.05  # in cost, over the quicker point before it


class FrontierPoint(Result, frozen=True, kw_only=True):
    gpu_name: str
    plan: Plan
    concurrency: int
    settings: dict[str, int] | None = None  # the fields of `serve` that the search chose
    tokens_per_s_per_user: float
    tokens_per_s_per_gpu: float
    usd_per_million_tokens: float | None = None


def explore(splits: list[Sizes]) -> None:
    """Simulates those closed loops of 1, 2, 4, ... clients that the model puts on the frontier."""
    guessed = []
    for sizes in splits:
        for doublings in range(sizes.within()[0].bit_length()):
            point = sizes.guesses.point_of(candidate := sizes.candidate(2**doublings))
            if sizes.tuner.nearness((guess := sizes.guesses.at(point)).hopeful) <= 1:
                guessed.append((sizes.guesses.closed(point).tpot_s, guess.likely.rate, sizes, candidate))
    cheapest = math.inf
    for _, cost, sizes, candidate in sorted(guessed, key=lambda each: each[:2]):
        if cost < cheapest / LEAST_GAIN and candidate.starts:
            cheapest = cost
            sizes.tried(candidate)


def frontier_of(trials: list[Trial], winner: Trial) -> list[FrontierPoint]:
    """The deployments that meet the limits and that no other beats on both speed and cost, quickest first."""
    points, cheapest = [], float("inf")
    for trial in sorted((each for each in trials if each.passes and each.tpot_s), key=lambda each: each.tpot_s):
        if winner.cost <= trial.cost < cheapest:  # a cheaper one passed only its first look
            service, cheapest = trial.candidate.service, trial.cost
            dollars = trial.cost / HOUR_S * 1e6
            point = FrontierPoint(
                gpu_name=service.chip.name,
                plan=Plan(**written(*trial.candidate.fleet, service.model)),
                concurrency=service.load.clients or 1,
                settings=dict(trial.candidate.batch) or None,
                tokens_per_s_per_user=1 / trial.tpot_s,
                tokens_per_s_per_gpu=trial.tokens_per_s / trial.candidate.gpus,
                usd_per_million_tokens=dollars if service.job.system.usd_per_gpu_hour else None,
            )
            points.append(point)
    return points
