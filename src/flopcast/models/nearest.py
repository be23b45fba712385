"""The config.json that comes nearest to a decoder that launch flags describe, and how two decoders differ."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec.structs import asdict

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.models.parts import Attention, DeltaNet, Experts, LatentAttention, Mamba2, Mlp, Part, Softmax
from flopcast.models.sources import load_model
from flopcast.models.spec import Layer, ModelSpec, Tower, parts_of

Config = dict[str, Any]
HYBRID_SYMBOLS: dict[type[Part], str] = {Mamba2: "M", Attention: "*", Mlp: "-", Experts: "E"}
EXTRA_TOKENS = "multi-token prediction"
_VOCAB = ("vocab", "outputs")  # flags may leave it to the tokenizer

# The fields that move a forecast little, and how to call each.
_SLIGHT = {
    "activation": "activation function",
    "input_norm": "kind of norm",
    "norm": "kind of norm",
    "positions": "position encoding",
    "biases": "biases",
    "qk_norm": "QK norm",
    "sinks": "attention sinks",
    "shared_gate": "shared expert's gate",
    "extras": "small weights",
    "tied": "tied embeddings",
}


def config_of(tower: Tower, notes: Notes) -> Config:
    """Each candidate is read back, so no difference goes unnoticed."""
    config, apart = _nearest(tower)
    if grave := _grave(apart):
        said = ("MLP without a gate" if name.endswith("gated") else f"{name} {apart[name]}"[:60] for name in grave)
        traits = ", ".join(dict.fromkeys(said))
        raise InputError(f"model: no family that is covered has this network's {traits}; give a near one with --model.")
    if apart:
        slight = ", ".join(dict.fromkeys(_SLIGHT[name.split()[-1]] for name in apart))
        notes.warn(f"The network is read as {config['model_type']}, which differs slightly, in its {slight}.")
    return config


@lru_cache(maxsize=64)  # every forecast asks
def fits_flags(spec: ModelSpec) -> bool:
    """Whether the sizes and switches that launch flags have say all there is to say about it."""
    try:
        return len(spec.towers) == 1 and _nearest(spec.main)[1].keys() <= {EXTRA_TOKENS}
    except InputError:
        return False


def has_sizes_of(tower: Tower, other: Tower) -> bool:
    """They differ at most slightly, or in their attention windows, which releases of one model do."""
    return all(name.endswith(("mask", "window")) for name in _grave(differences(tower, other)))


def hybrid_pattern(tower: Tower) -> str:
    """A symbol for each layer, if each is a single part."""
    layers = [parts_of(layer, Part) for layer in tower.layers]
    symbols = [HYBRID_SYMBOLS.get(type(parts[0])) if len(parts) == 1 else None for parts in layers]
    return "".join(map(str, symbols)) if all(symbols) else ""


def prediction_pattern(tower: Tower) -> str:
    """What follows a hybrid's pattern for multi-token prediction: a slash and the parts of each depth."""
    depths = (parts_of(layer, Part) for layer in (tower.head.extra_layers if tower.head else ()))
    return "".join("/" + "".join(HYBRID_SYMBOLS[type(part)] for part in parts) for parts in depths)


def differences(wanted: Tower, other: Tower) -> Config:
    """The traits of `wanted` that the other lacks, each under a name that ends in its field's."""
    pairs = [(_outer_traits(wanted), _outer_traits(other))]
    for layers in dict.fromkeys(zip(wanted.layers, other.layers, strict=False)):
        ours, theirs = (_layer_traits(layer, wanted.max_seq_len) for layer in layers)
        pairs.append((ours, theirs) if ours.keys() == theirs.keys() else ({"order of layers": ""}, {}))
    apart = {name: trait for ours, theirs in pairs for name, trait in ours.items() if trait != theirs.get(name)}
    return {name: trait for name, trait in apart.items() if wanted.embedding.vocab or not name.endswith(_VOCAB)}


def _outer_traits(tower: Tower) -> Config:
    traits: Config = {"layers": len(tower.layers), "width": tower.width, "streams": tower.streams}
    for name, end in (("embedding", tower.embedding), ("head", tower.head)):
        traits |= {f"{name} {field}": trait for field, trait in asdict(end).items()} if end else {}
    traits.pop("head extra_layers", None)
    return traits | {"embedding positions": bool(tower.embedding.positions), EXTRA_TOKENS: tower.extra_tokens}


