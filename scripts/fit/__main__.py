"""Refit the constants that the package's data files mark as fitted.

    python scripts/fit ../shared/measured/kernel/*.jsonl ../shared/measured/train/*.jsonl [--write]

A measurement is one line: {"suite": ..., "job": {...}, "measured": {...}}. Collectives set the fabrics, then kernels
set the architectures and libraries, and then training runs set what is left. A stage without measurements is
skipped. Each starts from its priors, so the same measurements give the same constants. Needs the `fit` extra.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from cases import Batch, kernel_batches, training_runs
from constants import Constant, marked, store

from flopcast.calibration.solver import Problem
from flopcast.num import Array

# Kernel timings scatter by about 10 % and whole runs by 2 %. The prior weighs as much as this error over one suite.
KERNELS = {"typical_error": 0.1, "prior_weight": 0.01}
RUNS = {"typical_error": 0.02, "prior_weight": 0.015}
SUITE_WEIGHTS = {
    **dict.fromkeys(("megatron-h100", "llama3-405b", "torchao"), 0.0),  # parts of their jobs are guesses
    "vtrain-node": 0.5,  # its times look extrapolated
    **dict.fromkeys(("collectives-mi355x", "gemm-train-a100-pcie-80gb"), 0.3),  # few cases, and much alike
}


def fit(batches: list[Batch], mark: str, settings: dict[str, float]) -> tuple[Problem, Array, dict[Constant, Any]]:
    constants = [each for each in marked(mark) if any(batch.depends_on(each) for batch in batches)]
    problem = Problem(batches, constants, suite_weights=SUITE_WEIGHTS, **settings)
    best = problem.solve()
    values = dict(zip(constants, np.exp(best).tolist(), strict=True))
    for constant, value in values.items():
        low, _, high = constant.bounds
        at_bound = "" if 1.02 * low < value < high / 1.02 else "  at its bound"
        print(f"{Path(constant.file).stem:15}{'.'.join(constant.path):60}{value:.3g}{at_bound}")
    return problem, best, values


def show_errors(title: str, suites: Array, *columns: Array) -> None:
    print(f"\n{title}")
    for suite in np.unique(suites):
        sizes = [100 * np.abs(np.expm1(each[suites == suite])) for each in columns]
        cells = "".join(f"{np.median(each):10.1f} /{np.quantile(each, 0.9):5.1f}" for each in sizes)
        print(f"{suite:32}{len(sizes[0]):6}{cells}")
    print()


def fit_kernels(cases: list[dict[str, Any]], left_out_gpu: str | None) -> dict[Constant, Any]:
    kept = [case for case in cases if case["job"]["system"]["gpu"] != left_out_gpu]
    problem, best, values = fit(kernel_batches(kept), "fitted", KERNELS)
    show_errors("Median and 90th percentile of the error, in percent", problem.suites, problem.errors(best))
    if unseen := kernel_batches([case for case in cases if case["job"]["system"]["gpu"] == left_out_gpu]):
        suites = np.array([batch.suite for batch in unseen for _ in batch.cases])
        show_errors(f"{left_out_gpu}, left out", suites, np.concatenate([batch.log_errors() for batch in unseen]))
    return values


def fit_runs(runs: list[Batch], mark: str) -> tuple[dict[Constant, Any], Array]:
    """The constants, and the size of each run's error when its model is left out."""
    problem, best, values = fit(runs, mark, RUNS)
    left_out = problem.left_out_errors(best, np.array([json.dumps(run.job.model, sort_keys=True) for run in runs]))
    show_errors(
        "The same for runs: fitted, and with the model left out", problem.suites, problem.errors(best), left_out
    )
    return values, np.expm1(np.abs(left_out))


def fit_training(cases: list[dict[str, Any]]) -> dict[Constant, Any]:
    """Mixtures of experts scatter far more than dense runs, so they set only their own constants, and afterwards."""
    fitted = [case for case in cases if SUITE_WEIGHTS.get(case["suite"], 1)]
    dense, sparse = (training_runs([each for each in fitted if ("ep" in each["job"]["plan"]) == has]) for has in (0, 1))
    values: dict[Constant, Any] = {}
    for runs, mark, key in ((dense, "training", "step_time_error"), (sparse, "experts", "expert_step_time_error")):
        if not runs:
            continue
        constants, sizes = fit_runs(runs, f"fitted to {mark}")
        values |= constants
        for stack in {run.job.software for run in runs}:
            # A stack with few runs can look good by luck, so none claims less than all stacks together.
            error = max(np.quantile(sizes[[run.job.software == stack for run in runs]], 0.8), np.quantile(sizes, 0.8))
            values[evidence(stack, key)] = round(float(error), 3)
    for stack in {run.job.software for run in dense}:
        own = [run for run in dense + sparse if run.job.software == stack]
        values[evidence(stack, "architectures")] = sorted({run.architecture for run in own})
        values[evidence(stack, "features")] = sorted({each for run in own for each in run.features})
    return values


def evidence(stack: str, key: str) -> Constant:
    return Constant(f"software/profiles/{stack}.toml", ("evidence", key))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--write", action="store_true", help="store the constants in the package's data files")
    choice.add_argument("--leave-out", metavar="GPU", help="fit without this GPU's kernels, and show their error")
    args = parser.parse_args()
    cases = [json.loads(line) for file in args.files for line in file.read_text().splitlines()]
    kernels = [case for case in cases if "kernel" in case["job"]]

    for constant in marked("fitted to training") + marked("fitted to experts"):
        constant.apply(constant.bounds[1])
    values = {}
    for is_collective in (True, False):
        if stage := [case for case in kernels if ("bytes" in case["job"]["kernel"]) == is_collective]:
            values |= fit_kernels(stage, args.leave_out)
    if runs := [case for case in cases if "train" in case["job"]]:
        values |= fit_training(runs)
    if args.write:
        store(values)


main()
