import itertools
import math

import msgspec
import numpy as np
import pytest
from helpers import job, llama, moe, ranked_s, workload
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from flopcast import InputError, predict, search
from flopcast.job.schema import Plan
from flopcast.job.validate import checked_job
from flopcast.software.profile import ANYTHING
from flopcast.software.stacks import stack_names
from flopcast.workloads.training.legality import split_of
from flopcast.workloads.training.pipeline import even_split
from flopcast.workloads.training.search import race, screen, space
from flopcast.workloads.training.search.best import fastest_plan
from flopcast.workloads.training.search.screen import forget_portions
from flopcast.workloads.training.search.space import legal_plans
from flopcast.workloads.training.written_plan import written

DEGREES = ("dp", "tp", "pp", "cp", "ep")


def usable(raw, plan):
    """The forecast, if the plan is possible, can be launched and keeps its margin."""
    try:
        result = predict(raw | {"plan": plan})
    except InputError:
        return None
    launches = raw.get("research") or not any("cannot launch" in each for each in result.warnings)
    return result if result.is_safe and launches else None


def every_plan(gpus, layers):
    """Nested loops that know nothing of the search's own space."""
    degrees = [each for each in range(1, gpus + 1) if gpus % each == 0]
    for dp, tp, pp, cp in itertools.product(degrees, repeat=4):
        if dp * tp * pp * cp != gpus:
            continue
        options = {
            "micro_batch": [1, 2],
            "pipeline": [("1f1b", 1), ("gpipe", 1), ("interleaved", 2)] if pp > 1 else [("1f1b", 1)],
            "zero": [0, 1, 2, 3] if dp * cp > 1 else [0],
            "recomputing": [("none", None), ("selective", None)] + [("full", n + 1) for n in range(layers // pp)],
            "sequence_parallel": [False, True] if tp > 1 else [False],
            "tp_overlap": [False, True] if tp > 1 else [False],
            "cp_style": ["ring", "all-to-all", "all-gather"] if cp > 1 else ["ring"],
            "dp_overlap": [False, True] if dp * cp > 1 else [False],
        }
        for values in itertools.product(*options.values()):
            plan = dict(zip(options, values, strict=True)) | {"dp": dp, "tp": tp, "pp": pp, "cp": cp}
            plan["schedule"], plan["virtual_stages"] = plan.pop("pipeline")
            plan["recompute"], plan["recompute_layers"] = plan.pop("recomputing")
            yield plan


@pytest.mark.slow
@pytest.mark.parametrize(("software", "memory_gib"), [("megatron", 8), ("torchtitan", 12), ("nanotron", 16)])
def test_search_finds_what_nested_loops_find(software, memory_gib):
    gpu = {"base": "h100", "usable_gib": memory_gib}
    raw = job(llama(4, 2048, vocab=8000), gpu, software, {"gpus": 2}, {"global_batch": 2, "seq_len": "32k"})
    times_s = [ranked_s(result) for plan in every_plan(2, 4) if (result := usable(raw, plan))]
    assert ranked_s(search(raw).plans[0]) == pytest.approx(min(times_s), rel=1e-9)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    software=st.sampled_from(stack_names()),
    gpus=st.sampled_from([4, 6, 16]),
    layers=st.sampled_from([5, 6, 8]),
    vocab=st.sampled_from([1000, 128000]),
    memory_gib=st.sampled_from([14, 20, 80]),
    gbps=st.sampled_from([10, 400]),
    fixed=st.sampled_from([{"cp": 1, "micro_batch": 1}, {"tp": 1, "micro_batch": 2}, {"tp": 1, "cp": 1}]),
)
def test_pruned_search_finds_what_brute_force_finds(software, gpus, layers, vocab, memory_gib, gbps, fixed):
    system = {"gpus": gpus, "gpus_per_node": 2, "scale_out_gbps_per_gpu": gbps}
    gpu = {"base": "h100", "usable_gib": memory_gib}
    raw = job(llama(layers, 2048, vocab=vocab), gpu, software, system, {"global_batch": 96}, **fixed)
    if "micro_batch" not in fixed:
        raw["train"]["global_batch"] = 2 * gpus
    check_against_brute_force(raw)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "software", "research", "fixed"),
    [
        (moe(mlp_only_layers=[0]), "megatron", False, {"cp": 1, "zero": 1, "recompute": "none"}),
        (moe(), "torchtitan", False, {"cp": 1, "recompute": "none"}),
        (moe(mlp_only_layers=[0, 1]), "megatron", True, {"cp": 1, "tp": 1, "zero": 1, "recompute": "none"}),
        (llama(4), "megatron", True, {"tp": 2, "zero": 0, "recompute": "none"}),
    ],
    ids=["experts", "experts under fsdp", "experts in research", "research"],
)
def test_pruning_loses_nothing_among_experts_or_in_research(model, software, research, fixed):
    system = {"gpus": 4, "gpus_per_node": 2}
    raw = job(model, "h100", software, system, {"global_batch": 8}, micro_batch=1, **fixed)
    check_against_brute_force(raw | {"research": research})


