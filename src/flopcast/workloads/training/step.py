"""A whole step: the copy of the inputs, the pipeline, the gradients' reduction, clipping and the optimizer."""

import math

import numpy as np

from flopcast.base.num import Array
from flopcast.cost.collectives import collective_s
from flopcast.cost.groups import Group, group_of
from flopcast.cost.passes import PARTS
from flopcast.workloads.training.batch import PlanBatch
from flopcast.workloads.training.batching import micro_batches, slowest_shares
from flopcast.workloads.training.bound import timeline_bound
from flopcast.workloads.training.frozen import frozen_batches, frozen_passes_s
from flopcast.workloads.training.optimizer import update_s
from flopcast.workloads.training.plans import distinct_rows, numbers
from flopcast.workloads.training.ranks import group_along, stride
from flopcast.workloads.training.schedules import SPLIT_SCHEDULES
from flopcast.workloads.training.simulate import simulate
from flopcast.workloads.training.tasks import Tasks, Timeline

INPUT_BYTES_PER_TOKEN = 20.0  # a 64-bit id and label, and a 32-bit loss mask


def rough_bound_s(batch: PlanBatch, ranks: Array) -> Array:
    """A looser bound, at a twentieth of the work: the blocks alone, without pipeline or ZeRO communication."""
    blocks, pipeline = batch.blocks, batch.pipeline
    counts, passes_s = pipeline.rank_blocks[ranks], blocks.forward_s + blocks.backward_s
    waiting_s = _stragglers_s(batch, counts @ passes_s)
    if np.count_nonzero(batch.plans.ep_overlap):
        hideable_s = blocks.forward_hideable_s + blocks.backward_hideable_s
        passes_s = passes_s - np.where(batch.plans.ep_overlap, hideable_s, 0)
    busy_s = batch.micro_batches * (counts @ passes_s + batch.recomputed_share(ranks) * (counts @ blocks.recompute_s))
    if pipeline.schedule not in SPLIT_SCHEDULES:  # one micro-batch crosses the ranks ahead, there and back
        busy_s += pipeline.blocks_ahead[ranks] @ passes_s
    return np.asarray(busy_s.max(axis=0) + waiting_s)


def step_bound_s(tasks: Tasks, ranks: Array) -> Array:
    """Never above the simulated time, for any choice of ranks that includes the first and the last."""
    return np.asarray(sum(step_phases_s(tasks, timeline_bound(tasks, ranks), ranks).values()))


def step_time_s(tasks: Tasks) -> float:
    phases_s = step_phases_s(tasks, simulate(tasks), np.arange(tasks.batch.pipeline.pp))
    return sum(float(time_s[0]) for time_s in phases_s.values())


def step_breakdown_s(tasks: Tasks) -> dict[str, float]:
    """Where one plan's step goes on the busiest GPU of its pipeline. The parts sum to `step_time_s`."""
    batch = tasks.batch
    pipeline, ranks = batch.pipeline, np.arange(batch.pipeline.pp)
    timeline = simulate(tasks)
    phases_s = {name: float(time_s[0]) for name, time_s in step_phases_s(tasks, timeline, ranks).items()}
    recomputed = batch.recomputed_share(ranks)
    busy_s = batch.micro_batches * np.add(*tasks.passes_s(pipeline.rank_blocks, recomputed, pipeline.chunks))
    rank = int(busy_s.argmax())
    passes = pipeline.rank_blocks[rank] * batch.micro_batches[0]

    parts_s = dict(zip(PARTS, batch.table.parts_s[..., batch.table.combination[0]] @ passes, strict=True))
    parts_s["recompute"] = recomputed[rank, 0] * (passes @ batch.blocks.recompute_s)[0]
    parts_s["pipeline_sends"] = (2 * pipeline.chunks * batch.micro_batches * tasks.blocking_s)[0]
    parts_s["expert_parallel"] -= (passes @ tasks.hidden_exchange_s)[0]
    parts_s["offload"] = (passes @ tasks.offload_s)[0]
    parts_s["host_launch"] += (passes @ tasks.adapter_wait_s)[0]
    # What is left of the rank's busy time is spent waiting for ZeRO's gathers and scatters.
    parts_s["data_parallel"] = busy_s[rank, 0] - sum(parts_s.values())
    idle_s = phases_s.pop("pipeline") - busy_s[rank, 0]
    gather_s = tasks.hidden_gather_s(pipeline.blocks)
    may_wait = pipeline.pp > 1 and (gather_s > tasks.passes_s(pipeline.blocks, recomputed)[0]).any()
    unhindered_s = simulate(tasks, wait_for_weights=False).end_s.max() - busy_s[rank, 0] if may_wait else idle_s
    parts_s["pipeline_bubble"] = min(idle_s, unhindered_s) if pipeline.pp > 1 else 0.0
    parts_s["data_parallel"] += idle_s - parts_s["pipeline_bubble"]
    for name, time_s in phases_s.items():
        parts_s[name] = parts_s.get(name, 0.0) + time_s
    noise_s = 1e-12 * busy_s[rank, 0]  # the differences above leave rounding errors where a part is absent
    return {name: float(time_s) if time_s > noise_s else 0.0 for name, time_s in parts_s.items()}


