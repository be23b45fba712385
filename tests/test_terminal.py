"""What a terminal shows: a brief answer, few warnings, progress, and the command that a file calls for."""

import json
import os
import pty
import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from flopcast.base.progress import count_done
from flopcast.cli import progress
from flopcast.cli.commands import flopcast
from flopcast.cli.files import command_for
from flopcast.report.assumed import key_assumptions
from flopcast.report.text import warnings_text

ROOT = Path(__file__).parents[1]
STORED = "tests/data/format-1"
SMALL = "llama-3.1-8b --gpu h100 --gpus 16 --seq-len 4k --global-batch 32 --zero 1 --tokens 10B --price 2"
NCCL_LOG = """# nThread 1 nGpus 1 minBytes 8 maxBytes 8589934592 step: 2(factor) warmup iters: 5 iters: 20
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
  1073741824     268435456     float     sum      -1   4100.0  261.89  458.31      0   4100.0  261.89  458.31      0
"""
FILES = {
    "config.json": '{"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 8}',
    "moe.json": '{"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "ep_size": 1}',
    "all_reduce.log": NCCL_LOG,
    "gemms.csv": "m,k,n,time_ms\n4096,4096,4096,0.2\n",
    "requests.jsonl": '{"timestamp": 0, "input_length": 512, "output_length": 64}\n' * 2,
    "notes.txt": "Remember to book the cluster.\n",
    "layers.py": "import torch\nif torch.cuda.is_available():\n    print('--fast')\n",
    "tune.py": "from trl import SFTTrainer\n",
    "broken.yaml": "model: [llama\n",
    "broken.json": '{"model_type": "llama",}',
    "prompts.csv": "arrival_s,user\n0.5,a\n",
}


@pytest.fixture(autouse=True)
def in_a_folder_of_files(tmp_path, monkeypatch):
    for name in ("examples", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)


def call(command):
    return CliRunner().invoke(flopcast, shlex.split(command), catch_exceptions=False)


@pytest.mark.parametrize(
    "command",
    [
        f"train {SMALL}",
        "serve llama-3.1-8b --gpu h100 --input-len 512 --output-len 64 --rate 5 --ttft 1s",
        "run examples/llama-70b.yaml",
        "run examples/serve-trace.yaml",
        "gemm 4k 4k 4k",
        "chip examples/chips/v100.yaml",
    ],
)
def test_an_ordinary_answer_fits_a_screen_and_has_no_warning(command):
    done = call(command)
    lines = done.stdout.splitlines()
    assert len(lines) <= 28
    assert max(map(len, lines)) <= 80
    assert lines[-1].startswith("--details")
    assert done.stderr == ""


def test_the_answer_comes_first_and_the_details_have_every_default():
    brief, whole = (call(f"train {SMALL} {flag}").stdout for flag in ("", "--details"))
    assumed = json.loads(call(f"train {SMALL} --format json").stdout)["plans"][0]["assumed"]
    assert brief.splitlines()[3].startswith("Winner")
    shown = [note for note in assumed if note in " ".join(brief.split())]
    assert {"software: megatron", "train.precision: bf16", "system.scale_out: infiniband"} <= set(shown)
    assert f"{len(assumed) - len(shown)} more" in brief
    assert [note for note in assumed if note not in " ".join(whole.split())] == []
    assert "Where a step goes" in whole
    assert "Where a step goes" not in brief


def test_a_line_is_no_detail_when_it_moves_the_answer():
    usual = call("run examples/llama-70b.yaml").stdout
    unusual = call("run examples/llama-70b.yaml --set system.gpu_mtbf_hours=2000 --carbon 400").stdout
    assert [(label in usual, label in unusual) for label in ("Goodput", "Energy")] == [(False, True)] * 2


def test_the_network_matters_only_to_a_job_that_leaves_its_node():
    assumed = [*(f"train.switch_{index}: false" for index in range(20)), "system.scale_out: tcp", "software: fsdp"]
    assert key_assumptions(assumed) == ["software: fsdp"]
    assert key_assumptions([*assumed, "NICs: 1 a node"]) == ["software: fsdp", "system.scale_out: tcp"]
    assert key_assumptions(assumed[:2]) == assumed[:2]
    assert key_assumptions([*assumed, "RL: rl.steps: 1000"]) == ["software: fsdp", "RL: rl.steps: 1000"]


def test_warnings_of_what_no_run_covers_become_one_and_the_others_stay():
    warnings = [
        "No measured run covers megatron with Muon, so the step time has a wider range.",
        "Memory is tight.",
        "fix 1: No measured run covers vllm on t4, so the times have wider ranges. Likewise for fix 3.",
        "Memory is tight.",
    ]
    assert " ".join(warnings_text(warnings).split()) == (
        "warning: Memory is tight. warning: The ranges are wider, since no measured run covers "
        "megatron with Muon; vllm on t4 (fix 1, fix 3)."
    )


