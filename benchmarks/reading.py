"""A file of any size for each reader, for growth.py.

python benchmarks/reading.py NAME FILE...

reads the files in turn, and prints the CPU seconds that the last one took.
"""

import gc
import gzip
import json
import sys
import time
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from diagnose import JOB, write_log, write_trace

FEWEST = 20  # items in the file that only loads the reader's code
TRACE = "arrival_s,input_len,output_len,session\n"
VERL = "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=Qwen/Qwen3-8B data.train_batch_size=256"
NEMO_RL = "defaults: grpo_math_1B.yaml\npolicy: {model_name: Qwen/Qwen3-8B}\n"
MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32}
MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 151_936}
Writer = Callable[[Path, int], object]


class Kind(NamedTuple):
    items: int  # in a file of the usual size, or of one that is large enough to time
    write: Writer
    reader: str


def lines(line: Callable[[int], str], start: str = "", end: str = "") -> Writer:
    """Line by line, since a child's peak memory starts at its parent's."""

    def write(path: Path, count: int) -> None:
        with path.open("w") as file:
            file.writelines(chain([start], map(line, range(count)), [end]))

    return write


def hashed_request(index: int) -> str:
    blocks = [0, *(100 * (index // 4) + block for block in range(1, 20 + index % 4))]
    lengths = {"input_length": 512 * len(blocks), "output_length": 100}
    return json.dumps({"timestamp": 100 * index, **lengths, "hash_ids": blocks}) + "\n"


def write_gzipped_trace(path: Path, kernels: int) -> None:
    write_trace(plain := path.with_suffix(""), kernels)
    with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as target:
        target.writelines(source)


def write_runs(path: Path, count: int) -> None:
    write_log(path.with_name("train.log"), 100)
    job = "".join(f"  {line}\n" for line in Path(JOB).read_text().splitlines())
    path.write_text(f"job:\n{job}runs:\n" + "  - logs: [train.log]\n" * count)


def write_config(path: Path, count: int) -> None:
    """A checkpoint that names each module that it leaves in 16 bits."""
    skipped = [f"model.layers.{index % 48}.mlp.experts.{index // 48}.down_proj" for index in range(count)]
    quantization = {"quant_method": "fp8", "modules_to_not_convert": skipped}
    path.write_text(json.dumps(MOE | {"quantization_config": quantization}))


FILES = {
    "lengths.csv": Kind(50_000, lines(lambda n: f"{n},{1 + n * 37 % 4000}\n", "id,length\n"), "lengths"),
    "lengths.jsonl": Kind(30_000, lines(lambda n: f'{{"id": {n}, "length": {1 + n * 37 % 4000}}}\n'), "lengths"),
    "sessions.csv": Kind(20_000, lines(lambda n: f"{n / 10},{100 + n % 8 * 200},50,s{n // 8}\n", TRACE), "requests"),
    "hashes.jsonl": Kind(10_000, lines(hashed_request), "requests"),
    "train.log": Kind(5000, write_log, "run"),
    "profile.json.gz": Kind(5000, write_gzipped_trace, "run"),
    "runs.yaml": Kind(20, write_runs, "runs"),
    "axolotl.yaml": Kind(1500, lines(lambda n: f"key_{n}: {n}\n", "base_model: Qwen/Qwen3-8B\n"), "launch"),
    "nemo-rl.yaml": Kind(800, lines(lambda n: f"k{n}: ${{policy.model_name}}\n", NEMO_RL), "launch"),
    "verl.sh": Kind(1000, lines(lambda n: f"V{n}=$(({n} * 2))\n", end=VERL), "launch"),
    "overrides.sh": Kind(1500, lines(lambda n: f" a.key{n}={n}", VERL), "launch"),
    "config.json": Kind(10_000, write_config, "model"),
}


def written(name: str, folder: Path, times: int) -> str:
    kind, path = FILES[name], folder / f"{times}-{name}"
    kind.write(path, kind.items * times or min(FEWEST, kind.items // 10))
    return str(path)


def last_read_s(name: str, paths: Iterable[str]) -> float:
    from flopcast.base.notes import Notes
    from flopcast.calibration.cases import read_cases
    from flopcast.calibration.diagnosis.verdict import observe
    from flopcast.interop.job_files import read_job
    from flopcast.interop.launch.importing import import_launch
    from flopcast.models.sources import load_model
    from flopcast.workloads.serving.request_traces import read_trace
    from flopcast.workloads.training.lengths_file import read_lengths

    job = read_job(JOB, {})
    assert isinstance(job, dict)
    readers: dict[str, Callable[[str], object]] = {
        "lengths": lambda path: read_lengths(path, 2048, Notes()),
        "requests": read_trace,
        "run": lambda path: observe(job, path, Notes()),
        "runs": lambda path: read_cases([path], {}, Notes()),
        "launch": lambda path: import_launch(Path(path).read_text(), name=name),
        "model": lambda path: load_model(path, Notes()),
    }
    gc.set_threshold(200_000)  # as the command does
    for path in paths:
        started_s = time.process_time()
        readers[FILES[name].reader](path)
    return time.process_time() - started_s


if __name__ == "__main__":
    print(last_read_s(sys.argv[1], sys.argv[2:]))
