"""Parts and kernels against figures that others have published."""

import math

import pytest
from helpers import job, kernel_job

from flopcast import describe_model, predict
from flopcast.base.notes import Notes
from flopcast.cost.attention import AttentionShape, flash
from flopcast.cost.device import Device
from flopcast.graph.core import Mask
from flopcast.hardware.catalogue import load_chip

LENGTHS = (1024, 2048, 4096, 8192, 16384)
# TFLOP/s of both passes, by GPU, causal mask and head size, for batches of 16k tokens and a hidden size of 2,048.
# A100 and H100 are from the README of Dao-AILab/flash-attention; B200 is from a user's report there.
FLASH_ATTENTION_2 = {
    ("a100", True, 64): (119, 140, 156, 165, 171),
    ("a100", True, 128): (133, 155, 173, 182, 189),
    ("a100", False, 128): (173, 187, 196, 201, 203),
    ("h100", True, 64): (192, 232, 257, 273, 284),
    ("h100", True, 128): (221, 265, 294, 308, 328),
    ("h100", False, 128): (294, 320, 326, 335, 338),
    ("b200", False, 64): (299, 321, 312, 333, 346),
}


def chip_of(gpu):
    return load_chip(gpu, Notes())[0]


def flash2_tflops(gpu, work, passes):
    costs = [flash(Device(chip_of(gpu), repeats=30), "flash2", work, backward=backward) for backward in passes]
    return sum(each.flops for each in costs) / sum(each.time_s for each in costs) / 1e12


def attending(batch, heads, queries, keys, head_dim, *, causal):
    mask = Mask(causal=causal)
    shape = {"batch": batch, "heads": heads, "kv_heads": heads, "queries": queries, "keys": keys}
    return AttentionShape(**shape, visible=mask.visible_keys(keys), key_dim=head_dim, value_dim=head_dim, mask=mask)


def gemm_tflops(gpu, **fields):
    result = predict(kernel_job("gemm", gpu, m=8192, k=8192, n=8192, **fields))
    return result.flops / result.time_s / 1e12


@pytest.mark.parametrize(("gpu", "causal", "head_dim"), FLASH_ATTENTION_2)
def test_flash_attention_2_runs_at_its_published_speed(gpu, causal, head_dim):
    for length, published in zip(LENGTHS, FLASH_ATTENTION_2[gpu, causal, head_dim], strict=True):
        work = attending(16384 / length, 2048 / head_dim, length, length, head_dim, causal=causal)
        assert flash2_tflops(gpu, work, (False, True)) == pytest.approx(published, rel=0.1)


def test_flash_attention_2_on_a_desktop_card():
    """gau-nernst/learn-cuda measures 191 TFLOP/s going forward."""
    work = attending(4, 8, 4096, 8192, 128, causal=False)
    assert flash2_tflops("rtx-5090", work, (False,)) == pytest.approx(191, rel=0.1)


@pytest.mark.parametrize(
    ("kernel", "backward", "published"),
    [
        ("transformer-engine", False, (876, 1069, 1173, 1247)),  # AITER
        ("transformer-engine", True, (673, 877, 1034, 1109)),
        ("flash2", False, (701, 813, 866, 889)),  # Composable Kernel
        ("flash2", True, (375, 456, 480, 540)),
    ],
)
def test_attention_on_an_mi355x_runs_at_its_published_speed(kernel, backward, published):
    """TFLOP/s from 2k to 16k tokens, in HazyResearch/HipKittens. Short sequences fall off faster than forecast."""
    device = Device(chip_of("mi355x"), repeats=math.inf)
    for length, tflops in zip(LENGTHS[1:], published, strict=True):
        cost = flash(device, kernel, attending(16, 16, length, length, 128, causal=True), backward=backward)
        assert cost.flops / cost.time_s / 1e12 == pytest.approx(tflops, rel=0.1 if length > 2048 else 0.3)


