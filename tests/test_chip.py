"""Chips from technology and budgets: DeepFlow's figures, hand derivations, and what a job makes of them."""

import json
import math
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import job, kernel_job, llama
from hypothesis import given, settings
from hypothesis import strategies as st

from flopcast import InputError, derive_chip, predict
from flopcast.cli.commands import flopcast
from flopcast.hardware.catalogue import catalogue_figures
from flopcast.job.edit import with_fields

CHIPS = Path(__file__).parents[1] / "examples" / "chips"
V100, H100 = (derive_chip(CHIPS / f"{name}.yaml").chip for name in ("v100", "h100"))
# Round numbers, all given: 100 TFLOP/s for 100 W, 1 TB/s for 40 W, and 10 W all the time.
ROUND = {
    "die_area": "100 mm2",
    "power": "200 W",
    "load_power_ratio": 1,
    "core": {"flops": "100 TFLOP/s", "sms": 100, "power": "100 W"},
    "hbm": {"size": "80 GB", "bandwidth": "1 TB/s", "energy_per_bit": "5 pJ"},
    "other": {"power": "10 W"},
}


def changed(chip=V100, **fields):
    return with_fields(chip, {key.replace("__", "."): value for key, value in fields.items()})


def part(name, chip=V100, **fields):
    return derive_chip(changed(chip, **fields)).parts[name]


# DeepFlow's key, and ours with its unit.
_KEYS = {
    "nominal_power_per_mcu": "unit_power W",
    "nominal_flop_rate_per_mcu": "flops_per_cycle",
    "nominal_area_per_mcu": "nominal_unit_area mm2",
    "operating_area_per_mcu": "unit_area mm2",
    "num_mcu_per_bundle": "units_per_sm",
    "num_bundles": "sms",
    "nominal_frequency": "nominal_clock Hz",
    "operating_frequency": "clock Hz",
    "nominal_voltage": "nominal_voltage V",
    "threshold_voltage": "threshold_voltage V",
    "max_voltage": "max_voltage V",
    "dynamic_energy_per_bit": "energy_per_bit J",
    "nominal_energy_per_link": "energy_per_bit J",
    "static_power_per_bit": "leakage_per_bit W",
    "area_per_bit": "area_per_bit mm2",
    "stack_capacity": "stack_size",
    "bank_capacity": "bank_size",
    "size": "size",
    "area_per_stack": "stack_area mm2",
    "mem_ctrl_area": "controller_area mm2",
    "controller_area_per_link": "controller_area mm2",
    "nominal_area_per_link": "area_per_wire mm2",
    "num_links_per_mm": "wires_per_mm",
    "num_links_per_stack": "wires_per_stack",
    "num_stacks": "stacks",
}
_NAMES = {
    "core": ("core", "core"),
    "registers": ("SRAM-R", "reg_mem"),
    "l1": ("SRAM-L1", "L1"),
    "l2": ("SRAM-L2", "L2"),
    "hbm": ("DRAM", "DRAM"),
    "scale_up": ("intra_node", "intra_node"),
    "scale_out": ("inter_node", "inter_node"),
}


def from_deepflow(inputs):
    tech, area, power = (
        inputs[key] | inputs[key]["network"] for key in ("tech_param", "area_breakdown", "power_breakdown")
    )
    chip = {
        "die_area": f"{area['proc_chip_area_budget']} mm2",
        "package_area": f"{area['device_area_budget']} mm2",
        "power": f"{power['TDP']} W",
    }
    for name, (tech_key, budget_key) in _NAMES.items():
        theirs, ours = tech[tech_key], {"area": f"{area[budget_key]} mm2", "power": f"{power[budget_key]} W"}
        for key in theirs.keys() & _KEYS.keys():
            own, _, unit = _KEYS[key].partition(" ")
            ours[own] = f"{theirs[key]} {unit}"
        ours |= {
            own: f"{100 * theirs[key]}%" for key, own in (("util", "utilization"), ("overhead",) * 2) if key in theirs
        }
        if "margin_voltage" in theirs:
            ours["min_voltage"] = f"{theirs['threshold_voltage'] + theirs['margin_voltage']} V"
        if "bandwidth" in theirs:  # in powers of 1024
            ours["bandwidth"] = theirs["bandwidth"].replace("B", "iB/s")
        if "clock" in ours:  # DeepFlow then ignores the nominal one
            ours.pop("nominal_clock", None)
        if budget_key in inputs["perimeter_breakdown"]:
            ours["edge"] = f"{100 * inputs['perimeter_breakdown'][budget_key]}%"
        if area[budget_key]:
            chip[name] = {key: each for key, each in ours.items() if (name, key) != ("hbm", "area_per_bit")}
    return chip


