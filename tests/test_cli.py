import csv
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import job, llama

from flopcast.cli.commands import flopcast

ROOT = Path(__file__).parents[1]
HEADLINE = "train llama-3.1-70b --gpu h100 --gpus 512 --seq-len 8k --batch-tokens 4M --tokens 15T --price 2.5"
SMALL = "train llama-3.1-8b --gpu h100 --gpus 8 --seq-len 8k --batch-tokens 1M"


def call(command, *paths, stdin=None):
    return CliRunner().invoke(flopcast, [*shlex.split(command), *map(str, paths)], input=stdin, catch_exceptions=False)


def test_the_headline_command_as_a_process():
    done = subprocess.run(
        [sys.executable, "-m", "flopcast", *HEADLINE.split(), "--details"], capture_output=True, text=True, check=True
    )
    for words in (
        "Best of",
        "Where a step goes",
        "Memory of the fullest GPU",
        "Limit",
        "days",
        "GPU-hours",
        "$",
        "h100-sxm",
    ):
        assert words in done.stdout
    assert "warning" not in done.stdout


def test_json_keys():
    found = json.loads(call(f"{HEADLINE} --format json").stdout)
    assert found.keys() >= {"plans", "layouts", "seconds"}
    assert found["plans"][0].keys() >= {
        "job", "assumed", "warnings", "fits", "step_time_s", "step_time_range_s", "step_breakdown_s", "tokens_per_s",
        "mfu", "model_flops_per_token", "peak_memory_gib", "peak_reserved_gib", "memory_breakdown_gib", "stages",
        "days", "gpu_hours", "energy_kwh", "cost_usd",
    }  # fmt: skip
    assert found["plans"][0]["stages"][0].keys() == {"layers", "state_gib", "peak_memory_gib", "peak_reserved_gib"}
    assert json.loads(call("model gpt2 --format json").stdout).keys() >= {
        "parameters",
        "active_parameters",
        "kv_bytes_per_token",
    }


