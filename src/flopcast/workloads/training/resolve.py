"""From a job as written to a workload, with every default on the record."""

import math
from typing import Literal

from msgspec import Struct, structs, to_builtins

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import GIB
from flopcast.cost.device import Device
from flopcast.cost.experts import Dispatch
from flopcast.cost.passes import Machine
from flopcast.cost.pricing import Runtime
from flopcast.cost.support import runnable
from flopcast.graph.adapters import FUSED_SIZES, Adapters, adapted
from flopcast.graph.autocast import typed
from flopcast.graph.core import Graph
from flopcast.hardware.chip import Chip
from flopcast.hardware.cluster import load_cluster
from flopcast.job.calibration import Calibration, in_effect, load_calibration
from flopcast.job.schema import FrozenType, Job, Length, Plan, Train
from flopcast.job.validate import checked_value
from flopcast.models.media import with_text_len
from flopcast.models.model import Model
from flopcast.models.parts import Experts
from flopcast.models.published import Checkpoint
from flopcast.models.sources import LoadedModel, load_model
from flopcast.precision.recipe import Format, Recipe, load_recipe
from flopcast.precision.stored import NF4_DOUBLE
from flopcast.software.eager import peft_finds_experts
from flopcast.software.library import Library
from flopcast.software.profile import Stack
from flopcast.software.stacks import load_stack, resolve_stack
from flopcast.workloads.training.choices import tuned_choices
from flopcast.workloads.training.dataset import Dataset, with_dataset
from flopcast.workloads.training.encoders import with_towers
from flopcast.workloads.training.launch import job_warnings
from flopcast.workloads.training.launch.defaults import as_it_runs, usual_software
from flopcast.workloads.training.objectives import for_objective, with_frozen_models
from flopcast.workloads.training.trainer import FUSED_LOSSES, QUANTISED_EXPERTS, TrainerRun, trainer_run, with_choices
from flopcast.workloads.training.workload import WEIGHT_BYTES, Workload

FUSED_LOSS_TRAFFIC_BYTES = 10.0  # per 16-bit logit: three reads and two writes
TYPE_BYTES = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "fp8": 1.0, "int8": 1.0, "none": 0.0}
MOMENTS = {"adam": 2, "muon": 1, "sgd": 1, "adafactor": 0}  # Adafactor keeps only a row and a column
GPTQ = Format(4, (1, 128), 2.5)  # a 16-bit scale and a 4-bit zero point for each group
FROZEN_FORMATS = {"fp32": Format(32), "fp8": Format(8), "int8": Format(8), "nf4": NF4_DOUBLE, "gptq-int4": GPTQ}
_ATTENTION: dict[str, Literal["flash", "unfused"]] = {
    "flash": "flash",
    "sdpa": "flash",
    "unfused": "unfused",
    "eager": "unfused",
}
_DISPATCH: dict[str | None, Dispatch] = {None: "all-to-all", "all-to-all": "all-to-all", "all-gather": "all-gather"}
_DISPATCH |= {"deepep": "normal", "hybridep": "normal"}
_OF_A_WHOLE_RUN = ("tokens", "steps", "epochs", "failures", "checkpoint_interval_s", "checkpoint_write_s")
_OF_LORA = ("lora_targets", "lora_modules", "lora_dropout", "lora_dtype", "frozen_dtype", "modules_to_save")
_KEPT_FORMATS: dict[str, FrozenType] = {"nf4": "nf4", "int8": "int8", "int4": "gptq-int4"}
HOST_MEMORY_GB_S = 130.0  # Adam on two CPUs updated 1B parameters in 0.22 s (Ren et al. 2021)


class Setup(Struct, frozen=True, eq=False):
    """A training job resolved up to its plan."""

    work: Workload
    job: Job
    train: Train
    model_name: str
    notes: Notes
    calibration: Calibration | None
    dataset: Dataset


