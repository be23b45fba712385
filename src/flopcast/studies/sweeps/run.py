"""A sweep from end to end: the points, their rows, the Pareto set, and the CSV or Parquet file."""

import csv
import heapq
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.extras import optional
from flopcast.base.notes import Notes
from flopcast.io.files import cache_folder, check_writable, drafted
from flopcast.io.tables import inert
from flopcast.job.edit import field_of
from flopcast.job.schema import Job
from flopcast.job.validate import checked_job
from flopcast.models.sources import load_model
from flopcast.results.result import Result
from flopcast.studies.sweeps.dispatch import Progress, dask_workers, fill
from flopcast.studies.sweeps.journal import Journal, journal_at
from flopcast.studies.sweeps.objectives import HIGH, LOW, Objectives, is_close_to, objectives_of, pareto_set
from flopcast.studies.sweeps.space import Space
from flopcast.studies.sweeps.study import (
    COLUMNS,
    GPU_NAMES,
    PRICE,
    Chunk,
    Row,
    Study,
    digests,
    files_read,
    fingerprint_of,
    gist,
    split_off,
    study_of,
    with_absolute_paths,
    with_model_resolved,
)
from flopcast.studies.workers import local_workers, worker_count

MAX_WITHOUT_OUTPUT = 10_000
ROWS_KEPT = 2_500  # the most that the result holds when rows also go to a file; enough for any heat map
BEST_KEPT = 10
WARNINGS_KEPT = 10
ROWS_AT_ONCE = 1024
Columns = Mapping[str, type]


class Sweep(Result, frozen=True, kw_only=True):
    # Of the job, before any of their figures are swept. None where the points have different ones.
    model_name: str | None = None
    gpu_name: str | None = None
    usd_per_gpu_hour: float | None = None
    fields: list[str]  # those swept
    measure: str  # the main column
    points: int
    resumed: int  # of those, the ones that an earlier run had finished
    outcomes: dict[str, int]
    minimize: list[str]
    maximize: list[str]
    pareto_points: int
    best: list[Row]  # the fastest of the Pareto set
    close_points: int | None = None  # those that the forecast cannot tell from the first of `best`
    output: str | None = None
    rows: list[Row] | None = None  # without an output, or when they are few
    seconds: float
    assumed: list[str]  # each as at the first point where it holds
    warnings: list[str]