@pytest.mark.parametrize("index", range(5))
def test_deepflows_derived_figures(shared, index):
    case = json.loads((shared / "methods/figures/deepflow_hardware.json").read_text())["cases"][index]
    chip, wanted = from_deepflow(case["inputs"]), case["derived"]
    if case["name"].startswith("A100"):
        # Its budgets come to 116 % of the area and of the edge. These three do not bind, so they can give way.
        with pytest.raises(InputError, match=r"area budgets come to 116\.\d+%"):
            derive_chip(chip)
        chip = changed(chip, scale_up__area="2 mm2", scale_out__area="rest", hbm__edge="rest", scale_up__grid=[2, 2])
    if case["name"].startswith("H100"):  # 100.04 % of the area
        chip = changed(chip, scale_out__area="rest")
    parts = derive_chip(chip).parts
    core, hbm = parts["core"], parts["hbm"]
    assert (core.count, core.sms, hbm.count) == (wanted["matrix_units"], wanted["bundles"], wanted["dram_stacks"])
    pairs = [(core.voltage_v, wanted["core_voltage"]), (hbm.clock_hz, wanted["dram_hz"])]
    if "below the voltage floor" in case["name"]:  # its defect D2: it spends 17 W of 15
        assert core.power_w.used == pytest.approx(15)
        assert core.clock_hz < wanted["core_hz"]
    else:
        pairs += [(core.clock_hz, wanted["core_hz"]), (core.flops_s, wanted["flops_per_s"])]
    if "given" not in case["name"]:  # with a given bandwidth, it prints 1 V whatever the figures
        pairs.append((hbm.voltage_v, wanted["dram_voltage"]))
    for name, level in zip(("registers", "l1", "l2", "hbm"), wanted["memory"].values(), strict=True):
        pairs += [(parts[name].size_bytes, level["bytes"]), (parts[name].bytes_s, level["bytes_per_s"])]
    for name, link, neighbours in zip(("scale_up", "scale_out"), wanted["links"].values(), (4, 1), strict=True):
        if link["wires"]:  # it prints the voltage that it solved for, although that is below the floor
            own = parts[name]
            pairs += [
                (own.count, link["wires"]),
                (own.clock_hz, link["hz"]),
                (own.bytes_s / neighbours, link["bytes_per_s"]),
            ]
    for ours, theirs in pairs:
        assert ours == pytest.approx(theirs, rel=1e-6)


@pytest.mark.parametrize(("name", "real"), [("v100", "v100-sxm-32gb"), ("a100", "a100-sxm-80gb"), ("h100", "h100-sxm")])
def test_the_examples_land_near_the_real_parts(name, real):
    design, listed = derive_chip(CHIPS / f"{name}.yaml"), catalogue_figures(real)
    for key in ("fp16_flops", "sm_count", "l2_mb", "l1_plus_shared_kib_per_sm", "scale_up_gb_s_per_direction"):
        assert design.gpu[key] == pytest.approx(listed[key], rel=0.01)
    assert design.gpu["memory_gb_s"] == pytest.approx(listed["memory_gb_s"], rel=0.11 if name == "v100" else 0.01)
    assert not design.warnings
    ours, theirs = (
        predict(kernel_job("gemm", gpu, m=8192, k=8192, n=8192, dtype="fp16")).time_s for gpu in (design.chip, real)
    )
    assert ours == pytest.approx(theirs, rel=0.1)


