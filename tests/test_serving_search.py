"""Sizing a fleet, and the `serve` command."""

import json

import pytest
from click.testing import CliRunner
from serving_jobs import serving

from flopcast import InputError, predict, search
from flopcast.base.notes import Notes
from flopcast.cli.commands import flopcast
from flopcast.job.validate import checked_job
from flopcast.report.fleet import fleet_text
from flopcast.workloads.serving.forecast import Fleet
from flopcast.workloads.serving.replica import Degrees
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.search.cheapest import cheapest_fleet
from flopcast.workloads.serving.search.guesses import Guesses
from flopcast.workloads.serving.search.space import splits
from flopcast.workloads.serving.search.trials import Candidate, Trials
from flopcast.workloads.serving.steps import StepTimer

LIMITS = {"max_ttft_s": "300ms", "max_tpot_s": "12ms"}


def command(text):
    return CliRunner().invoke(flopcast, ["serve", *text.split()], catch_exceptions=False)


def with_replicas(result, replicas):
    job = result.to_dict()["job"]
    return predict(job | {"plan": job["plan"] | {"dp": replicas}, "system": job["system"] | {"gpus": None}})


@pytest.mark.slow
@pytest.mark.parametrize(("statistic", "suffix"), [("mean", "_s"), ("p99", "_p99_s")])
def test_without_a_margin_every_row_meets_every_limit_and_one_replica_fewer_does_not(statistic, suffix):
    def meets(result):
        return getattr(result, f"ttft{suffix}") <= 0.3 and getattr(result, f"tpot{suffix}") <= 0.012

    plans = search(serving(plan={"pp": 1}, rate=100, limits_on=statistic, spare_capacity=0, **LIMITS), top=2).plans
    assert len(plans) == 2 and [each.gpus for each in plans] == sorted(each.gpus for each in plans)
    for plan in plans:
        assert meets(plan) and not plan.overloaded
        assert predict(plan.job).tpot_s == plan.tpot_s
        assert not meets(with_replicas(plan, plan.job.plan.dp - 1))


def test_no_plain_plan_is_cheaper_than_the_winner():
    best = search(serving(concurrency=200, **LIMITS), top=1).plans[0]
    results = [predict(serving(plan={"tp": tp, "dp": dp}, concurrency=200)) for tp in (1, 2, 4) for dp in range(1, 17)]
    passing = [each for each in results if each.ttft_s <= 0.3 and each.tpot_s <= 0.012]
    assert best.tokens_per_s_per_gpu >= max(each.tokens_per_s_per_gpu for each in passing) * (1 - 1e-9)


def test_a_smaller_batch_meets_a_limit_that_a_full_one_cannot():
    best = search(serving(plan={"tp": 1}, concurrency="max", max_tpot_s=0.015), top=1).plans[0]
    assert best.tpot_s <= 0.015 < predict(serving(concurrency="max")).tpot_s


def test_prices_decide_between_gpus():
    def winner(price):
        others = [{"gpu": "b200", "usd_per_gpu_hour": price}]
        return search(
            serving(plan={"tp": 1}, system={"usd_per_gpu_hour": 2}, rate=200, other_gpus=others), top=1
        ).plans[0]

    assert (winner(2.5).gpu_name, winner(20).gpu_name) == ("b200", "h100-sxm")
    with pytest.raises(InputError, match="give one for each"):
        search(serving(rate=1, other_gpus=[{"gpu": "b200"}]))


def test_a_named_gpu_that_has_no_plan_in_the_list_is_accounted_for():
    others = [{"gpu": gpu, "usd_per_gpu_hour": 50} for gpu in ("h200", "l4", {"base": "a100", "memory_gb": 8})]
    load = {"concurrency": 1, "max_tpot_s": 0.02, "other_gpus": others}
    found = search(serving(plan={"tp": 1, "pp": 1}, system={"usd_per_gpu_hour": 2}, **load), top=1)
    dear, slow, small = found.warnings
    assert dear.startswith("On h200-sxm") and "1 GPU and $" in dear
    assert slow.startswith("On l4") and "max_tpot_s" in slow  # 16 GB at 300 GB/s take 53 ms
    assert small.startswith("On a100") and "memory" in small
    assert fleet_text(found).count("\nOn ") == 3


def test_a_deployment_that_does_not_fit_gets_one_list_of_fixes():
    found = search(serving(plan={"tp": 1}, system={"gpu": {"base": "h100", "memory_gb": 16}}, concurrency=1))
    text = fleet_text(found)
    assert found.closest.would_fit and "Changes that fit" in text and "Would fit" not in text


