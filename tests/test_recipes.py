"""Number formats. The bytes of each cast are those of torchao 0.18's roofline, plus the scales that it leaves out."""

import json

import pytest
import sympy
from click.testing import CliRunner
from helpers import job, kernel_job, llama

from flopcast import InputError, compare_recipes, linear_layers, predict
from flopcast.cli.commands import flopcast as command
from flopcast.hardware.architecture import load_architecture
from flopcast.precision.recipe import load_recipe, recipe_names

M, K, N = 16384, 8192, 4096
BOTH = "forward+backward"
TORCHAO_NAMES = {
    "tensorwise": "fp8-tensorwise",
    "rowwise": "fp8-rowwise",
    "rowwise_with_gw_hp": "fp8-rowwise-gw-hp",
    "blockwise_128": "fp8-blockwise",
    "mxfp8_cublas": "mxfp8",
    "mxfp8_32x32_weight": "mxfp8-32x32-weight",
    "mxfp8_32x32_flexible_gemm_layout": "mxfp8-32x32-flexible",
    "mxfp4_cutlass": "mxfp4",
}


def linear(recipe, gpu="b200", m=M, k=K, n=N, **more):
    return predict(kernel_job("gemm", gpu, m=m, k=k, n=n, recipe=recipe, **more))


def cast_bytes(result, of=""):
    return [part.traffic_bytes["hbm"] for part in result.kernels if part.name.startswith(f"cast of the {of}")]


@pytest.mark.parametrize(
    ("recipe", "activation", "weight"),
    [
        ("fp8-tensorwise", [2, 0, 4], [2, 0, 3, 3]),
        ("fp8-rowwise", [5, 3], [3, 4, 3]),
        ("fp8-rowwise-gw-hp", [3], [3, 0, 3]),
        ("fp8-blockwise", [3 + 4 / 128] * 2, [3 + 4 / 128**2] * 2),
        ("mxfp8", [3 + 1 / 32] * 2, [3 + 1 / 32] * 2),
        ("mxfp8-32x32-weight", [3 + 1 / 32] * 2, [3 + 1 / 1024, 2 + 2 / 1024]),
        ("mxfp8-32x32-flexible", [3 + 1 / 1024], [3 + 1 / 1024]),
        ("mxfp4", [2.5 + 1 / 32] * 2, [2.5 + 1 / 32] * 2),
    ],
)
def test_training_casts(recipe, activation, weight):
    plain, fused = linear(recipe, passes=BOTH), linear(recipe, passes=BOTH, before="relu", after="sigmoid")
    close = {"rel": 1e-3 if "rowwise" in recipe else 1e-12}  # a row's scale is 4 bytes
    for name, elements in (("input", M * K), ("output gradient", M * N)):
        assert cast_bytes(plain, name) == pytest.approx([each * elements for each in activation], **close)
        assert sum(cast_bytes(plain, name)) - sum(cast_bytes(fused, name)) == 2 * elements
    assert (
        cast_bytes(plain, "weight")
        == cast_bytes(fused, "weight")
        == pytest.approx([each * K * N for each in weight], **close)
    )


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("fp8-tensorwise", [2 * M * K, 0, 3 * M * K]),
        ("fp8-rowwise", [3 * M * K + 4 * M]),
        ("mxfp8", [3 * M * K + M * K / 32]),
        ("mxfp4", [2.5 * M * K + M * K / 32]),
        ("nvfp4", [2 * M * K, 0, 2.5 * M * K + M * K / 16]),
        ("nvfp4-static", [2.5 * M * K + M * K / 16]),
        ("int4", []),
    ],
)
def test_inference_casts(recipe, expected):
    assert cast_bytes(linear(recipe)) == expected


def test_a_cast_absorbs_the_activation_before_it():
    activation, cast, _ = linear("fp8-rowwise", before="relu").kernels
    assert activation.traffic_bytes["hbm"] + cast.traffic_bytes["hbm"] == 3 * M * K + 4 * M


