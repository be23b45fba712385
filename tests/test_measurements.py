"""Scoring forecasts against measurements, and taking measurements."""

import csv
import io
import json
import shlex
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from click.testing import CliRunner
from helpers import job, kernel_job

import flopcast
from flopcast.cli.commands import flopcast as command_line

JOB = job(gpu="h200", dp=8, zero=1)


def call(command, stdin=None):
    return CliRunner().invoke(command_line, shlex.split(command), input=stdin, catch_exceptions=False)


def lines(*runs):
    return "\n".join(map(json.dumps, runs))


def fits_the_terminal(text):
    return max(map(len, text.splitlines())) <= 80


@pytest.fixture(scope="module")
def forecast():
    return flopcast.predict(JOB)


def test_the_published_runs_are_forecast_within_five_percent():
    found = flopcast.validate()
    step = next(each for each in found.overall if each.metric == "step_time_s")
    assert (step.count, found.unanswered) == (40, [])
    assert step.error_percent < 5


def test_the_published_runs_are_the_example():
    done = call("validate")
    assert done.exit_code == 0
    assert "All suites: 42 cases" in done.stdout
    assert fits_the_terminal(done.stdout)
    assert call("validate --case llama-70b-tp4").stdout.startswith("simumax/llama-70b-tp4")


def test_scores_of_known_errors(forecast):
    errors = {"a": 0.001, "b": -0.002, "c": 0.003, "d": -0.8, "e": 3.0}
    runs = [
        {"id": name, "suite": "s", "job": JOB, "measured": {"step_time_s": forecast.step_time_s / (1 + error)}}
        for name, error in errors.items()
    ]
    assert forecast.fits
    found = flopcast.validate([*runs, {"suite": "s", "job": JOB, "measured": {"oom": True}}], worst=2)
    step, fit = found.scores
    assert (step.count, step.inside_range_percent) == (5, 60)
    assert (step.error_percent, step.p90_percent, step.bias_percent) == pytest.approx((0.3, 300, 0.1))
    assert (fit.metric, fit.count, fit.wrong) == ("oom", 6, 1)
    assert [each.id for each in found.worst] == ["e", "d"]


def test_a_case_without_an_answer_counts_as_wrong():
    good = {"id": "good", "job": JOB, "measured": {"step_time_s": 3}}
    slips = [good | {"id": "plan", "job": job(tp=3)}, good | {"id": "key", "measured": {"step_time": 3}}]
    done = call("validate - --format json", lines(good, *slips))
    found = json.loads(done.stdout)
    assert (done.exit_code, found["unanswered"]) == (2, ["plan", "key"])
    assert (found["scores"][0]["count"], found["scores"][0]["error_percent"]) == (2, None)
    assert "line 2 (plan): plan.tp" in done.stderr
    assert "'step_time'; nearest: step_time_s" in done.stderr
    assert "No answer for 2 of the cases" in call("validate -", lines(good, *slips)).stdout


def test_one_run_shows_what_would_close_the_gap(forecast):
    matmul_s = forecast.step_breakdown_s["matmul"]
    run = {"job": JOB, "measured": {"step_time_s": forecast.step_time_s - matmul_s / 2}}
    (gap,) = flopcast.validate(run).gaps
    changes = {each.name: each.change_to_close_percent for each in gap.parts}
    assert (changes["matmul"], changes["optimizer"]) == (pytest.approx(-50), None)
    text = call("validate -", lines(run)).stdout
    assert all(words in text for words in ("OUTSIDE the range", "below the forecast", "-50.0%", "too small"))
    assert fits_the_terminal(text)


def test_measured_parts_explain_their_share_of_the_gap(forecast):
    parts = forecast.step_breakdown_s
    measured = {
        "step_time_s": forecast.step_time_s + 1,
        "step_breakdown_s.data_parallel": parts["data_parallel"] + 0.75,
        "step_breakdown_s.pipeline_bubble": 0.125,  # a part that the forecast does not have
        "memory_breakdown_gib.weights": 15,
    }
    found = flopcast.validate({"job": JOB, "measured": measured})
    step, memory = found.gaps
    assert not found.unanswered
    assert (step.gap, step.unexplained) == pytest.approx((1, 0.125))
    assert (memory.total, [each.name for each in memory.parts if each.measured]) == (None, ["weights"])
    assert "leave +125 ms" in " ".join(call("validate -", lines({"job": JOB, "measured": measured})).stdout.split())


def test_flags_change_every_job():
    run = {"job": kernel_job("gemm", m=8192, k=8192, n=8192), "measured": {"time_s": 1e-3}}
    done = call("validate - --gpu a100 --set kernel.m=16k --format csv", lines(run))
    (row,) = csv.DictReader(io.StringIO(done.stdout))
    # An A100's peak is 312 TFLOP/s.
    assert 1 < float(row["forecast"]) / (2 * 16384 * 8192**2 / 312e12) < 1.5


