"""The kernels that mix tokens: attention, fused or not, and chunked scans."""

from functools import partial

from flopcast.graph.core import TOKEN_DIMS
from flopcast.job.kernels import CollectiveKind
from flopcast.lower.casts import in_format
from flopcast.lower.eager import eager_extra, eager_kernels
from flopcast.lower.placement import Layout, Shape, Tensor, scratch, unsplit
from flopcast.lower.program import (
    SOFTMAX,
    Collective,
    DecodeAttention,
    Extent,
    FlashAttention,
    Kernel,
    Kernels,
    LayoutCopy,
    Matmul,
    Pointwise,
    Step,
)
from flopcast.lower.shard import Node
from flopcast.precision.recipe import Format

Dim = tuple[str, tuple[str, ...]]
SCAN_FLOPS = 16  # for each token and element of the state: an exponential, the update and the read


def attention_kernels(node: Node, layout: Layout) -> Kernels:
    is_fused = layout.attention == "flash" and layout.tp_style != "summa-attention"
    return _flash_attention(node, layout) if is_fused else _unfused_attention(node, layout)


def _flash_attention(node: Node, layout: Layout) -> Kernels:
    (query, key, value), (output,) = node.activations, node.outputs
    operands = (*node.activations, output)
    ring = query.shape[1][1] if layout.cp_style == "ring" else ()
    log_sums = scratch("log-sum-exp", query.shape[:-1], "fp32")
    forward = FlashAttention("attention", "attention", operands, query, value, node.op.mask, False, ring)
    backward = FlashAttention("attention, gradient", "attention", operands * 2, query, value, node.op.mask, True, ring)
    if layout.fp8_attention:  # each operand and each gradient is read for its largest value, and again to be cast
        there, back = (
            Pointwise(name, "casts", (*operands * 2, *in_format(operands, Format(8))), query.shape, 2)
            for name in ("casts of attention", "casts of attention, gradient")
        )
        return Kernels((there, forward), (backward, back), keeps=(output, log_sums))
    if not layout.copies_for_attention:
        split = eager_extra(layout, "split_qkv", "pointwise", query, key)
        copy = eager_extra(layout, "transpose_after_sdpa", "pointwise", output)
        keeps = (output, log_sums, *split.keeps, *copy.keeps)
        return Kernels((forward, *copy.forward), (backward, *split.input_gradient), keeps=keeps)
    (inputs, result), (input_gradients, result_gradient) = _layout_copies(node, ""), _layout_copies(node, ", gradient")
    return Kernels((*inputs, forward, result), (result_gradient, backward, *input_gradients), keeps=(output, log_sums))


def _layout_copies(node: Node, suffix: str) -> tuple[tuple[Kernel, ...], Kernel]:
    """The copies of attention's inputs, and that of its output, as in nanotron's models/llama.py."""
    (query, key, value), (output,) = node.activations, node.outputs

    def copy(name: str, *tensors: Tensor) -> Kernel:
        return LayoutCopy(name + suffix, "pointwise", tensors * 2, tensors[0].shape, 0)

    inputs = copy("transpose of QKV", query, key, value), copy("stack of KV", key, value), copy("KV layout", key, value)
    return inputs, copy("transpose of attention's output", output)


def _attention_gemm(name: str, operands: tuple[Tensor, Tensor, Tensor], batch: Shape, *mkn: Dim) -> Kernel:
    m, k, n = (((dim,),) for dim in mkn)
    head = tuple(((dim,),) for dim in mkn if dim[0] not in TOKEN_DIMS)
    return Matmul(name, "attention", operands, tuple((each,) for each in operands), m, k, n, batch, row_lengths=head)


