"""The vectorised pass of a search: the memory of every plan and, for those that fit, a bound on the step time."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import Struct, structs

from flopcast.job.schema import Plan
from flopcast.num import Array
from flopcast.training.batch import PlanBatch
from flopcast.training.blocks import price_blocks
from flopcast.training.legality import split_of
from flopcast.training.memory import capacity_bytes, peak_memory
from flopcast.training.pipeline import Pipeline, pipeline_of
from flopcast.training.plans import Plans, distinct_rows
from flopcast.training.step import step_bound_s
from flopcast.training.tasks import Tasks
from flopcast.training.workload import Workload

PLANS_AT_ONCE = 8192  # keeps the temporary arrays in the processor's cache


class Screened(Struct, frozen=True, eq=False):
    layouts: int
    fitting: Plans
    bound_s: Array  # of each that fits
    leanest: Plans  # the one that needs the least memory


def screen(work: Workload, portions: Iterable[Plans], fixed: Plan) -> Screened:
    layouts, fitting, bounds_s, leanest = 0, [], [], []
    for portion in portions:
        plans, reserved_bytes, bound_s = _screened(work, portion, fixed)
        fits, least = np.flatnonzero(np.isfinite(bound_s)), int(reserved_bytes.argmin())
        layouts += len(plans)
        fitting.append(plans.take(fits))
        bounds_s.append(bound_s[fits])
        leanest.append((reserved_bytes[least], plans.take([least])))
    return Screened(layouts, Plans.joined(fitting), np.concatenate(bounds_s), min(leanest, key=lambda each: each[0])[1])


def _screened(work: Workload, plans: Plans, fixed: Plan) -> tuple[Plans, Array, Array]:
    """The plans with their recomputed layers chosen, their worst memory, and a bound that is infinite for a misfit."""
    table = price_blocks(work, plans)
    is_open = (fixed.recompute, fixed.recompute_layers) == (None, None) and not fixed.offload_activations
    trims = is_open and work.machine.stack.launch.partial_recompute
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
    return structs.replace(plans, recompute_layers=recompute_layers), reserved_bytes, bound_s


def _by_pipeline(work: Workload, plans: Plans, fixed: Plan) -> Iterator[tuple[Pipeline, Array]]:
    examples, group = distinct_rows(plans.pp, plans.virtual_stages, plans.schedule, plans.head_layers)
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
    for example, rows in zip(examples, members, strict=True):
        plan = plans.row(example)
        pipeline = pipeline_of(work.model.layers, plan, split_of(work, plan, fixed.stage_layers))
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
