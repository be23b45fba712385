"""How soon, and in how much memory, input past each limit is refused: python benchmarks/limits.py"""

import gzip
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import FLOPCAST, Figure, report

JOB = {"model": "gpt2", "system": {"gpu": "h100"}, "train": {"seq_len": 1024, "global_batch": 8}}
TRACE = "arrival_s,input_len,output_len"
HUGE_SEARCH = {
    "model": {"base": "deepseek-v3", "num_hidden_layers": 2048},
    "system": {"gpu": "h100", "gpus": 3_870_720},
    "train": {"seq_len": 1_935_360, "global_batch": 61_931_520},
    "research": True,
}
HUGE_SWEEP = JOB | {"sweep": {"grid": {"train.seq_len": [*range(1, 2001)], "train.global_batch": [*range(1, 2001)]}}}
SERVE = "serve gpt2 --gpu h100 --trace"
LENGTHS = "train gpt2 --gpu h100 --gpus 1 --seq-len 1024 --global-batch 8 --lengths"
LAUNCH = "run --gpu h100"
DIAGNOSE = shlex.join(["diagnose", str(Path(__file__).parents[1] / "examples/llama-70b.yaml")])
HOURLY = {"model": "gpt2", "system": {"gpu": "h100"}, "serve": {"input_len": 8, "hourly_rates": [1] * 500_000}}
POD = "apiVersion: v1\nspec: {image: vllm, env: [{name: A, value: %s}], args: ['%s']}"
DOUBLING = "defaults: grpo_math_1B.yaml\npolicy: {train_global_batch_size: '${a60}'}\na0: xx\n" + "".join(
    f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(60)
)
CASES: dict[str, tuple[str, Callable[[], str | bytes]]] = {
    "size.json": ("run", lambda: " " * 65 * 2**20),
    "size.yaml": ("run", lambda: "a: 1\n" * 2**20),
    "aliases.yaml": ("run", lambda: "- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))),
    "values.yaml": ("run", lambda: "[" + "1," * 500_000 + "]"),
    "nesting.yaml": ("run", lambda: "- " * 500_000),
    "nesting.json": ("run", lambda: "[" * 30_000_000),
    "nesting.toml": ("run", lambda: "a." * 400_000 + "a = 1"),
    "values.json": ("run", lambda: "[" + '"ab",' * 13_000_000 + "1]"),
    "jobs.jsonl": ("run", lambda: (json.dumps(JOB) + "\n") * 500_000),
    "trace-rows.csv": (SERVE, lambda: TRACE + "\n0,1,1" * 10_000_000),
    "trace-cells.csv": (SERVE, lambda: TRACE + "\n0,1,1" + "," * 60_000_000),
    "measurements.csv": ("validate", lambda: "m,k,n,time_s" + "\n1,1,1,1" * 1_000_000),
    "strings.yaml": ("run", lambda: f"- &a {'x' * 500_000}" + "\n- *a" * 90_000),
    "lengths.txt": (LENGTHS, lambda: "1," * 30_000_000),
    "lengths-cell.csv": (LENGTHS, lambda: "length\n" + "1" * 100_000 + "x"),
    "size.sh": (LAUNCH, lambda: "A=1\n" * 2**22),
    "doubling.sh": (LAUNCH, lambda: "#!/bin/sh\nA=xx\n" + "A=$A$A\n" * 60),
    "itself.sh": (LAUNCH, lambda: "source itself.sh"),
    "defaults.yaml": (LAUNCH, lambda: "defaults: defaults.yaml"),
    "interpolation.yaml": (LAUNCH, lambda: DOUBLING),
    "key.json": (LAUNCH, lambda: json.dumps({"train_batch_size": 1, "k" * 10**5: dict.fromkeys(range(10**4), 1)})),
    "pod.yaml": (LAUNCH, lambda: POD % ("x" * 100_000, "$(A)" * 30_000)),
    "bomb.log.gz": (DIAGNOSE, lambda: gzip.compress(b"\n" * 2**24) * 1000),
    "nesting.trace.json": (DIAGNOSE, lambda: '{"traceEvents": ' + "[" * 30_000_000),
    "phases.json": ("run", lambda: json.dumps({"phases": [JOB] * 10_000})),
    "hours.json": ("search", lambda: json.dumps(HOURLY)),
    "gpus.json": ("search", lambda: json.dumps(JOB | {"system": {"gpu": "h100", "gpus": 10**9}})),
    "layers.json": ("run", lambda: json.dumps(JOB | {"model": {"base": "gpt2", "n_layer": 10**6}})),
    "search.json": ("search", lambda: json.dumps(HUGE_SEARCH)),
    "sweep.json": ("sweep", lambda: json.dumps(HUGE_SWEEP)),
}


def write(path: Path) -> None:
    content = CASES[path.name][1]()
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def figures(folder: Path) -> Iterator[Figure]:
    peak_bytes = 0
    for name, (command, _) in CASES.items():
        # A child's peak memory starts at its parent's, so another process builds the text.
        (writer := multiprocessing.Process(target=write, args=(folder / name,))).start()
        writer.join()
        with subprocess.Popen([*FLOPCAST, *shlex.split(command), folder / name], stderr=subprocess.DEVNULL) as child:
            _, status, usage = os.wait4(child.pid, 0)
        if os.waitstatus_to_exitcode(status) != 2:
            sys.exit(f"not refused: {name}")
        (folder / name).unlink()
        peak_bytes = max(peak_bytes, usage.ru_maxrss * 1024)
        yield Figure(f"Refusing {name}, CPU seconds", usage.ru_utime + usage.ru_stime, under=1)
    yield Figure("The most memory of any, GB", peak_bytes / 1e9, under=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(figures(Path(scratch))))
