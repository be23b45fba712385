"""The trainer's side of a step: the training workload, run on packed rollouts, under its best layout."""

import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import Array
from flopcast.job.schema import Plan
from flopcast.models.model import Model
from flopcast.software.profile import ANYTHING
from flopcast.workloads.rl.packing import Packed, packed, token_budgets
from flopcast.workloads.rl.resolve import Loop
from flopcast.workloads.training.batch import PlanBatch
from flopcast.workloads.training.blocks import price_shapes
from flopcast.workloads.training.evidence import memory_error
from flopcast.workloads.training.frozen import forward_passes_s
from flopcast.workloads.training.legality import split_of
from flopcast.workloads.training.memory import capacity_bytes, node_host_bytes, peak_memory
from flopcast.workloads.training.pipeline import Pipeline, pipeline_of
from flopcast.workloads.training.plans import Plans, distinct_rows
from flopcast.workloads.training.resolve import Setup, loss_peak_bytes, set_up
from flopcast.workloads.training.search.race import Preference
from flopcast.workloads.training.search.space import PIPELINE_FIELDS, legal_plans
from flopcast.workloads.training.step import step_bound_s, step_time_s
from flopcast.workloads.training.tasks import Tasks
from flopcast.workloads.training.workload import WEIGHT_BYTES, Workload

PACKED_MULTIPLE = 128  # frameworks pad a packed micro-batch, so that tp and cp can split it
# verl and NeMo-RL run Megatron through Megatron-Bridge, which adds LoRA and further models.
_ADDED_BY_BRIDGE = ("train.lora_rank: megatron", "model: megatron")


class Passes(NamedTuple):
    """Of one trained model, for each layout. Bytes are those of the fullest GPU."""

    forward_s: Array  # over all of a step's rollouts
    updates_s: Array  # all of a step's optimizer steps
    forward_units: Array  # calls of adapters that are FSDP units, in `forward_s`
    updates_units: Array  # likewise, in `updates_s`
    peak_bytes: Array  # reserved
    weights_bytes: Array  # on the GPU between phases, unless they are offloaded
    optimizer_bytes: Array  # likewise
    resting_bytes: Array  # those two, and any gradient buffers
    copy_bytes: Array  # a 16-bit copy of its weights, sharded as they are
    host_bytes: Array  # of one node, for the plan's own offload


class Layouts(NamedTuple):
    plans: Plans
    budgets: Array  # tokens in a micro-batch; 0 where the plan counts sequences
    policy: Passes
    critic: Passes | None

    @property
    def models(self) -> tuple[Passes, ...]:
        return (self.policy, self.critic) if self.critic else (self.policy,)


