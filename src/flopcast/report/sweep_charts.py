"""A sweep's charts: heat maps over pairs of fields, a curve over one, and the Pareto set."""

import csv
import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np

from flopcast.base.errors import InputError
from flopcast.base.extras import optional
from flopcast.report.field_names import name_of, names_of
from flopcast.report.figures import MEASURES
from flopcast.report.sweeps import Row, amount_text, given_text, place_text
from flopcast.report.visual.bars import MOST_BARS, MOST_CELLS_ACROSS, Bands, Bar, Cell, bar_chart, heat_maps, thinned
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import capitalized
from flopcast.report.visual.plane import ChartAxis, Dot, Plane, linear, logarithmic
from flopcast.studies.sweeps.run import Sweep

MOST_FIELDS, MOST_MAPS, MOST_DOTS = 6, 6, 800
Best = dict[tuple[str, ...], float | None]  # by the values of some fields; None where no point there has an answer


def sweep_plots(found: Sweep) -> list[Plot]:
    views = cache(lambda: _views(found))

    def draw(index: int, size: int) -> Chart | None:
        fields, best = views()[index] if index < len(views()) else ((), {})
        return (_heat_map if size == 2 else _curve)(found, fields, best) if len(fields) == size else None

    count = min(MOST_MAPS, math.comb(len(found.fields), 2))
    maps = [Plot(f"heat_map_{index + 1}" if index else "heat_map", partial(draw, index, 2)) for index in range(count)]
    return [Plot("curve", partial(draw, 0, 1)), *maps, Plot("pareto", lambda: _pareto(found))]


def _views(found: Sweep) -> list[tuple[tuple[str, ...], Best]]:
    """Each pair of fields, or the only one. A field that moves in step with an earlier one adds no axis."""
    fields = found.fields[:MOST_FIELDS]
    bests = _bests(found, [*combinations(fields, 1), *combinations(fields, 2)])
    fields = sorted(fields, key=lambda name: len(bests[name,]) < 2)
    tied = {b for a, b in combinations(fields, 2) if len(bests.get((a, b)) or bests.get((b, a), {})) == len(bests[a,])}
    axes = [name for name in found.fields[:MOST_FIELDS] if name not in tied]
    return [(group, bests[group]) for group in combinations(axes, 2 if len(axes) > 1 else 1)]


def _rows(found: Sweep) -> Iterator[Row]:
    """A large sweep keeps its rows only in its file."""
    if found.rows is not None or found.output is None:
        yield from found.rows or ()
        return
    columns = [*dict.fromkeys((*found.fields, found.measure))]
    try:
        if found.output.lower().endswith(".parquet"):
            yield from optional("polars").read_parquet(found.output, columns=columns).iter_rows(named=True)
        else:
            with Path(found.output).open(encoding="utf-8", newline="") as file:
                yield from ({name: row[name] for name in columns} for row in csv.DictReader(file))
    except (OSError, KeyError, UnicodeError):
        raise InputError(f"{found.output} has gone or changed since the sweep; run it again.") from None


def _bests(found: Sweep, groups: list[tuple[str, ...]]) -> dict[tuple[str, ...], Best]:
    """One pass over the rows, however many there are."""
    better = max if MEASURES[found.measure].is_more_better else min
    bests: dict[tuple[str, ...], Best] = {group: {} for group in groups}
    for row in _rows(found):
        value = float(row[found.measure]) if row.get(found.measure) else None
        for group, best in bests.items():
            key = tuple(given_text(row[name]) for name in group)
            best[key] = better(old, value) if (old := best.get(key)) and value else old or value
    return bests


def _parsed(text: str) -> float:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return math.nan


def _values(best: Best, side: int) -> list[str]:
    """Numbers in order; anything else as it was given."""
    values = list(dict.fromkeys(key[side] for key in best))
    return sorted(values, key=_parsed) if all(math.isfinite(_parsed(value)) for value in values) else values