@pytest.mark.parametrize(
    ("recipe", "activation", "weight"),
    [
        ("bf16", 2, 2),
        ("fp8-tensorwise", 1, 1),
        ("fp8-blockwise", 1 + 4 / 128, 1 + 4 / 128**2),
        ("mxfp4", 0.5 + 1 / 32, 0.5 + 1 / 32),
        ("nvfp4", 0.5 + 1 / 16, 0.5 + 1 / 16),
        ("int8", 2, 1 + 2 / K),
        ("int4", 2, 0.5 + 2.5 / 128),
    ],
)
def test_a_product_reads_its_scales_and_writes_16_bits(recipe, activation, weight):
    product = linear(recipe, {"base": "b200", "l2_mb": 10**6}).kernels[-1]
    assert product.traffic_bytes["hbm"] == activation * M * K + weight * K * N + 2 * M * N


def test_cast_time_on_torchaos_terms_equals_its_figures(shared):
    figures = json.loads((shared / "methods/figures/torchao_roofline.json").read_text())
    compared = 0
    for case in figures["training"]:
        gpu = figures["gpus"][case["gpu"]]
        bytes_s = gpu["memory_bytes_per_s"] * gpu["memory_efficiency"]
        for theirs in TORCHAO_NAMES.keys() & case["recipes"].keys():
            for key, around in (("overhead_s", {}), ("overhead_fused_s", {"before": "relu", "after": "relu"})):
                result = linear(TORCHAO_NAMES[theirs], m=case["M"], k=case["K"], n=case["N"], passes=BOTH, **around)
                time_s = sum(max(each / bytes_s, figures["kernel_floor_s"]) for each in cast_bytes(result))
                # Its defect T5 leaves out the scales: at most a 32nd of a byte on a cast that moves half a byte.
                assert 1 - 1e-9 <= time_s / case["recipes"][theirs][key] < (1.001 if theirs == "tensorwise" else 1.025)
                compared += 1
    assert compared > 200


def test_the_ideal_of_the_casts_stands_beside_their_forecast():
    """torchao's roofline: 8 bytes an element of the input and the output's gradient, and 10 of the weight."""
    asked = kernel_job("gemm", "b200", m=16384, k=8192, n=7168, passes=BOTH)
    [row] = compare_recipes(asked, ["rowwise"], break_even=False)["recipes"]
    bytes_s = 7.7e12 * load_architecture("blackwell", {}).memory_efficiency  # as measured; torchao assumes 0.92
    moved_bytes = 8 * 16384 * (8192 + 7168) + 10 * 8192 * 7168
    assert row["ideal_cast_s"] == pytest.approx(moved_bytes / bytes_s, rel=1e-3)
    assert row["ideal_cast_s"] < row["tuned_cast_s"] < row["cast_s"]


def test_only_the_weight_gradient_stays_in_16_bits():
    low, mixed = (
        {part.name: part.time_s for part in linear(each, passes=BOTH).kernels}
        for each in ("fp8-rowwise", "fp8-rowwise-gw-hp")
    )
    assert mixed["GEMM"] == low["GEMM"]
    assert mixed["GEMM, weight gradient"] == linear("bf16", passes=BOTH).kernels[-1].time_s


@pytest.mark.parametrize(("outputs", "speedup"), [(1280, 1.0), (7168, 1.5)])
def test_tensorwise_fp8_on_llama_70b_shapes(outputs, speedup):
    assert linear("fp8-tensorwise", "h100", n=outputs, passes=BOTH).speedup_over_bf16 == pytest.approx(speedup, rel=0.1)


@pytest.mark.parametrize(
    ("recipe", "gpu", "fields", "message"),
    [
        ("mxfp8", "h100", {"software": "vllm", "passes": BOTH}, "came with fp4, and h100-sxm has no fp4 rate"),
        ("nvfp4", "h100", {}, "no fp4 rate is known for h100-sxm.* run it weight-only"),
        ("nvfp4", "h100", {"software": "vllm", "passes": BOTH}, "no fp4 rate"),
        ("nvfp4", "mi355x", {}, "nvfp4: mi355x has no hardware for its scales"),
        ("nvfp4-static", "b200", {"passes": BOTH}, "inference only"),
        ("bf16", "b200", {"dtype": "fp8"}, "fp8 is not the format of bf16"),
        ("mxfp4", "b200", {"dtype": "nvfp4"}, "nvfp4 is not the format of mxfp4"),
        ("fp8-rowwise", "b200", {"dtype": "nvfp4"}, "nvfp4 is not the format of fp8-rowwise"),
    ],
)
def test_formats_that_cannot_run_are_refused(recipe, gpu, fields, message):
    with pytest.raises(InputError, match=message):
        linear(recipe, gpu, **fields)


