"""Training forecasts and searches, for people."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from msgspec import structs

from flopcast.base.num import DAY_S, HOUR_S
from flopcast.job.schema import Placement, Plan, Train
from flopcast.report.text import (
    assumed_text,
    brief,
    counted,
    detail,
    figure,
    joined,
    keyed_table,
    listing,
    long_duration,
    paragraph,
    short,
    software_name,
    stacked,
    titled_tables,
)
from flopcast.report.visual.page import dollars, likely
from flopcast.results.likely import likely_range
from flopcast.workloads.training.batching import PAIRED
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.trainer import has_adapter_units

if TYPE_CHECKING:
    from flopcast.workloads.training.search.best import SearchResult
    from flopcast.workloads.training.search.fixes import Fix

# Each part of the step: its name, and what would shrink it.
TIME_PARTS = {
    "matmul": ("GEMMs", "only faster GPUs shrink them"),
    "attention": ("attention", "shorter sequences or a faster kernel would shrink it"),
    "pointwise": ("norms, activations, copies", "fused or compiled kernels move fewer bytes"),
    "casts": ("casts to low precision", "a compiler fuses some of them"),
    "loss": ("the loss", "a fused loss, or a larger micro-batch if it is fused, would shrink it"),
    "frozen_models": ("frozen models' forward passes", "a precomputed reference or a smaller teacher shrinks them"),
    "recompute": ("recomputation", "more GPUs or more memory would let layers keep their activations"),
    "tensor_parallel": ("tensor-parallel communication", "it grows with tp, and shrinks with faster links"),
    "context_parallel": ("context-parallel communication", "it grows with cp, and shrinks with faster links"),
    "routing": ("routing tokens to experts", "fewer experts a token would shrink it"),
    "expert_parallel": ("expert all-to-alls", "they shrink with ep inside an NVLink domain"),
    "offload": ("waiting for offloaded data", "a larger batch or a faster host would shrink its share"),
    "data_parallel": ("data-parallel communication", "it shrinks with a larger batch and a faster network"),
    "pipeline_bubble": ("pipeline bubble", "more micro-batches or virtual stages would shrink it"),
    "pipeline_sends": ("pipeline sends", "fewer virtual stages or a faster network would shrink them"),
    "host_launch": ("waiting for the host", "a larger micro-batch gives each launch more work"),
    "stragglers": ("waiting for the slowest GPU", "it grows with the GPUs, and where their examples differ"),
    "optimizer": ("clipping and optimizer", "its share shrinks with a larger batch and with sharding"),
    "input_copy": ("copying inputs", "a faster host link would shrink it"),
}
_OVERLAPS = {"tensor_parallel": "tp_overlap", "data_parallel": "dp_overlap", "expert_parallel": "ep_overlap"}
LAYOUT_WORDS = ("schedule", "zero", "recompute")  # the cells of a layout that are set left
_USEFUL_PARTS = ("matmul", "attention")
_MEMORY_PARTS = {"optimizer": "optimizer state", "activations": "activations in flight"}
_BAR_WIDTH, _LEAST_SHOWN = 28, 0.0005
_SMALL_MEMORY_GIB = 4
_SCREEN_LINES = 30
_NOTABLE = 0.05  # failures or a memory margin that cost this share of the time are more than a detail


def prediction_text(result: Prediction, title: str = "Plan", *lead: str) -> str:
    """`lead` are sections that come between the heading and the plan."""
    return joined(heading(result), *lead, _answer(result, title), *_details(result))


def plan_text(result: Prediction, title: str, assumed: Sequence[str]) -> str:
    """Without the breakdowns, for a study that has defaults of its own."""
    return joined(_answer(result, title), assumed_text([*assumed, *result.assumed]))


def search_text(found: SearchResult, of_file: str = "") -> str:
    """`of_file` compares the winner with a launch configuration's own plan, which matters more than the runners-up."""
    if found.closest:
        return _no_fit_text(found.closest, found.layouts, found.fixes or [], of_file)
    best = found.plans[0]
    counts = f"Best of {found.layouts:,} layouts, of which {found.fitting:,} fit (searched in {found.seconds:.1f} s)"
    answer = _answer(best, "Winner")
    if getattr(found, "changes", None):  # the settings to change say what the winner's flags would
        answer = detail(answer, brief(stacked("With those settings", *_figure_lines(best))))
    if found.margin_cost is not None:
        cost = f"{found.margin_cost:.1%} in time" if found.margin_cost >= _LEAST_SHOWN else "no time"
        margin = paragraph(f"the memory margin costs {cost}; --headroom GIB replaces it", "Margin", 9)
        answer = stacked(answer, margin if found.margin_cost >= _NOTABLE else detail(margin))
    ranking = f"{counts}\n{_ranking(found.plans)}"
    return joined(heading(best), of_file, answer, detail(ranking) if of_file else ranking, *_details(best))


