"""Which settings of the scheduler to simulate next: its token budget, its batch size and how often it polls.

A smaller budget or batch spares the decoding requests (TPOT), and makes new ones wait (TTFT, and the capacity).
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from flopcast.workloads.serving.launch import page_tokens
from flopcast.workloads.serving.search.guesses import POLLS, Batch, Guess, Guesses, Point, key_of
from flopcast.workloads.serving.search.queueing import FEWEST_TOKENS
from flopcast.workloads.serving.search.trials import POLL, SIZE, TOKENS, Candidate, Excess

MOST_TOKENS, TOKEN_GRAIN, MOST_SIZE = 2**16, 8, 2**13
FINER_BUDGETS = ((0.625, 0.75, 1.25, 1.5), (0.875, 0.94, 1.06, 1.125))  # each round is around the best so far
CAP_DEVIATIONS = (0.3, 0.7, 1.1, 1.6)  # of the running requests: a batch this far above their mean trims the peaks
WAVE_BREAKING = (0.94, 0.88, 0.7)  # shares of a closed loop's clients: in a smaller batch they no longer move in waves
CACHE_FILLS = (0.85, 1.0, 1.3)  # batch sizes, over the requests that the cache holds
COMFORTABLE = 0.98  # of a limit: with this much room, plainer settings are better than more room
ROOMY = 0.9  # of the limits and the capacity that the closest deployment does meet
WORTH_A_FLAG = 0.003  # the least gain, in cost or in room under the limits, for which a setting leaves its default
_TUNED = {"both": (TOKENS, SIZE, POLL), "prefill": (TOKENS,), "decode": (SIZE,)}


class Tuner:
    def __init__(self, guesses: Guesses, *, may_queue: bool = True, may_tune: bool = True) -> None:
        """Unless requests `may_queue`, all clients of a closed loop must have a place in the batch."""
        self.guesses, self._base, service = guesses, guesses.base, guesses.base.service
        self._free = {name for name in _TUNED[guesses.role] if may_tune and getattr(service.serve, name) is None}
        if not guesses.may_poll:
            self._free.discard(POLL)
        if not may_queue:
            self._free.discard(SIZE)
        self._grain = max(TOKEN_GRAIN, page_tokens(service.pool(guesses.role).replica(guesses.degrees)))
        self._may_queue = may_queue
        self._refused: set[Batch] = set()  # by the engine, or for lack of memory

    def best(self, candidate: Candidate) -> Guess:
        return self._options(candidate)[0]

    def nearness(self, excess: Excess) -> float:
        """Up to 1, it holds. TTFT counts for less, since a little load moves it far."""
        return float(max(excess.ttft**0.25, excess.tpot, excess.rate if self.guesses.is_open else 0.0))

    def proposal(self, candidate: Candidate, most_cost: float = math.inf) -> Candidate | None:
        """With the most promising settings that are yet to be tried, if any may hold within that cost."""
        return self._first_with_hope(candidate, self._options(candidate), most_cost)

    def landmarks(self, candidate: Candidate) -> Iterator[Candidate]:
        """Of a closed loop: with the engine's own budget, and with one that takes all clients' prompts in one step.

        The model knows little of how a budget bunches the prompts, so it would keep to those near its first try.
        """
        if TOKENS in self._free:
            clients = self.guesses.point_of(candidate).load
            wave = clients / self.guesses.degrees.micro_batches * self.guesses.model.prompt_tokens
            for batch in (key_of(dict(self._base.batch)), self._budget(2.0 ** math.ceil(math.log2(wave)))):
                options = [self.guesses.at(point)] if self._is_allowed(point := Point(clients, batch)) else []
                if tuned := self._first_with_hope(candidate, options, math.inf):
                    yield tuned

    def _first_with_hope(self, candidate: Candidate, options: list[Guess], most_cost: float) -> Candidate | None:
        def may_hold(hopeful: Excess) -> bool:
            return self.nearness(hopeful) <= 1 and (self.guesses.is_open or hopeful.rate <= most_cost)

        for point, _, hopeful in options:
            is_new = point not in self.guesses.ratios
            tuned = self._started(candidate, point) if is_new and may_hold(hopeful) else None
            if tuned and may_hold(self.guesses.at(point).hopeful):
                return tuned
        return None

    def nearest(self, candidate: Candidate) -> Candidate:
        """With the most promising settings that keep up with the load, however far they are from the limits."""
        options = self._options(candidate)
        if self.guesses.is_open:
            options.sort(key=lambda each: max(ROOMY, each.likely.rate))
        return next(filter(None, (self._started(candidate, each.point) for each in options)), candidate)

    def _started(self, candidate: Candidate, point: Point) -> Candidate | None:
        if not (tuned := candidate._replace(batch=dict(point.batch))).starts:
            self._refused.add(point.batch)
            return None
        self.guesses.refine(tuned)
        return tuned

    def _options(self, candidate: Candidate) -> list[Guess]:
        """The best first, of a coarse grid of budgets, finer ones around the best, and then the other settings."""
        load, usual = self.guesses.point_of(candidate).load, key_of(dict(self._base.batch))
        found: dict[Batch, tuple[tuple[float, ...], Guess]] = {}

        def best_with(batches: Iterable[Batch]) -> Batch:
            for batch in batches:
                if batch not in found and (batch == usual or self._is_allowed(Point(load, batch))):
                    found[batch] = self._preference(guess := self.guesses.at(Point(load, batch))), guess
            return min(found, key=found.__getitem__)

        budgets = [best := best_with([usual])]
        is_enough = self.guesses.is_open and self.nearness(found[usual][1].likely) <= COMFORTABLE
        if is_enough and Point(load, usual) not in self.guesses.ratios:
            return [found[usual][1]]
        if TOKENS in self._free and math.isfinite(tokens := self.guesses.limits(usual).tokens):
            best = best_with(budgets := [self._budget(tokens * 2.0**power) for power in range(-9, 4)])
            for factors in FINER_BUDGETS:
                best = best_with(self._budget(self.guesses.limits(best).tokens * each) for each in factors)
        if SIZE in self._free:
            bases = dict.fromkeys((usual, best, *(() if self.guesses.is_open else budgets)))
            best = best_with(self._capped(batch, each) for batch in bases for each in self._sizes(Point(load, batch)))
        if TOKENS in self._free and Point(load, best) in self.guesses.ratios and self.guesses.is_open:
            # The best has been simulated, so it missed: another budget for its batch size may just hold.
            tokens = min(self.guesses.limits(best).tokens, MOST_TOKENS)
            best = best_with(key_of(dict(best) | dict(self._budget(tokens * each))) for each in (0.5, 2))
        if POLL in self._free:
            best_with(key_of({**dict(batch), POLL: each}) for batch in (usual, best) for each in POLLS)
        return [guess for _, guess in sorted(found.values())]

    def _is_allowed(self, point: Point) -> bool:
        if self._may_queue:
            return point.batch not in self._refused
        limits = self.guesses.limits(point.batch)._replace(requests=math.inf)
        return point.batch not in self._refused and self.guesses.model.fullest(limits) >= point.load

    def _preference(self, guess: Guess) -> tuple[float, ...]:
        batch, nearness = guess.point.batch, self.nearness(guess.likely)
        tokens, usual = dict(batch).get(TOKENS, 1), self.guesses.usual.max_batch_tokens or 1
        flags = 1 + WORTH_A_FLAG * (len(batch) + max(0.0, math.log2(tokens / usual)))  # a large budget stalls decodes
        if self.guesses.is_open:
            return max(COMFORTABLE, nearness * flags), flags, -self.guesses.limits(batch).tokens
        return max(1.0, nearness), guess.likely.rate * flags

    def _budget(self, tokens: float) -> Batch:
        """A round number, within 3 % or the engine's own grain."""
        grain = max(self._grain, 2 ** int(math.log2(max(1.0, tokens))) // 32)
        tokens = int(min(max(round(tokens / grain) * grain, FEWEST_TOKENS, grain), MOST_TOKENS))
        is_usual = tokens == self.guesses.usual.max_batch_tokens
        return key_of({**self._base.batch} if is_usual else {**self._base.batch, TOKENS: tokens})

    def _capped(self, batch: Batch, size: float) -> Batch:
        return key_of({**dict(batch), SIZE: min(MOST_SIZE, max(1, math.ceil(size)))})

    def _sizes(self, point: Point) -> Iterator[float]:
        """Batch sizes of one attention rank that are worth a look, beside the point's other settings."""
        guesses = self.guesses
        ranks, has_limits = guesses.degrees.attention_ranks, bool(guesses.trials.limits)
        limits, usual = guesses.limits(point.batch), guesses.usual.max_batch_size or 1
        running = (guesses.model.batch(point.load, limits) if guesses.is_open else point.load) / ranks
        held = guesses.held(limits.tokens, usual)

        def is_slow(size: int) -> bool:
            return guesses.at(point._replace(batch=self._capped(point.batch, size))).likely.tpot > 1

        if 2 * running > min(usual, held):
            yield from (factor * usual for factor in (2, 4) if usual < held)
            yield from (fill * held for fill in CACHE_FILLS if fill * held < usual)
        if has_limits and guesses.is_open:
            yield from (running + each * math.sqrt(running / ranks) for each in CAP_DEVIATIONS)
        elif has_limits:
            if is_slow(most := math.ceil(min(running, held))):
                yield (largest := bisect_left(range(1, most), True, key=is_slow))
                yield largest + 1
            if running <= held:
                yield from (running - 1, *(share * running for share in WAVE_BREAKING))
