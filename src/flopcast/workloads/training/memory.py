"""Peak memory of the GPUs at some ranks of a pipeline."""

import numpy as np
from msgspec import Struct

from flopcast.base.num import GIB, Array, Num
from flopcast.graph.core import DTYPE_BYTES
from flopcast.workloads.training.batch import PlanBatch
from flopcast.workloads.training.eager_peak import at_worst_instant
from flopcast.workloads.training.frozen import frozen_batches
from flopcast.workloads.training.workload import WEIGHT_BYTES, Workload

RESIDENT_LAYERS = 2  # gathered or offloaded layers that are on the GPU at once: one in use, and one prefetched


class PeakMemory(Struct, frozen=True, eq=False):
    """Bytes, as arrays [rank, plan]."""

    parts: dict[str, Array]  # they sum to `allocated`
    state: Array
    allocated: Array
    reserved: Array
    freed_per_layer: Array  # what one more recomputed layer takes off `reserved`


def capacity_bytes(work: Workload) -> float:
    """What the framework's allocator may reserve."""
    return work.machine.cluster.chip.capacity_bytes(work.machine.stack.memory.non_framework_gib, work.headroom_bytes)


def peak_memory(batch: PlanBatch, ranks: Array) -> PeakMemory:
    """The peak of each rank, which comes when it has the most micro-batches in flight.

        state       = weights + gradients + optimizer + the stack's standing buffers
        activations = sum over blocks of (passes in flight) * (saved bytes), less what is recomputed or offloaded
        transient   = activations + logits + one layer's temporaries + gathered weights + gradient buffers
        allocated   = state + transient
        reserved    = allocated + state_slack * state + allocator_slack * transient + the terms for fragmentation

    ZeRO 1, 2 and 3 divide the optimizer, the gradients and the weights in turn by the shards (Rajbhandari et al. 2020).
    Under 1F1B, rank r has min(pp - r, micro-batches) passes in flight. Saved bytes are derived from the lowered block;
    for a GPT layer with sequence parallelism they are seq * batch * hidden * (34 + 5 * heads * seq / hidden) / tp
    (Korthikanti et al. 2022), without the second term under FlashAttention. The slacks belong to a stack's profile.
    """
    counts, plans, facts = batch.pipeline.rank_blocks[ranks], batch.plans, batch.work.machine.stack.memory
    parts = {part: counts @ size for part, size in batch.state.items()}
    if np.count_nonzero(plans.offload):
        parts = {part: np.where(_on_host(batch, part), 0.0, size) for part, size in parts.items()}
    resting = _resting_bytes(batch, counts)
    frozen_weights, frozen_working = _frozen_bytes(batch)
    if batch.work.frozen:
        parts["frozen_models"] = np.where(_on_host(batch, "weights"), 0.0, frozen_weights)[None]
    state = sum(parts.values()) + resting
    if facts.zero_1_freed_bytes:
        groups = (group for group in batch.param_groups if group.gradient_bytes)
        trained = sum(np.where(group.replicas > 1, group.parameters, 0.0) for group in groups)
        released = np.where(plans.zero == 1, counts @ trained * facts.zero_1_freed_bytes, 0.0)
        parts["gradients"] = np.maximum(0, parts["gradients"] - released)

    held = _held(batch, ranks, counts)
    freed = _freed(batch, ranks, counts, held)
    recomputed = batch.recomputed_share(ranks)
    transient = _activations(batch, counts, held, recomputed * freed) | _weight_buffers(batch, counts)
    worst = _at_one_instant(batch, counts, parts | transient)
    parts, transient = ({part: worst[part] for part in group} for group in (parts, transient))

    layers_in_flight, layers = held[:, 1:-1].sum(axis=1), counts[:, 1:-1].sum(axis=1, keepdims=True)
    # Activations that wait for their micro-batch's turn have a slack of their own.
    layers = np.minimum(layers, facts.most_slack_layers)
    waiting_slack = (1 - layers / np.maximum(1, layers_in_flight)) * (facts.in_flight_slack - facts.allocator_slack)
    held_blocks = np.minimum(facts.held_blocks_per_layer * layers_in_flight, facts.most_held_blocks)
    slack = (
        facts.state_slack * state
        + facts.allocator_slack * sum(transient.values())
        + waiting_slack * transient["activations"]
        + facts.logits_slack * transient["logits"]
        + _gathered_stream_bytes(batch) * held_blocks
    )
    parts |= transient | {"working_buffers": transient["working_buffers"] + resting + frozen_working}
    allocated = np.asarray(sum(parts.values()))
    per_layer = (1 + facts.allocator_slack + waiting_slack) / np.maximum(1, batch.pipeline.rank_layers[ranks, None])
    return PeakMemory(parts, state, allocated, allocated + slack, freed * per_layer)


