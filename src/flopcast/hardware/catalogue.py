"""From `system.gpu` to a Chip: a catalogue name, overrides on one, the user's own figures, or a design."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from flopcast.base.bundled import LazyTables, Table, bundled, lazily_bundled, merged
from flopcast.base.errors import InputError, quoted, unknown
from flopcast.base.notes import Notes
from flopcast.base.num import GIB
from flopcast.hardware.architecture import load_architecture
from flopcast.hardware.chip import LEAST_DRAM_BYTES, RATES, Bridge, Chip, Figures, Nics
from flopcast.hardware.devices import catalogue_part, unbranded
from flopcast.io.files import existing_path, read_mapping
from flopcast.job.validate import checked, checked_value, plain_key, with_plain_keys
from flopcast.job.versions import unversioned

_FIELD = "system.gpu"
_DESIGN_MARKS = {"flopcast_chip", "die_area", "core", "registers", "l1", "l2", "hbm", "scale_up", "scale_out", "other"}
_REMOVABLE = {*_DESIGN_MARKS, "price", "die_to_die"}  # null takes these away from a base
USUAL_MATRIX_TO_VECTOR = 16  # as on A100; H100 has 15
GEFORCE_MATRIX_TO_VECTOR = 2.5  # they have 2, and workstation cards 4
USUAL_HOST_TO_GPU_MEMORY = 2  # about the median of the catalogue's nodes
SRAM_LEVEL_RATIO = 10  # with SRAM alone, levels that are not given are so much faster than it, and hardly count
LEAST_POWER_SHARE = 0.4  # of the rated limit: about where a GPU starts to lower its memory clock
_USUAL = ("sm_count", "l2_mb", "l1_plus_shared_kib_per_sm", "register_kib_per_sm", "dataflow", "host_link_gb_s")
_LEVELS = ("l2", "shared", "register")
_MAIN_RATES = (*RATES.values(), "vector_fp32_flops", "memory_gb_s", "scale_up_gb_s_per_direction")


def catalogue() -> LazyTables:
    return lazily_bundled("hardware/gpus.toml")


def catalogue_figures(name: str) -> Table:
    listed = catalogue()[name]
    return {"architecture": listed["architecture"]} | {key: pair[0] for key, pair in listed["figures"].items()}


def load_chip(source: str | dict[str, Any], notes: Notes) -> tuple[Chip, str | dict[str, Any]]:
    """The chip, and a `system.gpu` field that gives it again without any file."""
    own = own_figures({"base": source} if isinstance(source, str) else source, notes)
    if is_design(own):
        return _derived_chip(own, notes)
    base = own.get("base")
    listed = catalogue_figures(base) if base else {}
    changed = own.keys() != {"base"}
    name = own.get("name") or (f"{base} (changed)" if base and changed else base) or "custom GPU"
    return _chip(name, chip_figures(own, listed, notes), listed, base, notes), own if changed else name


def chip_figures(own: Table, listed: Table, notes: Notes) -> Table:
    """A datasheet: the user's own figures over those of a base, or of a design."""
    own = {key: value for key, value in own.items() if key in Figures.__struct_fields__}
    return listed | _following(own, listed, notes) | own


def is_design(table: Table) -> bool:
    """Whether it gives technology and budgets, and not a datasheet alone."""
    return not table.keys().isdisjoint(_DESIGN_MARKS)


def _derived_chip(own: Table, notes: Notes) -> tuple[Chip, Table]:
    from flopcast.hardware.silicon.derive import derive
    from flopcast.hardware.silicon.in_jobs import completed

    derived = derive(own, f"{_FIELD}.")
    design = derived.design
    notes.assumed += design.assumed
    notes.warnings += design.warnings
    chip = _chip(design.name, chip_figures(own, design.gpu, notes), design.gpu, None, notes)
    return completed(chip, derived, notes), design.chip


def own_figures(source: Table, notes: Notes, folder: Path | None = None, prefix: str = f"{_FIELD}.") -> Table:
    """The user's figures, with a `base` that is a file merged in, so that `base` ends as a catalogue name."""
    field = prefix.rstrip(".") or "chip"
    table = _without_nulls(_with_bases(source, notes, folder, field, 0))
    if table.keys() == {"base"}:
        return table
    if table.keys().isdisjoint(_DESIGN_MARKS):
        return dict(msgspec.to_builtins(checked(table, Figures, field)))
    from flopcast.hardware.silicon.fields import FIRST_CHIP, SECTIONS, WHOLE

    if "base" in table:
        cause = f"{table['base']} is a datasheet, with no parts or budgets"
        raise InputError(f"{prefix}{min(table.keys() & _DESIGN_MARKS)}: {cause}; make a chip file the base.")
    design = {key: value for key, value in table.items() if key in WHOLE or key in SECTIONS}
    figures = {key: value for key, value in table.items() if key not in design}
    if strange := [key for key in figures if key not in Figures.__struct_fields__]:
        if re.search("process|node|tech", str(strange[0])):
            raise InputError(f"{prefix}{strange[0]}: there are no presets of process nodes; leave it out. {FIRST_CHIP}")
        raise unknown(field, "key", strange[0], (*WHOLE, *SECTIONS, *Figures.__struct_fields__))
    return dict(msgspec.to_builtins(checked(figures, Figures, field)) | design)


