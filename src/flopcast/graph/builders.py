"""The words that models are written in. Each builder states what its op saves for the backward pass.

FLOPs per element are rough counts. They matter only on a chip with very slow vector units.
"""

from msgspec.structs import replace

from flopcast.graph.core import Dims, Mask, Op, Value


def stream(length: str = "seq", features: Dims = ("embed",)) -> Value:
    """The residual stream, as it enters a block."""
    return Value("stream", ("batch", length, *features))


def indices(name: str, length: str = "seq") -> Value:
    """One integer per token. Every GPU that needs them loads its own."""
    return Value(name, ("batch", length), "index", "data")


def weight(name: str, dims: Dims, tied: bool = False, group: str = "") -> Value:
    return Value(name, dims, role="weight", tied=tied, group=group)


def borrowed(name: str, dims: Dims) -> Value:
    """A result of an earlier block, which keeps it for all its readers."""
    return Value(name, dims, tied=True)


def linear(
    x: Value, spec: str, *, bias: bool = False, tied: bool = False, precise: bool = False, group: str = ""
) -> Value:
    """`spec` names the dimensions that go in and come out, as in "embed -> heads head_dim".

    An input with an `expert` dimension gets weights for each expert, and so does a dimension on both sides.
    """
    summed, made = _sides(spec)
    experts = tuple(dim for dim in x.dims if dim == "expert")
    matrix = weight(spec, tuple(dict.fromkeys(experts + summed + made)), tied, group)
    weights = [matrix, *([weight(f"{spec} bias", experts + made)] if bias else [])]
    kept = tuple(dim for dim in x.dims if dim not in summed)
    return Value(spec, kept + made, op=Op("einsum", spec, (x, *weights), ("inputs",), precise=precise))


def again(result: Value, x: Value) -> Value:
    """The op that made `result`, with the same weights, on another input."""
    assert result.op is not None
    return replace(result, op=replace(result.op, inputs=(x, *result.op.inputs[1:])))


def lookup(ids: Value, spec: str, *, tied: bool = False, group: str = "") -> Value:
    rows, made = _sides(spec)
    return Value(spec, ids.dims + made, op=Op("lookup", spec, (ids, weight(spec, rows + made, tied, group))))


def attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Mask,
    *,
    dropout: bool = False,
    bias: Dims = (),
    cached: tuple[Value, ...] | None = None,
) -> Value:
    """`bias` names the dimensions of a small table that the kernel adds to its scores."""
    inputs = (q, k, v, *([weight("score bias", bias)] if bias else []))
    cached = (k, v) * mask.causal if cached is None else cached
    op = Op("attend", "attention", inputs, ("inputs",), mask=mask, dropout=dropout, cached=cached)
    return Value("attention", q.dims[:-1] + v.dims[-1:], op=op)


def scan(name: str, inputs: tuple[Value, ...], *, like: Value, state: Dims, gemms: tuple[Dims, ...] = ()) -> Value:
    """A linear recurrence. With `gemms` it is computed a chunk of tokens at a time, and else on the vector units."""
    return Value(name, like.dims, op=Op("scan", name, inputs, ("inputs",), gemms=gemms, state=state))


def pointwise(name: str, dims: Dims, *inputs: Value, flops: float = 2, state: Dims = ()) -> Value:
    """Any other pass over its inputs, whose gradient needs them."""
    return Value(name, dims, op=Op("pointwise", name, inputs, ("inputs",), flops, state=state))


def dispatch(x: Value, scores: Value) -> Value:
    """A copy of each token in a slot of each expert that its scores choose."""
    return Value("dispatch", ("expert", "slot", x.dims[-1]), op=Op("dispatch", "dispatch", (x, scores)))


def combine(results: Value, *, like: Value) -> Value:
    """The sum of each token's results. Their weights are applied inside the experts, so that none need be saved."""
    return Value("combine", like.dims, op=Op("combine", "combine", (results,)))


def join(dims: str, *parts: Value) -> Value:
    """The parts' features, copied into these dimensions."""
    return Value("join", parts[0].dims[:2] + tuple(dims.split()), op=Op("pointwise", "join", parts))


def first_token(x: Value) -> Value:
    return Value("first token", x.dims[:1] + x.dims[2:], op=Op("pointwise", "first token", (x,)))


def convolve(x: Value, taps: str, *, bias: bool) -> Value:
    """Each feature alone, over the last few tokens."""
    window = (*x.dims[2:], taps)
    weights = [weight("taps", window), *([weight("taps bias", x.dims[2:])] if bias else [])]
    return Value("convolution", x.dims, op=Op("pointwise", "convolution", (x, *weights), ("inputs",), 8, state=window))


def norm(x: Value, *, bias: bool = False, weighted_dims: int = 1) -> Value:
    """RMS or layer normalisation, with weights over the last few dimensions."""
    weights = [weight(name, x.dims[-weighted_dims:]) for name in ("norm", "norm bias")[: bool(weighted_dims) + bias]]
    return Value("norm", x.dims, op=Op("pointwise", "norm", (x, *weights), ("inputs",), 8, reduces=True))


def activation(x: Value, name: str, weights: tuple[str, ...] = ()) -> Value:
    inputs = (x, *(weight(each, x.dims[-1:]) for each in weights))
    # These recover their slope from their result.
    op = Op("pointwise", name, inputs, ("output",) if name in ("relu", "tanh", "sigmoid") else ("inputs",), 8)
    return Value(name, x.dims, op=op)


def rope(x: Value) -> Value:
    return Value("rope", x.dims, op=Op("pointwise", "rope", (x,), (), 3))


def dropout(x: Value) -> Value:
    return Value("dropout", x.dims, op=Op("pointwise", "dropout", (x,), ("mask",), 2))


def cross_entropy(logits: Value) -> Value:
    """What the loss keeps of the logits differs by stack, so the stack's profile states it."""
    return Value("loss", logits.dims[:-1], "fp32", op=Op("loss", "cross entropy", (logits,)))


def _sides(spec: str) -> tuple[Dims, Dims]:
    before, after = spec.split("->")
    return tuple(before.split()), tuple(after.split())