@pytest.mark.parametrize("name", ["a100", "h100"])
def test_derived_chips_throttle_and_train_like_the_real_parts(name):
    def trained(gpu):
        train = {"seq_len": 8192, "global_batch": 4, "tokens": "1B"}
        return predict({"model": llama(2, 4096), "system": {"gpu": gpu, "gpus": 1}, "train": train})

    real, derived, throttled = map(trained, (name, str(CHIPS / f"{name}.yaml"), str(CHIPS / f"{name}-throttled.yaml")))
    assert throttled.step_time_s == pytest.approx(real.step_time_s, rel=0.03)
    assert derived.step_time_s == pytest.approx(real.step_time_s, rel=0.05)
    for result in (derived, throttled):
        assert result.energy_kwh == pytest.approx(real.energy_kwh, rel=0.06)
    free = trained({"base": str(CHIPS / f"{name}.yaml"), "load_power_ratio": 1})
    assert free.step_time_s < derived.step_time_s
    assert free.energy_kwh < 0.8 * real.energy_kwh


def test_voltage_scaling_by_hand():
    # 643 units draw 83.59 W at 0.8 V. At 1 V: power x 1 x 0.8^2 / (0.8 x 0.6^2), and the clock x 0.64 / 0.45.
    fast = part("core", power="500 W", core__power=f"{83.59 * 0.64 / 0.288} W")
    assert (fast.voltage_v, fast.clock_hz) == pytest.approx((1.0, 1.33e9 * 0.64 / 0.45))
    # Below the floor only the clock falls: power = 83.59 W x (0.55 / 0.8)^2 x f / f0.
    slow = part("core", core__power="15 W")
    assert (slow.voltage_v, slow.rate_bound) == (0.55, "voltage floor")
    assert slow.clock_hz == pytest.approx(1.33e9 * 15 / 83.59 * (0.8 / 0.55) ** 2)
    # At its ceiling of 1.8 V, HBM leaves power unspent.
    hot = part("hbm", power="900 W", hbm__power="400 W")
    clock = (1.4**2 / 1.8) / (0.8**2 / 1.2)
    assert (hot.voltage_v, hot.rate_bound) == (1.8, "voltage ceiling")
    assert hot.bytes_s == pytest.approx(4096 * 1.38e9 * clock / 8)
    assert hot.power_w.used == pytest.approx(4.2e-12 * 4096 * 1.38e9 * clock * 1.5**2 + 2**37 * 0.6e-12)


@pytest.mark.parametrize(
    ("name", "fields", "count", "bound"),
    [
        ("hbm", {"hbm__area": "14 mm2"}, 2, "area"),
        ("hbm", {"package_area": "1120 mm2"}, 3, "package"),
        ("hbm", {"hbm__size": "32 GB"}, 8, "given"),
        ("scale_up", {"scale_up__area": "5 mm2"}, 10, "area"),
        ("scale_up", {"scale_up__edge": "10 mm"}, 17, "edge"),
        ("core", {"core__voltage": "0.8 V", "core__power": "65 W"}, 500, "power"),
        ("core", {"core__clock": "1.33 GHz", "core__power": "65 W"}, 500, "power"),
        ("l2", {"l2__size": "1 MiB"}, 32, "given"),
    ],
)
def test_what_binds(name, fields, count, bound):
    found = part(name, **fields)
    assert (found.count, found.count_bound) == (count, bound)


def test_a_short_edge_cuts_the_wires_to_the_stacks():
    found = part("hbm", hbm__edge="5 mm")
    assert (found.count, found.wires, found.wires_bound) == (4, 2000, "edge")


def test_a_given_figure_that_needs_more_than_its_budget_is_kept_with_a_warning():
    design = derive_chip(changed(hbm__bandwidth="2 TB/s"))
    assert design.gpu["memory_gb_s"] == 2000
    assert design.warnings == ["hbm.power is 48 W, but the figures given for it need 67.28 W in this technology."]


@pytest.mark.parametrize(
    ("text", "bytes_s"),
    [("1 TB/s", 1e12), ("1TiB/s", 2**40), ("800 Gb/s", 1e11), ("400 Gbps", 5e10), ("1,200 GB/s", 1.2e12)],
)
def test_units(text, bytes_s):
    assert part("hbm", ROUND, hbm__bandwidth=text).bytes_s == bytes_s
    assert derive_chip(changed(die_area="8.15 cm\u00b2", l2__area_per_bit="0.064 \u00b5m^2")).gpu == pytest.approx(
        derive_chip(V100).gpu
    )


_SHARED = {
    "area": ("core", "registers", "l1", "l2", "hbm", "scale_up", "scale_out"),
    "power": ("core", "registers", "l1", "l2", "hbm", "scale_up", "scale_out"),
    "edge": ("hbm", "scale_up", "scale_out"),
}


