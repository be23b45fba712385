"""Serving forecasts against measured runs: their targets, and the errors that docs/accuracy.md and the README state."""

import re
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
from helpers import table_under
from test_accuracy import PAGE, assert_states, missed, scored, stated

pytestmark = pytest.mark.xdist_group("serving")  # one worker scores the runs once
KEYS = {
    "TPOT": "tpot_s",
    "TTFT": "ttft_s",
    "TTFT, median": "ttft_p50_s",
    "TTFT, p90": "ttft_p90_s",
    "TTFT, p99": "ttft_p99_s",
    "Throughput": "output_tokens_per_s",
    "Latency": "latency_s",
    "Energy": "energy_j_per_token",
    "KV capacity": "kv_cache_tokens",
}
# The targets that are missed, and the errors that they reach, in percent.
MISSED = {
    "blis-open-loop ttft_p99_s": "the median is 22.8, for 20",
    "inferencex-pools-mtp tpot_s": "11.4 and 41, for 10 and 30",
    "llmd-prefix-routing ttft_p90_s": "the 90th percentile is 8,700, for 300",
}


def verdicts(shared, folder):
    """`holds` or `MISSED`, for each suite and figure that has a target."""
    found = re.findall(r"^(\S+) +(\S+) .* (holds|MISSED)$", scored(shared, folder).stdout, re.MULTILINE)
    return {f"{suite} {key}": verdict for suite, key, verdict in found}


def page_rows():
    suite = None
    for row in table_under(PAGE, "Serving"):
        yield (suite := row["Suite"] or suite), row


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["serve", "fleets"])
def test_measured_runs_hold_their_targets(shared, folder):
    found, done = verdicts(shared, folder), scored(shared, folder)
    assert len(found) > 15, done.stderr
    assert {name for name, verdict in found.items() if verdict == "MISSED"} <= MISSED.keys(), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", [missed(name, reason=why) for name, why in MISSED.items()])
def test_a_target_that_is_still_missed(shared, name):
    assert verdicts(shared, "fleets")[name] == "holds"


@pytest.mark.slow
def test_the_page_states_the_errors_of_the_forecasts(shared):
    for suite, row in page_rows():
        folder = "serve" if (shared / f"measured/serve/{suite}.jsonl").exists() else "fleets"
        assert_states(row, scored(shared, folder), suite, KEYS[row["Figure"]])


@pytest.mark.slow
def test_the_page_states_the_errors_of_sources_that_are_left_out(shared):
    pytest.importorskip("scipy")
    files = sorted([*shared.glob("measured/serve/*.jsonl"), *shared.glob("measured/fleets/*.jsonl")])
    script = Path(__file__).parents[1] / "scripts/fit/serving.py"
    shown = subprocess.run([sys.executable, script, *files], capture_output=True, text=True, check=True).stdout
    errors = dict(re.findall(r"^(\S+ \S+) +\d+ +([\d.]+)", shown.split("Source left out")[1], re.MULTILINE))
    for suite, row in page_rows():
        if row["Source left out"]:
            error = float(errors[f"{suite} {KEYS[row['Figure']]}"])
            assert error == pytest.approx(float(row["Source left out"]), abs=0.6), f"{PAGE}: {row}\n{shown}"
    assert "at its bound" not in shown


@pytest.mark.parametrize(("forecast", "figure"), [("Time per output token", "TPOT"), ("Time to first token", "TTFT")])
def test_the_readme_sums_up_the_page(forecast, figure):
    rows = [row for _, row in page_rows() if row["Figure"].startswith(figure) and row["Source left out"]]
    errors = [float(row["Source left out"]) for row in rows]
    (own,) = (row for row in table_under("README.md", "Accuracy and speed") if row["Forecast"] == forecast)
    assert median(errors) == stated(own["Median suite"].removesuffix(" %"))
    assert max(errors) == stated(own["Worst suite"].removesuffix(" %"))
