"""Robust least squares over the logarithms of constants, within their bounds and with a pull to their priors."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, Protocol

import numpy as np

from flopcast.errors import InputError
from flopcast.num import Array

STEP = 1e-3
MOST_ROUNDS, FIRST_REACH = 25, 0.7  # a round moves no constant by more than its reach, in logarithms
SETTLED = 2e-3  # of the cost


class Constant(Protocol):
    @property
    def bounds(self) -> tuple[float, float, float]:
        """The least value, the prior and the most."""

    def apply(self, value: float) -> None: ...


class Batch(Protocol):
    @property
    def cases(self) -> Sized: ...

    @property
    def suite(self) -> str: ...

    def depends_on(self, constant: Any) -> bool: ...

    def log_errors(self) -> Array: ...


class Problem:
    """Suites weigh equally, unless `suite_weights` says otherwise. Errors beyond `typical_error` count linearly.

    Slopes are dear, so each round takes them once and solves the linear problem that they give.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        constants: Sequence[Constant],
        typical_error: float,
        prior_weight: float | Array,
        suite_weights: Mapping[str, float],
    ) -> None:
        self.batches, self.constants = batches, constants
        self._typical_error, self._prior_weight = typical_error, np.broadcast_to(prior_weight, len(constants))
        self._ends = np.cumsum([len(batch.cases) for batch in batches])
        self.suites = np.array([batch.suite for batch in batches for _ in range(len(batch.cases))])
        sizes = Counter(self.suites)
        self.weights = np.sqrt([suite_weights.get(suite, 1) / sizes[suite] for suite in self.suites])
        self._low, self.prior, self._high = np.log([constant.bounds for constant in constants]).T
        self._slopes: tuple[bytes, Array, Array] | None = None

    def apply(self, logs: Array) -> None:
        for constant, value in zip(self.constants, np.exp(logs).tolist(), strict=True):
            constant.apply(value)

    def errors(self, logs: Array, rows: Array | None = None) -> Array:
        """Of every case, or of those in the mask `rows`, with zeros for the rest."""
        self.apply(logs)
        wanted = (
            [True] * len(self.batches) if rows is None else [each.any() for each in np.split(rows, self._ends[:-1])]
        )
        pairs = zip(self.batches, wanted, strict=True)
        return np.concatenate(
            [each.log_errors() if is_wanted else np.zeros(len(each.cases)) for each, is_wanted in pairs]
        )

    def slopes(self, logs: Array) -> tuple[Array, Array]:
        """The errors, and how each moves with each constant. Only the batches that a constant touches are priced."""
        if self._slopes is None or self._slopes[0] != logs.tobytes():
            errors = self.errors(logs)
            slopes = np.zeros((len(errors), len(logs)))
            for column, constant in enumerate(self.constants):
                step = STEP if logs[column] + STEP < self._high[column] else -STEP
                constant.apply(float(np.exp(logs[column] + step)))
                for batch, end in zip(self.batches, self._ends, strict=True):
                    if batch.depends_on(constant):
                        rows = slice(end - len(batch.cases), end)
                        slopes[rows, column] = (batch.log_errors() - errors[rows]) / step
                constant.apply(float(np.exp(logs[column])))
            self._slopes = logs.tobytes(), errors, slopes
        return self._slopes[1:]

    def solve(self, start: Array | None = None, rounds: int = MOST_ROUNDS) -> Array:
        """The best logarithms, which are left applied."""
        best, reach = self.prior if start is None else start, FIRST_REACH
        weights = self.weights
        for _ in range(rounds):
            errors, slopes = self.slopes(best)
            cost, trial = self._cost(errors, best, weights), self._linear_best(errors, slopes, best, weights, reach)
            gain = cost - self._cost(self.errors(trial), trial, weights)
            best, reach = (trial, reach) if gain > 0 else (best, float(np.abs(trial - best).max()) / 3)
            if abs(gain) <= SETTLED * cost or reach < STEP:
                break
        self.apply(best)
        return best

    def left_out_errors(self, best: Array, labels: Array, corrections: int = 0) -> Array:
        """Each case's error under constants that were fitted without all the cases of its label."""
        left_out = np.empty(len(labels))
        for label in np.unique(labels):
            rows = labels == label
            left_out[rows] = self.errors(self.without(best, rows, corrections), rows)[rows]
        self.apply(best)
        return left_out

    def without(self, best: Array, rows: Array, corrections: int = 0) -> Array:
        """A refit without these cases, along the slopes at the best fit. A correction prices the rest again first."""
        errors, slopes = self.slopes(best)
        logs = self._linear_best(errors, slopes, best, self.weights * ~rows)
        for _ in range(corrections):
            logs = self._linear_best(self.errors(logs, ~rows), slopes, logs, self.weights * ~rows)
        return logs

    def _residuals(self, errors: Array, logs: Array, weights: Array) -> Array:
        softened = errors / (1 + (errors / self._typical_error) ** 2) ** 0.25
        return np.concatenate([weights * softened, self._prior_weight * (logs - self.prior)])

    def _cost(self, errors: Array, logs: Array, weights: Array) -> float:
        return float(np.square(self._residuals(errors, logs, weights)).sum())

    def _linear_best(self, errors: Array, slopes: Array, start: Array, weights: Array, reach: float = np.inf) -> Array:
        def residuals(logs: Array) -> Array:
            return self._residuals(errors + slopes @ (logs - start), logs, weights)

        def jacobian(logs: Array) -> Array:
            square = ((errors + slopes @ (logs - start)) / self._typical_error) ** 2
            softening = (1 + square / 2) / (1 + square) ** 1.25
            return np.vstack([(weights * softening)[:, None] * slopes, np.diag(self._prior_weight)])

        bounds = np.maximum(self._low, start - reach), np.minimum(self._high, start + reach)
        return np.asarray(least_squares()(residuals, np.clip(start, *bounds), jacobian, bounds, ftol=1e-6).x)


def least_squares() -> Callable[..., Any]:
    try:
        from scipy.optimize import least_squares
    except ImportError:
        raise InputError('calibrate: needs SciPy; install it with pip install ".[fit]" in the checkout.') from None
    return least_squares  # type: ignore[no-any-return]
