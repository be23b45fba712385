"""From a job to a launch configuration. What is written is read back, so no difference goes unsaid."""

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

from msgspec import structs, to_builtins

from flopcast.errors import InputError, unknown
from flopcast.explore.search import search
from flopcast.forecast.predict import predict
from flopcast.forecast.result import Result
from flopcast.job.schema import Job
from flopcast.job.validate import checked_job
from flopcast.launch.importing import Configuration
from flopcast.launch.write.common import Planned, planned
from flopcast.launch.write.deepspeed import deepspeed_text
from flopcast.launch.write.engines import sglang_text, vllm_text
from flopcast.launch.write.megatron import megatron_text
from flopcast.launch.write.nanotron import nanotron_text
from flopcast.launch.write.torchtitan import is_toml, torchtitan_text

TRAINING_TARGETS, SERVING_TARGETS = ("megatron", "torchtitan", "deepspeed", "nanotron"), ("vllm", "sglang")
_WRITERS: dict[str, tuple[Callable[[Planned], str], str]] = {
    "megatron": (megatron_text, "megatron.sh"),
    "torchtitan": (torchtitan_text, "recipe.py"),
    "deepspeed": (deepspeed_text, "deepspeed.json"),
    "nanotron": (nanotron_text, "nanotron.yaml"),
    "vllm": (vllm_text, "vllm.sh"),
    "sglang": (sglang_text, "sglang.sh"),
}
WINNERS_TRIED = 8
_FOLLOW = ("stage_layers", "recompute_layers")  # a tool may split the layers by a rule of its own
_CANNOT = ("cannot launch this plan", "does not train in")  # in a forecast's warnings
# Facts of a run that are no setting of any tool.
_CIRCUMSTANCES = {
    "train": "tokens target_len expert_imbalance failures checkpoint_interval_s checkpoint_write_s",
    "serve": """input_len output_len length_spread length_distribution concurrency rate trace requests seed quantized
        poll_steps expert_skew prefix_hit_rate draft_acceptance draft_layers max_ttft_s max_tpot_s limits_on""",
}
_FIGURES = ("step_time_s", "peak_memory_gib", "output_tokens_per_s", "ttft_s", "kv_cache_tokens")
# A field has no effect while this degree is 1.
_IDLE_WITHOUT = {"sequence_parallel": "tp", "tp_overlap": "tp", "cp_style": "cp", "schedule": "pp"}


class Exported(Result, frozen=True, kw_only=True):
    text: str
    file_name: str  # a suggestion
    warnings: list[str]


def export_launch(job: Job | Mapping[str, Any], to: str) -> Exported:
    """The job's plan as the launch configuration of a tool, which also becomes the job's software.

    Raises InputError, with the reason, for a plan that the tool cannot run or that does not fit.
    """
    given = for_tool(job, to)
    result = predict(given)
    if reason := next((each for each in result.warnings if any(words in each for words in _CANNOT)), None):
        raise InputError(f"plan: {reason.partition('; the forecast')[0].rstrip('.')}. Change that, or add --best.")
    (write, file_name), written = _WRITERS[to], planned(result)
    text = write(written) + "\n"
    file_name = "torchtitan.toml" if to == "torchtitan" and is_toml(written) else file_name
    actual = read_back(text, file_name, result.job)
    warnings = [*written.notes.warnings, *_departures(given, result, actual, to)]
    if not actual.fits:
        need = f" ({actual.peak_reserved_gib:,.0f} GiB a GPU)" if given.train else ""
        way_out = "add --best, which searches the plan's fields that the job leaves out"
        raise InputError(f"plan: as {to} would run it, it does not fit in memory{need}; {way_out}.")
    return Exported(text=text, file_name=file_name, warnings=warnings)


