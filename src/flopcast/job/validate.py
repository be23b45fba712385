"""From plain data to checked records, with errors that name the field.

The records' annotations drive the checks. msgspec's own converter is not used, because it knows neither
quantities nor nearest names.
"""

import json
from collections.abc import Iterable, Mapping
from functools import cache
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

from msgspec import Meta, Struct, structs

from flopcast.base.errors import InputError, quoted, unknown
from flopcast.io.files import FILES_READ, existing_path, note_input
from flopcast.io.limits import MAX_LIST_ITEMS
from flopcast.job import values
from flopcast.job.kernels import KERNEL_RECORDS
from flopcast.job.schema import NO_CAP, Job, Plan, Rl, Serve, Split, System, Train
from flopcast.job.values import Check, plain_key
from flopcast.job.versions import job_within, unversioned

__all__ = ["checked", "checked_job", "checked_value", "parts_of", "plain_key", "with_plain_keys"]

T = TypeVar("T")

_SECTIONS: dict[str, type[Struct]] = {"system": System, "train": Train, "serve": Serve, "plan": Plan, "rl": Rl}
_LARGEST = 10**30
ONLY_SERVING = ("attention_dp", "prefill")
ONLY_TRAINING = [name for name in Plan.__struct_fields__ if name not in (*Split.__struct_fields__, "prefill")]
_NOT_OF_A_JOB = {
    "sweep": "a file for `flopcast sweep`",
    "phases": "a job for `flopcast run` or `flopcast search`; here, give one phase as a job of its own",
    "measured": "a file for `flopcast validate`",
    **dict.fromkeys(("architectures", "model_type"), "a model's config, which a job names under `model`"),
    **dict.fromkeys(("architecture", "flopcast_chip"), "a GPU's file, which a job names under `system.gpu`"),
    "flopcast_calibration": "a calibration, which a job names under `calibration`",
}
_EXAMPLES = {
    "model": "--model llama-3.1-8b",
    "system": "--gpu h100",
    "system.gpu": "--gpu h100",
    "train": "--seq-len 8k --batch-tokens 4M",
    "train.seq_len": "--seq-len 8k",
    "rl.rollouts": "--rollouts 2048",
    "rl.prompt_len": "--prompt-len 512",
}


def checked_job(raw: object) -> Job:
    job = checked(_with_rl_trainer(job_within(raw)), Job, "")
    # A study opens these only in its worker processes, where the command would not learn of them.
    data = (job.train.lengths, job.train.teacher) if job.train else (job.serve and job.serve.trace,)
    for name in (job.software, job.calibration, job.system.gpu, job.plan.prefill and job.plan.prefill.gpu, *data):
        if isinstance(name, str) and FILES_READ.get() is not None and (path := existing_path(name)):
            note_input(path)
    if job.kernel is None:
        for section in ("serve" if job.serve else "train", "model"):
            if getattr(job, section) is None:
                raise _missing(section)
        _refuse_other_kind(job)
        return job
    for section in ("rl", "train", "serve", "model", "plan", "research"):
        if getattr(job, section) not in (None, Plan()):
            raise InputError(f"{section}: a kernel job has no use for it; its own fields go under `kernel`.")
    fields = _fields_of(job.kernel, "kernel")
    given = next((value for key, value in fields.items() if plain_key(key) == "op"), None)
    if (op := plain_key(given) if isinstance(given, str) else None) not in KERNEL_RECORDS:
        raise unknown("kernel.op", "op", given, KERNEL_RECORDS)
    return structs.replace(job, kernel=checked(fields, KERNEL_RECORDS[op], "kernel"))


def _with_rl_trainer(raw: object) -> object:
    """An RL job needs no `train.seq_len`, and so no `train` at all."""
    if not isinstance(raw, Mapping | Job):
        return raw
    job = _fields_of(raw, "")
    keys = {plain_key(key): key for key, value in job.items() if value is not None}
    if "rl" not in keys:
        return raw
    train = _fields_of(job[keys["train"]] if "train" in keys else {}, "train")
    train = {key: value for key, value in train.items() if value is not None}
    return (
        raw if "seq_len" in map(plain_key, train) else {**job, keys.get("train", "train"): train | {"seq_len": NO_CAP}}
    )


