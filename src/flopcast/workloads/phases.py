"""A job in phases, such as pre-training, a longer context and RL: days and dollars for each, and in all."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import field, to_builtins

from flopcast.base.errors import InputError
from flopcast.job.edit import has_section, phase_jobs
from flopcast.job.validate import checked_value
from flopcast.job.versions import current_version
from flopcast.results.likely import Range, likely_range
from flopcast.results.result import Result
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.training.result import Prediction


class Phase(Result, frozen=True, kw_only=True):
    name: str
    result: Prediction | RlPrediction


class PhasedPrediction(Result, frozen=True, kw_only=True):
    """Phases run one after another. A total is left out unless every phase fits and has its part."""

    fits: bool
    days: float | None = None
    days_range: tuple[float, float] | None = None
    gpu_hours: float | None = None
    cost_usd: float | None = None
    cost_range_usd: tuple[float, float] | None = None
    phases: list[Phase]
    job: dict[str, Any]
    assumed: list[str]
    warnings: list[str]
    format_version: int = field(default_factory=current_version)


def in_phases(job: Mapping[str, Any], forecast: Callable[[Mapping[str, Any]], Any]) -> PhasedPrediction:
    """`forecast` answers one phase's job."""
    phases = [_phase(dict(each), index, forecast) for index, each in enumerate(phase_jobs(job))]
    results = [phase.result for phase in phases]
    return PhasedPrediction(
        fits=all(result.fits for result in results),
        days=_total(results, "days"),
        days_range=_likely_total(results, "days"),
        gpu_hours=_total(results, "gpu_hours"),
        cost_usd=_total(results, "cost_usd"),
        cost_range_usd=_likely_total(results, "cost_usd"),
        phases=phases,
        job={"phases": [{"name": phase.name} | to_builtins(phase.result.job) for phase in phases]},
        assumed=_labelled(phases, "assumed"),
        warnings=_labelled(phases, "warnings"),
    )


def _phase(job: dict[str, Any], index: int, forecast: Callable[[Mapping[str, Any]], Any]) -> Phase:
    place = f"phases[{index}]"
    name = checked_value(job.pop("name", None), str | None, f"{place}.name") or f"phase {index + 1}"
    try:
        for section in ("serve", "kernel", "phases"):
            if has_section(job, section):
                raise InputError(f"{section}: a phase is training or RL; make that a job of its own.")
        result = forecast(job)
        if result.fits and result.days is None:
            raise InputError("train.tokens: missing, or the run never finishes; a phase needs its length, as 15T.")
    except InputError as refusal:
        raise InputError(f"{place} ({name}): {refusal}") from None
    return Phase(name=name, result=result)


def _total(results: list[Any], key: str) -> float | None:
    is_known = all(result.fits and getattr(result, key) is not None for result in results)
    return float(sum(getattr(result, key) for result in results)) if is_known else None


def _likely_total(results: list[Any], key: str) -> Range | None:
    """A cluster that is slow in one phase is slow in the next, so errors do not cancel."""
    if _total(results, key) is None:
        return None
    ranges = [ends for result in results if (ends := likely_range(result, key))]
    return sum(low for low, _ in ranges), sum(high for _, high in ranges)


def _labelled(phases: list[Phase], kind: str) -> list[str]:
    """A note that every phase has stands once, without a name."""
    notes = [getattr(phase.result, kind) for phase in phases]
    shared = [note for note in notes[0] if all(note in others for others in notes)]
    own = (f"{phase.name}: {note}" for phase in phases for note in getattr(phase.result, kind) if note not in shared)
    return [*shared, *own]
