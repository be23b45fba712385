"""What a fleet search chooses beside the split: formats, GPUs, machines, routers, and replicas by the hour."""

import json
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner
from serving_jobs import serving

from flopcast import InputError, export_launch, predict, search
from flopcast.base.notes import Notes
from flopcast.cli.commands import flopcast as commands
from flopcast.job.schema import Plan
from flopcast.job.validate import checked_job
from flopcast.report.fleet import fleet_text
from flopcast.report.fleet_page import fleet_page, fleet_plots
from flopcast.workloads.serving.resolve import Service
from flopcast.workloads.serving.search.rental import Nodes
from flopcast.workloads.serving.search.space import splits

ONE_GPU = {"tp": 1, "pp": 1}
SMALL_BATCH = {"max_batch_size": 32, "max_batch_tokens": 2048}  # which is quick to simulate
PRICE = {"usd_per_gpu_hour": 2}


def command(text):
    return CliRunner().invoke(commands, ["serve", *text.split()], catch_exceptions=False)


def test_a_format_that_changes_the_outputs_wins_only_if_it_is_offered_and_is_marked():
    job = serving(plan=ONE_GPU, rate=200, **SMALL_BATCH)
    closed, opened = search(job, top=1), search(job | {"serve": job["serve"] | {"other_weights": ["fp8"]}}, top=1)
    assert closed.plans[0].job.serve.weights == "bf16" and closed.plans[0].changes_outputs is None
    best = opened.plans[0]
    assert (best.job.serve.weights, best.changes_outputs) == ("fp8", ["serve.weights"])
    assert best.gpus < closed.plans[0].gpus and predict(best.job).tpot_s == best.tpot_s
    assert f"With the model as published: {closed.plans[0].gpus} GPUs" in opened.warnings[0]
    assert "fp8*/bf16" in fleet_text(opened) and "changes the model's outputs" in fleet_page(opened).tables[0].note


def test_a_checkpoints_own_format_does_not_change_its_outputs():
    job = serving("gpt-oss-120b", ONE_GPU, "h200", concurrency=4, other_kv_caches=["fp8"])
    marks = {each.job.serve.kv_cache: each.changes_outputs for each in search(job).plans}
    assert marks == {"bf16": None, "fp8": ["serve.kv_cache"]}


def test_a_format_that_a_gpu_lacks_is_left_out_and_an_unknown_one_is_refused():
    found = search(serving(plan=ONE_GPU, gpu="v100", concurrency=2, other_weights=["bf16"]))
    assert [each.job.serve.weights for each in found.plans] == ["fp16"] and "no bf16 rate" in found.warnings[0]
    with pytest.raises(InputError, match=r"serve\.other_weights.*fp9"):
        search(serving(concurrency=2, other_weights=["fp9"]))


def test_the_prefill_pool_gets_the_gpu_that_suits_it():
    """An H200 has an H100's arithmetic, which prompts need, and more memory bandwidth, which decodes do."""
    load = {"rate": 60, "output_len": 400, "max_ttft_s": 0.5, "max_tpot_s": 0.0065, "max_batch_size": 64}
    others = [{"gpu": "h200", "usd_per_gpu_hour": 2.6}]
    job = serving(plan=ONE_GPU | {"prefill": ONE_GPU}, system=PRICE, other_gpus=others, **load)
    best = search(job, top=1).plans[0]
    plan = best.job.plan
    assert (plan.prefill.gpu, best.gpu_name) == ("h100-sxm", "h200-sxm")
    assert best.usd_per_hour == pytest.approx(2 * plan.prefill.dp + 2.6 * plan.dp)
    assert predict(best.job).ttft_s == best.ttft_s


@pytest.mark.parametrize(
    ("gpu", "widest"), [("h200", {24, 32, 48, 64, 72, 96, 128, 144}), ("gb200", {24, 32, 48, 64, 72, 144})]
)
def test_experts_spread_over_whole_nodes_and_past_a_rack_over_whole_racks(gpu, widest):
    service = Service(checked_job(serving("deepseek-v3", gpu=gpu, software="sglang", rate=1)), Notes())
    found = splits(service, Plan(), None)
    assert {each.ep for each in found if each.ep > 16} == widest
    assert min(each.ep for each in found if each.ep_overlap) == {"h200": 16, "gb200": 144}[gpu]


def test_a_domain_of_hundreds_of_gpus_offers_wider_splits():
    job = serving("deepseek-v3", gpu="gb200", software="sglang", system={"nvlink_domain": 288}, rate=1)
    found = splits(Service(checked_job(job), Notes()), Plan(), None)
    assert max(each.ep for each in found) >= 256 and not any(each.ep_overlap for each in found)


@pytest.mark.parametrize(
    ("instance", "replicas", "gpus", "machines"),
    [
        (None, 27, 1, {8: 3, 2: 1, 1: 1}),
        (None, 3, 3, {8: 1, 4: 1}),
        (None, 2, 12, {8: 4}),
        ("p5.48xlarge", 5, 2, {8: 2}),
    ],
)
def test_replicas_are_packed_into_machines_that_can_be_rented(instance, replicas, gpus, machines):
    assert Nodes(8, instance).needed(replicas, gpus) == Counter(machines)


