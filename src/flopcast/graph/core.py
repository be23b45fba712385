"""Values, ops and graphs. A value knows the op that made it, so a graph is read back from its output."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from flopcast.base.num import Num, maximum, minimum

Dims = tuple[str, ...]
Kind = Literal["einsum", "gemm", "pointwise", "attend", "lookup", "loss", "scan", "dispatch", "combine"]
Role = Literal["activation", "weight", "data"]
Dtype = Literal["half", "fp32", "mask", "index"]  # half: the job's 16-bit format

# The tokens of the input; of an encoder-decoder's or a projector's output; of a sequence of fixed length that a model
# attends to, such as Whisper's audio or a diffusion transformer's text; and of that sequence and the input together.
LENGTH_DIMS = ("seq", "target", "source", "joint")
TOKEN_DIMS = ("batch", *LENGTH_DIMS, "expert", "slot")  # the dimensions that count tokens, and not features
DTYPE_BYTES: dict[Dtype, float] = {"half": 2.0, "fp32": 4.0, "mask": 1.0, "index": 8.0}


def kind_of(dim: str) -> str:
    """Where a model has several sizes of one dimension, the second is named `head_dim.2`, and so on."""
    return dim.partition(".")[0]


class Mask(Struct, frozen=True):
    """Which keys a query may see."""

    causal: bool = True
    window: int | None = None
    chunked: bool = False  # the window does not slide: it starts again at each multiple of its length
    top_keys: bool = False  # the window is not the latest keys, but as many chosen ones
    stride: int = 1  # the tokens that each key stands for. A window counts keys

    @property
    def forgets(self) -> bool:
        """Old keys are never read again."""
        return bool(self.window) and not self.top_keys

    def visible_keys(self, length: Num) -> Num:
        """Keys per query, on average. A causal mask counts as half of the square."""
        length = length / self.stride
        reach = minimum(self.window, length) if self.window else length
        if self.chunked:
            rest = length % reach
            return ((length - rest) * reach + rest * rest) / (2 * length if self.causal else length)
        return reach - reach * reach / (2 * length) if self.causal else reach

    def visible_to_last(self, queries: Num, keys: Num) -> Num:
        """The same, where the queries are only the last tokens of the sequence."""
        if not self.causal:
            return self.visible_keys(keys)
        earlier = maximum(keys - queries, 1e-9)
        return (keys * self.visible_keys(keys) - earlier * self.visible_keys(earlier)) / queries


class Stated(Struct, frozen=True):
    """A traced value is a flat run of elements, so its ops state the shapes that names would otherwise give."""

    views: tuple[Dims, ...] = ()  # the dimensions under which the op sees each input, and then its output
    extents: tuple[Dims, ...] = ()  # of a GEMM that is no linear layer: its batch, m, k and n
    matmul_flops: float = 0.0  # of the forward pass, for one sample
    repeats: int = 1  # the trips of the loops around it


class Op(Struct, frozen=True, eq=False):
    kind: Kind
    name: str
    inputs: tuple["Value", ...]
    saves: tuple[Literal["inputs", "output", "mask"], ...] = ()  # what its backward pass needs
    flops_per_element: float = 0.0  # of a pointwise op
    is_sum: bool = False  # a plain sum passes gradients on unchanged, and may add unfinished sums
    reduces: bool = False  # of a pointwise op that sums over the features first, as a norm does
    mask: Mask = Mask()  # of attention
    dropout: bool = False  # of attention, on its probabilities
    cached: tuple["Value", ...] = ()  # of attention: what decoding keeps of each token
    precise: bool = False  # of a GEMM that no recipe narrows, such as a router or the head
    gemms: tuple[Dims, ...] = ()  # of a scan, in each chunk: the batch, inner and outer dimension of each
    state: Dims = ()  # of a scan, a convolution or a pooling: what decoding keeps of each request
    stated: Stated | None = None


class Value(Struct, frozen=True, eq=False):
    name: str
    dims: Dims
    dtype: Dtype = "half"
    role: Role = "activation"
    op: Op | None = None
    tied: bool = False  # a weight, or a saved input, that another block owns
    frozen: bool = False  # a weight that is not trained
    group: str = ""  # of a weight: its part and its projection, as in "attention.q"

    @property
    def is_routed(self) -> bool:
        """An expert's weight, or the tokens that are sent to it."""
        return "expert" in self.dims

    def has(self, *kinds: str) -> bool:
        """Whether a dimension is of one of these kinds."""
        return any(kind_of(dim) in kinds for dim in self.dims)

    def __add__(self, other: "Value") -> "Value":
        return Value("sum", self.dims, op=Op("pointwise", "add", (self, other), (), 1, is_sum=True))

    def __mul__(self, other: "Value") -> "Value":
        return Value("product", self.dims, op=Op("pointwise", "multiply", (self, other), ("inputs",), 1))


class Graph(Struct, frozen=True, eq=False, dict=True):
    """One block of a model: an embedding, a layer or a head."""

    ops: tuple[tuple[Op, Value], ...]  # each op with its output, in running order
    output: Value

    @cached_property
    def weights(self) -> list[Value]:
        inputs = dict.fromkeys(value for op, _ in self.ops for value in op.inputs)
        return [value for value in inputs if value.role == "weight"]


def graph_of(output: Value) -> Graph:
    ordered: dict[Value, Op] = {}

    def visit(value: Value) -> None:
        if value.op is not None and value not in ordered:
            for each in value.op.inputs:
                visit(each)
            ordered[value] = value.op

    visit(output)
    return Graph(tuple((op, value) for value, op in ordered.items()), output)


def rewritten(
    graph: Graph, weights: Mapping[Value, Value], after: Callable[[Value], Value] = lambda value: value
) -> Graph:
    """With some weights replaced, and each op's result passed through `after`."""
    new = dict(weights)
    for op, value in graph.ops:
        inputs, cached = (tuple(new.get(each, each) for each in values) for values in (op.inputs, op.cached))
        new[value] = after(replace(value, op=replace(op, inputs=inputs, cached=cached)))
    return graph_of(new[graph.output])


_interned: dict[object, Graph] = {}


def interned(graph: Graph) -> Graph:
    """The first graph that had these ops, so that models that differ only in their sizes are lowered once."""
    numbers: dict[Value, int] = {}

    def plain(*values: Value) -> tuple[object, ...]:
        return tuple((numbers.setdefault(each, len(numbers)), astuple(replace(each, op=None))) for each in values)

    ops = ((astuple(replace(op, inputs=(), cached=())), plain(*op.inputs, made, *op.cached)) for op, made in graph.ops)
    return _interned.setdefault(tuple(ops), graph)
