"""Charts on two numeric axes, built a layer at a time, and free places for their labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from flopcast.base.num import Array
from flopcast.report.visual.bars import TIP, colour_by, shortened
from flopcast.report.visual.chart import HALF_PX, PHONE_PX, WIDE_PX, Chart, Spec, whole_spec
from flopcast.report.visual.theme import LIGHT

_LEFT_AXIS_PX = 55
_NUMBER = (
    "datum.value >= 1e9 ? format(datum.value / 1e9, '~g') + 'B' :"
    " format(datum.value, datum.value >= {suffix_from} ? '~s' : ',~g')"
)
Pixel = tuple[float, float]

_LETTER_PX, _LINE_PX, _NEAR_PX = 5.6, 13, 4
_REACHES_PX = (_NEAR_PX, 20, 38, 58, 80)  # from a dot's edge; beyond the first, a line leads to the label
_ANGLES = [math.radians(degrees) for degrees in (0, 180, 90, -90, 45, 135, -45, -135, 68, 112, 22, 158)]


class ChartAxis(NamedTuple):
    title: str
    low: float
    high: float
    is_log: bool = False
    ticks: Sequence[float] | None = None

    def share(self, value: float) -> float:
        low, at, high = map(math.log if self.is_log else float, (self.low, value, self.high))
        return (at - low) / (high - low)

    def at(self, share: float) -> float:
        return self.low * (self.high / self.low) ** share if self.is_log else self.low + share * (self.high - self.low)

    def encoding(self, field: str, count: int) -> Spec:
        scale = {"type": "log" if self.is_log else "linear", "domain": [self.low, self.high], "nice": False}
        axis: Spec = {"title": self.title, "labelOverlap": "greedy", "labelSeparation": 6, "labelFlush": False}
        number = _NUMBER.format(suffix_from="1e3" if self.high >= 1e5 else "1e5")  # never 8,000 beside 10k
        axis |= {"labelExpr": number}
        axis |= {"tickCount": count} if self.ticks is None else {"values": list(self.ticks)}
        return {"field": field, "type": "quantitative", "scale": scale, "axis": axis, "stack": None}


def linear(title: str, values: Iterable[float], *, zero: bool = True) -> ChartAxis:
    """An axis that holds the values, with a margin."""
    listed = list(values)
    low, high = min(listed), max(listed)
    margin = 0.14 * (high - low) or 0.1 * abs(high) or 1.0
    if zero:
        return ChartAxis(title, 0.0, 1.08 * high or 1.0)
    return ChartAxis(title, max(0.0, low - margin), high + margin)


def logarithmic(title: str, values: Iterable[float], *, ticks: Sequence[float] | None = None) -> ChartAxis:
    """Ticks are at 1, 2 and 5, or at powers of ten where those would crowd."""
    listed = [value for value in values if value > 0] or [1.0]
    margin = max(1.15, (max(listed) / min(listed)) ** 0.06)
    low, high = min(listed) / margin, max(listed) * margin
    if ticks is None:
        steps = (1,) if high / low > 500 else (1, 2, 5) if high / low > 6 else (1, 1.5, 2, 3, 4, 5, 6, 8)
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
    return ChartAxis(title, low, high, True, ticks)


class Dot(NamedTuple):
    x: float
    y: float
    tip: str = ""
    group: str = ""
    label: str = ""
    size: float = 60.0  # its area in square pixels


class Plane:
    def __init__(
        self,
        x: ChartAxis,
        y: ChartAxis,
        colours: Mapping[str, str] | None = None,
        *,
        wide: bool = False,
        height: int = 230,
    ) -> None:
        self.x, self.y, self._width, self._height = x, y, WIDE_PX if wide else HALF_PX, height
        self._colours = colours or {"": "blue"}
        self._layers: list[tuple[Spec, bool]] = []  # each with whether its group sets its colour
        self._dots: list[Dot] = []
        self._paths: list[list[tuple[float, float]]] = []  # of the lines, which labels keep clear of
        self._texts: list[tuple[float, float, str]] = []  # and likewise the words that are placed by hand

    def add(self, mark: Spec, rows: Sequence[Mapping[str, Any]], **channels: Spec) -> None:
        """Rows have some of x, y, x2, y2, group and tip. A mark without a colour takes its group's."""
        if rows:
            self._layers.append((self._layer(mark, rows, **channels), "color" not in mark))

    def _layer(self, mark: Spec, rows: Sequence[Mapping[str, Any]], **channels: Spec) -> Spec:
        encoding = {name: {"field": name} for name in ("x2", "y2") if name in rows[0]}
        for name, axis, count in (("x", self.x, self._width // 80), ("y", self.y, 5)):
            encoding |= {name: axis.encoding(name, count)} if name in rows[0] else {}
        has_tips = bool(rows[0].get("tip"))
        mark = mark | ({"color": LIGHT[mark["color"]]} if "color" in mark else {}) | {"aria": has_tips}
        return {"data": {"values": rows}, "mark": mark, "encoding": encoding | channels | (TIP if has_tips else {})}

    def line(self, dots: Sequence[Dot], **mark: Any) -> None:
        """One for each group, through its dots in their order."""
        rows = [{"x": dot.x, "y": dot.y, "group": dot.group, "order": index} for index, dot in enumerate(dots)]
        line = {"type": "line", "strokeWidth": 2, "strokeJoin": "round", **mark}
        self.add(line, rows, order={"field": "order", "type": "quantitative"}, detail={"field": "group"})
        self._paths += [[dot[:2] for dot in dots if dot.group == group] for group in {dot.group for dot in dots}]

    def dots(self, dots: Sequence[Dot], **mark: Any) -> None:
        rows = [{"x": dot.x, "y": dot.y, "group": dot.group, "tip": dot.tip, "size": dot.size} for dot in dots]
        circle = {"type": "circle", "opacity": 1, "stroke": LIGHT["card"], "strokeWidth": 1, **mark}
        self.add(circle, rows, size={"field": "size", "type": "quantitative", "scale": None})
        self._dots += dots

    def band(self, points: Iterable[tuple[float, float, float]]) -> None:
        """A likely range: x, low and high."""
        rows = [{"x": x, "y": low, "y2": high} for x, low, high in points]
        self.add({"type": "area", "color": "blue", "opacity": 0.14}, rows)

    def rule(self, name: str, colour: str = "red", **at: float) -> None:
        """A dashed line at `x` or at `y`, with its name."""
        self.add({"type": "rule", "color": colour, "strokeDash": [5, 4], "strokeWidth": 1.25}, [at])
        if "y" in at:
            place: Spec = {"x": 3, "align": "left", "dy": -8}
            self._paths.append([(self.x.low, at["y"]), (self.x.high, at["y"])])
        else:
            self._paths.append([(at["x"], self.y.low), (at["x"], self.y.high)])
            is_right = self.x.share(at["x"]) > 0.7
            place = {"y": -7, "align": "right" if is_right else "left", "dx": 3 if is_right else -3}
        self.add({"type": "text", "color": colour, "text": name, **place}, [at])

    def text(self, words: str, x: float, y: float) -> None:
        """Just above a point, and ending there."""
        self.add({"type": "text", "color": "muted", "align": "right", "dy": -9, "text": words}, [{"x": x, "y": y}])
        self._texts.append((x, y, words))

    def chart(self, title: str, note: str) -> Chart:
        """With the labels placed anew for a phone."""
        return Chart(title, note, self.spec(), self.spec(PHONE_PX))

    def spec(self, width: int | None = None) -> Spec:
        width = width or self._width
        grouped = [layer for layer, is_grouped in self._layers if is_grouped]
        groups = {row["group"] for layer in grouped for row in layer["data"]["values"]}
        colour = colour_by({name: colour for name, colour in self._colours.items() if name in groups}, width)
        if colour["legend"] and all(layer["mark"]["type"] == "line" for layer in grouped):
            colour["legend"] |= {"symbolType": "stroke", "symbolStrokeWidth": 3}
        for layer in grouped:
            layer["encoding"]["color"] = colour
        return whole_spec([*(layer for layer, _ in self._layers), *self._labels(width)], width, self._height)

    def _labels(self, width: int) -> list[Spec]:
        """A label that finds no free place is left to the tooltip."""
        if not any(dot.label for dot in self._dots):
            return []
        room = Room(width - _LEFT_AXIS_PX, self._height)

        def pixel(x: float, y: float) -> Pixel:
            return self.x.share(x) * room.width, (1 - self.y.share(y)) * room.height

        for x, y, words in self._texts:
            room.take_text(*pixel(x, y), words)
        for dot in self._dots:
            room.take_dot(*pixel(dot.x, dot.y), dot.size**0.5 / 2)
        for path in self._paths:
            room.take_line([pixel(*point) for point in path])
        labels, leaders = [], []
        for dot in (dot for dot in self._dots if dot.label):
            if place := room.place(*pixel(dot.x, dot.y), dot.size**0.5 / 2, label := shortened(dot.label)):
                labels.append({"x": dot.x, "y": dot.y, "label": label, **place._asdict()})
                if place.leader:
                    (x1, y1), (x2, y2) = (
                        (self.x.at(px / room.width), self.y.at(1 - py / room.height)) for px, py in place.leader
                    )
                    leaders.append({"x": x1, "y": y1, "x2": x2, "y2": y2})
        placed = {key: {"expr": f"datum.{key}"} for key in ("dx", "dy", "align")}
        lines = [self._layer({"type": "rule", "color": "grey", "strokeWidth": 0.75}, leaders)] if leaders else []
        ink = {"type": "text", "color": "ink", **placed}
        return [*lines, self._layer(ink, labels, text={"field": "label"})] if labels else []


class Place(NamedTuple):
    dx: float
    dy: float
    align: str
    leader: tuple[Pixel, Pixel] | None


class Room:
    """Which pixels of a chart are taken, counted from the top left."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self._taken = np.zeros((height + 1, width + 1), dtype=bool)
        self._written = self._taken.copy()  # by labels alone, which no leading line may cross

    def take_dot(self, x: float, y: float, radius: float) -> None:
        self._taken[self._box(x - radius, y - radius, x + radius, y + radius)] = True

    def take_text(self, right: float, below: float, words: str) -> None:
        self._taken[self._box(right - _LETTER_PX * len(words), below - _LINE_PX - 3, right, below)] = True

    def take_line(self, points: Sequence[Pixel]) -> None:
        for start, end in pairwise(points):
            self._taken[self._along(start, end)] = True

    def place(self, x: float, y: float, radius: float, words: str) -> Place | None:
        """The nearest free place around a dot, which is then taken."""
        size = _LETTER_PX * len(words)
        for reach in _REACHES_PX:
            for angle in _ANGLES:
                across, down = math.cos(angle), math.sin(angle)
                align, shift = ("left", 0.0) if across > 0.1 else ("right", 1.0) if across < -0.1 else ("center", 0.5)
                dx, dy = across * (radius + reach), down * (radius + reach + _LINE_PX / 2)
                left, top = x + dx - shift * size, y + dy - _LINE_PX / 2
                if left < 0 or top < 0 or left + size > self.width or top + _LINE_PX > self.height:
                    continue
                start, end = ((x + across * r, y + down * r) for r in (radius, radius + reach - 2))
                box, is_far = self._box(left, top, left + size, top + _LINE_PX), reach > _NEAR_PX
                if self._taken[box].any() or (is_far and self._written[self._along(start, end)].any()):
                    continue
                self._taken[box] = self._written[box] = True
                self.take_line([start, end] if is_far else [])
                return Place(round(dx, 1), round(dy, 1), align, (start, end) if is_far else None)
        return None

    def _box(self, left: float, top: float, right: float, bottom: float) -> tuple[slice, slice]:
        return slice(max(0, int(top)), max(0, int(bottom) + 1)), slice(max(0, int(left)), max(0, int(right) + 1))

    def _along(self, start: Pixel, end: Pixel) -> tuple[Array, Array]:
        xs, ys = np.linspace(start, end, 2 + int(math.dist(start, end) / 2)).astype(int).T
        return ys.clip(0, self.height), xs.clip(0, self.width)
