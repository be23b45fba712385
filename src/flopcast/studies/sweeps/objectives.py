"""What makes one row better than another, and the Pareto set of the rows that no other beats."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from flopcast.base.errors import InputError, unknown
from flopcast.base.notes import Notes
from flopcast.base.num import Array
from flopcast.results.likely import is_within_error
from flopcast.studies.sweeps.space import Space, amount_of
from flopcast.studies.sweeps.study import COLUMNS, GPU_NAMES, LIKELY, Row

MAX_OBJECTIVES = 8
FEWEST_ROWS = 4096  # rows are merged into the Pareto set in batches of at least this many
LOW, HIGH = 1, -1  # the sign that makes a column a cost

_USUAL = {
    "train": {"tokens_per_s": HIGH, "parameters": HIGH, "gpus": LOW, "cost_usd": LOW, "energy_kwh": LOW},
    "rl": {"tokens_per_s": HIGH, "gpus": LOW, "cost_usd": LOW},
    "serve": {"tokens_per_s_per_gpu": HIGH, "latency_s": LOW, "usd_per_million_tokens": LOW, "energy_j_per_token": LOW},
    "kernel": {"time_s": LOW, "flops": HIGH},
}
# The ends of the names of the hardware that has to be paid for.
_PRICED = {
    **dict.fromkeys(("_flops", "_ops", "_gb", "usable_gib", "_gb_s", "_per_gpu", "_per_direction", "_per_sm"), LOW),
    **dict.fromkeys(
        ("_mb", "_mhz", "sm_count", "power_w", "_area", "gpu.power", ".size", ".bandwidth", ".stacks"), LOW
    ),
    **dict.fromkeys(("nvlink_domain", "domain_size", "nics_per_node"), LOW),
    **dict.fromkeys(("latency_ratio", "latency_us", "oversubscription"), HIGH),
}
# Rows that differ in one of these do not share their error.
_SETTING = {
    *GPU_NAMES,
    "system.gpu.architecture",
    "model",
    "model.base",
    "software",
    "train.precision",
    "serve.weights",
}
_NOT_NUMBERS = ("limited_by", "bound", "plan", "step_breakdown_s", "phases_s", "concurrency")


class Objectives(NamedTuple):
    signs: dict[str, int]  # by column
    are_given: bool

    def named(self, sign: int) -> list[str]:
        return [name for name, each in self.signs.items() if each == sign]


def objectives_of(kind: str, space: Space, minimize: Sequence[str], maximize: Sequence[str]) -> Objectives:
    swept = [name for name in space.fields if _is_one_quantity(space, name)]
    if not (minimize or maximize):
        hardware = (name for name in swept if name.startswith("system."))
        priced = {name: sign for name in hardware for end, sign in _PRICED.items() if name.endswith(end)}
        return Objectives(_USUAL[kind] | priced, are_given=False)
    known = [*swept, *(each for each in COLUMNS[kind] if each not in _NOT_NUMBERS)]
    signs: dict[str, int] = {}
    for field, names, sign in (("minimize", minimize, LOW), ("maximize", maximize, HIGH)):
        for name in names:
            if name in space.fields and name not in swept:
                raise InputError(f"sweep.{field}: the values of {name} are not numbers in one unit; leave it out.")
            if name not in known:
                raise unknown(f"sweep.{field}", "column", name, known)
            if signs.setdefault(name, sign) != sign:
                raise InputError(f"sweep.maximize: {name} is also to be minimized; keep one.")
    if len(signs) > MAX_OBJECTIVES:
        raise InputError(f"sweep: {len(signs)} objectives are over the limit of {MAX_OBJECTIVES}; name fewer.")
    return Objectives(signs, are_given=True)


def pareto_set(objectives: Objectives, rows: Iterable[Row], points: int, notes: Notes) -> tuple[Array, Objectives]:
    """By the points' numbers, and the objectives that played a part. Only the set so far is held in memory."""
    signs, fitting = objectives.signs, (row for row in rows if row["outcome"] == "fits")
    front = np.empty((0, 1 + len(signs)))  # each point's number, and its costs
    least, most = np.full(len(signs), np.inf), np.full(len(signs), -np.inf)
    while len(
        new := np.fromiter(islice(_costs(fitting, signs), max(FEWEST_ROWS, len(front))), (float, 1 + len(signs)))
    ):
        least, most = np.minimum(least, new[:, 1:].min(axis=0)), np.maximum(most, new[:, 1:].max(axis=0))
        front = np.concatenate([front, new])
        front = front[undominated(front[:, 1:])]
    is_pareto = np.zeros(points + 1, bool)
    is_pareto[front[:, 0].astype(int)] = True
    if objectives.are_given:
        for name in compress(signs, np.isinf(least) & is_pareto.any()):
            notes.warn(f"No row has {name}, so it plays no part in the Pareto set: it may need a price or tokens.")
        return is_pareto, objectives
    notes.assume("Pareto set", "speed against cost and the hardware swept", "sweep.minimize and maximize change it")
    return is_pareto, objectives._replace(signs=dict(compress(signs.items(), least < most)))


def is_close_to(best: Row, row: Row, measure: str, fields: Sequence[str]) -> bool:
    """Whether the forecast cannot tell this row's measure from the best's. A kernel has no range to judge by."""
    ranges = [(each[LIKELY[0]], each[LIKELY[1]]) for each in (best, row) if LIKELY[0] in each]
    if row["point"] == best["point"] or row["outcome"] != "fits" or len(ranges) < 2:
        return False
    is_alike = all(row.get(name) == best.get(name) for name in fields if name in _SETTING)
    return is_within_error(row[measure] / best[measure], () if is_alike else ranges)


def _costs(rows: Iterable[Row], signs: dict[str, int]) -> Iterator[list[float]]:
    """A figure that a row lacks counts as the worst."""
    for row in rows:
        amounts = ((amount_of(row.get(name)), sign) for name, sign in signs.items())
        yield [row["point"], *(sign * amount[0] if amount else np.inf for amount, sign in amounts)]


def _is_one_quantity(space: Space, name: str) -> bool:
    amounts = filter(None, map(amount_of, space.values(name)))
    return len({unit.strip() for _, unit in amounts}) == 1


def undominated(costs: Array) -> Array:
    """True for each row unless another is as low in every column, and lower in one."""
    from moocore import is_nondominated

    return np.asarray(is_nondominated(np.nan_to_num(costs), keep_weakly=True))  # it takes no infinities
