"""The points of a sweep: each listed point, at every combination of the values that the grid lists or spans."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field, structs

from flopcast.base.errors import InputError, quoted
from flopcast.hardware.chip import Figures
from flopcast.job.quantities import BINARY, parse_quantity
from flopcast.job.schema import Job, Plan, PrefillSplit, Rl, Section, Serve, System, TierSpec, Train
from flopcast.job.validate import checked, checked_value, plain_key

MAX_POINTS = 1_000_000
MAX_FIELDS = 32
_WHOLE_VALUE_KEYS = {"from", "to", "base", "model_type", "flopcast_chip", "flopcast_calibration"}  # not of a section
MAX_VALUES = 100_000

_RECORDS: dict[str, type[Struct]] = {
    "": Job,
    "system": System,
    "train": Train,
    "rl": Rl,
    "serve": Serve,
    "plan": Plan,
    "plan.prefill": PrefillSplit,
    "system.gpu": Figures,
    "system.tiers": TierSpec,
}
_WITH_UNIT = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)(\s*[^\d\s.,][^,]*?)\s*", re.IGNORECASE)


class Point(NamedTuple):
    number: int  # from 1, with the grid's last field changing fastest
    fields: dict[str, Any]


class Space:
    def __init__(self, grid: Mapping[str, Any], points: Sequence[Mapping[str, Any]]) -> None:
        self.listed = [{name: typed(name, value) for name, value in dotted(each).items()} for each in points]
        given = dotted(grid)
        self.fields = list(dict.fromkeys(itertools.chain(*self.listed, given)))
        if not 1 <= len(self.fields) <= MAX_FIELDS:
            example = "sweep: {grid: {system.gpus: [64, 128]}} in the file, or --vary system.gpus=64,128"
            raise InputError(f"sweep: varies {len(self.fields)} fields; give 1 to {MAX_FIELDS}, as with {example}.")
        if both := [name for name in given if any(name in each for each in self.listed)]:
            raise InputError(f"sweep.grid.{both[0]}: is also in sweep.points; keep one.")
        self.axes = {name: values_of(name, values) for name, values in given.items()}
        sizes = [*([len(self.listed)] if self.listed else []), *map(len, self.axes.values())]
        self.size = math.prod(sizes)
        if self.size > MAX_POINTS:
            product = f"{' x '.join(f'{each:,}' for each in sizes)} points"
            raise InputError(f"sweep: {product} are over the limit of {MAX_POINTS:,}; take fewer values, or split it.")

    def values(self, field: str) -> list[Any]:
        return self.axes.get(field) or [each[field] for each in self.listed if field in each]

    def points(self) -> Iterator[Point]:
        combinations = itertools.product(self.listed or [{}], *self.axes.values())
        for number, (listed, *values) in enumerate(combinations, 1):
            yield Point(number, listed | dict(zip(self.axes, values, strict=True)))


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """Sections are opened, since TOML reads system.gpus as a table within a table."""
    fields: dict[str, Any] = {}

    def add(name: str, value: Any, is_dotted: bool = False) -> None:
        if not all(name.split(".")) or name.count(".") > 8:
            raise InputError(f"sweep: {quoted(name)} is not a field; write one like train.seq_len.")
        is_section = isinstance(value, Mapping) and _WHOLE_VALUE_KEYS.isdisjoint(map(plain_key, value))
        if is_section and value and not is_dotted:
            for key, inner in value.items():
                add(f"{name}.{key}", inner)
            return
        name = name if name.startswith("model.") else plain_key(name)  # a config's keys are spelt as they are
        if (section := name.split(".")[0]) not in Job.__struct_fields__:
            checked({section: 0}, Job, "")  # it names the nearest field
            raise InputError(f"sweep: {quoted(name)} is no field of a job; leave it out.")
        if name in fields:
            raise InputError(f"sweep: {quoted(name)} is given twice; keep one.")
        fields[name] = value

    for key, value in table.items():
        add(str(key).strip(), value, "." in str(key))
    return fields


class Range(Section, frozen=True, kw_only=True):
    first: Any = field(name="from")
    to: Any
    count: Annotated[int, Meta(ge=2, le=MAX_VALUES)] | None = None
    step: Any = None
    spacing: Literal["linear", "log"] | None = None


def values_of(name: str, given: object) -> list[Any]:
    """`given` is a list, a range's table, or text such as "1,2,8..64", where a range doubles."""
    if isinstance(given, Mapping):
        values = _spelt_out(name, checked(given, Range, f"sweep.grid.{name}"))
    elif isinstance(given, str):
        values = [value for part in _parts(name, given) for value in _doublings(name, part)]
    else:
        listed = given.tolist() if isinstance(given, np.ndarray) else given
        listed = listed if isinstance(listed, list | tuple | range) else [listed]
        _check_count(name, len(listed))
        values = [typed(name, each) for each in listed]
    _check_count(name, len(values))
    return list({repr(each): each for each in values}.values())


