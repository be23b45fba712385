"""From a job to a launch configuration. What is written is read back, so no difference goes unsaid."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

from msgspec import structs, to_builtins

from flopcast.base.errors import InputError, cannot_launch, unknown
from flopcast.base.notes import Notes
from flopcast.interop.launch.finetuning import FINETUNERS
from flopcast.interop.launch.importing import Configuration
from flopcast.interop.launch.write.common import Planned, planned, refusal
from flopcast.interop.launch.write.deepspeed import deepspeed_text
from flopcast.interop.launch.write.engines import sglang_text, vllm_text
from flopcast.interop.launch.write.finetuning import finetuning_text
from flopcast.interop.launch.write.megatron import megatron_text
from flopcast.interop.launch.write.nanotron import nanotron_text
from flopcast.interop.launch.write.pools import pools_text
from flopcast.interop.launch.write.torchtitan import is_toml, torchtitan_text
from flopcast.job.schema import Job
from flopcast.job.validate import checked_job
from flopcast.results.effects import has_no_effect
from flopcast.results.result import Result
from flopcast.software.engine import ENGINES
from flopcast.software.loader import Source
from flopcast.software.stacks import STACKS
from flopcast.studies.best import judged
from flopcast.workloads.dispatch import predict, search
from flopcast.workloads.serving.search.cheapest import keeps_margin
from flopcast.workloads.training.evaluation import TrainingEvaluation
from flopcast.workloads.training.launch import obstacles, plan_refusals
from flopcast.workloads.training.resolve import set_up
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.best import fastest_plan, gpus_of
from flopcast.workloads.training.workload import Workload

TRAINING_TARGETS = ("megatron", "torchtitan", "deepspeed", "nanotron", *FINETUNERS)
SERVING_TARGETS = ("vllm", "sglang")
_WRITERS: dict[str, tuple[Callable[[Planned], str], str]] = {
    "megatron": (megatron_text, "megatron.sh"),
    "torchtitan": (torchtitan_text, "recipe.py"),
    "deepspeed": (deepspeed_text, "deepspeed.json"),
    "nanotron": (nanotron_text, "nanotron.yaml"),
    "vllm": (vllm_text, "vllm.sh"),
    "sglang": (sglang_text, "sglang.sh"),
    **{tool: (partial(finetuning_text, tool), f"{tool}.sh") for tool in ("transformers", "swift")},
    **{tool: (partial(finetuning_text, tool), f"{tool}.yaml") for tool in ("trl", "llamafactory", "axolotl")},
}
_TOOL_MAY_CHANGE = ("stage_layers", "recompute_layers")  # a tool may split the layers by a rule of its own
# Facts of a run that are no setting of any tool.
_CIRCUMSTANCES = {
    "train": """tokens target_len text_len images image_size audio_s frozen_towers expert_imbalance failures
        checkpoint_interval_s checkpoint_write_s examples lengths teacher""",
    "serve": """input_len output_len length_spread length_distribution concurrency rate trace requests seed quantized
        expert_skew prefix_hit_rate draft_acceptance draft_layers max_ttft_s max_tpot_s limits_on
        spare_capacity images image_size audio_s shared_prefix_len prefix_groups turns think_time_s routing""",
}
_OF_THE_DATA = "epochs steps packing padding pad_to_multiple_of group_by_length"  # only the Trainer's tools set these
_FIGURES = ("step_time_s", "peak_memory_gib", "output_tokens_per_s", "ttft_s", "kv_cache_tokens")


class Exported(Result, frozen=True, kw_only=True):
    text: str
    file_name: str  # a suggestion
    warnings: list[str]


def export_launch(job: Job | Mapping[str, Any], to: str) -> Exported:
    """The job's plan as the launch configuration of a tool, which also becomes the job's software.

    Raises InputError, with the reason, for a plan that the tool cannot run or that does not fit.
    """
    given = for_tool(job, to)
    return export_or_advise(
        checked_job(job), to, lambda: search(given).plans[0].job if given.serve else fastest_plan(given).job
    )


def export_or_advise(job: Job, to: str, best: Callable[[], Job]) -> Exported:
    """A refusal advises --best only if the job that `best` gives can be exported."""
    named, job = job.software, for_tool(job, to)
    result = predict(job)
    if isinstance(result, Prediction):
        _refuse_obstacles(TrainingEvaluation(result).work)
    try:
        exported = _exported(job, result, to)
    except InputError as error:
        advice = " With the fields that are fixed, --best finds no plan either; `flopcast search` says why."
        with suppress(InputError, IndexError):
            _exported(winner := best(), predict(winner), to)
            advice = " Add --best for a plan that works."
        raise InputError(f"{error}{advice}") from None
    return structs.replace(exported, warnings=[*_release_warnings(named, job, to), *exported.warnings])


def _release_warnings(named: Source | None, job: Job, to: str) -> list[str]:
    """Only torchtitan has a writer for each release."""
    profiles = ENGINES if job.serve else STACKS
    if named is None or to == "torchtitan":
        return []
    base = profiles.own_facts({"base": named} if isinstance(named, str) else named).get("base") or ""
    name, _, release = base.partition("@")
    if name.startswith(f"{to}-") and named != job.software:
        return [f"This is written and checked for the newest {to}, with its defaults, and not for {name}."]
    if name.startswith(f"{to}-") or (name == to and release and profiles.nearest(name, release) != name):
        return [f"This has the settings of {base}, in the flags of the newest {to}; check that yours has them."]
    return []


def best_for(job: Job | Mapping[str, Any], to: str | None) -> Job:
    """The job with the plan that `search` names, under the tool if one is given."""
    if to and (job := for_tool(job, to)).train:
        gpus = job.system.gpus or (gpus_of(job, Notes()) if job.plan.dp else 1)
        _refuse_obstacles(set_up(job, gpus, Notes()).work)
    return winner_of(search(job))


def winner_of(found: Any) -> Job:
    if not found.plans:
        raise InputError("plan: none fits in memory and meets the limits; `flopcast search` shows what would help.")
    return cast(Job, found.plans[0].job)


def _refuse_obstacles(work: Workload) -> None:
    """An obstacle stops every plan of a training job. The engines' writers check for their own."""
    for field, why in obstacles(work):
        raise refusal(work.machine.stack.name, field, why)


