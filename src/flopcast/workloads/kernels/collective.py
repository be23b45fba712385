"""One collective over a group of GPUs, by the algorithm that the job names or the library would choose."""

from functools import reduce
from typing import NamedTuple

from flopcast.base.errors import InputError
from flopcast.base.num import Num, minimum, smooth_max
from flopcast.cost.collectives import ALGORITHMS, NEVER, Route, route_times_s, usual_algorithms
from flopcast.cost.device import Cost
from flopcast.cost.groups import Group
from flopcast.cost.rows import Row
from flopcast.job.kernels import Algorithm, Exchange
from flopcast.software.library import Library


class CollectiveRow(Row, frozen=True, eq=False, kw_only=True):
    """Its time includes the host's call, so it has no `host_s`."""

    call: Exchange
    algorithm: Algorithm
    protocol: str


class _Option(NamedTuple):
    algorithm: Algorithm
    route: Route
    time_s: Num


def timed_collective(name: str, part: str, call: Exchange, group: Group, library: Library) -> CollectiveRow:
    """For one size of buffer."""
    algorithm, route, time_s = min(_options(call, group, library), key=lambda option: float(option.time_s))
    transfer_s = call.bytes * route.s_per_byte * (call.concurrent or 1)
    cost = Cost(time_s, 0.0, {}, {"latency": time_s - transfer_s, "network": transfer_s})
    return CollectiveRow(
        name=name, part=part, time_s=time_s, cost=lambda: cost, call=call, algorithm=algorithm, protocol=route.protocol
    )


def fastest_s(call: Exchange, group: Group, library: Library) -> Num:
    """The size of the buffer may be an array."""
    return reduce(minimum, (option.time_s for option in _options(call, group, library)))


def _options(call: Exchange, group: Group, library: Library) -> list[_Option]:
    usual = usual_algorithms(call.op, group, library)
    # Collectives that run at once take turns on the links.
    size_bytes = 1.0 * call.bytes * (call.concurrent or 1)
    call_s = library.collective_call_s if call.op != "send_recv" and group.size > 1 else 0.0

    def of(*algorithms: Algorithm) -> list[_Option]:
        routes = route_times_s(call.op, size_bytes, group, algorithms)
        return [
            _Option(name, route, smooth_max(time_s, call_s)) for name, route, time_s in routes if route.delay_s < NEVER
        ]

    if call.algorithm is None:
        return of(*usual)
    possible = [name for name in (usual if call.op in ("all_to_all", "send_recv") else ALGORITHMS) if of(name)]
    if call.algorithm not in possible:
        problem = f"{call.algorithm} cannot run this {call.op} on this network"
        raise InputError(f"kernel.algorithm: {problem}; choose from {', '.join(possible)}.")
    return of(call.algorithm)