def test_a_fleet_fills_the_instances_that_it_pays_for():
    job = serving(plan=ONE_GPU, system=PRICE, rate=170, **SMALL_BATCH)
    loose, whole = (search(job | {"system": job["system"] | each}, top=1) for each in ({}, {"instance": "p5.48xlarge"}))
    instances = -(-loose.plans[0].gpus // 8)
    assert loose.plans[0].gpus % 8 and whole.plans[0].gpus == 8 * instances
    assert whole.rental.usd_per_hour == whole.plans[0].usd_per_hour == 16 * instances
    assert f"{instances} x p5.48xlarge." in fleet_text(whole)


def test_a_replica_of_three_gpus_is_said_to_leave_one_idle():
    found = search(serving(plan={"tp": 1, "pp": 3}, system=PRICE, rate=1, requests=20), top=1)
    assert "1 machine of 4 GPUs, with 1 GPU idle, at $8.00 an hour" in fleet_text(found)


def test_a_shared_prefix_is_stored_once_and_its_router_saves_gpus():
    load = {"input_len": 16_384, "output_len": 32, "rate": 40, "requests": 400, "max_ttft_s": 0.5, **SMALL_BATCH}
    apart = search(serving(plan=ONE_GPU, **load | {"max_ttft_s": 1.5}), top=1)
    shared = search(serving(plan=ONE_GPU, shared_prefix_len=16_000, prefix_groups=40, **load), top=1)
    best = shared.plans[0]
    assert best.gpus <= apart.plans[0].gpus / 4 and "--" in export_launch(best.job, "vllm").text
    assert shared.other_router.routing == "round-robin" and (shared.other_router.gpus or np.inf) > best.gpus


def test_a_router_that_balances_the_load_needs_fewer_gpus_than_a_random_one():
    job = serving(plan=ONE_GPU, input_len=4096, output_len=8, rate=60, max_ttft_s=0.25, **SMALL_BATCH)
    found = search(job, top=1)
    routed = search(job | {"serve": job["serve"] | {"routing": "least-loaded"}}, top=1)
    assert found.other_router.routing == "least-loaded" and routed.other_router is None
    assert found.other_router.gpus == pytest.approx(routed.plans[0].gpus, abs=1)
    assert routed.plans[0].gpus < found.plans[0].gpus


@pytest.fixture(scope="module")
def day():
    load = {"hourly_rates": [20, 0, 150, 75], "max_ttft_s": 0.3, "max_tpot_s": 0.015, **SMALL_BATCH}
    return search(serving(plan=ONE_GPU, system=PRICE, **load), top=1)


def test_each_hour_gets_the_replicas_that_its_rate_alone_would(day):
    alone = search(day.to_dict()["plans"][0]["job"] | {"plan": ONE_GPU, "system": {"gpu": "h100"}}, top=1)
    quiet, idle, busy, half = day.hourly.hours
    assert busy.replicas == day.plans[0].gpus == alone.plans[0].gpus and day.plans[0].job.serve.rate == 150
    assert idle.replicas == 1 <= quiet.replicas < half.replicas == pytest.approx(busy.replicas / 2, abs=0.5)
    assert idle.attainment is None and 0.5 < half.attainment <= half.fixed_attainment <= 1


def test_an_elastic_fleet_pays_for_its_hours_and_for_starting_replicas(day):
    quiet, idle, busy, half = (each.gpus for each in day.hourly.hours)
    assert day.hourly.fixed_usd == pytest.approx(2 * 4 * busy)
    assert day.hourly.elastic_usd == pytest.approx(2 * (quiet + idle + busy + half + (busy - idle) / 6))


def test_the_hours_are_in_the_text_and_on_the_page_with_their_assumptions(day):
    text, page = fleet_text(day), fleet_page(day)
    assert "by the hour" in text and "10 minutes" in text and max(map(len, text.splitlines())) <= 80
    assert len(page.tables[1].rows) == 4 and any("10 minutes" in each for each in page.assumed)
    assert all(each.build() for each in fleet_plots(day) if each.name.endswith("by_hour"))


def test_a_trace_over_hours_is_sized_hour_by_hour(tmp_path):
    """Half a request a second, but for a minute at 15 in the third hour. The second hour is empty."""
    times_s = np.concatenate((np.arange(0, 400, 2), np.arange(7200, 7260, 1 / 15), np.arange(8600, 9001, 2)))
    (path := tmp_path / "hours.csv").write_text(
        "arrival_s,input_len,output_len\n" + "".join(f"{t:.3f},8000,4\n" for t in times_s)
    )
    found = search(serving(plan=ONE_GPU, trace=str(path), max_ttft_s=1, **SMALL_BATCH), top=1)
    gpus = found.plans[0].gpus
    assert [each.replicas for each in found.hourly.hours] == [1, 1, gpus] and gpus > 3
    assert found.hourly.fixed_gpu_hours == pytest.approx(2.5 * gpus)


@pytest.mark.parametrize("load", [{"rate": 3, "hourly_rates": [1, 2]}, {"hourly_rates": [0, 0]}])
def test_hourly_rates_are_the_only_load_and_not_all_zero(load):
    with pytest.raises(InputError, match="hourly_rates"):
        search(serving(**load))


def test_flags_list_the_choices():
    flags = "--price h100=2,l40s=1 --weights bf16,fp8 --kv-cache bf16,fp8 --hourly-rates 1,2"
    flags += " --max-batch-size 8 --tp 1 --pp 1"
    found = json.loads(command(f"llama-3.1-8b --input-len 64 --output-len 4 {flags} --top 8 --format json").stdout)
    chosen = {
        (each["gpu_name"], each["job"]["serve"]["weights"], each["job"]["serve"]["kv_cache"]) for each in found["plans"]
    }
    assert len(chosen) == 8 and len(found["hourly"]["hours"]) == 2


@pytest.mark.parametrize(
    "flags", ["--price h100=2,l4", "--gpu h100 --price h100=2,l4=1", "--gpu h100 --hourly-rates 1,x"]
)
def test_a_bad_list_is_one_line(flags):
    done = command(f"llama-3.1-8b --input-len 64 --output-len 4 {flags}")
    assert (done.exit_code, done.stdout) == (2, "") and done.stderr.startswith("error:")
