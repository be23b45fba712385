import json
import math
from collections import Counter

import pytest
from helpers import batch_behind, job, llama, possible_jobs
from hypothesis import given
from hypothesis import strategies as st

from flopcast import InputError, Job, predict
from flopcast.hardware.catalogue import catalogue_figures
from flopcast.hardware.network import load_fabric
from flopcast.workloads.training.data_parallel import TRANSFERS, dp_communication_s
from flopcast.workloads.training.step import step_time_s
from flopcast.workloads.training.tasks import Tasks

NIC_BYTES_S = 1e9 * load_fabric("infiniband", "").efficiency  # at 8 Gb/s
SPEEDS = (
    *("bf16_flops", "vector_fp32_flops", "memory_gb_s", "l2_mb", "power_w"),
    *("scale_up_gb_s_per_direction", "host_link_gb_s", "network"),
)


@given(possible_jobs(most_rounds=20))
def test_breakdowns_sum_to_totals(raw):
    result = predict(raw)
    parts = [*result.step_breakdown_s.values(), *result.memory_breakdown_gib.values()]
    assert all(math.isfinite(part) and part >= 0 for part in parts)
    assert sum(result.step_breakdown_s.values()) == pytest.approx(step_time_s(Tasks(batch_behind(result))), rel=1e-9)
    assert sum(result.step_breakdown_s.values()) == pytest.approx(result.step_time_s, rel=1e-9)
    assert sum(result.memory_breakdown_gib.values()) == pytest.approx(max(s.peak_memory_gib for s in result.stages))
    assert sum(result.memory_breakdown_gib.values()) == pytest.approx(result.peak_memory_gib)
    assert result.step_time_range_s[0] < result.step_time_s < result.step_time_range_s[1]
    assert 0 < result.mfu < 1


@given(possible_jobs(most_rounds=20), st.sampled_from(SPEEDS), st.sampled_from([1.01, 2, 50]))
def test_faster_hardware_never_slows_a_plan(raw, figure, factor):
    system = dict(raw["system"])
    if figure == "network":
        system["scale_out_gbps_per_gpu"] *= factor
    else:
        system["gpu"] = {"base": system["gpu"], figure: catalogue_figures(system["gpu"]).get(figure, 64) * factor}
    # Where the host sets the pace, a faster GPU only shifts a little of a backward pass between its two tasks.
    slack = 1e-3 if raw["plan"]["schedule"] in ("zero-bubble", "dualpipe") else 1e-9
    assert predict(raw | {"system": system}).step_time_s <= predict(raw).step_time_s * (1 + slack)


@given(possible_jobs())
def test_the_resolved_job_gives_the_same_result_and_assumes_nothing(raw):
    first = predict(raw).to_dict()
    again = predict(json.loads(json.dumps(first["job"]))).to_dict()
    assert not [each for each in again["assumed"] if each.startswith(("plan.", "train.", "model.", "software"))]
    assert again | {"assumed": 0, "warnings": 0} == first | {"assumed": 0, "warnings": 0}


@given(possible_jobs(), st.sampled_from(["tp_overlap", "dp_overlap"]))
def test_overlap_never_costs_time_or_memory(raw, switch):
    off, on = (predict(raw | {"plan": raw["plan"] | {switch: value}}) for value in (False, True))
    assert on.step_time_s <= off.step_time_s * (1 + 1e-9)
    assert on.peak_reserved_gib == off.peak_reserved_gib


def test_zero_3_gathers_each_weight_twice_and_scatters_its_gradient():
    transfers = Counter(
        (each.moment, each.kind) for each in TRANSFERS if 3 in each.zero and each.payload != "gradient shards"
    )
    assert transfers == {
        ("each forward", "all_gather"): 1,
        ("each backward", "all_gather"): 1,
        ("each backward", "reduce_scatter"): 1,
    }


@pytest.mark.parametrize(
    ("plan", "passes"),
    [  # Rajbhandari et al. 2020, section 7, in passes over the 16-bit parameters
        ({"zero": 0}, {"step end": 2}),
        ({"zero": 1}, {"step start": 1, "step end": 1}),
        ({"zero": 2}, {"step start": 1, "each backward": 1}),
        ({"zero": 3}, {"each forward": 1, "each backward": 2}),
    ],
)
def test_zero_traffic(plan, passes):
    raw = job(system={"gpus_per_node": 1, "scale_out_gbps_per_gpu": 8}, train={"grad_dtype": "bf16"}, dp=4, **plan)
    pass_s = 2 * 218_112_000 * (3 / 4) / NIC_BYTES_S  # one layer
    layer_s = {
        moment: times[1, 0] for moment, times in dp_communication_s(batch_behind(predict(raw))).items() if times.any()
    }
    assert layer_s == pytest.approx({moment: count * pass_s for moment, count in passes.items()}, rel=0.01)


