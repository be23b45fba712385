"""The cheapest fleets on one kind of GPU and in one format, over the ways to split a replica."""

import math
from collections.abc import Iterator
from functools import cache

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.workloads.serving.forecast import Fleet
from flopcast.workloads.serving.replica import Degrees, Role
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.search.guesses import EXACT
from flopcast.workloads.serving.search.sizes import Sizes, order_of
from flopcast.workloads.serving.search.space import fitting, prefill_splits, startable
from flopcast.workloads.serving.search.trials import Candidate, Trial, Trials

AMPLE = 4  # times the fewest replicas: requests then seldom wait
PIPELINE_GAIN = 1.1  # beside its larger cache, a pipeline's one queue may save this factor over its stages' many
LEAST_BALANCED_EP, REDUNDANT_EXPERTS = 16, 32  # as many copies as DeepSeek's own service has, or one for each GPU
BALANCING_GAIN = 1.3  # the largest factor that redundant experts may save
WORTH_POLISHING = 1.04  # times the best cost so far: other settings may make up for that much in a closed loop
TIE = 1e-9


def in_order(trial: Trial) -> tuple[float, bool, float]:
    assert trial.result is not None
    return order_of(trial.result)


class Ranking:
    """Branch and bound over the splits of one pool of `base`. Each is sized only up to the best cost so far."""

    def __init__(
        self, trials: Trials, base: Candidate, role: Role, stages: list[list[Degrees]], *, has_load: bool = True
    ) -> None:
        self._trials, self._base, self._role, self._has_load = trials, base, role, has_load
        self._is_open, self._prior, self._sizes = bool(base.service.load.offered_rate), EXACT, cache(self._sizes_of)
        self._found: dict[Sizes, Trial] = {}
        self._pipelines = {sizes: own[1:] for own in stages if (sizes := self._sizes(own[0]))}
        self.shallowest = sorted(self._pipelines, key=self._promise)

    def cheapest(self) -> Trial | None:
        if (best := self._cheapest()) or not self.shallowest:
            return best
        # The model alone never says that nothing holds: the nearest deployment is simulated, and corrects it.
        sizes, candidate = self._closest()
        self._learn_from(sizes, trial := sizes.tried(candidate))
        if trial.passes and (trial := sizes.tried(candidate, in_full=True)).passes:
            self._found[sizes] = trial
        return self._cheapest()

    def runners_up(self, winner: Trial, bar: float, top: int) -> list[Trial]:
        """The other splits that cost at most `bar`, without pipelines that they do not need."""
        for sizes in self.shallowest:
            costs = sorted(each.cost for each in self._found.values())
            if sizes not in self._found:
                self._size(sizes, bar if len(costs) < top else min(bar, costs[top - 1] * (1 - TIE)), in_haste=True)
        return [each for each in self._found.values() if each is not winner and each.cost <= bar]

    def closest(self) -> Candidate | None:
        return self._closest()[1] if self.shallowest else None

    def sizes_of(self, trial: Trial) -> Sizes:
        return next(sizes for sizes, each in self._found.items() if each is trial)

    def resized(
        self, winner: Trial, start: Candidate, trials: Trials, growth: int = 1, *, may_tune: bool = True
    ) -> Candidate | None:
        """The winner's splits for another load, router or margin, with fewer replicas if they hold.

        With a `growth`, it may take up to that many times as many, and is None if they do not hold.
        """
        known, found = self.sizes_of(winner).guesses, start
        for pool, _ in reversed(start.pools):
            own, most = trials.for_prefill() if pool.role == "prefill" else trials, found.fleet_of(pool.role).replicas
            sizes = Sizes(own, found, pool.role, may_tune=may_tune)
            sizes.guesses.prior = known.ratios[known.point_of(winner.candidate)] if pool.role == self._role else EXACT
            trial = sizes.cheapest(range(sizes.step, growth * most, sizes.step), in_haste=True)
            self._trials.simulated, own.simulated = self._trials.simulated + own.simulated, 0
            if trial is None and growth > 1:
                return None
            found = trial.candidate if trial else found
        return found

    def _cheapest(self) -> Trial | None:
        for sizes in self._contenders():
            best = self._best()
            bar = best.cost * (1 + TIE if self._may_win_a_tie(sizes, best) else 1 - TIE) if best else math.inf
            if (trial := self._size(sizes, bar)) and not self._is_open and trial.cost < WORTH_POLISHING * bar:
                self._found[sizes] = trial = sizes.polished(trial)
            if trial and trial is self._best():
                self._learn_from(sizes, trial)
        return self._best()

    def _contenders(self) -> Iterator[Sizes]:
        """The most promising first. Then a pipeline gets deeper for as long as that promises more."""
        yield from self.shallowest
        for sizes in self.shallowest:
            bar = best.cost if (best := self._best()) else math.inf
            if sizes.promise() < BALANCING_GAIN * bar and (balanced := self._with_redundant_experts(sizes.degrees)):
                yield balanced
        for first in self.shallowest:
            last = first
            for degrees in self._pipelines[first]:
                bar = best.cost if (best := self._best()) else math.inf
                one_replica = self._base.with_fleet(self._role, Fleet(degrees, 1)).usd_per_hour if self._is_open else 0
                is_hopeless = one_replica >= bar or last.promise(with_endless_cache=True) > PIPELINE_GAIN * bar
                if is_hopeless or not (deeper := self._sizes(degrees)):
                    break
                yield deeper
                if deeper.promise() >= last.promise():
                    break
                last = deeper

    def _size(self, sizes: Sizes, bar: float, *, in_haste: bool = False) -> Trial | None:
        sizes.guesses.prior = self._prior
        if not (trial := sizes.cheapest(hopeful := sizes.within(bar), in_haste=in_haste)):
            return None
        if self._is_open and trial.candidate.fleet_of(self._role).replicas == hopeful[0]:
            # The model ruled out fewer replicas, but it had not yet been corrected by a simulation.
            fewer = sizes.within()[: sizes.within().index(hopeful[0])]
            trial = sizes.cheapest(fewer, in_haste=in_haste) or trial
        self._found[sizes] = trial
        return trial

    def _best(self) -> Trial | None:
        return min(self._found.values(), key=in_order, default=None)

    def _learn_from(self, sizes: Sizes, trial: Trial) -> None:
        self._prior = sizes.guesses.ratios[sizes.guesses.point_of(trial.candidate)]

    def _may_win_a_tie(self, sizes: Sizes, best: Trial) -> bool:
        """By `order_of`, as far as the model can tell."""
        same = sizes.within(best.cost * (1 + TIE)) if self._is_open else []
        if not same or sizes.candidate(same[-1]).usd_per_hour < best.cost * (1 - TIE):
            return False
        leader, own = self.sizes_of(best), sizes.tuner.best(sizes.candidate(same[-1])).point
        leading_s = leader.guesses.latency_s(leader.guesses.point_of(best.candidate))
        return (sizes.degrees.pp > 1, sizes.guesses.latency_s(own)) < (leader.degrees.pp > 1, leading_s)

    def _closest(self) -> tuple[Sizes, Candidate]:
        sizes, (_, candidate) = min(((each, each.closest()) for each in self.shallowest), key=lambda each: each[1][0])
        return sizes, candidate

    def _promise(self, sizes: Sizes) -> tuple[float, float]:
        if not self._is_open:
            return sizes.promise(), 0.0
        whole = sizes.within()
        return sizes.candidate(min(max(sizes.least, whole[0]), whole[-1])).usd_per_hour, sizes.promise()

    def _with_redundant_experts(self, degrees: Degrees) -> Sizes | None:
        """For wide expert parallelism that has no copies yet, unless the job says how many it wants."""
        service = self._base.service
        is_wide = degrees.attention_dp and degrees.ep >= LEAST_BALANCED_EP and self._role != "prefill"
        if not is_wide or service.serve.redundant_experts is not None or service.replica(degrees).expert_copies:
            return None
        serve = structs.replace(service.serve, redundant_experts=max(degrees.ep, REDUNDANT_EXPERTS))
        balanced = service.resolved_as(structs.replace(service.job, serve=serve)).with_memory_margin()
        return self._sizes_of(degrees, balanced)

    def _sizes_of(self, degrees: Degrees, service: Service | None = None) -> Sizes | None:
        one = self._base.with_fleet(self._role, Fleet(degrees, 1))
        base = startable(one._replace(service=service or one.service))
        return base and Sizes(self._trials, base, self._role, has_load=self._has_load)


