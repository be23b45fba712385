"""What a search may choose beside the plan: the kind of GPU, and the formats. Each choice is searched on its own."""

from itertools import product
from typing import Any, NamedTuple

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.job.facility import given_gpus, with_count_and_price
from flopcast.job.schema import Job, Offer, PrefillSplit, Serve
from flopcast.precision.stored import stored_recipe
from flopcast.results.result import amended
from flopcast.workloads.serving.forecast import ServingEvaluation
from flopcast.workloads.serving.loads import REQUESTS_PER_CLIENT
from flopcast.workloads.serving.replica import Degrees, family_of
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.ranking import Ranking, ranking_of, with_prefill_pool
from flopcast.workloads.serving.search.space import fitting, splits
from flopcast.workloads.serving.search.trials import Trial, Trials, needs_margin

SPARE_CAPACITY = 0.1
MOST_CHOICES = 64  # of GPUs times formats: each takes a search of its own
_HALF = ("bf16", "fp16")
_NOT_NVIDIA = ("cdna", "tpu", "trainium")
_FOR_THE_SEARCH = ("other_gpus", "other_weights", "other_kv_caches", "hourly_rates", "disaggregated")


class Choice(NamedTuple):
    """The search on one kind of GPU in one format. It does not depend on the others, so every path agrees."""

    service: Service
    candidates: list[Degrees]
    trials: Trials
    ranking: Ranking
    winner: Trial | None


def has_choices(serve: Serve) -> bool:
    return bool(serve.other_gpus or serve.other_weights or serve.other_kv_caches)


def services_of(job: Job) -> tuple[list[Service], list[str]]:
    """One for each GPU and each format that it runs, and why the others are left out."""
    serve = job.serve
    assert serve is not None
    offers = [Offer(gpu=job.system.gpu, usd_per_gpu_hour=job.system.usd_per_gpu_hour), *(serve.other_gpus or ())]
    if len(offers) > 1 and not all(each.usd_per_gpu_hour for each in offers):
        raise InputError("system.usd_per_gpu_hour: GPUs are compared by price; give one for each, as --price 2.5,3.5.")
    for name in serve.other_weights or ():
        stored_recipe(name.lower(), "serve.other_weights")  # a slip of the name is no format that a GPU lacks
    weights = dict.fromkeys((serve.weights, *(serve.other_weights or ())))
    caches = dict.fromkeys((serve.kv_cache, *(serve.other_kv_caches or ())))
    if (count := len(offers) * len(weights) * len(caches)) > MOST_CHOICES:
        raise InputError(f"serve: GPUs and formats make {count} choices, past the limit of {MOST_CHOICES}; name fewer.")
    plain, refusals = structs.replace(serve, **dict.fromkeys(_FOR_THE_SEARCH), **_load(serve)), []
    services: dict[tuple[object, ...], Service] = {}
    for (index, offer), form, cache in product(enumerate(offers), weights, caches):
        instance = None if index else job.system.instance  # other GPUs come in their usual nodes
        system = structs.replace(job.system, **structs.asdict(offer), instance=instance)
        if index and system.megawatts:
            system = with_count_and_price(structs.replace(system, gpus=given_gpus(job.system)))
        own = structs.replace(job, system=system, serve=structs.replace(plain, weights=form, kv_cache=cache))
        try:
            service = Service(own, Notes())
        except InputError as refusal:
            if len(weights) == 1 or not str(refusal).startswith("serve.weights"):
                raise
            refusals.append(refusal)
        else:
            services.setdefault((index, service.serve.weights, service.serve.kv_cache), service)
    if not services:
        raise refusals[0]
    left_out = dict.fromkeys(f"Left out: {str(each).partition(';')[0]}." for each in refusals)
    return list(services.values()), list(left_out)


