"""One replica's scheduler, request by request. A run of like steps is planned as one, and an arrival cuts it short."""

import struct
from collections import deque
from functools import cached_property
from heapq import heappop, heappush, heapreplace
from math import ceil, frexp, inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from flopcast.base.num import Array
from flopcast.workloads.serving.kv_cache import Caching, PrefixCache, PrefixTree, prefix_tree
from flopcast.workloads.serving.memory import KVCacheSize
from flopcast.workloads.serving.replica import Degrees, Draft
from flopcast.workloads.serving.steps import Steps, StepTimer

SHORTEST_JUMP = 256  # a run of decode steps may add this many tokens, or double the context
_pack_row = struct.Struct(f"{len(Steps._fields) + 1}d").pack  # a row of `Steps`, and the free bytes


class Policy(NamedTuple):
    batch_tokens: float  # of each micro-batch
    batch_size: int  # requests, of the whole replica
    pool_bytes: float  # the KV cache of the whole replica
    request: KVCacheSize
    degrees: Degrees = Degrees()
    draft: Draft = Draft()
    static: bool = False  # nothing joins a batch once it has started
    chunked_prefill: bool = True
    prompts_first: bool = False  # decodes wait while there is a prompt to run
    reserves_output: bool = False  # and so never preempts
    async_scheduling: bool = False  # a step is chosen while the one before it runs
    hold_steps: int = 0  # prompts wait this long for enough others to fill all micro-batches
    poll_steps: int = 1  # while it decodes, it looks for new requests this often
    prefix_hit_rate: float = 0.0
    prefilled: bool = False  # requests come with their cache and their first token
    caching: Caching | None = Caching()  # None without prefix caching

    def step_tokens(
        self, decodes: float, all_decodes: float, prefill: float = 0, all_prefill: float = 0
    ) -> tuple[float, float, float]:
        """The tokens of the busiest micro-batch, those that share an MoE layer, and those of the whole replica.

        The arguments are decoding requests and prompt tokens, in the busiest micro-batch and in all together.
        """
        width = 1 + self.draft.tokens
        tokens, total = decodes * width + prefill, all_decodes * width + all_prefill
        in_stage = total / self.degrees.pp
        return tokens, in_stage if in_stage > tokens else tokens, total


class Requests(NamedTuple):
    prompts: Array
    outputs: Array
    sent_s: Array  # of the first requests only; each later one is a turn, or is sent when a session ends
    delay_s: Array  # from then until the scheduler sees it
    prefixes: PrefixTree | None = None
    next_turns: Array | None = None  # the request that is sent after this one ends, or -1
    pause_s: Array | None = None  # before a later turn is sent
    cached: Array | None = None  # prompt tokens that count as cached, whatever the cache holds


class Run(NamedTuple):
    sent_s: Array
    admitted_s: Array
    first_s: Array
    end_s: Array
    gpu_hits: Array  # prompt tokens
    host_hits: Array
    steps: Steps
    preemptions: int
    free_bytes: Array  # of the KV cache, as each row of `steps` ends and before its finished requests leave


class Ledger:
    """What is known of each request, on whichever replica. Lists are quicker than arrays, one item at a time."""

    def __init__(self, requests: Requests, policy: Policy, replicas: int) -> None:
        prompts, outputs, size = requests.prompts, requests.outputs, policy.request
        self.prompts: list[int] = prompts.tolist()
        self.outputs: list[int] = outputs.tolist()
        held_bytes = size.bytes if policy.reserves_output else size.fixed_bytes
        self.held_bytes: list[float] = held_bytes(prompts + outputs).tolist()  # apart from what grows with the context
        given = policy.prefix_hit_rate * prompts if requests.cached is None else requests.cached
        self.given_hits: list[int] = np.minimum(prompts - 1, given).astype(int).tolist()
        self.gpu_hits, self.host_hits = [0] * len(prompts), [0] * len(prompts)
        self.made = [0] * len(prompts)  # tokens, as of the last admission
        self.admitted_s, self.first_s, self.end_s = ([inf] * len(prompts) for _ in range(3))
        self.in_flight = [0] * replicas
        self.ended: list[int] = []  # since the clients last looked

    @cached_property
    def unshared(self) -> PrefixTree:
        prompts = np.array(self.prompts)
        return prefix_tree(np.full(len(prompts), -1), 0 * prompts, prompts, np.array(self.outputs))


