"""Choosing winners among screened plans: simulate in order of bound until no other can win.

Times and bounds here are multiplied by each plan's handicap: how much faster it must be forecast to be, before a
search prefers it to a simpler or better measured one.
"""

from typing import NamedTuple

import numpy as np

from flopcast.base.num import Array
from flopcast.cost.groups import together
from flopcast.job.schema import Plan
from flopcast.results.evidence import general_error
from flopcast.workloads.training.evidence import added_error, measured_features, plan_features
from flopcast.workloads.training.forecast import batch_of
from flopcast.workloads.training.plans import Plans, distinct_rows
from flopcast.workloads.training.resolve import Setup
from flopcast.workloads.training.search.space import LEAST_CP_TOKENS
from flopcast.workloads.training.step import step_time_s
from flopcast.workloads.training.tasks import Tasks
from flopcast.workloads.training.workload import Workload

NEAR_TIE = 0.01  # the handicap for each mechanism that a plan adds; repeats of one run differ by about 1 %
SIMULATIONS_PER_RESULT = 100  # a count, not a time limit, so that a job always gives the same answer
PROBES_PER_RESULT = 2
ROUNDING = 1 + 1e-9  # an exact bound may differ from its simulation in the last digits


class Preference:
    """A search ranks plans by step time x `handicap`, which is at least 1. Research ranks by time alone."""

    def __init__(self, setup: Setup) -> None:
        self._work, self._is_by_time = setup.work, bool(setup.job.research)
        self._measured = measured_features(setup.job, setup.work, setup.calibration)

    def handicap(self, plans: Plans) -> Array:
        if self._is_by_time:
            return np.ones(len(plans))
        layout_error = general_error("layout_error")
        doubt = np.where(self._is_exotic(plans), layout_error, 0.0)
        if self._measured:  # without any run, no plan is better known than another
            new = [used for name, used in plan_features(plans).items() if name not in self._measured]
            doubt = doubt + np.count_nonzero(new, axis=0) * (layout_error + added_error(self._work))
        return np.asarray(1 + doubt + NEAR_TIE * np.count_nonzero(_mechanisms(plans), axis=0))

    def _is_exotic(self, plans: Plans) -> Array:
        """Tensor parallelism across NVLink domains, or context parallelism over short sequences."""
        widest = np.maximum(plans.tp, plans.expert_tp)
        leaves_domain = together(self._work.machine.cluster, widest, 1) < widest
        return np.asarray(leaves_domain | ((plans.cp > 1) & (plans.cp * LEAST_CP_TOKENS > self._work.seq_len)))


def _mechanisms(plans: Plans) -> list[Array]:
    """What has to be set up, tuned and debugged beyond data parallelism with a sharded optimizer."""
    return [
        *(degree > 1 for degree in (plans.tp, plans.pp, plans.cp, plans.expert_tp, plans.virtual_stages)),
        (plans.zero > 1) & (plans.replicas > 1),
        (plans.zero > 0) & (plans.shard_group < plans.replicas),
        plans.uses("ep_overlap", True),
        plans.uses("recompute", "full"),
    ]


class Standing(NamedTuple):
    winners: list[Plans]  # best first
    last_s: float  # the handicapped time of the last winner
    gap: float  # a plan that was not simulated could be this share faster than the last winner


class Race:
    """Finds the `top` best splits of the GPUs or, where there are fewer splits, the `top` best variations of them."""

    def __init__(self, work: Workload, fixed: Plan, top: int, preference: Preference) -> None:
        self._work, self._fixed, self._top, self._preference = work, fixed, top, preference
        self._entries: list[tuple[Plans, Array]] = []
        self._times_s: dict[tuple[object, ...], float] = {}
        self.cutoff_s = np.inf  # no plan with a bound above this can be among the winners

    @property
    def simulated(self) -> int:
        return len(self._times_s)

    def enter(self, plans: Plans, bound_s: Array) -> None:
        """Add plans that fit, and lower the cutoff by simulating a few of the most promising."""
        bound_s = bound_s * self._preference.handicap(plans)
        if len(rows := np.flatnonzero(bound_s <= self.cutoff_s)):
            self._entries.append((plans.take(rows), bound_s[rows]))
            plans, bound_s = self._joined()
            splits, family = distinct_rows(plans.tp, plans.cp, plans.pp, plans.ep)
            if len(splits) >= self._top:
                last_s = self._run(plans, bound_s, family, PROBES_PER_RESULT).last_s
                self.cutoff_s = min(self.cutoff_s, last_s * ROUNDING)

    def finish(self) -> Standing:
        if not self._entries:
            return Standing([], np.inf, 0.0)
        plans, bound_s = self._joined()
        splits, family = distinct_rows(plans.tp, plans.cp, plans.pp, plans.ep)
        if len(splits) < self._top:
            _, family = distinct_rows(family, plans.micro_batch, plans.virtual_stages, plans.zero)
        return self._run(plans, bound_s, family, SIMULATIONS_PER_RESULT)

    def _joined(self) -> tuple[Plans, Array]:
        plans, bounds_s = zip(*self._entries, strict=True)
        self._entries = [(Plans.joined(plans), np.concatenate(bounds_s))]
        return self._entries[0]

    def _run(self, plans: Plans, bound_s: Array, family: Array, tries_per_result: int) -> Standing:
        best_s = np.full(family.max() + 1, np.inf)  # of each family
        best: dict[int, Plans] = {}
        top, last_s, tries, gap = min(self._top, len(best_s)), np.inf, 0, 0.0
        for row in np.argsort(bound_s, kind="stable"):
            if bound_s[row] * ROUNDING >= last_s:
                break
            if bound_s[row] * ROUNDING >= best_s[family[row]]:
                continue
            if tries >= tries_per_result * top and len(best) >= top:
                gap = float(1 - bound_s[row] / last_s)
                break
            plan, tries = plans.take([row]), tries + 1
            time_s = self.step_time_s(plan) * float(self._preference.handicap(plan)[0])
            if time_s < best_s[family[row]]:
                best_s[family[row]], best[int(family[row])] = time_s, plan
                if len(best) >= top:
                    last_s = np.sort(best_s[list(best)])[top - 1]
        return Standing([best[each] for each in sorted(best, key=lambda each: best_s[each])[:top]], last_s, gap)

    def step_time_s(self, plan: Plans) -> float:
        """Without the handicap. Each plan is simulated once."""
        if (key := tuple(plan.row(0).values())) not in self._times_s:
            self._times_s[key] = step_time_s(Tasks(batch_of(self._work, plan, self._fixed.stage_layers)))
        return self._times_s[key]
