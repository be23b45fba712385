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
from cases import kernel_batches
from constants import Constant, marked, store
from stages import fit, show_errors
from training import fit_training

KERNELS = {"typical_error": 0.1, "prior_weight": 0.01}  # kernel timings scatter by about 10 %


def fit_kernels(cases: list[dict[str, Any]], left_out_gpu: str | None) -> dict[Constant, Any]:
    kept = [case for case in cases if case["job"]["system"]["gpu"] != left_out_gpu]
    problem, best, values = fit(kernel_batches(kept), "fitted", **KERNELS)
    show_errors("Median and 90th percentile of the error, in percent", problem.suites, problem.errors(best))
    if unseen := kernel_batches([case for case in cases if case["job"]["system"]["gpu"] == left_out_gpu]):
        suites = np.array([batch.suite for batch in unseen for _ in batch.cases])
        show_errors(f"{left_out_gpu}, left out", suites, np.concatenate([batch.log_errors() for batch in unseen]))
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--write", action="store_true", help="store the constants in the package's data files")
    choice.add_argument("--leave-out", metavar="GPU", help="fit without this GPU's kernels, and show their error")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="draw the left-out forecasts against the runs")
    parser.add_argument("--try-calibration", action="store_true", help="leave out each stack, and calibrate on 5 runs")
    args = parser.parse_args()
    cases = [json.loads(line) for file in args.files for line in file.read_text().splitlines()]
    kernels = [case for case in cases if "kernel" in case["job"]]

    for constant in (each for stage in ("training", "experts", "memory") for each in marked(f"fitted to {stage}")):
        constant.apply(constant.bounds[1])
    values = {}
    for is_collective in (True, False):
        if stage := [case for case in kernels if ("bytes" in case["job"]["kernel"]) == is_collective]:
            values |= fit_kernels(stage, args.leave_out)
    if runs := [case for case in cases if "train" in case["job"]]:
        values |= fit_training(runs, args.plot, args.try_calibration)
    if args.write:
        store(values)


main()
