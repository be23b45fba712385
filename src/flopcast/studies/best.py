"""The best that a training, RL or serving job can do, and how two such answers compare."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.progress import count_done
from flopcast.job.edit import edited, has_section
from flopcast.job.schema import Job
from flopcast.job.validate import plain_key
from flopcast.models.sources import load_model
from flopcast.studies.workers import local_workers, worker_count
from flopcast.workloads import rl
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.serving.pool import reusing_runs
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.cheapest import cheapest_fleet
from flopcast.workloads.serving.speed import reached_by, seconds
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.best import fastest_plan
from flopcast.workloads.training.search.variants import Outcome, training_job

Forecast: TypeAlias = Prediction | RlPrediction | ServingPrediction
WORKING: tuple[Outcome, ...] = ("fits", "tight")


class Best(NamedTuple):
    outcome: Outcome
    result: Forecast | None = None  # the closest, if none will do
    reason: str | None = None

    @property
    def answer(self) -> Forecast | None:
        """A tight plan is the answer too, since a search gives one only where none keeps its margin."""
        return self.result if self.outcome in WORKING else None


def studied_job(raw: object, notes: Notes, *, takes_rl: bool = False) -> Job:
    """The checked job, for one kind of GPU. Its model is resolved, so that no variant reads a file or asks the hub."""
    if isinstance(raw, Mapping):  # a sweep's file will do
        raw = {key: value for key, value in raw.items() if plain_key(key) != "sweep"}
    is_other = has_section(raw, "serve") or (takes_rl and has_section(raw, "rl"))
    job = edited(raw, {}) if is_other else training_job(raw)
    if job.serve and job.serve.other_gpus:
        notes.warn("serve.other_gpus is ignored: each answer here is for one kind of GPU.")
        job = edited(job, {"serve.other_gpus": None})
    assert job.model is not None
    return structs.replace(job, model=load_model(job.model, notes).resolved)


def best_of(job: Job) -> Best:
    """Searches what the plan leaves open. A job that is refused is an outcome, not an error."""
    try:
        if job.rl:
            arrangements = rl.search_plans(job, 1)
            return judged(arrangements.closest or arrangements.plans[0])
        if job.serve is None:
            return judged(fastest_plan(job))
        found = cheapest_fleet(job)
    except InputError as refusal:
        return Best("no layout", reason=str(refusal))
    if found.unmet:
        return Best("too slow", found.closest, " ".join(found.warnings))
    if found.margin and not found.margin.is_kept:
        return Best("tight", found.plans[0], found.warnings[0])
    return judged(found.closest or found.plans[0])


def judged(result: Forecast) -> Best:
    if not result.fits:
        return Best("out of memory", result, _shortfall(result))
    if isinstance(result, Prediction):
        tight = f"It leaves {result.free_gib:,.1f} GiB free, and the margin is {result.memory_margin_gib:,.1f} GiB."
        return Best("fits", result) if result.is_safe else Best("tight", result, tight)
    if isinstance(result, RlPrediction):
        return Best("fits", result) if result.is_safe else Best("tight", result, "Its memory is tight.")
    reason = _missed_limit(result)
    return Best("too slow" if reason else "fits", result, reason)


def _missed_limit(result: ServingPrediction) -> str | None:
    serve = result.job.serve
    assert serve is not None
    if result.overloaded:
        return f"It serves at most {result.max_requests_per_s:.3g} requests a second."
    for name, reached_s in reached_by(result).items():
        if (limit_s := getattr(serve, name)) and reached_s > limit_s:
            return f"It misses serve.{name} {limit_s:g} s, with {seconds(reached_s)}."
    return None


def _shortfall(result: Forecast) -> str:
    if isinstance(result, ServingPrediction):
        return f"It needs {result.shortfall_gib or 0.0:,.1f} GiB more on a GPU."
    if isinstance(result, RlPrediction):
        return "No arrangement of the engine and the trainer fits."
    if (lacking_gib := (result.job.system.headroom_gib or 0) - result.free_gib) <= 0 and result.overflows_host:
        lacking_gib = (result.host_memory_gib or 0) - (result.usable_host_memory_gib or 0)
        return f"It needs {lacking_gib:,.1f} GiB more host memory a node."
    return f"It needs {lacking_gib:,.1f} GiB more on a GPU."


def best_of_each(jobs: Sequence[Job], workers: int | None) -> list[Best]:
    """Serving jobs that differ only beyond the node go to one process, where they share their simulations."""
    alike: dict[object, list[int]] = {}
    for index, job in enumerate(jobs):
        alike.setdefault(repr((job.system.gpu, job.system.latency_ratio)) if job.serve else index, []).append(index)
    groups = [[jobs[index] for index in indices] for indices in alike.values()]
    with local_workers(min(worker_count(workers), len(groups))) as pool:
        futures = [pool.submit(_best_of_alike, group) for group in groups]
        by_index: dict[int, Best] = {}
        for indices, future in zip(alike.values(), futures, strict=True):
            by_index |= zip(indices, future.result(), strict=True)
            count_done("variant", len(indices))
    return [by_index[index] for index in range(len(jobs))]


def _best_of_alike(jobs: list[Job]) -> list[Best]:
    with reusing_runs() if len(jobs) > 1 else nullcontext():
        return [best_of(job) for job in jobs]


def measure_of(job: Job, found: Sequence[Best]) -> str:
    """What a search optimises. A given rate fixes the throughput, so equal fleets differ only in latency."""
    if job.serve is None:
        return "step_time_s"
    sizes = {each.answer.job.system.gpus for each in found if each.answer}
    return "latency_s" if (job.serve.rate or job.serve.trace) and len(sizes) == 1 else "tokens_per_s_per_gpu"


def is_by_fleet_size(job: Job, measure: str) -> bool:
    return measure == "tokens_per_s_per_gpu" and bool(job.serve and (job.serve.rate or job.serve.trace))


def speedup_of(new: Forecast | None, old: Forecast | None, measure: str) -> float | None:
    if new is None or old is None:
        return None
    if is_by_fleet_size(new.job, measure):
        return (old.job.system.gpus or 1) / (new.job.system.gpus or 1)  # equal loads, so no simulation's noise
    ratio: float = getattr(new, measure) / getattr(old, measure)
    return ratio if measure == "tokens_per_s_per_gpu" else 1 / ratio


def rank_of(speedup: float | None, answer: Forecast | None, measure: str) -> tuple[float, float]:
    """A key that sorts the best first. Of two equal fleets, the quicker leads."""
    if answer is None:
        return float("inf"), 0.0
    own = getattr(answer, measure) ** (1 if measure == "tokens_per_s_per_gpu" else -1)
    return -(speedup or own), getattr(answer, "latency_s", 0.0)
