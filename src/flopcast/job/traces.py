"""A user's trace of requests: when each arrived, and its lengths. CSV or JSON Lines."""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from flopcast.errors import InputError, quoted
from flopcast.job.files import read_text
from flopcast.job.limits import MAX_ROWS
from flopcast.job.syntax import json_documents
from flopcast.job.tables import Row, Table, read_table
from flopcast.num import Array

MOST_TOKENS = 2**26
# Beside our own names, those of the Azure, BurstGPT, Mooncake and Vidur traces and of OpenAI's usage records.
_NAMES = {
    "arrival_s": "arrivals arrivalms arrival arrivaltime arrivedat timestamp timestampms time times timems",
    "input_len": "inputlen inputlength inputtokens prompttokens promptlen contexttokens requesttokens numprefilltokens",
    "output_len": "outputlen outputlength outputtokens completiontokens generatedtokens responsetokens numdecodetokens",
}
_EPOCH_MS = 1e11  # as seconds since 1970, this is three thousand years away
_EPOCH_S = 1e9  # the year 2001
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Trace(NamedTuple):
    arrivals_s: Array  # in order, from 0
    prompts: Array
    outputs: Array
    clock: str  # how the arrival times were read


def read_trace(path: str) -> Trace:
    try:
        table = _table(read_text(path), path)
        arrival, prompt, output = _columns(table.headings)
        values = [
            (_time(table, row, arrival), _tokens(table, row, prompt), _tokens(table, row, output)) for row in table.rows
        ]
    except InputError as error:
        raise InputError(f"serve.trace: {error}") from None
    is_date = bool(_DATE.match(table.rows[0].cells[arrival]))
    if odd := next((row for row in table.rows if bool(_DATE.match(row.cells[arrival])) != is_date), None):
        raise InputError(
            f"serve.trace: {odd.place}: dates and plain numbers are mixed; write all times as the first is."
        )
    arrivals, prompts, outputs = np.array(sorted(values, key=lambda each: each[0])).T
    # Mooncake's traces count milliseconds from their start, under a plain `timestamp`.
    is_mooncake = (arrival, prompt) == ("timestamp", "input_length") and arrivals[0] < _EPOCH_S
    in_ms = arrival.lower().endswith("ms") or arrivals[0] > _EPOCH_MS or is_mooncake
    in_ms = in_ms and not is_date
    clock = f"{table.headings[arrival]} in {'milliseconds' if in_ms else 'seconds'}"
    return Trace((arrivals - arrivals[0]) / (1000 if in_ms else 1), prompts.astype(int), outputs.astype(int), clock)


def _columns(header: Iterable[str]) -> list[str]:
    """The header's own name for each of the three that it has."""
    plain = {re.sub(r"[^a-z]", "", name.lower()): name for name in header}
    found = ([plain[each] for each in names.split() if each in plain] for names in _NAMES.values())
    return [names[0] for names in found if names]


def _table(text: str, path: str) -> Table:
    if re.search(r'^[\[ \t]*\{\s*("|$)', text[:10_000], re.MULTILINE):
        rows = list(_json_rows(text, path))
        header = [*rows[0].cells]
        if len(_columns(header)) == len(_NAMES):
            return Table(path, {name: name for name in header}, rows, dict.fromkeys(header, "."))
    elif table := read_table(text, path, lambda names: len(_columns(names)) == len(_NAMES)):
        return table
    else:
        header = text.strip().split("\n", 1)[:1]
    raise InputError(
        f"{path} needs the columns {', '.join(_NAMES)}, but has {quoted(', '.join(header))}; name them so."
    )


def _json_rows(text: str, path: str) -> Iterator[Row]:
    """Of each line, or of each item of one list."""
    columns: list[str] = []
    for place, content in json_documents(text, path, MAX_ROWS):
        if isinstance(content, InputError):
            raise InputError(f"{place}: {content}")
        for index, record in enumerate(content if isinstance(content, list) else [content], 1):
            where = f"{place}, item {index}" if isinstance(content, list) else place
            if not isinstance(record, Mapping) or not record:
                raise InputError(f"{where}: expected keys and values, not {quoted(record)}.")
            columns = columns or (found if len(found := _columns(record)) == len(_NAMES) else [*record])
            yield Row(where, {name: str(record.get(name, "")) for name in columns})


def _tokens(table: Table, row: Row, column: str) -> float:
    cell = row.cells[column]
    number = float(cell) if cell.isdecimal() else table.number(row, column, whole=True)
    if number % 1 or not 1 <= number <= MOST_TOKENS:
        problem = f"{quoted(cell)} is not a whole number from 1 to {MOST_TOKENS:,}"
        raise InputError(f"{row.place}: {table.headings[column]}: {problem}; correct it, or remove the row.")
    return number


def _time(table: Table, row: Row, column: str) -> float:
    cell = row.cells[column]
    try:
        if _DATE.match(cell):
            moment = datetime.fromisoformat(cell)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if not re.search("[:/]", cell) and abs(number := table.number(row, column)) < 100 * _EPOCH_MS:
            return number
    except InputError:
        raise
    except ValueError:
        pass
    way_out = "write seconds, or a time like 2025-03-01 14:05:09.2"
    raise InputError(f"{row.place}: {table.headings[column]}: {quoted(cell)} is not a time; {way_out}.")
