"""What a calibration changed, as text and as a page with charts."""

import math
import re

from flopcast.calibration.fit import Calibrated, Move
from flopcast.calibration.score import Score
from flopcast.report.field_names import name_of, unitless_name_of
from flopcast.report.text import assumed_text, counted, joined, keyed_table, paragraph, titled_tables
from flopcast.report.validation import percent_text, score_name
from flopcast.report.visual.bars import Bar, bar_chart
from flopcast.report.visual.chart import Chart, Plot
from flopcast.report.visual.page import Figure, Page, tables_of

_MOST_MOVES_SHOWN = 12


def calibration_text(found: Calibrated, where: str = "") -> str:
    """`where` says what became of the calibration."""
    tables = {"Median error on the cases given": [["", "n", "before", "after"]]}
    for before, after in zip(found.before, found.after, strict=True):
        metric = "wrong verdicts on fit" if before.metric == "oom" else before.metric
        errors = (f"{score.error_percent:.1f}%" for score in (before, after))
        tables.setdefault(before.suite, []).append([metric, f"{before.count:,}", *errors])
    scores = "\n".join(titled_tables(tables, "<>>>"))
    return joined(scores, _moves_text(found), paragraph(where), assumed_text(found.assumed))


def _moves_text(found: Calibrated) -> str:
    if not found.moves:
        return "No constant moved: these cases give no reason to."
    rows = [{"": move.name.split(".", 1)[1]} | _values(move) for move in found.moves[:_MOST_MOVES_SHOWN]]
    hidden = len(found.moves) - _MOST_MOVES_SHOWN
    more = f"\n  and {hidden} that moved less" if hidden > 0 else ""
    return f"Constants that moved\n{keyed_table(rows, '')}{more}"


def _values(move: Move) -> dict[str, str]:
    return {"before": f"{move.before:.3g}", "after": f"{move.after:.3g}"}


def _pairs(found: Calibrated) -> list[tuple[Score, Score]]:
    """Each score before and after, the best measured first. Verdicts on fit move nothing, so they are left out."""
    pairs = [(old, new) for old, new in zip(found.before, found.after, strict=True) if old.wrong is None]
    return sorted(pairs, key=lambda pair: -pair[0].count)


def _constant_name(move: Move) -> str:
    """`stacks.megatron.overlap.dp` is "megatron: overlap, DP"."""
    _, owner, *path = re.split(r"\.(?!\d)", move.name)  # a release, as in vllm@0.19, has a dot of its own
    return f"{owner}: {', '.join(map(name_of, path))}"


def calibration_page(found: Calibrated) -> Page:
    pairs = _pairs(found)
    changes = [
        f"On the cases given, the median error in {unitless_name_of(old.metric)} goes "
        f"from {percent_text(old.error_percent)} to {percent_text(new.error_percent)}."
        for old, new in pairs
    ]
    moves = [
        {"constant": _constant_name(move), **_values(move), "at its bound": "yes" if move.at_bound else ""}
        for move in found.moves
    ]
    figures = []
    for old, new in pairs[:4]:
        note = f"from {percent_text(old.error_percent)}, on {counted(new.count, 'case')}"
        figures.append(Figure(score_name(new), percent_text(new.error_percent), note))
    return Page(
        kind="Calibration",
        title="Constants fitted to measurements",
        subtitle=f"{counted(len(moves), 'constant')} moved",
        verdict=changes[0] if changes else "These cases give no reason to move a constant.",
        figures=figures,
        trust="These errors are on the cases that were fitted. Validate on other runs to see what carries over.",
        tables=tables_of("The constants, before and after", moves),
        assumed=found.assumed,
        warnings=found.warnings,
    )


def calibration_plots(found: Calibrated) -> list[Plot]:
    return [Plot("errors", lambda: _errors(found)), Plot("moves", lambda: _moves(found))]


def _errors(found: Calibrated) -> Chart | None:
    rows, colours = [], {"before": "grey", "after": "blue"}
    for old, new in _pairs(found):
        if math.isfinite(old.error_percent + new.error_percent):
            rows.append(Bar(score_name(old), old.error_percent, f"{old.error_percent:.1f}%", "before"))
            rows.append(Bar("", new.error_percent, f"{new.error_percent:.1f}%", "after"))
    return bar_chart("Median error", "On the cases given.", rows, colours, wide=True)


def _moves(found: Calibrated) -> Chart | None:
    shares = {_constant_name(move): move.after / move.before - 1 for move in found.moves}
    rows = [Bar(name, share, f"{share:+.1%}") for name, share in shares.items()]
    return bar_chart("Constants that moved", "Each against its value before.", rows, wide=True)