def _no_fit_text(closest: Prediction, layouts: int, fixes: Sequence[Fix], of_file: str) -> str:
    """In brief, it has as many of the fixes as fit a screen, and no times of a plan that would not run."""
    has_settings = any(getattr(fix, "changes", ()) for fix in fixes)  # of a file, which stand for the job's fields
    verdict = paragraph(f"No layout fits in memory ({layouts:,} tried).")
    plan = detail(_answer(closest, "Closest"), "\n".join(_memory_lines(closest, "Closest")))
    whole = _fixes(fixes, len(fixes), closest.gpu_name, has_fields=True)
    for shown in range(max(1, len(fixes)), 0, -1):
        changes = detail(whole, _fixes(fixes, shown, closest.gpu_name, has_fields=not has_settings))
        text = joined(heading(closest), verdict, changes, of_file, plan, *_details(closest))
        if len(brief(text).splitlines()) < _SCREEN_LINES:  # the last line tells of --details
            break
    return text


def _fixes(fixes: Sequence[Fix], shown: int, gpu_name: str, *, has_fields: bool) -> str:
    """GPU time is compared only on the job's own kind of GPU, since another has another price."""
    if not fixes:
        return paragraph("Nor does a nearby job. Try another stack (--software), or a smaller model.")
    hint = " (--set FIELD=VALUE makes one)" if has_fields else ""
    lines = [f"Changes that fit, cheapest first{hint}"]
    for rank, fix in enumerate(fixes[:shown], 1):
        cost = [
            *([f"{fix.relative_cost:.2f}x the GPU time"] if fix.gpu_name == gpu_name else []),
            f"{figure(fix.step_time_s)} s a step",
            *([] if fix.days is None else [long_duration(fix.days * DAY_S)]),
            *([] if fix.cost_usd is None else [dollars(fix.cost_usd)]),
            *([] if fix.host_memory_gib is None else [f"{fix.host_memory_gib:,.0f} GiB of host memory a node"]),
        ]
        change = fix.change if has_fields else re.sub(r" \(\w+\.\w+=.*\)", "", fix.change)
        lines += [paragraph(change, f"{rank:>3}", 5), listing(cost, ", ", indent=5)]
    if shown < len(fixes):
        lines.append(f"     and {len(fixes) - shown} more, which --details lists")
    return "\n".join(lines)


def _train(result: Prediction) -> Train:
    assert result.job.train
    return result.job.train


def heading(result: Prediction, gpus: str | None = None) -> str:
    return "\n".join(map(paragraph, heading_lines(result, gpus)))


def heading_lines(result: Prediction, gpus: str | None = None) -> tuple[str, str]:
    """What runs, and how. `gpus` stands in for the job's own number."""
    job, train = result.job, _train(result)
    gpus = gpus or f"{job.system.gpus:,}"
    parts = {"active": result.active_parameters, "trained": result.trained_parameters}
    counts = "".join(f", {short(count)} {name}" for name, count in parts.items() if count < result.parameters)
    name = f"Your {result.model_name}" if result.model_name.endswith(" model") else result.model_name  # it has no name
    what = f"{name} ({short(result.parameters)} parameters{counts}) on {gpus} x {result.gpu_name}"
    rows = "pairs" if train.objective in PAIRED else "packed sequences" if train.packing else "sequences"
    batch = f"{train.global_batch:,} {rows} of {'up to ' if train.lengths else ''}{train.seq_len:,} tokens a step"
    objective = "" if train.objective in (None, "causal") else f"{train.objective}, "
    how = f"{software_name(job.software)}, {objective}{train.precision}, {batch}"
    return what, how


