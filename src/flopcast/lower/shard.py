"""The first pass: give every op's inputs and output a placement."""

from collections.abc import Callable

from msgspec import Struct

from flopcast.graph.core import LENGTH_DIMS, Graph, Op, Value
from flopcast.lower.placement import Axes, Layout, Tensor, at_rest, place, placed, unsplit
from flopcast.precision.recipe import Recipe


class Node(Struct, frozen=True, eq=False):
    """One placed op, or several that run as one kernel."""

    op: Op
    inputs: tuple[Tensor, ...]  # as the op uses them
    outputs: tuple[Tensor, ...]  # as the op leaves them
    saves: tuple[Tensor, ...]
    passes_on: tuple[Value, ...]  # inputs whose gradient is the output's own, at no cost

    @property
    def activations(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor.value.role == "activation"]

    @property
    def weights(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor.value.role == "weight"]

    def recipe(self, layout: Layout) -> Recipe | None:
        if self.op.kind != "einsum":
            return None
        return dict(layout.recipes).get(self.op.inputs[1].group) or (None if self.op.precise else layout.recipe)

    def local_gradient(self, weight: Tensor, layout: Layout) -> Tensor:
        """A weight's gradient, in the shape in which a GPU keeps it. SUMMA splits a matrix's rows as well."""
        gradient = self.gradient_of(weight)
        if self.op.stated:  # the op may see only a part of it
            return Tensor(weight.value, unsplit(weight.value.dims), gradient.partial)
        (rows, axes), *others = gradient.shape
        if layout.is_summa and self.op.kind in ("einsum", "lookup") and rows not in self.outputs[0].value.dims:
            return Tensor(weight.value, ((rows, (*axes, "cp")), *others))
        return gradient

    def gradient_of(self, tensor: Tensor) -> Tensor:
        """Placed like the input, and partial over each axis that splits the op but not the input."""
        if self.op.kind in ("dispatch", "combine"):  # the same GPUs on another mesh: nothing is summed
            return tensor
        split = dict.fromkeys(axis for tensor in (*self.inputs, *self.outputs) for axis in tensor.axes)
        return Tensor(tensor.value, tensor.shape, tuple(axis for axis in split if axis not in tensor.axes))


Placed = tuple[tuple[Tensor, ...], Tensor]  # an op's inputs and its output
Homes = dict[Value, Tensor]  # each value, placed as its op leaves it


def shard(graph: Graph, layout: Layout) -> list[Node]:
    homes: Homes = {}
    nodes = []
    for op, value in graph.ops:
        inputs, output = (_stated if op.stated else RULES[op.kind])(op, value, homes, layout)
        homes[value] = output
        mask = Tensor(Value("mask", value.dims, "mask"), output.shape)
        activations = tuple(tensor for tensor in inputs if tensor.value.role == "activation")
        candidates = {"inputs": activations, "output": (output,), "mask": (mask,)}
        is_frozen = op.kind == "einsum" and op.inputs[1].frozen  # only the weight's gradient needs the input
        is_eager = module_of(op) in dict(layout.eager_modules)  # its kernels say what they keep
        saves = tuple(tensor for what in op.saves for tensor in candidates[what] if not (is_frozen or is_eager))
        nodes.append(Node(op, inputs, (output,), saves, op.inputs if op.is_sum else ()))
    return nodes


def module_of(op: Op) -> str:
    """Its name in software/eager.toml. A layer norm has a bias too."""
    return "rms_norm" if op.name == "norm" and len(op.inputs) == 2 else op.name


def _contraction(op: Op, value: Value, homes: Homes, layout: Layout) -> Placed:
    """A split dimension that the op sums over leaves a partial sum."""
    axes_of = place(tuple(dim for operand in (*op.inputs, value) for dim in operand.dims), layout)
    if layout.is_summa and op.kind in ("einsum", "lookup"):  # both operands are gathered along what is summed
        axes_of = {dim: axes if dim in value.dims else () for dim, axes in axes_of.items()}
    kept = {axis for dim in value.dims for axis in axes_of[dim]}  # as when split heads are regrouped
    summed = tuple(axis for axis in dict.fromkeys(sum(axes_of.values(), ())) if axis not in kept)
    return tuple(placed(each, axes_of) for each in op.inputs), placed(value, axes_of, summed)


def _stated(op: Op, value: Value, homes: Homes, layout: Layout) -> Placed:
    """A traced op states its own shapes, which only data parallelism splits."""
    values = (*op.inputs, value)
    views = (op.stated and op.stated.views) or tuple(operand.dims for operand in values)
    *inputs, output = (Tensor(operand, unsplit(dims)) for operand, dims in zip(values, views, strict=True))
    if op.kind == "pointwise":  # it takes a whole value in whatever shape that has
        inputs = [homes.get(tensor.value, tensor) if tensor.dims == tensor.value.dims else tensor for tensor in inputs]
    return tuple(inputs), output


def _pointwise(op: Op, value: Value, homes: Homes, layout: Layout) -> Placed:
    """Partial sums are added as they are, so that a parallel block reduces once."""
    sources = [homes.get(operand) for operand in op.inputs]
    forms = {(source.shape, source.partial) if source else None for source in sources}
    if "seq" in op.inputs[0].dims and "seq" not in value.dims:  # picking one token sums nothing
        return (at_rest(op.inputs[0], layout),), at_rest(value, layout)
    if op.is_sum and len(forms) == 1 and (first := sources[0]) and first.partial:
        return tuple(homes[operand] for operand in op.inputs), Tensor(value, first.shape, first.partial)
    return _contraction(op, value, homes, layout)


def _attend(op: Op, value: Value, homes: Homes, layout: Layout) -> Placed:
    """Every query needs every key. All-to-all trades the sequence for heads; the other styles fetch the keys.

    A scan runs along the whole sequence, and so always makes the trade.
    """
    query, *others = op.inputs
    axes_of = place(tuple(dim for operand in op.inputs for dim in operand.dims), layout)
    whole_sequence: dict[str, Axes] = axes_of | dict.fromkeys(LENGTH_DIMS, ())
    if layout.cp_style == "all-to-all" or op.kind == "scan":
        heads = {operand.dims[2] for operand in op.inputs if operand.role == "activation"}
        whole_sequence |= {dim: axes_of[dim] + axes_of[query.dims[1]] for dim in heads}
        axes_of = whole_sequence
    inputs = (placed(query, axes_of), *(placed(tensor, whole_sequence) for tensor in others))
    return inputs, placed(value, axes_of)


def _regroup(op: Op, value: Value, homes: Homes, layout: Layout) -> Placed:
    """Each GPU sorts its own tokens into slots of every expert, or sums them back. The all-to-alls follow."""

    def local(each: Value) -> Tensor:
        axes_of = {dim: layout.stream_axes.get(dim, ()) for dim in each.dims}
        return placed(each, axes_of)

    if layout.shares_tokens:  # a GPU picks the tokens for its own experts, and leaves a partial sum for each token
        if op.kind == "combine":
            return (homes[op.inputs[0]],), Tensor(value, local(value).shape, ("tp",))
        return tuple(map(local, op.inputs)), at_rest(value, layout)
    return tuple(map(local, op.inputs)), local(value)


RULES: dict[str, Callable[[Op, Value, Homes, Layout], Placed]] = {
    "einsum": _contraction,
    "gemm": _stated,
    "lookup": _contraction,
    "loss": _contraction,
    "pointwise": _pointwise,
    "attend": _attend,
    "scan": _attend,
    "dispatch": _regroup,
    "combine": _regroup,
}