def test_separate_pools_are_each_as_small_as_they_can_be():
    pools = {"tp": 1, "pp": 1, "prefill": {"tp": 1, "pp": 1}}
    best = search(serving(plan=pools, rate=100, spare_capacity=0, **LIMITS), top=1).plans[0]
    plan = best.to_dict()["job"]["plan"]
    assert best.ttft_s <= 0.3 and best.tpot_s <= 0.012 and best.gpus == plan["dp"] + plan["prefill"]["dp"]
    for smaller in ({"dp": plan["dp"] - 1}, {"prefill": {"dp": plan["prefill"]["dp"] - 1}}):
        result = predict(serving(plan=plan | smaller, rate=100))
        assert result.overloaded or result.ttft_s > 0.3 or result.tpot_s > 0.012


def test_the_frontier_trades_speed_for_throughput():
    found = search(serving(max_tpot_s=0.01))
    users, gpus = ([getattr(each, f"tokens_per_s_per_{name}") for each in found.frontier] for name in ("user", "gpu"))
    assert len(users) > 5 and users == sorted(users, reverse=True) and gpus == sorted(gpus) and users[-1] >= 100
    assert found.plans[0].tokens_per_s_per_gpu == pytest.approx(gpus[-1])
    point = found.frontier[2]
    assert 1 / predict(serving(plan=point.plan, concurrency=point.concurrency)).tpot_s == pytest.approx(users[2])


@pytest.mark.parametrize(("field", "other"), [("max_tpot_s", "max_ttft_s"), ("max_ttft_s", "max_tpot_s")])
def test_limits_that_nothing_meets_name_the_one_that_binds(field, other):
    found = search(serving(rate=5, **{field: "0.5ms", other: 10}))
    assert not found.plans and found.unmet.field == f"serve.{field}" and field in found.warnings[0]
    assert found.closest.job.serve.rate == 5
    assert search(serving(rate=0.01, **{field: 1.05 * found.unmet.best}), top=1).plans


def test_a_limit_out_of_reach_gets_a_small_fleet_near_the_best_time():
    job = serving(plan={"tp": 1, "pp": 1}, input_len=8192, output_len=16, rate=10, max_ttft_s="10ms")
    found, lone_s = search(job), predict(job | {"serve": job["serve"] | {"rate": 0.001}}).ttft_s
    assert lone_s < found.closest.ttft_s < 1.4 * lone_s and "It would take" in found.warnings[1]
    # An M/D/1 queue that is busy for a fifth of the time adds only an eighth to it.
    assert found.closest.gpus < 10 * lone_s / 0.2


def test_a_wide_replica_is_tried_with_a_tiny_token_budget():
    """Every rank waits for a chunk of any rank's prompt, so only tiny chunks keep TPOT low."""
    plan = {"tp": 16, "ep": 16, "attention_dp": True, "pp": 1}
    job = serving("deepseek-v3", plan, "gb200", input_len=4096, output_len=256, rate=40, max_tpot_s="40ms")
    service = Service(checked_job(job), Notes())
    base = Candidate(service, Fleet(Degrees(16, 1, 16, 1, True), 1))
    tiny = {"max_batch_tokens": 128, "max_batch_size": 128, "rate": 10}
    by_hand = predict(job | {"serve": job["serve"] | tiny})
    assert by_hand.tpot_s < 0.04 and not by_hand.overloaded
    assert Guesses(Trials(service.serve, 0.0), base, "both").best_rate() > 10


def test_no_stage_of_a_searched_pipeline_straddles_two_machines():
    """SGLang gives each machine whole stages, or an equal part of one."""
    job = checked_job(serving("deepseek-v3", gpu="gb200", software="sglang", rate=1))
    widths = {each.tp for each in splits(Service(job, Notes()), job.plan, None)}
    assert {1, 2, 4, 8, 72} <= widths and not widths & {3, 5, 6, 7}


def test_too_few_gpus_are_reported_as_overload():
    found = search(serving(system={"gpus": 2}, rate=1000))
    assert not found.plans and found.closest.overloaded and found.unmet.field == "serve.rate"
    assert found.unmet.best == pytest.approx(found.closest.max_requests_per_s)


def test_when_nothing_fits_nearby_jobs_do():
    found = search(serving("llama-3.1-70b", system={"gpus": 1}, concurrency=4))
    assert not found.plans and not found.closest.fits
    assert {"more GPUs", "serve.weights=int4"} <= {each.change for each in found.fixes}
    assert all(predict(each.job).fits for each in found.fixes)


