"""Charts of the simulated timeline: the pipeline's schedule, and counters such as memory."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from flopcast.interop.timeline.spans import Counter, Events, Span, Track
from flopcast.report.text import duration
from flopcast.report.visual.bars import TIP, colour_by, thinned
from flopcast.report.visual.chart import PHONE_PX, WIDE_PX, Chart, Spec, whole_spec
from flopcast.report.visual.plane import ChartAxis, Dot, Plane, linear
from flopcast.report.visual.theme import LIGHT, SERIES

Block = tuple[float, float, str, str]  # its start and end in seconds, its kind, and its tooltip

MOST_STAGES, MOST_SPANS, COUNTER_BINS = 16, 4000, 240
_MOST_PHONE_SPANS = 64  # in a lane
_COLOURS = {
    "forward": "sky",
    "backward": "blue",
    "weight gradients": "teal",
    "optimizer": "violet",
    "waiting for the slowest GPU": "grey",
    "copies and casts": "amber",
}
_KINDS = dict(zip(("forward", "backward", "weight_gradients", "optimizer", "stragglers"), _COLOURS, strict=False))
_OTHER = "copies and casts"
_BLENDED = "both passes"


def schedule(events: Events) -> Chart:
    every = [track for track in events.tracks if track.name == "compute"]
    tracks = thinned(every, MOST_STAGES)
    most, numbers = MOST_SPANS // len(tracks), _numbers(tracks, events.length_s)
    note = "One simulated step. A pass includes its layers' collectives; gaps are waits for other stages or replicas."
    note += f" {len(tracks)} of the {len(every)} stages are shown." if len(tracks) < len(every) else ""
    note += " Tasks too short to draw are merged." if any(len(track.spans) > most for track in tracks) else ""
    note += " Numbers are micro-batches." if numbers else ""

    def draw(width: int, most: int, numbers: Sequence[Spec] = ()) -> Spec:
        lanes = {track.group: list(_merged(track.spans, events.length_s, most)) for track in tracks}
        return lanes_spec(lanes, _COLOURS | {_BLENDED: "cool4"}, events.length_s, width, numbers)

    title = "Pipeline schedule" if len(every) > 1 else "Schedule"
    return Chart(title, note, draw(WIDE_PX, most, numbers), draw(PHONE_PX, _MOST_PHONE_SPANS))


def lanes_spec(
    lanes: Mapping[str, Sequence[Block]],
    colours: Mapping[str, str],
    length_s: float,
    width: int,
    numbers: Sequence[Spec] = (),
) -> Spec:
    """A row of blocks for each lane, against time. `numbers` are written on them."""
    rows: list[Spec] = [
        {"stage": lane, "x": start_s, "x2": end_s, "group": kind, "tip": tip}
        for lane, blocks in lanes.items()
        for start_s, end_s, kind, tip in blocks
    ]
    groups = {row["group"] for row in rows}
    fill = colour_by({name: colour for name, colour in colours.items() if name in groups}, width)
    x = ChartAxis("seconds", 0.0, length_s).encoding("x", width // 80)
    y = {"field": "stage", "type": "nominal", "axis": {"title": None}}
    y["scale"] = {"domain": list(lanes), "paddingInner": 0.18}
    # A thin line parts neighbours, where they are wide enough to survive it.
    is_roomy = np.quantile([row["x2"] - row["x"] for row in rows], 0.25) * width / length_s > 4
    mark = {"type": "rect", "stroke": LIGHT["card"], "strokeWidth": 0.75} if is_roomy else {"type": "rect"}
    encoding = {"x": x, "x2": {"field": "x2"}, "y": y, "fill": fill, **TIP}
    layers: list[Spec] = [{"data": {"values": rows}, "mark": mark, "encoding": encoding}]
    if numbers:
        ink = {"condition": {"test": "datum.forward", "value": LIGHT["ink"]}, "value": LIGHT["card"]}
        text = {"x": x, "y": y, "text": {"field": "n"}, "color": ink}
        layers.append({"data": {"values": numbers}, "mark": {"type": "text", "aria": False}, "encoding": text})
    return whole_spec(layers, width, len(lanes) * (34 if len(lanes) <= 4 else 24 if len(lanes) <= 8 else 18))


def _numbers(tracks: Sequence[Track], length_s: float) -> list[Spec]:
    """Each pass's micro-batch, if most passes have room for it."""
    passes = [(track.group, span) for track in tracks for span in track.spans if "micro_batch" in span.details]
    roomy = [
        {"stage": stage, "x": (span.start_s + span.end_s) / 2, "n": number, "forward": span.kind == "forward"}
        for stage, span in passes
        if (span.end_s - span.start_s) / length_s * WIDE_PX > 4 + 6.5 * len(number := str(span.details["micro_batch"]))
    ]
    return roomy if len(roomy) > 0.8 * len(passes) else []


