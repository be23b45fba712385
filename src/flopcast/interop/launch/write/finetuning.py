"""A job as the settings of the Trainer or of a tool built on it, by the tables in finetuning.toml."""

import json
from typing import Any

from flopcast.base.notes import Notes
from flopcast.interop.launch.finetuning import Keys
from flopcast.interop.launch.options import Options
from flopcast.interop.launch.read.accelerate import fsdp_key
from flopcast.interop.launch.read.deepspeed import ZERO
from flopcast.interop.launch.read.finetuning import LORA_KERNELS
from flopcast.interop.launch.read.lora import ATTENTION, MLP, MODULES, STACKED_EXPERTS, WHOLE_MODULES, has_linear_mlp
from flopcast.interop.launch.text import Settings, command_text, comment, nested, yaml_text
from flopcast.interop.launch.write.common import Planned, refusal
from flopcast.interop.launch.write.sharding import LEFT_TO_THE_TRAINER, fsdp_version, sharding_layout
from flopcast.software.eager import has_trait, peft_finds_experts

_LIGER = "axolotl.integrations.liger.LigerPlugin"


def finetuning_layout(job: Planned, options: Options) -> Settings:
    """By each setting's spellings. `options` are those of the file to change, whose way of sharding is kept."""
    keys = Keys(options, Notes())
    named = _of_the_step(job, keys) | _of_lora(job, keys) | _of_the_data(job, keys)
    if options.values:  # a search never changes the precision, which a file may leave to the GPU
        del named["bf16"], named["fp16"]
    settings = {keys.names(setting): value for setting, value in named.items() if keys.names(setting) != "-"}
    if options.has_under("fsdp_config.") and options.switch(fsdp_key("activation_checkpointing")):
        settings[fsdp_key("activation_checkpointing")] = job.plan.recompute == "full"
    return settings | _kernels(job, keys) | sharding_layout(job, keys)


def _word(keys: Keys, setting: str, meaning: Any) -> str | None:
    words = keys.facts["words"].get(setting, {})
    return next((word for word in reversed(words) if words[word] == meaning), None)


def _of_the_step(job: Planned, keys: Keys) -> dict[str, Any]:
    plan, train = job.plan, job.train
    half, is_checkpointed = "fp16" if train.precision == "fp16" else "bf16", plan.recompute == "full"
    is_mixed = train.autocast or train.sharding_library == "deepspeed"
    upcasts_beside_frozen = keys.options.tool in ("trl", "transformers")
    is_upcast = train.weight_dtype == "fp32" and (upcasts_beside_frozen or train.frozen_dtype in (None, "fp32"))
    optimizer = {"optimizer": train.optimizer}
    if train.optimizer_dtype == "int8":
        optimizer["optimizer_dtype"] = "int8"
    elif train.optimizer == "adam":
        optimizer["optimizer_kernel"] = train.optimizer_kernel
        optimizer |= {"optimizer_dtype": "fp32"} if train.optimizer_kernel == "bitsandbytes" else {}
    is_fsdp = plan.zero and train.sharding_library != "deepspeed"
    # bitsandbytes cannot update FSDP2's sharded tensors.
    needs_torchao = train.optimizer_dtype == "int8" and is_fsdp and fsdp_version(job, keys) == 2
    is_negated = keys.names("no_checkpointing") != "-"
    would_upcast = keys.defaults.get("upcasts_trained") and not train.lora_rank
    is_pure = half == "bf16" and (not is_mixed or (would_upcast and not is_upcast))
    return {
        "seq_len": train.seq_len,
        "micro_batch": plan.micro_batch,
        "accumulation": job.micro_batches,
        "batch_per_gpu": None,
        "bf16": is_mixed and half == "bf16",
        "fp16": is_mixed and half == "fp16",
        "pure_bf16": is_pure or None,
        "dtype": _word(keys, "dtype", "fp32" if is_upcast else half),
        "attention": _word(keys, "attention", "eager" if train.attention == "unfused" else train.attention),
        "optimizer": "adamw_torch_8bit" if needs_torchao else _word(keys, "optimizer", optimizer),
        "clip": None if train.clip_gradients else 0.0,
        "compiled": train.compiled or None,
        "checkpointing": None if is_negated and is_checkpointed else is_checkpointed,
        "no_checkpointing": not is_checkpointed,
        "reentrant": train.reentrant_checkpointing,
        "offload_activations": plan.offload_activations or None,
        "tp": plan.tp if plan.tp > 1 else None,
        "cp": plan.cp if plan.cp > 1 else None,
    }


