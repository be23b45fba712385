import re

import pytest
from helpers import GIB, job, llama

from flopcast import InputError, Job, fewest_gpus, largest_batch, longest_sequence, predict, search, strong_scaling
from flopcast.job.edit import with_fields
from flopcast.models import configs
from flopcast.workloads.training.search import best as searching

MODEL = llama(4, 2048, vocab=8000)


def small(memory_gib, gpus=None, software="megatron", train=None, **plan):
    gpu = {"base": "h100", "usable_gib": memory_gib}
    return job(MODEL, gpu, software, {"gpus": gpus}, {"global_batch": 8, **(train or {})}, **plan)


def data_parallel(memory_gib, gpus=None, **train):
    """A job with a single layout for each size, which `predict` gives without any search."""
    raw = small(memory_gib, gpus, "fsdp", train, zero=3, recompute="none", micro_batch=1, dp_overlap=True)
    return with_fields(raw, {"system.nvlink_domain": 128})  # which leaves no choice of shard_group


def forecast(raw, **fields):
    """None where dp does not divide the batch."""
    try:
        return predict(with_fields(raw, {name.replace("__", "."): value for name, value in fields.items()}))
    except InputError:
        return None


def settings(fix):
    pairs = re.findall(r"([\w.]+)=([\w-]+)", fix.change)
    return {field: None if value == "null" else value for field, value in pairs}


def fields_of(fixes):
    return [set(settings(fix)) for fix in fixes]


def test_each_fix_is_what_its_change_gives():
    raw = job(system={"gpus": 2, "headroom_gib": 4, "usd_per_gpu_hour": 2}, train={"seq_len": "32k", "tokens": "1B"})
    fixes = search(raw).fixes
    assert {field for each in fields_of(fixes) for field in each} >= {
        "system.gpus", "system.gpu", "train.seq_len", "train.grad_dtype", "train.optimizer_dtype",
    }  # fmt: skip
    costs_s = []
    for fix in fixes:
        again, train = predict(fix.job), fix.job.train
        assert again.fits and search(with_fields(raw, settings(fix)), 1).plans[0].job == fix.job
        assert train.seq_len * train.global_batch == 64 * 32768
        assert fix.alters_training == ("train." in fix.change) == ("alters the training" in fix.change)
        assert (fix.cost_usd is None) == (fix.gpu_name != "h100-sxm")
        costs_s.append(again.step_time_s * fix.job.system.gpus / (64 * 32768))
    *own_gpu, other_gpu = fixes  # whose seconds have another price
    assert {fix.gpu_name for fix in own_gpu} == {"h100-sxm"} != {other_gpu.gpu_name}
    assert costs_s[:-1] == sorted(costs_s[:-1])
    assert [fix.gpu_s_per_token for fix in fixes] == pytest.approx(costs_s)
    assert [fix.relative_cost for fix in fixes] == pytest.approx([each / costs_s[0] for each in costs_s])


def test_fixes_change_no_more_than_they_must():
    raw = data_parallel(9, 1, seq_len=16384, global_batch=8)
    fixes = search(raw).fixes
    lengths = (n for n in (8192, 4096, 2048, 1024, 512) if forecast(raw, train__seq_len=n).is_safe)
    assert [fix.job.train.seq_len for fix in fixes if "shorten" in fix.change] == [next(lengths)]


def test_a_fixed_field_that_is_in_the_way_is_freed():
    fixes = search(job(system={"gpus": 8}, train={"global_batch": 8}, tp=1, pp=1, cp=1, zero=0)).fixes
    assert all(each in fields_of(fixes) for each in ({"plan"}, {"plan.zero"}, {"plan.tp"}, {"plan.pp"}))
    assert {"plan.cp"} not in fields_of(fixes)  # at zero 0, it leaves 18 bytes a parameter on every GPU


def test_changes_are_combined_where_none_is_enough():
    # 8.03B parameters take 135 GiB at 18 bytes, 120 with 16-bit gradients, 105 with 16-bit moments and 90 with both.
    # The margin adds a tenth.
    gpu = {"base": "h100", "usable_gib": 115}
    no_offload = {"base": "megatron", "launch": {"offloads": []}}
    raw = job("llama-3.1-8b", gpu, no_offload, {"gpus": 1}, {"seq_len": 512, "global_batch": 1})
    in_place = [each for each in fields_of(search(raw).fixes) if "train.grad_dtype" in each]
    assert in_place == [{"train.grad_dtype", "train.optimizer_dtype"}]


