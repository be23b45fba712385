"""Numbers that stand for one plan or for many. Cost code computes on them and never branches on them."""

from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Num: TypeAlias = float | Array

GIB = 2.0**30


def ceil_div(size: Num, parts: Num) -> Num:
    return -(-size // parts)


def maximum(a: Num, b: Num) -> Num:
    return cast(Num, np.maximum(a, b))


def minimum(a: Num, b: Num) -> Num:
    return cast(Num, np.minimum(a, b))


def smooth_max(a: Num, b: Num) -> Num:
    """The time of two activities that overlap imperfectly: the longer one, and 19 % more when they are equal."""
    a, b = a * a, b * b
    return (a * a + b * b) ** 0.25


def exposed(communication_s: Num, hideable_s: Num, cover_s: Num) -> Num:
    """The communication left in the open when part of it may run behind `cover_s` of computation."""
    return communication_s - minimum(hideable_s, cover_s)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