def _of_lora(job: Planned, keys: Keys) -> dict[str, Any]:
    train, tool = job.train, keys.options.tool
    is_4_bit = train.frozen_dtype == "nf4"
    method = "qlora" if tool == "axolotl" and is_4_bit else _word(keys, "method", bool(train.lora_rank))
    if not train.lora_rank:
        return {"method": method}
    modules = train.lora_modules or (ATTENTION if train.lora_targets == "attention" else [])
    lists_linear_modules, model_type = tool not in ("transformers", "trl"), job.work.model_type
    if not modules and lists_linear_modules and peft_finds_experts(model_type) and not has_linear_mlp(job.model):
        modules = ATTENTION + MLP  # the tool's own word for all would miss the experts
    numbered = MLP if has_trait(model_type, "numbered_experts") else []
    names = [MODULES[module].split()[-1 if module in numbered else 0] for module in modules if module != "experts"]
    names = names or [keys.facts["all_modules"]]
    whole = [WHOLE_MODULES[module].split()[0] for module in train.modules_to_save or ()]
    targets = ",".join(names) if tool == "llamafactory" else names
    has_switches = keys.names("4_bit") != "-" and not keys.has("bits")
    in_bitsandbytes = train.frozen_dtype in ("nf4", "int8")
    return {
        "method": method,
        "lora": True,
        "rank": train.lora_rank,
        "alpha": 2 * train.lora_rank,  # Axolotl has no default
        "modules": None if tool == "axolotl" and not modules else targets,
        "all_modules": not modules,
        "parameters": STACKED_EXPERTS if "experts" in modules else None,
        "also_trained": (",".join(whole) if tool == "llamafactory" else whole) or None,
        "lora_dropout": train.lora_dropout or 0.0,
        "lora_dtype": _word(keys, "dtype", train.lora_dtype) if train.lora_dtype != "fp32" else None,
        "4_bit": (has_switches and is_4_bit) or None,
        "8_bit": (has_switches and train.frozen_dtype == "int8") or None,
        "bits": None if has_switches else {"nf4": 4, "int8": 8}.get(train.frozen_dtype),
        "quantiser": "bnb" if in_bitsandbytes else None,
        "quantised_experts": (in_bitsandbytes and job.model.has_experts) or None,
        "storage": _word(keys, "dtype", train.precision) if is_4_bit and job.plan.zero and job.gpus > 1 else None,
        "gptq": train.frozen_dtype == "gptq-int4" or None,
    }


def _of_the_data(job: Planned, keys: Keys) -> dict[str, Any]:
    train = job.train
    has_unmasked, multiple = keys.names("unmasked") != "-", train.pad_to_multiple_of or 1
    pads_by_default = keys.options.tool == "axolotl" and bool(train.lengths or train.packing)
    return {
        "steps": train.steps,
        "epochs": None if train.steps else train.epochs,
        "packing": (train.packing is True if has_unmasked else bool(train.packing)) or None,
        "unmasked": train.packing in ("wrapped", "unmasked") or None,
        "packing_strategy": "wrapped" if train.packing == "wrapped" else None,
        "padding_free": train.padding == "none" or None,
        "pad_to_seq_len": train.padding == "seq_len" or (False if pads_by_default and multiple == 1 else None),
        "multiple": multiple if multiple > 1 or (train.lengths and keys.defaults.get("multiple") == "auto") else None,
        "grouped": train.group_by_length or None,
        "precomputed_reference": train.precomputed_reference or None,
    }


