"""Measure the speed of serving forecasts on one core, beside their targets.

python benchmarks/serving.py

Needs Linux, to pin the process to a core. Exits 1 if a target is missed.
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import FLOPCAST, Figure, process, report, use_one_core

import flopcast

HEADLINE = "serve llama-3.1-70b --gpu h200 --input-len 2k --output-len 256 --rate 50 --ttft 1s --tpot 30ms --price 3.5"
TRACE_JOB = "model: llama-3.1-70b\nsystem: {gpu: h200}\nserve: {trace: trace.csv}\nplan: {tp: 4, dp: 8}\n"
TRACE_REQUESTS, TRACE_RATE = 100_000, 30
REPEATS = 3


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
        started_s = time.perf_counter()
        flopcast.predict(job)
        times_s.append(time.perf_counter() - started_s)
    return times_s


def trace_run() -> tuple[float, float]:
    """Wall time and peak bytes, for lognormal lengths at a Poisson rate."""
    random = np.random.default_rng(0)
    arrivals_s = np.cumsum(random.exponential(1 / TRACE_RATE, TRACE_REQUESTS))
    lengths = np.ceil(random.lognormal(np.log([1200, 180]), 0.8, (TRACE_REQUESTS, 2)))
    with tempfile.TemporaryDirectory() as folder:
        rows, header = np.column_stack((arrivals_s, lengths)), "arrival_s,input_len,output_len"
        np.savetxt(Path(folder, "trace.csv"), rows, "%.4f,%d,%d", header=header, comments="")
        Path(folder, "job.yaml").write_text(TRACE_JOB)
        return process([*FLOPCAST, "run", str(Path(folder, "job.yaml"))])[:2]


def main() -> int:
    use_one_core()
    headline_s = statistics.median(process([*FLOPCAST, *HEADLINE.split()])[0] for _ in range(REPEATS))
    trace_s, trace_bytes = trace_run()
    times_s = forecast_times_s()
    rows = [
        (f"median of {len(times_s)} forecasts, ms", 1000 * statistics.median(times_s), 30),
        ("slowest of them, ms", 1000 * max(times_s), None),
        ("fleet for Llama 3.1 70B, s", headline_s, 5),
        (f"trace of {TRACE_REQUESTS:,} requests, s", trace_s, 20),
        ("the same, peak MB", trace_bytes / 1e6, 500),
    ]
    return report(Figure(*row) for row in rows)


if __name__ == "__main__":
    sys.exit(main())
