"""The parts that mix tokens through a state of fixed size."""

from flopcast.graph import builders as nn
from flopcast.graph.core import Value
from flopcast.models.layers.scope import Scope, normed
from flopcast.models.parts import DeltaNet, LinearAttention, Mamba1, Mamba2, ShortConvolution

DELTA_CHUNK = 64  # tokens, as in flash-linear-attention

# The GEMMs of one chunk, each as its batch, inner and outer dimension.
# Dao and Gu 2024, section 6: scores, their mixing, the chunk's state, and the state's part of the result.
_MAMBA = ("scan_groups state chunk", "scan_heads chunk scan_dim", *["scan_heads state scan_dim"] * 2)
# Yang et al. 2024: the delta rule also finds what each key overwrites, within the chunk and in the state.
_DELTA = (*["scan_heads state chunk"] * 3, *["scan_heads chunk scan_dim"] * 2, *["scan_heads state scan_dim"] * 3)
_QKV = ("scan_groups state", "scan_groups state", "scan_heads scan_dim")


def mamba2(x: Value, part: Mamba2, scope: Scope) -> Value:
    scope = scope.named("recurrence", part.biases).sized(scan_heads=part.heads, scan_dim=part.head_dim)
    scope = scope.sized(scan_groups=part.groups, state=part.state, taps=part.taps, chunk=part.chunk)
    step = nn.activation(scope.linear(x, "in", "embed -> scan_heads"), "softplus", weights=("bias", "decay", "skip"))
    mixed = _chunked("mamba", (*_convolved(x, scope), step), _MAMBA, scope)
    gate = nn.activation(scope.linear(x, "in", "embed -> scan_heads scan_dim"), "silu")
    return scope.linear(normed(mixed * gate, part.norm), "out", "scan_heads scan_dim -> embed")


def delta_net(x: Value, part: DeltaNet, scope: Scope) -> Value:
    scope = scope.named("recurrence", part.biases).sized(scan_heads=part.heads, scan_dim=part.head_dim)
    scope = scope.sized(scan_groups=part.key_heads, state=part.key_dim, taps=part.taps, chunk=DELTA_CHUNK)
    q, k, v = _convolved(x, scope)
    decaying = "scan_heads state" if part.channel_decay else "scan_heads"
    decay = _through_rank(x, "decay", part.decay_rank, decaying, scope)
    weights = scope.weight("bias", decaying), scope.weight("decay", "scan_heads")
    decay = scope.pointwise("softplus", decaying, decay, *weights, flops=8)
    strength = nn.activation(scope.linear(x, "strength", "embed -> scan_heads"), "sigmoid")
    q, k = nn.norm(q, weighted_dims=0), nn.norm(k, weighted_dims=0)
    mixed = nn.norm(_chunked("delta rule", (q, k, v, decay, strength), _DELTA, scope))
    gate = nn.activation(_through_rank(x, "gate", part.gate_rank, "scan_heads scan_dim", scope), "silu")
    return scope.linear(mixed * gate, "out", "scan_heads scan_dim -> embed")


def linear_attention(x: Value, part: LinearAttention, scope: Scope) -> Value:
    scope = scope.named("recurrence", part.biases).sized(scan_heads=part.heads, scan_dim=part.head_dim)
    scope = scope.sized(scan_groups=part.heads, state=part.key_dim or part.head_dim, chunk=part.chunk)
    qkv = tuple(nn.activation(scope.linear(x, "in", f"embed -> {dims}"), "silu") for dims in _QKV)
    mixed = nn.norm(_chunked("linear attention", qkv, _MAMBA, scope), weighted_dims=2)
    gate = nn.activation(scope.linear(x, "gate", "embed -> scan_heads scan_dim"), "sigmoid")
    return scope.linear(mixed * gate, "out", "scan_heads scan_dim -> embed")


def mamba1(x: Value, part: Mamba1, scope: Scope) -> Value:
    """Every element of the state decays at its own rate, so the scan cannot be put as GEMMs."""
    scope = scope.named("recurrence", part.biases | {"step"}).sized(channels=part.channels, state=part.state, one=1)
    scope = scope.sized(step_rank=part.step_rank, selection=part.step_rank + 2 * part.state, taps=part.taps)
    values = nn.activation(scope.convolve(scope.linear(x, "in", "embed -> channels")), "silu")
    selection = normed(scope.linear(values, "select", "channels -> selection"), part.norm)
    step = scope.linear(scope.join("step_rank", selection), "step", "step_rank -> channels")
    weights = scope.weight("decay", "channels state"), scope.weight("skip", "channels")
    inputs = values, step, scope.join("one selection", selection), *weights
    mixed = nn.scan("selective scan", inputs, like=values, state=scope.dims("channels state"))
    gate = nn.activation(scope.linear(x, "in", "embed -> channels"), "silu")
    return scope.linear(mixed * gate, "out", "channels -> embed")


def short_convolution(x: Value, part: ShortConvolution, scope: Scope) -> Value:
    scope = scope.named("recurrence", part.biases).sized(channels=part.channels, taps=part.taps)
    before, after, values = (scope.linear(x, "in", "embed -> channels") for _ in range(3))
    return scope.linear(after * scope.convolve(before * values), "out", "channels -> embed")


def _convolved(x: Value, scope: Scope) -> list[Value]:
    """The queries, keys and values of a recurrence."""
    return [nn.activation(scope.convolve(scope.linear(x, "in", f"embed -> {dims}")), "silu") for dims in _QKV]


def _chunked(name: str, inputs: tuple[Value, ...], gemms: tuple[str, ...], scope: Scope) -> Value:
    state = scope.dims("scan_heads scan_dim state")
    return nn.scan(name, inputs, like=inputs[2], state=state, gemms=tuple(map(scope.dims, gemms)))


def _through_rank(x: Value, name: str, rank: int, made: str, scope: Scope) -> Value:
    if rank:
        x = scope.sized(rank=rank).linear(x, f"{name}_down", "embed -> rank")
    return scope.linear(x, name, f"{x.dims[-1]} -> {made}")