def best_for(job: Job | Mapping[str, Any], to: str | None) -> Job:
    """The job with the best plan that fits and that can be written for the tool, if one is named."""
    found = search(for_tool(job, to) if to else job, WINNERS_TRIED)
    if not found.plans:
        raise InputError("plan: none fits in memory and meets the limits; `flopcast search` shows what would help.")
    refusals, trials = [], list[tuple[float, int, Job]]()
    for winner in found.plans if to else ():
        try:
            exported = export_launch(winner.job, str(to))
        except InputError as refusal:
            refusals.append(refusal)
            continue
        if winner.job.serve:
            return cast(Job, winner.job)
        actual = read_back(exported.text, exported.file_name, winner.job)
        trials.append((actual.step_time_s, len(trials), winner.job))
    if refusals and not trials:
        raise refusals[0]
    return min(trials)[-1] if trials else cast(Job, found.plans[0].job)


def for_tool(job: Job | Mapping[str, Any], to: str) -> Job:
    if not isinstance(to, str) or to not in _WRITERS:
        raise unknown("--to", "tool", to, _WRITERS)
    given = checked_job(job)
    targets = SERVING_TARGETS if given.serve else TRAINING_TARGETS
    if given.kernel is not None:
        raise InputError("kernel: a single operation has no launch configuration; export a job that trains or serves.")
    if to not in targets:
        kind = "serves" if given.serve else "trains"
        raise InputError(f"--to: {to} cannot run a job that {kind}; choose from {', '.join(targets)}.")
    return structs.replace(given, software=to, research=None)


def read_back(text: str, name: str, job: Job) -> Any:
    """The forecast for an exported text, given those of the job's fields that it cannot say."""
    plain = to_builtins(job)
    known = {
        f"{part}.{key}": each
        for part in ("system", *_CIRCUMSTANCES, "plan")
        for key, each in plain.get(part, {}).items()
    }
    known |= {"model": plain["model"], "calibration": plain.get("calibration")}
    kept = [f"{part}.{key}" for part, keys in _CIRCUMSTANCES.items() for key in keys.split()]
    facts = {
        field: each for field, each in known.items() if field.startswith(("system.", "calibration")) or field in kept
    }
    try:
        unsaid = Configuration(text, facts | ({"model": plain["model"]} if job.serve else {}), name).read().unsaid
    except InputError:  # it does not describe the network
        unsaid = ["model"]
    facts |= {field: known[field] for field in unsaid if field in known}
    return predict(Configuration(text, facts, name).imported().complete())


def _departures(given: Job, result: Any, actual: Any, tool: str) -> list[str]:
    """Where the tool would run something else: a refusal if the job's plan asks for it, and otherwise a warning."""
    figures = [(getattr(result, name, None) or 0, getattr(actual, name, None) or 0) for name in _FIGURES]
    if all(math.isclose(*pair, rel_tol=1e-9) for pair in figures):
        return []
    wanted, got, changes = to_builtins(result.job), to_builtins(actual.job), []
    for part in ("plan", "train", "serve"):
        for key in dict.fromkeys([*wanted.get(part, ()), *got.get(part, ())]):
            before, after = wanted[part].get(key), got[part].get(key)
            if (before or None) == (after or None) or wanted["plan"].get(_IDLE_WITHOUT.get(key, "")) == 1:
                continue
            if part == "plan" and getattr(given.plan, key) is not None and key not in _FOLLOW:
                way_out = f"use --set plan.{key}={_shown(after)}"
                raise InputError(f"plan.{key}: {tool} cannot run {_shown(before)} in this plan; {way_out}.")
            changes.append(f"{part}.{key} {_shown(after)} (not {_shown(before)})")
    if result.job.train and result.parameters != actual.parameters:
        changes.append(f"{actual.parameters:,} parameters (not {result.parameters:,})")
    before_s, after_s = (f"{each:.3g}" for each in figures[0])
    effect = f": {after_s} s a step, not {before_s}" if before_s != after_s else ""
    return [f"As written, {tool} runs with {', '.join(changes) or 'a slightly different network'}{effect}."]


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else "null" if value is None else str(value).lower()
