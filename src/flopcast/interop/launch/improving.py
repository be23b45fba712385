"""A search that starts from a launch configuration, and ends in the settings to change.

Each winner's settings are applied to the file's options, which are then read again. So every plan that is shown is
what the changed file would run.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import structs, to_builtins

from flopcast.base.errors import InputError
from flopcast.interop.job_files import LaunchJob
from flopcast.interop.launch.changes import CONNECTIONS, COPIES, SettingChange, changes_between, has_foreign_pattern
from flopcast.interop.launch.commands import RL_TOOLS
from flopcast.interop.launch.finetuning import FINETUNERS
from flopcast.interop.launch.importing import Configuration, Imported
from flopcast.interop.launch.options import key_of
from flopcast.interop.launch.rl_search import ImprovedRl, improve_rl
from flopcast.job.edit import edited, with_fields
from flopcast.job.schema import Top
from flopcast.job.validate import checked_value
from flopcast.workloads.dispatch import search
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.cheapest import FleetResult, keeps_margin
from flopcast.workloads.serving.search.sizes import order_of
from flopcast.workloads.training.evaluation import TrainingEvaluation
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.best import SearchResult, with_near_ties
from flopcast.workloads.training.search.fixes import Fix, cost_rank, costs_of
from flopcast.workloads.training.search.race import Preference
from flopcast.workloads.training.trainer import QUANTISED, has_adapter_units

LEAST_TRIED = 8  # a file may not be able to express the winner fully, and a runner-up may then be faster
_OF_THE_MACHINE = ("system.gpu", "system.usd_per_gpu_hour", "system.host_memory_gb")
WORTH_A_CHANGE = 1.02  # times the speed; in serving, a smaller gain can cost much TTFT
_BEYOND_A_COMMAND = ("serve.other_gpus", "serve.other_weights", "serve.other_kv_caches", "serve.disaggregated")
_BATCH_LIMITS = ("serve.max_batch_tokens", "serve.max_batch_size", "serve.poll_steps")


class FileFix(Fix, frozen=True, kw_only=True):
    changes: list[SettingChange]


class ImprovedSearch(SearchResult, frozen=True, kw_only=True):
    present: Prediction
    speedup: float | None = None  # of the best plan over the present one, if both fit
    changes: list[SettingChange]


class ImprovedFleet(FleetResult, frozen=True, kw_only=True):
    present: ServingPrediction
    speedup: float | None = None  # in tokens a second for each GPU
    changes: list[SettingChange]


def improve_launch(
    text: str, fields: Mapping[str, Any] | None = None, top: int = 5, *, name: str = "", folder: Path | None = None
) -> ImprovedSearch | ImprovedFleet | ImprovedRl:
    """A search from a launch configuration, with its `present` plan, the `speedup` and the `changes` to make.

    The other arguments are those of `import_launch`.
    """
    return improve(Configuration(text, fields or {}, name, folder), top)


def improve(file: Configuration, top: Any = 5) -> ImprovedSearch | ImprovedFleet | ImprovedRl:
    """Plan fields among the user's are fixed in the search, unless they are facts that the file cannot say."""
    top = checked_value(top, Top, "top")
    if file.tool in RL_TOOLS:
        return improve_rl(file, top)
    if (draft := file.read()).prefill_flags:
        raise InputError(
            "the script starts two pools; `flopcast import` gives their job, which a search can start from."
        )
    if choice := next((name for name in _BEYOND_A_COMMAND if file.fields.get(name)), None):
        raise InputError(f"{choice}: a file's search keeps its GPU, formats and one pool; use `flopcast serve MODEL`.")
    unsaid = draft.unsaid
    facts = {name: each for name, each in file.fields.items() if not name.startswith("plan.")}
    fixed = {name: each for name, each in file.fields.items() if name not in facts and name not in unsaid}
    imported = file.imported(fields={name: each for name, each in file.fields.items() if name not in fixed})
    present = imported.forecast()
    stages = ("pp", "virtual_stages", "stage_layers") if has_foreign_pattern(file, present) else ()
    kept = {f"plan.{name}": getattr(present.job.plan, name) for name in stages}
    found = _searched(file, imported, kept | fixed, max(top, LEAST_TRIED))
    trials = [(present, list[SettingChange]())] if not fixed and _holds(present, found) else []
    for winner in (*found.plans, *_under_fsdp2(file, imported, found, kept | fixed)):
        with suppress(InputError):
            changes = changes_between(file, present, winner)
            own = facts | ({"system.gpus": winner.gpus} if present.job.serve else {})
            result = file.imported(
                {each.setting: each.best for each in changes if each.setting not in (COPIES, CONNECTIONS)}, own
            ).forecast()
            if all(result.job != other.job for other, _ in trials) and _holds(result, found, winner):
                trials.append((result, changes))
    trials.sort(key=lambda trial: (_is_a_step_back(trial[0], present), _rank(*trial)))
    if found.plans and not trials:
        raise InputError("plan: the file cannot say any of the plans that fit; search the job from `flopcast import`.")
    best, changes = trials[0] if trials else (None, [])
    speedup = _speed(best) / _speed(present) if best and present.fits else None
    plans = [each for each, _ in trials[:top]]
    more: dict[str, Any] = {
        "plans": plans if present.job.serve else with_near_ties(plans),
        "present": present,
        "changes": changes,
    }
    if trials:
        more |= {"closest": None, "fixes": None}
    elif found.closest:
        more["closest"] = imported.with_notes(found.closest)
    if not trials and file.tool in FINETUNERS:
        more["fixes"] = _in_the_file(file, present, found.fixes or [], facts)
    if present.job.serve and best:
        more |= {"unmet": None} | ({} if found.plans and _is_alike(best, found.plans[0]) else {"margin": None})
    record = ImprovedFleet if present.job.serve else ImprovedSearch
    more["speedup"] = speedup
    return record(**structs.asdict(found) | more)


