"""Values, ops and graphs. A value knows the op that made it, so a graph is read back from its output."""

from typing import Literal

from msgspec import Struct

from flopcast.num import Num, minimum

Dims = tuple[str, ...]
Kind = Literal["einsum", "pointwise", "attend", "lookup", "loss"]
Role = Literal["activation", "weight", "data"]
Dtype = Literal["half", "fp32", "mask", "index"]  # half: the job's 16-bit format

TOKEN_DIMS = ("batch", "seq", "expert")  # the dimensions that count tokens, and not features
DTYPE_BYTES: dict[Dtype, float] = {"half": 2.0, "fp32": 4.0, "mask": 1.0, "index": 8.0}


class Mask(Struct, frozen=True):
    """Which keys a query may see."""

    causal: bool = True
    window: int | None = None

    def visible_keys(self, length: Num) -> Num:
        """Keys per query, on average. A causal mask counts as half of the square."""
        reach = minimum(self.window, length) if self.window else length
        return reach - reach * reach / (2 * length) if self.causal else reach


class Op(Struct, frozen=True, eq=False):
    kind: Kind
    name: str
    inputs: tuple["Value", ...]
    saves: tuple[Literal["inputs", "output", "mask"], ...] = ()  # what its backward pass needs
    flops_per_element: float = 0.0  # of a pointwise op
    is_sum: bool = False  # a plain sum passes gradients on unchanged, and may add unfinished sums
    mask: Mask = Mask()  # of attention
    dropout: bool = False  # of attention, on its probabilities


class Value(Struct, frozen=True, eq=False):
    name: str
    dims: Dims
    dtype: Dtype = "half"
    role: Role = "activation"
    op: Op | None = None
    tied: bool = False  # a weight that another block owns

    def __add__(self, other: "Value") -> "Value":
        return Value("sum", self.dims, op=Op("pointwise", "add", (self, other), (), 1, is_sum=True))

    def __mul__(self, other: "Value") -> "Value":
        return Value("product", self.dims, op=Op("pointwise", "multiply", (self, other), ("inputs",), 1))


class Graph(Struct, frozen=True, eq=False):
    """One block of a model: an embedding, a layer or a head."""

    ops: tuple[tuple[Op, Value], ...]  # each op with its output, in running order
    output: Value

    @property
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
