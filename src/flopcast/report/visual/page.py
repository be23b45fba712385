"""The words of a report. All of it is plain text, which whatever shows it must escape."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct, field, structs

from flopcast.report.text import duration, figure, short

MOST_ROWS = 200  # of a table
FIXES = "Changes that fit, cheapest first"
NO_PRICE = "None was given, so there are no dollars."
LIKELY_MEANS = "This is a forecast. A likely range is meant to hold four real runs in five."


class Figure(Struct, frozen=True):
    label: str
    value: str
    note: str = ""
    is_bad: bool = False


class Table(Struct, frozen=True):
    title: str
    header: list[str]
    rows: list[list[str]]
    align: str  # < or > for each column
    note: str = ""


class Page(Struct, frozen=True, kw_only=True):
    kind: str
    title: str
    subtitle: str
    verdict: str  # the answer, in a sentence
    is_bad: bool = False
    figures: list[Figure] = field(default_factory=list)
    price: str = ""  # what its dollars rest on
    trust: str = ""  # how far to trust the answer
    plan: str = ""
    limit: str = ""
    tables: list[Table] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    job: Any = None  # the resolved job, which gives this answer again


def tables_of(title: str, rows: Sequence[Mapping[str, str]], note: str = "") -> list[Table]:
    """One table, or none without rows. Empty columns are left out, and columns of figures are set to the right."""
    shown = rows[:MOST_ROWS]
    header = [name for name in dict.fromkeys(key for row in shown for key in row) if any(r.get(name) for r in shown)]
    cells = [[row.get(name, "") for name in header] for row in shown]
    align = "".join(">" if all(map(_is_figure, column)) else "<" for column in zip(*cells, strict=True))
    if len(rows) > MOST_ROWS:
        note = f"The first {MOST_ROWS} of {len(rows):,} rows; --format csv has them all. {note}".strip()
    return [Table(title, header, cells, align, note)] if shown else []


def with_fixes(page: Page, fixes: Sequence[Any], tables: list[Table]) -> Page:
    """The page of a search in which nothing fits, with the forecasts of changed jobs that do."""
    prices = {fix.gpu_name: fix.job.system.usd_per_gpu_hour for fix in fixes}
    verdict = f"{page.verdict} The first change to try: {fixes[0].change}."
    return structs.replace(page, verdict=verdict, price=price_text(prices), trust=LIKELY_MEANS, tables=tables)


def _is_figure(cell: str) -> bool:
    return len(cell) < 36 and (not cell or cell.lstrip("$+-~")[:1].isdigit())


def optional_figure(number: float | None, form: str = "{}") -> str:
    return "" if number is None else form.format(short(number))


def likely(low: float, high: float, text_of: Callable[[float], str] = duration) -> str:
    """likely 343 to 683 ms"""
    return f"likely {_span(text_of(low), text_of(high))}"


def _span(low: str, high: str) -> str:
    """A range such as 343 to 683 ms. The unit is written once if both ends share it."""
    number, _, unit = low.partition(" ")
    return f"{number if high.endswith(f' {unit}') else low} to {high}"


def ranged(amount: float, ends: Sequence[float] | None, text_of: Callable[[float], str] = duration) -> str:
    """313 days (292 to 336 days)"""
    return f"{text_of(amount)} ({_span(*map(text_of, ends))})" if ends else text_of(amount)


def dollars(usd: float) -> str:
    """Three significant digits, with cents or without: $0.125, $12.20, $196, $10.1M."""
    return f"${short(usd)}" + ("0" if 10 <= float(f"{usd:.3g}") < 100 else "")


def price_text(usd_per_gpu_hour: Mapping[str, float | None]) -> str:
    """From each GPU's price, by its name."""
    prices = [f"${usd:,.2f} a GPU-hour for {gpu}" for gpu, usd in usd_per_gpu_hour.items() if usd is not None]
    return f"{', '.join(prices)}." if prices else NO_PRICE


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{figure(ratio)}×"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    return capitalized(text) + ("" if text.endswith(".") else ".")
