"""How long a collective takes: the best of the algorithms and protocols that the library has.

An algorithm states the delay on its longest path and, for each tier, the share of the buffer that leaves a unit.
The tiers work at once, so the busiest sets the pace.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple, cast

import numpy as np

from flopcast.base.num import Array, Num, maximum, minimum, where
from flopcast.cost.groups import Group, TierSpan
from flopcast.job.kernels import Algorithm, CollectiveKind
from flopcast.software.library import Library

NCCL_ALGORITHMS: tuple[Algorithm, ...] = ("ring", "tree", "in-switch")
NEVER = 1e30  # the delay of an algorithm that a group cannot use
CUSTOM_START_S = 2.5e-6  # a custom all-reduce is one plain kernel, which starts as any other does


class Route(NamedTuple):
    protocol: str  # NCCL's for "small" or "large" messages, or a custom all-reduce's "one-shot" or "two-shot"
    delay_s: Num
    s_per_byte: Num  # of the whole buffer
    relayed: bool = False  # each hop passes on the whole buffer, and not one rank's piece
    steps: Num | None = None  # of a ring, each of which may wait in a queue


def collective_s(kind: CollectiveKind, size_bytes: Num, group: Group, library: Library | None = None) -> Num:
    """`size_bytes` is the whole buffer, as in nccl-tests. A group of one, or an empty buffer, costs nothing."""
    if isinstance(group.size, float) and group.size <= 1:
        return 0.0 * size_bytes
    choices = _choices(kind, group, usual_algorithms(kind, group, library))
    best_s = reduce(minimum, [choices.time_s(route, size_bytes) for _, route in choices.routes])
    return where(_happens(size_bytes, group), best_s, 0.0)


def usual_algorithms(kind: CollectiveKind, group: Group, library: Library | None) -> tuple[Algorithm, ...]:
    """NCCL's algorithms and, inside one NVLink domain, the custom all-reduce of a library that has one."""
    if kind in ("all_to_all", "send_recv"):
        return ("direct",)
    on_torus = any(span.fabric.topology == "torus" for span in group.spans)
    usual: tuple[Algorithm, ...] = (*NCCL_ALGORITHMS, "hierarchical") if on_torus else NCCL_ALGORITHMS
    has_own = kind == "all_reduce" and library and library.direct_all_reduce and not group.leaves_domain
    fabric = group.spans[0].fabric
    if has_own and fabric.has_peer_access and (group.size <= 2 or not fabric.name.startswith("pcie")):
        return (*usual, "direct")  # over PCIe, vLLM and SGLang use theirs only for a pair of GPUs
    return usual


def route_times_s(
    kind: CollectiveKind, size_bytes: Num, group: Group, algorithms: tuple[Algorithm, ...]
) -> Iterator[tuple[Algorithm, Route, Num]]:
    choices, happens = _choices(kind, group, algorithms), _happens(size_bytes, group)
    return ((name, route, where(happens, choices.time_s(route, size_bytes), 0.0)) for name, route in choices.routes)


def _happens(size_bytes: Num, group: Group) -> Array | bool:
    return (group.size > 1) & (size_bytes > 0)


class _Choices(NamedTuple):
    """The algorithms and protocols open to a collective, and the costs that do not depend on its size."""

    routes: list[tuple[Algorithm, Route]]
    floor_s: Num
    start_s: Num
    ramp_s: Num
    group: Group

    def time_s(self, route: Route, size_bytes: Num) -> Num:
        delay_s, transfer_s = route.delay_s, size_bytes * route.s_per_byte
        if route.protocol in ("one-shot", "two-shot"):
            return cast(Num, CUSTOM_START_S + delay_s + transfer_s + (self.ramp_s * transfer_s) ** 0.5)
        if route.relayed:  # in slices of the best size (Sanders, Speck and Traeff 2009)
            time_s = (delay_s**0.5 + transfer_s**0.5) ** 2
        elif route.protocol == "small":
            time_s = delay_s + transfer_s
        else:  # several slices are under way at once, so one's delay passes while another is sent
            time_s = (delay_s * delay_s + transfer_s * transfer_s) ** 0.5 + (self.ramp_s * transfer_s) ** 0.5
        if route.steps is not None:  # a queue holds the ring's own data, so never more than one rank's piece
            group = self.group
            time_s = time_s + route.steps * minimum(size_bytes / group.size, group.queued_bytes) * group.nic_s_per_byte
        return cast(Num, time_s + (self.floor_s + (self.start_s if route.protocol == "large" else 0.0)))


