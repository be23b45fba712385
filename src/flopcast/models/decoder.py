"""A stack of layers between an embedding and a head, written once. Families differ in `Style`, `Layer`s and sizes."""

from functools import cache

from msgspec import Struct, structs

from flopcast.graph import builders as nn
from flopcast.graph.core import Graph, Value, graph_of
from flopcast.models.feeds import feed
from flopcast.models.mixers import mixer
from flopcast.models.model import Model
from flopcast.models.style import Layer, Style


class Decoder(Struct, frozen=True, eq=False):
    """With masks that are not causal, it is an encoder."""

    style: Style
    sizes: dict[str, int]
    layers: tuple[Layer, ...]
    max_seq_len: int | None
    extra_tokens: int = 0  # that training predicts at each position, each through a layer of its own

    def build(self, *, dropout: bool = False, training: bool = False) -> Model:
        style = structs.replace(self.style, dropout=dropout)
        distinct = list(dict.fromkeys(self.layers))
        ending = head(style, self.layers[-1:] * (self.extra_tokens * training))
        blocks = (embedding(style), *(layer(style, each) for each in distinct), ending)
        return Model(blocks, tuple(1 + distinct.index(each) for each in self.layers), self.sizes, self.max_seq_len)


@cache
def layer(style: Style, kind: Layer) -> Graph:
    return graph_of(_through_layer(nn.stream(), style, kind))


def _through_layer(x: Value, style: Style, kind: Layer) -> Value:
    def norm(x: Value) -> Value:
        return nn.norm(x, bias=style.norm_bias)

    def drop(x: Value) -> Value:
        return nn.dropout(x) if style.dropout else x

    if style.wiring == "parallel":
        shared = norm(x)
        return x + drop(mixer(shared, style, kind) + feed(shared, style, kind))
    if style.wiring == "parallel, two norms":
        return x + drop(mixer(norm(x), style, kind) + feed(norm(x), style, kind))
    for half in [mixer] * bool(kind.mixer) + [feed] * bool(kind.feed):
        match style.wiring:
            case "pre-norm":
                x = x + drop(half(norm(x), style, kind))
            case "post-norm":
                x = norm(x + drop(half(x, style, kind)))
            case "sandwich":
                x = x + drop(norm(half(norm(x), style, kind)))
    return x


@cache
def embedding(style: Style) -> Graph:
    if style.task in ("image class", "image"):
        x = nn.linear(nn.patches(), "patch -> embed", bias=True, precise=True)
    elif style.narrow_embedding:
        x = nn.linear(nn.lookup(nn.indices("tokens"), "vocab -> token_embed"), "token_embed -> embed", precise=True)
    else:
        x = nn.lookup(nn.indices("tokens"), "vocab -> embed")
    if style.positions == "learned":
        x = x + nn.lookup(nn.indices("positions"), "positions -> embed")
    if style.task in ("masked tokens", "image class"):  # BERT's segments, and ViT's class token
        x = x + nn.lookup(nn.indices("segments"), "segments -> embed")
    if style.embedding_norm:
        x = nn.norm(x, bias=style.norm_bias)
    return graph_of(nn.dropout(x) if style.dropout else x)


@cache
def head(style: Style, extra_layers: tuple[Layer, ...], length: str = "seq") -> Graph:
    def features(x: Value) -> Value:
        x = nn.norm(x, bias=style.norm_bias) if style.final_norm else x
        if style.task == "masked tokens":
            x = nn.linear(x, "embed -> token_embed", bias=True, precise=True)
            return nn.norm(nn.activation(x, style.activation), bias=True)
        if style.task == "image class":
            return nn.first_token(x)
        return nn.linear(x, "embed -> token_embed", precise=True) if style.narrow_embedding else x

    def loss(logits: Value) -> Value:
        return nn.cross_entropy(nn.activation(logits, "tanh") if style.capped_logits else logits)

    x = nn.stream(length)
    last = features(x)
    logits = nn.linear(last, f"{last.dims[-1]} -> vocab", bias=style.head_bias, tied=style.tied, precise=True)
    total = loss(logits)
    # Multi-token prediction, as in DeepSeek-V3: every depth shares the embedding and the head.
    upcoming = nn.lookup(nn.indices("tokens"), "vocab -> embed", tied=True)
    for kind in extra_layers:
        both = nn.join("pair", nn.norm(x), nn.norm(upcoming))
        x = _through_layer(nn.linear(both, "pair -> embed"), style, kind)
        total = total + loss(nn.again(logits, features(x)))
    return graph_of(total)
