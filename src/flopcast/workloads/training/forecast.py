"""The forecast for one plan of a training job."""

from collections.abc import Sequence

from msgspec import structs

from flopcast.base.errors import InputError, cannot_launch
from flopcast.base.notes import Notes
from flopcast.job.facility import per_megawatt
from flopcast.job.schema import Job, model_parallel_gpus
from flopcast.results.result import keeping
from flopcast.workloads.training.batch import PlanBatch
from flopcast.workloads.training.batching import micro_batches
from flopcast.workloads.training.blocks import price_plan
from flopcast.workloads.training.choices import with_choices_of
from flopcast.workloads.training.evidence import evidence_figures
from flopcast.workloads.training.fit import memory_figures
from flopcast.workloads.training.launch import plan_refusals
from flopcast.workloads.training.legality import physical_rules, split_of
from flopcast.workloads.training.pipeline import pipeline_of
from flopcast.workloads.training.plans import Plans
from flopcast.workloads.training.resolve import Setup, set_up
from flopcast.workloads.training.result import Prediction, PredictionFields
from flopcast.workloads.training.step import step_breakdown_s
from flopcast.workloads.training.tasks import Tasks
from flopcast.workloads.training.whole_run import whole_run
from flopcast.workloads.training.workload import Workload
from flopcast.workloads.training.written_plan import complete_degrees, complete_plan, gpus_to_fill, written


def predict_training(job: Job) -> Prediction:
    notes = Notes()
    degrees = complete_degrees(job.plan, gpus_to_fill(job), notes)
    gpus = (degrees.dp or 1) * model_parallel_gpus(degrees)
    setup = set_up(job, notes.default("system.gpus", job.system.gpus, gpus, "dp x tp x pp x cp"), notes)
    work, stage_layers = setup.work, job.plan.stage_layers
    plan = complete_plan(degrees, work, notes)
    for rule in physical_rules(work, plan.scalars(), stage_layers):
        if rule.broken:
            raise InputError(rule.explain(plan, 0))
    fields = plan.row(0)
    pp, chunks = fields["pp"], fields["virtual_stages"]
    if stage_layers is None and not work.own_split(pp) and work.layers % (pp * chunks):
        stages = f"pp {pp} x virtual_stages {chunks}" if chunks > 1 else f"pp {pp}"
        notes.warn(f"{work.layers} layers do not divide by {stages}, so they are split as evenly as they can be.")
    return prediction_of(setup, plan, stage_layers)


def batch_of(work: Workload, plan: Plans, stage_layers: Sequence[int] | None) -> PlanBatch:
    fields = plan.row(0)
    pipeline = pipeline_of(work.model.layers, fields, split_of(work, fields, stage_layers))
    return PlanBatch(work, pipeline, plan, price_plan(work, plan))


def data_figures(setup: Setup, micro_batch: int) -> PredictionFields:
    if not (batching := setup.work.batching):
        return {} if setup.dataset.cut_share is None else {"padding_share": 0.0, "cut_share": 0.0}
    batches, cut_share, examples = micro_batches(batching, micro_batch), setup.dataset.cut_share, setup.train.examples
    return {
        "padding_share": batches.padding_share,
        "worst_batch_tokens": round(batches.worst_width * micro_batch * batching.sequences),
        "cut_share": cut_share,
        "cut_examples": examples and round(examples * (cut_share or 0)),
    }


def prediction_of(setup: Setup, plan: Plans, stage_layers: Sequence[int] | None) -> Prediction:
    """For one legal plan. A search reports its winners through this too."""
    work, notes = setup.work, setup.notes.copy()
    cluster = work.machine.cluster
    if reasons := plan_refusals(work, plan, stage_layers):
        notes.warn(cannot_launch(work.machine.stack.name, *reasons))
    batch = batch_of(work, plan, stage_layers)
    tasks = Tasks(batch)
    breakdown_s = step_breakdown_s(tasks)
    step_s = sum(breakdown_s.values())
    evidence = evidence_figures(work, plan, breakdown_s, setup.calibration, notes)
    tokens_per_s = work.step_tokens / step_s
    peak_flops_s = cluster.chip.peak_flops_s[work.machine.runtime.half_unit]
    layers = [int(count) for count in batch.pipeline.rank_layers]
    if stage_layers is None and len(layers) > 1:
        counts = f"{min(layers)} to {max(layers)}" if len(set(layers)) > 1 else layers[0]
        notes.assume("plan.stage_layers", counts, "per GPU")
    job, run_figures = whole_run(setup, tasks, breakdown_s, notes)
    train = with_choices_of(work, plan, job.train or setup.train, notes)
    result = Prediction(
        model_name=setup.model_name,
        gpu_name=cluster.chip.name,
        step_time_s=step_s,
        **evidence,
        step_breakdown_s=breakdown_s,
        limited_by=max(breakdown_s, key=breakdown_s.__getitem__),
        tokens_per_s=tokens_per_s,
        tokens_per_s_per_mw=per_megawatt(tokens_per_s / cluster.gpus, job.system, cluster.chip.power_w),
        mfu=tokens_per_s * work.flops_per_token / (cluster.gpus * peak_flops_s),
        mfu_peak_flops=peak_flops_s,
        model_flops_per_token=work.flops_per_token,
        parameters=work.parameters["all"],
        active_parameters=work.parameters["active"],
        trained_parameters=work.parameters["trained"],
        **memory_figures(setup, batch, notes),
        **data_figures(setup, int(plan.micro_batch[0])),
        **run_figures,
        job=structs.replace(job, train=train, plan=written(plan, work, layers)),
        assumed=notes.assumed,
        warnings=notes.warnings,
    )
    # Copying the workload drops its cache of priced rows, which are large and quick to make again.
    return keeping((structs.replace(setup, work=structs.replace(work)), plan), result)
