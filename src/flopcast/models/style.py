"""The structure of a network, without its sizes."""

from typing import Literal

from msgspec import Struct

from flopcast.graph.core import Mask

Wiring = Literal["pre-norm", "post-norm", "sandwich", "parallel", "parallel, two norms"]
Mixer = Literal["attention", "mamba", "delta"]
Feed = Literal["mlp", "experts"]


class Style(Struct, frozen=True, kw_only=True):
    """What all layers have in common. The defaults are Llama's."""

    wiring: Wiring = "pre-norm"
    positions: Literal["rotary", "learned", "alibi", "none"] = "rotary"
    activation: str = "silu"
    gated: bool = True
    tied: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    head_bias: bool = False
    embedding_norm: bool = False
    final_norm: bool = True
    narrow_embedding: bool = False  # tokens are embedded at `token_embed` and projected to `embed`
    capped_logits: bool = False
    dropout: bool = False
    task: Literal["next token", "masked tokens", "image class", "image"] = "next token"

    qk_norm: Literal["each head", "all heads", "unweighted"] | None = None
    attention_gate: bool = False
    attention_sinks: bool = False
    latent: Literal["keys", "keys and queries"] | None = None  # what passes through a narrow rank
    convolution_bias: bool = False

    router_bias: bool = False
    shared_expert: Literal["plain", "gated"] | None = None


class Layer(Struct, frozen=True, kw_only=True):
    """What sets one layer apart from the next. Hybrids may have only a mixer, or only a feed."""

    mixer: Mixer | None = "attention"
    mask: Mask = Mask()
    feed: Feed | None = "mlp"
