"""The vectorised pass of a search: each plan's memory, a rough bound on its time, and a close one where it may win.

The legal plans are first indexed by what they share, which does not depend on how fast the hardware is.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct, structs

from flopcast.base.num import Array
from flopcast.job.schema import Plan
from flopcast.workloads.training.batch import PlanBatch
from flopcast.workloads.training.blocks import BlockTable, block_combinations, price_blocks
from flopcast.workloads.training.fit import NO_MARGIN, Margin
from flopcast.workloads.training.legality import split_of
from flopcast.workloads.training.memory import PeakMemory, peak_memory
from flopcast.workloads.training.pipeline import Pipeline, pipeline_of
from flopcast.workloads.training.plans import Plans
from flopcast.workloads.training.search.space import PIPELINE_FIELDS, legal_plans
from flopcast.workloads.training.step import rough_bound_s, step_bound_s
from flopcast.workloads.training.tasks import Tasks
from flopcast.workloads.training.workload import Workload

PLANS_AT_ONCE = 8192  # keeps the temporary arrays in the processor's cache
MOST_REMEMBERED = 1_000_000  # layouts, at about 150 bytes each
FIRST_ROUND, ROUND_GROWTH = 1024, 8  # the plans in the first round of close bounds, and the factor to each later round


class Portion(Struct, frozen=True, eq=False):
    """A chunk of the legal plans, small enough to hold in memory."""

    plans: Plans
    pipelines: list[tuple[Pipeline, slice]]  # each with the rows that use it
    examples: Plans  # one plan for each combination at which the blocks are priced
    combination: Array  # of each plan
    # The blocks under each uneven load of experts. Only their bytes are read, so they hold for any hardware.
    uneven_tables: dict[float | None, BlockTable] = {}

    def priced(self, work: Workload) -> BlockTable:
        return price_blocks(work, self.examples).take(self.combination)

    def uneven_table(self, work: Workload) -> BlockTable:
        if work.expert_imbalance not in self.uneven_tables:
            self.uneven_tables[work.expert_imbalance] = self.priced(work)
        return self.uneven_tables[work.expert_imbalance]

    def by_pipeline(self, rows: Array | None = None) -> Iterator[tuple[Pipeline, Array | slice]]:
        """All rows, or the given ascending ones, in batches that share a pipeline."""
        for pipeline, own in self.pipelines:
            first, last = (own.start, own.stop) if rows is None else np.searchsorted(rows, (own.start, own.stop))
            for start in range(first, last, PLANS_AT_ONCE):
                batch = slice(start, min(last, start + PLANS_AT_ONCE))
                yield pipeline, batch if rows is None else rows[batch]


def portions_of(work: Workload, fixed: Plan) -> Iterator[Portion]:
    for plans in legal_plans(work, fixed):
        changes = np.any([np.diff(getattr(plans, name)) != 0 for name in PIPELINE_FIELDS], axis=0)
        pipelines = []
        for start, stop in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(plans)]):
            plan = plans.row(start)
            pipeline = pipeline_of(work.model.layers, plan, split_of(work, plan, fixed.stage_layers))
            pipelines.append((pipeline, slice(start, stop)))
        yield Portion(plans, pipelines, *block_combinations(plans))


_remembered: list[tuple[object, list[Portion]]] = []  # holds only the latest search's space


def forget_portions() -> None:
    _remembered.clear()


def remembered_portions(work: Workload, fixed: Plan) -> Iterator[Portion]:
    """The legal plans, cached between searches that differ only in the hardware's rates and sizes."""
    key = _shape_of(work, fixed)
    for known, portions in tuple(_remembered):
        if known == key:
            yield from portions
            return
    forget_portions()
    kept: list[Portion] = []
    layouts = 0
    for portion in portions_of(work, fixed):
        layouts += len(portion.plans)
        kept = [*kept, portion] if layouts <= MOST_REMEMBERED else []
        yield portion
    _remembered[:] = [(key, kept)] if kept else []


def _shape_of(work: Workload, fixed: Plan) -> tuple[Any, ...]:
    """All that decides which plans are legal, as plain values that can be compared."""
    machine = work.machine
    tiers = [structs.asdict(tier) | {"bytes_s": 0, "fabric": tier.fabric.topology} for tier in machine.cluster.tiers]
    network = {"model": structs.astuple(work.model)}
    hardware = {"machine": (machine.stack, machine.cluster.gpus, tiers), "headroom_bytes": 0}
    return structs.asdict(work) | network | hardware, fixed


