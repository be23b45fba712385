"""The catalogue, and the times of single kernels and collectives."""

import csv

import pytest
from helpers import GIB, job, llama
from hypothesis import given
from hypothesis import strategies as st

from flopcast import InputError, list_builtins, predict
from flopcast.cost.collectives import collective_s, group_of, together
from flopcast.cost.kernels import device_of, matmul_s
from flopcast.hardware.catalogue import catalogue
from flopcast.hardware.cluster import load_cluster
from flopcast.job.schema import System
from flopcast.notes import Notes


def cluster(gpu="h100-sxm", gpus=8, **system):
    return load_cluster(System(gpu=gpu, **system), gpus, Notes())[0]


def test_the_catalogue_has_every_datasheet_row_with_a_peak_rate(shared):
    with (shared / "measured/hardware.csv").open() as file:
        rows = {row["gpu"]: row for row in csv.DictReader(file) if row["bf16_flops"] or row["fp16_flops"]}
    gpus = {gpu["name"]: gpu for gpu in list_builtins()["gpus"]}
    assert gpus.keys() == rows.keys()
    for name, gpu in gpus.items():
        for key in gpu["sources"]:
            assert gpu[key] == float(rows[name]["tdp_w" if key == "power_w" else key]), (name, key)


def test_every_figure_has_a_source():
    for gpu in list_builtins()["gpus"]:
        assert {key for key, value in gpu.items() if isinstance(value, int | float)} == gpu["sources"].keys()


@pytest.mark.parametrize("gpu", catalogue())
def test_every_gpu_gives_a_forecast(gpu):
    assert 0 < predict(job(llama(), gpu, dp=8, tp=2)).mfu < 1


@pytest.mark.parametrize(
    ("gpu", "per_node", "domain", "gbps"),
    [
        ("a100", 8, 8, 200),
        ("h200", 8, 8, 400),
        ("b200", 8, 8, 400),
        ("b300", 8, 8, 800),
        ("gb200", 4, 72, 400),
        ("gb300", 4, 72, 800),
    ],
)
def test_default_systems(gpu, per_node, domain, gbps):
    system = predict(job(gpu=gpu)).job.system
    assert (system.gpus_per_node, system.nvlink_domain, system.scale_out_gbps_per_gpu) == (per_node, domain, gbps)


def test_overrides_and_own_files(tmp_path):
    (tmp_path / "mine.yaml").write_text("bf16_flops: 500e12\nmemory_gb: 64\nmemory_gb_s: 2000\n")
    own = predict(job(gpu=str(tmp_path / "mine.yaml")))
    assert (own.gpu_name, own.mfu_peak_flops) == ("mine", 500e12)
    assert "system.gpu.architecture: hopper" in own.assumed
    (tmp_path / "mine.yaml").unlink()
    assert predict(own.job).step_time_s == own.step_time_s
    # A 96 GB Hopper shows 95.58 GiB in nvidia-smi.
    assert predict(job(gpu={"base": "h100", "memory_gb": 96})).usable_memory_gib == pytest.approx(95.58 - 0.46)


def test_a_500_watt_h100_keeps_85_percent_of_its_rate():
    full, capped = (cluster({"base": "h100", "power_w": watts}).chip for watts in (700, 500))
    ratio = device_of(capped, "bf16", "cudnn").matmul_flops_s / device_of(full, "bf16", "cudnn").matmul_flops_s
    assert ratio == pytest.approx(0.85, abs=0.01)


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ("h1000", "nearest: h100"),
        ("a10g", "unknown GPU"),
        ({"base": "h100", "memory": 96}, "nearest: memory_gb"),
        ({"memory_gb": 96}, "bf16_flops: missing"),
        ({"base": "h100", "bf16_flops": 989}, "bf16_flops: 989 is not a number from 1e"),
        ({"base": "h100", "architecture": "hoper"}, "nearest: hopper"),
    ],
)
def test_refusals(gpu, message):
    with pytest.raises(InputError, match=message):
        predict(job(gpu=gpu))


def test_a_format_that_the_gpu_lacks_is_refused():
    with pytest.raises(InputError, match=r"no bf16 rate .* use fp16"):
        predict(job(gpu="v100", train={"precision": "bf16"}))


def test_a_large_product_is_held_to_the_dense_peak():
    device = device_of(cluster().chip, "bf16", "cudnn")
    assert 1.11e-3 < matmul_s(device, 8192, 8192, 8192, 6 * 8192**2) < 2e-3


@given(*[st.integers(1, 2**16)] * 3)
def test_no_product_beats_its_roofline(m, k, n):
    moved_bytes = 2 * (m * k + k * n + m * n)
    time_s = matmul_s(device_of(cluster().chip, "bf16", "cudnn"), m, k, n, moved_bytes)
    assert time_s > max(2 * m * k * n / 989e12, moved_bytes / 3350e9)


def test_an_8_gib_all_reduce_on_8_a100_takes_about_65_ms():
    node = cluster("a100")
    assert collective_s(node, "all_reduce", 8 * GIB, group_of(node, 8, 1)) == pytest.approx(0.065, rel=0.03)


def test_a_ring_uses_one_nic_for_each_of_its_members_in_a_node():
    nodes = cluster(gpus=64, scale_out_gbps_per_gpu=100)
    nic_s = 8 * GIB / (12.5e9 * 0.9)
    assert collective_s(nodes, "all_gather", 8 * GIB, group_of(nodes, 8, 8)) == pytest.approx(nic_s * 7 / 8, rel=0.01)
    assert collective_s(nodes, "all_gather", 8 * GIB, group_of(nodes, 64, 1)) == pytest.approx(
        nic_s * 63 / 64 / 8, rel=0.01
    )


def test_a_pair_in_a_mesh_of_eight_gets_one_link_of_seven():
    node = cluster("mi300x")
    assert group_of(node, 2, 1).ring_bytes_s * 7 == pytest.approx(group_of(node, 8, 1).ring_bytes_s)


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_a_group_of_one_is_free(kind):
    assert collective_s(cluster(), kind, GIB, group_of(cluster(), 1, 1)) == 0


@pytest.mark.parametrize(
    ("gpu", "gpus", "size", "stride", "expected"),
    [
        ("h100", 64, 16, 1, 8),
        ("h100", 64, 16, 4, 2),
        ("h100", 24, 6, 1, 2),
        ("h100", 6, 3, 2, 3),
        ("gb200", 256, 32, 4, 16),
    ],
)
def test_members_in_one_domain(gpu, gpus, size, stride, expected):
    assert together(cluster(gpu, gpus), size, stride) == expected
