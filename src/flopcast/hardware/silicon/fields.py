"""The keys of a chip file, and their checks. docs/chips.md gives the meaning of each."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from flopcast.base.bundled import Table
from flopcast.base.errors import InputError, quoted, unknown
from flopcast.hardware.chip import MAX_GRID_CHIPS, RATES
from flopcast.hardware.silicon import units
from flopcast.hardware.silicon.units import Quantity, measured
from flopcast.job.schema import Degree
from flopcast.job.validate import checked_value, plain_key
from flopcast.job.versions import FORMAT_VERSION, check_version

T = TypeVar("T")

MOST_DIES = 64
FIRST_CHIP = (
    "A first chip needs only die_area, power and `base: examples/chips/starter.yaml`, "
    "which names the figures to change for another process."
)
_Count = Annotated[int, Meta(ge=1, le=10**9)]
_Density = Annotated[float, Meta(ge=1e-3, le=1e9)]
_Pair = list[Annotated[int, Meta(ge=1, le=MAX_GRID_CHIPS)]]
_BUDGET = Any  # budgets.py reads them, since they depend on each other
_ANY_PART = {"area": _BUDGET, "power": _BUDGET, "utilization": units.SHARE._replace(least=0.001)}
_CLOCKED = _ANY_PART | {
    **dict.fromkeys(("nominal_voltage", "threshold_voltage", "min_voltage", "max_voltage", "voltage"), units.VOLTAGE),
    **dict.fromkeys(("nominal_clock", "clock"), units.CLOCK),
}
_WIRED = _CLOCKED | {
    "edge": _BUDGET,
    "energy_per_bit": units.ENERGY,
    "wires_per_mm": _Density,
    "wires": _Count,
    "bandwidth": units.BANDWIDTH,
}
_STORING = {
    "leakage_per_bit": units.POWER._replace(example="9 pW", least=0),
    "controller_area": units.AREA._replace(least=0),
    "size": units.SIZE,
}
_SRAM = {
    **_ANY_PART,
    **_STORING,
    "energy_per_bit": units.ENERGY,
    "area_per_bit": units.AREA._replace(example="0.08 um2"),
    "bank_size": units.SIZE,
    "overhead": units.SHARE._replace(example="20%", most=0.99),
    "bandwidth": units.BANDWIDTH,
}
_LINK = _WIRED | {"area_per_wire": units.AREA, "latency": units.DELAY}
PARTS: dict[str, Table] = {
    "core": {
        **_CLOCKED,
        **dict.fromkeys(("unit_area", "nominal_unit_area"), units.AREA),
        "unit_power": units.POWER._replace(example="0.13 W"),
        **dict.fromkeys(("flops_per_cycle", "units_per_sm", "units", "sms"), _Count),
        "array": _Pair,
        "formats": dict[str, Any],
        "flops": units.FLOP_RATE,
    },
    "registers": _SRAM,
    "l1": _SRAM,
    "l2": _SRAM,
    "hbm": {
        **_WIRED,
        **_STORING,
        "stack_size": units.SIZE,
        "stack_area": units.AREA._replace(example="100 mm2"),
        **dict.fromkeys(("wires_per_stack", "stacks"), _Count),
    },
    "scale_up": _LINK | {"link": str, "chips": Degree, "grid": _Pair},
    "scale_out": _LINK,
    "other": dict.fromkeys(("area", "power", "edge"), _BUDGET),
}
SECTIONS = PARTS | {
    "die_to_die": {"bandwidth": units.BANDWIDTH, "energy_per_bit": units.ENERGY, "area": units.AREA._replace(least=0)},
    "price": {
        "silicon": units.AREA_PRICE,
        "hbm": units.MEMORY_PRICE,
        "other": units.MONEY,
        "lifetime": units.LIFETIME,
        "electricity": units.ENERGY_PRICE,
        "defect_density": units.DEFECTS,
        "bond_yield": units.SHARE._replace(example="99%", least=0.5),
    },
}
WHOLE: Table = {
    "flopcast_chip": Any,
    "die_area": units.AREA._replace(example="815 mm2", least=0.01),
    "package_area": units.AREA._replace(example="1230 mm2", least=0.01),
    "power": units.POWER._replace(least=0.01),
    "dies": Annotated[int, Meta(ge=1, le=MOST_DIES)],
    "reticle": units.AREA._replace(example="858 mm2", least=1),
    "load_power_ratio": Annotated[float, Meta(ge=1, le=10)],
}


class MissingError(InputError):
    """A figure that the derivation needs. Where its result is given instead, the derivation may do without."""


class Given:
    """The checked figures of one section of a chip file."""

    def __init__(self, table: Table, kinds: Table, prefix: str) -> None:
        self.prefix = prefix
        self._values: Table = {}
        for key, raw in table.items():
            if key not in kinds:
                raise unknown(prefix.rstrip(".") or "chip", "key", key, kinds)
            read = measured if isinstance(kinds[key], Quantity) else checked_value
            if kinds[key] is _Pair and isinstance(raw, str):
                raw = raw.lower().replace("\u00d7", ",").replace("x", ",")
            self._values[key] = read(raw, kinds[key], prefix + key)
            if kinds[key] is _Pair and len(self._values[key]) != 2:
                raise InputError(f"{prefix}{key}: takes two numbers; write it like [4, 4].")

    def get(self, key: str, fallback: Any = None) -> Any:
        return self._values.get(key, fallback)

    def need(self, key: str, instead: str = "") -> Any:
        if key not in self._values:
            raise self.missing(key, instead)
        return self._values[key]

    def missing(self, key: str, instead: str = "") -> MissingError:
        way_out = f", or give {self.prefix}{instead} instead" if instead else ""
        return MissingError(f"{self.prefix}{key}: missing; add it to the chip{way_out}.")

    def refuse_both(self, first: str, second: str) -> None:
        if first in self._values and second in self._values:
            raise InputError(f"{self.prefix}{first}: {second} already says that; give one of them.")


def if_known(compute: Callable[[], T]) -> T | None:
    try:
        return compute()
    except MissingError:
        return None


def sections_of(table: Table, prefix: str) -> tuple[Given, dict[str, Given]]:
    """The figures of the whole chip, and those of each section that the file has."""
    whole = Given({key: table[key] for key in WHOLE if key in table}, WHOLE, prefix)
    check_version(whole.get("flopcast_chip", FORMAT_VERSION), f"{prefix}flopcast_chip")
    if "core" not in table:
        raise MissingError(f"{prefix}core: missing; add it, or a base. {FIRST_CHIP}")
    if table.keys().isdisjoint({"hbm", "l2"}):
        raise MissingError(
            f"{prefix}hbm: missing; add it to the chip, or an l2 as the memory of a chip with SRAM alone."
        )
    for name in SECTIONS.keys() & table.keys():
        if not isinstance(table[name], Mapping):
            raise InputError(f"{prefix}{name}: expected keys and values, not {quoted(table[name])}.")
    return whole, {name: Given(table[name], SECTIONS[name], f"{prefix}{name}.") for name in SECTIONS if name in table}


def format_ratios(core: Given) -> dict[str, float] | None:
    """The rate in each number format, over that which `flops_per_cycle` gives."""
    if (formats := core.get("formats")) is None:
        return None
    field, ratio = f"{core.prefix}formats", Annotated[float, Meta(ge=0.01, le=1000)]
    if strange := [name for name in formats if plain_key(name) not in RATES]:
        raise unknown(field, "format", strange[0], RATES)
    ratios = {plain_key(name): checked_value(value, ratio, f"{field}.{name}") for name, value in formats.items()}
    if ratios.get("bf16", ratios.get("fp16")) != 1:
        raise InputError(f"{field}: rates are relative to the 16-bit one; give bf16: 1 or fp16: 1.")
    return ratios
