"""From a model's description to its graphs: an embedding, each distinct layer, and a head."""

from collections.abc import Callable
from functools import lru_cache, reduce
from operator import add
from typing import Any

from msgspec.structs import replace

from flopcast.graph import builders as nn
from flopcast.graph.core import Graph, Value, graph_of, interned, rewritten
from flopcast.models import parts
from flopcast.models.layers import attention, feeds, recurrences
from flopcast.models.layers.connections import opened
from flopcast.models.layers.diffusion import conditioned, dual_stream, latents_of, modulated
from flopcast.models.layers.extras import with_extras
from flopcast.models.layers.scope import Scope, normed
from flopcast.models.model import Model
from flopcast.models.spec import Embedding, Encoder, Head, Layer, ModelSpec, Sublayer, Tower

BUILDERS: dict[type[parts.Part], Callable[[Value, Any, Scope], Value]] = {
    parts.Attention: attention.attention,
    parts.LatentAttention: attention.latent_attention,
    parts.CompressedAttention: attention.compressed_attention,
    parts.Mamba1: recurrences.mamba1,
    parts.Mamba2: recurrences.mamba2,
    parts.DeltaNet: recurrences.delta_net,
    parts.LinearAttention: recurrences.linear_attention,
    parts.ShortConvolution: recurrences.short_convolution,
    parts.Mlp: feeds.mlp,
    parts.Experts: feeds.experts,
    parts.LayerEmbedding: feeds.layer_embedding,
    parts.Other: lambda x, part, scope: x,
}


@lru_cache(maxsize=256)
def build(spec: ModelSpec, *, dropout: bool = False, training: bool = False) -> Model:
    """A tower after the first has its tokens along `target`, and attends to the result of the one before."""
    sizes: dict[str, int] = {}
    blocks: list[Graph] = []  # in running order
    for index, tower in enumerate(spec.towers):
        scope = Scope(sizes=sizes, dropout=dropout).sized(embed=tower.width)
        scope = scope.sized(streams=tower.streams) if tower.streams > 1 else scope
        is_joint = tower.conditioning and tower.conditioning.is_joint
        first_length = "joint" if is_joint else "seq"
        stream = _stream("target" if index else first_length, scope)
        embedded, layers = _embedding(tower.embedding, "target" if index else "seq", scope), tower.layers
        embedded = conditioned(embedded, tower.conditioning, scope) if tower.conditioning else embedded
        if index:  # its first layer also holds what lies between the two towers
            before = spec.towers[index - 1]
            source = _stream("seq", Scope(sizes=sizes).sized(embed=before.width))
            first = _layer(embedded, layers[0], replace(scope, source=normed(source, before.output_norm)))
            scope, layers = replace(scope, source=source), layers[1:]
        else:
            first, scope = (
                graph_of(embedded),
                replace(scope, source=nn.borrowed("source", _stream("source", scope).dims)),
            )
        distinct = {layer: interned(_layer(stream, layer, scope)) for layer in dict.fromkeys(layers)}
        blocks += [interned(first), *(distinct[layer] for layer in layers)]
        if tower.head:
            head = tower.head if training else replace(tower.head, extra_layers=())
            blocks.append(interned(_head(latents_of(stream), head, scope)))
    # What tp must divide, in a model without attention.
    heads = sizes.setdefault("heads", sizes.get("scan_heads") or sizes.get("channels", 1))
    sizes.setdefault("kv_heads", heads)
    unique = tuple(dict.fromkeys(blocks))
    encoders = tuple(map(_encoder, spec.encoders))
    return Model(spec, unique, tuple(map(unique.index, blocks[1:-1])), sizes, encoders=encoders)


def _encoder(part: Encoder) -> Model:
    """The weights that its description does not state, such as biases and position tables, join its embedding."""
    stated = _encoder_with(part, other_weights=1).parameters() - 1
    return _encoder_with(part, other_weights=max(1, part.parameters - stated))


def _encoder_with(part: Encoder, other_weights: int) -> Model:
    """A model of its own, whose head is the projector. It has no `tiles` to encode until a job gives it some."""
    tower = part.tower or Tower(width=1, embedding=Embedding(), layers=())
    scope = Scope(sizes={"tiles": 0, "seq": 1, "target": 1}).sized(embed=tower.width)
    stream = _stream("seq", scope)
    embedded = _embedding(tower.embedding, "seq", scope) if part.tower else stream
    first = interned(graph_of(with_extras(embedded, (parts.Weights(size=other_weights),), scope)))
    distinct = {layer: interned(_layer(stream, layer, scope)) for layer in dict.fromkeys(tower.layers)}
    merged = nn.norm(_stream("target", scope), weighted_dims=0)
    projector = interned(graph_of(with_extras(merged, part.extras, scope.named("projector"))))
    blocks = (first, *dict.fromkeys(distinct.values()), projector)
    layers = tuple(blocks.index(distinct[layer]) for layer in tower.layers)
    return Model(ModelSpec(towers=(tower,)), blocks, layers, scope.sizes)


