"""The plans that a search considers: every choice that the job leaves open and the software can launch.

A choice that cannot matter takes one value: no sequence parallelism at tp 1, no schedule at pp 1. Overlaps never cost
time or memory, so they are on wherever the software has them.
"""

import math
from collections.abc import Callable, Iterable, Iterator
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
from flopcast.training.plans import Plans, code, distinct_rows
from flopcast.training.workload import Workload

MAX_SKELETONS = 400_000  # combinations of degrees, micro-batch and pipeline; each grows into 20 to 100 layouts
SKELETONS_AT_ONCE = 25_000
MAX_PP = 512
FEW_CHUNKS = 4


class _Grid:
    """Columns that grow one field at a time. A field that the job gives takes only that value."""

    def __init__(self, fixed: Plan, columns: dict[str, Array]) -> None:
        self._fixed, self.columns = fixed, columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), [0]))

    def take(self, rows: Array | slice) -> "_Grid":
        return _Grid(self._fixed, {name: column[rows] for name, column in self.columns.items()})

    def vary(self, field: str, options: Iterable[Any], allowed: Callable[[Array], Array | bool] | None = None) -> None:
        """`allowed` takes the options' codes as a row, and says which of them each plan so far should try."""
        given = getattr(self._fixed, field, None)
        codes = np.array([code(field, each) for each in (options if given is None else [given])], np.int64)
        shape = (len(self), len(codes))
        tried = np.broadcast_to(allowed(codes) if allowed and given is None else True, shape)
        rows, chosen = np.nonzero(tried)
        self.columns = self.take(rows).columns | {field: codes[chosen]}

    def derive(self, field: str, column: Array) -> None:
        given = getattr(self._fixed, field)
        self.columns[field] = column.astype(np.int64) if given is None else np.full(len(column), code(field, given))

    def __getitem__(self, field: str) -> Array:
        """As a column vector, ready to be compared with a row of options."""
        return self.columns[field][:, None]


def legal_plans(work: Workload, fixed: Plan) -> Iterator[Plans]:
    """In portions that bound the memory of a search. Raises InputError, with the arithmetic, when there is none."""
    skeletons = _degrees(work, fixed)
    skeletons.vary(
        "micro_batch", divisors(work.global_batch), lambda size: work.global_batch // skeletons["dp"] % size == 0
    )
    _check_size(skeletons)
    _vary_pipeline(skeletons, work, fixed)
    _check_size(skeletons)
    refusals = []
    for start in range(0, len(skeletons), SKELETONS_AT_ONCE):
        grid = skeletons.take(slice(start, start + SKELETONS_AT_ONCE))
        _vary_block_choices(grid, work, fixed)
        _vary_sharding(grid, work, fixed)
        try:
            yield _legal(work, Plans(**grid.columns), fixed)
        except InputError as refusal:
            refusals.append(refusal)
    if len(refusals) * SKELETONS_AT_ONCE >= len(skeletons):
        raise refusals[0]


def _check_size(skeletons: _Grid) -> None:
    if len(skeletons) > MAX_SKELETONS:
        problem = f"more than {MAX_SKELETONS:,} combinations of degrees, micro-batch and pipeline"
        raise InputError(f"plan: the search has {problem}; fix a field of the plan, such as micro_batch or cp.")


def _legal(work: Workload, plans: Plans, fixed: Plan) -> Plans:
    cannot_launch = f"plan: {work.machine.stack.name} cannot launch it: "
    launch = (Rule(broken, f"{cannot_launch}{why}.") for broken, why in launch_rules(work, plans, fixed.stage_layers))
    legal = np.ones(len(plans), bool)
    for rule in chain(physical_rules(work, plans, fixed.stage_layers), launch):
        if not (legal & ~rule.broken).any():
            raise InputError(f"No layout is possible. The nearest fails on {rule.explain(plans, int(legal.argmax()))}")
        legal &= ~rule.broken
    return plans.take(np.flatnonzero(legal))


