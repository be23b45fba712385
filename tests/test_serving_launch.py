"""The defaults, memory rules and refusals of vLLM 0.36 and SGLang 1.0, worked by hand from their sources."""

import json
import re
import shlex
import subprocess

import pytest
from serving_jobs import serving

from flopcast import InputError, export_launch, import_launch, predict, search
from flopcast.base.bundled import entry
from flopcast.models.sources import presets

H100_GIB = 79.19  # what a process sees
LOAD = {"serve.input_len": 1024, "serve.output_len": 128}
EXPERT_PARALLEL = {"tp": 8, "ep": 8, "attention_dp": True}


def command(job):
    """The exported command's flags with their values, and the checkpoint under `model`."""
    text = export_launch(job, job["software"]).text
    words = shlex.split(text.replace("\\\n", " "), comments=True)
    flags = {word: value for word, value in zip(words, [*words[1:], ""], strict=True) if word.startswith("--")}
    return flags | {"model": flags.get("--model-path") or words[words.index("serve") + 1], "text": text}


def imported(text, gpu="h100", **fields):
    return predict(import_launch(text, {"system.gpu": gpu, **LOAD, **fields}).complete())


def refusal(job):
    """`run` warns of it, and export gives the same reason."""
    job = job | {"serve": job["serve"] | {"concurrency": 1}}
    (warning,) = (each for each in predict(job).warnings if "cannot launch" in each)
    with pytest.raises(InputError) as error:
        export_launch(job, job["software"])
    assert warning.partition("as written: ")[2].rstrip(".") in str(error.value)
    return warning


@pytest.mark.parametrize(("engine", "flag"), [("vllm", "--max-model-len"), ("sglang", "--context-length")])
def test_the_context_is_the_models_if_that_fits(engine, flag):
    assert command(serving(software=engine))[flag] == "131072"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_otherwise_it_is_the_longest_that_fits_with_a_gib_to_spare(engine):
    result = predict(serving("qwen3-32b", software=engine, gpu_memory_utilization=0.9))
    gib_per_token = 64 * 2 * 8 * 128 * 2 / 2**30
    spare_gib = result.kv_cache_gib - result.job.serve.max_model_len * gib_per_token
    assert result.fits and 1 <= spare_gib < 1 + 1024 * gib_per_token
    assert 1152 < result.job.serve.max_model_len < 40_960


def test_the_tail_of_the_lengths_is_cut_at_the_models_limit():
    job = serving("llama-3-8b", input_len=4000, output_len=500, length_distribution="lognormal")
    assert command(job)["--max-model-len"] == "8192"


def test_a_config_without_a_limit_leaves_the_context_to_the_checkpoint():
    model = {key: value for key, value in entry(presets(), "llama-3.1-8b").items() if "position" not in key}
    assert command(serving(model))["--max-model-len"] == "auto"
    assert "--context-length" not in command(serving(model, software="sglang"))


def test_vllm_fills_the_gpu_but_for_its_margin():
    """It keeps free the larger of 1 GiB and 0.75 of a step's peak, which for 64 requests is far less."""
    job = serving(max_batch_size=64)
    result = predict(job)
    used_gib = result.weights_gib + result.working_memory_gib + result.kv_cache_gib
    assert result.job.serve.gpu_memory_utilization == 1 and "--gpu-memory-utilization" not in command(job)
    assert 1 < H100_GIB - used_gib < 2.5  # with the CUDA context and graphs
    assert predict(serving(software="vllm-2025")).job.serve.gpu_memory_utilization == 0.9


@pytest.mark.parametrize(
    ("engine", "gpu", "tokens"),
    [("vllm", "b200", 16384), ("vllm", "h200", 8192), ("vllm", "a100", 2048), ("vllm-2025", "b200", 8192)],
)
def test_vllms_token_budget_follows_the_gpu(engine, gpu, tokens):
    assert predict(serving(gpu=gpu, software=engine)).job.serve.max_batch_tokens == tokens


