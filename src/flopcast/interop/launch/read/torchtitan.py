"""torchtitan's options, under the names of any release. Defaults are those of its config dataclasses."""

from typing import Any

from flopcast.base.bundled import bundled, entry
from flopcast.base.errors import InputError, quoted
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.options import Options, flattened
from flopcast.interop.launch.read.common import Signed, layers_of, put_pipeline, put_recompute
from flopcast.job.schema import LayerCount, Length, Train
from flopcast.software.stacks import load_stack
from flopcast.workloads.training.launch.torchtitan import EARLIER, NEWEST, flavor_config

TOKENS, CONTEXT = "training.num_tokens_per_microbatch_per_dp_rank", "training.max_context_length"
SCHEDULES = {"1f1b": "1f1b", "gpipe": "gpipe", "interleaved1f1b": "interleaved"}
FP8_RECIPES = {"tensorwise": "fp8-tensorwise", "rowwise": "fp8-rowwise", "rowwise_with_gw_hp": "fp8-rowwise-gw-hp"}
_FLOAT8 = "quantize.linear.float8.{0} float8.{0}"
DISPATCHER = "parallelism.expert_parallel_comm_backend"
_DISPATCHERS = dict.fromkeys(("standard", "alltoall", "torchao"), "all-to-all") | {
    "deepep": "deepep",
    "hybridep": "hybridep",
}
LORA_TARGETS = "lora.target_modules"
_ATTENTION_MODULES = ("wqkv", "wq", "wq_a", "wq_b", "wkv_a", "wkv_b", "wo")
_CONVERTERS = {"float8": "float8", "mxfp8": "mxfp8", "mx": "mxfp8", "nvfp4": "nvfp4"}


def built_in_config(name: str) -> dict[str, Any] | None:
    configs = bundled("interop/launch/torchtitan.toml")["configs"]
    return flattened(entry(configs, name)) if name in configs else None


def spellings(name: str) -> str:
    """Releases of 2024 kept these elsewhere."""
    return f"parallelism.{name} training.{name} experimental.{name}"


def read_torchtitan(options: Options, draft: Draft) -> None:
    name, flavor = options.word("model.name", "llama3"), options.get("model.flavor", str, "debugmodel")
    if not draft.is_given("model"):
        draft.job["model"] = flavor_config(name, flavor)
        if draft.job["model"] is None:
            draft.need("model", None, f"torchtitan's {quoted(name)} {quoted(flavor)} is not known here")
        elif extra := options.get("num_mtp_layers", LayerCount):
            draft.job["model"]["num_nextn_predict_layers"] = extra
    options.has("num_mtp_layers dataloader.num_mtp_layers")
    tp, pp, cp = (options.degree(spellings(f"{axis}_parallel_degree")) for axis in ("tensor", "pipeline", "context"))
    copies = options.degree(spellings("data_parallel_replicate_degree"))
    shards = options.get(f"{spellings('data_parallel_shard_degree')} training.data_parallel_degree", Signed, -1)
    draft.count_gpus(copies * shards * tp * pp * cp if shards > 0 else None)
    _read_train(options, draft)
    dp = draft.split(tp=tp, pp=pp, cp=cp)
    _read_batch(options, draft, dp, pp)
    _read_pipeline(options, draft, pp)
    if dp and dp % copies:
        raise InputError(f"parallelism.data_parallel_replicate_degree: {copies} does not divide dp {dp}; change it.")
    group = (dp or 0) // copies * cp
    resharding = {"default": 3, "always": 3, "never": 2}
    zero = options.choice(spellings("fsdp_reshard_after_forward"), resharding, "default")
    zero = 0 if group == 1 and copies > 1 else zero
    is_split = options.switch("parallelism.enable_sequence_parallel", True) and tp > 1
    is_async = options.switch(f"{spellings('enable_async_tensor_parallel')} compile.enable_async_tensor_parallel")
    draft.put("plan", zero=zero, shard_group=group if copies > 1 and group > 1 else None, dp_overlap=True)
    draft.put("plan", sequence_parallel=is_split, tp_overlap=is_async and is_split)
    rotation = options.word("parallelism.context_parallel_rotate_method")
    draft.put("plan", cp_style=("ring" if "alltoall" in rotation else "all-gather") if cp > 1 else None)
    draft.put("plan", cp_style=options.word("parallelism.cp_style") or None)
    draft.put("plan", offload="parameters" if options.switch("training.enable_cpu_offload") else None)
    ep, expert_tp = (options.degree(f"parallelism.expert_{axis}parallel_degree") for axis in ("", "tensor_"))
    if ep > 1 or ((model := draft.model()) and model.has_experts):
        draft.put("plan", ep=ep, expert_tp=expert_tp if ep > 1 else tp)
    dispatch = options.nearest(f"{DISPATCHER} moe_comm_backend", _DISPATCHERS) or "all-to-all"
    has_graphs = not options.switch("training.disable_cuda_graphs")
    draft.put("train", moe_dispatch=dispatch if ep > 1 else None)
    draft.put("train", cuda_graphs=has_graphs if options.switch("is_newest") else None)
    _read_recompute(options, draft, pp)
    draft.job["software"] = _software(options, draft)


