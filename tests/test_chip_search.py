"""The optimiser of a chip's budgets."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import job, kernel_job, llama

from flopcast import InputError, derive_chip, optimize_chip, predict, search
from flopcast.cli.commands import flopcast
from flopcast.job.edit import with_fields

pytest.importorskip("scipy")

CHIPS = Path(__file__).parents[1] / "examples" / "chips"
V100, H100 = (derive_chip(CHIPS / f"{name}.yaml").chip for name in ("v100", "h100"))
SQUARE = kernel_job("gemm", m=8192, k=8192, n=8192, dtype="fp16")
THIN = kernel_job("gemm", m=1, k=16384, n=16384, dtype="fp16")
TRAIN = job(llama(layers=2), system={"gpus": 2}, train={"global_batch": 4}, pp=1, cp=1, micro_batch=1)
SERVE = {"model": llama(layers=2), "serve": {"input_len": 64, "output_len": 8, "concurrency": 4}, "plan": {"tp": 1}}
USES = {"area": "area_mm2", "power": "power_w", "edge": "edge_mm"}


def on(chip, asked):
    return with_fields(asked, {"system.gpu": chip})


def random_splits(chip, count, seed):
    """Even over all shares of what `other` leaves, and then near the start, where the good ones are."""
    design, random = derive_chip(chip), np.random.default_rng(seed)
    for index in range(count):
        fields = {}
        for resource, key in USES.items():
            budgets = {name: use.budget for name, part in design.parts.items() if (use := getattr(part, key))}
            pool = 0.9999 * getattr(design, key).available - budgets.pop("other", 0)
            start = np.array([*budgets.values()])
            weights = (
                random.dirichlet(np.ones(len(start))) if index % 2 else start * random.lognormal(0, 0.4, len(start))
            )
            for name, weight in zip(budgets, weights / weights.sum(), strict=True):
                fields[f"{name}.{resource}"] = f"{100 * weight * pool / getattr(design, key).available}%"
        try:
            yield derive_chip(with_fields(chip, fields)).chip
        except InputError:
            continue


@pytest.mark.parametrize(("chip", "seed"), [(V100, 0), (H100, 1)], ids=["v100", "h100"])
def test_it_beats_its_start_and_a_random_sample_within_the_budgets(chip, seed):
    found = optimize_chip(chip, SQUARE, trials=120, seed=seed)
    best_s, sample = predict(on(found.best.chip, SQUARE)).time_s, [*random_splits(chip, 120, seed)]
    assert len(sample) > 90
    assert best_s < min(predict(on(each, SQUARE)).time_s for each in sample)
    assert found.gain == pytest.approx(predict(on(chip, SQUARE)).time_s / best_s)
    assert found.gain > 1.1
    assert found.trials == 120
    for key in USES.values():
        uses = [use for part in found.best.parts.values() if (use := getattr(part, key))]
        assert all(use.used <= use.budget * (1 + 1e-8) for use in uses)
        assert sum(use.budget for use in uses) <= getattr(found.start, key).available * (1 + 1e-8)


def test_it_finds_a_known_optimum():
    # Only the core and HBM trade power, so a fine scan of that one share finds the best.
    held = ["area", "edge", "registers", "l1", "l2", "scale_up", "scale_out"]
    mixed = kernel_job("gemm", m=128, k=16384, n=16384, dtype="fp16")
    scan = (with_fields(V100, {"hbm.power": f"{each} W"}) for each in range(10, 150, 2))
    least_s = min(predict(on(chip, mixed)).time_s for chip in scan)
    assert optimize_chip(V100, mixed, hold=held, trials=25).workloads[0].best == pytest.approx(least_s, rel=1e-3)


def test_weights_pull_the_chip_towards_their_job_and_a_seed_repeats():
    def hbm_w(weights):
        found = optimize_chip(V100, [SQUARE, THIN], weights=weights, hold=["area", "edge"], trials=45, seed=3)
        return found.best.parts["hbm"].power_w.used

    assert hbm_w([1, 9]) > 1.5 * hbm_w([9, 1])
    assert hbm_w([1, 9]) == hbm_w([1, 9])


def test_training_gets_its_best_layout_and_energy_differs_from_time():
    held = ["area", "edge", "registers", "l1", "l2", "scale_up", "scale_out"]
    quick, frugal = (optimize_chip(H100, TRAIN, objective=each, hold=held, trials=16) for each in ("time", "energy"))
    assert quick.workloads[0].best == pytest.approx(search(on(quick.best.chip, TRAIN), top=1).plans[0].step_time_s)
    assert frugal.gain > 1
    assert frugal.best.power_w.used < quick.best.power_w.used
    result = frugal.workloads[0].result
    assert frugal.workloads[0].best == pytest.approx(2 * result.gpu_power_w / result.tokens_per_s)


def test_serving_by_cost_sheds_memory_that_it_does_not_need():
    held = ["power", "edge", "core", "registers", "l1", "l2", "scale_up", "scale_out"]
    found = optimize_chip(with_fields(H100, {"price.hbm": "400 USD/GB"}), SERVE, objective="cost", hold=held, trials=8)
    assert found.best.parts["hbm"].count < 5
    result = found.workloads[0].result
    usd = found.best.usd_per_hour / 3600 / result.output_tokens_per_s + result.energy_j_per_token / 3.6e6 * 0.1
    assert found.workloads[0].best == pytest.approx(1e6 * usd)


def test_it_finds_room_for_a_job_that_did_not_fit():
    small = with_fields(H100, {"hbm.area": "6 mm2"})  # one stack
    asked = job(llama(layers=4, width=4096), system={"gpus": 1}, train={"global_batch": 1}, recompute="none")
    found = optimize_chip(
        small, asked, hold=["power", "edge", "registers", "l1", "l2", "scale_up", "scale_out"], trials=8
    )
    assert (found.workloads[0].start, found.gain, found.workloads[0].result.fits) == (None, None, True)


def test_a_budget_that_a_given_figure_has_taken_over_is_held():
    chip = with_fields(H100, {"hbm.bandwidth": "3 TB/s", "l2.size": "50 MB"})
    asked = with_fields(SQUARE, {"system.scale_out_gbps_per_gpu": 400})
    found = optimize_chip(chip, asked, trials=30)
    assert {"hbm.power", "hbm.edge", "l2.area", "scale_out.power", "other.area"} <= {*found.held}
    assert "hbm.area" not in found.held
    assert found.best.chip["hbm"]["power"] == H100["hbm"]["power"]


@pytest.mark.parametrize(
    ("chip", "jobs", "options", "message"),
    [
        (V100, [], {}, "jobs: there are 0"),
        (V100, SQUARE, {"weights": [1, 2]}, "weights: there are 2, for 1 job"),
        (V100, SQUARE, {"weights": [-1]}, "weights"),
        (V100, SQUARE, {"objective": "speed"}, "objective"),
        (V100, SQUARE, {"objective": "energy"}, "a kernel job has no energy"),
        (V100, TRAIN, {"objective": "cost"}, "price: missing"),
        (V100, SQUARE, {"trials": 0}, "trials"),
        (V100, SQUARE, {"hold": ["dram"]}, "hold: unknown budget 'dram'"),
        (V100, SQUARE, {"hold": ["area", "power", "edge"]}, "no two budgets"),
        (V100 | {"memory_gb_s": 2000}, SQUARE, {}, "memory_gb_s: overrides what the budgets give"),
        (V100, with_fields(TRAIN, {"train.precision": "mxfp8"}), {}, "no fp8 rate"),
        (V100, with_fields(TRAIN, {"model": "llama-3.1-70b"}), {"trials": 2}, "no split that was tried can train"),
    ],
)
def test_bad_input(chip, jobs, options, message):
    with pytest.raises(InputError, match=message):
        optimize_chip(chip, jobs, **options)


def test_the_command_saves_a_chip_that_gives_the_same_forecast(tmp_path):
    (jobs := tmp_path / "jobs.jsonl").write_text("\n".join(map(json.dumps, (TRAIN, SERVE))))
    words = ["chip", CHIPS / "h100.yaml", "--optimize", jobs, "--weights", "3,1", "--trials", 4]
    text, printed = (
        CliRunner().invoke(flopcast, [*map(str, words), *more], catch_exceptions=False).stdout
        for more in ([], ["--format", "json", "--save", str(tmp_path / "best.yaml")])
    )
    assert max(map(len, text.splitlines())) <= 80
    assert "75%" in text and "GPU-s/token" in text
    best_s = search(on(str(tmp_path / "best.yaml"), TRAIN), top=1).plans[0].step_time_s
    assert json.loads(printed)["workloads"][0]["best"] == pytest.approx(best_s)


def test_a_chip_with_sram_alone_trades_its_cores_for_room_for_the_weights():
    small = {"area": "250 mm2", "power": "150 W", "controller_area": "0.00003 mm2"}
    chip = {"base": str(CHIPS / "h100.yaml"), "hbm": None, "l2": small}
    asked = SERVE | {"model": "llama-3.2-1b", "plan": {"tp": 4, "pp": 1, "dp": 1}}
    found = optimize_chip(chip, asked, hold=["power", "edge", "registers", "l1", "scale_up", "scale_out"], trials=8)
    assert found.start.parts["l2"].size_bytes < 2 * 1.24e9 / 4 < found.best.parts["l2"].size_bytes
    assert found.workloads[0].start is None and found.workloads[0].result.fits
