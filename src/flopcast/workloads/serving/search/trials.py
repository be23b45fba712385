"""Simulating deployments against a job's limits and a search's margin, for a higher load and for other seeds."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flopcast.base.notes import Notes
from flopcast.job.schema import Serve
from flopcast.workloads.serving.deployment import Deployment, Outcome, Sample
from flopcast.workloads.serving.forecast import Fleet, deployment_of, forecast, load_on
from flopcast.workloads.serving.launch import handover_refusals
from flopcast.workloads.serving.loads import Load
from flopcast.workloads.serving.replica import Degrees, Role
from flopcast.workloads.serving.resolve import MOST_CHUNKS, Service
from flopcast.workloads.serving.result import ServingPrediction

LIMITS = ("max_ttft_s", "max_tpot_s")
TOKENS, SIZE, POLL = "max_batch_tokens", "max_batch_size", "poll_steps"
NEAR_MISS = 1.2  # a first look that exceeds a limit by less may be wrong about it
SEED_DEVIATIONS = 3.5  # standard errors between what one seed reaches and what any other may
DRAW_DEVIATIONS = 5.0  # standard deviations of eight short runs, whose spread is unsure: Student's t at 99.9 %
EARLY_DRAWS, EARLY_DEVIATIONS = 4, 10.2  # Student's t for four runs, which settle a fleet far within its limits
GROUPS = 8  # slices of a long run, or seeds of a short one, from which the standard error is taken
FEWEST_SLICED = 2400  # requests: in a shorter run, neighbouring slices share their queues
MOST_WAITING = 0.2  # of a slice's requests: neighbouring slices also share a queue that is longer than this


class Candidate(NamedTuple):
    service: Service
    fleet: Fleet
    prefill: Fleet | None = None
    batch: Mapping[str, Any] = {}  # the fields of `serve` that the search chose

    def with_batch(self, **batch: int) -> "Candidate":
        return self._replace(batch={**self.batch, **batch})

    def fleet_of(self, role: Role) -> Fleet:
        return self.prefill if role == "prefill" and self.prefill else self.fleet

    def with_fleet(self, role: Role, fleet: Fleet) -> "Candidate":
        return self._replace(prefill=fleet) if role == "prefill" else self._replace(fleet=fleet)

    def with_replicas(self, role: Role, replicas: int) -> "Candidate":
        return self.with_fleet(role, self.fleet_of(role)._replace(replicas=replicas))

    @property
    def pools(self) -> list[tuple[Service, Degrees]]:
        return self.service.pools(self.fleet.degrees, self.prefill and self.prefill.degrees)

    @property
    def usd_per_hour(self) -> float:
        """Without a price, its GPUs."""
        return self.service.usd_per_hour(self.fleet.gpus, self.prefill.gpus if self.prefill else 0) or self.gpus

    @property
    def gpus(self) -> int:
        return self.fleet.gpus + (self.prefill.gpus if self.prefill else 0)

    @property
    def settings(self) -> Serve:
        (degrees, replicas), prefill = self.fleet, self.prefill and self.prefill.degrees
        return self.service.settings(replicas, Notes(), degrees, prefill, **self.batch)

    @property
    def starts(self) -> bool:
        """It fits, and its engine accepts it."""
        service, serve = self.service, self.settings
        if service.load.lengths.prompt > MOST_CHUNKS * self.batch.get(TOKENS, math.inf):
            return False
        if self.prefill and any(handover_refusals(*(pool.replica(degrees) for pool, degrees in reversed(self.pools)))):
            return False
        return all(pool.fits(degrees, serve) and not pool.unlaunchable(degrees, serve) for pool, degrees in self.pools)

    @property
    def deployment(self) -> Deployment:
        return deployment_of(self.service, self.settings, self.fleet, self.prefill, Notes())

    def forecast(self, outcome: Outcome | None = None) -> ServingPrediction:
        return forecast(self.service, self.fleet, self.prefill, self.batch, outcome)


class Excess(NamedTuple):
    """What is reached, over what is allowed. It is 0 where there is no limit."""

    ttft: float
    tpot: float
    rate: float  # over the capacity

    @classmethod
    def of(cls, reached: Mapping[str, float], limits: Mapping[str, float], rate: float) -> "Excess":
        ttft, tpot = (reached[name] / limits.get(name, math.inf) for name in LIMITS)
        return cls(ttft, tpot, rate)


class Trial(NamedTuple):
    candidate: Candidate
    excess: Excess
    tokens_per_s: float = 0.0
    tpot_s: float = 0.0
    result: ServingPrediction | None = None  # once a full simulation has confirmed it

    @property
    def worst(self) -> float:
        return max(self.excess)

    @property
    def passes(self) -> bool:
        return self.worst <= 1

    @property
    def cost(self) -> float:
        """By the hour where the rate is given, and otherwise by the token."""
        hourly = self.candidate.usd_per_hour
        return hourly if self.candidate.service.load.offered_rate else hourly / self.tokens_per_s


class Trials:
    """A deployment holds if it passes a first look under the `surge` that uses up `spare`, and is then confirmed."""

    def __init__(self, serve: Serve, spare: float, *, is_rough: bool = False, share: float = 1.0) -> None:
        """If it `is_rough`, first looks decide. They may then be at a `share` of the job's load."""
        self.limits: dict[str, float] = {name: limit for name in LIMITS if (limit := getattr(serve, name))}
        self.spare, self.surge, self.simulated = spare, share / (1 - spare), 0
        self._statistic, self._is_rough = serve.limits_on or "mean", is_rough
        self._latest: dict[tuple[object, ...], Outcome] = {}  # of a closed loop, whose first look is its whole run
        self._done: dict[tuple[object, ...], Trial] = {}

    @property
    def done(self) -> list[Trial]:
        return list(self._done.values())

    def for_prefill(self) -> "Trials":
        """A prefill pool is sized for TTFT alone."""
        other = copy.copy(self)
        other.limits = {name: limit for name, limit in self.limits.items() if name != "max_tpot_s"}
        other.simulated, other._done = 0, {}
        return other

    def look(self, candidate: Candidate, *, may_be_full: bool = True) -> Trial:
        """A short simulation, unless this deployment has been tried already. Its capacity takes a second one."""
        if (key := _key(candidate)) not in self._done:
            self._done[key] = trial = self._looked(candidate, may_be_full=may_be_full)
            # With no margin, the full simulation alone says whether a limit is met.
            is_doubtful = candidate.service.load.offered_rate and trial.excess.rate <= 1 < trial.worst < NEAR_MISS
            if is_doubtful and not (self.spare or self._is_rough):
                self._done[key] = self._confirmed(candidate)
        return self._done[key]

    def judge(self, candidate: Candidate) -> Trial:
        """As `look`, and one that passes is simulated in full."""
        if (trial := self.look(candidate)).passes and trial.result is None and not self._is_rough:
            confirmed = self._confirmed(candidate)
            worse = Excess(*map(max, trial.excess, confirmed.excess))
            self._done[_key(candidate)] = confirmed._replace(excess=worse) if self.spare else confirmed
        return self._done[_key(candidate)]

    def _looked(self, candidate: Candidate, *, may_be_full: bool) -> Trial:
        deployment, load = candidate.deployment, candidate.service.load.faster(self.surge)._replace(is_sampled=True)
        self.simulated += 1
        if load.peak_rate and not self.limits:
            return Trial(candidate, Excess(0.0, 0.0, load.peak_rate / deployment.max_rate(load)))
        outcome = deployment.serve(load_on(deployment, load, Notes()))
        self._latest = {} if load.offered_rate or load.trace else {_key(candidate): outcome}
        trial = self._trial(candidate, outcome, reached := outcome.reached(self._statistic), 0.0)
        if not (load.peak_rate and trial.passes and may_be_full):
            return trial
        return self._trial(candidate, outcome, reached, load.peak_rate / deployment.max_rate(load))

    def _confirmed(self, candidate: Candidate) -> Trial:
        deployment = candidate.deployment
        load = load_on(deployment, candidate.service.load, Notes())
        if not (outcome := self._latest.get(_key(candidate))):
            outcome, self.simulated = deployment.serve(load), self.simulated + 1
        reached = outcome.reached(self._statistic)
        if self.spare and self.limits:
            reached = _under_any_seed(deployment, load, outcome, self._statistic, self.limits)
        share = load.peak_rate * self.surge / deployment.max_rate(load) if load.peak_rate else 0.0
        trial = self._trial(candidate, outcome, reached, share)
        return trial._replace(result=candidate.forecast(outcome)) if trial.passes else trial

    def _trial(self, candidate: Candidate, outcome: Outcome, reached: dict[str, float], share: float) -> Trial:
        excess = Excess.of(reached, self.limits, share)
        return Trial(candidate, excess, outcome.tokens_per_s, outcome.tpot.statistic("mean"))


