"""The vectorised pass of a search: the memory of every plan and, for those that fit, a bound on the step time."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, structs

from flopcast.job.schema import Plan
from flopcast.num import Array
from flopcast.training.batch import PlanBatch
from flopcast.training.blocks import BlockTable, price_blocks
from flopcast.training.memory import capacity_bytes, peak_memory
from flopcast.training.pipeline import Pipeline, pipeline_of
from flopcast.training.plans import Plans, distinct_rows
from flopcast.training.step import step_bound_s
from flopcast.training.tasks import Tasks
from flopcast.training.workload import Workload

PLANS_AT_ONCE = 8192  # keeps the temporary arrays in the processor's cache


class Screened(Struct, frozen=True, eq=False):
    plans: Plans
    table: BlockTable
    reserved_bytes: Array  # on the worst GPU
    bound_s: Array  # infinite for a plan that does not fit


def screen(work: Workload, plans: Plans, fixed: Plan) -> Screened:
    table = price_blocks(work, plans)
    trims = fixed.recompute_layers is None and work.machine.stack.launch.partial_recompute
    recompute_layers = plans.recompute_layers.copy()
    reserved_bytes, bound_s = np.empty(len(plans)), np.full(len(plans), np.inf)
    for pipeline, rows in _by_pipeline(work, plans, fixed):
        batch = PlanBatch(work, pipeline, plans.take(rows), table.take(rows))
        memory_ranks, time_ranks = pipeline.telling_ranks()
        reserved = peak_memory(batch, memory_ranks).reserved
        fits = reserved.max(axis=0) <= capacity_bytes(work)
        if trims and len(full := np.flatnonzero(fits & batch.plans.uses("recompute", "full"))):
            batch.plans.recompute_layers[full], reserved[:, full] = _least_recompute(
                batch.take(full), memory_ranks, reserved[:, full]
            )
            recompute_layers[rows] = batch.plans.recompute_layers
        reserved_bytes[rows] = reserved.max(axis=0)
        if len(fitting := np.flatnonzero(fits)):
            bound_s[rows[fitting]] = step_bound_s(Tasks(batch.take(fitting)), time_ranks)
    return Screened(structs.replace(plans, recompute_layers=recompute_layers), table, reserved_bytes, bound_s)


def pipeline_for(work: Workload, plans: Plans, row: int, fixed: Plan) -> Pipeline:
    plan = plans.row(row)
    return pipeline_of(work.model.layers, plan["schedule"], plan["pp"], plan["virtual_stages"], fixed.stage_layers)


def _by_pipeline(work: Workload, plans: Plans, fixed: Plan) -> Iterator[tuple[Pipeline, Array]]:
    examples, group = distinct_rows(plans.pp, plans.virtual_stages, plans.schedule)
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
    for example, rows in zip(examples, members, strict=True):
        pipeline = pipeline_for(work, plans, example, fixed)
        for start in range(0, len(rows), PLANS_AT_ONCE):
            yield pipeline, rows[start : start + PLANS_AT_ONCE]


def _least_recompute(batch: PlanBatch, ranks: Array, reserved_at_all: Array) -> tuple[Array, Array]:
    """The fewest recomputed layers with which each plan still fits, and its memory then.

    Every further layer costs time and frees the same memory, so there is no need to try each count.
    """
    every, chunks = batch.plans.recompute_layers.copy(), batch.pipeline.chunks
    batch.plans.recompute_layers[:] = 1
    reserved_at_one = peak_memory(batch, ranks).reserved
    layers = np.maximum(1, batch.pipeline.rank_layers[ranks])[:, None]
    freed_per_layer = (reserved_at_one - reserved_at_all) / np.maximum(1, layers - 1)
    excess = np.maximum(0, reserved_at_one - capacity_bytes(batch.work))
    needed = 1 + (excess / np.maximum(1, freed_per_layer)).max(axis=0)
    least = np.minimum(every, np.ceil(needed / chunks) * chunks)  # stacks recompute as many in each chunk
    return least, reserved_at_one - freed_per_layer * (np.minimum(least, layers) - 1)