def _merged(spans: Sequence[Span], length_s: float, most: int) -> Iterator[Block]:
    """At most about `most` blocks. Where tasks are merged, a block is as long as they are busy, so waits still show."""
    if len(spans) <= most:
        for span in spans:
            tip = f"{span.name}: {duration(span.end_s - span.start_s)}"
            yield span.start_s, span.end_s, _KINDS.get(span.kind, _OTHER), tip
        return
    bins: dict[int, list[Span]] = {}
    for span in spans:
        bins.setdefault(int(span.start_s / length_s * most), []).append(span)
    for members in bins.values():
        kinds, busy_s = {_KINDS.get(span.kind, _OTHER) for span in members}, sum(m.end_s - m.start_s for m in members)
        names = members[0].name if len(members) == 1 else f"{members[0].name} to {members[-1].name}"
        start_s = members[0].start_s
        yield start_s, start_s + busy_s, kinds.pop() if len(kinds) == 1 else _BLENDED, f"{names}: {duration(busy_s)}"


def counters_spec(counters: Mapping[str, Counter], length_s: float, title: str, limit: str = "") -> Spec:
    """A line for each, by its name in the legend. `limit` names the line of the first one's limit."""
    top = next(iter(counters.values())).limit if limit else None
    heights = [*(max(counter.values, default=0.0) for counter in counters.values()), top or 0.0]
    plane = Plane(
        ChartAxis("seconds", 0.0, length_s), linear(title, heights), dict(zip(counters, SERIES, strict=False))
    )
    for name, counter in counters.items():
        dots = [Dot(x, y, group=name) for x, y in _peaks(counter, length_s)]
        if len(counters) == 1:
            area = {"type": "area", "color": "blue", "opacity": 0.14, "interpolate": "step-after"}
            plane.add(area, [{"x": dot.x, "y": dot.y} for dot in dots])
        plane.line(dots, interpolate="step-after", strokeWidth=1.5)
    if top:
        plane.rule(f"{limit} {top:,.1f}", y=top)
    return plane.spec()


def _peaks(counter: Counter, length_s: float) -> list[tuple[float, float]]:
    """The counter itself, or the most that it holds in each of many short stretches, so that no peak is lost."""
    times_s, values = np.array([0.0, *counter.times_s]), np.array([0.0, *counter.values])
    if len(times_s) > 1 and times_s[1] <= 0:
        times_s, values = times_s[1:], values[1:]
    if len(times_s) > COUNTER_BINS:
        edges_s = np.linspace(0, length_s, COUNTER_BINS, endpoint=False)
        most = values[np.searchsorted(times_s, edges_s, side="right") - 1]
        np.maximum.at(most, np.searchsorted(edges_s, times_s, side="right") - 1, values)
        times_s, values = edges_s, most
    return [*zip(np.minimum(times_s, length_s).tolist(), values.tolist(), strict=True), (length_s, float(values[-1]))]