def fits_host(batch: PlanBatch, ranks: Array, spare_share: float = 0.0) -> Array:
    if not np.count_nonzero(batch.plans.offload | batch.plans.offload_activations):
        return np.ones(len(batch.plans), bool)
    return np.asarray(node_host_bytes(batch, ranks) * (1 + spare_share) <= batch.work.machine.cluster.host_memory_bytes)


def node_host_bytes(batch: PlanBatch, ranks: Array) -> Array:
    """For one node, if all its GPUs were like the one that offloads the most."""
    cluster = batch.work.machine.cluster
    return np.asarray(_host_bytes(batch, ranks).max(axis=0) * min(cluster.gpus_per_node, cluster.gpus))


def _host_bytes(batch: PlanBatch, ranks: Array) -> Array:
    """What each GPU keeps on its host. An optimizer there needs a copy of its share of the gradients too."""
    counts = batch.pipeline.rank_blocks[ranks]
    copies = sum(group.parameters / group.shards * group.gradient_bytes for group in batch.param_groups)
    state = sum(np.where(_on_host(batch, part), size, 0.0) for part, size in batch.state.items())
    activations = (_held(batch, ranks, counts) * batch.offloaded_bytes).sum(axis=1)
    frozen = np.where(_on_host(batch, "weights"), _frozen_bytes(batch)[0], 0.0)
    state = state + np.where(batch.plans.uses("offload", "optimizer"), copies, 0.0)
    return np.asarray(counts @ state + activations + frozen)


def _gathered_stream_bytes(batch: PlanBatch) -> Array:
    """One micro-batch's residual stream after the all-gather of sequence parallelism, or 0 without that."""
    plans = batch.plans
    return np.where((plans.tp > 1) & (plans.sequence_parallel > 0), batch.blocks.output_bytes[0] * plans.tp, 0)


def _resting_bytes(batch: PlanBatch, counts: Array) -> Array:
    """The stack's standing buffers: its workspace, and those for all-gathers and for the pipeline's receives."""
    facts = batch.work.machine.stack.memory
    resting = facts.workspace_gib * GIB + facts.gather_buffers * _gathered_stream_bytes(batch)
    if facts.receive_buffers and batch.pipeline.pp > 1:
        links = 2 * batch.pipeline.chunks - counts[:, :1] - counts[:, -1:]  # the two ends receive from one side
        resting = resting + links * batch.micro_batches * batch.blocks.output_bytes[0]
    return resting


def _at_one_instant(batch: PlanBatch, counts: Array, parts: dict[str, Array]) -> dict[str, Array]:
    """`parts` has the most that each ever holds. Under the Trainer and XLA, they do not all peak together."""
    if batch.work.trainer:
        return at_worst_instant(batch, batch.work.trainer, counts, parts)
    if batch.work.machine.stack.memory.plans_buffers:
        return _as_planned(batch, counts, parts)
    return parts


def _frozen_bytes(batch: PlanBatch) -> tuple[Num, Num]:
    """The weights of frozen models, and what their largest layer needs at work beyond one of the trained model."""

    def at_work(model: PlanBatch) -> Array:
        gathered = _weight_buffers(model, model.pipeline.rank_blocks)["gathered_weights"][0]
        return np.asarray(model.blocks.working_bytes[1:-1].max(axis=0) + gathered)

    weights: Num = 0.0
    working: Num = 0.0
    for model, own in frozen_batches(batch):
        if model.has_own_weights:
            weights = weights + own.pipeline.rank_blocks[0] @ own.state["weights"]
            working = np.maximum(working, at_work(own) - at_work(batch))
    return weights, working


def _on_host(batch: PlanBatch, part: str) -> Array:
    return batch.plans.offload > 0 if part == "optimizer" else batch.plans.uses("offload", "parameters")


def _held(batch: PlanBatch, ranks: Array, counts: Array) -> Array:
    """How many passes through each block are waiting for their gradients, as an array [rank, block, plan]."""
    pipeline, plans = batch.pipeline, batch.plans
    in_flight = pipeline.in_flight[ranks][..., None]
    if np.count_nonzero(plans.ep_overlap) and pipeline.schedule != "dualpipe":
        # To have a forward pass beside each backward one, the rank runs ahead by a chunk, or alone by a layer.
        ahead = 1 / (pipeline.chunks if pipeline.pp > 1 else batch.work.layers)
        is_before_head = (np.arange(counts.shape[1]) < counts.shape[1] - 1)[:, None]
        in_flight = in_flight + np.where(is_before_head & (plans.ep_overlap > 0), ahead, 0.0)
    return np.asarray(np.minimum(in_flight, batch.micro_batches) * counts[..., None])


def _freed(batch: PlanBatch, ranks: Array, counts: Array, held: Array) -> Array:
    """What recomputing every layer would take off the activations."""
    freed: Array = np.einsum("rbp,bp->rp", held, batch.blocks.freed_bytes)
    if np.count_nonzero(deferred := batch.pipeline.deferred[ranks, None]):  # those layers have been recomputed already
        freed = np.maximum(0, freed - deferred * (counts @ batch.blocks.freed_bytes))
    return freed


