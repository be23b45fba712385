"""What a sweep's worker does: from points to rows."""

import hashlib
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import load_chip
from flopcast.io.files import FILES_READ
from flopcast.job.edit import field_of, with_fields, with_paths_from
from flopcast.job.facility import unpriced
from flopcast.job.instances import load_instance
from flopcast.job.schema import Job
from flopcast.job.validate import checked_job, checked_value
from flopcast.results.likely import likely_range
from flopcast.studies.best import WORKING, best_of, judged
from flopcast.studies.sweeps.space import Point, cell_of
from flopcast.workloads.dispatch import AnyPrediction, predict
from flopcast.workloads.kernels.result import KernelPrediction
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.training.search.variants import Outcome

Row: TypeAlias = dict[str, Any]

VERSION: str = import_module("flopcast").__version__  # a plain import would tie this layer to all the others
CHUNK_S = 1.0  # a worker hands in its rows this often, so that an interruption costs little

GPU_NAMES, PRICE = ("system.gpu", "system.gpu.base", "system.instance"), "system.usd_per_gpu_hour"
PURCHASE = "system.ownership.purchase_usd"
_BATCH_LIMITS = ("max_batch_tokens", "max_batch_size")  # a search chooses them, and a fleet needs them to hold
LIKELY = ("likely_low", "likely_high")  # the ends of the measure's likely range

# The keys of a result that become columns, for each kind of job. The first is the sweep's measure.
COLUMNS = {
    "rl": (
        *("step_time_s", "tokens_per_s", "idle_share", "hours", "gpu_hours", "cost_usd", "gpus", "generation_gpus"),
        *("generation_tp", "memory_is_tight", "limited_by", "plan", "phases_s", *LIKELY),
    ),
    "train": (
        *("step_time_s", "tokens_per_s", "mfu", "days", "gpu_hours", "cost_usd", "energy_kwh", "carbon_kg", "gpus"),
        *("tokens_per_s_per_mw", "parameters", "peak_memory_gib", "memory_is_tight", "limited_by", "plan"),
        *("step_breakdown_s", *LIKELY),
    ),
    "serve": (
        *("tokens_per_s_per_gpu", "output_tokens_per_s", "tokens_per_s_per_user", "ttft_s", "ttft_p99_s", "tpot_s"),
        *("tpot_p99_s", "latency_s", "usd_per_million_tokens", "energy_j_per_token", "tokens_per_s_per_mw"),
        *("carbon_kg_per_million_tokens", "gpus", "weights_gib", "kv_cache_tokens", "concurrency", "plan"),
        *_BATCH_LIMITS,
        *LIKELY,
    ),
    "kernel": ("time_s", "flops", "hbm_bytes", "bound", "speedup_over_bf16", "bus_gb_s", "tokens_per_s"),
}
_TRUE_OF_A_MISFIT = ("parameters", "peak_memory_gib", "weights_gib")


class Study(NamedTuple):
    """All that a worker needs besides its points."""

    job: Any
    kind: str
    search: bool
    folders: tuple[str, ...]  # in which to look for the files that a point names
    version: str = VERSION
    priced_gpu: str | None = None  # where GPUs are swept: the one for which the job's price holds

    def job_at(self, fields: Mapping[str, Any]) -> Any:
        # `system.gpu` comes before `system.gpu.memory_gb`, which it would otherwise undo.
        job = with_fields(self.job, dict(sorted(fields.items(), key=lambda each: each[0].count("."))))
        for folder in self.folders:
            job = with_paths_from(job, Path(folder))
        return job

    def priced_job_at(self, fields: Mapping[str, Any]) -> Job:
        job = checked_job(self.job_at(fields))
        if self.priced_gpu and not {PRICE, PURCHASE} & {*fields} and self.gpu_at(fields) != self.priced_gpu:
            return msgspec.structs.replace(job, system=unpriced(job.system))
        return job

    def gpu_at(self, fields: Mapping[str, Any]) -> str:
        """Its name, before any of its figures are changed, or that of its instance."""
        job = self.job_at({name: value for name, value in fields.items() if name in GPU_NAMES})
        if instance := field_of(job, "system.instance"):
            return load_instance(checked_value(instance, str, "system.instance")).name
        gpu = checked_value(field_of(job, "system.gpu"), str | dict[str, Any], "system.gpu")
        return load_chip(gpu, Notes())[0].name