def set_up(job: Job, gpus: int, notes: Notes) -> Setup:
    assert job.model is not None and job.train is not None
    model = load_model(job.model, notes)
    calibration = load_calibration(job.calibration)
    with in_effect(calibration, notes):
        cluster, system = load_cluster(job.system, gpus, notes)
        chip = cluster.chip
        software = job.software or notes.default("software", None, *usual_software(job.train, job.plan, chip))
        stack, software = resolve_stack(software)
        recipe = load_recipe(notes.default("train.precision", job.train.precision, chip.half_unit), "train.precision")
        recipe = runnable(recipe, chip, stack.library, "train.precision", notes, training=True)
        train = structs.replace(job.train, precision=recipe.name)
        loss_chunks = train.loss_chunks or stack.defaults.loss_chunks  # a calibration may have set that default
        plan = None if job.research else job.plan  # a research search prices every plan on one profile
        newest, stack = stack, load_stack(software, structs.replace(train, loss_chunks=loss_chunks), plan)
        stack = as_it_runs(stack, chip, train)
        library = stack.library
    _note_stack(stack, newest, chip, "the whole loss" if loss_chunks == 1 else recipe.name, notes)
    half_unit = chip.half_unit if recipe.weight else recipe.unit
    train = _from_checkpoint(train, model.checkpoint, stack, notes)
    written = structs.replace(job, train=train)
    train = _resolved_train(train, model.model_type, half_unit, stack, notes)
    _check_formats(train, recipe, stack, notes)
    is_sharded = bool(job.plan.zero) and (gpus > 1 or job.plan.offload == "parameters")
    trainer = None
    if stack.trainer:
        trainer = trainer_run(train, half_unit, stack.trainer, model.model_type, notes, is_sharded=is_sharded)
    built, train = _built(for_objective(model, train, stack), train, trainer, notes)
    dataset, train = with_dataset(train, built, gpus, notes, dense_mask=train.attention == "sdpa")
    _check_against_model(job.plan, train, model, notes)
    if trainer and built.has_experts and train.frozen_dtype in ("nf4", "int8"):
        notes.warn(QUANTISED_EXPERTS)

    tuned = tuned_choices(written, stack, chip, has_experts=built.has_experts, has_fixed_shapes=not dataset.batching)
    train = structs.replace(train, **tuned)
    runtime = _runtime(train, stack, chip, library, half_unit, _has_fused_loss(train, trainer))
    if trainer:
        runtime = _under_trainer(runtime, trainer, built, train.seq_len)
    work = Workload(
        model=built,
        model_type=model.model_type,
        train=structs.replace(train, **dict.fromkeys(_OF_A_WHOLE_RUN)),
        machine=Machine(cluster=cluster, runtime=runtime, stack=stack, dispatch=_DISPATCH[train.moe_dispatch]),
        seq_len=train.seq_len,
        global_batch=int(train.global_batch or 0),
        attention=_ATTENTION[train.attention or "flash"],
        recipe=recipe,
        state_bytes=_state_bytes(train, trainer),
        optimizer=train.optimizer or "adam",
        frozen_format=FROZEN_FORMATS.get(train.frozen_dtype or "", Format(16)) if train.lora_rank else None,
        expert_imbalance=train.expert_imbalance or 1.0,
        capacity_factor=train.capacity_factor,
        host_memory_bytes_s=(system.host_memory_gb_s or HOST_MEMORY_GB_S) * 1e9 / min(gpus, system.gpus_per_node or 1),
        loss_peak_bytes=loss_peak_bytes(train, stack, trainer),
        compiled=bool(train.compiled),
        clip_gradients=bool(train.clip_gradients),
        headroom_bytes=(system.headroom_gib or 0) * GIB,
        trainer=trainer,
        batching=dataset.batching,
        tuned=tuple(tuned),
    )
    work, train = with_frozen_models(work, model, train, notes)
    for warning in job_warnings(work):
        notes.warn(warning)
    resolved = structs.replace(job, model=model.resolved, system=system, software=software, train=train)
    resolved = structs.replace(resolved, calibration=to_builtins(calibration))
    return Setup(work, resolved, train, model.name, notes, calibration, dataset)


