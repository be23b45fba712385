"""Files as each release wrote or read them, in data/format-N. Every later release must open them: never edit one."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import read_documents

from flopcast import InputError, calibrate, predict
from flopcast.cli.commands import flopcast
from flopcast.job.edit import with_paths_from

FIRST = Path(__file__).parent / "data/format-1"
JOB = FIRST / "job.yaml"
# The command that opens each kind of file, and a fact of the file that must reach the answer.
OPENERS = {
    "job.yaml": (["run"], "job.train.global_batch", 128),
    "job.json": (["run"], "job.serve.max_tpot_s", 0.03),
    "job.toml": (["run"], "flops", 3 * 2 * 4096 * 8192 * 1024),
    "hardware.toml": (["run", JOB, "--gpu"], "job.system.gpu.memory_gb", 96),
    "profile.toml": (["run", JOB, "--software"], "job.software.overlap.dp", 0.5),
    "calibration.json": (["run", JOB, "--calibration"], "job.calibration.covers.0.runs", 5),
    "chip.yaml": (["chip"], "area_mm2.available", 815),
    "measurements.jsonl": (["validate"], "cases.0.id", "ours/a"),
    "results.jsonl": (["run"], "job.plan.dp", 4),
    "search.json": (["run"], "job.plan.pp", 2),
    "sweep.yaml": (["sweep", "--workers", "1"], "outcomes.fits", 4),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def opened(name, path):
    return CliRunner().invoke(flopcast, [*map(str, OPENERS[name][0]), str(path), "--format", "json"])


def test_no_stored_file_is_left_unopened():
    assert {each.name for each in FIRST.iterdir()} == {*OPENERS}


@pytest.mark.parametrize("name", OPENERS)
def test_the_first_format_opens(name):
    done, (_, path, expected) = opened(name, FIRST / name), OPENERS[name]
    assert done.exit_code == 0, done.output
    found = json.loads(done.stdout.splitlines()[0])
    for key in path.split("."):
        found = found[int(key) if key.isdecimal() else key]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("name", OPENERS)
def test_a_later_format_is_refused_before_its_new_keys_are(name, tmp_path):
    content = read_documents(str(FIRST / name))[0].content
    (later := tmp_path / "later.json").write_text(json.dumps({"new_key": 1} | content | {"format_version": 2}))
    done = opened(name, later)
    assert done.exit_code == 2
    assert "format is version 2" in done.stderr and "upgrade flopcast" in done.stderr


@pytest.mark.parametrize("version", [0, -1, 1.5, "one", True, [1], float("nan")])
def test_a_version_is_a_whole_number(version):
    with pytest.raises(InputError, match=r"^format_version: .* write 1"):
        predict(read_documents(str(FIRST / "job.toml"))[0].content | {"format_version": version})


def test_a_stored_result_is_its_job_without_the_files_that_the_job_named():
    stored = [each.content for each in read_documents(str(FIRST / "results.jsonl"))]
    jobs = [read_documents(str(FIRST / f"job.{form}"))[0].content for form in ("yaml", "json", "toml")]
    for result, job, key in zip(stored, jobs, ("step_time_s", "tpot_s", "time_s"), strict=True):
        assert getattr(predict(result), key) == pytest.approx(getattr(predict(with_paths_from(job, FIRST)), key))


def test_a_result_that_cannot_be_opened_stops_no_other():
    first = (FIRST / "results.jsonl").read_text().splitlines()[0]
    done = CliRunner().invoke(flopcast, ["run", "-", "--format", "json"], input=f'{{"plans": []}}\n{first}\n')
    assert ["error" in json.loads(line) for line in done.stdout.splitlines()] == [True, False]


def test_flags_change_a_stored_result():
    done = CliRunner().invoke(flopcast, ["run", str(FIRST / "search.json"), "--seq-len", "2k", "--format", "json"])
    assert json.loads(done.stdout)["job"]["train"]["seq_len"] == 2048


def test_a_retired_key_of_a_profile_is_read_from_a_flag_as_from_a_file():
    flags = ["--set", "software.kernels.expert_bias_bytes=86", "--format", "json"]
    software = json.loads(CliRunner().invoke(flopcast, ["run", str(JOB), *flags]).stdout)["job"]["software"]
    assert software["kernels"]["eager_modules"]["expert_bias"] == ".*"


# Each line has made-up runs, and the file that the first release's `calibrate` wrote for them.
CALIBRATED = {
    fit["name"]: fit for fit in map(json.loads, (FIRST.parent / "calibrated-format-1.jsonl").read_text().splitlines())
}


def assert_brings_back(runs, calibration):
    for run in runs:
        ((metric, measured),) = run["measured"].items()
        result = predict(run["job"] | {"calibration": calibration})
        assert getattr(result, metric) == pytest.approx(measured, rel=0.05)
        assert getattr(predict(result.job), metric) == getattr(result, metric)


@pytest.mark.parametrize("name", CALIBRATED)
def test_a_calibration_of_the_first_release_brings_its_runs_to_their_measurements(name):
    assert_brings_back(CALIBRATED[name]["runs"], CALIBRATED[name]["calibration"])


def test_an_engines_power_constant_that_has_no_successor_is_kept_and_named():
    constants = {"engines.vllm.power.memory_share": 0.1, "engines.vllm.costs.step_s": 1e-3}
    calibration = {"flopcast_calibration": 1, "constants": constants}
    result = predict(CALIBRATED["vllm"]["runs"][0]["job"] | {"calibration": calibration})
    assert result.to_dict()["job"]["calibration"]["constants"] == constants
    assert any("no effect: engines.vllm.power.memory_share;" in warning for warning in result.warnings)


def test_a_fit_that_starts_from_an_old_calibration_keeps_its_runs_right():
    pytest.importorskip("scipy")
    old, added = CALIBRATED["torchtitan"], CALIBRATED["vllm"]["runs"][:1]
    assert_brings_back(old["runs"] + added, calibrate(added, {"calibration": old["calibration"]}).calibration)


def test_a_new_calibration_is_not_migrated():
    pytest.importorskip("scipy")
    run = CALIBRATED["deepspeed"]["runs"][0]
    calibration = calibrate(run).calibration
    assert predict(run["job"] | {"calibration": calibration}).job.calibration == calibration
    assert_brings_back([run], calibration)
