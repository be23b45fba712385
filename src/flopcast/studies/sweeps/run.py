"""A sweep from end to end: the points, their rows, the Pareto set, and the CSV or Parquet file."""

import heapq
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.io.files import cache_folder
from flopcast.job.edit import field_of
from flopcast.job.schema import Job
from flopcast.job.validate import checked_job
from flopcast.models.sources import load_model
from flopcast.results.result import Result
from flopcast.studies.sweeps.dispatch import Progress, dask_workers, fill
from flopcast.studies.sweeps.journal import Journal, journal_at
from flopcast.studies.sweeps.objectives import HIGH, LOW, Objectives, is_close_to, objectives_of, pareto_set
from flopcast.studies.sweeps.output import check_output, write_rows
from flopcast.studies.sweeps.preparation import (
    fingerprint_of,
    split_off,
    study_of,
    with_absolute_paths,
    with_model_resolved,
)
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
    gist,
)
from flopcast.studies.workers import local_workers, worker_count

MAX_WITHOUT_OUTPUT = 10_000
ROWS_KEPT = 2_500  # the most that the result holds when rows also go to a file; enough for any heat map
BEST_KEPT = 10
WARNINGS_KEPT = 10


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
    path = None if output is None else check_output(Path(output), map(str, files))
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
        write_rows(check_output(path, journal.files), survey.columns, completed(journal.rows()))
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


class _Warnings:
    """Each kind once, as at the first point that has it, with how many others do."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[int, str]] = {}
        self._counts = Counter[str]()

    def add(self, row: Row) -> None:
        kinds = {gist(text): text for text in row.get("warnings", ())}
        for kind, text in ({"failed": row["reason"]} if row["outcome"] == "failed" else kinds).items():
            if kind in self._first or kind == "failed" or len(self._first) < WARNINGS_KEPT:
                self._first.setdefault(kind, (row["point"], text))
                self._counts[kind] += 1

    def texts(self, points: int) -> Iterator[str]:
        for kind, (point, text) in self._first.items():
            count, is_failure = self._counts[kind], kind == "failed"
            others = f", like {count - 1:,} more" if count > 1 else ""
            place = f"point {point:,}{' failed' if is_failure else ''}{others}: "
            yield place + text if is_failure or count < points else text


def _survey(rows: Iterable[Row], fields: list[str], kind: str) -> _Survey:
    results = COLUMNS[kind]
    types: dict[str, set[type]] = {name: set() for name in ("point", *fields, "outcome")}
    types |= {"pareto": {bool}, results[0]: {float}}
    leading, outcomes, warnings = list(types), Counter[str](), _Warnings()
    for row in rows:
        outcomes[row["outcome"]] += 1
        warnings.add(row)
        for name, cell in row.items():
            if cell is not None and name not in ("reason", "warnings"):
                types.setdefault(name, set()).add(type(cell))
    others = sorted((name for name in types if name not in leading), key=lambda name: results.index(name.split(".")[0]))
    columns = {name: _column_type(types[name]) for name in (*leading, *others)}
    columns |= ({} if kind == "kernel" else {"too_close_to_call": bool}) | {"reason": str, "warnings": str}
    return _Survey(columns, dict(outcomes), list(warnings.texts(outcomes.total())))


def _column_type(seen: set[type]) -> type:
    if seen == {int, float}:
        return float
    return next(iter(seen)) if len(seen) == 1 else str
