"""Training logs give their step time however they were saved, and planted faults are named."""

import gzip
import json
import random

import pytest
import run_files as files
from click.testing import CliRunner
from helpers import job
from run_files import megatron, noisy, saved

from flopcast import InputError, calibrate, diagnose, predict, validate
from flopcast.cli.commands import flopcast

JOB = job(dp=32, zero=1, dp_overlap=True)
FORECAST_S = predict(JOB).step_time_s
STEP_S = 1.1 * FORECAST_S
WRITERS = [megatron, files.bridge, files.nemo, files.nemo_bar, files.torchtitan, files.trainer]


def names(found):
    return [cause.cause for cause in found.causes]


@pytest.mark.parametrize("write", WRITERS)
def test_each_tool_gives_its_step_time_without_warm_up(tmp_path, write):
    found = diagnose(JOB, saved(tmp_path, write(noisy(STEP_S, 200))))
    assert found.measured_step_time_s == pytest.approx(STEP_S, rel=0.015)
    assert (found.is_normal, found.causes) == (True, [])


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "stray bytes": lambda text: b"\xff\x00\xe2\x96 \n".join([b"start", text.encode(), b""]),
    "gzipped": lambda text: gzip.compress(text.encode()),
    "eight ranks": lambda text: "".join(f"{rank}: {line}\n" for line in text.split("\n") for rank in range(8)),
    "colours without their escape": lambda text: text.replace("\x1b", ""),
    "colours spelled out": lambda text: text.replace("\x1b", "^["),
    "cut in a line": lambda text: text + text.split("\n")[-2][:-25].replace(" 60", " 61"),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("write", [megatron, files.nemo, files.torchtitan])
def test_a_log_as_people_save_it_gives_the_same_time(tmp_path, write, form):
    text = write([9.0, *[0.5] * 59])
    assert diagnose(JOB, saved(tmp_path, SAVED_AS[form](text))).measured_step_time_s == pytest.approx(0.5)


def test_checkpoints_are_left_out_whether_or_not_they_are_logged(tmp_path):
    times_s = [STEP_S + (30 if step % 50 == 1 else 0) for step in range(1, 301)]
    found = diagnose(JOB, saved(tmp_path, megatron(times_s)))
    assert found.is_normal and found.measured_step_time_s == pytest.approx(STEP_S, rel=1e-3)
    assert any(note.startswith("pauses left out: 5 ") for note in found.assumed)
    lines = files.torchtitan([STEP_S + (30 if step % 5 == 1 else 0) for step in range(1, 61)]).split("\n")
    text = "".join(line + ("\nSaving the checkpoint.\n" if i % 5 == 1 else "\n") for i, line in enumerate(lines))
    found = diagnose(JOB, saved(tmp_path, text))
    assert found.is_normal and found.measured_step_time_s == pytest.approx(STEP_S, rel=1e-3)


@pytest.mark.parametrize("steps", [30, 300])
def test_the_trainers_evaluation_bar_is_not_taken_for_training(tmp_path, steps):
    found = diagnose(JOB, saved(tmp_path, files.trainer([0.5] * steps, evaluation_at=20)))
    assert found.measured_step_time_s == pytest.approx(0.5, rel=0.02)


def test_the_trainers_summary_counts_once_however_many_ranks_print_it(tmp_path):
    line = "{'train_runtime': '50', 'train_samples_per_second': '128', 'train_steps_per_second': '2', 'epoch': '1'}\n"
    found = diagnose(JOB, saved(tmp_path, 8 * line))
    assert found.measured_step_time_s == 0.5 and any("only one time" in warning for warning in found.warnings)


def test_the_trainers_state_gives_its_time_less_evaluations(tmp_path):
    total = diagnose(JOB, saved(tmp_path, files.trainer_state([0.5] * 100), "trainer_state.json"))
    assert total.measured_step_time_s == pytest.approx(0.5)
    assert any("only one time" in warning for warning in total.warnings)
    clocked = saved(tmp_path, files.trainer_state([40, *[0.5] * 199], has_clock=True), "trainer_state.json")
    assert diagnose(JOB, clocked).measured_step_time_s == pytest.approx(0.5)


