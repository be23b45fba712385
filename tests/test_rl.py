"""An RL step: its agreement with the training and serving workloads, its arrangements, and its commands."""

import csv
import json
import pickle
import random
import shlex
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import GIB, llama, moe

import flopcast
from flopcast import InputError, predict, search
from flopcast.cli.commands import flopcast as command
from flopcast.interop.timeline.events import events_of
from flopcast.job.edit import settings_of, with_fields
from flopcast.job.schema import Rl
from flopcast.software.stacks import load_stack
from flopcast.workloads.rl.responses import Responses

TRAINER_PHASES = ("rewards", "log_probs", "reference", "values", "critic_update", "update")
# Without the framework's own costs.
PLAIN = {"base": "verl", "trainer_ratio": 1, "update_s": 0, "switch_s": 0, "sync_tensor_s": 0}
SMALL = "gpt2 --gpu h100 --gpus 2 --rollouts 64 --prompt-len 32 --response-len 100 --price 2"


def rl_job(model=None, gpus=4, software="verl", train=None, plan=None, **rl):
    return {
        "model": model or llama(width=2048),
        "system": {"gpu": "h100", "gpus": gpus},
        "software": software,
        "train": train,
        "plan": plan,
        "rl": {"rollouts": 128, "prompt_len": 128, "response_len": 400, **rl},
    }


def run(*words, **options):
    return CliRunner().invoke(command, [*words], catch_exceptions=False, **options)


def random_job(seed):
    rng = random.Random(seed)
    rl = {"algorithm": rng.choice(["grpo", "ppo"]), "response_len": rng.choice([20, 600])}
    rl |= rng.choice([{}, {"colocated": False}, {"steps_off_policy": 1}, {"steps_off_policy": 3}])
    rl |= rng.choice([{}, {}, {"turns": 3, "tool_time_s": 1, "tool_len": 50}, {"trainer": "megatron"}])
    train = rng.choice([{}, {"global_batch": 32}, {"lora_rank": 8}, {"seq_len": 1024}])
    model, software = rng.choice([llama(), moe()]), rng.choice(["verl", "nemo-rl"])
    return rl_job(model, rng.choice([2, 4, 16]), software, train, rng.choice([{}, {}, {"micro_batch": 2}]), **rl)


@pytest.mark.parametrize("seed", range(16))
def test_a_step_is_its_phases_and_its_resolved_job_gives_it_again(seed):
    result = predict(random_job(seed))
    phases_s, trainer_s = result.phases_s, sum(result.phases_s[phase] for phase in TRAINER_PHASES)
    sides_s = max if result.job.rl.steps_off_policy else sum
    assert result.step_time_s == pytest.approx(phases_s["weight_sync"] + sides_s((phases_s["generation"], trainer_s)))
    assert result.step_time_range_s[0] < result.step_time_s < result.step_time_range_s[1]
    assert 0 < result.idle_share < 1 and 0 <= result.tail_s < phases_s["generation"]
    assert result.fits and max(result.memory_gib.values()) <= result.usable_memory_gib
    assert result.training_gpus + (0 if result.job.rl.colocated else result.generation_gpus) == result.gpus
    assert predict(result.to_dict()).to_dict() | {"assumed": []} == result.to_dict() | {"assumed": []}


@pytest.mark.parametrize("seed", range(6))
def test_more_work_never_shortens_a_fixed_arrangement(seed):
    result = predict(random_job(seed))
    rl = result.job.rl
    longer = {"rl.longest_response": 2 * rl.longest_response, "train.seq_len": None, "rl.micro_batch_tokens": None}
    for change in ({"rl.rollouts": 2 * rl.rollouts}, longer, {"rl.update_epochs": 2}, {"rl.reward_time_s": 9}):
        assert predict(with_fields(result.to_dict(), change)).step_time_s >= result.step_time_s, change


