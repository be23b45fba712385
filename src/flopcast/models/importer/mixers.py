"""Recognisers of the parts that mix tokens. Sizes come from the weights' shapes, and from the modules' settings."""

from math import prod
from typing import Any, Literal

from flopcast.graph.core import Mask
from flopcast.models import parts
from flopcast.models.importer.unclaimed import Unclaimed

FUSED_QKV = r"qkv_proj|query_key_value|c_attn|Wqkv"
QUERIES = r"(qkv_proj\.)?q_proj(\.linear)?"
_OUTPUT = r"o_proj(\.linear)?|out_proj|dense|c_proj|Wo"
_GATE = r"gate_proj|g_proj|o_proj\.gate_proj"


def attention(weights: Unclaimed) -> parts.Attention:
    head_dim = value_dim = weights.setting("head_dim head_size")
    width, mixed = weights.take(_OUTPUT, "o")
    reads_two = weights.shapes.get("q_proj", (0, 0))[1] == 2 * width  # Zamba's: the embedding beside the stream
    if fused := weights.rows(FUSED_QKV, "q k v"):
        queries, keys, values = mixed, (fused - mixed) // 2, (fused - mixed) // 2
    else:
        queries = weights.rows(f"{QUERIES}|q_gate_proj", "q")
        keys = weights.rows(r"(qkv_proj\.)?k_proj(\.linear)?", "k")
        values = weights.rows(r"v_proj(\.linear)?|qkv_proj\.v_proj_\w+", "v")
        value_dim = values * head_dim // keys if values else head_dim
    heads = mixed // value_dim
    gates = weights.rows(_GATE, "gate") or queries - heads * head_dim
    if queries > heads * head_dim and "q" in weights.biases:
        weights.biases |= {"gate"}
    weights.take(r"r_proj|relative_position_bias\.linear")
    relative_rank, relative_extent = weights.take(r"(rel_logits_proj|relative_position_bias)\.proj") or (0, 0)
    has_convolutions = weights.rows(r"[kv](_|_proj\.)sconv\.(conv1d|static_weight)")
    # Inkling 2 makes each token's sinks and taps from the stream.
    further = queries + keys + values if reads_two else weights.rows(r"sink_proj|.*sconv\.weight_proj")
    side = (parts.Projection(inputs=width, outputs=further),) if further else ()
    return parts.Attention(
        heads=heads,
        kv_heads=keys // head_dim or heads // weights.setting("num_key_value_groups"),
        head_dim=head_dim,
        value_dim=None if value_dim == head_dim else value_dim,
        mask=_mask(weights),
        positions=weights.setting("positions_seen"),
        qk_norm=weights.norm(r"(q|qk|query)_(layer)?norm", head_dim),
        v_norm=weights.norm("v_norm", head_dim),
        gate=_gate(gates, heads),
        sinks=bool(weights.named("sinks")),
        relative_rank=relative_rank,
        relative_extent=relative_extent,
        kv_taps=weights.setting("conv_kernel_size") if has_convolutions else 0,
        keys_as_values=bool(keys and not values),
        reads="own" if keys else "earlier layer",
        indexer=_indexer(weights),
        biases=weights.biases,
        extras=side + weights.extras(),
    )


def latent_attention(weights: Unclaimed) -> parts.LatentAttention:
    heads, value_dim = weights.setting("num_heads"), weights.setting("v_head_dim")
    expanded, kv_rank = weights.take("kv_b_proj")
    cached = weights.rows("kv_a_proj_with_mqa", "kv_down")
    q_rank, gates = weights.rows("q_a_proj", "q_down"), weights.rows(_GATE, "gate")
    weights.take("q_b_proj|q_proj", "q")
    weights.take(_OUTPUT, "o")
    both = weights.rows("q_gate_proj")  # one matrix makes queries and gates, from twice the rank
    extras = (parts.Projection(inputs=q_rank, outputs=both + heads * value_dim),) if both else ()
    return parts.LatentAttention(
        heads=heads,
        kv_rank=kv_rank,
        content_dim=expanded // heads - value_dim,
        rope_dim=cached - kv_rank if cached else vars(weights.modules[""])["qk_rope_head_dim"],
        value_dim=value_dim,
        q_rank=q_rank,
        mask=_mask(weights),
        gate=_gate(gates, heads),
        sinks=bool(weights.named("sinks")),
        reads="own" if cached else "earlier layer",
        indexer=_indexer(weights),
        biases=weights.biases,
        extras=extras + weights.extras(),
    )


