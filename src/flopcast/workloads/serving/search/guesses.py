"""What a split would reach under any load and settings: the queueing model, as its simulations so far correct it."""

import math
from functools import cache
from typing import NamedTuple

from flopcast.workloads.serving import defaults
from flopcast.workloads.serving.loads import REQUESTS_PER_CLIENT
from flopcast.workloads.serving.replica import Role
from flopcast.workloads.serving.search.queueing import BUSIEST, Estimate, Limits, QueueModel
from flopcast.workloads.serving.search.space import LEAN_BATCHES, leaner
from flopcast.workloads.serving.search.trials import POLL, SIZE, TOKENS, Candidate, Excess, Trial, Trials

# By these factors, the model may be too pessimistic. It knows less of the waves in which a closed loop's prompts come.
OPEN_DOUBT, CLOSED_DOUBT = Excess(ttft=1.4, tpot=1.07, rate=1.05), Excess(ttft=2.5, tpot=1.08, rate=1.03)
MOST_QUEUE_DOUBT = 2.0  # near the capacity, the doubt about TTFT grows by up to this factor
EXACT = Excess(1.0, 1.0, 1.0)
POLLS = (8, 32)  # the steps between two looks at the queue that a search tries, beside the engine's own
SET_BY_PREFILL = 0.5  # the model of a decode pool has this TTFT, over its limit, whatever its load

Batch = tuple[tuple[str, int], ...]  # the settings that a search chose, as a key


class Point(NamedTuple):
    """What differs between the deployments of one split."""

    load: float  # of one replica: requests a second, or clients
    batch: Batch


class Guess(NamedTuple):
    """In a closed loop, which cannot be overloaded, each `rate` stands for the cost."""

    point: Point
    likely: Excess
    hopeful: Excess  # if all doubt goes its way


def key_of(batch: dict[str, int]) -> Batch:
    return tuple(sorted(batch.items()))


