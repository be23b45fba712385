"""How a run under the Trainer spreads over its GPUs: DDP, FSDP or DeepSpeed, from its own keys or from Accelerate's."""

import math
from typing import Any

from flopcast.base.errors import InputError
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.finetuning import Keys
from flopcast.interop.launch.options import Options, Words
from flopcast.interop.launch.read import accelerate
from flopcast.interop.launch.read.accelerate import DEEPSPEED, STRATEGIES, fsdp_key
from flopcast.interop.launch.read.common import Signed
from flopcast.interop.launch.read.deepspeed import ZERO, put_zero
from flopcast.job.schema import Degree, Length


def own_fsdp_version(keys: Keys) -> int:
    options = keys.options
    if version := options.get(fsdp_key("version"), Degree):
        return int(version)
    is_hybrid = any(word.startswith(("hybrid", "no_shard")) for word in options.items("fsdp"))  # only version 1 has it
    return 1 if accelerate.kind_of(options) == "fsdp" or is_hybrid else int(keys.defaults["fsdp_version"])


def read_sharding(keys: Keys, draft: Draft) -> str | None:
    """Returns the library that shards, if any does."""
    options = keys.options
    if (keys.get("ep", Degree) or 1) > 1:
        way_out = "remove the key for a forecast without it, or give `flopcast train` --software torchtitan and --ep"
        raise InputError(f"{keys.names('ep')}: expert parallelism under the Trainer is not modelled; {way_out}.")
    launched = accelerate.kind_of(options)
    words = options.items("fsdp") or (["true"] if options.peek("fsdp") == Words() else [])
    is_fsdp = bool(set(words) - {"false"}) or launched == "fsdp"
    is_fsdp |= options.tool == "axolotl" and options.has_under("fsdp_config.")
    is_deepspeed = keys.is_on("deepspeed") or options.has(f"{ZERO}stage") or launched == "deepspeed"
    version = own_fsdp_version(keys)
    library = "deepspeed" if is_deepspeed else "fsdp2" if version == 2 else "fsdp"

    per_node = accelerate.count_processes(options, draft)
    if in_environment := options.get("env.nproc_per_node", Degree):  # of ms-swift's YAML
        draft.count_gpus(in_environment * options.degree("env.nnodes"), in_environment)
    if (ray_workers := keys.get("gpus", Degree) or 1) > 1:  # Axolotl writes 1 into every file that it saves
        draft.count_gpus(ray_workers)
    may_be_several = draft.has_launcher or launched == "ddp" or is_fsdp or is_deepspeed
    if not (draft.gpus or may_be_several or draft.is_given("system.instance")):
        draft.gpus = draft.notes.default("system.gpus", None, 1, "the file does not say; --gpus N gives more")
    tp = keys.get("tp", Degree) or options.get("tensor_parallel.autotp_size", Signed) or 1
    cp = keys.get("cp", Degree) or 1
    dp = accelerate.put_degrees(options, draft, tp, cp)
    if own := [f"it has no {axis} above 1" for axis in ("tp", "cp") if (keys.get(axis, Degree) or 1) > 1]:
        draft.routine.append(f"transformers cannot launch this plan as written: {'; '.join(own)}.")  # this tool can
    if cp > 1:
        draft.put("plan", cp_style="ring" if options.tool == "axolotl" else "all-to-all")
    _read_batch(keys, draft, dp)
    if is_deepspeed and (options.has(f"{ZERO}stage") or launched != "deepspeed"):
        put_zero(options, draft, None)
    elif is_deepspeed:
        accelerate.put_deepspeed(options, draft)
    elif is_fsdp:
        per_node = per_node or draft.job["system"].get("gpus_per_node") or draft.given("system.gpus_per_node", Degree)
        strategy = next((STRATEGIES[word] for word in words if word in STRATEGIES), None)
        copies = keys.get("copies", Degree) or 1
        accelerate.put_fsdp(options, draft, per_node or min(8, draft.gpus or 8), strategy, copies)
        draft.put("plan", offload="parameters" if "offload" in words else None)
    else:
        draft.put("plan", zero=0, dp_overlap=True)
    if draft.gpus == 1:
        draft.job["plan"].pop("dp_overlap", None)
    if not (is_deepspeed or is_fsdp):
        return None
    draft.put("train", sharding_library=library)
    return library


def _read_batch(keys: Keys, draft: Draft, dp: int | None) -> None:
    options = keys.options
    in_json = options.get("train_micro_batch_size_per_gpu", Length)
    micro = in_json if in_json and not keys.has("micro_batch") else keys.get("micro_batch", Length)
    draft.need("plan.micro_batch", micro)
    micro = micro or draft.given("plan.micro_batch", Length)
    steps = _unless_auto(options, f"{keys.names('accumulation')} {DEEPSPEED}gradient_accumulation_steps")
    batch, per_gpu = options.get("train_batch_size", Length), keys.get("batch_per_gpu", Length)
    if not (micro and dp):
        if draft.gpus and not dp:
            draft.need("train.global_batch", None, "the degrees do not divide the GPUs")
        return
    if not steps:
        if least := keys.defaults.get("least_batch"):
            steps = math.ceil(least / micro / (draft.gpus or 1))
        else:
            steps = max(1, (per_gpu or (batch or 0) // dp) // micro)
        keys.note_default("accumulation", steps)
    if (batch or micro * steps * dp, in_json or micro) != (micro * steps * dp, micro):
        draft.notes.warn(
            'DeepSpeed\'s JSON has another batch than the Trainer, which would refuse it; write "auto" there.'
        )
    draft.put("train", global_batch=micro * steps * dp)


def _unless_auto(options: Options, names: str) -> Any:
    return None if options.raw(names)[1] == "auto" else options.get(names, Length)
