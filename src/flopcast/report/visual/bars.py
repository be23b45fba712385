"""Charts with a row or a cell for each name: ranked bars and heat maps.

Users' text is only ever data in a spec: never a field's name or a part of an expression.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from flopcast.report.visual.chart import HALF_PX, PHONE_PX, WIDE_PX, Chart, Spec, whole_spec
from flopcast.report.visual.theme import LIGHT, STRONG

T = TypeVar("T")

MOST_BARS, MOST_CELLS_ACROSS = 40, 32
_ROW_PX, _PHONE_ROW_PX, _LETTER_PX, _LONGEST_LABEL = 22, 34, 6.0, 34
_LONGEST_LABELS = {PHONE_PX: 56, HALF_PX: _LONGEST_LABEL, WIDE_PX: 68}
TIP = {"description": {"field": "tip"}, "tooltip": {"field": "tip"}}


class Bar(NamedTuple):
    label: str
    value: float
    text: str  # at the bar's end
    group: str = ""  # sets its colour
    range: tuple[float, float] | None = None


def colour_by(colours: Mapping[str, str], width: int, labels: Iterable[str] = ()) -> Spec:
    """For a `group` field, from each group's colour by name. The legend wraps, and starts above any rows' `labels`."""
    scale = {"domain": list(colours), "range": [LIGHT[colour] for colour in colours.values()]}
    if len(colours) < 2:
        return {"field": "group", "type": "nominal", "scale": scale, "legend": None}
    sizes_px = [min(len(name), _LONGEST_LABEL) * 5.3 + 28 for name in colours]
    room_px = width * (0.72 if width == HALF_PX else 0.85)
    rows = 1 if sum(sizes_px) <= room_px else math.ceil(len(colours) / max(1, int(room_px / max(sizes_px))))
    legend: Spec = {"columns": math.ceil(len(colours) / rows)}
    if indent := max(map(len, labels), default=0):
        legend |= {"orient": "none", "direction": "horizontal", "legendX": -5.2 * indent, "legendY": -10 - 13 * rows}
    return {"field": "group", "type": "nominal", "scale": scale, "legend": legend}


def _room_for(colour: Spec) -> list[Spec]:
    """Vega leaves no room for a legend that is placed by hand, but it does for an unseen mark."""
    if "legendX" not in (colour["legend"] or ()):
        return []
    corner = {axis: {"value": colour["legend"][f"legend{axis.upper()}"]} for axis in "xy"}
    unseen = {"type": "point", "size": 1, "opacity": 0, "aria": False}
    return [{"data": {"values": [{}]}, "mark": unseen, "encoding": corner}]


def shortened(text: str, most: int = _LONGEST_LABEL) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 + most // 2 - most :]}"


def _distinct(labels: Sequence[str], most: int = _LONGEST_LABEL) -> list[str]:
    """A scale would merge labels that are alike."""
    seen: dict[str, None] = {}
    for label in (shortened(label, most) for label in labels):
        while label in seen:
            label += " "
        seen[label] = None
    return list(seen)


def bar_chart(
    title: str,
    note: str,
    rows: Sequence[Bar],
    colours: Mapping[str, str] | None = None,
    *,
    start: float = 0.0,
    limit: tuple[float, str] | None = None,
    wide: bool = False,
) -> Chart | None:
    """Bars from `start`, each with its figure at its end, so that they need no axis. `limit` is a line and its name."""
    if not rows:
        return None
    bars = partial(_bars, rows[:MOST_BARS], colours, start, limit)
    return Chart(title, note, bars(WIDE_PX if wide else HALF_PX), bars(PHONE_PX))


def _bars(
    rows: Sequence[Bar], colours: Mapping[str, str] | None, start: float, limit: tuple[float, str] | None, width: int
) -> Spec:
    """On a phone, each label is above its bar, and not beside it."""
    is_phone, values = width == PHONE_PX, []
    labels = _distinct([row.label for row in rows], _LONGEST_LABELS[width])
    beside = [] if is_phone else labels
    for label, row in zip(labels, rows, strict=True):
        low, high = row.range or (row.value, row.value)
        values.append(
            {"label": label, "value": row.value, "text": row.text, "group": row.group, "low": low, "high": high}
            | {"start": start, "end": max(start, high, row.value), "tip": f"{row.label}: {row.text}"}
        )
    marks = [start, *(limit or ())[:1], *(end for row in rows for end in (row.value, *(row.range or ())))]
    low, high = min(marks), max(marks)
    plot_px = width - _LETTER_PX * max(map(len, beside), default=0)
    text_share = min(0.75 if is_phone else 0.6, (14 + _LETTER_PX * max(len(row.text) for row in rows)) / plot_px)
    scale = {"domain": [low, low + (high - low or 1) / (1 - text_share)], "nice": False, "zero": False}

    def x(field: str) -> Spec:
        return {"field": field, "type": "quantitative", "scale": scale, "axis": None}

    axis = {"title": None, "labelColor": LIGHT["ink"], "labelFontSize": 12, "labelLimit": 0, "labelPadding": 8}
    bands: Spec = {"domain": labels, "paddingInner": 0.3}
    if is_phone:
        axis |= {"labelAlign": "left", "labelPadding": 0, "labelOffset": -15, "zindex": 1}
        bands |= {"paddingInner": 0.62, "paddingOuter": 0.3, "align": 1}
    y = {"field": "label", "type": "nominal", "scale": bands, "axis": axis}
    used = {name: each for name, each in (colours or {"": "blue"}).items() if any(row.group == name for row in rows)}
    span = {"x": x("value"), "x2": {"field": "start"}, "color": colour_by(used, width, beside)}
    layers: list[Spec] = [{"mark": {"type": "bar", "cornerRadius": 2}, "encoding": span | TIP}]
    if any(row.range for row in rows):
        whisker = {"type": "rule", "color": LIGHT["ink"], "strokeWidth": 1.25, "aria": False}
        layers.append({"mark": whisker, "encoding": {"x": x("low"), "x2": {"field": "high"}}})
    text = {"type": "text", "align": "left", "dx": 6, "color": LIGHT["muted"], "aria": False}
    halo = text | {"stroke": LIGHT["card"], "strokeWidth": 5, "strokeJoin": "round"}  # where the limit's line crosses
    for mark in (halo, text) if limit else (text,):
        layers.append({"mark": mark, "encoding": {"x": x("end"), "text": {"field": "text"}}})
    chart: list[Spec] = [{"data": {"values": values}, "encoding": {"y": y}, "layer": layers}]
    if limit:
        line = {"type": "rule", "color": LIGHT["muted"], "strokeDash": [3, 3], "aria": False}
        name = {"type": "text", "y": "height", "dy": 11, "color": LIGHT["muted"], "text": limit[1], "aria": False}
        at = {"data": {"values": [{"at": limit[0]}]}, "encoding": {"x": x("at")}}
        chart.insert(0, at | {"layer": [{"mark": line}, {"mark": name}]})
    height = len(rows) * (_PHONE_ROW_PX if is_phone else min(max(_ROW_PX, 200 // len(rows)), 40))
    return whole_spec(chart + _room_for(span["color"]), width, height)


class Cell(NamedTuple):
    column: str
    row: str
    value: float | None  # None is drawn empty
    text: str
    tip: str
    is_marked: bool = False


class Bands(NamedTuple):
    """A colour for each stretch of values: one more colour than there are edges."""

    edges: Sequence[float]
    colours: Mapping[str, str]  # by the name in the legend


def heat_maps(
    cells: Sequence[Cell], columns: Sequence[str], rows: Sequence[str], bands: Bands, titles: Sequence[str]
) -> list[Spec]:
    """For a desk and, if it has few columns, for a phone. `titles` are those of the columns and the rows."""
    widths = [WIDE_PX] if len(columns) > 9 else [HALF_PX, PHONE_PX]
    return [_heat_map(cells, columns, rows, bands, titles, width) for width in widths]


def _heat_map(
    cells: Sequence[Cell], columns: Sequence[str], rows: Sequence[str], bands: Bands, titles: Sequence[str], width: int
) -> Spec:
    names, values = list(bands.colours), []
    across, down = (dict(zip(names, _distinct(names), strict=True)) for names in (columns, rows))
    for cell in cells:
        group = "none" if cell.value is None else names[bisect_right(bands.edges, cell.value)]
        values.append(
            {"column": across[cell.column], "row": down[cell.row], "group": group, "text": cell.text, "tip": cell.tip}
            | {"strong": bands.colours.get(group) in STRONG, "marked": cell.is_marked}
        )
    groups = {value["group"] for value in values}
    colours = {name: colour for name, colour in {**bands.colours, "none": "rule"}.items() if name in groups}
    cell_px = (width - 30 - _LETTER_PX * max(map(len, down.values()))) / len(columns)
    is_crowded = _LETTER_PX * max(map(len, across.values())) > cell_px
    x_axis = {"title": titles[0], "labelAngle": -40 if is_crowded else 0, "labelLimit": 0}
    encoding = {
        "x": {"field": "column", "type": "ordinal", "scale": {"domain": [*across.values()]}, "axis": x_axis},
        "y": {"field": "row", "type": "ordinal", "scale": {"domain": [*down.values()]}},
    }
    encoding["y"]["axis"] = {"title": titles[1], "labelLimit": 0}
    fill = colour_by(colours, width, down.values())
    tile = {"type": "rect", "stroke": LIGHT["card"], "strokeWidth": 1.5, "cornerRadius": 3}
    layers: list[Spec] = [{"mark": tile, "encoding": {"fill": fill, **TIP}}]
    if _LETTER_PX * max(len(cell.text) for cell in cells) + 2 <= cell_px:
        ink = {"condition": {"test": "datum.strong", "value": LIGHT["card"]}, "value": LIGHT["ink"]}
        layers.append({"mark": {"type": "text", "aria": False}, "encoding": {"text": {"field": "text"}, "color": ink}})
    if any(cell.is_marked for cell in cells):
        frame = tile | {"filled": False, "stroke": LIGHT["ink"], "strokeWidth": 2, "aria": False}
        layers.append({"transform": [{"filter": "datum.marked"}], "mark": frame})
    height = len(rows) * min(max(18, 200 // len(rows)), 52)
    return whole_spec(
        [{"data": {"values": values}, "encoding": encoding, "layer": layers}, *_room_for(fill)], width, height
    )


def thinned(items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]
