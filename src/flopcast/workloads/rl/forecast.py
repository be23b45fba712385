"""The result for one arrangement: its figures, its likely range, and a job that gives it again."""

import math
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from flopcast.base.errors import cannot_launch
from flopcast.base.notes import Notes
from flopcast.base.num import GIB, HOUR_S
from flopcast.job.schema import Job, Rl, System
from flopcast.results.circumstances import Circumstances
from flopcast.results.effects import idle_fields
from flopcast.results.evidence import BINNING, MeasuredRuns, general_error
from flopcast.results.result import keeping
from flopcast.workloads.rl.generation import SETTINGS, Rollouts, in_rl_words
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.rl.step import TRAINING_PHASES, Arrangement
from flopcast.workloads.training.launch import plan_refusals
from flopcast.workloads.training.written_plan import written

GUESSED_MEAN_ERROR = 0.6  # a judgement, from how far the means of measured runs lie from half of their caps
_SHOWN_PLAN = ("dp", "tp", "pp", "cp", "ep", "zero", "recompute")


def prediction_of(arrangement: Arrangement) -> RlPrediction:
    training, generation = arrangement.training, arrangement.generation
    trainer, loop = training.trainer, training.trainer.loop
    notes, job = _notes_of_both_sides(arrangement), _resolved_job(arrangement)
    _note_choices(loop.job, job, notes)
    _warn_of_memory(arrangement, notes)
    notes.warnings += _idle_trainer_fields(arrangement, job)
    result = RlPrediction(
        model_name=loop.model_name,
        gpu_name=loop.cluster.chip.name,
        gpus=loop.cluster.gpus,
        training_gpus=trainer.gpus,
        generation_gpus=arrangement.generation_gpus,
        fits=arrangement.fits,
        memory_is_tight=arrangement.is_tight,
        **(_times(arrangement, arrangement.rollouts, notes) if arrangement.rollouts else {}),
        steps=loop.rl.steps or 1,
        memory_gib={phase: size / GIB for phase, size in arrangement.memory_bytes.items()},
        usable_memory_gib=loop.cluster.chip.process_memory_bytes / GIB,
        host_memory_gib=float(training.host_bytes[0]) / GIB,
        usable_host_memory_gib=trainer.work.machine.cluster.host_memory_bytes / GIB,
        kv_cache_tokens=generation.memory.tokens * generation.degrees.attention_ranks,
        job=job,
        assumed=list(dict.fromkeys(notes.assumed)),
        warnings=list(dict.fromkeys(notes.warnings)),
    )
    return keeping(arrangement.rollouts, result)


def _times(arrangement: Arrangement, rollouts: Rollouts, notes: Notes) -> dict[str, Any]:
    training, step_s, loop = arrangement.training, arrangement.step_s, arrangement.training.trainer.loop
    waiting_s = (1 - rollouts.busy_share) * rollouts.time_s
    generating_s = max(0.0, float(rollouts.replicas_s.mean()) - waiting_s) * arrangement.generation_gpus
    training_s = training.passes_total_s * training.trainer.gpus
    hours, price = step_s * (loop.rl.steps or 1) / HOUR_S, loop.job.system.usd_per_gpu_hour
    error = _error(arrangement, notes)
    slow_error = math.hypot(error, general_error("other_cluster_error"))
    return {
        "step_time_s": step_s,
        "step_time_range_s": (step_s / (1 + error), step_s * (1 + slow_error)),
        "phases_s": arrangement.phases_s,
        "switching_s": sum(arrangement.switching_s.values()),
        "tail_s": rollouts.tail_s,
        "idle_share": 1 - (generating_s + training_s) / (loop.cluster.gpus * step_s),
        "limited_by": _limit(arrangement, rollouts),
        "tokens_per_s": loop.rl.rollouts * loop.mean_tokens / step_s,
        "preemptions": rollouts.preemptions,
        "hours": hours,
        "days": hours / 24,
        "gpu_hours": hours * loop.cluster.gpus,
        "cost_usd": None if price is None else hours * loop.cluster.gpus * price,
    }


def _limit(arrangement: Arrangement, rollouts: Rollouts) -> str:
    """The largest part of the step. Off-policy, the faster side does not count."""
    lag, switching_s = arrangement.training.trainer.loop.lag, arrangement.switching_s
    parts_s = {phase: time_s - switching_s.get(phase, 0.0) for phase, time_s in arrangement.phases_s.items()}
    if lag and arrangement.phases_s["generation"] > arrangement.training_s:
        parts_s |= dict.fromkeys(("rewards", *TRAINING_PHASES), 0.0)
    elif lag:
        parts_s["generation"] = 0.0
    parts_s["switching"] = sum(switching_s.values())
    if (limit := max(parts_s, key=parts_s.__getitem__)) != "generation":
        return limit
    if rollouts.busy_share < 0.5:
        return "tool_calls"
    if rollouts.tail_s > rollouts.time_s / 2:
        return "generation_tail"
    return "kv_cache" if rollouts.preemptions else limit


