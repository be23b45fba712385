"""The JSON Schema of a job, for editors. It is derived from the records that check a job, so the two agree."""

import re
from collections.abc import Iterable, Iterator
from types import NoneType, UnionType
from typing import Any, Literal, Union

from msgspec import Meta, Struct, structs

from flopcast.base.bundled import Table, bundled
from flopcast.hardware.catalogue import catalogue
from flopcast.hardware.chip import Figures
from flopcast.hardware.network import load_fabric
from flopcast.hardware.silicon.fields import SECTIONS, WHOLE
from flopcast.job.calibration import Calibration
from flopcast.job.instances import instances
from flopcast.job.kernels import KERNEL_RECORDS
from flopcast.job.schema import Job, System
from flopcast.job.validate import parts_of
from flopcast.job.values import BOOLEANS
from flopcast.job.versions import FORMAT_VERSION
from flopcast.models.sources import presets
from flopcast.models.tables.catalog import model_types
from flopcast.precision.recipe import recipe_names
from flopcast.software.engine import ENGINES, Engine
from flopcast.software.frameworks import FRAMEWORKS, Framework
from flopcast.software.library import libraries
from flopcast.software.profile import Stack
from flopcast.software.stacks import STACKS

_DIGITS = r"\+?\.?[0-9][0-9.,_' ]*([eE][+-]?[0-9]+)? *"
_WHOLE, _DECIMAL = rf"^ *{_DIGITS}([kKmMgG](i[bB])?)? *$", rf"^ *{_DIGITS}[kKmMbBtT]? *$"
_REAL = rf"^ *\$?{_DIGITS}[A-Za-z/%$]* *$"
# Such a key is left for flopcast to check: it reads `Seq-Len` as `seq_len`.
_OTHER_SPELLING = "[A-Z-]"
_MARKS = {
    "$schema": {"description": "Where an editor finds this schema.", "type": "string"},
    "format_version": {"description": "Of this file's format; 1 if left out.", "enum": [FORMAT_VERSION, None]},
}


class _Sweep(Struct):
    """As `Settings` in studies/sweeps/study.py, which lies above this package."""

    grid: dict[str, Any] | None = None
    points: list[dict[str, Any]] | None = None
    minimize: list[str] | None = None
    maximize: list[str] | None = None
    search: bool | None = None


class _JobFile(Job, frozen=True, kw_only=True):
    sweep: _Sweep | None = None
    phases: list[dict[str, Any]] | None = None


def job_schema() -> dict[str, Any]:
    """A JSON Schema (draft 7) of one job, or of a list of jobs.

    It checks names, types and ranges. What depends on other fields, such as degrees that must multiply to the GPUs,
    is left to `predict`.
    """
    job = _record(_JobFile)
    train = job["properties"]["train"]
    needs_seq_len = {"properties": {"train": {key: train.pop(key) for key in ("if", "then")}}}  # but not beside `rl`
    kinds = [{"required": ["model", section]} for section in ("rl", "serve")] + [{"required": ["kernel"]}]
    job["then"]["anyOf"] = [{"required": ["model", "train"]} | needs_seq_len, *kinds]
    job["then"] = {"anyOf": [job["then"], {"required": ["phases"]}]}
    job["properties"] = _MARKS | job["properties"]
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A flopcast job"}
    return heading | job | {"type": ["object", "array"], "items": {"$ref": "#"}}


def fields_and_words() -> dict[str, list[str]]:
    """Each dotted field, with the names or choices that it takes."""
    return {
        field: words
        for field, words in _fields(job_schema(), "")
        if field and not field.startswith(("sweep", "phases"))
    }


def _fields(schema: Table, field: str) -> Iterator[tuple[str, list[str]]]:
    options = [schema, *schema.get("anyOf", ()), *(each["then"] for each in schema.get("allOf", ()))]
    words = (word for each in options for word in (*each.get("examples", ()), *each.get("enum", ())))
    yield field, [word for word in words if isinstance(word, str)]
    for option in reversed(options):
        for key, inner in option.get("properties", {}).items():
            if key not in _MARKS:
                yield from _fields(inner, f"{field}.{key}".lstrip("."))


def _record(record: type[Struct], *, is_partial: bool = False) -> Table:
    """A partial table is completed by its `base`."""
    fields, texts = structs.fields(record), bundled("job/descriptions.toml")
    properties = {}
    for field in fields:
        name = field.encode_name
        about = next((texts[cls.__name__][name] for cls in record.__mro__ if name in texts.get(cls.__name__, ())), None)
        schema = _of(field.type, is_partial) | _beyond_the_type(f"{record.__name__}.{name}")
        properties[name] = ({"description": about} if about else {}) | (schema if field.required else _or_null(schema))
    schema = {"type": "object", "properties": properties}
    schema |= {"patternProperties": {_OTHER_SPELLING: {}}, "additionalProperties": False}
    required = [each.encode_name for each in fields if each.required and not is_partial]
    if record is System:  # an instance names the GPU
        return schema | _requiring([]) | {"then": {"anyOf": [{"required": ["gpu"]}, {"required": ["instance"]}]}}
    return schema | (_requiring(required) if required else {})