@pytest.mark.parametrize("first", [1, 31, 61])
def test_after_a_restart_the_last_start_counts(tmp_path, first):
    found = diagnose(JOB, saved(tmp_path, megatron(noisy(3 * STEP_S)) + megatron(noisy(STEP_S), first=first)))
    assert found.is_normal and found.measured_step_time_s == pytest.approx(STEP_S, rel=0.01)


def test_steps_of_a_batch_that_is_still_ramping_up_are_left_out(tmp_path):
    text = megatron([0.25] * 100, batch=32) + megatron([0.5] * 20, first=101).partition("\n")[2]
    assert diagnose(JOB, saved(tmp_path, text)).measured_step_time_s == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (megatron([1.0] * 9, gpus=16), r"gpus 16 \(the job has 32\)"),
        (megatron([1.0] * 9, batch=128), r"global_batch 128 \(the job has 64\)"),
        (files.nemo([1.0] * 9, batch=128), "global_batch 128"),
        (files.torchtitan([1.0] * 9, gpus=8), "gpus 8"),
        (files.torchtitan([1.0] * 9, seq_len=8192), "seq_len 8,192"),
        (files.trainer_state([1.0] * 100, batch=16, evaluation_s=0), "global_batch 16"),
        ("Total train batch size (w. parallel, distributed & accumulation) = 1,024\n", "global_batch 1,024"),
        ("{'train_samples_per_second': 3.663, 'train_steps_per_second': 0.007}\n", "global_batch 523"),
        (megatron([1.0] * 9).replace("context-parallel size: 1", "context-parallel size: 2"), "cp 2"),
        ("  expert_model_parallel_size ...... 4\n", "ep 4"),
        (files.torchtitan([1.0] * 9).replace("dp_shard=32, cp=1, tp=1", "dp_shard=8, cp=1, tp=4"), "tp 4"),
        ("loss went down\n", "has no step times"),
        ("", "has no step times"),
    ],
    ids=range(13),
)
def test_a_log_of_another_job_or_of_nothing_is_refused(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        diagnose(JOB, saved(tmp_path, text))


def test_the_size_of_an_encoder_that_megatron_lists_is_not_the_layouts(tmp_path):
    sizes = (
        ", hierarchical context-parallel sizes: Nonetensor-model-parallel size: {}, encoder-tensor-model-parallel "
        "size: 0, pipeline-model-parallel size: 1, encoder-pipeline-model-parallel size: 0\n"
    )
    same, other = (megatron(noisy(STEP_S)).replace("\n", sizes.format(tp), 1) for tp in (1, 4))
    assert diagnose(JOB, saved(tmp_path, same)).is_normal
    with pytest.raises(InputError, match=r"ran with tp 4 \(the job has 1\)\."):
        diagnose(JOB, saved(tmp_path, other))


@pytest.mark.parametrize(
    ("line", "differs"),
    [
        ("Model llama3 8B size: 8,030,261,248 total parameters", False),
        ("Model llama3 70B size: 70,553,706,496 total parameters", True),
        ("Total number of parameters in billions: 8.03", False),
        ("Total number of parameters in billions: 4.37", True),
    ],
)
def test_a_log_of_another_model_says_so(tmp_path, line, differs):
    found = diagnose(JOB, saved(tmp_path, f"{line}\n{megatron(noisy(STEP_S))}"))
    assert any("may not match the job: its model" in warning for warning in found.warnings) == differs


def test_nemos_epochs_are_one_run(tmp_path):
    found = diagnose(JOB, saved(tmp_path, files.nemo([FORECAST_S] * 80 + [1.3 * FORECAST_S] * 40, epoch_steps=40)))
    assert (found.is_normal, found.pattern) == (False, "jump")


def test_a_run_far_faster_than_its_forecast_may_be_of_another_job(tmp_path):
    found = diagnose(JOB, saved(tmp_path, files.bridge(noisy(FORECAST_S / 3))))
    assert any("may not match the job" in warning for warning in found.warnings)


@pytest.mark.parametrize(("ratio", "noise"), [(0.85, 0.01), (1.25, 0.01), (1.25, 0.05), (1.1, 0.12)])
def test_a_healthy_run_on_a_strangers_cluster_is_normal(tmp_path, ratio, noise):
    assert diagnose(JOB, saved(tmp_path, megatron(noisy(ratio * FORECAST_S, 200, noise)))).is_normal


def test_tcp_is_the_first_suspect_of_a_steady_slowdown_across_nodes(tmp_path):
    slow_s = predict(JOB | {"system": {"gpu": "h100-sxm", "scale_out": "tcp"}})
    found = diagnose(JOB, saved(tmp_path, megatron(noisy(slow_s.step_time_s))))
    assert not found.is_normal and names(found)[0] == "network"
    assert found.causes[0].seconds == pytest.approx(slow_s.step_time_s - FORECAST_S, rel=0.02)
    assert "NCCL_DEBUG" in found.causes[0].check
    assert any("cannot tell causes apart" in warning for warning in found.warnings)


@pytest.mark.parametrize("ratio", [3, 4, 6, 10])
def test_a_gap_between_those_of_slow_nics_and_of_tcp_is_the_networks_too(tmp_path, ratio):
    sharded = job(software="torchtitan", dp=32, zero=3, dp_overlap=True, micro_batch=2)
    log = saved(tmp_path, files.torchtitan(noisy(ratio * predict(sharded).step_time_s)))
    assert names(diagnose(sharded, log))[0] == "network"


def test_one_gpu_has_no_network_and_no_straggler(tmp_path):
    alone = job("llama-3.2-1b")
    text = "NCCL INFO Using network Socket\n" + megatron(noisy(2 * predict(alone).step_time_s), gpus=1)
    found = diagnose(alone, saved(tmp_path, text))
    assert found.causes and not {"network", "straggler"} & {*names(found)}


@pytest.mark.parametrize(
    ("ratio_at", "pattern", "cause", "lost"),
    [
        (lambda step: 2 if step % 4 == 0 else 1, "stalls", "data_loader", 0.25),
        (lambda step: 1.4 if step > 170 else 1, "jump", "straggler", 0.4),
        (lambda step: 1 + 0.4 * min(1, step / 100), "drift", "throttling", 0.4),
    ],
)
def test_the_pattern_over_time_names_the_fault(tmp_path, ratio_at, pattern, cause, lost):
    times_s = [time_s * ratio_at(step) for step, time_s in enumerate(noisy(FORECAST_S, 200), 1)]
    found = diagnose(JOB, saved(tmp_path, megatron(times_s)))
    assert (found.is_normal, found.pattern, names(found)[0]) == (False, pattern, cause)
    assert found.causes[0].seconds == pytest.approx(lost * FORECAST_S, rel=0.1)
    assert pattern != "jump" or "step 171" in found.observation


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("node3:127:589 [2] NCCL INFO Using network Socket", "network"),
        ("root - WARNING - 12 CUDA memory allocation retries.", "memory_pressure"),
        ("  attention_backend ............................... AttnBackend.unfused", "slow_kernels"),
        ("  recompute_granularity ........................... full", "other_settings"),
        ("root - INFO - Applied full activation checkpointing to the model", "other_settings"),
    ],
)
def test_a_line_that_points_to_a_cause_puts_it_first(tmp_path, line, cause):
    found = diagnose(JOB, saved(tmp_path, f"{line}\n{files.torchtitan(noisy(1.6 * FORECAST_S))}"))
    assert names(found)[0] == cause and "The log says" in found.causes[0].evidence


