"""A queueing model of one replica. It takes microseconds, and tells a search which deployments to simulate.

It never decides that a deployment holds, and no figure that users see comes from it.
"""

from bisect import bisect_left
from functools import cache
from math import ceil, exp, expm1, inf, log, log2, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from flopcast.workloads.serving.loads import Load
from flopcast.workloads.serving.scheduler import Policy
from flopcast.workloads.serving.steps import StepTimer

BATCHES = [0.02 * 1.4**power for power in range(60)]  # between two of them, a step's time is taken to be linear
BUSIEST = 0.99  # of the capacity: an overloaded queue is estimated at this load, so that its figures stay finite
LENGTHS_SAMPLED, BISECTIONS = 1024, 14
FEWEST_TOKENS, LARGEST_BUDGET = 32, 2.0**26  # the second stands for no budget
FULL_STEP = 32  # prompts: more in one step are no cheaper each
NORMAL = NormalDist()


class Limits(NamedTuple):
    """The scheduler's settings."""

    tokens: float  # the budget of each micro-batch
    requests: float  # that the whole replica can run at once, by its batch size and its cache
    poll_steps: int


class Estimate(NamedTuple):
    ttft_s: float
    tpot_s: float
    rate: float  # requests a second: the most that it can serve, or in a closed loop those that it does


class Flow(NamedTuple):
    """A replica that always runs the same number of requests."""

    plain_s: float  # a step without prompts
    mixed_s: float  # a step with prompts
    step_s: float  # from one decode step to the next, on average
    prefill_s: float  # from the start of a prompt to its first token
    service_s: float  # what a prompt takes of one micro-batch's time, when others wait to fill the budget
    rate: float


