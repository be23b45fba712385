"""Changes to a job that is still plain data: overrides, and paths relative to the job's file."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeGuard

from msgspec import Meta, Struct, structs, to_builtins

from flopcast.base.errors import InputError, quoted
from flopcast.io.files import existing_path, parse_value
from flopcast.job.schema import Job, System
from flopcast.job.validate import checked_job, checked_value, with_plain_keys
from flopcast.job.values import plain_key
from flopcast.job.versions import job_within

# A name in these fields can grow into a table: the name becomes the base that the other keys override.
_OTHER_FILES = ("serve.trace", "train.lengths", "train.teacher", "plan.prefill.gpu")
_NAMED = ("model", "system.gpu", "software")
_GPU_NAMES, _PRICES = ("system.gpu", "system.instance"), ("system.usd_per_gpu_hour", "system.ownership")
_SECTIONS = ("system", "train", "serve", "rl", "kernel", "plan")
_MACHINE = "gpu gpus_per_node nvlink_domain peer_access scale_out scale_out_gbps_per_gpu nics_per_node host_memory_gb"
# Setting a field drops the others of its section that said the same thing.
_SUPERSEDES = {
    "train.global_batch": "batch_tokens",
    "train.batch_tokens": "global_batch",
    "system.gpus": "nodes",
    "system.nodes": "gpus",
    "system.megawatts": "gpus nodes",
    "system.instance": _MACHINE,
}

_Phases = Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=32)]
Fields: TypeAlias = Mapping[str, Any]  # by dotted name; None leaves a field out


def with_fields(job: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of the job with dotted fields such as `train.seq_len` replaced. A number counts a list's items from 0."""
    job = job_within(job)
    for field in (field for field in _SUPERSEDES if fields.get(field) is not None):
        section = field.partition(".")[0]
        for key in (key for key in _SUPERSEDES[field].split() if field_of(job, f"{section}.{key}") is not None):
            job = _replaced(job, [section, key], None, "")
    for field, value in fields.items():
        job = _replaced(job, field.split("."), value, "")
    return job


