"""From plain data to checked records, with errors that name the field.

The records' annotations drive the checks. msgspec's own converter is not used, because it knows neither
quantities nor nearest names.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Real
from os import PathLike, fspath
from typing import Any, TypeVar, cast

from msgspec import Struct, inspect, structs

from flopcast.errors import InputError, quoted, unknown
from flopcast.job.kernels import KERNEL_RECORDS
from flopcast.job.quantities import BINARY, DECIMAL, PLAIN, parse_quantity
from flopcast.job.schema import Job, Plan, Serve, Split, System, Train

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SECTIONS: dict[str, type[Struct]] = {"system": System, "train": Train, "serve": Serve, "plan": Plan}
_SECONDS: dict[str, float] = {"ms": 1e-3, "us": 1e-6, "s": 1, "": 1}
_EXAMPLES = {
    "model": "--model llama-3.1-8b",
    "system": "--gpu h100",
    "system.gpu": "--gpu h100",
    "train": "--seq-len 8k --batch-tokens 4M",
    "train.seq_len": "--seq-len 8k",
}


def checked_job(raw: object) -> Job:
    job = checked(raw, Job, "")
    if job.kernel is None:
        for section in ("serve" if job.serve else "train", "model"):
            if getattr(job, section) is None:
                raise _missing(section)
        _refuse_other_kind(job)
        return job
    for section, empty in (("train", None), ("serve", None), ("model", None), ("plan", Plan()), ("research", None)):
        if getattr(job, section) != empty:
            raise InputError(f"{section}: a kernel job has no use for it; its own fields go under `kernel`.")
    fields = _fields_of(job.kernel, "kernel")
    given = next((value for key, value in fields.items() if plain_key(key) == "op"), None)
    if (op := plain_key(given) if isinstance(given, str) else None) not in KERNEL_RECORDS:
        raise unknown("kernel.op", "op", given, KERNEL_RECORDS)
    return structs.replace(job, kernel=checked(fields, KERNEL_RECORDS[op], "kernel"))


def _refuse_other_kind(job: Job) -> None:
    if job.serve and job.train:
        raise InputError("train: a job has `train` or `serve`, not both; remove one.")
    only_serving = ("attention_dp", "prefill")
    only_training = [name for name in Plan.__struct_fields__ if name not in (*Split.__struct_fields__, "prefill")]
    for name in only_training if job.serve else only_serving:
        if getattr(job.plan, name) and (name, job.plan.cp) != ("cp", 1):
            raise InputError(f"plan.{name}: is not covered in {'serving' if job.serve else 'training'}; leave it out.")


def checked(raw: object, record: type[T], field: str) -> T:
    return cast(T, checked_value(raw, record, field))


def checked_value(raw: object, annotation: Any, field: str) -> Any:
    return _convert(raw, _type_info(annotation), field)


def plain_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


@cache
def _type_info(annotation: Any) -> inspect.Type:
    return inspect.type_info(annotation)


def _convert(raw: object, wanted: inspect.Type, field: str) -> Any:
    match wanted:
        case inspect.UnionType():
            return _one_of(raw, wanted, field)
        case inspect.AnyType():
            return raw
        case inspect.StructType():
            return _record(raw, wanted, field)
        case inspect.Metadata(type=inspect.IntType() as number):
            return _number(raw, number, DECIMAL, field)
        case inspect.Metadata(type=inspect.FloatType() as seconds):
            return _number(_in_seconds(raw, field), seconds, PLAIN, field)
        case inspect.IntType():
            return _number(raw, wanted, BINARY, field)
        case inspect.FloatType():
            return _number(raw, wanted, PLAIN, field)
        case inspect.LiteralType():
            return _choice(raw, wanted, field)
        case inspect.BoolType():
            return _boolean(raw, field)
        case inspect.ListType():
            return _list(raw, wanted, field)
        case inspect.StrType() if isinstance(raw, str | PathLike):
            return fspath(raw).strip()
        case inspect.DictType() if isinstance(raw, Mapping):
            return dict(raw)
    expected = "keys and values" if isinstance(wanted, inspect.DictType) else "a name"
    raise InputError(f"{field}: expected {expected}, not {quoted(raw)}.")


def _one_of(raw: object, wanted: inspect.UnionType, field: str) -> Any:
    if raw is None and wanted.includes_none:
        return None
    options = [each for each in wanted.types if not isinstance(each, inspect.NoneType)]
    words = [word for each in options if isinstance(each, inspect.LiteralType) for word in each.values]
    if isinstance(raw, str) and plain_key(raw) in words:
        return plain_key(raw)
    form = inspect.DictType if isinstance(raw, Mapping) else inspect.ListType if isinstance(raw, list) else None
    containers = (inspect.DictType, inspect.ListType)
    matching = [each for each in options if (isinstance(each, form) if form else not isinstance(each, containers))]
    return _convert(raw, (matching or options)[0], field)


def _record(raw: object, wanted: inspect.StructType, field: str) -> Struct:
    prefix = f"{field}." if field else ""
    types = {each.encode_name: each.type for each in wanted.fields}
    values = {}
    for key, value in _fields_of(raw, field).items():
        name = plain_key(key)
        if name not in types:
            raise _unknown_key(key, types, field)
        if name in values:
            raise InputError(f"{prefix}{name}: given twice; keep one.")
        if value is not None:
            values[name] = _convert(value, types[name], prefix + name)
    for each in wanted.fields:
        if each.required and each.name not in values:
            raise _missing(prefix + each.name)
    return wanted.cls(**{each.name: values[each.encode_name] for each in wanted.fields if each.encode_name in values})


def _fields_of(raw: object, field: str) -> Mapping[Any, Any]:
    if isinstance(raw, Struct):
        return dict(zip(raw.__struct_encode_fields__, structs.astuple(raw), strict=True))
    if not isinstance(raw, Mapping):
        raise InputError(f"{field or 'job'}: expected keys and values, not {quoted(raw)}.")
    return raw


def _unknown_key(key: object, known: Iterable[str], field: str) -> InputError:
    if field in ("", *_SECTIONS):
        for section, record in _SECTIONS.items():
            if plain_key(key) in record.__struct_fields__:
                return InputError(f"{field or 'job'}: unknown key {quoted(key)}; nearest: {section}.{plain_key(key)}.")
    return unknown(field or "job", "key", key, known)


def _missing(path: str) -> InputError:
    way_out = f"add it to the job, or pass {_EXAMPLES[path]}" if path in _EXAMPLES else "add it"
    return InputError(f"{path}: missing; {way_out}.")


def _number(raw: object, wanted: inspect.IntType | inspect.FloatType, suffixes: dict[str, int], field: str) -> float:
    whole = isinstance(wanted, inspect.IntType)
    number: Any = parse_quantity(raw, suffixes) if isinstance(raw, str) else raw
    if not isinstance(number, Real) or isinstance(number, bool):
        example = "15T or 300B" if suffixes is DECIMAL else "8, 8192 or 8k" if whole else "2.5 or 989e12"
        raise InputError(f"{field}: {quoted(raw)} is not a number; write one like {example}.")
    in_range = cast(Any, wanted.ge) <= number <= cast(Any, wanted.le)
    if not in_range or (whole and number % 1):
        limits = f"{wanted.ge:,} to {wanted.le:,}" if whole else f"{wanted.ge:g} to {wanted.le:g}"
        raise InputError(f"{field}: {quoted(raw)} is not a {'whole ' * whole}number from {limits}.")
    return int(float(number)) if whole else float(number)


def _in_seconds(raw: object, field: str) -> object:
    if not isinstance(raw, str):
        return raw
    text = raw.strip().lower()
    unit = next(each for each in _SECONDS if text.endswith(each))
    if (number := parse_quantity(text.removesuffix(unit), PLAIN)) is None:
        raise InputError(f"{field}: {quoted(raw)} is not a duration; write one like 1.5s or 30ms.")
    return float(f"{number * _SECONDS[unit]:.15g}")


def _choice(raw: object, wanted: inspect.LiteralType, field: str) -> object:
    for value in wanted.values:
        if isinstance(raw, str) and plain_key(raw) == plain_key(value):
            return value
    choices = ", ".join(map(str, wanted.values))
    raise InputError(f"{field}: {quoted(raw)} is not covered; choose from {choices}.")


def _boolean(raw: object, field: str) -> bool:
    if isinstance(raw, str) and plain_key(raw) in _BOOLEANS:
        return _BOOLEANS[plain_key(raw)]
    if isinstance(raw, Real) and raw in (0, 1):
        return bool(raw)
    raise InputError(f"{field}: {quoted(raw)} is neither true nor false.")


def _list(raw: object, wanted: inspect.ListType, field: str) -> list[Any]:
    items = raw.strip("[] ").split(",") if isinstance(raw, str) else raw
    if not isinstance(items, list | tuple):
        raise InputError(f"{field}: expected a list in square brackets, not {quoted(raw)}.")
    return [_convert(item, wanted.item_type, f"{field}[{index}]") for index, item in enumerate(items)]