class QueueModel:
    def __init__(self, timer: StepTimer, policy: Policy, load: Load, statistic: str, *, decodes: bool) -> None:
        self._timer, self._policy, lengths = timer, policy, load.lengths
        self._decodes = decodes and lengths.output > 1
        self._steps = max(1.0, (lengths.output - 1) / policy.draft.gain) if decodes else 1.0
        prompts, outputs = load.sample(LENGTHS_SAMPLED)[:2]
        # Long answers stay longer, so they make up more of a batch than of the load.
        prompt_tokens = lengths.prompt * float(np.average(prompts, weights=outputs) / prompts.mean())
        self.prompt_tokens = max(1.0, prompt_tokens - (0 if policy.prefilled else load.shared_len))  # its own
        self.output_tokens = lengths.output * float(np.average(outputs, weights=outputs) / outputs.mean())
        from_l2 = policy.caching.l2_time_ratio if policy.caching else 1.0  # where the shared ones are read
        self._context = max(
            self.prompt_tokens + self.output_tokens / 2, from_l2 * (prompt_tokens + self.output_tokens / 2)
        )
        cached = min(lengths.prompt - 1, lengths.prompt * load.best_hit_rate)
        self._prompt = 0.0 if policy.prefilled else lengths.prompt - cached
        self._attention_s = timer.prompt_s(lengths.prompt) - timer.prompt_s(cached)
        self._shares_steps = self._decodes and not (policy.prompts_first or policy.static)
        self._front_end_s = timer.costs.front_end_s + timer.costs.tokenizer_s * lengths.prompt
        self._spread = float(prompts.std() / prompts.mean())
        self._moves_in_waves = not (load.offered_rate or self._spread or load.sessions.turns > 1)
        self._beyond = None if statistic == "mean" else 1 - int(statistic[1:]) / 100  # the share of slower requests
        self._deviations = -NORMAL.inv_cdf(self._beyond or 0.5)
        self._flow, self._plain_s = cache(self._flow_of), cache(self._plain_step_s)

    def most_rate(self, limits: Limits) -> float:
        return self._flow(self.fullest(limits), limits.tokens, limits.poll_steps).rate

    def slowest_tpot_s(self, limits: Limits) -> float:
        """Under any load."""
        return self._slowest_step_s(limits) / self._policy.draft.gain if self._decodes else 0.0

    def rate_within(self, tpot_s: float, limits: Limits) -> float:
        """Of the largest steady batch whose steps are quick enough, or else of one request."""
        fullest, most_s = self.fullest(limits), tpot_s * self._policy.draft.gain if self._decodes else inf

        def flow(batch: float) -> Flow:
            return self._flow(min(batch, fullest), limits.tokens, limits.poll_steps)

        batches = BATCHES[bisect_left(BATCHES, min(1.0, fullest)) : bisect_left(BATCHES, fullest) + 1]
        index = bisect_left(batches, most_s, 1, key=lambda batch: flow(batch).step_s)
        low, high = flow(batches[index - 1]), flow(batches[min(index, len(batches) - 1)])
        share = (most_s - low.step_s) / (high.step_s - low.step_s) if low.step_s < most_s < high.step_s else 0.0
        return low.rate + share * (high.rate - low.rate)

    def budgets_near(self, tpot_s: float, limits: Limits) -> list[Limits]:
        """Of ever smaller token budgets, the two between which a full step becomes quick enough.

        All ranks of a wide replica wait for any one's chunk of a prompt, so it may serve far more with tiny chunks.
        """
        count = int(log2(limits.tokens / FEWEST_TOKENS)) if self._shares_steps and limits.tokens < inf else 0
        halved = [limits._replace(tokens=limits.tokens / 2**power) for power in range(count + 1)]
        index = bisect_left(halved, True, key=lambda each: self.slowest_tpot_s(each) <= tpot_s) if count > 0 else 0
        return halved[max(1, index - 1) : index + 1]

    def rates_apart(self, tpot_s: float, limits: Limits) -> tuple[float, float]:
        """Requests a second if it ran only prompts, and if it ran only decode steps that are quick enough."""
        ranks, tokens = self._policy.degrees.micro_batches, min(limits.tokens, FULL_STEP * self._prompt)
        prefill_rate = ranks * tokens / self._prompt / self._step_s(0.0, tokens, ranks * tokens)
        batches = BATCHES[: bisect_left(BATCHES, limits.requests)]
        batch = batches[max(1, bisect_left(batches, tpot_s * self._policy.draft.gain, key=self._plain_s)) - 1]
        return prefill_rate, batch / self._steps / self._plain_s(batch)

    def batch(self, rate: float, limits: Limits) -> float:
        """The requests that run at once, on average."""
        return self._balance(min(rate, BUSIEST * self.most_rate(limits)), limits)[0]

    def open(self, rate: float, limits: Limits, burstiness: float = 1.0, requests: float = inf) -> Estimate:
        """So many `requests` arrive at `rate`. `burstiness` is their gaps' variance over the squared mean gap."""
        most = self.most_rate(limits)
        rate = min(rate, BUSIEST * most)
        batch, flow, slope_s, plain_slope_s = self._balance(rate, limits)
        # A slower step holds more requests, which slow it further: a change is divided by this share.
        damping = max(0.05, 1 - rate * self._steps * slope_s)
        variance = (burstiness + self._spread**2) / 2
        # A request waits for a place in the batch (Halfin and Whitt 1981), and then for other prompts.
        deviation = sqrt(max(1e-9, batch * max(0.1, burstiness)) / damping)
        room = max(0.0, (limits.requests - batch) / deviation)
        is_full = 1 / (1 + room * NORMAL.cdf(room) / NORMAL.pdf(room)) if room < 6 else 0.0
        # That approximation is too low for a batch with few places, which are all taken about this often.
        is_full = max(is_full, min(1.0, batch / limits.requests) ** (limits.requests / max(0.1, burstiness)))
        ranks = self._policy.degrees.micro_batches
        busy = min(BUSIEST, rate * flow.service_s / ranks)
        is_busy = busy ** (sqrt(2 * (ranks + 1)) - 1)  # Sakasegawa 1977
        prompts_s = variance * flow.service_s / ranks / (1 - busy)
        wait_s = self._wait_s(is_full, max(0.25, variance) / (most - rate)) + self._wait_s(is_busy, prompts_s)
        # It also waits for the scheduler's next look at the queue, and for one more step if that is planned already.
        wait_s += min(1.0, batch) * (1 - busy) * flow.plain_s * limits.poll_steps / 2
        if self._policy.async_scheduling:
            wait_s += min(1.0, batch) * (1 - busy) * flow.plain_s + busy * flow.mixed_s
        # Its steps also carry its own decodes, and the prompts that arrived during its prefill. A full batch has no
        # room for those, and one prompt fewer.
        prompt_slope_s = max(0.0, slope_s - plain_slope_s)
        own_s = (plain_slope_s + prompt_slope_s * min(1.0, rate * flow.prefill_s)) / damping
        step_s = flow.step_s + (1 - is_full) * own_s - is_full * prompt_slope_s
        step_s += slope_s * (min(self._deviations * deviation, self.fullest(limits) - batch, requests - batch))
        step_s = min(max(flow.plain_s if batch < requests else 0.0, step_s), self._slowest_step_s(limits))
        return self._estimate(flow, wait_s, step_s, most)

    def closed(self, clients: float, requests: float, limits: Limits) -> Estimate:
        """So many `requests` in all, of which `clients` are in flight."""
        batch = min(clients, self.fullest(limits))
        flow = self._flow(batch, limits.tokens, inf if self._moves_in_waves else limits.poll_steps)
        # The first prompts all come at once. So do later ones if their lengths are equal, and decodes wait for them.
        wave_s = max(0.0, batch * flow.service_s / self._policy.degrees.micro_batches - flow.prefill_s)
        in_waves = 1.0 if self._moves_in_waves and not self._shares_steps else batch / requests
        wait_s = wave_s * (in_waves / 2 if self._beyond is None else max(0.0, 1 - self._beyond / in_waves))
        others = max(0.0, batch - 1) / batch  # the share of the prompts' time that passes while a request decodes
        if self._moves_in_waves and wave_s + flow.prefill_s:
            others = wave_s / (wave_s + flow.prefill_s) * (1.0 if self._shares_steps else 1 - (self._beyond or 0.5))
        queued = (clients - batch) * (1 - clients / requests * (self._beyond or 0.5))
        step_s = flow.plain_s + others * (flow.step_s - flow.plain_s)
        return self._estimate(flow, wait_s + queued / flow.rate, step_s, flow.rate)

    def _estimate(self, flow: Flow, wait_s: float, step_s: float, rate: float) -> Estimate:
        longer = 1.0 if self._beyond is None else 1 / sqrt(1 + self._spread**2) + self._deviations * self._spread
        tpot_s = step_s / self._policy.draft.gain if self._decodes else 0.0
        return Estimate(self._front_end_s + wait_s + longer * flow.prefill_s, tpot_s, rate)

    def _wait_s(self, chance: float, mean_s: float) -> float:
        """A request waits with this chance, and then for an exponential time."""
        return mean_s * (chance if self._beyond is None else log(max(1.0, chance / self._beyond)))

    def fullest(self, limits: Limits) -> float:
        """Where prompts and decodes share the budget, prompts must enter as fast as requests leave."""
        if not self._shares_steps:
            return limits.requests
        tokens = self._prompt / self._steps + 1 + self._policy.draft.tokens  # of a request, in each step
        return min(limits.requests, self._policy.degrees.micro_batches * limits.tokens / tokens)

    def _slowest_step_s(self, limits: Limits) -> float:
        """In a full batch, all prompts but its own get in a request's way. Under a full budget, every step has one."""
        flow = self._flow(batch := self.fullest(limits), limits.tokens, limits.poll_steps)
        others = (batch - 1) / batch if batch == limits.requests else 1.0
        return flow.plain_s + others * (flow.step_s - flow.plain_s)

    def _balance(self, rate: float, limits: Limits) -> tuple[float, Flow, float, float]:
        """The batch whose flow has this rate, that flow, and what a request adds to its mean and its plain step."""
        fullest = self.fullest(limits)

        def at(index: int) -> tuple[float, Flow]:
            batch = min(fullest, BATCHES[index])
            return batch, self._flow(batch, limits.tokens, limits.poll_steps)

        last = max(1, bisect_left(BATCHES, fullest))
        above = bisect_left(range(last), rate, 1, key=lambda index: at(index)[1].rate)
        (few, low), (many, high) = at(above - 1), at(above)
        width = max(1e-9, many - few)
        slope_s = max(0.0, high.step_s - low.step_s) / width
        plain_slope_s = max(0.0, high.plain_s - low.plain_s) / width
        # Little's law: batch = rate x steps x step_s.
        lacking = rate * self._steps * low.step_s - few
        share = min(1.0, max(0.0, lacking / width / max(1e-9, 1 - rate * self._steps * slope_s)))
        flow = Flow(*[one + share * (other - one) for one, other in zip(low, high, strict=True)])
        return min(few + share * width, rate * self._steps * flow.step_s), flow, slope_s, plain_slope_s

    def _flow_of(self, batch: float, budget: float, poll_steps: float) -> Flow:
        policy, prompt, plain_s = self._policy, self._prompt, self._plain_s(batch)
        if not prompt:
            return Flow(plain_s, plain_s, plain_s, 0.0, 0.0, batch / self._steps / plain_s)
        ranks, arrivals = policy.degrees.micro_batches, batch / self._steps  # in each decode step
        running = batch if self._shares_steps else 0.0
        room = max(1.0, min(budget, LARGEST_BUDGET) - running / ranks * (1 + policy.draft.tokens))
        chunk = min(prompt, room)
        chunks, fewest_steps = arrivals * prompt / chunk, arrivals * prompt / (ranks * room)

        def mixed_step_s(prompt_steps: float) -> float:
            total = arrivals * prompt / prompt_steps
            return self._step_s(running, min(room, max(chunk, (total + (ranks - 1) * chunk / 2) / ranks)), total)

        # Steps with prompts, for each decode step. Chunks that arrive between two looks at the queue share them.
        gathered = min(self._steps, max(poll_steps, min(policy.hold_steps, ranks / arrivals)))
        prompt_steps = max((1 - exp(-chunks * gathered)) / gathered, fewest_steps)
        if self._decodes and not self._shares_steps and chunks > fewest_steps and poll_steps < inf:
            pieces, piece_s = prompt / chunk, mixed_step_s(prompt_steps)
            prompt_steps = max(fewest_steps, min(chunks, _prompts_first(arrivals, pieces, piece_s, plain_s, gathered)))
        mixed_s = mixed_step_s(prompt_steps)
        step_s = plain_s + prompt_steps * (mixed_s - (plain_s if running else 0.0))
        full = min(room, FULL_STEP * prompt)
        service_s = (
            prompt / full * (mixed_s if ranks == 1 and full == chunk else self._step_s(running, full, ranks * full))
        )
        return Flow(plain_s, mixed_s, step_s, prompt / chunk * mixed_s, service_s, arrivals / step_s)

    def _plain_step_s(self, batch: float) -> float:
        return self._step_s(batch, 0.0, 0.0) if self._decodes else 0.0

    def _step_s(self, running: float, prompt_tokens: float, all_prompt_tokens: float) -> float:
        """As the scheduler prices a step, by its busiest micro-batch."""
        ranks = self._policy.degrees.micro_batches
        decodes = running and max(1.0, (running + (ranks - 1) / 2) / ranks)
        tokens, routed, _ = self._policy.step_tokens(
            decodes, running and max(1.0, running), prompt_tokens, all_prompt_tokens
        )
        prompts = prompt_tokens and prompt_tokens / self._prompt
        sizes = tokens, routed, decodes + ceil(prompts), decodes, self._context, prompt_tokens
        return self._timer.time_s(*sizes, prompts * self._attention_s)


def _prompts_first(arrivals: float, pieces: float, piece_s: float, plain_s: float, gathered: float) -> float:
    """The steps of prompts for each decode step, where decodes wait until no prompt is left.

    A run of such steps is the busy period of an M/D/infinity queue, whose length grows exponentially with the arrivals
    during one prefill. Those are found by bisection, so that `arrivals` come in all.
    """
    low, high, steps = 0.0, min(50.0, arrivals * pieces * piece_s / plain_s), 0.0
    for _ in range(BISECTIONS):
        during = (low + high) / 2
        rate = during / (pieces * piece_s)
        steps = -expm1(-rate * gathered * plain_s) / gathered * expm1(during) / during * (pieces + during / 2)
        low, high = (during, high) if rate * (plain_s + steps * piece_s) < arrivals else (low, during)
    return steps
