"""Ranked hardware changes and compared GPUs."""

import csv
import io
import json
import random
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import job, llama, moe
from msgspec import structs

import flopcast
from flopcast import InputError
from flopcast.cli.commands import flopcast as cli
from flopcast.io.files import read_mapping
from flopcast.job.edit import edited
from flopcast.job.validate import checked_job
from flopcast.report.whatif import whatif_text
from flopcast.studies.best import best_of, measure_of, speedup_of
from flopcast.studies.whatif import UPGRADES, _changed_jobs

FORMS = ("table", "json", "csv")
SMALL = job(llama(4, 4096), system={"gpus": 16}, train={"global_batch": 32}, cp=1, pp=1)
ONE_USER = {"model": "llama-3.1-8b", "system": {"gpu": "h100"}, "plan": {"tp": 1, "pp": 1}}
ONE_USER["serve"] = {"input_len": 16, "output_len": 256, "concurrency": 1}


def by_name(found):
    return {each.change: each for each in found.changes}


def run(tmp_path, raw, *flags):
    (tmp_path / "job.json").write_text(json.dumps(raw))
    return CliRunner().invoke(cli, ["whatif", str(tmp_path / "job.json"), *flags], catch_exceptions=False)


@pytest.fixture(scope="module")
def ranked():
    return flopcast.whatif(SMALL)


def test_all_nine_changes_are_ranked_best_first(ranked):
    assert len(ranked.changes) == 9 and not ranked.skipped
    speedups = [each.speedup for each in ranked.changes]
    assert speedups == sorted(speedups, reverse=True)
    assert ranked.changes[0].change == "compute" and 1.4 < speedups[0] < 2


@pytest.mark.parametrize(
    ("name", "system"),
    [  # twice the datasheet's figures
        ("memory bandwidth", {"gpu": {"base": "h100", "memory_gb_s": 6700}}),
        ("link bandwidth", {"gpu": {"base": "h100", "scale_up_gb_s_per_direction": 900}}),
        ("power limit", {"gpu": {"base": "h100", "power_w": 1400}}),
        ("NIC bandwidth", {"scale_out_gbps_per_gpu": 800}),
        ("domain size", {"nvlink_domain": 16}),
        ("latency", {"latency_ratio": 0.5}),
    ],
)
def test_a_change_gives_what_a_search_of_that_hardware_gives(ranked, name, system):
    before, after = (
        flopcast.search(each, 1).plans[0] for each in (SMALL, SMALL | {"system": SMALL["system"] | system})
    )
    assert after.step_time_s < before.step_time_s
    assert by_name(ranked)[name].speedup == pytest.approx(before.step_time_s / after.step_time_s)
    assert by_name(ranked)[name].plan == after.job.plan


def test_more_memory_pays_only_through_a_new_plan_and_given_fields_stay():
    tight = job(system={"gpus": 8, "gpu": {"base": "h100", "memory_gb": 46}}, train={"seq_len": 8192}, tp=1, pp=1, cp=1)
    found = flopcast.whatif(tight, changes=["memory-size"])
    (more,) = found.changes
    assert (found.baseline.job.plan.recompute, more.plan.recompute) == ("full", "none")
    assert more.same_plan_speedup == 1 and more.speedup > 1.05
    assert (more.plan.tp, more.plan.pp) == (1, 1)


def test_one_user_decodes_at_the_pace_of_the_memory():
    found = flopcast.whatif(ONE_USER)
    # 15 GB of weights at 3.35 TB/s are 4.5 ms of each token's time, and twice the rate saves half of that.
    tpot_s = found.baseline.tpot_s
    assert found.changes[0].change == "memory bandwidth"
    assert found.changes[0].speedup == pytest.approx(tpot_s / (tpot_s - 0.0045 / 2), rel=0.15)
    assert {by_name(found)[each].speedup for each in ("link bandwidth", "NIC bandwidth", "latency")} == {1}


