"""Measure the speed of serving forecasts and searches in CPU time, beside their targets.

python benchmarks/serving.py

Needs Linux, to pin the process to a core, and the git history, for the release that searches are compared with.
Exits 1 if a target is missed.
"""

import compileall
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import FLOPCAST, Figure, process, report, use_one_core

import flopcast

RELEASE = "1ae569f"
LIMITS = "--ttft 1s --tpot 30ms"
DEEPSEEK = f"deepseek-v3 --gpu gb200 --software sglang --input-len 4k --output-len 1k --rate 200 {LIMITS}"
SEARCHES = {  # each with how often it is timed
    "the README's fleet": (
        f"llama-3.1-70b --gpu h200 --input-len 2k --output-len 256 --rate 50 {LIMITS} --price 3.5",
        5,
    ),
    # The release searched separate pools only when it was asked to.
    "DeepSeek-V3 on GB200, in one pool": (f"{DEEPSEEK} --set serve.disaggregated=false", 3),
}
TRACE_JOB = "model: llama-3.1-70b\nsystem: {gpu: h200}\nserve: {trace: trace.csv}\nplan: {tp: 4, dp: 8}\n"
TRACE_REQUESTS, TRACE_RATE = 100_000, 30


def forecast_times_s() -> list[float]:
    """Dense, expert and latent-attention models under three engines and five loads."""
    models = (("llama-3.1-8b", 1), ("llama-3.1-70b", 4), ("qwen3-30b-a3b", 2), ("deepseek-v3", 8))
    loads = (
        *({"concurrency": each, "length_spread": 0.1} for each in (4, 16, 64)),
        {"concurrency": "max"},
        {"rate": 2},
    )
    times_s = []
    for (model, tp), software, load in itertools.product(models, ("vllm", "sglang", "trtllm"), loads):
        serve = {"input_len": 2048, "output_len": 256, "weights": "fp8", **load}
        job = {"model": model, "system": {"gpu": "h200"}, "software": software, "serve": serve, "plan": {"tp": tp}}
        started_s = time.process_time()
        flopcast.predict(job)
        times_s.append(time.process_time() - started_s)
    return times_s


def trace_run() -> tuple[float, float]:
    """CPU time and peak bytes, for lognormal lengths at a Poisson rate."""
    random = np.random.default_rng(0)
    arrivals_s = np.cumsum(random.exponential(1 / TRACE_RATE, TRACE_REQUESTS))
    lengths = np.ceil(random.lognormal(np.log([1200, 180]), 0.8, (TRACE_REQUESTS, 2)))
    with tempfile.TemporaryDirectory() as folder:
        rows, header = np.column_stack((arrivals_s, lengths)), "arrival_s,input_len,output_len"
        np.savetxt(Path(folder, "trace.csv"), rows, "%.4f,%d,%d", header=header, comments="")
        Path(folder, "job.yaml").write_text(TRACE_JOB)
        run = process([*FLOPCAST, "run", str(Path(folder, "job.yaml"))])
        return run.cpu_s, run.peak_bytes


def search_figures() -> Iterator[Figure]:
    """Whole commands in CPU time, taking turns with the release's, so that both meet the same machine."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(__file__).parents[1]
        archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=root, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        compileall.compile_dir(folder, quiet=1)
        versions = None, os.environ | {"PYTHONPATH": str(Path(folder, "src"))}
        for name, (flags, repeats) in SEARCHES.items():
            times_s = [
                [process([*FLOPCAST, "serve", *flags.split()], env).cpu_s for env in versions] for _ in range(repeats)
            ]
            now_s, released_s = np.median(times_s, axis=0).tolist()
            yield Figure(f"search for {name}, CPU s", now_s)
            yield Figure(f"the same at {RELEASE}", released_s)
            yield Figure("times as fast", released_s / now_s, at_least=3)
    with_pools = process([*FLOPCAST, "serve", *DEEPSEEK.split()])
    yield Figure("DeepSeek-V3 by default, with separate pools too, CPU s", with_pools.cpu_s)


def main() -> int:
    use_one_core()
    trace_s, trace_bytes = trace_run()
    times_s = forecast_times_s()
    rows = [
        (f"median of {len(times_s)} forecasts, CPU ms", 1000 * statistics.median(times_s), 30),
        ("slowest of them, ms", 1000 * max(times_s), None),
        (f"trace of {TRACE_REQUESTS:,} requests, CPU s", trace_s, 20),
        ("the same, peak MB", trace_bytes / 1e6, 500),
    ]
    return report(itertools.chain((Figure(*row) for row in rows), search_figures()))


if __name__ == "__main__":
    sys.exit(main())
