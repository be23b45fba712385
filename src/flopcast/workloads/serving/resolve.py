"""From a serving job as written to its replicas, with every default on the record."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

from msgspec import structs, to_builtins

from flopcast.base.bundled import bundled
from flopcast.base.errors import InputError, cannot_launch, unknown
from flopcast.base.notes import Notes
from flopcast.base.num import GIB
from flopcast.cost.device import Device
from flopcast.cost.pricing import Runtime
from flopcast.cost.support import runnable
from flopcast.graph.adapters import Adapters, adapted
from flopcast.hardware.cluster import Cluster, load_cluster
from flopcast.job.calibration import in_effect, load_calibration
from flopcast.job.schema import Job, Plan, Serve, System
from flopcast.models.media import fed
from flopcast.models.sources import load_model
from flopcast.precision.recipe import GemmKind, Recipe
from flopcast.software.engine import ENGINES, Engine, ExpertKernels
from flopcast.software.library import load_library
from flopcast.workloads.serving import defaults
from flopcast.workloads.serving.formats import resolve_formats
from flopcast.workloads.serving.kv_cache import Caching
from flopcast.workloads.serving.launch import export_refusals, job_refusals, plan_refusals
from flopcast.workloads.serving.load_fields import resolved_load
from flopcast.workloads.serving.memory import Memory, memory_of
from flopcast.workloads.serving.pool import Server
from flopcast.workloads.serving.replica import Degrees, Draft, Replica, Role
from flopcast.workloads.serving.scheduler import Policy
from flopcast.workloads.serving.steps import StepTimer

DOUBTFUL_LIMITS_S = {"max_ttft_s": 100.0, "max_tpot_s": 5.0}  # more likely meant as milliseconds
MOST_CHUNKS = 2048
HOST_LINK_EFFICIENCY = 0.8  # a judgement: what large copies from pinned memory reach of PCIe's rate
EXPERT_SKEW = 1.0  # a judgement: the measured runs fit about equally well from 1 to 2


class Service:
    """A serving job, resolved up to its plan and its batch limits."""

    def __init__(self, job: Job, notes: Notes) -> None:
        assert job.model is not None and job.serve is not None
        self.notes, loaded = notes, load_model(job.model, notes)
        self.model_name, self.model = loaded.name, loaded.build()
        self._model_type, self.checkpoint = loaded.model_type, loaded.checkpoint
        if self.model.has_target or loaded.spec.main.conditioning:
            kind = "an encoder-decoder for text" if self.model.has_target else "a diffusion transformer"
            raise InputError(f"model: {loaded.name} is {kind}, which is covered only in training; choose another.")
        self.calibration = load_calibration(job.calibration)
        with in_effect(self.calibration, notes):
            self.chip = load_cluster(job.system, 1, Notes())[0].chip
            self.engine, software = ENGINES.resolve(notes.default("software", job.software, "vllm"))
            library = load_library(self.engine.library)
        _check_traits(self.engine)
        with_media, serve = fed(self.model, job.serve, "serve", notes)
        self.model, (serve, self.load) = with_media.model, resolved_load(serve, with_media, notes)
        self._check_limits(serve)

        def on_chip(recipe: Recipe, notes: Notes) -> Recipe:
            return runnable(recipe, self.chip, library, "serve.weights", notes, training=False)

        self.model, self._recipes, self.recipe, serve = resolve_formats(
            loaded, self.model, serve, self.chip.half_unit, on_chip, notes
        )
        half_unit = self.chip.half_unit if self.recipe.weight else self.recipe.unit
        self._runtime = Runtime(device=Device(self.chip, repeats=math.inf), library=library, half_unit=half_unit)
        self.serve = self._with_defaults(serve, half_unit)
        resolved = {
            "model": loaded.resolved,
            "software": software,
            "calibration": to_builtins(self.calibration),
        }
        self.job = structs.replace(job, **resolved)
        self._keeps_memory_margin = False
        self.role: Role = "both"
        self._on_prefill_gpus = self._with_prefill_gpu(job)
        self._replicas: dict[tuple[Degrees, Role], Replica] = {}
        self._memories: dict[tuple[object, ...], Memory] = {}
        self._timers: dict[tuple[Degrees, Role], StepTimer] = {}
        self._servers: dict[tuple[Degrees, Policy, Role, str], Server] = {}
        for refusal in job_refusals(self.replica(Degrees()), self.settings(1, Notes())):
            notes.warn(cannot_launch(self.engine.name, refusal.reason))

    def with_adapters(self, adapters: Adapters, rank: int) -> "Service":
        """An engine that applies LoRA adapters in every step, beside the weights that they adapt."""
        other, blocks = copy.copy(self), tuple(adapted(block, adapters) for block in self.model.blocks)
        other.model = structs.replace(self.model, blocks=blocks, sizes={**self.model.sizes, "lora": rank})
        other._replicas, other._memories, other._timers, other._servers = {}, {}, {}, {}
        return other

    def pool(self, role: Role) -> "Service":
        """The job as one of two separate pools sees it, on that pool's GPUs. The kernels' prices are shared."""
        if role == self.role:
            return self
        other = copy.copy(self)
        other.role, split = role, self.job.plan.prefill
        if role == "prefill" and (own := self._on_prefill_gpus):
            other.chip, other.recipe, other._recipes, other._runtime = own.chip, own.recipe, own._recipes, own._runtime
            other.job = structs.replace(self.job, system=own.job.system)
        if role == "prefill" and split and split.usd_per_gpu_hour is not None:
            priced = structs.replace(other.job.system, usd_per_gpu_hour=split.usd_per_gpu_hour)
            other.job = structs.replace(other.job, system=priced)
        return other

    def usd_per_hour(self, gpus: int, prefill_gpus: int = 0) -> float | None:
        """For so many GPUs in the plan's own pool and in any for prefill. None unless each has a price."""
        price, prefill_price = (each.job.system.usd_per_gpu_hour for each in (self, self.pool("prefill")))
        return None if price is None or prefill_price is None else price * gpus + prefill_price * prefill_gpus

    def _with_prefill_gpu(self, job: Job) -> "Service | None":
        if not (job.plan.prefill and job.plan.prefill.gpu):
            return None
        shared = {name: getattr(job.system, name) for name in ("headroom_gib", "pue", "latency_ratio")}
        system = System(gpu=job.plan.prefill.gpu, scale_out=self.cluster(1, Notes())[1].scale_out, **shared)
        try:
            other = Service(structs.replace(job, system=system, serve=self.serve, plan=Plan()), notes := Notes())
        except InputError as error:
            raise InputError(str(error).replace("system.gpu", "plan.prefill.gpu")) from None
        for warning in notes.warnings:
            self.notes.warn(warning)
        return other

    def with_clients(self, clients: int, requests: int) -> "Service":
        """The same requests in a closed loop. The kernels' prices are shared."""
        other = copy.copy(self)
        other.serve = structs.replace(self.serve, concurrency=clients, requests=requests, rate=None)
        other.load = self.load._replace(clients=clients, requests=requests, rate=None)
        other._servers = {}
        return other

    def resolved_as(self, job: Job) -> "Service":
        """For a result to keep: with the limits that were filled in, and without the price tables, which are large."""
        assert job.serve is not None
        other = copy.copy(self)
        other.job, other.serve, other._keeps_memory_margin = job, job.serve, False
        other._replicas, other._memories, other._timers, other._servers = {}, {}, {}, {}
        return other

    def with_memory_margin(self) -> "Service":
        """For a search: what barely fits does not count, unless the job states its own headroom."""
        other = copy.copy(self)
        other._keeps_memory_margin = self.job.system.headroom_gib is None
        return other

    def cluster(self, gpus: int, notes: Notes, group_gpus: int | None = None) -> tuple[Cluster, System]:
        with in_effect(self.calibration, Notes()):
            return load_cluster(self.job.system, gpus, notes, group_gpus=group_gpus)

    def settings(
        self, replicas: int, notes: Notes, degrees: Degrees | None = None, prefill: Degrees | None = None, **chosen: int
    ) -> Serve:
        """With the engine's limits filled in, for this split and any of a prefill pool.

        Without a split, the context is the least that the load needs, so that `fits` may be asked of any split.
        """
        splits = self.pools(degrees or Degrees(), prefill)
        own, *_ = pools = [service.replica(split) for service, split in splits]
        serve, clients = structs.replace(self.serve, **chosen), -(-(self.load.clients or 0) // replicas)
        size = serve.max_batch_size or defaults.batch_size(own, clients, serve.max_batch_tokens)
        tokens = defaults.batch_tokens(pools[-1])  # the pool that runs the prompts
        tokens = tokens if self.engine.scheduling.prompts_first else max(tokens, size)
        serve = _filled(serve, {"max_batch_tokens": tokens}, notes)
        sized = structs.replace(serve, max_batch_size=size)
        if degrees and serve.max_batch_size is None:
            memories = [service.memory(split, sized) for service, split in splits]
            size = min(map(partial(defaults.with_state_blocks, size), pools, memories))
        poll_steps = self.engine.defaults_on(self.chip.memory_bytes, own.family).poll_steps
        fractions = [service.utilization(split, sized) for service, split in splits]
        dispatches = ["all-gather" if pool.gathers_tokens else "all-to-all" for pool in pools if pool.dispatches]
        serve = _filled(serve, {"max_batch_size": size}, notes)
        serve = _filled_if_alike(serve, "gpu_memory_utilization", fractions, notes)
        serve = _filled_if_alike(_filled(serve, {"poll_steps": poll_steps}, notes), "moe_dispatch", dispatches, notes)
        if serve.max_model_len is None:
            context, why = self._usual_context(splits if degrees else [], serve)
            serve = structs.replace(serve, max_model_len=notes.default("serve.max_model_len", None, context, why))
        return serve

    def pools(self, degrees: Degrees, prefill: Degrees | None) -> list[tuple["Service", Degrees]]:
        """The plan's own pool, and then any for prefill."""
        return [(self.pool("decode"), degrees), (self.pool("prefill"), prefill)] if prefill else [(self, degrees)]

    def _usual_context(self, splits: list[tuple["Service", Degrees]], serve: Serve) -> tuple[int, str]:
        """The model's if it fits, and otherwise the longest that does. It never falls below the longest request."""
        needed, limit, rules = self.load.longest[1], self.model.max_seq_len, self.engine.memory
        if not splits or not limit or limit <= needed:
            return needed, "the model's" if limit == needed else "the longest request"
        most = min(limit, rules.request_table_tokens // (serve.max_batch_size or 1) or limit)
        longest = 0.0
        for context in (most, min(most, rules.short_context)):  # a short one may leave a larger cache
            memories = (pool.memory(split, structs.replace(serve, max_model_len=context)) for pool, split in splits)
            longest = max(longest, min(context, *map(defaults.longest_safe_context, memories)))
        if longest == limit:
            return limit, "the model's"
        return (int(longest), "the longest that fits") if longest > needed else (needed, "the longest request")

    def utilization(self, degrees: Degrees, serve: Serve) -> float:
        """The job's `gpu_memory_utilization`, or else this pool's own default."""
        return serve.gpu_memory_utilization or defaults.utilization(self.replica(degrees), serve)

    def memory(self, degrees: Degrees, serve: Serve) -> Memory:
        limits = serve.max_batch_tokens, serve.max_batch_size, serve.gpu_memory_utilization, serve.max_model_len
        if (key := (degrees, self.role, limits)) not in self._memories:
            serve = structs.replace(serve, gpu_memory_utilization=self.utilization(degrees, serve))
            self._memories[key] = memory_of(self.replica(degrees), serve, (self.job.system.headroom_gib or 0) * GIB)
        return self._memories[key]

    def fits(self, degrees: Degrees, serve: Serve) -> bool:
        fit = self.memory(degrees, serve).fit
        return fit.fits and not (self._keeps_memory_margin and fit.is_tight)

    def unlaunchable(self, degrees: Degrees, serve: Serve | None = None) -> str | None:
        """Why the engine would not start this split with these settings, or else with the default ones."""
        serve = serve or self.settings(1, Notes(), degrees)
        refusals = plan_refusals(self.replica(degrees), serve, self.memory(degrees, serve))
        return next((refusal.reason for refusal in refusals), None)

    def export_warnings(self) -> list[str]:
        """Why none of a search's plans can be exported, for an engine whose commands are written."""
        replica, serve = self.replica(Degrees()), self.settings(1, Notes())
        refusals = *job_refusals(replica, serve), *(export_refusals(replica, serve) if self.engine.launch.tool else ())
        return [f"These plans cannot be exported for {self.engine.name} ({field}): {why}." for field, why in refusals]

    def server(self, degrees: Degrees, serve: Serve, role: Role = "both") -> Server:
        own, rules = self.pool(role), self.engine.scheduling
        replica, memory = own.replica(degrees), own.memory(degrees, serve)
        if not (timer := self._timers.get((degrees, role))):
            timer = self._timers[degrees, role] = StepTimer(replica, own.replica(degrees.outside_experts))
        tokens, static, width = serve.max_batch_tokens or 1, serve.batching == "static", 1 + replica.draft.tokens
        if self.load.lengths.prompt > MOST_CHUNKS * tokens:
            problem = f"{tokens} would cut a prompt into more than {MOST_CHUNKS:,} steps"
            raise InputError(f"serve.max_batch_tokens: {problem}; raise it.")
        size = int(min(serve.max_batch_size or 1, max(1, memory.state_requests))) * degrees.attention_ranks
        if not rules.prompts_first:  # decodes share the budget
            size = min(size, max(1, tokens // width) * degrees.micro_batches)
        decodes = min(size, self.load.clients or size) / degrees.micro_batches
        policy = Policy(
            batch_tokens=math.inf if static else tokens,
            batch_size=size,
            pool_bytes=memory.paged_bytes * degrees.attention_ranks,
            request=memory.paged_request,
            degrees=degrees,
            draft=replica.draft,
            static=static,
            chunked_prefill=(rules.chunked_prefill and self.model.has_kv_cache)
            or self.load.longest[0] + decodes * width > tokens,
            prompts_first=rules.prompts_first,
            reserves_output=rules.reserves_output or static or role == "decode",
            async_scheduling=rules.async_scheduling and not (degrees.pp > 1 and self.engine.launch.plain_pipelines),
            hold_steps=rules.hold_steps if degrees.attention_dp and role == "both" else 0,
            poll_steps=serve.poll_steps or 1,
            prefix_hit_rate=serve.prefix_hit_rate or 0.0,
            prefilled=role == "decode",
            caching=None if serve.prefix_caching is False else _caching(replica, memory, serve.kv_offload_gb or 0.0),
        )
        load, routing = self.load, serve.routing or self.load.usual_routing
        server = Server(
            replica=replica, timer=timer, memory=memory, policy=policy, role=role, load=load, routing=routing
        )
        return self._servers.setdefault((degrees, policy, role, routing), server)  # which remembers its highest rate

    def replica(self, degrees: Degrees) -> Replica:
        if (key := (degrees, self.role)) not in self._replicas:
            serve, (cluster, system) = self.serve, self.cluster(degrees.gpus, Notes())
            draft = Draft(serve.draft_tokens or 0, serve.draft_acceptance or 0.0, serve.draft_layers or 0)
            self._replicas[key] = Replica(
                model=self.model,
                model_type=self._model_type,
                cluster=cluster,
                runtime=self._runtime,
                engine=self.engine,
                degrees=degrees,
                recipe=self.recipe,
                recipes=self._recipes,
                kv_width=1.0 if serve.kv_cache in ("fp8", "int8") else 2.0,
                expert_skew=serve.expert_skew or 0.0,
                draft=draft if draft.tokens else Draft(),
                role=self.role,
                redundant_experts=serve.redundant_experts or 0,
                moe_dispatch=serve.moe_dispatch,
                cuda_graphs=bool(serve.cuda_graphs),
                is_static=serve.batching == "static",
                prefill_tokens=max(1.0, self.load.lengths.prompt * (1 - self.load.best_hit_rate)),
                scale_out=system.scale_out or "infiniband",
            )
        return self._replicas[key]

    def _check_limits(self, serve: Serve) -> None:
        for name, doubtful_s in DOUBTFUL_LIMITS_S.items():
            if (limit_s := getattr(serve, name) or 0) >= doubtful_s:
                self.notes.warn(f"serve.{name} is {limit_s:g} seconds. For milliseconds, write {limit_s:g}ms.")

    def _with_defaults(self, serve: Serve, half_unit: str) -> Serve:
        usual: dict[str, Any] = {"batching": "continuous", "kv_cache": half_unit}
        usual["cuda_graphs"] = self.engine.kernels.cuda_graphs
        if serve.batching == "static" and self.engine.kernels.static_gqa_groups:
            self.notes.assume(
                "decode attention", "as in TensorRT-LLM 0.9, whose runtime for static batches is deprecated"
            )
        if self.model.has_experts:
            usual["expert_skew"] = EXPERT_SKEW
        if serve.draft_tokens and not self.model.generates:
            raise InputError("serve.draft_tokens: the model gives embeddings or scores, and no tokens; leave it out.")
        if serve.draft_tokens:
            if serve.draft_acceptance is None:
                raise InputError("serve.draft_acceptance: missing; give the chance that a drafted token is accepted.")
            usual["draft_layers"] = 1
        if serve.prefix_hit_rate:
            self.notes.assume("cached prefixes", "save their prefill, but no memory")
        return _filled(serve, usual, self.notes)


def _caching(replica: Replica, memory: Memory, offload_gb: float) -> Caching:
    """A host tier that gets only evicted blocks has the hits of a larger one that gets a copy of all."""
    rules, degrees, chip = replica.engine.scheduling, replica.degrees, replica.cluster.chip
    gpu_bytes = offload_gb * 1e9 / degrees.gpus + (memory.paged_bytes if offload_gb and rules.offloads_evicted else 0.0)
    is_latent = "latent attention" in replica.model.traits  # which its matmuls limit as much as its reads
    return Caching(
        block_tokens=rules.block_tokens,
        evicts_leaves=rules.evicts_leaves,
        host_bytes=gpu_bytes * degrees.attention_ranks,
        host_link_bytes_s=HOST_LINK_EFFICIENCY * chip.host_link_bytes_s,
        l2_time_ratio=1.0 if is_latent else min(1.0, chip.memory_bytes_s / chip.l2_bytes_s),
    )


def _check_traits(engine: Engine) -> None:
    """A factor for a trait that `Replica.traits` never has would silently do nothing."""
    architectures = bundled("hardware/architectures.toml")
    families = dict.fromkeys(name.partition("-")[0] for name in architectures)
    caches = (f"{family}-{cache}-cache" for family in families for cache in ("half", "fp8"))
    experts = (f"{name}-experts" for name in get_args(ExpertKernels))
    known = [*(families | architectures), *get_args(GemmKind), *caches, *experts]
    known += ["attention-dp", "eager", "grace"]
    if strays := [trait for trait in engine.on if trait not in known]:
        raise unknown("software.on", "trait", strays[0], known)


def _filled_if_alike(serve: Serve, name: str, values: Sequence[object], notes: Notes) -> Serve:
    """`values` are the defaults of the decode pool and of any prefill pool. If they differ, the field stays out."""
    if len(set(values)) > 1:
        notes.assume(f"serve.{name}", f"{values[0]} for decode and {values[1]} for prefill")
    return _filled(serve, {name: values[0]}, notes) if len(set(values)) == 1 else serve


def _filled(serve: Serve, usual: dict[str, Any], notes: Notes) -> Serve:
    filled = {name: notes.default(f"serve.{name}", getattr(serve, name), each) for name, each in usual.items()}
    return structs.replace(serve, **filled)
