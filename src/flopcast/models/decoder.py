"""The dense decoder, written once. A family differs from the next only in its `Style` and its sizes."""

from functools import cache
from typing import Literal

from msgspec import Struct, structs

from flopcast.graph import builders as nn
from flopcast.graph.core import Graph, Mask, Value, graph_of
from flopcast.models.model import Model

Wiring = Literal["pre-norm", "post-norm", "sandwich", "parallel", "parallel, two norms"]


class Style(Struct, frozen=True, kw_only=True):
    """The structure of a decoder, without its sizes. The defaults are Llama's."""

    wiring: Wiring = "pre-norm"
    positions: Literal["rotary", "learned", "alibi"] = "rotary"
    activation: str = "silu"
    gated: bool = True
    tied: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    head_bias: bool = False
    qk_norm: bool = False
    embedding_norm: bool = False
    final_norm: bool = True
    narrow_embedding: bool = False  # tokens are embedded at `token_embed` and projected to `embed`
    capped_logits: bool = False
    dropout: bool = False


class Decoder(Struct, frozen=True, eq=False):
    style: Style
    sizes: dict[str, int]
    windows: tuple[int | None, ...]  # one per layer; None is full attention
    max_seq_len: int | None

    def build(self, *, dropout: bool = False) -> Model:
        style = structs.replace(self.style, dropout=dropout)
        distinct = list(dict.fromkeys(self.windows))
        blocks = (embedding(style), *(layer(style, window) for window in distinct), head(style))
        layers = tuple(1 + distinct.index(window) for window in self.windows)
        return Model(blocks, layers, self.sizes, self.max_seq_len)


def attention(x: Value, style: Style, window: int | None) -> Value:
    q = nn.linear(x, "embed -> heads head_dim", bias=style.qkv_bias)
    k = nn.linear(x, "embed -> kv_heads head_dim", bias=style.qkv_bias)
    v = nn.linear(x, "embed -> kv_heads head_dim", bias=style.qkv_bias)
    if style.qk_norm:
        q, k = nn.norm(q), nn.norm(k)
    if style.positions == "rotary":
        q, k = nn.rope(q), nn.rope(k)
    mixed = nn.attend(q, k, v, Mask(window=window), dropout=style.dropout)
    return nn.linear(mixed, "heads head_dim -> embed", bias=style.output_bias)


def mlp(x: Value, style: Style) -> Value:
    hidden = nn.activation(nn.linear(x, "embed -> ffn", bias=style.mlp_bias), style.activation)
    if style.gated:
        hidden = hidden * nn.linear(x, "embed -> ffn", bias=style.mlp_bias)
    return nn.linear(hidden, "ffn -> embed", bias=style.mlp_bias)


@cache
def layer(style: Style, window: int | None) -> Graph:
    def norm(x: Value) -> Value:
        return nn.norm(x, bias=style.norm_bias)

    def drop(x: Value) -> Value:
        return nn.dropout(x) if style.dropout else x

    x = nn.stream()
    match style.wiring:
        case "pre-norm":
            x = x + drop(attention(norm(x), style, window))
            x = x + drop(mlp(norm(x), style))
        case "post-norm":
            x = norm(x + drop(attention(x, style, window)))
            x = norm(x + drop(mlp(x, style)))
        case "sandwich":
            x = x + drop(norm(attention(norm(x), style, window)))
            x = x + drop(norm(mlp(norm(x), style)))
        case "parallel":
            shared = norm(x)
            x = x + drop(attention(shared, style, window) + mlp(shared, style))
        case "parallel, two norms":
            x = x + drop(attention(norm(x), style, window) + mlp(norm(x), style))
    return graph_of(x)


@cache
def embedding(style: Style) -> Graph:
    if style.narrow_embedding:
        x = nn.linear(nn.lookup(nn.indices("tokens"), "vocab -> token_embed"), "token_embed -> embed")
    else:
        x = nn.lookup(nn.indices("tokens"), "vocab -> embed")
    if style.positions == "learned":
        x = x + nn.lookup(nn.indices("positions"), "positions -> embed")
    if style.embedding_norm:
        x = nn.norm(x, bias=style.norm_bias)
    return graph_of(nn.dropout(x) if style.dropout else x)


@cache
def head(style: Style) -> Graph:
    x = nn.norm(nn.stream(), bias=style.norm_bias) if style.final_norm else nn.stream()
    if style.narrow_embedding:
        x = nn.linear(x, "embed -> token_embed")
    logits = nn.linear(x, f"{x.dims[-1]} -> vocab", bias=style.head_bias, tied=style.tied)
    return graph_of(nn.cross_entropy(nn.activation(logits, "tanh") if style.capped_logits else logits))
