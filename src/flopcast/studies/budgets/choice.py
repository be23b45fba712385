"""The walk over model sizes: what is minimised, and which shapes are worth a forecast."""

import math
from collections.abc import Callable
from typing import NamedTuple

from flopcast.studies.budgets.laws import ScalingLaw
from flopcast.studies.budgets.shapes import Shape, shapes_near

SIZES = [2 ** (third / 3) for third in range(3 * 24, 3 * 41 + 1)]  # 17M to 2.2T parameters, 26 % apart
REACH = 2  # sizes tried on each side of the best, since efficiency is bumpy and the law is flat there


class Rates(NamedTuple):
    """GPU-seconds a token."""

    training: float
    serving: float = 0.0


class LeastLoss(NamedTuple):
    """The lowest loss that a budget buys."""

    law: ScalingLaw
    gpu_s: float
    most_tokens: float = math.inf

    def tokens(self, parameters: float, rates: Rates) -> float:
        return min(self.gpu_s / rates.training, self.most_tokens)

    def score(self, parameters: float, rates: Rates) -> float:
        return self.law.loss(parameters, self.tokens(parameters, rates))


class LeastLifetimeCost(NamedTuple):
    """The least GPU time to train to a loss and then serve, as in Sardana et al. 2024."""

    law: ScalingLaw
    loss: float
    served_tokens: float
    most_tokens: float = math.inf

    def tokens(self, parameters: float, rates: Rates) -> float:
        tokens = self.law.tokens_for(self.loss, parameters)
        return tokens if tokens <= self.most_tokens * (1 + 1e-9) else math.inf  # allowing for rounding

    def score(self, parameters: float, rates: Rates) -> float:
        return self.tokens(parameters, rates) * rates.training + self.served_tokens * rates.serving


Goal = LeastLoss | LeastLifetimeCost


def ranked_shapes(
    goal: Goal, rates_of: Callable[[Shape], Rates | None], per_parameter: Rates, vocab: int
) -> list[Shape]:
    """Best first. `rates_of` is None for a shape that cannot run. The walk starts where `per_parameter` points."""
    scores: dict[Shape, float] = {}

    def estimate(parameters: float) -> float:
        return goal.score(parameters, Rates(*(rate * parameters for rate in per_parameter)))

    def score(shape: Shape) -> float:
        if shape not in scores:
            rates = rates_of(shape) if estimate(shape.parameters) < math.inf else None
            scores[shape] = goal.score(shape.parameters, rates) if rates else math.inf
        return scores[shape]

    def usual(size: int) -> float:
        return score(shapes_near(SIZES[size], vocab)[0])

    best = min(range(len(SIZES)), key=lambda size: estimate(SIZES[size]))
    while best and usual(best) == math.inf:  # too large for the memory
        best = max(0, best - REACH)
    while usual(nearby := min(range(max(0, best - REACH), min(len(SIZES), best + REACH + 1)), key=usual)) < usual(best):
        best = nearby
    for shape in shapes_near(SIZES[best], vocab):
        score(shape)
    return sorted((shape for shape in scores if scores[shape] < math.inf), key=scores.__getitem__)


def cheapest_over_life(
    budget: LeastLoss, shape: Shape, served_tokens: int, rates_of: Callable[[Shape], Rates | None], vocab: int
) -> tuple[LeastLifetimeCost, list[Shape]]:
    """A loss to aim for, and the shapes that reach it within the budget, the cheapest over their life first.

    The cheapest model for the loss of `shape` is smaller and trains past the budget. So the aim moves to the loss that
    the smaller model reaches within it, until the cheapest stays the same.
    """
    tried = []
    while shape not in tried:
        tried.append(shape)
        rates = rates_of(shape)
        assert rates
        goal = LeastLifetimeCost(budget.law, budget.score(shape.parameters, rates), served_tokens, budget.most_tokens)
        ranked = ranked_shapes(goal, rates_of, Rates(*(rate / shape.parameters for rate in rates)), vocab) or [shape]
        shape = ranked[0]

    def is_in_budget(shape: Shape) -> bool:
        rates = rates_of(shape)
        return rates is not None and budget.score(shape.parameters, rates) <= goal.loss

    return goal, list(filter(is_in_budget, ranked)) or tried[-1:]
