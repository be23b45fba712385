"""A sweep's summary, its page, and its charts: heat maps over pairs of fields, or a curve over one."""

import csv
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from flopcast.base.errors import InputError
from flopcast.base.extras import optional
from flopcast.report.field_names import name_of, names_of, unitless_name_of
from flopcast.report.figures import MEASURES, RANGES_KEY
from flopcast.report.kernel import NO_RANGE
from flopcast.report.text import (
    assumed_text,
    counted,
    duration,
    figure,
    is_too_wide,
    joined,
    long_duration,
    paragraph,
    printable,
    short,
    table,
)
from flopcast.report.training import TIME_PARTS
from flopcast.report.visual.bars import MOST_BARS, MOST_CELLS_ACROSS, Bands, Bar, Cell, bar_chart, heat_maps, thinned
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import LIKELY_MEANS, Figure, Page, capitalized, likely, price_text, ranged, tables_of
from flopcast.report.visual.plane import ChartAxis, Dot, Plane, linear, logarithmic
from flopcast.studies.sweeps.run import Sweep
from flopcast.studies.sweeps.study import LIKELY

CELL_WIDTH, HEAD_WIDTH = 20, 10
_PLAN = tuple(f"plan.{axis}" for axis in ("dp", "tp", "pp", "cp", "ep"))
_SHOWN = {
    "step_time_s": "step s",
    "tokens_per_s_per_gpu": "tok/s/GPU",
    "time_s": "time s",
    "bound": "bound",
    "latency_s": "latency s",
    "usd_per_million_tokens": "$/Mtok",
    "mfu": "MFU",
    "days": "days",
    "hours": "hours",
    "cost_usd": "dollars",
    "generation_gpus": "gen GPUs",
    "generation_tp": "gen tp",
    **{column: column.removeprefix("plan.") for column in _PLAN},
}
_OUTCOMES = {"fits": "fit"} | {name: name for name in ("tight", "out of memory", "too slow", "failed")}
_BILL = {"days": "Whole run", "cost_usd": "Cost", "usd_per_million_tokens": "A million tokens"}
_ON_THE_PAGE = ("mfu", *_BILL, "latency_s", "limited_by", "bound")
_FORMS: dict[str, Callable[[Any], str]] = {
    **{key: MEASURES[key].text_of for key in ("mfu", *_BILL)},
    "parameters": short,
    "limited_by": lambda cause: TIME_PARTS[cause][0] if cause in TIME_PARTS else cause,
}
_HEADS = {
    "step_time_s": "step",
    "time_s": "time",
    "days": "run",
    "cost_usd": "cost",
    "latency_s": "latency",
}  # cells have units
Row = Mapping[str, Any]
Best = dict[tuple[str, ...], float | None]  # by the values of some fields; None where no point there has an answer

MOST_FIELDS, MOST_MAPS, MOST_DOTS, MOST_RIVALS = 6, 6, 800, 3


def sweep_text(found: Sweep) -> str:
    counts = ", ".join(f"{found.outcomes[key]:,} {words}" for key, words in _OUTCOMES.items() if key in found.outcomes)
    resumed = f" ({found.resumed:,} from the last run)" if found.resumed else ""
    lines = [paragraph(f"{found.points:,}{resumed} in {long_duration(found.seconds)}: {counts}", "Points", 9)]
    if found.best:
        best, aims = found.best[0], _aims(found, unitless_name_of) or "nothing: they are all alike"
        measure = f"{name_of(found.measure).removesuffix(' (s)')} {_ranged(found, best)}"
        fastest = f"point {best['point']}: {measure}, with {_place(found, best)}. {_close_call(found)}"
        lines = [paragraph(fastest, "Fastest", 9), *lines]
        lines.append(paragraph(f"{found.pareto_points:,} of them, by {aims}", "Pareto", 9))
    lines.append(paragraph(found.output or "-o rows.csv or -o rows.parquet writes every column", "Rows", 9))
    title = "Every point (* in the Pareto set" if found.rows else "The fastest of the Pareto set"
    if found.rows:
        title += ", ~ too close to the fastest to tell apart)" if found.close_points else ")"
    rows = found.rows or found.best
    shown = f"{title}\n{_table(found, rows)}" if rows else ""
    return joined(paragraph(_title(found)), "\n".join(lines), shown, assumed_text(found.assumed))


