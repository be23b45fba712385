"""Numbers that stand for one plan or for many. Cost code computes on them and never branches on them."""

from functools import singledispatch
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Num: TypeAlias = float | Array

GIB = 2.0**30


def ceil_div(size: Num, parts: Num) -> Num:
    return cast(Num, np.ceil(size / parts))


def maximum(a: Num, b: Num) -> Num:
    return cast(Num, np.maximum(a, b))


def minimum(a: Num, b: Num) -> Num:
    return cast(Num, np.minimum(a, b))


@singledispatch
def smooth_max(first: Any, *others: Any) -> Num:
    """The time of activities that overlap imperfectly: the longest, and 19 % more when two are equal."""
    squares = (each * each for each in (first, *others))
    return cast(Num, sum(square * square for square in squares) ** 0.25)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
