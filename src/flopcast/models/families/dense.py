"""Dense decoders."""

from typing import Any, Literal

from msgspec.structs import replace

from flopcast.models.decoder import Decoder
from flopcast.models.families.common import (
    FFN,
    GPT,
    HEADS,
    KV_HEADS,
    LAYERS,
    LENGTH,
    WIDTH,
    attention_biases,
    linear_biases,
    llama_like,
    qwen_windows,
    read_sizes,
    stacked,
    windowed,
)
from flopcast.models.keys import Keys, Layers, Ratio, Size
from flopcast.models.style import Style, Wiring


def llama(keys: Keys) -> Decoder:
    style = attention_biases(keys, Style(mlp_bias=keys.flag("mlp_bias", False)))
    return llama_like(keys, style, ffn=11008, vocab=32000)


def mistral(keys: Keys) -> Decoder:
    decoder = llama_like(keys, Style(), ffn=14336, vocab=32000, kv_heads=8)
    return windowed(keys, decoder, keys.optional_size("sliding_window", 4096), lambda layer: True)


def phi3(keys: Keys) -> Decoder:
    decoder = llama_like(keys, Style(), ffn=8192, vocab=32064)
    return windowed(keys, decoder, keys.optional_size("sliding_window", None), lambda layer: True)


def qwen2(keys: Keys) -> Decoder:
    return qwen_windows(keys, llama_like(keys, Style(qkv_bias=True), ffn=22016, vocab=151936, kv_heads=32))


def qwen3(keys: Keys) -> Decoder:
    style = attention_biases(keys, Style(qk_norm="each head"))
    return qwen_windows(keys, llama_like(keys, style, ffn=22016, vocab=151936, kv_heads=32, head_dim=128))


def nemotron(keys: Keys) -> Decoder:
    style = Style(gated=False, activation="relu2", norm_bias=True, mlp_bias=keys.flag("mlp_bias", False))
    return llama_like(keys, attention_biases(keys, style), ffn=24576, vocab=256000, heads=48)


def gemma2(keys: Keys) -> Decoder:
    decoder = _gemma(keys, Style(), vocab=256000, logit_cap=30)
    return windowed(keys, decoder, keys.optional_size("sliding_window", 4096), lambda layer: layer % 2 == 0)


def gemma3(keys: Keys) -> Decoder:
    keys.must_be("use_bidirectional_attention", bool, False)
    decoder = _gemma(keys, Style(qk_norm="each head"), vocab=262208, logit_cap=None)
    period = keys.size("sliding_window_pattern _sliding_window_pattern", 6)
    window = keys.optional_size("sliding_window", 4096)
    return windowed(keys, decoder, window, lambda layer: (layer + 1) % period != 0)


def gpt2(keys: Keys) -> Decoder:
    keys.must_be("add_cross_attention", bool, False)
    return _gpt2_like(keys, replace(GPT, positions="learned", tied=True), vocab=50257, heads=12, length=1024)


def gptj(keys: Keys) -> Decoder:
    style = replace(GPT, wiring="parallel", qkv_bias=False, output_bias=False, head_bias=True)
    return _gpt2_like(keys, style, vocab=50400, heads=16, length=2048)


def gpt_neox(keys: Keys) -> Decoder:
    wiring: Wiring = "parallel, two norms" if keys.flag("use_parallel_residual", True) else "pre-norm"
    style = attention_biases(keys, replace(GPT, wiring=wiring), default=True)
    sizes = read_sizes(keys, keys.required(WIDTH), keys.main_size(HEADS, 64), keys.main_size(FFN, 24576), 50432)
    return stacked(keys, style, sizes, keys.required(LAYERS, Layers), keys.get(LENGTH, Size))


def opt(keys: Keys) -> Decoder:
    keys.must_be("layer_norm_elementwise_affine", bool, True)
    width, length = keys.required(WIDTH), keys.size(LENGTH, 2048)
    sizes = read_sizes(keys, width, keys.main_size(HEADS, 12), keys.main_size("ffn_dim", 3072), 50272)
    sizes |= {"positions": length + 2, "token_embed": keys.size("word_embed_proj_dim", width)}
    pre_norm = keys.flag("do_layer_norm_before", True)
    style = replace(
        linear_biases(GPT, keys.flag("enable_bias", True)),
        wiring="pre-norm" if pre_norm else "post-norm",
        positions="learned",
        activation=keys.text("activation_function", "relu"),
        tied=True,
        final_norm=pre_norm and not keys.flag("_remove_final_layer_norm", False),
        narrow_embedding=sizes["token_embed"] != width,
    )
    return stacked(keys, style, sizes, keys.required(LAYERS, Layers), length)


