"""Decoders in which most layers keep a state of fixed size, and only some attend."""

from typing import Literal

from msgspec.structs import replace

from flopcast.job.schema import MAX_LAYERS
from flopcast.models.decoder import Decoder
from flopcast.models.families.common import (
    FFN,
    HEADS,
    KV_HEADS,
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
)
from flopcast.models.families.experts import EXPERT_FFN, qwen_experts, with_experts
from flopcast.models.keys import Count, Keys, Layers, Size
from flopcast.models.style import Layer, Style

DELTA_CHUNK = 64  # tokens, as in flash-linear-attention
_MTP = "the layers for multi-token prediction are left out"
_NEMOTRON_LAYERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), Layer(mixer="mamba", feed=None)),
    **dict.fromkeys(("*", "attention", "full_attention"), Layer(feed=None)),
    **dict.fromkeys(("-", "mlp"), Layer(mixer=None)),
    **dict.fromkeys(("E", "moe"), Layer(mixer=None, feed="experts")),
}


def nemotron_h(keys: Keys) -> Decoder:
    for name in ("use_bias", "mamba_proj_bias", "mlp_bias", "attention_bias"):
        keys.must_be(name, bool, False)
    keys.must_be("moe_latent_size", Count, 0)
    keys.warn_if_set("num_nextn_predict_layers", _MTP)
    layers, head_dim = _nemotron_layers(keys), keys.size("head_dim attention_head_dim", 128)
    heads, kv_heads = keys.main_size(HEADS, 32), keys.size(KV_HEADS, 8)
    sizes = read_sizes(keys, keys.required(WIDTH), heads, keys.main_size(FFN, 21504), 131072, kv_heads, head_dim)
    sizes |= {
        "scan_heads": keys.main_size("mamba_num_heads", 128),
        "scan_dim": keys.size("mamba_head_dim", 64),
        "scan_groups": keys.size("n_groups mamba_n_groups", 8),
        "state": keys.size("ssm_state_size", 128),
        "taps": keys.size("conv_kernel mamba_d_conv", 4),
        "chunk": keys.size("chunk_size mamba_chunk_size", 128),
    }
    style = Style(positions="none", gated=False, activation="relu2", convolution_bias=keys.flag("use_conv_bias", True))
    decoder = replace(stacked(keys, style, sizes, len(layers), keys.get(LENGTH, Size)), layers=layers)
    if not (sparse := {index for index, each in enumerate(layers) if each.feed == "experts"}):
        return decoder
    width, shared = keys.main_size(EXPERT_FFN, 7688), keys.size("moe_shared_expert_intermediate_size", 7688)
    return with_experts(keys, decoder, experts=8, top_k=2, width=width, shared=shared, routes=sparse.__contains__)


def _nemotron_layers(keys: Keys) -> tuple[Layer, ...]:
    name = "layers_block_type" if keys.get("layers_block_type", list[str]) else "hybrid_override_pattern"
    pattern = keys.get(name, list[str] | str) or ()
    if not 0 < len(pattern) <= MAX_LAYERS or not set(pattern) <= _NEMOTRON_LAYERS.keys():
        raise keys.refusal(name, f"needs 1 to {MAX_LAYERS} entries, each one of {', '.join(_NEMOTRON_LAYERS)}")
    if (count := keys.get(LAYERS, Layers)) not in (None, len(pattern)):
        raise keys.refusal(name, f"has {len(pattern)} entries for {count} layers; give one per layer")
    return tuple(_NEMOTRON_LAYERS[each] for each in pattern)


def qwen3_next(keys: Keys) -> Decoder:
    decoder = _delta_net(keys, ffn=5632, vocab=151936, kv_heads=2)
    return qwen_experts(keys, decoder, experts=512, top_k=10, width=512, shared=512)


def qwen3_5(keys: Keys) -> Decoder:
    return _delta_net(keys, ffn=12288, vocab=248320, kv_heads=4)


def qwen3_5_moe(keys: Keys) -> Decoder:
    keys.must_be("mlp_only_layers", list[Count], [])
    keys.must_be("decoder_sparse_step", Size, 1)
    decoder = _delta_net(keys, ffn=None, vocab=248320, kv_heads=2)
    return qwen_experts(keys, decoder, experts=256, top_k=8, width=512, shared=512)


def _delta_net(keys: Keys, *, ffn: int | None, vocab: int, kv_heads: int) -> Decoder:
    keys.warn_if_set("mtp_num_hidden_layers", _MTP)
    style = attention_biases(keys, Style(qk_norm="each head", attention_gate=keys.flag("attn_output_gate", True)))
    decoder = llama_like(keys, style, ffn=ffn, vocab=vocab, heads=16, kv_heads=kv_heads, head_dim=256)
    sizes = {
        "scan_heads": keys.size("linear_num_value_heads", 32),
        "scan_dim": keys.size("linear_value_head_dim", 128),
        "scan_groups": keys.size("linear_num_key_heads", 16),
        "state": keys.size("linear_key_head_dim", 128),
        "taps": keys.size("linear_conv_kernel_dim", 4),
        "chunk": DELTA_CHUNK,
    }
    types = per_layer(keys, decoder, "layer_types", list[Literal["full_attention", "linear_attention"]])
    period = keys.size("full_attention_interval", 4)
    return changed_layers(
        extended(decoder, sizes),
        lambda layer: bool(types[layer] == "linear_attention" if types else (layer + 1) % period),
        mixer="delta",
    )
