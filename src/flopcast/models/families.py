"""How each `model_type` spells a decoder. Defaults are those of its class in `transformers`."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from flopcast.models.decoder import Decoder, Style, Wiring
from flopcast.models.keys import Count, Keys, Layers, Ratio, Size

LayerTypes = list[Literal["full_attention", "sliding_attention"]]

_GPT = Style(gated=False, qkv_bias=True, output_bias=True, mlp_bias=True, norm_bias=True, activation="gelu")
_WIDTH, _HEADS, _LAYERS = "hidden_size", "num_attention_heads", "num_hidden_layers"
_FFN, _KV_HEADS, _LENGTH = "intermediate_size", "num_key_value_heads", "max_position_embeddings"


def llama(keys: Keys) -> Decoder:
    style = _attention_biases(keys, Style(mlp_bias=keys.flag("mlp_bias", False)))
    return _llama_like(keys, style, ffn=11008, vocab=32000)


def mistral(keys: Keys) -> Decoder:
    decoder = _llama_like(keys, Style(), ffn=14336, vocab=32000, kv_heads=8)
    return _windowed(keys, decoder, keys.optional_size("sliding_window", 4096), lambda layer: True)


def phi3(keys: Keys) -> Decoder:
    decoder = _llama_like(keys, Style(), ffn=8192, vocab=32064)
    return _windowed(keys, decoder, keys.optional_size("sliding_window", None), lambda layer: True)


def qwen2(keys: Keys) -> Decoder:
    return _qwen_windows(keys, _llama_like(keys, Style(qkv_bias=True), ffn=22016, vocab=151936, kv_heads=32))


def qwen3(keys: Keys) -> Decoder:
    style = _attention_biases(keys, Style(qk_norm=True))
    return _qwen_windows(keys, _llama_like(keys, style, ffn=22016, vocab=151936, kv_heads=32, head_dim=128))


def nemotron(keys: Keys) -> Decoder:
    style = Style(gated=False, activation="relu2", norm_bias=True, mlp_bias=keys.flag("mlp_bias", False))
    return _llama_like(keys, _attention_biases(keys, style), ffn=24576, vocab=256000, heads=48)


def gemma2(keys: Keys) -> Decoder:
    decoder = _gemma(keys, Style(), vocab=256000, logit_cap=30)
    return _windowed(keys, decoder, keys.optional_size("sliding_window", 4096), lambda layer: layer % 2 == 0)


def gemma3(keys: Keys) -> Decoder:
    keys.must_be("use_bidirectional_attention", bool, False)
    decoder = _gemma(keys, Style(qk_norm=True), vocab=262208, logit_cap=None)
    period = keys.size("sliding_window_pattern _sliding_window_pattern", 6)
    window = keys.optional_size("sliding_window", 4096)
    return _windowed(keys, decoder, window, lambda layer: (layer + 1) % period != 0)


def gpt2(keys: Keys) -> Decoder:
    keys.must_be("add_cross_attention", bool, False)
    return _gpt2_like(keys, replace(_GPT, positions="learned", tied=True), vocab=50257, heads=12, length=1024)


def gptj(keys: Keys) -> Decoder:
    style = replace(_GPT, wiring="parallel", qkv_bias=False, output_bias=False, head_bias=True)
    return _gpt2_like(keys, style, vocab=50400, heads=16, length=2048)


def gpt_neox(keys: Keys) -> Decoder:
    wiring: Wiring = "parallel, two norms" if keys.flag("use_parallel_residual", True) else "pre-norm"
    style = _attention_biases(keys, replace(_GPT, wiring=wiring), default=True)
    sizes = _sizes(keys, keys.required(_WIDTH), keys.main_size(_HEADS, 64), keys.main_size(_FFN, 24576), 50432)
    return _decoder(keys, style, sizes, keys.required(_LAYERS, Layers), keys.get(_LENGTH, Size))


def opt(keys: Keys) -> Decoder:
    keys.must_be("layer_norm_elementwise_affine", bool, True)
    width, length = keys.required(_WIDTH), keys.size(_LENGTH, 2048)
    sizes = _sizes(keys, width, keys.main_size(_HEADS, 12), keys.main_size("ffn_dim", 3072), 50272)
    sizes |= {"positions": length + 2, "token_embed": keys.size("word_embed_proj_dim", width)}
    pre_norm = keys.flag("do_layer_norm_before", True)
    style = replace(
        _linear_biases(_GPT, keys.flag("enable_bias", True)),
        wiring="pre-norm" if pre_norm else "post-norm",
        positions="learned",
        activation=keys.text("activation_function", "relu"),
        tied=True,
        final_norm=pre_norm and not keys.flag("_remove_final_layer_norm", False),
        narrow_embedding=sizes["token_embed"] != width,
    )
    return _decoder(keys, style, sizes, keys.required(_LAYERS, Layers), length)


def bloom(keys: Keys) -> Decoder:
    width = keys.required(f"{_WIDTH} n_embed")
    sizes = _sizes(keys, width, keys.main_size(f"n_head {_HEADS}", 8), 4 * width, 250880)
    style = replace(_GPT, positions="alibi", embedding_norm=True, tied=True)
    return _decoder(keys, style, sizes, keys.required(f"n_layer {_LAYERS}", Layers), None)


def falcon(keys: Keys) -> Decoder:
    width, heads = keys.required(f"{_WIDTH} n_embed"), keys.main_size(f"{_HEADS} n_head", 71)
    new = keys.flag("new_decoder_architecture", False)
    kv_heads = keys.size("num_kv_heads", heads) if new else 1 if keys.flag("multi_query", True) else heads
    wiring: Wiring = "pre-norm"
    if keys.flag("parallel_attn", True):
        wiring = "parallel, two norms" if keys.size("num_ln_in_parallel_attn", 1 + new) == 2 else "parallel"
    positions = "alibi" if keys.flag("alibi", False) else "rotary"
    style = replace(_linear_biases(_GPT, keys.flag("bias", False)), wiring=wiring, positions=positions, tied=True)
    sizes = _sizes(keys, width, heads, keys.size("ffn_hidden_size", 4 * width), 65024, kv_heads)
    return _decoder(keys, style, sizes, keys.required(f"{_LAYERS} n_layer", Layers), keys.get(_LENGTH, Size))


def mpt(keys: Keys) -> Decoder:
    """As LLM Foundry builds it. The class in `transformers` covers only the ALiBi form without biases."""
    attention, mlp = keys.section("attn_config"), keys.section("ffn_config")
    for name in ("qk_ln", "qk_gn", "prefix_lm"):
        attention.must_be(name, bool, False)
    keys.must_be("block_overrides", dict[str, Any], {})
    width, heads = keys.required(f"d_model {_WIDTH}"), keys.main_size(f"n_heads {_HEADS}", 16)
    multi_query = attention.text("attn_type", "multihead_attention") == "multiquery_attention"
    ffn = mlp.get("ffn_hidden_size", Size) or max(1, int(width * keys.get("expansion_ratio", Ratio, 4)))
    sizes = _sizes(keys, width, heads, ffn, 50368, 1 if multi_query else attention.get("kv_n_heads", Size))
    learned, bias = keys.get("learned_pos_emb", bool), not keys.flag("no_bias", True)
    rotary, alibi = attention.flag("rope", False), attention.flag("alibi", not learned)
    style = replace(
        _linear_biases(_GPT, bias),
        positions="rotary" if rotary else "alibi" if alibi or learned is False else "learned",
        gated=mlp.get("ffn_type", Literal["mptmlp", "mptglu", "te_ln_mlp"]) == "mptglu",
        norm_bias=bias and "rms" not in keys.text("norm_type", "layernorm"),
        tied=True,
    )
    length = keys.size("max_seq_len", 2048)
    layers = keys.required(f"n_layers {_LAYERS}", Layers)
    return _decoder(keys, style, sizes | {"positions": length}, layers, length)


FAMILIES: dict[str, Callable[[Keys], Decoder]] = {
    "bloom": bloom,
    "falcon": falcon,
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "gpt2": gpt2,
    "gpt_neox": gpt_neox,
    "gptj": gptj,
    "granite": llama,
    "llama": llama,
    "mistral": mistral,
    "mpt": mpt,
    "nemotron": nemotron,
    "opt": opt,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
}


def _llama_like(
    keys: Keys, style: Style, *, ffn: int, vocab: int, heads: int = 32, kv_heads: int = 0, head_dim: int = 0
) -> Decoder:
    width, heads = keys.required(_WIDTH), keys.main_size(_HEADS, heads)
    kv_heads = keys.optional_size(_KV_HEADS, kv_heads or heads) or heads
    head_dim = keys.get("head_dim", Size, head_dim or None)
    sizes = _sizes(keys, width, heads, keys.main_size(_FFN, ffn), vocab, kv_heads, head_dim)
    style = replace(style, activation=keys.get("hidden_act", str) or style.activation)
    return _decoder(keys, style, sizes, keys.required(_LAYERS, Layers), keys.get(_LENGTH, Size))


def _gpt2_like(keys: Keys, style: Style, *, vocab: int, heads: int, length: int) -> Decoder:
    width, length = keys.required(f"n_embd {_WIDTH}"), keys.size(f"n_positions {_LENGTH}", length)
    sizes = _sizes(keys, width, keys.main_size(f"n_head {_HEADS}", heads), keys.size("n_inner", 4 * width), vocab)
    style = replace(style, activation=keys.get("activation_function", str) or style.activation)
    return _decoder(keys, style, sizes | {"positions": length}, keys.required(f"n_layer {_LAYERS}", Layers), length)


def _gemma(keys: Keys, style: Style, *, vocab: int, logit_cap: int | None) -> Decoder:
    """Gemma's configs leave out whatever equals a default, so no missing size is suspect."""
    sizes = {
        "embed": keys.required(_WIDTH),
        "heads": keys.size(_HEADS, 8),
        "kv_heads": keys.size(_KV_HEADS, 4),
        "head_dim": keys.size("head_dim", 256),
        "ffn": keys.size(_FFN, 9216),
        "vocab": keys.size("vocab_size", vocab),
    }
    capped = bool(keys.optional_size("final_logit_softcapping", logit_cap))
    style = replace(style, wiring="sandwich", activation="gelu", tied=True, capped_logits=capped)
    layers = keys.required(_LAYERS, Layers)
    return _decoder(keys, _attention_biases(keys, style), sizes, layers, keys.get(_LENGTH, Size))


