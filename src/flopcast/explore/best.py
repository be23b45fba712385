"""The best that a training or serving job can do, and how two such answers compare."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from msgspec import structs

from flopcast.errors import InputError
from flopcast.explore.search import fastest_plan
from flopcast.explore.variants import Outcome, edited, is_serving, training_job
from flopcast.forecast.result import Prediction
from flopcast.forecast.serving_result import ServingPrediction
from flopcast.job.schema import Job
from flopcast.models.sources import load_model
from flopcast.notes import Notes

Forecast: TypeAlias = Prediction | ServingPrediction


class Best(NamedTuple):
    outcome: Outcome
    result: Forecast | None = None  # the closest, if none will do
    reason: str | None = None

    @property
    def answer(self) -> Forecast | None:
        return self.result if self.outcome == "fits" else None


def studied_job(raw: object, notes: Notes) -> Job:
    """The checked job, for one kind of GPU. Its model is resolved, so that no variant reads a file or asks the hub."""
    job = edited(raw, {}) if is_serving(raw) else training_job(raw)
    assert job.model is not None
    if job.serve and job.serve.other_gpus:
        notes.warn("serve.other_gpus is ignored: each answer here is for one kind of GPU.")
        job = edited(job, {"serve.other_gpus": None})
    return structs.replace(job, model=load_model(job.model, notes).resolved)


def best_of(job: Job, *, quick: bool = False) -> Best:
    """Searches what the plan leaves open. A job that is refused is an outcome, not an error."""
    try:
        if job.serve is None:
            return judged(fastest_plan(job))
        from flopcast.explore.fleet import cheapest_fleet

        found = cheapest_fleet(job, quick=quick)
    except InputError as refusal:
        return Best("no layout", reason=str(refusal))
    if found.unmet:
        return Best("too slow", found.closest, " ".join(found.warnings))
    return judged(found.closest or found.plans[0])


def judged(result: Forecast) -> Best:
    if not result.fits:
        return Best("out of memory", result, f"It needs {_shortfall_gib(result):,.1f} GiB more on a GPU.")
    if isinstance(result, ServingPrediction) and result.overloaded:
        return Best("too slow", result, f"It serves at most {result.max_requests_per_s:.3g} requests a second.")
    return Best("fits", result)


def _shortfall_gib(result: Forecast) -> float:
    if isinstance(result, ServingPrediction):
        return result.shortfall_gib or 0.0
    needed_gib = result.peak_reserved_gib + result.non_framework_gib + (result.job.system.headroom_gib or 0)
    return needed_gib - result.usable_memory_gib


def best_of_each(jobs: Sequence[Job], workers: int | None) -> list[Best]:
    from flopcast.explore.workers import process_pool, worker_count

    search = partial(best_of, quick=True)
    if (count := min(worker_count(workers), len(jobs))) == 1:
        return list(map(search, jobs))
    with process_pool(count) as pool:
        return list(pool.map(search, jobs))


def measure_of(job: Job, found: Sequence[Best]) -> str:
    """What a search optimises. A given rate fixes the throughput, so equal fleets differ only in latency."""
    if job.serve is None:
        return "step_time_s"
    sizes = {each.answer.job.system.gpus for each in found if each.answer}
    return "latency_s" if (job.serve.rate or job.serve.trace) and len(sizes) == 1 else "tokens_per_s_per_gpu"


def speedup_of(new: Forecast | None, old: Forecast | None, measure: str) -> float | None:
    if new is None or old is None:
        return None
    if measure == "tokens_per_s_per_gpu" and new.job.serve and (new.job.serve.rate or new.job.serve.trace):
        return (old.job.system.gpus or 1) / (new.job.system.gpus or 1)  # the same load, without a simulation's noise
    ratio: float = getattr(new, measure) / getattr(old, measure)
    return ratio if measure == "tokens_per_s_per_gpu" else 1 / ratio


def rank_of(speedup: float | None, answer: Forecast | None, measure: str) -> tuple[float, float]:
    """A key that sorts the best first. Of two equal fleets, the quicker leads."""
    if answer is None:
        return float("inf"), 0.0
    own = getattr(answer, measure) ** (1 if measure == "tokens_per_s_per_gpu" else -1)
    return -(speedup or own), getattr(answer, "latency_s", 0.0)
