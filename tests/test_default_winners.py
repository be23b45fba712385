"""What a default training search recommends is what an expert would launch."""

import json

import pytest
from click.testing import CliRunner
from helpers import job, table_under
from hypothesis import given, settings
from hypothesis import strategies as st

from flopcast import InputError, fewest_gpus, predict, search, strong_scaling
from flopcast.cli.commands import flopcast
from flopcast.job.edit import with_fields
from flopcast.software.stacks import stack_names

README_JOB = job("llama-3.1-70b", system={"gpus": 512}, train={"seq_len": "8k", "global_batch": 512})
MOE_JOB = job("qwen3-30b-a3b", system={"gpus": 32}, train={"global_batch": 1024}, recompute="none", pp=1)
LEAST_MARGIN = 0.05  # four of seven measured runs that were forecast to fit by under 2 % ran out of memory


@st.composite
def realistic_jobs(draw):
    def pick(*options):
        return draw(st.sampled_from(options))

    model, gpus = pick(
        ("llama-3.2-1b", 2), ("llama-3.1-8b", 8), ("mistral-7b", 16), ("qwen3-32b", 32), ("llama-3.1-70b", 64),
        ("deepseek-v2-lite", 8), ("qwen3-30b-a3b", 16), ("mixtral-8x7b", 32),
    )  # fmt: skip
    train = {"seq_len": pick(2048, 8192, 32768), "global_batch": gpus * pick(1, 4)}
    return job(model, pick("h100", "a100", "h200", "b200"), pick(*stack_names()), {"gpus": gpus}, train)


def needed_gib(result):
    return result.peak_reserved_gib + result.non_framework_gib


@settings(max_examples=30)
@given(realistic_jobs())
def test_every_row_has_its_margin_or_is_shown_as_tight(raw):
    found = search(raw, 3)
    only_tight = any(each.startswith(("Every layout", "No layout")) for each in found.warnings)
    for row in found.plans:
        again = predict(row.job)
        assert (again.fits, again.memory_is_tight, row.memory_is_tight) == (True, only_tight, only_tight)
        if not only_tight:
            load = {"train.expert_imbalance": 1.15} if row.job.plan.ep else {}
            uneven = predict(with_fields(row.to_dict()["job"], load))
            assert needed_gib(uneven) + LEAST_MARGIN * uneven.peak_reserved_gib <= row.usable_memory_gib


@settings(max_examples=20)
@given(realistic_jobs(), st.sampled_from([{"tp": 1}, {"tp": 2}, {"pp": 1}, {"pp": 2}, {"cp": 1}, {"micro_batch": 1}]))
def test_a_fixed_flag_never_wins_with_a_plan_that_is_as_simple(raw, fixed):
    try:
        free, pinned = search(raw, 1).plans, search(raw | {"plan": fixed}, 1).plans
    except InputError:  # the stack has no such axis
        return
    if not (pinned and pinned[0].is_safe):
        return
    assert free[0].is_safe
    # A faster plan loses by no more than its range is wider, and a percent for each mechanism that it adds.
    high_s = pinned[0].step_time_range_s[1]
    assert free[0].step_time_s <= high_s * 1.05
    if mechanisms(pinned[0]) <= mechanisms(free[0]):
        assert free[0].step_time_s <= pinned[0].step_time_s * (1 + 1e-9)


def mechanisms(result):
    plan = result.to_dict()["job"]["plan"]
    sizes = ("tp", "cp", "expert_tp", "zero", "shard_group", "schedule", "cp_style", "ep_overlap")
    return {(name, plan.get(name)) for name in sizes} - {("tp", 1), ("cp", 1)} | ({"pp"} if plan["pp"] > 1 else set())


def test_the_margin_has_its_price_and_headroom_overrides_it():
    found, bare = search(README_JOB), search(with_fields(README_JOB, {"system.headroom_gib": 0}))
    winner, gamble = found.plans[0], bare.plans[0]
    assert winner.usable_memory_gib - needed_gib(winner) > 4 > gamble.usable_memory_gib - needed_gib(gamble)
    assert (winner.memory_is_tight, gamble.memory_is_tight, bare.margin_cost) == (False, True, None)
    assert found.margin_cost == pytest.approx(winner.step_time_s / gamble.step_time_s - 1)
    assert found.margin_cost < 0.05
    assert all(needed_gib(each) < 40 for each in search(with_fields(README_JOB, {"system.headroom_gib": 40})).plans)