def _note_stack(stack: Stack, newest: Stack, chip: Chip, asked_for: str, notes: Notes) -> None:
    """`asked_for` is the setting for which the job may have got an older release than the `newest`."""
    if stack.launch.release != newest.launch.release:
        notes.assume(f"{stack.name} release", stack.launch.release, f"for {asked_for}")
    elif stack.description != newest.description:
        notes.assume(f"{stack.name} profile", stack.description)
    if (pool_share := stack.memory.gpu_pool_share) < 1 and not chip.architecture.needs_xla:
        notes.assume("memory pool", f"{pool_share:.0%} of the GPU", "software.memory.gpu_pool_share gives another")


def _runtime(train: Train, stack: Stack, chip: Chip, library: Library, half_unit: str, fused_loss: bool) -> Runtime:
    kernels, in_fp8 = stack.kernels, train.attention_dtype == "fp8"
    if in_fp8 and "fp8" not in chip.peak_flops_s:
        raise InputError(f"train.attention_dtype: {chip.name} has no fp8 units; leave it out.")
    eager_padding: Literal["vocab", "nothing"] = "vocab" if kernels.pads_vocab else "nothing"
    return Runtime(
        device=Device(chip, repeats=math.inf),
        library=library,
        half_unit=half_unit,
        attention_unit="fp8" if in_fp8 else None,
        pointwise_traffic_ratio=kernels.compiled_traffic_ratio if train.compiled else kernels.eager_traffic_ratio,
        pointwise_flops=0.0 if train.compiled else kernels.eager_flops,
        cast_traffic_ratio=kernels.compiled_traffic_ratio if train.compiled else 1.0,
        scores_traffic_ratio=kernels.scores_traffic_ratio,
        widening_traffic_ratio=kernels.dequantise_ratio.get(train.frozen_dtype or "", 1.0),
        loss_traffic_bytes=FUSED_LOSS_TRAFFIC_BYTES if fused_loss else kernels.unfused_loss_traffic_bytes,
        loss_chunks=min(train.loss_chunks or 1, train.seq_len),
        grouped_kernels=False,
        fp4_time_ratio=kernels.fp4_time_ratio,
        expert_gap_s=kernels.expert_gap_s,
        split_attention_share=kernels.split_attention_share,
        padded="all" if train.compiled else eager_padding,
        misaligned_bf16_on_vector_units=kernels.misaligned_bf16_on_vector_units,
        fused_softmax_keys=kernels.fused_softmax_keys,
    )


def _under_trainer(runtime: Runtime, trainer: TrainerRun, model: Model, seq_len: int) -> Runtime:
    """The Trainer's fused losses choose their own chunks, and its fp32 GEMMs run without TF32."""
    chunks = min(max(runtime.loss_chunks, trainer.loss_chunks(model.sizes, seq_len)), seq_len)
    recomputes = "chunked_cross_entropy" in trainer.fused
    return structs.replace(runtime, loss_chunks=chunks, recomputes_logits=recomputes, exact_fp32=True)


def _has_fused_loss(train: Train, trainer: TrainerRun | None) -> bool:
    return bool(train.fused_cross_entropy or (trainer and (trainer.fused & FUSED_LOSSES or train.compiled)))


def loss_peak_bytes(train: Train, stack: Stack, trainer: TrainerRun | None) -> float:
    if trainer and trainer.fuses_head:  # a chunk's 16-bit logits become their gradient
        return TYPE_BYTES["bf16"]
    return stack.memory.fused_loss_bytes if _has_fused_loss(train, trainer) else stack.memory.unfused_loss_bytes


def _state_bytes(train: Train, trainer: TrainerRun | None) -> dict[str, float]:
    """For each trained parameter."""
    derived = trainer.state_dtypes if trainer else {}
    types = (getattr(train, name) or derived[name] for name in ("grad_dtype", "master_dtype", "optimizer_dtype"))
    gradients, master, moment = (TYPE_BYTES[dtype] for dtype in types)
    # Under fp8 weights, this is for those that the recipe does not cover.
    weights = max(WEIGHT_BYTES, TYPE_BYTES[trainer.trained_dtype if trainer else str(train.weight_dtype)])
    moments = 0 if trainer and train.optimizer == "sgd" else MOMENTS[train.optimizer or "adam"]  # its SGD is plain
    return {"weights": weights, "gradients": gradients, "master": master, "moments": moments * moment}


