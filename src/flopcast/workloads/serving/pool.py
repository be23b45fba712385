"""Identical replicas that share a load.

A replica's load as a steady flow sets a simulation's length. What several jobs have in common is simulated once: a
faster NIC changes nothing for a replica inside one node.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from flopcast.base.num import Array
from flopcast.job.schema import Routing
from flopcast.workloads.serving.cells import Cell, cells_of, share_of, steady_cell
from flopcast.workloads.serving.loads import Lengths, Load, arriving
from flopcast.workloads.serving.memory import Memory
from flopcast.workloads.serving.replica import Replica, Role
from flopcast.workloads.serving.scheduler import Policy, Requests, Run
from flopcast.workloads.serving.simulation import simulate
from flopcast.workloads.serving.steps import StepTimer

BATCHES_TRIED = 50
CHUNKS_TRIED = (128, 256, 512, 2048)  # tokens: a small chunk may fit in the time that a step takes to read weights
MOST_STEPS_KEPT = 2_000_000  # rows of the runs' logs, of about 120 bytes each
_RUNS: ContextVar[dict[Hashable, Run] | None] = ContextVar("runs", default=None)
FEWEST_STEADY = 3600  # requests in a simulation of a steady state
FEWEST_SAMPLED = 720  # requests in a search's short simulation of a steady state
SETTLED_ROOM = 0.2  # with less of the capacity free, queues settle slowly, and a simulation takes more requests
MOST_RUNS = 5  # the largest factor on the requests of a simulation near the capacity
TAIL_RUNS = 4  # the factor on the requests for a limit on p95 or p99, since tails converge slowly
OPTIMISM = 1.1  # a steady flow's rate times this is above what a simulation shows
FAR_BELOW = 0.6  # under this share of `Server.optimistic_rate`, a search does not simulate the highest rate
MOST_ADMITTED = 4  # times the requests that can finish: more are preempted early, and move the rate by under 1 %
WAVES = 8  # full batches in the simulation that finds the highest rate
FEWEST_ALIKE, FEWEST_VARIED = 400, 4000  # requests that find the highest rate, of equal and of varied lengths
FEWEST_SHARING = 1000  # requests that find it with shared prefixes, where each size of fleet needs its own run
NARROW_SPREAD = 0.2  # of lengths: up to it, a steady flow gives a decode pool's highest rate within about 1 %
OVERLOAD, FILLING_WAVES = 1.05, 2  # arrivals at 1.05 times the highest rate fill the batch within two turnovers
SETTLED_RATE, MOST_TRIES = 0.98, 4  # the highest rate is estimated again until it falls by less than 2 %


class Flow(NamedTuple):
    batch: float
    rate: float  # requests a second


def flows(timer: StepTimer, policy: Policy, lengths: Lengths, most_batch: int) -> list[Flow]:
    """For batches from 1 up. Prompts are spread over all steps or bunched into chunks, whichever is quickest."""
    micro_batches, gain, width = policy.degrees.micro_batches, policy.draft.gain, 1 + policy.draft.tokens
    steps, context = max(1.0, (lengths.output - 1) / gain), lengths.prompt + lengths.output / 2
    cached = lengths.prompt * (1 if policy.prefilled else policy.prefix_hit_rate)
    attention_s = timer.costs.prompt_attention_ratio * (timer.prompt_s(lengths.prompt) - timer.prompt_s(cached))

    def step_s(batch: float, prompt_tokens: float) -> float:
        decodes = batch and max(1.0, batch / micro_batches)
        tokens, routed, _ = policy.step_tokens(decodes, batch, prompt_tokens, prompt_tokens * micro_batches)
        return timer.time_s(tokens, routed, max(1.0, decodes), decodes, context)

    found: list[Flow] = []
    for batch in np.geomspace(1, most_batch, BATCHES_TRIED).tolist():
        arrivals = batch / micro_batches / steps  # in each micro-batch and step
        spread, plain_s = arrivals * (lengths.prompt - cached), step_s(batch, 0)
        # A chunk joins the decodes in what they leave of the budget, or else takes a step of its own.
        beside, least = (0.0, 1.0) if policy.prompts_first else (batch, max(1.0, spread))
        room = policy.batch_tokens - beside / micro_batches * width
        if found and room < least:
            break
        full = max(least, min(room, batch * lengths.prompt))
        chunks = {least, full, *(each for each in CHUNKS_TRIED if least < each < full)}
        token_s = min((step_s(beside, chunk) - (plain_s if beside else 0.0)) / chunk for chunk in chunks)
        each_s = plain_s + spread * token_s + arrivals * attention_s
        found.append(Flow(batch, batch / steps / each_s))
    return found


@contextmanager
def reusing_runs() -> Iterator[None]:
    token = _RUNS.set({})
    try:
        yield
    finally:
        _RUNS.reset(token)


def simulated(requests: Requests, policy: Policy, timer: StepTimer) -> Run:
    """On one replica."""
    if (runs := _RUNS.get()) is None or requests.prefixes is not None:
        return simulate(requests, policy, timer)[0][1]
    key = (timer.prices, policy, *(each.tobytes() if isinstance(each, np.ndarray) else None for each in requests))
    run = runs.get(key) or simulate(requests, policy, timer)[0][1]
    if sum(len(each.free_bytes) for each in (run, *runs.values())) <= MOST_STEPS_KEPT:
        runs[key] = run
    return run


class Served(NamedTuple):
    """One replica's run, and how many replicas it stands for."""

    requests: Requests
    run: Run
    copies: float
    counted: slice | Array = slice(None)  # a steady state leaves out the start and the end

    @property
    def repeats(self) -> Array:
        """The steps that count, of each row of the log: in a steady state, those while its requests are admitted."""
        steps, admitted_s = self.run.steps, self.run.admitted_s[self.counted]
        if len(admitted_s) == len(self.run.admitted_s):
            return steps.repeats
        first_s, last_s = (admitted_s.min(), admitted_s.max()) if len(admitted_s) else (0.0, 0.0)
        starts_s = steps.end_s - steps.each_s * steps.repeats
        return np.asarray((steps.end_s.clip(first_s, last_s) - starts_s.clip(first_s, last_s)) / steps.each_s)