def _ends(row: Row) -> list[float] | None:
    return [row[key] for key in LIKELY] if row.get(LIKELY[0]) else None


def _ranged(found: Sweep, row: Row) -> str:
    return ranged(row[found.measure], _ends(row), partial(_amount_text, found.measure))


def _close_call(found: Sweep) -> str:
    if not found.close_points:
        return ""
    near = [f"point {row['point']}" for row in found.rows or () if row["too_close_to_call"]]
    rivals = ", ".join(near) if 0 < len(near) <= MOST_RIVALS else counted(found.close_points, "other point")
    return f"It is too close to call against {rivals}."


def _aims(found: Sweep, named: Callable[[str], str] = str) -> str:
    aims = (("most", found.maximize), ("least", found.minimize))
    return ", ".join(f"{end} {named(name)}" for end, names in aims for name in names)


def _table(found: Sweep, rows: Sequence[dict[str, Any]]) -> str:
    """Where it is too wide, the last columns go: the measure last of all."""
    columns = {"point": (["point"], [_marked_point(row) if found.rows else str(row["point"]) for row in rows])}
    for field, name in names_of(found.fields).items():
        head = textwrap.wrap(printable(name), HEAD_WIDTH, max_lines=4, placeholder="..")
        columns[field] = head, [_given(row[field]) for row in rows]
    for name, label in _SHOWN.items():
        if name not in columns and name in rows[0] and (name == found.measure or any(row[name] for row in rows)):
            columns[name] = [label], [_result(name, row, found.measure) for row in rows]
        if name == found.measure and any(map(_ends, rows)):
            columns["likely"] = ["likely"], ["-".join(map(figure, _ends(row) or ())) for row in rows]
    while is_too_wide(head + cells for head, cells in columns.values()):
        del columns[next(name for name in reversed(columns) if name != found.measure)]
    depth = max(len(head) for head, _ in columns.values())
    padded = ([""] * (depth - len(head)) + head + cells for head, cells in columns.values())
    return table(list(zip(*padded, strict=True)), ">" * len(columns))


def _marked_point(row: Row) -> str:
    return f"{'~' if row.get('too_close_to_call') else ''}{'*' if row['pareto'] else ''}{row['point']}"


def _given(value: Any) -> str:
    if isinstance(value, float):  # a rate as datasheets give it: 989e12
        return f"{value / 1e12:.6g}e12" if 1e12 <= value < 1e18 else f"{value:.6g}"
    return "" if value is None else printable(str(value))[-CELL_WIDTH:]


def _result(name: str, row: dict[str, Any], measure: str) -> str:
    if (value := row[name]) is None:
        return str(row["outcome"]) if name == measure else ""
    if name == measure and row["outcome"] == "tight":
        return f"{figure(value)} tight"
    if name == "cost_usd":
        return short(value)
    return f"{value:.0%}" if name == "mfu" else figure(value) if isinstance(value, float) else str(value)


def _given_text(value: Any) -> str:
    if isinstance(value, float) and value >= 1e12:
        return _given(value)
    return "default" if value in (None, "") else f"{value:,.6g}" if isinstance(value, float) else str(value)


def _amount_text(key: str, value: Any) -> str:
    if value is None:
        return ""
    if key in _FORMS:
        return _FORMS[key](value)
    if not isinstance(value, float):
        return str(value)
    return duration(value) if key.endswith(("time_s", "latency_s")) else figure(value)


def _place(found: Sweep, row: Row) -> str:
    return ", ".join(f"{name} {_given_text(row[field])}" for field, name in names_of(found.fields).items())