def _error(arrangement: Arrangement, notes: Notes) -> float:
    """The likely relative error of the step time. It grows with each feature that no measured run has."""
    loop = arrangement.training.trainer.loop
    rl, evidence = loop.rl, loop.framework.evidence
    features = {
        "PPO": rl.algorithm == "ppo",
        f"the {rl.trainer} trainer": True,
        "experts": loop.model.has_experts,
        "separate GPUs": not arrangement.training.colocated,
        "attention DP": arrangement.generation.degrees.attention_dp,
        "LoRA": loop.train.lora_rank,
        "dynamic sampling": loop.generated > rl.rollouts,
        "tool calls": (rl.turns or 1) > 1,
    }
    name, chip, consequence = loop.framework.name, loop.cluster.chip, "the step time has a wider range"
    used = [feature for feature, is_used in features.items() if is_used]
    runs, remarks = MeasuredRuns(name, evidence.features, evidence.architectures, None, evidence.most_gpus), Notes()
    error = runs.widened(evidence.step_time_error, used, chip, consequence, remarks, loop.cluster.gpus)
    notes.assumed += remarks.assumed
    if not evidence.features:
        notes.warn(f"No measured run covers {name}, so {consequence}.")
    elif runs.unmeasured(used) or chip.architecture.name not in evidence.architectures or chip.departure > BINNING:
        notes.warnings += remarks.warnings
    elif remarks.warnings:  # most jobs are larger than verl's measured ones, and a warning on each would not be read
        notes.assume("likely range", "wider", f"{name} was measured on {evidence.most_gpus:,} GPUs")
    return math.hypot(error, GUESSED_MEAN_ERROR) if loop.is_mean_guessed else error


def _resolved_job(arrangement: Arrangement) -> Job:
    training, generation = arrangement.training, arrangement.generation
    trainer, loop, plans = training.trainer, training.trainer.loop, training.layouts.plans
    rl = structs.replace(
        loop.rl,
        colocated=training.colocated,
        generation_gpus=None if training.colocated else arrangement.generation_gpus,
        generation_tp=generation.degrees.tp,
        generation_ep=generation.degrees.ep if loop.model.has_experts else None,
        generation_attention_dp=generation.degrees.attention_dp if loop.model.has_experts else None,
        micro_batch_tokens=int(training.layouts.budgets[0]) or None,
        offload_between_phases=training.offloads,
        **{field: getattr(generation.serve, name) for field, name in SETTINGS.items()},
    )
    plan = written(plans, trainer.work, [int(count) for count in trainer.pipeline(plans).rank_layers])
    train = structs.replace(trainer.setup.train, seq_len=loop.train.seq_len)
    return structs.replace(
        loop.job, rl=rl, train=train, plan=structs.replace(plan, micro_batch=loop.job.plan.micro_batch)
    )


def _notes_of_both_sides(arrangement: Arrangement) -> Notes:
    training, generation = arrangement.training, arrangement.generation
    trainer, generator, notes = training.trainer, training.generator, training.trainer.loop.notes.copy()
    loop, stage_layers = trainer.loop, trainer.loop.job.plan.stage_layers
    notes.assumed += [note for note in trainer.setup.notes.assumed if not note.startswith("system.")]
    notes.warnings += [*trainer.setup.notes.warnings, *map(in_rl_words, generator.notes.warnings)]
    if reasons := plan_refusals(trainer.work, training.layouts.plans, stage_layers):
        notes.warn(cannot_launch(loop.framework.name, *reasons))
    if reason := generator.service.unlaunchable(generation.degrees, generation.serve):
        notes.warn(cannot_launch(str(loop.rl.engine), reason))
    if loop.rl.micro_batch_tokens and loop.rl.micro_batch_tokens < loop.longest_tokens:
        notes.warn(f"rl.micro_batch_tokens cannot hold the longest sequence, and is taken as {loop.longest_tokens:,}.")
    if any(note.startswith("calibration:") for note in (*notes.assumed, *generator.notes.assumed)):
        notes.warnings = [warning for warning in notes.warnings if not warning.startswith("The calibration has no")]
    return notes


def _note_choices(asked: Job, resolved: Job, notes: Notes) -> None:
    for section, names in (("rl", Rl.__struct_fields__), ("plan", _SHOWN_PLAN)):
        for name in names:
            given, chosen = (getattr(getattr(job, section), name) for job in (asked, resolved))
            if given is None and chosen is not None:
                notes.assume(f"{section}.{name}", chosen)


def _idle_trainer_fields(arrangement: Arrangement, resolved: Job) -> Iterator[str]:
    """The fields of `train` and `plan` that have no effect, as a training job would report them."""
    setup, loop = arrangement.training.trainer.setup, arrangement.training.trainer.loop
    filled = dict.fromkeys((*loop.backend.train, *loop.backend.moe_train))  # a resolved job has these under any plan
    train, plan = structs.replace(loop.train, **filled), structs.replace(loop.job.plan, zero=None, cp_style=None)
    asked = Job(system=System(gpu=resolved.system.gpu), train=train, plan=plan)
    fields = idle_fields(Circumstances(asked, structs.replace(setup.job, plan=resolved.plan), is_searched=False))
    return (warning for warning in fields if warning.startswith(("train.", "plan.")))


def _warn_of_memory(arrangement: Arrangement, notes: Notes) -> None:
    training, loop = arrangement.training, arrangement.training.trainer.loop
    if training.colocated and (share := float(training.engine_share[0])) < (given := training.utilizations[0]):
        way_out = "lower it" if training.offloads else "lower it, or set rl.offload_between_phases"
        room = f"the trainer leaves the engine {max(0.0, share):.0%} of each GPU"
        notes.warn(f"rl.gpu_memory_utilization is {given:g}, but {room}; {way_out}.")
    if loop.job.system.headroom_gib is None:
        notes.warnings += filter(None, (arrangement.fit.warning(), arrangement.generation.memory.fit.warning()))