def _exported(given: Job, result: Any, to: str) -> Exported:
    (write, file_name), written = _WRITERS[to], planned(result)
    if given.train and (reasons := plan_refusals(written.work, written.evaluation.plan, written.plan.stage_layers)):
        raise InputError(f"plan: {cannot_launch(to, *reasons)}")
    text = (pools_text(written, to, write) if given.serve and written.plan.prefill else write(written)) + "\n"
    file_name = "torchtitan.toml" if to == "torchtitan" and is_toml(written) else file_name
    actual = read_back(text, file_name, result.job)
    warnings = [*written.notes.warnings, *_departures(given, result, actual, to)]
    if not actual.fits:
        need = f" ({actual.peak_reserved_gib:,.0f} GiB a GPU)" if given.train else ""
        raise InputError(f"plan: as {to} would run it, it does not fit in memory{need}.")
    if given.train and actual.memory_is_tight:
        warnings.append("Memory is tight: the plan fits by less than the forecast's error, and may run out.")
    warnings += _load_warnings(result) if given.serve else []
    return Exported(text=text, file_name=file_name, warnings=warnings)


def _load_warnings(result: Any) -> list[str]:
    if miss := judged(result).reason:
        return [f"This deployment cannot carry the job's load. {miss} A search sizes a fleet that can."]
    serve, system = result.job.serve, result.job.system
    has_demands = serve.rate or serve.trace or serve.max_ttft_s or serve.max_tpot_s
    any_memory = structs.replace(system, headroom_gib=system.headroom_gib or 0)  # the writer warns of that margin
    if has_demands and not keeps_margin(structs.replace(result.job, system=any_memory)):
        return ["This deployment is tight: a little more load, or another seed, may overload it or miss a limit."]
    return []