def _sizes(
    keys: Keys, width: int, heads: int, ffn: int, vocab: int, kv_heads: int = 0, head_dim: int = 0
) -> dict[str, int]:
    if not head_dim and width % heads:
        raise keys.refusal(_HEADS, f"the width {width} is not a multiple of {heads} heads; correct one of them")
    return {
        "embed": width,
        "heads": heads,
        "kv_heads": kv_heads or heads,
        "head_dim": head_dim or width // heads,
        "ffn": ffn,
        "vocab": keys.main_size("vocab_size", vocab),
    }


def _decoder(keys: Keys, style: Style, sizes: dict[str, int], layers: int, length: int | None) -> Decoder:
    if sizes["heads"] % sizes["kv_heads"]:
        problem = f"{sizes['heads']} heads are not a multiple of {sizes['kv_heads']} KV heads; correct one of them"
        raise keys.refusal(_KV_HEADS, problem)
    style = replace(style, tied=keys.flag("tie_word_embeddings", style.tied))
    return Decoder(style, sizes, (None,) * layers, length)


def _attention_biases(keys: Keys, style: Style, default: bool = False) -> Style:
    bias = keys.flag("attention_bias", default)
    return replace(style, qkv_bias=bias, output_bias=bias)


def _linear_biases(style: Style, bias: bool) -> Style:
    return replace(style, qkv_bias=bias, output_bias=bias, mlp_bias=bias)


def _qwen_windows(keys: Keys, decoder: Decoder) -> Decoder:
    if not keys.flag("use_sliding_window", False):
        return decoder
    first = keys.get("max_window_layers", Count, 28)
    return _windowed(keys, decoder, keys.optional_size("sliding_window", 4096), lambda layer: layer >= first)


def _windowed(keys: Keys, decoder: Decoder, window: int | None, slides: Callable[[int], bool]) -> Decoder:
    """`layer_types`, where a config has it, overrides the family's own pattern."""
    layers = len(decoder.windows)
    types = keys.get("layer_types", LayerTypes)
    if types is not None and len(types) != layers:
        raise keys.refusal("layer_types", f"has {len(types)} entries for {layers} layers; give one per layer")
    if window is None or (decoder.max_seq_len and window > decoder.max_seq_len):
        return decoder
    sliding = [each == "sliding_attention" for each in types] if types else map(slides, range(layers))
    return replace(decoder, windows=tuple(window if each else None for each in sliding))