def test_at_a_given_rate_the_measure_is_gpus_unless_every_fleet_is_as_large():
    serve = {"input_len": 4096, "output_len": 8, "requests": 400}
    many, one = (flopcast.whatif(ONE_USER | {"serve": serve | {"rate": n}}, changes="compute") for n in (60, 0.5))
    assert many.measure == "tokens_per_s_per_gpu" and one.measure == "latency_s"
    assert many.changes[0].speedup == many.baseline.gpus / many.changes[0].result.gpus > 1
    assert one.changes[0].speedup == pytest.approx(one.baseline.latency_s / one.changes[0].result.latency_s)


def test_a_job_that_does_not_fit_is_told_which_change_makes_it_fit(tmp_path):
    # 8B parameters of 18 bytes each are 135 GiB.
    raw = job(system={"gpus": 1}, train={"seq_len": 512, "global_batch": 1}, offload="none")
    found = flopcast.whatif(raw)
    assert found.outcome == "out of memory"
    assert [each.change for each in found.changes if each.plan] == [found.changes[0].change] == ["memory size"]
    assert {each["speedup"] for each in found.to_dict()["changes"]} == {None}
    assert "now fits" in run(tmp_path, raw, "--workers", "1").stdout


def test_own_tiers_are_changed_and_an_unknown_power_limit_is_reported():
    tiers = [{"gpus": 4, "gb_s_per_gpu": 50}, {"gb_s_per_gpu": 5}]
    raw = job(llama(2), "v100", system={"gpus": 16, "tiers": tiers}, tp=2, pp=1, cp=1, zero=1, micro_batch=1)
    found = flopcast.whatif(raw, changes="link bandwidth,nic_bandwidth,Domain-Size,power-limit")
    assert "power_w" in found.skipped["power limit"]
    rates = {each.change: [tier["gb_s_per_gpu"] for tier in each.fields["system.tiers"]] for each in found.changes}
    assert rates == {"link bandwidth": [100, 5], "NIC bandwidth": [50, 10], "domain size": [50, 5]}
    assert all(each.speedup > 1 for each in found.changes)


def test_compute_is_worth_as_much_on_a_chip_that_has_no_base():
    figures = {"bf16_flops": 989e12, "memory_gb": 80, "memory_gb_s": 3350, "power_w": 700}
    own, listed = (flopcast.whatif(job(llama(2, 4096), gpu, dp=1), changes="compute") for gpu in (figures, "h100"))
    assert own.changes[0].speedup == pytest.approx(listed.changes[0].speedup, rel=0.02)


def test_more_power_raises_a_derived_chips_clock():
    chip = str(Path(__file__).parents[1] / "examples/chips/h100.yaml")
    found = flopcast.whatif(job(llama(2, 4096), chip, dp=1), changes="power-limit")
    assert found.changes[0].fields == {"system.gpu.power": "1400 W"}
    assert found.changes[0].result.mfu_peak_flops > 1.2 * found.baseline.mfu_peak_flops


def test_a_chip_that_throttles_gets_a_higher_limit_and_keeps_its_clock():
    chip = str(Path(__file__).parents[1] / "examples/chips/h100-throttled.yaml")
    found = flopcast.whatif(job(llama(2, 4096), chip, dp=1), changes="power-limit")
    assert found.changes[0].fields == {"system.gpu.power_w": 1400}
    assert found.changes[0].speedup > 1.05
    assert found.changes[0].result.mfu_peak_flops == found.baseline.mfu_peak_flops


@pytest.mark.parametrize("fixed", [{"pp": 1}, {"dp": 1}])
def test_a_closed_loop_searches_what_its_plan_leaves_open(fixed):
    # 15 GiB of weights need two GPUs of 14 GB, and one of 28.
    small = ONE_USER | {"system": {"gpu": {"base": "h100", "memory_gb": 14}}, "plan": fixed}
    found = flopcast.whatif(small, changes="memory-size")
    assert (found.outcome, found.baseline.gpus, found.changes[0].result.gpus) == ("fits", 2, 1)
    assert all(getattr(found.changes[0].plan, name) == value for name, value in fixed.items())


def test_a_fleet_of_few_replicas_warns_that_its_speedups_are_coarse():
    serve = {"input_len": 4096, "output_len": 2, "rate": 10}
    found = flopcast.whatif(ONE_USER | {"serve": serve}, changes="compute")
    assert found.baseline.gpus == 2 and found.changes[0].speedup == 2
    assert any("takes 2 replicas" in each for each in found.warnings)