def hit_rates(runs: list[Served]) -> tuple[float, float]:
    """The shares of the prompt tokens that were found on the GPU, and on the host."""
    totals = np.zeros(3)
    for requests, run, copies, counted in runs:
        totals += copies * np.array([run.gpu_hits, run.host_hits, requests.prompts])[:, counted].sum(axis=1)
    return float(totals[0] / totals[2]), float(totals[1] / totals[2])


class Server(Struct, frozen=True, kw_only=True, eq=False, dict=True):
    """A replica with its engine's settings, for one kind of requests."""

    replica: Replica
    timer: StepTimer
    memory: Memory
    policy: Policy
    role: Role
    load: Load
    routing: Routing  # among its pool's replicas

    def _held(self, tokens: float) -> int:
        """How many requests of that length fit, at best."""
        own_tokens = max(1.0, tokens - (0 if self.role == "decode" else self.load.shared_len))
        return self.memory.requests(own_tokens) * self.policy.degrees.attention_ranks

    @property
    def full_batch(self) -> int:
        """About how many requests run at once when the queue is never empty."""
        lengths, policy = self.load.lengths, self.policy
        if self.role == "prefill":
            prompts = int(policy.degrees.micro_batches * policy.batch_tokens / lengths.prompt)
            return max(1, min(policy.batch_size, prompts))
        return max(1, min(policy.batch_size, self._held(lengths.prompt + lengths.output)))

    @property
    def most_running(self) -> int:
        """More than `full_batch`, where requests take their blocks as they grow: they are half done on average."""
        lengths, policy = self.load.lengths, self.policy
        if policy.reserves_output:
            return self.full_batch
        return max(1, min(policy.batch_size, self._held(lengths.prompt + lengths.output / 2)))

    @property
    def steady_batch(self) -> int:
        """Where prompts and decodes share each step's budget, prompts must enter as fast as requests leave."""
        lengths, policy = self.load.lengths, self.policy
        if policy.prompts_first or policy.static or self.role != "both":
            return self.full_batch
        steps, prompt = lengths.output / policy.draft.gain, max(1.0, lengths.prompt * (1 - self.load.best_hit_rate))
        return min(self.full_batch, 1 + int(policy.degrees.micro_batches * policy.batch_tokens * (1 + steps) / prompt))

    @cached_property
    def _flows(self) -> list[Flow]:
        policy = self.policy._replace(prefix_hit_rate=self.load.best_hit_rate)
        return flows(self.timer, policy, self.load.lengths, self.steady_batch)

    @property
    def optimistic_rate(self) -> float:
        """An upper bound on `max_rate` that needs no simulation."""
        return self.max_rate if self.role == "prefill" else OPTIMISM * max(each.rate for each in self._flows)

    @cached_property
    def max_rate(self) -> float:
        """Requests a second with a queue that never empties, if they find all that they could in the cache."""
        load = self.load
        is_uniform = load.lengths.spread <= NARROW_SPREAD and not load.trace and load.sessions.turns == 1
        return self._flows[-1].rate if self.role == "decode" and is_uniform else self._highest_rate(1, 1.0)

    def max_rate_among(self, replicas: int) -> float:
        """The same for one of so many, with the prefixes that the router sends it and the hits that it then has."""
        load = self.load
        if not load.reuses or self.role == "decode":
            return self.max_rate
        groups = share_of(load, 1 / replicas, self.routing).sessions.groups
        if not (load.trace or load.sessions.turns > 1):
            return self._highest_rate(groups, 1.0)
        (on_gpu, on_host), policy = self._hit_rates(replicas), self.policy
        rate = self._highest_rate(groups, min(1.0, (on_gpu + on_host) / load.best_hit_rate))
        if policy.caching and (loaded_bytes := on_host * load.lengths.prompt * policy.request.full_bytes):
            return min(rate, policy.degrees.attention_ranks * policy.caching.host_link_bytes_s / loaded_bytes)
        return rate

    @cached_property
    def _hit_rates(self) -> Callable[[int], tuple[float, float]]:
        """By the number of replicas, from a first look."""
        load = self.load._replace(is_sampled=True)
        if not (load.requests or load.rate):
            load = load._replace(requests=FEWEST_STEADY)
        return cache(lambda replicas: hit_rates(self.serve(load, replicas, lambda requests: requests.delay_s)))

    @cached_property
    def _highest_rate(self) -> Callable[[int, float], float]:
        """By the number of shared prefixes, and the share of requests that find the rest of theirs."""

        @cache
        def highest_rate(groups: int, found: float) -> float:
            load, policy, wave = self.load, self.policy, self.steady_batch
            load = load._replace(sessions=load.sessions._replace(groups=groups))
            is_alike = not (load.lengths.spread or load.trace or load.sessions.turns > 1 or groups > 1)
            fewest_unlike = FEWEST_SHARING if load.reuses else FEWEST_VARIED
            count = max(WAVES * wave, FEWEST_ALIKE if is_alike else fewest_unlike)
            if not policy.reserves_output and self.role == "both" and wave == self.full_batch:
                # It admits far more than can finish together, and its cycle of preemptions is as long.
                admitted = self._held(load.lengths.prompt)
                policy = policy._replace(batch_size=min(policy.batch_size, MOST_ADMITTED * wave))
                count = max(count, WAVES // 2 * min(policy.batch_size, admitted))
            backlog = load.backlog(count, found)
            rate = self._trend(backlog, policy, count // WAVES)
            if is_alike and self.role == "both" and wave == self.policy.batch_size and not policy.static:
                # Sent at once, equal requests move in waves whose prompts share steps. Those that come apart stay so.
                for _ in range(MOST_TRIES):  # the slower they arrive, the further apart
                    spaced = arriving(backlog, OVERLOAD * rate, None if count < FEWEST_STEADY else 0)
                    before, rate = rate, min(rate, self._trend(spaced, policy, FILLING_WAVES * count // WAVES))
                    if rate > SETTLED_RATE * before:
                        break
            return rate

        return highest_rate

    def _trend(self, requests: Requests, policy: Policy, skipped: int) -> float:
        """Of the requests' ends, past the start and the tail."""
        ends_s = np.sort(simulated(self._own(requests), policy, self.timer).end_s)
        middle_s = ends_s[skipped : -2 * self.steady_batch]
        if middle_s[0] == middle_s[-1]:
            return len(ends_s) / float(ends_s[-1])
        return float(np.polyfit(middle_s - middle_s[0], np.arange(len(middle_s)), 1)[0])

    def serve(self, load: Load, replicas: int, delay_s: Callable[[Requests], Array]) -> list[Served]:
        if load.rate and load.is_steady:  # a Poisson stream stays one when it is delayed
            return self._steady_state(load.rate, replicas, self._enough(load, replicas), load.is_sampled, load.seed)
        cells = cells_of(load, replicas, self.routing)
        delayed = (cell._replace(requests=cell.requests._replace(delay_s=delay_s(cell.requests))) for cell in cells)
        return [served for cell in delayed for served in self._served(cell, load.seed)]

    def _enough(self, load: Load, replicas: int) -> int:
        """A queue remembers its past for as long as 1 / (1 - load)^2, and a tail rests on few of the requests."""
        if load.is_sampled:
            return FEWEST_SAMPLED * (TAIL_RUNS if load.limits_tail else 1)
        busy = (load.rate or 0.0) / replicas / self.max_rate_among(replicas)
        memory = (SETTLED_ROOM / max(1e-3, 1 - busy)) ** 2
        return round(FEWEST_STEADY * max(TAIL_RUNS if load.limits_tail else 1, min(MOST_RUNS, memory)))

    @cached_property
    def _steady_state(self) -> Callable[[float, int, int, bool, int], list[Served]]:
        """A search asks for one pool's again and again while it sizes the other."""

        @lru_cache(maxsize=8)
        def steady_state(rate: float, replicas: int, fewest: int, is_sampled: bool, seed: int) -> list[Served]:
            load = self.load._replace(rate=rate, requests=None, seed=seed, is_sampled=is_sampled)
            enough = (flow.batch for flow in self._flows if flow.rate >= OPTIMISM * rate / replicas)
            return self._served(
                steady_cell(load, replicas, self.routing, next(enough, self.steady_batch), fewest), seed
            )

        return steady_state

    def _served(self, cell: Cell, seed: int) -> list[Served]:
        requests, own, (first_s, last_s) = cell.requests, self._own(cell.requests), cell.counted_s
        if cell.replicas == 1:
            runs = [(requests, simulated(own, self.policy, self.timer))]
        else:
            routed = simulate(own, self.policy, self.timer, min(cell.replicas, len(own.prompts)), self.routing, seed)
            prompts, outputs, delay_s = requests.prompts, requests.outputs, requests.delay_s
            runs = [(Requests(prompts[rows], outputs[rows], run.sent_s, delay_s[rows]), run) for rows, run in routed]
        return [
            Served(given, run, cell.copies, (first_s <= run.sent_s) & (run.sent_s <= last_s)) for given, run in runs
        ]

    def _own(self, requests: Requests) -> Requests:
        """What this pool does of them. A decode pool gets each request's whole cache."""
        if self.role == "prefill":
            return requests._replace(outputs=np.ones_like(requests.outputs))
        return requests._replace(prefixes=None) if self.role == "decode" else requests


class Pool(NamedTuple):
    server: Server
    replicas: int

    @property
    def gpus(self) -> int:
        return self.replicas * self.server.replica.degrees.gpus

    def max_rate(self, load: Load) -> float:
        """A search need not simulate it while the load is far below."""
        if load.is_sampled and (load.peak_rate or 0) < FAR_BELOW * self.replicas * self.server.optimistic_rate:
            return self.replicas * self.server.optimistic_rate
        return self.replicas * self.server.max_rate_among(self.replicas)
