"""Calibrating on a pretended cluster, whose true constants are known."""

import json
import statistics
import subprocess
import sys

import pytest
from helpers import job, kernel_job

from flopcast import InputError, calibrate, predict, search, validate
from flopcast.base.bundled import ROOT, bundled
from flopcast.job.calibration import bounds_of

EFFICIENCY = "fabrics.infiniband.efficiency"


def calibration(**constants):
    return {"flopcast_calibration": 1, "constants": constants}


def measured_on(truth, raw, metric="step_time_s"):
    return {"job": raw, "measured": {metric: getattr(predict(raw | {"calibration": truth}), metric)}}


def command(*words, cwd):
    return subprocess.run([sys.executable, "-m", "flopcast", *words], capture_output=True, text=True, cwd=cwd)


def test_collectives_recover_a_slow_network_and_leave_the_rest():
    truth = calibration(**{EFFICIENCY: 0.5})
    cases = [measured_on(truth, kernel_job("all_gather", bytes=2**power, gpus=32), "time_s") for power in range(16, 33)]
    found = calibrate(cases)
    assert found.calibration["constants"][EFFICIENCY] == pytest.approx(0.5, rel=0.08)
    assert all(name.startswith("fabrics.infiniband.") for name in found.calibration["constants"])
    assert found.after[0].error_percent < found.before[0].error_percent / 4
    raw = job(dp=64, zero=3)
    assert predict(raw | {"calibration": found.calibration}).step_time_s > 1.1 * predict(raw).step_time_s


def test_gemm_timings_recover_a_slower_chip():
    truth = calibration(**{"architectures.hopper.gemm.half.efficiency": 0.6})
    cases = [
        measured_on(truth, kernel_job("gemm", m=m, k=4096, n=4096), "time_s") for m in (512, 1024, 2048, 4096, 8192)
    ]
    unseen = measured_on(truth, kernel_job("gemm", m=6000, k=2048, n=8192), "time_s")
    assert validate(unseen).overall[0].error_percent > 15
    assert validate(unseen, {"calibration": calibrate(cases).calibration}).overall[0].error_percent < 6


def test_measurements_that_agree_move_nothing():
    assert calibrate(measured_on(None, job(dp=8, zero=1))).moves == []


def test_one_kernel_moves_less_than_many():
    case = measured_on(calibration(**{EFFICIENCY: 0.6}), kernel_job("all_gather", bytes="4G", gpus=32), "time_s")
    one, many = (calibrate([case] * count).calibration["constants"][EFFICIENCY] for count in (1, 12))
    assert 0.6 < many < one < bundled("hardware/fabrics.toml")["infiniband"]["efficiency"]


def test_memory_moves_only_memory():
    truth = calibration(**{"stacks.megatron.memory.allocator_slack": 0.5})
    found = calibrate(measured_on(truth, job(dp=8, zero=1), "peak_reserved_gib"))
    assert found.moves
    assert all(".memory." in each.name for each in found.moves)


@pytest.mark.parametrize(
    ("raw", "metric", "factor", "message"),
    [
        (job(dp=8, zero=1), "step_time_s", 1000, "times the forecast"),
        (job(dp=8, zero=1), "step_time_s", 0.45, "no likely constants"),
        (job(dp=8, zero=1), "tokens_per_s", 1 / 8, "all GPUs or one"),
        (job(dp=8, zero=1), "mfu", 100, "not a share"),
        (job(dp=8, zero=1), "peak_memory_gib", 1024, "no likely constants"),
        (kernel_job("gemm", m=4096, k=4096, n=4096), "time_s", 1000, "Check its unit"),
        (kernel_job("gemm", m=4096, k=4096, n=4096), "time_s", 0.5, "above the peak"),
    ],
)
def test_a_slip_of_a_unit_is_refused(raw, metric, factor, message):
    with pytest.raises(InputError, match=message):
        calibrate({"job": raw, "measured": {metric: factor * getattr(predict(raw), metric)}})


def test_repeats_of_one_small_run_vouch_for_nothing_else():
    small, large = job(dp=8, zero=1), job("llama-3.1-70b", dp=16, tp=8, pp=4, zero=1)
    fitted = calibrate([measured_on(None, small)] * 6).calibration
    assert fitted["covers"][0]["runs"] == 1
    assert predict(large | {"calibration": fitted}).step_time_range_s == predict(large).step_time_range_s


def test_a_run_that_should_not_fit_is_warned_about():
    assert any("should not fit" in each for each in calibrate(measured_on(None, job(dp=8))).warnings)