def _key(candidate: Candidate) -> tuple[object, ...]:
    load, copies = candidate.service.load, candidate.service.serve.redundant_experts  # nothing else varies in a search
    return load.clients, load.requests, copies, candidate.fleet, candidate.prefill, frozenset(candidate.batch.items())


def needs_margin(service: Service) -> bool:
    """A closed loop cannot be overloaded, so only its limits need one, and only if its lengths are drawn."""
    has_limits = service.serve.max_ttft_s or service.serve.max_tpot_s
    return bool(service.load.offered_rate or (has_limits and _is_random(service.load)))


def _is_random(load: Load) -> bool:
    return bool(load.rate or (load.lengths.spread and load.trace is None))


def _under_any_seed(
    deployment: Deployment, load: Load, outcome: Outcome, statistic: str, limits: Mapping[str, float]
) -> dict[str, float]:
    """As `outcome.reached`, with an allowance for other draws of the arrivals and lengths."""
    reached = outcome.reached(statistic)
    if not _is_random(load):
        return reached
    count = len(outcome.ttft.times_s)
    waiting = (load.rate or 0.0) / deployment.pools[0].replicas * outcome.ttft.statistic("mean")
    if load.rate and count >= FEWEST_SLICED and waiting < MOST_WAITING * count / GROUPS:
        errors = {name: _standard_error(each, statistic) for name, each in outcome.samples.items()}
        return {name: reached[name] + SEED_DEVIATIONS * errors[name] for name in reached}
    draws = [reached]

    def bound(deviations: float) -> dict[str, float]:
        columns = {name: np.array([each[name] for each in draws]) for name in reached}
        return {name: float(each.mean() + deviations * each.std(ddof=1)) for name, each in columns.items()}

    for seed in range(load.seed + 1, load.seed + GROUPS):
        draws.append(deployment.serve(load._replace(seed=seed)).reached(statistic))
        if len(draws) == EARLY_DRAWS and max(Excess.of(bound(EARLY_DEVIATIONS), limits, 0.0)) <= 1:
            break
    return bound(DRAW_DEVIATIONS)


def _standard_error(sample: Sample, statistic: str) -> float:
    """By the method of batch means."""
    slices = zip(*(np.array_split(column, GROUPS) for column in sample), strict=True)
    return float(np.std([Sample(*each).statistic(statistic) for each in slices], ddof=1)) / math.sqrt(GROUPS)
