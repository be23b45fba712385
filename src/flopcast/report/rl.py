"""RL forecasts and searches, for people."""

from collections.abc import Iterator, Sequence

from flopcast.base.num import HOUR_S
from flopcast.job.schema import Rl
from flopcast.report.text import (
    assumed_text,
    counted,
    detail,
    duration,
    figure,
    joined,
    keyed_table,
    listing,
    long_duration,
    paragraph,
    short,
    software_name,
    stacked,
    table,
)
from flopcast.workloads.rl.result import PHASES, RlChange, RlPrediction, RlSearchResult

# What would shrink the largest part of a step.
_ADVICE = {
    "weight_sync": "a faster network would shrink it, and more rollouts a step its share",
    "generation": "more GPUs or shorter responses would shrink it",
    "generation_tail": "most of it waits for the longest tenth of the responses; a cap or more lag would shrink it",
    "kv_cache": "the KV cache is full, so rollouts are preempted; more GPUs or an fp8 cache would shrink it",
    "tool_calls": "for most of it every rollout waits for a tool; more lag would fill that time",
    "rewards": "a faster reward or more lag would hide it",
    "switching": "it is sleeping and offloading; more rollouts a step would shrink its share",
}
_OF_A_PASS = "more training GPUs would shrink it"
_BAR_WIDTH, _NOTABLE_GAIN = 28, 1.05


def rl_text(result: RlPrediction) -> str:
    return joined(_heading(result), _answer(result, "Plan"), _phases(result), assumed_text(result.assumed))


def rl_search_text(found: RlSearchResult, of_file: str = "") -> str:
    """`of_file` compares the winner with a launch configuration's own arrangement."""
    if closest := found.closest:
        verdict = paragraph(f"No arrangement fits in memory ({found.layouts:,} tried).")
        fixes = _changes("Changes that fit, cheapest first", found.fixes or [])
        lead = _heading(closest), verdict, fixes or "Nor does a nearby job; try a larger GPU.", of_file
        return joined(*lead, _answer(closest, "Closest"), assumed_text(closest.assumed))
    best, counts = found.plans[0], f"Best of {found.layouts:,} arrangements (searched in {found.seconds:.1f} s)"
    ranking = f"{counts}\n{keyed_table(ranking_rows(found.plans), 'GPUs', 'trainer')}"
    title, gains = "What would gain; a cap, lag and fp8 also change what the run learns", found.gains or []
    notable = [] if of_file else [gain for gain in gains if (gain.speedup or 0) >= _NOTABLE_GAIN][:2]
    advice = detail(_changes(title, gains), _changes(title, notable))
    sections = _answer(best, "Winner"), of_file, detail(ranking) if of_file else ranking, detail(_phases(best)), advice
    return joined(_heading(best), *sections, assumed_text(best.assumed))


def _rl(result: RlPrediction) -> Rl:
    assert result.job.rl
    return result.job.rl


def heading_lines(result: RlPrediction) -> tuple[str, str]:
    rl = _rl(result)
    what = f"{str(rl.algorithm).upper()} of {result.model_name} on {result.gpus:,} x {result.gpu_name}"
    lengths = f"prompts of {rl.prompt_len:,} tokens, responses of {rl.response_len:,}, up to {rl.longest_response:,}"
    return f"{what}, with {software_name(result.job.software)}", f"{counted(rl.rollouts, 'rollout')} a step; {lengths}"


def _heading(result: RlPrediction) -> str:
    return "\n".join(map(paragraph, heading_lines(result)))


def _split(result: RlPrediction) -> str:
    return "colocated" if _rl(result).colocated else f"{result.generation_gpus} gen + {result.training_gpus}"


def _trainer_degrees(result: RlPrediction) -> str:
    degrees = ((axis, getattr(result.job.plan, axis) or 1) for axis in ("dp", "tp", "pp", "cp", "ep"))
    return " ".join(f"{axis}{degree}" for axis, degree in degrees if degree > 1 or axis == "dp")


def ranking_rows(results: Sequence[RlPrediction]) -> list[dict[str, str]]:
    return [
        {"#": str(rank), "GPUs": _split(result), "gen tp": str(_rl(result).generation_tp)}
        | {"trainer": _trainer_degrees(result), "gen s": figure((result.phases_s or {})["generation"])}
        | {"step s": figure(result.step_time_s or 0), "idle": f"{result.idle_share:.0%}"}
        | {"hours": figure(result.hours or 0), "USD": "" if result.cost_usd is None else short(result.cost_usd)}
        for rank, result in enumerate(results, 1)
    ]


