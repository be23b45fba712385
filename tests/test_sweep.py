"""Sweeps: their points, rows, Pareto set and files."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import job, kernel_job, llama

import flopcast
from flopcast import InputError
from flopcast.cli.commands import flopcast as cli
from flopcast.io.files import read_mapping
from flopcast.job.edit import with_fields
from flopcast.studies.sweeps import objectives
from flopcast.studies.sweeps.space import Space, values_of

STUDIES = Path(__file__).parents[1] / "examples/studies"
GEMM = kernel_job("gemm", m=64, k=4096, n=4096)
SMALL = job(llama(2, 2048), system={"gpus": 4}, train={"global_batch": 8}, cp=1, pp=1)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def sweep(*arguments, **options):
    return flopcast.sweep(*arguments, workers=1, **options)


def run(raw, *flags):
    Path("job.json").write_text(json.dumps(raw))
    return CliRunner().invoke(cli, ["sweep", "job.json", "--workers", "1", *flags], catch_exceptions=False)


def rows_of(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("field", "given", "values"),
    [
        ("system.gpus", "8, 1k..4k", [8, 1024, 2048, 4096]),
        ("system.gpus", "64,128,256,512,1024,8, 192", [64, 128, 256, 512, 1024, 8, 192]),
        ("train.tokens", ["300B", "1T", 10**12], [300 * 10**9, 10**12]),
        ("serve.max_tpot_s", {"from": "10ms", "to": "30ms", "step": "10ms"}, [0.01, 0.02, 0.03]),
        ("system.gpu.memory_gb", {"from": 1, "to": 2, "count": 3}, [1, 1.5, 2]),
        ("system.tiers.0.gb_s_per_gpu", {"from": 1, "to": 100, "count": 3, "spacing": "log"}, [1, 10, 100]),
        ("model.num_hidden_layers", {"from": 2, "to": 4, "count": 9}, [2, 3, 4]),
        ("system.gpu.hbm.power", {"from": "10%", "to": "20%", "count": 3}, ["10%", "15%", "20%"]),
        ("system.gpu.die_area", "200 mm2..800 mm2", ["200 mm2", "400 mm2", "800 mm2"]),
        ("system.gpu", "h100,../own.yaml", ["h100", "../own.yaml"]),
        ("plan.tp_overlap", "on,off,null", [True, False, None]),
        ("system.gpus", np.arange(1, 3), [1, 2]),
    ],
)
def test_lists_and_ranges(field, given, values):
    assert values_of(field, given) == values


def test_every_point_comes_once_with_the_last_field_changing_fastest():
    grid = {"system.gpu.memory_gb_s": [1000, 2000], "train": {"seq_len": [1, 2, 3]}}
    points = list(Space(grid, [{"model": "a"}, {"model": "b"}]).points())
    assert [each.number for each in points] == list(range(1, 13))
    in_order = [tuple(each.fields.values()) for each in points]
    assert in_order == list(itertools.product("ab", [1000, 2000], [1, 2, 3]))


def test_each_row_is_the_search_of_its_point():
    found = sweep(SMALL, {"model.hidden_size": [1024, 8192], "system.gpu.memory_gb_s": [500], "system.gpu": ["a100"]})
    for row, width in zip(found.rows, (1024, 8192), strict=True):
        system = {"gpu": {"base": "a100", "memory_gb_s": 500}, "gpus": 4}
        alone = SMALL | {"model": SMALL["model"] | {"hidden_size": width}, "system": system}
        best = flopcast.search(alone, 1).plans[0]
        assert (row["step_time_s"], row["plan.tp"]) == (best.step_time_s, best.job.plan.tp)
        assert sum(row[key] for key in row if "breakdown" in key) == pytest.approx(best.step_time_s)


def test_without_a_search_each_row_is_the_forecast_of_its_plan():
    found = sweep(SMALL, {"plan.tp": [1, 2]}, search=False)
    expected = [flopcast.predict(SMALL | {"plan": {"tp": tp}}).step_time_s for tp in (1, 2)]
    assert [row["step_time_s"] for row in found.rows] == expected


def test_serving_rows_say_what_fits_and_what_is_too_slow():
    raw = {"model": "llama-3.1-8b", "system": {"gpu": "h100", "gpus": 1}}
    raw["serve"] = {"input_len": 128, "output_len": 16, "concurrency": 2}
    found = sweep(raw, points=[{}, {"system.gpu.memory_gb": 8}, {"serve.max_tpot_s": "1ms"}])
    assert [row["outcome"] for row in found.rows] == ["fits", "out of memory", "too slow"]
    assert [row["tokens_per_s_per_gpu"] is None for row in found.rows] == [False, True, True]
    assert [row["pareto"] for row in found.rows] == [True, False, False]
    assert "max_tpot_s" in found.rows[2]["reason"]
    as_written = sweep(raw, {"serve.max_tpot_s": ["1ms", "1s"]}, search=False)
    assert [row["outcome"] for row in as_written.rows] == ["too slow", "fits"]


@pytest.mark.parametrize("name", ["first.csv", "second.csv"])
def test_the_output_never_replaces_a_file_that_a_point_reads(name):
    trace = (STUDIES.parent / "serve-trace.csv").read_bytes()
    for each in ("first.csv", "second.csv"):
        Path(each).write_bytes(trace)
    raw = {"model": "llama-3.1-8b", "system": {"gpu": "h100"}, "serve": {}}
    with pytest.raises(InputError, match="an input"):
        sweep(raw, {"serve.trace": ["first.csv", "second.csv"]}, output=name, search=False)
    assert Path(name).read_bytes() == trace


def test_a_chips_budgets_are_swept_from_a_file_beside_the_sweeps():
    flags = ["--vary", "system.gpu.hbm.power=10%,20%,120%", "--vary", "system.gpu.power=700 W", "-o", "rows.csv"]
    done = CliRunner().invoke(cli, ["sweep", str(STUDIES / "chip-budgets.yaml"), "--workers", "1", *flags])
    low, high, over = rows_of("rows.csv")
    assert done.exit_code == 0
    assert float(low["tokens_per_s_per_gpu"]) < float(high["tokens_per_s_per_gpu"])
    assert over["outcome"] == "failed" and "hbm" in over["reason"]


@pytest.mark.parametrize(("name", "points"), [("memory-map", 32 * 28), ("compute-map", 36), ("domain-map", 30)])
def test_the_maps_hold_for_a_small_model(name, points):
    raw = read_mapping(str(STUDIES / f"{name}.yaml"))
    space = Space(raw["sweep"]["grid"], raw["sweep"].get("points", []))
    assert space.size == points
    first, *_, last = space.points()
    small = raw | {"model": llama(2), "plan": {"tp": 4, "pp": 1, "cp": 1, "zero": 1}, "sweep": None}
    corners = sweep(small, points=[first.fields, last.fields])
    assert corners.outcomes == {"fits": 2} and len({row["step_time_s"] for row in corners.rows}) == 2


def test_the_pareto_set_is_by_default_speed_against_the_hardware_swept(monkeypatch):
    monkeypatch.setattr("flopcast.studies.sweeps.objectives.FEWEST_ROWS", 1)
    # So thin a product waits for its weights: memory capacity does nothing for it, and bandwidth does.
    found = sweep(GEMM, {"system.gpu.memory_gb": [40, 80], "system.gpu.memory_gb_s": [1000, 2000]})
    assert [row["pareto"] for row in found.rows] == [True, True, False, False]
    assert found.minimize == ["time_s", "system.gpu.memory_gb", "system.gpu.memory_gb_s"]
    assert [row["point"] for row in found.best] == [2, 1]
    chosen = sweep(GEMM, {"kernel.m": [64, 4096], "system.gpu.memory_gb_s": [1000, 2000]}, minimize="time_s")
    assert [row["pareto"] for row in chosen.rows] == [False, True, False, False]


@pytest.mark.parametrize("columns", [1, 2, 3, 5])
@pytest.mark.parametrize("levels", [3, 1000])
def test_the_pareto_set_equals_that_of_every_pair(columns, levels):
    costs = np.random.default_rng(columns).integers(0, levels, (400, columns)).astype(float)
    costs[:, -1] -= costs[:, :-1].sum(axis=1)  # a trade, so that many rows are in the set
    costs[::17, 0] = np.inf
    is_beaten = [((costs <= row).all(axis=1) & (costs < row).any(axis=1)).any() for row in costs]
    assert objectives.undominated(costs).tolist() == [not each for each in is_beaten]


def test_a_failed_point_is_a_row_and_its_text_is_no_formula():
    names = ["=1+1", "h100", "@SUM(A1)", "-2+3", "+1"]
    done = run(GEMM | {"sweep": {"grid": {"system.gpu": names}}}, "-o", "rows.csv")
    rows = rows_of("rows.csv")
    assert done.exit_code == 0 and "point 1 failed, like 3 more" in done.stderr
    assert [row["outcome"] for row in rows] == ["failed", "fits", "failed", "failed", "failed"]
    assert "unknown GPU" in rows[0]["reason"] and rows[0]["system.gpu"] == "'=1+1"
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert "'=1+1" in run(GEMM | {"sweep": {"grid": {"system.gpu": names}}}, "--format", "csv").stdout


def test_a_fault_of_ours_at_one_point_spares_the_others(monkeypatch):
    monkeypatch.setattr(
        "flopcast.studies.sweeps.study.predict", lambda job: flopcast.predict(job) if job.kernel.m > 1 else 1 / 0
    )
    first, second = sweep(GEMM, {"kernel.m": [1, 2]}).rows
    assert "ZeroDivisionError" in first["reason"] and second["outcome"] == "fits"


def test_when_every_point_fails_the_rows_are_kept_and_the_status_is_2():
    done = run(SMALL, "--vary", "plan.tp=5,7", "-o", "rows.csv")
    assert done.exit_code == 2 and len(rows_of("rows.csv")) == 2


def test_parquet_has_the_same_rows_with_their_types(monkeypatch):
    polars = pytest.importorskip("polars")
    monkeypatch.setattr("flopcast.studies.sweeps.output.ROWS_AT_ONCE", 2)
    found = sweep(GEMM, {"kernel.m": [0, 1, 2], "system.gpu.memory_gb": [40, 80.5]}, output="rows.parquet")
    frame = polars.read_parquet("rows.parquet")
    assert frame.to_dicts() == found.rows
    assert [frame.schema[each] for each in ("kernel.m", "time_s", "pareto")] == [
        polars.Int64,
        polars.Float64,
        polars.Boolean,
    ]
    assert [each.name for each in Path().iterdir()] == ["rows.parquet"]


def test_the_command_prints_what_fits_a_terminal_and_shows_progress():
    axes = ["model.num_hidden_layers=2", "model.intermediate_size=8k", "system.gpu.scale_up_gb_s_per_direction=9,90"]
    axes += ["system.scale_out_gbps_per_gpu=100", "train.fused_cross_entropy=on"]
    done = run(SMALL, *(word for axis in axes for word in ("--vary", axis)))
    assert max(map(len, done.stdout.splitlines())) <= 80 and "step s" in done.stdout
    assert "2 of 2 points" in done.stderr
    summary = json.loads(run(GEMM, "--vary", "kernel.m=1..4", "--format", "json", "-o", "rows.csv").stdout)
    assert (summary["points"], summary["outcomes"], "rows" in summary) == (3, {"fits": 3}, False)


def test_each_row_has_its_likely_range_and_is_marked_if_it_may_be_the_fastest():
    plain = SMALL | {"plan": {"dp": 4}}
    found = sweep(plain, {"system.gpu.bf16_flops": [500e12, 970e12, 989e12]}, search=False)
    assert [row["too_close_to_call"] for row in found.rows] == [False, True, False] and found.close_points == 1
    alone = flopcast.predict(with_fields(plain, {"system.gpu.bf16_flops": 500e12}))
    assert (found.rows[0]["likely_low"], found.rows[0]["likely_high"]) == pytest.approx(alone.step_time_range_s)
    assert "too close to call against point 2" in " ".join(str(found).split())


def test_other_gpus_are_too_close_within_their_ranges_and_variants_of_one_only_within_a_layouts_error():
    best = {"point": 1, "outcome": "fits", "step_time_s": 1.0, "likely_low": 0.8, "likely_high": 1.25}
    row = best | {"point": 2, "step_time_s": 1.15, "system.gpu": "h200", "system.gpus": 8}
    assert objectives.is_close_to(best, row, "step_time_s", ["system.gpu"])
    assert not objectives.is_close_to(best, row, "step_time_s", ["system.gpus"])


def test_a_model_stands_for_a_file_and_a_flag_or_a_figure_for_its_field():
    words = "sweep gpt2 --gpu h100 --gpus 1 --global-batch 1 --vary seq-len=512 --vary memory_gb_s=2TB/s --workers 1"
    (row,) = json.loads(CliRunner().invoke(cli, [*words.split(), "--format", "json"]).stdout)["rows"]
    assert (row["train.seq_len"], row["system.gpu.memory_gb_s"], row["outcome"]) == (512, 2000, "fits")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--vary"),
        (["--vary", "system.gpus"], "FIELD=VALUES"),
        (["--vary", "nvlink_domain=1,2"], "nearest: system.nvlink_domain"),
        (["--vary", "train.seqlen=1,2"], "nearest: seq_len"),
        (["--vary", "system.gpu.memory=1,2"], "memory_gb"),
        (["--vary", "model.hiden_size=1k,2k"], "does not change the model"),
        (["--vary", "system.gpus=8..4"], "swap"),
        (["--vary", "train.seq_len=512,1,024"], "write 1024 for one"),
        (["--vary", "train.seq_len=8,192"], "write 8192 for one"),
        (["--vary", "system.gpus={from: 1, to: 4M, step: 1}"], "100,000"),
        (["--vary", "system.gpu.power={from: 1 W, to: 2 kW, count: 2}"], "one unit"),
        (
            ["--vary", "system.gpus={from: 1, to: 2k, step: 1}", "--vary", "plan.tp={from: 1, to: 1k, step: 1}"],
            "1,000,000",
        ),
        (["--vary", "system.gpus={from: 1, to: 20k, step: 1}"], "need a file"),
        (["--vary", "system.gpus=1,2", "--minimize", "dayz"], "nearest: days"),
        (["--vary", "system.gpu=a100,h100", "--minimize", "system.gpu"], "not numbers"),
        (["--vary", "system.gpus=1,2", "-o", "rows.xlsx"], ".csv or .parquet"),
        (["--vary", "system.gpus=1,2", "-o", "missing/rows.csv"], "no folder"),
        (["--vary", "system.gpus=1,2", "-o", "job.json", "--format", "csv"], "an input"),
    ],
)
def test_bad_input_is_refused_before_any_work(flags, words):
    done = run(SMALL, *flags)
    assert done.exit_code == 2 and words in done.stderr and "sweep: 0 of" not in done.stderr


def test_the_best_point_by_cost_is_not_called_the_fastest():
    flags = ["--vary", "gpus=1,8", "--price", "2", "--tokens", "1B", "--minimize", "cost_usd"]
    text = run(SMALL, *flags).stdout
    assert "Best     point 1: " in text and "fastest" not in text.lower()


def test_a_chip_files_keys_stand_for_their_fields():
    chip = str(Path(__file__).parents[1] / "examples/chips/starter.yaml")
    done = run(SMALL, "--gpu", chip, "--vary", "die_area=600 mm2", "--vary", "hbm.power=20%", "--format", "json")
    assert json.loads(done.stdout)["fields"] == ["system.gpu.die_area", "system.gpu.hbm.power"]
