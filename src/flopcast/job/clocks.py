"""The arrival times of a trace: seconds, milliseconds, or dates as logs and spreadsheets write them."""

import re
from datetime import UTC, datetime
from itertools import product

import numpy as np

from flopcast.errors import InputError, quoted
from flopcast.job.tables import Row, Table
from flopcast.num import Array

_EPOCH_MS = 1e11  # as seconds since 1970, this is three thousand years away
_EPOCH_S = 1e9  # the year 2001
_SERIAL_DAYS = (40_000, 55_000)  # a spreadsheet's numbers for the years 2009 to 2050
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DATE = re.compile(r"\d+([-/.])\w+\1\d+[ T]|\d{4}-\d\d-\d\d|\d+ \w{3} \d{4} ")
_DAYS = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y")
_TIMES = ("%H:%M:%S", "%H:%M:%S.%f", "%I:%M:%S %p")  # a time without seconds has lost the order of its requests


def arrivals_s(table: Table, column: str, counts_ms_from_start: bool) -> tuple[Array, str]:
    """Each row's seconds after the earliest, and how the column was read."""
    heading, is_date = table.headings[column], bool(_DATE.match(table.rows[0].cells[column]))
    times = _dates_s(table, column) if is_date else np.array([_number(table, row, column) for row in table.rows])
    first, has_unit = times.min(), column.lower().endswith(("_s", "ms"))
    if not has_unit and not is_date and _SERIAL_DAYS[0] < first <= times.max() < min(_SERIAL_DAYS[1], first + 31):
        problem = f"{first:g} could be seconds, or a spreadsheet's count of days"
        raise InputError(f"{table.name}: {heading}: {problem}; name the column arrival_s, or save it as dates.")
    in_ms = column.lower().endswith("ms") or first > _EPOCH_MS or (counts_ms_from_start and first < _EPOCH_S)
    if in_ms and not is_date:
        return (times - first) / 1000, f"{heading} in milliseconds"
    return times - first, f"{heading} in seconds"


def _number(table: Table, row: Row, column: str) -> float:
    cell = row.cells[column]
    if ":" in cell or "/" in cell or _DATE.match(cell) or abs(number := table.number(row, column)) >= 100 * _EPOCH_MS:
        raise _not_a_time(table, row, column)
    if number < 0:
        raise InputError(f"{row.place}: {table.headings[column]}: {quoted(cell)} is negative; count times from 0.")
    return number


def _dates_s(table: Table, column: str) -> Array:
    """The first row shows the form. Where day and month could be swapped, both readings must give the same gaps."""
    first = table.rows[0].cells[column]
    days = [None] if _ISO_DATE.match(first) else [each for each in _DAYS if _moment_s(first, each) is not None]
    readings = [np.array([_moment_s(row.cells[column], day) for row in table.rows], dtype=float) for day in days]
    if not (whole := [each - each.min() for each in readings if not np.isnan(each).any()]):
        furthest = max((int(np.isnan(each).argmax()) for each in readings), default=0)
        raise _not_a_time(table, table.rows[furthest], column)
    if any(not np.allclose(one, other, rtol=0, atol=1e-3) for one, other in product(whole, whole)):
        problem = f"{quoted(first)} could have the day or the month first; write dates like 2025-03-01"
        raise InputError(f"{table.rows[0].place}: {table.headings[column]}: {problem}.")
    return np.asarray(whole[0])


def _moment_s(cell: str, day: str | None) -> float | None:
    for time in _TIMES if day else [""] * bool(_ISO_DATE.match(cell)):
        try:
            moment = datetime.strptime(cell, f"{day} {time}") if day else datetime.fromisoformat(cell)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            continue
    return None


def _not_a_time(table: Table, row: Row, column: str) -> InputError:
    cell, where = row.cells[column], f"{row.place}: {table.headings[column]}"
    is_plain = bool(re.fullmatch(r"[\d.]+", cell))
    if (is_plain or _DATE.match(cell)) and is_plain == bool(_DATE.match(table.rows[0].cells[column])):
        return InputError(f"{where}: dates and plain numbers are mixed; write all times as the first is.")
    return InputError(f"{where}: {quoted(cell)} is not a time; write seconds, or a time like 2025-03-01 14:05:09.2.")
