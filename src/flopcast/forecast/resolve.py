"""From a job as written to a workload, with every default on the record."""

import math
from typing import Any

from msgspec import Struct, structs

from flopcast.cost.block import Machine
from flopcast.cost.device import Device
from flopcast.cost.pricing import Runtime
from flopcast.cost.support import runnable
from flopcast.errors import InputError
from flopcast.hardware.cluster import load_cluster
from flopcast.job.schema import MAX_GPUS, Job, Length, Plan, Train
from flopcast.job.validate import checked_value
from flopcast.models.sources import LoadedModel, load_model
from flopcast.notes import Notes
from flopcast.num import GIB
from flopcast.precision.recipe import Recipe, load_recipe
from flopcast.software.profile import Stack, load_stack
from flopcast.training.workload import Workload

# A fused loss turns the 16-bit logits into their gradient in place: three reads and two writes.
FUSED_LOSS_PEAK_BYTES, FUSED_LOSS_TRAFFIC_BYTES = 2.0, 10.0
TYPE_BYTES = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "fp8": 1.0, "none": 0.0}


class Setup(Struct, frozen=True, eq=False):
    """A training job resolved up to its plan."""

    work: Workload
    job: Job
    train: Train
    model_name: str
    notes: Notes


def set_up(job: Job, gpus: int, notes: Notes) -> Setup:
    assert job.model is not None and job.train is not None
    model = load_model(job.model, notes)
    cluster, system = load_cluster(job.system, gpus, notes)
    chip = cluster.chip
    stack = load_stack(
        notes.default("software", job.software, "maxtext" if chip.architecture.name == "tpu" else "megatron")
    )
    library = stack.library
    recipe = load_recipe(notes.default("train.precision", job.train.precision, chip.half_unit), "train.precision")
    recipe = runnable(recipe, chip, library, "train.precision", notes, training=True)
    half_unit = chip.half_unit if recipe.weight else recipe.unit
    train = _resolved_train(structs.replace(job.train, precision=recipe.name), half_unit, stack, notes)
    _check_formats(train, recipe, stack, notes)
    _check_fit_to_model(job.plan, train, model, notes)

    fused, compiled = bool(train.fused_cross_entropy), bool(train.compiled)
    runtime = Runtime(
        device=Device(chip, repeats=math.inf),
        library=library,
        half_unit=half_unit,
        pointwise_traffic_ratio=1.0 if compiled else stack.kernels.eager_traffic_ratio,
        loss_traffic_bytes=FUSED_LOSS_TRAFFIC_BYTES if fused else stack.kernels.unfused_loss_traffic_bytes,
    )
    types = (train.weight_dtype, train.grad_dtype, train.master_dtype, train.optimizer_dtype)
    weights, gradients, master, moment = (TYPE_BYTES[str(each)] for each in types)
    work = Workload(
        model=model.decoder.build(dropout=bool(train.dropout)),
        machine=Machine(cluster=cluster, runtime=runtime, stack=stack),
        seq_len=train.seq_len,
        global_batch=int(train.global_batch or 0),
        attention=train.attention or "flash",
        recipe=recipe,
        state_bytes={"weights": weights, "gradients": gradients, "master": master, "moments": 2 * moment},
        loss_peak_bytes=FUSED_LOSS_PEAK_BYTES if fused else stack.memory.unfused_loss_bytes,
        compiled=compiled,
        clip_gradients=bool(train.clip_gradients),
        headroom_bytes=(system.headroom_gib or 0) * GIB,
    )
    resolved = structs.replace(job, model=model.resolved, system=system, software=stack.name, train=train)
    return Setup(work, resolved, train, model.name, notes)


def _resolved_train(train: Train, half_unit: str, stack: Stack, notes: Notes) -> Train:
    defaults = {name: half_unit if each is None else each for name, each in structs.asdict(stack.defaults).items()}
    defaults["clip_gradients"] = True
    filled = {name: notes.default(f"train.{name}", getattr(train, name), each) for name, each in defaults.items()}
    return structs.replace(train, global_batch=_global_batch(train), batch_tokens=None, **filled)


def _check_formats(train: Train, recipe: Recipe, stack: Stack, notes: Notes) -> None:
    if train.weight_dtype == "fp8" and recipe.unit != "fp8":
        raise InputError(f"train.weight_dtype: fp8 weights need an fp8 precision, not {recipe.name}; change one.")
    if recipe.weight and recipe.name not in stack.launch.precisions:
        has = ", ".join(("bf16", "fp16", *stack.launch.precisions))
        notes.warn(f"{stack.name} does not train in {recipe.name}, only in {has}; the forecast is as if it did.")


def _global_batch(train: Train) -> int:
    tokens, sequences, seq_len = train.batch_tokens, train.global_batch, train.seq_len
    if tokens is None:
        if sequences is None:
            way_out = "give it in sequences (--global-batch 512) or in tokens (--batch-tokens 4M)"
            raise InputError(f"train.global_batch: missing; {way_out}.")
        return sequences
    if sequences is not None and sequences * seq_len != tokens:
        raise InputError(f"train.batch_tokens: {tokens} is not global_batch {sequences} x seq_len {seq_len}; give one.")
    if tokens % seq_len:
        nearest = max(1, round(tokens / seq_len))
        way_out = f"use {nearest * seq_len}, which is global_batch {nearest}"
        raise InputError(f"train.batch_tokens: {tokens} is not a multiple of seq_len {seq_len}; {way_out}.")
    return int(checked_value(tokens // seq_len, Length, "train.global_batch"))


def _check_fit_to_model(plan: Plan, train: Train, model: LoadedModel, notes: Notes) -> None:
    if (plan.ep or 1) > 1:
        raise InputError(f"plan.ep: {model.name} has no experts to spread over ep {plan.ep}; leave ep out.")
    if (plan.expert_tp or 1) > 1:
        notes.warn(f"plan.expert_tp has no effect: {model.name} has no experts.")
    if (limit := model.decoder.max_seq_len) and train.seq_len > limit:
        notes.warn(f"train.seq_len {train.seq_len} is past the {limit} positions in the model's config.")


def complete_plan(plan: Plan, gpus: int | None, notes: Notes) -> dict[str, Any]:
    """For `run`: a degree left out is 1, a switch left out is off, and dp fills the GPUs."""
    fields = structs.asdict(plan)

    def fill(**defaults: Any) -> None:
        fields.update({name: notes.default(f"plan.{name}", fields[name], each) for name, each in defaults.items()})

    fill(tp=1, pp=1, cp=1)
    tp, pp, cp = fields["tp"], fields["pp"], fields["cp"]
    if plan.dp is None and gpus and gpus % (tp * pp * cp):
        raise InputError(
            f"plan: system.gpus {gpus} is not a multiple of tp {tp} x pp {pp} x cp {cp}; change one of them."
        )
    fill(dp=gpus // (tp * pp * cp) if gpus else 1, micro_batch=1, virtual_stages=1, zero=0, recompute="none")
    if fields["dp"] * tp * pp * cp > MAX_GPUS:
        raise InputError(
            f"plan: dp {fields['dp']} x tp {tp} x pp {pp} x cp {cp} is past the limit of {MAX_GPUS:,} GPUs."
        )
    fill(schedule="interleaved" if fields["virtual_stages"] > 1 else "1f1b", cp_style="ring")
    fill(sequence_parallel=False, tp_overlap=False, dp_overlap=False)
    if fields["zero"]:
        fill(shard_group=fields["dp"] * cp)
    return fields | {"shard_group": fields["shard_group"] or 1}