def compressed_attention(weights: Unclaimed) -> parts.CompressedAttention:
    groups, indexer = weights.setting("n_groups"), _indexer(weights, "compressor.indexer")
    weights.rows(r"q_b_proj|o_b_proj|compressor\.(kv|gate)_proj")
    return parts.CompressedAttention(
        heads=weights.setting("num_heads"),
        head_dim=weights.rows("kv_proj"),
        q_rank=weights.rows("q_a_proj"),
        window=weights.setting("sliding_window"),
        output_groups=groups,
        output_rank=weights.rows("o_a_proj") // groups,
        stride=weights.rows(r"compressor\.position_bias"),
        top_keys=weights.setting("index_topk") if indexer else 0,
        indexer=indexer,
        extras=weights.extras(),
    )


def _gate(gates: int, heads: int) -> Literal["channels", "heads"] | None:
    if not gates:
        return None
    return "heads" if gates == heads else "channels"


def _mask(weights: Unclaimed) -> Mask:
    """The window is that of the layer's cache, or of the attention itself where it keeps no cache of its own."""
    index, types = weights.setting("layer_idx layer_id") or 0, getattr(weights.config, "layer_types", None)
    layer_type = types[index] if types else None
    if layer_type == "indexed_attention":
        blocks = weights.setting("topk_blocks")
        chosen = blocks * weights.setting("block_size") if blocks else weights.setting("token_budget index_topk")
        always = (weights.setting("num_local_tokens") or 0) + (weights.setting("num_sink_tokens") or 0)
        return Mask(window=chosen + always, top_keys=True)
    if layer_type == "reference_sliding_attention":  # the prompt stays whole, and only the reply has a window
        return Mask()
    window = weights.setting("window_seen")
    if weights.setting("attention_type") == "local":  # GPT-Neo's
        window = weights.setting("window_size")
    causal = vars(weights.modules[""]).get("is_causal", True)
    return Mask(causal=bool(causal), window=window, chunked=layer_type == "chunked_attention")


def _indexer(weights: Unclaimed, name: str = "indexer") -> parts.Indexer | None:
    if not weights.rows(rf"{name}\.(wq_b|wk|[qk]_proj|index_qk_proj|q_b_proj|kv_proj)"):
        if weights.module(name) is None:
            return None
        heads, head_dim = weights.setting("num_heads", name), weights.setting("head_dim")
        return parts.Indexer(heads=heads, head_dim=head_dim, weighs_heads=False, has_weights=False)
    pooling: Any = "gated" if weights.take(rf"{name}\.index_kpool_compress_gate") else "mean"
    weights.take(rf"{name}\.(index_kpool_compress_ape|position_bias)")
    return parts.Indexer(
        heads=weights.setting("n_heads index_n_heads num_heads", name),
        head_dim=weights.setting("index_head_dim head_dim", name),
        q_norm=weights.norm(rf"{name}\.q_(layer)?norm"),
        k_norm=weights.norm(rf"{name}\.kv?_(layer)?norm"),
        weighs_heads=bool(weights.take(rf"{name}\.(scorer\.)?weights_proj")),
        stride=weights.setting("compress_rate compress_ratio index_kpool", name) or 1,
        pooling="overlapped" if weights.take(rf"{name}\.gate_proj") else pooling,
    )


