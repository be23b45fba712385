"""The traffic between replicas: ZeRO 0 to 3, and HSDP.

State is sharded inside a shard group and copied across groups. Plain data parallelism is the case of a shard group
of one GPU, and ZeRO without HSDP the case of a single group.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import numpy as np

from flopcast.cost.collectives import collective_s
from flopcast.cost.groups import group_of
from flopcast.job.kernels import CollectiveKind
from flopcast.num import Array
from flopcast.training.batch import PlanBatch
from flopcast.training.holdings import Holding
from flopcast.training.plans import distinct_rows, numbers

Moment = Literal["step start", "each forward", "each backward", "step end"]


class Transfer(NamedTuple):
    """One collective for each block."""

    moment: Moment
    kind: CollectiveKind
    payload: Literal["weights", "gradients", "gradient shards"]
    zero: tuple[int, ...]


TRANSFERS = (
    Transfer("step start", "all_gather", "weights", zero=(1, 2)),
    Transfer("each forward", "all_gather", "weights", zero=(3,)),
    Transfer("each backward", "all_gather", "weights", zero=(3,)),
    Transfer("each backward", "reduce_scatter", "gradients", zero=(2, 3)),
    Transfer("step end", "reduce_scatter", "gradients", zero=(1,)),
    Transfer("step end", "all_reduce", "gradient shards", zero=(0, 1, 2, 3)),
)
_MOMENTS: tuple[Moment, ...] = get_args(Moment)
_SOONER: dict[Moment, Moment] = {"step start": "each forward", "step end": "each backward"}


def replica_traffic_s(batch: PlanBatch) -> dict[Moment, Array]:
    """The time of each block's collectives at each moment, before any overlap, as arrays [block, plan]."""
    traffic_s: dict[Moment, Array] = dict.fromkeys(_MOMENTS, np.zeros_like(batch.holdings[0].parameters))
    for holding in batch.holdings:
        for moment, time_s in _transfers_s(batch, holding):
            traffic_s[moment] = traffic_s[moment] + time_s
    return traffic_s


def _transfers_s(batch: PlanBatch, holding: Holding) -> Iterator[tuple[Moment, Array]]:
    plans, cluster, habits = batch.plans, batch.work.machine.cluster, batch.work.machine.stack.traffic
    mesh = (holding.stride, holding.shards, holding.replicas)
    rows, row_of = distinct_rows(plans.tp, plans.ep, plans.expert_tp, plans.tp_style, *mesh)
    stride, shards, replicas = (numbers(each[rows]) for each in mesh)
    inside = group_of(cluster, shards, stride, habits.dp_nics_per_domain)
    across = group_of(cluster, replicas / shards, stride * shards, habits.dp_nics_per_domain)
    payloads = {
        "weights": (holding.gathered_bytes, inside),
        "gradients": (holding.gradient_bytes, inside),
        "gradient shards": (holding.gradient_bytes / shards, across),
    }
    parameters, times_s = holding.parameters[:, rows], {}

    def time_s(kind: CollectiveKind, payload: str) -> Array:
        if (kind, payload) not in times_s:
            size_bytes, group = payloads[payload]
            times_s[kind, payload] = np.asarray(collective_s(kind, parameters * size_bytes, group)).take(row_of, axis=1)
        return times_s[kind, payload]

    is_eager = habits.syncs_every_micro_batch and batch.pipeline.pp == 1
    stages_used = set(np.flatnonzero(np.bincount(batch.traffic_zero)).tolist())
    for moment, kind, payload, stages in TRANSFERS:
        is_needed = is_eager or moment != "step start" or holding.gradient_bytes > 0  # frozen weights never change
        if is_needed and stages_used.intersection(stages):
            each_s = time_s(kind, payload)
            if kind == "reduce_scatter" and habits.all_reduces_under_zero:
                as_whole = plans.uses("zero", *habits.all_reduces_under_zero)
                each_s = np.where(as_whole, time_s("all_reduce", payload), each_s)
            happens = np.array([stage in stages for stage in range(4)])[batch.traffic_zero]
            yield _SOONER.get(moment, moment) if is_eager else moment, each_s * happens
