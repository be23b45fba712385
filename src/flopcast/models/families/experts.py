"""Mixtures of experts."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from flopcast.graph.core import Mask
from flopcast.models.decoder import Decoder
from flopcast.models.families.common import (
    FFN,
    HEADS,
    LAYERS,
    LENGTH,
    WIDTH,
    attention_biases,
    changed_layers,
    extended,
    llama_like,
    per_layer,
    read_sizes,
    stacked,
    windowed,
)
from flopcast.models.keys import Count, Keys, Layers, Size
from flopcast.models.style import Style

EXPERT_FFN = "moe_intermediate_size"
_EXPERTS = "num_local_experts num_experts n_routed_experts"


def mixtral(keys: Keys) -> Decoder:
    decoder = llama_like(keys, Style(), ffn=None, vocab=32000, kv_heads=8)
    decoder = windowed(keys, decoder, keys.optional_size("sliding_window", None), lambda layer: True)
    return with_experts(keys, decoder, experts=8, top_k=2, width=keys.main_size(FFN, 14336))


def qwen2_moe(keys: Keys) -> Decoder:
    keys.must_be("use_sliding_window", bool, False)
    style = Style(qkv_bias=keys.flag("qkv_bias", True))
    decoder = llama_like(keys, style, ffn=5632, vocab=151936, heads=16, kv_heads=16)
    return qwen_experts(keys, decoder, experts=60, top_k=4, width=1408, shared=5632)


def qwen3_moe(keys: Keys) -> Decoder:
    style = attention_biases(keys, Style(qk_norm="each head"))
    decoder = llama_like(keys, style, ffn=6144, vocab=151936, kv_heads=4)
    if keys.flag("use_sliding_window", False):
        decoder = windowed(keys, decoder, keys.optional_size("sliding_window", 4096), lambda layer: True)
    return qwen_experts(keys, decoder, experts=128, top_k=8, width=768)


def qwen3_vl_moe(keys: Keys) -> Decoder:
    style = attention_biases(keys, Style(qk_norm="each head"))
    decoder = llama_like(keys, style, ffn=5632, vocab=151936, heads=16, kv_heads=16)
    return qwen_experts(keys, decoder, experts=60, top_k=4, width=1408)


def minimax_m2(keys: Keys) -> Decoder:
    keys.must_be("shared_intermediate_size", Count, 0)
    keys.warn_if_set("num_mtp_modules", "the layers for multi-token prediction are left out")
    style = Style(qk_norm="all heads" if keys.flag("use_qk_norm", True) else None)
    decoder = llama_like(keys, style, ffn=None, vocab=200064, heads=48, kv_heads=8, head_dim=128)
    return with_experts(keys, decoder, experts=256, top_k=8, width=keys.main_size(FFN, 1536))


def gpt_oss(keys: Keys) -> Decoder:
    style = attention_biases(keys, Style(mlp_bias=True, router_bias=True, attention_sinks=True), default=True)
    decoder = llama_like(keys, style, ffn=None, vocab=201088, heads=64, kv_heads=8, head_dim=64)
    decoder = windowed(keys, decoder, keys.optional_size("sliding_window", 128), lambda layer: layer % 2 == 0)
    return with_experts(keys, decoder, experts=128, top_k=4, width=keys.main_size(FFN, 2880))


def llama4(keys: Keys) -> Decoder:
    style = attention_biases(keys, Style(qk_norm="unweighted" if keys.flag("use_qk_norm", True) else None))
    decoder = llama_like(keys, style, ffn=None, vocab=202048, heads=40, kv_heads=8, head_dim=128)
    decoder = extended(decoder, {"ffn": keys.size("intermediate_size_mlp", 16384)})
    rotary, period = per_layer(keys, decoder, "no_rope_layers", list[int]), keys.size("no_rope_layer_interval", 4)
    types = per_layer(keys, decoder, "layer_types", list[Literal["full_attention", "chunked_attention"]])
    local = [each == "chunked_attention" for each in types] or rotary
    if chunk := keys.optional_size("attention_chunk_size", 8192):
        mask = Mask(window=chunk, chunked=True)
        decoder = changed_layers(
            decoder, lambda layer: bool(local[layer] if local else (layer + 1) % period), mask=mask
        )
    listed, step = keys.get("moe_layers", list[Count]), keys.size("interleave_moe_layer_step", 1)
    sparse = range(step - 1, len(decoder.layers), step) if listed is None else listed
    width = keys.main_size(FFN, 8192)  # also that of a shared expert, which no key names
    return with_experts(keys, decoder, experts=16, top_k=1, width=width, shared=width, routes=sparse.__contains__)


def glm4_moe(keys: Keys) -> Decoder:
    qk_norm = keys.flag("use_qk_norm", False)
    style = Style(qkv_bias=keys.flag("attention_bias", False), qk_norm="each head" if qk_norm else None)
    decoder = llama_like(keys, style, ffn=10944, vocab=151552, heads=96, kv_heads=8)
    return _deepseek_experts(keys, decoder, experts=128, top_k=8, width=1408, shared=1, dense_layers=1)


def deepseek_v2(keys: Keys) -> Decoder:
    keys.must_be("mlp_bias", bool, False)
    decoder = _latent(keys, heads=32, ffn=11008, vocab=102400)
    return _deepseek_experts(keys, decoder, experts=64, top_k=6, width=1407, shared=2, dense_layers=0)


def deepseek_v3(keys: Keys) -> Decoder:
    decoder = _latent(keys, heads=128, ffn=18432, vocab=129280)
    return _deepseek_experts(keys, decoder, experts=256, top_k=8, width=2048, shared=1, dense_layers=3)


def deepseek_v32(keys: Keys) -> Decoder:
    keys.must_be("mlp_bias", bool, False)
    index = {"index_heads": keys.size("index_n_heads", 64), "index_dim": keys.size("index_head_dim", 128)}
    decoder = extended(deepseek_v3(keys), index | {"one": 1, "score": 1})
    return changed_layers(decoder, lambda layer: True, mask=Mask(window=keys.size("index_topk", 2048), top_keys=True))


def with_experts(
    keys: Keys,
    decoder: Decoder,
    *,
    experts: int,
    top_k: int,
    width: int,
    shared: int = 0,
    routes: Callable[[int], bool] = lambda layer: True,
) -> Decoder:
    """`experts` and `top_k` are the family's defaults. `shared` is the width of all shared experts together."""
    experts, top_k = keys.main_size(_EXPERTS, experts), keys.main_size("num_experts_per_tok experts_per_token", top_k)
    if top_k > experts:
        raise keys.refusal("num_experts_per_tok", f"{top_k} exceeds the {experts} experts; lower it")
    if not any(map(routes, range(len(decoder.layers)))):
        return decoder
    decoder = extended(decoder, {"expert": experts, "route": experts, "top_k": top_k, "expert_ffn": width})
    if shared:
        decoder = extended(decoder, {"shared_ffn": shared}, shared_expert="plain")
    return changed_layers(decoder, routes, feed="experts")