def sweep_page(found: Sweep) -> Page:
    outcomes = ", ".join(f"{count:,} {name}" for name, count in found.outcomes.items()).replace("fits", "fit")
    figures, verdict, limit = [Figure("Points", f"{found.points:,}", outcomes)], "No point has an answer.", ""
    if found.best:
        best, measure = found.best[0], capitalized(MEASURES[found.measure].name)
        value = _amount_text(found.measure, best[found.measure])
        verdict = f"Of the best trade-offs, point {best['point']} is the fastest, with {_place(found, best)}."
        bill = [Figure(label, _amount_text(key, best[key])) for key, label in _BILL.items() if best.get(key)]
        pareto = Figure("Best trade-offs", f"{found.pareto_points:,}", _aims(found, name_of))
        note = (
            likely(ends[0], ends[1], partial(_amount_text, found.measure)) if (ends := _ends(best)) else "at that point"
        )
        figures = [Figure(measure, value, note), *bill, *figures, pareto]
        if cause := best.get("limited_by") or best.get("bound"):
            limit = f"At that point: {_amount_text('limited_by', cause)}."
    swept = set(map(name_of, found.fields))  # the result `gpus` repeats the field `system.gpus`
    aims = (aim for aim in (*found.maximize, *found.minimize) if name_of(aim) not in swept)
    keys = [*dict.fromkeys((*found.fields, found.measure, *aims, *_ON_THE_PAGE, *_PLAN))]
    rows = [
        {"point": str(row["point"])}
        | {
            name: _given_text(row[key]) if key in found.fields else _amount_text(key, row.get(key))
            for key, name in (names_of(keys) | _HEADS).items()
        }
        | {_HEADS.get(found.measure, name_of(found.measure)): _ranged(found, row)}
        for row in found.best
    ]
    note = "No other point beats one of these on every aim."
    note += f" {RANGES_KEY}" if any(map(_ends, found.best)) else ""
    return Page(
        kind="Sweep",
        title=_title(found),
        subtitle=f"{counted(found.points, 'point')} over {', '.join(names_of(found.fields).values())}",
        verdict=verdict,
        is_bad=not found.best,
        figures=figures,
        price=_price(found),
        trust=_trust(found),
        limit=limit,
        tables=tables_of(
            "The best trade-offs", rows, note + (f" Every row is in {found.output}." if found.output else "")
        ),
        assumed=found.assumed,
        warnings=found.warnings,
    )


def _title(found: Sweep) -> str:
    model = found.model_name
    if model and any(field.startswith("model.") for field in found.fields):
        model = f"Variants of {model}"
    other = "A kernel" if found.measure == "time_s" else "Several models"
    return f"{model or other} on {found.gpu_name or 'several GPUs'}"


def _price(found: Sweep) -> str:
    if found.usd_per_gpu_hour is not None:
        return price_text({found.gpu_name or "the job's own GPU": found.usd_per_gpu_hour})
    has_dollars = any(row.get("cost_usd") or row.get("usd_per_million_tokens") for row in found.best)
    return "" if has_dollars or found.measure == "time_s" or not found.best else price_text({})


def _trust(found: Sweep) -> str:
    if not found.best:
        return ""
    return f"{LIKELY_MEANS} {_close_call(found)}".strip() if _ends(found.best[0]) else NO_RANGE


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
            key = tuple(_given_text(row[name]) for name in group)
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
        text = _amount_text(found.measure, value := best[x, y])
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
    ends = list({_amount_text(found.measure, level): level for level in np.geomspace(low, high, 7).tolist()}.items())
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
        rows = [Bar(name, value, _amount_text(found.measure, value)) for name, value in thinned(points, MOST_BARS)]
        return bar_chart(title, note, rows, wide=True)
    dots = [
        Dot(_parsed(name), value, f"{name}: {_amount_text(found.measure, value)}")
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
            tip = f"{_place(found, row)}: {_amount_text(found.measure, row[found.measure])}"
            label = f"point {row['point']}" if row["point"] in listed else ""
            dots.append(Dot(row[x], row[y], tip, group, label, 70 if is_in else 40))
    axes = _axis(name_of(x), [dot.x for dot in dots]), _axis(name_of(y), [dot.y for dot in dots])
    plane = Plane(*axes, {"best trade-offs": "blue", "others": "grey"})
    plane.dots(dots)
    note = "No other point beats one of the Pareto set on every aim. The table has each labelled point."
    note += f" Two of {len(aims)} aims are drawn." if len(aims) > 2 else ""
    note += " Some points are left out." if len(dots) < len(rows) else ""
    return plane.chart("The best trade-offs", note)