def _in_the_file(file: Configuration, present: Prediction, fixes: list[Fix], facts: Mapping[str, Any]) -> list[FileFix]:
    """The fixes that the file can say, each as the changed file would run, cheapest first."""
    results: list[tuple[Fix, Prediction, list[SettingChange]]] = []
    for fix in fixes:
        before, after = (to_builtins(result.job) for result in (present, fix))
        moved = {
            f"{part}.{name}": after[part].get(name)
            for part in ("system", "train")
            for name in before[part] | after[part]
            if before[part].get(name) != after[part].get(name)
        }
        # What the user gave, and the machine, are no settings of the file.
        own = {name: value for name, value in moved.items() if name in facts or name in _OF_THE_MACHINE}
        with suppress(InputError):
            changes = changes_between(file, present, fix)
            changed = file.with_fields({**facts, "system.gpus": fix.job.system.gpus, **own})
            result = changed.imported({change.setting: change.best for change in changes}).forecast()
            if result.fits and all(result.job != other.job for _, other, _ in results):
                results.append((fix, result, changes))
    results.sort(key=lambda each: cost_rank(each[1], present))
    priced = []
    for fix, result, changes in results:
        as_run: dict[str, Any] = structs.asdict(fix) | structs.asdict(result) | costs_of(result, results[0][1])
        priced.append(FileFix(**as_run, changes=changes))
    return priced


def kept_plan(imported: Imported) -> dict[str, Any]:
    """The fields of the plan that no change to the file could move, since they need other code for the model."""
    kind, fields = imported.format.partition("-")[0], list[str]()
    if kind in ("deepspeed", "accelerate", *FINETUNERS):
        fields = ["tp", "pp", "cp", "ep"]
    elif (kind, imported.job["software"]) == ("megatron", "deepspeed"):
        fields = ["zero", "dp_overlap", "cp"]
    return {name: imported.job["plan"].get(name, 1) for name in fields}


def _searched(file: Configuration, imported: Imported, fixed: Mapping[str, Any], top: int) -> Any:
    job = {name: part for name, part in imported.job.items() if name != "plan"}
    if serve := job.get("serve"):
        if not any(serve.get(name) for name in ("concurrency", "rate", "trace")):
            way_out = "give --concurrency N, --rate N or a --trace"
            raise InputError(f"serve.concurrency: missing; deployments are compared under a load, so {way_out}.")
        # A rate may need fewer GPUs or more. Clients are served by the same ones.
        keeps_gpus = serve.get("concurrency") or "system.gpus" in file.fields
        freed = [*_BATCH_LIMITS, *([] if keeps_gpus else ["system.gpus"])]
        stated = [key_of(name) for name, each in file.values.items() if each is not None]
        if file.tool == "sglang" and not any(name.startswith("mem_f") for name in stated):
            freed.append("serve.gpu_memory_utilization")  # its default fraction follows the batch limits
        one_pool = {"serve.disaggregated": False, **fixed}
        return search(with_fields(job, {name: None for name in freed if name not in file.fields} | one_pool), top)
    fields, offloads = _opening_fields(file, imported), _offloads(imported)
    found = search(with_fields(job, {**fields, **fixed}), top)
    return search(with_fields(job, {**fields, **offloads, **fixed}), top) if offloads and not found.plans else found