def test_a_reason_is_given_once_and_one_replica_is_not_called_busy():
    done = call("serve gpt2 --gpu h100 --input-len 2k --output-len 8 --hourly-rates 0.1,1 --tp 1 --pp 1")
    text = " ".join(done.output.split())
    assert text.count("positions") == 1
    assert "The winner is one replica" in text


def test_a_long_search_shows_progress_only_on_a_terminal(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_S", 0)
    assert call(f"train {SMALL}").stderr == ""
    reader, writer = pty.openpty()
    with os.fdopen(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        flopcast(f"train {SMALL}".split(), standalone_mode=False)
        count_done("stray")
        print("end", file=terminal, flush=True)
        shown = ""
        while not shown.endswith("end\r\n"):  # a terminal hands on its text in pieces
            shown += os.read(reader, 10_000).decode()
    os.close(reader)
    assert "Searching" in shown
    assert " layouts" in shown
    assert shown.endswith("\x1b[Kend\r\n")


@pytest.mark.parametrize(
    ("given", "command"),
    [
        ("examples/llama-70b.yaml --tp 8", "run {}"),
        ("examples/kernels.yaml", "run {}"),
        ("examples/rl.yaml", "search {}"),
        ("examples/own-model-and-gpu.yaml", "search {}"),
        ("examples/phases.yaml", "search {}"),
        ("examples/serve-fleet.yaml", "search {}"),
        ("examples/studies/memory-map.yaml", "sweep {}"),
        ("examples/chips/v100.yaml", "chip {}"),
        ("examples/llama-70b.yaml examples/llama-70b.log", "diagnose {}"),
        ("examples/llama-70b.log examples/llama-70b.yaml", "diagnose examples/llama-70b.yaml examples/llama-70b.log"),
        *((f"examples/launch/{name}", "search {}") for name in ("megatron.sh", "qlora.yml", "deepspeed.json")),
        *((f"examples/launch/{name}", "search {}") for name in ("torchtitan.toml", "verl.sh", "vllm.sh")),
        ("config.json", "model {}"),
        ("moe.json", "model {}"),
        (". --gpu h100", "train {}"),
        ("config.json --gpu=h100 --input-len=2k", "serve {}"),
        ("requests.jsonl --model gpt2 --gpu h100", "serve gpt2 --trace requests.jsonl --gpu h100"),
        ("examples/serve-trace.csv --model=gpt2", "serve gpt2 --trace examples/serve-trace.csv"),
        *((name, "validate {}") for name in ("all_reduce.log", "gemms.csv", f"{STORED}/measurements.jsonl")),
        *((f"{STORED}/{name}", "run {}") for name in ("results.jsonl", "search.json")),
    ],
)
def test_a_file_calls_for_its_command(given, command):
    assert " ".join(command_for(given.split())) == command.format(given)


def test_a_file_gets_the_answer_of_the_command_that_is_named():
    done = call("examples/llama-70b.yaml --format json")
    assert done.stderr == "Running: flopcast run examples/llama-70b.yaml --format json\n"
    assert done.stdout == call("run examples/llama-70b.yaml --format json").stdout


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("examples/llama-70b.log", "`flopcast diagnose JOB examples/llama-70b.log`"),
        ("examples/serve-trace.csv", "give a model and a GPU"),
        ("examples/launch/lengths.csv", "--lengths examples/launch/lengths.csv"),
        ("examples/launch/megatron.sh", "--gpu"),
        ("examples/own-gpu.toml", "JOB --gpu examples/own-gpu.toml"),
        ("examples/own-stack/our-engine.yaml", "JOB --software"),
        (f"{STORED}/profile.toml", "JOB --software"),
        (f"{STORED}/calibration.json", "JOB --calibration"),
        ("examples/tracing/torch_model.py", "flopcast trace"),
        ("examples/tracing/torch_model.py:Model", "flopcast trace"),
        ("layers.py", "flopcast trace layers.py:NAME"),
        ("tune.py", "is a training script"),
        ("notes.txt", "is not a job"),
        ("broken.yaml", "line 2"),
        ("broken.json", "JSON"),
        ("prompts.csv", "output_len"),
        ("absent.yaml", "cannot read absent.yaml"),
        ("trian", "nearest: train"),
    ],
)
def test_a_file_that_is_not_enough_asks_for_the_rest(file, message):
    done = call(file)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr.splitlines()[-1]
