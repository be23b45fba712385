"""One linear layer under every recipe: which are faster than 16 bits, and from what size on."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
from msgspec import structs

from flopcast.base.displayed import DisplayedDict
from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.base.num import Array
from flopcast.cost.sizes import Sizes
from flopcast.job.kernels import Gemm
from flopcast.job.schema import Degree, Job
from flopcast.job.validate import checked_job, checked_value
from flopcast.lower.lowering import lower
from flopcast.lower.placement import Layout
from flopcast.lower.program import Cast, Matmul
from flopcast.models.sources import load_model
from flopcast.precision.recipe import load_recipe, recipe_names
from flopcast.workloads.kernels.forecast import KernelSetup, predict_kernel, set_up_kernel, setup_of
from flopcast.workloads.kernels.linear import time_gemm
from flopcast.workloads.kernels.result import SingleGpuPrediction

# The sizes tried for a break-even point: multiples of 16, about 9 % apart, up to a million.
SIZES = np.unique(np.round(2 ** np.arange(0, 16.01, 0.125))) * 16


def compare_recipes(
    job: Job | Mapping[str, Any],
    recipes: Sequence[str] | None = None,
    *,
    break_even: bool = True,
    formula: bool = False,
) -> dict[str, Any]:
    """The result of a `gemm` job as plain data, with the same layer under each recipe in its `recipes` key.

    `formula` adds each time as a closed form in M, K and N, which needs the `formulas` extra. A recipe that
    cannot run is listed with the reason; one that `recipes` names raises InputError. "fp8" and "fp4" stand for all
    the recipes of that format.
    """
    job = checked_job(job)
    if not isinstance(job.kernel, Gemm):
        raise InputError("kernel.op: recipes are compared on a gemm; give a job with one.")
    names = dict.fromkeys(name for asked in recipes for name in _named(asked)) if recipes else recipe_names()
    own = predict_kernel(job)
    result = own.to_dict() | (_formula(setup_of(own)) if formula else {})
    rows = []
    for name in [name for name in names if name in quantising_recipes()]:
        try:
            low = predict_kernel(_under(job, name))
        except InputError as refusal:
            if any(_named(asked) == [name] for asked in recipes or ()):
                raise
            rows.append({"recipe": name, "refused": str(refusal).split(": ", 2)[2]})
            continue
        assert isinstance(low, SingleGpuPrediction)
        setup = setup_of(low)
        row: dict[str, Any] = {"recipe": name}
        row |= {key: getattr(low, key) for key in ("time_s", "speedup_over_bf16", "bound", "hbm_bytes", "warnings")}
        row |= _cast_times_s(setup)
        if break_even:
            row |= {
                "faster_for_m": _faster_range(setup, m=SIZES),
                "faster_for_cubes": _faster_range(setup, m=SIZES, k=SIZES, n=SIZES),
            }
        rows.append(row | (_formula(setup) if formula else {}))
    return DisplayedDict(result, recipes=rows)


def quantising_recipes() -> list[str]:
    return [name for name in recipe_names() if load_recipe(name).weight]


def _named(asked: str) -> list[str]:
    if (unit := asked.lower()) in ("fp8", "fp4"):
        return [name for name in recipe_names() if load_recipe(name).unit == unit]
    return [load_recipe(asked).name]


def _cast_times_s(setup: KernelSetup) -> dict[str, float]:
    """As forecast, with the best kernels ever timed, and as torchao's roofline has them: bytes over bandwidth."""
    runtime = setup.runtime
    tuned = structs.replace(runtime, library=structs.replace(runtime.library, cast_ratio={}))
    own_rows, tuned_rows = (
        [row for row in time_gemm(setup.job.kernel, each).rows if isinstance(row.step, Cast)]
        for each in (runtime, tuned)
    )
    own_s, tuned_s = (float(sum(row.time_s for row in rows)) for rows in (own_rows, tuned_rows))
    moved_bytes = float(sum(row.cost().traffic_bytes["hbm"] for row in own_rows))
    ideal_s = moved_bytes / runtime.device.memory_bytes_s
    return {"cast_s": own_s, "tuned_cast_s": min(own_s, tuned_s), "ideal_cast_s": ideal_s}


def speedups(job: Mapping[str, Any], recipe: str, **sizes: Array) -> Array:
    """Of a `gemm` job under one recipe, against 16 bits, at many shapes at once."""
    setup = set_up_kernel(_under(checked_job(job), recipe), Notes())
    return np.asarray(setup.half_time_s(**sizes) / setup.time_s(**sizes))


def _under(job: Job, recipe: str) -> Job:
    return structs.replace(job, kernel=structs.replace(job.kernel, recipe=recipe, dtype=None))


def _faster_range(setup: KernelSetup, **sizes: Array) -> list[int | None] | None:
    """The break-even sizes: the ends of the longest stretch over which the recipe wins. None is no end."""
    faster = np.asarray(setup.time_s(**sizes) < setup.half_time_s(**sizes))
    starts, stops = np.flatnonzero(np.diff(faster, prepend=False, append=False)).reshape(-1, 2).T
    if not len(starts):
        return None
    start, stop = max(zip(starts, stops, strict=True), key=lambda ends: ends[1] - ends[0])
    return [int(SIZES[start]) if start else None, int(SIZES[stop - 1]) if stop < len(SIZES) else None]


def _formula(setup: KernelSetup) -> dict[str, str]:
    try:
        from flopcast.workloads.kernels.formula import closed_form
    except ModuleNotFoundError:
        raise InputError('formula: needs sympy; install the extra, as in pip install ".[formulas]".') from None
    return {"formula_s": closed_form(setup)}


def linear_layers(model: str | PathLike[str] | Mapping[str, Any], tp: int | str = 1) -> list[dict[str, Any]]:
    """The distinct linear layers of a model on one tensor-parallel rank, each with its `name`, `k` and `n`."""
    built = load_model(checked_value(model, str | dict[str, Any], "model"), Notes()).build()
    degree = checked_value(tp, Degree, "tp")
    if built.sizes["heads"] % degree:
        raise InputError(f"tp: {built.sizes['heads']} heads are not a multiple of tp {degree}; choose a divisor.")
    sizes = Sizes(built.sizes, {"dp": 1, "tp": degree, "cp": 1})
    layers: dict[tuple[str, int, int], None] = {}
    for step in (step for block in built.blocks for step in lower(block, Layout()).forward):
        if isinstance(step, Matmul) and step.part == "matmul":
            layers[step.name, int(sizes.extent(step.k)), int(sizes.extent(step.n))] = None
    return [{"name": name, "k": k, "n": n} for name, k, n in layers]
