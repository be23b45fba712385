"""Forecasts against measured runs. These runs are also what the constants are fitted to."""

import json
import shlex
import statistics
import subprocess
import sys

import pytest
from helpers import job

from flopcast import predict


@pytest.mark.parametrize(
    ("model", "pp", "chunks", "batch", "full_s", "selective_s"),
    [
        ("gpt3-175b", 8, 3, 64, 18.13, 13.75),
        ("gpt-530b", 35, 3, 280, 49.05, 37.83),
        ("gpt-1t", 64, 1, 512, 94.42, 71.49),
    ],
)
def test_korthikanti_et_al_2022_table_5(model, pp, chunks, batch, full_s, selective_s):
    train = {"seq_len": 2048, "global_batch": batch, "precision": "fp16"}
    for measured_s, plan in (
        (full_s, {"recompute": "full"}),
        (selective_s, {"recompute": "selective", "sequence_parallel": True}),
    ):
        result = predict(job(model, "a100", "megatron-2021", train=train, tp=8, pp=pp, virtual_stages=chunks, **plan))
        assert result.step_time_s == pytest.approx(measured_s, rel=0.1)
        assert result.fits


def test_every_run_gets_an_answer_near_its_measurement(shared):
    errors, false_alarms = {}, []
    for file in sorted((shared / "measured/train").glob("*.jsonl")):
        for case in map(json.loads, file.read_text().splitlines()):
            result = predict(case["job"])
            if measured_s := case["measured"].get("step_time_s"):
                errors.setdefault(case["suite"], []).append(abs(result.step_time_s / measured_s - 1))
                false_alarms.append(not result.fits)
    for suite in ("megatron-a100", "dgxc", "llm-foundry", "simumax-b200", "ultrascale"):
        assert statistics.median(errors[suite]) <= 0.06, suite
    assert statistics.mean(false_alarms) <= 0.02


def test_kernels_and_collectives_hold_their_targets(shared):
    command = shlex.join([sys.executable, "-m", "flopcast"])
    score = [
        sys.executable,
        shared / "tools/score",
        *sorted(shared.glob("measured/kernel/*.jsonl")),
        "--command",
        command,
    ]
    done = subprocess.run(score, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
