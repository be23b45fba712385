"""What a collective puts on the links of a torus that has one ring for each mesh axis.

The model is that of `jax.experimental.roofline`: the payload is split so that all the axes are busy at once.
"""

from collections import Counter
from math import prod

import numpy as np

from flopcast.trace.record import Transfer


def link_load(transfer: Transfer) -> tuple[float, int]:
    """Bytes over a link, and hops. Every axis involved has the same."""
    sizes, local_bytes = [axis.size for axis in transfer.axes], transfer.local_bytes
    devices, axes = prod(sizes), len(sizes)
    if devices == 1:
        return 0.0, 0
    match transfer.kind:
        case "all_gather":
            return local_bytes // axes * (devices - 1), axes * max(sizes)
        case "reduce_scatter" | "all_reduce":
            passes = 2 if transfer.kind == "all_reduce" else 1
            return passes * (local_bytes // (devices * axes)) * (devices - 1), passes * axes * max(sizes)
        case "all_to_all":  # half of all the data crosses the narrowest cut
            links = min(sizes) ** (axes - 1) * (2 if min(sizes) > 2 else 1)
            return local_bytes * devices / (2 * links), sum(sizes) // 2
        case "send_recv":
            sharing, hops = contention(transfer)
            return local_bytes * sharing, hops
    return local_bytes // axes, sum(sizes) // 2


def whole_bytes(transfer: Transfer) -> float:
    """The buffer's size as nccl-tests gives it."""
    return transfer.local_bytes * (prod(axis.size for axis in transfer.axes) if transfer.kind == "all_gather" else 1)


def contention(transfer: Transfer) -> tuple[int, int]:
    """The pairs on the busiest link, and the longest route. A pair goes the short way round; ties go forward."""
    sizes = [axis.size for axis in transfer.axes]
    load: Counter[tuple[int, ...]] = Counter()
    longest = 0
    for pair in transfer.pairs:
        at, goal = ([int(each) for each in np.unravel_index(rank, sizes)] for rank in pair)
        hops = 0
        for axis, size in enumerate(sizes):
            ahead = (goal[axis] - at[axis]) % size
            step = 1 if 2 * ahead <= size else -1
            while at[axis] != goal[axis]:
                before, at[axis] = at[axis], (at[axis] + step) % size
                load[(*at[:axis], -1, *at[axis + 1 :], min(before, at[axis]), max(before, at[axis]))] += 1
                hops += 1
        longest = max(longest, hops)
    return max(load.values(), default=0), longest
