"""A default fleet holds, is the cheapest, and is the same on every path."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pytest
from click.testing import CliRunner
from random_fleets import ENGINES, MODELS, cost_of, misses, random_fleet_job, with_a_flag, with_serve
from serving_jobs import serving

import flopcast
from flopcast import predict, search
from flopcast.cli.commands import flopcast as commands
from flopcast.job.validate import checked_job
from flopcast.report.fleet import fleet_text
from flopcast.report.text import merged_warnings
from flopcast.web.repricing import searched
from flopcast.workloads.serving import pool
from flopcast.workloads.serving.search.cheapest import cheapest_fleet

ONE_GPU = {"tp": 1, "pp": 1}
TIGHT = serving(plan=ONE_GPU, input_len=4096, output_len=64, rate=100, max_ttft_s=2, max_tpot_s=0.01)


def fleet_of(result):
    return result.gpus, result.job.plan, result.job.serve.max_batch_tokens, result.job.serve.max_batch_size


@pytest.fixture(scope="module", params=ENGINES)
def drawn(request):
    random = Random(request.param)
    job = random_fleet_job(random, request.param, MODELS[:2])
    return random, job, search(job, top=2)


@pytest.fixture(scope="module")
def tight():
    return search(TIGHT, top=1)


@pytest.mark.slow
def test_a_fixed_flag_never_beats_the_free_search(drawn):
    random, job, free = drawn
    for kind in ("plan", "max_batch_tokens", "max_batch_size"):
        fixed = cheapest_fleet(checked_job(with_a_flag(random, job, kind)))
        if fixed.plans and (fixed.margin is None or fixed.margin.is_kept):
            assert cost_of(free.plans[0]) <= cost_of(fixed.plans[0])


def test_the_winner_holds_under_other_seeds(drawn):
    assert not any(misses(drawn[2].plans[0], seed=seed) for seed in (101, 102, 103))


def test_a_sweep_names_the_winner_of_a_search(drawn):
    _, job, found = drawn
    (row,) = flopcast.sweep(job, points=[{"system.usd_per_gpu_hour": 2}], workers=1).rows
    best = found.plans[0]
    assert (row["gpus"], row["plan.tp"], row["tpot_s"]) == (best.gpus, best.job.plan.tp, best.tpot_s)


def test_a_search_that_may_poll_less_often_finds_the_fleets_that_this_allows():
    load = {"input_len": 200, "output_len": 300, "rate": 600, "max_ttft_s": 2, "max_tpot_s": 0.02}
    job = serving("qwen3-30b-a3b", {"tp": 2, "pp": 1, "ep": 1, "attention_dp": False}, software="sglang", **load)
    free, seldom, always = (
        cheapest_fleet(checked_job(with_serve(job, poll_steps=each))).plans[0].gpus for each in (None, 32, 1)
    )
    assert free <= seldom < 0.6 * always


@pytest.mark.slow
def test_every_path_names_the_same_winner():
    load = {"input_len": 4096, "output_len": 64, "rate": 12, "max_ttft_s": 2, "max_tpot_s": 0.01}
    job = serving(**load, plan={"pp": 1})
    launched = flopcast.improve_launch(
        "vllm serve meta-llama/Llama-3.1-8B --max-num-batched-tokens 8192",
        {"system.gpu": "h100", "plan.pp": 1, **{f"serve.{name}": each for name, each in load.items()}},
    )
    winners = [
        searched(checked_job(job)).plans[0],
        flopcast.compare_gpus(job, "h100").gpus[0].result,
        flopcast.whatif(job, changes="nic-bandwidth").baseline,
        launched.plans[0],
    ]
    assert [fleet_of(each) for each in winners] == [fleet_of(search(job, top=1).plans[0])] * 4


def test_a_comparison_and_a_search_over_gpus_agree_on_the_cheapest():
    job = serving("llama-3.1-70b", {"pp": 1}, weights="fp8", input_len=2048, output_len=256, rate=50)
    job = with_serve(job, max_ttft_s=1, max_tpot_s=0.03) | {"system": {"gpu": "h100", "usd_per_gpu_hour": 1.8}}
    compared = flopcast.compare_gpus(job, "h100=1.8,b200=4.8")
    best = search(with_serve(job, other_gpus=[{"gpu": "b200", "usd_per_gpu_hour": 4.8}]), top=1).plans[0]
    (row,) = (each for each in compared.gpus if each.gpu == compared.cheapest)
    assert (row.gpu, fleet_of(row.result)) == (best.gpu_name, fleet_of(best))


def test_a_tight_limit_on_tpot_gets_a_small_token_budget(tight):
    best = tight.plans[0]
    assert best.gpus <= 27 and best.job.serve.max_batch_tokens < 512
    assert (
        f"--max-num-batched-tokens {best.job.serve.max_batch_tokens}" in flopcast.export_launch(best.job, "vllm").text
    )


def test_the_rate_that_a_winner_is_said_to_take_is_within_its_limits(tight):
    most, best = tight.margin.requests_per_s_within_limits, tight.plans[0]
    assert 105 < most < best.max_requests_per_s and not misses(best, rate=most)
    assert f"Within its limits at up to {most:g} requests/s" in fleet_text(tight)


def test_a_tenth_of_the_capacity_is_spare_unless_the_job_says_otherwise():
    job = serving(plan=ONE_GPU, rate=1000, max_batch_tokens=8192, max_batch_size=256)
    usual, none, half = (search(with_serve(job, spare_capacity=each), top=1) for each in (None, 0, 0.5))
    each_rate = usual.plans[0].max_requests_per_s / usual.plans[0].gpus
    fewest = [np.ceil(1000 / each_rate / share) for share in (0.9, 1, 0.5)]
    assert [each.plans[0].gpus for each in (usual, none, half)] == fewest
    assert usual.margin.gpus_without == none.plans[0].gpus and none.margin is None
    assert any(each.startswith("serve.spare_capacity: 0.1") for each in usual.plans[0].assumed)


def test_gpus_that_meet_the_load_only_without_the_margin_are_shown_as_tight():
    job = serving(plan=ONE_GPU, system={"gpus": 2}, rate=1, max_batch_tokens=8192, max_batch_size=256)
    job = with_serve(job, rate=0.95 * predict(job).max_requests_per_s)
    found = search(job, top=1)
    assert found.plans and not found.margin.is_kept and "tight" in found.warnings[0]
    assert flopcast.compare_gpus(job, "h100").gpus[0].outcome == "tight"


def test_a_closed_loop_of_varied_lengths_holds_under_other_seeds():
    job = serving(plan=ONE_GPU, concurrency=48, length_distribution="lognormal", limits_on="p90", max_tpot_s=0.011)
    best = search(job, top=1).plans[0]
    assert not any(misses(best, seed=seed) for seed in range(100, 120))


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """Ten minutes at 3 requests a second, but for one at 30."""
    times_s = np.concatenate((np.arange(0, 300, 1 / 3), np.arange(300, 360, 1 / 30), np.arange(360, 600, 1 / 3)))
    path = tmp_path_factory.mktemp("traces") / "day.csv"
    path.write_text("arrival_s,input_len,output_len\n" + "".join(f"{each:.4f},4000,32\n" for each in times_s))
    return str(path)


def test_a_trace_is_overloaded_if_its_peak_is(day):
    result = predict(serving(trace=day))
    assert result.requests_per_s < result.max_requests_per_s and result.overloaded
    assert result.peak.requests_per_s == pytest.approx(30, rel=0.02) and result.peak.start_s == pytest.approx(
        300, abs=1
    )
    assert any("at the trace's peak" in each for each in result.warnings)


def test_a_fleet_is_sized_for_the_peak_of_a_trace(day):
    best = search(serving(plan=ONE_GPU, trace=day), top=1).plans[0]
    assert best.max_requests_per_s > 30 / 0.9 and best.ttft_p99_s < 1


def test_limits_hold_at_the_peak_of_a_trace_and_not_only_on_average(day):
    best = search(serving(plan=ONE_GPU, trace=day, max_tpot_s=0.02), top=1).plans[0]
    assert best.tpot_s < best.peak.tpot_s <= 0.02


@pytest.mark.slow
@pytest.mark.parametrize("load", [{"rate": 30}, {"trace": True}, {"concurrency": "max", "requests": 300}])
def test_the_closest_fleet_is_the_one_whose_figure_is_given(load, day):
    found = search(serving(plan=ONE_GPU, max_ttft_s=0.005, **({"trace": day} if "trace" in load else load)))
    closest = found.closest
    assert found.unmet.best == max(closest.ttft_s, closest.peak.ttft_s if closest.peak else 0) < 0.3
    assert f"{1000 * found.unmet.best:.3g} ms" in found.warnings[0]


def test_answers_that_fill_the_cache_take_few_steps_to_size(monkeypatch):
    runs, simulate = [], pool.simulate
    monkeypatch.setattr(pool, "simulate", lambda *given: runs.extend(done := simulate(*given)) or done)
    found = search(serving(gpu="h200", plan={"pp": 1}, input_len=100, output_len="100k", rate=1, max_tpot_s=0.05), 1)
    assert (
        found.plans[0].tpot_s <= 0.05 and sum(len(run.steps.end_s) for _, run in runs) < 500_000
    )  # about 5 s of one core


def test_pue_multiplies_the_energy_and_carbon_follows():
    plain, housed = (predict(serving(system=each)) for each in ({}, {"pue": 2, "carbon_g_per_kwh": 360}))
    assert housed.energy_j_per_token == pytest.approx(2 * plain.energy_j_per_token)
    # A million joules are 1 / 3.6 kWh, and so 0.1 kg.
    assert housed.carbon_kg_per_million_tokens == pytest.approx(0.1 * housed.energy_j_per_token)


def test_a_sweep_keeps_the_price_of_a_job_for_its_own_gpu():
    job = serving(plan=ONE_GPU, system={"usd_per_gpu_hour": 2}, concurrency=4)
    found = flopcast.sweep(job, {"system.gpu": ["b200", "h100"], "system.gpu.memory_gb": [90]}, workers=1)
    assert [row["usd_per_million_tokens"] is None for row in found.rows] == [True, False]
    assert "price is for h100-sxm" in found.warnings[0]
    listed = [{"system.gpu": "b200", "system.usd_per_gpu_hour": 6}, {"system.gpu": "h100"}]
    rows = flopcast.sweep(job, points=listed, workers=1).rows
    assert [round(row["usd_per_million_tokens"] * row["tokens_per_s_per_gpu"] * 0.0036) for row in rows] == [6, 2]


def test_no_result_is_given_the_figures_of_another():
    warnings = {"a": ["Serves 1.5.", "Thin."], "b": ["Serves 2.5.", "Thin."]}
    assert merged_warnings(warnings) == ["a: Serves 1.5.", "a: Thin. Likewise for b.", "b: Serves 2.5."]


def test_a_network_of_the_users_own_tiers_can_be_searched(tmp_path: Path):
    (path := tmp_path / "job.json").write_text(json.dumps(serving(system={"tiers": [{"gb_s_per_gpu": 100}]}, rate=3)))
    done = CliRunner().invoke(commands, ["search", str(path), "--top", "1", "--format", "json"], catch_exceptions=False)
    assert json.loads(done.stdout)["plans"][0]["gpus"] == 1


BARELY_FITS = serving(gpu="rtx-4090", input_len=46_000, output_len=20, rate=0.02, requests=40)


def test_a_winner_does_not_fit_by_less_than_the_forecasts_error():
    one_gpu = predict(BARELY_FITS)
    assert one_gpu.fits and one_gpu.kv_cache_gib - one_gpu.kv_gib_per_request < 0.5
    found = search(BARELY_FITS, top=1)
    best = found.plans[0]
    assert best.gpus == 2 and best.kv_cache_gib - best.kv_gib_per_request > 1 and found.margin.is_kept
    assert "A fleet of 1 GPU would cost 50% less" in found.warnings[0]
    assert search(BARELY_FITS | {"system": {"gpu": "rtx-4090", "headroom_gib": 0}}, top=1).plans[0].gpus == 1


@pytest.mark.parametrize("load", [{}, {"rate": None, "concurrency": 1}])
def test_gpus_that_barely_hold_the_context_are_shown_as_tight(load):
    job = with_serve(BARELY_FITS, **load) | {"system": {"gpu": "rtx-4090", "gpus": 1}}
    found = search(job, top=1)
    assert found.plans[0].gpus == 1 and not found.margin.is_kept and "margin of memory" in found.warnings[0]
    assert "It is tight" in fleet_text(found)


def test_a_pipeline_that_ties_with_the_winner_gets_no_more_replicas_than_it_needs():
    rows = search(serving("llama-3.1-70b", rate=0.1, requests=40), top=3).plans
    assert [(each.job.plan.tp, each.job.plan.pp, each.gpus) for each in rows] == [(2, 1, 2), (1, 2, 2), (4, 1, 4)]


def test_a_fleet_with_a_long_queue_holds_under_other_seeds():
    plan = {"tp": 8, "pp": 1, "ep": 8, "attention_dp": False}
    serve = {"input_len": 1000, "output_len": 300, "rate": 20, "max_tpot_s": 0.04}
    best = search(serving("glm-4.5-air", plan, "mi300x", "sglang", **serve), top=1).plans[0]
    assert not any(misses(best, seed=seed) for seed in range(10, 20))


def test_replicas_of_one_gpu_are_not_warned_of_their_collectives():
    replicas, split = (predict(serving(gpu="l40s", plan={name: 2})).warnings for name in ("dp", "tp"))
    assert "collectives" in " ".join(split) and "collectives" not in " ".join(replicas)


def test_the_cost_of_the_margin_is_worked_out_with_a_budget_that_was_raised():
    plan = {"tp": 8, "pp": 1, "ep": 8, "attention_dp": True}
    serve = {"input_len": 4096, "output_len": 1024, "rate": 200, "max_ttft_s": 2, "max_tpot_s": 0.03}
    found = search(serving("deepseek-v3", plan, "gb200", "sglang", **serve), top=1)
    best = found.plans[0]
    assert best.job.serve.max_batch_tokens > 16384 / 8
    assert found.margin.gpus_without <= 0.9 * best.gpus + 8


@pytest.mark.parametrize("software", ["sglang", "vllm"])
def test_a_capped_batch_saturates_at_what_a_long_overload_delivers(software):
    serve = {"input_len": 200, "output_len": 300, "max_batch_size": 128}
    job = serving("qwen3-30b-a3b", {"tp": 2}, software=software, rate=1, **serve)
    most = (lone := predict(job)).max_requests_per_s
    under, over = (predict(with_serve(job, rate=share * most, requests=12_000)) for share in (0.95, 1.1))
    assert over.requests_per_s == pytest.approx(most, rel=0.05)
    # A queue that kept a share of the arrivals would hold that share of half of them, on average (Little's law).
    under_kept, over_kept = (each.ttft_s * each.requests_per_s / (12_000 / 2) for each in (under, over))
    assert under_kept < 0.01 and over_kept > 1 - 1.05 / 1.1
    if software == "vllm":  # Kingman's bound on the wait. SGLang's requests get slower as their prompts come apart.
        assert under.ttft_s < lone.ttft_s + 1 / (2 * under.requests_per_s * (1 - 0.95))
