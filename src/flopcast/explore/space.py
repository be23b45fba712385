"""The plans that a search considers: every choice that the job leaves open and the software can launch.

A choice that cannot matter takes one value: no sequence parallelism at tp 1, no schedule at pp 1. Overlaps never cost
time or memory, so they are on wherever the software has them.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np

from flopcast.errors import InputError
from flopcast.job.schema import Plan
from flopcast.num import Array, divisors
from flopcast.training.legality import (
    END_BLOCKS,
    Rule,
    launch_rules,
    most_layers_per_gpu,
    physical_rules,
    tp_overlap_obstacles,
)
from flopcast.training.plans import Plans, code
from flopcast.training.workload import Workload

MAX_CANDIDATES = 4_000_000
MAX_PP = 512


class _Grid:
    """Columns that grow one field at a time. A field that the job gives takes only that value."""

    def __init__(self, fixed: Plan) -> None:
        self._fixed = fixed
        self.columns: dict[str, Array] = {}

    def vary(self, field: str, options: Iterable[Any], allowed: Callable[[Array], Array | bool] | None = None) -> None:
        """`allowed` takes the options' codes as a row, and says which of them each plan so far should try."""
        given = getattr(self._fixed, field)
        codes = np.array([code(field, each) for each in (options if given is None else [given])], np.int64)
        shape = (len(next(iter(self.columns.values()), [0])), len(codes))
        tried = np.broadcast_to(allowed(codes) if allowed and given is None else True, shape)
        if np.count_nonzero(tried) > MAX_CANDIDATES:
            way_out = "fix a field of the plan, such as micro_batch or cp"
            raise InputError(f"plan: the search is past the limit of {MAX_CANDIDATES:,} layouts; {way_out}.")
        rows, chosen = np.nonzero(tried)
        self.columns = {name: column[rows] for name, column in self.columns.items()} | {field: codes[chosen]}

    def derive(self, field: str, column: Array) -> None:
        given = getattr(self._fixed, field)
        self.columns[field] = column.astype(np.int64) if given is None else np.full(len(column), code(field, given))

    def __getitem__(self, field: str) -> Array:
        """As a column vector, ready to be compared with a row of options."""
        return self.columns[field][:, None]


def legal_plans(work: Workload, fixed: Plan) -> Plans:
    """Raises InputError, with the arithmetic, when there is none."""
    grid = _Grid(fixed)
    _vary_degrees(grid, work, fixed)
    _vary_pipeline(grid, work, fixed)
    _vary_block_choices(grid, work, fixed)
    _vary_sharding(grid, work, fixed)
    plans = Plans(**grid.columns)

    cannot_launch = f"plan: {work.machine.stack.name} cannot launch it: "
    launch = (
        Rule(each.broken, f"{cannot_launch}{each.message}.") for each in launch_rules(work, plans, fixed.stage_layers)
    )
    legal = np.ones(len(plans), bool)
    for rule in chain(physical_rules(work, plans, fixed.stage_layers), launch):
        if not (legal & ~rule.broken).any():
            raise InputError(f"No layout is possible. The nearest fails on {rule.explain(plans, int(legal.argmax()))}")
        legal &= ~rule.broken
    return plans.take(np.flatnonzero(legal))