def test_the_margin_covers_uneven_routing_unless_the_job_states_the_load():
    winner = search(MOE_JOB).plans[0]
    stated = predict(with_fields(winner.to_dict()["job"], {"train.expert_imbalance": 1}))
    uneven = predict(with_fields(winner.to_dict()["job"], {"train.expert_imbalance": 1.15}))
    assert stated.peak_reserved_gib == winner.peak_reserved_gib < uneven.peak_reserved_gib
    assert stated.memory_margin_gib < winner.memory_margin_gib
    assert needed_gib(winner) + winner.memory_margin_gib == pytest.approx(needed_gib(uneven) + uneven.memory_margin_gib)


def only_just(raw, spare_gib):
    """On a GPU that holds the leanest plan with this much to spare."""
    leanest = search(with_fields(raw, {"system.headroom_gib": 1000})).closest
    return with_fields(raw, {"system.gpu": {"base": "h100", "usable_gib": needed_gib(leanest) + 0.46 + spare_gib}})


def test_when_only_tight_plans_exist_they_are_shown_as_such():
    raw = only_just(job(system={"gpus": 4}, train={"global_batch": 8}), 1)
    found = search(raw)
    assert found.plans and all(each.fits and each.memory_is_tight for each in found.plans)
    assert found.margin_cost is None and any("tight" in each for each in found.warnings)
    assert all(each.free_gib > 0.49 for each in found.plans)
    assert strong_scaling(raw, [4]).points[0].outcome == "tight"
    fewest = fewest_gpus(raw)
    assert (fewest.value, [each.outcome for each in fewest.tried if each.value == 4]) == (8, ["tight"])
    assert fewest_gpus(with_fields(raw, {"system.headroom_gib": 0})).value == 4


def test_the_terminal_says_what_the_margin_costs_and_marks_tight_plans():
    command = "train llama-3.1-70b --gpu h100 --gpus 512 --seq-len 8k --batch-tokens 4M"
    assert "the memory margin costs" in CliRunner().invoke(flopcast, f"{command} --details").stdout
    bare = CliRunner().invoke(flopcast, f"{command} --headroom 0").stdout
    assert "TIGHT" in bare and "! tight" in bare


@pytest.mark.parametrize(("batch", "is_clear"), [(16, True), (32, False)])
def test_an_unmeasured_plan_wins_only_if_it_is_clearly_faster(batch, is_clear):
    """No run covers Megatron's ZeRO 3, which adds 6 % to the 6.2 % within which layouts cannot be told apart."""
    raw = job("llama-3.1-8b", system={"gpus": 16}, train={"seq_len": "8k", "global_batch": batch})
    winner, measured, new = (search(raw | {"plan": plan}, 1).plans[0] for plan in ({}, {"zero": 1}, {"zero": 3}))
    assert new.step_time_s < measured.step_time_s
    assert (measured.step_time_s > 1.122 * new.step_time_s) == (winner.job.plan.zero > 1) == is_clear


def test_a_stage_below_a_measured_one_needs_no_warning():
    assert predict(job(software="torchtitan", dp=8, zero=2, dp_overlap=True)).warnings == []


def gains_passed_over(raws, flags):
    """How much faster than the free winner each job is with these flags, where that winner does without them."""
    pairs = [[search(raw | {"plan": plan}, 1).plans[0] for plan in ({}, flags)] for raw in raws]
    plain = [(free, fixed) for free, fixed in pairs if any(getattr(free.job.plan, k) != v for k, v in flags.items())]
    return [free.step_time_s / fixed.step_time_s - 1 for free, fixed in plain]


@pytest.mark.slow
def test_a_near_tie_goes_to_the_simpler_plan():
    sizes = [(gpus, batch) for gpus in (16, 32, 64) for batch in (128, 256, 512)]
    raws = [job("qwen3-32b", "b200", system={"gpus": gpus}, train={"global_batch": n}) for gpus, n in sizes]
    assert 0 < max(gains_passed_over(raws, {"tp": 2})) < 0.02


def test_tensor_parallelism_leaves_an_nvlink_domain_only_if_that_clearly_pays():
    systems = [{"gpus": 2, "gpus_per_node": 1, "scale_out_gbps_per_gpu": round(200 * 1.15**n)} for n in range(16)]
    raws = [job("llama-3.2-3b", system=each, train={"seq_len": "8k", "global_batch": 1}) for each in systems]
    assert 0.01 < max(gains_passed_over(raws, {"tp": 2})) < 0.07


def test_host_memory_is_a_limit():
    """Adam's state and the weights of 405B parameters take 6,048 GiB, and a DGX H100 has 2 TB."""
    raw = job("llama-3.1-405b", software="deepspeed", system={"gpus": 8}, train={"seq_len": 2048, "global_batch": 8})
    raw["plan"] = {"dp": 8, "zero": 3, "offload": "parameters", "recompute": "full"}
    result = predict(raw)
    assert (result.fits, result.usable_host_memory_gib, search(raw).plans) == (False, 2048, [])
    assert result.host_memory_gib == pytest.approx(6048, rel=0.01) and result.free_gib > 0
    for host_gb, tight in ((6144, True), (8192, False)):
        roomy = predict(with_fields(raw, {"system.host_memory_gb": host_gb}))
        assert (roomy.fits, roomy.memory_is_tight) == (True, tight)