@settings(max_examples=100)
@given(st.data())
def test_no_budget_is_ever_exceeded(data):
    fields = {"other": None, "power": f"{data.draw(st.floats(30, 3000))} W"}
    fields["core__clock"] = data.draw(st.sampled_from([None, "1 GHz", "2 GHz"]))
    for resource, names in _SHARED.items():
        weights = [data.draw(st.floats(1, 10)) for _ in names]
        fields |= {f"{n}__{resource}": f"{100 * w / sum(weights)}%" for n, w in zip(names, weights, strict=True)}
    try:
        design = derive_chip(changed(**fields))
    except InputError as error:
        assert "core.units_per_sm" in str(error) or "too little" in str(error)
        return
    for each in design.parts.values():
        for use in filter(None, (each.area_mm2, each.power_w, each.edge_mm)):
            assert use.used <= use.budget * (1 + 1e-8)
    for total in (design.area_mm2, design.power_w, design.edge_mm):
        assert total.used <= total.available * (1 + 1e-8)
    assert design.package_mm2.used <= design.package_mm2.budget
    # The core's power again, from the voltage and the clock that it reports.
    core = design.parts["core"]
    assert core.count * 0.13 * (core.voltage_v / 0.8) ** 2 * core.clock_hz / 1.33e9 == pytest.approx(core.power_w.used)
    assert 0.55 <= core.voltage_v <= 1.1


@settings(max_examples=50)
@given(st.sampled_from(_SHARED["power"]), st.floats(1, 200), st.floats(1, 3))
def test_more_power_never_slows_a_part(name, power_w, factor):
    less, more = (part(name, power="9 kW", **{f"{name}__power": f"{each} W"}) for each in (power_w, power_w * factor))
    assert (more.flops_s or more.bytes_s) >= (less.flops_s or less.bytes_s) * (1 - 1e-12)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"core__area": "120%"}, r"core\.area: '120%' is out of range; give 0 to 100 %"),
        ({"l2__area": "70%"}, r"l2\.area: the area budgets come to 109\.\d+% of 815 mm2 \(core 244\.5 \+"),
        ({"hbm__power": "200 W"}, r"hbm\.power: the power budgets come to 113"),
        ({"scale_up__edge": "46%"}, r"edge budgets come to 101%"),
        ({"core__voltage": "1.3 V"}, r"core\.voltage: 1\.3 V is out of range.*0\.55 to 1\.1 V"),
        ({"hbm__nominal_voltage": "0.3 V"}, r"hbm\.nominal_voltage: 0\.3 V is out of range"),
        ({"hbm__min_voltage": "0.4 V"}, r"hbm\.min_voltage: 0\.4 V is out of range"),
        ({"scale_up__max_voltage": "1 V"}, r"scale_up\.max_voltage: 1 V is out of range"),
        ({"core__nominal_voltage": "800 V"}, r"core\.nominal_voltage: '800 V' is out of range"),
        ({"core__clock": "3 GHz"}, r"core\.clock: 3 GHz needs 1\.39 V"),
        ({"hbm__energy_per_bit": 4.2}, r"hbm\.energy_per_bit: 4\.2 has no unit; write one like 4\.2 pJ"),
        ({"core__area": 0.3}, r"core\.area: 0\.3 has no unit.*30%"),
        ({"die_area": "815"}, r"die_area: '815' has no unit"),
        ({"l2__power": "2 mm2"}, r"l2\.power: the unit 'mm2' does not suit"),
        ({"l2__power": "2 MW"}, r"l2\.power: the unit 'MW'"),
        ({"hbm__stack_size": "4 Gb"}, r"hbm\.stack_size: the unit 'Gb'"),
        ({"l1__area": ["1 mm2"]}, r"l1\.area: .* is not a number with a unit"),
        ({"l2__area": "0.1 mm2"}, r"l2\.area: 0\.1 mm2 is too little for one bank"),
        ({"hbm__power": "10 mW"}, r"hbm\.power: 0\.01 W covers no more than the leakage"),
        ({"scale_out__power": "0%"}, r"scale_out\.power: 0 W runs nothing"),
        ({"package_area": "850 mm2"}, r"package_area: leaves 35 mm2 beside the die"),
        ({"core__unit_area": None}, r"core\.unit_area: missing; add it to the chip, or give core\.sms instead"),
        ({"hbm": None, "l2": None}, r"hbm: missing.*SRAM alone"),
        ({"die_area": "3000 mm2", "package_area": "4000 mm2", "dies": 2}, r"dies: 2 would be 1,508 mm2 each, past the"),
        ({"die_area": "90000 mm2", "package_area": "99000 mm2"}, r"scale_up\.grid"),
        ({"price": H100["price"] | {"defect_density": 0.1}}, r"has no unit; write one like 0\.1 /cm2"),
        ({"hbm": "big"}, r"hbm: expected keys and values"),
        ({"core__unit_aera": "1 mm2"}, r"core: unknown key 'unit_aera'; nearest: unit_area"),
        ({"cores": {}}, r"unknown key 'cores'; nearest: core"),
        ({"core__formats": {"fp8": 2}}, r"core\.formats: rates are relative to the 16-bit one"),
        ({"scale_up__grid": [4, 4]}, r"scale_up\.chips: grid already says that"),
        ({"scale_up__link": "die-to-die"}, r"scale_up\.link: die-to-die forms a grid"),
        ({"flopcast_chip": 2}, r"upgrade"),
        ({"base": "h100"}, r"h100-sxm is a datasheet"),
    ],
)
def test_bad_input_names_the_part(fields, message):
    with pytest.raises(InputError, match=message):
        derive_chip(changed(**fields))


