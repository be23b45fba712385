"""Refit every constant that the package's data files mark `# fitted`, from measured training runs.

    python scripts/fit.py ../shared/measured/train/*.jsonl [--write]

A run is one line: {"suite": ..., "job": {...}, "measured": {"step_time_s": ...}}. The fit starts from the priors
below, not from the stored values, so the same runs always give the same constants. Needs the `fit` extra.
"""

import argparse
import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit
from scipy.optimize import least_squares

import flopcast
from flopcast.bundled import ROOT, bundled
from flopcast.hardware.catalogue import load_chip
from flopcast.notes import Notes
from flopcast.num import Array

# By key, or by table and key: the least that is physically sensible, the prior, and the most.
PRIORS = {
    "matmul_efficiency": (0.35, 0.7, 0.9),
    "cudnn_attention_efficiency": (0.2, 0.5, 0.7),
    "flash2_attention_efficiency": (0.15, 0.3, 0.7),
    "triton_attention_efficiency": (0.1, 0.25, 0.5),
    "efficiency": (0.4, 0.85, 0.97),
    "hop_s": (3e-6, 7e-6, 12e-6),
    "efa.hop_s": (10e-6, 30e-6, 80e-6),
    "eager_traffic_ratio": (1.0, 1.4, 3.0),
    "unfused_loss_traffic_bytes": (10.0, 30.0, 60.0),
    "weight_copy_bytes": (6.0, 20.0, 50.0),
    "launch_s": (10e-6, 60e-6, 200e-6),
    "collective_launch_s": (10e-6, 100e-6, 400e-6),
    **dict.fromkeys(("tp_chunked", "tp_backward", "cp_ring", "dp"), (0.05, 0.6, 0.95)),
}
PRIOR_WEIGHT = 0.02  # doubling a constant costs as much as a 1.4 % error over a whole suite
TYPICAL_ERROR = 0.02  # larger errors count linearly, so that outliers do not steer the fit
SUITE_WEIGHTS = {
    **dict.fromkeys(("megatron-h100", "llama3-405b", "torchao"), 0.0),  # parts of their jobs are guesses
    "vtrain-node": 0.5,  # its times look extrapolated
}
MOST_RUNS_PER_SUITE = 70
Constant = tuple[str, str, str]  # file, table, key


@dataclass
class Run:
    suite: str
    job: dict[str, Any]
    measured_s: float
    architecture: str
    errors: dict[tuple[float, ...], float] = field(default_factory=dict)

    def depends_on(self, constant: Constant) -> bool:
        file, table, _ = constant
        return Path(file).stem == self.job["software"] or table in (self.architecture, self.job["system"]["scale_out"])

    def log_error(self, values: dict[Constant, float]) -> float:
        relevant = tuple(value for constant, value in values.items() if self.depends_on(constant))
        if relevant not in self.errors:
            self.errors[relevant] = math.log(flopcast.predict(self.job).step_time_s / self.measured_s)
        return self.errors[relevant]


def read_runs(files: list[Path]) -> list[Run]:
    suites = defaultdict(list)
    for case in (json.loads(line) for file in files for line in file.read_text().splitlines()):
        if "step_time_s" in case["measured"] and SUITE_WEIGHTS.get(case["suite"], 1):
            try:
                job = flopcast.predict(case["job"]).to_dict()["job"]
            except flopcast.InputError:
                continue  # a model or a number format that flopcast does not cover
            architecture = load_chip(job["system"]["gpu"], Notes())[0].architecture.name
            suites[case["suite"]].append(Run(case["suite"], job, case["measured"]["step_time_s"], architecture))
    random = np.random.default_rng(0)
    return [runs[i] for runs in suites.values() for i in random.permutation(len(runs))[:MOST_RUNS_PER_SUITE]]