@pytest.mark.parametrize(("mean", "spread", "longest"), [(4096, 0.7, 30_000), (3200, 0.7, 4000), (185, 1.5, 192)])
def test_the_lengths_keep_their_mean_under_a_cap(mean, spread, longest):
    lengths = Responses(mean, spread, longest).quantiles(4000)
    assert lengths.mean() == pytest.approx(mean, rel=0.01) and lengths.max() <= longest
    capped = Responses(mean, spread, longest).capped(mean)
    assert capped.mean == pytest.approx(np.minimum(lengths, mean).mean(), rel=0.01)


def test_a_mean_without_a_tail_gets_a_stated_one():
    """As the largest of so many lognormal draws."""
    result, sigma = predict(rl_job(rollouts=512)), np.sqrt(np.log(1 + 0.7**2))
    draws = np.random.default_rng(0).lognormal(np.log(400) - sigma**2 / 2, sigma, (400, 512))
    assert result.job.rl.longest_response == pytest.approx(np.median(draws.max(axis=1)), rel=0.1)
    assert f"rl.longest_response: {result.job.rl.longest_response} (expected among 512)" in result.assumed
    assert predict(rl_job(train={"seq_len": 728})).job.rl.longest_response == 600


@pytest.mark.parametrize("cap", [{"rl.longest_response": 800}, {"train.seq_len": 928}])
def test_a_cap_without_a_mean_gives_half_of_it_and_a_range_that_holds_other_means(cap):
    raw = with_fields(rl_job(colocated=True), cap)
    guessed, short, long = (predict(with_fields(raw, {"rl.response_len": mean})) for mean in (None, 200, 700))
    assert guessed.job.rl.response_len == 400 and "--response-len" in guessed.warnings[0]
    low_s, high_s = guessed.step_time_range_s
    assert low_s < short.step_time_s < long.step_time_s < high_s and not long.warnings
    assert high_s / low_s > 1.5 * long.step_time_range_s[1] / long.step_time_range_s[0]


def test_dapo_generates_three_times_what_it_trains_on_and_has_no_reference():
    fixed = {"longest_response": 800, "generation_tp": 1, "colocated": True, "micro_batch_tokens": 4096}
    fixed |= {"train": {"global_batch": 128}, "plan": {"cp": 1, "zero": 3, "recompute": "full"}}
    grpo, dapo, larger = (predict(rl_job(**fixed, **rl)) for rl in ({}, {"algorithm": "dapo"}, {"rollouts": 384}))
    assert dapo.phases_s["generation"] == pytest.approx(larger.phases_s["generation"], rel=0.01)
    assert dapo.phases_s["update"] == pytest.approx(grpo.phases_s["update"]) and dapo.phases_s["reference"] == 0
    assert predict(rl_job(software="trl", algorithm="dapo")).job.rl.oversampling is None  # it has DAPO's loss alone


def test_the_kv_cache_of_a_replica_with_attention_dp_is_that_of_all_its_gpus():
    jobs = (rl_job(moe(), generation_tp=2, generation_attention_dp=on, colocated=True) for on in (False, True))
    split, apart = (predict(job).kv_cache_tokens for job in jobs)
    assert apart == pytest.approx(split, rel=0.05)


def test_more_gpus_than_were_measured_widen_the_range_without_a_warning():
    small, large = (predict(rl_job(gpus=gpus, colocated=True, generation_tp=1)) for gpus in (8, 64))
    assert large.step_time_s / large.step_time_range_s[0] > small.step_time_s / small.step_time_range_s[0]
    assert not large.warnings and "likely range: wider (verl was measured on 8 GPUs)" in large.assumed
    assert predict(rl_job(software="trl")).warnings == [
        "No measured run covers trl, so the step time has a wider range."
    ]


