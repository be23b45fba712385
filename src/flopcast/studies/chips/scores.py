"""How well a chip does on one job, under its own best layout."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import HOUR_S, KWH_J
from flopcast.hardware.silicon.design import ChipDesign
from flopcast.job.edit import edited, plain, with_fields
from flopcast.job.schema import Job
from flopcast.job.validate import plain_key
from flopcast.results.circumstances import has_run_length
from flopcast.studies.best import Forecast, best_of, judged, studied_job
from flopcast.workloads import serving
from flopcast.workloads.dispatch import predict
from flopcast.workloads.kernels.result import KernelPrediction, LstmPrediction
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.best import quick_search

Objective = Literal["time", "energy", "cost"]
USUAL_TOKENS = 10**9  # energy needs a whole run; without failures, its length changes no figure per token
CONTENDERS = 12  # splits of the GPUs. Idle power makes those far slower than the fastest no thriftier
UNITS = {"energy": "J/token", "cost": "USD/M tokens"}


class ChipScore(NamedTuple):
    value: float | None  # lower is better; None if the job does not fit, or misses its limits
    result: Any = None
    reason: str | None = None
    shortfall: float = 1.0  # without a value, how far off it is, as a share: it shows the optimiser the way


def job_for(raw: object, start: ChipDesign, objective: Objective, notes: Notes) -> Job:
    """The checked job on the starting chip, whichever GPU it named."""
    raw = with_fields(plain(raw), {"system.gpu": start.chip})
    if any(plain_key(key) == "kernel" and section for key, section in raw.items()):
        if objective != "time":
            raise InputError(f"kernel: a kernel job has no {objective}; optimise it by time.")
        return edited(raw, {})
    job = studied_job(raw, notes)
    if objective == "cost" and start.usd_per_hour is None:
        if not job.system.usd_per_gpu_hour:
            raise InputError("price: missing; cost needs the chip's `price` section, or system.usd_per_gpu_hour.")
        notes.assume("cost", "at system.usd_per_gpu_hour for every split", "the chip has no price section")
    if objective != "time":
        notes.assume("layout", f"that of least {objective}", f"of the {CONTENDERS} fastest splits on each chip")
        if job.train and not has_run_length(job.train):
            return edited(job, {"train.tokens": USUAL_TOKENS, "train.failures": False})
    return job


def unit_of(job: Job, objective: Objective) -> str:
    of_model = "GPU-s/token" if job.serve else "s/step"
    return UNITS.get(objective) or ("s" if job.kernel else of_model)


def score_of(job: Job, design: ChipDesign, objective: Objective) -> ChipScore:
    job = structs.replace(job, system=structs.replace(job.system, gpu=design.chip))
    if job.kernel is not None:
        timed = predict(job)
        assert isinstance(timed, KernelPrediction)
        if isinstance(timed, LstmPrediction) and not timed.fits:
            return ChipScore(None, timed, "It does not fit in memory.")
        return ChipScore(timed.time_s, timed)
    if objective != "time" and (contenders := _contenders(job)):
        return min(
            (ChipScore(_value(each, design, objective), each) for each in contenders), key=lambda s: s.value or 0
        )
    best = best_of(job)
    if best.answer is None:
        return ChipScore(None, best.result, best.reason, _shortfall(best.result, design.gpu))
    return ChipScore(_value(best.answer, design, objective), best.answer)


def _contenders(job: Job) -> list[Forecast]:
    with suppress(InputError):  # `best_of` says why
        found = serving.search_plans(job, CONTENDERS) if job.serve else quick_search(job, CONTENDERS)
        return [answer for plan in found.plans if (answer := judged(plan).answer)]
    return []


def _value(result: Forecast, design: ChipDesign, objective: Objective) -> float:
    system = result.job.system
    if isinstance(result, Prediction):
        if objective == "time":
            return result.step_time_s
        if not result.tokens or result.gpu_hours is None or result.energy_kwh is None:
            raise InputError(f"train.failures: the run never finishes, so it has no {objective}; turn them off.")
        gpu_s, energy_j = (each / result.tokens for each in (result.gpu_hours * HOUR_S, result.energy_kwh * KWH_J))
    else:
        assert isinstance(result, ServingPrediction) and result.output_tokens_per_s and result.energy_j_per_token
        gpu_s, energy_j = result.gpus / result.output_tokens_per_s, result.energy_j_per_token
    if objective != "cost":
        return gpu_s if objective == "time" else energy_j
    hourly = system.usd_per_gpu_hour or 0.0 if design.usd_per_hour is None else design.usd_per_hour
    if not (usd := gpu_s / HOUR_S * hourly + energy_j / KWH_J * (design.usd_per_kwh or 0.0)):
        raise InputError("price: everything is free, so there is no cost to lower; give a price above 0.")
    return 1e6 * usd


def _shortfall(closest: Forecast | None, gpu: Mapping[str, Any]) -> float:
    if closest is None or closest.fits:
        return 1.0
    if isinstance(closest, Prediction):
        return 1 + closest.peak_reserved_gib / float(gpu["usable_gib"])
    assert isinstance(closest, ServingPrediction)
    return 2 + (closest.shortfall_gib or 0.0) / float(gpu["usable_gib"])
