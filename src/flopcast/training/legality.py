"""Which plans are possible at all, and which the chosen software can launch.

A rule is a mask over plans and a message with a plan's fields in braces. Search drops what a mask marks. A single
forecast refuses an impossible plan with the message, and warns about one that cannot be launched.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flopcast.cost.groups import together
from flopcast.num import Array
from flopcast.training.plans import Plans
from flopcast.training.workload import Workload

END_BLOCKS = 2  # the embedding and the head may each have a stage to themselves
MAX_PIPELINE_CHUNKS = 4096


class Rule(NamedTuple):
    broken: Array
    message: str

    def explain(self, plans: Plans, index: int) -> str:
        return self.message.format(**plans.row(index))


def physical_rules(work: Workload, plans: Plans, stage_layers: Sequence[int] | None) -> Iterator[Rule]:
    yield from _division_rules(work, plans)
    yield from _pipeline_rules(work, plans, stage_layers)
    yield Rule(
        plans.replicas % plans.shard_group != 0,
        "plan.shard_group: dp {dp} x cp {cp} is not a multiple of shard_group {shard_group}; choose a divisor.",
    )
    yield Rule(
        (plans.zero == 0) & (plans.shard_group > 1),
        "plan.shard_group: zero 0 shards nothing over shard_group {shard_group}; set zero to 1, 2 or 3.",
    )
    yield Rule(
        plans.uses("recompute", "none") & (plans.recompute_layers > 0),
        "plan.recompute_layers: is {recompute_layers}, but recompute is none; set recompute to selective or full.",
    )


def _division_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    gpus, heads, kv_heads = work.machine.cluster.gpus, work.model.sizes["heads"], work.model.sizes["kv_heads"]
    yield Rule(
        plans.dp * 1.0 * plans.tp * plans.pp * plans.cp != gpus,
        f"plan: dp {{dp}} x tp {{tp}} x pp {{pp}} x cp {{cp}} is not system.gpus {gpus}; change one of them.",
    )
    yield Rule(
        work.global_batch % (plans.dp * plans.micro_batch) != 0,
        f"train: global_batch {work.global_batch} is not a multiple of dp {{dp}} x micro_batch {{micro_batch}}; "
        "change one of them.",
    )
    yield Rule(heads % plans.tp != 0, f"plan.tp: {heads} heads are not a multiple of tp {{tp}}; choose a divisor.")
    yield Rule(
        (kv_heads % plans.tp != 0) & (plans.tp % kv_heads != 0),
        f"plan.tp: tp {{tp}} is neither a divisor nor a multiple of {kv_heads} KV heads; choose one that is.",
    )
    yield Rule(
        work.seq_len % plans.cp != 0,
        f"plan.cp: seq_len {work.seq_len} is not a multiple of cp {{cp}}; choose a divisor.",
    )
    yield Rule(
        plans.uses("cp_style", "all-to-all") & (heads % (plans.tp * plans.cp) != 0),
        f"plan.cp_style: all-to-all splits heads, and {heads} is not a multiple of tp {{tp}} x cp {{cp}}; use ring.",
    )


def _pipeline_rules(work: Workload, plans: Plans, stage_layers: Sequence[int] | None) -> Iterator[Rule]:
    chunks, interleaved = plans.pp * plans.virtual_stages, plans.uses("schedule", "interleaved")
    yield Rule(
        (plans.virtual_stages > 1) & (plans.pp == 1),
        "plan.virtual_stages: {virtual_stages} virtual stages need a pipeline, but pp is 1; raise pp.",
    )
    yield Rule(
        (plans.virtual_stages > 1) & ~interleaved,
        "plan.schedule: {schedule} has one stage per GPU, not virtual_stages {virtual_stages}; use interleaved.",
    )
    yield Rule(
        (plans.virtual_stages == 1) & interleaved,
        "plan.schedule: interleaved needs virtual_stages above 1; set that, or use 1f1b.",
    )
    yield Rule(
        chunks > MAX_PIPELINE_CHUNKS,
        f"plan: pp {{pp}} x virtual_stages {{virtual_stages}} is past the limit of {MAX_PIPELINE_CHUNKS}; lower one.",
    )
    if stage_layers is None:
        yield Rule(
            chunks > work.layers + END_BLOCKS,
            f"plan.pp: {work.layers} layers cannot fill pp {{pp}} x virtual_stages {{virtual_stages}} stages; "
            "lower one, or give stage_layers with zeros.",
        )
    else:
        yield Rule(
            plans.pp != len(stage_layers),
            f"plan.stage_layers: has {len(stage_layers)} entries for pp {{pp}}; give one per GPU of the pipeline.",
        )
        yield Rule(
            np.full(len(plans), sum(stage_layers) != work.layers),
            f"plan.stage_layers: sums to {sum(stage_layers)}, but the model has {work.layers} layers; correct it.",
        )
    yield Rule(
        plans.recompute_layers > most_layers_per_gpu(work, plans.pp, plans.head_layers, stage_layers),
        "plan.recompute_layers: no GPU holds {recompute_layers} layers at pp {pp}; lower it, or leave it out for all.",
    )


def most_layers_per_gpu(work: Workload, pp: Array, head_layers: Array, stage_layers: Sequence[int] | None) -> Array:
    if stage_layers:
        return np.full(len(pp), max(stage_layers))
    return np.asarray(np.minimum(-(-(work.layers + head_layers) // pp), -(-work.layers // np.maximum(1, pp - 1))))


def launch_rules(work: Workload, plans: Plans, stage_layers: Sequence[int] | None) -> Iterator[Rule]:
    """Each message completes "<software> cannot launch this plan as written: "."""
    can = work.machine.stack.launch
    for axis in ("tp", "pp", "cp"):
        if axis not in can.axes:
            yield Rule(getattr(plans, axis) > 1, f"it has no {axis} above 1")
    sharded = plans.replicas > 1
    yield Rule(sharded & ~plans.uses("zero", *can.zero), f"it has no zero {{zero}}, only {_listed(can.zero)}")
    yield Rule(
        sharded & (plans.shard_group < plans.replicas) & ~plans.uses("zero", 0, *can.zero_with_shard_group),
        "it has no shard_group under zero {zero}",
    )
    yield Rule(
        plans.uses("dp_overlap", True) & ~plans.uses("zero", *can.zero_with_dp_overlap),
        "it has no dp_overlap under zero {zero}",
    )
    yield Rule(~plans.uses("recompute", *can.recompute), "it has no {recompute} recompute")
    partial = (plans.recompute_layers > 0) & (
        plans.recompute_layers < most_layers_per_gpu(work, plans.pp, plans.head_layers, stage_layers)
    )
    if can.partial_recompute:
        yield Rule(partial & plans.uses("recompute", "selective"), "its selective recompute covers every layer")
        yield Rule(
            partial & (plans.recompute_layers % plans.virtual_stages != 0),
            "recompute_layers {recompute_layers} is not a multiple of virtual_stages {virtual_stages}",
        )
    else:
        yield Rule(partial, "it recomputes every layer or none")
    for axis, rules in (("tp", _tp_launch_rules), ("cp", _cp_launch_rules)):
        if axis in can.axes:
            yield from (Rule((getattr(plans, axis) > 1) & broken, why) for broken, why in rules(work, plans))
    if "pp" in can.axes:
        yield from (Rule((plans.pp > 1) & broken, why) for broken, why in _pp_launch_rules(work, plans, stage_layers))


def _tp_launch_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    can, sizes = work.machine.stack.launch, work.model.sizes
    split, overlapped = plans.uses("sequence_parallel", True), plans.uses("tp_overlap", True)
    yield Rule(split & (not can.sequence_parallel), "it has no sequence_parallel")
    yield from (Rule(overlapped & broken, why) for broken, why in tp_overlap_obstacles(work, plans.tp, split))
    yield Rule(
        split & (work.seq_len % (plans.tp * plans.cp) != 0),
        f"under sequence_parallel, seq_len {work.seq_len} must be a multiple of tp {{tp}} x cp {{cp}}",
    )
    yield Rule(sizes["ffn"] % plans.tp != 0, f"the MLP width {sizes['ffn']} is not a multiple of tp {{tp}}")
    yield Rule(
        (plans.tp > sizes["kv_heads"]) & (not can.copies_kv_heads),
        f"tp {{tp}} exceeds {sizes['kv_heads']} KV heads",
    )


def tp_overlap_obstacles(work: Workload, tp: Array, sequence_parallel: Array) -> Iterator[Rule]:
    can, everywhere = work.machine.stack.launch, np.ones(len(tp), bool)
    yield Rule(everywhere & (not can.tp_overlap), "it has no tp_overlap")
    yield Rule(sequence_parallel == 0, "tp_overlap needs sequence_parallel")
    yield Rule(everywhere & (can.tp_overlap_needs_compiler and not work.compiled), "tp_overlap needs train.compiled")
    if not can.tp_overlap_crosses_domains:
        yield Rule(together(work.machine.cluster, tp, 1) < tp, "tp_overlap needs tp {tp} inside one NVLink domain")


def _cp_launch_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    styles, kv_heads = work.machine.stack.launch.cp_styles, work.model.sizes["kv_heads"]
    yield Rule(~plans.uses("cp_style", *styles), f"it has no cp_style {{cp_style}}, only {_listed(styles)}")
    yield Rule(np.full(len(plans), work.attention != "flash"), "cp needs flash attention")
    # Each rank takes one early and one late piece of the sequence, which evens out the causal mask.
    yield Rule(work.seq_len % (2 * plans.cp) != 0, f"seq_len {work.seq_len} is not a multiple of 2 x cp {{cp}}")
    yield Rule(
        plans.uses("cp_style", "all-to-all") & (kv_heads % (plans.tp * plans.cp) != 0),
        f"under all-to-all, {kv_heads} KV heads must be a multiple of tp {{tp}} x cp {{cp}}",
    )


def _pp_launch_rules(work: Workload, plans: Plans, stage_layers: Sequence[int] | None) -> Iterator[Rule]:
    can = work.machine.stack.launch
    yield Rule(
        ~plans.uses("schedule", *can.schedules), f"it has no {{schedule}} schedule, only {_listed(can.schedules)}"
    )
    yield Rule(
        ((plans.replicas > 1) | (plans.zero > 0)) & ~plans.uses("zero", *can.zero_with_pipeline),
        "it has no zero {zero} under a pipeline",
    )
    yield Rule(
        plans.uses("schedule", "interleaved") & (work.global_batch % (plans.dp * plans.micro_batch * plans.pp) != 0),
        f"interleaving needs global_batch {work.global_batch} to be a multiple of "
        "dp {dp} x micro_batch {micro_batch} x pp {pp}",
    )
    if not can.uneven_stages:
        uneven = (work.layers % (plans.pp * plans.virtual_stages) != 0) | (len(set(stage_layers or ())) > 1)
        yield Rule(
            uneven,
            f"it needs {work.layers} layers split evenly over pp {{pp}} x virtual_stages {{virtual_stages}}",
        )


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values))