def _choices(kind: CollectiveKind, group: Group, algorithms: tuple[Algorithm, ...]) -> _Choices:
    if (kind, algorithms) not in group.routes:
        in_steps = kind != "send_recv"  # a lone message has no pipeline to fill
        group.routes[kind, algorithms] = _Choices(
            routes=[(algorithm, route) for algorithm in algorithms for route in ALGORITHMS[algorithm](kind, group)],
            floor_s=_most(group, lambda span: span.fabric.floor_s),
            start_s=_most(group, lambda span: span.fabric.large_start_s) if in_steps else 0.0,
            ramp_s=_most(group, lambda span: span.fabric.ramp_s) if in_steps else 0.0,
            group=group,
        )
    return cast(_Choices, group.routes[kind, algorithms])


def _ring(kind: CollectiveKind, group: Group) -> Iterator[Route]:
    """A group runs one ring through each of its members' NICs. Small messages flow on; large ones go in lockstep."""
    n, passes = group.size, _passes(kind)
    steps = passes * (n - 1)
    load = 1.0 if kind in ("broadcast", "reduce") else steps / n
    path_s = sum(n / span.below * (1 - 1 / span.units) * span.small_step_s for span in group.spans)
    yield Route("small", passes * path_s, _most(group, lambda span: load / _small_bytes_s(span)), steps=steps)
    step_s = _most(group, lambda span: span.large_step_s)
    s_per_byte = _most(group, lambda span: (load + span.fabric.own_copy_share / n) / _bytes_s(span))
    yield Route("large", steps * step_s, s_per_byte, steps=steps)


def _tree(kind: CollectiveKind, group: Group) -> Iterator[Route]:
    """A chain inside each domain, and two binary trees between them, so that no link rests."""
    if kind in ("all_reduce", "broadcast", "reduce") and len(group.spans) > 1:
        yield from _staged(group, [_chain(kind, group.spans[0]), *(_trees(kind, span) for span in group.spans[1:])])


def _in_switch(kind: CollectiveKind, group: Group) -> Iterator[Route]:
    """Each GPU sends its buffer to the switch once, and gets the sum back. Tiers that cannot do that use trees."""
    spans = group.spans
    if kind in ("all_reduce", "broadcast", "reduce") and any(span.fabric.in_switch_efficiency for span in spans):
        stages = []
        for index, span in enumerate(spans):
            if efficiency := span.fabric.in_switch_efficiency:
                load = 1 + 1 / span.units if kind == "all_reduce" else 1.0  # a GPU also sends on its share of the sum
                stages.append((_passes(kind) * span.used, load * span.fabric.efficiency / efficiency))
            else:
                stages.append(_trees(kind, span) if index else _chain(kind, span))
        _, large = _staged(group, stages)
        summing = sum(span.units > 2 for span in spans if span.fabric.in_switch_efficiency)
        yield large._replace(delay_s=large.delay_s + where(summing == 0, NEVER, 0.0))


def _hierarchical(kind: CollectiveKind, group: Group) -> Iterator[Route]:
    """A ring in each tier in turn, each on the shard that the tier below leaves."""
    passes = _passes(kind)
    loads = [1.0 if kind in ("broadcast", "reduce") else passes * (1 - 1 / span.units) for span in group.spans]
    stages = [
        (passes * span.ring_hops, load + span.fabric.own_copy_share / span.units)
        for span, load in zip(group.spans, loads, strict=True)
    ]
    yield from _staged(group, stages, in_turn=True)


