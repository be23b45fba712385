"""From `system.gpu` to a Chip: a catalogue name, overrides on one, or the user's own file."""

import math
from pathlib import Path
from typing import Any

import msgspec

from flopcast.bundled import Table, bundled
from flopcast.errors import InputError, quoted, unknown
from flopcast.hardware.architecture import load_architecture
from flopcast.hardware.chip import Chip, Figures
from flopcast.job.files import existing_path, read_mapping
from flopcast.job.validate import checked, plain_key
from flopcast.notes import Notes
from flopcast.num import GIB

_FIELD = "system.gpu"
RATES = {"bf16": "bf16_flops", "fp16": "fp16_flops", "fp8": "fp8_flops", "fp4": "fp4_flops", "int8": "int8_ops"}
USUAL_MATRIX_TO_VECTOR = 16  # as on A100; H100 has 15
_USUAL = ("sm_count", "l2_mb", "l1_plus_shared_kib_per_sm", "register_kib_per_sm", "dataflow", "host_link_gb_s")
_LEVELS = ("l2", "shared", "register")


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
    changed = own.keys() != {"base"}
    name = own.get("name") or (f"{base} (changed)" if base and changed else base) or "custom GPU"
    figures = listed | _following(own, listed, notes) | own
    return _chip(name, figures, listed, base, notes), own if changed else name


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
    for changed, follower in (("memory_gb", "usable_gib"), *(("bf16_flops", rate) for rate in RATES.values())):
        if changed in own and follower not in own and changed in listed and follower in listed:
            moved[follower] = listed[follower] * own[changed] / listed[changed]
            notes.assume(f"{_FIELD}.{follower}", f"{moved[follower]:.4g}", f"scaled with {changed}")
    return moved


def _chip(name: str, figures: Table, listed: Table, base: str | None, notes: Notes) -> Chip:
    def given(key: str, fallback: float, why: str) -> float:
        return float(notes.default(f"{_FIELD}.{key}", figures.get(key), fallback, why))

    for choices in (("bf16_flops", "fp16_flops"), ("memory_gb", "usable_gib"), ("memory_gb_s",)):
        if not figures.keys() & choices:
            raise InputError(f"{_FIELD}.{choices[0]}: missing; give it, or a `base` GPU to take it from.")
    architecture_name = notes.default(f"{_FIELD}.architecture", figures.get("architecture"), "hopper").lower()
    architecture = load_architecture(architecture_name, catalogue()[base].get("usual", {}) if base else {})
    peak = _half_peak(figures)
    usual = {key: getattr(architecture, key) for key in _USUAL}
    usual |= {f"{level}_gb_s": getattr(architecture, f"{level}_bytes_per_flop") * peak / 1e9 for level in _LEVELS}
    if left_out := [key for key in usual if key not in figures]:
        notes.assume(_FIELD, f"{', '.join(left_out)} as usual for {architecture.name}")
    figures = usual | figures
    power_w = figures.get("power_w")
    if power_w is None:
        notes.assume(f"{_FIELD}.power_w", "not known, so it does not slow the clock")
    return Chip(
        name=name,
        is_listed=base is not None,
        architecture=architecture,
        peak_flops_s={unit: float(figures[key]) for unit, key in RATES.items() if key in figures},
        vector_flops_s=given("vector_fp32_flops", peak / USUAL_MATRIX_TO_VECTOR, "the usual share of the peak"),
        memory_bytes=given("usable_gib", figures.get("memory_gb", 0), "memory_gb, read as GiB") * GIB,
        memory_bytes_s=figures["memory_gb_s"] * 1e9,
        sm_count=figures["sm_count"],
        dataflow=figures["dataflow"],
        register_bytes=figures["register_kib_per_sm"] * 1024,
        shared_bytes=figures["l1_plus_shared_kib_per_sm"] * 1024,
        l2_bytes=figures["l2_mb"] * 2**20,
        register_bytes_s=figures["register_gb_s"] * 1e9,
        shared_bytes_s=figures["shared_gb_s"] * 1e9,
        l2_bytes_s=figures["l2_gb_s"] * 1e9,
        scale_up_bytes_s=given("scale_up_gb_s_per_direction", figures["host_link_gb_s"], "PCIe") * 1e9,
        host_link_bytes_s=figures["host_link_gb_s"] * 1e9,
        domain_size=figures.get("domain_size"),
        power_w=power_w,
        # A base that is given a higher peak is taken to reach it with the same power.
        limit_w_per_tflops=(power_w or math.inf) / (_half_peak(listed or figures) / 1e12),
    )


def _half_peak(figures: Table) -> float:
    return float(figures.get("bf16_flops") or figures["fp16_flops"])