def test_equal_rollouts_take_what_the_serving_and_training_workloads_say():
    plan, lengths = {"dp": 2, "tp": 1, "pp": 1, "cp": 1, "zero": 1, "recompute": "none"}, {"response_len": 384}
    equal = {"response_spread": 0, "group_size": 1, "generation_tp": 1, "micro_batch_tokens": 512}
    raw = rl_job(None, 2, PLAIN, {"global_batch": 32}, plan, trainer="megatron", **lengths, **equal)
    result, alike = predict(raw), {key: raw[key] for key in ("model", "system")}
    serve = {"input_len": 128, "output_len": 384, "concurrency": 128, "requests": 128}
    served = predict(alike | {"serve": serve, "plan": {"dp": 2}})
    assert result.phases_s["generation"] == pytest.approx(128 * 384 / served.output_tokens_per_s, rel=0.06)
    train = {"seq_len": 512, "global_batch": 32, "fused_cross_entropy": False}
    trained = predict(alike | {"train": train, "plan": plan | {"dp_overlap": True}})
    assert result.phases_s["update"] == pytest.approx(4 * trained.step_time_s, rel=0.01)
    assert 0.25 < result.phases_s["log_probs"] / result.phases_s["update"] < 0.5


def test_one_long_response_holds_up_the_step_and_idles_the_other_replicas():
    even, tailed = (predict(rl_job(response_spread=0, longest_response=n, generation_tp=1)) for n in (400, 8000))
    alone = {"input_len": 128, "output_len": 8000, "concurrency": 1, "requests": 1}
    alone_s = predict({"model": llama(width=2048), "system": {"gpu": "h100"}, "serve": alone}).latency_s
    assert tailed.phases_s["generation"] - even.phases_s["generation"] == pytest.approx(0.95 * alone_s, rel=0.05)
    assert tailed.limited_by == "generation_tail"


def test_a_group_prefills_and_stores_its_prompt_once():
    long_prompts = {"model": "qwen3-8b", "gpus": 8, "rollouts": 512, "prompt_len": 8000, "generation_tp": 1}
    alone, grouped = (predict(rl_job(**long_prompts, response_len=100, group_size=size)) for size in (1, 16))
    assert grouped.phases_s["generation"] < alone.phases_s["generation"] / 2
    assert grouped.phases_s["update"] == pytest.approx(alone.phases_s["update"], rel=0.01)


def test_tool_calls_add_their_time_to_generation_and_their_tokens_to_training():
    quick, slow, wordy = (
        predict(rl_job(turns=4, generation_tp=1, **tool)) for tool in ({}, {"tool_time_s": 10}, {"tool_len": 500})
    )
    assert slow.phases_s["generation"] - quick.phases_s["generation"] == pytest.approx(3 * 10, rel=0.02)
    assert slow.limited_by == "tool_calls" and slow.idle_share > 0.9
    assert wordy.tokens_per_s * wordy.step_time_s == pytest.approx(128 * (128 + 400 + 3 * 500))


def test_ppo_adds_a_critic_which_padding_slows():
    grpo = predict(rl_job())
    packed, padded = (predict(rl_job(algorithm="ppo", padded_critic=pads)) for pads in (False, True))
    assert grpo.phases_s["values"] == grpo.phases_s["critic_update"] == 0
    assert 0.5 < packed.phases_s["critic_update"] / packed.phases_s["update"] < 1  # it has no LM head
    assert padded.phases_s["values"] > 3 * packed.phases_s["values"]
    for software, pads in (("verl", True), ("verl@0.9", False), (None, False)):
        assert predict(rl_job(software=software, algorithm="ppo")).job.rl.padded_critic is pads


def test_offloading_frees_the_trainers_state_for_the_engine_and_costs_its_copies():
    """Llama 3.1 8B has 8.03B parameters, each with 4 bytes of weight and 8 of moments, over 4 GPUs."""
    state_bytes, weights_bytes = 8.03e9 * 12 / 4, 8.03e9 * 4 / 4
    stays, leaves = (
        predict(rl_job("llama-3.1-8b", plan={"zero": 3}, offload_between_phases=on, gpu_memory_utilization=0.5))
        for on in (False, True)
    )
    assert stays.memory_gib["generation"] - leaves.memory_gib["generation"] == pytest.approx(
        state_bytes / GIB, rel=0.02
    )
    assert leaves.host_memory_gib - stays.host_memory_gib == pytest.approx(4 * state_bytes / GIB, rel=0.02)
    copies_s = 2 * (state_bytes + 2 * weights_bytes) / (130e9 / 4)  # for the update, log-probabilities and the sync
    assert leaves.switching_s - stays.switching_s == pytest.approx(copies_s, rel=0.02)


