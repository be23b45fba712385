"""The keys and the patterns that many families share."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from flopcast.graph.core import Mask
from flopcast.models.decoder import Decoder
from flopcast.models.keys import Count, Keys, Layers, Size
from flopcast.models.style import Layer, Style

LayerTypes = list[Literal["full_attention", "sliding_attention"]]

GPT = Style(gated=False, qkv_bias=True, output_bias=True, mlp_bias=True, norm_bias=True, activation="gelu")
WIDTH, HEADS, LAYERS = "hidden_size", "num_attention_heads", "num_hidden_layers"
FFN, KV_HEADS, LENGTH = "intermediate_size", "num_key_value_heads", "max_position_embeddings"


def llama_like(
    keys: Keys, style: Style, *, ffn: int | None, vocab: int, heads: int = 32, kv_heads: int = 0, head_dim: int = 0
) -> Decoder:
    """`ffn` is None where the family has no dense MLP, or names its width in another way."""
    width, heads = keys.required(WIDTH), keys.main_size(HEADS, heads)
    kv_heads = keys.optional_size(KV_HEADS, kv_heads or heads) or heads
    head_dim = keys.get("head_dim", Size, head_dim or None)
    sizes = read_sizes(keys, width, heads, keys.main_size(FFN, ffn) if ffn else 0, vocab, kv_heads, head_dim)
    style = replace(style, activation=keys.get("hidden_act", str) or style.activation)
    return stacked(keys, style, sizes, keys.required(LAYERS, Layers), keys.get(LENGTH, Size))


def read_sizes(
    keys: Keys, width: int, heads: int, ffn: int, vocab: int | None, kv_heads: int = 0, head_dim: int = 0
) -> dict[str, int]:
    if not head_dim and width % heads:
        raise keys.refusal(HEADS, f"the width {width} is not a multiple of {heads} heads; correct one of them")
    return {
        "embed": width,
        "heads": heads,
        "kv_heads": kv_heads or heads,
        "head_dim": head_dim or width // heads,
        **({"ffn": ffn} if ffn else {}),
        **({"vocab": keys.main_size("vocab_size", vocab)} if vocab else {}),
    }


def stacked(keys: Keys, style: Style, sizes: dict[str, int], layers: int, length: int | None) -> Decoder:
    if sizes["heads"] % sizes["kv_heads"]:
        problem = f"{sizes['heads']} heads are not a multiple of {sizes['kv_heads']} KV heads; correct one of them"
        raise keys.refusal(KV_HEADS, problem)
    style = replace(style, tied=keys.flag("tie_word_embeddings", style.tied))
    return Decoder(style, sizes, (Layer(),) * layers, length)


def attention_biases(keys: Keys, style: Style, default: bool = False) -> Style:
    bias = keys.flag("attention_bias", default)
    return replace(style, qkv_bias=bias, output_bias=bias)


def linear_biases(style: Style, bias: bool) -> Style:
    return replace(style, qkv_bias=bias, output_bias=bias, mlp_bias=bias)


def qwen_windows(keys: Keys, decoder: Decoder) -> Decoder:
    if not keys.flag("use_sliding_window", False):
        return decoder
    first = keys.get("max_window_layers", Count, 28)
    return windowed(keys, decoder, keys.optional_size("sliding_window", 4096), lambda layer: layer >= first)


def windowed(keys: Keys, decoder: Decoder, window: int | None, slides: Callable[[int], bool]) -> Decoder:
    """`layer_types`, where a config has it, overrides the family's own pattern."""
    types = per_layer(keys, decoder, "layer_types", LayerTypes)
    if window is None or (decoder.max_seq_len and window > decoder.max_seq_len):
        return decoder
    sliding = (lambda layer: types[layer] == "sliding_attention") if types else slides
    return changed_layers(decoder, sliding, mask=Mask(window=window))


def per_layer(keys: Keys, decoder: Decoder, name: str, annotation: Any) -> list[Any]:
    """A list with an entry for each layer, or an empty one."""
    entries, layers = keys.get(name, annotation) or [], len(decoder.layers)
    if entries and len(entries) != layers:
        raise keys.refusal(name, f"has {len(entries)} entries for {layers} layers; give one per layer")
    return entries


def changed_layers(decoder: Decoder, chosen: Callable[[int], bool], **changes: Any) -> Decoder:
    layers = (replace(each, **changes) if chosen(index) else each for index, each in enumerate(decoder.layers))
    return replace(decoder, layers=tuple(layers))


def extended(decoder: Decoder, sizes: dict[str, int], **style: Any) -> Decoder:
    return replace(decoder, sizes=decoder.sizes | sizes, style=replace(decoder.style, **style))