def _stream(length: str, scope: Scope) -> Value:
    return nn.stream(length, scope.dims("streams embed" if "streams" in scope.names else "embed"))


def _spread(x: Value, scope: Scope) -> Value:
    return scope.join("streams embed", x) if "streams" in scope.names else x


def _layer(x: Value, layer: Layer, scope: Scope) -> Graph:
    if any(sublayer.dual_stream for sublayer in layer):
        return graph_of(dual_stream(x, layer, scope))
    reused: set[Value] = set()
    for sublayer in layer:
        before, x = x, _sublayer(x, sublayer, scope)
        if sublayer.reused:
            reused |= {*graph_of(x).weights} - {*graph_of(before).weights}
    return rewritten(graph_of(x), {each: replace(each, tied=True) for each in reused}) if reused else graph_of(x)


def _sublayer(x: Value, sublayer: Sublayer, scope: Scope) -> Value:
    read, close = opened(x, sublayer.connection, scope)
    read, gate = modulated(normed(read, sublayer.input_norm), sublayer.modulation, scope)
    result = gate(reduce(add, (_part(read, part, scope) for part in sublayer.parts)))
    return normed(close(scope.drop(normed(result, sublayer.output_norm))), sublayer.sum_norm)


def _part(x: Value, part: parts.Part, scope: Scope) -> Value:
    x = with_extras(normed(x, part.input_norm), part.extras, scope.named("other"))
    return normed(BUILDERS[type(part)](x, part, scope), part.output_norm)


def _embedding(part: Embedding, length: str, scope: Scope) -> Value:
    scope = scope.named("embedding", frozenset({"patches"})).sized(vocab=part.vocab, patch=part.patch)
    scope = scope.sized(token_embed=part.width, positions=part.positions, segments=part.segments)
    tokens = nn.indices("tokens", length)
    if part.patch:
        patches = Value("patches", tokens.dims + scope.dims("patch"), role="data")
        x = scope.linear(patches, "patches", "patch -> embed", precise=True)
    elif part.width:
        x = scope.lookup(tokens, "table", "vocab -> token_embed", tied=part.tied)
        x = scope.linear(x, "in", "token_embed -> embed", precise=True)
    else:
        x = scope.lookup(tokens, "table", "vocab -> embed", tied=part.tied)
    for table in ("positions", "segments"):
        if table in scope.names:
            x = x + scope.lookup(nn.indices(table, length), table, f"{table} -> embed")
    return _spread(scope.drop(normed(with_extras(x, part.extras, scope), part.norm)), scope)


def _head(x: Value, head: Head, scope: Scope) -> Graph:
    biases = frozenset(
        name for name, has_one in (("out", head.bias), ("in", head.activation and head.inner_bias)) if has_one
    )
    scope = scope.named("head", biases).sized(vocab=head.outputs, token_embed=head.width)

    def read(x: Value) -> Value:
        return opened(x, head.connection, scope, writes=False).input

    def features(x: Value) -> Value:
        x, _ = modulated(normed(x, head.norm), head.modulation, scope, count=2)
        x = scope.linear(x, "in", "embed -> token_embed", precise=True) if head.width else x
        x = nn.norm(nn.activation(x, head.activation), bias=head.inner_bias) if head.activation else x
        return nn.first_token(x) if head.pooled else x

    def loss(logits: Value) -> Value:
        return nn.cross_entropy(nn.activation(logits, "tanh") if head.capped else logits)

    x = with_extras(read(x), head.extras, scope)
    last = features(x)
    if not head.outputs:
        return graph_of(last)
    logits = scope.linear(last, "out", f"{last.dims[-1]} -> vocab", precise=True, tied=head.tied)
    total = loss(logits)
    # Multi-token prediction, as in DeepSeek-V3: every depth shares the embedding and the head.
    upcoming = scope.lookup(nn.indices("tokens"), "table", "vocab -> embed", tied=True)
    for layer in head.extra_layers:
        deeper = scope.sized(pair=2 * scope.size("embed"))
        both = deeper.linear(deeper.join("pair", nn.norm(x), nn.norm(upcoming)), "pair", "pair -> embed")
        x = read(_layer(_spread(both, scope), layer, scope).output)
        total = total + loss(nn.again(logits, features(x)))
    return graph_of(total)