@pytest.mark.parametrize(
    ("text", "fraction", "tokens"),
    [
        ("vllm serve Qwen/Qwen3-8B", 1, 16384),
        ("vllm serve Qwen/Qwen3-8B --swap-space 16", 0.9, 8192),
        ("vllm serve Qwen/Qwen3-8B --no-enable-extensible-kv-cache", 0.92, 16384),
        ("docker run vllm/vllm-openai:v0.10.1 --model Qwen/Qwen3-8B", 0.9, 8192),
        ("docker run vllm/vllm-openai:v0.27.0 --model Qwen/Qwen3-8B", 0.92, 8192),
        ("docker run vllm/vllm-openai:v0.28.0 --model Qwen/Qwen3-8B", 0.92, 16384),
        ("docker run vllm/vllm-openai:v0.33.0 --model Qwen/Qwen3-8B", 0.92, 16384),
        ("docker run vllm/vllm-openai:v0.34.0 --model Qwen/Qwen3-8B", 1, 16384),
    ],
)
def test_a_launch_file_keeps_the_defaults_of_its_release(text, fraction, tokens):
    serve = imported(text, "b200").job.serve
    assert (serve.gpu_memory_utilization, serve.max_batch_tokens) == (fraction, tokens)


def test_a_small_budget_lowers_vllms_batch_but_not_sglangs():
    assert command(serving(max_batch_tokens=256))["--max-num-seqs"] == "256"
    assert imported("vllm serve Qwen/Qwen3-8B --max-num-batched-tokens 256").job.serve.max_batch_size == 256
    assert predict(serving(software="sglang", max_batch_tokens=256)).job.serve.max_batch_size == 2048


@pytest.mark.parametrize(
    ("plan", "serve", "reserved_mib"),
    [
        # 512, 1.5 a token, 128 a GPU, 2 for each request of the largest decode graph, and 8 for each prefill graph.
        ({}, {}, 512 + 1.5 * 8192 + 128 + 2 * 256 + 8 * 58),
        ({"tp": 4}, {"max_batch_tokens": 32768}, 512 + 1.5 * 32768 + 512 + 2 * 512 + 8 * 106),
        ({}, {"max_batch_tokens": 1024}, 10 * 1024),  # the floor
    ],
)
def test_sglangs_fraction_leaves_its_reserve(plan, serve, reserved_mib):
    fraction = predict(serving(plan=plan, software="sglang", **serve)).job.serve.gpu_memory_utilization
    assert fraction == pytest.approx(1 - reserved_mib / 81_559, abs=0.003)


def test_sglang_reserves_graphs_for_all_the_requests_that_a_file_names():
    start = "sglang serve --model-path Qwen/Qwen3-8B --max-running-requests 2048"
    fractions = [
        imported(text).job.serve.gpu_memory_utilization for text in (start, f"{start} --cuda-graph-max-bs 256")
    ]
    assert fractions[1] - fractions[0] == pytest.approx(2 * (2048 - 256) / 81_559, abs=0.002)
    assert command(serving(software="sglang", max_batch_size=1024))["--cuda-graph-max-bs-decode"] == "256"


def test_sglang_with_drafts_runs_48_requests_unless_it_is_told():
    text = "sglang serve --model-path Qwen/Qwen3-8B --speculative-algorithm EAGLE --speculative-num-steps 3"
    assert imported(text, **{"serve.draft_acceptance": 0.7}).job.serve.max_batch_size == 48
    job = serving(software="sglang", draft_tokens=3, draft_acceptance=0.7)
    assert int(command(job)["--max-running-requests"]) == predict(job).job.serve.max_batch_size > 48


def test_sglang_polls_at_every_step_unless_it_is_told():
    assert predict(serving(gpu="b200", software="sglang")).job.serve.poll_steps == 1
    assert predict(serving(gpu="b200", software="sglang-2025")).job.serve.poll_steps == 20
    flags = command(serving(software="sglang", poll_steps=10))
    assert flags["--scheduler-recv-interval"] == "10" and imported(flags["text"]).job.serve.poll_steps == 10


def test_sglangs_default_chunk_is_for_all_attention_ranks_and_deepep_is_exported():
    job = serving("deepseek-v3", EXPERT_PARALLEL, "h200", "sglang")
    flags, serve = command(job), predict(job).job.serve
    assert (serve.max_batch_tokens, flags["--chunked-prefill-size"]) == (1024, "8192")
    assert (serve.moe_dispatch, flags["--moe-a2a-backend"]) == ("all-to-all", "deepep")
    assert int(flags["--max-running-requests"]) == 8 * serve.max_batch_size <= 8 * 1024
    assert f"DISPATCH_TOKENS_PER_RANK={serve.max_batch_size}\n" in flags["text"]


