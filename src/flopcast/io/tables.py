"""Tables as spreadsheets save them (any usual separator, a title above the header, decimal commas), and safe cells."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple

from flopcast.base.errors import InputError, quoted
from flopcast.io.limits import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, MAX_TOKENS

MAX_TITLE_LINES = 50
_SEPARATORS = ",;\t|"
_COMMENT = re.compile(r"```|#(?!N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's #VALUE!
_EMPTY = ("", "-", "na", "n/a", "null", "none")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
# 1,234 and 1.234: a whole number or a fraction, depending on who wrote it.
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_OTHER_MARK = {",": ".", ".": ","}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Row(NamedTuple):
    place: str
    cells: dict[str, str]  # by column name


class Table(NamedTuple):
    name: str
    headings: dict[str, str]  # as written, by column name
    rows: list[Row]
    decimal_marks: dict[str, str]  # for the columns whose mark is known; those of whole numbers are found on demand

    def number(self, row: Row, column: str, whole: bool = False) -> float:
        """A cell's number. In a column of `whole` numbers, 4,096 and 4.096 are both 4096."""
        cell = row.cells[column]
        if _PLAIN_NUMBER.fullmatch(cell) and (
            cell[-4:-3] != "." or (not whole and self.decimal_marks.get(column) == ".")
        ):
            return float(cell)
        where = f"{row.place}: {self.headings[column]}"
        digits = re.sub(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))", "", _without_unit(cell, column))
        mark = _decimal_mark(digits)
        if _EITHER_WAY.fullmatch(digits):
            mark = self._mark_of_wholes(column, digits[-4]) if whole else self.decimal_marks.get(column)
            if mark is None:
                fraction, grouped = digits.replace(",", "."), re.sub("[.,]", "", digits)
                way_out = f"write {fraction}0 or {grouped}"
                raise InputError(f"{where}: {quoted(cell)} could be {fraction} or {grouped}; {way_out}.")
        grouping = r"(?<=\d)\.(?=\d{3}(?!\d))" if mark == "," else r"(?<=\d),(?=\d{3}(?!\d))"
        digits = re.sub(grouping, "", digits).replace(mark or ".", ".")
        if not _PLAIN_NUMBER.fullmatch(digits):
            problem = f"{quoted(cell)} is not a number" if cell else "is empty"
            raise InputError(f"{where}: {problem}; write one like {'4096' if whole else '2.5'}, or remove the row.")
        return float(digits)

    def whole_number(self, row: Row, column: str) -> float:
        """A cell that counts tokens or examples."""
        cell = row.cells[column]
        number = float(cell) if cell.isdecimal() and len(cell) < 20 else self.number(row, column, whole=True)
        if number % 1 or not 0 <= number <= MAX_TOKENS:
            problem = f"{quoted(cell)} is not a whole number from 0 to {MAX_TOKENS:,}"
            raise InputError(f"{row.place}: {self.headings[column]}: {problem}; correct it, or remove the row.")
        return number

    def _mark_of_wholes(self, column: str, written: str) -> str | None:
        """8.000 is eight beside 4096.000, and eight thousand beside 4.096 or 512."""
        key = f"{column} {written}"
        if key not in self.decimal_marks:
            cells = (row.cells[column] for row in self.rows)
            for cell in (each for each in cells if _decimal_mark(each) == written or each[-4:] != f"{written}000"):
                self.decimal_marks[key] = written if _decimal_mark(cell) == written else _OTHER_MARK[written]
                break
        return self.decimal_marks.get(key)


def _without_unit(cell: str, column: str) -> str:
    """A cell may repeat the unit that ends its column's name: 3.1 s under step_time_s."""
    unit = re.search(r"(?<![a-z])[a-z\u03bc]{1,4}$", cell, re.IGNORECASE)
    return cell[: unit.start()].strip() if unit and column.endswith(f"_{column_name(unit[0])}") else cell


def is_empty(cell: str) -> bool:
    return cell.lower() in _EMPTY


def column_name(heading: str) -> str:
    """`Time (us)` is `time_us`. Dots stay, since they join the parts of a field."""
    text = unicodedata.normalize("NFKC", heading).lower().replace("\u03bc", "u")
    return re.sub(r"[^\w.]+", "_", text).strip("_")