@pytest.mark.parametrize(
    ("gpu", "fields", "published"),
    [
        ("mi325x", {"dtype": "bf16"}, 785),
        ("mi355x", {"dtype": "bf16"}, 1575),
        ("mi355x", {"recipe": "fp8-static"}, 3233),
    ],
)
def test_a_sustained_gemm_on_amd_runs_at_its_published_speed(gpu, fields, published):
    """PyTorch's and hipBLASLt's, in HazyResearch/HipKittens."""
    assert gemm_tflops(gpu, sustained=True, **fields) == pytest.approx(published, rel=0.1)


def test_deepspeed_attends_faster_on_hopper_than_on_ampere():
    hopper_s, ampere_s = (
        predict(job(gpu=gpu, software="deepspeed", dp=8, zero=3)).step_breakdown_s["attention"]
        for gpu in ("h100", "a100")
    )
    assert ampere_s / hopper_s == pytest.approx(308 / 182, rel=0.1)


def test_nanotrons_copies_around_attention_do_not_stop_a_ring_from_hiding_its_traffic():
    def exposed_s(copies):
        software = {"base": "nanotron", "kernels": {"copies_for_attention": copies}}
        return predict(job(software=software, train={"seq_len": 32768}, cp=4)).step_breakdown_s

    plain, copying = exposed_s(False), exposed_s(True)
    assert copying["pointwise"] > plain["pointwise"]
    assert copying["context_parallel"] == pytest.approx(plain["context_parallel"])


@pytest.mark.parametrize(
    ("gpu", "fields", "least", "most"),
    [
        ("rtx-4090", {"dtype": "bf16"}, 152, 168),
        ("rtx-4090", {"dtype": "fp16"}, 152, 168),
        ("rtx-4090", {"recipe": "fp8-static"}, 250, 330),
        ("rtx-5090", {"dtype": "bf16"}, 180, 235),
        ("rtx-5090", {"recipe": "nvfp4-static"}, 419, 1676),
        ("h100-nvl", {"recipe": "fp8-static"}, 835 * 0.8, 1671),
    ],
)
def test_the_rate_of_a_large_gemm(gpu, fields, least, most):
    assert least < gemm_tflops(gpu, **fields) < most


@pytest.mark.parametrize(
    ("gpu", "dtype", "measured"),
    [
        ("t4", "fp16", 41.9),
        ("h20", "bf16", 141.9),
        ("rtx-3090", "bf16", 76.3),  # cards run above their boost clock
        ("rtx-a6000", "bf16", 123.3),
        ("rtx-pro-6000", "bf16", 418.0),
        ("rtx-pro-6000-server", "bf16", 409.4),
    ],
)
def test_a_large_gemm_runs_as_users_have_timed_it(gpu, dtype, measured):
    """From zzc0721/torch-performance-test-data."""
    assert gemm_tflops(gpu, dtype=dtype) == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("gpu", "mib"),
    [("t4", 15360), ("h20", 97871), ("h200-nvl", 143771), ("rtx-a5000", 24564), ("rtx-6000-ada", 49140)],
)
def test_the_memory_is_what_nvidia_smi_shows(gpu, mib):
    assert chip_of(gpu).memory_bytes / 2**20 == pytest.approx(mib, rel=1e-3)


@pytest.mark.parametrize(
    ("typed", "name", "mib"),
    [
        ("4090", "rtx-4090", 24564),
        ("RTX3060", "rtx-3060", 12288),
        ("NVIDIA GeForce RTX 4080", "rtx-4080", 16376),
        ("rtx 5080", "rtx-5080", 16303),
        ("NVIDIA A100 40GB", "a100-sxm-40gb", 40960),
        ("NVIDIA H100 80GB HBM3", "h100-sxm", 81559),
    ],
)
def test_a_gpu_answers_to_the_names_that_people_and_drivers_give_it(typed, name, mib):
    chip = chip_of(typed)
    assert chip.name == name and chip.memory_bytes / 2**20 == pytest.approx(mib, rel=1e-3)