def bloom(keys: Keys) -> Decoder:
    width = keys.required(f"{WIDTH} n_embed")
    sizes = read_sizes(keys, width, keys.main_size(f"n_head {HEADS}", 8), 4 * width, 250880)
    style = replace(GPT, positions="alibi", embedding_norm=True, tied=True)
    return stacked(keys, style, sizes, keys.required(f"n_layer {LAYERS}", Layers), None)


def falcon(keys: Keys) -> Decoder:
    width, heads = keys.required(f"{WIDTH} n_embed"), keys.main_size(f"{HEADS} n_head", 71)
    new = keys.flag("new_decoder_architecture", False)
    kv_heads = keys.size("num_kv_heads", heads) if new else 1 if keys.flag("multi_query", True) else heads
    wiring: Wiring = "pre-norm"
    if keys.flag("parallel_attn", True):
        wiring = "parallel, two norms" if keys.size("num_ln_in_parallel_attn", 1 + new) == 2 else "parallel"
    positions = "alibi" if keys.flag("alibi", False) else "rotary"
    style = replace(linear_biases(GPT, keys.flag("bias", False)), wiring=wiring, positions=positions, tied=True)
    sizes = read_sizes(keys, width, heads, keys.size("ffn_hidden_size", 4 * width), 65024, kv_heads)
    return stacked(keys, style, sizes, keys.required(f"{LAYERS} n_layer", Layers), keys.get(LENGTH, Size))


def mpt(keys: Keys) -> Decoder:
    """As LLM Foundry builds it. The class in `transformers` covers only the ALiBi form without biases."""
    attention, mlp = keys.section("attn_config"), keys.section("ffn_config")
    for name in ("qk_ln", "qk_gn", "prefix_lm"):
        attention.must_be(name, bool, False)
    keys.must_be("block_overrides", dict[str, Any], {})
    width, heads = keys.required(f"d_model {WIDTH}"), keys.main_size(f"n_heads {HEADS}", 16)
    multi_query = attention.text("attn_type", "multihead_attention") == "multiquery_attention"
    ffn = mlp.get("ffn_hidden_size", Size) or max(1, int(width * keys.get("expansion_ratio", Ratio, 4)))
    sizes = read_sizes(keys, width, heads, ffn, 50368, 1 if multi_query else attention.get("kv_n_heads", Size))
    learned, bias = keys.get("learned_pos_emb", bool), not keys.flag("no_bias", True)
    rotary, alibi = attention.flag("rope", False), attention.flag("alibi", not learned)
    style = replace(
        linear_biases(GPT, bias),
        positions="rotary" if rotary else "alibi" if alibi or learned is False else "learned",
        gated=mlp.get("ffn_type", Literal["mptmlp", "mptglu", "te_ln_mlp"]) == "mptglu",
        norm_bias=bias and "rms" not in keys.text("norm_type", "layernorm"),
        tied=True,
    )
    length = keys.size("max_seq_len", 2048)
    layers = keys.required(f"n_layers {LAYERS}", Layers)
    return stacked(keys, style, sizes | {"positions": length}, layers, length)


def _gpt2_like(keys: Keys, style: Style, *, vocab: int, heads: int, length: int) -> Decoder:
    width, length = keys.required(f"n_embd {WIDTH}"), keys.size(f"n_positions {LENGTH}", length)
    sizes = read_sizes(keys, width, keys.main_size(f"n_head {HEADS}", heads), keys.size("n_inner", 4 * width), vocab)
    style = replace(style, activation=keys.get("activation_function", str) or style.activation)
    return stacked(keys, style, sizes | {"positions": length}, keys.required(f"n_layer {LAYERS}", Layers), length)


def _gemma(keys: Keys, style: Style, *, vocab: int, logit_cap: int | None) -> Decoder:
    """Gemma's configs leave out whatever equals a default, so no missing size is suspect."""
    sizes = {
        "embed": keys.required(WIDTH),
        "heads": keys.size(HEADS, 8),
        "kv_heads": keys.size(KV_HEADS, 4),
        "head_dim": keys.size("head_dim", 256),
        "ffn": keys.size(FFN, 9216),
        "vocab": keys.size("vocab_size", vocab),
    }
    capped = bool(keys.optional_size("final_logit_softcapping", logit_cap))
    style = replace(style, wiring="sandwich", activation="gelu", tied=True, capped_logits=capped)
    layers = keys.required(LAYERS, Layers)
    return stacked(keys, attention_biases(keys, style), sizes, layers, keys.get(LENGTH, Size))
