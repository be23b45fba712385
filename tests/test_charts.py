"""Charts and frames hold a result's own figures."""

import json
import random
import re
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest

import flopcast
from flopcast.interop.timeline.spans import Counter, Span
from flopcast.report.kinds import page_of
from flopcast.report.visual.over_time import MOST_SPANS, _merged, _peaks
from flopcast.report.visual.plane import Room
from flopcast.studies.curves import load_curve, memory_curve, replica_curve
from flopcast.workloads.training.evaluation import op_costs

EXAMPLES = Path(__file__).parents[1] / "examples"
TRAIN = {
    "model": "llama-3.1-8b",
    "system": {"gpu": "h100", "gpus": 8},
    "train": {"seq_len": 4096, "global_batch": 16},
    "plan": {"pp": 4, "zero": 1},
}
SERVE = {
    "model": "llama-3.1-8b",
    "system": {"gpu": "h100"},
    "serve": {"input_len": 512, "output_len": 32, "rate": 20, "requests": 100},
}
GEMM = {"system": {"gpu": "h100"}, "kernel": {"op": "gemm", "m": 4096, "k": 4096, "n": 1024}}


@cache
def trained():
    return flopcast.predict(TRAIN)


def rows_of(spec, *keys):
    """The data of every layer that has these fields."""
    own = [row for row in spec.get("data", {}).get("values", ()) if all(key in row for key in keys)]
    return own + [row for layer in spec.get("layer", ()) for row in rows_of(layer, *keys)]


def chart(result, name):
    return flopcast.charts(result, only=name)[name].spec


def test_time_and_memory_add_up_to_the_forecast():
    result = trained()
    assert sum(row["value"] for row in rows_of(chart(result, "step_time"), "value")) == pytest.approx(
        result.step_time_s, rel=0.01
    )
    tops = [row["y2"] for row in rows_of(chart(result, "memory_by_stage"), "y2")][2::3]
    assert tops == pytest.approx([stage.peak_reserved_gib + result.non_framework_gib for stage in result.stages])
    over_step = rows_of(chart(result, "memory_over_step"), "order")
    assert max(row["y"] for row in over_step) == pytest.approx(result.peak_memory_gib)


def test_the_schedule_has_every_pass_of_every_stage():
    blocks = rows_of(chart(trained(), "schedule"), "x2")
    # 16 sequences over dp 2 are 8 micro-batches, on each of 4 stages.
    assert [sum(row["group"] == kind for row in blocks) for kind in ("forward", "backward")] == [32, 32]
    assert max(row["x2"] for row in blocks) == pytest.approx(trained().step_time_s)


def test_ops_cost_what_the_forecast_paid_and_lie_under_the_roof():
    result = flopcast.predict(TRAIN | {"plan": {"tp": 2, "zero": 1}, "train": {"seq_len": 4096, "global_batch": 4}})
    ops, _ = op_costs(result)
    for part in ("matmul", "attention"):  # the step is one micro-batch
        assert sum(op.time_s for op in ops if op.part == part) == pytest.approx(result.step_breakdown_s[part], rel=0.02)
    # Three passes over 32 layers' down projections, of which a rank has half.
    down = next(op for op in ops if op.name == "ffn -> embed")
    assert down.flops == 3 * 32 * 2 * 4096 * 7168 * 4096
    dots = rows_of(chart(result, "roofline"), "size")
    assert len(dots) > 5 and all(dot["y"] <= min(989, 3.35 * dot["x"]) for dot in dots)


def test_curves_are_forecasts_that_run_would_give():
    doubled = next(each for each in replica_curve(trained()) if each.job.system.gpus == 16)
    assert doubled.step_time_s == flopcast.predict(TRAIN | {"system": {"gpu": "h100", "gpus": 16}}).step_time_s
    curve = load_curve(flopcast.predict(SERVE))
    rate, busiest = curve[-1]
    again = flopcast.predict(SERVE | {"serve": SERVE["serve"] | {"rate": rate}})
    assert (busiest.ttft_p99_s, busiest.tpot_s) == pytest.approx((again.ttft_p99_s, again.tpot_s))
    assert busiest.ttft_p99_s > curve[0].result.ttft_p99_s


