"""Results for programs and spreadsheets."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from flopcast.job.cells import inert


def json_line(result: object) -> str:
    return msgspec.json.encode(result).decode()


def csv_text(results: Iterable[object]) -> str:
    """A row for each result, and a column for each dotted path in any of them."""
    rows = [dict(_flattened(msgspec.to_builtins(each), "")) for each in results]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().removesuffix("\n")


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        keys = dict.fromkeys(key for each in value for key in each)
        yield from _flattened({key: [each.get(key) for each in value] for key in keys}, path)
    elif isinstance(value, list | tuple):
        yield from _flattened(" | ".join("" if each is None else str(each) for each in value), path)
    else:
        yield path, inert(value)


def without(result: object, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in msgspec.to_builtins(result).items() if key not in keys}