class Guesses:
    """For one pool of `base`. Until it is simulated, the `prior` corrects the model."""

    def __init__(self, trials: Trials, base: Candidate, role: Role) -> None:
        self.trials, self.base, self.role, self.prior = trials, base, role, EXACT
        service, self.usual, self.degrees = base.service, base.settings, base.fleet_of(role).degrees
        self._server = server = service.server(self.degrees, self.usual, role)
        statistic, self.is_open = service.serve.limits_on or "mean", bool(service.load.offered_rate)
        self.model = QueueModel(server.timer, server.policy, service.load, statistic, decodes=role != "prefill")
        self.may_poll = role == "both" and service.engine.launch.polls and service.serve.poll_steps is None
        self.ratios: dict[Point, Excess] = {}  # of each simulation's figures to the model's
        self._exactly_held: dict[Batch, float] = {}
        self.modelled, self.limits, self._freed = cache(self._modelled), cache(self._limits), cache(self._freed_by)

    def point_of(self, candidate: Candidate) -> Point:
        load, replicas = candidate.service.load, candidate.fleet_of(self.role).replicas
        batch = key_of(dict(candidate.batch))
        if load.peak_rate:
            return Point(load.peak_rate * self.trials.surge / replicas, batch)
        total = load.clients or load.requests
        return Point(math.ceil(total / replicas) if total else REQUESTS_PER_CLIENT * self.limits(batch).requests, batch)

    def learn(self, trial: Trial) -> None:
        point, measured = self.point_of(trial.candidate), trial.excess
        if not self.is_open:
            measured = measured._replace(rate=trial.cost)
        elif self.role != "both" and measured.rate <= 1:  # that may be the other pool's
            measured = measured._replace(rate=0.0)
        known = self._nearest(point)[1]  # stands in for what this simulation has not measured
        columns = zip(measured, self.modelled(point), known, strict=True)
        self.ratios[point] = Excess(*(found / model if found and model else old for found, model, old in columns))

    def refine(self, candidate: Candidate) -> None:
        """From now on, with what its cache really holds."""
        if (batch := key_of(dict(candidate.batch))) not in self._exactly_held:
            self._exactly_held[batch] = max(1.0, self._held_by(candidate))
            self.modelled.cache_clear()
            self.limits.cache_clear()

    def at(self, point: Point) -> Guess:
        """The nearest simulation's correction holds in full at its own point, and gives way to doubt further off."""
        (distance, ratios), (ttft, tpot, rate) = self._nearest(point), self.modelled(point)
        doubt, untrusted = (OPEN_DOUBT if self.is_open else CLOSED_DOUBT), 1 - math.exp(-distance)
        busy = min(BUSIEST, rate) if self.is_open else 0.0  # near the capacity, doubt about that moves TTFT far
        ttft_doubt = doubt.ttft * min(MOST_QUEUE_DOUBT, (1 - busy / doubt.rate) / (1 - busy))
        if self.is_open and tpot and ratios.tpot > 1:  # bursts raise TPOT only as far as the batch limits let them
            slowest = self.model.slowest_tpot_s(self.limits(point.batch)) / self.trials.limits["max_tpot_s"]
            ratios = ratios._replace(tpot=max(ratios.tpot ** (1 - untrusted), min(ratios.tpot, slowest / tpot)))
        likely = Excess(ttft * ratios.ttft, tpot * ratios.tpot, rate * ratios.rate)
        # A queue that one simulation ran into may be gone elsewhere, but its other errors are likely to remain in part.
        hopeful = Excess(
            likely.ttft / (max(1.0, ratios.ttft) * ttft_doubt) ** untrusted,
            likely.tpot / (math.sqrt(max(1.0, ratios.tpot)) * doubt.tpot) ** untrusted,
            likely.rate / (math.sqrt(max(1.0, ratios.rate)) * doubt.rate) ** untrusted,
        )
        return Guess(point, likely, hopeful)

    def best_rate(self, *, slack: float = 1.0, with_endless_cache: bool = False) -> float:
        """Of one replica within the limit on TPOT, if no request ever queued."""
        usual, tpot_s = self.limits(key_of(dict(self.base.batch))), self.trials.limits.get("max_tpot_s", math.inf)
        if with_endless_cache:
            most = (self.usual.max_batch_size or 1) * self.degrees.micro_batches
            usual = usual._replace(requests=max(usual.requests, most))
        if self.may_poll:  # prompts that wait for the next look at the queue share their steps
            usual = usual._replace(poll_steps=max(POLLS))
        budgets = [usual._replace(tokens=usual.tokens / each) for each in (1, 4, 16)]
        if self.role == "both" and self.degrees.attention_dp and self.base.service.serve.max_batch_tokens is None:
            budgets += self.model.budgets_near(slack * tpot_s, budgets[-1])
        return slack * max(self.model.rate_within(slack * tpot_s, each) for each in budgets)

    def latency_s(self, point: Point) -> float:
        """Of a whole request under an open load, by the model alone."""
        found = self.model.open(point.load, self.limits(point.batch))
        return found.ttft_s + found.tpot_s * (self.base.service.load.lengths.output - 1)

    def closed(self, point: Point) -> Estimate:
        load = self.base.service.load
        if not load.clients:  # all come at once
            return self.model.closed(point.load, point.load, self.limits(point.batch))
        turns = max(1.0, (load.requests or 1) / load.clients)
        return self.model.closed(point.load, turns * point.load, self.limits(point.batch, int(point.load)))

    def held(self, tokens: float, size: int) -> float:
        """Requests in the cache of one attention rank. Smaller limits leave it more memory, about in proportion."""
        usual_tokens, usual_size = self.usual.max_batch_tokens or 1, self.usual.max_batch_size or 1
        held = self._held_by(self.base)
        if tokens != usual_tokens and math.isfinite(tokens):
            held += self._freed(TOKENS) * (usual_tokens - tokens)
        return max(1.0, held + self._freed(SIZE) * (usual_size - size) if size < usual_size else held)

    def _freed_by(self, name: str) -> float:
        """Requests, for each token or place in the batch that is given up."""
        lean = leaner(self.base, {name: LEAN_BATCHES[-1][name]})
        given_up = getattr(self.usual, name) - getattr(lean.settings, name)
        return float(given_up and (self._held_by(lean) - self._held_by(self.base)) / given_up)

    def _held_by(self, candidate: Candidate) -> float:
        """Requests are half done on average, unless the engine reserves their whole length."""
        service, model = candidate.service.pool(self.role), self.model
        memory = self._server.memory if candidate is self.base else service.memory(self.degrees, candidate.settings)
        tokens = model.prompt_tokens + model.output_tokens / (1 if self._server.policy.reserves_output else 2)
        return min(memory.paged_bytes / max(1.0, memory.paged_request.bytes(tokens)), memory.state_requests)

    def _limits(self, batch: Batch, clients: int = 0) -> Limits:
        """As `Service.server` would set them, but without working out the memory again."""
        serve, policy, chosen = self.base.service.serve, self._server.policy, dict(batch)
        budget = chosen.get(TOKENS, serve.max_batch_tokens)
        size = chosen.get(SIZE, serve.max_batch_size) or defaults.batch_size(self._server.replica, clients, budget)
        tokens = math.inf if policy.static else budget or policy.batch_tokens
        requests = min(size, self._exactly_held.get(batch) or self.held(tokens, size)) * self.degrees.attention_ranks
        if not policy.prompts_first:
            requests = min(requests, tokens / (1 + policy.draft.tokens) * self.degrees.micro_batches)
        return Limits(tokens, max(1.0, requests), chosen.get(POLL, policy.poll_steps))

    def _modelled(self, point: Point) -> Excess:
        load, allowed = self.base.service.load, self.trials.limits
        if load.peak_rate:
            share = point.load / load.peak_rate  # of the requests, that one replica gets
            burstiness = 1.0 if self._server.routing == "random" else min(1.0, share)  # any other router evens them out
            requests = share * (load.requests or math.inf)
            found = self.model.open(point.load, self.limits(point.batch), burstiness, requests)
            rate = point.load / found.rate
        else:
            found = self.closed(point)
            rate = self.base.usd_per_hour / self.base.fleet.replicas / (found.rate * load.lengths.output)
        excess = Excess.of({"max_ttft_s": found.ttft_s, "max_tpot_s": found.tpot_s}, allowed, rate)
        return excess._replace(ttft=SET_BY_PREFILL) if self.role == "decode" and excess.ttft else excess

    def _nearest(self, point: Point) -> tuple[float, Excess]:
        """The distance to a simulation, and its ratios. From about 1 on, it tells little about this point."""
        ours, size, found = self.limits(point.batch), dict(point.batch).get(SIZE), (math.inf, self.prior)
        for other, ratios in self.ratios.items():
            theirs, other_size = self.limits(other.batch), dict(other.batch).get(SIZE)
            distance = 2 * _apart(point.load, other.load) + _apart(ours.tokens, theirs.tokens) / 2
            distance += _apart(ours.poll_steps, theirs.poll_steps) / 4
            distance += 2 * _apart(size, other_size) if size and other_size else 0.5 if size or other_size else 0.0
            found = min(found, (distance, ratios))
        return found


def _apart(one: float, other: float) -> float:
    return 0.0 if one == other else abs(math.log(one / other))
