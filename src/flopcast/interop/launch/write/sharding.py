"""A plan's sharding under the Trainer, in the keys by which a file already shards."""

import json

from flopcast.interop.launch.finetuning import Keys, built_in, word_of
from flopcast.interop.launch.options import key_of
from flopcast.interop.launch.read.accelerate import DEEPSPEED, STRATEGIES, fsdp_key, kind_of
from flopcast.interop.launch.read.deepspeed import ZERO
from flopcast.interop.launch.read.sharding import own_fsdp_version
from flopcast.interop.launch.text import Settings, nested, present
from flopcast.interop.launch.write.common import Planned
from flopcast.interop.launch.write.deepspeed import deepspeed_layout

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
LEFT_TO_THE_TRAINER = dict.fromkeys(
    (
        "train_batch_size",
        _MICRO_BATCH,
        "gradient_accumulation_steps",
        "gradient_clipping",
        "bf16.enabled",
        "fp16.enabled",
    ),
    "auto",
)


def sharding_layout(job: Planned, keys: Keys) -> Settings:
    return _deepspeed(job, keys) if job.train.sharding_library == "deepspeed" else _fsdp(job, keys)


def _deepspeed(job: Planned, keys: Keys) -> Settings:
    plan, options = job.plan, keys.options
    settings = {name: value for name, value in deepspeed_layout(job).items() if name.startswith(ZERO)}
    if options.values and kind_of(options) != "deepspeed" and not options.has("deepspeed accelerate_config"):
        # DeepSpeed is new to this file. The Trainer takes its JSON in place of a path.
        table = nested(present(settings) | LEFT_TO_THE_TRAINER)
        return {"deepspeed": json.dumps(table)} | (
            {"distributed_type": "MULTI_GPU"} if kind_of(options) == "fsdp" else {}
        )
    if isinstance(options.peek(_MICRO_BATCH), int):
        settings[_MICRO_BATCH] = plan.micro_batch
    devices = {
        "optimizer": "cpu" if plan.offload else "none",
        "param": "cpu" if plan.offload == "parameters" else "none",
    }
    for key, names in keys.facts.get("built_in", {}).items():
        if built_in(options.tool, {key: options.peek(key)}) and key != "fsdp":
            name = f"zero{plan.zero}{'_offload' if plan.offload else ''}"
            return {key: name if name in names else word_of(options.peek(key))}
    if kind_of(options) == "deepspeed" and not options.has(f"{ZERO}stage"):
        offloads = {f"{DEEPSPEED}offload_{part}_device": device for part, device in devices.items()}
        steps = f"{DEEPSPEED}gradient_accumulation_steps"
        return {f"{DEEPSPEED}zero_stage": plan.zero, **offloads} | (
            {steps: job.micro_batches} if isinstance(options.peek(steps), int) else {}
        )
    return settings


def fsdp_version(job: Planned, keys: Keys) -> int:
    """A file to which FSDP is new gets its tool's default, and so does Axolotl's without the older `fsdp` list."""
    options = keys.options
    has_fsdp = kind_of(options) == "fsdp" or options.has("fsdp")
    if not has_fsdp and (options.tool == "axolotl" or (options.values and job.copies == 1)):
        return int(keys.defaults["fsdp_version"])
    return 2 if job.train.sharding_library == "fsdp2" else 1


def _fsdp(job: Planned, keys: Keys) -> Settings:
    options = keys.options
    plan, is_launched = job.plan, kind_of(options) == "fsdp"
    if not plan.zero and is_launched:
        return {"distributed_type": "MULTI_GPU"}
    if not plan.zero:
        return {}
    strategy = next((name for name, means in STRATEGIES.items() if means == (plan.zero, job.copies > 1)), "full_shard")
    is_axolotl = options.tool == "axolotl"
    version = fsdp_version(job, keys)
    own = {name: value for name, value in options.values.items() if key_of(name).startswith("fsdp_config.")}
    settings = {name: value for name, value in own.items() if "checkpointing" not in name and not is_launched}
    settings |= {"distributed_type": "FSDP"} if is_launched else {}
    is_upgrade = version == 2 and own_fsdp_version(keys) == 1
    drops_list = is_upgrade and is_axolotl  # whose releases with FSDP2 alone refuse it
    if (options.has("fsdp") and not drops_list) or not (is_launched or is_axolotl):
        words = [strategy, "auto_wrap", *(["offload"] if plan.offload else [])]
        settings["fsdp"] = words if is_axolotl else " ".join(words)
    else:
        settings[fsdp_key("auto_wrap_policy")] = "TRANSFORMER_BASED_WRAP"
    stated = {
        "version": version,
        "sharding_strategy": strategy.upper(),
        "reshard_after_forward": plan.zero == 3 if version == 2 else strategy.upper(),
        "offload_params": bool(plan.offload),
    }
    for name, value in stated.items():
        is_needed = "fsdp" not in settings and name != "sharding_strategy"
        is_needed |= name == "version" and (not options.values or version != keys.defaults["fsdp_version"])
        if is_needed or options.has(fsdp_key(name)):
            settings = {key: each for key, each in settings.items() if key not in fsdp_key(name).split()}
            settings[fsdp_key(name)] = value
    if is_upgrade:
        refused = [fsdp_key("sharding_strategy"), fsdp_key("forward_prefetch"), *(["fsdp"] if drops_list else [])]
        settings = {key: each for key, each in settings.items() if key_of(key) not in " ".join(refused).split()}
        settings |= dict.fromkeys(refused)
    return settings | ({"dp_replicate_size": job.copies} if is_axolotl and job.copies > 1 else {})
