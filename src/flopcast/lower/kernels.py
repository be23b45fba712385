"""The kernels that each kind of op runs, forward and backward."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from flopcast.graph.core import TOKEN_DIMS, Value
from flopcast.job.kernels import CollectiveKind
from flopcast.lower.attention_kernels import attention_kernels, scan_kernels
from flopcast.lower.casts import casts, in_format, input_casts, reads_input_once
from flopcast.lower.eager import eager_extra, eager_kernels
from flopcast.lower.placement import Layout, Shape, Tensor, at_rest, scratch, unsplit
from flopcast.lower.program import (
    WIDENING,
    Cast,
    Collective,
    Extent,
    Kernel,
    Kernels,
    LayoutCopy,
    Loss,
    Matmul,
    Permutation,
    Pointwise,
    Routing,
    Step,
)
from flopcast.lower.shard import Node, module_of
from flopcast.precision.recipe import GemmKind, Recipe

Consumers = Mapping[Value, Sequence[Node]]


def kernels_of(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    once = RULES[node.op.kind](node, layout, consumers)
    trips = node.op.stated.repeats if node.op.stated else 1
    return Kernels(once.forward * trips, once.input_gradient * trips, once.weight_gradient * trips, once.keeps)


def summing(tensor: Tensor) -> Kernel:
    return Pointwise("sum of gradients", "pointwise", (tensor,) * 3, tensor.shape, 1)


def main_kernel(steps: tuple[Step, ...], last: bool = False) -> Kernel | None:
    """The kernel that a collective can overlap: the first or the last that is not a cast or a copy."""
    in_order = reversed(steps) if last else steps
    return next((kernel for kernel in in_order if not isinstance(kernel, Cast | LayoutCopy | Collective)), None)


def _einsum(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    """A linear layer: its three GEMMs, each with the casts before it and SUMMA's collectives beside it."""
    x, ys = node.inputs[0], node.outputs
    matrices = tuple(weight for weight in node.weights if set(x.dims) - set(ys[0].dims) <= set(weight.dims))
    has_bias = len(node.weights) > len(matrices)
    is_autocast = layout.casts_weights and matrices[0].value.dtype == "fp32" and x.value.dtype != "fp32"
    copies = _autocast(matrices) if is_autocast else Kernels(())
    matrices = copies.keeps or matrices
    forward, input_gradient, weight_gradient = _linear_gemms(node, matrices, layout)
    before = _casts_around(node, matrices, layout, consumers)
    after = _after_biased_experts(ys, layout) if has_bias and x.value.is_routed else Kernels(())
    # The forward GEMM adds the bias in its epilogue. The bias's gradient takes a pass over the output's gradient.
    bias_gradient = (Pointwise("bias gradient", "pointwise", ys, ys[0].shape, 1),) if has_bias else ()
    forward_steps = (
        *copies.forward,
        *before.forward,
        *_dequantise(node, matrices, layout),
        forward,
        *_summa_collectives(matrices, layout, forward),
        *after.forward,
    )
    input_steps = (
        *after.input_gradient,
        *before.input_gradient,
        *_dequantise(node, matrices, layout),
        input_gradient,
        *_summa_collectives(matrices, layout, input_gradient),
    )
    weight_steps = (
        *before.weight_gradient,
        weight_gradient,
        *bias_gradient,
        *_summa_collectives(matrices, layout, weight_gradient, sums=True),
        *copies.weight_gradient,
    )
    return Kernels(forward_steps, input_steps, () if matrices[0].value.frozen else weight_steps, copies.keeps)


def _linear_gemms(node: Node, ws: tuple[Tensor, ...], layout: Layout) -> tuple[Matmul, Matmul, Matmul]:
    """Y = X W, dX = dY W^T and dW = dY^T X. Merged projections have several `ws` and `ys`, side by side."""
    x, ys, recipe = node.inputs[0], node.outputs, node.recipe(layout)
    output_dims, weight_dims = ys[0].dims, ws[0].dims
    batch = tuple(dim for dim in x.shape if dim[0] in output_dims and dim[0] in weight_dims)
    tokens = (tuple(dim for dim in x.shape if dim[0] not in weight_dims),)
    inner = (tuple(dim for dim in x.shape if dim[0] not in output_dims),)
    outer = tuple(tuple(dim for dim in y.shape if dim[0] not in x.dims) for y in ys)
    row_lengths = () if "window" in x.dims else (inner, outer)  # cuDNN pads a convolution's channels

    def gemm(suffix: str, recipe: Recipe | None, operands: tuple[tuple[Tensor, ...], ...], *mkn: Extent) -> Matmul:
        if recipe:
            formats = (recipe.weight if each[0].value.role == "weight" else recipe.activation for each in operands[:2])
            operands = (*map(in_format, operands, formats), operands[2])
        name, (m, k, n) = node.op.name + suffix, mkn
        return Matmul(
            name, "matmul", sum(operands, ()), operands, m, k, n, batch, recipe, x.value.is_routed, row_lengths
        )

    gradient_recipe = recipe if recipe and recipe.low_weight_gradient else None
    return (
        gemm("", recipe, ((x,), ws, ys), tokens, inner, outer),
        gemm(", input gradient", recipe, (ys, ws, (x,)), tokens, outer, inner),
        gemm(", weight gradient", gradient_recipe, (ys, (x,), ws), outer, tokens, inner),
    )


