"""How long a pipeline's tasks and transfers take. The bound and the simulator both read these."""

import numpy as np
from msgspec import Struct

from flopcast.cost.collectives import collective_s, group_of, send_s
from flopcast.num import Array, exposed
from flopcast.training.batch import PlanBatch
from flopcast.training.data_parallel import replica_traffic_s


class Timeline(Struct, frozen=True, eq=False):
    """When things happen on each rank, as arrays [rank, plan]. A chunk's last backward task completes its gradients."""

    first_gradients_s: Array  # the first such task starts
    last_gradients_s: Array  # the last one starts
    end_s: Array


class Tasks:
    """A task is one micro-batch going forward or backward through one chunk of a rank."""

    def __init__(self, batch: PlanBatch) -> None:
        self.batch = batch
        blocks, plans, machine = batch.blocks, batch.plans, batch.work.machine
        cluster, stack = machine.cluster, machine.stack
        traffic_s = replica_traffic_s(batch)
        self.gather_s, self.reduce_s = traffic_s["step start"], traffic_s["step end"]
        self.dp_hidden: Array = plans.dp_overlap * stack.overlap.dp

        def with_prefetch(compute_s: Array, transfer_s: Array) -> Array:
            return np.asarray(compute_s + exposed(transfer_s, self.dp_hidden * transfer_s, compute_s))

        # Per block, with the part of ZeRO's traffic that each pass waits for.
        self.forward_s = with_prefetch(blocks.forward_s, traffic_s["each forward"])
        self.backward_s = with_prefetch(blocks.backward_s, traffic_s["each backward"])
        self.recompute_s = (
            with_prefetch(blocks.backward_s + blocks.recompute_s, traffic_s["each backward"]) - self.backward_s
        )

        self.tp_group = group_of(cluster, plans.tp, 1)
        self.pp_group = group_of(cluster, plans.pp, plans.tp * plans.replicas)
        message_bytes = blocks.output_bytes[0]
        link_s = send_s(cluster, message_bytes, self.pp_group)
        if stack.traffic.splits_pipeline_sends and batch.pipeline.pp > 1:
            sliced_s = send_s(cluster, message_bytes / plans.tp, self.pp_group)
            sliced_s = sliced_s + collective_s(cluster, "all_gather", message_bytes, self.tp_group)
            link_s = np.where(plans.sequence_parallel, link_s, sliced_s)
        # Part of a send holds up the sender. The rest only delays the receiver.
        self.delay_s: Array = np.asarray(link_s * stack.overlap.pipeline_sends)
        self.blocking_s: Array = link_s - self.delay_s

    def passes_s(self, counts: Array, recomputed: Array, sends: Array | float = 1.0) -> tuple[Array, Array]:
        """Forward and backward time through `counts[..., block]` blocks, in tasks that make `sends` sends in all."""
        sending_s = sends * self.blocking_s
        backward_s = counts @ self.backward_s + recomputed * (counts @ self.recompute_s)
        return counts @ self.forward_s + sending_s, backward_s + sending_s

    def hidden_gather_s(self, counts: Array) -> Array:
        """How long the step's first forward pass must wait in all for these blocks' weights."""
        return np.asarray(self.dp_hidden * (counts @ self.gather_s))