def _heat_map(found: Sweep, fields: tuple[str, ...], best: Best) -> Chart | None:
    every = [_values(best, side) for side in (0, 1)]
    columns, rows = (thinned(values, MOST_CELLS_ACROSS) for values in every)
    cells = []
    for x, y in ((x, y) for y in rows for x in columns if (x, y) in best):
        text = amount_text(found.measure, value := best[x, y])
        cells.append(Cell(x, y, value, text, f"{x}, {y}: {text or 'no answer'}"))
    if not (values := [cell.value for cell in cells if cell.value]):
        return None
    note = "A stronger colour is better."
    note += " Each cell is the best over any other fields." if len(found.fields) > 2 else ""
    note += " Grey cells have no answer." if len(values) < len(cells) else ""
    note += " Some values are left out." if [columns, rows] != every else ""
    names = [names_of(found.fields)[field] for field in fields]
    specs = heat_maps(cells, columns, rows[::-1], _bands(found, min(values), max(values)), names)
    return Chart(f"{capitalized(MEASURES[found.measure].name)} by {' and '.join(names)}", note, *specs)


def _bands(found: Sweep, low: float, high: float) -> Bands:
    """Equal ratios, with the best in the strongest colour. Bands that would read alike are one."""
    ends = list({amount_text(found.measure, level): level for level in np.geomspace(low, high, 7).tolist()}.items())
    names = [
        f"{a} to {b}" if a.split()[1:] != b.split()[1:] else f"{a.split()[0]} to {b}"
        for (a, _), (b, _) in pairwise(ends)
    ]
    colours = thinned([f"cool{step}" for step in range(1, 7)], len(names)) if len(names) > 1 else ["cool3"]
    shades = colours if MEASURES[found.measure].is_more_better else colours[::-1]
    return Bands([edge for _, edge in ends[1:-1]], dict(zip(names or [ends[0][0]], shades, strict=True)))


def _axis(title: str, values: list[float]) -> ChartAxis:
    return logarithmic(title, values) if 0 < 8 * min(values) < max(values) else linear(title, values, zero=False)


def _curve(found: Sweep, fields: tuple[str, ...], best: Best) -> Chart | None:
    points = [(name, value) for name in _values(best, 0) if (value := best[name,])] if fields else []
    if not points:
        return None
    title = f"{capitalized(MEASURES[found.measure].name)} by {name_of(fields[0])}"
    note = "Points without an answer are left out." if len(points) < len(best) else ""
    if len(points) < 3 or not all(math.isfinite(_parsed(name)) for name, _ in points):
        rows = [Bar(name, value, amount_text(found.measure, value)) for name, value in thinned(points, MOST_BARS)]
        return bar_chart(title, note, rows, wide=True)
    dots = [
        Dot(_parsed(name), value, f"{name}: {amount_text(found.measure, value)}")
        for name, value in thinned(points, MOST_DOTS)
    ]
    x = _axis(name_of(fields[0]), [dot.x for dot in dots])
    plane = Plane(x, linear(name_of(found.measure), (dot.y for dot in dots)))
    plane.line(dots)
    plane.dots([dot._replace(size=60 if len(dots) < 60 else 12) for dot in dots])
    return Chart(title, note, plane.spec())


def _pareto(found: Sweep) -> Chart | None:
    """Speed, if that is an aim, against the aim that varies most."""
    rows = [row for row in found.rows or () if row.get(found.measure)]
    aims = [
        name
        for name in dict.fromkeys((*found.minimize, *found.maximize))
        if all(isinstance(row.get(name), int | float) for row in rows)
    ]
    if len(aims) < 2 or len(rows) < 2:
        return None
    y = min(aims, key=lambda name: name not in (found.measure, "tokens_per_s", "days"))
    x = max((name for name in aims if name != y), key=lambda name: len({row[name] for row in rows}))
    dots, listed = [], {row["point"] for row in found.best}
    for group, is_in in (("others", False), ("best trade-offs", True)):
        own = [row for row in rows if row["pareto"] == is_in and row["point"] not in listed]
        for row in thinned(own, MOST_DOTS // 2) + (found.best if is_in else []):
            tip = f"{place_text(found, row)}: {amount_text(found.measure, row[found.measure])}"
            label = f"point {row['point']}" if row["point"] in listed else ""
            dots.append(Dot(row[x], row[y], tip, group, label, 70 if is_in else 40))
    axes = _axis(name_of(x), [dot.x for dot in dots]), _axis(name_of(y), [dot.y for dot in dots])
    plane = Plane(*axes, {"best trade-offs": "blue", "others": "grey"})
    plane.dots(dots)
    note = "No other point beats one of the Pareto set on every aim. The table has each labelled point."
    note += f" Two of {len(aims)} aims are drawn." if len(aims) > 2 else ""
    note += " Some points are left out." if len(dots) < len(rows) else ""
    return plane.chart("The best trade-offs", note)
