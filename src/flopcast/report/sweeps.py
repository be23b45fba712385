"""A sweep's summary, as text and as a page."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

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
from flopcast.report.visual.page import LIKELY_MEANS, Figure, Page, capitalized, likely, price_text, ranged, tables_of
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

MOST_RIVALS = 3  # that a close call names; more are counted


def sweep_text(found: Sweep) -> str:
    counts = ", ".join(f"{found.outcomes[key]:,} {words}" for key, words in _OUTCOMES.items() if key in found.outcomes)
    resumed = f" ({found.resumed:,} from the last run)" if found.resumed else ""
    lines = [paragraph(f"{found.points:,}{resumed} in {long_duration(found.seconds)}: {counts}", "Points", 9)]
    if found.best:
        best, aims = found.best[0], _aims(found, unitless_name_of) or "nothing: they are all alike"
        measure = f"{name_of(found.measure).removesuffix(' (s)')} {_ranged(found, best)}"
        point = f"point {best['point']}{', the fastest of the Pareto set' if found.pareto_points > 1 else ''}"
        verdict = f"{point}: {measure}, with {place_text(found, best)}. {_close_call(found)}"
        lines = [paragraph(verdict, "Best", 9), *lines]
        lines.append(paragraph(f"{found.pareto_points:,} of them, by {aims}", "Pareto", 9))
    lines.append(paragraph(found.output or "-o rows.csv or -o rows.parquet writes every column", "Rows", 9))
    title = "Every point (* in the Pareto set" if found.rows else "The fastest of the Pareto set"
    if found.rows:
        title += ", ~ too close to the best to tell apart)" if found.close_points else ")"
    rows = found.rows or found.best
    shown = f"{title}\n{_table(found, rows)}" if rows else ""
    return joined(paragraph(_title(found)), "\n".join(lines), shown, assumed_text(found.assumed))


def _ends(row: Row) -> list[float] | None:
    return [row[key] for key in LIKELY] if row.get(LIKELY[0]) else None


def _ranged(found: Sweep, row: Row) -> str:
    return ranged(row[found.measure], _ends(row), partial(amount_text, found.measure))


def _close_call(found: Sweep) -> str:
    if not found.close_points:
        return ""
    near = [f"point {row['point']}" for row in found.rows or found.best if row["too_close_to_call"]]
    rivals = (
        ", ".join(near)
        if len(near) == found.close_points <= MOST_RIVALS
        else counted(found.close_points, "other point")
    )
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


def given_text(value: Any) -> str:
    if isinstance(value, float) and value >= 1e12:
        return _given(value)
    return "default" if value in (None, "") else f"{value:,.6g}" if isinstance(value, float) else str(value)


def amount_text(key: str, value: Any) -> str:
    if value is None:
        return ""
    if key in _FORMS:
        return _FORMS[key](value)
    if not isinstance(value, float):
        return str(value)
    return duration(value) if key.endswith(("time_s", "latency_s")) else figure(value)


def place_text(found: Sweep, row: Row) -> str:
    return ", ".join(f"{name} {given_text(row[field])}" for field, name in names_of(found.fields).items())


def sweep_page(found: Sweep) -> Page:
    outcomes = ", ".join(f"{count:,} {name}" for name, count in found.outcomes.items()).replace("fits", "fit")
    figures, verdict, limit = [Figure("Points", f"{found.points:,}", outcomes)], "No point has an answer.", ""
    if found.best:
        best, measure = found.best[0], capitalized(MEASURES[found.measure].name)
        value = amount_text(found.measure, best[found.measure])
        verdict = f"Of the best trade-offs, point {best['point']} is the fastest, with {place_text(found, best)}."
        bill = [Figure(label, amount_text(key, best[key])) for key, label in _BILL.items() if best.get(key)]
        pareto = Figure("Best trade-offs", f"{found.pareto_points:,}", _aims(found, name_of))
        note = (
            likely(ends[0], ends[1], partial(amount_text, found.measure)) if (ends := _ends(best)) else "at that point"
        )
        figures = [Figure(measure, value, note), *bill, *figures, pareto]
        if cause := best.get("limited_by") or best.get("bound"):
            limit = f"At that point: {amount_text('limited_by', cause)}."
    swept = set(map(name_of, found.fields))  # the result `gpus` repeats the field `system.gpus`
    aims = (aim for aim in (*found.maximize, *found.minimize) if name_of(aim) not in swept)
    keys = [*dict.fromkeys((*found.fields, found.measure, *aims, *_ON_THE_PAGE, *_PLAN))]
    rows = [
        {"point": str(row["point"])}
        | {
            name: given_text(row[key]) if key in found.fields else amount_text(key, row.get(key))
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
    return f"{LIKELY_MEANS} {_close_call(found)}".strip() if found.measure != "time_s" else NO_RANGE