def test_more_gpus_and_shorter_sequences_are_the_last_resort():
    raw = job("llama-3.1-70b", software="nanotron", system={"gpus": 2}, train={"seq_len": "32M", "global_batch": 2})
    assert fields_of(search(raw).fixes) == [{"system.gpus", "train.seq_len", "train.global_batch"}]


def test_another_gpu_is_the_same_vendors():
    fixes = search(job("llama-3.1-70b", "mi250x", system={"gpus": 8}, train={"global_batch": 8})).fixes
    assert {fix.gpu_name for fix in fixes} == {"mi250x", "mi300x"}


def test_fixes_are_there_exactly_when_nothing_fits(monkeypatch):
    assert "fixes" not in search(small(80, 1)).to_dict()
    calls, real = [], searching.fixes_for
    monkeypatch.setattr(searching, "fixes_for", lambda *args: calls.append(args) or real(*args))
    hopeless = job(MODEL, {"bf16_flops": 1e15, "memory_gb": 1, "memory_gb_s": 1000}, "fsdp", {"gpus": 1})
    assert search(hopeless).to_dict()["fixes"] == []
    assert len(calls) == 1


@pytest.mark.parametrize("memory_gib", [6, 7, 9, 80])
def test_the_fewest_gpus_are_the_first_count_that_fits(memory_gib):
    raw = data_parallel(memory_gib, global_batch=120)
    fitting = [n for n in (1, 2, 4, 8, 24, 40, 120) if forecast(raw, system__gpus=n).is_safe]
    found = fewest_gpus(raw)
    assert (found.value, found.best.job.system.gpus) == (fitting[0], fitting[0])


def test_a_deadline_passes_over_counts_without_a_layout():
    raw = data_parallel(80, global_batch=1200, tokens="1T")
    days = {n: each.days for n in (1, 2, 4, *range(8, 129, 8)) if (each := forecast(raw, system__gpus=n))}
    found = fewest_gpus(raw, deadline_days=0.99 * days[48])
    assert found.value == min(n for n in days if days[n] <= 0.99 * days[48]) == 80
    assert [(each.value, each.outcome) for each in found.tried[-5:]] == [
        (48, "too slow"), (56, "no layout"), (64, "no layout"), (72, "no layout"), (80, "fits"),
    ]  # fmt: skip
    assert fewest_gpus(raw, deadline_days=days[48]).value == 48

    missed = fewest_gpus(raw, deadline_days=1e-3, max_gpus=128)
    assert (missed.to_dict()["value"], missed.best) == (None, None)
    assert missed.closest.days == pytest.approx(min(days.values()))


def test_too_few_gpus_for_the_state_is_an_answer():
    found = fewest_gpus(job("llama-3.1-70b", software="fsdp"), max_gpus=8)
    assert (found.value, found.closest.fits, found.closest.job.system.gpus) == (None, False, 8)
    assert found.closest.peak_memory_gib > 16 * 70e9 / 8 / GIB


def test_fixed_degrees_need_not_fill_nodes():
    assert fewest_gpus(small(80, train={"global_batch": 12}, dp=3, tp=4, pp=1, cp=1)).value == 12