@pytest.mark.slow
def test_runs_on_an_unmeasured_gpu_narrow_its_range():
    truth = calibration(**{"architectures.cdna.gemm.half.efficiency": 0.5})
    jobs = [job(gpu="mi300x", dp=8 // tp, tp=tp, zero=1, micro_batch=size) for tp in (1, 2, 4) for size in (1, 2)]
    fitted = calibrate([measured_on(truth, each) for each in jobs]).calibration
    before, after = predict(jobs[0]), predict(jobs[0] | {"calibration": fitted})
    assert after.step_time_range_s[1] / after.step_time_s < 1.2 < before.step_time_range_s[1] / before.step_time_s
    assert not [each for each in after.warnings if "No measured run" in each]


def test_one_step_time_from_the_command_line(tmp_path):
    raw = job(dp=16, zero=1)
    (tmp_path / "job.json").write_text(json.dumps(raw))
    slower_s = 1.2 * predict(raw).step_time_s
    done = command("calibrate", "job.json", "--step-time", f"{slower_s * 1000:.0f}ms", "-o", "my.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "before" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    result = json.loads(command("run", "job.json", "--calibration", "my.json", "--format", "json", cwd=tmp_path).stdout)
    assert result["step_time_s"] == pytest.approx(slower_s, rel=0.02)
    assert predict(result["job"]).step_time_s == result["step_time_s"]  # without the file

    kept = (tmp_path / "my.json").read_text()
    assert command("calibrate", "job.json", "--step-time", "0", "-o", "my.json", cwd=tmp_path).returncode == 2
    assert command("calibrate", "job.json", "--step-time", "1", "-o", "job.json", cwd=tmp_path).returncode == 2
    assert command("run", "job.json", "--calibration", "my.json", "-o", "./my.json", cwd=tmp_path).returncode == 2
    assert (tmp_path / "my.json").read_text() == kept
    assert json.loads((tmp_path / "job.json").read_text()) == raw
    again = command(
        "calibrate", "job.json", "--step-time", f"{slower_s}", "--calibration", "my.json", "-o", "my.json", cwd=tmp_path
    )
    assert again.returncode == 0, again.stderr


def test_one_step_time_of_a_fine_tuning_file(tmp_path):
    (tmp_path / "lora.yml").write_text("base_model: Qwen/Qwen3-0.6B\nadapter: lora\nlora_r: 8\nsequence_len: 2048\n")
    words = ("lora.yml", "--gpu", "a10g", "--format", "json")
    slower_s = 1.2 * json.loads(command("run", *words, cwd=tmp_path).stdout)["step_time_s"]
    done = command("calibrate", *words, "--step-time", f"{slower_s}", "-o", "my.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(command("run", *words, "--calibration", "my.json", cwd=tmp_path).stdout)
    assert result["step_time_s"] == pytest.approx(slower_s, rel=0.05)


def test_a_search_takes_a_calibration_and_leaves_no_trace():
    raw, slow = job(system={"gpus": 8}), calibration(**{"architectures.hopper.gemm.half.efficiency": 0.4})
    before_s = search(raw, 1).plans[0].step_time_s
    assert search(raw | {"calibration": slow}, 1).plans[0].step_time_s > 1.3 * before_s
    assert search(raw, 1).plans[0].step_time_s == before_s


def test_a_calibration_for_other_hardware_warns():
    result = predict(job() | {"calibration": calibration(**{"architectures.ampere.memory_efficiency": 0.8})})
    assert any("no effect" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"constants": {}}, "is not a calibration"),
        ({"flopcast_calibration": 2, "constants": {}}, "version 2"),
        (calibration(**{EFFICIENCY: 7}), "0.3 to 1"),
        (calibration(**{"fabrics.infiniband.speed": 1}), "unknown constant"),
        (calibration(efficiency=0.5), "must start with"),
        (calibration(**{"architectures.hopper.gemm.hlaf.efficiency": 0.5}), "no constant"),
        (calibration(**{"stacks.megatron.kernels.efficiency": 0.5}), "no constant"),
        ("missing.json", "cannot read"),
    ],
)
def test_a_bad_calibration_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        predict(job() | {"calibration": given})


@pytest.mark.parametrize(("suite", "stack"), [("ultrascale", "nanotron"), ("llm-foundry", "fsdp")])
@pytest.mark.slow
def test_five_runs_bring_a_stack_that_was_never_fitted_within_five_percent(shared, suite, stack):
    unfitted, table = {}, ""
    for line in (ROOT / f"software/profiles/{stack}.toml").read_text().splitlines():
        table = line.strip("[]") if line.startswith("[") else table
        if line.endswith("# fitted to training") and table != "evidence":
            name = f"stacks.{stack}.{table}.{line.split()[0]}"
            unfitted[name] = bounds_of(name)[1]
    cases = map(json.loads, (shared / f"measured/train/{suite}.jsonl").read_text().splitlines())
    runs = [
        each | {"measured": {"step_time_s": time_s}}
        for each in cases
        if (time_s := each["measured"].get("step_time_s"))
    ]
    given = runs[len(runs) // 10 :: len(runs) // 5][:5]
    rest = [each for each in runs if each not in given]

    def error_percent(constants):
        return statistics.median(each.error_percent for each in validate(rest, {"calibration": constants}).scores)

    start = calibration(**unfitted)
    assert error_percent(calibrate(given, {"calibration": start}).calibration) < min(5, error_percent(start))
