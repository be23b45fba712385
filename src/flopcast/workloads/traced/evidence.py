"""The likely range of a traced program's time, from the errors on whole programs that were timed."""

from collections.abc import Sequence

from flopcast.base.notes import Notes
from flopcast.hardware.chip import Chip
from flopcast.results.evidence import MeasuredRuns
from flopcast.software.traced import load_traced
from flopcast.trace.counts import TraceCounts
from flopcast.workloads.kernels.forecast import warn_if_untimed


def unmeasured(trace: TraceCounts, units: set[str], *, compiled: bool, has_recipe: bool, bound: str) -> list[str]:
    """What the program has and no timed one had. `units` are the formats of its GEMMs."""
    has = {
        "JAX": trace.library == "xla",
        "collectives": bool(trace.link_bytes),
        "GEMMs that are not in 16 bits": has_recipe or not units <= {"bf16", "fp16"},
        "a compiled backward pass": compiled and any(call.phase != "forward" for call in trace.calls),
        "kernels that wait for their launches": bound in ("host", "launch"),
        "ops without a rule": bool(trace.unpriced),
    }
    return [feature for feature, is_used in has.items() if is_used]


def time_range_s(time_s: float, features: Sequence[str], chip: Chip, notes: Notes) -> tuple[float, float]:
    """An 80 % interval."""
    evidence, reasons = load_traced().evidence, Notes()
    if chip.architecture.name not in evidence.architectures:
        warn_if_untimed(chip, notes)
    runs = MeasuredRuns("a traced program", (), evidence.architectures, None)
    errors = (evidence.faster, evidence.slower)
    faster, slower = (runs.widened(error, features, chip, "it is wider", reasons) for error in errors)
    why = [f"{reason[0].lower()}{reason[1:-1]}" for reason in reasons.warnings[:1]]
    notes.assume("likely range", "from timed image models", *why)
    notes.assumed += reasons.assumed[:1]
    return time_s / (1 + faster), time_s * (1 + slower)