class Trainer:
    """On so many GPUs. Raises InputError if they allow no layout."""

    def __init__(self, loop: Loop, gpus: int, *, is_strict: bool) -> None:
        self.loop, self.gpus, self.setup = loop, gpus, _set_up(loop, gpus)
        self.work, self.adapter_unit_s = _apart_from_adapter_units(self.setup.work)
        try:
            self._plans = _legal_plans(self.work, loop.job.plan, is_strict=is_strict)
        except InputError as refusal:
            raise InputError(_in_rl_words(str(refusal), loop, gpus)) from None

    def in_loop(self, loop: Loop) -> "Trainer":
        """For a job with the same rollouts and the same training. The priced layouts are shared."""
        other = copy.copy(self)
        other.loop = loop
        return other

    @cached_property
    def layouts(self) -> Layouts:
        """Every legal plan at each size of micro-batch, with a close bound on its times."""
        budgets = token_budgets(self.loop)
        plans = self._plans.take(np.repeat(np.arange(len(self._plans)), len(budgets)))
        return self._priced(plans, np.tile(budgets, len(self._plans)))

    @cached_property
    def handicap(self) -> Array:
        return Preference(self.setup).handicap(self.layouts.plans)

    def simulated(self, row: int) -> Layouts:
        return self._priced(self.layouts.plans.take([row]), self.layouts.budgets[[row]])

    @property
    def capacity_bytes(self) -> float:
        return capacity_bytes(self.work)

    @property
    def memory_error(self) -> float:
        return memory_error(self.work, pipelined=False)

    @property
    def host_bytes_s(self) -> float:
        """A node's GPUs offload at the same time, and share the host's memory."""
        pinned_bytes_s = min(self.work.machine.cluster.chip.host_link_bytes_s, self.work.host_memory_bytes_s)
        return pinned_bytes_s / self.loop.framework.offload_ratio

    @property
    def synced_parameters(self) -> int:
        return self._synced_model.parameters(trained=True)

    @property
    def synced_tensors(self) -> int:
        return _trained_tensors(self._synced_model)

    @property
    def _synced_model(self) -> Model:
        """A sync sends its trained weights. Once adapters are merged, all the weights have changed."""
        return self.loop.model if self.loop.rl.merge_lora else self.work.model

    def pipeline(self, plans: Plans, row: int = 0) -> Pipeline:
        plan = plans.row(row)
        return pipeline_of(self.work.model.layers, plan, split_of(self.work, plan, self.loop.job.plan.stage_layers))

    def _priced(self, plans: Plans, budgets: Array) -> Layouts:
        loop, rl, unpadded = self.loop, self.loop.rl, packed(self.loop, plans, budgets)
        batches = unpadded.padded(loop, loop.longest_tokens) if rl.padded else unpadded
        policy = self._passes(plans, batches, has_head=True)
        if rl.algorithm != "ppo":
            return Layouts(plans, budgets, policy, None)
        batches = unpadded.padded(loop, loop.train.seq_len) if rl.padded_critic else batches
        return Layouts(plans, budgets, policy, self._passes(plans, batches, has_head=False))

    def _passes(self, plans: Plans, batches: Packed, *, has_head: bool) -> Passes:
        """The critic is the policy without its LM head: a value for each token costs next to nothing."""
        count, found = len(plans), np.empty((len(Passes._fields), len(plans)))
        table = price_shapes(self.work, plans.take(np.tile(np.arange(count), 3)), *batches.shapes)
        forward_units, updates_units = self._adapter_units(plans, batches)
        firsts, kinds = distinct_rows(*(getattr(plans, name) for name in PIPELINE_FIELDS))
        for kind, first in enumerate(firsts.tolist()):
            rows, pipeline = np.flatnonzero(kinds == kind), self.pipeline(plans, first)
            if not has_head:
                blocks = pipeline.blocks.copy()
                blocks[..., -1] = 0
                pipeline = structs.replace(pipeline, blocks=blocks)
            scoring, update, fullest = (
                PlanBatch(self.work, pipeline, plans.take(rows), table.take(rows + shape * count)) for shape in range(3)
            )
            scoring.micro_batches = batches.scoring.number[rows]
            update.micro_batches = fullest.micro_batches = batches.update.number[rows]
            tasks = Tasks(update)
            update_s = np.array([step_time_s(tasks)]) if count == 1 else step_bound_s(tasks, pipeline.critical_ranks[1])
            times_s = forward_passes_s(scoring), self.loop.updates * update_s
            found[:, rows] = *times_s, forward_units[rows], updates_units[rows], *_memory_bytes(fullest)
        return Passes(*found)

    def _adapter_units(self, plans: Plans, batches: Packed) -> tuple[Array, Array]:
        units = _trained_tensors(self.work.model) if self.setup.train.lora_rank and self.gpus > 1 else 0
        each_pass, passes = np.where(plans.zero >= 2, units, 0), np.where(plans.uses("recompute", "full"), 3, 2)
        return each_pass * batches.scoring.number, each_pass * passes * batches.update.number * self.loop.updates


def _apart_from_adapter_units(work: Workload) -> tuple[Workload, float]:
    """A step adds the host's time for each unit itself, since the reference has none and `trainer_ratio` spares it."""
    if not (run := work.trainer):
        return work, 0.0
    without = structs.replace(run, facts=structs.replace(run.facts, adapter_unit_s=0.0))
    return structs.replace(work, trainer=without), run.facts.adapter_unit_s


def _trained_tensors(model: Model) -> int:
    """As a checkpoint has them: each expert's are its own."""
    weights = (weight for index in model.layers for weight in model.blocks[index].weights if not weight.frozen)
    return sum(model.sizes["expert"] if weight.is_routed else 1 for weight in weights)


