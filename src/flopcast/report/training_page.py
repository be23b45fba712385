"""The page and charts of a training forecast or search. The text is apart, so that it need not load them."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from msgspec import structs

from flopcast.base.num import DAY_S
from flopcast.interop.timeline.events import events_of
from flopcast.interop.timeline.spans import Events
from flopcast.report.field_names import op_name
from flopcast.report.figures import RANGES_KEY, ranged_figure
from flopcast.report.plain_words import plain
from flopcast.report.text import duration, figure, long_duration, short, with_warnings_of
from flopcast.report.training import (
    TIME_PARTS,
    cut_text,
    heading_lines,
    layout_cells,
    limit_text,
    memory_parts_gib,
    mfu_text,
    plan_flags,
    rank_text,
    ranking_key,
    run_cost_text,
    run_time_text,
    scaled,
)
from flopcast.report.visual.bars import Bar, bar_chart, thinned
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.over_time import counters_spec, schedule
from flopcast.report.visual.page import (
    FIXES,
    LIKELY_MEANS,
    Figure,
    Page,
    Table,
    dollars,
    likely,
    price_text,
    sentence,
    tables_of,
    times,
    with_fixes,
)
from flopcast.report.visual.plane import ChartAxis, Dot, Plane, linear, logarithmic
from flopcast.report.visual.roofline import KINDS, RoofOp, Roofs, roofline, roofs_of
from flopcast.studies.curves import memory_curve, replica_curve
from flopcast.workloads.training.evaluation import op_costs
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.best import SearchResult
from flopcast.workloads.training.search.fixes import Fix

_TIME_COLOURS = {"model FLOPs": "blue", "other kernels": "teal", "communication": "amber", "waiting": "grey"}
_TIME_GROUPS = {
    **dict.fromkeys(("matmul", "attention"), "model FLOPs"),
    **dict.fromkeys(("pipeline_bubble", "host_launch", "stragglers"), "waiting"),
    **dict.fromkeys(("pipeline_sends", "offload", "input_copy"), "communication"),
    **{part: "communication" for part in TIME_PARTS if part.endswith("_parallel")},
}
_MEMORY_COLOURS = {"state": "blue", "activations, buffers": "teal", "slack, CUDA, NCCL": "grey"}
_STATE, _IN_FLIGHT, _OVERHEAD = _MEMORY_COLOURS
_MEMORY_GROUPS = {
    **dict.fromkeys(("weights", "gradients", "optimizer state", "frozen models"), _STATE),
    **dict.fromkeys(("allocator slack", "CUDA and NCCL"), _OVERHEAD),
}
_LEAST_SHARE, _MOST_OPS = 0.002, 10
_MOST_LABELS = 10


def prediction_page(result: Prediction) -> Page:
    title, subtitle = heading_lines(result)
    largest, largest_gib = max(memory_parts_gib(result).items(), key=lambda item: item[1])
    return Page(
        kind="Training forecast",
        title=title.replace(" x ", " × "),
        subtitle=subtitle,
        verdict=_verdict(result),
        is_bad=not result.fits,
        figures=list(_figures(result)),
        price=price_text({result.gpu_name: result.job.system.usd_per_gpu_hour}) if result.fits else "",
        trust=LIKELY_MEANS if result.fits else "",
        plan=" ".join(plan_flags(result)),
        limit=sentence(
            limit_text(result) if result.fits else f"memory: the largest part is {largest}, at {largest_gib:,.1f} GiB"
        ),
        assumed=[*result.assumed, mfu_text(result)],
        warnings=result.warnings,
        job=result.job,
    )


def search_page(found: SearchResult) -> Page:
    page = prediction_page(found.closest or found.plans[0])
    page = structs.replace(page, kind="Training layout search", warnings=[*found.warnings, *page.warnings])
    if not found.closest:
        return structs.replace(page, tables=_layouts_table(found))
    fixes, gpu_name = found.fixes or [], found.closest.gpu_name
    rows = [
        {"change": fix.change, "GPU time": times(fix.relative_cost) if fix.gpu_name == gpu_name else ""} | _outcome(fix)
        for fix in fixes
    ]
    page = structs.replace(
        page,
        verdict=f"None of {found.layouts:,} layouts fits in memory.{'' if fixes else ' Nor does a nearby job.'}",
        subtitle=f"{page.subtitle}. The figures are for the layout that needs the least memory.",
        warnings=with_warnings_of(page.warnings, {f"Change {rank}": fix for rank, fix in enumerate(fixes, 1)}),
    )
    return with_fixes(page, fixes, tables_of(FIXES, rows, RANGES_KEY)) if fixes else page


def _layouts_table(found: SearchResult) -> list[Table]:
    rows = layout_rows(found.plans)
    note = f"Of {found.layouts:,} layouts, {found.fitting:,} fit. {RANGES_KEY} mb is the micro-batch."
    if any("/" in row["zero"] for row in rows):
        note += " Zero 3/64 shards over groups of 64."
    note += "".join(f" {mark} means {meaning}." for mark, meaning in ranking_key(found.plans).items())
    if round(found.margin_cost or 0, 3):
        note += f" The memory margin costs {found.margin_cost:.1%} of the speed."
    ranked = [{"#": rank_text(index + 1, plan)} | rows[index] for index, plan in enumerate(found.plans)]
    return tables_of("The best layouts", ranked, note)


def layout_rows(results: Sequence[Prediction]) -> list[dict[str, str]]:
    """Without the axes that none of them uses."""
    rows = [layout_cells(result) | _outcome(result) for result in results]
    unused = [name for name in ("tp", "pp", "cp", "ep", "schedule") if all(row.get(name) in ("1", "-") for row in rows)]
    return [{name: cell for name, cell in row.items() if name not in unused} for row in rows]


def _outcome(result: Prediction) -> dict[str, str]:
    return {
        "step": ranged_figure(result, "step_time_s"),
        "MFU": f"{result.mfu:.1%}",
        "GiB": f"{'!' if result.memory_is_tight else ''}{result.needed_gib:,.1f}",
        "run": "" if result.days is None else long_duration(result.days * DAY_S),
        "cost": "" if result.cost_usd is None else dollars(result.cost_usd),
    }


def _verdict(result: Prediction) -> str:
    if result.overflows_host:
        needs = f"{result.host_memory_gib:,.0f} GiB of host memory"
        return f"It does not fit: a node needs {needs}, and has {result.usable_host_memory_gib:,.0f}."
    if not result.fits:
        plus = f", plus {gib:g} of headroom" if (gib := result.job.system.headroom_gib) else ""
        needs = f"{result.needed_gib:,.1f} GiB{plus}"
        return f"It does not fit: a GPU needs {needs}, and has {result.usable_memory_gib:,.1f}."
    low_s, high_s = result.step_time_range_s
    step = f"A step takes {duration(result.step_time_s)}, likely between {duration(low_s)} and {duration(high_s)}."
    tight = "Memory is tight, and may run out. " if result.memory_is_tight else ""
    if result.days is None:
        return tight + step
    cost = "" if result.cost_usd is None else f" and cost {run_cost_text(result)}"
    return f"{tight}{short(result.tokens or 0)} tokens take {run_time_text(result)}{cost}."


def _figures(result: Prediction) -> Iterator[Figure]:
    """A plan that does not fit has no speed worth a headline."""
    memory = Figure("Memory a GPU", f"{result.needed_gib:,.1f} GiB", f"of {result.usable_memory_gib:,.1f} usable")
    if not result.fits:
        yield structs.replace(memory, is_bad=not result.overflows_host)
        yield Figure("Allocated", f"{result.peak_memory_gib:,.1f} GiB", f"{result.peak_reserved_gib:,.1f} reserved")
        return
    yield Figure("Step time", duration(result.step_time_s), likely(*result.step_time_range_s))
    yield Figure("Tokens a second", short(result.tokens_per_s), f"{result.mfu:.1%} MFU")
    yield memory
    if result.days is not None:
        goodput = "" if result.goodput is None else f"{result.goodput:.1%} goodput"
        yield Figure(
            "Whole run", long_duration(result.days * DAY_S), goodput or f"{short(result.gpu_hours or 0)} GPU-hours"
        )
    if result.cost_usd is not None:
        yield Figure("Cost", dollars(result.cost_usd), f"{short(result.gpu_hours or 0)} GPU-hours")
    if result.padding_share is not None:
        yield Figure("Padding", f"{result.padding_share:.1%}", f"of the tokens; {cut_text(result)}")
    if result.energy_kwh is not None:
        carbon = "" if result.carbon_kg is None else f"{scaled(result.carbon_kg, 'kg', 't')} of CO2"
        yield Figure(
            "Energy", scaled(result.energy_kwh, "kWh", "MWh"), carbon or f"{figure(result.gpu_power_w or 0)} W a GPU"
        )
    if result.host_memory_gib is not None:
        has = f"of {result.usable_host_memory_gib:,.0f} a node"
        yield Figure("Host memory", f"{result.host_memory_gib:,.0f} GiB", has)


def prediction_plots(result: Prediction, *more: Plot) -> list[Plot]:
    """`more` come after the time and the memory."""
    events, ops = cache(lambda: events_of(result)), cache(lambda: _ops(result))
    return [
        Plot("step_time", lambda: _step_time(result)),
        Plot("memory", lambda: _memory(result)),
        Plot("memory_by_stage", lambda: _stages(result)),
        Plot("memory_over_step", lambda: _memory_over_step(events()), is_slow=True),
        Plot("schedule", lambda: schedule(events()), is_slow=True),
        *more,
        Plot("scaling", lambda: _replicas(result), is_slow=True),
        Plot("roofline", lambda: roofline(*ops())),
        Plot("ops", lambda: _longest_ops(ops()[0], wide=len(more) == 1)),
    ]


def split_text(result: Prediction) -> str:
    plan = result.job.plan
    degrees = [f"{axis}{n}" for axis in ("tp", "pp", "cp", "ep") if (n := getattr(plan, axis) or 1) > 1]
    return " ".join(degrees) or f"dp{plan.dp}"


def _step_time(result: Prediction) -> Chart | None:
    rows = [
        Bar(TIME_PARTS[part][0], time_s, f"{duration(time_s)} · {share:.1%}", _TIME_GROUPS.get(part, "other kernels"))
        for part, time_s in sorted(result.step_breakdown_s.items(), key=lambda item: -item[1])
        if (share := time_s / result.step_time_s) >= _LEAST_SHARE
    ]
    note = "On the busiest GPU. Only exposed communication counts."
    return bar_chart("Where a step's time goes", note, rows, _TIME_COLOURS)


def _memory(result: Prediction) -> Chart | None:
    rows = [
        Bar(name, gib, f"{gib:,.1f} GiB", _MEMORY_GROUPS.get(name, _IN_FLIGHT))
        for name, gib in sorted(memory_parts_gib(result).items(), key=lambda item: -item[1])
        if gib >= 0.05
    ]
    note = f"It needs {result.needed_gib:,.1f} of {result.usable_memory_gib:,.1f} GiB at its peak."
    return bar_chart("What the fullest GPU holds", note, rows, _MEMORY_COLOURS)


def _stages(result: Prediction) -> Chart:
    count, rows = len(result.stages), []
    for index, stage in enumerate(result.stages):
        tops = (0.0, stage.state_gib, stage.peak_memory_gib, stage.peak_reserved_gib + result.non_framework_gib)
        for group, low, high in zip(_MEMORY_COLOURS, tops, tops[1:], strict=False):
            tip = f"stage {index}, {stage.layers} layers: {group} {high - low:,.1f} of {tops[-1]:,.1f} GiB"
            rows.append({"x": index - 0.36, "x2": index + 0.36, "y": low, "y2": high, "group": group, "tip": tip})
    margin = 0.6 + max(0, 3 - count) / 2
    x = ChartAxis("pipeline stage", -margin, count - 1 + margin, ticks=range(0, count, -(-count // 16)))
    y = linear("GiB a GPU", [result.usable_memory_gib, result.needed_gib])
    plane = Plane(x, y, _MEMORY_COLOURS)
    plane.add({"type": "rect"}, rows)
    plane.rule(f"usable {result.usable_memory_gib:,.1f}", y=result.usable_memory_gib)
    note = "Each at its peak. State is weights, gradients and optimizer."
    return Chart("Memory by stage", note, plane.spec())


def _memory_over_step(events: Events) -> Chart:
    counters = [counter for counter in events.counters if counter.name == "memory"]
    fullest = max(counters, key=lambda counter: max(counter.values))
    shown = {counter.group: counter for counter in (fullest, counters[0] if fullest is counters[-1] else counters[-1])}
    note = "It rises with each forward pass, and falls with each backward pass."
    spec = counters_spec(shown, events.length_s, "GiB allocated", "the allocator may reserve")
    return Chart("Memory over the step", note, spec)


def _ops(result: Prediction) -> tuple[list[RoofOp], Roofs]:
    costs, chip = op_costs(result)
    kinds = {"matmul": "GEMMs", "attention": "attention"}
    ops = [
        RoofOp(op_name(op.name), kinds.get(op.part, "other kernels"), op.time_s, op.flops, op.hbm_bytes) for op in costs
    ]
    return ops, roofs_of(chip, result.job.train.precision if result.job.train else None)


def _longest_ops(ops: Sequence[RoofOp], wide: bool) -> Chart | None:
    total_s, rows = sum(op.time_s for op in ops), []
    for op in sorted(ops, key=lambda op: -op.time_s)[:_MOST_OPS]:
        amount, unit = op.flops / 1e12, "TFLOP/s"
        if op.kind == "other kernels" or not op.flops:
            amount, unit = op.hbm_bytes / 1e9, "GB/s"
        rate = f"{figure(amount / op.time_s)} {unit}"
        rows.append(Bar(op.name, op.time_s, f"{op.time_s / total_s:.1%} · {rate}", op.kind))
    note = "Share of all kernels' time in both passes, and the rate that each reaches."
    return bar_chart("The longest ops", note, rows, KINDS, wide=wide)


def throughput_spec(results: Sequence[Prediction], own: Prediction) -> dict[str, Any]:
    """Against GPUs, beside the straight line through `own`."""
    colours, dots, band = {"forecast": "blue", "does not fit": "red", "perfect scaling": "grey"}, [], []
    for result in results:
        gpus, rate = result.job.system.gpus or 1, result.tokens_per_s
        tip = f"{gpus:,} GPUs: {short(rate)} tokens/s, {result.mfu:.1%} MFU, {split_text(result)}"
        group, label = ("forecast", f"{result.mfu:.0%}") if result.fits else ("does not fit", "")
        dots.append(Dot(gpus, rate, tip, group, label, 150 if result is own else 60))
        tokens, (low_s, high_s) = rate * result.step_time_s, result.step_time_range_s
        band.append((gpus, tokens / high_s, tokens / low_s))
    per_gpu = own.tokens_per_s / (own.job.system.gpus or 1)
    ideal = [Dot(dot.x, dot.x * per_gpu, group="perfect scaling") for dot in (dots[0], dots[-1])]
    counts, heights = [dot.x for dot in dots], [*(dot.y for dot in ideal), *(y for _, *ends in band for y in ends)]
    plane = Plane(
        logarithmic("GPUs", counts, ticks=thinned(counts, 10)), logarithmic("tokens a second", heights), colours
    )
    plane.band(band)
    plane.line(ideal, strokeDash=[4, 4], strokeWidth=1.25)
    plane.line([dot._replace(group="forecast") for dot in dots])
    plane.dots(dots)
    return plane.spec()


def _replicas(result: Prediction) -> Chart | None:
    if len(results := replica_curve(result)) < 2:
        return None
    note = "This layout and batch with fewer or more replicas, each with its MFU."
    return Chart("Scaling", note, throughput_spec(results, result))


def search_plots(found: SearchResult) -> list[Plot]:
    if closest := found.closest:
        fixes = Plot("fixes", lambda: _fixes_chart(found.fixes or [], closest.gpu_name))
        return [fixes, *prediction_plots(closest)[1:4]]
    best = found.plans[0]
    return prediction_plots(best, Plot("layouts", lambda: _layouts(found.plans)), trade_off_plot(best))


def trade_off_plot(result: Prediction) -> Plot:
    return Plot("trade_off", lambda: _trade_off(memory_curve(result)), is_slow=True)


def _plane(dots: Sequence[Dot], limit_gib: float, colours: dict[str, str], *, zero: bool) -> Plane:
    x = linear("GiB that the fullest GPU needs", [*(dot.x for dot in dots), limit_gib], zero=zero)
    plane = Plane(x, linear("seconds a step", (dot.y for dot in dots), zero=False), colours)
    plane.rule(f"usable {limit_gib:,.1f}", x=limit_gib)
    return plane


def _tip(plan: Prediction) -> str:
    return f"{duration(plan.step_time_s)}, {plan.needed_gib:,.1f} GiB: {plain(' '.join(plan_flags(plan)))}"


def _layouts(plans: Sequence[Prediction]) -> Chart | None:
    if len(plans) < 2:
        return None
    colours, dots = {"winner": "blue", "too close to call": "teal", "slower": "grey"}, []
    is_by_split = len(set(map(split_text, plans))) == len(plans)
    for rank, plan in enumerate(plans, 1):
        group = "winner" if rank == 1 else "too close to call" if plan.too_close_to_call else "slower"
        name = split_text(plan) if is_by_split else f"{split_text(plan)} mb{plan.job.plan.micro_batch}"
        label, size = f"{rank}. {name}" if rank <= _MOST_LABELS else "", 150 if rank == 1 else 80
        dots.append(Dot(plan.needed_gib, plan.step_time_s, f"{rank}. {_tip(plan)}", group, label, size))
    plane = _plane(dots, plans[0].usable_memory_gib, colours, zero=False)
    plane.dots(dots)
    return plane.chart(f"The {len(plans)} best layouts", "Lower is faster; further left is safer.")


def _trade_off(curve: Sequence[Prediction]) -> Chart | None:
    if len(curve) < 2:
        return None
    own, *leaner = curve
    # A search prefers simple and measured plans, so one in still less memory can turn out faster.
    leaner = [each for at, each in enumerate(leaner) if each.step_time_s <= min(r.step_time_s for r in leaner[at:])]
    dots = [Dot(own.needed_gib, own.step_time_s, _tip(own), "this layout", split_text(own), 150)]
    for result in leaner:
        tip = f"{_tip(result)}. A search that keeps {result.job.system.headroom_gib:g} GiB free finds it."
        label = f"{result.step_time_s / own.step_time_s - 1:+.0%} {split_text(result)}"
        dots.append(Dot(result.needed_gib, result.step_time_s, tip, "the fastest in less memory", label, 80))
    colours = {"this layout": "blue", "the fastest in less memory": "teal"}
    plane = _plane(dots, own.usable_memory_gib, colours, zero=True)
    plane.line([dot._replace(group="") for dot in dots], color="grey", strokeWidth=1.5)
    plane.dots(dots)
    note = "What less memory costs, over all layouts: degrees that you fixed may change."
    return plane.chart("Time against memory", note)


def _fixes_chart(fixes: Sequence[Fix], gpu_name: str) -> Chart | None:
    """An hour of another kind of GPU has another price, so its time is not set beside these."""
    groups = {False: "trains the same", True: "alters the training"}
    rows = [
        Bar(fix.change.split(" (")[0], fix.relative_cost, times(fix.relative_cost), groups[fix.alters_training])
        for fix in fixes
        if fix.gpu_name == gpu_name
    ]
    note = f"GPU time for each token on {gpu_name}, against the least."
    colours = dict(zip(groups.values(), ("blue", "amber"), strict=True))
    return bar_chart("Changes that fit", note, rows, colours, wide=True)