def test_a_job_takes_the_file_and_reruns_without_it(tmp_path):
    (file := tmp_path / "mine.json").write_text(json.dumps(H100))
    asked = job(llama(), str(file), dp=4, tp=4)
    first, starved = (predict(with_fields(asked, each)) for each in ({}, {"system.gpu.HBM.power": "1%"}))
    file.unlink()
    assert starved.step_time_s > 1.1 * first.step_time_s
    assert starved.job.system.gpu["hbm"] == H100["hbm"] | {"power": "1%"}
    assert starved.job.system.scale_out_gbps_per_gpu == pytest.approx(400)
    assert predict(json.loads(json.dumps(starved.to_dict()["job"]))).step_time_s == starved.step_time_s


def test_a_datasheet_figure_overrides_the_derived_one():
    slow, fast = (
        predict(kernel_job("gemm", H100 | each, m=1, k=65536, n=65536)).time_s for each in ({}, {"memory_gb_s": 6700})
    )
    assert slow / fast == pytest.approx(2, rel=0.06)
    assert "in place of the 3350" in derive_chip(H100 | {"memory_gb_s": 6700}).assumed[-1]


def test_energy_follows_the_chips_own_figures():
    def run(**fields):
        result = predict(job(llama(), changed(ROUND, **fields), train={"tokens": "1B", "failures": False}))
        return result.energy_breakdown_kwh, result.days * 24, result.model_flops_per_token * 1e9

    (usual, hours, flops), (hungry, *_) = run(), run(hbm__energy_per_bit="10 pJ", core__power="50 W")
    assert usual["idle"] == pytest.approx(0.010 * hours)
    assert (hungry["memory"] / usual["memory"], hungry["compute"] / usual["compute"]) == pytest.approx((2, 0.5))
    # 1 pJ a FLOP, and the units also draw while they fill, wait for a last wave or recompute scores.
    assert 1 < usual["compute"] * 3.6e6 / (flops * 1e-12) < 2


def test_serving_energy_follows_the_chips_own_figures():
    def joules(**fields):
        serve = {"input_len": 16, "output_len": 64, "concurrency": 1, "requests": 2}
        result = predict({"model": "llama-3.1-8b", "system": {"gpu": changed(ROUND, **fields)}, "serve": serve})
        return result.energy_j_per_token

    # A token reads 7.5B weights of 16 bits, at 5 pJ a bit more. The chip's limit has no part in it.
    assert joules(hbm__energy_per_bit="10 pJ") - joules() == pytest.approx(7.5e9 * 16 * 5e-12, rel=0.15)
    assert joules(power="400 W") == pytest.approx(joules())


