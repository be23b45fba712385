"""Robust least squares over the logarithms of constants, within their bounds and with a weak pull to their priors."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from cases import Batch
from constants import Constant
from scipy.optimize import least_squares

from flopcast.num import Array

STEP = 1e-3
MOST_EVALUATIONS = 60


class Problem:
    """Suites weigh equally, unless `suite_weights` says otherwise. Errors beyond `typical_error` count linearly."""

    def __init__(
        self,
        batches: list[Batch],
        constants: list[Constant],
        typical_error: float,
        prior_weight: float,
        suite_weights: dict[str, float],
    ) -> None:
        self.batches, self.constants = batches, constants
        self._typical_error, self._prior_weight = typical_error, prior_weight
        self._ends = np.cumsum([len(batch.cases) for batch in batches])
        self.suites = np.array([batch.suite for batch in batches for _ in batch.cases])
        sizes = Counter(self.suites)
        self.weights = np.sqrt([suite_weights.get(suite, 1) / sizes[suite] for suite in self.suites])
        self._low, self.prior, self._high = np.log([constant.bounds for constant in constants]).T

    def errors(self, logs: Array) -> Array:
        for constant, value in zip(self.constants, np.exp(logs).tolist(), strict=True):
            constant.apply(value)
        return np.concatenate([batch.log_errors() for batch in self.batches])

    def slopes(self, logs: Array) -> tuple[Array, Array]:
        """The errors, and how each moves with each constant. Only the batches that a constant touches are priced."""
        errors = self.errors(logs)
        slopes = np.zeros((len(errors), len(logs)))
        for column, constant in enumerate(self.constants):
            constant.apply(float(np.exp(logs[column] + STEP)))
            for batch, end in zip(self.batches, self._ends, strict=True):
                if batch.depends_on(constant):
                    rows = slice(end - len(batch.cases), end)
                    slopes[rows, column] = (batch.log_errors() - errors[rows]) / STEP
            constant.apply(float(np.exp(logs[column])))
        return errors, slopes

    def solve(self) -> Array:
        return self._minimise(self.errors, self.slopes, self.weights, self.prior)

    def left_out_errors(self, best: Array, labels: Array) -> Array:
        """Each case's error when all with its label are left out. The refit uses the slopes at the best fit."""
        errors, slopes = self.slopes(best)

        def line(logs: Array) -> Array:
            return errors + slopes @ (logs - best)

        left_out = np.empty(len(errors))
        for label in np.unique(labels):
            without = self._minimise(line, lambda logs: (line(logs), slopes), self.weights * (labels != label), best)
            left_out[labels == label] = line(without)[labels == label]
        return left_out

    def _minimise(
        self,
        errors: Callable[[Array], Array],
        slopes: Callable[[Array], tuple[Array, Array]],
        weights: Array,
        start: Array,
    ) -> Array:
        def residuals(logs: Array) -> Array:
            error = errors(logs)
            softened = error / (1 + (error / self._typical_error) ** 2) ** 0.25
            return np.concatenate([weights * softened, self._prior_weight * (logs - self.prior)])

        def jacobian(logs: Array) -> Array:
            error, slope = slopes(logs)
            square = (error / self._typical_error) ** 2
            softening = (1 + square / 2) / (1 + square) ** 1.25
            return np.vstack([(weights * softening)[:, None] * slope, self._prior_weight * np.eye(len(logs))])

        bounds = (self._low, self._high)
        return least_squares(residuals, start, jacobian, bounds, ftol=5e-4, max_nfev=MOST_EVALUATIONS).x
