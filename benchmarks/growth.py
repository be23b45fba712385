"""Measure how CPU time and memory grow with ten times the GPUs, layers, micro-batches, jobs, requests or file.

python benchmarks/growth.py [WORD]

Each case is a process on one core, less one that only starts. WORD chooses cases by their names, as `reading` does.
Exits 1 if any grows faster than its input.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import reading
from harness import FLOPCAST, Figure, Run, process, report, use_one_core

REPEATS = 3
MOST_GROWTH = 11  # tenfold, and a tenth for noise
LEAST_S, LEAST_BYTES = 0.05, 5e6  # smaller differences between processes are noise
CPU_TIME = attrgetter("cpu_s")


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
        return min((process([*FLOPCAST, command, str(path), "--format", "json"]) for _ in range(REPEATS)), key=CPU_TIME)


def best_read(name: str, times: int) -> Run:
    """With the time that the reader took, as its process prints it."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            reading.__file__,
            name,
            *(reading.written(name, Path(folder), n) for n in (0, times)),
        ]
        runs = (process(command) for _ in range(REPEATS))
        return min((run._replace(cpu_s=float(run.output)) for run in runs), key=CPU_TIME)


def growth(name: str, start: Run, *runs: Run) -> Iterator[Figure]:
    small_s, large_s = (max(LEAST_S, each.cpu_s - start.cpu_s) for each in runs)
    small, large = (max(LEAST_BYTES, each.peak_bytes - start.peak_bytes) for each in runs)
    yield Figure(f"{name}: {small_s:.2f} to {large_s:.2f} s, times", large_s / small_s, under=MOST_GROWTH)
    yield Figure(f"  {small / 1e6:.0f} to {large / 1e6:.0f} MB, times", large / small, under=MOST_GROWTH)


def figures(word: str = "") -> Iterator[Figure]:
    start = best_run("run", [training(gpus=1, layers=1, global_batch=1)])
    for name, (command, jobs) in CASES.items():
        if word in name:
            yield from growth(name, start, *(best_run(command, jobs(times)) for times in (1, 10)))
    for name in reading.FILES:
        if word in (title := f"reading {name}"):
            loaded, small, large = (best_read(name, times) for times in (0, 1, 10))
            yield from growth(title, loaded._replace(cpu_s=0), small, large)


if __name__ == "__main__":
    use_one_core()
    sys.exit(report(figures(*sys.argv[1:2])))
