"""How a sublayer reads the residual stream, or several of them, and writes its result back."""

from collections.abc import Callable
from typing import NamedTuple

from flopcast.graph import builders as nn
from flopcast.graph.core import Value
from flopcast.models.layers.scope import Scope
from flopcast.models.spec import Connection, DepthAttention, HyperConnection

SINKHORN_FLOPS = 80  # for each weight: 20 rounds, each of which normalises the rows and the columns


class Opened(NamedTuple):
    input: Value
    close: Callable[[Value], Value]  # from the sublayer's result to the next stream


def opened(x: Value, connection: Connection | None, scope: Scope, *, writes: bool = True) -> Opened:
    """A head only reads, and has no weights for writing."""
    scope = scope.named("connection")
    match connection:
        case DepthAttention():
            scope = scope.sized(depth=connection.states, queries=connection.queries)
            earlier = nn.borrowed("earlier results", x.dims[:2] + scope.dims("depth embed"))
            queries, flops = scope.weight("queries", "queries embed"), 6 * connection.queries * (connection.states + 1)
            return Opened(scope.pointwise("attention over depth", "embed", x, earlier, queries, flops=flops), x.__add__)
        case HyperConnection() if x.has("streams"):
            return (_by_channel if connection.rank else _by_stream)(x, connection, scope, writes)
    return Opened(scope.join("embed", x) if x.has("streams") else x, x.__add__)


def _by_stream(x: Value, connection: HyperConnection, scope: Scope, writes: bool) -> Opened:
    """mHC (Xie et al. 2025), fused as there: the norm only scales the GEMM's result, and makes no copy."""
    streams = scope.size("streams")
    kinds = [streams]  # the weights that read the streams; then those that write to them, and those that mix them
    if writes:
        kinds += [streams, streams * streams] if connection.mixes else [streams]
    scope = scope.sized(mixing=sum(kinds), scales=len(kinds))
    logits = scope.linear(x, "mix", "streams embed -> mixing", precise=True)
    weights = scope.weight("base", "mixing"), scope.weight("scales", "scales")
    mixing = scope.pointwise("mixing weights", "mixing", logits, *weights, flops=SINKHORN_FLOPS)
    flops = 2 + 2 * streams if connection.mixes else 2
    return Opened(
        scope.pointwise("read of the streams", "embed", x, mixing, flops=2 * streams),
        lambda result: scope.pointwise("write to the streams", "streams embed", x, result, mixing, flops=flops),
    )


def _by_channel(x: Value, connection: HyperConnection, scope: Scope, writes: bool) -> Opened:
    streams = scope.size("streams")
    scope, even = scope.sized(mixing=streams, rank=connection.rank), nn.norm(x, weighted_dims=2)
    narrow = nn.activation(scope.linear(even, "down", "streams embed -> rank", precise=True), "silu")
    gates = scope.linear(narrow, "up", "rank -> streams embed", precise=True)
    shares = scope.linear(even, "mix", "streams embed -> mixing", precise=True)
    return Opened(
        scope.pointwise("read of the streams", "embed", even, gates, flops=10 * streams),
        lambda result: scope.pointwise("write to the streams", "streams embed", x, result, shares),
    )
