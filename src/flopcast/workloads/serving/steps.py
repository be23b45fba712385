"""How long a step takes under an engine: one at a time for the scheduler, or part by part for a whole run."""

from bisect import bisect
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from flopcast.base.num import Array, Num, smooth_max
from flopcast.software.engine import Costs
from flopcast.workloads.serving.parts import ROW, TIMED_PARTS
from flopcast.workloads.serving.replica import Replica
from flopcast.workloads.serving.work import CONTEXTS, COUNTS, PROMPTS, looked_up, position, price_work

PIECEWISE_LAUNCHES = 3  # in each layer of a piecewise CUDA graph: the cache write, attention, and the next piece
_COUNT_KNOTS, _CONTEXT_KNOTS = COUNTS[1:-1].tolist(), CONTEXTS[1:-1].tolist()


class Steps(NamedTuple):
    """The log of a run, as columns. A row stands for `repeats` equal steps, at the busiest micro-batch's sizes."""

    end_s: Array
    each_s: Array
    repeats: Array
    fill: Array  # the mean micro-batch's tokens, over the busiest's
    tokens: Array
    routed: Array  # the tokens that share an MoE layer's experts
    requests: Array
    decodes: Array
    context: Array  # of the decodes, on average
    prompt_tokens: Array
    prompt_s: Array  # attention to prompts, as `StepTimer.prompt_s` gives it


def weights_of(costs: Costs) -> Array:
    """What each of the parts adds to the GPU's time."""
    return np.array([*(getattr(costs, f"{part}_ratio") for part in TIMED_PARTS), costs.routing_s, 0.0])


def launching_s(costs: Costs, kernels: Num, expert_layers: Num) -> Num:
    return kernels * costs.launch_s + expert_layers * costs.expert_launch_s


def step_s(costs: Costs, gpu_s: Any, launches_s: Any, requests: Any) -> Any:
    beside_s, alone_s = _host_s(costs, launches_s, requests)
    return smooth_max(gpu_s, beside_s) + alone_s


def _host_s(costs: Costs, launches_s: Any, requests: Any) -> tuple[Any, Any]:
    """The host works beside the GPU, as in a training pass, and then alone between steps."""
    return launches_s + requests * costs.hidden_request_s, costs.step_s + requests * costs.request_s


