"""Whole models: those of transformers, a trace as the model of a job, and the command."""

import json
import sys
from functools import cache

import pytest
from click.testing import CliRunner
from helpers import job, llama

import flopcast
from flopcast import InputError, trace_jax, trace_torch
from flopcast.cli.commands import flopcast as command

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
LLAMA = llama(layers=4, width=4096, heads=32, kv_heads=8, vocab=32000, max_position_embeddings=4096)


def built(name, dtype="bfloat16", **config):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    with torch.device("meta"):
        return kind(kind.config_class(**config)).to(getattr(torch, dtype))


def empty(*shape, dtype="long"):
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


@cache
def traced_llama(backward=True, **more):
    model = built("LlamaForCausalLM", **{key: each for key, each in LLAMA.items() if key != "model_type"}, **more)
    return trace_torch(model, empty(2, 4096), labels=empty(2, 4096), backward=backward)


@pytest.mark.parametrize(
    ("name", "config", "layers"),
    [
        ("LlamaForCausalLM", SMALL | {"num_key_value_heads": 2}, 3),
        ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 3, "n_head": 4}, 3),
        ("MixtralForCausalLM", SMALL | {"num_key_value_heads": 2}, 3),
        ("BertForMaskedLM", SMALL, 3),
        ("AlbertForMaskedLM", SMALL, 1),  # its layers share their weights, so no pipeline can part them
        ("ViTForImageClassification", SMALL, 3),
        ("ResNetForImageClassification", {"depths": [1, 3], "hidden_sizes": [64, 128]}, 4),
    ],
)
def test_models_from_transformers_trace_whole_and_train(name, config, layers):
    model = built(name, "float32", **config)
    x = empty(2, 3, 224, 224, dtype="float32") if "Image" in name else empty(2, 32)
    trace = trace_torch(model, x, labels=empty(2) if "Image" in name else empty(2, 32), backward=True)
    assert trace.unpriced == []
    assert trace.predict().time_s > 0
    result = flopcast.predict(job(trace, train={"seq_len": 32, "global_batch": 2}, micro_batch=2))
    assert result.parameters == sum(each.numel() for each in model.parameters())
    assert result.stages[0].layers == layers
    assert result.model_flops_per_token * 64 == pytest.approx(3 * trace.forward.matmul_flops, rel=1e-3)