def for_tool(job: Job | Mapping[str, Any], to: str) -> Job:
    given = checked_job(job)
    if given.rl is not None:
        way_out = "run `flopcast search` on your own file of verl, NeMo-RL or TRL, for the settings to change in it"
        raise InputError(f"rl: no launch file is written for an RL job; {way_out}.")
    if not isinstance(to, str) or to not in _WRITERS:
        raise unknown("--to", "tool", to, _WRITERS)
    targets = SERVING_TARGETS if given.serve else TRAINING_TARGETS
    if given.kernel is not None:
        raise InputError("kernel: a single operation has no launch configuration; export a job that trains or serves.")
    if to not in targets:
        kind = "serves" if given.serve else "trains"
        raise InputError(f"--to: {to} cannot run a job that {kind}; choose from {', '.join(targets)}.")
    if to == "sglang" and given.serve and given.serve.gpu_memory_utilization == 1 and not is_for(given, to):
        # That is vLLM's default. SGLang's fraction leaves out the working memory, which would get no room.
        given = structs.replace(given, serve=structs.replace(given.serve, gpu_memory_utilization=None))
    return structs.replace(given, software=given.software if is_for(given, to) else _stack_of(to), research=None)


def _stack_of(tool: str) -> str:
    return "transformers" if tool in FINETUNERS else tool


def is_for(job: Job, to: str) -> bool:
    """Whether the job's software is the tool, or a profile that is based on it."""
    if job.software is None:
        return False
    profile, software = (ENGINES if job.serve else STACKS).resolve(job.software)
    is_dated = isinstance(software, str) and software.startswith(f"{to}-")  # its rules are not the writer's
    return profile.launch.tool == _stack_of(to) and not is_dated


def read_back(text: str, name: str, job: Job) -> Any:
    """The forecast for an exported text, given those of the job's fields that it cannot say."""
    plain = to_builtins(job)
    known = {
        f"{part}.{key}": value
        for part in ("system", *_CIRCUMSTANCES, "plan")
        for key, value in plain.get(part, {}).items()
    }
    known |= {"model": plain["model"], "calibration": plain.get("calibration")}
    kept = [f"{part}.{key}" for part, keys in _CIRCUMSTANCES.items() for key in keys.split()]
    kept += [] if name.partition(".")[0] in FINETUNERS else [f"train.{key}" for key in _OF_THE_DATA.split()]
    facts = {
        field: value for field, value in known.items() if field.startswith(("system.", "calibration")) or field in kept
    }
    if job.serve:  # the command's share of memory leaves it free already
        facts.pop("system.headroom_gib", None)
    pool = known.get("plan.prefill", {})
    facts |= {f"plan.prefill.{key}": pool[key] for key in ("dp", "gpu", "usd_per_gpu_hour") if key in pool}
    facts |= {"software": plain["software"]} if isinstance(plain["software"], dict) or "@" in plain["software"] else {}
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
            if (before or None) == (after or None) or has_no_effect(f"{part}.{key}", result.job):
                continue
            if part == "plan" and getattr(given.plan, key) is not None and key not in _TOOL_MAY_CHANGE:
                way_out = f"use --set plan.{key}={_shown(after)}"
                raise InputError(f"plan.{key}: {tool} cannot run {_shown(before)} in this plan; {way_out}.")
            changes.append(f"{part}.{key} {_shown(after)} (not {_shown(before)})")
    if result.job.train and result.parameters != actual.parameters:
        changes.append(f"{actual.parameters:,} parameters (not {result.parameters:,})")
    before_s, after_s = (f"{time_s:.3g}" for time_s in figures[0])
    effect = f": {after_s} s a step, not {before_s}" if before_s != after_s else ""
    return [f"As written, {tool} runs with {', '.join(changes) or 'a slightly different network'}{effect}."]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "null" if value is None else str(value).lower()
