"""The page and charts of a serving forecast. The text is apart, so that it need not load them."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec import to_builtins

from flopcast.interop.timeline.events import events_of
from flopcast.interop.timeline.spans import Events
from flopcast.job.schema import Plan
from flopcast.report.serving import CAUSES, MEMORY_PARTS, has_answers, heading_lines, pools_text, router_rows
from flopcast.report.text import counted, duration, figure
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.over_time import counters_spec
from flopcast.report.visual.page import (
    LIKELY_MEANS,
    Figure,
    Page,
    dollars,
    likely,
    optional_figure,
    price_text,
    ranged,
    tables_of,
)
from flopcast.report.visual.plane import Dot, Plane, linear, logarithmic
from flopcast.results.likely import likely_range
from flopcast.studies.curves import LoadPoint, load_curve
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.speed import key_of, reached_by

_TIMES = {"ttft": "Time to the first token", "tpot": "Time for each later token"}
_PERCENTILES = {"p50": "blue", "p90": "teal", "p99": "amber"}
_CAUSE_COLOURS = {"arithmetic": "blue", "memory": "teal", "communication": "amber", "waiting": "grey"}
_CAUSE_GROUPS = {
    "products": "arithmetic",
    "prompt_attention": "arithmetic",
    "communication": "communication",
    "host": "waiting",
}


def fleet_name(plan: Plan) -> str:
    return pools_text(to_builtins(plan)).replace("x ", " × ")


def is_unbounded(result: ServingPrediction) -> bool:
    """Overloaded by requests that never stop: TTFT is then set by how long the simulation ran."""
    return bool(result.overloaded and result.job.serve and not result.job.serve.requests and not result.job.serve.trace)


def generates(result: ServingPrediction) -> bool:
    """An encoder does not. Its result counts each request as one output token."""
    return has_answers(to_builtins(result.job.serve))


def in_its_unit(text: str, result: ServingPrediction) -> str:
    return text if generates(result) else re.sub(r"(?:[Oo]utput )?tokens", "requests", text)


def serving_page(result: ServingPrediction, *, has_load: bool = True) -> Page:
    title, subtitle = heading_lines(result.to_dict(), has_load=has_load)
    serve = result.job.serve
    assert serve
    batch = f"batches of up to {serve.max_batch_size:,} requests and {serve.max_batch_tokens:,} tokens"
    return Page(
        kind="Serving forecast",
        title=title,
        subtitle=subtitle,
        verdict=_verdict(result),
        is_bad=not result.fits or bool(result.overloaded),
        figures=list(_figures(result)),
        price=price_text(prices_of(result)) if result.fits else "",
        trust=LIKELY_MEANS if result.fits else "",
        plan=f"{fleet_name(result.job.plan)} on {counted(result.gpus, 'GPU')}, {batch}",
        limit=_limit(result),
        tables=[
            *tables_of("Changes that would fit", [{"change": change} for change in result.would_fit or ()]),
            *tables_of("These replicas behind each router", router_rows(result.to_dict())),
        ],
        assumed=result.assumed,
        warnings=result.warnings,
        job=result.job,
    )


def prices_of(result: ServingPrediction) -> dict[str, float | None]:
    prefill = result.job.plan.prefill
    own = {result.gpu_name: result.job.system.usd_per_gpu_hour}
    return own | ({"prefill": prefill.usd_per_gpu_hour} if prefill else {})


def _verdict(result: ServingPrediction) -> str:
    if not result.fits:
        return f"It does not fit: each GPU lacks {figure(result.shortfall_gib or 0)} GiB."
    is_mixed = result.job.plan.prefill and result.job.plan.prefill.gpu
    gpus = f"{result.gpus:,} GPUs" if is_mixed else f"{result.gpus:,} × {result.gpu_name}"
    if result.overloaded:
        peak = f", and the trace's peak brings {figure(result.peak.requests_per_s)}" if result.peak else ""
        return f"Overloaded: {gpus} can serve at most {figure(result.max_requests_per_s or 0)} requests a second{peak}."
    later = f" and each later one in {duration(result.tpot_s)}" if result.tpot_s else ""
    first = "the first token" if generates(result) else "an answer"
    speed = f"On {gpus}, {first} comes in {duration(result.ttft_s or 0)}{later} on average."
    if result.usd_per_hour is None or result.usd_per_million_tokens is None:
        return speed
    bill = (
        f"{dollars(result.usd_per_hour)} an hour, or {dollars(result.usd_per_million_tokens)} a million output tokens"
    )
    return f"{speed} That costs {in_its_unit(bill, result)}."


def _figures(result: ServingPrediction) -> Iterator[Figure]:
    for label, time_s, likely_s, limit in (
        (
            "First token (TTFT)" if generates(result) else "An answer (TTFT)",
            result.ttft_s,
            result.ttft_range_s,
            "max_ttft_s",
        ),
        ("Each later (TPOT)", result.tpot_s, result.tpot_range_s, "max_tpot_s"),
    ):
        if time_s and "TTFT" in label and is_unbounded(result):
            yield Figure(label, "unbounded", "the queue keeps growing", is_bad=True)
        elif time_s and likely_s:
            limit_s = getattr(result.job.serve, limit)
            reached_s = reached_by(result)[limit]
            is_missed = bool(limit_s and reached_s > limit_s)
            held = "" if reached_s == time_s else f" with {duration(reached_s)}"  # a percentile, or a trace's peak
            missed = f"misses its limit of {duration(limit_s)}{held}; " if is_missed else ""
            yield Figure(label, duration(time_s), missed + likely(*likely_s), is_missed)
    if result.output_tokens_per_s:
        each_gpu = optional_figure(result.tokens_per_s_per_gpu, "{} a GPU")
        if generates(result):
            yield Figure("Output tokens/s", figure(result.output_tokens_per_s), each_gpu)
        most = optional_figure(result.max_requests_per_s, "saturates at {}")
        in_flight = optional_figure(result.in_flight, "{} in flight")
        yield Figure("Requests a second", figure(result.requests_per_s or 0), most or in_flight)
    if result.usd_per_million_tokens is not None:
        ends = likely_range(result, "usd_per_million_tokens")
        label = in_its_unit("A million tokens", result)
        yield Figure(label, dollars(result.usd_per_million_tokens), likely(*ends, dollars) if ends else "")
    if tiers := result.tier_hit_rates:
        where = f"{tiers['gpu']:.0%} on the GPUs, {tiers['host']:.0%} from the host" if tiers["host"] else "on the GPUs"
        yield Figure("Prompt tokens cached", f"{sum(tiers.values()):.0%}", where)
    if not result.fits:
        yield Figure("Weights a GPU", f"{figure(result.weights_gib)} GiB")
    if result.kv_gib_per_request:
        room = f"a replica has room for {counted(result.most_requests, 'request')}"
        yield Figure("KV cache a GPU", f"{figure(result.kv_cache_gib)} GiB", room)


def _limit(result: ServingPrediction) -> str:
    if not result.time_shares:
        taken = f"weights and working memory take {figure(result.weights_gib + result.working_memory_gib)} GiB a GPU"
        return f"Memory: {taken}, which leaves too little KV cache for one request of the longest length."
    shares = sorted(result.time_shares.items(), key=lambda item: -item[1])[:2]
    text = f"Busy GPUs' time goes to {' and '.join(f'{CAUSES[cause]} ({share:.0%})' for cause, share in shares)}."
    if result.max_requests_per_s and result.requests_per_s and not result.overloaded:
        name, rate = ("trace's peak", result.peak.requests_per_s) if result.peak else ("load", result.requests_per_s)
        text += f" The {name} is {rate / result.max_requests_per_s:.0%} of what would saturate the fleet."
    if result.evictions_per_request:
        text += f" The KV cache runs out: {figure(result.evictions_per_request)} preemptions a request."
    return text


def serving_plots(result: ServingPrediction, fleets: Plot | None = None, frontier: Plot | None = None) -> list[Plot]:
    """A search adds its chart of `fleets`, and may have a `frontier` of its own."""
    memory = Plot("memory", lambda: _memory(result))
    if not result.fits:
        return [memory]
    curve, events = cache(lambda: load_curve(result)), cache(lambda: events_of(result))
    frontier = frontier or Plot("frontier", lambda: _own_frontier(curve(), result), is_slow=True)
    busy_time = Plot("busy_time", lambda: _busy_time(result))
    # In pairs, which a page sets side by side.
    return [
        fleets or busy_time,
        frontier,
        Plot("ttft_against_load", lambda: _against_load(curve(), result, "ttft"), is_slow=True),
        Plot("tpot_against_load", lambda: _against_load(curve(), result, "tpot"), is_slow=True),
        Plot("ttft", lambda: _percentiles(result, "ttft")),
        Plot("tpot", lambda: _percentiles(result, "tpot")),
        Plot("kv_use", lambda: _kv_use(events()), is_slow=True),
        Plot("requests", lambda: _requests(events(), is_unbounded(result)), is_slow=True),
        *([busy_time] if fleets else []),
        memory,
    ]


def frontier_chart(note: str, dots: Sequence[Dot], lines: Sequence[str], colours: dict[str, str]) -> Chart:
    """`lines` names the line that each dot lies on."""
    x = linear("tokens a second for each user", (dot.x for dot in dots))
    y = linear("tokens a second for each GPU", (dot.y for dot in dots))
    plane = Plane(x, y, colours)
    plane.line([dot._replace(group=line) for dot, line in zip(dots, lines, strict=True)], color="grey", strokeWidth=1.5)
    plane.dots(dots)
    return plane.chart("Speed against throughput", note)


def _load_name(result: ServingPrediction) -> str:
    return "requests a second" if result.max_requests_per_s else "requests in flight"


def _own_frontier(curve: Sequence[LoadPoint], own: ServingPrediction) -> Chart | None:
    dots = []
    for load, result in curve:
        if result.tokens_per_s_per_user and result.tokens_per_s_per_gpu:
            x, y, amount = result.tokens_per_s_per_user, result.tokens_per_s_per_gpu, f"{float(f'{load:.3g}'):,g}"
            tip = f"{amount} {_load_name(own)}: {figure(x)} tokens/s a user, {figure(y)} a GPU"
            dots.append(
                Dot(x, y, tip, "this load" if result is own else "other loads", amount, 150 if result is own else 60)
            )
    if len(dots) < 2:
        return None
    note = f"This deployment as its load rises. Labels are {_load_name(own)}."
    return frontier_chart(note, dots, [""] * len(dots), {"this load": "blue", "other loads": "sky"})


def _against_load(curve: Sequence[LoadPoint], own: ServingPrediction, metric: str) -> Chart | None:
    # Past its capacity, a queue's length is set by how long the simulation runs.
    stable = [point for point in curve if not point.result.overloaded and getattr(point.result, f"{metric}_p50_s")]
    if len(stable) < 2:
        return None
    limit_ms, statistic = _limit_ms(own, metric)
    colours = _PERCENTILES | ({statistic: "violet"} if limit_ms and statistic not in _PERCENTILES else {})
    dots = [
        Dot(load, 1e3 * time_s, f"{figure(load)} {_load_name(own)}: {name} {duration(time_s)}", name, size=40)
        for name in colours
        for load, result in stable
        if (time_s := getattr(result, key_of(metric, name)))
    ]
    heights, loads = [*(dot.y for dot in dots), *([limit_ms] if limit_ms else [])], [point.load for point in stable]
    x = linear(_load_name(own), loads) if own.max_requests_per_s else logarithmic(_load_name(own), loads)
    plane = Plane(x, (logarithmic if max(heights) > 20 * min(heights) else linear)("milliseconds", heights), colours)
    for load in (point.load for point in stable if point.result is own):
        plane.rule("this load", "muted", x=load)
    if limit_ms:
        plane.rule(f"limit on the {statistic}", y=limit_ms)
    plane.line(dots)
    plane.dots(dots)
    most = optional_figure(own.max_requests_per_s, " It saturates at {} a second.")
    return Chart(f"{_TIMES[metric]}, against load", f"This deployment, simulated at each load.{most}", plane.spec())


def _limit_ms(result: ServingPrediction, metric: str) -> tuple[float, str]:
    serve = result.job.serve
    assert serve
    return 1e3 * (getattr(serve, f"max_{metric}_s") or 0.0), serve.limits_on or "mean"


def _percentiles(result: ServingPrediction, metric: str) -> Chart | None:
    if not (mean_s := getattr(result, f"{metric}_s")) or (metric == "ttft" and is_unbounded(result)):
        return None
    range_s = getattr(result, f"{metric}_range_s")  # the text stands at its end, so it must name that too
    rows = [Bar("mean", mean_s, ranged(mean_s, range_s), "mean", range_s)]
    for name in ("p50", "p90", "p95", "p99"):
        rows.append(Bar(name, time_s := getattr(result, f"{metric}_{name}_s"), duration(time_s), "percentiles"))
    limit_ms, statistic = _limit_ms(result, metric)
    limit = (limit_ms / 1e3, f"limit on the {statistic}") if limit_ms else None
    note = "Over the requests at this load. The thin line is the mean's likely range."
    return bar_chart(_TIMES[metric], note, rows, {"mean": "blue", "percentiles": "sky"}, limit=limit)


def _length_s(events: Events, group: str) -> float:
    """Each pool is simulated alone, so one may end long before the other."""
    return max(counter.times_s[-1] for counter in events.counters if counter.group == group)


def _kv_use(events: Events) -> Chart:
    *_, counter = (each for each in events.counters if each.name == "KV cache")  # the decoding pool's, if there is one
    spec = counters_spec({counter.group: counter}, _length_s(events, counter.group), "GiB a GPU", "the cache holds")
    peak = f" It peaks at {max(counter.values) / counter.limit:.0%} of the cache." if counter.limit else ""
    return Chart("KV cache in use", f"On one {counter.group}, over the simulation.{peak}", spec)


def _requests(events: Events, is_endless: bool) -> Chart:
    counters = {counter.name: counter for counter in events.counters if counter.name in ("running", "waiting")}
    group = counters["running"].group
    note = f"On one {group}, over the simulation."
    note += " The queue drains only because the simulated arrivals end." if is_endless else ""
    return Chart("Requests running and waiting", note, counters_spec(counters, _length_s(events, group), "requests"))


def _busy_time(result: ServingPrediction) -> Chart | None:
    shares = sorted((result.time_shares or {}).items(), key=lambda item: -item[1])
    rows = [
        Bar(CAUSES[cause], share, f"{share:.1%}", _CAUSE_GROUPS.get(cause, "memory"))
        for cause, share in shares
        if share >= 0.001
    ]
    return bar_chart("Where the GPUs' time goes", "Shares of the time that they are busy.", rows, _CAUSE_COLOURS)


def _memory(result: ServingPrediction) -> Chart | None:
    parts = {name: getattr(result, key) for name, key in MEMORY_PARTS.items()}
    rows = [Bar(name, gib, f"{figure(gib)} GiB", "needed") for name, gib in parts.items()]
    rows += [Bar("lacking", gib, f"{figure(gib)} GiB", "lacking")] if (gib := result.shortfall_gib or 0.0) else []
    note = f"A replica's cache holds {result.kv_cache_tokens:,} tokens, or {result.most_requests:,} of these requests."
    if not result.fits:
        note = "Lacking is what finds no room, once one request's cache is counted."
    title = "What each GPU holds" if result.fits else "What each GPU needs"
    return bar_chart(title, note, rows, {"needed": "blue", "lacking": "red"})