def _layer_traits(layer: Layer, length: int | None) -> Config:
    traits: Config = {}
    for index, sublayer in enumerate(layer, 1):
        traits |= {f"sublayer {index} {field}": trait for field, trait in asdict(sublayer).items() if field != "parts"}
        for part in sublayer.parts:
            fields = asdict(part)
            fields.pop("chunk", None)  # a choice of the kernel
            if isinstance(part, Mlp | Experts) and part.activation.startswith("gelu"):  # its forms cost the same
                fields["activation"] = "gelu"
            if isinstance(part, Softmax):
                fields |= asdict(fields.pop("mask"))
                if length and (part.mask.window or 0) > length:
                    fields["window"] = None
            traits |= {f"{type(part).__name__} {field}": trait for field, trait in fields.items()}
    return traits


def _grave(apart: Config) -> list[str]:
    return [name for name in apart if name.split()[-1] not in _SLIGHT]


def _nearest(tower: Tower) -> tuple[Config, Config]:
    trials = []
    for candidate in _candidates(tower):
        config = {key: value for key, value in candidate.items() if value is not None}
        if not (apart := differences(tower, load_model(config, Notes()).spec.main)):
            return config, apart
        trials.append((config, apart))
    return min(trials, key=lambda trial: (len(_grave(trial[1])), len(trial[1])))


def _candidates(tower: Tower) -> Iterator[Config]:
    attention, experts = tower.first(Attention), tower.first(Experts)
    feed = tower.first(Mlp) or experts
    common: Config = {"hidden_size": tower.width, "intermediate_size": feed and feed.width}
    common |= {"num_hidden_layers": len(tower.layers)}
    if part := tower.first(Softmax):
        common |= {
            "num_attention_heads": part.heads,
            "num_key_value_heads": (attention and attention.kv_heads) or part.heads,
        }
    common |= {"vocab_size": tower.embedding.vocab or None, "tie_word_embeddings": tower.is_tied}
    common |= {"max_position_embeddings": tower.max_seq_len, "num_nextn_predict_layers": tower.extra_tokens or None}
    common |= {"hidden_act": feed.activation if feed and feed.activation != "silu" else None}
    if attention and attention.head_dim * attention.heads != tower.width:
        common["head_dim"] = attention.head_dim
    if hybrid_pattern(tower) or tower.first(DeltaNet):
        yield _hybrid(tower, common | {"head_dim": attention and attention.head_dim})
    elif latent := tower.first(LatentAttention):
        ranks = {"q_lora_rank": latent.q_rank, "kv_lora_rank": latent.kv_rank, "v_head_dim": latent.value_dim}
        ranks |= {"qk_nope_head_dim": latent.content_dim, "qk_rope_head_dim": latent.rope_dim}
        yield {"model_type": "deepseek_v3", **common, **_deepseek_experts(tower), **ranks}
    elif attention and experts:
        yield from _with_experts(tower, attention, experts, common)
    elif attention and isinstance(feed, Mlp):
        yield from _dense(tower, attention, feed, common)
    else:
        raise InputError("model: no family that is covered has this network's layers; give a near one with --model.")


def _windows(tower: Tower) -> Config:
    window = max(tower.windows)
    if not 0 < window <= (tower.max_seq_len or window):
        return {}
    types = ["sliding_attention" if each else "full_attention" for each in tower.windows]
    return {"sliding_window": window, "layer_types": types}


def _dense(tower: Tower, attention: Attention, mlp: Mlp, common: Config) -> Iterator[Config]:
    windows, has_biases = _windows(tower), bool(mlp.biases)
    if mlp.gated:
        switched = windows | {"use_sliding_window": True} if windows else {}
        yield {"model_type": "llama", **common, "attention_bias": has_biases or None, "mlp_bias": has_biases or None}
        yield {"model_type": "mistral", **common, "sliding_window": windows.get("sliding_window", 0)}
        yield {"model_type": "qwen2", **common, **switched}
        yield {"model_type": "qwen3", **common, "head_dim": attention.head_dim, **switched}
        return
    if "head_dim" not in common:
        sizes = {"n_embd": tower.width, "n_layer": len(tower.layers), "n_head": attention.heads, "n_inner": mlp.width}
        tokens = {"vocab_size": common["vocab_size"], "n_positions": tower.max_seq_len}
        changes = {"tie_word_embeddings": None if tower.is_tied else False, "activation_function": mlp.activation}
        yield {"model_type": "gpt2", **sizes, **tokens, **changes}
    biases = {"attention_bias": has_biases, "mlp_bias": has_biases}
    yield {"model_type": "nemotron", **common, **biases, "hidden_act": mlp.activation}


