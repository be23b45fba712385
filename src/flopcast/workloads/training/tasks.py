"""How long a pipeline's tasks and transfers take. The bound and the simulator both read these."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from flopcast.base.num import Array, Num, smooth_max
from flopcast.cost.collectives import collective_s
from flopcast.cost.groups import together
from flopcast.workloads.training.batch import PlanBatch
from flopcast.workloads.training.data_parallel import dp_communication_s
from flopcast.workloads.training.ranks import group_along, shared_links, stride
from flopcast.workloads.training.schedules import SPLIT_SCHEDULES


class Timeline(Struct, frozen=True, eq=False):
    """When things happen on each rank, as arrays [rank, plan]. A chunk's last backward task completes its gradients."""

    first_gradients_s: Array  # the earliest chunk starts its last backward task
    last_gradients_s: Array  # the latest chunk starts its last backward task
    end_s: Array


class CommunicationTime(NamedTuple):
    """Data-parallel communication for each block, as arrays [block, plan]."""

    exposed_s: Array  # the part that computation always waits for
    overlapped_s: Array  # how long the links are busy beside the computation


class Tasks:
    """A task is one micro-batch going forward or backward through one chunk of a rank."""

    def __init__(self, batch: PlanBatch) -> None:
        self.batch = batch
        blocks, plans, machine = batch.blocks, batch.plans, batch.work.machine
        self.dp_s = dp_s = dp_communication_s(batch)
        overlap = machine.stack.overlap
        prefetch: Num = overlap.dp if overlap.prefetch is None else overlap.prefetch
        if machine.stack.traffic.serial_collectives:
            prefetch = np.where((plans.ep > 1) & (blocks.expert_parameters > 0), 0.0, prefetch)
        forward_busy_s, backward_busy_s = _links_busy_s(batch)

        def split(transfer_s: Array, busy_s: Num, share: Num = overlap.dp) -> CommunicationTime:
            hidden = np.where(plans.dp_overlap, share, 0.0)
            hidden_s = hidden * transfer_s
            return CommunicationTime((1 - hidden) * transfer_s, np.where(hidden_s > 0, hidden_s + busy_s, 0.0))

        def with_prefetch(compute_s: Array, transfer: CommunicationTime) -> Array:
            return np.asarray(transfer.exposed_s + np.maximum(compute_s, transfer.overlapped_s))

        self.gather = split(dp_s["step start"], forward_busy_s)
        self.reduce = split(dp_s["step end"], 0.0 if batch.pipeline.schedule in SPLIT_SCHEDULES else backward_busy_s)
        # ep_overlap pairs a forward pass with a backward one, which it cannot while the pipeline fills and drains.
        steady_share = np.maximum(0, 1 - batch.pipeline.pp / (batch.micro_batches * batch.pipeline.chunks))
        self.paired_share = paired = np.where(plans.ep_overlap, steady_share, 0.0)
        self.hidden_exchange_s = paired * (blocks.forward_hideable_s + blocks.backward_hideable_s)
        forward_s = blocks.forward_s - paired * blocks.forward_hideable_s
        backward_s = blocks.backward_s - paired * blocks.backward_hideable_s
        self.offload_s: Array = np.zeros_like(forward_s)
        if np.count_nonzero(plans.offload_activations) or np.count_nonzero(plans.uses("offload", "parameters")):
            forward_s, backward_s, self.offload_s = _with_offloading(batch, forward_s, backward_s)

        self.without_zero_s = forward_s, backward_s
        self.adapter_wait_s: Array = np.zeros_like(forward_s)  # for the host, at FSDP1's units
        if hooks_s := _sharding_hooks_s(batch):
            forward_s = np.asarray(smooth_max(forward_s, hooks_s[0]))
            backward_s = smooth_max(backward_s + blocks.recompute_s, hooks_s[1]) - blocks.recompute_s
            if batch.work.train.sharding_library == "fsdp":
                self.adapter_wait_s = forward_s + backward_s - sum(self.without_zero_s)

        # Per block, with the part of ZeRO's communication that each pass waits for.
        backward = split(dp_s["each backward"], backward_busy_s, prefetch)
        self.forward_s = with_prefetch(forward_s, split(dp_s["each forward"], forward_busy_s, prefetch))
        self.backward_s = with_prefetch(backward_s, backward)
        self.recompute_s = with_prefetch(backward_s + blocks.recompute_s, backward) - self.backward_s

        link_s = _send_s(batch) if batch.pipeline.pp > 1 else np.zeros(len(plans))
        # Part of a send holds up the sender. The rest only delays the receiver.
        self.delay_s: Array = np.asarray(link_s * overlap.pipeline_sends)
        self.blocking_s: Array = link_s - self.delay_s

    def passes_s(self, counts: Array, recomputed: Array, sends: Array | float = 1.0) -> tuple[Array, Array]:
        """Forward and backward time through `counts[..., block]` blocks, in tasks that make `sends` sends in all."""
        sending_s = sends * self.blocking_s
        backward_s = counts @ self.backward_s + recomputed * (counts @ self.recompute_s)
        return counts @ self.forward_s + sending_s, backward_s + sending_s

    def deferred_s(self, counts: Array) -> Array:
        """The part of the backward time that the schedule runs as a task of its own."""
        deferrable_s: Array = counts @ np.minimum(self.batch.blocks.deferrable_s, self.backward_s)
        return deferrable_s if self.batch.pipeline.schedule in SPLIT_SCHEDULES else np.zeros_like(deferrable_s)

    def ending_at(self, end_s: Array, ranks: Array) -> Timeline:
        """Zero-bubble and DualPipe defer the weights' gradients, which are complete only in a rank's last tasks."""
        complete_s = end_s - self.deferred_s(self.batch.pipeline.rank_blocks[ranks])
        return Timeline(complete_s, complete_s, end_s)

    def hidden_gather_s(self, counts: Array) -> Array:
        """How long the step's first forward pass must wait in all for these blocks' weights."""
        return np.asarray(counts @ self.gather.overlapped_s)