def test_only_a_limit_below_the_draw_slows_the_clock_and_by_the_chips_own_curve():
    core = {key: V100["core"][key] for key in V100["core"] if key != "power"} | {"voltage": "0.8 V", "power": "100 W"}
    chip = changed(
        ROUND, die_area="300 mm2", core=core, other=None, hbm__energy_per_bit="1 fJ", hbm__bandwidth="100 TB/s"
    )

    def time_s(limit_w):
        return predict(kernel_job("gemm", chip | {"power_w": limit_w}, m=32768, k=32768, n=32768, dtype="fp16")).time_s

    assert time_s(84) == pytest.approx(time_s(200))
    # 0.6 V takes a third of the 83.59 W, and gives (0.16 / 0.6) / 0.45 of the clock.
    assert time_s(83.59 / 3) / time_s(200) == pytest.approx(0.45 / (0.16 / 0.6), rel=0.03)


def test_the_price():
    design = derive_chip(changed(H100, price__defect_density="0 /cm2"))
    assert design.price_usd == pytest.approx(12 * design.area_mm2.used + 40 * 80 + 10_000)
    assert design.usd_per_hour == pytest.approx(design.price_usd / 35_064)


def run_chip(*words):
    return CliRunner().invoke(flopcast, ["chip", *map(str, words)], catch_exceptions=False)


@pytest.mark.parametrize("name", ["v100", "a100", "h100", "h100-throttled", "wafer", "train"])
def test_the_command_shows_every_example(name):
    done = run_chip(CHIPS / f"{name}.yaml", "--details")
    assert (done.exit_code, done.stderr) == (0, "")
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "What binds" in done.stdout and "Used of budgeted" in done.stdout


def test_what_the_command_writes_reads_back(tmp_path):
    saved, printed = tmp_path / "saved.yaml", tmp_path / "printed.json"
    words = ("--set", "core.utilization=85%", "--format", "json")
    assert run_chip(CHIPS / "v100.yaml", *words, "--save", saved, "-o", printed).exit_code == 0
    for file in (saved, printed):
        flops_s = json.loads(run_chip(file, "--format", "json").stdout)["parts"]["core"]["flops_s"]
        assert math.isclose(flops_s, 106.27e12, rel_tol=1e-4)
    assert len(run_chip(saved, "--format", "csv").stdout.splitlines()) == 9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([CHIPS / "v100.yaml", "--set", "core.area=300"], "core.area: '300' has no unit"),
        ([CHIPS / "v100.yaml", "--seed", "1"], "--seed: is for an optimisation"),
        ([CHIPS / "v100.yaml", "--save", "chip.txt"], "--save: cannot tell the format"),
        ([CHIPS.parent / "own-gpu.toml"], "has no technology and no budgets"),
        (["h100"], "A datasheet is a job's --gpu"),
        ([CHIPS / "v100.yaml", "--optimize", "absent.yaml"], "absent.yaml"),
    ],
)
def test_the_command_refuses(words, message):
    done = run_chip(*words)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_first_chip_needs_only_a_base_an_area_and_a_power():
    whole, half = (
        derive_chip(
            {"base": str(CHIPS / "starter.yaml"), "die_area": f"{814 * share} mm2", "power": f"{700 * share} W"}
        )
        for share in (1, 0.5)
    )
    assert whole.gpu["bf16_flops"] == pytest.approx(catalogue_figures("h100-sxm")["bf16_flops"], rel=0.01)
    assert half.gpu["bf16_flops"] == pytest.approx(whole.gpu["bf16_flops"] / 2, rel=0.01)
    assert not half.warnings and "price" not in half.chip


@pytest.mark.parametrize("more", [{}, {"process": "3nm"}, {"process_node": "N3"}])
def test_a_chip_without_technology_is_led_to_the_starter(more):
    with pytest.raises(InputError, match=r"base: examples/chips/starter\.yaml"):
        derive_chip({"die_area": "800 mm2", "power": "900 W"} | more)


def test_a_job_on_a_derived_chip_discloses_its_wider_range_without_a_warning():
    own, listed = (predict(job(llama(), gpu, dp=8)) for gpu in (H100, "h100-sxm"))
    assert own.warnings == listed.warnings
    assert own.step_time_range_s[1] / own.step_time_s > listed.step_time_range_s[1] / listed.step_time_s
    assert "likely range: wider (no measured run is on h100-derived)" in str(own)


def test_a_rate_in_the_wrong_unit_is_still_warned_of():
    result = predict(job(llama(), {"base": "h100", "memory_gb_s": 3.35}, dp=8))
    assert any("1,000.0 times off" in text for text in result.warnings)
