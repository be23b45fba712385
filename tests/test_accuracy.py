"""Forecasts against measured runs. These runs are also what the constants are fitted to."""

import re

import pytest
from helpers import job, scored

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


def test_training_runs_hold_their_targets(shared):
    done = scored(shared, "train")
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(re.search(r"step_time_s: ([\d.]+) %, the median", done.stdout)[1]) <= 3, done.stdout


def test_kernels_and_collectives_hold_their_targets(shared):
    done = scored(shared, "kernel")
    assert done.returncode == 0, done.stdout + done.stderr