class StepTimer:
    def __init__(self, replica: Replica, alike: Replica | None = None) -> None:
        self._work = work = price_work(replica, alike)
        self.costs = replica.engine.costs_on(replica.traits, replica.draft.passes)
        self.weights = weights_of(self.costs)
        self._graph_requests, self._graph_tokens = replica.graph_sizes
        counts = work.tokens[:, 0] + work.routed[:, 0] + work.requests[:, 0]
        self._eager = float(counts[ROW["kernels"]]), float(counts[ROW["expert_layers"]])
        self._piecewise = PIECEWISE_LAUNCHES * len(replica.model.layers), 0.0
        self._eager_s, self._piecewise_s = (launching_s(self.costs, *each) for each in (self._eager, self._piecewise))
        self.prompt_s = _line(PROMPTS, work.prompt_s)
        self._lines = [_line(COUNTS, self.weights @ table) for table in work[:4]]
        self._decode_cells = _cells(np.tensordot(self.weights, work.decode, 1))
        self._sized = lru_cache(maxsize=4096)(self._apart_from_contexts)

    @cached_property
    def prices(self) -> tuple[str | bytes, ...]:
        """Two timers with the same prices give the same times."""
        return repr((self.costs, self._graph_requests, self._graph_tokens)), *(table.tobytes() for table in self._work)

    def time_s(
        self,
        tokens: float,
        routed: float,
        requests: float,
        decodes: float,
        context: float,
        prompt_tokens: float = 0,
        prompt_s: float = 0.0,
    ) -> float:
        """`step_s` for one step. It is written out, since a search spends a tenth of its time here."""
        gpu_s, cells, beside_s, alone_s = self._sized(tokens, routed, requests, decodes, prompt_tokens)
        if decodes:
            a, b, c, d = cells[bisect(_CONTEXT_KNOTS, context)]
            gpu_s += a + b * context + (c + d * context) * decodes
        gpu_s += self.costs.prompt_attention_ratio * prompt_s
        time_s: float = (gpu_s**4 + beside_s**4) ** 0.25 + alone_s
        return time_s

    def _apart_from_contexts(
        self, tokens: float, routed: float, requests: float, decodes: float, prompt_tokens: float
    ) -> tuple[float, list[list[float]], float, float]:
        """The GPU's time without attention, the decodes' row of cells, and the host's time beside the GPU and alone."""
        (tokens_s, routed_s, requests_s, prompt_tokens_s), costs = self._lines, self.costs
        gpu_s = tokens_s(tokens) + routed_s(routed) + requests_s(requests)
        if prompt_tokens:
            gpu_s += prompt_tokens_s(prompt_tokens)
            launches_s = self._eager_s if tokens > self._graph_tokens else self._piecewise_s
        else:
            launches_s = self._eager_s if requests > self._graph_requests else 0.0
        return gpu_s, self._decode_cells[bisect(_COUNT_KNOTS, decodes)], *_host_s(costs, launches_s, requests)

    def launches(self, steps: Steps) -> Array:
        """[2, row]: the kernels and the MoE layers that the host launches, as in `time_s`.

        Up to the captured sizes, a decode step replays one CUDA graph, and a step with a prompt one for each layer.
        """
        has_prompt = steps.prompt_tokens > 0
        is_eager = np.where(has_prompt, steps.tokens > self._graph_tokens, steps.requests > self._graph_requests)
        return np.outer(self._eager, is_eager) + np.outer(self._piecewise, has_prompt & ~is_eager)

    def parts(self, steps: Steps) -> Array:
        """[part, row], for one of each row's steps, before the engine's weights."""
        work = self._work
        parts = looked_up(work.tokens, COUNTS, steps.tokens) + looked_up(work.routed, COUNTS, steps.routed)
        parts += looked_up(work.requests, COUNTS, steps.requests)
        parts += looked_up(work.prompt_tokens, COUNTS, steps.prompt_tokens) * np.sign(steps.prompt_tokens)
        parts[ROW["prompt_attention"]] += steps.prompt_s
        (row, down), (column, across) = position(COUNTS, steps.decodes), position(CONTEXTS, steps.context)
        used = np.flatnonzero(work.decode.any(axis=(1, 2)))
        for i, j in np.ndindex(2, 2):
            share = (down if i else 1 - down) * (across if j else 1 - across) * np.sign(steps.decodes)
            parts[used] += work.decode[used][:, row + i, column + j] * share
        return np.asarray(np.maximum(0.0, parts))  # a falling part may cross zero beyond the grid


def _line(grid: Array, values: Array) -> Callable[[float], float]:
    """`looked_up` for one size, in plain Python, which is twenty times as fast for that."""
    slopes = np.diff(values) / np.diff(grid)
    knots, pieces = grid[1:-1].tolist(), np.stack((values[:-1] - slopes * grid[:-1], slopes), axis=1).tolist()

    def at(size: float) -> float:
        start, slope = pieces[bisect(knots, size)]
        return start + slope * size  # type: ignore[no-any-return]

    return at


def _cells(values: Array) -> list[list[list[float]]]:
    """Between the grid's points, decode attention takes a + b x context + (c + d x context) x requests."""
    slopes = np.diff(values) / np.diff(CONTEXTS)
    lines = np.stack((values[:, :-1] - slopes * CONTEXTS[:-1], slopes), axis=2)
    rises = np.diff(lines, axis=0) / np.diff(COUNTS)[:, None, None]
    cells: list[list[list[float]]] = np.concatenate(
        (lines[:-1] - rises * COUNTS[:-1, None, None], rises), axis=2
    ).tolist()
    return cells
