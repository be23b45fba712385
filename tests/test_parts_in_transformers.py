"""Each part against a small model of transformers that really runs, with the switches that default configs hide."""

from math import prod

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from flopcast.models.build import build  # noqa: E402
from flopcast.models.flops import model_flops  # noqa: E402
from flopcast.models.importer.loading import config_from, text_model  # noqa: E402
from flopcast.models.importer.text import read_text_tower  # noqa: E402
from flopcast.models.spec import ModelSpec  # noqa: E402

TOKENS = 192
SMALL = {"hidden_size": 48, "num_hidden_layers": 4, "vocab_size": 100, "pad_token_id": 0, "num_attention_heads": 4}
GQA = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 72}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 20}
EXPERTS = {"moe_intermediate_size": 40, "n_routed_experts": 6, "num_experts_per_tok": 2}
INDEXER = {"index_n_heads": 3, "index_head_dim": 16, "index_topk": 32}
DSA = {**MLA, **EXPERTS, **INDEXER, "q_lora_rank": 28, "intermediate_size": 72}
SHARED_INDEXERS = {"indexer_types": ["full", "shared"] * 2}
KDA = {"linear_head_dim": 8, "linear_num_heads": 5}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA = {**GQA, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 128}
CASES = {
    "deepseek_v4": {
        **EXPERTS,
        **INDEXER,
        "head_dim": 32,
        "q_lora_rank": 28,
        "o_groups": 2,
        "o_lora_rank": 20,
        "hc_mult": 3,
        "sliding_window": 16,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "layer_types": ["sliding_attention", "heavily_compressed_attention", *["compressed_sparse_attention"] * 2],
    },
    "glm_moe_dsa": DSA | SHARED_INDEXERS,
    "hy_v4": DSA | SHARED_INDEXERS,
    "glm5_next_text": {**DSA, **KDA, "qk_rope_head_dim": 0, "index_kpool": 4},
    "mistral_large4_text": {**MLA, **EXPERTS, **INDEXER, "intermediate_size": 72, "kv_source_layers": [0, 1, 1, 3]},
    "kimi_linear": {**MLA, **KDA, "intermediate_size": 72, "moe_intermediate_size": 40, "num_experts": 9}
    | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gemma4_text, shared KV": {**GEMMA, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 100},
    "gemma4_text, experts": {**GEMMA, "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
    | {"moe_intermediate_size": 40, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
    "qwen4_exp_text": {**DELTA, "num_key_value_heads": 2, "head_dim": 16, "hc_lowrank": 10, "num_experts": 12}
    | {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 24, "indexer_n_heads": 3, "indexer_kv_heads": 1}
    | {"indexer_head_dim": 16, "indexer_budget": 32, "indexer_compress_ratio": 4, "eos_token_id": 1}
    | {"ple_layer_ids": [1, 2], "ple_embed_dim": 32, "ngram_vocab_size_base": 200},
    "lfm2": {**GQA, "layer_types": ["conv", "full_attention"] * 2, "conv_bias": True},
    "minimax_m3_vl_text": {**GQA, "layer_types": ["indexed_attention"] * 4, "rotary_dim": 8, "num_local_experts": 6}
    | {"shared_intermediate_size": 24, "index_head_dim": 16, "index_block_size": 8, "index_topk_blocks": 4}
    | {"index_n_heads": 2},
    "falcon_h1": {**GQA, "mamba_d_ssm": 64, "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 12}
    | {"mamba_chunk_size": 32},
    "jamba": {**GQA, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False},
    "inkling_text": {**GQA, **EXPERTS, "swa_num_attention_heads": 6, "swa_num_key_value_heads": 3, "swa_head_dim": 8}
    | {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "sliding_window_size": 128, "rel_extent": 40, "d_rel": 5},
    "muse_spark_text": {**GQA, **EXPERTS, "moe_hidden_size": 20},
}
# What transformers keeps beyond our count: DeepSeek-V4's window of 15 a second time, as values, and the 5 further
# tokens that the dilation of Qwen4's n-gram convolution spans.
SURPLUS_BYTES = {"deepseek_v4": 4 * 15 * 32 * 2, "qwen4_exp_text": 2 * 5 * 192 * 2}


class WeightProducts(torch.overrides.TorchFunctionMode):
    """Counts the FLOPs of the products that have a weight as an operand."""

    flops = 0

    def __init__(self, model):
        self.storages = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        operands = args[:2] if function.__name__ in ("linear", "matmul", "bmm") else ()
        if any(operand.untyped_storage().data_ptr() in self.storages for operand in operands):
            self.flops += 2 * result.numel() * operands[0].shape[-1]
        return result


def elements_in(kept):
    if isinstance(kept, torch.Tensor):
        return prod(kept.shape) if kept.is_floating_point() else 0
    if isinstance(kept, list | tuple):
        return sum(map(elements_in, kept))
    inner = kept if isinstance(kept, dict) else getattr(kept, "__dict__", {})
    return sum(map(elements_in, inner.values()))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_parameters_flops_and_cache_are_those_of_the_running_model(case):
    config = config_from({"model_type": case.partition(",")[0], **SMALL, **CASES[case], "tie_word_embeddings": False})
    on_meta = text_model(config)
    real = type(on_meta)._from_config(config, attn_implementation="eager", experts_implementation="eager")
    head = 0 if hasattr(real, "lm_head") else config.vocab_size * config.hidden_size
    model = build(ModelSpec(towers=(read_text_tower(on_meta, tied=False)[0],)))

    def run(tokens):
        with torch.no_grad(), WeightProducts(real) as products:
            result = real.eval()(input_ids=torch.arange(tokens)[None] % 97 + 2, use_cache=True)
        cache = next(value for value in result.values() if hasattr(value, "layers"))
        return products.flops / tokens + 2 * head, 2 * elements_in(cache.layers)

    (flops, short_bytes), (_, long_bytes) = run(TOKENS), run(2 * TOKENS)
    assert model.parameters() == sum(weight.numel() for weight in real.parameters()) + head
    assert model_flops(model, TOKENS).matmul == flops
    assert model.kv_bytes_per_sequence(2 * TOKENS) - model.kv_bytes_per_sequence(TOKENS) == long_bytes - short_bytes
    assert model.kv_bytes_per_sequence(TOKENS) == pytest.approx(short_bytes - SURPLUS_BYTES.get(case, 0), rel=0.02)