def test_an_engine_that_never_sleeps_keeps_its_share_through_the_update():
    fixed = {"plan": {"cp": 1, "zero": 3, "recompute": "full"}, "micro_batch_tokens": 4096, "colocated": True}
    awake, asleep = (predict(rl_job(**fixed, engine_sleeps=on, offload_between_phases=False)) for on in (False, True))
    assert 0.3 * 80 - 5 < awake.memory_gib["update"] - asleep.memory_gib["update"] < 0.3 * 80
    assert awake.switching_s < 0.1 < asleep.switching_s


def test_padded_micro_batches_cost_what_the_longest_rollouts_would():
    fixed = {"plan": {"micro_batch": 4, "cp": 1, "zero": 3, "recompute": "full"}, "longest_response": 1500}
    padded, longest = (
        predict(rl_job(**fixed, colocated=True, **rl)) for rl in ({"padded": True}, {"response_len": 1500})
    )
    assert padded.phases_s["update"] == pytest.approx(longest.phases_s["update"], rel=0.01)


def test_an_engine_that_is_given_what_the_trainer_holds_does_not_fit():
    result = predict(rl_job("llama-3.1-8b", colocated=True, offload_between_phases=False, gpu_memory_utilization=0.9))
    assert not result.fits and result.memory_gib["generation"] > result.usable_memory_gib
    assert any("set rl.offload_between_phases" in warning for warning in result.warnings)


def test_the_sync_moves_the_whole_model_over_the_slowest_link_but_only_adapters_under_lora():
    thin = {"system.scale_out_gbps_per_gpu": 10}
    raw = with_fields(rl_job("llama-3.1-8b", 16, PLAIN, colocated=False, generation_tp=1), thin)
    least_s = 8.03e9 * 2 / (8 * 10e9 / 8)
    assert least_s < predict(raw).phases_s["weight_sync"] < 2 * least_s
    assert predict(with_fields(raw, {"train.lora_rank": 8})).phases_s["weight_sync"] < least_s / 10


@pytest.mark.parametrize("software", ["nemo-rl", "trl"])
def test_a_framework_that_merges_adapters_syncs_and_generates_as_without_lora(software):
    fixed = {"plan": {"zero": 3, "cp": 1, "tp": 1}, "generation_gpus": 2, "generation_tp": 1}
    whole, merged = (predict(rl_job(software=software, train=train, **fixed)) for train in ({}, {"lora_rank": 8}))
    for phase in ("weight_sync", "generation"):
        assert merged.phases_s[phase] == pytest.approx(whole.phases_s[phase])


@pytest.mark.parametrize("model", [llama(width=2048), moe()])
def test_an_engine_that_applies_adapters_is_slower_and_a_search_says_what_merging_gains(model):
    raw = rl_job(model, train={"lora_rank": 32}, colocated=True, generation_tp=2, response_len=4000)
    found, merged = search(raw), predict(with_fields(raw, {"rl.merge_lora": True}))
    assert found.plans[0].phases_s["generation"] > 1.03 * merged.phases_s["generation"]
    gain = next(gain for gain in found.gains if gain.change == "merged adapters")
    assert gain.step_time_s == pytest.approx(merged.step_time_s)


def test_verls_loss_keeps_the_logits_in_16_bits_where_trls_widens_them():
    """Accelerate returns an fp32 copy of the logits, whose gradient is fp32 too: 10 bytes a logit against 4."""
    train, plan = {"fused_kernels": ["cross_entropy"]}, {"zero": 3, "cp": 1, "recompute": "full"}

    def growth_gib(software):
        raw = rl_job("qwen3-8b", 4, software, train, plan, rollouts=512, colocated=True, offload_between_phases=True)
        jobs = (with_fields(raw, {"rl.micro_batch_tokens": tokens}) for tokens in (8192, 16384))
        small, large = (predict(job).memory_gib["update"] for job in jobs)
        return large - small

    memory = load_stack("transformers").memory  # the figure is what the allocator reserves
    reserved_gib = 6 * 8192 * 151936 / GIB * (1 + memory.allocator_slack + memory.logits_slack)
    assert growth_gib("trl") - growth_gib("verl") == pytest.approx(reserved_gib, rel=0.02)