# A decode step's time at context 0 and for each further token, then its fill, tokens, routed tokens and decodes.
_DecodeLine = tuple[float, float, float, float, float, int]
_DECODE_LINES: WeakKeyDictionary[StepTimer, dict[object, dict[tuple[int, int], _DecodeLine]]] = WeakKeyDictionary()


class Scheduler:
    """`plan` starts a run of steps, which ends at `wake_s` with `finish`. Until then `receive` may shorten it."""

    # With over 30 attributes, Python looks them up slowly unless they are slots.
    __slots__ = (
        *("policy", "timer", "ledger", "cache", "replica", "decode_lines"),
        *("micro_batches", "gain", "width", "lookahead", "token_bytes", "enough"),
        *("inbox", "waiting", "loading", "started", "decoding", "endings"),
        *("admitted", "preemptions", "held_for", "clock", "now_s", "planned_s", "contexts", "free_bytes", "log"),
        *("wake_s", "steps", "each_s", "running", "context", "chunks", "line", "sizes", "is_open", "holds"),
    )

    def __init__(self, ledger: Ledger, policy: Policy, timer: StepTimer, cache: PrefixCache | None, replica: int):
        self.policy, self.timer, self.ledger, self.cache, self.replica = policy, timer, ledger, cache, replica
        self.decode_lines = _DECODE_LINES.setdefault(timer, {}).setdefault((policy.degrees, policy.draft), {})
        self.micro_batches, self.gain = policy.degrees.micro_batches, policy.draft.gain
        self.width = 1 + policy.draft.tokens  # of a decode, in tokens
        self.lookahead = 1 if policy.async_scheduling else 0  # steps that are planned before the running one ends
        self.token_bytes = 0.0 if policy.reserves_output else policy.request.full_bytes
        # A new request goes to the rank where one has ended, so so many arrive until each has one (coupon collecting).
        arrivals = round(sum(self.micro_batches / empty for empty in range(1, self.micro_batches + 1)))
        self.enough = arrivals if policy.hold_steps else 0  # fewer waiting prompts are held back
        # A request passes through these in order.
        self.inbox: deque[tuple[float, int]] = deque()  # arrived, but not yet seen
        self.waiting: deque[int] = deque()
        self.loading: list[tuple[float, int, float]] = []  # a heap, by when their prefixes have come from the host
        self.started: deque[tuple[int, float]] = deque()  # prompts under way, with the tokens that are done
        self.decoding: dict[int, tuple[int, float]] = {}  # oldest first: the last step, and the context at step 0
        self.endings: list[tuple[int, int]] = []  # a heap of their last steps
        self.admitted = self.preemptions = self.held_for = self.clock = 0  # the clock counts decode steps
        self.now_s = self.planned_s = self.contexts = 0.0
        self.free_bytes, self.log = policy.pool_bytes, bytearray()  # cached blocks that no request uses count as free
        # The run of steps under way.
        self.wake_s, self.steps, self.each_s, self.running = inf, 0, 0.0, 0
        self.context = 0.0  # that its first step reads for the mean decode
        self.chunks: list[tuple[int, float]] = []  # its prompts, with the tokens that are done after its first step
        self.line: _DecodeLine  # if it has none
        self.sizes: tuple[float, ...]  # the columns of `Steps` from `fill` on
        self.is_open = self.holds = False  # whether an arrival could join, and whether prompts are held back

    def receive(self, i: int, at_s: float) -> bool:
        """Whether that moves `wake_s`."""
        self.inbox.append((at_s, i))
        self.ledger.in_flight[self.replica] += 1
        if self.steps:
            return self.is_open and self._cut(at_s)
        self.wake_s = at_s
        return True

    def plan(self) -> float:
        inbox, waiting, decoding = self.inbox, self.waiting, self.decoding
        while self.loading and self.loading[0][0] <= self.now_s:
            self.started.append(heappop(self.loading)[1:])
        if inbox and not (decoding and self.clock % self.policy.poll_steps):
            seen_s = self.planned_s if decoding or self.started else self.now_s
            while inbox and inbox[0][0] <= seen_s:
                waiting.append(inbox.popleft()[1])
        while self.free_bytes < len(decoding) * self.gain * self.token_bytes and decoding:
            self._preempt()
        if self.enough:
            self.holds = 0 < len(waiting) < self.enough and self.held_for < self.policy.hold_steps and bool(decoding)
        if not ((self.started or (waiting and not self.holds)) and self._plan_prompts()):
            if not decoding:
                self.wake_s = min(inbox[0][0] if inbox else inf, self.loading[0][0] if self.loading else inf)
                return self.wake_s
            self._plan_decodes()
        if inbox and self.is_open:
            self._cut(inbox[0][0])
        if self.loading and self.steps > 1:
            self._cut(self.loading[0][0])
        return self.wake_s

    def finish(self) -> None:
        self.now_s = now_s = self.wake_s
        if not (steps := self.steps):
            self.planned_s = now_s
            return
        self.steps, self.planned_s = 0, now_s - self.each_s if self.lookahead else now_s
        grown = steps * self.running * self.gain
        self.free_bytes -= grown * self.token_bytes
        self.log += _pack_row(now_s, self.each_s, steps, *self.sizes, self.free_bytes)
        if grown:
            self.clock, self.contexts, endings = self.clock + steps, self.contexts + grown, self.endings
            while endings and endings[0][0] <= self.clock:
                last_step, i = heappop(endings)
                if i in self.decoding and self.decoding[i][0] == last_step:  # unless it was preempted
                    self._end(i)
        if self.chunks:
            self._finish_prompts(steps)
        elif self.holds:
            self.held_for += steps

    def logged(self) -> tuple[Steps, Array]:
        *columns, free_bytes = np.frombuffer(self.log).reshape(-1, len(Steps._fields) + 1).T
        return Steps(*columns), free_bytes

    def _plan_decodes(self) -> None:
        self.running = running = len(self.decoding)
        self.context = context = (self.cache.tokens_read(self.contexts) if self.cache else self.contexts) / running
        if (steps := self._steps_to_a_change(running)) > SHORTEST_JUMP:
            steps = min(steps, max(SHORTEST_JUMP, int(context)))
        if self.holds:
            steps = min(steps, self.policy.hold_steps - self.held_for)
        middle = context + self.gain * steps * 0.5
        key = running, frexp(middle * middle)[1]
        self.line = self.decode_lines.get(key) or self._decode_line(*key)
        self.is_open = steps > 1 and (self.holds or not self.waiting)
        self._price_decodes(steps)

    def _decode_line(self, running: int, half_octave: int) -> _DecodeLine:
        """A step's time is linear in the context, within a factor of the square root of 2."""
        decodes, low, high = -(-running // self.micro_batches), 2 ** (half_octave / 2 - 0.5), 2 ** (half_octave / 2)
        tokens, routed, total = self.policy.step_tokens(decodes, running)
        low_s, high_s = (self.timer.time_s(tokens, routed, decodes, decodes, context) for context in (low, high))
        slope_s = (high_s - low_s) / (high - low)
        line = low_s - slope_s * low, slope_s, total / (tokens * self.micro_batches), tokens, routed, decodes
        return self.decode_lines.setdefault((running, half_octave), line)

    def _price_decodes(self, steps: int) -> None:
        base_s, slope_s, fill, tokens, routed, decodes = self.line
        context = self.context + self.gain * (steps - 1) * 0.5
        self.steps, self.each_s = steps, base_s + slope_s * context
        self.sizes = fill, tokens, routed, decodes, decodes, context, 0.0, 0.0
        self.wake_s = self.now_s + self.each_s * steps

    def _cut(self, at_s: float) -> bool:
        """End the run with the step after which the scheduler sees what comes at that time. False if it ends before."""
        gap_s, each_s = at_s - self.now_s, self.each_s
        if gap_s <= 0.0:
            steps = 1
        elif self.chunks:  # later chunks attend to more, so this may be too few; then the next run is cut too
            steps = ceil(gap_s / each_s) + self.lookahead
        else:  # n steps take n x the first + n (n - 1) / 2 x the rise from one to the next
            rise_s = self.line[1] * self.gain
            linear_s = each_s - rise_s * self.steps * 0.5
            steps = ceil(2.0 * gap_s / (linear_s + abs(linear_s * linear_s + 2.0 * rise_s * gap_s) ** 0.5))
            steps += self.lookahead
        if not self.chunks:
            steps += -(self.clock + steps) % self.policy.poll_steps
        if steps >= self.steps:
            return False
        (self._price_chunks if self.chunks else self._price_decodes)(steps)
        return True

    def _steps_to_a_change(self, running: int) -> int:
        """Until a decoding request ends, or the cache has no room for another token of each."""
        steps, step_bytes = self.endings[0][0] - self.clock, self.gain * self.token_bytes * running
        if step_bytes * steps > self.free_bytes and step_bytes:
            return max(1, int(self.free_bytes / step_bytes))
        return steps

    def _plan_prompts(self) -> bool:
        """False if there is none to run."""
        policy, micro_batches = self.policy, self.micro_batches
        if not self.started and (self.admitted >= policy.batch_size or (policy.static and self.decoding)):
            return False
        running = 0 if policy.prompts_first else len(self.decoding)
        decodes = -(-running // micro_batches)
        (taken, attention_s, count), all_taken, repeats = self._fill(policy.batch_tokens - decodes * self.width)
        if not count:
            return False
        tokens, routed, total = policy.step_tokens(decodes, running, taken, all_taken)
        context = running and (self.cache.tokens_read(self.contexts) if self.cache else self.contexts) / running
        fill, requests = total / (tokens * micro_batches), decodes + count
        self.sizes = fill, tokens, routed, requests, decodes, context, taken, attention_s
        self.running, self.context, self.is_open = running, context, False
        if repeats > 1 and running:
            repeats = 1 if policy.poll_steps > 1 else min(repeats, self._steps_to_a_change(running))
        if repeats > 1:
            self.is_open = len(self.chunks) < micro_batches
            self._price_chunks(int(repeats))
        else:
            self.each_s = self.timer.time_s(tokens, routed, requests, decodes, context, taken, attention_s)
            self.steps, self.wake_s = 1, self.now_s + self.each_s
        return True

    def _fill(self, budget: float) -> tuple[tuple[float, float, int], float, float]:
        """Fill each micro-batch's token budget with prompts, the emptiest first.

        Returns the fullest one's tokens, attention and prompts, the tokens of all, and for how many steps every prompt
        would fill a micro-batch by itself.
        """
        prompt_s, ledger, started = self.timer.prompt_s, self.ledger, self.started
        batches, room, all_taken, repeats = [(0.0, 0.0, 0)] * self.micro_batches, budget, 0.0, inf
        while room > 0 and (prompt := started.popleft() if started else self.waiting and self._admit(room)):
            i, done = prompt
            left = ledger.prompts[i] + ledger.made[i] - done
            tokens = left if left < room else room
            taken, attention_s, count = batches[0]
            attention_s += prompt_s(done + tokens)
            heapreplace(batches, (taken + tokens, attention_s - prompt_s(done) if done else attention_s, count + 1))
            self.chunks.append((i, done + tokens))
            all_taken, room = all_taken + tokens, budget - batches[0][0]
            repeats = 1 if taken or left < 2 * budget else min(repeats, left // budget)
        return max(batches) if len(batches) > 1 else batches[0], all_taken, repeats

    def _price_chunks(self, steps: int) -> None:
        """Chunked prefill repeats a step while each of its prompts fills a micro-batch."""
        prompt_s, (fill, tokens, routed, requests, decodes, _, budget, _) = self.timer.prompt_s, self.sizes
        attention_s = 0.0
        for _, done in self.chunks:
            if (own_s := prompt_s(done + (steps - 1) * budget) - prompt_s(done - budget)) > attention_s:
                attention_s = own_s
        context = self.context + self.gain * (steps - 1) / 2 if self.running else 0.0
        self.sizes = fill, tokens, routed, requests, decodes, context, budget, attention_s / steps
        self.each_s = self.timer.time_s(tokens, routed, requests, decodes, context, budget, attention_s / steps)
        self.steps, self.wake_s = steps, self.now_s + steps * self.each_s

    def _finish_prompts(self, steps: int) -> None:
        ledger, repeated = self.ledger, (steps - 1) * self.sizes[6]
        for i, done in self.chunks:
            if done + repeated < ledger.prompts[i] + ledger.made[i]:
                self.started.append((i, done + repeated))
            else:
                self._start_decoding(i)
        self.chunks.clear()
        self.held_for = 0

    def _admit(self, room: float) -> tuple[int, float] | None:
        """The next in line, if it may run, and how much of it is cached."""
        policy, waiting, ledger, cache = self.policy, self.waiting, self.ledger, self.cache
        while waiting and self.admitted < policy.batch_size:
            i = waiting[0]
            made = ledger.made[i]
            tokens, arrives_whole = ledger.prompts[i] + made, policy.prefilled and not made
            shared_bytes, on_gpu, on_host = cache.look_up(i, tokens, self.free_bytes) if cache else (0.0, 0, 0)
            need_bytes = ledger.held_bytes[i] + self.token_bytes * (tokens + 1) - shared_bytes
            if self.admitted and need_bytes + (self.admitted + 1) * self.gain * self.token_bytes > self.free_bytes:
                break
            if on_gpu < ledger.given_hits[i]:
                on_gpu = ledger.given_hits[i]
            done = on_host if on_host > on_gpu else on_gpu
            if tokens - done > room and not (policy.chunked_prefill or arrives_whole):
                break
            waiting.popleft()
            self.admitted, self.free_bytes = self.admitted + 1, self.free_bytes - need_bytes
            if cache:
                cache.pin(i)
            if not made:
                ledger.admitted_s[i], ledger.gpu_hits[i], ledger.host_hits[i] = self.now_s, on_gpu, done - on_gpu
            if arrives_whole:
                self._start_decoding(i)
            elif cache and done > on_gpu:
                heappush(self.loading, (cache.loaded_s(done - on_gpu, self.now_s), i, done))
            else:
                return i, done
        return None

    def _start_decoding(self, i: int) -> None:
        ledger = self.ledger
        made = ledger.made[i] = ledger.made[i] + 1
        if made == 1:
            ledger.first_s[i] = self.now_s
        context, last_step = ledger.prompts[i] + made, self.clock + ceil((ledger.outputs[i] - made) / self.gain)
        self.decoding[i] = last_step, context - self.clock * self.gain
        self.contexts += context
        if last_step > self.clock:
            heappush(self.endings, (last_step, i))
        else:
            self._end(i)

    def _release(self, i: int) -> float:
        context = self.decoding.pop(i)[1] + self.clock * self.gain
        self.admitted, self.contexts = self.admitted - 1, self.contexts - context
        still_used_bytes = self.cache.release(i, context, self.free_bytes) if self.cache else 0.0
        self.free_bytes += self.ledger.held_bytes[i] + context * self.token_bytes - still_used_bytes
        return context

    def _end(self, i: int) -> None:
        self._release(i)
        self.ledger.in_flight[self.replica] -= 1
        self.ledger.end_s[i] = self.now_s
        self.ledger.ended.append(i)

    def _preempt(self) -> None:
        """The newest request gives up its blocks, and later computes again those that have been evicted."""
        if self.cache is None and self.policy.caching:  # until now, no cached block could have been of use
            on_gpu = self.policy.caching._replace(host_bytes=0.0)
            self.cache = PrefixCache(self.ledger.unshared, self.policy.request, on_gpu)
        i = next(reversed(self.decoding))
        self.ledger.made[i] = int(self._release(i) + 1e-6) - self.ledger.prompts[i]
        self.waiting.appendleft(i)
        self.preemptions += 1