@pytest.mark.parametrize(
    ("engine", "model", "gpu", "flag", "backend"),
    [
        ("sglang", "qwen3-30b-a3b", "a100", "--moe-a2a-backend", "none"),
        ("sglang", "gpt-oss-120b", "h100", "--moe-a2a-backend", "none"),
        ("vllm", "qwen3-30b-a3b", "h100", "--all2all-backend", "allgather_reducescatter"),
        ("vllm", "qwen3-30b-a3b", "b200", "--all2all-backend", "flashinfer_nvlink_one_sided"),
    ],
)
def test_the_dispatch_is_one_that_the_engine_has_for_the_job(engine, model, gpu, flag, backend):
    assert command(serving(model, EXPERT_PARALLEL, gpu, engine))[flag] == backend


def test_gathering_every_token_is_slower_than_sending_each_to_its_experts():
    """Each token needs 4 of 32 ranks at most."""
    plan, load = {"tp": 32, "ep": 32, "attention_dp": True}, {"concurrency": 64, "requests": 64, "input_len": 8192}
    gathered, sent = (
        predict(serving("gpt-oss-120b", plan, "gb200", moe_dispatch=each, **load)).ttft_s
        for each in ("all-gather", "all-to-all")
    )
    assert gathered > 1.1 * sent


def test_sglang_sets_47_percent_aside_for_a_hybrids_states_at_five_a_request():
    job = serving("qwen3-next-80b-a3b", {"tp": 4}, software="sglang", input_len=128, output_len=16)
    result, state_gib = predict(job), 36 * (32 * 128 * 128 * 4 + 8192 * 4 * 2) / 4 / 2**30
    assert result.most_requests == int(0.9 / 1.9 * result.kv_cache_gib / (5 * state_gib))
    assert result.most_requests == pytest.approx(145, rel=0.1)
    crowded = predict(job | {"serve": job["serve"] | {"concurrency": 300, "requests": 300, "output_len": 512}})
    assert crowded.ttft_p99_s > 256 * crowded.tpot_s  # the second half waits for the first


def test_vllm_needs_a_block_of_states_for_each_request_of_a_batch():
    """36 recurrent layers in groups of 12 make a block a third of a request's states."""
    job = serving("qwen3-next-80b-a3b", {"tp": 2}, gpu="h200", gpu_memory_utilization=0.6)
    blocks = predict(job).kv_cache_gib * 2**30 / (12 * 32 * 128 * 128 * 4 / 2)
    assert int(command(job)["--max-num-seqs"]) < blocks < 1024
    assert "block for its states" in refusal(job | {"serve": job["serve"] | {"max_batch_size": 1024}})


def test_sglang_keeps_the_whole_context_in_windowed_layers():
    result = predict(serving("gemma-2-9b", software="sglang", input_len=8000, output_len=192))
    assert result.kv_gib_per_request == pytest.approx(8192 * 42 * 2 * 8 * 256 * 2 / 2**30)


def test_sglang_on_amd_scales_its_fraction_past_8192_tokens():
    short, long = (
        predict(serving(gpu="mi300x", software="sglang", gpu_memory_utilization=0.8, max_model_len=each))
        for each in (8192, 8193)
    )
    used_gib = [each.weights_gib + each.working_memory_gib + each.kv_cache_gib for each in (short, long)]
    assert used_gib[1] == pytest.approx(0.85 * used_gib[0])
    tight = predict(serving("llama-3.1-70b", gpu="mi300x", software="sglang", gpu_memory_utilization=0.8))
    assert (tight.fits, tight.job.serve.max_model_len) == (True, 8192)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("table", "weights"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq", "bits": 4}, None),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"type": "float", "num_bits": 8}}},
            },
            None,
        ),
    ],
)
def test_a_quantised_checkpoint_keeps_its_path_and_names_its_own_method(engine, table, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/config.json").write_text(
        json.dumps(entry(presets(), "llama-3.2-1b") | {"quantization_config": table})
    )
    job = serving("ours", software=engine, weights=weights)
    flags = command(job)
    assert flags["model"] == "ours" and not {"--quantization", "--dtype"} & flags.keys()
    assert imported(flags["text"]).weights_gib == predict(job).weights_gib


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("weights", ["gptq", "awq", "int8", "fp8-rowwise"])
def test_a_checkpoint_yet_to_be_named_reads_back_in_its_format(engine, weights):
    job = serving("llama-3.2-1b", software=engine, weights=weights)
    flags = command(job)
    assert flags["model"].startswith("${MODEL") and not {"--quantization", "--dtype"} & flags.keys()
    assert imported(flags["text"], model="llama-3.2-1b").tpot_s == predict(job).tpot_s