def test_verl_holds_the_frozen_weights_of_lora_in_fp32_unless_told_otherwise():
    """Its fsdp_config.model_dtype is fp32. Llama 3.1 8B has 8.03B parameters, here over 4 GPUs."""
    raw = rl_job("llama-3.1-8b", train={"lora_rank": 8}, plan={"zero": 3}, colocated=True, offload_between_phases=False)
    wide, narrow = (predict(with_fields(raw, {"train.weight_dtype": each})).memory_gib for each in (None, "bf16"))
    assert wide["weight_sync"] - narrow["weight_sync"] == pytest.approx(8.03e9 * 2 / 4 / GIB, rel=0.02)


def test_the_newest_verl_runs_256_rollouts_at_once_and_a_search_says_what_more_gain():
    found = search(rl_job("qwen3-8b", 4, None, oversampling=16, longest_response=800, generation_tp=4, colocated=True))
    assert found.plans[0].job.rl.max_batch_size == 256  # max_num_seqs in its rollout.yaml
    assert ["rl.max_batch_size=1024"] in [gain.settings for gain in found.gains]


def test_a_changed_framework_keeps_the_costs_that_it_does_not_name():
    own, slower = (
        predict(rl_job(software=each, colocated=True)) for each in ("verl", {"base": "verl", "trainer_ratio": 3})
    )
    assert slower.phases_s["update"] > 1.5 * own.phases_s["update"] and slower.switching_s > 1


def test_fp8_rollouts_gain_about_what_verl_reports():
    """Its docs on fp8 give 12 to 18 % for Qwen3 8B on 8 H100. They state neither the tp nor the mean length."""
    raw = rl_job("qwen3-8b", 8, rollouts=512, group_size=16, response_len=2000, generation_tp=2, colocated=True)
    bf16, fp8 = (predict(with_fields(raw, {"rl.generation_weights": each})) for each in ("bf16", "fp8"))
    assert 1.08 < bf16.phases_s["generation"] / fp8.phases_s["generation"] < 1.25


def test_an_moe_under_trl_trains_with_fsdp():
    assert predict(rl_job(moe(), software="trl")).job.rl.trainer == "fsdp"


def test_a_search_lists_the_settings_that_it_does_not_search_only_if_they_beat_its_winner():
    changes = {gain.change for gain in search(rl_job("qwen3-8b", 8, rollouts=512, prompt_len=4000)).gains}
    assert "the Megatron trainer" in changes
    assert "an engine that never sleeps" in {gain.change for gain in search(rl_job()).gains}
    kept = search(rl_job(trainer="fsdp", engine_sleeps=True))
    assert not {gain.change for gain in kept.gains} & {"the Megatron trainer", "an engine that never sleeps"}


@pytest.mark.parametrize("lag", [0, 2])
def test_no_split_or_layout_beats_the_one_that_is_chosen(lag):
    raw = rl_job(gpus=6, rollouts=240, steps_off_policy=lag, plan={"cp": 1})
    fixed = [(gpus, tp) for gpus in range(1, 6) for tp in (1, 2, 4) if gpus % tp == 0]
    others = [predict(with_fields(raw, {"rl.generation_gpus": gpus, "rl.generation_tp": tp})) for gpus, tp in fixed]
    assert predict(raw).step_time_s <= min(other.step_time_s for other in others)


def test_each_gain_is_what_its_settings_give():
    raw = rl_job(colocated=True) | {"system": {"gpu": "h100", "gpus": 4, "usd_per_gpu_hour": 2}}
    found = search(raw)
    best = found.plans[0]
    assert [plan.step_time_s for plan in found.plans] == sorted(plan.step_time_s for plan in found.plans)
    assert best.cost_usd == pytest.approx(1000 * best.step_time_s / 3600 * 4 * 2)
    assert {"1 step off-policy", "fp8 rollouts", "a cap of 768 tokens"} <= {gain.change for gain in found.gains}
    for gain in found.gains:
        assert predict(with_fields(raw, settings_of(gain.settings))).step_time_s == pytest.approx(gain.step_time_s)
        assert gain.speedup == pytest.approx(best.step_time_s / gain.step_time_s)


