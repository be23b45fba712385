"""The kernels that each kind of op runs, forward and backward."""

from collections.abc import Callable

from msgspec import Struct

from flopcast.graph.core import Dtype, Value
from flopcast.lower.placement import Layout, Shape, Tensor
from flopcast.lower.program import FlashAttention, Kernel, Loss, Matmul, Pointwise
from flopcast.lower.shard import Node


class Kernels(Struct, frozen=True):
    forward: tuple[Kernel, ...]
    input_gradient: tuple[Kernel, ...] = ()
    weight_gradient: tuple[Kernel, ...] = ()  # only where the input's gradient does not wait for it
    keeps: tuple[Tensor, ...] = ()  # beyond what the op itself saves


def kernels_of(node: Node, layout: Layout) -> Kernels:
    return RULES[node.op.kind](node, layout)


def summing(tensor: Tensor) -> Kernel:
    return Pointwise("sum of gradients", "pointwise", (tensor,) * 3, tensor.shape, 1)


def _einsum(node: Node, layout: Layout) -> Kernels:
    x, name, moves = node.inputs[0], node.op.name, node.inputs + node.outputs
    kept = node.outputs[0].value.dims
    tokens = (tuple(each for each in x.shape if each[0] in kept),)
    inner = (tuple(each for each in x.shape if each[0] not in kept),)
    outer = tuple(tuple(each for each in y.shape if each[0] not in x.value.dims) for y in node.outputs)
    weight_gradient: list[Kernel] = [Matmul(f"{name}, weight gradient", "matmul", moves, outer, tokens, inner)]
    if len(node.weights) > len(node.outputs):
        # Going forward a bias rides on the product. Its gradient is a pass over the output's.
        weight_gradient.append(Pointwise("bias gradient", "pointwise", node.outputs, node.outputs[0].shape, 1))
    return Kernels(
        (Matmul(name, "matmul", moves, tokens, inner, outer),),
        (Matmul(f"{name}, input gradient", "matmul", moves, tokens, outer, inner),),
        tuple(weight_gradient),
    )


def _pointwise(node: Node, layout: Layout) -> Kernels:
    (output,) = node.outputs
    name, flops = node.op.name, node.op.flops_per_element
    masks = tuple(each for each in node.saves if each.value.dtype == "mask")
    forward = (Pointwise(name, "pointwise", (*node.inputs, output, *masks), output.shape, flops),)
    gradients = tuple(each for each in node.inputs if each.value not in node.passes_on)
    moves = (output, *node.saves, *gradients)
    backward = (Pointwise(f"{name}, gradient", "pointwise", moves, output.shape, 2 * flops),)
    return Kernels(forward, backward if gradients else ())


def _lookup(node: Node, layout: Layout) -> Kernels:
    (rows,), (table,) = node.outputs, node.weights
    return Kernels(
        (Pointwise(node.op.name, "pointwise", (rows, rows), rows.shape, 0),),
        (Pointwise(f"{node.op.name}, gradient", "pointwise", (rows, rows, table), rows.shape, 1),),
    )


def _loss(node: Node, layout: Layout) -> Kernels:
    (logits,) = node.inputs
    return Kernels((Loss("loss", "loss", (), logits),), (Loss("loss, gradient", "loss", (), logits),))


def _attend(node: Node, layout: Layout) -> Kernels:
    return _flash_attention(node, layout) if layout.attention == "flash" else _unfused_attention(node)


def _flash_attention(node: Node, layout: Layout) -> Kernels:
    (query, _, value), (output,) = node.inputs, node.outputs
    operands = (*node.inputs, output)
    ring = dict(query.shape)["seq"] if layout.cp_style == "ring" else ()
    log_sums = _scratch("log-sum-exp", query.shape[:-1], "fp32")
    return Kernels(
        (FlashAttention("attention", "attention", operands, query, value, node.op.mask, False, ring),),
        (FlashAttention("attention, gradient", "attention", operands * 2, query, value, node.op.mask, True, ring),),
        keeps=(output, log_sums),
    )


def _unfused_attention(node: Node) -> Kernels:
    """The scores go through memory, and the mask saves nothing."""
    (query, key, value), (output,) = node.inputs, node.outputs
    batch, queries, heads, head_dim = query.shape
    keys, value_dim = key.shape[1], value.shape[-1]
    shape = (batch, heads, queries, keys)
    scores, dropped, mask = _scratch("scores", shape), _scratch("dropped", shape), _scratch("mask", shape, "mask")

    def product(name: str, other: tuple[Tensor, Tensor], *mkn: tuple[str, tuple[str, ...]]) -> Kernel:
        m, k, n = (((each,),) for each in mkn)
        return Matmul(name, "attention", (scores, *other), m, k, n, (batch, heads))

    dropout = [Pointwise("dropout", "attention", (scores, dropped, mask), shape, 2)] if node.op.dropout else []
    forward = (
        product("scores", (query, key), queries, head_dim, keys),
        Pointwise("softmax", "attention", (scores,) * 2, shape, 8),
        *dropout,
        product("mixing", (value, output), queries, keys, value_dim),
    )
    backward = (
        product("mixing, value gradient", (output, value), keys, queries, value_dim),
        product("mixing, score gradient", (output, value), queries, value_dim, keys),
        *dropout,
        Pointwise("softmax, gradient", "attention", (scores,) * 3, shape, 5),
        product("scores, query gradient", (key, query), queries, keys, head_dim),
        product("scores, key gradient", (query, key), keys, queries, head_dim),
    )
    return Kernels(forward, backward, keeps=(scores, dropped, mask) if dropout else (scores,))


def _scratch(name: str, shape: Shape, dtype: Dtype = "half") -> Tensor:
    return Tensor(Value(name, tuple(dim for dim, _ in shape), dtype), shape)


RULES: dict[str, Callable[[Node, Layout], Kernels]] = {
    "einsum": _einsum,
    "pointwise": _pointwise,
    "lookup": _lookup,
    "loss": _loss,
    "attend": _attend,
}
