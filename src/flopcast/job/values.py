"""Checks of single values: numbers, durations, switches, choices and names."""

import re
from collections.abc import Callable
from numbers import Real
from os import PathLike, fspath
from typing import Any

from flopcast.base.errors import InputError, quoted
from flopcast.io.limits import MAX_NAME_LENGTH
from flopcast.job.quantities import BINARY, BYTES, DECIMAL, PLAIN, SECONDS, parse_quantity

Check = Callable[[Any, str], Any]  # from a value as written, and its field's name, to the plain value

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _rates(own_bits_s: float, *first: str) -> dict[str, float]:
    bits = {"B/s": 8, "Bps": 8, "B/sec": 8, "b/s": 1, "bps": 1, "bit/s": 1}
    prefixes = {"M": 1e6, "G": 1e9, "T": 1e12}
    sizes = {prefix + unit: size * bits[unit] / own_bits_s for prefix, size in prefixes.items() for unit in bits}
    return {unit: sizes[unit] for unit in first} | sizes


def _operations(*units: str) -> dict[str, float]:
    prefixes = {"": 1, "T": 1e12, "P": 1e15, "G": 1e9}
    return {prefix + unit: size for unit in units for prefix, size in prefixes.items()}


# By the unit in a field's name: each unit that a value may carry, in multiples of the first.
_UNITS: dict[str, dict[str, float]] = {
    "gb_s": _rates(8e9, "GB/s", "TB/s", "Gb/s"),
    "gbps": _rates(1e9, "Gbps", "Gb/s", "GB/s"),
    "flops": _operations("FLOP/s", "FLOPS", ""),
    "ops": _operations("OP/s", "OPS", ""),
    "gb": {"GB": 1, "GiB": 1, "TB": 1000, "TiB": 1024},  # memory is sold in powers of two, so its GB are GiB
    "gib": {"GiB": 1, "MiB": 1 / 1024, "TiB": 1024},
    "mb": {"MB": 1},
    "kib": {"KiB": 1, "MiB": 1024},
    "mhz": {"MHz": 1, "GHz": 1000},
    "megawatts": {"MW": 1, "kW": 0.001, "GW": 1000},
    "w": {"W": 1, "kW": 1000},
    "us": {"us": 1, "ms": 1000, "ns": 0.001},
    "hours": {"hours": 1, "h": 1, "days": 24},
}


def plain_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def whole_number(least: Any, most: Any, *, is_decimal: bool = False) -> Check:
    def check(raw: Any, field: str) -> int:
        if type(raw) is int and least <= raw <= most:
            return raw
        suffixes = DECIMAL if is_decimal else BYTES if field.endswith("bytes") else BINARY
        number: Any = parse_quantity(raw, suffixes) if isinstance(raw, str) else raw
        _require_number(number, raw, field, "15T or 300B" if is_decimal else "8, 8192 or 8k")
        if not least <= number <= most or number % 1:
            raise InputError(f"{field}: {quoted(raw)} is not a whole number from {least:,} to {most:,}.")
        return int(number)

    return check


def real_number(least: Any, most: Any, *, is_duration: bool = False) -> Check:
    def check(raw: Any, field: str) -> float:
        number = raw
        if isinstance(raw, str):
            number = parse_quantity(raw, SECONDS) if is_duration else _with_unit(raw, field, most)
        if is_duration and number is None:
            raise InputError(f"{field}: {quoted(raw)} is not a duration; write one like 1.5s or 30ms.")
        _require_number(number, raw, field, "2.5 or 989e12")
        if not least <= number <= most:
            raise InputError(f"{field}: {quoted(raw)} is not a number from {least:g} to {most:g}.")
        return float(number)

    return check


def _with_unit(text: str, field: str, most: float) -> float | None:
    """A number may carry a unit of the kind in its field's name: 3.35 TB/s for memory_gb_s, $2.50 for a price."""
    name, text = f"_{field.rpartition('.')[2]}_", text.strip()
    if most == 1 and text.endswith("%"):
        return parse_quantity(f"{text[:-1].strip()}e-2", PLAIN)
    if name.endswith("_s_") and not re.search("_(gb|per|flops|bytes)_s_", name):
        return parse_quantity(text, SECONDS)
    own = re.search(rf"_({'|'.join(_UNITS)})_", name)
    written = re.fullmatch(r"(.*\d\.?)\s*([A-Za-z][A-Za-z/]*)", text[:200])
    if not (own and written):
        return parse_quantity(text.strip("$") if "_usd_" in name else text, PLAIN)
    if (number := parse_quantity(written[1], PLAIN)) is None:
        return None
    if (size := _size_of(written[2], _UNITS[own[1]])) is None:
        units = ", ".join(list(_UNITS[own[1]])[:3])
        raise InputError(f"{field}: the unit of {quoted(text)} does not suit it, or is ambiguous; write {units}.")
    return float(f"{number * size:.15g}")


def _size_of(unit: str, units: dict[str, float]) -> float | None:
    """Case tells bits from bytes, so it is forgiven only where the field's own unit is plainly meant."""
    own = next(iter(units))
    is_plainly_own = "b" not in own.lower() or unit.islower() or (unit.isupper() and "B" in own)
    if own.endswith("OP/s"):  # TFLOPs and TFlops are TFLOPS
        return {name.lower(): size for name, size in units.items()}.get(unit.lower())
    return 1.0 if unit.lower() == own.lower() and is_plainly_own else units.get(unit)


def _require_number(number: Any, raw: object, field: str, example: str) -> None:
    if type(number) not in (int, float) and (not isinstance(number, Real) or isinstance(number, bool)):
        raise InputError(f"{field}: {quoted(raw)} is not a number; write one like {example}.")


def choice(values: tuple[Any, ...]) -> Check:
    spellings = {plain_key(choice): choice for choice in values}

    def check(raw: Any, field: str) -> Any:
        if isinstance(raw, str) and (key := plain_key(raw)) in spellings:
            return spellings[key]
        raise InputError(f"{field}: {quoted(raw)} is not covered; choose from {', '.join(map(str, values))}.")

    return check


def switch(raw: Any, field: str) -> bool:
    if raw is True or raw is False:
        return raw
    if isinstance(raw, str) and (word := plain_key(raw)) in (*BOOLEANS, "0", "1"):
        return BOOLEANS.get(word, word == "1")
    if (isinstance(raw, Real) or (type(raw).__module__ == "numpy" and not raw.shape)) and raw in (0, 1):
        return bool(raw)
    raise InputError(f"{field}: {quoted(raw)} is neither true nor false.")


def name(raw: Any, field: str) -> str:
    if isinstance(raw, str | PathLike) and isinstance(text := fspath(raw), str):
        if len(text) > MAX_NAME_LENGTH:
            raise InputError(f"{field}: past the limit of {MAX_NAME_LENGTH:,} characters; shorten it.")
        # A name is echoed in results, where half of a surrogate pair cannot be written.
        if text.isascii() or not re.search("[\ud800-\udfff]", text):
            return text.strip()
        raise InputError(f"{field}: {quoted(raw)} is not valid Unicode; spell it in UTF-8.")
    raise InputError(f"{field}: expected a name, not {quoted(raw)}.")