def mamba2(weights: Unclaimed) -> parts.Mamba2:
    heads, channels = weights.shapes["A_log"][0], weights.take("out_proj", "out")[1]
    weights.take("in_proj", "in")
    return parts.Mamba2(
        heads=heads,
        head_dim=channels // heads,
        groups=weights.setting("n_groups"),
        state=weights.setting("ssm_state_size"),
        taps=weights.take("conv1d", "convolution")[-1],
        chunk=weights.setting("chunk_size"),
        norm=weights.norm("norm", head_dim=0),
        biases=weights.biases,
        extras=weights.extras(),
    )


def mamba1(weights: Unclaimed) -> parts.Mamba1:
    *heads, state = weights.take("A_log")
    for pattern, role in (("in_proj", "in"), ("x_proj(_weight)?", "select"), ("out_proj", "out")):
        weights.take(pattern, role)
    return parts.Mamba1(
        channels=prod(heads),
        state=state,
        step_rank=weights.take("dt_proj(_weight)?")[-1],
        taps=weights.take("conv1d", "convolution")[-1],
        norm=weights.norm("dt_layernorm"),
        biases=weights.biases,
        extras=weights.extras(),
    )


def delta_net(weights: Unclaimed) -> parts.DeltaNet:
    heads, head_dim = weights.setting("num_v_heads num_heads"), weights.setting("head_v_dim head_dim")
    weights.take("out_proj|o_proj", "out")
    weights.rows(r"in_proj_\w+|[qkvab]_proj", "in")
    weights.rows("g_proj|g_b_proj", "gate")
    return parts.DeltaNet(
        heads=heads,
        head_dim=head_dim,
        key_heads=weights.setting("num_k_heads") or heads,
        key_dim=weights.setting("head_k_dim") or head_dim,
        taps=weights.take("conv1d", "convolution")[-1],
        channel_decay=bool(weights.rows(r"forget_gate\.f_(b_)?proj", "decay")),
        decay_rank=weights.rows(r"forget_gate\.f_a_proj"),
        gate_rank=weights.rows("g_a_proj"),
        biases=weights.biases,
        extras=weights.extras(),
    )


def linear_attention(weights: Unclaimed) -> parts.LinearAttention:
    head_dim, chunk = weights.setting("head_dim"), weights.setting("block_size")
    weights.rows("qkv_proj|out_proj")
    heads = weights.rows("output_gate") // head_dim
    return parts.LinearAttention(heads=heads, head_dim=head_dim, chunk=chunk, extras=weights.extras())


def mlstm(weights: Unclaimed) -> parts.LinearAttention:
    heads, keys, values = (weights.setting(name) for name in ("num_heads", "qk_dim", "v_dim"))
    weights.rows("[qkv]|qkv_opreact", "in")
    weights.rows("ogate_preact", "gate")
    weights.take("out_proj", "out")
    return parts.LinearAttention(
        heads=heads,
        head_dim=values // heads,
        key_dim=keys // heads,
        chunk=weights.setting("chunk_size"),
        biases=weights.biases,
        extras=weights.extras(),
    )


def rg_lru(weights: Unclaimed) -> parts.Other:
    """RecurrentGemma's. Each of its two gates is a matrix for each block of channels."""
    blocks, width, _ = weights.take(r"rg_lru\.input_gate_weight")
    weights.take(r"rg_lru\.recurrent_gate_weight")
    gates = parts.Projection(inputs=width, outputs=2 * blocks * width)
    return parts.Other(extras=(gates, parts.State(size=blocks * width), *weights.extras()))


def rwkv(weights: Unclaimed) -> parts.Other:
    """Each channel keeps a numerator, a denominator and their scale."""
    return parts.Other(extras=(parts.State(size=3 * weights.shapes["time_decay"][0]), *weights.extras()))


def short_convolution(weights: Unclaimed) -> parts.ShortConvolution:
    channels, _, taps = weights.take("conv", "convolution")
    weights.take("in_proj", "in")
    weights.take("out_proj", "out")
    return parts.ShortConvolution(channels=channels, taps=taps, biases=weights.biases, extras=weights.extras())
