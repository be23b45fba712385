"""The kernels that each kind of op runs, forward and backward."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from flopcast.graph.core import Dtype, Value
from flopcast.lower.casts import casts, in_format, input_casts, reads_input_once
from flopcast.lower.placement import Layout, Shape, Tensor, at_rest
from flopcast.lower.program import Cast, Extent, FlashAttention, Kernel, Loss, Matmul, Pointwise
from flopcast.lower.shard import Node

Consumers = Mapping[Value, Sequence[Node]]


class Kernels(Struct, frozen=True):
    forward: tuple[Kernel, ...]
    input_gradient: tuple[Kernel, ...] = ()
    weight_gradient: tuple[Kernel, ...] = ()  # only where the input's gradient does not wait for it
    keeps: tuple[Tensor, ...] = ()  # beyond what the op itself saves


def kernels_of(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    return RULES[node.op.kind](node, layout, consumers)


def summing(tensor: Tensor) -> Kernel:
    return Pointwise("sum of gradients", "pointwise", (tensor,) * 3, tensor.shape, 1)


def main_kernel(kernels: tuple[Kernel, ...], last: bool = False) -> Kernel | None:
    """The one that a collective can run beside: the first or the last that is not a cast."""
    return next((each for each in kernels[:: -1 if last else 1] if not isinstance(each, Cast)), None)


def _einsum(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    x, ys, name, recipe = node.inputs[0], node.outputs, node.op.name, layout.recipe
    ws = tuple(each for each in node.weights if set(each.value.dims) & set(x.value.dims))
    kept, per_weight = ys[0].value.dims, ws[0].value.dims
    batch = tuple(each for each in x.shape if each[0] in kept and each[0] in per_weight)
    tokens = (tuple(each for each in x.shape if each[0] not in per_weight),)
    inner = (tuple(each for each in x.shape if each[0] not in kept),)
    outer = tuple(tuple(each for each in y.shape if each[0] not in x.value.dims) for y in ys)

    def product(what: str, operands: tuple[tuple[Tensor, ...], ...], *mkn: Extent, low: bool = True) -> Kernel:
        used = recipe if low else None
        if used:
            forms = (used.weight if each[0].value.role == "weight" else used.activation for each in operands[:2])
            operands = (*map(in_format, operands, forms), operands[2])
        m, k, n = mkn
        return Matmul(name + what, "matmul", sum(operands, ()), operands, m, k, n, batch, used, bool(batch))

    low_gradient = bool(recipe and recipe.low_weight_gradient)
    forward = (product("", ((x,), ws, ys), tokens, inner, outer),)
    input_gradient = (product(", input gradient", (ys, ws, (x,)), tokens, outer, inner),)
    weight_gradient = (product(", weight gradient", (ys, (x,), ws), outer, tokens, inner, low=low_gradient),)
    # Going forward a bias rides on the product. Its gradient is a pass over the output's.
    bias = (Pointwise("bias gradient", "pointwise", ys, ys[0].shape, 1),) if len(node.weights) > len(ws) else ()
    before = _casts_around(node, ws, layout, consumers)
    return Kernels(
        before.forward + forward,
        before.input_gradient + input_gradient,
        before.weight_gradient + weight_gradient + bias,
    )


def _casts_around(node: Node, weights: tuple[Tensor, ...], layout: Layout, consumers: Consumers) -> Kernels:
    if (recipe := layout.recipe) is None:
        return Kernels(())
    x, ys = node.inputs[:1], node.outputs
    if layout.gathers_low:  # each rank casts only its own shard
        x, ys = (tuple(at_rest(each.value, layout) for each in tensors) for tensors in (x, ys))
    made_by, read_by = x[0].value.op, [consumer.op for y in ys for consumer in consumers.get(y.value, ())]
    fuses_input = layout.fuses_casts and made_by is not None and made_by.kind == "pointwise"
    fuses_gradient = layout.fuses_casts and {op.kind for op in read_by} == {"pointwise"}
    both_ways = recipe.activation_casts.forward + recipe.activation_casts.backward
    return Kernels(
        casts("input", input_casts(layout, recipe), x, recipe, fused=fuses_input)
        + casts("weight", recipe.weight_casts.forward * layout.training, weights, recipe),
        casts("output gradient", both_ways, ys, recipe, fused=fuses_gradient)
        + casts("weight", recipe.weight_casts.backward, weights, recipe),
        casts("input", recipe.activation_casts.backward, x, recipe),
    )


def _pointwise(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    (output,) = node.outputs
    name, flops = node.op.name, node.op.flops_per_element
    masks = tuple(each for each in node.saves if each.value.dtype == "mask")
    feeds_cast = layout.fuses_casts and {each.op.kind for each in consumers.get(output.value, ())} == {"einsum"}
    gemm = layout.recipe.gemm if layout.recipe and layout.recipe.activation and layout.fuses_casts else None
    follows_product = any(each.value.op and each.value.op.kind == "einsum" for each in node.inputs)
    written = () if feeds_cast and layout.recipe and reads_input_once(layout, layout.recipe) else (output,)
    forward = (
        Pointwise(
            name, "pointwise", (*node.inputs, *written, *masks), output.shape, flops, gemm if feeds_cast else None
        ),
    )
    gradients = tuple(each for each in node.inputs if each.value not in node.passes_on)
    moves = (output, *node.saves, *gradients)
    backward = (
        Pointwise(f"{name}, gradient", "pointwise", moves, output.shape, 2 * flops, gemm if follows_product else None),
    )
    return Kernels(forward, backward if gradients else ())


def _lookup(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    (rows,), (table,) = node.outputs, node.weights
    return Kernels(
        (Pointwise(node.op.name, "pointwise", (rows, rows), rows.shape, 0),),
        (Pointwise(f"{node.op.name}, gradient", "pointwise", (rows, rows, table), rows.shape, 1),),
    )


def _loss(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    (logits,) = node.inputs
    return Kernels((Loss("loss", "loss", (), logits),), (Loss("loss, gradient", "loss", (), logits),))


def _attend(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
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

    def product(name: str, operands: tuple[Tensor, Tensor, Tensor], *mkn: tuple[str, tuple[str, ...]]) -> Kernel:
        m, k, n = (((each,),) for each in mkn)
        return Matmul(name, "attention", operands, tuple((each,) for each in operands), m, k, n, (batch, heads))

    dropout = [Pointwise("dropout", "attention", (scores, dropped, mask), shape, 2)] if node.op.dropout else []
    forward = (
        product("scores", (query, key, scores), queries, head_dim, keys),
        Pointwise("softmax", "attention", (scores,) * 2, shape, 8),
        *dropout,
        product("mixing", (scores, value, output), queries, keys, value_dim),
    )
    backward = (
        product("mixing, value gradient", (scores, output, value), keys, queries, value_dim),
        product("mixing, score gradient", (output, value, scores), queries, value_dim, keys),
        *dropout,
        Pointwise("softmax, gradient", "attention", (scores,) * 3, shape, 5),
        product("scores, query gradient", (scores, key, query), queries, keys, head_dim),
        product("scores, key gradient", (scores, query, key), keys, queries, head_dim),
    )
    return Kernels(forward, backward, keeps=(scores, dropped, mask) if dropout else (scores,))


def _scratch(name: str, shape: Shape, dtype: Dtype = "half") -> Tensor:
    return Tensor(Value(name, tuple(dim for dim, _ in shape), dtype), shape)


RULES: dict[str, Callable[[Node, Layout, Consumers], Kernels]] = {
    "einsum": _einsum,
    "pointwise": _pointwise,
    "lookup": _lookup,
    "loss": _loss,
    "attend": _attend,
}