def _stragglers_s(batch: PlanBatch, passes_s: Array) -> Array:
    """`passes_s[rank, plan]` is the time of one micro-batch's two passes."""
    cluster = batch.work.machine.cluster
    doublings = max(0.0, math.log2(cluster.gpus / cluster.chip.architecture.gpus_per_node))
    share = cluster.chip.architecture.straggler_share * doublings
    return np.asarray(batch.micro_batches * passes_s.max(axis=0) * share)


def _uneven_ranks_s(tasks: Tasks, ranks: Array) -> Array | float:
    """The wait for the rank with the longest examples. Ranks meet once a step, or wherever they exchange data."""
    batch, plans, batching = tasks.batch, tasks.batch.plans, tasks.batch.work.batching
    if batching is None or batch.table.bins_s is None:
        return 0.0
    exchanges = (tasks.dp_s["each forward"] + tasks.dp_s["each backward"]).any(axis=0) | (plans.ep > 1)
    in_lockstep = exchanges | (batch.work.train.objective not in (None, "causal"))  # TRL gathers their metrics
    rows, row_of = distinct_rows(plans.micro_batch, plans.dp, in_lockstep)
    cases = [*zip(*(column[rows].tolist() for column in (plans.micro_batch, plans.dp, in_lockstep)), strict=True)]
    slowest = np.array([slowest_shares(batching, *case) for case in cases])[row_of]
    usual = np.array([micro_batches(batching, size).shares for size, _, _ in cases])[row_of]
    bins_s = batch.table.bins_s[batch.table.combination]
    excess = np.maximum(0, (slowest * bins_s).sum(axis=1) / (usual * bins_s).sum(axis=1) - 1)
    counts, blocks = batch.pipeline.rank_blocks[ranks], batch.blocks
    passes_s = counts @ (blocks.forward_s + blocks.backward_s)
    passes_s = passes_s + batch.recomputed_share(ranks) * (counts @ blocks.recompute_s)
    for model, own in frozen_batches(batch):
        passes_s = passes_s + model.passes_in_step * (own.pipeline.rank_blocks @ own.blocks.forward_s)
    return np.asarray(excess * batch.micro_batches * passes_s.max(axis=0))


def shared_weight_all_reduces(batch: PlanBatch, counts: Array) -> dict[str, tuple[Array, Array]]:
    """The bytes and time of the gradients' sums over tp ranks, and over two stages, on the slowest of these ranks."""
    work, plans, pipeline, cluster = batch.work, batch.plans, batch.pipeline, batch.work.machine.cluster

    def all_reduce(parameters: Array, group: Group) -> tuple[Array, Array]:
        size = parameters * work.gradient_bytes
        return size, np.asarray(collective_s("all_reduce", size, group)) if np.count_nonzero(size) else size

    # Weights that two stages hold: a tied LM head, and under DualPipe everything.
    holds_tied = work.trains_head and (counts[:, 0].any() or counts[:, -1].any())
    tied = batch.blocks.tied_parameters[-1] if holds_tied else np.zeros(len(plans))
    if pipeline.copies > 1:
        trained = sum(group.parameters / group.shards for group in batch.param_groups if group.gradient_bytes)
        tied = tied + (counts @ trained).max(axis=0) / pipeline.copies
    ends = group_of(cluster, min(2, pipeline.pp), numbers(stride(cluster, plans, "pp")) * max(1, pipeline.pp - 1))
    copied = (counts @ batch.blocks.tp_copied_parameters).max(axis=0)
    return {
        "tensor_parallel": all_reduce(copied, group_along(cluster, plans, "tp")),
        "pipeline_sends": all_reduce(tied, ends),
    }


def step_phases_s(tasks: Tasks, timeline: Timeline, ranks: Array) -> dict[str, Array]:
    batch = tasks.batch
    work, plans, pipeline = batch.work, batch.plans, batch.pipeline
    cluster, counts = work.machine.cluster, pipeline.rank_blocks[ranks]

    # Gradients are reduced chunk by chunk, each from the start of its last backward task.
    all_chunks_s = timeline.first_gradients_s + counts @ tasks.reduce.overlapped_s
    last_chunk_s = timeline.last_gradients_s + pipeline.blocks[0, ranks] @ tasks.reduce.overlapped_s
    reduced_s = np.maximum(timeline.end_s, np.maximum(all_chunks_s, last_chunk_s)) + counts @ tasks.reduce.exposed_s
    gather_s = (counts @ tasks.gather.exposed_s).max(axis=0)
    pipeline_s = timeline.end_s.max(axis=0)

    tokens = work.step_tokens / plans.dp
    stragglers_s = _stragglers_s(batch, counts @ (batch.blocks.forward_s + batch.blocks.backward_s))
    return {
        "pipeline": pipeline_s,
        **({"frozen_models": frozen_passes_s(batch)} if work.frozen else {}),
        "stragglers": stragglers_s + _uneven_ranks_s(tasks, ranks),
        "data_parallel": gather_s + reduced_s.max(axis=0) - pipeline_s,
        **{part: time_s for part, (_, time_s) in shared_weight_all_reduces(batch, counts).items()},
        **update_s(batch, counts),
        "casts": (counts @ batch.weight_casts_s).max(axis=0),
        "input_copy": tokens * INPUT_BYTES_PER_TOKEN / cluster.chip.host_link_bytes_s,
    }