def _direct(kind: CollectiveKind, group: Group) -> Iterator[Route]:
    """Every piece goes straight to its owner, through the sender's own links."""
    if kind == "all_reduce" and not np.any(group.leaves_domain):
        yield from _custom_all_reduce(group)
        return
    n, passes = group.size, _passes(kind)

    def s_per_byte(span: TierSpan) -> Num:
        if kind == "send_recv":
            return 1 / (span.link_bytes_s * span.fabric.efficiency)
        if kind in ("broadcast", "reduce"):
            share = n - span.below if span is not group.spans[0] else span.units - 1
        elif span is not group.spans[0]:
            share = (n - span.below) / n
        else:  # on rails, a piece for another rail first moves to the GPU that sits on it
            share = (span.units - 1 + span.fabric.own_copy_share) / (span.units if group.rails else n)
        return passes * share * span.crowding / (span.gpu_bytes_s * span.fabric.all_to_all_efficiency)

    def s_per_byte_between_ends(span: TierSpan) -> Num:
        """A lone message crosses only the outermost tier that lies between its two ends."""
        return where(span.below * span.units >= n, s_per_byte(span), 0.0)

    hop_s = _most(
        group, lambda span: span.small_step_s if kind == "send_recv" else span.fabric.small_hop_s * span.distance
    )
    large_s_per_byte = _most(group, s_per_byte_between_ends if kind == "send_recv" else s_per_byte)
    yield Route("small", passes * hop_s, large_s_per_byte / group.spans[-1].fabric.small_efficiency)
    yield Route("large", passes * hop_s, large_s_per_byte)


def _custom_all_reduce(group: Group) -> Iterator[Route]:
    """In one shot, each GPU reads its peers' whole buffers. In two, it sums its own slice and then reads the others'.

    Each shot waits for one round trip of flags, and for none of NCCL's set-up.
    """
    n, span = group.size, group.spans[0]
    round_trip_s = 2 * span.fabric.small_hop_s * span.distance
    buffer_s = span.crowding / (span.gpu_bytes_s * span.fabric.all_to_all_efficiency)
    yield Route("one-shot", round_trip_s, (n - 1) * buffer_s)
    yield Route("two-shot", 2 * round_trip_s, 2 * (n - 1) / n * buffer_s)


TierCost = tuple[Num, Num]  # hops on the longest path, and the share of the buffer that leaves each unit


def _chain(kind: CollectiveKind, span: TierSpan) -> TierCost:
    load = 2 * (1 - 1 / span.units) if kind == "all_reduce" else 1.0
    return _passes(kind) * span.step_hops * (span.units - 1), load


def _trees(kind: CollectiveKind, span: TierSpan) -> TierCost:
    """Between two units each half of the buffer has only one link to cross."""
    levels = np.log2(span.units)
    load = where(span.units > 2, 2.0, 1.0) if kind == "all_reduce" else 1.0
    return _passes(kind) * levels, load * (1 + span.fabric.tree_crowding * levels)


def _staged(group: Group, stages: list[TierCost], *, in_turn: bool = False) -> Iterator[Route]:
    """A stage for each tier. They run `in_turn`, or else as a pipeline whose slowest stage sets the pace."""
    pairs = list(zip(group.spans, stages, strict=True))
    for protocol, bytes_s in (("small", _small_bytes_s), ("large", _bytes_s)):
        delay_s = sum(hops * getattr(span.fabric, f"{protocol}_hop_s") for span, (hops, _) in pairs)
        of_tiers = [span.used * load / bytes_s(span) for span, (_, load) in pairs]
        s_per_byte = sum(of_tiers, 0.0) if in_turn else reduce(maximum, of_tiers)
        yield Route(protocol, delay_s, s_per_byte, relayed=not in_turn)


def _passes(kind: CollectiveKind) -> int:
    return 2 if kind == "all_reduce" else 1


def _bytes_s(span: TierSpan) -> Num:
    return span.below * span.gpu_bytes_s * span.fabric.efficiency


def _small_bytes_s(span: TierSpan) -> Num:
    return _bytes_s(span) * span.fabric.small_efficiency


def _most(group: Group, of: Callable[[TierSpan], Num]) -> Num:
    """The largest value over the tiers that the group uses."""
    return reduce(maximum, (span.used * of(span) for span in group.spans))


ALGORITHMS: dict[Algorithm, Callable[[CollectiveKind, Group], Iterator[Route]]] = {
    "ring": _ring,
    "tree": _tree,
    "in-switch": _in_switch,
    "hierarchical": _hierarchical,
    "direct": _direct,
}