@pytest.mark.parametrize(
    ("engine", "model", "method"),
    [
        ("vllm", "llama-3.2-1b", "fp8_per_tensor"),
        ("vllm", "qwen3-8b", "fp8_per_block"),
        ("sglang", "llama-3.2-1b", "fp8"),
    ],
)
def test_a_16_bit_checkpoint_becomes_fp8_as_it_is_loaded(engine, model, method):
    assert command(serving(model, software=engine, weights="fp8"))["--quantization"] == method


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (serving("qwen3-next-80b-a3b", {"tp": 8}, software="sglang", weights="fp8"), "64 columns.* block of 128"),
        (serving("qwen3-next-80b-a3b", {"tp": 8, "ep": 8}, weights="fp8"), "64 columns of the shared expert"),
        (serving("qwen3-235b-a22b", {"tp": 8}, "b200", "sglang", weights="fp8"), "192 columns of an expert"),
        (serving("qwen2.5-72b", {"tp": 2}, weights="awq"), "14,784 columns of the MLP"),
        (serving("qwen3-30b-a3b", {"tp": 4, "ep": 2}), "all 4 GPUs or none"),
        (serving(max_batch_tokens=512, max_batch_size=1024), "less than a batch of 1,024"),
        (serving(poll_steps=10), "every step"),
        (serving("llama-3-8b", input_len=16_000), "past the 8,192 positions"),
        (serving("gemma-2-9b", weights="fp16"), "in fp16"),
        (serving("llama-3.2-1b", gpu="v100"), "no kernels"),
        (serving("gemma-2-9b", {"pp": 2}, software="sglang"), "into stages"),
        (serving(plan={"pp": 2}, software="sglang", draft_tokens=2, draft_acceptance=0.7), "draft_tokens"),
        (serving(plan={"pp": 2}, software="sglang", poll_steps=10), "poll_steps"),
        (serving(gpu="b200", software="sglang", max_batch_tokens=200), "whole pages of 64; use 256"),
        (serving("qwen3-30b-a3b", EXPERT_PARALLEL, software="sglang", max_batch_size=2048), "at most 1,024 tokens"),
    ],
)
def test_what_an_engine_would_not_start_is_a_warning_in_run_and_a_refusal_in_export(job, reason):
    assert re.search(reason, refusal(job))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_on_hopper_both_engines_refine_the_scales_of_an_expert_that_tp_cuts(engine):
    assert "--ep-size" not in command(serving("qwen3-235b-a22b", {"tp": 8}, software=engine, weights="fp8"))


@pytest.mark.parametrize(("engine", "program"), [("vllm", "vllm"), ("sglang", "python")])
@pytest.mark.parametrize(("plan", "nodes"), [({"tp": 8, "pp": 2}, 2), ({"tp": 4, "pp": 3}, 3)])
def test_a_replica_that_spans_nodes_joins_them(engine, program, plan, nodes):
    job = serving("llama-3.1-70b", plan, software=engine)
    text = command(job)["text"]
    script = f'{program}() {{ echo "$@"; }}; MASTER_ADDR=first; NODE_RANK=$0; {text}'.replace("; #!", "\n#!")
    first, second = (subprocess.check_output(["bash", "-c", script, rank], text=True) for rank in "01")
    assert f"--nnodes {nodes} --node-rank 0 " in first and f"--nnodes {nodes} --node-rank 1 " in second
    assert "--headless" not in first and ("--headless" in second) == (engine == "vllm")
    again = import_launch(text, {"system.gpu": "h100", **LOAD})
    assert not again.warnings and predict(again.job).tpot_s == predict(job).tpot_s


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_replicas_on_several_nodes_get_a_command_each(engine):
    flags = command(serving(plan={"dp": 16}, software=engine))
    assert "Start 16 of these" in flags["text"] and not {"--data-parallel-size", "--dp-size", "--nnodes"} & flags.keys()


def test_a_search_says_when_its_job_rules_out_an_export():
    def warnings(engine):
        job = serving("llama-3.2-1b", {"tp": 1, "pp": 1}, software=engine, rate=1, requests=50, kv_cache="int8")
        return " ".join(search(job, 1).warnings)

    assert "8-bit cache is fp8" in warnings("sglang")
    assert not warnings("trtllm")  # no command is ever written for it, which `export` says
