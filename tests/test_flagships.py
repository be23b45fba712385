"""The newest architectures, a few layers deep, under every strategy and through both searches."""

import pytest
from helpers import job
from serving_jobs import serving

from flopcast import describe_model, predict, search

_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 4, "moe_intermediate_size": 768}
_NGRAMS = {"ple_layer_ids": [2], "ngram_vocab_size_base": 10**6, "eos_token_id": 1}
_LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}
# Each with its switches, and what sets it apart from the models of the measured runs.
FLAGSHIPS = [
    ("deepseek_v4", {}, "compressed attention"),
    (
        "gemma4_text",
        {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
        "shared KV",
    ),
    ("gemma4_text", _GEMMA_EXPERTS, "per-layer embeddings"),
    ("qwen4_moe_text", {}, "several residual streams"),
    ("qwen4_exp_text", _INDEXER | _NGRAMS, "side projections"),
    ("glm5_next_text", {}, "KDA"),
    ("glm_moe_dsa", {"indexer_types": ["full", "shared"] * 2}, "sparse attention"),
    ("hy_v4", {}, "several residual streams"),
    ("kimi_linear", {"layer_types": ["linear_attention", "full_attention"] * 2}, "KDA"),
    ("inkling_text", {}, "relative biases"),
    ("inkling2_loop_text", _LOOP, "looped layers"),
    ("lfm2_moe", {"layer_types": ["conv", "full_attention"] * 2}, "short convolutions"),
    ("longcat_flash", {"num_layers": 2}, "identity experts"),
    ("falcon_h1", {}, "state-space layers"),
    ("minimax_m3_vl_text", {"layer_types": ["indexed_attention"] * 4}, "sparse attention"),
    ("mistral4", {}, None),
    ("granitemoehybrid", {}, "state-space layers"),
    ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}, "Mamba-1"),
]


@pytest.fixture(params=FLAGSHIPS, ids=lambda flagship: flagship[0])
def flagship(request):
    model_type, switches, trait = request.param
    return {"model_type": model_type, "hidden_size": 2048, "num_hidden_layers": 4, **switches}, trait


def test_it_trains_with_every_axis_and_with_lora(flagship):
    model, trait = flagship
    ep = 4 if "expert" in describe_model(model)["sizes"] else 1
    whole = predict(job(model, "b200", system={"gpus": 16}, zero=0))
    split = job(model, "b200", system={"gpus": 16}, tp=2, cp=2, pp=2, ep=ep, zero=0)
    full, lora = predict(split), predict(split | {"train": split["train"] | {"lora_rank": 8}})
    assert lora.peak_memory_gib < full.peak_memory_gib < whole.peak_memory_gib / 2
    assert all(full.step_breakdown_s[axis] > 0 for axis in ("tensor_parallel", "context_parallel"))
    assert (full.step_breakdown_s["expert_parallel"] > 0) == (ep > 1)
    assert trait is None or any(trait in warning and "wider range" in warning for warning in full.warnings)


@pytest.mark.slow
def test_both_searches_find_a_plan(flagship):
    model, _ = flagship
    training = search(job(model, "b200", system={"gpus": 8}, pp=1, cp=1), top=1).plans[0]
    assert training.fits and 0.05 < training.mfu < 0.7
    load = {"input_len": 512, "output_len": 16, "concurrency": 8, "max_tpot_s": 0.02}
    fleet = search(serving(model, {"tp": 2}, "b200", **load), top=1).plans[0]
    assert fleet.fits and fleet.tpot_s < 0.02
