"""Peak memory of the GPUs at some ranks of a pipeline."""

import numpy as np
from msgspec import Struct

from flopcast.graph.core import DTYPE_BYTES
from flopcast.num import GIB, Array
from flopcast.training.batch import PlanBatch
from flopcast.training.workload import WEIGHT_BYTES, Workload

STATE_PARTS = ("weights", "gradients", "optimizer")
GATHERED_LAYERS = 2  # the one in use, and the next


class Memory(Struct, frozen=True, eq=False):
    """Bytes, as arrays [rank, plan]."""

    parts: dict[str, Array]  # they sum to `allocated`
    state: Array
    allocated: Array
    reserved: Array


def capacity_bytes(work: Workload) -> float:
    """What the framework's allocator may reserve."""
    machine = work.machine
    return (
        machine.cluster.chip.process_memory_bytes - machine.stack.memory.non_framework_gib * GIB - work.headroom_bytes
    )


def state_bytes_per_parameter(batch: PlanBatch) -> dict[str, Array]:
    plans = batch.plans
    parts = {part: np.zeros(len(plans)) for part in STATE_PARTS}
    for state in batch.work.machine.stack.memory.state:
        size = (state.bytes or batch.work.state_bytes[state.part]) / np.where(
            plans.zero >= state.sharded_from, plans.shard_group, 1
        )
        exists = True if state.only_zero is None else plans.uses("zero", *state.only_zero) & (plans.replicas > 1)
        parts[state.part if state.part in parts else "optimizer"] += size * exists
    return parts


def peak_memory(batch: PlanBatch, ranks: Array) -> Memory:
    counts = batch.pipeline.rank_blocks[ranks]
    parameters = counts @ batch.parameters
    parts = {part: parameters * size for part, size in state_bytes_per_parameter(batch).items()}
    state = parts["weights"] + parts["gradients"] + parts["optimizer"]
    transient = _activations(batch, ranks, counts) | _weight_buffers(batch, counts, parameters)
    transient_bytes = sum(transient.values())
    slack = batch.work.machine.stack.memory.allocator_slack
    return Memory(parts | transient, state, state + transient_bytes, state + transient_bytes * (1 + slack))


def _activations(batch: PlanBatch, ranks: Array, counts: Array) -> dict[str, Array]:
    blocks, recomputed = batch.blocks, batch.recomputed_share(ranks)
    in_flight = np.minimum(batch.pipeline.in_flight[ranks][..., None], batch.micro_batches)  # [rank, block, plan]
    held = in_flight * counts[..., None]
    activations = (held * blocks.saved_bytes).sum(axis=1) - recomputed * (held * blocks.freed_bytes).sum(axis=1)
    # The loss works on one micro-batch. Others in flight keep only their 16-bit logits.
    at_work = counts[:, -1:] * blocks.logits[-1] * batch.work.loss_peak_bytes
    waiting = (held[:, -1] - counts[:, -1:]) * blocks.logits[-1] * DTYPE_BYTES["half"]
    # A recomputed layer is whole again during its backward pass. By then the loss has let go of its share.
    one_layer = (blocks.working_bytes + blocks.freed_bytes * (batch.plans.recompute_layers > 0))[1:-1].max(axis=0)
    working = np.maximum(0, _has_layers(counts) * one_layer - at_work)
    return {"activations": activations, "logits": at_work + waiting, "working_buffers": working}


def _weight_buffers(batch: PlanBatch, counts: Array, parameters: Array) -> dict[str, Array]:
    """Whole copies of weights and gradients that exist only during the step."""
    work, zero = batch.work, batch.plans.zero * (batch.plans.shard_group > 1)
    layer = _has_layers(counts) * batch.parameters[1:-1].max(axis=0)
    head = counts[:, -1:] * batch.blocks.parameters[-1]
    ends = counts[:, :1] * batch.parameters[0] + counts[:, -1:] * batch.parameters[-1]
    stays_whole = batch.traffic_zero < zero
    gathered = np.where(stays_whole, parameters, np.minimum(parameters, GATHERED_LAYERS * layer + ends))
    # One block's gradient is being reduced while the next one's is computed.
    unreduced = np.where(stays_whole, parameters, np.minimum(parameters, layer + np.maximum(layer, head)))
    scratch = (layer + head) * WEIGHT_BYTES * work.machine.stack.memory.weight_gradient_scratch
    return {
        "gathered_weights": (zero == 3) * gathered * work.gathered_weight_bytes,
        "gradient_buffers": (zero >= 2) * unreduced * work.gradient_bytes + scratch,
    }


def _has_layers(counts: Array) -> Array:
    return np.asarray(counts[:, 1:-1].any(axis=1, keepdims=True))