def _requiring(keys: list[str]) -> Table:
    is_spelt_plainly = {"type": "object", "propertyNames": {"not": {"pattern": _OTHER_SPELLING}}}
    return {"if": is_spelt_plainly, "then": {"required": keys}}


def _of(annotation: Any, is_partial: bool) -> Table:
    kind, arguments, meta = parts_of(annotation)
    if kind in (Union, UnionType):
        first, *others = (_of(each, is_partial) for each in arguments if each is not NoneType)
        if others and all(each.keys() == {"type"} for each in (first, *others)):
            return {"type": [each["type"] for each in (first, *others)]}
        return {"anyOf": [first, *others]} if others else first
    if kind in (int, float):
        return _number(kind, meta)
    if kind is Literal:
        return _choice(arguments)
    if kind is bool:
        return {"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}, _any_case([*BOOLEANS, "0", "1"])]}
    if kind in (list, tuple):
        items = _of(arguments[0], is_partial=False)
        return {"type": "array" if "properties" in items else ["array", "string"], "items": items}
    if isinstance(kind, type) and issubclass(kind, Struct):
        return _record(kind, is_partial=is_partial)
    return {str: {"type": "string"}, dict: {"type": "object"}, Any: {}}[kind]


def _number(kind: type, meta: Meta) -> Table:
    whole = _DECIMAL if "decimal" in (meta.extra or {}) else _WHOLE
    pattern = _REAL if kind is float else whole
    limits = {key: each for key, each in (("minimum", meta.ge), ("maximum", meta.le)) if each is not None}
    return {"type": ["number" if kind is float else "integer", "string"], **limits, "pattern": pattern}


def _choice(words: Iterable[str]) -> Table:
    return {"anyOf": [{"enum": [*words]}, _any_case(words)]}


def _any_case(words: Iterable[str]) -> Table:
    """JSON Schema's patterns have no flag for that."""
    either = "|".join(words).replace("+", r"\+")
    letters = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", re.sub("[-_]", "[-_]", either))
    return {"type": "string", "pattern": f"^ *({letters}) *$"}


def _or_null(schema: Table) -> Table:
    """A null counts as left out."""
    if "anyOf" in schema:
        return schema | {"anyOf": [*schema["anyOf"], {"type": "null"}]}
    types = schema["type"]
    return schema | {"type": [*([types] if isinstance(types, str) else types), "null"]}


def _beyond_the_type(field: str) -> Table:
    """The built-in names that a text may be, and the keys that a free table has."""
    match field.replace("_JobFile", "Job"):
        case "Job.model":
            base = {"description": "The model that the other keys change.", "examples": [*presets()]}
            kind = {"description": "As in config.json.", "examples": model_types()}
            return {"examples": [*presets()], "properties": {"base": base, "model_type": kind}}
        case "Job.software":
            stacks, engines = STACKS.names_with_overlays(), ENGINES.names_with_overlays()
            frameworks = FRAMEWORKS.names_with_overlays()
            tables = [
                _stored(record, {"base": {"description": "The profile that the other keys change.", "examples": bases}})
                for record, bases in ((Stack, [*stacks]), (Engine, [*engines]), (Framework, [*frameworks]))
            ]
            names = dict.fromkeys([*stacks, *engines, *frameworks, *libraries()])
            return {"type": ["string", "object", "null"], "examples": [*names], "anyOf": tables}
        case "Job.calibration":
            return _stored(Calibration, {})
        case "Job.kernel":
            return _kernel()
        case "System.gpu" | "Offer.gpu" | "PrefillSplit.gpu":
            design = {key: {"description": "Of a chip that is derived from budgets."} for key in (*WHOLE, *SECTIONS)}
            return {"examples": [*catalogue()], **_stored(Figures, design)}
        case "System.instance":
            return {"examples": [*instances()]}
        case "Figures.base":
            return {"examples": [*catalogue()]}
        case "Figures.architecture":
            return {"examples": [*bundled("hardware/architectures.toml")]}
        case "System.scale_out":
            return {
                "examples": [
                    each for each in bundled("hardware/fabrics.toml") if load_fabric(each, field).between_domains
                ]
            }
        case "TierSpec.link":
            return {"examples": [*bundled("hardware/fabrics.toml")]}
    is_format = field in ("Train.precision", "Serve.weights") or field.endswith(".recipe")
    return {"examples": recipe_names()} if is_format else {}


def _stored(record: type[Struct], more: Table) -> Table:
    """A table that could also be a file of its own."""
    schema = _record(record, is_partial=True)
    del schema["type"]
    return schema | {"properties": _MARKS | more | schema["properties"]}


def _kernel() -> Table:
    """Its `op` chooses the record."""
    cases = []
    for record in dict.fromkeys(KERNEL_RECORDS.values()):
        own = _record(record)
        ops = _any_case([op for op, each in KERNEL_RECORDS.items() if each is record])
        cases.append({"if": {"type": "object", "properties": {"op": ops}, "required": ["op"]}, "then": own})
    op = {"description": bundled("job/descriptions.toml")["Section"]["op"], **_choice(KERNEL_RECORDS)}
    return {"type": "object", "properties": {"op": op}, **_requiring(["op"]), "allOf": cases}