def test_when_nothing_fits_it_says_what_would():
    raw = rl_job("llama-3.1-70b", gpus=4)
    found = search(raw)
    assert not found.plans and not found.closest.fits
    assert any(fix.change.endswith("GPUs") for fix in found.fixes)
    assert all(predict(with_fields(raw, settings_of(fix.settings))).fits for fix in found.fixes)


def test_experts_over_all_the_gpus_are_spread_over_the_trainers_with_a_warning():
    result = predict(rl_job(moe(), plan={"ep": 4}, steps_off_policy=1))
    assert result.job.plan.ep <= result.training_gpus < 4
    assert f"no GPU for generation, so the forecast is for ep {result.job.plan.ep}," in result.warnings[0]


def test_every_field_acts():
    values = {"algorithm": "ppo", "trainer": "fsdp", "engine": "sglang", "steps": 7, "rollouts": 256, "group_size": 2}
    values |= {"prompt_len": 99, "response_len": 99, "response_spread": 0.1, "longest_response": 999, "turns": 3}
    values |= {"oversampling": 2}
    values |= {"tool_time_s": 1, "tool_len": 99, "reward_time_s": 9, "colocated": False, "generation_gpus": 2}
    values |= {"steps_off_policy": 1, "generation_tp": 1, "generation_ep": 2, "generation_attention_dp": True}
    values |= {"generation_weights": "fp8", "generation_kv_cache": "fp8", "generation_cuda_graphs": False}
    values |= {"max_batch_size": 2, "gpu_memory_utilization": 0.3, "micro_batch_tokens": 2500, "update_epochs": 2}
    values |= {
        "offload_between_phases": True,
        "log_probs": False,
        "reference": False,
        "padded": True,
        "engine_sleeps": False,
    }
    assert {*values, "padded_critic", "merge_lora"} == {*Rl.__struct_fields__}
    raw = rl_job(moe(), plan={"tp": 1, "pp": 1, "cp": 1, "ep": 1}, turns=2, generation_tp=2, colocated=True)
    before, apart = predict(raw), ("generation_gpus", "steps_off_policy")
    for name, value in values.items():
        after = predict(with_fields(raw, {"rl.colocated": name not in apart, f"rl.{name}": value}))
        assert (after.hours, after.memory_gib) != (before.hours, before.memory_gib), name


def test_fields_without_an_effect_are_reported():
    result = predict(rl_job(tool_time_s=2, padded_critic=True, merge_lora=True, train={"capacity_factor": 2}))
    idle = {warning.split()[0] for warning in result.warnings if "no effect" in warning}
    assert idle == {"rl.tool_time_s", "rl.padded_critic", "rl.merge_lora", "train.capacity_factor"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"train.global_batch": 48},
            r"128 = 2 x train.global_batch 48 \+ 32 left over; use 144 rollouts, or a global_b",
        ),
        ({"rl.group_size": 5}, "128 is not a multiple of group_size 5; use 130"),
        ({"train.global_batch": 2, "plan.dp": 4}, "global_batch 2 is not a multiple of dp 4"),
        ({"rl.longest_response": 300}, "300 is below the mean"),
        ({"train.seq_len": 512}, "cannot hold a prompt of 128 and a response of 400 tokens; raise it to 528"),
        ({"rl.colocated": True, "rl.steps_off_policy": 1}, "needs separate GPUs"),
        ({"rl.generation_gpus": 4}, "leave none of system.gpus 4"),
        ({"rl.generation_tp": 3, "rl.colocated": True}, "4 generating GPUs are not a multiple of 3"),
        ({"rl.generation_weights": "fp9"}, "^rl.generation_weights: unknown"),
        ({"rl.engine": "vlm"}, "^rl.engine: unknown .* nearest: vllm"),
        ({"software": "megatron"}, "unknown RL framework"),
        ({"software": "trl", "rl.trainer": "megatron"}, "rl.trainer: TRL's GRPOTrainer has no megatron"),
        ({"software": "trl", "rl.algorithm": "ppo"}, "rl.algorithm: TRL's GRPOTrainer has no ppo"),
        ({"system.gpus": None}, "system.gpus: missing"),
        ({"rl.rollouts": None}, "--rollouts 2048"),
        ({"rl.response_len": None}, "rl.response_len: missing; .* --response-len 4k"),
        ({"plan": {"dp": 1, "cp": 1}, "rl.generation_gpus": 1}, "the trainer's share of 3 GPUs[; ]"),
        ({"train.steps": 10}, "give rl.steps"),
        ({"serve.input_len": 10}, "an RL job has no use for it"),
        ({"model": "whisper-large-v3"}, "needs a decoder"),
    ],
)
def test_bad_input_is_refused_with_its_arithmetic(fields, message):
    with pytest.raises(InputError, match=message):
        predict(with_fields(rl_job(), fields))