def _from_checkpoint(train: Train, checkpoint: Checkpoint, stack: Stack, notes: Notes) -> Train:
    """Under LoRA, PEFT leaves the weights of bitsandbytes, GPTQ and AWQ as they are stored, and blockwise fp8."""
    if train.frozen_dtype or not checkpoint.formats:
        return train
    name = next(iter(checkpoint.formats.values()))
    stored = "fp8" if stack.trainer and name.startswith("fp8-blockwise") else _KEPT_FORMATS.get(name.split("-")[0])
    if train.lora_rank and stored:
        notes.assume("train.frozen_dtype", stored, "as the checkpoint is published")
        return structs.replace(train, frozen_dtype=stored)
    notes.assume("checkpoint", f"its {checkpoint.weights} weights are widened to 16 bits")
    if stack.trainer:
        notes.warn(f"The forecast is for a model whose {checkpoint.weights} weights are dequantised as it is loaded.")
    return train


def _resolved_train(train: Train, model_type: str, half_unit: str, stack: Stack, notes: Notes) -> Train:
    defaults = {name: half_unit if value is None else value for name, value in structs.asdict(stack.defaults).items()}
    defaults |= {"clip_gradients": True, "optimizer": "adam"}
    del defaults["layer_graphs_on"]
    if train.precision in defaults.pop("fp8_weights_under") and not train.lora_rank:
        del defaults["weight_dtype"]  # the plan decides
    if defaults.pop("plain_if_whole_loss") and train.loss_chunks == 1:
        defaults |= {"fused_cross_entropy": False, "compiled": False}
    if train.lora_rank:
        defaults |= {"frozen_dtype": half_unit} | ({} if train.lora_modules else {"lora_targets": "all"})
    elif given := [name for name in _OF_LORA if getattr(train, name)]:
        raise InputError(f"train.{given[0]}: is for LoRA; give train.lora_rank too, or leave it out.")
    if stack.trainer:  # its gradients and moments follow the weights and the plan, so the job leaves them out
        train = with_choices(train, half_unit, stack.trainer, model_type, notes)
        defaults = {name: value for name, value in defaults.items() if not name.endswith("_dtype")}
    elif train.attention and (kernel := _ATTENTION[train.attention]) != train.attention:
        notes.assume("train.attention", kernel, f"the nearest that {stack.name} has")
        train = structs.replace(train, attention=kernel)
    filled = {name: notes.default(f"train.{name}", getattr(train, name), default) for name, default in defaults.items()}
    return structs.replace(train, global_batch=_global_batch(train), batch_tokens=None, **filled)


def _built(model: LoadedModel, train: Train, trainer: TrainerRun | None, notes: Notes) -> tuple[Model, Train]:
    """The network as it is trained, and the fields of `train` that only some networks have."""
    built = model.build(dropout=bool(train.dropout), training=not trainer or bool(model.traced))
    if model.traced:
        from flopcast.models.traced import check_training

        check_training(model.traced, train, notes)
    sizes, blocks = dict(built.sizes), built.blocks
    if (extra := model.spec.main.extra_tokens) and trainer:
        notes.assume("multi-token prediction", "left out", "transformers does not build its layers")
    elif extra:
        notes.assume("multi-token prediction", f"{extra} deep, on the last stage", "num_nextn_predict_layers")
    if built.has_target:
        sizes["target"] = notes.default("train.target_len", train.target_len, train.seq_len, "as long as the input")
        train = structs.replace(train, target_len=sizes["target"])
    elif train.target_len:
        raise InputError(f"train.target_len: {model.name} is no encoder-decoder; leave it out.")
    _check_expert_load(train, built, notes)
    adapters = None
    if train.lora_rank:
        sizes["lora"], adapters = train.lora_rank, _adapters(blocks, train, trainer, model)
        if built.has_experts and trainer:
            sizes |= FUSED_SIZES
            if not any(adapters.covers(op) and op.inputs[1].is_routed for block in blocks for op, _ in block.ops):
                notes.assume("routed experts", "have no adapters", "train.lora_modules with experts gives them some")
        blocks = tuple(adapted(block, adapters) for block in blocks)
    if trainer and not model.traced:
        blocks = tuple(typed(block, trainer.types) for block in blocks)
    built = structs.replace(built, blocks=blocks, sizes=sizes)
    if conditioning := model.spec.main.conditioning:
        text_len = notes.default("train.text_len", train.text_len, conditioning.text_len, "the family's")
        notes.assume("text encoder and VAE", "not counted", "their results are computed beforehand")
        built, train = with_text_len(built, train.seq_len, text_len), structs.replace(train, text_len=text_len)
    elif train.text_len:
        raise InputError(f"train.text_len: {model.name} is no diffusion transformer; leave it out.")
    return with_towers(built, train, adapters, trainer.types if trainer else None, notes)