@pytest.mark.parametrize("timer", ["    batch-generator ......: (1.20, {:.2f})", "time (ms) | batch-generator: {:.2f}"])
@pytest.mark.parametrize(("share", "causes"), [(0.25, ["data_loader"]), (0.01, [])])
def test_megatrons_timer_shows_a_steadily_slow_data_loader(tmp_path, timer, share, causes):
    text = megatron(noisy(1.3 * FORECAST_S)).replace("|\n", f"|\n{timer.format(1000 * share * FORECAST_S)}\n")
    assert names(diagnose(JOB, saved(tmp_path, text)))[:1] == causes


def test_checkpointing_that_the_job_has_too_is_no_fault(tmp_path):
    full = job(dp=32, zero=1, recompute="full")
    text = "  recompute_granularity ..... full\n" + megatron(noisy(1.3 * predict(full).step_time_s))
    assert diagnose(full, saved(tmp_path, text)).is_normal


def test_full_memory_explains_stalls_but_is_no_fault_by_itself(tmp_path):
    stalling, steady = ([STEP_S * ratio for ratio in ratios * 40] for ratios in ([1, 1, 1, 2], [1.15]))
    logs = [files.torchtitan(times_s).replace("62.46%", "98.46%") for times_s in (stalling, steady)]
    assert [names(diagnose(JOB, saved(tmp_path, log)))[:1] for log in logs] == [["memory_pressure"], []]


