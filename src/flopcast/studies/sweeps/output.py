"""A sweep's rows as a CSV or a Parquet file, written without holding them all."""

import csv
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from flopcast.base.errors import InputError
from flopcast.base.extras import optional
from flopcast.io.files import check_writable, drafted
from flopcast.io.tables import inert
from flopcast.studies.sweeps.study import (
    Row,
)

ROWS_AT_ONCE = 1024
Columns = Mapping[str, type]


def check_output(path: Path, inputs: Iterable[str]) -> Path:
    if _is_parquet(path) and not find_spec("polars"):  # its threads must not start before the workers are forked
        optional("polars")
    if str((path := check_writable(path)).resolve()) in inputs:
        raise InputError(f"cannot write {path}: it is an input of this sweep; choose another path.")
    return path


def write_rows(path: Path, columns: Columns, rows: Iterable[Row]) -> None:
    with drafted(path) as draft:
        if _is_parquet(path):
            _write_parquet(draft, columns, iter(rows))
            return
        with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(map(inert, columns))
            writer.writerows([inert(row.get(name)) for name in columns] for row in rows)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _write_parquet(path: Path, columns: Columns, rows: Iterator[Row]) -> None:
    polars, plugins = optional("polars"), optional("polars.io.plugins")
    types = {int: polars.Int64, float: polars.Float64, bool: polars.Boolean, str: polars.String}
    schema = {name: types[kind] for name, kind in columns.items()}

    def frames(*_: Any) -> Iterator[Any]:
        while batch := list(islice(rows, ROWS_AT_ONCE)):
            cells = {name: [_as(kind, row.get(name)) for row in batch] for name, kind in columns.items()}
            yield polars.DataFrame(cells, schema)

    plugins.register_io_source(frames, schema=schema).sink_parquet(path, row_group_size=4 * ROWS_AT_ONCE)


def _as(kind: type, cell: Any) -> Any:
    if cell is None:
        return None
    return str(cell).encode(errors="replace").decode() if kind is str else kind(cell)