def test_hsdp_gathers_inside_a_node_and_reduces_one_shard_across_nodes():
    raw = job(system={"scale_out_gbps_per_gpu": 8}, train={"grad_dtype": "bf16"}, dp=32, zero=3, shard_group=8)
    dp_s, layer_bytes = dp_communication_s(batch_behind(predict(raw))), 2 * 218_112_000
    queues_s = 2 * 3 * load_fabric("infiniband", "").queued_bytes / 1e9
    assert dp_s["step end"][1, 0] == pytest.approx(2 * (3 / 4) * layer_bytes / 8 / NIC_BYTES_S + queues_s, rel=0.01)
    assert layer_bytes * (7 / 8) / 450e9 < dp_s["each forward"][1, 0] < layer_bytes / 250e9


def test_a_ring_hides_traffic_that_a_gather_cannot():
    ring, gather = (predict(job(cp=4, cp_style=style, train={"seq_len": "64k"})) for style in ("ring", "all-gather"))
    assert 0 < ring.step_breakdown_s["context_parallel"] < 0.6 * gather.step_breakdown_s["context_parallel"]


def test_a_prefetch_cannot_hide_behind_traffic_on_its_own_links():
    def waits_s(per_node):
        system = {"gpus_per_node": per_node, "scale_out_gbps_per_gpu": 10}
        plan = {"dp": 4, "tp": 2, "zero": 3, "dp_overlap": True}
        tasks = Tasks(batch_behind(predict(job(system=system, train={"seq_len": 512}, **plan))))
        return tasks.forward_s[1, 0], dp_communication_s(tasks.batch)["each forward"][1, 0], tasks.batch.blocks

    layer_s, gather_s, _ = waits_s(per_node=2)  # tp on NVLink, and the gather alone on the NICs
    assert layer_s == pytest.approx(gather_s)
    layer_s, gather_s, blocks = waits_s(per_node=1)  # both on the NICs
    assert layer_s == pytest.approx(gather_s + blocks.forward_inter_node_s[1, 0])
    assert blocks.forward_inter_node_s[1, 0] > 2 * 2 * 512 * 4096 / 1.25e9


def test_fp8_speeds_up_the_layers_but_not_attention():
    plan = {"tp": 4, "pp": 4, "sequence_parallel": True, "train": {"seq_len": "8k"}}
    half = predict(job("llama-3.1-70b", **plan))
    low = predict(job("llama-3.1-70b", **plan | {"train": {"seq_len": "8k", "precision": "fp8-tensorwise"}}))
    assert 1.25 < half.step_time_s / low.step_time_s < 1.6  # NVIDIA measured 1.40 to 1.47 on Llama 3 70B
    assert low.step_breakdown_s["attention"] == half.step_breakdown_s["attention"]
    assert low.step_breakdown_s["casts"] > 0 == half.step_breakdown_s["casts"]


def test_full_recompute_costs_about_a_third_more():
    assert predict(job(recompute="full")).step_time_s / predict(job()).step_time_s == pytest.approx(1.3, abs=0.04)


def test_a_tiny_model_waits_for_the_host():
    assert predict(job(llama(width=256), train={"seq_len": 128})).limited_by == "host_launch"


def test_clipping_and_the_input_copy_take_time():
    clipped, plain = (predict(job(train={"clip_gradients": on})).step_breakdown_s for on in (True, False))
    assert clipped["optimizer"] > plain["optimizer"] > 28 * 8.03e9 / 3350e9
    assert plain["input_copy"] == pytest.approx(64 * 4096 * 20 / 64e9)


def test_days_hours_dollars_and_mfu():
    result = predict(
        job(
            "llama-3.1-70b",
            system={"gpus": 64, "usd_per_gpu_hour": 2.5},
            train={"seq_len": "8k", "tokens": "15T", "failures": False},
            tp=8,
        )
    )
    hours = 15e12 / (64 * 8192) * result.step_time_s / 3600
    assert result.job.plan.dp == 8
    assert (result.days, result.gpu_hours) == pytest.approx((hours / 24, 64 * hours))
    assert result.cost_usd == pytest.approx(160 * hours)
    assert result.mfu == pytest.approx(449.2e9 * 8192 / result.step_time_s / 989e12, rel=1e-3)
    assert "days" not in predict(job()).to_dict()


