"""What a report says to whoever pays: the model, the answer, the price, and how far to trust it."""

import json
import re

import pytest
from msgspec import structs

import flopcast
from flopcast.report.comparison import comparison_text
from flopcast.report.field_names import name_of, names_of
from flopcast.report.kinds import page_of
from flopcast.report.visual.page import dollars
from flopcast.report.whatif import whatif_text

TRAIN = {
    "model": "llama-3.2-1b",
    "system": {"gpu": "h100", "gpus": 4, "usd_per_gpu_hour": 2.5},
    "train": {"seq_len": 2048, "global_batch": 16, "tokens": "500M"},
    "plan": {"tp": 1, "pp": 1, "cp": 1, "zero": 1, "micro_batch": 1, "recompute": "none"},
}
SERVE = {
    "model": "llama-3.1-8b",
    "system": {"gpu": "h100", "usd_per_gpu_hour": 2.5},
    "serve": {"input_len": 1024, "output_len": 16, "rate": 150, "requests": 200, "max_ttft_s": 1},
    "plan": {"tp": 1, "pp": 1},
}
RL = {key: TRAIN[key] for key in ("model", "system")} | {
    "rl": {"rollouts": 64, "prompt_len": 128, "response_len": 128, "steps": 100}
}
PHASES = TRAIN | {"phases": [{"name": "short"}, {"name": "long", "train": {"seq_len": 4096}}]}


def rows_of(chart):
    return next(layer["data"]["values"] for layer in chart.spec["layer"] if "label" in layer["data"]["values"][0])


