"""Input past a stated limit, and numbers that mean nothing, are refused by name. benchmarks/limits.py times that."""

import json
import math
from functools import partial

import pytest
from helpers import job, kernel_job, read_documents
from msgspec import structs
from run_files import saved
from serving_jobs import serving

from flopcast import InputError, predict, validate
from flopcast.base.notes import Notes
from flopcast.hardware.chip import Figures
from flopcast.interop.job_files import read_job
from flopcast.io.files import parse_mapping
from flopcast.io.streams import TextStream
from flopcast.job.edit import with_fields
from flopcast.job.kernels import Gemm
from flopcast.job.schema import Plan, Serve, System, Train
from flopcast.software.profile import Kernels, Memory, Overlap
from flopcast.workloads.serving.request_traces import read_trace
from flopcast.workloads.training.lengths_file import read_lengths

TRACE = "arrival_s,input_len,output_len"
DOUBLING = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))
POD = "apiVersion: v1\nspec: {image: vllm, env: [{name: A, value: %s}], args: ['%s']}"
read_launch = partial(read_job, fields={})
PAST = {
    "aliases.yaml": (read_documents, lambda: DOUBLING, "100,000 values"),
    "chain.yaml": (read_documents, lambda: CHAIN, "nested too deeply"),
    "itself.yaml": (read_documents, lambda: "a: &a [*a]", "the alias 'a'"),
    "strings.yaml": (read_documents, lambda: f"- &a {'x' * 100_000}" + "\n- *a" * 100, "100,000 values"),
    "long.toml": (read_documents, lambda: "#" * (2**20 + 1), "TOML is limited to 1 MiB"),
    "dots.toml": (read_documents, lambda: "x = {" + "a." * 50_000 + "a = 1}", "nested too deeply"),
    "values.json": (read_documents, lambda: "[" + "1," * 1_000_000 + "1]", "1,000,000 values"),
    "items.json": (read_documents, lambda: "[" + "1," * 100_000 + "1]", "100,000 items"),
    "lines.jsonl": (read_documents, lambda: "{}\n" * 100_001, "100,000 lines"),
    "brackets.jsonl": (read_documents, lambda: "[" * 4_000_001, "4,000,000 lists and objects"),
    "rows.csv": (read_trace, lambda: TRACE + "\n0,1,1" * 2_000_001, "2,000,000 rows"),
    "columns.csv": (read_trace, lambda: TRACE + ",x" * 1000 + "\n0,1,1", "1,000 columns"),
    "cells.csv": (read_trace, lambda: TRACE + "," * 900 + "\n0,1,1" * 20_000, "12,000,000 cells"),
    "timings.csv": (validate, lambda: "m,k,n,time_s" + "\n1,1,1,1" * 100_001, "100,000 rows"),
    "line.txt": (lambda path: read_lengths(path, 1, Notes()), lambda: "1," * 2_000_001, "2,000,000 rows"),
    "bomb.log.gz": (lambda path: list(TextStream(path)), lambda: "\n" * 2**22, "200:1"),
    "key.json": (read_launch, lambda: json.dumps({"train_batch_size": 1, "k" * 1001: 1}), "1,000 characters"),
    "pod.yaml": (read_launch, lambda: POD % ("x" * 1100, "$(A)" * 1000), "1 MiB"),
}


@pytest.mark.parametrize("name", PAST)
def test_a_file_past_a_limit(tmp_path, name):
    read, text, message = PAST[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(saved(tmp_path, text(), name))


def test_a_script_that_names_too_much(tmp_path):
    saved(tmp_path, "#" * 200_000 + "\nbase_model: gpt2", "big.yaml")
    with pytest.raises(InputError, match="names are past the limit of 1 MiB"):
        read_launch(saved(tmp_path, "python train.py big.yaml\n" * 10, "runs.sh"))


def test_a_file_past_the_limit_on_size(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_documents(file.name)


@pytest.mark.parametrize("form", ["yaml", "json", "toml"])
def test_nesting_up_to_the_limit_is_read(form):
    def nested(levels):
        lists = "[" * (levels - 1) + "1" + "]" * (levels - 1)
        return parse_mapping(f"a = {lists}" if form == "toml" else f'{{"a": {lists}}}', f"a.{form}")

    assert json.dumps(nested(64)).count("[") == 63
    with pytest.raises(InputError, match="the limit is 64 levels"):
        nested(65)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (job(system={"gpus": 2**22 + 1}), "system.gpus: .* to 4,194,304"),
        (job({"base": "gpt2", "n_layer": 2049}), "model.n_layer: .* to 2,048"),
        (job("g" * 10_001), "model: past the limit of 10,000 characters"),
        (job(stage_layers=[0] * 100_001), "plan.stage_layers: has 100,001 items"),
        (job(tp=10**5000), "plan.tp: a number too long"),
        (serving(input_len=2**26), "serve.input_len: .* past the limit"),
        (kernel_job("gemm", "tpu-v5e", m=8, k=8, n=8, dtype="fp16", recipe="bf16"), "kernel.dtype: .*no fp16 rate"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_job_past_a_limit(raw, message):
    with pytest.raises(InputError, match=f"^{message}"):
        predict(raw)


@pytest.mark.parametrize(
    ("section", "record"),
    [
        *{"system": System, "train": Train, "serve": Serve, "plan": Plan, "kernel": Gemm}.items(),
        *{"system.gpu": Figures, "software.kernels": Kernels, "software.overlap": Overlap}.items(),
        ("software.memory", Memory),
    ],
)
def test_every_field_refuses_nan_infinity_and_negatives_by_name(section, record):
    raw = {"serve": serving(), "kernel": kernel_job("gemm", m=8, k=8, n=8)}.get(section, job())
    for field in (f"{section}.{each.encode_name}" for each in structs.fields(record)):
        for value in (math.nan, math.inf, -math.inf, -1):
            with pytest.raises(InputError, match=f"^{field}: "):
                predict(with_fields(raw, {field: value}))


@pytest.mark.parametrize("raw", [job(tp=2, TP=4), job({"base": "gpt2", "n_layer": 2, "N_Layer": 4})])
def test_two_spellings_of_one_key_are_refused(raw):
    with pytest.raises(InputError, match=r"^(plan\.tp|model\.n_layer): given twice"):
        predict(raw)
