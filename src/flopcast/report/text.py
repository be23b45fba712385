"""Plain text that fits 80 columns and survives being pasted."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from flopcast.report.assumed import key_assumptions

WIDTH = 80
_GLUE = "\0"
_UNCOVERED = r"(?:([^:]+): )?No measured run covers (.+), so [^,]+? wider ranges?\.(?: Likewise for (.+)\.)?"


class _Detailed(str):
    """Text in full, with the shorter form that is shown unless `--details` is given."""

    brief: str


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)


def detail(text: str, otherwise: str = "") -> str:
    """Text that only `--details` shows, and what stands for it without. Only `joined` and `stacked` keep the two."""
    detailed = _Detailed(text)
    detailed.brief = otherwise
    return detailed


def brief(text: str) -> str:
    return text.brief if isinstance(text, _Detailed) else text


def joined(*sections: str, gap: str = "\n\n") -> str:
    return detail(gap.join(filter(None, sections)), gap.join(filter(None, map(brief, sections))))


def stacked(*lines: str) -> str:
    return joined(*lines, gap="\n")


def paragraph(text: str, label: str = "", indent: int = 0) -> str:
    """Wrapped text, hanging from an optional label."""
    return _filled(printable(text), label, indent)


def listing(items: Sequence[str], separator: str, label: str = "", indent: int = 0) -> str:
    """A wrapped list that breaks between its items, unless one is too long for a line."""
    room = WIDTH - indent - len(separator)
    whole = (item.replace(" ", _GLUE) if len(item) <= room else item for item in map(printable, items))
    return _filled(separator.join(whole), label, indent).replace(_GLUE, " ")


def software_name(software: str | Mapping[str, Any] | None) -> str:
    return str(software["name"] if isinstance(software, Mapping) else software)


def assumed_text(assumed: Sequence[str]) -> str:
    if not assumed:
        return ""
    few = key_assumptions(assumed)
    others = len(set(assumed)) - len(few)
    rest = [f"{others} more" if few else counted(others, "default")] if others else []
    whole = f"Assumed (--set FIELD=VALUE changes a field)\n{listing(assumed, '; ', indent=2)}"
    return detail(whole, listing([*few, *rest], "; ", "Assumed", 9))


def warnings_text(warnings: Iterable[str]) -> str:
    """Each warning once. Those that name what no measured run covers become one, which comes last."""
    texts = list(dict.fromkeys(warnings))
    gaps = [match for text in texts if (match := re.fullmatch(_UNCOVERED, text))]
    if len(gaps) > 1:
        places = (", ".join(filter(None, gap.group(1, 3))) for gap in gaps)
        cases = (f"{gap[2]} ({place})" if place else gap[2] for gap, place in zip(gaps, places, strict=True))
        texts = [text for text in texts if not re.fullmatch(_UNCOVERED, text)]
        texts.append(f"The ranges are wider, since no measured run covers {'; '.join(cases)}.")
    return "\n".join(paragraph(text, "warning:", 9) for text in texts)


def merged_warnings(by_label: Mapping[str, Iterable[str]]) -> list[str]:
    """The warnings of several results. One that recurs word for word is given once, with where it recurs."""
    alike: dict[str, list[str]] = {}
    for label, warnings in by_label.items():
        for warning in warnings:
            alike.setdefault(warning, []).append(label)
    texts = []
    for warning, (label, *others) in alike.items():
        likewise = f" Likewise for {', '.join(others)}." if others else ""
        texts.append(f"{label}: {warning}{likewise}")
    return texts


def with_warnings_of(warnings: Sequence[str], results: Mapping[str, Any]) -> list[str]:
    """These warnings, and then any further ones of the labelled results, each under its label."""
    further = {label: [w for w in result.warnings if w not in warnings] for label, result in results.items() if result}
    return [*warnings, *merged_warnings(further)]


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def is_too_wide(columns: Iterable[Sequence[str]]) -> bool:
    return sum(1 + max(map(len, cells)) for cells in columns) > WIDTH


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has `<` or `>` for each column. Columns close up when they would not fit."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gap = "  " if sum(widths) + 2 * len(widths) <= WIDTH else " "
    lines = (gap.join(f"{cell:{side}{n}}" for cell, side, n in zip(row, align, widths, strict=True)) for row in rows)
    return "\n".join(f"{gap}{line}".rstrip() for line in lines)


def keyed_table(rows: Sequence[Mapping[str, str]], *left: str) -> str:
    """A column for each key that has a cell, set right unless it is in `left`. The last go until the table fits."""
    names = [name for name in max(rows, key=len) if any(row.get(name) for row in rows)]
    columns = [[name, *(printable(row.get(name, "")) for row in rows)] for name in names]
    while is_too_wide(columns):
        columns.pop()
    return table(list(zip(*columns, strict=True)), "".join("<" if name in left else ">" for name, *_ in columns))


def titled_tables(tables: Mapping[str, Sequence[Sequence[str]]], align: str) -> list[str]:
    """Each under its title, with columns that line up across them all."""
    lines = iter(table(list(chain(*tables.values())), align).split("\n"))
    return ["\n".join(filter(None, [paragraph(title), *islice(lines, len(rows))])) for title, rows in tables.items()]


def figure(number: float) -> str:
    """Three significant digits: a forecast has no more."""
    rounded = float(f"{number:.3g}")
    if rounded and not 1e-4 <= rounded < 1e15:
        return f"{rounded:.2e}"
    return f"{rounded:,.0f}" if rounded >= 100 or not rounded else f"{rounded:#.3g}"


def short(number: float) -> str:
    """70.6B, 15T."""
    rounded = float(f"{number:.3g}")
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if rounded >= size:
            return f"{rounded / size:,g}{suffix}"
    return figure(rounded)


def _filled(text: str, label: str, indent: int) -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent=label.ljust(indent), subsequent_indent=" " * indent, break_on_hyphens=False
    )


def duration(time_s: float) -> str:
    if time_s < 0.9995e-3:  # from here on, three digits would round to 1,000
        return f"{figure(time_s * 1e6)} us"
    return f"{figure(time_s * 1e3)} ms" if time_s < 0.9995 else f"{figure(time_s)} s"


def long_duration(time_s: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    return next((f"{figure(time_s / size)} {unit}" for unit, size in units if time_s >= 2 * size), duration(time_s))


def byte_size(size_bytes: float) -> str:
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
    unit, scale = next(((unit, scale) for unit, scale in units if size_bytes >= scale), ("kB", 1e3))
    return f"{figure(size_bytes / scale)} {unit}"
