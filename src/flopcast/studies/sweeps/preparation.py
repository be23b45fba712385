"""From a sweep as written to what its workers need. What would spoil every point is refused before any runs."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import load_chip
from flopcast.io.files import existing_path, read_bytes
from flopcast.job.edit import field_of, plain, with_fields, with_paths_from
from flopcast.job.schema import Job, Section
from flopcast.job.validate import checked, checked_job, checked_value, plain_key
from flopcast.models.sources import load_model
from flopcast.studies.sweeps.space import Space, dotted
from flopcast.studies.sweeps.study import COLUMNS, GPU_NAMES, PRICE, PURCHASE, Study

_READ_BY_WORKERS = ("serve.trace", "calibration")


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
    if not is_priced or {PRICE, PURCHASE} & {*space.axes} or not {*GPU_NAMES} & {*space.fields}:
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