def _activations(batch: PlanBatch, counts: Array, held: Array, freed: Array) -> dict[str, Array]:
    blocks = batch.blocks
    activations = np.einsum("rbp,bp->rp", held, blocks.saved_bytes) - freed
    if np.count_nonzero(batch.plans.offload_activations):
        away = (held * batch.offloaded_bytes).sum(axis=1)
        activations -= np.maximum(0, away - RESIDENT_LAYERS * batch.offloaded_bytes.max(axis=0))
    # The loss works on one micro-batch. Others in flight keep only their 16-bit logits, and chunks not even those.
    chunks = batch.work.machine.runtime.loss_chunks
    at_work = counts[:, -1:] * blocks.logits[-1] * batch.work.loss_peak_bytes / chunks
    waiting = (held[:, -1] - counts[:, -1:]) * blocks.logits[-1] * DTYPE_BYTES["half"] if chunks == 1 else 0.0
    # A recomputed layer is whole again during its backward pass. By then the loss has let go of its share.
    working = np.maximum(0, _layer_at_work(batch, counts) - at_work)
    return {"activations": activations, "logits": at_work + waiting, "working_buffers": working}


def _layer_at_work(batch: PlanBatch, counts: Array) -> Array:
    recomputed_bytes = np.where(batch.plans.recompute_layers > 0, batch.blocks.freed_bytes, 0.0)
    return _largest_layer(counts, batch.blocks.working_bytes + recomputed_bytes)


def _whole_copies(batch: PlanBatch) -> tuple[Array, Array]:
    """Each block's gathered weights, and its gradients before they are scattered, as arrays [block, plan]."""
    gathered = gradients = np.zeros(1)
    for group in batch.param_groups:
        zero = np.where((group.shards > 1) | _on_host(batch, "weights"), batch.plans.zero, 0)
        gathered = gathered + np.where(zero == 3, group.parameters * group.gathered_bytes, 0.0)
        gradients = gradients + np.where(zero >= 2, group.parameters * group.gradient_bytes, 0.0)
    return gathered, gradients


def _as_planned(batch: PlanBatch, counts: Array, parts: dict[str, Array]) -> dict[str, Array]:
    """XLA's peak is in the loss or in a layer's backward pass. It prefetches weights only into memory that is free."""
    gathered, gradients = _whole_copies(batch)
    in_loss = parts | {
        "gradients": np.where(batch.micro_batches > 1, parts["gradients"], 0.0),
        "working_buffers": np.zeros(1),
        "gathered_weights": counts[:, -1:] * gathered[-1],
        "gradient_buffers": counts[:, -1:] * gradients[-1],
    }
    in_layer = parts | {
        "logits": parts["logits"] if batch.pipeline.pp > 1 else np.zeros(1),  # other micro-batches keep theirs
        "working_buffers": _layer_at_work(batch, counts),
        "gathered_weights": _largest_layer(counts, gathered),
        "gradient_buffers": _largest_layer(counts, gradients),
    }
    is_in_loss = sum(in_loss.values()) > sum(in_layer.values())
    return {part: np.where(is_in_loss, in_loss[part], in_layer[part]) for part in parts}


def _weight_buffers(batch: PlanBatch, counts: Array) -> dict[str, Array]:
    """Whole copies of weights and gradients that exist only during the step."""
    work, plans, facts = batch.work, batch.plans, batch.work.machine.stack.memory
    gathered, gradients = _whole_copies(batch)

    def at_most(whole: Array, in_use: Array) -> Array:
        return np.where(batch.effective_zero < plans.zero, whole, np.minimum(whole, in_use))

    ends = counts[:, :1] * gathered[0] + counts[:, -1:] * gathered[-1]
    resident = RESIDENT_LAYERS * _largest_layer(counts, gathered) + ends
    trained_head = counts[:, -1:] * batch.blocks.parameters[-1] if work.trains_head else 0.0
    # Two blocks' gradients exist at once: one is being reduced while another is computed.
    layer = _largest_layer(counts, gradients)
    head = np.where(gradients.max(axis=0) > 0, trained_head * work.gradient_bytes, 0.0)
    scratch = _largest_layer(counts, batch.param_groups[0].parameters) + trained_head
    return {
        "gathered_weights": at_most(counts @ gathered, resident),
        "gradient_buffers": at_most(counts @ gradients, layer + np.maximum(layer, head))
        + (scratch * WEIGHT_BYTES if facts.weight_gradient_scratch else 0.0)
        + np.minimum(counts @ gradients, facts.bucket_bytes),
    }


def _largest_layer(counts: Array, per_block: Array) -> Array:
    """The largest value of any layer, as an array [rank, plan]. It is 0 on a rank that holds no layers."""
    return np.where(counts[:, 1:-1].any(axis=1, keepdims=True), per_block[1:-1].max(axis=0), 0.0)
