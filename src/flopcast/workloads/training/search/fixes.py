"""When nothing fits: the nearby jobs that do, cheapest first."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.job.edit import Fields, edited
from flopcast.job.schema import MAX_GPUS, Job
from flopcast.software.stacks import load_stack
from flopcast.workloads.training.launch import Obstacle, obstacles
from flopcast.workloads.training.resolve import set_up
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.changes import (
    Change,
    deepspeed_sharding,
    described,
    fields_of,
    freed_fields,
    freed_plan,
    larger_gpus,
    lighter_training,
    more_gpus,
    more_host_memory,
    offloads,
    savings,
    shorter_sequences,
    trainer_savings,
    with_adapters,
)
from flopcast.workloads.training.search.variants import Variants, gpu_counts

MOST_DOUBLINGS = 5  # of the GPUs, from the fewest that could hold the model's state

Changes: TypeAlias = list[Change]  # made together


class Fix(Prediction, frozen=True, kw_only=True):
    """The best plan of a changed job."""

    change: str
    alters_training: bool
    gpu_s_per_token: float
    relative_cost: float  # gpu_s_per_token over that of the first fix or, for a nearby job, of the winner


def fixes_for(job: Job, closest: Prediction, fastest: Callable[[Job], Prediction]) -> list[Fix]:
    """The least change of each kind that makes the job fit safely. The other arguments are a search's."""
    kind = _TrainerFinder if load_stack(closest.job.software or "").trainer else _Finder
    finder = kind(Variants(edited(job, {"system.gpus": closest.job.system.gpus}), fastest), closest)
    candidates = list(finder.candidates()) or finder.last_resort()
    distinct = {frozenset(change.words for change in changes): changes for changes in candidates}
    found = [(changes, result) for changes in distinct.values() if (result := finder.best(changes))]
    found.sort(key=lambda each: cost_rank(each[1], closest))
    return [fix_of(changes, result, found[0][1]) for changes, result in found]


def way_to_the_margin(job: Job, tight: Prediction, fastest: Callable[[Job], Prediction]) -> str | None:
    """Under the Trainer, the most harmless settings with which a tight job keeps its margin on the same GPUs."""
    if not load_stack(tight.job.software or "").trainer:
        return None
    finder = _TrainerFinder(Variants(edited(job, {"system.gpus": tight.job.system.gpus}), fastest), tight)
    return next(map(described, finder.other_settings()), None)


def fix_of(changes: Changes, result: Prediction, against: Prediction) -> Fix:
    return Fix(
        **structs.asdict(result),
        change=described(changes),
        alters_training=any(change.alters_training for change in changes),
        **costs_of(result, against),
    )


def costs_of(result: Prediction, against: Prediction) -> dict[str, Any]:
    gpu_s = _gpu_s_per_token(result)
    return {"gpu_s_per_token": gpu_s, "relative_cost": gpu_s / _gpu_s_per_token(against)}


def cost_rank(fix: Prediction, own: Prediction) -> tuple[bool, float]:
    """Another kind of GPU comes last, since its seconds have another price."""
    return fix.gpu_name != own.gpu_name, _gpu_s_per_token(fix)


def _gpu_s_per_token(result: Prediction) -> float:
    return (result.job.system.gpus or 1) / result.tokens_per_s


def _launchable(job: Job, changes: Iterable[Change]) -> Changes:
    """The changes that the software has an option for."""

    def obstacles_with(fields: Fields) -> set[Obstacle]:
        return set(obstacles(set_up(edited(job, fields), job.system.gpus or 1, Notes()).work))

    known = obstacles_with({})
    return [change for change in changes if obstacles_with(change.fields) <= known]