def test_a_search_says_when_idle_gpus_or_a_nearby_batch_are_much_faster():
    """Neither 88 GPUs and a batch of 64, nor 64 GPUs and a batch of 122, allow a dp above 8."""
    raw = job("llama-3.1-8b", system={"gpus": 88}, train={"seq_len": "8k", "global_batch": 64})
    found = search(raw)
    [idle] = [each for each in found.nearby if "idle" in each.change]
    assert idle.job.system.gpus == 64 and idle.tokens_per_s > 1.1 * found.plans[0].tokens_per_s
    assert any(idle.change in each for each in found.warnings)

    found = search(job("llama-3.1-8b", system={"gpus": 64}, train={"seq_len": "8k", "global_batch": 122}))
    assert [each.job.train.global_batch for each in found.nearby if each.alters_training] == [128]
    assert search(job("llama-3.1-8b", system={"gpus": 64}, train={"global_batch": 128})).nearby is None


def test_the_fewest_gpus_says_when_a_nearby_batch_needs_fewer():
    raw = job("llama-3.1-8b", software="fsdp", train={"global_batch": 256, "tokens": "100B"}, recompute="full")
    days = search(with_fields(raw, {"system.gpus": 48, "train.global_batch": 240}), 1).plans[0].days
    found = fewest_gpus(raw, deadline_days=1.05 * days)
    [nearby] = found.nearby
    assert (found.value, nearby.job.system.gpus, nearby.job.train.global_batch) == (64, 48, 240)


def test_a_changed_chip_widens_the_range_with_its_distance_from_the_base():
    def width(**figures):
        result = predict(job(gpu={"base": "gb300", **figures}, dp=8, zero=1))
        is_told = any(each.startswith("likely range: wider") for each in result.assumed)
        return result.step_time_range_s[1] / result.step_time_s, is_told

    same, binned, faster, new = (width(**each) for each in ({}, *({"memory_gb_s": n} for n in (8400, 12000, 22000))))
    assert same == pytest.approx(binned) and not same[1]
    assert same[0] < faster[0] < new[0] > 1.3 and faster[1] and new[1]


def memory_runs(shared, suite):
    """Each run's forecast, and whether it ran out of memory."""
    [file] = shared.glob(f"measured/*/{suite}.jsonl")
    cases = map(json.loads, file.read_text().splitlines())
    return [(predict(case["job"]), case["measured"].get("oom", False)) for case in cases]


@pytest.mark.slow
def test_at_most_one_in_twenty_measured_plans_with_the_margin_ran_out_of_memory(shared):
    """The accuracy page counts these runs by verdict, so its table is held here too."""
    rows = {row["Sweep"].split(",")[0]: row for row in table_under("docs/accuracy.md", "The memory margin")}
    runs = {suite: memory_runs(shared, suite) for suite in rows}
    safe = [(result, failed) for result, failed in runs["ultrascale"] + runs["ultrascale-memory"] if result.is_safe]
    fullest = [failed for result, failed in safe if result.free_gib < 2 * result.memory_margin_gib]
    assert len(fullest) >= 10  # enough to say something
    assert sum(fullest) <= len(fullest) / 20 and sum(failed for _, failed in safe) <= len(safe) / 20

    columns = {"Not tight": (True, True), "Tight": (True, False), "Said not to fit": (False, False)}
    for suite, row in rows.items():
        for column, verdict in columns.items():
            failures = [failed for result, failed in runs[suite] if (result.fits, result.is_safe) == verdict]
            assert row[column] == f"{sum(failures)} of {len(failures)}", (suite, column)


def test_scaling_starts_where_the_margin_is_kept():
    raw = job("llama-3.1-8b", system={"gpus": 4}, train={"seq_len": "8k", "global_batch": 8})
    assert strong_scaling(raw, [2]).points[0].outcome == "tight"
    assert [point.gpus for point in strong_scaling(raw).points] == [4]


def test_days_and_dollars_have_the_range_of_the_step():
    result = predict(job(dp=32, zero=1, system={"usd_per_gpu_hour": 2}, train={"tokens": "100B"}))
    latest_days = result.days * result.step_time_range_s[1] / result.step_time_s
    assert f"to {latest_days:#.3g} days)" in str(result) and "(likely $" in str(result)