def layout_cells(result: Prediction) -> dict[str, str]:
    """A plan as a row of a table."""
    plan = result.job.plan
    schedule = f"{plan.virtual_stages} virtual" if plan.schedule == "interleaved" else plan.schedule
    cells = {axis: getattr(plan, axis) for axis in ("dp", "tp", "pp", "cp", "ep")} | {
        "mb": plan.micro_batch,
        "schedule": "-" if plan.pp == 1 else schedule,
        "zero": f"{plan.zero}/{plan.shard_group}" if _is_hybrid(plan) else plan.zero,
        "recompute": counted(plan.recompute_layers or 0, "layer") if _is_partial(result) else plan.recompute,
    }
    return {name: str(cell) for name, cell in cells.items() if cell is not None}


def run_unit(days: float | None) -> tuple[str, float]:
    """The unit for a column of runs like this one, and how many of it make a day."""
    return ("days", 1.0) if days is None or days >= 2 else ("hours", 24.0) if days * 24 >= 2 else ("minutes", 1440.0)


def _places(result: Prediction, usual: int = 1) -> int:
    """Decimals of a GiB. A chip with SRAM alone has so little that it needs more."""
    return 3 if result.usable_memory_gib < _SMALL_MEMORY_GIB else usual


def _gib(size_gib: float, result: Prediction, usual_places: int = 1) -> str:
    return f"{size_gib:,.{_places(result, usual_places)}f}"


def _ranking(results: Sequence[Prediction]) -> str:
    unit, per_day = run_unit(results[0].days)
    rows = [
        {"#": rank_text(rank, result), **layout_cells(result), "step s": figure(result.step_time_s)}
        | {
            "MFU": f"{result.mfu:.0%}",
            "GiB": ("!" if result.memory_is_tight else "") + _gib(result.needed_gib, result, 0),
        }
        | ({} if results[0].days is None else {unit: figure(result.days * per_day) if result.days else "never"})
        for rank, result in enumerate(results, 1)
    ]
    key = [paragraph(meaning, f"  {mark}", 4) for mark, meaning in ranking_key(results).items()]
    return "\n".join([keyed_table(rows, *LAYOUT_WORDS), *key])


def rank_text(rank: int, result: Prediction) -> str:
    return f"~{rank}" if result.too_close_to_call else str(rank)


def ranking_key(results: Sequence[Prediction]) -> dict[str, str]:
    """What the marks in a table of a search's plans mean."""
    key = {}
    if any(result.too_close_to_call for result in results):
        key["~"] = "too close to the winner to tell apart"
        if any(later.step_time_s < earlier.step_time_s for earlier, later in pairwise(results)):
            key["~"] += "; simpler, measured plans rank first"
    if any(result.memory_is_tight for result in results):
        key["!"] = "tight: it leaves less free than the memory margin"
    return key


def _is_hybrid(plan: Plan) -> bool:
    return plan.shard_group not in (None, (plan.dp or 1) * (1 if plan.tp_style else plan.cp or 1))


def _is_partial(result: Prediction) -> bool:
    return result.job.plan.recompute_layers not in (None, max(stage.layers for stage in result.stages))


def plan_flags(result: Prediction) -> list[str]:
    """The plan as the flags of `flopcast train`, without those that change nothing."""
    plan, layers = result.job.plan, [stage.layers for stage in result.stages]
    matters = {
        "schedule": plan.pp != 1,
        "virtual_stages": plan.schedule == "interleaved",
        "stage_layers": len(set(layers)) > 1,
        "shard_group": _is_hybrid(plan),
        "recompute_layers": _is_partial(result),
        "sequence_parallel": plan.tp != 1,
        "tp_overlap": plan.tp != 1,
        "expert_tp": plan.tp != 1 or plan.expert_tp != 1,
        "ep_overlap": plan.ep != 1,
        "cp_style": plan.cp != 1,
        "dp_overlap": (plan.dp, plan.cp) != (1, 1),
    }
    flags = []
    for name, value in structs.asdict(plan).items():
        if isinstance(value, Placement):
            members = structs.asdict(value).items()
            flags += [f"--set plan.placement.{axis}={count}" for axis, count in members if count > 1]
        elif name == "order" and value:
            flags.append(f"--set plan.order={value}")
        elif value is not None and matters.get(name, True):
            flag, text = name.replace("_", "-"), ",".join(map(str, value)) if isinstance(value, list) else value
            flags.append(f"--{'' if value else 'no-'}{flag}" if isinstance(value, bool) else f"--{flag} {text}")
    return flags