def _unfused_attention(node: Node, layout: Layout) -> Kernels:
    """The scores go through memory, and the mask saves nothing.

    Where an axis splits each head, scores are partial sums: each rank gets those of some keys, and shares them again.
    """
    (query, key, value), (output,) = node.activations, node.outputs
    batch, queries, heads, head_dim = query.shape
    keys, value_dim, across = key.shape[1], value.shape[-1], head_dim[1]
    rows, shape = (batch, heads, queries), (batch, heads, queries, (keys[0], keys[1] + across))
    whole = scratch("scores", (*rows, keys))
    scores, dropped, mask = scratch("scores", shape), scratch("dropped", shape), scratch("mask", shape, "mask")

    def gemm(name: str, operands: tuple[Tensor, Tensor, Tensor], *mkn: Dim) -> tuple[Step, ...]:
        kernel = _attention_gemm(name, operands, (batch, heads), *mkn)
        kind: CollectiveKind = "reduce_scatter" if operands[2] is whole else "all_gather"
        return (kernel, *(Collective(kind, axis, whole, "panels", kernel) for axis in across))

    row_sums = [Collective("all_reduce", axis, scratch("row sums", rows)) for axis in across]
    dropout = [Pointwise("dropout", "attention", (scores, dropped, mask), shape, 2)] if node.op.dropout else []
    softmax = Kernels(
        (Pointwise(SOFTMAX, "attention", (scores,) * 2, shape, 8),),
        (Pointwise(f"{SOFTMAX}, gradient", "attention", (scores,) * 3, shape, 5),),
        keeps=(scores,),
    )
    forward_copies: list[Kernel] = []
    backward_copies: list[Kernel] = []
    if eager := next((module for name, module in layout.eager_modules if name.startswith("softmax")), None):
        softmax = eager_kernels("softmax", eager, "attention", scores, scores)
        # torch.matmul copies each operand into the order of heads, and the result is copied back.
        for x in (query, key, value, output):
            for copies in (forward_copies, backward_copies):
                copies.append(LayoutCopy("transpose of heads", "pointwise", (x, x), x.shape, 0))
    forward = (
        *forward_copies,
        *gemm("scores", (query, key, whole), queries, head_dim, keys),
        *softmax.forward,
        *row_sums,
        *dropout,
        *gemm("mixing", (whole, value, output), queries, keys, value_dim),
    )
    backward = (
        *backward_copies,
        *gemm("mixing, value gradient", (whole, output, value), keys, queries, value_dim),
        *gemm("mixing, score gradient", (output, value, whole), queries, value_dim, keys),
        *dropout,
        *softmax.input_gradient,
        *row_sums,
        *gemm("scores, query gradient", (whole, key, query), queries, keys, head_dim),
        *gemm("scores, key gradient", (whole, query, key), keys, queries, head_dim),
    )
    keeps = (*(softmax.keeps[:-1] or softmax.keeps), dropped, mask) if dropout else softmax.keeps
    return Kernels(forward, backward, keeps=keeps)


def decode_kernel(node: Node) -> DecodeAttention | Pointwise:
    """For one new token of each request: attention to the KV cache, or the update of a recurrent state in fp32."""
    if node.op.kind == "scan":
        state = scratch("state", _placed_in(node, "batch", *node.op.state), "fp32")
        return Pointwise("state update", "attention", (state, state), state.shape, 0)
    (query, _, value), cached = node.activations, node.op.cached
    kv_heads: Shape = value.shape[2:3]
    keys: Extent = (query.shape[3:],)
    values: Extent = (value.shape[3:],)
    is_absorbed = bool(cached) and cached[0] is not node.op.inputs[1]
    if is_absorbed:  # MLA's up-projections join the queries, and leave one latent head that every tp rank keeps whole
        kv_heads, keys = (), tuple(unsplit(value.dims[2:]) for value in cached)
        values = keys[:1]
    latent = is_absorbed or len(cached) < 2  # the index of sparse attention has keys and no values
    heads, mask, borrowed = query.shape[2:3], node.op.mask, any(kept.tied for kept in cached)
    length = value.dims[1]
    return DecodeAttention("attention", "attention", (), heads, kv_heads, keys, values, mask, latent, borrowed, length)


def _placed_in(node: Node, *dims: str) -> Shape:
    axes_of = {dim: axes for tensor in node.inputs for dim, axes in tensor.shape}
    return tuple((dim, axes_of.get(dim, ())) for dim in dims)


def scan_kernels(node: Node) -> Kernels:
    """Small GEMMs in each chunk, and a pass that carries the state from one chunk to the next.

    The backward pass computes the states again, and then runs two GEMMs for each forward one.
    """
    dims = partial(_placed_in, node)

    def one_pass() -> list[Kernel]:
        if not node.op.gemms:  # the states stay on chip
            over = dims(*node.inputs[0].dims[:2], *node.op.state)
            return [Pointwise(node.op.name, "attention", (*node.inputs, *node.outputs), over, SCAN_FLOPS)]
        states = scratch("states", dims("batch", "chunks", *node.op.state), "fp32")
        kernels: list[Kernel] = [Pointwise("state passing", "attention", (states,) * 2, states.shape, 2)]
        for each, inner, outer in node.op.gemms:
            batch, (m, k, n) = dims("batch", "chunks", each), dims("chunk", inner, outer)
            left, right, result = (scratch("tile", (*batch, *sides)) for sides in ((m, k), (k, n), (m, n)))
            kernels.append(_attention_gemm(node.op.name, (left, right, result), batch, m, k, n))
        return kernels

    return Kernels(tuple(one_pass()), (*one_pass(), *one_pass(), *one_pass()))