def _adapters(blocks: tuple[Graph, ...], train: Train, trainer: TrainerRun | None, model: LoadedModel) -> Adapters:
    stacked: Literal["converted", "skipped"] = "converted" if peft_finds_experts(model.model_type) else "skipped"
    adapters = Adapters(
        only_attention=train.lora_targets == "attention",
        modules=frozenset(train.lora_modules or ()),
        trained_whole=frozenset(train.modules_to_save or ()),
        dropout=bool(train.lora_dropout),
        scales_apart=bool(trainer and "lora" not in trainer.fused),
        widens_input=bool(trainer and trainer.widens_adapter_inputs),
        stacked_experts=stacked if trainer else None,
    )
    if adapters.modules and not any(adapters.covers(op) for block in blocks for op, _ in block.ops):
        raise InputError(f"train.lora_modules: {model.name} has no such projection; use train.lora_targets.")
    return adapters


def _check_expert_load(train: Train, model: Model, notes: Notes) -> None:
    if train.capacity_factor and train.expert_imbalance:
        raise InputError("train.capacity_factor: fixes every expert's load, so expert_imbalance cannot; give one.")
    if model.has_experts and (train.capacity_factor or 1) < 1:
        notes.warn("train.capacity_factor below 1 drops tokens, whose FLOPs still count towards mfu.")
    if model.has_experts and not (train.capacity_factor or train.expert_imbalance):
        # The resolved job leaves it out too, since the memory margin depends on whether the load is stated.
        notes.assume("expert load", "even", "train.expert_imbalance gives another")


def _check_formats(train: Train, recipe: Recipe, stack: Stack, notes: Notes) -> None:
    follow_weights = any(state.typed_as == "weights" for state in stack.memory.state)
    if follow_weights and train.grad_dtype not in (None, train.weight_dtype):
        notes.assume("gradients", f"kept in {train.weight_dtype}, as the weights are", f"reduced in {train.grad_dtype}")
    if train.frozen_dtype == "fp8" and recipe.weight:
        notes.assume("inputs of the MLP's activation", "saved in fp8", "as beside NeMo's frozen fp8 weights")
    if train.weight_dtype == "fp8" and recipe.unit != "fp8":
        raise InputError(f"train.weight_dtype: fp8 weights need an fp8 precision, not {recipe.name}; change one.")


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


def _check_against_model(plan: Plan, train: Train, model: LoadedModel, notes: Notes) -> None:
    is_dense, limit = not model.spec.main.parts(Experts), model.spec.main.max_seq_len
    if is_dense and (plan.ep or 1) > 1:
        raise InputError(f"plan.ep: {model.name} has no experts to spread over ep {plan.ep}; leave ep out.")
    if model.spec.main.embedding.patch and limit and train.seq_len != limit:
        notes.warn(f"train.seq_len is {train.seq_len}, but one of the model's images is {limit} tokens.")
    elif limit and train.seq_len > limit:
        notes.warn(f"train.seq_len {train.seq_len} is past the {limit} positions in the model's config.")