def _answer(result: Prediction, title: str) -> str:
    flags, limit = listing(plan_flags(result), " ", title, 9), paragraph(limit_text(result), "Limit", 9)
    return stacked(flags, *_figure_lines(result), limit)


def _figure_lines(result: Prediction) -> Iterator[str]:
    low_s, high_s = result.step_time_range_s
    is_typical = result.typical_step_time_s == result.step_time_s
    typical = "" if is_typical else f" tuned, {figure(result.typical_step_time_s)} typical"
    speed = f"{figure(result.step_time_s)} s{typical} (likely {figure(low_s)} to {figure(high_s)})"
    mfu = f"{result.mfu:.1%} MFU{'' if _train(result).precision in ('bf16', 'fp16') else ' of the 16-bit peak'}"
    yield listing([speed, f"{short(result.tokens_per_s)} tokens/s", mfu], ", ", "Step", 9)
    if result.padding_share is not None:
        yield listing([f"{result.padding_share:.1%} of the tokens are padding", cut_text(result)], ", ", "Data", 9)
    yield from _run_lines(result)
    yield from _memory_lines(result)


def _memory_lines(result: Prediction, label: str = "Memory") -> Iterator[str]:
    headroom = f", plus {gib:g} of headroom," if (gib := result.job.system.headroom_gib) else ""
    fits_gpu = result.fits or (result.overflows_host and result.free_gib >= (gib or 0))
    verdict = "TIGHT" if result.memory_is_tight else "fits" if fits_gpu else "DOES NOT FIT"
    needs = f"needs {_gib(result.needed_gib, result)}{headroom} of {_gib(result.usable_memory_gib, result)} GiB a GPU"
    needs += f" for the worst batch, of {tokens:,} tokens" if (tokens := result.worst_batch_tokens) else ""
    yield paragraph(f"{verdict}: {needs}", label, 9)
    if result.host_memory_gib is not None:
        host = f"needs {result.host_memory_gib:,.0f} of {result.usable_host_memory_gib:,.0f} GiB a node"
        host = f"DOES NOT FIT: {host}; system.host_memory_gb gives yours" if result.overflows_host else host
        yield paragraph(host, "Host", 9)


def cut_text(result: Prediction) -> str:
    """The examples that are longer than seq_len."""
    train, count = _train(result), "" if result.cut_examples is None else f"{result.cut_examples:,} of "
    if not result.cut_share or result.cut_examples == 0:
        return "no example is cut"
    share = f"{count}{train.examples:,} examples ({result.cut_share:.1%})" if count else f"{result.cut_share:.1%}"
    return f"{share} are {'left out, past' if train.objective == 'reward' else 'cut at'} {train.seq_len:,} tokens"


def run_time_text(result: Prediction) -> str:
    """328 days (likely 293 to 407 days)"""
    return _with_likely(result, "days", lambda days: long_duration(days * DAY_S))


def run_cost_text(result: Prediction) -> str:
    return _with_likely(result, "cost_usd", dollars)


def _with_likely(result: Prediction, key: str, text_of: Callable[[float], str]) -> str:
    ends = likely_range(result, key)
    return text_of(getattr(result, key)) + (f" ({likely(*ends, text_of)})" if ends else "")


def _run_lines(result: Prediction) -> Iterator[str]:
    system = result.job.system
    if result.days is not None:
        run = [f"{short(result.tokens or 0)} tokens in {run_time_text(result)}"]
        run += [] if _train(result).tokens else [counted(result.steps or 0, "step")]
        yield listing([*run, f"{short(result.gpu_hours or 0)} GPU-hours"], ", ", "Run", 9)
        if result.cost_usd is not None:
            yield paragraph(f"{run_cost_text(result)} at ${system.usd_per_gpu_hour:.2f} a GPU-hour", "Cost", 9)
    elif _train(result).epochs:
        yield paragraph("give --examples N and --lengths MEAN for the hours and dollars", "Run", 9)
    if result.tokens_per_s_per_mw:
        megawatts = figure(result.tokens_per_s / result.tokens_per_s_per_mw)
        yield listing(
            [f"{megawatts} MW set aside", f"{short(result.tokens_per_s_per_mw)} tokens/s a megawatt"], ", ", "Power", 9
        )
    if result.mtbf_hours is not None:
        every, write = long_duration(result.checkpoint_interval_s or 0), long_duration(result.checkpoint_write_s or 0)
        goodput = [
            f"{result.goodput:.1%} with a failure every {long_duration(result.mtbf_hours * HOUR_S)}",
            f"a {figure(result.checkpoint_gib or 0)} GiB checkpoint every {every}",
            f"written in {write}",
        ]
        line = listing(goodput, ", ", "Goodput", 9)
        yield line if (result.goodput or 0) <= 1 - _NOTABLE else detail(line)
    if result.energy_kwh is not None:
        energy = [scaled(result.energy_kwh, "kWh", "MWh"), f"{figure(result.gpu_power_w or 0)} W a GPU"]
        if system.pue != 1:
            energy.append(f"PUE {system.pue:g}")
        energy += [] if result.carbon_kg is None else [f"{scaled(result.carbon_kg, 'kg', 't')} of CO2"]
        line = listing(energy, ", ", "Energy", 9)
        yield detail(line) if system.pue == 1 and result.carbon_kg is None else line