def _software(options: Options, draft: Draft) -> str:
    """The bare name, unless the job's fields would choose a release whose selective policy is not the file's."""
    train, is_newest = draft.job["train"], options.switch("is_newest")
    release = NEWEST if is_newest else EARLIER
    fields = Train(seq_len=1, loss_chunks=train["loss_chunks"], precision=train.get("precision"))
    is_chosen = load_stack("torchtitan", fields).launch.release == release
    if is_chosen or not (is_newest or draft.job["plan"]["recompute"] == "selective"):
        return "torchtitan"
    return f"torchtitan@{release}"


def _read_train(options: Options, draft: Draft) -> None:
    draft.put("train", seq_len=options.get("training.seq_len", Length) or options.get(CONTEXT, Length, 2048))
    converters = options.items("model.converters")
    names = [converter.rpartition(".")[2] for converter in converters if "grouped" not in converter]
    kinds = {_CONVERTERS.get(name) for name in names}
    if options.switch("float8.enable_float8_linear"):
        kinds.add("float8")
    if None in kinds or (converters and not names):  # the experts alone cannot be given a precision
        options.unread("model.converters")
    recipe = options.choice(_FLOAT8.format("recipe_name"), FP8_RECIPES, "tensorwise" if "float8" in kinds else None)
    precision = recipe if "float8" in kinds else next((name for name in ("mxfp8", "nvfp4") if name in kinds), "bf16")
    is_half = options.word("training.mixed_precision_param") in ("", "bfloat16")
    draft.need("train.precision", precision if is_half else None, "fp32 is not covered")
    gathers = options.switch(_FLOAT8.format("enable_fsdp_float8_all_gather"))
    if precision == "fp8-tensorwise" and not gathers:
        draft.notes.warn("enable_fsdp_float8_all_gather is off, but the forecast gathers the weights in fp8.")
    for key in ("filter_fqns", "precompute_float8_dynamic_scale_for_fsdp"):
        options.has(_FLOAT8.format(key))
    options.has("quantize.grouped_mm.float8.fqns quantize.grouped_mm.mx.fqns")
    options.has("float8.moe_fqns_prototype quantize.linear.mx.filter_fqns")
    options.has("training.max_norm optim.max_norm")  # it clips at any value
    is_on, parts = options.switch("compile.enable training.compile"), options.items("compile.components")
    rank, targets = options.size("lora.rank"), options.items(LORA_TARGETS)
    is_narrow = options.word("training.dtype") == "bfloat16"
    if rank and not is_narrow:
        draft.notes.warn("training.dtype keeps the frozen weights in fp32, but the forecast has them in 16 bits.")
    only_attention = bool(targets) and all(target.rpartition(".")[2] in _ATTENTION_MODULES for target in targets)
    # Under LoRA the type is chosen for the frozen weights, and the adapters' small state is forecast in fp32.
    narrow = "bf16" if is_narrow and not rank else None
    narrow_moments = "bf16" if options.word("optimizer.moment_dtype") == "bfloat16" else narrow
    draft.put(
        "train",
        attention="flash",
        compiled=is_on and (not parts or "model" in parts),
        fused_cross_entropy=is_on and (not parts or "loss" in parts),
        loss_chunks=options.size("loss.num_chunks") or 1,
        lora_rank=rank,
        lora_targets="attention" if only_attention else None,
        optimizer=options.nearest("optimizer.name", {"adam": None, "adamw": None, "distmuon": "muon", "muon": "muon"}),
        weight_dtype=narrow,
        grad_dtype=options.choice("training.mixed_precision_reduce", {"float32": None, "bfloat16": "bf16"}),
        optimizer_dtype=narrow_moments,
    )