class Chunk(NamedTuple):
    rows: list[Row]  # for as many of the chunk's points as the worker finished in its time
    assumed: dict[str, tuple[int, str]]  # by each note's `gist`: the first point that has it, and its text there
    files: dict[str, str]  # the SHA-256 of each file that the points read


def run_points(study: Study, points: list[Point], files: Mapping[str, str]) -> Chunk:
    if study.version != VERSION:
        raise InputError(f"--scheduler: a worker has flopcast {VERSION}; install {study.version} there.")
    if path := changed_file(files):
        way_out = "leave it as it is during a sweep; a cluster's workers need it at the same path"
        raise InputError(f"{path}: a worker finds it changed or missing; {way_out}.")
    started_s, chunk = time.perf_counter(), Chunk([], {}, {})
    with files_read() as read:
        for point in points:
            row, assumed = _row_at(study, point)
            chunk.rows.append(row)
            for note in assumed:
                here = (point.number, note)
                chunk.assumed[gist(note)] = min(chunk.assumed.get(gist(note), here), here)
            if time.perf_counter() - started_s > CHUNK_S:
                break
    return chunk._replace(files=digests({str(each) for each in read} - files.keys()))


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """Those read inside. They also count among the command's inputs, which no output may replace."""
    tracking = FILES_READ.set(read := set[Path]())
    try:
        yield read
    finally:
        FILES_READ.reset(tracking)
        if (inputs := FILES_READ.get()) is not None:
            inputs.update(read)


def failed_row(point: Point, reason: str) -> Row:
    return _start(point) | {"outcome": "failed", "reason": reason}


def gist(note: str) -> str:
    """Without its figures, which differ from point to point."""
    return re.sub(r"\d[\d.,e+]*", "", note)


def digests(paths: set[str]) -> dict[str, str]:
    found = {}
    for path in filter(Path.is_file, map(Path, paths)):
        with suppress(OSError), path.open("rb") as file:
            found[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def changed_file(files: Mapping[str, str]) -> str | None:
    now = digests(set(files))
    return next((path for path, digest in files.items() if now.get(path) != digest), None)


def _start(point: Point) -> Row:
    return {"point": point.number} | {name: cell_of(value) for name, value in point.fields.items()}


def _row_at(study: Study, point: Point) -> tuple[Row, list[str]]:
    try:
        outcome, result, reason = _answer(study, study.priced_job_at(point.fields))
    except InputError as refusal:
        return failed_row(point, str(refusal)), []
    except Exception as error:  # a fault of ours at one point must not cost the others
        return failed_row(point, f"internal error, please report it: {type(error).__name__}: {error}"), []
    if result is None:
        return failed_row(point, str(reason)), []
    keys = [key for key in COLUMNS[study.kind] if outcome in WORKING or key in _TRUE_OF_A_MISFIT]
    job = result.job
    of_job: Row = {"gpus": job.system.gpus, "plan": job.plan, "generation_tp": job.rl and job.rl.generation_tp}
    of_job |= {name: getattr(job.serve, name, None) for name in ("concurrency", *_BATCH_LIMITS)}
    if study.kind != "kernel" and (ends := likely_range(result, COLUMNS[study.kind][0])):
        of_job |= zip(LIKELY, ends, strict=True)
    figures = _flat({key: msgspec.to_builtins(of_job.get(key) or getattr(result, key, None)) for key in keys})
    cells = {"outcome": outcome, "reason": reason, "warnings": result.warnings or None}
    row = figures | {name: cell for name, cell in (_start(point) | cells).items() if cell is not None}
    return row, [note for note in result.assumed if not note.startswith("plan.stage_layers")]


def _answer(study: Study, job: Job) -> "tuple[Outcome, AnyPrediction | None, str | None]":
    if getattr(job, study.kind) is None:
        raise InputError(f"{study.kind}: missing; every point must be the same kind of job as the first.")
    if study.search and job.kernel is None and job.rl is None:  # every RL forecast is a search
        return best_of(job)
    if not isinstance(result := predict(job), KernelPrediction | RlPrediction):
        return judged(result)
    if isinstance(result, RlPrediction) and result.memory_is_tight:
        return "tight", result, "It leaves less free than the memory margin."
    fits = getattr(result, "fits", None) is not False  # only some kernels have a verdict
    return ("fits", result, None) if fits else ("out of memory", result, "It does not fit.")


def _flat(table: Mapping[str, Any], prefix: str = "") -> Row:
    cells: Row = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            cells |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            cells[prefix + key] = " ".join(map(str, value)) if isinstance(value, list) else value
    return cells
