"""The catalogue, and users' own chips."""

import csv

import pytest
from helpers import job, llama

from flopcast import InputError, list_builtins, predict
from flopcast.base.bundled import bundled
from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import catalogue, load_chip
from flopcast.hardware.cluster import load_cluster
from flopcast.job.schema import System
from flopcast.job.validate import checked


def test_the_catalogue_has_every_datasheet_row_with_a_peak_rate(shared):
    with (shared / "measured/hardware.csv").open() as file:
        rows = {row["gpu"]: row for row in csv.DictReader(file)}
    gpus = {gpu["name"]: gpu for gpu in list_builtins()["gpus"]}
    for name in rows:
        gpu = gpus[name]
        row = {key: rows[name].get("tdp_w" if key == "power_w" else key) for key in gpu["sources"]}
        published = {key: float(each) for key, each in row.items() if each}
        if name == "mi250x":  # the table has the whole card, and the sum of all a die's links
            of_a_die = {"boost_mhz": 1700, "l1_plus_shared_kib_per_sm": 64, "scale_up_gb_s_per_direction": 350 - 200}
            published = {key: each / 2 for key, each in published.items()} | of_a_die
        if name == "rtx-4090":  # the table's accumulates in fp16
            published["fp8_flops"] = 2 * published["bf16_flops"]
        assert {key: gpu[key] for key in published} == pytest.approx(published, rel=1e-3), name


def test_every_node_has_a_source():
    sources = bundled("hardware/sources.toml")
    for gpu in catalogue().values():
        assert all(gpu[part]["source"] in sources for part in gpu.keys() & {"host", "nics"})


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


@pytest.mark.parametrize(
    ("system", "gpus", "gib"),
    [
        ({"gpu": "h100"}, 64, 2048),
        ({"gpu": "h100", "gpus_per_node": 4}, 64, 1024),
        ({"gpu": "h100"}, 1, 256),
        ({"gpu": "h100", "host_memory_gb": 1500}, 1, 1500),
        ({"gpu": {"base": "h100", "memory_gb": 96}}, 8, 2048),
        ({"gpu": "gb200"}, 72, 960),
        ({"gpu": {"bf16_flops": 500e12, "memory_gb": 64, "memory_gb_s": 2000}}, 8, 1024),
    ],
)
def test_the_host_memory_of_a_node(system, gpus, gib):
    assert load_cluster(System(**system), gpus, Notes())[0].host_memory_bytes == gib * 2**30


@pytest.mark.parametrize(
    ("gpu", "factor"),
    [
        ("gb300", 1),
        ({"base": "h100", "memory_gb": 96}, 1),
        ({"base": "gb300", "memory_gb_s": 22000}, 2.75),
        ({"base": "h100", "sm_count": 66, "memory_gb_s": 4000}, 2),
    ],
)
def test_a_changed_chip_knows_how_far_it_is_from_its_base(gpu, factor):
    assert load_chip(gpu, Notes())[0].departure == pytest.approx(factor)


def test_overrides_and_own_files(tmp_path):
    (tmp_path / "mine.yaml").write_text("bf16_flops: 500e12\nmemory_gb: 64\nmemory_gb_s: 2000\n")
    own = predict(job(gpu=str(tmp_path / "mine.yaml")))
    assert (own.gpu_name, own.mfu_peak_flops) == ("mine", 500e12)
    assert "system.gpu.architecture: hopper" in own.assumed
    (tmp_path / "mine.yaml").unlink()
    assert predict(own.job).step_time_s == own.step_time_s
    # A 96 GB Hopper shows 95.58 GiB in nvidia-smi.
    assert predict(job(gpu={"base": "h100", "memory_gb": 96})).usable_memory_gib == pytest.approx(95.58 - 0.46)


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ("h1000", "nearest: h100"),
        ("a30", "unknown GPU"),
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


DATASHEET = {"bf16_flops": "1000T", "memory_gb": 80, "memory_gb_s": 3000}


@pytest.mark.parametrize("peer_access", [None, True, False])
def test_a_datasheet_without_a_link_communicates_as_a_pcie_card_does(peer_access):
    kernel = {"op": "all_reduce", "bytes": 2**28}
    own, card = (
        predict({"kernel": kernel, "system": {"gpu": gpu, "gpus": 4, "peer_access": peer_access}})
        for gpu in (DATASHEET, "h100-pcie")
    )
    assert own.time_s == pytest.approx(card.time_s, rel=0.01)
    assert not [text for text in own.warnings if "peer_access" in text]


@pytest.mark.parametrize(
    "system",
    [{"gpu": DATASHEET | {"scale_up_gb_s_per_direction": 64}}, {"gpu": DATASHEET, "tiers": [{"gb_s_per_gpu": 450}]}],
)
def test_a_link_that_is_given_has_the_efficiencies_of_the_architectures(system):
    cluster, _ = load_cluster(checked(system, System, "system"), 4, Notes())
    assert cluster.tiers[0].fabric.name == "nvlink-4"
    assert not cluster.chip.is_pcie


def test_a_datasheet_discloses_its_wider_range():
    assert "likely range: wider (no measured run is on custom GPU)" in predict(job(llama(), DATASHEET)).assumed