def test_the_command_prints_text_json_and_csv_and_its_stored_result_runs():
    words = ["rl", *shlex.split(SMALL)]
    text, stored, rows = (run(*words, "--format", form).stdout for form in ("table", "json", "csv"))
    best = json.loads(stored)["plans"][0]
    assert max(map(len, text.splitlines())) <= 80
    assert all(word in text for word in ("GPUs idle for", "GPU-hours", "Limit", "Memory", "What would gain"))
    assert len(text.splitlines()) <= 30 and "weight sync" in run(*words, "--details").stdout
    assert float(next(csv.DictReader(rows.splitlines()))["phases_s.update"]) == best["phases_s"]["update"]
    again = run("run", "-", "--set", "rl.steps=2k", "--format", "json", input=stored)
    assert json.loads(again.stdout)["cost_usd"] == pytest.approx(2 * best["cost_usd"])
    assert run("search", "-", input=stored).stdout.startswith("GRPO of gpt2 on 2 x h100-sxm")


@pytest.mark.parametrize("words", ["whatif", "export --to megatron", "run --layer-graph out.dot"])
def test_commands_that_cannot_take_an_rl_job_say_so(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.json").write_text(json.dumps(rl_job()))
    done = run(*words.split(), "job.json")
    assert done.exit_code == 2 and "RL job" in done.stderr


@pytest.mark.parametrize("study", [flopcast.fewest_gpus, flopcast.largest_batch, flopcast.longest_sequence])
def test_questions_about_training_refuse_an_rl_job(study):
    with pytest.raises(InputError, match="for an RL job"):
        study(rl_job())


def test_sweeps_and_validation_take_rl_jobs():
    rows = flopcast.sweep(rl_job(), {"rl.steps_off_policy": [0, 1]}, workers=1).rows
    expected_s = [predict(rl_job(steps_off_policy=lag)).step_time_s for lag in (0, 1)]
    assert [row["step_time_s"] for row in rows] == expected_s and rows[1]["generation_gpus"] < 4
    case = {"job": rl_job(), "measured": {"step_time_s": 2 * expected_s[0], "phases_s.update": 1}}
    assert flopcast.validate([case]).cases[0].comparisons[0].error_percent == pytest.approx(-50)
    with pytest.raises(InputError, match="fitted to training and serving runs"):
        flopcast.calibrate([case])


@pytest.mark.parametrize("lag", [0, 1])
def test_the_timeline_fills_the_step_and_shows_the_idle_tail(lag):
    result = pickle.loads(pickle.dumps(predict(rl_job(steps_off_policy=lag, generation_tp=1, response_len=2000))))
    spans = [span for track in events_of(result).tracks for span in track.spans]
    assert max(span.end_s for span in spans) == pytest.approx(result.step_time_s)
    ends_s = [span.end_s for span in spans if span.kind == "generation"]
    assert len(ends_s) == result.generation_gpus
    assert min(ends_s) < max(ends_s) == pytest.approx(result.phases_s["weight_sync"] + result.phases_s["generation"])


def test_the_report_and_the_timeline_are_written(tmp_path):
    for package in ("jinja2", "vl_convert", "perfetto"):
        pytest.importorskip(package)
    page, trace = tmp_path / "out.html", tmp_path / "out.pftrace"
    assert run("rl", *shlex.split(SMALL), "--report", str(page), "--timeline", str(trace)).exit_code == 0
    assert all(title in page.read_text() for title in ("One step", "Unfinished rollouts", "What would gain"))
    assert b"weight sync" in trace.read_bytes()


def test_measured_steps_hold_their_targets(shared):
    files, own = sorted(shared.glob("measured/rl/*.jsonl")), shlex.join([sys.executable, "-m", "flopcast"])
    score = [sys.executable, shared / "tools/score", *files, "--command", own]
    done = subprocess.run(score, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "nemo-rl" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("prompt_len", "response_len", "generation_s"), [(118, 314, 26.8), (138, 414, 27.0)])
def test_generation_with_adapters_is_near_that_of_runs_from_another_source(prompt_len, response_len, generation_s):
    """The last steps of the two math/Qwen2.5-7B logs in eric-haibin-lin/verl-data, which no constant is fitted to."""
    lengths = {"rollouts": 320, "prompt_len": prompt_len, "response_len": response_len, "longest_response": 512}
    engine = {"generation_tp": 2, "gpu_memory_utilization": 0.2, "generation_cuda_graphs": False, "colocated": True}
    result = predict(rl_job("qwen2.5-7b", 8, train={"lora_rank": 32}, group_size=5, **lengths, **engine))
    assert result.phases_s["generation"] == pytest.approx(generation_s, rel=0.25)


def test_fsdp_gathers_each_adapter_on_its_own_so_that_short_passes_wait_for_the_host():
    """The last step of math/Qwen2.5-14B-bsz64_8-prompt1024-resp512-score0.6931.log there, which sets no constant."""
    sizes = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48, "vocab_size": 152064}
    model = {"model_type": "qwen2", "num_attention_heads": 40, "num_key_value_heads": 8, **sizes}
    lengths = {"rollouts": 320, "group_size": 5, "prompt_len": 118, "response_len": 279, "longest_response": 512}
    train, plan = {"global_batch": 320, "lora_rank": 32}, {"dp": 8, "zero": 3, "recompute": "full", "micro_batch": 8}
    raw = rl_job(model, 8, "verl", train, plan, generation_tp=8, offload_between_phases=True, **lengths)
    phases_s = predict(raw).phases_s
    assert (phases_s["reference"], phases_s["update"]) == pytest.approx((1.89, 12.57), rel=0.1)
    assert phases_s["log_probs"] == pytest.approx(3.79, rel=0.25)
    assert predict(with_fields(raw, {"train.sharding_library": "fsdp2"})).phases_s["update"] < 0.7 * 12.57


