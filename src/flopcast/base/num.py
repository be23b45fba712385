"""Numbers that stand for one plan or for many. Cost code computes on them and never branches on them."""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Num: TypeAlias = float | Array

GIB = 2.0**30
KWH_J = 3.6e6
HOUR_S = 3600.0
DAY_S = 24 * HOUR_S


# On plain floats these are five times faster than NumPy, and so is the arithmetic on what they return.
def ceil_div(size: Num, parts: Num) -> Num:
    share = size / parts
    return float(math.ceil(share)) if isinstance(share, float) and share < math.inf else np.ceil(share)


def maximum(a: Num, b: Num) -> Num:
    if isinstance(a, float) and isinstance(b, float):
        return b if b > a else a
    return np.maximum(a, b)


def minimum(a: Num, b: Num) -> Num:
    if isinstance(a, float) and isinstance(b, float):
        return b if b < a else a
    return np.minimum(a, b)


def where(condition: bool | np.bool_ | Array, chosen: Num, otherwise: Num) -> Num:
    if isinstance(condition, np.ndarray):
        return np.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


@singledispatch
def smooth_max(first: Any, *others: Any) -> Num:
    """The time of activities that overlap imperfectly: the longest, and 19 % more when two are equal."""
    total: Any = 0.0
    for time_s in (first, *others):  # a plain loop, since the serving scheduler calls this at every step
        square = time_s * time_s
        total = total + square * square
    return total**0.25  # type: ignore[no-any-return]


def stacked(values: Sequence[Num]) -> Array:
    """One row for each value, as wide as the widest."""
    return np.array(np.broadcast_arrays(*values) if np.ndarray in map(type, values) else values, np.float64)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, int(number**0.5) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