def test_a_launch_configuration_keeps_its_plan(tmp_path):
    (tmp_path / "serve.sh").write_text("vllm serve meta-llama/Llama-3.1-8B --tensor-parallel-size 2")
    load = [f"--set=serve.{each}" for each in ("input_len=16", "output_len=16", "concurrency=1")]
    flags = ["--gpu", "h100", *load, "--changes", "link-bandwidth", "--workers", "1", "--format", "json"]
    done = CliRunner().invoke(cli, ["whatif", str(tmp_path / "serve.sh"), *flags], catch_exceptions=False)
    (change,) = json.loads(done.stdout)["changes"]
    assert change["plan"]["tp"] == 2 and change["speedup"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_more_of_any_resource_never_makes_the_best_layout_slower(seed):
    pick = random.Random(seed).choice
    model = pick([llama(pick([4, 6]), pick([1024, 8192])), moe(2, pick([1024, 4096]))])
    system = {"gpu": pick(["h100", "a100", "gb200", "mi300x", "tpu-v5p"]), "scale_out": pick(["infiniband", "efa"])}
    if seed % 3 < 2:
        raw = {"train": {"seq_len": pick([1024, 8192]), "global_batch": 48}, "plan": {"cp": 1, "virtual_stages": 1}}
    else:
        raw = {"serve": {"input_len": pick([256, 4096]), "output_len": 16, "concurrency": pick([4, 16])}}
    base = checked_job(raw | {"model": model, "system": system | {"gpus": pick([12, 16]) if "train" in raw else 2}})
    before = best_of(base)
    for name, (_, better) in _changed_jobs(base, list(UPGRADES), pick([1.25, 2, 4]))[0].items():
        assert speedup_of(best_of(better).answer, before.answer, measure_of(base, [before])) >= 1 - 1e-9, name


def test_a_larger_domain_of_links_slower_than_the_nics_is_left_unused():
    system = {
        "gpu": "rtx-4090",
        "gpus": 4,
        "gpus_per_node": 1,
        "scale_out": "infiniband",
        "scale_out_gbps_per_gpu": 400,
    }
    raw = {"model": llama(), "system": system, "train": {"seq_len": 1024, "global_batch": 4}}
    (change,) = flopcast.whatif(raw, changes=["domain-size"], factor=4).changes
    assert flopcast.search(edited(raw, change.fields)).plans[0].step_time_s > change.result.step_time_s
    assert change.speedup == 1
    assert "keeps to a part" in change.reason


def test_gpus_are_compared_by_time_dollars_and_energy():
    raw = edited(SMALL, {"system.usd_per_gpu_hour": 3, "train.tokens": "10B"})
    found = flopcast.compare_gpus(raw, ["a100=0.5", "h100", {"gpu": "b200"}])
    assert [each.gpu for each in found.gpus] == ["b200", "h100-sxm", "a100-sxm-80gb"]
    b200, h100, a100 = found.gpus
    assert (found.fastest, found.cheapest) == ("b200", "a100-sxm-80gb")
    assert found.least_energy == min(found.gpus, key=lambda each: each.energy_kwh).gpu
    assert h100.speedup == pytest.approx(a100.step_time_s / h100.step_time_s) and a100.speedup == 1
    for row, price in ((a100, 0.5), (h100, 3)):
        assert row.cost_usd == pytest.approx(row.days * 24 * 16 * price)
    assert b200.cost_usd is None and "b200" in found.warnings[0]


def test_gpus_are_compared_for_rl_by_their_best_arrangements(tmp_path):
    load = {"rollouts": 16, "prompt_len": 64, "response_len": 64, "steps": 100}
    raw = {"model": "llama-3.2-1b", "system": {"gpu": "h100", "gpus": 1}, "rl": load}
    small = {"gpu": {"base": "a100", "memory_gb": 8}}
    h100, a100 = flopcast.compare_gpus(raw, [small, "h100=2"]).gpus
    assert h100.step_time_s == flopcast.search(raw).plans[0].step_time_s
    assert h100.cost_usd == pytest.approx(100 * h100.step_time_s / 3600 * 2)
    assert a100.outcome == "out of memory"
    assert "h100-sxm  colocated, engine tp1, trainer dp1" in run(tmp_path, raw, "--compare", "h100").stdout


def test_a_gpu_that_cannot_serve_the_job_is_a_row_with_its_reason():
    found = flopcast.compare_gpus(ONE_USER | {"model": "llama-3.1-70b", "system": None}, "l4,b200=6")
    assert [(each.gpu, each.outcome) for each in found.gpus] == [("b200", "fits"), ("l4", "out of memory")]
    assert found.gpus[0].usd_per_million_tokens == pytest.approx(6 / 3600 / found.gpus[0].tokens_per_s_per_gpu * 1e6)
    assert found.gpus[1].latency_s is None and "GiB more" in found.gpus[1].reason


@pytest.mark.parametrize("flags", [(), ("--compare", "h100=2,b200=4")])
@pytest.mark.parametrize("raw", [job(llama(2), system={"gpus": 2}, pp=1, cp=1), ONE_USER], ids=["train", "serve"])
def test_the_command_in_each_format(tmp_path, raw, flags):
    table, as_json, as_csv = (run(tmp_path, raw, *flags, "--format", form, "--workers", "1") for form in FORMS)
    assert max(map(len, table.stdout.splitlines())) <= 80
    rows = json.loads(as_json.stdout)["gpus" if flags else "changes"]
    assert all({"speedup", "plan"} <= each.keys() for each in rows)
    speedups = [float(each["speedup"]) for each in csv.DictReader(io.StringIO(as_csv.stdout))]
    assert speedups == [each["speedup"] for each in rows]


def test_shared_simulations_change_no_answer():
    # Its tensor-parallel group spans two nodes, so both changes matter, although its GPU stays the same.
    raw = ONE_USER | {"system": {"gpu": "h100", "gpus_per_node": 2}, "plan": {"tp": 4}}
    for each in flopcast.whatif(raw, changes="nic-bandwidth,domain-size").changes:
        assert each.speedup > 1
        assert each.result.latency_s == flopcast.predict(edited(raw, each.fields)).latency_s


def test_several_processes_give_the_same_answer():
    alone, shared = (flopcast.whatif(ONE_USER, changes="compute,caches", workers=count) for count in (1, 2))
    assert alone.changes == shared.changes


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: flopcast.whatif(SMALL, factor=0), "factor"),
        (lambda: flopcast.whatif(SMALL, changes=["memory"]), "memory-size"),
        (lambda: flopcast.whatif(SMALL | {"plan": {"tp": 7}}), "tp"),
        (lambda: flopcast.whatif({"system": {"gpu": "h100"}, "kernel": {"op": "gemm"}}), "kernel"),
        (lambda: flopcast.compare_gpus(SMALL, "h100,h300"), "h300"),
        (lambda: flopcast.compare_gpus(SMALL, "h100=cheap"), "usd_per_gpu_hour"),
        (lambda: flopcast.compare_gpus(SMALL, []), "name 1 to 64"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(InputError, match=words):
        call()


def test_a_layout_that_looks_the_same_in_the_table_says_what_differs():
    found = flopcast.whatif(
        job(llama(4, 4096), system={"gpus": 2}, train={"global_batch": 8}, cp=2), changes=["compute"]
    )
    base, [change] = found.baseline, found.changes
    style = "all-gather" if base.job.plan.cp_style == "ring" else "ring"
    plan = structs.replace(base.job.plan, cp_style=style)
    moved = structs.replace(change, plan=plan, result=flopcast.predict(structs.replace(base.job, plan=plan)))
    text = whatif_text(structs.replace(found, changes=[moved]))
    assert ["compute", "cp_style", style] in map(str.split, text.splitlines())


def test_the_fields_that_make_a_change_are_not_called_idle():
    (change,) = flopcast.whatif(ONE_USER, changes="compute").changes
    assert "system.gpu.fp8_flops" in change.fields
    assert not any("has no effect" in each for each in change.result.warnings)


def test_a_model_stands_for_a_file_and_the_heading_names_each_gpus_stack():
    words = "whatif llama-3.2-1b --gpus 1 --seq-len 1k --global-batch 1 --tokens 1M --compare h100,tpu-v5p --workers 1"
    text = CliRunner().invoke(cli, words.split()).stdout
    assert {"megatron", "maxtext"} <= set(text.splitlines()[1].replace(",", "").split())
    assert "1 of each GPU" in text and "MWh" not in text


def test_megawatts_take_the_place_of_a_files_count_of_gpus():
    # 700 W, 560 W for the host and a PUE of 1.3 make 1,638 W a GPU, so 55 kW hold 33 of them.
    assert edited(SMALL, {"system.megawatts": 0.055}).system.gpus == 32


def test_a_datasheet_without_a_link_says_so_and_stays_on_pcie_when_that_is_doubled():
    gpu = {"bf16_flops": 1e15, "memory_gb": 80, "memory_gb_s": 3000}
    found = flopcast.whatif(edited(SMALL, {"system.gpu": gpu, "system.gpus": 2}), changes=["link-bandwidth"])
    assert "links in a node: PCIe, 64 GB/s" in str(found)
    assert found.changes[0].fields == {"system.gpu.host_link_gb_s": 128}


def test_a_change_widens_its_range_without_a_warning():
    found = flopcast.whatif(edited(SMALL, {"plan.zero": 1}), changes=["compute"])
    (low, high), (base_low, base_high) = (each.step_time_range_s for each in (found.changes[0].result, found.baseline))
    assert high / low > base_high / base_low
    assert found.changes[0].result.warnings == []


def test_the_maps_of_the_worked_study_are_current():
    root = Path(__file__).parents[1]
    step_s = best_of(checked_job(read_mapping(str(root / "examples/studies/gpt-1t.yaml")))).result.step_time_s
    for name in ("compute", "domain"):  # each has a cell for the B200 as it is
        cells_s = re.findall(r">([\d.]+) s</text>", (root / f"docs/study/{name}.svg").read_text())
        assert any(float(cell) == pytest.approx(step_s, rel=0.01) for cell in cells_s), "run scripts/study_maps.py"


def test_a_training_scripts_layout_is_kept_unless_gpus_are_compared(tmp_path):
    (script := tmp_path / "train.sh").write_text(
        "torchrun --nproc_per_node 4 pretrain_gpt.py --num-layers 4 --hidden-size 1024 --num-attention-heads 16 --bf16"
        " --seq-length 1024 --micro-batch-size 1 --global-batch-size 16 --tensor-model-parallel-size 4"
        " --vocab-size 32000"
    )
    command = ["whatif", str(script), "--gpu", "h100", "--workers", "1", "--format", "json"]
    changed = json.loads(CliRunner().invoke(cli, [*command, "--changes", "compute"]).stdout)
    assert changed["baseline"]["job"]["plan"]["tp"] == 4
    compared = json.loads(CliRunner().invoke(cli, [*command, "--compare", "h100,h200"]).stdout)
    assert [row["result"]["job"]["plan"]["tp"] for row in compared["gpus"]] == [1, 1]
    assert compared["assumed"][0].startswith("layout: searched anew")


def test_a_tight_baseline_is_explained_once():
    script = Path(__file__).parents[1] / "examples/launch/megatron.sh"
    flags = ["--gpu", "h100", "--changes", "compute,latency", "--workers", "1"]
    shown = " ".join(CliRunner().invoke(cli, ["whatif", str(script), *flags]).stdout.split())
    assert shown.count("x tight") == 2 and shown.count("GiB free") == 1


def test_a_file_is_told_from_a_model_by_its_content_and_not_its_name(tmp_path):
    (job_file := tmp_path / "config.json").write_text(json.dumps(SMALL))
    (model_file := tmp_path / "mine.json").write_text(json.dumps(llama()))
    flags = "--gpu h100 --gpus 1 --seq-len 512 --global-batch 1 --changes compute --workers 1"
    for file in (job_file, model_file):
        done = CliRunner().invoke(cli, ["whatif", str(file), *flags.split()])
        assert done.exit_code == 0, done.stderr