def _refuse_other_kind(job: Job) -> None:
    if job.serve and job.rl:
        raise InputError("serve: an RL job has no use for it; the engine's settings go under `rl`.")
    if job.serve and job.train:
        raise InputError("train: a job has `train` or `serve`, not both; remove one.")
    for name in ONLY_TRAINING if job.serve else ONLY_SERVING:
        if getattr(job.plan, name) and (name, job.plan.cp) != ("cp", 1):
            raise InputError(f"plan.{name}: is not covered in {'serving' if job.serve else 'training'}; leave it out.")


def checked(raw: object, record: type[T], field: str) -> T:
    """A record from a table, which may be a whole stored file with its format version."""
    return cast(T, checked_value(unversioned(raw, field) if isinstance(raw, Mapping) else raw, record, field))


def checked_value(raw: object, annotation: Any, field: str) -> Any:
    return _check_of(annotation)(raw, field)


@cache
def _check_of(annotation: Any) -> Check:
    """Each annotation is turned into a function once, since every forecast checks its job."""
    kind, arguments, meta = parts_of(annotation)
    if kind in (int, float):
        limits = (-_LARGEST if meta.ge is None else meta.ge, _LARGEST if meta.le is None else meta.le)
        if kind is int:
            return values.whole_number(*limits, is_decimal="decimal" in (meta.extra or {}))
        return values.real_number(*limits, is_duration="seconds" in (meta.extra or {}))
    if kind in (Union, UnionType):
        return _one_of(arguments)
    if kind is Literal:
        return values.choice(arguments)
    if kind is tuple:
        check_list = _check_of(Annotated[GenericAlias(list, arguments[:1]), meta])
        return lambda raw, field: tuple(check_list(raw, field))
    if kind is list:
        return _list(
            _check_of(arguments[0] if arguments else Any), meta.min_length or 0, meta.max_length or MAX_LIST_ITEMS
        )
    if kind is dict and arguments[1:] not in ((), (Any,)):
        check = _check_of(arguments[1])
        return lambda raw, field: {str(key): check(each, f"{field}.{key}") for key, each in _table(raw, field).items()}
    if kind is System:
        return _system(_record(System))
    if isinstance(kind, type) and issubclass(kind, Struct):
        return _record(kind)
    return _PLAIN_CHECKS[kind]


def parts_of(annotation: Any) -> tuple[Any, tuple[Any, ...], Meta]:
    """An annotation's plain type, that type's arguments, and its limits."""
    plain, meta = get_args(annotation)[:2] if get_origin(annotation) is Annotated else (annotation, Meta())
    return get_origin(plain) or plain, get_args(plain), meta


def with_plain_keys(table: Mapping[Any, Any], field: str, levels: int = 1) -> dict[str, Any]:
    """Keys in lower case and with underscores, in this table and in tables nested up to `levels` deep."""
    plain: dict[str, Any] = {}
    for key, value in table.items():
        if (name := plain_key(key)) in plain:
            raise InputError(f"{field}.{name}: given twice; keep one.")
        is_inner = levels and isinstance(value, Mapping)
        plain[name] = with_plain_keys(value, f"{field}.{name}", levels - 1) if is_inner else value
    return plain


def _table(raw: object, field: str) -> dict[Any, Any]:
    if not isinstance(raw, Mapping):
        raise InputError(f"{field}: expected keys and values, not {quoted(raw)}.")
    return dict(raw)


_PLAIN_CHECKS: dict[Any, Check] = {
    Any: lambda raw, _: raw,
    bool: values.switch,
    str: values.name,
    dict: _table,
}


def _one_of(options: tuple[Any, ...]) -> Check:
    """The look of a value chooses among the options: a table, a list, one of the words, or else the first."""
    takes_none, options = NoneType in options, tuple(option for option in options if option is not NoneType)
    kinds = [parts_of(option)[0] for option in options]
    words = {plain_key(word): word for option in options if get_origin(option) is Literal for word in get_args(option)}

    def first(*wanted: Any) -> Check:
        return _check_of(next((each for each, kind in zip(options, kinds, strict=True) if kind in wanted), options[0]))

    records = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Struct)]
    table, items, single = first(dict, *records), first(list, tuple), first(*set(kinds) - {dict, list, tuple, *records})

    def check(raw: Any, field: str) -> Any:
        if raw is None and takes_none:
            return None
        if isinstance(raw, str):
            return words[key] if words and (key := plain_key(raw)) in words else single(raw, field)
        if hasattr(raw, "as_model"):  # a Trace, from Python: its blocks as plain data
            raw = raw.as_model()
        elif hasattr(raw, "to_json_string"):  # a config of `transformers`: what it would save, and its name
            raw = json.loads(raw.to_json_string()) | {"_name_or_path": raw.name_or_path}
        if not isinstance(raw, int | float) and isinstance(raw, dict | Struct | Mapping):
            return table(raw, field)
        return items(raw, field) if isinstance(raw, list | tuple) else single(raw, field)

    return check


