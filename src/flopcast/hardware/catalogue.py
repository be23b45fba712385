"""From `system.gpu` to a Chip: a catalogue name, overrides on one, or the user's own file."""

import math
from pathlib import Path
from typing import Any

import msgspec

from flopcast.bundled import Table, bundled, entry
from flopcast.errors import InputError, quoted, unknown
from flopcast.hardware.chip import Architecture, Chip, Figures
from flopcast.job.files import existing_path, read_mapping
from flopcast.job.validate import checked, plain_key
from flopcast.notes import Notes
from flopcast.num import GIB

_FIELD = "system.gpu"
_NOT_PRICED = ("fp8_flops", "fp4_flops", "int8_ops", "l2_mb", "l1_plus_shared_kib_per_sm")


def catalogue() -> Table:
    gpus: Table = bundled("hardware/gpus.toml")["gpus"]
    return gpus


def catalogue_figures(name: str) -> Table:
    listed = catalogue()[name]
    return {"architecture": listed["architecture"]} | {key: pair[0] for key, pair in listed["figures"].items()}


def load_chip(source: str | dict[str, Any], notes: Notes) -> tuple[Chip, str | dict[str, Any]]:
    """The chip, and a `system.gpu` field that gives it again without any file."""
    own = _own_figures({"base": source} if isinstance(source, str) else source, notes)
    base = own.get("base")
    listed = catalogue_figures(base) if base else {}
    for key in own.keys() & _NOT_PRICED:
        notes.warn(f"{_FIELD}.{key} has no effect on a 16-bit training forecast.")
    changed = own.keys() != {"base"}
    name = own.get("name") or (f"{base} (changed)" if base and changed else base) or "custom GPU"
    figures = listed | _following(own, listed, notes) | own
    return _chip(name, figures, listed.get("power_w"), base, notes), own if changed else name


def _own_figures(source: dict[str, Any], notes: Notes, folder: Path | None = None, depth: int = 0) -> Table:
    """The user's figures, with a `base` that is a file merged in, so that `base` ends as a catalogue name."""
    own: Table = msgspec.to_builtins(checked(source, Figures, _FIELD))
    if (base := own.get("base")) is None:
        return own
    if name := _catalogue_name(base):
        if name != base:
            notes.assume(_FIELD, name, f"for {base}")
        return own | {"base": name}
    if (path := existing_path(base, folder)) is None:
        if Path(base).suffix.lower() in (".json", ".yaml", ".yml", ".toml"):
            raise InputError(f"{_FIELD}: there is no file {quoted(base)}; check the path.")
        raise unknown(_FIELD, "GPU", base, catalogue(), "A file of your own figures also works.")
    if depth > 8:
        raise InputError(f"{_FIELD}.base: {quoted(base)} is its own base; end the chain at a catalogue name.")
    del own["base"]
    return {"name": path.stem} | _own_figures(read_mapping(str(path)), notes, path.parent, depth + 1) | own


def _catalogue_name(text: str) -> str | None:
    wanted = plain_key(text).replace(" ", "_").replace("_", "-")
    matches = (name for name, gpu in catalogue().items() if wanted in (name, *gpu.get("aliases", ())))
    return next(matches, None)


def _following(own: Table, listed: Table, notes: Notes) -> Table:
    """Figures of the base that must move when the user changes another."""
    moved = {}
    for changed, follower in (("memory_gb", "usable_gib"), ("bf16_flops", "fp16_flops")):
        if changed in own and follower not in own and changed in listed and follower in listed:
            moved[follower] = listed[follower] * own[changed] / listed[changed]
            notes.assume(f"{_FIELD}.{follower}", f"{moved[follower]:.4g}", f"scaled with {changed}")
    return moved


def _chip(name: str, figures: Table, rated_power_w: float | None, base: str | None, notes: Notes) -> Chip:
    def given(key: str, fallback: float, why: str) -> float:
        return float(notes.default(f"{_FIELD}.{key}", figures.get(key), fallback, why))

    for choices in (("bf16_flops", "fp16_flops"), ("memory_gb", "usable_gib"), ("memory_gb_s",)):
        if not figures.keys() & choices:
            raise InputError(f"{_FIELD}.{choices[0]}: missing; give it, or a `base` GPU to take it from.")
    architecture_name = notes.default(f"{_FIELD}.architecture", figures.get("architecture"), "hopper").lower()
    architecture = _architecture(architecture_name, catalogue()[base].get("usual", {}) if base else {})
    host_link_gb_s = figures.get("host_link_gb_s", architecture.host_link_gb_s)
    power_w = figures.get("power_w")
    power_share = power_w / rated_power_w if power_w and rated_power_w else 1.0
    if power_share > 1:
        notes.warn(f"{_FIELD}.power_w above the rated {rated_power_w:g} W adds no speed; raise the peak rates too.")
    return Chip(
        name=name,
        architecture=architecture,
        peak_flops_s={key[:4]: float(figures[key]) for key in ("bf16_flops", "fp16_flops") if key in figures},
        vector_flops_s=given("vector_fp32_flops", math.inf, "not known, so it limits nothing"),
        memory_bytes=given("usable_gib", figures.get("memory_gb", 0), "memory_gb, read as GiB") * GIB,
        memory_bytes_s=figures["memory_gb_s"] * 1e9,
        sm_count=int(given("sm_count", architecture.sm_count, f"usual for {architecture.name}")),
        scale_up_bytes_s=given("scale_up_gb_s_per_direction", host_link_gb_s, "PCIe") * 1e9,
        host_link_bytes_s=host_link_gb_s * 1e9,
        domain_size=figures.get("domain_size"),
        power_w=power_w,
        power_share=min(1.0, power_share),
    )


def _architecture(name: str, usual: Table) -> Architecture:
    tables = bundled("hardware/architectures.toml")
    if name not in tables:
        raise unknown(f"{_FIELD}.architecture", "architecture", name, tables)
    return msgspec.convert(entry(tables, name) | usual | {"name": name}, Architecture)
