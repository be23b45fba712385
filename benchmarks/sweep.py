"""Measure a co-design map, whatif and a sweep's memory on two cores, beside their targets.

python benchmarks/sweep.py [--only map|whatif|memory] [--subset N]

The whole takes about ten minutes. `--subset 4` maps every fourth value of each axis, and scales its time up.
Needs Linux, to pin the process to two cores. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import FLOPCAST, Figure, process, report

STUDIES = Path(__file__).parents[1] / "examples/studies"
MAP_AXES = {"system.gpu.memory_gb": (32, 32, 32), "system.gpu.memory_gb_s": (1150, 550, 28)}  # first, step, count
WHATIFS = {
    "Llama 3.1 70B on 512 H100": {},
    "Llama 3.1 405B on 16,384 H100": {"model": "llama-3.1-405b", "system.gpus": "16k", "train.batch_tokens": "16M"},
    "DeepSeek-V3 on 2,048 H100": {"model": "deepseek-v3", "system.gpus": "2k", "train.batch_tokens": "60M"}
    | {"train.seq_len": "4k"},
}
FLEET = {"serve.concurrency": "null", "serve.weights": "bf16", "serve.rate": 50}
FLEET |= {"serve.max_ttft_s": "1s", "serve.max_tpot_s": "30ms"}
# One small plan, priced at each point: any memory that grows with the points shows as it would with a search.
SMALL = {
    "model": {"base": "llama-3.1-8b", "num_hidden_layers": 2},
    "system": {"gpu": "h100", "gpus": 1},
    "train": {"seq_len": 1024, "global_batch": 1},
}


def the_map(folder: Path, subset: int) -> Iterator[Figure]:
    axes = {name: range(first, first + step * count, step)[::subset] for name, (first, step, count) in MAP_AXES.items()}
    flags = [f"--vary={name}={','.join(map(str, values))}" for name, values in axes.items()] if subset > 1 else []
    run = process([*FLOPCAST, "sweep", str(STUDIES / "memory-map.yaml"), *flags, *_rows_to(folder / "map.csv")])
    found = json.loads(run.output)
    if found["outcomes"].get("failed"):
        sys.exit(f"points failed: {found['warnings']}")
    scaled = f", scaled up from {found['points']} points" if subset > 1 else ""
    yield Figure(f"32 x 28 map, 1T GPT on 8,192 GPUs{scaled}, s", run.wall_s * 32 * 28 / found["points"], under=360)
    yield Figure("its largest process, GB", run.peak_bytes / 1e9)


def whatifs() -> Iterator[Figure]:
    cases = [(f"training {name}", "llama-70b", fields) for name, fields in WHATIFS.items()]
    cases += [("serving 70B to 64 users", "chat", {}), ("the fleet for 70B at 50 requests a second", "chat", FLEET)]
    experts = FLEET | {"model": "qwen3-235b-a22b"}
    cases += [("the fleet for Qwen3-235B at 50 requests a second", "chat", experts)]
    for name, file, fields in cases:
        flags = [f"--set={field}={value}" for field, value in fields.items()]
        run = process([*FLOPCAST, "whatif", str(STUDIES / f"{file}.yaml"), *flags, "--format=json"])
        yield Figure(f"whatif, {name}, s", run.wall_s, under=10)


def memory(folder: Path) -> Iterator[Figure]:
    for suffix, job, axis in (
        ("csv", SMALL, "train.seq_len"),
        ("parquet", {"system": {"gpu": "h100"}, "kernel": {"op": "gemm", "k": 4096, "n": 4096}}, "kernel.m"),
    ):
        peaks_mb = []
        for points in (1000, 100_000):
            grid = {axis: {"from": 128, "to": 6400, "count": 50}}
            grid["system.gpu.memory_gb_s"] = {"from": 1000, "to": 8000, "count": points // 50}
            (file := folder / "sweep.json").write_text(json.dumps(job | {"sweep": {"grid": grid, "search": False}}))
            run = process([*FLOPCAST, "sweep", str(file), *_rows_to(folder / f"rows.{suffix}")])
            if json.loads(run.output)["outcomes"] != {"fits": points}:
                sys.exit(f"points failed: {run.output}")
            peaks_mb.append(run.peak_bytes / 1e6)
            yield Figure(f"{points:,} points to {suffix}: the largest process, MB", peaks_mb[-1])
        yield Figure(f"memory at 100,000 points over that at 1,000, {suffix}", peaks_mb[1] / peaks_mb[0], under=1.25)


def _rows_to(path: Path) -> list[str]:
    return ["-o", str(path), "--format=json"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("map", "whatif", "memory"))
    parser.add_argument("--subset", type=int, default=1, choices=range(1, 15), metavar="N")
    given = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as name:
        parts = {"whatif": whatifs(), "map": the_map(Path(name), given.subset), "memory": memory(Path(name))}
        return report(figure for key, part in parts.items() if given.only in (None, key) for figure in part)


if __name__ == "__main__":
    sys.exit(main())