def _with_bases(source: Table, notes: Notes, folder: Path | None, field: str, depth: int) -> Table:
    # A figure that is null is left out, and so keeps the base's. Inside a part, null takes the base's figure away.
    plain = with_plain_keys(unversioned(source, field), field, levels=2)
    own = {key: value for key, value in plain.items() if value is not None or key in _REMOVABLE}
    if (base := checked_value(own.pop("base", None), str | None, f"{field}.base")) is None:
        return own
    if name := _catalogue_name(base):
        if name != base:
            notes.assume(_FIELD, name, f"for {base}")
        return {"base": name} | own
    if (path := existing_path(base, folder)) is None:
        if Path(base).suffix.lower() in (".json", ".yaml", ".yml", ".toml"):
            raise InputError(f"{field}: there is no file {quoted(base)}; check the path.")
        raise unknown(field, "GPU", base, catalogue(), "A file of your own figures also works.")
    if depth > 8:
        raise InputError(f"{field}.base: {quoted(base)} is its own base; end the chain at a catalogue name.")
    return merged({"name": path.stem} | _with_bases(read_mapping(str(path)), notes, path.parent, field, depth + 1), own)


def _without_nulls(table: Table, levels: int = 3) -> Table:
    kept = {key: value for key, value in table.items() if value is not None}
    inner = {key: value for key, value in kept.items() if isinstance(value, dict) and levels > 1}
    return kept | {key: _without_nulls(value, levels - 1) for key, value in inner.items()}


def _catalogue_name(text: str) -> str | None:
    wanted = "-".join(unbranded(plain_key(text)))
    if wanted in catalogue():
        return wanted
    mentions = (name for name, table in catalogue().texts.items() if wanted in table)
    aliased = (name for name in mentions if wanted in catalogue()[name].get("aliases", ()))
    return next(aliased, None) or catalogue_part(text)


def _following(own: Table, listed: Table, notes: Notes) -> Table:
    """Figures of the base that must move when the user changes another."""
    moved: Table = {}

    def scale(followers: Iterable[str], factor: float, why: str) -> None:
        if scaled := {key: listed[key] * factor for key in followers if key in listed and key not in own}:
            moved.update(scaled)
            notes.assume(f"{_FIELD}.{', '.join(scaled)}", f"{factor:.3g} times the base's", why)

    if "memory_gb" in own and listed:
        scale(["usable_gib"], own["memory_gb"] / listed["memory_gb"], "with memory_gb")
    if (units := _unit_factor(own, listed)) != 1:
        scale([*RATES.values(), "vector_fp32_flops"], units, "with sm_count and boost_mhz")
    if half := next((key for key in ("bf16_flops", "fp16_flops") if key in own and key in listed), None):
        scale(RATES.values(), own[half] / listed[half], f"with {half}")
        notes.assume("power", "the new peak rate draws what the base's does")
    if "boost_mhz" in own and "boost_mhz" not in listed:
        notes.warn(f"{_FIELD}.boost_mhz has no effect: it scales the rates of a base whose own clock is known.")
    if own.get("power_w", math.inf) < LEAST_POWER_SHARE * listed.get("power_w", 0):
        notes.warn(f"{_FIELD}.power_w slows only the matrix units; so low a limit would slow memory as well.")
    return moved


def _unit_factor(own: Table, listed: Table) -> float:
    """The chip's compute over its base's, from the number of SMs and their clock."""
    return float(math.prod(own[key] / listed[key] for key in ("sm_count", "boost_mhz") if key in own and key in listed))