def test_research_is_never_slower_than_the_default_search():
    raw = job("llama-3.2-1b", system={"gpus": 32}, train={"global_batch": 4})
    assert search(raw | {"research": True}, 1).plans[0].step_time_s <= search(raw, 1).plans[0].step_time_s


def check_against_brute_force(raw):
    work = workload(raw, raw["system"]["gpus"])
    if raw.get("research"):
        work = replace(work, machine=replace(work.machine, stack=replace(work.machine.stack, launch=ANYTHING)))
    (plans,), best_s = legal_plans(work, Plan(**raw["plan"])), {}
    for index in range(len(plans)):
        row = plans.row(index)
        layers = split_of(work, row, None) or even_split(work.layers, row["pp"], row["head_layers"])
        plan = msgspec.to_builtins(written(plans.take([index]), work, list(layers)))
        partial = work.machine.stack.launch.partial_recompute and row["recompute"] == "full"
        for count in range(1, row["recompute_layers"] + 1) if partial else [plan.get("recompute_layers")]:
            if result := usable(raw, plan | {"recompute_layers": count}):
                split = tuple(row[axis] for axis in DEGREES)
                best_s[split] = min(best_s.get(split, math.inf), ranked_s(result))
    top = max(1, min(3, len(best_s)))
    found = search(raw, top)
    safe_s = [ranked_s(each) for each in found.plans if each.is_safe]
    assert safe_s == pytest.approx(sorted(best_s.values())[:top], rel=1e-9)
    assert found.gap == 0


@pytest.mark.parametrize("software", stack_names())
@pytest.mark.parametrize("model", ["deepseek-v2-lite", "t5-small"])
def test_the_default_search_proposes_only_what_can_be_launched(model, software):
    found = search(job(model, software=software, system={"gpus": 16}, train={"seq_len": 512}, micro_batch=2))
    assert found.plans
    for result in found.plans:
        assert usable(result.to_dict()["job"], result.job.plan).step_time_s == result.step_time_s


@pytest.mark.parametrize("software", stack_names())
def test_results_can_be_launched_and_run_gives_the_same(software):
    found = search(job("llama-3.1-70b", software=software, system={"gpus": 128}, train={"global_batch": 256}))
    # These have only dp, and two micro-batch sizes. The Trainer accumulates the smaller in 131 GiB of whole gradients.
    assert len(found.plans) == {"fsdp": 2, "transformers": 1}.get(software, 5)
    assert [*map(ranked_s, found.plans)] == sorted(map(ranked_s, found.plans))
    for result in found.plans:
        again = usable(result.to_dict()["job"], result.job.plan)
        assert (again.step_time_s, again.peak_memory_gib) == (result.step_time_s, result.peak_memory_gib)


@pytest.mark.parametrize(
    "fixed",
    [
        {"tp": 8},
        {"dp": 2, "recompute": "full"},
        {"recompute": "selective", "dp_overlap": False},
        {"recompute_layers": 4},
        {"schedule": "interleaved"},
        {"schedule": "1f1b", "pp": 4},
        {"virtual_stages": 3},
        {"stage_layers": [17, 15]},
        {"zero": 3, "shard_group": 4},
        {"shard_group": 4},
        {"cp": 2, "cp_style": "all-to-all"},
        {"sequence_parallel": False, "micro_batch": 2},
        {"tp": 2, "tp_overlap": True},
    ],
    ids=str,
)
def test_given_fields_stay_fixed(fixed):
    found = search(job(system={"gpus": 32}, **fixed))
    assert found.plans
    for result in found.plans:
        assert result.to_dict()["job"]["plan"].items() >= fixed.items()


def test_the_fewest_layers_that_keep_the_margin_are_recomputed():
    raw = job(system={"gpus": 8}, train={"seq_len": "16k"}, tp=1, pp=1, cp=1, zero=3, micro_batch=1)
    plan = search(raw).plans[0].to_dict()["job"]["plan"]
    assert 1 < plan["recompute_layers"] < 32
    assert not predict(raw | {"plan": plan | {"recompute_layers": plan["recompute_layers"] - 1}}).is_safe


def test_a_fixed_full_recompute_covers_every_layer():
    best = search(job(system={"gpus": 8}, recompute="full", pp=1)).plans[0]
    assert best.job.plan.recompute_layers == 32


