"""From plain data to checked records, with errors that name the field.

The records' annotations drive the checks. msgspec's own converter is not used, because it knows neither
quantities nor nearest names.
"""

from collections.abc import Mapping
from functools import cache
from numbers import Real
from os import PathLike, fspath
from typing import Any, TypeVar, cast

from msgspec import Struct, inspect, structs

from flopcast.errors import InputError, quoted, unknown
from flopcast.job.quantities import BINARY, DECIMAL, PLAIN, parse_quantity
from flopcast.job.schema import Job

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXAMPLES = {
    "model": "--model llama-3.1-8b",
    "system": "--gpu h100",
    "system.gpu": "--gpu h100",
    "train": "--seq-len 8k --batch-tokens 4M",
    "train.seq_len": "--seq-len 8k",
}


def checked_job(raw: object) -> Job:
    for section, what in (("serve", "serving"), ("kernel", "single kernels")):
        if isinstance(raw, Mapping) and section in raw:
            raise InputError(f"{section}: this release does not forecast {what}; give a `train` section instead.")
    return checked(raw, Job, "")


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
        case inspect.StructType():
            return _record(raw, wanted, field)
        case inspect.Metadata(type=inspect.IntType() as number):
            return _number(raw, number, DECIMAL, field)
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
    matching = [each for each in options if isinstance(each, inspect.DictType) == isinstance(raw, Mapping)]
    return _convert(raw, (matching or options)[0], field)


def _record(raw: object, wanted: inspect.StructType, field: str) -> Struct:
    raw = structs.asdict(raw) if isinstance(raw, Struct) else raw
    if not isinstance(raw, Mapping):
        raise InputError(f"{field or 'job'}: expected keys and values, not {quoted(raw)}.")
    prefix = f"{field}." if field else ""
    types = {each.name: each.type for each in wanted.fields}
    values = {}
    for key, value in raw.items():
        name = plain_key(key)
        if name not in types:
            raise unknown(field or "job", "key", key, types)
        if name in values:
            raise InputError(f"{prefix}{name}: given twice; keep one.")
        if value is not None:
            values[name] = _convert(value, types[name], prefix + name)
    for each in wanted.fields:
        if each.required and each.name not in values:
            path = prefix + each.name
            way_out = f"add it to the job, or pass {_EXAMPLES[path]}" if path in _EXAMPLES else "add it"
            raise InputError(f"{path}: missing; {way_out}.")
    return wanted.cls(**values)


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