def test_a_t4_trains_in_fp16_and_without_flash_attention():
    train = predict(job("llama-3.2-1b", "t4", dp=1)).job.train
    assert (train.precision, train.attention) == ("fp16", "unfused")


@pytest.mark.parametrize("gpu", ["a10g", "h20", "gb10", "mi350x", "tpu-v7", "trainium2"])
def test_a_chip_without_kernel_timings_says_so(gpu):
    assert any(
        "No kernel timing covers" in each for each in predict(kernel_job("gemm", gpu, m=64, k=64, n=64)).warnings
    )


def test_a_gb10_has_no_host_memory_to_offload_to():
    offloaded = job(gpu="gb10", software="deepspeed", dp=1, zero=2, offload="optimizer", recompute="full")
    assert not predict(offloaded).fits


@pytest.mark.parametrize(
    ("gpu", "gb_s"),
    [("rtx-4090", 32), ("rtx-5090", 64), ("gh200", 450), ("gb200", 225), ("gb300", 225), ("mi250x", 36)],
)
def test_the_link_to_the_host(gpu, gb_s):
    assert chip_of(gpu).host_link_bytes_s == gb_s * 1e9


@pytest.mark.parametrize(
    ("gpu", "given", "per_node", "kind", "node_gbps"),
    [
        ("rtx-4090", {}, 8, "tcp", 10),
        ("rtx-5090", {"gpus_per_node": 2}, 2, "tcp", 10),
        ("rtx-4090", {"nics_per_node": 2}, 8, "tcp", 20),
        ("rtx-4090", {"scale_out": "infiniband", "nics_per_node": 1}, 8, "infiniband", 200),
        ("l4", {}, 8, "tcp", 100),
        ("l4", {"scale_out": "ethernet"}, 8, "ethernet", 100),
        ("gh200", {}, 4, "infiniband", 800),
        ("gh200", {"gpus_per_node": 1}, 1, "infiniband", 200),
        ("mi250x", {}, 8, "slingshot", 800),
    ],
)
def test_the_usual_node_and_its_network(gpu, given, per_node, kind, node_gbps):
    result = predict(job("llama-3.2-1b", gpu, system=given, dp=16))
    system = result.job.system
    assert (system.gpus_per_node, system.scale_out) == (per_node, kind)
    assert system.scale_out_gbps_per_gpu * per_node == node_gbps
    assert predict(result.job).step_time_s == result.step_time_s


def test_a_stored_job_keeps_the_node_and_the_network_that_it_states():
    stated = {"gpus_per_node": 8, "nvlink_domain": 8, "scale_out": "infiniband", "scale_out_gbps_per_gpu": 200}
    for gpu in ("rtx-4090", "gh200"):
        system = predict(job("llama-3.2-1b", gpu, system=stated, dp=16)).job.system
        assert {key: getattr(system, key) for key in stated} == stated


def test_an_mi250x_is_one_die_and_the_result_says_so():
    result = predict(job(gpu="mi250x", dp=8, zero=1))
    assert math.ceil(result.usable_memory_gib) == 64
    assert result.mfu_peak_flops == 383e12 / 2
    assert any("two dies" in each for each in result.assumed)


def test_two_gh200_have_only_their_own_links():
    """A GPU's 18 links go six to each of the three others."""
    gh200_s, h100_s = (predict(kernel_job("send_recv", gpu, bytes="1G", gpus=2)).time_s for gpu in ("gh200", "h100"))
    assert gh200_s / h100_s == pytest.approx(3, rel=0.1)


def test_sparse_attention_also_caches_its_indexers_keys():
    latent, position, index, layers = 512, 64, 128, 61
    assert describe_model({"model_type": "deepseek_v32", "hidden_size": 7168, "num_hidden_layers": layers})[
        "kv_bytes_per_token"
    ] == 2 * layers * (latent + position + index)