def test_mixtral_counts_the_experts_that_a_token_uses():
    config = SMALL | {"num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 2}
    trace = trace_torch(built("MixtralForCausalLM", **config), empty(2, 32), backward=True)
    own = flopcast.predict(job({"model_type": "mixtral", **config}, train={"seq_len": 32}))
    assert trace.matmul_flops == pytest.approx(own.model_flops_per_token * 64, rel=1e-4)


@pytest.mark.parametrize("more", [{}, {"use_cache": False}, {"attn_implementation": "eager"}])
def test_a_traced_llama_agrees_with_the_built_in_one(more):
    own = flopcast.predict(job(LLAMA, train={"global_batch": 2}, micro_batch=2))
    result = traced_llama(**more).predict("h100-sxm", software="megatron")
    assert result.matmul_flops == pytest.approx(own.model_flops_per_token * 8192, rel=0.01)
    assert result.time_s == pytest.approx(own.step_time_s - own.step_breakdown_s["optimizer"], rel=0.1)
    assert result.time_s < result.eager_time_s


@pytest.mark.parametrize(
    "fields",
    [
        {"dp": 8, "zero": 1},
        {"dp": 2, "pp": 4, "recompute": "full"},
        {"dp": 8, "zero": 3, "software": "torchtitan", "recompute": "selective", "micro_batch": 2},
        {"dp": 4, "software": "fsdp", "train": {"attention": "unfused"}},
        {"dp": 8, "train": {"precision": "fp8-tensorwise", "optimizer": "muon"}},
    ],
)
def test_a_traced_llama_trains_like_the_built_in_one(fields):
    own, traced = (flopcast.predict(job(each, **fields)) for each in (LLAMA, traced_llama()))
    assert traced.parameters == own.parameters
    assert traced.model_flops_per_token == pytest.approx(own.model_flops_per_token, rel=1e-6)
    assert traced.step_time_s == pytest.approx(own.step_time_s, rel=0.03)
    assert traced.peak_memory_gib == pytest.approx(own.peak_memory_gib, rel=0.03)


def test_a_traced_model_is_searched_and_its_job_is_plain_data():
    found = flopcast.search(job(traced_llama(backward=False), system={"gpus": 8}), top=3)
    assert {(each.job.plan.tp, each.job.plan.cp) for each in found.plans} == {(1, 1)}
    assert {each.job.plan.pp for each in found.plans} == {1, 2, 4}
    best = found.plans[0]
    assert flopcast.predict(json.loads(json.dumps(best.to_dict()["job"]))).step_time_s == best.step_time_s
    tight = job(traced_llama(), gpu={"base": "h100-sxm", "memory_gb": 8}, system={"gpus": 1})
    assert flopcast.search(tight).fixes


def test_what_a_traced_model_cannot_do_is_refused():
    trace = traced_llama()
    serving = {"model": trace, "system": {"gpu": "h100"}, "serve": {"input_len": 8, "output_len": 8, "concurrency": 1}}
    damaged = trace.as_model() | {"layers": [7]}
    for bad, message in [
        (job(trace, tp=2), "no named dimensions"),
        (job(trace, train={"seq_len": 2048}), "the trace's is 4096"),
        (job(trace, train={"lora_rank": 8}), "lora_rank"),
        (job(trace * 2), "whole trace"),
        (job(damaged), "no traced model"),
        (serving, "only be trained"),
    ]:
        with pytest.raises(InputError, match=message):
            flopcast.predict(bad)


@pytest.mark.parametrize("form", ["scan", "scopes", "plain loop", "indexed"])
def test_the_layers_of_a_jax_function_are_found(form):
    jax = pytest.importorskip("jax")

    is_stacked = form in ("scan", "indexed")

    def layer(x, w):
        return x + jax.nn.gelu(x @ w["up"]) @ w["down"], None

    def network(weights, tokens):
        x = weights["table"][tokens]
        if form == "scan":
            x = jax.lax.scan(layer, x, weights["layers"])[0]
        for index in range(6 * (form != "scan")):
            w = jax.tree.map(lambda w, at=index: w[at], weights["layers"]) if is_stacked else weights["layers"][index]
            x = (jax.named_scope(f"block_{index}")(layer) if form == "scopes" else layer)(x, w)[0]
        return x @ weights["table"].T

    def arrays(*depth):
        shapes = {"up": (*depth, 256, 1024), "down": (*depth, 1024, 256)}
        return {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in shapes.items()}

    table = jax.ShapeDtypeStruct((1000, 256), "bfloat16")
    weights = {"table": table, "layers": arrays(6) if is_stacked else [arrays()] * 6}
    trace = trace_jax(network, weights, jax.ShapeDtypeStruct((4, 128), "int32"), backward=True)
    result = flopcast.predict(job(trace, train={"seq_len": 128}, pp=3))
    assert [each.layers for each in result.stages] == [2, 2, 2]
    assert result.parameters == 6 * 2 * 256 * 1024 + 1000 * 256
    assert result.model_flops_per_token == 6 * result.parameters


def test_a_recurrent_layer_keeps_its_steps_in_one_layer_of_a_job():
    torch = pytest.importorskip("torch")
    with torch.device("meta"):
        layer = torch.nn.LSTM(256, 256, batch_first=True)

    def trained(steps):
        trace = trace_torch(layer, empty(8, steps, 256, dtype="float32"))
        return flopcast.predict(job(trace, train={"seq_len": steps}, micro_batch=64))

    short, long = trained(100), trained(200)
    assert (short.parameters, short.stages[0].layers) == (8 * 256 * 257, 1)
    assert short.model_flops_per_token == 3 * 2 * 8 * 256 * 256
    assert long.memory_breakdown_gib["activations"] == pytest.approx(
        2 * short.memory_breakdown_gib["activations"], 0.01
    )


def run(*words):
    return CliRunner().invoke(command, ["trace", *map(str, words)])


def test_the_command_traces_a_class_on_the_meta_device(tmp_path):
    pytest.importorskip("torch")
    file = tmp_path / "big.py"
    file.write_text(
        "import torch\nprint('loading')\ndef make():\n    return torch.nn.Linear(2**20, 2**20, bias=False)\n"
    )
    done = run(f"{file}:make", "8x1M", "--dtype", "bf16", "--backward", "--format", "json")
    result = json.loads(done.stdout)
    assert (result["matmul_flops"], result["fits"]) == (2 * 2 * 8 * 2**40, False)
    assert max(map(len, run(f"{file}:make", "f32[8,1M]", "--eager").stdout.splitlines())) <= 80


def test_the_command_makes_a_class_with_its_arguments_and_asks_for_integer_ids(tmp_path):
    pytest.importorskip("torch")
    file = tmp_path / "layers.py"
    file.write_text("from torch.nn import Embedding, Linear\nWIDTH = 512\n")
    done = run(f"{file}:Linear(WIDTH, **{{'out_features': 256}})", "8x512", "--format", "json")
    assert json.loads(done.stdout)["matmul_flops"] == 2 * 8 * 512 * 256
    assert "8x2k:int64" in run(f"{file}:Embedding(100, 64)", "8x16").stderr
    file.write_text("import torch\nclass Net:\n    named = lambda size: torch.nn.Linear(512, int(size))\n")
    assert run(f"{file}:Net.named('256')", "8x512").exit_code == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["{}"], "is not FILE.py:NAME"),
        (["{}x:f", "4"], "no file"),
        (["{}:ff", "4"], "nearest: f"),
        (["{}:Net", "4"], "Net needs arguments"),
        (["{}:f"], "needs a shape"),
        (["{}:f", "4xfour"], "not a number"),
        (["{}:f", "4x4:bf17"], "nearest: bf16"),
        (["{}:f", "4x5"], "f.py:3 cannot be traced. TypeError"),
        (["{}:f", "4x4", "--gpu", "h1000"], "unknown GPU"),
        (["{}:f", "4x4", "--set", "train.seq_len=4"], "no bearing"),
    ],
)
def test_bad_input_to_the_command_gets_one_line(tmp_path, words, message):
    pytest.importorskip("jax")
    (file := tmp_path / "f.py").write_text(
        "import jax\ndef f(x):\n    return x @ x\nclass Net:\n    def __init__(self, n): ...\n"
    )
    done = run(*(each.format(file) for each in words))
    assert (done.exit_code, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


def test_a_job_never_runs_a_file(tmp_path):
    (file := tmp_path / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    for model in (f"{file}:Net", str(file), {"model_type": "traced", "file": f"{file}:Net"}):
        with pytest.raises(InputError):
            flopcast.predict(job(model))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("package", "trace"), [("torch", trace_torch), ("jax", trace_jax)])
def test_a_missing_extra_says_what_to_install(monkeypatch, package, trace):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"pip install .*\[{package}\]"):
        trace(abs, 1)