def _chip(name: str, figures: Table, listed: Table, base: str | None, notes: Notes) -> Chip:
    def given(key: str, fallback: float, why: str) -> float:
        return float(notes.default(f"{_FIELD}.{key}", figures.get(key), fallback, why))

    for choices in (("bf16_flops", "fp16_flops"), ("memory_gb", "usable_gib"), ("memory_gb_s",)):
        if not figures.keys() & choices:
            raise InputError(f"{_FIELD}.{choices[0]}: missing; give it, or a `base` GPU to take it from.")
    part = catalogue()[base] if base else {}
    architecture = load_architecture(_architecture_name(figures, listed, notes), part.get("usual", {}))
    if "counting" in part:
        notes.assume(str(base), part["counting"])
    peak = _half_peak(figures)
    usual = {key: getattr(architecture, key) for key in _USUAL}
    usual |= {f"{level}_gb_s": getattr(architecture, f"{level}_bytes_per_flop") * peak / 1e9 for level in _LEVELS}
    if not (has_dram := _has_dram(figures, notes)):
        usual |= {
            f"{level}_gb_s": max(usual[f"{level}_gb_s"], SRAM_LEVEL_RATIO * figures["memory_gb_s"]) for level in _LEVELS
        }
        usual["l2_mb"] = 1024 * (figures.get("usable_gib") or figures["memory_gb"])
    if left_out := [key for key in usual if key not in figures]:
        notes.assume(_FIELD, f"{', '.join(left_out)} as usual for {architecture.name if has_dram else 'SRAM alone'}")
    figures = usual | figures
    power_w = figures.get("power_w")
    # More SMs or a faster clock draw more power. A peak rate that is simply given stands for better technology.
    drawing_flops_s = _half_peak(listed) * _unit_factor(figures, listed) if listed else peak
    if power_w is None:
        notes.assume(f"{_FIELD}.power_w", "not known, so it does not slow the clock")
    return Chip(
        name=name,
        is_listed=base is not None,
        departure=_departure(figures, listed) if base else 1.0,
        architecture=architecture,
        peak_flops_s={unit: float(figures[key]) for unit, key in RATES.items() if key in figures},
        vector_flops_s=given("vector_fp32_flops", peak / USUAL_MATRIX_TO_VECTOR, "the usual share of the peak"),
        memory_bytes=given("usable_gib", figures.get("memory_gb", 0), "memory_gb, read as GiB") * GIB,
        memory_bytes_s=figures["memory_gb_s"] * 1e9,
        has_dram=has_dram,
        sm_count=figures["sm_count"],
        dataflow=figures["dataflow"],
        register_bytes=figures["register_kib_per_sm"] * 1024,
        shared_bytes=figures["l1_plus_shared_kib_per_sm"] * 1024,
        l2_bytes=figures["l2_mb"] * 2**20,
        register_bytes_s=figures["register_gb_s"] * 1e9,
        shared_bytes_s=figures["shared_gb_s"] * 1e9,
        l2_bytes_s=figures["l2_gb_s"] * 1e9,
        scale_up_bytes_s=given("scale_up_gb_s_per_direction", figures["host_link_gb_s"], "PCIe") * 1e9,
        lacks_links=base is None and "scale_up_gb_s_per_direction" not in figures,
        host_link_bytes_s=figures["host_link_gb_s"] * 1e9,
        host_memory_bytes=_host_memory_gb(figures, base) * GIB,  # DRAM is sold in powers of two
        nics=msgspec.convert(part.get("nics"), Nics | None),
        bridge=msgspec.convert(part.get("bridge"), Bridge | None),
        domain_size=figures.get("domain_size"),
        power_w=power_w,
        tdp_w=listed["power_w"] * _unit_factor(figures, listed) if "power_w" in listed else power_w or math.inf,
        limit_w_per_tflops=(power_w or math.inf) / (drawing_flops_s / 1e12),
    )


def _architecture_name(figures: Table, listed: Table, notes: Notes) -> str:
    """A GeForce card's datasheet names its generation, whose data-centre chips have far faster tensor cores."""
    name: str = notes.default(f"{_FIELD}.architecture", figures.get("architecture"), "hopper").lower()
    has_half_rate = _half_peak(figures) <= GEFORCE_MATRIX_TO_VECTOR * figures.get("vector_fp32_flops", 0)
    if listed or not has_half_rate or f"geforce-{name}" not in bundled("hardware/architectures.toml"):
        return name
    notes.assume(f"{_FIELD}.architecture", f"geforce-{name}", "the 16-bit rate is about twice the vector rate")
    return f"geforce-{name}"


def _has_dram(figures: Table, notes: Notes) -> bool:
    kind = figures.get("memory_kind")
    if (figures.get("usable_gib") or figures["memory_gb"]) * GIB < LEAST_DRAM_BYTES:
        kind = notes.default(f"{_FIELD}.memory_kind", kind, "sram", "it has under 1 GiB")
    return kind != "sram"


def _departure(figures: Table, listed: Table) -> float:
    ratios = [figures[key] / listed[key] for key in _MAIN_RATES if key in listed]
    return float(max(max(ratios), 1 / min(ratios)))


def _host_memory_gb(figures: Table, base: str | None) -> float:
    if base is None:
        return float(USUAL_HOST_TO_GPU_MEMORY * (figures.get("memory_gb") or figures["usable_gib"]))
    host = catalogue()[base]["host"]
    return float(host["memory_gb"] / host["gpus"])


def _half_peak(figures: Table) -> float:
    return float(figures.get("bf16_flops") or figures["fp16_flops"])
