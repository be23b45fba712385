"""Conversions between a job's `plan` and a row of `Plans`."""

import math
from typing import Any

import numpy as np
from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.job.schema import MAX_GPUS, Job, Placement, Plan, model_parallel_gpus
from flopcast.workloads.training.launch import usual_expert_tp
from flopcast.workloads.training.legality import most_layers_per_gpu
from flopcast.workloads.training.plans import IDLE, INSIDE, Plans
from flopcast.workloads.training.workload import Workload


def gpus_to_fill(job: Job) -> int | None:
    """A job on an instance that gives neither a count nor dp takes as few whole instances as its other degrees need."""
    system, plan = job.system, job.plan
    if system.gpus or plan.dp or not system.instance:
        return system.gpus
    from flopcast.job.instances import in_whole_instances

    return in_whole_instances(system.instance, system.gpus_per_node, model_parallel_gpus(plan))


def complete_degrees(plan: Plan, gpus: int | None, notes: Notes) -> Plan:
    """For `run`: a degree left out is 1, and dp fills the GPUs."""
    tp, pp, cp = (notes.default(f"plan.{axis}", getattr(plan, axis), 1) for axis in ("tp", "pp", "cp"))
    if plan.dp is None and gpus and gpus % (tp * pp * cp):
        degrees = f"tp {tp} x pp {pp} x cp {cp}"
        raise InputError(f"plan: system.gpus {gpus} is not a multiple of {degrees}; change one of them.")
    dp = notes.default("plan.dp", plan.dp, gpus // (tp * pp * cp) if gpus else 1)
    if dp * tp * pp * cp > MAX_GPUS:
        raise InputError(f"plan: dp {dp} x tp {tp} x pp {pp} x cp {cp} is past the limit of {MAX_GPUS:,} GPUs.")
    return structs.replace(plan, dp=dp, tp=tp, pp=pp, cp=cp)


def complete_plan(plan: Plan, work: Workload, notes: Notes) -> Plans:
    """For `run`, once the degrees are known: a switch left out is off."""
    fields = structs.asdict(plan)

    def fill(**defaults: Any) -> None:
        fields.update({name: notes.default(f"plan.{name}", fields[name], value) for name, value in defaults.items()})

    fill(micro_batch=1, virtual_stages=1, zero=0, recompute="none")
    fill(schedule="interleaved" if fields["virtual_stages"] > 1 else "1f1b")
    fill(cp_style="all-gather" if plan.tp_style == "summa-attention" else "ring")
    fill(sequence_parallel=False, tp_overlap=False, dp_overlap=False)
    if work.model.has_experts:
        fill(ep=1, ep_overlap=False)
        fill(expert_tp=int(usual_expert_tp(work, np.array(plan.tp), np.array(fields["ep"]))))
    else:
        fields |= {"expert_tp": 1, "ep_overlap": False}
    if is_summa := plan.tp_style not in (None, "1d"):
        fill(panels=math.lcm(fields["tp"], fields["cp"]))
    if fields["zero"]:
        fill(shard_group=fields["dp"] * (1 if is_summa else fields["cp"]))
    if fields["recompute"] != "none":
        every = int(most_layers_per_gpu(work, np.array([plan.pp]), np.zeros(1), plan.stage_layers)[0])
        fields["recompute_layers"] = notes.default("plan.recompute_layers", plan.recompute_layers, every, "all")
    counts = {"shard_group": fields["shard_group"] or 1, "recompute_layers": fields["recompute_layers"] or 0}
    return Plans.single(fields | counts | inside_of(plan.placement, work))


def inside_of(placement: Placement | None, work: Workload) -> dict[str, int]:
    if placement is None:
        return dict.fromkeys(INSIDE, 0)
    members, domain = structs.asdict(placement), work.machine.cluster.domain
    if math.prod(members.values()) != domain:
        product = " x ".join(f"{axis} {count}" for axis, count in members.items())
        raise InputError(f"plan.placement: {product} is not the {domain} GPUs of a domain; change one of them.")
    return {name: members[name.removesuffix("_inside")] for name in INSIDE}


def written(plan: Plans, work: Workload, stage_layers: list[int]) -> Plan:
    """Fields that do not apply are left out, so that the job stays valid when a user switches their feature on."""
    fields = plan.row(0)
    tp, cp, pp = (fields.pop(name) for name in INSIDE)
    applies = {name: fields.get(name) != idle for name, idle in IDLE.items()} | {
        "head_layers": False,
        "shard_group": fields["zero"] > 0,
        "recompute_layers": fields["recompute"] != "none",
        "panels": fields["tp_style"] != "1d",
        **dict.fromkeys(("ep", "expert_tp", "ep_overlap"), work.model.has_experts),
    }
    return Plan(
        **{name: value for name, value in fields.items() if applies.get(name, True)},
        stage_layers=stage_layers if len(stage_layers) > 1 else None,
        placement=Placement(tp=tp, cp=cp, pp=pp, dp=work.machine.cluster.domain // (tp * cp * pp)) if tp else None,
    )
