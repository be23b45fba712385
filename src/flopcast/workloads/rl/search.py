"""Choosing what an RL job leaves open: the split of the GPUs, the engine's layout, the trainer's, and offloading."""

import math
from collections.abc import Iterator, Mapping

from flopcast.base.errors import InputError
from flopcast.base.progress import count_done
from flopcast.job.edit import edited
from flopcast.job.schema import Job, model_parallel_gpus
from flopcast.results.result import kept_by
from flopcast.workloads.rl.forecast import prediction_of
from flopcast.workloads.rl.generation import Generator, Rollouts
from flopcast.workloads.rl.resolve import Loop, resolve
from flopcast.workloads.rl.result import RlPrediction
from flopcast.workloads.rl.step import Arrangement, Training
from flopcast.workloads.rl.trainer import Trainer

MOST_SPLITS = 16  # a large cluster is split in steps of this fraction


def predict_rl(job: Job) -> RlPrediction:
    return prediction_of(arrangement_of(job))


def arrangement_of(job: Job) -> Arrangement:
    """The best for what the job leaves open."""
    loop = resolve(job)
    is_split_open = (loop.rl.colocated is False or loop.lag) and not loop.rl.generation_gpus
    # NVIDIA's tables give an asynchronous run the ep of its colocated twin, which the run's own recipe lowers.
    if is_split_open and loop.model.has_experts and (ep := job.plan.ep) == loop.cluster.gpus:
        best = arrangement_of(edited(job, {"plan.ep": None}))
        taken = f"the forecast is for ep {best.training.layouts.plans.ep[0]}, on {best.training.trainer.gpus} GPUs"
        best.training.trainer.loop.notes.warn(f"plan.ep {ep} would leave no GPU for generation, so {taken}.")
        return best
    return Search(loop, is_strict=False).ranked()[0]


def rollouts_behind(result: RlPrediction) -> Rollouts:
    """The simulation of a result whose engine fits."""

    def simulate() -> Rollouts:
        rollouts = arrangement_of(result.job).rollouts
        assert rollouts
        return rollouts

    return kept_by(result, simulate)


def _generation_s(arrangement: Arrangement) -> float:
    return arrangement.rollouts.time_s if arrangement.rollouts else math.inf


def _training_s(arrangement: Arrangement) -> float:
    return arrangement.training.passes_total_s if arrangement.training.fits()[0] else math.inf


class Search:
    """The arrangements of one job. If `is_strict`, only those that the framework and the engine can launch.

    `trainers`, keyed by their count of GPUs, are reused from an earlier search that differed only in the engine.
    """

    def __init__(self, loop: Loop, trainers: Mapping[int, Trainer] | None = None, *, is_strict: bool) -> None:
        self.trainers = {gpus: trainer.in_loop(loop) for gpus, trainer in (trainers or {}).items()}
        self.loop, self._generator, self._is_strict = loop, Generator(loop), is_strict
        self._found: list[Arrangement] = []
        self._refusals: list[InputError] = []
        self.layouts = 0

    def ranked(self) -> list[Arrangement]:
        """The best arrangement for each split of the GPUs and of the engine, best first."""
        rl, gpus = self.loop.rl, self.loop.cluster.gpus
        if rl.colocated is not False and not (rl.steps_off_policy or rl.generation_gpus):
            self._try(gpus)
            for refusal in self._refusals:
                self.loop.notes.warn(f"The GPUs cannot be colocated. {refusal}")
        if not rl.colocated:
            self._try_splits()
        if not self._found:
            raise self._refusals[0]
        best: dict[tuple[int, int], Arrangement] = {}
        for each in sorted(self._found, key=lambda each: each.merit):
            best.setdefault((each.training.trainer.gpus, each.generation.degrees.tp), each)
        return list(best.values())

    def _try_splits(self) -> None:
        """From an even split outward, until the side that loses GPUs is too slow for any further split to win."""
        half, counts = self.loop.cluster.gpus / 2, self._trainer_counts()
        more, fewer = [count for count in counts if count >= half], [count for count in counts if count < half]
        for walk, shrinking, growing in ((more, _generation_s, _training_s), (fewer[::-1], _training_s, _generation_s)):
            for count in walk:
                if not (tried := self._try(count)):
                    continue
                # On-policy the sides add up, and the growing one is never faster than it is on all the GPUs.
                least_s = min((growing(each) for each in self._found if each.training.colocated), default=0.0)
                best_s = min((each.step_s for each in self._found if each.fits and not each.is_tight), default=math.inf)
                if min(map(shrinking, tried)) + (least_s if least_s < math.inf else 0.0) >= best_s:
                    break

    def _trainer_counts(self) -> list[int]:
        """Whole nodes, unless there is only one."""
        loop, plan, gpus = self.loop, self.loop.job.plan, self.loop.cluster.gpus
        model_parallel = model_parallel_gpus(plan)
        if loop.rl.generation_gpus:
            return [gpus - loop.rl.generation_gpus]
        if plan.dp and plan.dp * model_parallel < gpus:
            return [plan.dp * model_parallel]
        node = loop.cluster.gpus_per_node if gpus > loop.cluster.gpus_per_node else 1
        unit = math.lcm(node, model_parallel, 2 ** max(0, int(math.log2(gpus / MOST_SPLITS))))
        return list(range(unit, gpus, unit)) or ([gpus // 2] if gpus > 1 else [])

    def _try(self, training_gpus: int) -> list[Arrangement]:
        try:
            tried = list(self._arrangements(training_gpus))
        except InputError as refusal:
            self._refusals.append(refusal)
            return []
        self._found += tried
        return tried

    def _arrangements(self, training_gpus: int) -> Iterator[Arrangement]:
        loop, generator = self.loop, self._generator
        colocated = training_gpus == loop.cluster.gpus
        generation_gpus = loop.cluster.gpus if colocated else loop.cluster.gpus - training_gpus
        if training_gpus not in self.trainers:
            self.trainers[training_gpus] = Trainer(loop, training_gpus, is_strict=self._is_strict)
        trainer = self.trainers[training_gpus]
        for offloads in self._offloading(colocated=colocated):
            training = Training(trainer, trainer.layouts, generator, colocated, offloads).best()
            for utilization in training.utilizations:
                options = generator.options(generation_gpus, utilization, is_strict=self._is_strict)
                if options[0].rollouts:  # the engine fits
                    break
            count = len(trainer.layouts.plans) * len(options)
            count_done("arrangement", count)
            self.layouts += count
            yield from (Arrangement(training, generation) for generation in options)

    def _offloading(self, *, colocated: bool) -> tuple[bool, ...]:
        """Offloading frees memory only for a colocated engine, or for a second trained model."""
        if (given := self.loop.rl.offload_between_phases) is not None:
            return (given,)
        if colocated and self.loop.framework.always_offloads:
            return (True,)
        return (False, True) if colocated or self.loop.rl.algorithm == "ppo" else (False,)