def scaled(amount: float, unit: str, thousands: str) -> str:
    return f"{figure(amount)} {unit}" if amount < 1000 else f"{figure(amount / 1000)} {thousands}"


def limit_text(result: Prediction) -> str:
    parts_s = result.step_breakdown_s

    def named(part: str) -> str:
        return f"{TIME_PARTS[part][0]} ({parts_s[part] / result.step_time_s:.0%})"

    def advised(part: str) -> str:
        if part == "host_launch" and has_adapter_units(result.job):
            return f"{named(part)}: FSDP1 gathers each LoRA matrix on its own; try FSDP2 (train.sharding_library=fsdp2)"
        is_off = part in _OVERLAPS and not getattr(result.job.plan, _OVERLAPS[part])
        return f"{named(part)}: {TIME_PARTS[part][1]}" + (f"; {_OVERLAPS[part]} is off" if is_off else "")

    if result.limited_by not in _USEFUL_PARTS:
        return advised(result.limited_by)
    overhead = max((part for part in parts_s if part not in _USEFUL_PARTS), key=parts_s.__getitem__)
    return f"{named(result.limited_by)}. The largest overhead is {advised(overhead)}"


def memory_parts_gib(result: Prediction) -> dict[str, float]:
    """All that the fullest GPU holds, by name."""
    named = {_MEMORY_PARTS.get(part, part.replace("_", " ")): gib for part, gib in result.memory_breakdown_gib.items()}
    slack_gib = result.peak_reserved_gib - result.peak_memory_gib
    return named | {"allocator slack": slack_gib, "CUDA and NCCL": result.non_framework_gib}


def mfu_text(result: Prediction) -> str:
    return (
        f"MFU is {figure(result.model_flops_per_token / 1e9)} GFLOP a token (causal attention halved) "
        f"against a 16-bit peak of {figure(result.mfu_peak_flops / 1e12)} TFLOP/s."
    )


def _details(result: Prediction) -> list[str]:
    times_s = {TIME_PARTS[part][0]: time_s for part, time_s in result.step_breakdown_s.items()}
    by_size = dict(sorted(times_s.items(), key=lambda item: -item[1]))
    time_rows = _rows(by_size, result.step_time_s, "s", 3)

    sizes_gib = memory_parts_gib(result)
    memory_rows = _rows(sizes_gib, max(result.usable_memory_gib, sum(sizes_gib.values())), "GiB", _places(result))
    stage = f", stage {result.worst_stage + 1} of {len(result.stages)}" if len(result.stages) > 1 else ""
    totals = f"{_gib(result.peak_memory_gib, result)} GiB allocated, {_gib(result.peak_reserved_gib, result)} reserved"

    tables = {
        "Where a step goes, on the busiest GPU": time_rows,
        f"Memory of the fullest GPU{stage}: {totals}": memory_rows,
    }
    time, memory = titled_tables(tables, "<><><")
    return [detail(time), detail(memory), detail(paragraph(mfu_text(result))), assumed_text(result.assumed)]


def _rows(parts: Mapping[str, float], whole: float, unit: str, decimals: int) -> list[list[str]]:
    shares = {name: size / whole for name, size in parts.items() if size >= _LEAST_SHOWN * whole}
    return [
        [name, f"{parts[name]:,.{decimals}f}", unit, f"{share:.1%}", "#" * round(share * _BAR_WIDTH)]
        for name, share in shares.items()
    ]