def sweep(
    job: Job | Mapping[str, Any],
    grid: Mapping[str, Any] | None = None,
    *,
    points: Iterable[Mapping[str, Any]] | None = None,
    output: str | PathLike[str] | None = None,
    minimize: Iterable[str] | str | None = None,
    maximize: Iterable[str] | str | None = None,
    search: bool | None = None,
    workers: int | str | None = None,
    scheduler: str | None = None,
    restart: bool = False,
    folder: str | PathLike[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Sweep:
    """The job at each of `points`, and at every combination of the values in `grid`, each with its own best layout.

    Both are by dotted field, and may be in the job's `sweep` section instead; files that they name may be in `folder`.
    Rows go to `output`, as Parquet or CSV by its suffix. The same call resumes a sweep that was interrupted.
    It runs on `workers` local processes, by default one a core, or on the Dask cluster of `scheduler`.
    """
    started_s, notes = time.perf_counter(), Notes()
    lists = {"points": points, "minimize": minimize, "maximize": maximize}
    job, settings = split_off(job, {"grid": grid, "search": search} | {key: _listed(lists[key]) for key in lists})
    space, count = Space(settings.grid or {}, settings.points or []), worker_count(workers)
    if output is None and space.size > MAX_WITHOUT_OUTPUT:
        raise InputError(f"-o: missing; more than {MAX_WITHOUT_OUTPUT:,} rows need a file, as in -o rows.parquet.")
    if scheduler is not None and workers is not None:
        raise InputError("--workers: counts local processes, but --scheduler uses the cluster's; leave one out.")
    job = with_model_resolved(job, space, notes)
    with files_read() as files:
        study = study_of(job, space, settings.search is not False, Path(folder) if folder else None, notes)
    path = None if output is None else _check_output(Path(output), map(str, files))
    objectives = objectives_of(study.kind, space, settings.minimize or [], settings.maximize or [])
    fingerprint = fingerprint_of(study, space)

    with journal_at(_journal_path(path, fingerprint), fingerprint, restart=restart) as journal:
        resumed = int(journal.done(space.size).sum())
        if left := space.size - resumed:
            journal.add(Chunk([], {}, digests(set(map(str, files)))))
            with local_workers(min(count, left)) if scheduler is None else dask_workers(scheduler) as pool:
                sent = with_absolute_paths(study) if scheduler else study
                fill(journal, sent, space, pool, progress or (lambda _: None))
        found = _finished(journal, space, study.kind, objectives, path, notes)
    return structs.replace(found, **_subject(study, space), resumed=resumed, seconds=time.perf_counter() - started_s)


def _subject(study: Study, space: Space) -> dict[str, Any]:
    swept, subject = set(space.fields), dict[str, Any]()
    with suppress(InputError):  # a model may be whole only with a point's fields
        if swept.isdisjoint(("model", "model.base")) and (model := field_of(study.job, "model")):
            subject["model_name"] = load_model(model, Notes()).name
    with suppress(InputError):
        if swept.isdisjoint(GPU_NAMES):
            subject["gpu_name"] = study.gpu_at({})
        if PRICE not in swept:
            subject["usd_per_gpu_hour"] = checked_job(study.job_at(next(space.points()).fields)).system.usd_per_gpu_hour
    return subject


def _finished(journal: Journal, space: Space, kind: str, aims: Objectives, path: Path | None, notes: Notes) -> Sweep:
    """Mark the Pareto set and write the file. Each pass reads the journal anew, so that no table is held."""
    is_pareto, aims = pareto_set(aims, journal.rows(), space.size, notes)
    survey, measure = _survey(journal.rows(), space.fields, kind), COLUMNS[kind][0]

    sign, front = HIGH if kind == "serve" else LOW, (row for row in journal.rows() if is_pareto[row["point"]])
    best = heapq.nsmallest(BEST_KEPT, front, lambda row: sign * row[measure])

    def is_close(row: Row) -> bool:
        return bool(best) and is_close_to(best[0], row, measure, space.fields)

    def completed(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            cells = row | {"pareto": bool(is_pareto[row["point"]]), "too_close_to_call": is_close(row)}
            cells["warnings"] = " | ".join(row.get("warnings", ())) or None
            yield {name: cells.get(name) for name in survey.columns}

    if path:
        _write_rows(_check_output(path, journal.files), survey.columns, completed(journal.rows()))
    return Sweep(
        fields=space.fields,
        measure=measure,
        points=space.size,
        resumed=0,
        outcomes=survey.outcomes,
        minimize=aims.named(LOW),
        maximize=aims.named(HIGH),
        pareto_points=int(is_pareto.sum()),
        best=list(completed(best)),
        close_points=sum(map(is_close, journal.rows())) or None,
        output=None if path is None else str(path),
        rows=list(completed(journal.rows())) if path is None or space.size <= ROWS_KEPT else None,
        seconds=0,
        assumed=notes.assumed + journal.assumed(),
        warnings=notes.warnings + survey.warnings,
    )


def _listed(given: Any) -> Any:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else given


def _journal_path(output: Path | None, fingerprint: str) -> Path:
    """Beside the output. Without a file to sit beside, it is among the user's caches."""
    if output and (output.is_file() or not output.exists()):
        return output.with_name(f"{output.name}.progress")
    with suppress(OSError):
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder / f"sweep-{fingerprint[:16]}.progress"
    return Path(tempfile.mkdtemp()) / "sweep.progress"


class _Survey(NamedTuple):
    columns: dict[str, type]
    outcomes: dict[str, int]
    warnings: list[str]


def _survey(rows: Iterable[Row], fields: list[str], kind: str) -> _Survey:
    results = COLUMNS[kind]
    types: dict[str, set[type]] = {name: set() for name in ("point", *fields, "outcome")}
    types |= {"pareto": {bool}, results[0]: {float}}
    leading, outcomes, counts, examples = list(types), Counter[str](), Counter[str](), dict[str, str]()
    for row in rows:
        outcomes[row["outcome"]] += 1
        reasons = [row["reason"]] if row["outcome"] == "failed" else []
        for text in (*reasons, *row.pop("warnings", ())):
            key = "failed" if reasons else gist(text)
            if key in examples or reasons or len(examples) < WARNINGS_KEPT:
                examples.setdefault(key, f"point {row['point']:,}{' failed' if reasons else ''}{{}}: {text}")
                counts[key] += 1
        for name, cell in row.items():
            if cell is not None and name != "reason":
                types.setdefault(name, set()).add(type(cell))
    others = sorted((name for name in types if name not in leading), key=lambda name: results.index(name.split(".")[0]))
    columns = {name: _column_type(types[name]) for name in (*leading, *others)}
    columns |= ({} if kind == "kernel" else {"too_close_to_call": bool}) | {"reason": str, "warnings": str}
    more = {key: f", like {count - 1:,} more" if count > 1 else "" for key, count in counts.items()}
    texts = {key: text.replace("{}", more[key], 1) for key, text in examples.items()}
    everywhere = (key for key in examples if key != "failed" and counts[key] == outcomes.total())
    texts |= {key: examples[key].partition("{}: ")[2] for key in everywhere}
    return _Survey(columns, dict(outcomes), list(texts.values()))


def _check_output(path: Path, inputs: Iterable[str]) -> Path:
    if _is_parquet(path) and not find_spec("polars"):  # its threads must not start before the workers are forked
        optional("polars")
    if str((path := check_writable(path)).resolve()) in inputs:
        raise InputError(f"cannot write {path}: it is an input of this sweep; choose another path.")
    return path


def _column_type(seen: set[type]) -> type:
    return float if seen == {int, float} else next(iter(seen)) if len(seen) == 1 else str


def _write_rows(path: Path, columns: Columns, rows: Iterable[Row]) -> None:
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