def _under_fsdp2(file: Configuration, imported: Imported, found: Any, fixed: Mapping[str, Any]) -> list[Any]:
    """Further plans for a fine-tune whose winner waits for FSDP1 to gather each LoRA matrix."""
    is_open = file.tool in FINETUNERS and "train.sharding_library" not in file.fields
    if not (is_open and found.plans and has_adapter_units(found.plans[0].job)):
        return []
    if file.tool == "axolotl" and file.values.get("rl") and found.plans[0].job.train.frozen_dtype in QUANTISED:
        return []  # it refuses that under FSDP2
    plans = _searched(file, imported, {**fixed, "train.sharding_library": "fsdp2"}, LEAST_TRIED).plans
    return [plan for plan in plans if plan.step_time_s * WORTH_A_CHANGE < found.plans[0].step_time_s]


def with_open_plan(file: Configuration) -> LaunchJob:
    """The file's job for a study that searches. Of a training plan, only what the user gave or cannot change stays."""
    job, imported = LaunchJob(file), file.imported()
    if "train" in job and "rl" not in job:
        fixed = {name: each for name, each in file.fields.items() if name.startswith("plan.")}
        job.update(with_fields(job, {"plan": {}, **_opening_fields(file, imported), **_offloads(imported), **fixed}))
        job.assumed = ["layout: searched anew (`flopcast import` gives a job that keeps the file's)", *job.assumed]
    return job


def _opening_fields(file: Configuration, imported: Imported) -> dict[str, Any]:
    """The fields that confine a search for training to what a change to the file can say."""
    software = imported.job["software"]
    fields = {f"plan.{name}": each for name, each in kept_plan(imported).items()}
    fields |= {f"software.launch.{name}": each for name, each in _file_launch(file.tool, software).items()}
    if (file.tool, software) == ("megatron", "megatron"):  # flags that cost the user nothing to change
        freed = ["train.moe_dispatch", *([] if imported.job["train"].get("cuda_graphs") else ["train.cuda_graphs"])]
        fields |= {name: None for name in freed if name not in file.fields}
    return fields


def _offloads(imported: Imported) -> dict[str, Any]:
    plan = imported.job["plan"]
    return {f"plan.{name}": plan[name] for name in ("offload", "offload_activations") if name in plan}


def _speed(result: Any) -> float:
    return float((result.tokens_per_s_per_gpu or 0) if result.job.serve else result.tokens_per_s)


def _holds(result: Any, found: Any, winner: Any = None) -> bool:
    """It fits and, in serving, meets the job's limits with the margin that the search's own plans have."""
    if not result.fits or result.job.serve is None or (winner and _is_alike(result, winner)):
        return bool(result.fits)
    is_tight = found.margin and not found.margin.is_kept
    no_margin = {"serve.spare_capacity": 0, "system.headroom_gib": result.job.system.headroom_gib or 0}
    return keeps_margin(edited(result.job, no_margin) if is_tight else result.job)


def _is_alike(one: ServingPrediction, other: ServingPrediction) -> bool:
    return (one.gpus, one.ttft_s, one.tpot_s) == (other.gpus, other.ttft_s, other.tpot_s)


def _is_a_step_back(result: Any, present: Any) -> bool:
    """The file's plan is the user's own, so a doubt about its features is no reason to advise a slower one."""
    return bool(present.job.train and present.is_safe and result.step_time_s > present.step_time_s)


def _rank(result: Any, changes: list[SettingChange]) -> tuple[float, ...]:
    """As a search ranks: plans that keep the memory margin first, and near-ties to the simpler plan."""
    if result.job.serve:
        cost, *others = order_of(result)
        cost *= WORTH_A_CHANGE if changes and result.job.serve.concurrency else 1.0
        return cost, bool(changes), *others  # a fleet that is no cheaper is not worth a change
    evaluation = TrainingEvaluation(result)
    handicap = Preference(evaluation.setup).handicap(evaluation.plan)
    return not result.is_safe, result.step_time_s * float(handicap[0])


def _file_launch(kind: str, software: str) -> dict[str, Any]:
    """Keys of a profile's `launch` table that differ for such a file."""
    if kind == "nemo":
        return {"zero": [0, 1], "cp_styles": ["ring"], "uneven_stages": False, "ep_overlap_schedules": []}
    # Megatron-DeepSpeed brings a model of its own, which has tp and pp.
    return {"runs_stock_models": False} if (kind, software) == ("megatron", "deepspeed") else {}
