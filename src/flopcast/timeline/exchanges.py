"""The transfers of a step that lie outside its blocks, one by one. The forecast keeps only their summed times."""

from collections.abc import Iterator
from typing import NamedTuple

from flopcast.cost.collectives import collective_s
from flopcast.cost.groups import group_of
from flopcast.job.kernels import CollectiveKind
from flopcast.timeline.mesh import EVERY_RANK, TWIN_STAGES, Peers, peers_along
from flopcast.training.batch import PlanBatch
from flopcast.training.data_parallel import TRANSFERS, Moment
from flopcast.training.ranks import group_along

NORM_BYTES = 4.0  # the gradients' squared norm is one fp32 number
_EVERY_MICRO_BATCH: dict[Moment, Moment] = {"step start": "each forward", "step end": "each backward"}


class Exchange(NamedTuple):
    """One collective."""

    kind: CollectiveKind
    peers: Peers
    what: str
    size_bytes: float  # the whole buffer, as nccl-tests counts it
    time_s: float  # as forecast, before any overlap

    @property
    def name(self) -> str:
        return f"{self.kind} over {self.peers.name}"

    @property
    def happens(self) -> bool:
        return self.peers.size > 1 and self.size_bytes > 0


def replica_exchanges(batch: PlanBatch, block: int) -> Iterator[tuple[Moment, Exchange]]:
    """ZeRO's traffic for one block. The times add up to `replica_traffic_s`."""
    cluster, habits = batch.work.machine.cluster, batch.work.machine.stack.traffic
    is_eager = habits.syncs_every_micro_batch and batch.pipeline.pp == 1
    for holding in batch.holdings:
        replicas, shards, stride = (int(each[0]) for each in (holding.replicas, holding.shards, holding.stride))
        apart, parameters = cluster.gpus // batch.pipeline.pp // replicas, holding.parameters
        payloads = {
            "weights": (parameters * holding.gathered_bytes, shards, 1),
            "gradients": (parameters * holding.gradient_bytes, shards, 1),
            "gradient shards": (parameters * holding.gradient_bytes / shards, replicas // shards, shards),
        }
        for moment, kind, payload, stages in TRANSFERS:
            is_needed = is_eager or moment != "step start" or holding.gradient_bytes > 0
            if batch.traffic_zero[0] in stages and is_needed:
                sizes, members, spread = payloads[payload]
                if kind == "reduce_scatter" and batch.plans.zero[0] in habits.all_reduces_under_zero:
                    kind = "all_reduce"
                group = group_of(cluster, float(members), float(stride * spread), habits.dp_nics_per_domain)
                size = float(sizes[block, 0])
                peers, time_s = Peers("dp", members, apart * spread), float(collective_s(kind, size, group))
                if (exchange := Exchange(kind, peers, payload, size, time_s)).happens:
                    yield _EVERY_MICRO_BATCH.get(moment, moment) if is_eager else moment, exchange


def stream_message(batch: PlanBatch) -> tuple[float, Exchange | None]:
    """The bytes that a GPU sends to the next stage, and the gather that follows where tp ranks each send a part."""
    work, plan, outputs = batch.work, batch.plans.row(0), batch.blocks.output_bytes[:, 0]
    size = float(outputs[0] + outputs[-2] * work.model.has_target)
    if not work.machine.stack.traffic.splits_pipeline_sends or plan["sequence_parallel"] or plan["tp_style"] != "1d":
        return size, None
    time_s = float(collective_s("all_gather", size, group_along(work.machine.cluster, batch.plans, "tp")))
    return size / plan["tp"], Exchange("all_gather", peers_along(batch, "tp"), "stream", size, time_s)


def closing_exchanges(batch: PlanBatch, stage: int, phases_s: dict[str, float]) -> list[Exchange]:
    """Between the reduction over replicas and the update. The last is that of the gradients' norm."""
    work, pipeline, blocks = batch.work, batch.pipeline, batch.blocks
    cluster, counts = work.machine.cluster, pipeline.rank_blocks
    copied = float(counts[stage] @ blocks.tp_copied_parameters[:, 0]) * work.gradient_bytes
    copied_s = float(collective_s("all_reduce", copied, group_along(cluster, batch.plans, "tp")))
    twice = float(blocks.tied_parameters[-1, 0]) * (work.frozen_bytes is None) * (stage in (0, pipeline.pp - 1))
    if pipeline.copies > 1:
        trained = sum(each.parameters / each.shards for each in batch.holdings if each.gradient_bytes)
        twice += float((counts[stage] @ trained)[0]) / pipeline.copies
    twins, norm_bytes = Peers(TWIN_STAGES, min(2, pipeline.pp)), NORM_BYTES * work.clip_gradients
    norm_s = float(collective_s("all_reduce", norm_bytes, group_of(cluster, cluster.gpus, 1)))
    return [
        Exchange("all_reduce", peers_along(batch, "tp"), "gradients of copied weights", copied, copied_s),
        Exchange(
            "all_reduce", twins, "gradients of shared weights", twice * work.gradient_bytes, phases_s["pipeline_sends"]
        ),
        Exchange("all_reduce", Peers(EVERY_RANK, cluster.gpus), "gradient norm", norm_bytes, norm_s),
    ]
