"""A user's file of example lengths in tokens: a table with or without a header, JSON, or JSON Lines."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.base.num import Array
from flopcast.io.files import name_of, read_text
from flopcast.io.limits import MAX_ROWS, MAX_TOKENS
from flopcast.io.syntax import json_documents
from flopcast.io.tables import Row, Table, column_name, read_table
from flopcast.job.schema import Lengths

FILE_BINS = 40
FEWEST_SUMMED = 3  # with fewer rows above it, a last row may equal their total by chance
_SIZE = r"(n_?|num_)?(len|lengths?|tokens?|tok(en)?s?_(count|len|length)s?|(len|length)_(in_)?tokens|ids)"
_ROLES = {
    "whole": rf"((total|seq|sequence|text|example|input_ids)_?)?{_SIZE}|input_ids",
    "prompt": rf"(prompt|input|instruction|source)_{_SIZE}",
    "answer": rf"(completion|response|output|answer|target)_{_SIZE}",
    "chosen": rf"chosen(_(input_)?{_SIZE})?",
    "rejected": rf"rejected(_(input_)?{_SIZE})?",
    "count": "counts?|n|((n|num)_?)?(examples|samples|rows|sequences)|freq(uency)?|occurrences|proportion|percent",
}
_NOT_TOKENS = re.compile(r"^id$|index|char|word|byte", re.IGNORECASE)
_TEXT = re.compile("messages|conversations?|text|content|instruction|prompt|question|input|chosen|rejected")
_COLUMN_OF_LENGTHS = re.compile(r"(^|_)(len|lengths?|counts?)$|^(n|num|total)_?tokens$")  # and not of token ids
_MEAN = "(mean|avg|average|median)"
_NUMBERS = re.compile(r"[-\d\s.,;|\"'e+]*\d[\s.,;|\"']*")


def read_lengths(path: str, seq_len: int, notes: Notes) -> Lengths:
    name = name_of(path)
    if path.lower().endswith((".npy", ".npz")):
        way_out = "write the lengths with numpy.savetxt('lengths.csv', lengths, fmt='%d'), and give that file"
        raise InputError(f"train.lengths: {name}: NumPy's binary files are not read; {way_out}.")
    try:
        headings, columns = _parsed(read_text(path), name)
    except InputError as error:
        raise InputError(f"train.lengths: {error}") from None
    notes.assume("tokens of an example", ", ".join(map(quoted, headings)), f"in {name}")
    values, (first, *_) = dict(columns), columns.values()
    if len(first) > FEWEST_SUMMED and 0 < first[-1] == first[:-1].sum():
        notes.warn(f"train.lengths: the last row of {name} is the total of the others, and is left out.")
        values, first = {role: column[:-1] for role, column in values.items()}, first[:-1]
    counts = values.pop("count", np.ones(len(first)))
    chosen, rejected = values.pop("chosen", 0), values.pop("rejected", 0)
    longer, shorter = (np.asarray(sum(values.values()) + pick(chosen, rejected)) for pick in (np.maximum, np.minimum))
    if not (is_real := (longer > 0) & (counts > 0)).any():
        raise InputError(f"train.lengths: {name}: every length is 0; give each example's tokens.")
    if empty := counts[longer == 0].sum():
        notes.warn(f"train.lengths: {empty:,.0f} of {counts.sum():,.0f} examples have no tokens, and are left out.")
    shorter_share = round(float(shorter @ counts / (longer @ counts)), 4) if "chosen" in columns else None
    tokens, in_bins = _binned(np.minimum(longer[is_real], MAX_TOKENS), counts[is_real], seq_len)
    return Lengths(tokens=tokens, counts=in_bins, shorter_share=shorter_share)


@lru_cache(maxsize=1)  # a search resolves its job many times
def _parsed(text: str, name: str) -> tuple[list[str], dict[str, Array]]:
    """The headings of the columns that are read, and their numbers by role."""
    table = _table(text, name)
    _refuse_summary(text, table, name)
    _refuse_dataset(table, name)
    columns = _columns(table.headings, name)
    headings = [table.headings[column] for column in columns.values()]
    numbers = {role: [table.whole_number(row, column) for row in table.rows] for role, column in columns.items()}
    return headings, {role: np.array(cells) for role, cells in numbers.items()}


def _refuse_summary(text: str, table: Table, name: str) -> None:
    """Such as pandas' `describe` writes, or a spreadsheet's last row. Its figures would pass for lengths."""
    in_header = len(table.rows) == 1 and any(re.search(_MEAN, heading) for heading in table.headings)
    if in_header or re.search(rf'^"?{_MEAN}"?[,;\t ]+"?\d', text, re.IGNORECASE | re.MULTILINE):
        way_out = "list only examples, or give train.lengths.mean and train.lengths.spread"
        raise InputError(f"{name}: has statistics, which are no lengths; {way_out}.")


def _refuse_dataset(table: Table, name: str) -> None:
    """Examples may stand beside their lengths, but not in place of them."""
    first = table.rows[0].cells
    texts = {column for column, cell in first.items() if _TEXT.fullmatch(column) and re.search(r"[^\d.,]", cell)}
    if texts and _roles(first.keys() - texts).keys() <= {"count"}:
        way_out = "give a file of its examples' lengths in tokens, or their mean, as in --lengths 600"
        raise InputError(f"{name}: is the dataset itself; {way_out}.")


def _binned(lengths: Array, counts: Array, seq_len: int) -> tuple[list[int], list[int]]:
    """No bin straddles seq_len or a power of two, and the longest has its own, so cuts and memory are exact."""
    edges = [*np.geomspace(lengths.min(), lengths.max(), FILE_BINS), *2 ** np.arange(27), seq_len, lengths.max() - 1]
    _, bins = np.unique(np.searchsorted(np.sort(edges), lengths), return_inverse=True)
    in_bins = np.bincount(bins, counts)
    return np.rint(np.bincount(bins, lengths * counts) / in_bins).astype(int).tolist(), in_bins.astype(int).tolist()


def _roles(names: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        if role := next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), None):
            found.setdefault(role, []).append(name)
    return found


def _columns(headings: Mapping[str, str], name: str) -> dict[str, str]:
    """The columns to read, by role: a pair with its prompt, the whole length, or a prompt and its answer."""
    if len(headings) == 1 and not _NOT_TOKENS.search(next(iter(headings))):
        return {"whole": next(iter(headings))}
    roles = _roles(headings)
    for needed, optional in ((("chosen", "rejected"), ("prompt",)), (("whole",), ()), (("prompt", "answer"), ())):
        if all(role in roles for role in needed):
            chosen = {role: roles[role] for role in (*optional, *needed, "count") if role in roles}
            for first, second, *_ in (columns for columns in chosen.values() if len(columns) > 1):
                raise InputError(f"{name}: {quoted(first)} and {quoted(second)} could both be the length; keep one.")
            return {role: column for role, (column,) in chosen.items()}
    raise _no_column(name, ", ".join(headings.values()))


def _no_column(name: str, header: str) -> InputError:
    return InputError(f"{name}: has {quoted(header)}; head the column of each example's tokens `length`.")


def _table(text: str, name: str) -> Table:
    if re.search(r'\A\s*\[|^[ \t]*\{\s*("|$)', text[:10_000], re.MULTILINE):
        rows = list(islice(_json_rows(text, name), MAX_ROWS + 1))
        if not 0 < len(rows) <= MAX_ROWS:
            raise InputError(f"{name}: needs from 1 to {MAX_ROWS:,} lengths; a random sample of the dataset will do.")
        return Table(name, {key: key for key in rows[0].cells}, rows, dict.fromkeys(rows[0].cells, "."))
    if not text.strip():
        raise InputError(f"{name}: the file is empty; give each example's tokens on a line.")
    return read_table(text, name, lambda names: bool(_roles(names).keys() - {"count"})) or _unnamed(text, name)


def _unnamed(text: str, name: str) -> Table:
    """Without a header that we know: one column, alone or after the rows' numbers, or else one line."""
    _check_rows(text.count("\n"), name)
    lines = [(number, line.strip(" \t,;")) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith(("#", "```"))]
    heading = lines[0][1][-1000:] if lines else ""
    if re.match(r"\s*[,;\t]", text) or not _NUMBERS.fullmatch(heading):  # pandas leaves its index without a name
        lines = lines[1:]
    if len(lines) == 1:
        _check_rows(len(cells := re.split(r"[,;\s]+", lines[0][1], maxsplit=MAX_ROWS)), name)
        lines = [(lines[0][0], cell) for cell in cells]
    split = [re.split(r"[,;\s]+", line, maxsplit=1) for _, line in lines]
    if any([cells[0] for cells in split] == [*map(str, range(first, first + len(split)))] for first in (0, 1)):
        lines = [(number, cells[-1]) for (number, _), cells in zip(lines, split, strict=True)]
    if not lines or _NOT_TOKENS.search(heading) or re.search(r"[^\d.e+]", lines[0][1].strip('"')):
        raise _no_column(name, heading)
    rows = [Row(f"{name}, line {number}", {"length": line.strip('"')}) for number, line in lines]
    return Table(name, {"length": "length"}, rows, {})