def test_the_trade_off_is_what_searches_with_headroom_find():
    job = {"model": "gpt2", "system": {"gpu": "h100", "gpus": 1}, "train": {"seq_len": 1024, "global_batch": 32}}
    found = flopcast.search(job)
    dots = rows_of(chart(found, "trade_off"), "size")
    assert len(dots) > 2 and "trade_off" not in flopcast.charts(found, quick=True)
    assert all(b["x"] < 0.76 * a["x"] and a["y"] <= b["y"] <= 2 * dots[0]["y"] for a, b in pairwise(dots))
    headroom = float(re.search(r"keeps ([\d.]+) GiB free", dots[-1]["tip"])[1])
    leanest = flopcast.search(job | {"system": job["system"] | {"headroom_gib": headroom}}, 1).plans[0]
    assert (dots[-1]["y"], memory_curve(found.plans[0])[-1].job) == (leanest.step_time_s, leanest.job)
    labels = [row["label"].split(" ", 1)[1] for row in rows_of(chart(found, "layouts"), "label")]
    assert len(set(labels)) == len(labels) > 2  # one GPU has one split, so that cannot name them


def test_a_pools_counters_end_with_its_own_simulation():
    pools = {"serve": SERVE["serve"] | {"requests": None}, "plan": {"dp": 1, "prefill": {"dp": 2}}}
    points = rows_of(chart(flopcast.predict(SERVE | pools), "kv_use"), "order")
    assert max(row["x"] for row in points if row["y"] > 0) > 0.95 * points[-1]["x"]


def test_a_comparison_states_its_prices_its_budget_and_the_range_of_its_costs():
    job = {"model": "gpt2", "system": {"gpu": "h100", "gpus": 1}, "train": {"seq_len": 1024, "global_batch": 4}}
    found = flopcast.compare_gpus(job, ["l40s=1.5", "h100=2.5"])
    page, fastest = page_of(found), found.gpus[0].result
    assert page.subtitle.endswith("1T in all") and page.tables[0].note == "Speed-ups are over l40s."
    assert "2.50" in page.tables[0].rows[0]
    assert f"l40s: {found.gpus[1].result.warnings[0]}" in page.warnings  # no run covers it
    bar = next(row for row in rows_of(chart(found, "cost_usd"), "high") if row["label"] == "h100-sxm")
    assert bar["high"] / bar["value"] == pytest.approx(fastest.step_time_range_s[1] / fastest.step_time_s)
    assert bar["text"].replace("(", "(likely ") in page_of(fastest).verdict and " to $" in bar["text"]


def test_a_map_of_shapes_agrees_with_single_forecasts():
    found = flopcast.compare_recipes(GEMM, ["fp8-tensorwise"], break_even=False)
    cells = rows_of(chart(found, "speedup_fp8-tensorwise"), "column")
    other = {"op": "gemm", "m": 256, "k": 8192, "n": 2048, "recipe": "fp8-tensorwise"}
    cell = next(each for each in cells if (each["column"], each["row"]) == ("256", "8,192 → 2,048"))
    assert cell["text"] == f"{flopcast.predict(GEMM | {'kernel': other}).speedup_over_bf16:.2f}"
    assert [each["text"] for each in cells if each["marked"]] == [f"{found['recipes'][0]['speedup_over_bf16']:.2f}"]


@pytest.mark.parametrize("kept", [2500, 0])
def test_a_heat_map_has_the_best_over_other_fields(tmp_path, monkeypatch, kept):
    monkeypatch.setattr("flopcast.studies.sweeps.run.ROWS_KEPT", kept)  # with none kept, the rows come from the file
    grid = {"kernel.m": [4096, 512], "kernel.k": [512, 1024], "kernel.n": [256, 4096]}
    found = flopcast.sweep(GEMM, grid, output=tmp_path / "rows.csv", workers=1)
    cells = rows_of(chart(found, "heat_map"), "column")
    assert [(each["column"], each["row"]) for each in cells] == [
        (m, k) for k in ("512", "1024") for m in ("512", "4096")
    ]
    assert pytest.importorskip("polars") and found.to_frame().height == 8
    least_s = flopcast.predict(GEMM | {"kernel": {"op": "gemm", "m": 4096, "k": 1024, "n": 256}}).time_s
    assert float(cells[-1]["text"].removesuffix(" us")) == pytest.approx(least_s * 1e6, rel=0.005)