def _degrees(work: Workload, fixed: Plan) -> _Grid:
    gpus, axes, grid = work.machine.cluster.gpus, work.machine.stack.launch.axes, _Grid(fixed, {})
    pp = fixed.pp or len(fixed.stage_layers or ()) or None
    given = {axis: each for axis, each in (("dp", fixed.dp), ("tp", fixed.tp), ("pp", pp), ("cp", fixed.cp)) if each}
    spare, remainder = divmod(gpus, math.prod(given.values()))
    if remainder:
        degrees = " x ".join(f"{axis} {degree}" for axis, degree in given.items())
        raise InputError(f"plan: system.gpus {gpus} is not a multiple of {degrees}; change one of them.")

    def options(axis: str, fits: Callable[[int], bool]) -> list[int]:
        return [each for each in divisors(spare) if fits(each) and (each == 1 or axis in axes)] or [1]

    least_pp = 2 if fixed.schedule == "gpipe" else 1  # at pp 1 it would be asked for in vain
    grid.vary("tp", options("tp", lambda tp: work.model.sizes["heads"] % tp == 0))
    grid.vary("cp", options("cp", lambda cp: work.seq_len % cp == 0))
    grid.vary("pp", [pp] if pp else options("pp", lambda pp: least_pp <= pp <= min(MAX_PP, work.layers)))
    model_parallel = grid.columns["tp"] * grid.columns["cp"] * grid.columns["pp"]
    grid.derive("dp", np.maximum(1, gpus // model_parallel))
    dp, fills = grid.columns["dp"], grid.columns["dp"] * model_parallel == gpus
    if not fills.any():
        degrees = " x ".join(f"{axis} {degree}" for axis, degree in given.items())
        raise InputError(f"plan: no degree left open can take {degrees} to system.gpus {gpus}; change one of them.")
    if not (divides := fills & (work.global_batch % dp == 0)).any():
        least = int(dp[fills].min())
        way_out = f"try --global-batch {max(1, round(work.global_batch / least)) * least}, or another number of GPUs"
        problem = f"is not a multiple of dp {least} x micro_batch {fixed.micro_batch or 1}"
        choice = "" if fixed.dp else f", the least dp that {gpus} GPUs allow"
        raise InputError(f"train: global_batch {work.global_batch} {problem}{choice}; {way_out}.")
    return grid.take(np.flatnonzero(divides))


def _vary_pipeline(grid: _Grid, work: Workload, fixed: Plan) -> None:
    can, layers = work.machine.stack.launch, work.layers
    interleaves = "interleaved" in can.schedules and fixed.schedule in (None, "interleaved")
    # Chunks a layer short cost little while they are few: the embedding and the head fill two of the gaps.
    most_gaps = max(END_BLOCKS, layers // 16) if can.uneven_stages else 0

    def worth_trying(chunks: Array) -> Array:
        stages = grid["pp"] * chunks
        fills = (stages <= layers + END_BLOCKS) & (
            (-layers % stages <= most_gaps) | (can.uneven_stages & (chunks <= FEW_CHUNKS))
        )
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

    # With a large vocabulary the head is worth several layers, and more than its FLOPs say where the loss is unfused.
    head = work.model.head_in_layers(work.seq_len) * (can.uneven_stages and fixed.stage_layers is None)

    def lightens(head_layers: Array) -> Array:
        with_head = layers // grid["pp"] + head_layers  # on the last GPU of an even split
        return np.asarray(
            (head_layers == 0)
            | (grid["pp"] > 1) & (most_layers_per_gpu(work, grid["pp"], head_layers, None) < with_head)
        )

    grid.vary("head_layers", sorted({0, round(head), round(1.5 * head)}), lightens)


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
    every = most_layers_per_gpu(work, grid.columns["pp"], grid.columns["head_layers"], fixed.stage_layers)
    grid.derive("recompute_layers", recomputes * every)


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
        rows, row_of = distinct_rows(*(grid.columns[name] for name in ("dp", "cp", "tp", "zero")))
        few = grid.take(rows)
        replicas, zero = few["dp"] * few["cp"], few["zero"]
        hybrid = np.isin(zero, can.zero_with_shard_group) & (zero > 1) & (size > 1)
        hybrid = hybrid & (replicas % size == 0) & (size * few["tp"] % cluster.domain == 0)
        return np.asarray((size == np.where(zero > 0, replicas, 1)) | hybrid)[row_of]

    grid.vary("shard_group", divisors(cluster.gpus), groups)
