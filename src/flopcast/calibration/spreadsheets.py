"""Tables of measurements: timed GEMMs, or runs with a column for each field of the job and each measurement."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from msgspec import Struct

from flopcast.base.errors import InputError, quoted, unknown
from flopcast.base.notes import Notes
from flopcast.hardware.devices import catalogue_part
from flopcast.io.files import Document
from flopcast.io.limits import MAX_DOCUMENTS
from flopcast.io.tables import Row, Table, is_empty, read_table
from flopcast.job.edit import with_fields
from flopcast.job.kernels import Gemm
from flopcast.job.schema import Job, Plan, System, Train
from flopcast.job.validate import checked
from flopcast.workloads.kernels.result import KernelPrediction
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.training.result import Prediction

_SIZES = ("m", "k", "n")
_KERNEL_COLUMNS = ("dtype", "recipe", "sustained", "repeats", "pass")
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "usec", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nsec", "nanoseconds"), 1e-9),
}
_RATE = re.compile(r"(?:(?:achieved|measured|throughput|rate|perf)_)?([tg])flop(?:s|_s|s_s)")
_TIME_WORDS = ("median", "time", "latency", "duration", "runtime", "elapsed", "mean", "avg")
_SPREAD_WORDS = ("min", "max", "std", "stdev", "stddev", "total", "cpu", "compile", "warmup")
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float8": "fp8", "float8_e4m3fn": "fp8"}
_VERDICTS = ("measured.oom", "measured.fits")
_LARGE_COUNTS = (
    "job.train.seq_len",
    "job.train.global_batch",
    "job.train.batch_tokens",
    "job.system.gpus",
    "job.plan.dp",
)


def spreadsheet_runs(text: str, name: str, fields: Mapping[str, Any], notes: Notes) -> Iterator[Document] | None:
    """None if the text holds neither kind of table."""
    table = read_table(text, name, lambda columns: {*_SIZES} <= {*columns} or _is_runs_header(columns), MAX_DOCUMENTS)
    if table is None:
        return None
    return _gemm_runs(table, fields, notes) if table.headings.keys() >= {*_SIZES} else _table_runs(table, notes)


def _gemm_runs(table: Table, fields: Mapping[str, Any], notes: Notes) -> Iterator[Document]:
    timing = _timing_column(table)
    known = {*_SIZES, *_KERNEL_COLUMNS, "gpu", "software", "id", "suite", timing}
    if ignored := [heading for column, heading in table.headings.items() if column not in known]:
        notes.warn(f"{table.name}: the times are from {table.headings[timing]}; not read: {', '.join(ignored)}.")
    for row in table.rows:
        given = {column: cell for column, cell in row.cells.items() if not is_empty(cell)}
        kernel = _kernel(table, row, given)
        if "gpu" not in given and fields.keys().isdisjoint({"system.gpu", "system.gpu.base"}):
            raise InputError(f"{row.place}: it does not name its GPU; pass --gpu, or fill in a `gpu` column.")
        job = {"system": {"gpu": catalogue_part(given.get("gpu", "")) or given.get("gpu")}, "kernel": kernel}
        run = {
            "label": "x".join(str(kernel[size]) for size in _SIZES),
            "job": job | {key: given[key] for key in ("software",) if key in given},
            "measured": {"time_s": _time_s(table, row, timing, 2.0 * kernel["m"] * kernel["k"] * kernel["n"])},
        }
        yield Document(row.place, run | {key: given[key] for key in ("id", "suite") if key in given})


def _timing_column(table: Table) -> str:
    """The column of times or, failing that, of rates."""
    words = {column: column.split("_") for column in table.headings if not _RATE.fullmatch(column)}
    typical = {column: each for column, each in words.items() if set(each).isdisjoint(_SPREAD_WORDS)}
    times = [
        column
        for column, (*stem, unit) in typical.items()
        if unit in _SECONDS and (not stem or set(stem) & set(_TIME_WORDS))
    ]
    found = [each for each in times if "median" in each] or times or [*filter(_RATE.fullmatch, table.headings)]
    if len(found) > 1:
        several = " and ".join(quoted(table.headings[each]) for each in found[:2])
        raise InputError(f"{table.name}: both {several} could be the time; remove or rename one.")
    if found:
        return found[0]
    bare = [table.headings[column] for column, each in typical.items() if each[-1] in _TIME_WORDS]
    cause = f"the column {quoted(bare[0])} has no unit" if bare else "no column holds a time"
    raise InputError(f"{table.name}: {cause}; name it time_s, time_ms or time_us, or give tflops.")


def _kernel(table: Table, row: Row, given: dict[str, str]) -> dict[str, Any]:
    kernel: dict[str, Any] = {"op": "gemm"} | {column: given[column] for column in _KERNEL_COLUMNS if column in given}
    for size in _SIZES:
        has_suffix = row.cells[size][-1:] in ("k", "K")
        kernel[size] = row.cells[size] if has_suffix else table.number(row, size, whole=True)
    if dtype := given.get("dtype", "").lower().removeprefix("torch."):
        kernel["dtype"] = _DTYPES.get(dtype, dtype)
    try:
        gemm = checked(kernel, Gemm, "")
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None
    return {key: getattr(gemm, "passes" if key == "pass" else key) for key in kernel}


def _time_s(table: Table, row: Row, column: str, flops: float) -> float:
    if (number := table.number(row, column)) <= 0:
        cell = quoted(row.cells[column])
        raise InputError(f"{row.place}: {table.headings[column]}: {cell} is not above zero; correct or remove the row.")
    if rate := _RATE.fullmatch(column):
        return flops / (number * {"t": 1e12, "g": 1e9}[rate[1]])
    return number * _SECONDS[column.split("_")[-1]]


def _is_runs_header(columns: list[str]) -> bool:
    paths = [_path_of(each) or "" for each in columns]
    return any(each.startswith("job.") for each in paths) and sum(map(bool, paths)) > 1


def _table_runs(table: Table, notes: Notes) -> Iterator[Document]:
    paths = _paths(table, notes)
    for row in table.rows:
        parts: dict[str, dict[str, Any]] = {"job": {}, "measured": {}}
        run: dict[str, Any] = {}
        for column, path in paths.items():
            section, _, key = path.partition(".")
            # `none` is a choice of several fields.
            if not is_empty(row.cells[column]) or (section == "job" and row.cells[column].lower() == "none"):
                (parts[section] if key else run)[key or section] = _value(table, row, column, path)
        try:
            # A name comes before the keys that change it: `model`, then `model.num_hidden_layers`.
            job = with_fields({}, dict(sorted(parts["job"].items())))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
        yield Document(row.place, run | {"job": job, "measured": parts["measured"]})


def _value(table: Table, row: Row, column: str, path: str) -> object:
    cell = row.cells[column]
    if path.startswith("measured.") and path not in _VERDICTS:
        return table.number(row, column)
    if path in _LARGE_COUNTS and re.fullmatch(r"\d{1,3}([., ]\d{3})+", cell):
        return table.number(row, column, whole=True)
    has_decimal_comma = re.fullmatch(r"\d+,(\d{1,2}|\d{4,})", cell) and path != "job.plan.stage_layers"
    return cell.replace(",", ".") if has_decimal_comma and path.startswith("job.") else cell


def _paths(table: Table, notes: Notes) -> dict[str, str]:
    from difflib import get_close_matches

    paths = {column: path for column in table.headings if (path := _path_of(column))}
    ignored = {column: heading for column, heading in table.headings.items() if column not in paths}
    for column, heading in ignored.items():
        if get_close_matches(column, _short_names(), cutoff=0.85):  # a slip, which would change the job unseen
            raise unknown(table.name, "column", heading, _short_names())
    if ignored:
        notes.warn(f"{table.name}: not read, being neither fields nor results: {', '.join(ignored.values())}.")
    if len(set(paths.values())) < len(paths):
        twice = max(paths.values(), key=[*paths.values()].count).partition(".")[2]
        raise InputError(f"{table.name}: two columns give {twice}; keep one.")
    return paths


def _path_of(column: str) -> str | None:
    """Where a column goes in a run."""
    first, dot, rest = column.partition(".")
    if column in ("id", "suite") or (first in ("job", "measured") and rest):
        return column
    if first == "serve":
        return f"job.{column}"
    return path + dot + rest if (path := _short_names().get(first)) else None


@cache
def _short_names() -> dict[str, str]:
    forecasts: list[type[Struct]] = [Prediction, ServingPrediction, RlPrediction, *KernelPrediction.__subclasses__()]
    results = {key for record in forecasts for key in record.__struct_fields__ if "_" in key}
    names = {key: f"measured.{key}" for key in (*sorted(results), "oom", "fits", "mfu", "days", "stages")}
    for section, record in (("system", System), ("train", Train), ("plan", Plan)):
        names |= {key: f"job.{section}.{key}" for key in record.__struct_fields__}
    return names | {key: f"job.{key}" for key in Job.__struct_fields__}
