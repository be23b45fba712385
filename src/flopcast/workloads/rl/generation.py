"""The engine's side of a step: the serving workload's simulation of the replica that draws the longest response."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import GIB, Array, divisors
from flopcast.graph.adapters import Adapters
from flopcast.job.schema import Plan, Serve
from flopcast.workloads.rl.resolve import Loop
from flopcast.workloads.serving.kv_cache import prefix_tree
from flopcast.workloads.serving.memory import Memory
from flopcast.workloads.serving.pool import simulated
from flopcast.workloads.serving.replica import Degrees, impossible
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.scheduler import Requests

# The most rollouts of one replica that are simulated. Further ones only keep it full for longer, which is extrapolated.
MOST_SIMULATED = 4096
TAIL_FROM = 0.9  # the tail starts when this share of the rollouts has ended
# The fields of `serve` that `rl` sets, by their names there.
SETTINGS = {
    "generation_weights": "weights",
    "generation_kv_cache": "kv_cache",
    "generation_cuda_graphs": "cuda_graphs",
    "max_batch_size": "max_batch_size",
    "gpu_memory_utilization": "gpu_memory_utilization",
}


class Rollouts(NamedTuple):
    """When they end on the slowest replica, and when each replica is done. Both ascend."""

    ends_s: Array
    replicas_s: Array
    preemptions: int
    engine_steps: float
    busy_share: float  # of the time, that in which the replica has a rollout that is not waiting for a tool

    @property
    def time_s(self) -> float:
        return float(self.ends_s[-1])

    @property
    def tail_s(self) -> float:
        return self.time_s - float(np.quantile(self.ends_s, TAIL_FROM, method="lower"))


class Generation(NamedTuple):
    degrees: Degrees
    replicas: int
    serve: Serve
    memory: Memory
    rollouts: Rollouts | None  # None if a replica does not fit


class Generator:
    """The engine of one RL job. It remembers its simulations, which many arrangements share."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.notes, rl = loop, Notes(), loop.rl
        precision = loop.train.precision or loop.cluster.chip.half_unit
        usual: dict[str, Any] = {"weights": precision, "max_batch_size": loop.framework.max_batch_size}
        given = {name: value for field, name in SETTINGS.items() if (value := getattr(rl, field)) is not None}
        serve = Serve(
            input_len=loop.given_tokens,
            output_len=loop.responses.mean,
            concurrency="max",
            max_model_len=loop.longest_tokens,
            **usual | given,
        )
        job = structs.replace(loop.job, rl=None, train=None, serve=serve, plan=Plan(), software=rl.engine)
        try:
            self.service = Service(job, self.notes)
        except InputError as error:
            raise InputError(in_rl_words(str(error))) from None
        if loop.serves_adapters:
            modules, only_attention = frozenset(loop.train.lora_modules or ()), loop.train.lora_targets == "attention"
            adapters = Adapters(only_attention=only_attention, modules=modules, stacked_experts="skipped")
            self.service = self.service.with_adapters(adapters, loop.train.lora_rank or 0)
        self._rollouts: dict[tuple[object, ...], Rollouts] = {}

    @cached_property
    def asleep_bytes(self) -> float:
        """What a sleeping engine keeps: its CUDA context, its graphs and its communication buffers."""
        rules = self.service.engine.memory
        return self.loop.cluster.chip.overhead(GIB * (rules.fixed_gib + rules.unprofiled_gib + rules.multi_gpu_gib))

    def options(self, gpus: int, utilization: float, *, is_strict: bool) -> list[Generation]:
        """Each split of the GPUs into replicas that fits, or else the one that comes closest.

        A replica spans at most an NVLink domain, or twice the GPUs of the smallest one that fits.
        """
        found: list[Generation] = []
        for degrees in self._splits(gpus, is_strict=is_strict):
            least = next((option.degrees.tp for option in found if option.rollouts), gpus)
            if degrees.tp > max(self.loop.cluster.domain, 2 * least):
                break
            serve = self.service.settings(1, Notes(), degrees, gpu_memory_utilization=utilization)  # type: ignore[arg-type]
            memory, replicas = self.service.memory(degrees, serve), gpus // degrees.tp
            rollouts = self._simulated(degrees, replicas, serve) if memory.fit.fits else None
            found.append(Generation(degrees, replicas, serve, memory, rollouts))
        return [option for option in found if option.rollouts] or found[-1:]

    def _splits(self, gpus: int, *, is_strict: bool) -> list[Degrees]:
        """Smallest first. Unless it is strict, a split that the engine could not launch is priced all the same."""
        rl, service = self.loop.rl, self.service
        if gpus % (unit := rl.generation_tp or rl.generation_ep or 1):
            field = "generation_tp" if rl.generation_tp else "generation_ep"
            raise InputError(f"rl.{field}: {gpus} generating GPUs are not a multiple of {unit}; choose a divisor.")
        sizes = [rl.generation_tp] if rl.generation_tp else [tp for tp in divisors(gpus) if tp % unit == 0]
        splits = [degrees for tp in sizes for degrees in self._degrees(tp)]
        if not (possible := [degrees for degrees in splits if not impossible(degrees, service.model)]):
            raise InputError(f"rl.generation_{impossible(splits[0], service.model)}.")
        launchable = [degrees for degrees in possible if not service.unlaunchable(degrees)]
        if is_strict and not launchable:
            raise InputError(f"rl.generation_tp: {rl.engine} cannot launch it: {service.unlaunchable(possible[0])}.")
        return launchable or possible

    def _degrees(self, tp: int) -> Iterator[Degrees]:
        """Experts are split by tp, unless the job spreads them. With no tp given, attention DP is tried as well."""
        rl, has_experts = self.loop.rl, self.service.model.has_experts
        is_open = has_experts and tp > 1 and (rl.generation_tp, rl.generation_attention_dp) == (None, None)
        for attention_dp in (False, True) if is_open else (bool(rl.generation_attention_dp),):
            ep = rl.generation_ep or (tp if attention_dp else 1)
            yield Degrees(tp, 1, ep, max(1, tp // ep) if has_experts else 1, attention_dp and tp > 1)

    def _simulated(self, degrees: Degrees, replicas: int, serve: Serve) -> Rollouts:
        """Off-policy, the rollouts of `lag` steps are under way together."""
        key = degrees, replicas, serve.gpu_memory_utilization
        if key not in self._rollouts:
            total = self.loop.generated * max(1, self.loop.lag)
            count, most = -(-total // replicas), MOST_SIMULATED // min(8, self.loop.rl.turns or 1)
            rollouts = self._run(degrees, serve, min(count, most), replicas, min(replicas, total))
            if count > most:
                half = self._run(degrees, serve, most // 2, replicas, replicas)
                times = (count - most) / (most - most // 2)
                more_s = times * (rollouts.time_s - half.time_s)
                rollouts = rollouts._replace(
                    ends_s=rollouts.ends_s + more_s * np.arange(1, most + 1) / most,
                    replicas_s=rollouts.replicas_s + more_s,
                    engine_steps=rollouts.engine_steps + times * (rollouts.engine_steps - half.engine_steps),
                )
            self._rollouts[key] = rollouts
        return self._rollouts[key]

    def _run(self, degrees: Degrees, serve: Serve, count: int, replicas: int, used: int) -> Rollouts:
        responses, server = self.loop.responses, self.service.server(degrees, serve)
        lengths = np.append(responses.quantiles(count)[:-1], responses.longest).astype(int)
        order = np.random.RandomState(0).permutation(count - 1)
        order = np.insert(order, len(order) // 2, count - 1)  # the longest waits in the middle of any queue
        run = simulated(self._requests(lengths[order]), server.policy, server.timer)
        ends_s = np.sort(run.end_s[-count:])
        # Each other replica ends with its own longest response, and is taken to run at this one's pace.
        own_longest = responses.longest_of_each(count, used)
        replicas_s = np.interp(own_longest, np.append(0, lengths), np.append(0, ends_s))
        replicas_s = np.concatenate((np.zeros(replicas - used), replicas_s[:-1], ends_s[-1:]))
        busy_share = float(run.steps.repeats @ run.steps.each_s / ends_s[-1])
        return Rollouts(ends_s, replicas_s, run.preemptions, float(run.steps.repeats.sum()), busy_share)

    def _requests(self, lengths: Array) -> Requests:
        """Turn by turn. A first turn shares its prompt with its group, and a later one continues the turn before it."""
        rl, count, turns = self.loop.rl, len(lengths), self.loop.rl.turns or 1
        turn, request = np.arange(turns)[:, None], np.arange(turns * count)
        generated_before = np.maximum(lengths, turns) * np.arange(turns + 1)[:, None] // turns
        prompts = (rl.prompt_len + turn * (rl.tool_len or 0) + generated_before[:-1]).ravel()
        outputs = np.diff(generated_before, axis=0).ravel()
        leaders = np.where(request % (group := rl.group_size or 1), request - request % group, -1)
        is_first = request < count
        sources = np.where(is_first, leaders, request - count)
        shared = np.where(is_first, rl.prompt_len, prompts - (rl.tool_len or 0))
        return Requests(
            prompts,
            outputs,
            sent_s=np.zeros(count),
            delay_s=np.zeros(len(request)),
            prefixes=prefix_tree(sources, shared, prompts, outputs),
            next_turns=np.where(request + count < len(request), request + count, -1),
            pause_s=np.where(is_first, 0.0, rl.tool_time_s or 0.0),
        )


def in_rl_words(message: str) -> str:
    """A message about the engine's job, with the fields that an RL job has."""
    for field, name in SETTINGS.items():
        message = message.replace(f"serve.{name}", f"rl.{field}")
    return f"rl.engine:{message.removeprefix('software:')}" if message.startswith("software:") else message