@pytest.mark.parametrize(
    "command",
    [
        HEADLINE,
        "train llama-3.1-405b --gpu a100 --gpus 16k --seq-len 128k --batch-tokens 64M --tokens 1500T --top 12",
        "train llama-3.1-405b --gpu h100 --gpus 8 --seq-len 8k --batch-tokens 4M --tokens 15T",
        "train llama-3.1-405b --gpu h100 --gpus 4k --seq-len 8k --batch-tokens 16M --pp 64",
        "train gemma-3-27b --gpu tpu-v5p --gpus 1k --seq-len 8k --batch-tokens 8M --tokens 1T",
        "scaling llama-3.1-405b --gpu h100 --counts 8,1000,16k --seq-len 8k --batch-tokens 64M --tokens 15T --price 2"
        " --tp 8 --cp 1 --micro-batch 1",
        "fewest-gpus llama-3.1-8b --gpu h100 --seq-len 8k --global-batch 8 --tokens 1T --deadline-days 1 --max-gpus 16",
        "largest-batch llama-3.1-70b --gpu h100 --gpus 2 --seq-len 8k",
        "model gemma-3-27b",
        "list",
        "gemm 32768 51200 51200 --gpu b200 --pass forward+backward --before layer_norm --after sigmoid",
        "gemm 16 8k 8k --software vllm --formula",
        "gemm 1k..4k 16k 16k..64k --gpu gb300",
        "gemm 8k --model llama-3.1-405b --tp 8 --gpu a100",
        "gemm 1k..2k 4k 4k --gpu b200 --recipe mxfp8-32x32-weight --recipe mxfp8-32x32-flexible --recipe nvfp4-static",
        "gemm 16k --model llama-3.1-405b --gpu b200 --pass forward+backward",
        "run examples/kernels.yaml",
    ],
)
def test_tables_fit_80_columns(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    done = call(command)
    assert done.exit_code == 0
    assert max(map(len, done.output.splitlines())) <= 80


def test_the_winners_flags_give_the_winner_again():
    flags = re.search(r"Winner(.*?)\nStep", call(SMALL).stdout, re.DOTALL)[1]
    searched, fixed = (json.loads(call(f"{SMALL} {each} --format json").stdout) for each in ("", flags))
    assert fixed["plans"][0]["job"] == searched["plans"][0]["job"]


def test_gemm_gives_a_line_for_each_shape():
    results = [json.loads(line) for line in call("gemm 1k..4k 4k 4k..8k --format json").stdout.splitlines()]
    assert [each["flops"] for each in results] == [2 * m * 4096 * n for m in (1024, 2048, 4096) for n in (4096, 8192)]
    assert results[0].keys() >= {"time_s", "flops", "hbm_bytes", "bound", "traffic_bytes", "recipes", "job", "assumed"}
    (row,) = csv.DictReader(io.StringIO(call("gemm 8k 8k 8k --format csv").stdout))
    assert float(row["recipes.fp8-rowwise.speedup_over_bf16"]) > 1


def test_run_answers_every_line_and_exits_2_if_one_is_bad():
    lines = [json.dumps(job()), json.dumps(job(tp=3)), '{"model": ', json.dumps(job("llama-3.1-405b"))]
    done = call("run - --format json", stdin="\n".join(lines))
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.exit_code == 2
    assert [list(each) == ["error"] for each in results] == [False, True, True, False]
    assert results[3]["fits"] is False
    assert "line 2: plan.tp" in done.stderr


def test_a_job_that_does_not_fit_is_an_answer():
    done = call("run -", stdin=json.dumps(job("llama-3.1-405b")))
    assert done.exit_code == 0 and "DOES NOT FIT" in done.stdout


def test_fixes_in_every_format():
    command = f"{SMALL} --gpus 1 --global-batch 128"
    fixes = json.loads(call(f"{command} --format json").stdout)["fixes"]
    assert fixes and all(each["fits"] for each in fixes)
    rows = csv.DictReader(io.StringIO(call(f"{command} --format csv").stdout))
    assert [row["change"] for row in rows] == ["", *(each["change"] for each in fixes)]
    done = call(command)
    assert all(each["change"] in " ".join(done.stdout.split()) for each in fixes)
    assert "warning: fix " in done.stderr


def test_sizing_commands_read_a_job_and_write_csv():
    raw = json.dumps(job(software="fsdp", train={"global_batch": 24}))
    (row,) = csv.DictReader(io.StringIO(call("fewest-gpus --job - --format csv", stdin=raw).stdout))
    assert row["value"] == row["best.job.system.gpus"] == row["tried.value"].split(" | ")[-1]
    done = call("scaling --job - --counts 1..4,5,24 --gpu mi300x --format csv", stdin=raw)
    assert [row["gpus"] for row in csv.DictReader(io.StringIO(done.stdout))] == ["1", "2", "4", "5", "24"]
    assert "Likewise for" in " ".join(done.stderr.split())


def test_flags_and_set_override_a_file():
    done = call(
        "run - --format json --tp 2 --set train.seq_len=32k --set plan.stage_layers=[20,12] --pp 2",
        stdin=json.dumps(job()),
    )
    resolved = json.loads(done.stdout)["job"]
    assert (resolved["train"]["seq_len"], resolved["plan"]["tp"], resolved["plan"]["stage_layers"]) == (
        32768,
        2,
        [20, 12],
    )


def test_files_are_found_beside_the_job(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(llama()))
    (tmp_path / "gpu.toml").write_text('base = "h100"\nmemory_gb = 40')
    (tmp_path / "job.json").write_text(json.dumps(job("config.json", "gpu.toml")))
    resolved = json.loads(call("run --format json", tmp_path / "job.json").stdout)["job"]
    assert (resolved["model"]["hidden_size"], resolved["system"]["gpu"]["memory_gb"]) == (1024, 40)


def test_users_text_stays_text():
    raw = json.dumps(job(llama(_name_or_path="=SUM(1)\x1b[2J")))
    (row,) = csv.DictReader(io.StringIO(call("run - --format csv", stdin=raw).stdout))
    assert row["model_name"].startswith("'=SUM") and float(row["step_time_s"]) > 0
    assert "=SUM(1)?[2J" in call("run -", stdin=raw).stdout


def test_output_file(tmp_path):
    out = tmp_path / "out.csv"
    assert call(f"{SMALL} --format csv --top 3 -o", out).stdout == ""
    assert call("run missing.yaml --format json -o", out).exit_code == 2
    assert len(out.read_text().splitlines()) == 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train llama-3.1-8b --gpus 8 --seq-len 8k --batch-tokens 1M", "pass --gpu h100"),
        ("train llama-3.1-8b --gpu h100 --gpus 8 --batch-tokens 1M", "pass --seq-len 8k"),
        (f"{SMALL} --set train.seqlen=1", "nearest: seq_len"),
        (f"{SMALL} --set seq_len", "not FIELD=VALUE"),
        (f"{SMALL} --set train.seq_len.x=1", "no field 'x'"),
        (f"{SMALL} --price 2,5,0", "'2,5,0' is not a number"),
        (f"{SMALL} --top 0", "top: "),
        (f"{SMALL} -o no/such/folder/out.txt", "cannot write"),
        (f"{SMALL} --set tp=8", "nearest: plan.tp"),
        ("gemm 1k..2k 4k 4k --recipe mxfp8", "has no fp4 rate"),
        ("fewest-gpus --gpu h100", "a job or a launch file"),
        ("fewest-gpus gpt2 --gpu h100 --seq-len 1k --global-batch 8 --deadline-days 2w", "deadline_days: '2w'"),
        ("scaling gpt2 --gpu h100 --seq-len 1k --global-batch 8 --counts 8,,16", "counts: "),
        ("gemm 8k 8k", "give M, K and N"),
        ("gemm 8k..1k 8k 8k", "swap them"),
        ("gemm 1..1M 1..1M 1..1M", "past the limit"),
        ("gemm 8k 8k 8k --recipe fp6", "unknown number format"),
        ("run missing.yaml", "cannot read missing.yaml"),
        ("model lama-2-7b", "nearest: llama-2-7b"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(command, message):
    done = call(command)
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_single_job_leaves_heavy_packages_unloaded():
    script = "import sys, flopcast; flopcast.predict(eval(sys.argv[1])); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script, repr(job())], capture_output=True, text=True, check=True
    ).stdout
    assert not {"huggingface_hub", "yaml", "scipy", "sympy"} & set(loaded.split())
