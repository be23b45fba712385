"""The launch rules that follow from the `launch` table of any profile."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flopcast.base.num import Array
from flopcast.cost.groups import together
from flopcast.workloads.training.choices import has_deepep, pads_tokens, stated_choice_rules
from flopcast.workloads.training.legality import Rule, most_layers_per_gpu
from flopcast.workloads.training.plans import Plans
from flopcast.workloads.training.ranks import has_grid
from flopcast.workloads.training.workload import Workload

LEAST_ZERO_FOR_OFFLOAD = np.array([0, 1, 3])  # by the code of plan.offload


class Obstacle(NamedTuple):
    field: str  # of the job
    why: str  # with a way out; it completes "<field>: <software> cannot run this: "


def obstacles(work: Workload) -> Iterator[Obstacle]:
    can = work.machine.stack.launch
    if work.recipe.weight and work.recipe.name not in can.precisions:
        has = _listed(("bf16", "fp16", *can.precisions))
        yield Obstacle("train.precision", f"it does not train in {work.recipe.name}, only in {has}")
    if work.optimizer == "adafactor" and not work.trainer:
        yield Obstacle("train.optimizer", "its profile has no Adafactor; use adam, or the transformers stack")
    if work.model.has_media and can.tool and not (can.runs_stock_models or work.trainer):
        field = "train.images" if work.train.images else "train.audio_s"
        yield Obstacle(field, "it has only language models; write the tower's definition, or choose transformers")
    yield from _choice_obstacles(work)


def _choice_obstacles(work: Workload) -> Iterator[Obstacle]:
    can, train = work.machine.stack.launch, work.train
    dispatch = train.moe_dispatch if work.model.has_experts else None
    if dispatch and dispatch not in can.moe_dispatch and "moe_dispatch" not in work.tuned:
        yield Obstacle("train.moe_dispatch", f"it has no {dispatch}, only {_listed(can.moe_dispatch)}")
    elif dispatch in ("deepep", "hybridep") and not has_deepep(work.machine.cluster.chip, work.machine.stack):
        yield Obstacle("train.moe_dispatch", f"{dispatch} needs NVLink, and a recent NVIDIA GPU; use all-to-all")
    elif dispatch == "deepep" and pads_tokens(train, work.machine.stack):
        yield Obstacle("train.moe_dispatch", "deepep cannot pad the experts' tokens; use all-to-all")
    if train.checkpoint_keeps and can.tool:
        yield Obstacle("train.checkpoint_keeps", "its full recompute keeps only a layer's input; leave it out")
    if not (train.cuda_graphs and can.tool):
        return
    if ("passes" if train.cuda_graphs is True else train.cuda_graphs) not in can.cuda_graphs:
        yield Obstacle("train.cuda_graphs", "it has none of that kind; leave it out")
    elif work.batching and not work.trainer:
        yield Obstacle(
            "train.cuda_graphs", "they need one shape for every micro-batch; pad to seq_len, or leave it out"
        )
    elif train.cuda_graphs is True and dispatch not in (None, "hybridep") and not train.capacity_factor:
        yield Obstacle("train.cuda_graphs", f"{dispatch} makes the host wait for the GPU; use moe_dispatch hybridep")


def sharding_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    can = work.machine.stack.launch
    if can.offload_needs_zero:
        yield Rule(plans.zero < LEAST_ZERO_FOR_OFFLOAD[plans.offload], "it has no offload {offload} under zero {zero}")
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
    if "pp" in can.axes:
        yield Rule(
            (plans.pp > 1) & (sharded | (plans.zero > 0)) & ~plans.uses("zero", *can.zero_with_pipeline),
            "it has no zero {zero} under a pipeline",
        )


def split_rules(work: Workload, plans: Plans, stage_layers: Sequence[int] | None) -> Iterator[Rule]:
    can = work.machine.stack.launch
    for axis in ("tp", "pp", "cp", "ep"):
        if axis not in can.axes:
            yield Rule(getattr(plans, axis) > 1, f"it has no {axis} above 1")
    yield Rule(~plans.uses("tp_style", *can.tp_styles), "it has no tp_style {tp_style}")
    is_free = can.any_placement or has_grid(work.machine.cluster)  # on a wafer, the runtime maps ranks to dies
    yield Rule((plans.order > 0) & (not is_free), "it orders its ranks in one way, and not {order}")
    yield Rule((plans.tp_inside > 0) & (not can.any_placement), "it orders its ranks in one way, and has no placement")
    states = [offload for offload in can.offloads if offload != "activations"]
    yield Rule(~plans.uses("offload", "none", *states), "it has no offload {offload}")
    yield Rule((plans.offload_activations > 0) & ("activations" not in can.offloads), "it has no offload_activations")
    if work.model.has_experts:
        yield from _expert_launch_rules(work, plans)
    yield from stated_choice_rules(work, plans, "cuda_graphs", "moe_dispatch")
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
    can = work.machine.stack.launch
    split, overlapped = plans.uses("sequence_parallel", True), plans.uses("tp_overlap", True)
    yield Rule(split & (not can.sequence_parallel), "it has no sequence_parallel")
    yield from (Rule(overlapped & broken, why) for broken, why in tp_overlap_obstacles(work, plans.tp, split))
    yield Rule(
        split & (work.seq_len % (plans.tp * plans.cp) != 0),
        f"under sequence_parallel, seq_len {work.seq_len} must be a multiple of tp {{tp}} x cp {{cp}}",
    )
    for width in work.model.sizes_of("ffn", "shared_ffn"):
        yield Rule(width % plans.tp != 0, f"the MLP width {width} is not a multiple of tp {{tp}}")
    kv_heads = min(work.model.sizes_of("kv_heads"))
    yield Rule((plans.tp > kv_heads) & (not can.copies_kv_heads), f"tp {{tp}} exceeds {kv_heads} KV heads")


def _expert_launch_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    can, width = work.machine.stack.launch, work.model.sizes["expert_ffn"]
    yield Rule(width % plans.expert_tp != 0, f"the expert width {width} is not a multiple of expert_tp {{expert_tp}}")
    if not can.free_expert_tp:
        usual = usual_expert_tp(work, plans.tp, plans.ep)
        yield Rule(plans.expert_tp != usual, "expert_tp {expert_tp} must be 1 under ep, and tp without")
    if can.experts_need_sequence_parallel:
        yield Rule((plans.tp > 1) & (plans.sequence_parallel == 0), "experts under tp need sequence_parallel")
    overlapped = plans.uses("ep_overlap", True)
    yield Rule(overlapped & (not can.ep_overlap_schedules), "it has no ep_overlap")
    yield Rule(
        overlapped
        & bool(can.ep_overlap_schedules)
        & (plans.pp > 1)
        & ~plans.uses("schedule", *can.ep_overlap_schedules),
        "it has no ep_overlap under {schedule}",
    )


def usual_expert_tp(work: Workload, tp: Array, ep: Array) -> Array:
    return np.where((ep == 1) | work.machine.stack.launch.free_expert_tp, tp, 1)


def tp_overlap_obstacles(work: Workload, tp: Array, sequence_parallel: Array) -> Iterator[Rule]:
    can, everywhere = work.machine.stack.launch, tp > 0
    yield Rule(everywhere & (not can.tp_overlap), "it has no tp_overlap")
    yield Rule(sequence_parallel == 0, "tp_overlap needs sequence_parallel")
    yield Rule(everywhere & (can.tp_overlap_needs_compiler and not work.compiled), "tp_overlap needs train.compiled")
    if can.tp_overlap_needs_plain_layers and (work.recipe.weight or work.train.lora_rank):
        yield Rule(everywhere, "tp_overlap needs layers in 16 bits, without LoRA")
    if not can.tp_overlap_crosses_domains:
        yield Rule(together(work.machine.cluster, tp, 1) < tp, "tp_overlap needs tp {tp} inside one NVLink domain")


def _cp_launch_rules(work: Workload, plans: Plans) -> Iterator[Rule]:
    styles, kv_heads = work.machine.stack.launch.cp_styles, min(work.model.sizes_of("kv_heads"))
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


def offloads_only_checkpoints(plans: Plans) -> Rule:
    """A rule that DeepSpeed and the Trainer share."""
    return Rule(
        plans.uses("offload_activations", True) & ~plans.uses("recompute", "full"),
        "it offloads only the activations of checkpointed layers, and so needs full recompute",
    )


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values))