class Screen:
    """What is known so far of one portion's plans. Its arrays have an entry for each."""

    def __init__(self, work: Workload, portion: Portion, fixed: Plan) -> None:
        self._work, self._portion = work, portion
        self._table = portion.priced(work)
        is_open = (fixed.recompute, fixed.recompute_layers) == (None, None) and not fixed.offload_activations
        self._trims = is_open and work.machine.stack.launch.partial_recompute
        self.plans = structs.replace(portion.plans, recompute_layers=portion.plans.recompute_layers.copy())
        self._is_weighed = False
        self.reserved_bytes = np.full(len(self.plans), np.inf)  # on the worst GPU, before any trimming
        self.fits = np.zeros(len(self.plans), bool)

    def weigh(self, rows: Array | None = None) -> None:
        """Compute the memory of these rows, or of all, and choose how many layers they recompute."""
        if self._is_weighed:
            return
        for pipeline, own in self._portion.by_pipeline(rows):
            weighed = self._weighed(pipeline, own, NO_MARGIN)
            self.reserved_bytes[own], self.fits[own], self.plans.recompute_layers[own] = weighed
        self._is_weighed = rows is None

    def rounds(self) -> Iterator[tuple[Array, Array]]:
        """Ever larger sets of rows, from the most promising on, with their rough bounds."""
        rough_s = np.empty(len(self.plans))
        for pipeline, own in self._portion.by_pipeline():
            batch = self._batch(pipeline, own)
            if self._trims and not self._is_weighed:  # it is not yet known how few layers will do
                batch.plans = structs.replace(batch.plans, recompute_layers=np.minimum(1, batch.plans.recompute_layers))
            rough_s[own] = rough_bound_s(batch, pipeline.critical_ranks[1])
        left, count = np.flatnonzero(self.fits) if self._is_weighed else np.arange(len(rough_s)), FIRST_ROUND
        while len(left):
            left_s = rough_s[left]
            is_next = left_s <= (np.partition(left_s, count)[count] if count < len(left) else np.inf)
            yield left[is_next], left_s[is_next]
            left, count = left[~is_next], count * ROUND_GROWTH

    def bounded(self, rows: Array, margin: Margin) -> tuple[Plans, Array]:
        """The plans among the weighed rows that keep the margin, and a close bound on the step time of each."""
        kept, bounds_s = [self.plans.take(rows[:0])], [np.zeros(0)]
        for pipeline, own in self._portion.by_pipeline(rows[self.fits[rows]]):
            batch = self._batch(pipeline, own)
            if margin is not NO_MARGIN:
                _, keeps, layers = self._weighed(pipeline, own, margin)
                if not len(chosen := np.flatnonzero(keeps)):
                    continue
                plans = structs.replace(batch.plans, recompute_layers=layers).take(chosen)
                batch = PlanBatch(self._work, pipeline, plans, batch.table.take(chosen))
            kept.append(batch.plans)
            bounds_s.append(step_bound_s(Tasks(batch), pipeline.critical_ranks[1]))
        return Plans.joined(kept), np.concatenate(bounds_s)

    def _batch(self, pipeline: Pipeline, rows: Array | slice) -> PlanBatch:
        return PlanBatch(self._work, pipeline, self.plans.take(rows), self._table.take(rows))

    def _weighed(self, pipeline: Pipeline, rows: Array | slice, margin: Margin) -> tuple[Array, Array, Array]:
        """The reserved bytes before any trimming, whether they keep the margin, and the layers to recompute for it."""
        work, ranks = margin.uneven or self._work, pipeline.critical_ranks[0]
        table = self._portion.uneven_table(work) if margin.uneven else self._table
        batch = PlanBatch(work, pipeline, self._portion.plans.take(rows), table.take(rows))
        memory, layers = peak_memory(batch, ranks), batch.plans.recompute_layers
        reserved_bytes = memory.reserved.max(axis=0)
        keeps = margin.is_kept(batch, ranks, reserved_bytes)
        if self._trims and (trimmed := keeps & batch.plans.uses("recompute", "full")).any():
            least = _least_recompute(batch, ranks, memory, margin.limit_bytes(work, pipeline.pp))
            layers = np.where(trimmed, least, layers)
        return reserved_bytes, keeps, layers


def _least_recompute(batch: PlanBatch, ranks: Array, all_recomputed: PeakMemory, limit_bytes: float) -> Array:
    """The fewest recomputed layers with which each plan stays within the limit.

    Every further layer costs time and frees an equal amount of memory, so there is no need to try each count.
    """
    chunks, layers = batch.pipeline.chunks, np.maximum(1, batch.pipeline.rank_layers[ranks, None])
    reserved_at_one = all_recomputed.reserved + all_recomputed.freed_per_layer * (layers - 1)
    excess = np.maximum(0, reserved_at_one - limit_bytes)
    needed = 1 + (excess / np.maximum(1, all_recomputed.freed_per_layer)).max(axis=0)
    least = np.ceil(needed / chunks) * chunks  # stacks recompute an equal number of layers in each chunk
    return np.asarray(np.minimum(batch.plans.recompute_layers, least), np.int64)
