"""Forecasts against measured runs, and against the errors that docs/accuracy.md and the README state."""

import json
import re
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from statistics import median

import pytest
from helpers import job, table_under

from flopcast import calibrate, predict

pytestmark = pytest.mark.xdist_group("training")  # one worker scores the runs once
PAGE = "docs/accuracy.md"
ROOT = Path(__file__).parents[1]
TRAINING = ("train", "clusters", "finetune")  # the folders of whole training runs
# The suites behind each row of the page's table of kernels.
KERNEL_SUITES = {
    "GEMM": "gemm-(?!train|l40s).*",
    "GEMM in training": "gemm-train-.*",
    "Speed-up of a recipe": "lowp-linear",
    "Attention": "attention-(?!train|l40s).*",
    "Attention in training": "attention-train-.*",
    "MoE": "moe-(?!l40s).*",
    "GEMM, attention and MoE": ".*-l40s",
    "Collectives in a domain": "collectives-(?!mi355x).*",
    "Collectives across nodes": "network-.*",
}


@cache
def scored(shared, folder, names="*"):
    """What the scorer makes of one folder of measurements."""
    files, command = (
        sorted(shared.glob(f"measured/{folder}/{names}.jsonl")),
        shlex.join([sys.executable, "-m", "flopcast"]),
    )
    score = [sys.executable, shared / "tools/score", *files, "--command", command]
    return subprocess.run(score, capture_output=True, text=True, check=False)


def stated(text):
    """A figure of a page. Past its rounding, a percentage may be off by a tenth of a point."""
    return pytest.approx(float(text), abs=0.151 if "." in text else 0.51)


def assert_states(row, done, suites, key):
    """A row of the page has the runs of these suites, and their error, or the range of their errors."""
    scores = re.findall(rf"^{suites} +{key} +(\d+) +([\d.]+)", done.stdout, re.MULTILINE)
    errors, ends = [float(error) for _, error in scores], row["Error"].split(" to ")
    assert row["Runs"] == f"{sum(int(runs) for runs, _ in scores):,}", f"{PAGE}: {row}\n{done.stdout}"
    assert (min(errors), max(errors)) == (stated(ends[0]), stated(ends[-1])), f"{PAGE}: {row}\n{done.stdout}"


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


def assert_holds(done, suite, metric=r"\S+"):
    verdicts = re.findall(rf"^{suite} +{metric} .* (holds|MISSED)$", done.stdout, re.MULTILINE)
    assert {*verdicts} == {"holds"}, done.stdout + done.stderr


def missed(*values, reason):
    return pytest.param(*values, marks=pytest.mark.xfail(strict=True, reason=f"{reason}; see {PAGE}"))


@pytest.mark.slow
def test_training_runs_hold_their_targets(shared):
    done = scored(shared, "train")
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(re.search(r"step_time_s: ([\d.]+) %, the median", done.stdout)[1]) <= 3, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "suite",
    [
        *("amd-maxtext", "automodel", "bigscience", "mlperf-flux", "mlperf-pretrain", "tpu-recipes", "all"),
        missed("internevo", reason="a stack of its own, off by 12.7 % against 9 %"),
    ],
)
def test_other_clusters_hold_their_targets(shared, suite):
    assert_holds(scored(shared, "clusters"), suite)


@pytest.mark.slow
def test_fine_tuning_runs_hold_their_targets(shared):
    assert_holds(scored(shared, "finetune"), r"(?!all )\S+")


@pytest.mark.slow
@pytest.mark.parametrize("names", ["[!l]*", missed("*", reason="lambda-bert states autocast but ran without")])
def test_fine_tuning_runs_that_finished_are_said_to_fit(shared, names):
    assert_holds(scored(shared, "finetune", names), "all", "false_oom")


@pytest.mark.slow
def test_each_suite_has_the_stated_errors(shared):
    folders = {path.stem: path.parent.name for name in TRAINING for path in shared.glob(f"measured/{name}/*.jsonl")}
    for row in (*table_under(PAGE, "Each suite"), *table_under(PAGE, "Memory")):
        suite = row["Suite"].split(",")[0]
        assert_states(row, scored(shared, folders[suite]), suite, row.get("Figure", "step_time_s"))


@pytest.mark.slow
def test_left_out_sources_hold_their_targets_and_have_the_stated_errors(shared):
    pytest.importorskip("scipy")
    pytest.importorskip("tomlkit")
    files = sorted(path for name in TRAINING for path in shared.glob(f"measured/{name}/*.jsonl"))
    done = subprocess.run([sys.executable, ROOT / "scripts/fit", *files, "--validate"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.split("Source left out")[1].splitlines()[1:]
    found = {source: [*map(float, figures)] for source, *figures in (line.rsplit(maxsplit=6) for line in lines)}
    _, error, _, in_range, width, refused = found["All"]
    assert error <= 8 and 70 <= in_range <= 90 and width <= 1.5 and refused <= 3, done.stdout

    rows = {row["Source left out"]: row for row in table_under(PAGE, "Other clusters")}
    assert rows.keys() == found.keys()
    for source, (_, error, *_) in found.items():
        assert error == pytest.approx(float(rows[source]["Error"]), abs=0.5), done.stdout  # solvers stop a little apart
    assert in_range == pytest.approx(float(rows["All"]["In range, %"]), abs=2), done.stdout


def test_the_readme_leads_with_the_error_on_left_out_sources():
    *sources, overall = table_under(PAGE, "Other clusters")
    text = " ".join((ROOT / "README.md").read_text().split())
    pattern = r"each of \[(\d+) teams.*?off by ([\d.]+) % in the median, and by (\d+) %.*?holds (\d+) %"
    count, error, worst, in_range = re.search(pattern, text).groups()
    assert (int(count), error, in_range) == (len(sources), overall["Error"], overall["In range, %"])
    assert max(float(row["Error"]) for row in sources) == stated(worst)


@pytest.mark.slow
def test_five_runs_halve_the_error_on_the_worst_cluster_and_narrow_its_range(shared):
    pytest.importorskip("scipy")
    runs = [*map(json.loads, (shared / "measured/clusters/internevo.jsonl").read_text().splitlines())]
    runs = [{"job": run["job"], "measured": {"step_time_s": run["measured"]["step_time_s"]}} for run in runs]
    rest = [run for run in runs if run not in runs[4::9]]

    def error_and_width(calibration):
        results = [predict(run["job"] | {"calibration": calibration}) for run in rest]
        ratios = [each.step_time_s / run["measured"]["step_time_s"] for each, run in zip(results, rest, strict=True)]
        widths = [high_s / low_s - 1 for low_s, high_s in (each.step_time_range_s for each in results)]
        ranges = zip((each.step_time_range_s for each in results), rest, strict=True)
        held = [low_s <= run["measured"]["step_time_s"] <= high_s for (low_s, high_s), run in ranges]
        return median(abs(ratio - 1) for ratio in ratios), median(widths), sum(held) / len(held)

    before, after = error_and_width(None), error_and_width(calibrate(runs[4::9]).calibration)
    assert after[0] < before[0] / 2 and after[1] < before[1] / 2
    assert 0.7 <= after[2] <= 0.9  # 80 % of 39 runs, give or take one and a half standard errors


@pytest.mark.slow
def test_kernels_and_collectives_hold_their_targets(shared):
    done = scored(shared, "kernel")
    assert done.returncode == 0, done.stdout + done.stderr
    for row in table_under(PAGE, "Kernels and collectives"):
        key = "speedup_over_bf16" if row["Operation"].startswith("Speed-up") else "time_s"
        assert_states(row, done, KERNEL_SUITES[row["Operation"]], key)