def test_fields_that_move_together_are_one_axis():
    points = [{"kernel.m": size, "kernel.k": 2 * size} for size in (256, 512, 1024)]
    names = flopcast.charts(flopcast.sweep(GEMM, points=points, workers=1))
    assert "curve" in names and "heat_map" not in names


def test_quick_charts_forecast_nothing_more(monkeypatch):
    for name in ("replica_curve", "events_of"):
        monkeypatch.setattr(f"flopcast.report.training_page.{name}", None)
    assert {"step_time", "memory_by_stage", "roofline"} <= flopcast.charts(trained(), quick=True).keys()


def test_specs_are_plain_json_and_valid_vega_lite():
    altair = pytest.importorskip("altair")
    for name in ("step_time", "layouts"):
        spec = chart(flopcast.search(TRAIN | {"plan": {"tp": 1, "cp": 1, "zero": 1, "recompute": "full"}}, 2), name)
        altair.LayerChart.validate(json.loads(json.dumps(spec, allow_nan=False)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flopcast.charts(trained().to_dict()), "nothing to show of this dict"),
        (lambda: flopcast.charts([]), "nothing to show"),
        (lambda: flopcast.charts(trained(), only="rooflin"), "nearest: roofline"),
        (lambda: flopcast.charts(trained(), only="memory")["memory"].save("x.jpg"), r"\.svg or \.png"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(flopcast.InputError, match=message):
        call()


def test_thinning_keeps_peaks_and_busy_time():
    rng = random.Random(0)
    times_s = sorted(rng.uniform(0, 10) for _ in range(20_000))
    counter = Counter("stage 0", "memory", "GiB", times_s, [rng.expovariate(1) for _ in times_s], None)
    points = _peaks(counter, 10.0)
    assert len(points) < 300 and max(y for _, y in points) == max(counter.values)
    spans = [Span("F", "forward", a, (a + b) / 2, {}) for a, b in pairwise(times_s)]
    blocks = list(_merged(spans, 10.0, MOST_SPANS))
    assert len(blocks) <= MOST_SPANS
    assert sum(b - a for a, b, *_ in blocks) == pytest.approx((times_s[-1] - times_s[0]) / 2)


def test_labels_never_overlap():
    rng, room, boxes = random.Random(1), Room(400, 200), []
    for _ in range(60):
        x, y = rng.gauss(200, 40), rng.gauss(100, 20)
        if place := room.place(x, y, 4, "x" * 10):
            left = x + place.dx - 56 * {"left": 0, "center": 0.5, "right": 1}[place.align]
            boxes.append((left, y + place.dy))
    assert len(boxes) > 10
    assert all(abs(a[0] - b[0]) > 55 or abs(a[1] - b[1]) > 12 for i, a in enumerate(boxes) for b in boxes[:i])


def test_frames_have_a_row_for_each_thing_compared():
    pytest.importorskip("polars")
    one = trained().to_frame()
    assert one.height == 1 and one["job.plan.pp"][0] == 4
    assert one["stages.layers"][0].sum() == 32 and one["step_time_s"][0] == trained().step_time_s
    recipes = flopcast.compare_recipes(GEMM, ["fp8-rowwise", "fp8-blockwise"], break_even=False).to_frame()
    assert recipes["recipe"].to_list() == ["fp8-rowwise", "fp8-blockwise"]
    swept = flopcast.sweep(GEMM, {"kernel.m": [64, 128, 256]}, workers=1).to_frame()
    assert swept["kernel.m"].to_list() == [64, 128, 256]
    assert "hbm" in flopcast.derive_chip(EXAMPLES / "chips/h100.yaml").to_frame()["part"]