def test_defaults_are_disclosed():
    assumed = predict(
        {"model": "gpt2", "system": {"gpu": "h100"}, "train": {"seq_len": 1024, "global_batch": 8}}
    ).assumed
    assert {"system.gpu: h100-sxm (for h100)", "software: megatron", "plan.zero: 0", "train.precision: bf16"} <= set(
        assumed
    )


def test_a_job_object_works_like_a_dict():
    assert predict(Job(**job(tp=2))) == predict(job(tp=2))


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (job(train={"global_batch": 12}, dp=8), "global_batch 12 is not a multiple of dp 8 x micro_batch 1"),
        (job(system={"gpus": 16}, dp=2, tp=4), "dp 2 x tp 4 x pp 1 x cp 1 is not system.gpus 16"),
        (job(system={"gpus": 12}, tp=8), "system.gpus 12 is not a multiple of tp 8"),
        (job(tp=3), "32 heads are not a multiple of tp 3"),
        (job(llama(heads=24, kv_heads=8, width=768), tp=6), "neither a divisor nor a multiple of 8 KV heads"),
        (job(cp=3), "seq_len 4096 is not a multiple of cp 3"),
        (job(tp=8, cp=8, cp_style="all-to-all"), "32 is not a multiple of tp 8 x cp 8"),
        (job(pp=64), "32 layers cannot fill pp 64"),
        (job(pp=2, stage_layers=[16, 15]), "sums to 31, but the model has 32"),
        (job(pp=4, stage_layers=[16, 16]), "2 entries for pp 4"),
        (job(virtual_stages=2), "pp is 1"),
        (job(pp=2, virtual_stages=2, schedule="1f1b"), "use interleaved"),
        (job(dp=8, zero=3, shard_group=3), "dp 8 x cp 1 is not a multiple of shard_group 3"),
        (job(dp=8, shard_group=4), "zero 0 shards nothing"),
        (job(recompute_layers=4), "recompute is none"),
        (job(pp=2, recompute="full", recompute_layers=17), "no GPU holds 17 layers"),
        (job(ep=8), "no experts"),
        (job(dp=2**22, tp=2**22, cp=2**22), "past the limit"),
        (job() | {"plan.tp": 2}, "unknown key 'plan.tp'; put 'tp' inside `plan`, or in Python .* `fields`"),
        (job(micro_bach=2), "plan: unknown key 'micro_bach'; nearest: micro_batch"),
        (job(software="megatorn"), "nearest: megatron"),
        (job(system={"scale_out": "infinband"}), "nearest: infiniband"),
        (job(train={"precision": "fp8-tensorwize"}), "nearest: fp8-tensorwise"),
        (job(gpu="a100", train={"precision": "fp8-tensorwise"}), "no fp8 rate is known for a100"),
        (job(train={"precision": "mxfp8"}), "mxfp8: its scales need"),
        (job(train={"precision": "int4"}), "for inference only"),
        (job(train={"weight_dtype": "fp8"}), "need an fp8 precision"),
        (job(train={"batch_tokens": "1M"}), "1048576 is not global_batch 64 x seq_len 4096"),
        (job(train={"global_batch": None, "batch_tokens": 4e6}), "4000000 is not a multiple of seq_len 4096"),
        (job(train={"global_batch": None}), "global_batch: missing"),
        (job() | {"serve": {}}, "not both"),
    ],
)
def test_refusals(raw, message):
    with pytest.raises(InputError, match=message):
        predict(raw)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (job(software="fsdp", tp=2), "fsdp cannot launch this plan as written: it has no tp above 1"),
        (job(dp=2, pp=2, zero=3), "no zero 3 under a pipeline"),
        (job(tp=2, tp_overlap=True), "tp_overlap needs sequence_parallel"),
        (job(tp=16, sequence_parallel=True, tp_overlap=True), "inside one NVLink domain"),
        (job(pp=4, virtual_stages=2, train={"global_batch": 6}), "interleaving needs global_batch 6"),
        (job(software="torchtitan", tp=16), "tp 16 exceeds 8 KV heads"),
        (job("llama-2-7b", train={"seq_len": "8k"}), "past the 4096 positions"),
        (job(gpu="mi300x", software="nanotron"), "No measured run covers nanotron on cdna"),
        (job(dp=8, zero=2), "covers megatron with zero 2"),
        (job(schedule="gpipe"), "no effect: pp is 1"),
        (job(train={"precision": "fp8-rowwise"}), "it does not train in fp8-rowwise"),
    ],
)
def test_warnings(raw, message):
    assert any(message in each for each in predict(raw).warnings)


def test_a_plain_job_raises_no_warning():
    assert predict(job(dp=4, tp=2, zero=1, sequence_parallel=True)).warnings == []