def _record(record: type[Struct]) -> Check:
    fields: dict[str, structs.FieldInfo] = {}
    required: list[str] = []
    checks: dict[str, Check] = {}  # made on first use, so that a job pays only for the fields that it has

    def check(raw: Any, field: str) -> Struct:
        if not fields:
            infos = structs.fields(record)
            required[:] = [info.name for info in infos if info.required]
            fields.update({info.encode_name: info for info in infos})
        prefix, found = f"{field}." if field else "", {}
        for key, value in _fields_of(raw, field).items():
            if (name := key if key in fields else plain_key(key)) not in fields:
                raise _unknown_key(key, fields, field)
            if (attribute := fields[name].name) in found:
                raise InputError(f"{prefix}{name}: given twice; keep one.")
            if value is not None:
                if name not in checks:
                    checks[name] = _check_of(fields[name].type)
                found[attribute] = checks[name](value, prefix + name)
        for name in required:
            if name not in found:
                raise _missing(prefix + name)
        return record(**found)

    return check


def _system(check_record: Check) -> Check:
    def check(raw: Any, field: str) -> Any:
        fields = _fields_of(raw, field)
        if any(plain_key(key) in ("instance", "nodes") for key, value in fields.items() if value is not None):
            from flopcast.job.instances import with_gpus

            fields = with_gpus(with_plain_keys(fields, field, levels=0))
        system = check_record(fields, field)
        if not (system.megawatts or system.ownership):
            return system
        from flopcast.job.facility import with_count_and_price

        return with_count_and_price(system)

    return check


def _list(check_item: Check, fewest: int, most: int) -> Check:
    def check(raw: Any, field: str) -> list[Any]:
        items = raw.strip("[] ").split(",") if isinstance(raw, str) else raw
        if not isinstance(items, list | tuple):
            raise InputError(f"{field}: expected a list in square brackets, not {quoted(raw)}.")
        if not fewest <= len(items) <= most:
            raise InputError(f"{field}: has {len(items):,} items; give from {fewest} to {most:,}.")
        return [check_item(item, f"{field}[{index}]") for index, item in enumerate(items)]

    return check


def _fields_of(raw: object, field: str) -> Mapping[Any, Any]:
    if isinstance(raw, Struct):
        return dict(zip(raw.__struct_encode_fields__, structs.astuple(raw), strict=True))
    if not isinstance(raw, Mapping):
        raise InputError(f"{field or 'job'}: expected keys and values, not {quoted(raw)}.")
    return raw


def _unknown_key(key: object, known: Iterable[str], field: str) -> InputError:
    if not field and (home := _NOT_OF_A_JOB.get(plain_key(key))):
        return InputError(f"job: unknown key {quoted(key)}; it belongs in {home}.")
    if plain_key(key).partition(":")[0] in known:
        return InputError(f"{field or 'job'}: unknown key {quoted(key)}; put a space after the colon.")
    section, _, name = plain_key(key).partition(".")
    if not field and name and section in _SECTIONS:
        way_out = f"put {quoted(name)} inside `{section}`, or in Python pass the dotted name in `fields`"
        return InputError(f"job: unknown key {quoted(key)}; {way_out}.")
    if field in ("", *_SECTIONS):
        for section, record in _SECTIONS.items():
            if plain_key(key) in record.__struct_fields__:
                return InputError(f"{field or 'job'}: unknown key {quoted(key)}; nearest: {section}.{plain_key(key)}.")
    return unknown(field or "job", "key", key, known)


def _missing(path: str) -> InputError:
    way_out = f"add it to the job, or pass {_EXAMPLES[path]}" if path in _EXAMPLES else "add it"
    if path.startswith("software."):
        way_out = "give it, or a `base` to take it from"
    return InputError(f"{path}: missing; {way_out}.")
