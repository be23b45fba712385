"""The forecast for one plan of a training job."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs

from flopcast.errors import InputError
from flopcast.forecast.evidence import features, memory_error, step_time_range_s
from flopcast.forecast.plan import complete_degrees, complete_plan, written
from flopcast.forecast.resolve import HOST_MEMORY_GB_S, Setup, set_up
from flopcast.forecast.result import Prediction, Stage
from flopcast.forecast.whole_run import whole_run
from flopcast.job.schema import Job
from flopcast.notes import Notes
from flopcast.num import GIB
from flopcast.training.batch import PlanBatch
from flopcast.training.blocks import price_plan
from flopcast.training.launch import launch_rules
from flopcast.training.legality import physical_rules, split_of
from flopcast.training.memory import capacity_bytes, host_bytes, peak_memory
from flopcast.training.pipeline import pipeline_of
from flopcast.training.plans import Plans
from flopcast.training.step import step_breakdown_s
from flopcast.training.tasks import Tasks
from flopcast.training.workload import Workload, familiar


def predict_training(job: Job) -> Prediction:
    notes = Notes()
    degrees = complete_degrees(job.plan, job.system.gpus, notes)
    gpus = math.prod(each or 1 for each in (degrees.dp, degrees.tp, degrees.pp, degrees.cp))
    setup = set_up(job, notes.default("system.gpus", job.system.gpus, gpus, "dp x tp x pp x cp"), notes)
    setup = structs.replace(setup, work=familiar(setup.work))
    work, stage_layers = setup.work, job.plan.stage_layers
    plan = complete_plan(degrees, work, notes)
    for rule in physical_rules(work, plan.scalars(), stage_layers):
        if rule.broken:
            raise InputError(rule.explain(plan, 0))
    fields = plan.row(0)
    pp, chunks = fields["pp"], fields["virtual_stages"]
    if stage_layers is None and work.layers % (pp * chunks):
        stages = f"pp {pp} x virtual_stages {chunks}" if chunks > 1 else f"pp {pp}"
        notes.warn(f"{work.layers} layers do not divide by {stages}, so they are split as evenly as they can be.")
    if pp == 1 and fields["schedule"] != "1f1b":
        notes.warn(f"plan.schedule {fields['schedule']} has no effect: pp is 1.")
    return prediction_of(setup, plan, stage_layers)


def batch_of(work: Workload, plan: Plans, stage_layers: Sequence[int] | None) -> PlanBatch:
    fields = plan.row(0)
    pipeline = pipeline_of(work.model.layers, fields, split_of(work, fields, stage_layers))
    return PlanBatch(work, pipeline, plan, price_plan(work, plan))


def prediction_of(setup: Setup, plan: Plans, stage_layers: Sequence[int] | None) -> Prediction:
    """For one legal plan. A search reports its winners through this too."""
    work, notes = setup.work, setup.notes.copy()
    cluster = work.machine.cluster
    if reasons := [rule.explain(plan, 0) for rule in launch_rules(work, plan.scalars(), stage_layers) if rule.broken]:
        notes.warn(f"{work.machine.stack.name} cannot launch this plan as written: {'; '.join(reasons)}.")
    batch = batch_of(work, plan, stage_layers)
    tasks = Tasks(batch)
    breakdown_s = step_breakdown_s(tasks)
    step_s, used = sum(breakdown_s.values()), features(work, plan.row(0), breakdown_s)
    range_s = step_time_range_s(work, used, breakdown_s, setup.calibration, notes)
    tokens_per_s = work.global_batch * work.seq_len / step_s
    peak_flops_s = cluster.chip.peak_flops_s[work.machine.runtime.half_unit]
    layers = [int(each) for each in batch.pipeline.rank_layers]
    if stage_layers is None and len(layers) > 1:
        notes.assume(
            "plan.stage_layers",
            f"{min(layers)} to {max(layers)}" if len(set(layers)) > 1 else layers[0],
            "per GPU",
        )
    job, run_fields = whole_run(setup, tasks, breakdown_s, notes)
    return Prediction(
        model_name=setup.model_name,
        gpu_name=cluster.chip.name,
        step_time_s=step_s,
        step_time_range_s=range_s,
        step_breakdown_s=breakdown_s,
        limited_by=max(breakdown_s, key=breakdown_s.__getitem__),
        tokens_per_s=tokens_per_s,
        mfu=tokens_per_s * work.flops_per_token / (cluster.gpus * peak_flops_s),
        mfu_peak_flops=peak_flops_s,
        model_flops_per_token=work.flops_per_token,
        parameters=work.parameters["all"],
        active_parameters=work.parameters["active"],
        trained_parameters=work.parameters["trained"],
        **_memory_fields(batch, notes),
        host_memory_gib=_host_gib(setup, batch, notes),
        **run_fields,
        job=structs.replace(job, plan=written(plan, work, layers)),
        assumed=notes.assumed,
        warnings=notes.warnings,
    )


def _memory_fields(batch: PlanBatch, notes: Notes) -> dict[str, Any]:
    machine = batch.work.machine
    memory = peak_memory(batch, np.arange(batch.pipeline.pp))
    state, allocated, reserved = (each[:, 0] / GIB for each in (memory.state, memory.allocated, memory.reserved))
    worst, usable_gib = int(allocated.argmax()), machine.cluster.chip.process_memory_bytes / GIB
    spare_gib = float(capacity_bytes(batch.work) - memory.reserved.max()) / GIB
    free_gib = spare_gib + batch.work.headroom_bytes / GIB
    if abs(free_gib) < (error_gib := memory_error(batch.work) * usable_gib):
        verdict = f"leaves {free_gib:.1f} GiB free" if free_gib >= 0 else f"misses by {-free_gib:.1f} GiB"
        safer = f"A search with --headroom {math.ceil(error_gib)} avoids such plans."
        notes.warn(f"The memory margin is thin: the plan {verdict}, which is within the forecast's error. {safer}")
    stages = zip(
        batch.pipeline.rank_layers.tolist(), state.tolist(), allocated.tolist(), reserved.tolist(), strict=True
    )
    return {
        "fits": spare_gib >= 0,
        "peak_memory_gib": float(allocated[worst]),
        "peak_reserved_gib": float(reserved.max()),
        "non_framework_gib": machine.stack.memory.non_framework_gib,
        "usable_memory_gib": usable_gib,
        "memory_breakdown_gib": {part: float(size[worst, 0]) / GIB for part, size in memory.parts.items()},
        "worst_stage": worst,
        "stages": [Stage(layers=int(n), state_gib=s, peak_memory_gib=a, peak_reserved_gib=r) for n, s, a, r in stages],
    }


def _host_gib(setup: Setup, batch: PlanBatch, notes: Notes) -> float | None:
    """For one node, if all its GPUs were like the one that offloads the most."""
    plan, cluster, system = batch.plans.row(0), batch.work.machine.cluster, setup.job.system
    if plan["offload"] == "none" and not plan["offload_activations"]:
        return None
    notes.assume("host link", f"{cluster.chip.host_link_bytes_s / 1e9:g} GB/s each way, for each GPU alone")
    if plan["offload"] != "none":
        notes.default("system.host_memory_gb_s", system.host_memory_gb_s, HOST_MEMORY_GB_S, "per node")
    gpus = min(system.gpus_per_node or 1, cluster.gpus)
    return float(host_bytes(batch, np.arange(batch.pipeline.pp)).max()) * gpus / GIB