def test_a_run_from_another_source_lies_in_the_range():
    """Step 105 of gsm8k/qwen2-7b-fsdp2.log in eric-haibin-lin/verl-data, which no constant is fitted to.

    Its MFU implies an H20, and its memory the 141 GB one. The step leaves out validation and the checkpoint.
    """
    lengths = {"rollouts": 5120, "group_size": 5, "prompt_len": 93, "response_len": 153, "longest_response": 615}
    engine = {"generation_tp": 2, "gpu_memory_utilization": 0.6, "generation_cuda_graphs": False}
    train, plan = (
        {"global_batch": 1280, "sharding_library": "fsdp2"},
        {"zero": 3, "recompute": "none", "micro_batch": 40},
    )
    raw = rl_job("qwen2.5-7b", 8, "verl", train, plan | {"dp": 8}, offload_between_phases=True, **lengths, **engine)
    result = predict(with_fields(raw, {"system.gpu": {"base": "h20", "memory_gb": 141}}))
    assert result.fits and result.step_time_range_s[0] < 140.5 < result.step_time_range_s[1]
    measured_s = {"generation": 32.3, "log_probs": 21.4, "reference": 21.2, "update": 64.5}
    assert {phase: result.phases_s[phase] for phase in measured_s} == pytest.approx(measured_s, rel=0.35)