def _vary_degrees(grid: _Grid, work: Workload, fixed: Plan) -> None:
    gpus, axes = work.machine.cluster.gpus, work.machine.stack.launch.axes
    given = {axis: degree for axis in ("dp", "tp", "pp", "cp") if (degree := getattr(fixed, axis))}
    spare, remainder = divmod(gpus, int(np.prod([*given.values()], dtype=object)))
    if remainder:
        degrees = " x ".join(f"{axis} {degree}" for axis, degree in given.items())
        raise InputError(f"plan: system.gpus {gpus} is not a multiple of {degrees}; change one of them.")

    def options(axis: str, fits: Callable[[int], bool]) -> list[int]:
        return [each for each in divisors(spare) if fits(each)] if axis in axes else [1]

    stages = [len(fixed.stage_layers)] if fixed.stage_layers else None
    grid.vary("tp", options("tp", lambda tp: work.model.sizes["heads"] % tp == 0))
    grid.vary("cp", options("cp", lambda cp: work.seq_len % cp == 0))
    grid.vary("pp", stages or options("pp", lambda pp: pp <= min(MAX_PP, work.layers)))
    model_parallel = grid.columns["tp"] * grid.columns["cp"] * grid.columns["pp"]
    grid.derive("dp", np.maximum(1, gpus // model_parallel))
    # Hopeless meshes go now, while they are few. If that is all of them, one stays for the rules to explain.
    fills = grid.columns["dp"] * model_parallel == gpus
    divides = fills & (work.global_batch % grid.columns["dp"] == 0)
    kept = np.flatnonzero(divides) if divides.any() else [int(fills.argmax())]
    grid.columns = {name: column[kept] for name, column in grid.columns.items()}
    per_replica = work.global_batch // grid["dp"] if divides.any() else 1
    grid.vary("micro_batch", divisors(work.global_batch), lambda size: np.asarray(per_replica % size == 0))


def _vary_pipeline(grid: _Grid, work: Workload, fixed: Plan) -> None:
    can, layers = work.machine.stack.launch, work.layers
    interleaves = "interleaved" in can.schedules and fixed.schedule in (None, "interleaved")
    # Chunks a layer short cost little while they are few: the embedding and the head fill two of the gaps.
    most_gaps = max(END_BLOCKS, layers // 16) if can.uneven_stages else 0

    def worth_trying(chunks: Array) -> Array:
        stages = grid["pp"] * chunks
        fills = (stages <= layers + END_BLOCKS) & (-layers % stages <= most_gaps)
        in_rounds = work.global_batch % (grid["dp"] * grid["micro_batch"] * grid["pp"]) == 0
        return np.asarray((chunks == 1) | ((grid["pp"] > 1) & fills & in_rounds))

    grid.vary("virtual_stages", range(1, min(256, layers) + 1) if interleaves else [1], worth_trying)
    plain = [each for each in can.schedules if each != "interleaved"]

    def suits(schedule: Array) -> Array:
        without_chunks = (schedule != code("schedule", "interleaved")) & ((grid["pp"] > 1) | (schedule == schedule[0]))
        return np.asarray(
            np.where(grid["virtual_stages"] > 1, schedule == code("schedule", "interleaved"), without_chunks)
        )

    grid.vary("schedule", [*plain, "interleaved"], suits)
    if fixed.schedule is None:  # a single stage runs each micro-batch forward and backward in turn
        grid.columns["schedule"][grid.columns["pp"] * grid.columns["virtual_stages"] == 1] = code("schedule", "1f1b")


def _vary_block_choices(grid: _Grid, work: Workload, fixed: Plan) -> None:
    can = work.machine.stack.launch
    grid.vary("sequence_parallel", [False, True][: 1 + can.sequence_parallel], lambda on: (grid["tp"] > 1) | (on == 0))
    obstacles = tp_overlap_obstacles(work, grid.columns["tp"], grid.columns["sequence_parallel"])
    grid.derive("tp_overlap", (grid.columns["tp"] > 1) & ~np.any([each.broken for each in obstacles], axis=0))

    def splits(style: Array) -> Array:
        lacks_heads = (style == code("cp_style", "all-to-all")) & (
            work.model.sizes["heads"] % (grid["tp"] * grid["cp"]) != 0
        )
        return np.asarray((style == style[0]) | ((grid["cp"] > 1) & ~lacks_heads))

    grid.vary("cp_style", can.cp_styles or ["ring"], splits)
    # Recomputing flash attention frees next to nothing, since its scores are never stored.
    futile = work.attention == "flash" and work.machine.stack.kernels.selective == "attention"
    grid.vary("recompute", [each for each in can.recompute if not (futile and each == "selective")])
    recomputes = grid.columns["recompute"] != code("recompute", "none")
    grid.derive("recompute_layers", recomputes * most_layers_per_gpu(work, grid.columns["pp"], fixed.stage_layers))


def _vary_sharding(grid: _Grid, work: Workload, fixed: Plan) -> None:
    can, cluster = work.machine.stack.launch, work.machine.cluster

    def launchable(zero: Array) -> Array:
        in_pipeline = np.isin(zero, can.zero_with_pipeline) | (grid["pp"] == 1)
        return np.asarray(np.where(grid["dp"] * grid["cp"] > 1, in_pipeline, zero == zero[0]))

    grid.vary("zero", can.zero, launchable)
    grid.derive(
        "dp_overlap", np.isin(grid.columns["zero"], can.zero_with_dp_overlap) & (grid["dp"] * grid["cp"] > 1)[:, 0]
    )

    def groups(size: Array) -> Array:
        """All replicas, or a part of them that fills whole domains."""
        replicas, zero = grid["dp"] * grid["cp"], grid["zero"]
        hybrid = np.isin(zero, can.zero_with_shard_group) & (zero > 1) & (size > 1)
        hybrid = hybrid & (replicas % size == 0) & (size * grid["tp"] % cluster.domain == 0)
        return np.asarray((size == np.where(zero > 0, replicas, 1)) | hybrid)

    grid.vary("shard_group", sorted({*divisors(cluster.gpus), *np.unique(grid["dp"] * grid["cp"]).tolist()}), groups)
