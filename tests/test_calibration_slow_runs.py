"""A run with a fault must not become a fact about the hardware, while a slower cluster still calibrates."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import job, kernel_job

from flopcast import InputError, calibrate, predict
from flopcast.cli.commands import flopcast

EXAMPLE = str(Path(__file__).parents[1] / "examples/llama-70b.yaml")
SLOW_NETWORK = {"flopcast_calibration": 1, "constants": {"fabrics.infiniband.efficiency": 0.3}}


def slowed(raw, factor, metric="step_time_s"):
    value = getattr(predict(raw), metric)
    return {"job": raw, "measured": {metric: value * factor if metric == "step_time_s" else value / factor}}


def on_the_slow_network(raw, metric="step_time_s"):
    return {"job": raw, "measured": {metric: getattr(predict(raw | {"calibration": SLOW_NETWORK}), metric)}}


def network_bound_job(gpus):
    return job(dp=gpus, zero=3, system={"scale_out_gbps_per_gpu": 50})


def chip_efficiency_ratios(found):
    moves = [
        each for each in found.moves if each.name.startswith("architectures.") and each.name.endswith("efficiency")
    ]
    return [each.after / each.before for each in moves]


def test_a_sick_run_is_sent_to_diagnose_and_writes_nothing(tmp_path):
    words = ["calibrate", EXAMPLE, "--step-time", "14s", "-o", str(tmp_path / "my.json")]
    done = CliRunner().invoke(flopcast, words)
    assert done.exit_code == 2
    assert all(each in " ".join(done.stderr.split()) for each in ("flopcast diagnose", "nccl-tests", "--force"))
    assert not (tmp_path / "my.json").exists()


@pytest.mark.parametrize("metric", ["step_time_s", "tokens_per_s", "mfu"])
def test_repeats_and_other_measures_do_not_get_it_past(metric):
    with pytest.raises(InputError, match=r"1\.80 times as long") as refusal:
        calibrate([slowed(job(dp=8, zero=1), 1.8, metric)] * 4)
    assert "nccl-tests" not in str(refusal.value)  # the job has one node


def test_force_fits_it_all_the_same():
    found = calibrate(slowed(job(dp=8, zero=1), 1.6), force=True)
    assert min(chip_efficiency_ratios(found)) < 0.7


def test_a_somewhat_slower_run_calibrates():
    assert calibrate(slowed(job(dp=8, zero=1), 1.25)).after[0].error_percent < 5


def test_runs_alone_leave_a_timed_chip_most_of_its_speed():
    found = calibrate([slowed(job(dp=8 // tp, tp=tp, zero=1), 1.6) for tp in (1, 2, 4)])
    assert min(chip_efficiency_ratios(found)) > 0.79
    assert any("gemm.half.efficiency" in each for each in found.warnings)


def test_timings_of_a_slow_network_vouch_for_a_slow_run():
    run = on_the_slow_network(network_bound_job(32))
    with pytest.raises(InputError, match="times as long"):
        calibrate(run)
    sizes = [2**power for power in range(28, 33)]
    timings = [on_the_slow_network(kernel_job("all_gather", bytes=size, gpus=32), "time_s") for size in sizes]
    assert all(each.error_percent < 10 for each in calibrate([run, *timings]).after)


@pytest.mark.slow
def test_several_jobs_that_agree_show_a_slow_cluster():
    found = calibrate([on_the_slow_network(network_bound_job(gpus)) for gpus in (16, 32, 64)])
    assert found.before[0].error_percent > 40
    assert found.after[0].error_percent < 10


def test_a_chip_that_was_never_timed_may_be_much_slower():
    assert calibrate(slowed(job(gpu="mi300x", dp=8, zero=1), 1.6)).after[0].error_percent < 10
