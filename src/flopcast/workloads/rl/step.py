"""One RL step of one arrangement: its phases in turn or side by side, and the memory that each needs.

    on-policy   step = weight_sync + generation + rewards + log_probs + reference + values + critic_update + update
    off-policy  step = weight_sync + max(generation, the rest)

Off-policy, `generation` is the time for the rollouts of `lag` steps together, over `lag`.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from flopcast.base.num import Array
from flopcast.cost.collectives import collective_s
from flopcast.cost.fit import Fit
from flopcast.cost.groups import group_of
from flopcast.workloads.rl.generation import Generation, Generator, Rollouts
from flopcast.workloads.rl.trainer import Layouts, Trainer
from flopcast.workloads.training.fit import HOST_SHARE
from flopcast.workloads.training.ranks import group_along
from flopcast.workloads.training.workload import WEIGHT_BYTES

USUAL_UTILIZATION = 0.8  # the rest is for the weight sync's buffers, as in the tuned recipes of verl and NeMo-RL
LEAST_UTILIZATION, MOST_UTILIZATION = 0.05, 0.9
TRAINING_PHASES = ("log_probs", "reference", "values", "critic_update", "update")


class Training(NamedTuple):
    """A trainer's layouts, and how it shares its GPUs. Arrays have an entry for each layout."""

    trainer: Trainer
    layouts: Layouts
    generator: Generator
    colocated: bool
    offloads: bool

    @property
    def passes_s(self) -> dict[str, Array]:
        """A pass waits for the GPU, or for the host to gather its adapters. The reference runs without them."""
        loop, policy, critic = self.trainer.loop, self.layouts.policy, self.layouts.critic
        zeros, framework = np.zeros_like(policy.forward_s), loop.framework

        def pass_s(gpu_s: Array, adapter_units: Array) -> Array:
            return np.maximum(framework.trainer_ratio * gpu_s, self.trainer.adapter_unit_s * adapter_units)

        host_s = loop.updates * framework.update_s
        return {
            "log_probs": pass_s(policy.forward_s, policy.forward_units) if loop.rl.log_probs else zeros,
            "reference": pass_s(policy.forward_s, zeros) if loop.rl.reference else zeros,
            "values": pass_s(critic.forward_s, critic.forward_units) if critic else zeros,
            "critic_update": pass_s(critic.updates_s, critic.updates_units) + host_s if critic else zeros,
            "update": pass_s(policy.updates_s, policy.updates_units) + host_s,
        }

    @property
    def passes_total_s(self) -> float:
        """Of one layout."""
        return sum(float(time_s[0]) for time_s in self.passes_s.values())

    @property
    def moves_s(self) -> dict[str, Array]:
        """A phase brings what it needs from the host, and sends it back. The reference always lives there."""
        rl, policy, critic = self.trainer.loop.rl, self.layouts.policy, self.layouts.critic
        moved = {"reference": self.reference_bytes}
        if self.offloads:
            moved["weight_sync"] = 2 * policy.weights_bytes
            moved["update"] = 2 * (policy.weights_bytes + policy.optimizer_bytes)
            if rl.log_probs:
                moved["log_probs"] = 2 * policy.weights_bytes
            if critic:
                moved["values"] = 2 * critic.weights_bytes
                moved["critic_update"] = 2 * (critic.weights_bytes + critic.optimizer_bytes)
        return {phase: size / self.trainer.host_bytes_s for phase, size in moved.items()}

    @property
    def reference_bytes(self) -> Array:
        """Under LoRA the reference is the policy without its adapters."""
        loop, copy_bytes = self.trainer.loop, self.layouts.policy.copy_bytes
        return copy_bytes if loop.rl.reference and not loop.train.lora_rank else np.zeros_like(copy_bytes)

    @property
    def resting_bytes(self) -> Array:
        """What stays on the GPU while the engine generates."""
        resting = np.sum([model.resting_bytes for model in self.layouts.models], axis=0)
        return np.asarray(np.zeros_like(resting) if self.offloads else resting)

    @property
    def engine_bytes(self) -> float:
        """What the engine keeps on the trainer's GPUs between generations."""
        loop, asleep_bytes = self.trainer.loop, self.generator.asleep_bytes
        if not self.colocated:
            return 0.0
        awake_bytes = (loop.rl.gpu_memory_utilization or 0) * loop.cluster.chip.process_memory_bytes
        return asleep_bytes if loop.rl.engine_sleeps else max(asleep_bytes, awake_bytes)

    @property
    def peak_bytes(self) -> Array:
        """In an update: one model at work, beside any other at rest and the engine."""
        beyond_rest = [
            model.peak_bytes - (0 if self.offloads else model.resting_bytes) for model in self.layouts.models
        ]
        return np.asarray(np.max(beyond_rest, axis=0) + self.resting_bytes + self.engine_bytes)

    @property
    def host_bytes(self) -> Array:
        """Of one node."""
        cluster, models = self.trainer.work.machine.cluster, self.layouts.models
        offloaded = sum(model.weights_bytes + model.optimizer_bytes for model in models) if self.offloads else 0.0
        on_each_gpu = (self.reference_bytes + offloaded) * min(cluster.gpus, cluster.gpus_per_node)
        return np.asarray(on_each_gpu + sum(model.host_bytes for model in models))

    @property
    def engine_share(self) -> Array:
        """The most of each GPU that a colocated engine can be given."""
        room_bytes = self.trainer.capacity_bytes - self.resting_bytes - self.generator.asleep_bytes
        return np.asarray(room_bytes / self.trainer.loop.cluster.chip.process_memory_bytes)

    def fits(self, *, with_margin: bool = False) -> Array:
        trainer = self.trainer
        keeps_margin = with_margin and trainer.loop.job.system.headroom_gib is None
        error, host_share = (trainer.memory_error, HOST_SHARE) if keeps_margin else (0, 0)
        fits = self.peak_bytes * (1 + error) <= trainer.capacity_bytes
        fits &= self.host_bytes * (1 + host_share) <= trainer.work.machine.cluster.host_memory_bytes
        if self.colocated:
            fits &= self.engine_share >= (trainer.loop.rl.gpu_memory_utilization or LEAST_UTILIZATION)
        return fits

    def best(self) -> "Training":
        """The fastest layout that keeps the memory margin, or else the leanest, with its pipeline simulated."""
        time_s = sum((*self.passes_s.values(), *self.moves_s.values())) * self.trainer.handicap
        if (is_safe := self.fits(with_margin=True)).any():
            row = np.where(is_safe, time_s, np.inf).argmin()
        else:
            row = np.lexsort((time_s, self.peak_bytes, ~self.fits()))[0]
        return self._replace(layouts=self.trainer.simulated(int(row)))

    @property
    def utilizations(self) -> list[float]:
        """For the engine beside one layout: the usual share, and a higher one for weights that do not fit in that."""
        if given := self.trainer.loop.rl.gpu_memory_utilization:
            return [given]
        room = max(LEAST_UTILIZATION, math.floor(100 * self.engine_share[0]) / 100) if self.colocated else 1.0
        return sorted({min(room, USUAL_UTILIZATION), min(room, MOST_UTILIZATION)})