def test_the_largest_batch_is_the_most_that_any_dp_holds():
    plan = {"pp": 1, "cp": 1, "zero": 1, "recompute": "none", "sequence_parallel": True}
    raw = small(24, 4, **plan)
    batches = [
        dp * size
        for dp in (1, 2, 4)
        for size in range(1, 100 // dp)
        if forecast(raw, train__global_batch=dp * size, plan__tp=4 // dp, plan__micro_batch=size).is_safe
    ]
    found = largest_batch(raw)
    assert found.value == max(batches) < 90
    assert found.best.job.plan.dp * found.best.job.plan.micro_batch == found.value


def test_the_longest_sequence_is_within_an_eighth():
    raw = data_parallel(30, 2)
    longest = longest_sequence(raw).value
    assert forecast(raw, train__seq_len=longest).fits
    assert not forecast(raw, train__seq_len=longest * 9 // 8).is_safe
    in_tokens = longest_sequence(with_fields(raw, {"train.batch_tokens": "1M", "train.seq_len": None}))
    assert in_tokens.value == 2 ** (longest.bit_length() - 1)
    assert in_tokens.best.job.train.global_batch * in_tokens.value == 2**20


def test_a_dataset_of_short_examples_does_not_make_every_length_fit():
    with_dataset = data_parallel(30, 2, lengths={"mean": 300, "spread": 0.5}, examples=1000)
    assert longest_sequence(with_dataset).value == longest_sequence(data_parallel(30, 2)).value


def test_a_job_object_may_leave_out_what_is_asked_for():
    found = longest_sequence(Job(model=MODEL, system={"gpu": "h100", "gpus": 2}, software="fsdp"))
    assert found.best.job.train.global_batch == 2
    assert any(each.startswith("train.global_batch: 2") for each in found.assumed)


@pytest.mark.parametrize("question", [largest_batch, longest_sequence])
def test_no_size_fits(question):
    found = question(data_parallel(2, 2))
    assert (found.value, found.best, found.closest.fits) == (None, None, False)


def test_scaling_is_against_the_fewest_that_fit():
    raw = data_parallel(7, 16, global_batch=64)
    results = {n: forecast(raw, system__gpus=n) for n in (1, 4, 16)}
    points = strong_scaling(raw, [16, 1, 3, 4]).points
    assert [(each.gpus, each.outcome) for each in points] == [
        (1, "out of memory"), (3, "no layout"), (4, "fits"), (16, "fits"),
    ]  # fmt: skip
    speedup = results[4].step_time_s / results[16].step_time_s
    assert (points[2].efficiency, points[3].speedup, points[3].efficiency) == pytest.approx((1, speedup, speedup / 4))
    assert [each.gpus for each in strong_scaling(data_parallel(80, 24, global_batch=48)).points] == [1, 2, 4, 8, 16, 24]


def test_a_config_is_read_once_and_keeps_its_warnings(monkeypatch, tmp_path):
    reads, config = [], MODEL | {"v_head_dim": 4}
    monkeypatch.setattr(configs, "read_mapping", lambda path: reads.append(path) or config)
    found = fewest_gpus(small(6, 8) | {"model": tmp_path})
    assert len(found.tried) > len(reads) == 1
    assert [each.split()[0] for each in found.warnings[:2]] == ["system.gpus", "model.v_head_dim"]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: fewest_gpus(small(80), deadline_days=3), "train.tokens: missing"),
        (lambda: fewest_gpus(small(80), deadline_days=-1), "deadline_days: "),
        (lambda: fewest_gpus(small(80, tp=8), max_gpus=4), "max_gpus: 4 is under the 8 GPUs"),
        (lambda: fewest_gpus(small(80, tp=3), max_gpus=48), "16 heads are not a multiple of tp 3"),
        (lambda: fewest_gpus(small(80, train={"global_batch": None})), "^train.global_batch: missing"),
        (lambda: largest_batch(small(80)), "system.gpus: missing"),
        (lambda: largest_batch({"system": {"gpu": "h100"}, "kernel": {"op": "gemm"}}), "^kernel: "),
        (lambda: longest_sequence(small(80, 8, "fsdp", tp=2)), "no tp above 1"),
        (lambda: strong_scaling(small(80)), "system.gpus: missing"),
        (lambda: strong_scaling(small(80), []), "counts: 0 were given"),
        (lambda: strong_scaling(small(80), 8), "counts: expected a list"),
    ],
)
def test_refusals(ask, message):
    with pytest.raises(InputError, match=message):
        ask()


def test_fixes_include_those_that_keep_the_one_gpu():
    train = {"seq_len": 2048, "global_batch": 16}
    fixes = search(job("llama-3.1-8b", "rtx-4090", "deepspeed", {"gpus": 1}, train)).fixes
    assert [(each.job.plan.offload, each.job.plan.zero) for each in fixes if each.job.plan.offload] == [
        ("parameters", 3)
    ]
    fixes = search(job("llama-3.1-70b", system={"gpus": 1}, train=train | {"lora_rank": 16})).fixes
    assert {"train.frozen_dtype"} in fields_of(fixes)


def test_no_fix_asks_for_an_option_that_the_software_lacks():
    """Neither of these has a chunked loss."""
    for software in ("nanotron", "megatron"):
        fixes = search(job("gemma-2-9b", software=software, system={"gpus": 2}, train={"seq_len": "32k"})).fixes
        assert fixes and not any("loss_chunks" in fix.change for fix in fixes)
        before = {each for each in predict(job("gemma-2-9b", software=software)).warnings if "cannot run" in each}
        assert all({each for each in fix.warnings if "cannot run" in each} <= before for fix in fixes)