def marked_constants(documents: dict[str, tomlkit.TOMLDocument]) -> list[Constant]:
    return [
        (file, name, key)
        for file, document in documents.items()
        for name, table in document.items()
        if isinstance(table, dict) and name != "evidence"
        for key in table
        if table.item(key).trivia.comment.startswith("# fitted")
    ]


def solve(errors: Any, weights: Array, limits: Array, start: Array) -> Any:
    """Robust least squares over the constants' logarithms."""

    def residuals(logs: Array) -> Array:
        error = errors(logs)
        softened = error / (1 + (error / TYPICAL_ERROR) ** 2) ** 0.25
        return np.concatenate([weights * softened, PRIOR_WEIGHT * (logs - limits[1])])

    return least_squares(residuals, start, bounds=(limits[0], limits[2]), ftol=1e-4).x


def fit(runs: list[Run], constants: list[Constant]) -> tuple[dict[Constant, float], Array, Array]:
    """The constants, each run's error, and its error when its model is left out of the fit."""

    def errors(logs: Array) -> Array:
        values = dict(zip(constants, np.exp(logs).tolist(), strict=True))
        for (file, table, key), value in values.items():
            bundled(file)[table][key] = value
        return np.array([run.log_error(values) for run in runs])

    sizes = Counter(run.suite for run in runs)
    weights = np.sqrt([SUITE_WEIGHTS.get(run.suite, 1) / sizes[run.suite] for run in runs])
    limits = np.log([PRIORS.get(f"{table}.{key}", PRIORS[key]) for _, table, key in constants]).T
    best = solve(errors, weights, limits, limits[1])

    # Refitting without a model moves the constants little, so it is done on the errors' slopes at the best fit.
    fitted = errors(best)
    slopes = np.array([(errors(best + 1e-3 * unit) - fitted) / 1e-3 for unit in np.eye(len(best))]).T
    models = np.array([json.dumps(run.job["model"], sort_keys=True) for run in runs])
    left_out = np.empty(len(runs))
    for model in np.unique(models):
        without = solve(lambda logs: fitted + slopes @ (logs - best), weights * (models != model), limits, best)
        left_out[models == model] = (fitted + slopes @ (without - best))[models == model]
    return dict(zip(constants, np.exp(best).tolist(), strict=True)), fitted, left_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="store the constants in the package's data files")
    args = parser.parse_args()
    paths = [*ROOT.glob("hardware/*.toml"), *ROOT.glob("software/profiles/*.toml")]
    documents = {path.relative_to(ROOT).as_posix(): tomlkit.parse(path.read_text()) for path in sorted(paths)}
    runs = read_runs(args.files)
    values, fitted, left_out = fit(runs, marked_constants(documents))

    for (file, table, key), value in values.items():
        documents[file][table][key] = float(f"{value:.3g}")
        print(f"{Path(file).stem:15}{table:12}{key:30}{value:.3g}")
    fitted, left_out = np.expm1(np.abs(fitted)), np.expm1(np.abs(left_out))
    print(f"\n{'median error %':16}{'runs':>6}{'fitted':>8}{'model left out':>16}")
    for suite in sorted({run.suite for run in runs}):
        chosen = [run.suite == suite for run in runs]
        print(
            f"{suite:16}{sum(chosen):6}{100 * np.median(fitted[chosen]):8.1f}{100 * np.median(left_out[chosen]):16.1f}"
        )
    for stack in {run.job["software"] for run in runs}:
        chosen = [run.job["software"] == stack for run in runs]
        evidence = documents[f"software/profiles/{stack}.toml"]["evidence"]
        evidence["architectures"] = sorted({run.architecture for run in runs if run.job["software"] == stack})
        # A stack with few runs can look good by luck, so none claims less than all stacks together.
        evidence["step_time_error"] = round(max(np.quantile(left_out[chosen], 0.8), np.quantile(left_out, 0.8)), 3)
    if args.write:
        for file, document in documents.items():
            (ROOT / file).write_text(tomlkit.dumps(document))


if __name__ == "__main__":
    main()