class Arrangement(Struct, frozen=True, eq=False, dict=True):
    training: Training  # with one layout
    generation: Generation

    @property
    def generation_gpus(self) -> int:
        return self.generation.replicas * self.generation.degrees.gpus

    @cached_property
    def rollouts(self) -> Rollouts | None:
        """The simulation, at the pace of one RL step under the framework."""
        loop, rollouts, pace = self.training.trainer.loop, self.generation.rollouts, 1.0
        if rollouts is None:
            return None
        if self.generation.degrees.gpus > loop.cluster.gpus_per_node:
            pace += rollouts.engine_steps * loop.framework.multi_node_step_s / rollouts.time_s
        pace /= max(1, loop.lag)
        return rollouts._replace(ends_s=rollouts.ends_s * pace, replicas_s=rollouts.replicas_s * pace)

    @cached_property
    def switching_s(self) -> dict[str, float]:
        """The part of each phase that only hands the GPUs over: offloading, and the engine's sleep."""
        training, loop = self.training, self.training.trainer.loop
        times_s = {phase: float(time_s[0]) for phase, time_s in training.moves_s.items()}
        if training.colocated and loop.rl.engine_sleeps:
            # If only adapters are synced, the engine parks its own weights on the host.
            parked_bytes = self.generation.memory.weights_bytes if loop.serves_adapters else 0.0
            times_s["generation"] = loop.framework.switch_s + 2 * parked_bytes / training.trainer.host_bytes_s
        return times_s

    @cached_property
    def phases_s(self) -> dict[str, float]:
        """In the order in which they run. An engine that does not fit takes for ever."""
        loop, rollouts = self.training.trainer.loop, self.rollouts
        times_s = {
            "weight_sync": self._weight_sync_s(),
            "generation": rollouts.time_s if rollouts else math.inf,
            "rewards": float(loop.rl.reward_time_s or 0),
            **{phase: float(time_s[0]) for phase, time_s in self.training.passes_s.items()},
        }
        return {phase: time_s + self.switching_s.get(phase, 0.0) for phase, time_s in times_s.items()}

    @property
    def training_s(self) -> float:
        """From the last rollout to the new weights."""
        return sum(self.phases_s[phase] for phase in ("rewards", *TRAINING_PHASES))

    @property
    def step_s(self) -> float:
        sides_s = self.phases_s["generation"], self.training_s
        return self.phases_s["weight_sync"] + (max(sides_s) if self.training.trainer.loop.lag else sum(sides_s))

    def _weight_sync_s(self) -> float:
        """verl and NeMo-RL rebuild each whole tensor on every GPU, from which the engine then takes its slice.

        Each pipeline stage broadcasts its shards, and the ranks that split or shard a tensor gather it. Separate
        GPUs get it by a further broadcast.
        """
        trainer, plans = self.training.trainer, self.training.layouts.plans
        cluster, plan, layers = trainer.work.machine.cluster, plans.row(0), trainer.work.layers
        layer_bytes = WEIGHT_BYTES * trainer.synced_parameters / layers
        shards = plan["shard_group"] if plan["zero"] == 3 else 1
        parts = max(plan["tp"] * shards, plan["ep"] * plan["expert_tp"])
        layer_s = collective_s("broadcast", layer_bytes / parts, group_along(cluster, plans, "pp"))
        layer_s += collective_s("all_gather", layer_bytes, group_of(cluster, parts, 1))
        if not self.training.colocated:
            whole = trainer.loop.cluster
            layer_s += collective_s("broadcast", layer_bytes, group_of(whole, whole.gpus, 1))
        return layers * float(layer_s) + trainer.synced_tensors * trainer.loop.framework.sync_tensor_s

    @cached_property
    def memory_bytes(self) -> dict[str, float]:
        """On the fullest GPU in each phase, with the trainer's CUDA context."""
        training, memory = self.training, self.generation.memory
        trainer, total_bytes = training.trainer, training.trainer.loop.cluster.chip.process_memory_bytes
        context_bytes = total_bytes - trainer.capacity_bytes - trainer.work.headroom_bytes
        engine_bytes = memory.weights_bytes + memory.working_bytes
        generating = engine_bytes + memory.pool_bytes - min(0.0, memory.fit.spare_bytes)
        syncing = float(max(training.resting_bytes[0], training.layouts.policy.weights_bytes[0])) + context_bytes
        if training.colocated:
            generating += float(training.resting_bytes[0]) + context_bytes
            syncing += max(memory.weights_bytes + training.generator.asleep_bytes, training.engine_bytes)
        update = float(training.peak_bytes[0]) + context_bytes
        return {"weight_sync": syncing, "generation": generating, "update": update}

    @cached_property
    def fit(self) -> Fit:
        """Of the trainer's fullest phase."""
        trainer = self.training.trainer
        usable_bytes = trainer.loop.cluster.chip.process_memory_bytes - trainer.work.headroom_bytes
        spare_bytes = usable_bytes - max(self.memory_bytes["weight_sync"], self.memory_bytes["update"])
        return Fit(spare_bytes, trainer.work.headroom_bytes, trainer.memory_error * float(self.training.peak_bytes[0]))

    @property
    def fits(self) -> bool:
        return bool(self.generation.rollouts and self.fit.fits and self.training.fits()[0])

    @property
    def is_tight(self) -> bool:
        is_tight = self.generation.memory.fit.is_tight or not self.training.fits(with_margin=True)[0]
        return self.fits and is_tight

    @cached_property
    def merit(self) -> tuple[bool, bool, float, float]:
        """A sort key: safe before tight, each fastest first, and then those that do not fit, leanest first."""
        return not self.fits, self.is_tight, 0.0 if self.fits else max(self.memory_bytes.values()), self.step_s