def _memory_bytes(batch: PlanBatch) -> tuple[Array, ...]:
    """The fields of `Passes` that are bytes."""
    ranks, plans = batch.pipeline.critical_ranks[0], batch.plans
    counts = batch.pipeline.rank_blocks[ranks]
    state = {part: (counts @ size).max(axis=0) for part, size in batch.state.items()}
    weights = np.where(plans.uses("offload", "parameters"), 0.0, state["weights"])
    optimizer = np.where(plans.uses("offload", "none"), state["optimizer"], 0.0)
    resting = weights + optimizer + (0.0 if batch.work.trainer else state["gradients"])  # PyTorch frees its gradients
    held = sum(group.parameters / np.where(plans.zero == 3, group.shards, 1) for group in batch.param_groups)
    peak = peak_memory(batch, ranks).reserved.max(axis=0)
    return peak, weights, optimizer, resting, WEIGHT_BYTES * (counts @ held).max(axis=0), node_host_bytes(batch, ranks)


def _set_up(loop: Loop, gpus: int) -> Setup:
    """A training job of the longest sequence, under the stack that stands for the framework's trainer."""
    job, backend, notes = loop.job, loop.backend, Notes()
    usual = backend.train | (backend.moe_train if loop.model.has_experts else {})
    if loop.train.capacity_factor:  # it fixes the experts' load
        usual.pop("expert_imbalance", None)
    filled = {name: notes.default(f"train.{name}", getattr(loop.train, name), each) for name, each in usual.items()}
    train = structs.replace(loop.train, seq_len=loop.longest_tokens, **filled)
    system = structs.replace(job.system, gpus=gpus, instance=None)
    plan = Plan(zero=3 if job.plan.zero is None else job.plan.zero, ep=job.plan.ep, offload=job.plan.offload)
    setup = set_up(
        structs.replace(job, rl=None, software=backend.stack, system=system, train=train, plan=plan), gpus, notes
    )
    notes.warnings = [warning for warning in notes.warnings if not warning.startswith(_ADDED_BY_BRIDGE)]
    stack = backend.overlaid(setup.work.machine.stack, loop.framework.name)
    work = structs.replace(
        setup.work,
        machine=structs.replace(setup.work.machine, stack=stack),
        seq_len=-(-loop.longest_tokens // PACKED_MULTIPLE) * PACKED_MULTIPLE,
        loss_peak_bytes=loss_peak_bytes(setup.train, stack, setup.work.trainer),
    )
    return structs.replace(setup, work=work)


def _legal_plans(work: Workload, given: Plan, *, is_strict: bool) -> Plans:
    """In `run`, which is not strict, a given plan is priced even if the framework could not launch it."""
    plain = {"virtual_stages": 1} if given.schedule != "interleaved" else {}
    fixed = _with(given, micro_batch=1, **plain)
    try:
        plans = Plans.joined(list(legal_plans(work, fixed)))
    except InputError:
        if is_strict or given == Plan():
            raise
        stack = work.machine.stack
        work = structs.replace(
            work, machine=structs.replace(work.machine, stack=structs.replace(stack, launch=ANYTHING))
        )
        stages = len(given.stage_layers) if given.stage_layers else 1
        fixed = _with(fixed, tp=1, pp=stages, cp=1, tp_style="1d", zero=max(stack.launch.zero))
        schedule = "interleaved" if (fixed.virtual_stages or 2) > 1 else "1f1b"
        fixed = _with(fixed, schedule=schedule, tp_overlap=False, ep_overlap=False)
        plans = Plans.joined(list(legal_plans(work, fixed)))
    return structs.replace(plans, micro_batch=np.ones(len(plans), np.int64))  # a micro-batch is one packed sequence


def _in_rl_words(refusal: str, loop: Loop, gpus: int) -> str:
    refusal = refusal.replace(" Change that, or allow it with --research.", "")
    if gpus < loop.cluster.gpus:
        refusal = refusal.replace(f"system.gpus {gpus}", f"the trainer's share of {gpus} GPUs")
    return f"{refusal} The rollouts must stay a multiple of the batch." if "--global-batch" in refusal else refusal


def _with(plan: Plan, **defaults: object) -> Plan:
    return structs.replace(plan, **{name: each for name, each in defaults.items() if getattr(plan, name) is None})
