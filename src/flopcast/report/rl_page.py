"""The page and charts of an RL forecast or search."""

from msgspec import structs

from flopcast.base.num import HOUR_S
from flopcast.interop.timeline.rl import rl_events
from flopcast.report.figures import RANGES_KEY, is_rival, ranged_figure, ranks
from flopcast.report.rl import arrangement_parts, heading_lines, limit_text, memory_text, phases_note
from flopcast.report.text import counted, duration, long_duration, short
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import PHONE_PX, WIDE_PX, Chart, Plot
from flopcast.report.visual.over_time import counters_spec, lanes_spec
from flopcast.report.visual.page import (
    FIXES,
    Figure,
    Page,
    dollars,
    likely,
    price_text,
    sentence,
    tables_of,
    times,
    with_fixes,
)
from flopcast.results.likely import likely_range
from flopcast.workloads.rl.result import PHASES, RlPrediction, RlSearchResult

_COLOURS = dict(zip(PHASES.values(), ("amber", "blue", "grey", "teal", "green", "sky", "red", "violet"), strict=True))
_TRUST = "This is a forecast. Few RL runs have been measured, so its likely range is wide."


def rl_page(result: RlPrediction) -> Page:
    title, subtitle = heading_lines(result)
    return Page(
        kind="Reinforcement learning",
        title=title.replace(" x ", " × "),
        subtitle=subtitle,
        verdict=_verdict(result)
        if result.fits
        else sentence(memory_text(result).replace("DOES NOT FIT", "It does not fit")),
        is_bad=not result.fits,
        figures=_figures(result),
        price=price_text({result.gpu_name: result.job.system.usd_per_gpu_hour}) if result.fits else "",
        trust=_TRUST if result.fits else "",
        plan="; ".join(f"{label}: {', '.join(items)}" for label, items in arrangement_parts(result).items()),
        limit=sentence(limit) if result.fits and (limit := limit_text(result)) else "",
        assumed=result.assumed,
        warnings=result.warnings,
        job=result.job,
    )


def _verdict(result: RlPrediction) -> str:
    cost = "" if result.cost_usd is None else f", for {ranged_figure(result, 'cost_usd')}"
    step = f"A step takes {duration(result.step_time_s or 0)}, of which the GPUs idle {result.idle_share or 0:.0%}."
    return f"{step} The run of {counted(result.steps, 'step')} takes {ranged_figure(result, 'days')}{cost}."


def _figures(result: RlPrediction) -> list[Figure]:
    memory = Figure(
        "Memory", f"{max(result.memory_gib.values()):,.1f} GiB", f"of {result.usable_memory_gib:,.1f} a GPU"
    )
    if not result.fits or result.step_time_s is None or result.step_time_range_s is None:
        return [structs.replace(memory, is_bad=True)]
    gpu_hours, ends = f"{short(result.gpu_hours or 0)} GPU-hours", likely_range(result, "cost_usd")
    return [
        Figure("Step", duration(result.step_time_s), likely(*result.step_time_range_s)),
        Figure("Idle", f"{result.idle_share:.0%}", "of the GPUs' time"),
        Figure(counted(result.steps, "step"), long_duration((result.hours or 0) * HOUR_S), gpu_hours),
        *([Figure("Cost", dollars(result.cost_usd or 0), likely(*ends, dollars))] if ends else []),
        memory,
    ]


def rl_plots(result: RlPrediction) -> list[Plot]:
    memory = Plot("memory", lambda: _memory(result))
    if not result.fits:
        return [memory]
    return [
        Plot("step_time", lambda: _phases(result)),
        memory,
        Plot("schedule", lambda: _schedule(result), is_slow=True),
        Plot("rollouts", lambda: _rollouts(result), is_slow=True),
    ]


def rl_search_page(found: RlSearchResult) -> Page:
    page = rl_page(found.closest or found.plans[0])
    if found.closest:
        rows = [{"change": fix.change} | _outcome(fix) for fix in found.fixes or ()]
        return with_fixes(page, found.fixes, tables_of(FIXES, rows, RANGES_KEY)) if found.fixes else page
    (marks, key), best = ranks(found.plans, "step_time_s"), found.plans[0]
    rows = [{"#": mark} | _arrangement(plan) | _outcome(plan) for mark, plan in zip(marks, found.plans, strict=True)]
    gains = [
        {"change": gain.change}
        | {
            "speed-up": times(gain.speedup or 1)
            + (", too close to call" if is_rival(gain, best, "step_time_s") else "")
        }
        | _outcome(gain)
        for gain in found.gains or ()
    ]
    note = f"A cap, lag and fp8 also change what the run learns. {RANGES_KEY}"
    tables = tables_of("The best arrangements", rows, key) + tables_of("What would gain", gains, note)
    return structs.replace(page, tables=tables)


def _arrangement(result: RlPrediction) -> dict[str, str]:
    return {part: words[0] for part, words in arrangement_parts(result).items()}


def _outcome(result: RlPrediction) -> dict[str, str]:
    run = {"run": long_duration((result.hours or 0) * HOUR_S), "cost": dollars(usd) if (usd := result.cost_usd) else ""}
    return {"step": ranged_figure(result, "step_time_s"), "idle": f"{result.idle_share:.0%}"} | run


def rl_search_plots(found: RlSearchResult) -> list[Plot]:
    return rl_plots(found.closest or found.plans[0])


def _phases(result: RlPrediction) -> Chart | None:
    rows = [Bar(PHASES[phase], time_s, duration(time_s)) for phase, time_s in (result.phases_s or {}).items() if time_s]
    return bar_chart("Where a step goes", phases_note(result), rows)


def _memory(result: RlPrediction) -> Chart | None:
    rows = [Bar(PHASES[phase], gib, f"{gib:,.1f} GiB") for phase, gib in result.memory_gib.items()]
    limit = result.usable_memory_gib, "usable"
    return bar_chart("Memory in each phase", "On the fullest GPU, for the trainer and the engine.", rows, limit=limit)


def _schedule(result: RlPrediction) -> Chart:
    events = rl_events(result)
    lanes = {
        track.group: [(s.start_s, s.end_s, s.name, f"{s.name}: {duration(s.end_s - s.start_s)}") for s in track.spans]
        for track in events.tracks
    }
    specs = (lanes_spec(lanes, _COLOURS, events.length_s, width) for width in (WIDE_PX, PHONE_PX))
    return Chart("One step", " ".join(["Gaps are idle GPUs.", *events.notes]), *specs)


def _rollouts(result: RlPrediction) -> Chart:
    events = rl_events(result)
    spec = counters_spec({"unfinished": events.counters[0]}, events.length_s, "% of the rollouts")
    return Chart("Unfinished rollouts", "On the replica that draws the longest response.", spec)
