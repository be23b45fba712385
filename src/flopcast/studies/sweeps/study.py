"""From a sweep as written to what its workers need, and what a worker does: from points to rows.

What would spoil every point is refused before any runs.
"""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import load_chip
from flopcast.io.files import FILES_READ, existing_path, read_bytes
from flopcast.job.edit import field_of, plain, with_fields, with_paths_from
from flopcast.job.facility import unpriced
from flopcast.job.instances import load_instance
from flopcast.job.schema import Job, Section
from flopcast.job.validate import checked, checked_job, checked_value, plain_key
from flopcast.models.sources import load_model
from flopcast.results.likely import likely_range
from flopcast.studies.best import WORKING, best_of, judged
from flopcast.studies.sweeps.space import Point, Space, cell_of, dotted
from flopcast.workloads.dispatch import AnyPrediction, predict
from flopcast.workloads.kernels.result import KernelPrediction
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.training.search.variants import Outcome

Row: TypeAlias = dict[str, Any]

VERSION: str = import_module("flopcast").__version__  # a plain import would tie this layer to all the others
CHUNK_S = 1.0  # a worker hands in its rows this often, so that an interruption costs little

GPU_NAMES, PRICE = ("system.gpu", "system.gpu.base", "system.instance"), "system.usd_per_gpu_hour"
_PURCHASE = "system.ownership.purchase_usd"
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
_READ_BY_WORKERS = ("serve.trace", "calibration")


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
        if self.priced_gpu and not {PRICE, _PURCHASE} & {*fields} and self.gpu_at(fields) != self.priced_gpu:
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
    of_job = {"gpus": job.system.gpus, "plan": job.plan, "generation_tp": job.rl and job.rl.generation_tp}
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


class Settings(Section, frozen=True, kw_only=True):
    """The `sweep` section of a job file."""

    grid: dict[str, Any] | None = None
    points: list[dict[str, Any]] | None = None
    minimize: list[str] | None = None
    maximize: list[str] | None = None
    search: bool | None = None


def split_off(raw: object, given: Mapping[str, Any]) -> tuple[Any, Settings]:
    """The job without its `sweep` section, and that section under the arguments that are given."""
    if not isinstance(job := plain(with_fields(raw, {})), Mapping):
        raise InputError(f"job: expected keys and values, not {quoted(raw)}.")
    own, over = (checked(each or {}, Settings, "sweep") for each in (field_of(job, "sweep"), given))
    merged = msgspec.structs.asdict(own) | {key: getattr(over, key) for key in given if given[key] is not None}
    if over.minimize or over.maximize:
        merged |= {"minimize": over.minimize, "maximize": over.maximize}
    merged["grid"] = dotted(own.grid or {}) | dotted(over.grid or {})
    return {key: value for key, value in job.items() if plain_key(key) != "sweep"}, Settings(**merged)


def with_model_resolved(job: Any, space: Space, notes: Notes) -> Any:
    """Once, so that no point reads its file or asks the hub."""
    if not (model := field_of(job, "model")) or any(name.split(".")[0] == "model" for name in space.fields):
        return job
    source = checked_value(model, str | dict[str, Any], "model")
    return with_fields(job, {"model": load_model(source, notes).resolved})


def study_of(job: Any, space: Space, search: bool, folder: Path | None, notes: Notes) -> Study:
    names_files = any(isinstance(each, str | Mapping) for name in space.fields for each in space.values(name))
    study = Study(job, "train", search, (str(folder.resolve()),) if folder and names_files else ())
    first = next(space.points()).fields
    at_first = study.job_at(first)
    study = study._replace(kind=next((kind for kind in COLUMNS if field_of(at_first, kind) is not None), "train"))
    _refuse_bad_keys(study, space, first)
    for name in filter(None, (field_of(at_first, each) for each in _READ_BY_WORKERS)):
        if isinstance(name, str) and (path := existing_path(name)) and path.is_file():
            read_bytes(name, name)  # it then counts as an input, which every worker must see
    if field_of(at_first, "serve.other_gpus"):
        notes.warn("serve.other_gpus is ignored: each row is for one kind of GPU. Sweep system.gpu to compare them.")
        study = study._replace(job=with_fields(study.job, {"serve.other_gpus": None}))
    return _with_priced_gpu(study, space, first, notes)


def _with_priced_gpu(study: Study, space: Space, first: dict[str, Any], notes: Notes) -> Study:
    """The job's price holds only for its own GPU or, if it names none, for the first that is swept."""
    is_priced = any(field_of(study.job, field) is not None for field in (PRICE, "system.ownership"))
    if not is_priced or {PRICE, _PURCHASE} & {*space.axes} or not {*GPU_NAMES} & {*space.fields}:
        return study
    own = study.gpu_at({} if any(field_of(study.job, name) for name in GPU_NAMES) else first)
    if not (space.listed and all(PRICE in each for each in space.listed)):
        way_out = "list each with its price under sweep.points, as {system.gpu: h200, system.usd_per_gpu_hour: 3.5}"
        notes.warn(f"The job's price is for {own}, so other GPUs get no dollars; {way_out}.")
    return study._replace(priced_gpu=own)


def with_absolute_paths(study: Study) -> Study:
    """For workers that have another working folder."""
    here = Path.cwd()
    return study._replace(job=with_paths_from(study.job, here), folders=(*study.folders, str(here)))


def fingerprint_of(study: Study, space: Space) -> str:
    """The same for two sweeps only if they have the same rows."""
    digest = hashlib.sha256()
    for part in (study, space.axes, *space.listed):
        digest.update(json.dumps(part, default=repr, skipkeys=True).encode())
    return digest.hexdigest()


def _refuse_bad_keys(study: Study, space: Space, first: dict[str, Any]) -> None:
    """A bad value spoils only its own points, but a bad key would spoil them all."""

    def loaded(fields: dict[str, Any], load: Callable[[Job], Any]) -> Any:
        try:
            return load(checked_job(study.job_at(fields)))
        except InputError as refusal:
            if ": unknown key" in str(refusal):
                raise
            return None

    def model_of(job: Job) -> Any:
        return job.model and load_model(job.model, Notes()).resolved

    loaded(first, lambda job: load_chip(job.system.gpu, Notes()))
    for name in (each for each in space.fields if each.startswith("model.") and "model" not in space.fields):
        values = list({repr(each): each for each in space.values(name)}.values())
        models = [loaded(first | {name: each}, model_of) for each in (values[0], values[len(values) // 2], values[-1])]
        if len(values) > 1 and models[0] and models.count(models[0]) == len(models):
            raise InputError(f"sweep: {name} does not change the model; check the key against its config.json.")