def ranking_of(
    trials: Trials, service: Service, candidates: list[Degrees], *, has_load: bool, is_disaggregated: bool
) -> Ranking:
    """With separate pools, that of the decode pools behind the cheapest prefill pool."""
    base = Candidate(service, Fleet(Degrees(), 1))
    if not is_disaggregated:
        return Ranking(trials, base, "both", fitting(service, candidates), has_load=has_load)
    decodes = fitting(service.pool("decode"), candidates)
    chosen, cost = with_prefill_pool(trials, service, decodes)
    if chosen and cost == math.inf:  # no decode pool makes up for that
        decodes = [[chosen.fleet.degrees]]
    return Ranking(trials, chosen or base, "decode", decodes if chosen else [])


def with_prefill_pool(trials: Trials, service: Service, decodes: list[list[Degrees]]) -> tuple[Candidate | None, float]:
    """The cheapest that meets the limit on TTFT, and its cost. Or else the quickest that fits, at an endless cost."""
    if service.job.system.gpus:
        field = "system.megawatts" if service.job.system.megawatts else "system.gpus"
        raise InputError(f"{field}: a search sizes separate pools itself; leave it out, or fix dp in each plan.")
    pool = service.pool("prefill")
    if not decodes or not (prefills := fitting(pool, prefill_splits(service, decodes))):
        return None, math.inf
    base = Candidate(service, Fleet(Degrees(), 1), Fleet(prefills[-1][0], 1))
    if not (roomy := next(iter(Ranking(trials, base, "decode", decodes).shallowest), None)):
        return None, math.inf
    probes, base = trials.for_prefill(), base._replace(fleet=Fleet(roomy.degrees, AMPLE * roomy.least))
    found = (ranking := Ranking(probes, base, "prefill", prefills)).cheapest()
    trials.simulated += probes.simulated
    if found is None:
        return ranking.closest(), math.inf
    return found.candidate, found.candidate.fleet_of("prefill").gpus * (pool.job.system.usd_per_gpu_hour or 1.0)