def _sharding_hooks_s(batch: PlanBatch) -> tuple[Array, Array] | None:
    """The host's time to gather a block's weights one by one, in the forward pass and in the backward pass."""
    work, plans = batch.work, batch.plans
    if work.trainer and (hook_s := work.trainer.facts.gather_hook_s):
        tensors = np.array([[len(block.weights)] for block in work.model.blocks])
        pass_s = np.where(plans.zero == 3, tensors * hook_s, 0.0)
        return pass_s, 2 * pass_s
    if work.trainer and work.train.lora_rank and (unit_s := work.trainer.facts.adapter_unit_s):
        units = np.array([[sum(not weight.frozen for weight in block.weights)] for block in work.model.blocks])
        pass_s = np.where((plans.zero >= 2) & (plans.replicas > 1), units * unit_s, 0.0)
        return pass_s, np.where(plans.uses("recompute", "full"), 2, 1) * pass_s
    return None


def _links_busy_s(batch: PlanBatch) -> tuple[Array, Array]:
    """Data-parallel communication waits this long in each pass, while the pass's own collectives hold its links."""
    blocks, plans, cluster = batch.blocks, batch.plans, batch.work.machine.cluster
    is_inter_node = together(cluster, plans.replicas, stride(cluster, plans, "replicas")) < plans.replicas
    shared = shared_links(cluster, plans, "replicas")
    return (
        np.where(is_inter_node, blocks.forward_inter_node_s, shared * blocks.forward_intra_node_s),
        np.where(is_inter_node, blocks.backward_inter_node_s, shared * blocks.backward_intra_node_s),
    )


def _with_offloading(batch: PlanBatch, forward_s: Array, backward_s: Array) -> tuple[Array, Array, Array]:
    """Each block's passes, which last at least as long as their transfers to and from the host, and the wait in all."""
    forward_link_s, backward_link_s = _host_link_s(batch)
    recompute_s = batch.blocks.recompute_s
    wait_s = np.maximum(0, forward_link_s - forward_s) + np.maximum(0, backward_link_s - (backward_s + recompute_s))
    return np.maximum(forward_s, forward_link_s), np.maximum(backward_s, backward_link_s - recompute_s), wait_s


def _host_link_s(batch: PlanBatch) -> tuple[Array, Array]:
    """How long each block's offloaded tensors take in each pass. The link runs both ways at once."""
    is_offloaded, groups = batch.plans.uses("offload", "parameters"), batch.param_groups
    weights = sum(group.parameters * group.gathered_bytes / group.shards for group in groups)
    gradients = sum(group.parameters * group.gradient_bytes / group.shards for group in groups)
    weights, gradients = np.where(is_offloaded, weights, 0), np.where(is_offloaded, gradients, 0)
    activations, rate = batch.offloaded_bytes * batch.mean_share, batch.work.machine.cluster.chip.host_link_bytes_s
    return np.maximum(weights, activations) / rate, np.maximum(weights + activations, gradients) / rate


def stream_of(batch: PlanBatch) -> tuple[Array, Array]:
    """The bytes of one micro-batch's residual stream, and the number of tp ranks that each send a slice of it."""
    plans, stream_bytes = batch.plans, batch.blocks.output_bytes[0]
    if batch.work.model.has_target:  # the encoder's result travels beside the decoder's stream
        stream_bytes = stream_bytes + batch.blocks.output_bytes[-2]
    is_copied = (plans.sequence_parallel == 0) & plans.uses("tp_style", "1d")
    return stream_bytes, np.where(is_copied & batch.work.machine.stack.traffic.splits_pipeline_sends, plans.tp, 1)


def _send_s(batch: PlanBatch) -> Array:
    """The time to send one micro-batch's residual stream, over the slowest link between any two neighbours."""
    plans, cluster, (stream_bytes, parts) = batch.plans, batch.work.machine.cluster, stream_of(batch)
    send_s = collective_s("send_recv", stream_bytes / parts, group_along(cluster, plans, "pp"))
    if cluster.tiers[0].fabric.topology == "grid":  # a send waits while the passes' collectives hold its links
        busy_share = batch.blocks.forward_intra_node_s.sum(axis=0) / batch.blocks.forward_s.sum(axis=0)
        send_s = send_s * (1 + shared_links(cluster, plans, "pp") * np.minimum(1, busy_share))
    if np.count_nonzero(is_split := parts > 1):
        gathered_bytes = np.where(is_split, stream_bytes, 0.0)
        send_s = send_s + collective_s("all_gather", gathered_bytes, group_along(cluster, plans, "tp"))
    return np.asarray(send_s)