def test_the_command_takes_a_launch_file_and_prints_json(tmp_path):
    plain = saved(tmp_path, json.dumps(JOB), "job.json")
    script = CliRunner().invoke(flopcast, ["export", plain, "--to", "megatron"]).stdout
    log = saved(tmp_path, megatron(noisy(3 * FORECAST_S)))
    words = ["diagnose", saved(tmp_path, script, "train.sh"), log, "--gpu", "h100", "--gpus", "32", "--format", "json"]
    found = json.loads(CliRunner().invoke(flopcast, words).stdout)
    assert found["is_normal"] is False and found["measured_step_time_s"] == pytest.approx(3 * FORECAST_S, rel=0.01)
    assert found["causes"][0].keys() >= {"cause", "seconds", "check"}


def test_validate_and_calibrate_take_a_job_and_its_log(tmp_path):
    given = [saved(tmp_path, json.dumps(JOB), "job.json"), saved(tmp_path, megatron(noisy(STEP_S)))]
    scored = json.loads(CliRunner().invoke(flopcast, ["validate", *given, "--format", "json"]).stdout)
    assert scored["cases"][0]["comparisons"][0]["measured"] == pytest.approx(STEP_S, rel=0.01)
    assert CliRunner().invoke(flopcast, ["calibrate", *given, "-o", str(tmp_path / "my.json")]).exit_code == 0
    calibrated = predict(JOB | {"calibration": str(tmp_path / "my.json")})
    assert calibrated.step_time_s == pytest.approx(STEP_S, rel=0.04)
    assert "needs its job" in CliRunner().invoke(flopcast, ["validate", given[1]]).stderr


def test_a_file_of_runs_finds_its_logs_beside_it(tmp_path):
    saved(tmp_path, megatron([9.0, *[0.9] * 9]))
    runs = saved(tmp_path, f"job: {json.dumps(JOB)}\nlogs: [train.log]\n", "runs.yaml")
    assert validate(runs).cases[0].comparisons[0].measured == pytest.approx(0.9)


@pytest.mark.parametrize("ratios", [[2], [1, 1, 1, 2]], ids=["slow", "stalling"])
def test_a_sick_run_is_sent_to_diagnose(tmp_path, ratios):
    run = {"job": JOB, "logs": saved(tmp_path, megatron([FORECAST_S * ratio for ratio in ratios * 40]))}
    assert any("flopcast diagnose" in warning for warning in validate(run).warnings)
    with pytest.raises(InputError, match="flopcast diagnose"):
        calibrate(run)


def test_a_damaged_file_gets_an_answer_or_a_message(tmp_path):
    draw, times_s = random.Random(1), noisy(STEP_S, 30)
    texts = [write(times_s) for write in (*WRITERS, files.trainer_state)] + [files.trace({"matmul": STEP_S})]
    for _ in range(80):
        data = bytearray(draw.choice(texts).encode())
        for _ in range(draw.choice([1, 5, 50])):
            at = draw.randrange(len(data))
            data[at : at + draw.randrange(9)] = draw.choice([b"", b"0", b"9" * 30, b".", b",", b'"', b"\xff", b"\n"])
        try:
            assert diagnose(JOB, saved(tmp_path, bytes(data))).measured_step_time_s > 0
        except InputError as error:
            assert "train.log" in str(error)


def test_memory_is_the_first_suspect_of_a_slow_run_that_should_not_fit(tmp_path):
    raw = job(gpu={"base": "h100", "memory_gb": 72}, dp=32, zero=1, dp_overlap=True)
    forecast = predict(raw)
    found = diagnose(raw, saved(tmp_path, megatron([1.6 * forecast.step_time_s] * 50)))
    assert not forecast.fits and names(found)[0] == "memory_pressure"