def settings_of(settings: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    """The dotted fields that texts like `train.seq_len=32k` set."""
    given = {}
    for setting in settings:
        field, equals, value = (text.strip() for text in setting.partition("="))
        if not equals or not all(field.split(".")) or field.count(".") > 8:
            raise InputError(f"{flag}: {quoted(setting)} is not FIELD=VALUE; write one like train.seq_len=32k.")
        given[field] = parse_value(value, field)
    return given


def with_paths_from(job: Any, folder: Path) -> Any:
    """The job with the files that it names looked up beside the job's own file, where they exist there."""
    with suppress(InputError):  # it is raised again when the job is checked, where it stops no other job
        return in_every_phase(job_within(job), lambda each: _with_paths_from(each, folder))
    return job


def _with_paths_from(job: Any, folder: Path) -> Any:
    for field in (*_NAMED, *(f"{section}.base" for section in _NAMED), "calibration", *_OTHER_FILES):
        name = job
        for key in field.split("."):
            name = name.get(_spelling(name, key)) if isinstance(name, Mapping) else None
        path = existing_path(name, folder) if isinstance(name, str) else None
        # Only a model may be a folder: one named `megatron` or `vllm` is that project's source, and no profile.
        if path and str(path) != name and (field.startswith("model") or path.is_file()):
            job = with_fields(job, {field: str(path)})
    return job


def _replaced(table: Any, keys: list[str], value: Any, field: str) -> Any:
    if not keys:
        return value
    if table is None:
        table = {}
    elif isinstance(table, str) and field in _NAMED:
        table = {"base": table}
    elif isinstance(table, str) and field == "train.lengths" and is_mean_length(table):
        table = {"mean": table}
    elif isinstance(table, list) and keys[0] in map(str, range(len(table))):
        index = int(keys[0])
        return [*table[:index], _replaced(table[index], keys[1:], value, f"{field}.{index}"), *table[index + 1 :]]
    elif isinstance(table, Struct):
        table = to_builtins(table)
    elif not isinstance(table, Mapping):
        raise InputError(f"{field or 'job'}: is {quoted(table)}, which has no field {quoted(keys[0])} to set.")
    key = _spelling(table, keys[0])
    inner = f"{field}.{plain_key(key)}".lstrip(".")
    return {**table, key: _replaced(table.get(key), keys[1:], value, inner)}


def is_mean_length(lengths: str) -> bool:
    """Whether `train.lengths` is a number, such as 600 or 1.5k, and no file's name."""
    return bool(re.fullmatch(r"[-\d.,_]+[kK]?", lengths)) and not existing_path(lengths)


def _spelling(table: Mapping[str, Any], key: str) -> str:
    return next((spelling for spelling in table if plain_key(spelling) == plain_key(key)), key)


def edited(job: object, fields: Fields) -> Job:
    system = job.system if isinstance(job, Job) else None  # in a job that is not checked yet, it may be a dict
    stale = _stale(system, fields) if isinstance(system, System) and system.in_facility else {}
    return checked_job(with_fields(with_fields(plain(job), stale) if stale else plain(job), fields))


def _stale(system: System, fields: Fields) -> Fields:
    """What a check derived from the facility's figures, where these fields change the GPU."""
    if not any(field == "system.gpu" or field.startswith("system.gpu.") for field in fields):
        return {}
    from flopcast.job.facility import given_gpus

    # A GPU with changed figures keeps its count, so that what a study shows is the effect of those figures.
    stale = ["system.gpus"] if "system.gpu" in fields and not given_gpus(system) else []
    if system.ownership:  # another GPU comes with its own price, or with none
        stale.append("system.ownership" if "system.usd_per_gpu_hour" in fields else "system.usd_per_gpu_hour")
    return dict.fromkeys(stale)


def plain(value: object) -> Any:
    if not isinstance(value, Struct):
        return value
    return dict(zip(value.__struct_encode_fields__, map(plain, structs.astuple(value)), strict=True))


def field_of(job: object, field: str) -> Any:
    """A dotted field of a job that has not been checked yet, or None."""
    for key in field.split("."):
        table = raw if isinstance(raw := plain(job), Mapping) else {}
        job = next((value for name, value in table.items() if plain_key(name) == key), None)
    return job


def has_phases(job: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(job, Mapping) and has_section(job, "phases")


def phase_jobs(job: Mapping[str, Any]) -> list[Any]:
    """Each phase as a whole job, with its `name`. It changes what the file's phases share."""
    common = with_plain_keys(job_within(job), "job", levels=0)
    phases = checked_value(common.pop("phases", None), _Phases, "phases")
    changes = [dotted(own, "phases") for own in phases]
    for index, own in enumerate(changes):
        has_other_gpu = any(name in own and own[name] != field_of(common, name) for name in _GPU_NAMES)
        inherits_price = any(field_of(common, name) for name in _PRICES) and not own.keys() & _PRICES
        if has_other_gpu and inherits_price:
            problem = "has its own GPU, for which the job's price does not hold"
            raise InputError(f"phases[{index}]: {problem}; give it a system.usd_per_gpu_hour too.")
    return [with_fields(common, own) for own in changes]


def dotted(changes: Mapping[str, Any], place: str) -> Fields:
    """A table under a section's name changes that section field by field. Any other key is replaced whole."""
    fields: dict[str, Any] = {}
    for key, value in with_plain_keys(changes, place, levels=1).items():
        is_section = key in _SECTIONS and isinstance(value, Mapping)
        fields |= {f"{key}.{name}": each for name, each in value.items()} if is_section else {key: value}
    return fields


def in_every_phase(job: Any, change: Callable[[Any], Any]) -> Any:
    return {"phases": list(map(change, phase_jobs(job)))} if has_phases(job) else change(job)


def has_section(job: object, name: str) -> bool:
    return field_of(job, name) is not None