def read_table(text: str, name: str, is_header: Callable[[list[str]], bool], most_rows: int = MAX_ROWS) -> Table | None:
    """The table under the first line whose column names pass `is_header`, or None if there is no such line."""
    lines = text.split("\n", MAX_TITLE_LINES)
    for above, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):  # `tokens;count` is no `tokens_count`
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if is_header([column_name(cell) for cell in cells]):
                _check_size(body := "\n".join(lines[above:]), line.count(separator) + 1, separator, name, most_rows)
                return _table(_records(body, separator, name, above), separator, name)
    return None


def _check_size(body: str, columns: int, separator: str, name: str, most_rows: int) -> None:
    rows = body.rstrip().count("\n")
    cells = max(rows * columns, body.count(separator))
    sizes = {"rows": (rows, most_rows), "columns": (columns, MAX_COLUMNS), "cells": (cells, MAX_CELLS)}
    for what, (count, most) in sizes.items():
        if count > most:
            raise InputError(f"{name}: past the limit of {most:,} {what}; keep only what is needed.")


def _records(text: str, separator: str, name: str, above: int) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    while True:
        place = f"{name}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{place}: not valid CSV: {error}; check its quotes.") from None
        if cells is None:
            return
        yield place, [(cell if cell.isascii() else unicodedata.normalize("NFKC", cell)).strip() for cell in cells]


def _table(records: Iterator[tuple[str, list[str]]], separator: str, name: str) -> Table:
    header_place, headings = next(records)
    names = [column_name(each) for each in headings]
    if twice := [each for index, each in enumerate(names) if each and each in names[:index]]:
        raise InputError(f"{header_place}: the column {quoted(twice[0])} is given twice; keep one.")
    width = max(index for index, each in enumerate(names, 1) if each)
    rows: list[Row] = []
    for place, cells in records:
        # Blank rows, comments, Markdown's rule and fence, and the header again where files were joined.
        if not "".join(cells).strip("-: ") or _COMMENT.match(cells[0]) or cells == headings:
            continue
        if not rows and _are_units(cells, names):
            continue
        if any(cells[len(names) :]):
            way_out = "put quotes around a cell that holds the separator, and write decimals with a point"
            raise InputError(f"{place}: has {len(cells)} cells, but the header has {width}; {way_out}.")
        row = dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False))
        row.pop("", None)
        rows.append(Row(place, row))
    if not rows:
        raise InputError(f"{name}: the table has a header but no rows; add a row for each measurement.")
    columns = {column: heading for column, heading in zip(names, headings, strict=True) if column}
    marks = {column: _column_mark([row.cells[column] for row in rows], separator) for column in columns}
    return Table(name, columns, rows, {column: mark for column, mark in marks.items() if mark})


def _are_units(cells: list[str], names: list[str]) -> bool:
    """No number, and somewhere the unit that ends its column's name."""
    units = [each.strip("()[]") for each in cells]
    has_own = any(unit and not _without_unit(unit, name) for unit, name in zip(units, names, strict=False))
    return has_own and not re.search(r"\d", "".join(cells))


def _decimal_mark(digits: str) -> str | None:
    """The mark that one number shows to be decimal."""
    marks = re.findall("[.,]", digits)
    if not marks or _EITHER_WAY.fullmatch(digits):
        return None
    last: str = marks[-1]
    return last if marks.count(last) == 1 else _OTHER_MARK[last]


def _column_mark(cells: list[str], separator: str) -> str | None:
    # Where cells are separated by semicolons, 1.250 beside 980 is as likely to be 1250.
    may_group = separator == ";" and any(len(cell) == 3 and cell.isdigit() for cell in cells)
    if not may_group and not re.search(r",|\.[^.\n]*\.", "\n".join(cells)):  # no comma, and no second point
        return "."
    shown = {mark for cell in cells if not cell.isdigit() and cell[-1:].isdigit() and (mark := _decimal_mark(cell))}
    if shown:
        return shown.pop() if len(shown) == 1 else None
    if not any("," in cell for cell in cells):
        return None if may_group else "."
    # Spreadsheets separate with semicolons where the comma is the decimal mark.
    return "," if separator == ";" else None


def inert(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running users' text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
