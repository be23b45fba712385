"""A user's trace of requests: when each arrived, its lengths, and what it shares with others. CSV or JSON Lines.

Overload and the limits are judged at the trace's peak, which is its busiest stretch.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.base.num import Array
from flopcast.io.clocks import UNIT_ENDING, arrivals_of
from flopcast.io.files import read_text
from flopcast.io.limits import MAX_COLUMNS, MAX_ROWS
from flopcast.io.syntax import json_documents
from flopcast.io.tables import Row, Table, is_empty, read_table
from flopcast.workloads.serving import trace_prefixes
from flopcast.workloads.serving.kv_cache import PrefixTree, prefix_tree
from flopcast.workloads.serving.trace_prefixes import Sharing, letters, looks_shared

MOST_KEYS = 20  # that are kept of a JSON record
# Beside our own names, those of the Azure, BurstGPT, Mooncake and Vidur traces and of OpenAI's usage records.
_NAMES = {
    "arrival_s": "arrival arrivaltime arrivedat timestamp time",
    "input_len": "inputlen inputlength inputtokens prompttokens promptlen contexttokens requesttokens numprefilltokens",
    "output_len": "outputlen outputlength outputtokens completiontokens generatedtokens responsetokens numdecodetokens",
}
# A queue absorbs a burst that is shorter than this, or than this share of a short trace.
WINDOW_S, WINDOW_SHARE = 60.0, 0.1
FEWEST_REQUESTS = 200  # in a window: Poisson arrivals alone then make a peak of about a fifth at most
OUTPUT_TOKEN_WORK = 4.0  # in prompt tokens; a judgement, for a full batch


class Trace(NamedTuple):
    arrivals_s: Array  # in order, from 0
    prompts: Array
    outputs: Array
    clock: str  # how the arrival times were read
    prefixes: PrefixTree | None = None
    reusable: Array | None = None  # of each prompt, the tokens that an endless cache would hold
    cached: Array | None = None  # those that the trace calls cached, although no request in it explains them

    def part(self, rows: slice) -> "Trace":
        reusable, cached = (None if column is None else column[rows] for column in (self.reusable, self.cached))
        columns = self.arrivals_s[rows], self.prompts[rows], self.outputs[rows]
        return Trace(*columns, self.clock, self.prefixes and self.prefixes.part(rows), reusable, cached)


def is_request_trace(text: str) -> bool:
    """Its start names all three columns, in a table or in JSON."""
    return len(_columns(re.split(r"[,;:|\t\n]", text[:10_000]))) == len(_NAMES)


def read_trace(path: str, notes: Notes | None = None, no_reuse: str = "") -> Trace:
    """`no_reuse` is the reason, if any, to leave the columns on sessions and prefixes unread."""
    notes = notes or Notes()
    try:
        table = _table(text := read_text(path), path)
        arrival, prompt, output = _columns(table.headings)
        is_mooncake, has_hashes = (arrival, prompt) == ("timestamp", "input_length"), "hash_ids" in text[:10_000]
        times_s, clock, doubt = arrivals_of(table, arrival, named_as_mooncake=is_mooncake, has_hashes=has_hashes)
        prompts, outputs = (
            np.array([table.whole_number(row, each) for row in table.rows]) for each in (prompt, output)
        )
        if not prompts.any():
            raise InputError(f"{path}: {table.headings[prompt]}: is 0 in every row; give the prompts' lengths.")
        order = np.argsort(times_s, kind="stable")
        order = order[prompts[order] > 0]
        lengths = prompts[order].astype(int), np.maximum(1, outputs[order]).astype(int)
        trace = Trace(times_s[order] - times_s[order[0]], *lengths, clock)
        trace = _with_prefixes(trace, table._replace(rows=[table.rows[row] for row in order]), notes, no_reuse)
    except InputError as error:
        raise InputError(f"serve.trace: {error}") from None
    # Logs record a request that failed with zero tokens. One that had a prompt has still cost its prefill.
    is_silent = (outputs == 0) & (prompts > 0)
    zeros = {"no prompt, and are left out": prompts == 0, "no answer, and get one token": is_silent}
    warnings = [f"{rows.sum():,} of {len(rows):,} requests have {what}." for what, rows in zeros.items() if rows.any()]
    notes.warnings += [f"serve.trace: {each}" for each in (doubt, *warnings) if each]
    return trace


def _with_prefixes(trace: Trace, table: Table, notes: Notes, no_reuse: str) -> Trace:
    """The table's rows are in the trace's order."""
    sharing, used, how = (None, [], no_reuse) if no_reuse else _sharing(trace, table)
    # The order of a session's requests says as much as their numbers.
    unused = [name for name in table.headings if looks_shared(name) and name not in used]
    if unused := [table.headings[name] for name in unused if not (used and letters(name) == "turn")]:
        why = f"prefixes come from {how}" if used else how
        notes.warn(f"serve.trace: {', '.join(map(quoted, unused))} {'are' if unused[1:] else 'is'} not used: {why}.")
    if sharing is None:
        return trace
    reusable = np.minimum(sharing.shared, trace.prompts - 1)
    notes.assume("trace prefixes", f"an endless cache would hit {reusable.sum() / trace.prompts.sum():.0%}", how)
    prefixes = prefix_tree(*sharing, trace.prompts, trace.outputs) if reusable[sharing.sources >= 0].any() else None
    return trace._replace(prefixes=prefixes, reusable=reusable, cached=np.where(sharing.sources < 0, reusable, 0))


def _sharing(trace: Trace, table: Table) -> tuple[Sharing | None, list[str], str]:
    """With the columns that were used, and how; or else why none was."""
    columns, why = (
        trace_prefixes.sharing_columns(table.headings),
        "name it hash_ids, session or cached_len if it is one",
    )

    def cells(kind: str) -> Iterator[str]:
        return ("" if is_empty(cell := row.cells.get(columns.get(kind, ""), "")) else cell for row in table.rows)

    if "hashes" in columns:
        hashes, heading = [*map(trace_prefixes.hashes_of, cells("hashes"))], table.headings[columns["hashes"]]
        if size := trace_prefixes.block_size(hashes, trace.prompts):
            sharing = trace_prefixes.by_hashes(hashes, size, trace.prompts)
            return sharing, [columns["hashes"]], f"{heading}, in blocks of {size} tokens"
        why = f"the number of {heading} fits the prompts' lengths at no block size that is a power of two"
    if not (used := [columns[kind] for kind in ("session", "cached") if any(cells(kind))]):
        return None, [], why
    cached, how = None, " and ".join(table.headings[name] for name in used)
    if (column := columns.get("cached", "")) in used:
        rows = zip(table.rows, cells("cached"), strict=True)
        cached = np.array([table.whole_number(row, column) if cell else 0 for row, cell in rows], int)
        if (excess := cached > trace.prompts).any():
            problem = f"{table.rows[excess.argmax()].place}: {table.headings[column]}: is more than the prompt"
            raise InputError(f"{problem}; a prompt's length must include its cached tokens.")
    else:
        how += ", where a longer prompt repeats the turn before it"
    return trace_prefixes.by_sessions([*cells("session")], cached, trace.prompts, trace.outputs), used, how


def _columns(header: Iterable[str]) -> list[str]:
    """The header's own name for each of the three that it has. That of the times may end in a unit."""
    plain = {letters(name): name for name in header}
    found = []
    for column, names in _NAMES.items():
        ending = f"(s|{UNIT_ENDING})?" if column == "arrival_s" else ""
        found += [plain[key] for each in names.split() for key in plain if re.fullmatch(each + ending, key)][:1]
    return found