def test_a_fleet_for_a_trace_meets_the_limits_on_all_of_it(tmp_path):
    trace = tmp_path / "bursts.csv"
    rows = (
        f"{index // 200 * 2 + index % 200 / 400},{500 + index * 37 % 1000},{20 + index % 90}\n" for index in range(4000)
    )
    trace.write_text("arrival_s,input_len,output_len\n" + "".join(rows))
    best = search(
        serving(plan={"tp": 1, "pp": 1}, trace=trace, limits_on="p90", max_ttft_s=0.3, spare_capacity=0), top=1
    ).plans[0]
    assert best.ttft_p90_s <= 0.3 < with_replicas(best, best.job.plan.dp - 1).ttft_p90_s


def test_a_plan_and_a_concurrency_give_that_deployment():
    done = command("llama-3.1-8b --gpu h100 --input-len 1k --output-len 128 --concurrency 32 --tp 2 --format json")
    (plan,) = json.loads(done.stdout)["plans"]
    assert plan["tpot_s"] == predict(serving(plan={"tp": 2}, concurrency=32)).tpot_s


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpu h200,mi300x --price 3.5,2 --rate 20 --ttft 1s --tpot 30ms --tp 2 --top 2", "$/Mtok"),
        ("--gpu b200 --rate 20 --disaggregated --tp 2 --attention-dp --set plan.prefill.tp=1", "KV transfer"),
        ("--gpu b200 --tp 1 --tpot 10ms", "Frontier"),
        ("--gpu l4 --tp 1 --concurrency 2", "DOES NOT FIT"),
        ("--gpu b200 --tp 1 --rate 2 --tpot 100us", "No deployment meets serve.max_tpot_s"),
    ],
)
def test_tables_fit_80_columns(flags, expected):
    done = command(f"qwen3-30b-a3b --input-len 1k --output-len 64 {flags}")
    assert done.exit_code == 0 and expected in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_bad_input_is_one_line():
    done = command("llama-3.1-8b --gpu h100,h200 --input-len 1k --output-len 64 --rate 3")
    assert (done.exit_code, done.stdout) == (2, "") and done.stderr.startswith("error: --price")


def test_each_row_is_as_small_as_a_search_for_its_split_alone_makes_it():
    job = serving(plan={"pp": 1}, input_len=4096, output_len=64, rate=60, max_ttft_s=2, max_tpot_s=0.01)
    _, *others = search(job, top=3).plans
    assert others
    for row in others:
        alone = search(job | {"plan": {"tp": row.job.plan.tp, "pp": 1}}, top=1).plans[0]
        assert row.job.plan.dp <= alone.job.plan.dp + 1


@pytest.mark.parametrize("software", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("batch", [{"max_batch_size": 64}, {"max_batch_size": 64, "max_batch_tokens": 256}])
def test_the_queueing_model_is_near_the_simulation_and_rules_out_nothing_that_holds(software, batch):
    result = predict(serving(software=software, rate=8, **batch))
    limits = {"max_ttft_s": result.ttft_s, "max_tpot_s": result.tpot_s}
    service = Service(checked_job(serving(software=software, rate=8, **batch, **limits)), Notes())
    candidate = Candidate(service, Fleet(Degrees(), 1))
    guesses = Guesses(Trials(service.serve, 0.0), candidate, "both")
    _, likely, hopeful = guesses.at(guesses.point_of(candidate))
    share = 8 / result.max_requests_per_s
    assert (likely.tpot, likely.rate) == pytest.approx((1, share), rel=0.1)
    assert hopeful.ttft <= 1 and hopeful.tpot <= 1 and hopeful.rate <= share


@pytest.mark.parametrize(
    "degrees", [Degrees(8, 1, 4, 2), Degrees(8, 2, 8, 1, True), Degrees(32, 1, 32, 1, True, True)], ids=str
)
def test_prices_that_splits_share_are_those_of_each_alone(degrees):
    service = Service(checked_job(serving("deepseek-v3", gpu="h200", rate=1)), Notes())
    replica, alike = service.replica(degrees), service.replica(degrees.outside_experts)
    assert StepTimer(replica, alike).prices == StepTimer(replica).prices


def test_a_large_fleet_that_just_misses_is_not_tried_replica_by_replica():
    """A lone prompt takes nearly all of the limit, so hundreds of replicas are needed, and one more gains little."""
    load = {"input_len": 8192, "output_len": 1, "rate": 30}
    lone_s = predict(serving(**load | {"rate": 0.001})).ttft_s
    found = cheapest_fleet(checked_job(serving(plan={"tp": 1, "pp": 1}, max_ttft_s=1.02 * lone_s, **load)))
    assert found.simulated < found.plans[0].gpus / 3
