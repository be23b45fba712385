"""Measure search speed, search memory and start-up time on one core, beside their targets.

python benchmarks/speed.py

Needs Linux, to pin the process to a core. Exits 1 if a target is missed.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import flopcast

FLOPCAST = [sys.executable, "-m", "flopcast"]
SINGLE_JOB = Path(__file__).parents[1] / "examples/llama-70b.yaml"
HEADLINE = "train llama-3.1-70b --gpu h100 --gpus 512 --seq-len 8k --batch-tokens 4M --tokens 15T --price 2.5"
LARGE_SEARCH = "train llama-3.1-405b --gpu h100 --gpus 16384 --seq-len 8k --batch-tokens 16M --format json"
EXPERT_SEARCH = "train deepseek-v3 --gpu h100 --gpus 2048 --seq-len 4k --global-batch 15360 --format json"
REPEATS = 7


def process(command: list[str]) -> tuple[float, float, str]:
    """Wall time, peak resident bytes and output of one run."""
    started_s = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - started_s, usage.ru_maxrss * 1024, output


def vectorised_pass(job: dict[str, object]) -> tuple[int, float]:
    """Legal layouts, and the time to enumerate them, compute their memory and bound those that fit."""
    from flopcast.explore.screen import screen
    from flopcast.explore.space import legal_plans
    from flopcast.forecast.resolve import set_up
    from flopcast.job.validate import checked_job
    from flopcast.notes import Notes

    checked = checked_job(job)
    work = set_up(checked, checked.system.gpus or 1, Notes()).work
    started_s = time.perf_counter()
    screened = screen(work, legal_plans(work, checked.plan), checked.plan)
    return screened.layouts, time.perf_counter() - started_s


def warm_forecast_s() -> float:
    from flopcast.job.files import read_mapping

    job, times_s = read_mapping(str(SINGLE_JOB)), []
    for _ in range(20 * REPEATS):
        started_s = time.perf_counter()
        flopcast.predict(job)
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s)


def main() -> int:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    compileall.compile_dir(Path(flopcast.__file__).parent, quiet=1)  # as an install does, and has done for NumPy
    commands = {
        "numpy": [sys.executable, "-c", "import numpy"],
        "single": [*FLOPCAST, "run", str(SINGLE_JOB)],
        "headline": [*FLOPCAST, *HEADLINE.split()],
        "large": [*FLOPCAST, *LARGE_SEARCH.split()],
        "experts": [*FLOPCAST, *EXPERT_SEARCH.split()],
    }
    # Taking turns lets a busy machine slow every command alike.
    rounds = [{name: process(command) for name, command in commands.items()} for _ in range(REPEATS)]
    wall_s = {name: statistics.median(each[name][0] for each in rounds) for name in commands}
    found = json.loads(rounds[0]["large"][2])
    passes = [vectorised_pass(found["plans"][0]["job"] | {"plan": {}}) for _ in range(REPEATS)]
    rate = statistics.median(layouts / time_s for layouts, time_s in passes)
    peak_gb, ratio = max(each["large"][1] for each in rounds) / 1e9, wall_s["single"] / wall_s["numpy"]
    expert_layouts, expert_s = json.loads(rounds[0]["experts"][2])["layouts"], wall_s["experts"]
    expert_gb = max(each["experts"][1] for each in rounds) / 1e9

    rows = [
        ("vectorised pass, layouts a second", f"{rate:,.0f}", "at least 250,000", rate >= 250_000),
        (
            f"405B search of {found['layouts']:,} layouts, s",
            f"{wall_s['large']:.2f}",
            "under 2.5",
            wall_s["large"] < 2.5,
        ),
        ("405B search, peak GB", f"{peak_gb:.2f}", "under 1", peak_gb < 1),
        (f"DeepSeek-V3, {expert_layouts:,} layouts, s", f"{expert_s:.2f}", "under 5", expert_s < 5),
        ("DeepSeek-V3 search, peak GB", f"{expert_gb:.2f}", "under 1", expert_gb < 1),
        ("cold single job over a NumPy import", f"{ratio:.2f}", "under 3", ratio < 3),
        ("cold single job, s", f"{wall_s['single']:.2f}", "", True),
        ("70B search on 512 GPUs, s", f"{wall_s['headline']:.2f}", "", True),
        ("warm single job, ms", f"{1000 * warm_forecast_s():.1f}", "", True),
    ]
    for name, value, target, holds in rows:
        print(f"{name:40}{value:>10}  {target}{'' if holds else '  MISSED'}")
    return 0 if all(row[-1] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