def cells_of(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def words_of(text):
    return " ".join(text.split())


@pytest.mark.parametrize("job", [TRAIN, SERVE, RL, PHASES])
def test_a_report_with_dollars_gives_the_price_and_what_a_range_means(job):
    page = page_of(flopcast.predict(job))
    assert job["model"] in page.title and "$2.50 a GPU-hour" in page.price and "likely range" in page.trust


def test_reports_of_several_forecasts_name_the_model_and_the_price():
    scaling, jobs = page_of(flopcast.strong_scaling(TRAIN, [2, 4])), page_of([flopcast.predict(TRAIN)] * 2)
    assert "$2.50" in scaling.price and "$2.50" in jobs.price
    assert all("llama-3.2-1b" in page.title and "likely range" in page.trust for page in (scaling, jobs))


def test_a_sweep_is_told_in_words_and_its_best_points_are_labelled():
    found = flopcast.sweep(TRAIN, {"model.num_hidden_layers": [8, 16], "system.gpus": [2, 4]}, workers=1)
    page, charts = page_of(found), flopcast.charts(found)
    assert page.title == "Variants of llama-3.2-1b on h100-sxm" and "$2.50" in page.price
    assert page.verdict.endswith("with layers 8, GPUs 4.")
    assert charts["heat_map"].title == "Step time by layers and GPUs"
    (table,) = page.tables
    assert not any("_" in name or "." in name for name in table.header)
    assert all(row["run"].endswith("minutes") for row in cells_of(table) if row["GPUs"] == "4")
    labels = {row["label"] for row in rows_of(charts["pareto"])}
    assert labels == {f"point {row['point']}" for row in cells_of(table)}


def test_a_sweep_calls_a_near_tie_too_close():
    found = flopcast.sweep(TRAIN, {"system.gpu.memory_gb_s": [3300, 3350]}, workers=1)
    assert "too close to call against point 1" in page_of(found).trust
    found = flopcast.sweep(TRAIN, {"system.gpu.memory_gb_s": [1000, 3350]}, workers=1)
    assert "too close" not in page_of(found).trust


def test_fields_have_plain_names_unless_two_would_read_alike():
    assert [name_of(each) for each in ("system.gpu.power_w", "energy_kwh")] == ["power (W)", "energy (kWh)"]
    assert list(names_of(["plan.tp", "rl.tp", "plan.pp"]).values()) == ["plan.tp", "rl.tp", "PP"]


def test_under_a_factor_below_one_the_worst_loss_comes_first():
    found = flopcast.whatif(TRAIN, factor=0.5, changes=["latency", "compute"])
    page = page_of(found)
    assert page.verdict.startswith("Worse compute hurts most") and "compute hurts most" in whatif_text(found)
    charted = [row["label"] for row in rows_of(flopcast.charts(found)["changes"])]
    assert charted == [row["change"] for row in cells_of(page.tables[0])] == ["compute", "latency"]


def test_a_layout_that_the_chart_calls_new_is_new_in_the_table():
    found = flopcast.whatif(TRAIN, changes=["compute", "latency"])
    first, second = found.changes
    plan = structs.replace(first.plan, micro_batch=2)  # the same split
    moved = structs.replace(first, plan=plan, result=flopcast.predict(structs.replace(first.result.job, plan=plan)))
    found = structs.replace(found, changes=[moved, second])
    assert [row["group"] for row in rows_of(flopcast.charts(found)["changes"])] == ["with a new layout", "same layout"]
    assert [row["new layout"] for row in cells_of(page_of(found).tables[0])] == ["micro-batch 2", ""]


def test_a_smaller_fleet_is_not_called_faster():
    found = flopcast.whatif(SERVE | {"serve": SERVE["serve"] | {"requests": None}}, changes=["compute"])
    before, after = found.baseline.gpus, found.changes[0].result.gpus
    assert after < before and page_of(found).verdict.endswith(f"the load takes {after} GPUs in place of {before}.")


def test_a_close_comparison_says_so_in_its_result_its_text_and_its_report():
    h100, h200 = (flopcast.predict(TRAIN | {"system": {"gpu": gpu, "gpus": 4}}).step_time_s for gpu in ("h100", "h200"))
    found = flopcast.compare_gpus(TRAIN, ["h100=2", f"h200={2 * 1.02 * h100 / h200}", "a100=9"])
    plain = json.loads(json.dumps(found.to_dict()))
    assert (plain["cheapest"], plain["too_close_to_call"]["cheapest"]) == ("h100-sxm", ["h200-sxm"])
    assert all(row["ranges"]["cost_usd"][0] < row["cost_usd"] < row["ranges"]["cost_usd"][1] for row in plain["gpus"])
    cheapest = words_of(comparison_text(found)).partition("Cheapest")[2].partition("Least energy")[0]
    assert " to $" in cheapest and "too close to call against h200-sxm" in cheapest and "a100" not in cheapest
    assert "the cheapest is too close to call between h100-sxm and h200-sxm" in page_of(found).verdict


@pytest.mark.parametrize(("price", "is_close"), [(2.55, True), (5, False)])
def test_a_fleet_search_says_when_another_gpu_may_be_as_cheap(price, is_close):
    load = {"rate": 5, "other_gpus": [{"gpu": "h200", "usd_per_gpu_hour": price}]}  # one GPU of either serves it
    page = page_of(flopcast.search(SERVE | {"serve": SERVE["serve"] | load}))
    assert ("too close to call against h200-sxm" in page.trust) == is_close


def test_a_load_by_the_hour_has_its_elastic_fleet_in_the_answer():
    load = {"rate": None, "requests": None, "hourly_rates": [5, 60]}
    assert "An elastic one takes" in page_of(flopcast.search(SERVE | {"serve": SERVE["serve"] | load}, top=1)).verdict


def test_the_only_gpu_with_a_price_is_not_called_the_cheapest():
    found = flopcast.compare_gpus(TRAIN, ["h100", "a100"])
    assert "heapest" not in comparison_text(found) + page_of(found).verdict


def test_the_limit_that_is_missed_is_the_one_marked():
    limits = {"rate": 5, "requests": 20, "max_ttft_s": 10, "max_tpot_s": 0.001}
    page = page_of(flopcast.search(SERVE | {"serve": SERVE["serve"] | limits}))
    assert [each.label for each in page.figures if each.is_bad] == ["Each later (TPOT)"]
    assert page.is_bad and "limit of 1.00 ms on each later token" in page.verdict


@pytest.mark.parametrize(
    ("job", "column", "key"),
    [
        (TRAIN, "step", "step_time_s"),
        (RL, "step", "step_time_s"),
        (SERVE, "cost of a million tokens", "usd_per_million_tokens"),
    ],
)
def test_a_ranking_has_each_rows_range(job, column, key):
    found = flopcast.search(job | {"plan": {"pp": 1}}, top=2)
    for row, plan in zip(cells_of(page_of(found).tables[0]), found.plans, strict=True):
        ratio = getattr(plan, key) / float(re.search(r"[\d.]+", row[column])[0])  # 1, but for the unit
        assert ratio == pytest.approx(1, rel=0.005) or ratio == pytest.approx(1e-3, rel=0.005)
        assert re.search(r"\(.+ to .+\)", row[column])


def test_jobs_side_by_side_name_the_shortest_and_a_close_call():
    def verdict(*rates_gb_s):
        systems = (TRAIN["system"] | {"gpu": {"base": "h100", "memory_gb_s": rate}} for rate in rates_gb_s)
        return page_of([flopcast.predict(TRAIN | {"system": system}) for system in systems]).verdict

    assert verdict(3300, 3350).endswith("too close to call against job 1.")
    assert verdict(500, 3350).startswith("Job 2 has the shortest step time") and "close" not in verdict(500, 3350)


def test_a_value_that_fits_tightly_has_its_dot_among_those_tried():
    found = flopcast.fewest_gpus(TRAIN | {"system": {"gpu": "h100"}})
    found = structs.replace(found, tried=[*found.tried, structs.replace(found.tried[0], value=2, outcome="tight")])
    dots = flopcast.charts(found, only="tried")["tried"].spec["layer"][0]
    assert dots["encoding"]["color"]["scale"]["domain"] == ["fits", "tight"]


def test_an_encoders_fleet_is_priced_by_the_request():
    page = page_of(flopcast.search(SERVE | {"model": "bert-base-uncased", "serve": {"input_len": 64, "rate": 50}}))
    words = [page.verdict, *page.tables[0].header, *(each.label for each in page.figures)]
    assert page.verdict.endswith("a million requests.") and not re.search("token|KV", " ".join(words))


def test_when_nothing_fits_the_answer_has_a_way_out_and_the_price():
    found = flopcast.search(
        SERVE | {"model": "llama-3.1-70b", "serve": {"input_len": 64, "output_len": 4, "concurrency": 1}}
    )
    page = page_of(found)
    assert page.is_bad and page.verdict.endswith(f"{found.fixes[0].change}.") and "$2.50" in page.price


def test_dollars_have_two_decimals_or_none():
    assert [dollars(usd) for usd in (4.251, 36.24, 99.97, 196.2)] == ["$4.25", "$36.20", "$100", "$196"]