def _kernels(job: Planned, keys: Keys) -> Settings:
    """For each kernel, a switch that the file has on already, or else the first that has it."""
    train, switches = job.train, keys.facts["kernels"]
    wanted = set(train.fused_kernels or ())
    if not any("cross_entropy" in kernel for kernel in wanted) and (train.fused_cross_entropy or train.loss_chunks > 1):
        wanted.add("linear_cross_entropy")
    if keys.defaults.get("chunked_loss"):
        wanted = {kernel for kernel in wanted if "cross_entropy" not in kernel}
    elif "chunked_cross_entropy" in wanted and "chunked_cross_entropy" not in switches:
        wanted = wanted - {"chunked_cross_entropy"} | {"linear_cross_entropy"}
    settings: Settings = {}
    for kernel in sorted(wanted):
        able = [name for name, kernels in switches.items() if kernel in kernels and _suits(kernels, wanted)]
        settings |= dict.fromkeys(([name for name in able if keys.options.switch(name)] or able)[:1], True)
    if keys.options.tool == "axolotl":
        settings |= dict.fromkeys(LORA_KERNELS.split(), "lora" in wanted) if train.lora_rank else {}
        plugins = list(keys.options.peek("plugins") or [])
        has_liger = any(name.startswith("liger") for name in settings)
        settings["plugins"] = list(dict.fromkeys(plugins + ([_LIGER] if has_liger else []))) or None
    return settings


def _suits(kernels: list[str], wanted: set[str]) -> bool:
    """Liger's switch is worth its loss alone. Any other must bring only what is wanted."""
    return "linear_cross_entropy" in kernels or wanted.issuperset(kernels)


def finetuning_text(tool: str, job: Planned) -> str:
    keys = Keys(Options(tool, {}, Notes()), Notes())
    if job.plan.pp > 1 or (job.plan.ep or 1) > 1:
        raise refusal(tool, "plan", "its files have no keys for pp or ep")
    objective = job.train.objective or "causal"
    model = job.result.job.model
    name = model.get("_name_or_path") if isinstance(model, dict) else None
    if not name:
        job.notes.warn(f"The job names no checkpoint; replace {job.result.model_name} with its hub id or folder.")
    if tool == "transformers":
        job.notes.warn("Your script must take the flags for the model, the length and LoRA, which the Trainer lacks.")
    settings = {keys.names("model"): name or job.result.model_name} | _objective(keys, objective)
    settings |= finetuning_layout(job, keys.options) | keys.facts["stand_ins"]
    table = {names.split()[0]: value for names, value in settings.items() if value is not None}
    if job.train.sharding_library == "deepspeed":
        table |= {f"deepspeed.{key}": value for key, value in LEFT_TO_THE_TRAINER.items()}
        table = {f"deepspeed.{key}" if key.startswith(ZERO) else key: value for key, value in table.items()}
    if tool == "axolotl":
        table = {key.replace(".fsdp_", ".") if "version" not in key else "fsdp_version": table[key] for key in table}
    title, nodes = job.title(keys.facts["name"]), job.gpus // job.per_node
    program, family = ("sft", "sft") if objective == "causal" else (objective, "rlhf")
    sizes = {"gpus": job.gpus, "per_node": job.per_node, "nodes": nodes}
    start = keys.facts["start"].format(torchrun=job.torchrun(), objective=program, family=family, **sizes)
    if tool in ("transformers", "swift"):
        flags = {f"--{key}": _flag_value(value) for key, value in nested(table).items()}
        return "\n".join(["#!/bin/bash", title, command_text(start, flags)])
    return "\n".join([title, comment(f"Start it with: {start}"), yaml_text(nested(table))])


def _objective(keys: Keys, objective: str) -> Settings:
    if word := _word(keys, "objective", objective):
        return {keys.names("objective"): word}
    if objective == "reward" and keys.names("reward") != "-":
        return {keys.names("reward"): True}
    if objective == "distillation":
        raise refusal(keys.options.tool, "train.objective", f"no file is written for {objective}")
    return dict(keys.facts.get("shows", {}).get(objective, {}))


def _flag_value(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict | bool) else value
