"""What makes one row better than another."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flopcast.errors import InputError, unknown
from flopcast.notes import Notes
from flopcast.num import Array
from flopcast.sweeps.pareto import undominated
from flopcast.sweeps.rows import COLUMNS, Row
from flopcast.sweeps.space import Space
from flopcast.sweeps.values import amount_of

MAX_OBJECTIVES = 8
LOW, HIGH = 1, -1  # the sign that makes a column a cost

_USUAL = {
    "train": {"tokens_per_s": HIGH, "parameters": HIGH, "gpus": LOW, "cost_usd": LOW, "energy_kwh": LOW},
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
_NOT_NUMBERS = ("limited_by", "bound", "plan", "step_breakdown_s", "concurrency")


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
    known, signs = [*swept, *(each for each in COLUMNS[kind] if each not in _NOT_NUMBERS)], {}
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
    """By the points' numbers, and the objectives that played a part. A figure that a row lacks counts as the worst."""
    signs, fitting = objectives.signs, 0
    costs, numbers = np.empty((points, len(signs)), order="F"), np.empty(points, np.int32)
    for row in rows:
        if row["outcome"] == "fits":
            amounts = ((amount_of(row.get(name)), sign) for name, sign in signs.items())
            costs[fitting] = [sign * amount[0] if amount else np.inf for amount, sign in amounts]
            numbers[fitting], fitting = row["point"], fitting + 1
    costs, is_pareto = costs[:fitting], np.zeros(points + 1, bool)
    is_pareto[numbers[:fitting][undominated(costs)]] = True
    columns = dict(zip(signs, costs.T, strict=True))
    if objectives.are_given:
        for name in (name for name, column in columns.items() if fitting and np.isinf(column).all()):
            notes.warn(f"No row has {name}, so it plays no part in the Pareto set: it may need a price or tokens.")
        return is_pareto, objectives
    varying = {name: signs[name] for name, column in columns.items() if fitting and column.min() < column.max()}
    notes.assume("Pareto set", "speed against cost and the hardware swept", "sweep.minimize and maximize change it")
    return is_pareto, objectives._replace(signs=varying)


def _is_one_quantity(space: Space, name: str) -> bool:
    amounts = filter(None, map(amount_of, space.values(name)))
    return len({unit.strip() for _, unit in amounts}) == 1