def _load(serve: Serve) -> dict[str, Any]:
    """A fleet is sized for its busiest hour. With no load, the search varies a closed loop."""
    given = [name for name in ("rate", "concurrency", "trace") if getattr(serve, name)]
    if serve.hourly_rates is None:
        return {} if given else {"concurrency": 1, "requests": REQUESTS_PER_CLIENT}
    if given or serve.requests:
        raise InputError(f"serve.{(given or ['requests'])[0]}: serve.hourly_rates sets the load; give one of them.")
    if max(serve.hourly_rates) < 1e-6:
        raise InputError("serve.hourly_rates: no hour has any requests; give requests a second, as 10,40,25.")
    return {"rate": max(serve.hourly_rates)}


def _with_prefill_on(service: Service, other: Service) -> Service:
    """With its prefill pool on the other's kind of GPU."""
    job, system, given = service.job, other.job.system, service.job.plan.prefill or PrefillSplit()
    prefill = structs.replace(given, gpu=system.gpu, usd_per_gpu_hour=system.usd_per_gpu_hour)
    return Service(structs.replace(job, plan=structs.replace(job.plan, prefill=prefill)), service.notes.copy())


def changed_outputs(service: Service) -> list[str]:
    """The fields whose formats round more than the published checkpoint does, so that the model answers otherwise."""
    serve, checkpoint = service.serve, service.checkpoint
    weights = {"awq": "int4", "gptq": "int4"}.get(serve.weights or "", serve.weights)
    formats = {"serve.weights": (weights, checkpoint.weights), "serve.kv_cache": (serve.kv_cache, checkpoint.kv_cache)}
    return [field for field, (chosen, published) in formats.items() if chosen not in (*_HALF, published)]


def _is_disaggregated(job: Job) -> bool:
    return bool((job.serve and job.serve.disaggregated) or job.plan.prefill)


def has_load(job: Job) -> bool:
    return bool(job.serve and (job.serve.concurrency or job.serve.rate or job.serve.trace or job.serve.hourly_rates))


def candidates_of(job: Job, service: Service) -> list[Degrees]:
    if not _is_disaggregated(job):
        return splits(service, job.plan, job.system.gpus)
    if not service.load.offered_rate:
        raise InputError("serve.rate: missing; separate pools are sized for a rate or a trace, so give one.")
    return splits(service.pool("decode"), job.plan, None)


def trials_for(service: Service) -> Trials:
    if not needs_margin(service):
        return Trials(service.serve, 0.0)
    why = "of a fleet's capacity within its limits" if service.load.offered_rate else "an allowance for other seeds"
    spare = service.notes.default("serve.spare_capacity", service.serve.spare_capacity, SPARE_CAPACITY, why)
    return Trials(service.serve, spare)


def searched(job: Job, service: Service, trials: Trials) -> Choice:
    candidates = candidates_of(job, service)
    ranking = ranking_of(trials, service, candidates, has_load=has_load(job), is_disaggregated=_is_disaggregated(job))
    return Choice(service, candidates, trials, ranking, ranking.cheapest())


def with_cheapest_prefill_gpus(job: Job, services: list[Service]) -> list[Service]:
    """Where separate pools may have any of several GPUs. Both pools keep one format, and one maker's kernels."""
    is_given = job.plan.prefill and job.plan.prefill.gpu
    if is_given or not (_is_disaggregated(job) and job.serve and job.serve.other_gpus):
        return services

    def group(service: Service) -> tuple[object, ...]:
        family = family_of(service.chip)
        return service.serve.weights, service.serve.kv_cache, family if family in _NOT_NVIDIA else "nvidia"

    def cost(service: Service) -> float:
        decodes = fitting(service.pool("decode"), candidates_of(job, service))
        return with_prefill_pool(trials_for(service), service.with_memory_margin(), decodes)[1]

    cheapest = {group(each): each for each in sorted(services, key=cost, reverse=True)}
    return [each if (other := cheapest[group(each)]) is each else _with_prefill_on(each, other) for each in services]


def chooses_formats(job: Job) -> bool:
    return bool(job.serve and (job.serve.other_weights or job.serve.other_kv_caches))


def marked(result: ServingPrediction) -> ServingPrediction:
    return amended(result, changes_outputs=changed_outputs(ServingEvaluation(result).service) or None)
