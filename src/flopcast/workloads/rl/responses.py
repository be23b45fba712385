"""The lengths of a step's responses: a lognormal that is cut at the longest, and has the stated mean once cut."""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import Array
from flopcast.job.schema import NO_CAP, Rl
from flopcast.models.model import Model
from flopcast.workloads.training.batching import top_z

RESPONSE_SPREAD = 0.7  # a judgement: the longest of 512 responses is then 5.6 times their mean
RESPONSE_SHARE = 0.5  # of its cap, for a mean that is not given; measured runs have from a quarter to all of it
_NORMAL = NormalDist()
_HALVINGS = 50


class Responses(NamedTuple):
    mean: int
    spread: float  # the deviation over the mean, before the cut
    longest: int

    def at(self, z: Array | float) -> Array:
        """The length so many deviations above the median."""
        lengths = np.exp(_log_median(self) + _log_spread(self.spread) * z)
        return np.asarray(np.clip(np.rint(lengths), 1, self.longest))

    def quantiles(self, count: int) -> Array:
        """So many lengths that stand for all, ascending."""
        return self.at(_normal_quantiles(count))

    def longest_of(self, count: float) -> float:
        return max(self.mean, float(self.at(top_z(count))))

    def longest_of_each(self, count: int, parts: int) -> Array:
        """The longest in each of so many parts of `count` responses, ascending."""
        shares = ((np.arange(parts) + 0.5) / parts) ** (1 / count)
        return self.at(np.array([_NORMAL.inv_cdf(share) for share in shares.tolist()]))

    def capped(self, cap: int) -> "Responses":
        """The same responses, stopped at `cap` tokens."""
        return Responses(round(_cut_mean(_log_median(self), _log_spread(self.spread), cap)), self.spread, cap)


def given_tokens_of(rl: Rl) -> int:
    return rl.prompt_len + ((rl.turns or 1) - 1) * (rl.tool_len or 0)


def generated_of(rl: Rl) -> int:
    return round(rl.rollouts * (rl.oversampling or 1))


def _guessed_mean(rl: Rl, seq_len: int, notes: Notes) -> int:
    if not rl.longest_response and seq_len >= NO_CAP:
        raise InputError("rl.response_len: missing; add it to the job, or pass --response-len 4k.")
    cap = rl.longest_response or max(1, seq_len - given_tokens_of(rl))
    notes.assume("rl.response_len", mean := math.ceil(RESPONSE_SHARE * cap), f"half of a cap of {cap:,}")
    notes.warn(
        f"Only a cap is known, so responses are taken to average {mean:,} tokens and the range is wide. "
        "Give their mean with --response-len."
    )
    return mean


def responses_of(rl: Rl, seq_len: int, model: Model, notes: Notes) -> Responses:
    given, mean = given_tokens_of(rl), rl.response_len or _guessed_mean(rl, seq_len, notes)
    if (rl.turns or 1) > mean:
        raise InputError(f"rl.turns: {rl.turns} turns need more than rl.response_len {mean}; change one.")
    if given + (stated := max(mean, rl.longest_response or 0)) > seq_len:
        problem = f"{seq_len:,} cannot hold a prompt of {given:,} and a response of {stated:,} tokens"
        raise InputError(f"train.seq_len: {problem}; raise it to {given + stated:,}, or shorten them.")
    if rl.longest_response and rl.longest_response < mean:
        problem = f"{rl.longest_response:,} is below the mean, rl.response_len {mean:,}"
        raise InputError(f"rl.longest_response: {problem}; a cap lowers the mean too, so change both.")
    spread = notes.default("rl.response_spread", rl.response_spread, RESPONSE_SPREAD, "lognormal")
    if rl.longest_response:
        return Responses(mean, spread, rl.longest_response)
    is_capped = seq_len < NO_CAP
    cap = max(mean, (seq_len if is_capped else model.max_seq_len or NO_CAP) - given)
    longest = round(Responses(mean, spread, cap).longest_of(count := generated_of(rl)))
    why = "train.seq_len cuts the tail" if is_capped else "the model's context cuts the tail"
    notes.assume("rl.longest_response", longest, why if longest == cap else f"expected among {count:,}")
    return Responses(mean, spread, longest)


def _log_spread(spread: float) -> float:
    return math.sqrt(math.log1p(spread**2))


def _cut_mean(log_median: float, sigma: float, cap: int) -> float:
    """E[min(X, cap)] of a lognormal X."""
    if not sigma:
        return min(cap, math.exp(log_median))
    z = (math.log(cap) - log_median) / sigma
    return math.exp(log_median + sigma**2 / 2) * _NORMAL.cdf(z - sigma) + cap * _NORMAL.cdf(-z)


@lru_cache(maxsize=64)
def _log_median(responses: Responses) -> float:
    sigma = _log_spread(responses.spread)
    low, high = math.log(responses.mean) - sigma**2 / 2, math.log(responses.longest) + 6 * sigma
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if _cut_mean(middle, sigma, responses.longest) < responses.mean else (low, middle)
    return high


@lru_cache(maxsize=64)
def _normal_quantiles(count: int) -> Array:
    return np.array([_NORMAL.inv_cdf((rank + 0.5) / count) for rank in range(count)])