def _with_experts(tower: Tower, attention: Attention, experts: Experts, common: Config) -> Iterator[Config]:
    common, windows, has_biases = (
        common | {"num_experts_per_tok": experts.top_k},
        _windows(tower),
        "q" in attention.biases,
    )
    every_layer = common | {"intermediate_size": experts.width, "num_local_experts": experts.count}
    qwen = common | {"moe_intermediate_size": experts.width, "num_experts": experts.count}
    qwen["mlp_only_layers"] = list(tower.layers_with(Mlp)) or None
    glm = {"use_qk_norm": bool(attention.qk_norm), "attention_bias": has_biases}
    yield {"model_type": "mixtral", **every_layer, "sliding_window": windows.get("sliding_window")}
    yield {"model_type": "qwen3_moe", **qwen}
    shared = {"shared_expert_intermediate_size": experts.shared_width, "qkv_bias": has_biases}
    yield {"model_type": "qwen2_moe", **qwen, **shared}
    yield {"model_type": "glm4_moe", **common, **_deepseek_experts(tower), **glm}
    yield {"model_type": "gpt_oss", **every_layer, "head_dim": attention.head_dim, "sliding_window": 0, **windows}


def _deepseek_experts(tower: Tower) -> Config:
    experts, dense = tower.first(Experts) or Experts(count=1, top_k=1, width=1), tower.layers_with(Mlp)
    keys: Config = {"num_experts_per_tok": experts.top_k, "moe_intermediate_size": experts.width}
    keys |= {"n_routed_experts": experts.count, "first_k_dense_replace": len(dense)}
    keys |= {"n_shared_experts": experts.shared_width // experts.width, "num_nextn_predict_layers": tower.extra_tokens}
    if dense != tuple(range(len(dense))):
        keys["mlp_layer_types"] = ["dense" if index in dense else "sparse" for index in range(len(tower.layers))]
    return keys


def _hybrid(tower: Tower, common: Config) -> Config:
    experts, mamba, delta = tower.first(Experts), tower.first(Mamba2), tower.first(DeltaNet)
    keys = common | ({"num_experts_per_tok": experts.top_k, "moe_intermediate_size": experts.width} if experts else {})
    if delta is None:
        if mamba:
            keys |= {"mamba_num_heads": mamba.heads, "mamba_head_dim": mamba.head_dim, "n_groups": mamba.groups}
            keys |= {"ssm_state_size": mamba.state, "conv_kernel": mamba.taps}
        if experts:
            keys |= {"n_routed_experts": experts.count}
            keys |= {"moe_shared_expert_intermediate_size": experts.shared_width or None}
        return {"model_type": "nemotron_h", **keys, "hybrid_override_pattern": hybrid_pattern(tower)}
    attention, recurrent = tower.first(Attention), tower.layers_with(DeltaNet)
    keys |= {"linear_num_value_heads": delta.heads, "linear_value_head_dim": delta.head_dim}
    keys |= {"linear_num_key_heads": delta.key_heads, "linear_key_head_dim": delta.key_dim}
    keys |= {"linear_conv_kernel_dim": delta.taps, "attn_output_gate": bool(attention and attention.gate)}
    keys["layer_types"] = [f"{'linear' if n in recurrent else 'full'}_attention" for n in range(len(tower.layers))]
    if experts is None:
        return {"model_type": "qwen3_5_text", **keys}
    keys |= {"num_experts": experts.count, "shared_expert_intermediate_size": experts.shared_width}
    return {"model_type": "qwen3_next", **keys, "mlp_only_layers": list(tower.layers_with(Mlp)) or None}
