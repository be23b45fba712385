"""The words that models are written in. Each builder states what its op saves for the backward pass.

FLOPs per element are rough counts. They matter only on a chip with very slow vector units.
"""

from flopcast.graph.core import Dims, Mask, Op, Value


def stream() -> Value:
    """The residual stream, as it enters a block."""
    return Value("stream", ("batch", "seq", "embed"))


def indices(name: str) -> Value:
    """One integer per token. Every GPU that needs them loads its own."""
    return Value(name, ("batch", "seq"), "index", "data")


def weight(name: str, dims: Dims, tied: bool = False) -> Value:
    return Value(name, dims, role="weight", tied=tied)


def linear(x: Value, spec: str, *, bias: bool = False, tied: bool = False) -> Value:
    """`spec` names the dimensions that go in and come out, as in "embed -> heads head_dim".

    An input with an `expert` dimension gets weights for each expert.
    """
    summed, made = _sides(spec)
    experts = tuple(dim for dim in x.dims if dim == "expert")
    weights = [weight(spec, experts + summed + made, tied), *([weight(f"{spec} bias", made)] if bias else [])]
    kept = tuple(dim for dim in x.dims if dim not in summed)
    return Value(spec, kept + made, op=Op("einsum", spec, (x, *weights), ("inputs",)))


def lookup(ids: Value, spec: str) -> Value:
    rows, made = _sides(spec)
    return Value(spec, ids.dims + made, op=Op("lookup", spec, (ids, weight(spec, rows + made))))


def attend(q: Value, k: Value, v: Value, mask: Mask, *, dropout: bool = False) -> Value:
    op = Op("attend", "attention", (q, k, v), ("inputs",), mask=mask, dropout=dropout)
    return Value("attention", q.dims[:-1] + v.dims[-1:], op=op)


def norm(x: Value, *, bias: bool = False) -> Value:
    """RMS or layer normalisation over the last dimension."""
    weights = [weight("norm", x.dims[-1:]), *([weight("norm bias", x.dims[-1:])] if bias else [])]
    return Value("norm", x.dims, op=Op("pointwise", "norm", (x, *weights), ("inputs",), 8))


def activation(x: Value, name: str) -> Value:
    # These recover their slope from their result.
    op = Op("pointwise", name, (x,), ("output",) if name in ("relu", "tanh", "sigmoid") else ("inputs",), 8)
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