def qwen_experts(keys: Keys, decoder: Decoder, *, experts: int, top_k: int, width: int, shared: int = 0) -> Decoder:
    dense, step = keys.get("mlp_only_layers", list[Count]) or [], keys.size("decoder_sparse_step", 1)
    shared = keys.get("shared_expert_intermediate_size", Count, shared) if shared else 0
    decoder = with_experts(
        keys,
        decoder,
        experts=experts,
        top_k=top_k,
        width=keys.main_size(EXPERT_FFN, width),
        shared=shared,
        routes=lambda layer: layer not in dense and (layer + 1) % step == 0,
    )
    return extended(decoder, {"one": 1}, shared_expert="gated") if shared else decoder


def _deepseek_experts(
    keys: Keys, decoder: Decoder, *, experts: int, top_k: int, width: int, shared: int, dense_layers: int
) -> Decoder:
    keys.must_be("moe_layer_freq", Size, 1)
    width, first = keys.main_size(EXPERT_FFN, width), keys.get("first_k_dense_replace", Count, dense_layers)
    types = per_layer(keys, decoder, "mlp_layer_types", list[Literal["dense", "sparse"]])
    decoder = with_experts(
        keys,
        decoder,
        experts=experts,
        top_k=top_k,
        width=width,
        shared=width * keys.get("n_shared_experts", Count, shared),
        routes=lambda layer: bool(types[layer] == "sparse" if types else layer >= first),
    )
    if extra := keys.get("num_nextn_predict_layers", Annotated[int, Meta(ge=0, le=16)], 0):
        return replace(extended(decoder, {"pair": 2 * decoder.sizes["embed"]}), extra_tokens=extra)
    return decoder


def _latent(keys: Keys, *, heads: int, ffn: int, vocab: int) -> Decoder:
    content, rope = keys.size("qk_nope_head_dim", 128), keys.size("qk_rope_head_dim", 64)
    sizes = read_sizes(
        keys, keys.required(WIDTH), keys.main_size(HEADS, heads), keys.main_size(FFN, ffn), vocab, 0, content + rope
    )
    sizes |= {"content_dim": content, "rope_dim": rope, "value_dim": keys.size("v_head_dim", 128)}
    sizes["kv_rank"] = keys.size("kv_lora_rank", 512)
    if q_rank := keys.optional_size("q_lora_rank", 1536):
        sizes["q_rank"] = q_rank
    style = attention_biases(keys, Style(latent="keys and queries" if q_rank else "keys"))
    return stacked(keys, style, sizes, keys.required(LAYERS, Layers), keys.get(LENGTH, Size))
