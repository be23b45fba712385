"""Searches of one job with some of its fields changed, and the GPU counts and lengths that are worth a search.

A variant without a layout is an outcome, not an error.
"""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from msgspec import Struct, structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.job.edit import Fields, edited, has_section
from flopcast.job.schema import Job, Plan
from flopcast.models.sources import load_model
from flopcast.results.result import amended
from flopcast.workloads.training.dataset import lengths_in
from flopcast.workloads.training.forecast import predict_training
from flopcast.workloads.training.result import Prediction

RUNGS_PER_DOUBLING = 8  # so neighbouring sizes are at most an eighth apart
_LEAVE_THE_STATE = ("plan", "system.gpus", "train.fused_kernels", "train.optimizer_kernel")  # one copy is as large
Outcome: TypeAlias = Literal["fits", "too slow", "tight", "out of memory", "no layout"]


class Attempt(Struct, frozen=True):
    best: Prediction | None = None  # it keeps the memory margin
    closest: Prediction | None = None  # when no plan does: a tight one, or else the leanest
    refusal: str | None = None  # when no layout is possible

    @property
    def fitting(self) -> Prediction | None:
        """The best plan, even if it is tight."""
        return self.closest if self.outcome == "tight" else self.best

    @property
    def outcome(self) -> Outcome:
        if self.closest:
            return "tight" if self.closest.fits else "out of memory"
        return "fits" if self.best else "no layout"


def training_job(job: object, fields: Fields | None = None) -> Job:
    """The checked job. `fields` stand in for those that a question is about, and so need not be given."""
    if has_section(job, "kernel"):
        raise InputError("kernel: a kernel job has no plan to search; use `run`.")
    if has_section(job, "serve"):
        raise InputError("serve: this question is about training; use `serve` or `search` for a serving job.")
    if has_section(job, "rl"):
        raise InputError("rl: this question is about training; use `rl`, `search`, `run` or `sweep` for an RL job.")
    return edited(job, fields or {})


class Variants:
    def __init__(self, job: Job, fastest: Callable[[Job], Prediction]) -> None:
        """`fastest` gives a job's best plan, or else its closest. Raises InputError if the job itself is bad."""
        assert job.model is not None
        self._fastest, self._notes = fastest, Notes()
        self._attempts: dict[str, Attempt] = {}
        # Resolved once, so that a file is not read, nor the hub asked, for every variant.
        self.job = structs.replace(job, model=load_model(job.model, self._notes).resolved)
        if job.train and isinstance(job.train.lengths, str):
            lengths = lengths_in(job.train.lengths, job.train.seq_len, self._notes)
            self.job = structs.replace(self.job, train=structs.replace(job.train, lengths=lengths))
        self.unsplit = self._on_one_gpu({})
        self._unsplit = {repr([]): self.unsplit}

    def attempt(self, fields: Fields) -> Attempt:
        key = repr(sorted(fields.items()))
        if key not in self._attempts:
            self._attempts[key] = self._searched(fields)
        return self._attempts[key]

    def least_gpus(self, fields: Fields) -> int:
        """Fewer GPUs cannot hold one copy of the weights, gradients and optimizer state."""
        if edited(self.job, fields).plan.offload in ("optimizer", "parameters"):
            return 1  # the host holds some of them
        fields = {field: value for field, value in fields.items() if not field.startswith(_LEAVE_THE_STATE)}
        if (key := repr(sorted(fields.items()))) not in self._unsplit:
            self._unsplit[key] = self._on_one_gpu({**fields, "train.lengths": None, "train.examples": None})
        whole = self._unsplit[key]
        return math.ceil(whole.stages[0].state_gib / max(whole.usable_memory_gib, 1e-9))

    def require_a_layout(self, preface: str = "") -> None:
        """If every variant so far was refused, the job is at fault rather than the sizes tried."""
        refusals = [attempt.refusal for attempt in self._attempts.values()]
        if refusals and all(refusals):
            raise InputError(f"{preface}{refusals[0]}")

    def _on_one_gpu(self, fields: Fields) -> Prediction:
        return predict_training(edited(self.job, {**fields, "system.gpus": 1, "plan": None}))

    def _searched(self, fields: Fields) -> Attempt:
        try:
            result = self._fastest(edited(self.job, fields))
        except InputError as refusal:
            return Attempt(refusal=str(refusal))
        assumed, warnings = self._notes.assumed + result.assumed, self._notes.warnings + result.warnings
        result = amended(result, assumed=assumed, warnings=warnings)
        return Attempt(best=result) if result.is_safe else Attempt(closest=result)


def rungs(unit: int, most: int, per_doubling: int = RUNGS_PER_DOUBLING) -> list[int]:
    """Multiples of `unit`: every one at first, then `per_doubling` evenly spaced ones to each doubling."""
    found, size, step = [], unit, unit
    while size <= most:
        found.append(size)
        if size == 2 * per_doubling * step:
            step *= 2
        size += step
    return found


def gpu_counts(plan: Plan, per_node: int, most: int, per_doubling: int = RUNGS_PER_DOUBLING) -> list[int]:
    """Doublings inside a node, then whole nodes; all are multiples of the degrees that the plan fixes."""
    fixed = fixed_gpus(plan)
    small = rungs(fixed, min(most, max(fixed, per_node)), 1)
    return sorted({*small, *rungs(math.lcm(fixed, per_node), most, per_doubling)})


def fixed_gpus(plan: Plan) -> int:
    pp = plan.pp or len(plan.stage_layers or ())
    return math.prod(degree or 1 for degree in (plan.dp, plan.tp, pp, plan.cp))