def _check_rows(count: int, name: str) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{name}: past the limit of {MAX_ROWS:,} rows; a random sample of the dataset will do.")


def _json_rows(text: str, name: str) -> Iterator[Row]:
    """Of each line, or of each item of one list."""
    keys: dict[str, str] = {}  # by column name
    for place, content in json_documents(text, name, MAX_ROWS):
        if isinstance(content, InputError):
            raise InputError(f"{place}: {content}")
        if isinstance(content, Mapping) and not keys:
            content = _by_rows(content)
        for index, item in enumerate(content if isinstance(content, list) else [content], 1):
            record = item if isinstance(item, Mapping) and item else {"length": item}
            is_first, keys = not keys, keys or {column_name(key): key for key in islice(record, 100)}
            where = f"{place}, item {index}" if isinstance(content, list) else place
            yield Row(where, {column: _cell(record.get(key, "")) for column, key in keys.items()})
            if is_first:  # which gives the headings; of the others, only what can be a length is kept
                keys = {column: key for column, key in keys.items() if _roles([column])} or dict([keys.popitem()])


def _cell(value: Any) -> str:
    """A list of token ids stands for its length."""
    are_ids = isinstance(value, list) and all(isinstance(item, int) for item in value[:1])
    return str(len(value) if are_ids else value)


def _by_rows(document: Mapping[str, Any]) -> Any:
    """The records of a table that is stored by columns, as lists or as pandas writes it. Anything else is kept."""
    columns = {key: [*cells.values()] if isinstance(cells, Mapping) else cells for key, cells in document.items()}
    columns = {key: cells for key, cells in columns.items() if isinstance(cells, list) and cells}
    if not any(_COLUMN_OF_LENGTHS.search(column_name(key)) for key in columns):
        return document
    rows = max(map(len, columns.values()))
    columns = {key: cells for key, cells in columns.items() if len(cells) == rows}
    return [dict(zip(columns, record, strict=True)) for record in zip(*columns.values(), strict=True)]