def _read_batch(options: Options, draft: Draft, dp: int | None, pp: int) -> None:
    """A step is one or more rounds. In each, a replica takes `local` sequences, which a pipeline cuts up."""
    seq_len, tokens = draft.job["train"]["seq_len"], options.get(TOKENS, Length)
    local = options.size("training.local_batch_size training.batch_size", None if tokens else 8)
    total = options.get("training.global_batch_size", Signed) or -1
    count = options.size("parallelism.num_pp_microbatches")
    micro = options.size("parallelism.pipeline_parallel_microbatch_size")
    if local or (options.has("training.seq_len") and options.has(CONTEXT)):
        local = local or max(1, tokens // options.get(CONTEXT, Length))
        count = options.size("experimental.pipeline_parallel_microbatches")
        in_pipeline = max(1, local // count) if count else micro or 1
        micro = local if pp == 1 else in_pipeline
    else:
        step_tokens = options.get("training.num_tokens_per_train_step", Signed) or -1
        if tokens % seq_len or max(0, step_tokens) % seq_len:
            raise InputError(f"{TOKENS}: a batch is not a whole number of sequences of {seq_len}; change one of them.")
        micro, total = tokens // seq_len, step_tokens // seq_len
        local = micro * (count or 1 if pp > 1 else 1)
    if total <= 0 and dp:
        total = draft.notes.default("train.global_batch", None, local * dp, "one round of each replica's batch")
    if pp > 1 and dp and total > local * dp:
        rounds = total // (local * dp)
        draft.notes.warn(
            f"The pipeline drains {rounds} times a step, but once in the forecast, which is thus too fast."
        )
    draft.put("train", global_batch=total if total > 0 else None)
    draft.put("plan", micro_batch=micro)


def _read_pipeline(options: Options, draft: Draft, pp: int) -> None:
    schedule = options.word(spellings("pipeline_parallel_schedule")).replace("_", "") or "1f1b"
    first = options.get("parallelism.pipeline_parallel_first_stage_less_layers", LayerCount)
    last = options.get("parallelism.pipeline_parallel_last_stage_less_layers", LayerCount)
    first, last = 1 if first is None else first, 1 if last is None else last
    per_stage = options.size("parallelism.pipeline_parallel_layers_per_stage")
    parts = options.raw(
        "parallelism.module_fqns_per_model_part parallelism.pipeline_parallel_module_fqns_per_model_part"
    )[1]
    if pp == 1 or not (layers := layers_of(draft)):
        return
    virtual = 1 if schedule in ("1f1b", "gpipe") else 2
    if schedule not in SCHEDULES:
        draft.notes.warn(f"The schedule {quoted(schedule)} is not modelled; the forecast is for interleaved 1F1B.")
    if isinstance(parts, list) and parts and all(isinstance(part, list) for part in parts):
        chunks = [sum(isinstance(module, str) and module.startswith("layers.") for module in part) for part in parts]
    else:
        stages = -(-(layers + first + last) // per_stage) if per_stage else pp * virtual
        chunks = torchtitan_chunks(layers, stages, first, last)
    if not chunks or len(chunks) % pp:
        problem = f"{layers} layers, the embedding and the head do not make equal rounds of stages on pp {pp}"
        raise InputError(f"parallelism.pipeline_parallel_degree: {problem}; change it, or the layers of a stage.")
    put_pipeline(draft, pp, chunks, len(chunks) // pp, "gpipe" if schedule == "gpipe" else "1f1b")


def torchtitan_chunks(layers: int, stages: int, first: int, last: int) -> list[int]:
    """The embedding and the LM head count as `first` and `last` layers, and spare layers go to the early stages."""
    least, spare = divmod(layers + first + last, stages)
    if least < max(1, first, last):
        return []
    chunks = [least + 1] * spare + [least] * (stages - spare)
    chunks[0] -= first
    chunks[-1] -= last
    return chunks


def _read_recompute(options: Options, draft: Draft, pp: int) -> None:
    modes = {"none": "none", "full": "full", "selective": "selective", "memory_budget": "selective"}
    mode = options.choice("activation_checkpoint.mode", modes, "selective")
    if options.word("activation_checkpoint.mode") == "memory_budget":
        options.unread("activation_checkpoint.mode")
    # Since the TOML files went, selective has only meant by op.
    usual = "2" if mode == "selective" and not options.has(TOKENS) else None
    every = options.word("activation_checkpoint.selective_ac_option", usual)
    if (
        mode == "selective"
        and every.isdecimal()
        and (period := options.size("activation_checkpoint.selective_ac_option") or 2)
    ):
        put_recompute(draft, "full", -(-(layers_of(draft) or 0) // pp) // period)
    else:
        put_recompute(draft, mode)