def _after_biased_experts(outputs: tuple[Tensor, ...], layout: Layout) -> Kernels:
    module = "expert_clamp" if outputs[0].value.has("expert_ffn") else "expert_bias"
    return eager_extra(layout, module, "pointwise", *outputs)


def _autocast(weights: tuple[Tensor, ...]) -> Kernels:
    """The 16-bit copies of fp32 weights, which the backward pass keeps."""
    copies = tuple(replace(weight, value=replace(weight.value, dtype="half", tied=False)) for weight in weights)
    there, back = (
        Pointwise(name, "casts", weights + copies, weights[0].shape, 1)
        for name in ("cast of the weight", "cast of the weight, gradient")
    )
    return Kernels((there,), (), (back,), copies)


def _activation_gemm(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    """A traced GEMM of two activations, or a convolution. No precision recipe covers it."""
    assert node.op.stated
    (left, right, *_), (result,), name = node.inputs, node.outputs, node.op.name
    batch, m, k, n = map(unsplit, node.op.stated.extents)

    def gemm(what: str, operands: tuple[Tensor, ...], *mkn: Shape) -> tuple[Step, ...]:
        rows, inner, outer = ((shape,) for shape in mkn)
        kernel = Matmul(name + what, "matmul", operands, tuple((each,) for each in operands), rows, inner, outer, batch)
        return () if operands[2].value.role == "data" else (kernel,)

    of_left = gemm(", input gradient", (result, right, left), m, n, k)
    of_right = gemm(", weight gradient", (result, left, right), n, m, k)
    gradients = (of_left, of_right) if right.value.role == "weight" else (of_left + of_right, ())
    return Kernels(gemm("", (left, right, result), m, k, n), *gradients)


def _dequantise(node: Node, weights: tuple[Tensor, ...], layout: Layout) -> tuple[Step, ...]:
    if node.op.precise or layout.frozen_format is None:
        return ()
    moves = (*in_format(weights, layout.frozen_format), *weights)
    return (Pointwise(WIDENING, "casts", moves, weights[0].shape, layout.dequantise_flops),)


def _summa_collectives(
    weights: tuple[Tensor, ...], layout: Layout, beside: Kernel, *, sums: bool = False
) -> tuple[Step, ...]:
    """SUMMA fetches a weight's rows from the ranks that hold them, and sends their gradients back."""
    if not layout.is_summa:
        return ()
    kind: CollectiveKind = "reduce_scatter" if sums else "all_gather"
    return tuple(Collective(kind, "cp", weight, "panels", beside) for weight in weights)


def _casts_around(node: Node, weights: tuple[Tensor, ...], layout: Layout, consumers: Consumers) -> Kernels:
    if (recipe := node.recipe(layout)) is None:
        return Kernels(())
    x, ys = node.inputs[:1], node.outputs
    if layout.gathers_quantised:  # each rank casts only its own shard
        x, ys = (tuple(at_rest(tensor.value, layout) for tensor in tensors) for tensors in (x, ys))
    made_by, read_by = x[0].value.op, [consumer.op for y in ys for consumer in consumers.get(y.value, ())]
    hosts_cast = {"pointwise": layout.fuses_casts, "dispatch": layout.casts_in_dispatch}
    fuses_input = made_by is not None and hosts_cast.get(made_by.kind, False)
    fuses_gradient = layout.fuses_casts and {op.kind for op in read_by} == {"pointwise"}
    both_ways = recipe.activation_casts.forward + recipe.activation_casts.backward
    if weights[0].value.frozen and layout.frozen_as_recipe:  # no gradient of the weight needs a transposed copy
        return Kernels(
            casts("input", recipe.inference_casts, x, recipe, fused=fuses_input),
            casts("output gradient", recipe.inference_casts, ys, recipe, fused=fuses_gradient),
        )
    return Kernels(
        casts("input", input_casts(layout, recipe), x, recipe, fused=fuses_input)
        + casts("weight", recipe.weight_casts.forward if layout.training else (), weights, recipe),
        casts("output gradient", both_ways, ys, recipe, fused=fuses_gradient)
        + casts("weight", recipe.weight_casts.backward, weights, recipe),
        casts("input", recipe.activation_casts.backward, x, recipe),
    )


def _pointwise(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    (output,) = node.outputs
    name, flops = node.op.name, node.op.flops_per_element
    if eager := dict(layout.eager_modules).get(module := module_of(node.op)):
        trains_weight = any(not weight.value.frozen for weight in node.weights)
        x, autocast = node.inputs[0], layout.casts_weights
        return eager_kernels(module, eager, "pointwise", x, output, trains_weight=trains_weight, autocast=autocast)
    masks = tuple(tensor for tensor in node.saves if tensor.value.dtype == "mask")
    # A stack that fuses casts makes this kernel cast its output, or its gradient, for the GEMM that reads it.
    recipes = [consumer.recipe(layout) for consumer in consumers.get(output.value, ())]
    next_recipe = recipes[0] if layout.fuses_casts and recipes and all(recipes) else None
    follows_gemm = any(tensor.value.op and tensor.value.op.kind == "einsum" for tensor in node.inputs)
    gradient_cast = _cast_for(layout.recipe) if layout.fuses_casts and follows_gemm else None

    written = () if next_recipe and reads_input_once(layout, next_recipe) else (output,)
    moves = (*node.inputs, *written, *masks)
    forward = Pointwise(name, "pointwise", moves, output.shape, flops, _cast_for(next_recipe))
    gradients = tuple(each for each in node.inputs if each.value not in node.passes_on and not each.value.frozen)
    moves = (output, *node.saves, *gradients)
    backward = Pointwise(f"{name}, gradient", "pointwise", moves, output.shape, 2 * flops, gradient_cast)

    # A norm over a split dimension all-reduces each token's statistics.
    tokens = tuple(dim for dim in output.shape if dim[0] in TOKEN_DIMS)
    split = output.shape[-1][1] if node.op.reduces else ()
    statistics = tuple(Collective("all_reduce", axis, scratch("statistics", tokens, "fp32")) for axis in split)
    keeps_fp32_copy = module == "rms_norm" and layout.unfused_rms_norm
    keeps = (Tensor(replace(output.value, dtype="fp32"), output.shape),) if keeps_fp32_copy else ()
    return Kernels((forward, *statistics), (backward, *statistics) if gradients else (), keeps=keeps)


def _cast_for(recipe: Recipe | None) -> GemmKind | None:
    return recipe.gemm if recipe and recipe.activation else None


def _lookup(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    (rows,), (table,) = node.outputs, node.weights
    forward = Pointwise(node.op.name, "pointwise", (rows, rows), rows.shape, 0)
    backward = Pointwise(f"{node.op.name}, gradient", "pointwise", (rows, rows, table), rows.shape, 1)
    return Kernels(
        (forward, *_summa_collectives((table,), layout, forward)),
        () if table.value.frozen else (backward, *_summa_collectives((table,), layout, backward, sums=True)),
    )


def _loss(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    (logits,) = node.inputs
    return Kernels((Loss("loss", "loss", (), logits),), (Loss("loss, gradient", "loss", (), logits),))


def _regroup(node: Node, layout: Layout, consumers: Consumers) -> Kernels:
    name, moves = node.op.name, (node.inputs[0], *node.outputs)
    choices = tuple(Routing("routing", "routing", (), scores) for scores in node.inputs[1:])
    keeps = node.inputs if node.op.kind == "combine" and layout.keeps_expert_outputs else ()
    if layout.one_hot_dispatch:
        gemms = _one_hot_gemms(node)
        return Kernels(choices + gemms.forward, gemms.input_gradient + choices, keeps=keeps + gemms.keeps)
    unsort = eager_extra(layout, "unsort", "routing", *keeps)
    return Kernels(
        (*choices, *unsort.forward, Permutation(name, "routing", moves)),
        (Permutation(f"{name}, gradient", "routing", moves), *unsort.input_gradient, *choices),
        keeps=keeps + unsort.keeps,
    )


def _one_hot_gemms(node: Node) -> Kernels:
    """GShard's dispatch and combine (Lepikhin et al. 2020), with a mask of tokens by slots for each sequence.

    Each costs 2 * seq * slots * hidden FLOPs, so it grows with the square of the sequence's length.
    """
    name, is_dispatch, (source, *_), (result,) = node.op.name, node.op.kind == "dispatch", node.inputs, node.outputs
    tokens, routed = (source, result) if is_dispatch else (result, source)
    seq, slots, hidden = tokens.shape[1:-1], routed.shape[:-1], routed.shape[-1:]
    mask = scratch(f"mask of the {name}", slots + seq)

    def gemm(what: str, operands: tuple[Tensor, ...], m: Shape, k: Shape, n: Shape) -> Kernel:
        return Matmul(name + what, "routing", operands, tuple((each,) for each in operands), (m,), (k,), (n,))

    # The slots are those of the whole micro-batch, so one GEMM stands for those of all its sequences.
    to_slots = (mask, tokens, routed), slots, seq, hidden
    to_tokens = (mask, routed, tokens), seq, slots, hidden
    if is_dispatch:
        return Kernels((gemm("", *to_slots),), (gemm(", gradient", *to_tokens),), keeps=(mask,))
    of_mask = gemm(", gradient of the router's weights", (routed, tokens, mask), slots, hidden, seq)
    return Kernels((gemm("", *to_tokens),), (gemm(", gradient", *to_slots), of_mask), keeps=(mask,))


RULES: dict[str, Callable[[Node, Layout, Consumers], Kernels]] = {
    "einsum": _einsum,
    "gemm": _activation_gemm,
    "pointwise": _pointwise,
    "lookup": _lookup,
    "loss": _loss,
    "attend": lambda node, layout, consumers: attention_kernels(node, layout),
    "scan": lambda node, layout, consumers: scan_kernels(node),
    "dispatch": _regroup,
    "combine": _regroup,
}
