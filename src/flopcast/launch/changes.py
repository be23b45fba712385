"""The settings of a launch configuration that must change for it to run another plan."""

from typing import Any

from flopcast.forecast.result import Result
from flopcast.launch.importing import Configuration
from flopcast.launch.options import Words, key_of
from flopcast.launch.read.torchtitan import TOKENS
from flopcast.launch.shell.values import shown
from flopcast.launch.text import Settings
from flopcast.launch.write.common import Planned, planned
from flopcast.launch.write.deepspeed import accelerate_layout, deepspeed_layout, trainer_layout
from flopcast.launch.write.engines import commands_needed, sglang_layout, vllm_layout
from flopcast.launch.write.megatron import RIVALS, megatron_layout, nemo_layout
from flopcast.launch.write.nanotron import nanotron_layout
from flopcast.launch.write.torchtitan_layout import torchtitan_layout

# Left out, these follow from the layout. So they must be stated when it changes, or the batch would change too.
_BATCHES = ("global_batch_size", "training.global_batch_size", "training.num_tokens_per_train_step")
_SHARDING = ("optimizer", "fsdp", "sharding", "ckpt", "overlap-grad", "overlap-param")


class Change(Result, frozen=True, kw_only=True):
    setting: str  # as the tool spells it
    present: Any  # None where it is left out or off
    best: Any  # None to remove it


def changes_between(file: Configuration, present: Any, best: Any) -> list[Change]:
    written = {key_of(name): name for name, value in file.values.items() if value is not None}
    new = _layout(file, planned(best))
    try:
        old = _layout(file, planned(present))
    except ValueError:  # a present plan that is no longer written that way
        old = {}
    rivals = [written[key] for key in map(key_of, RIVALS.split()) if key in written and file.tool == "megatron"]
    changes = []
    for names in {**old, **new}:
        own = next((written[key] for key in map(key_of, names.split()) if key in written), None)
        own = own or next((each for each in written.values() if _abbreviates(each, names, file)), None)
        stated = _value(file.values[own]) if own else None
        before, after = old.get(names), new.get(names)
        is_flag = file.format.endswith("-flags") and file.tool in ("megatron", "vllm", "sglang")
        after = None if after is False and is_flag else after
        is_same = ((before or None) == (after or None) and before != 0) or before == after
        is_silent = stated in (None, "auto") or (key_of(names) in _BATCHES and str(stated) == "-1")
        if is_silent and after and (key_of(names) in _BATCHES or (rivals and _has_rival(names, rivals))):
            changes.append(Change(setting=own or _spelled(names, file), present=None, best=after))
        elif not is_same and str(stated) != str(after) and (own or after is not None):
            setting = own if own and stated != "auto" else _spelled(names, file)
            changes.append(Change(setting=setting, present=before or None if is_silent else stated, best=after))
    changes += [Change(setting=name, present=_value(file.values[name]), best=None) for name in rivals]
    if best.job.serve and (
        copies := [commands_needed(planned(each), lay) for each, lay in ((present, old), (best, new)) if lay]
    ):
        changes += [Change(setting="replicas of the command", present=copies[0], best=copies[-1])] * (
            len(set(copies)) > 1
        )
    return changes


def _has_rival(names: str, rivals: list[str]) -> bool:
    topics = (("pipeline", "virtual"), ("recompute", "checkpoint"), ("fsdp", "sharding", "distributed-opt"))
    is_degree = names.endswith("-parallel-size")
    return not is_degree and any(any(w in names for w in t) and any(w in r for w in t for r in rivals) for t in topics)


def _abbreviates(written: str, names: str, file: Configuration) -> bool:
    return file.tool in ("vllm", "sglang") and len(key := key_of(written)) >= 8 and key_of(names).startswith(key)


def _value(value: Any) -> Any:
    if not isinstance(value, Words):
        return value
    text = shown(" ".join(value))
    return int(text) if text.isdecimal() and len(text) < 15 else text or True


def _spelled(names: str, file: Configuration) -> str:
    name = names.split()[0]
    if file.format == "torchtitan-flags":
        return f"--{name}"
    return name.removeprefix("--") if file.format in ("vllm-yaml", "sglang-yaml") else name


def _layout(file: Configuration, job: Planned) -> Settings:
    keys = {key_of(name): value for name, value in file.values.items()}
    match file.tool:
        case "megatron":
            is_deepspeed = "deepspeed" in keys
            layout = megatron_layout(job)
            return {
                name: each for name, each in layout.items() if not (is_deepspeed and any(w in name for w in _SHARDING))
            }
        case "nemo":
            return nemo_layout(job)
        case "torchtitan":
            return torchtitan_layout(job, TOKENS in keys and "training.local_batch_size" not in keys)
        case "nanotron":
            return nanotron_layout(job)
        case "deepspeed":
            layout, trainer = deepspeed_layout(job), trainer_layout(job)
            if keys.get("train_micro_batch_size_per_gpu") in (None, "auto"):  # the script decides
                return trainer | {name: each for name, each in layout.items() if name.startswith("zero_")}
            return layout | {"--gradient_checkpointing": trainer["--gradient_checkpointing"]}
        case "accelerate":
            return accelerate_layout(job, "fsdp_config.fsdp_sharding_strategy" not in keys)
        case "vllm":
            return vllm_layout(job)
    return sglang_layout(job, "enable_dp_attention" in keys)
