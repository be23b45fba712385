"""The size of reports, and the time to build their charts. Run it from the checkout: python benchmarks/reports.py"""

import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import flopcast

MOST_MB, MOST_QUICK_MS = 3.0, 100.0
LLAMA_70B = {
    "model": "llama-3.1-70b",
    "system": {"gpu": "h100", "gpus": 512, "usd_per_gpu_hour": 2.5},
    "train": {"seq_len": "8k", "batch_tokens": "4M", "tokens": "15T"},
}
DEEP_PIPELINE = {
    "model": "llama-3.1-405b",
    "system": {"gpu": "h100", "gpus": 1024},
    "train": {"seq_len": "8k", "global_batch": 1024},
    "plan": {"tp": 8, "pp": 64, "virtual_stages": 2, "zero": 1, "sequence_parallel": True},
}
FLEET = {
    "model": "llama-3.1-70b",
    "system": {"gpu": "h200", "usd_per_gpu_hour": 3.5},
    "serve": {"input_len": "2k", "output_len": 256, "rate": 50, "max_ttft_s": 1, "max_tpot_s": 0.03},
}
GEMM = {"system": {"gpu": "b200"}, "kernel": {"op": "gemm", "m": 4096, "k": 4096, "n": 4096}}


def shapes() -> list[Any]:
    sizes = product((2**power for power in range(6, 16)), repeat=3)
    jobs = (GEMM | {"kernel": {"op": "gemm", "m": m, "k": k, "n": n}} for m, k, n in sizes)
    return [flopcast.compare_recipes(job, break_even=False) for job in jobs]


def swept() -> Any:
    sizes = list(range(128, 128 * 41, 128))
    return flopcast.sweep(GEMM, {"kernel.m": sizes, "kernel.k": sizes, "kernel.n": sizes[:6]})


CASES: dict[str, Callable[[], Any]] = {
    "Llama 70B on 512 GPUs": lambda: flopcast.search(LLAMA_70B),
    "a step of 131,072 passes": lambda: flopcast.predict(DEEP_PIPELINE),
    "a fleet for 50 requests a second": lambda: flopcast.search(FLEET),
    "1,000 shapes, every recipe": shapes,
    "a sweep of 9,600 points": swept,
    "the published runs": flopcast.validate,
}


def line(name: str, value: float, most: float, unit: str, remark: str = "") -> bool:
    print(
        f"{name:<40} {value:6.2f} {unit}  target {most:g}  {'pass' if value < most else 'MISS'}  {remark}", flush=True
    )
    return value < most


def main() -> int:
    passes = []
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            result, path, started_s = case(), Path(folder, "out.html"), time.process_time()
            flopcast.write_report(result, path)
            spent = f"written in {time.process_time() - started_s:.1f} CPU-s"
            passes.append(line(name, path.stat().st_size / 1e6, MOST_MB, "MB", spent))
    found, started_s = flopcast.search(LLAMA_70B), time.process_time()
    flopcast.charts(found, quick=True)
    passes.append(line("quick charts of Llama 70B", 1e3 * (time.process_time() - started_s), MOST_QUICK_MS, "ms"))
    return int(not all(passes))


if __name__ == "__main__":
    sys.exit(main())