def _table(text: str, path: str) -> Table:
    if re.search(r'^[\[ \t]*\{\s*("|$)', text[:10_000], re.MULTILINE):
        rows = list(islice(_json_rows(text, path), MAX_ROWS + 1))
        if len(rows) > MAX_ROWS:
            raise InputError(f"{path}: past the limit of {MAX_ROWS:,} rows; split the file.")
        header = [*rows[-1].cells] if rows else []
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
    """Of each line, or of each item of one list. A key on sessions or prefixes may first appear in any of them."""
    columns: list[str] = []
    seen: set[str] = set()
    for place, content in json_documents(text, path, MAX_ROWS):
        if isinstance(content, InputError):
            raise InputError(f"{place}: {content}")
        for index, record in enumerate(content if isinstance(content, list) else [content], 1):
            where = f"{place}, item {index}" if isinstance(content, list) else place
            if not isinstance(record, Mapping) or not record:
                raise InputError(f"{where}: expected keys and values, not {quoted(record)}.")
            columns = columns or (
                found if len(found := _columns(map(str, record))) == len(_NAMES) else [*record][:MOST_KEYS]
            )
            if not seen.issuperset(record):
                columns += [key for key in record if key not in seen and looks_shared(key) and key not in columns]
                columns, seen = columns[:MOST_KEYS], seen.union(record) if len(seen) < MAX_COLUMNS else seen
            yield Row(where, {name: str(record.get(name, "")) for name in columns})


class Peak(NamedTuple):
    first: int  # an index into the trace
    last: int
    ratio: float  # the work that arrives in a second, over that of the whole trace


def peak_of(trace: Trace, allowed_wait_s: float) -> Peak | None:
    """A burst that is over within the wait that the job allows is no peak. None if all requests come at once."""
    times_s, count = trace.arrivals_s, len(trace.arrivals_s)
    if times_s[-1] <= 1e-6:
        return None
    window_s = max(min(WINDOW_S, WINDOW_SHARE * times_s[-1]), allowed_wait_s)
    firsts = np.arange(count - min(count, FEWEST_REQUESTS) + 1)
    ends = np.maximum(np.searchsorted(times_s, times_s[firsts] + window_s), firsts + min(count, FEWEST_REQUESTS))
    work = np.concatenate(([0.0], np.cumsum(trace.prompts + OUTPUT_TOKEN_WORK * trace.outputs)))
    mean_work = (work[ends] - work[firsts]) / (ends - firsts)
    rates = mean_work * (ends - firsts - 1) / np.maximum(window_s, times_s[ends - 1] - times_s[firsts])
    first, overall = int(rates.argmax()), work[-1] / count * (count - 1) / times_s[-1]
    return Peak(first, int(ends[first]) - 1, max(1.0, float(rates[first] / overall)))
