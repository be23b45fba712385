"""A search from a launch configuration, for people: the present plan beside the best, and the settings to change."""

import shlex
from collections.abc import Sequence
from typing import Any

from flopcast.report.text import (
    WIDTH,
    detail,
    duration,
    figure,
    joined,
    keyed_table,
    listing,
    paragraph,
    printable,
    stacked,
    table,
)
from flopcast.report.training import run_unit

_PLAN_FIELDS = ("dp", "tp", "pp", "cp", "ep", "expert_tp", "attention_dp", "micro_batch", "virtual_stages", "zero")
_PLAN_FIELDS_IF_APART = ("schedule", "shard_group", "recompute", "recompute_layers", "sequence_parallel", "cp_style")
_SWITCHES = ("tp_overlap", "dp_overlap", "ep_overlap", "offload", "offload_activations")
_RL_FIELDS = ("generation_gpus", "generation_tp", "gpu_memory_utilization", "generation_cuda_graphs")
_RL_TRAINER = ("padded", "offload_between_phases", "micro_batch_tokens")
_MOST_VALUE_CHARS = 18


def improvement_text(found: Any) -> str:
    """The sections that a search from a launch configuration adds."""
    results = [found.present, *found.plans[:1]] if found.changes else [found.present]
    rows = [["", *("yours", "best")[: len(results)]]]
    for name in (*_RL_FIELDS, *_RL_TRAINER) if found.present.job.rl else ():
        if any(values := [getattr(result.job.rl, name) for result in results]):
            rows.append([name, *(_shown(value, "-") for value in values)])
    for name in (*_PLAN_FIELDS, *_PLAN_FIELDS_IF_APART, *_SWITCHES):
        values = [getattr(result.job.plan, name) for result in results]
        is_apart = len({value or None for value in values}) > 1
        if is_apart or (name in _PLAN_FIELDS and values[0] is not None):
            rows.append([name, *(_shown(value, "-") for value in values)])
    figures = [_figures(result, found.present) for result in results]
    rows += [[name, *(column.get(name, "-") for column in figures)] for name in max(figures, key=len)]
    fixes = [_fix_settings(getattr(fix, "changes", ()), rank) for rank, fix in enumerate(found.fixes or [], 1)]
    present = f"Your plan{' beside the best' if found.changes else ''}\n{table(rows, '<' + '>' * len(results))}"
    in_brief = keyed_table([{"plan": name} | each for name, each in zip(rows[0][1:], figures, strict=True)], "plan")
    return joined(
        stacked(paragraph(improvement_verdict(found)), detail(present, "" if any(fixes) else in_brief)),
        _changes(found.changes, "Settings to change"),
        *fixes,
    )


def _figures(result: Any, present: Any) -> dict[str, str]:
    fits = {"fits": "no" if not result.fits else "tight" if getattr(result, "memory_is_tight", False) else "yes"}
    if result.job.rl:
        times_s = {"generation": (result.phases_s or {}).get("generation"), "step": result.step_time_s}
        totals = {"hours": result.hours, "dollars": result.cost_usd}
        shown = {name: duration(time_s) for name, time_s in times_s.items() if time_s}
        return shown | {name: figure(value) for name, value in totals.items() if value} | fits
    if result.job.train:
        speed = {"step": duration(result.step_time_s), "MFU": f"{result.mfu:.1%}"}
        unit, per_day = run_unit(present.days)
        run = {} if result.days is None else {unit: figure(result.days * per_day)}
        run |= {} if result.cost_usd is None else {"dollars": figure(result.cost_usd)}
        run |= {} if result.padding_share is None else {"padding": f"{result.padding_share:.0%}"}
        return speed | run | {"GiB": f"{result.needed_gib:.1f}"} | fits
    if not result.fits:
        return {"GPUs": f"{result.gpus:,}"} | fits
    times = {"TTFT": result.ttft_s, "TPOT": result.tpot_s}
    speed = {name: "-" if time_s is None else duration(time_s) for name, time_s in times.items()}
    return {"GPUs": f"{result.gpus:,}", **speed, "tokens/s a GPU": figure(result.tokens_per_s_per_gpu or 0)} | fits


def improvement_verdict(found: Any) -> str:
    if not found.plans:
        return ""
    if not found.changes:
        return "Keep your settings: no plan that this file can express is clearly better."
    if found.speedup is None:
        return "Your plan does not fit in memory; the best one does."
    if found.present.job.serve and (found.present.overloaded or found.speedup < 1):
        return "Your plan cannot carry this load within its limits; the best one can."
    if found.present.job.serve:
        return f"The best plan serves {found.speedup:.2f}x as many tokens per GPU as yours."
    is_close = any(plan.job == found.present.job and getattr(plan, "too_close_to_call", 0) for plan in found.plans)
    doubt = " That is within the forecast's error." if is_close else ""
    if found.speedup < 1 and found.present.job.train and not found.present.is_safe and found.plans[0].is_safe:
        safe = f"The best plan that keeps a margin is {1 - found.speedup:.1%} slower (--headroom 0 drops the margin)"
        return f"Your plan is tight in memory. {safe}."
    return f"The best plan is {found.speedup:.2f}x as fast as yours.{doubt}"


def _fix_settings(changes: Sequence[Any], rank: int) -> str:
    """In brief, only the first fix's, without their present values."""
    title = f"Settings for change {rank}"
    if rank > 1 or not changes:
        return detail(_changes(changes, title))
    settings = [
        f"no {change.setting}" if change.best is None else f"{change.setting}={_to_paste(change.best)}"
        for change in changes
    ]
    return detail(_changes(changes, title), f"{title}\n{listing(settings, '  ', indent=2)}")


def _to_paste(value: Any) -> str:
    return shlex.quote(_shown(value, "")) if isinstance(value, str) else _shown(value, "")


def _changes(changes: Sequence[Any], title: str) -> str:
    if not changes:
        return ""
    lines, width = [title], min(max(len(change.setting) for change in changes), WIDTH - 30)
    for change in changes:
        before, after = _shown(change.present, ""), _to_paste(change.best)
        before = before if len(before) <= _MOST_VALUE_CHARS else before[: _MOST_VALUE_CHARS - 3] + "..."
        if change.best is None:
            action = "remove"
        elif change.best is True and not before and change.setting.startswith("-"):
            action = "add"
        else:
            action = f"{before} -> {after}" if before else f"set {after}"
        # A value that is too long gets a line of its own, since a cut one could not be pasted.
        line = f"  {printable(change.setting):<{width}}  {action}"
        lines.append(line if len(line) <= WIDTH else f"  {printable(change.setting)}\n      {action}")
    return "\n".join(lines)


def _shown(value: Any, absent: str) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return printable(" ".join(value))
    return absent if value is None else str(value).lower() if isinstance(value, bool) else printable(str(value))
