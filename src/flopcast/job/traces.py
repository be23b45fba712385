"""A user's trace of requests: when each arrived, and its lengths. CSV or JSON Lines."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from flopcast.errors import InputError, quoted
from flopcast.job.clocks import arrivals_s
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


class Trace(NamedTuple):
    arrivals_s: Array  # in order, from 0
    prompts: Array
    outputs: Array
    clock: str  # how the arrival times were read


def read_trace(path: str) -> Trace:
    try:
        table = _table(read_text(path), path)
        arrival, prompt, output = _columns(table.headings)
        # Mooncake's traces count milliseconds from their start, under a plain `timestamp`.
        arrivals, clock = arrivals_s(table, arrival, (arrival, prompt) == ("timestamp", "input_length"))
        prompts, outputs = (np.array([_tokens(table, row, each) for row in table.rows]) for each in (prompt, output))
    except InputError as error:
        raise InputError(f"serve.trace: {error}") from None
    order = np.argsort(arrivals, kind="stable")
    return Trace(arrivals[order], prompts[order].astype(int), outputs[order].astype(int), clock)


def _columns(header: Iterable[str]) -> list[str]:
    """The header's own name for each of the three that it has."""
    plain = {re.sub(r"[^a-z]", "", name.lower()): name for name in header}
    found = ([plain[each] for each in names.split() if each in plain] for names in _NAMES.values())
    return [names[0] for names in found if names]


def _table(text: str, path: str) -> Table:
    if re.search(r'^[\[ \t]*\{\s*("|$)', text[:10_000], re.MULTILINE):
        rows = list(islice(_json_rows(text, path), MAX_ROWS + 1))
        if len(rows) > MAX_ROWS:
            raise InputError(f"{path}: past the limit of {MAX_ROWS:,} rows; split the file.")
        header = [*rows[0].cells] if rows else []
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
            columns = columns or (found if len(found := _columns(map(str, record))) == len(_NAMES) else [*record][:20])
            yield Row(where, {name: str(record.get(name, "")) for name in columns})


def _tokens(table: Table, row: Row, column: str) -> float:
    cell = row.cells[column]
    number = float(cell) if cell.isdecimal() and len(cell) < 20 else table.number(row, column, whole=True)
    if number % 1 or not 1 <= number <= MOST_TOKENS:
        problem = f"{quoted(cell)} is not a whole number from 1 to {MOST_TOKENS:,}"
        raise InputError(f"{row.place}: {table.headings[column]}: {problem}; correct it, or remove the row.")
    return number
