"""The forecast for one deployment of a serving job and, if it does not fit, the changes that would make it fit."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from flopcast.base.errors import InputError, cannot_launch
from flopcast.base.notes import Notes
from flopcast.base.num import GIB
from flopcast.io.limits import MAX_ROWS
from flopcast.job.schema import MAX_GPUS, Job, Plan, PrefillSplit, Serve
from flopcast.results.result import keeping, kept_by
from flopcast.workloads.serving.deployment import Deployment, Outcome
from flopcast.workloads.serving.evidence import features
from flopcast.workloads.serving.launch import handover_refusals
from flopcast.workloads.serving.loads import REQUESTS_PER_CLIENT, Load
from flopcast.workloads.serving.memory import Memory
from flopcast.workloads.serving.pool import Pool
from flopcast.workloads.serving.replica import Degrees, degrees_of, family_of, impossible, written
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.result import DeploymentFigures, ServingPrediction
from flopcast.workloads.serving.speed import simulated_prediction

MOST_REQUESTS = MAX_ROWS  # of one replica, so that any trace that can be read can be served; it takes about a minute
HIGHEST_UTILIZATION = 0.95  # above it, an engine that does not measure its CUDA graphs tends to run out of memory
_GROWTH_FACTORS = (2, 4, 8, 16, 32, 64)  # tried on tp and pp when a replica does not fit


class Fleet(NamedTuple):
    """So many replicas of one split."""

    degrees: Degrees
    replicas: int

    @property
    def gpus(self) -> int:
        return self.replicas * self.degrees.gpus


def predict_serving(job: Job) -> ServingPrediction:
    service = Service(job, Notes())
    return forecast(service, *fleets_of(service))


def fleets_of(service: Service) -> tuple[Fleet, Fleet | None]:
    """Those that the job's plan names: its own, and any for prefill."""
    plan, gpus, notes = service.job.plan, service.job.system.gpus, service.notes
    prefill = None
    if plan.prefill is not None:
        degrees = degrees_of(plan.prefill, service.model, notes, "plan.prefill")
        prefill = Fleet(degrees, notes.default("plan.prefill.dp", plan.prefill.dp, 1))
    elif service.serve.disaggregated:
        raise InputError("serve.disaggregated: is for a search; give `run` the pool itself, as plan.prefill.tp: 4.")
    degrees, set_aside = degrees_of(plan, service.model, notes), prefill.gpus if prefill else 0
    fleet = Fleet(degrees, notes.default("plan.dp", plan.dp, max(1, ((gpus or 0) - set_aside) // degrees.gpus)))
    total = fleet.gpus + set_aside
    if (gpus and total != gpus) or total > MAX_GPUS:
        used = f"dp {fleet.replicas} x tp {degrees.tp} x pp {degrees.pp}"
        used += f" + {set_aside} for prefill" if prefill else ""
        cause = f"system.gpus is {gpus}; change one of them" if gpus else f"the limit is {MAX_GPUS:,}"
        raise InputError(f"plan: {used} is {total} GPUs, but {cause}.")
    return fleet, prefill


def deployment_of(service: Service, serve: Serve, fleet: Fleet, prefill: Fleet | None, notes: Notes) -> Deployment:
    cluster, _ = service.cluster(fleet.gpus + (prefill.gpus if prefill else 0), notes)
    if prefill is None:
        return Deployment(cluster, Pool(service.server(fleet.degrees, serve), fleet.replicas))
    if serve.batching == "static":
        raise InputError("serve.batching: separate pools batch continuously; leave it out, or drop the prefill pool.")
    if service.load.lengths.output <= 1:
        raise InputError("plan.prefill: answers of one token leave nothing to decode; use one pool.")
    decode = Pool(service.server(fleet.degrees, serve, "decode"), fleet.replicas)
    prompts = Pool(service.server(prefill.degrees, serve, "prefill"), prefill.replicas)
    return Deployment(cluster, decode, prompts)


def load_on(deployment: Deployment, load: Load, notes: Notes) -> Load:
    if load.requests is None and load.rate is None:
        full = deployment.pool.server.full_batch * deployment.pool.replicas
        load = load._replace(requests=notes.default("serve.requests", None, REQUESTS_PER_CLIENT * full, "ten batches"))
    if (load.requests or 0) > MOST_REQUESTS * min(pool.replicas for pool in deployment.pools):
        problem = f"{load.requests:,} are more than {MOST_REQUESTS:,} for each replica"
        raise InputError(f"serve.requests: {problem}; ask for fewer, or give more replicas.")
    return load


def forecast(
    service: Service,
    fleet: Fleet,
    prefill: Fleet | None = None,
    limits: Mapping[str, int] | None = None,
    outcome: Outcome | None = None,
) -> ServingPrediction:
    """A search reports its winners through this too, with the batch `limits` that it chose and their `outcome`."""
    notes, model, fleets = service.notes.copy(), service.model, [fleet, *([prefill] if prefill else [])]
    gpus = sum(each.gpus for each in fleets)
    serve = service.settings(fleet.replicas, notes, fleet.degrees, prefill and prefill.degrees, **(limits or {}))
    system = service.cluster(gpus, notes, gpus if prefill else fleet.degrees.gpus)[1]
    pools = service.pools(fleet.degrees, prefill and prefill.degrees)
    memories = [pool.memory(degrees, serve) for pool, degrees in pools]
    worst = min(range(len(fleets)), key=lambda pool: memories[pool].fit.spare_bytes)
    fit = memories[worst].fit
    for pool, degrees in pools:
        _note_split(pool, degrees, serve, notes)
    if prefill:
        decoder, prefiller = (pool.replica(degrees) for pool, degrees in pools)
        for _, reason in handover_refusals(prefiller, decoder):
            notes.warn(cannot_launch(service.engine.name, reason))
    if warning := fit.warning():
        notes.warn(warning)
    plan = Plan(**written(*fleet, model), prefill=prefill and _prefill_split(service, prefill, notes))
    job = structs.replace(service.job, system=system, serve=serve, plan=plan)
    if not fit.fits:
        misfit = ServingPrediction(
            **_figures(service, job, gpus, memories[worst], fleets[worst].degrees),
            shortfall_gib=-fit.spare_bytes / GIB,
            would_fit=_what_would_fit(*pools[worst], serve, "plan.prefill" if worst else "plan"),
            assumed=notes.assumed,
            warnings=notes.warnings,
        )
        return keeping((service.resolved_as(job), fleet, prefill), misfit)
    deployment = deployment_of(service, serve, fleet, prefill, Notes())
    load = load_on(deployment, service.load, notes)
    if not load.trace:
        job = structs.replace(job, serve=structs.replace(serve, requests=load.requests))
    figures = _figures(service, job, gpus, memories[0], fleet.degrees)
    result = simulated_prediction(figures, service, deployment, load, outcome or deployment.serve(load), notes)
    return keeping((service.resolved_as(job), fleet, prefill), result)


def _note_split(pool: Service, degrees: Degrees, serve: Serve, notes: Notes) -> None:
    layers, replica = len(pool.model.layers), pool.replica(degrees)
    if reason := pool.unlaunchable(degrees, serve):
        notes.warn(cannot_launch(pool.engine.name, reason))
    if layers % degrees.pp:
        notes.warn(f"{layers} layers do not divide by pp {degrees.pp}; the longest stage sets the pace.")
    if (copies := replica.expert_copies) > replica.redundant_experts:
        notes.assume(f"redundant experts at ep {degrees.ep}", copies, "so that every GPU has as many")


def _prefill_split(service: Service, prefill: Fleet, notes: Notes) -> PrefillSplit:
    """With its own GPU and price, where the job gives them."""
    given, pool = service.job.plan.prefill or PrefillSplit(), service.pool("prefill")
    gpu = given.gpu and pool.cluster(prefill.gpus, Notes())[1].gpu
    if (pool.job.system.usd_per_gpu_hour is None) != (service.job.system.usd_per_gpu_hour is None):
        notes.warn("A cost needs the price of each pool: give system.usd_per_gpu_hour and that of plan.prefill.")
    return PrefillSplit(**written(*prefill, service.model), gpu=gpu, usd_per_gpu_hour=given.usd_per_gpu_hour)


def _figures(service: Service, job: Job, gpus: int, memory: Memory, degrees: Degrees) -> DeploymentFigures:
    tokens, longest = service.load.lengths.prompt + service.load.lengths.output, memory.longest_context
    # An encoder keeps nothing of a request, so only the engine's batch limits it.
    batch_size = job.serve and job.serve.max_batch_size
    most_requests = memory.requests(tokens) if service.model.has_kv_cache else batch_size or 1
    return {
        "model_name": service.model_name,
        "gpu_name": service.chip.name,
        "gpus": gpus,
        "fits": memory.fit.fits,
        "weights_gib": memory.weights_bytes / GIB,
        "working_memory_gib": memory.working_bytes / GIB,
        "kv_cache_gib": max(0.0, memory.pool_bytes) / GIB if service.model.has_kv_cache else 0.0,
        "kv_cache_tokens": memory.tokens * degrees.attention_ranks,
        "kv_gib_per_request": memory.request.bytes(tokens) / GIB,
        "most_requests": most_requests * degrees.attention_ranks,
        "longest_context": int(longest) if math.isfinite(longest) else None,
        "job": job,
    }


def leaner_settings(service: Service) -> Iterator[dict[str, Any]]:
    """Changes to `serve` that leave more for the cache, the mildest first."""
    serve, bits = service.settings(1, Notes()), service.recipe.weight.bits if service.recipe.weight else 16
    usual = service.engine.defaults_on(service.chip.memory_bytes, family_of(service.chip)).gpu_memory_utilization
    if (serve.gpu_memory_utilization or 1) < (highest := max(HIGHEST_UTILIZATION, usual or 0)):
        yield {"gpu_memory_utilization": highest}
    if serve.kv_cache not in ("fp8", "int8"):
        yield {"kv_cache": "fp8"}
    smallest = "mxfp4" if service.model.has_experts else "int4"
    yield from ({"weights": name} for name, narrower in (("fp8", 8), (smallest, 4)) if narrower < bits)


def _what_would_fit(service: Service, degrees: Degrees, serve: Serve, field: str) -> list[str]:
    """Changes that are each enough, as `--set` takes them."""
    found = []
    for axis in ("tp", "pp"):
        grown = [axis]
        if axis == "tp" and service.model.has_experts:
            grown.append("ep" if degrees.ep > 1 else "expert_tp")
        for factor in _GROWTH_FACTORS:
            changes = {name: getattr(degrees, name) * factor for name in grown}
            if _would_start(service, degrees._replace(**changes)):
                more_gpus = [f"system.gpus={gpus * factor}"] if (gpus := service.job.system.gpus) else []
                found.append(" ".join([*(f"{field}.{name}={value}" for name, value in changes.items()), *more_gpus]))
                break
    for change in leaner_settings(service):
        assert service.job.serve is not None
        try:
            changed = structs.replace(service.job, serve=structs.replace(service.job.serve, **change))
            other = Service(changed, Notes()).pool(service.role)
        except InputError:
            continue  # a format that the chip lacks
        if other.fits(degrees, other.settings(1, Notes(), degrees)):
            found += [f"serve.{name}={value}" for name, value in change.items()]
    if longest := service.memory(degrees, serve).longest_context:
        found.append(f"serve.max_model_len={int(longest)}, with requests no longer than that")
    return found


def _would_start(service: Service, degrees: Degrees) -> bool:
    if impossible(degrees, service.model):
        return False
    serve = service.settings(1, Notes(), degrees)
    return service.fits(degrees, serve) and not service.unlaunchable(degrees, serve)


class ServingEvaluation:
    """From a forecast back to what it was computed from. Only one that fits has a deployment.

    The result keeps its resolved service, but neither the kernels' prices nor the simulated steps, which are large.
    """

    def __init__(self, result: ServingPrediction) -> None:
        def resolve() -> tuple[Service, Fleet, Fleet | None]:
            service = Service(result.job, Notes())
            return service, *fleets_of(service)

        self.service, self.fleet, self.prefill = kept_by(result, resolve)
        self._result, self.software = result, self.service.engine.name

    @cached_property
    def deployment(self) -> Deployment:
        return deployment_of(self.service, self.service.serve, self.fleet, self.prefill, Notes())

    @cached_property
    def outcome(self) -> Outcome:
        return self.deployment.serve(load_on(self.deployment, self.service.load, Notes()))

    @property
    def features(self) -> list[str]:
        return features(self.service, self.deployment)

    @property
    def speed_error(self) -> float:
        """The share by which the result's range lies above its TPOT. Answers of one token have none."""
        tpot_s, range_s = self._result.tpot_s, self._result.tpot_range_s
        return range_s[1] / tpot_s - 1 if tpot_s and range_s else 0.0