def arrangement_parts(result: RlPrediction) -> dict[str, list[str]]:
    """The split of the GPUs, the engine's layout and the trainer's."""
    rl, plan, lag = _rl(result), result.job.plan, _rl(result).steps_off_policy
    apart = f"{counted(result.generation_gpus, 'GPU')} for generation and {result.training_gpus:,} for training"
    split = ["colocated" if rl.colocated else apart, f"{counted(lag, 'step')} off-policy" if lag else "on-policy"]
    if rl.offload_between_phases:
        split.append("the trainer offloads between phases")
    replicas = counted(result.generation_gpus // (rl.generation_tp or 1), "replica")
    engine = [f"{rl.engine} in {replicas} of tp {rl.generation_tp}", str(rl.generation_weights)]
    if (rl.generation_ep or 1) > 1:
        engine[0] += f" and ep {rl.generation_ep}" + (", with attention DP" if rl.generation_attention_dp else "")
    engine += [f"{rl.gpu_memory_utilization:.0%} of each GPU", f"{short(result.kv_cache_tokens)} KV tokens"]
    batches = counted(plan.micro_batch, "sequence") if plan.micro_batch else f"{rl.micro_batch_tokens:,} tokens"
    trainer = [f"{rl.trainer} with {_trainer_degrees(result)}", f"zero {plan.zero}", f"recompute {plan.recompute}"]
    if rl.algorithm == "ppo":
        trainer.append("a padded critic" if rl.padded_critic else "a critic without padding")
    return {"GPUs": split, "Engine": engine, "Trainer": [*trainer, f"micro-batches of {batches}"]}


def _answer(result: RlPrediction, title: str) -> str:
    parts = arrangement_parts(result).items()
    lines = [listing(items, ", ", title if label == "GPUs" else label, 9) for label, items in parts]
    memory = detail(*(paragraph(text, "Memory", 9) for text in (memory_text(result), _fullest_text(result))))
    limit = paragraph(limit_text(result), "Limit", 9) if result.fits else ""
    return stacked(*lines, *_time_lines(result), memory, limit)


def _time_lines(result: RlPrediction) -> Iterator[str]:
    if not result.fits or result.step_time_s is None or result.step_time_range_s is None:
        return
    low_s, high_s = result.step_time_range_s
    speed = [f"{figure(result.step_time_s)} s (likely {figure(low_s)} to {figure(high_s)})"]
    speed += [f"{short(result.tokens_per_s or 0)} tokens/s", f"GPUs idle for {result.idle_share:.0%}"]
    yield listing(speed, ", ", "Step", 9)
    run = [f"{counted(result.steps, 'step')} in {long_duration((result.hours or 0) * HOUR_S)}"]
    run.append(f"{short(result.gpu_hours or 0)} GPU-hours")
    if result.cost_usd is not None:
        run.append(f"${short(result.cost_usd)} at ${result.job.system.usd_per_gpu_hour:.2f} a GPU-hour")
    yield listing(run, ", ", "Run", 9)


def _fullest_text(result: RlPrediction) -> str:
    """The fullest phase alone, unless memory is short."""
    if not result.is_safe:
        return memory_text(result)
    phase, gib = max(result.memory_gib.items(), key=lambda each: each[1])
    return f"fits: needs {gib:,.1f} of {result.usable_memory_gib:,.1f} GiB a GPU, most for {PHASES[phase]}"


def memory_text(result: RlPrediction) -> str:
    verdict = "TIGHT" if result.memory_is_tight else "fits" if result.fits else "DOES NOT FIT"
    needs = ", ".join(f"{PHASES[phase]} {gib:,.1f}" for phase, gib in result.memory_gib.items())
    host = f"the host needs {result.host_memory_gib:,.0f} of {result.usable_host_memory_gib:,.0f} GiB a node"
    return f"{verdict}: {needs} of {result.usable_memory_gib:,.1f} GiB a GPU; {host}"


def limit_text(result: RlPrediction) -> str:
    if not ((limit := result.limited_by) and result.phases_s and result.step_time_s):
        return ""
    phase = limit if limit in PHASES else "generation"
    name, time_s = (limit, result.switching_s) if limit == "switching" else (PHASES[phase], result.phases_s[phase])
    return f"{name} ({(time_s or 0) / result.step_time_s:.0%}): {_ADVICE.get(limit, _OF_A_PASS)}"


def phases_note(result: RlPrediction) -> str:
    note = f"The longest tenth of the responses runs alone for {duration(result.tail_s or 0)}."
    note += (
        f" The phases include {duration(result.switching_s)} of sleeping and offloading." if result.switching_s else ""
    )
    return note + (" Generation runs beside the trainer's phases." if _rl(result).steps_off_policy else "")


def _phases(result: RlPrediction) -> str:
    if not (result.fits and result.phases_s and result.step_time_s):
        return ""
    shares = {phase: time_s / result.step_time_s for phase, time_s in result.phases_s.items() if time_s}
    rows = [
        [PHASES[phase], f"{result.phases_s[phase]:,.1f} s", f"{share:.0%}", "#" * round(_BAR_WIDTH * share)]
        for phase, share in shares.items()
    ]
    return f"Where a step goes\n{table(rows, '<>><')}\n{paragraph(phases_note(result), indent=2)}"


def change_figures(change: RlChange) -> list[str]:
    figures = [] if change.speedup is None else [f"{change.speedup:.2f}x as fast"]
    figures += [f"{figure(change.step_time_s or 0)} s a step", _split(change)]
    return figures + ([] if change.cost_usd is None else [f"${short(change.cost_usd)}"])


def _changes(title: str, changes: Sequence[RlChange]) -> str:
    lines = [title]
    for rank, change in enumerate(changes, 1):
        lines.append(paragraph(f"{change.change}: {', '.join(change_figures(change))}", f"{rank:>3}", 5))
        if change.settings:
            lines.append(listing([f"--set {setting}" for setting in change.settings], " ", indent=5))
    return "\n".join(lines) if changes else ""