class _Finder:
    def __init__(self, variants: Variants, closest: Prediction) -> None:
        self._variants, self._closest, self._job = variants, closest, variants.job
        self._gpus = self._job.system.gpus or 1

    @cached_property
    def _settings(self) -> Changes:
        """The changes that leave the GPUs and the sequence length alone."""
        resolved = self._closest.job
        return [
            *freed_plan(self._job.plan),
            *_launchable(resolved, savings(resolved)),
            *more_host_memory(self._closest),
        ]

    def best(self, changes: Changes) -> Prediction | None:
        fields = fields_of(changes)
        try:
            if fields.get("system.gpus", self._gpus) < self._variants.least_gpus(fields):
                return None
        except InputError:  # such as a GPU that lacks the job's precision
            return None
        return self._variants.attempt(fields).best

    def candidates(self) -> Iterator[Changes]:
        yield from self.other_settings()
        yield from self._fine_tuning()
        for kind in (self._shorter_sequence, self._more_gpus, self._larger_gpu):
            if alone := kind([]):
                yield from ([change] for change in alone)
            else:
                tried = ((kind(settings), settings) for settings in self._companions() if not self.best(settings))
                yield from islice((self._pruned(found[:1], settings) for found, settings in tried if found), 1)

    def _fine_tuning(self) -> list[Changes]:
        """A job on one machine that names no stack may well be a fine-tune, which LoRA moves to the Trainer."""
        resolved = self._closest.job
        assert resolved.train
        if self._job.software or self._gpus > (resolved.system.gpus_per_node or 1):
            return []
        changes = with_adapters(resolved.train, has_experts=resolved.plan.ep is not None)
        return [[change] for change in changes if self.best([change])]

    def _companions(self) -> list[Changes]:
        """The settings to try in turn beside a change that is not enough alone."""
        return [self._settings] if self._settings else []

    def last_resort(self) -> list[Changes]:
        """Enough GPUs for the shortest sequences, and then the longest sequences that those hold."""
        assert self._job.train
        harmless = [setting for setting in self._settings if not setting.alters_training]
        shortest = shorter_sequences(self._job.train)[-1:]
        if not shortest or not (gpus := self._more_gpus(shortest + harmless)[-1:]):
            return []
        return [self._pruned(gpus + self._shorter_sequence(gpus + harmless), harmless)]

    def other_settings(self) -> list[Changes]:
        if not self._settings or not self.best(self._settings):
            return []  # if the job does not fit with all the settings, it fits with no single one
        fields = [change for change in freed_fields(self._job.plan) if change not in self._settings]
        singles = [[change] for change in (*fields, *self._settings) if self.best([change])]
        return singles or [self._pruned([], self._settings)]

    def _pruned(self, kept: Changes, settings: Changes) -> Changes:
        """`kept`, and the settings that the job needs beside them. The most harmful setting is dropped first."""
        for setting in reversed(settings):
            if self.best(kept + (fewer := [other for other in settings if other != setting])):
                settings = fewer
        return kept + settings

    def _shorter_sequence(self, along_with: Changes) -> Changes:
        assert self._job.train
        changes = shorter_sequences(self._job.train)
        first = bisect_left(changes, True, key=lambda change: bool(self.best([change, *along_with])))
        return changes[first : first + 1]

    def _larger_gpu(self, along_with: Changes) -> Changes:
        fitting = (change for change in larger_gpus(self._closest) if self.best([change, *along_with]))
        return [first] if (first := next(fitting, None)) else []

    def _more_gpus(self, along_with: Changes) -> Changes:
        """The first doubling of the nodes that fits, and the fewest GPUs since the doubling before it."""
        plan, per_node = edited(self._job, fields_of(along_with)).plan, self._closest.job.system.gpus_per_node or 1
        least = max(self._gpus + 1, self._variants.least_gpus(fields_of(along_with)))
        most, open_plan = min(MAX_GPUS, least << MOST_DOUBLINGS), structs.replace(plan, dp=None)

        def best_on(gpus: int) -> Prediction | None:
            return self.best([more_gpus(plan, gpus), *along_with]) if gpus >= least else None

        for doubled in gpu_counts(open_plan, per_node, most, per_doubling=1):
            if ample := best_on(doubled):
                between = (count for count in gpu_counts(open_plan, per_node, doubled) if 2 * count > doubled)
                fewest, tight = next((gpus, result) for gpus in between if (result := best_on(gpus)))
                worth_more = _gpu_s_per_token(ample) < _gpu_s_per_token(tight)
                return [more_gpus(plan, gpus) for gpus in ((fewest, doubled) if worth_more else (fewest,))]
        return []


class _TrainerFinder(_Finder):
    """Fine-tuning has a ladder of lighter methods. Each rung is offered with the harmless settings that it needs."""

    @cached_property
    def _settings(self) -> Changes:
        return _launchable(self._closest.job, trainer_savings(self._job.plan, self._closest.job))

    @cached_property
    def _lighter(self) -> Changes:
        job = self._closest.job
        assert job.train
        return _launchable(job, lighter_training(job.train, has_experts=job.plan.ep is not None))

    def _fine_tuning(self) -> list[Changes]:
        return []  # adapters are among its lighter methods

    def _companions(self) -> list[Changes]:
        is_stuck = not self.best(self._settings + self._lighter)
        return [self._settings, self._settings + self._lighter] if is_stuck else [self._settings]

    def other_settings(self) -> list[Changes]:
        resolved, harmless, lighter = self._closest.job, self._settings, self._lighter
        if harmless and self.best(harmless):
            singles = [[change] for change in harmless if self.best([change])] or [self._pruned([], harmless)]
            return singles + [[change] for change in lighter if self.best([change])]
        host = more_host_memory(self._closest)
        found = [
            self._pruned([change], harmless + more)
            for changes, more in ((lighter + deepspeed_sharding(resolved), []), (offloads(resolved), host))
            for change in changes
            if self.best([change, *harmless, *more])
        ]
        if not any(changes[0] in lighter for changes in found):  # several rungs at once, or shorter sequences too
            shorter = [] if self.best(harmless + lighter) else self._shorter_sequence(harmless + lighter)
            if self.best(shorter + harmless + lighter):
                found.append(self._pruned(shorter, harmless + lighter))
        return found
