"""Measure how time and memory grow with ten times the GPUs, layers, micro-batches, jobs or requests.

python benchmarks/growth.py

Each case is a whole process on one core, less one that only starts. Exits 1 if any grows faster than its input.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import FLOPCAST, Figure, Run, process, report, use_one_core

REPEATS = 3
MOST_GROWTH = 11  # tenfold, and a tenth for noise
LEAST_S, LEAST_BYTES = 0.05, 5e6  # smaller differences between processes are noise


def training(gpus: int = 512, layers: int = 80, global_batch: int = 512, **plan: int) -> dict[str, Any]:
    model = {"base": "llama-3.1-8b", "num_hidden_layers": layers}
    train = {"seq_len": 4096, "global_batch": global_batch}
    return {"model": model, "system": {"gpu": "h100", "gpus": gpus}, "train": train, "plan": plan}


def serving(requests: int) -> dict[str, Any]:
    serve = {"input_len": 1024, "output_len": 128, "length_spread": 0.5, "rate": 10, "requests": requests}
    return {"model": "llama-3.1-8b", "system": {"gpu": "h100"}, "serve": serve}


CASES: dict[str, tuple[str, Callable[[int], list[dict[str, Any]]]]] = {
    "GPUs and batch, search": ("search", lambda times: [training(gpus=512 * times, global_batch=512 * times)]),
    "layers, search": ("search", lambda times: [training(layers=32 * times)]),
    "micro-batches, search": ("search", lambda times: [training(gpus=64, global_batch=1024 * times)]),
    "micro-batches, one plan": ("run", lambda times: [training(64, 80, 8192 * times, pp=16, tp=4, virtual_stages=5)]),
    "jobs": ("run", lambda times: [training(global_batch=512 * (1 + each), tp=8) for each in range(200 * times)]),
    "requests": ("run", lambda times: [serving(10_000 * times)]),
}


def best_run(command: str, jobs: list[dict[str, Any]]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs.jsonl")
        path.write_text("\n".join(map(json.dumps, jobs)))
        return min(process([*FLOPCAST, command, str(path), "--format", "json"]) for _ in range(REPEATS))


def figures() -> Iterator[Figure]:
    start = best_run("run", [training(gpus=1, layers=1, global_batch=1)])
    for name, (command, jobs) in CASES.items():
        runs = [best_run(command, jobs(times)) for times in (1, 10)]
        small_s, large_s = (max(LEAST_S, each.wall_s - start.wall_s) for each in runs)
        small, large = (max(LEAST_BYTES, each.peak_bytes - start.peak_bytes) for each in runs)
        yield Figure(f"{name}: {small_s:.2f} to {large_s:.2f} s, times", large_s / small_s, under=MOST_GROWTH)
        yield Figure(f"  {small / 1e6:.0f} to {large / 1e6:.0f} MB, times", large / small, under=MOST_GROWTH)


if __name__ == "__main__":
    use_one_core()
    sys.exit(report(figures()))