def typed(name: str, value: Any) -> Any:
    """As the job will read it, so that 8k is 8192 in a row. What the job will refuse stays as it is."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and value.strip().lower() in ("", "null"):
        return None
    if not isinstance(value, str | int | float):
        return value
    if (annotation := _annotation(name)) is not None:
        try:
            read = checked_value(value, annotation, name)
        except InputError:
            return value
        return read if isinstance(read, str | int | float) else value
    number = parse_quantity(value, BINARY) if isinstance(value, str) else None
    if number is None:
        return value
    return int(number) if number.is_integer() else number


def cell_of(value: Any) -> Any:
    if value is None or isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 2**63):
        return value
    return value if isinstance(value, float) and math.isfinite(value) else json.dumps(value, default=str)


def amount_of(value: object) -> tuple[float, str] | None:
    """The number and the unit of 96 or of "814 mm2"."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return (float(value), "") if abs(value) < 1e300 else None
    match = _WITH_UNIT.fullmatch(value) if isinstance(value, str) and len(value) < 100 else None
    return (float(match[1]), match[2]) if match and abs(float(match[1])) < 1e300 else None


@cache
def _annotation(name: str) -> Any:
    section, _, key = re.sub(r"\.\d+(?=\.)", "", name).rpartition(".")
    fields = structs.fields(_RECORDS[section]) if section in _RECORDS else ()
    return next((each.type for each in fields if each.name == key), None)


def _check_count(name: str, count: float) -> None:
    if not 1 <= count <= MAX_VALUES:
        raise InputError(f"sweep.grid.{name}: has {count:,.0f} values; give 1 to {MAX_VALUES:,}.")


def _parts(name: str, text: str) -> list[str]:
    """64,128 is two values, but 4,096 and 8,192 look like one."""
    for before, after in re.findall(r"(?<![\w.])(?=(\d{1,3}),(\d{3})(?!\w))", text):
        if after.startswith("0") or int(before + after) % 1024 == 0:
            way_out = f"write {before}{after} for one, or put a space after the comma for two"
            raise InputError(f"sweep.grid.{name}: {before},{after} could be one value or two; {way_out}.")
    return [part.strip() for part in text.split(",") if part.strip()]


def _doublings(name: str, text: str) -> list[Any]:
    if not re.fullmatch(r"\d[^/]*\.\.\s*\d.*", text):
        return [typed(name, text)]
    first, _, last = text.partition("..")
    return _spelt_out(name, Range(first=first.strip(), to=last.strip()))


def _spelt_out(name: str, span: Range) -> list[Any]:
    place, ends = f"sweep.grid.{name}", [typed(name, each) for each in (span.first, span.to)]
    (low, unit), (high, _), *step = _amounts(place, [*ends, *([] if span.step is None else [typed(name, span.step)])])
    if high < low:
        raise InputError(f"{place}: the range ends at {high:g}, below its start {low:g}; swap them.")
    if step and (span.count or span.spacing):
        raise InputError(f"{place}: a range with a step needs no count or spacing; give one or the other.")
    is_log = span.spacing == "log" or not (step or span.count)
    if (is_log and low <= 0) or (step and step[0][0] <= 0):
        raise InputError(f"{place}: a step, and the start of a range that multiplies, must be above 0.")
    if span.count:
        numbers = (np.geomspace if is_log else np.linspace)(low, high, span.count)
    elif span.spacing == "linear":
        raise InputError(f"{place}: a linear range needs a count or a step; add one.")
    else:
        steps = (high - low) / step[0][0] if step else math.log2(high) - math.log2(low)
        _check_count(name, steps + 1)
        turns = np.arange(math.floor(steps + 1e-9) + 1)
        numbers = low + turns * step[0][0] if step else np.ldexp(low, turns)
    if all(isinstance(each, int) for each in ends):
        return [round(each) for each in numbers.tolist()]
    return [f"{each:.10g}{unit}" if unit else float(f"{each:.10g}") for each in numbers.tolist()]


def _amounts(place: str, values: list[Any]) -> list[tuple[float, str]]:
    amounts = []
    for value in values:
        if (amount := amount_of(value)) is None:
            raise InputError(f"{place}: {quoted(value)} is not a number, so it cannot be in a range; give a list.")
        amounts.append(amount)
    if len({unit.strip() for _, unit in amounts}) > 1:
        raise InputError(
            f"{place}: the range has {quoted(values)}; write all in one unit, and within the field's limits."
        )
    return amounts