def test_users_text_stays_text():
    run = {"id": "a\x1b[2J" + "x" * 200, "suite": "=SUM(A1)" + "y" * 200, "job": JOB, "measured": {"step_time_s": 3}}
    text = call("validate -", lines(run, run)).stdout
    assert "\x1b" not in text
    assert fits_the_terminal(text)
    assert call("validate - --format csv", lines(run, run)).stdout.splitlines()[1].startswith("'=SUM")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("validate missing.jsonl", "cannot read missing.jsonl"),
        ("validate --case dgxc/llama-70b-65", "nearest: dgxc/llama-70b-64"),
        ("validate --case llama-70b-512", "ends both dgxc/llama-70b-512 and maxtext/llama-70b-512"),
        ("validate --worst -1", "worst: '-1' is not a whole number"),
        ("validate --calibration missing.json", "cannot read missing.json"),
        ("measure --gpu h101", "unknown GPU 'h101'"),
        ("measure -o missing/timings.jsonl", "there is no folder missing"),
    ],
)
def test_bad_input_is_one_error(command, message):
    done = call(command)
    assert (done.exit_code, done.stdout, done.stderr.count("error:")) == (2, "", 1)
    assert message in done.stderr


def test_measure_says_how_to_get_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install 'flopcast[torch]'" in call("measure").stderr


def test_measure_on_the_cpu_writes_what_validate_reads(tmp_path):
    pytest.importorskip("torch")
    done = call(f"measure --device cpu -o {tmp_path}/cpu.jsonl")
    assert (done.exit_code, done.stdout) == (0, "")
    assert "custom chip" in " ".join(done.stderr.split())
    found = flopcast.validate(tmp_path / "cpu.jsonl")
    assert not found.unanswered
    assert [each.suite for each in found.scores] == ["measured-gemm", "measured-attention", "measured-copy"]
    # The chip is described by the largest copy, however long that took.
    assert abs(found.cases[-1].comparisons[0].error_percent) < 50


@pytest.mark.parametrize("device", ["tpu", "cuda:99", "cuda:x"])
def test_measure_refuses_a_device_that_is_not_there(device):
    pytest.importorskip("torch")
    with pytest.raises(flopcast.InputError, match=f"device: .*'{device}'"):
        flopcast.measure(device)


def test_the_gpu_path_on_a_simulated_clock(monkeypatch):
    """Every kernel takes 250 us, whether it is launched or replayed from a graph."""
    torch = pytest.importorskip("torch")
    from flopcast.calibration import stopwatch

    clock = SimpleNamespace(ms=0.0, graph=None)

    def advance(ms=0.25):
        (clock.graph or clock).ms += ms

    class Event:
        synchronize = staticmethod(lambda: None)

        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.ms = clock.ms

        def elapsed_time(self, end):
            return end.ms - self.ms

    class Graph:
        ms = 0.0

        def __enter__(self):
            clock.graph = self

        def __exit__(self, *error):
            clock.graph = None

        def replay(self):
            advance(self.ms)

    cuda = MagicMock(Event=Event, CUDAGraph=Graph, graph=lambda graph: graph, OutOfMemoryError=MemoryError)
    cuda.device_count.return_value = 1
    cuda.get_device_properties.return_value.configure_mock(name="NVIDIA H100 80GB HBM3", major=9)
    monkeypatch.setattr(stopwatch, "torch", SimpleNamespace(cuda=cuda, device=torch.device, __version__="2"))
    monkeypatch.setattr(stopwatch, "_calls", lambda kernel, host: [advance] * 3)
    monkeypatch.setattr(stopwatch, "REST_S", 0)
    runs = flopcast.measure("cuda").runs
    assert {(run["job"]["system"]["gpu"], run["measured"]["time_s"]) for run in runs} == {("h100-sxm", 250e-6)}
    assert runs[-1]["job"]["kernel"]["repeats"] * 250e-6 == pytest.approx(1, rel=0.01)  # sustained for a second
    assert not flopcast.validate(runs).unanswered


def test_measure_on_a_gpu():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    found = flopcast.validate(flopcast.measure("cuda").runs)
    assert not found.unanswered
    assert found.overall[0].error_percent < 50


def test_a_calibration_reaches_every_case(tmp_path):
    run = {"job": kernel_job("pointwise", ops=["relu"], m=2**16, n=2**16), "measured": {"time_s": 1e-2}}
    forecasts_s = []
    for efficiency in (0.8, 0.9):
        constants = {"architectures.hopper.memory_efficiency": efficiency}
        (tmp_path / "my.json").write_text(json.dumps({"flopcast_calibration": 1, "constants": constants}))
        forecasts_s.append(flopcast.validate(run, {"calibration": tmp_path / "my.json"}).worst[0].forecast)
    assert forecasts_s[0] / forecasts_s[1] == pytest.approx(0.9 / 0.8, rel=0.01)