def test_the_last_stage_gives_up_layers_for_a_large_head():
    raw = job("gemma-2-9b", system={"gpus": 7}, train={"seq_len": "8k", "global_batch": 128})
    best = search(raw).plans[0]
    even = search(raw | {"plan": {"stage_layers": [6] * 7}}).plans[0]
    assert best.stages[-1].layers <= 2 and best.step_time_s < 0.8 * even.step_time_s


def test_a_search_in_portions_finds_the_same(monkeypatch):
    raw = job(system={"gpus": 32}, tp=2)
    whole = search(raw)
    monkeypatch.setattr(space, "SKELETONS_AT_ONCE", 50)
    forget_portions()
    in_portions = search(raw)
    assert (in_portions.layouts, in_portions.plans) == (whole.layouts, whole.plans)


@pytest.mark.parametrize("model", ["llama-3.1-8b", "mixtral-8x7b"])
def test_pruning_by_the_rough_bound_loses_no_winner(monkeypatch, model):
    raw = job(model, system={"gpus": 32})
    monkeypatch.setattr(screen, "FIRST_ROUND", 10**9)
    unpruned = search(raw).plans
    monkeypatch.setattr(screen, "FIRST_ROUND", 4)
    assert search(raw).plans == unpruned
    assert fastest_plan(checked_job(raw)).step_time_s == unpruned[0].step_time_s


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama-3.1-8b", "deepseek-v2-lite"])
def test_a_run_of_searches_finds_what_each_finds_alone(model):
    changes = [
        {"gpu": {"base": "h100", "memory_gb": 20}},
        {"gpu": {"base": "h100", "memory_gb_s": 900}},
        {"nvlink_domain": 2},
        {"gpu": "a100"},
    ]
    for change in changes:
        raw = job(model, system={"gpus": 16} | change)
        in_turn = fastest_plan(checked_job(raw))
        forget_portions()
        assert in_turn.job == search(raw, 1).plans[0].job


def test_fixes_pass_over_a_count_of_gpus_that_has_no_layout():
    raw = job("gpt2", system={"gpus": 24, "headroom_gib": 1000}, train={"seq_len": 224, "global_batch": 7})
    assert search(raw | {"software": "megatron-2021"}).plans == []


def test_when_nothing_fits_the_closest_plan_says_by_how_much():
    found = search(job("llama-3.1-405b", system={"gpus": 8}))
    assert (found.plans, found.fitting, found.closest.fits) == ([], 0, False)
    assert found.closest.peak_memory_gib > 18 * 405e9 / 8 / 2**30


def test_a_search_that_runs_out_of_simulations_reports_its_gap(monkeypatch):
    raw = job("llama-3.1-70b", system={"gpus": 512}, train={"seq_len": "8k", "global_batch": 512})
    monkeypatch.setattr(race.Preference, "handicap", lambda _, plans: np.ones(len(plans)))  # the gap is after handicaps
    complete = search(raw)
    monkeypatch.setattr(race, "SIMULATIONS_PER_RESULT", 0)
    cut_short = search(raw)
    assert (complete.gap, complete.warnings) == (0, [])
    assert cut_short.gap > 0 and cut_short.warnings
    assert cut_short.plans[-1].step_time_s * (1 - cut_short.gap) <= complete.plans[-1].step_time_s


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (job(), "system.gpus: missing"),
        (job(system={"gpus": 16}, tp=3), "system.gpus 16 is not a multiple of tp 3"),
        (job(system={"gpus": 24}, tp=3), "32 heads are not a multiple of tp 3"),
        (job(system={"gpus": 8}, train={"global_batch": 12}, dp=8), "global_batch 12 is not a multiple of dp 8"),
        (job(system={"gpus": 128}, software="fsdp"), "global_batch 64 is not a multiple of dp 128"),
        (job(system={"gpus": 8}, software="fsdp", tp=2), "fsdp cannot launch it: it has no tp above 1"),
        (job(system={"gpus": 8}, pp=2, schedule="gpipe"), "no gpipe schedule"),
        (job(system={"gpus": 1000}), "the least dp that 1000 GPUs allow; try --global-batch"),
        (job(system={"gpus": 64}, stage_layers=[10, 11, 11]), "system.gpus 64 is not a multiple of pp 3"),
        (job(system={"gpus": 8}, pp=2, zero=3), "no zero 3 under a pipeline"),
    ],
)
def test_refusals(raw, message):
    with pytest.raises(InputError, match=message):
        search(raw)


@pytest.mark.parametrize("schedule", ["zero-bubble", "dualpipe"])
def test_plans_that_defer_gradients_fit_on_every_rank(schedule):
    raw = job(
        "glm-4.5-air",
        "mi300x",
        system={"gpus": 32},
        train={"seq_len": "32k", "global_batch": 256},
        schedule=schedule,
        pp=8,
    )
    plans = search(raw | {"research": True}).plans
    assert plans
    assert all(each.fits for each in plans)