def test_a_serving_engine_runs_a_missing_format_weight_only_and_says_so():
    thin, wide = (linear("fp8-rowwise", "a100", m=m, software="vllm") for m in (1, M))
    assert "runs weight-only" in thin.warnings[0]
    assert thin.hbm_bytes == pytest.approx(K * N, rel=0.01)
    assert thin.speedup_over_bf16 > 1.4 and wide.speedup_over_bf16 < 1


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if load_recipe(name).trains])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_neox"])
def test_every_training_recipe_works_for_any_model(recipe, model_type):
    result = predict(
        job(llama(model_type=model_type), "b200", train={"precision": recipe}, tp=2, sequence_parallel=True)
    )
    assert (result.step_breakdown_s["casts"] > 0) == (recipe not in ("bf16", "fp16"))


@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "mi300x"])
def test_weight_only_loses_on_a_large_product(gpu):
    assert linear("int4", gpu).speedup_over_bf16 < 1


def test_break_even_sizes():
    raw = kernel_job("gemm", m=M, k=K, n=N, passes=BOTH)
    (row,) = compare_recipes(raw, ["fp8-tensorwise"])["recipes"]
    least, most = row["faster_for_m"]
    speedups = [linear("fp8-tensorwise", "h100", m=m, passes=BOTH).speedup_over_bf16 for m in (least * 3 // 4, least)]
    assert speedups[0] < 1 < speedups[1] and most is None
    (row,) = compare_recipes(kernel_job("gemm", m=M, k=K, n=N), ["int4"])["recipes"]
    assert row["faster_for_m"][0] is None and row["faster_for_m"][1] < 2048


@pytest.mark.parametrize("recipe", ["bf16", "fp8-tensorwise", "fp8-blockwise", "nvfp4"])
@pytest.mark.parametrize("shape", [(M, K, N), (8, 4096, 14336), (300, 70000, 200)])
def test_the_closed_form_is_the_forecast(recipe, shape):
    m, k, n = shape
    result = compare_recipes(
        kernel_job("gemm", "b200", m=m, k=k, n=n, recipe=recipe, passes=BOTH), ["bf16"], formula=True
    )
    form = sympy.sympify(result["formula_s"], locals={name: sympy.Symbol(name) for name in "MKN"})
    assert float(form.subs({"M": m, "K": k, "N": n})) == pytest.approx(result["time_s"], rel=1e-3)
    if m == M:
        larger = linear(recipe, m=m * 3 // 2, k=k * 5 // 4, passes=BOTH)
        assert float(form.subs({"M": m * 1.5, "K": k * 1.25, "N": n})) == pytest.approx(larger.time_s, rel=0.06)


def test_linear_layers_of_llama_70b_at_tp_8():
    shapes = [(each["k"], each["n"]) for each in linear_layers("llama-3.1-70b", 8)]
    assert shapes == [(8192, 1280), (1024, 8192), (8192, 7168), (3584, 8192), (8192, 128256 // 8)]


def test_the_command_names_the_fastest_recipe_of_each_format_asked_for():
    words = ["gemm", "16kx8kx4k", "--gpu", "b200", "--precision", "fp8,fp4"]
    result = json.loads(CliRunner().invoke(command, [*words, "--format", "json"]).stdout)
    assert [result["job"]["kernel"][key] for key in "mkn"] == [16384, 8192, 4096]
    text = CliRunner().invoke(command, words).stdout
    assert "weight-only" not in text
    for unit in ("fp8", "fp4"):
        best = min((row for row in result["recipes"] if unit in row["recipe"]), key=lambda row: row["time_s"])
        assert f"{unit} {best['speedup_over_bf16']:.2f}x ({best['recipe']})" in text


@pytest.mark.parametrize("rate", ["1800 TFLOP/s", "1.8 PFLOPS", "1800TFLOPs"])
def test_a_datasheet_gives_its_rates_with_their_units(rate):
    def time_s(flops):
        gpu = {"bf16_flops": flops, "memory_gb": "288 GB", "memory_gb_s": "8 TB/s"}
        return predict({"system": {"gpu": gpu}, "kernel": {"op": "gemm", "m": 8192, "k": 8192, "n": 8192}}).time_s

    assert time_s(rate) == time_s(1.8e15)
