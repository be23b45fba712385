"""The cheapest deployment of one split: the fewest replicas that hold or, with no load given, the most clients."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from flopcast.job.schema import MAX_GPUS
from flopcast.workloads.serving.forecast import Fleet
from flopcast.workloads.serving.loads import REQUESTS_PER_CLIENT
from flopcast.workloads.serving.replica import Role
from flopcast.workloads.serving.result import ServingPrediction
from flopcast.workloads.serving.search.guesses import CLOSED_DOUBT, Guesses, Point, key_of
from flopcast.workloads.serving.search.rental import Nodes
from flopcast.workloads.serving.search.trials import Candidate, Trial, Trials
from flopcast.workloads.serving.search.tuning import MOST_SIZE, ROOMY, WORTH_A_FLAG, Tuner

TRIES, HASTY_TRIES = 3, 2  # settings that are simulated for one number of replicas, at most
FIRST_SKIP, MOST_SKIP = 0.01, 0.04  # the share by which a fleet grows after its full simulation has missed
FLOW_SLACK = 1.2  # the factor by which a simulation may beat a flow without queues, in TPOT and in rate
FAR_FROM_FULL = 0.9  # of the likely capacity: under it, a first look does not simulate the highest rate
POLISHING_TRIES = 5  # the tuning of a closed loop ends after so many settings in a row gain nothing
MOST_SPARE = 1000  # times the fewest replicas: with more, each would be idle almost always
IDLE, IDLE_STEP = (
    10,
    1.05,
)  # past this many times the fewest, one more replica changes little, so sizes grow by a factor
MOST_QUEUED = 2  # full batches of clients for each replica: more would only wait, and make no token cheaper
CLIENTS_STEP = 1.02  # from one closed loop that may be tried to the next
SATURATED = 0.98  # of a replica's highest rate: more clients than that needs only slow each other
NEARLY = 1.05  # the closest deployment has just enough replicas to come this near to a lone request's times


def order_of(result: ServingPrediction) -> tuple[float, bool, float]:
    """By `Trial.cost`. Of two fleets that cost the same, the one without a pipeline leads, and then the quicker."""
    hourly, is_open = result.usd_per_hour or result.gpus, result.max_requests_per_s is not None
    cost = round(hourly, 9) if is_open else hourly / (result.output_tokens_per_s or 1.0)
    return cost, (result.job.plan.pp or 1) > 1, result.latency_s or 0.0


class Sizes:
    """Of one pool of `base`. A size is its replicas or, where the job gives no load, the clients of each replica."""

    def __init__(
        self, trials: Trials, base: Candidate, role: Role, *, has_load: bool = True, may_tune: bool = True
    ) -> None:
        self._trials, self._base, self._role, self._has_load = trials, base, role, has_load
        self.guesses = Guesses(trials, base, role)
        self.tuner, self.degrees = Tuner(self.guesses, may_queue=has_load, may_tune=may_tune), self.guesses.degrees
        service, job = base.service, base.service.job
        given = (job.plan.prefill and job.plan.prefill.dp) if role == "prefill" else job.plan.dp
        self._given = given or (job.system.gpus or 0) // self.degrees.gpus
        self.step = Nodes.of(service.pool(role)).replicas_in_one(self.degrees.gpus)
        self._rate = (service.load.peak_rate or 0.0) * trials.surge
        self.least = max(1, math.ceil(self._rate / self.guesses.best_rate()))

    def candidate(self, size: int) -> Candidate:
        if self._has_load:
            return self._base.with_fleet(self._role, Fleet(self.degrees, size))
        replicas = self._given or self.step
        service = self._base.service.with_clients(size * replicas, REQUESTS_PER_CLIENT * size * replicas)
        return self._base._replace(service=service, fleet=Fleet(self.degrees, replicas))

    def promise(self, *, with_endless_cache: bool = False) -> float:
        """As `Trial.cost`, if no request ever queued and replicas came in fractions."""
        rate, one = self.guesses.best_rate(with_endless_cache=with_endless_cache), self._hourly(1)
        if self._rate:
            return one + (self._hourly(2) - one) * (self._rate / rate - 1)
        return one / rate / self._base.service.load.lengths.output

    def gpus_apart(self) -> tuple[float, float]:
        """About how many GPUs a prefill pool and a decode pool of this split would need, if neither had a queue."""
        limits = self.guesses.limits(key_of(dict(self._base.batch)))
        rates = self.guesses.model.rates_apart(self._trials.limits.get("max_tpot_s", math.inf), limits)
        prefill, decode = (math.ceil(self._rate / rate) * self.degrees.gpus for rate in rates)
        return prefill, decode

    def within(self, bar: float = math.inf) -> Sequence[int]:
        """The sizes that may cost no more than `bar`, the cheapest first."""
        sizes = self._clients() if not self._has_load else [self._given] if self._given else self._replicas
        if bar == math.inf:
            return sizes
        # In a steady state, no settings serve more than a flow without queues does.
        most_rate = self.guesses.best_rate(slack=FLOW_SLACK, with_endless_cache=True)
        first = bisect_left(sizes, self._rate / most_rate) if self._rate and self._base.service.load.is_steady else 0
        return sizes[first : bisect_right(sizes, bar, key=self._least_cost)]

    def cheapest(self, sizes: Sequence[int], *, in_haste: bool = False) -> Trial | None:
        """Each round simulates the smallest size that is likely to hold, or else the next below the best so far.

        `in_haste`, it stops at the first size that holds and has no likely one below it.
        """
        passed: dict[int, Trial] = {}
        tried, tries = Counter[int](), HASTY_TRIES if in_haste else TRIES
        low = failed = 0  # below `low` the model sees no hope, and below `failed` the simulations found none
        skip = FIRST_SKIP / 2
        while (high := min(passed, default=len(sizes))) > low or passed:
            if high <= low:
                if (trial := self.tried(passed.pop(high).candidate, in_full=True)).passes:
                    return trial
                # A large fleet that just misses gains little from one more replica, so each miss skips further.
                low = failed = min(len(sizes) - 1, high + int(high * (skip := min(2 * skip, MOST_SKIP))))
                passed = {index: trial for index, trial in passed.items() if index >= low}
                continue
            index = high - 1 if passed or not tried else min(high - 1, 2 * max(low, *tried) + 1)
            if self._is_likely(sizes[index]):
                index = bisect_left(sizes, True, low, index, key=self._is_likely)
            elif in_haste and passed:
                low = high
                continue
            if tried[index] >= tries:
                low = failed = index + 1
            elif proposal := self.tuner.proposal(self.candidate(sizes[index])):
                low, tried[index] = failed, tried[index] + 1
                if (trial := self.tried(proposal)).passes:
                    passed[index] = trial
            else:
                low = index + 1
        return None

    def polished(self, best: Trial) -> Trial:
        """A closed loop's cost also depends on its settings, and those that held first may throttle it."""
        replicas, sizes = best.candidate.fleet.replicas, self.within()
        size = replicas if self._has_load else (best.candidate.service.load.clients or 1) // replicas
        # The sizes move as simulations correct the model, so its own may be among them no longer.
        smaller_loads = [size, *(each for each in sizes if (each > size if self._has_load else each < size))]
        nearby = [self.candidate(each) for each in (smaller_loads[:2] if self._has_load else smaller_loads[:24:4])]
        for landmark in self.tuner.landmarks(nearby[0]):
            best = self._cheaper(landmark, best) or best
        tries = POLISHING_TRIES
        while tries:
            tries, most_cost = tries - 1, best.cost * (1 - WORTH_A_FLAG)
            if not (proposals := [found for each in nearby if (found := self.tuner.proposal(each, most_cost))]):
                break
            proposal = min(proposals, key=lambda each: self.guesses.at(self.guesses.point_of(each)).likely.rate)
            if trial := self._cheaper(proposal, best):
                best, tries = trial, POLISHING_TRIES
        return best

    def _cheaper(self, candidate: Candidate, best: Trial) -> Trial | None:
        """Its trial, if it holds and saves enough to be worth a flag."""
        saves = self.tried(candidate).cost < best.cost * (1 - WORTH_A_FLAG)
        return trial if saves and (trial := self.tried(candidate, in_full=True)).passes else None

    def closest(self) -> tuple[float, Candidate]:
        """When nothing holds: how far off it is likely to be, and the deployment with as many replicas as help."""
        sizes, count = self.within(), 3 if self._rate else 2  # a closed loop's third figure is its cost
        least = self.tuner.best(self.candidate(sizes[-1])).likely[:count]

        def is_as_near(size: int) -> bool:
            likely = self.tuner.best(self.candidate(size)).likely
            return all(own <= max(ROOMY, NEARLY * best) for own, best in zip(likely, least, strict=False))

        index = bisect_left(sizes, True, 0, len(sizes) - 1, key=is_as_near)
        return max(least), self.tuner.nearest(self.candidate(sizes[index]))

    def tried(self, candidate: Candidate, *, in_full: bool = False) -> Trial:
        if in_full:
            trial = self._trials.judge(candidate)
        else:
            likely = self.guesses.at(self.guesses.point_of(candidate)).likely
            may_be_full = likely.rate > FAR_FROM_FULL or candidate.prefill is not None or candidate.service.load.reuses
            trial = self._trials.look(candidate, may_be_full=may_be_full)
        self.guesses.learn(trial)
        return trial

    def _is_likely(self, size: int) -> bool:
        return self.tuner.nearness(self.tuner.best(self.candidate(size)).likely) <= 1

    def _hourly(self, replicas: int) -> float:
        return self._base.with_fleet(self._role, Fleet(self.degrees, replicas)).usd_per_hour

    def _least_cost(self, size: int) -> float:
        if self._rate:
            return self._hourly(size)
        return self.guesses.at(self.guesses.point_of(self.candidate(size))).hopeful.rate / CLOSED_DOUBT.rate

    @cached_property
    def _replicas(self) -> Sequence[int]:
        load, step = self._base.service.load, self.step
        is_open_ended = self._rate or (load.requests and self._trials.limits)
        most = load.clients or (MOST_SPARE * self.least if is_open_ended else 1)
        fewest = step * max(1, int((load.clients or 0) / (MOST_QUEUED * self._fullest()) / step))
        every = range(fewest, max(fewest, min(most, MAX_GPUS // 2 // self.degrees.gpus)) + 1, step)
        if not self._rate or len(every) <= (busy := IDLE * self.least):
            return every
        powers = range(math.ceil(math.log(len(every) / busy, IDLE_STEP)))
        return [*every[:busy], *sorted({every[int(busy * IDLE_STEP**power)] for power in powers} | {every[-1]})]

    def _fullest(self) -> float:
        """The most requests that a replica can run at once."""
        return self.guesses.limits(key_of(dict(self._base.batch)), MOST_SIZE * self.degrees.attention_ranks).requests

    def _clients(self) -> list[int]:
        """From as many as saturate a replica down to one."""
        batch, most = key_of(dict(self._base.batch)), self._fullest()
        steps = range(int(math.log(most, CLIENTS_STEP)) + 1)
        counts = sorted({1, *(round(most / CLIENTS_STEP**power) for power in steps)})

        def cost(clients: int) -> float:
            return self.guesses.modelled(Point(clients, batch)).rate

        enough = bisect_left(counts, True, key=lambda each: SATURATED * cost(each) <= cost(counts[-1]))
        return counts[enough::-1]
