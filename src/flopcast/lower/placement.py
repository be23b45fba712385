"""Where a value's dimensions sit on the mesh, and the collectives that move it from one placement to another."""

from msgspec import Struct

from flopcast.graph.core import Dims, Value
from flopcast.job.kernels import CollectiveKind
from flopcast.job.schema import Attention, CpStyle
from flopcast.precision.recipe import Format, Recipe
from flopcast.software.profile import RecomputePolicy

Axes = tuple[str, ...]
Shape = tuple[tuple[str, Axes], ...]  # each dimension, with the mesh axes that split it

WEIGHT_AXES: dict[str, Axes] = {"heads": ("tp",), "kv_heads": ("tp",), "ffn": ("tp",), "vocab": ("tp",)}


class Layout(Struct, frozen=True, kw_only=True):
    """The choices that change a block's steps. Degrees and sizes do not: they only change the steps' cost."""

    sequence_parallel: bool = False
    cp_style: CpStyle = "ring"
    attention: Attention = "flash"
    merges_projections: bool = True
    fuses_pointwise: bool = True
    keeps_gathered_inputs: bool = False
    selective: RecomputePolicy = "attention"
    full: RecomputePolicy = "layer"
    training: bool = True
    recipe: Recipe | None = None  # of the block's linear layers; None is 16 bits
    fuses_casts: bool = False
    gathers_low: bool = False  # sequence parallelism gathers inputs after their cast, not before

    @property
    def stream_axes(self) -> dict[str, Axes]:
        return {"batch": ("dp",), "seq": ("cp", "tp") if self.sequence_parallel else ("cp",)}


class Tensor(Struct, frozen=True):
    """A value, or its gradient, as one GPU holds it."""

    value: Value
    shape: Shape
    partial: Axes = ()  # the axes over which it is an unfinished sum
    format: Format | None = None  # None is the value's own type

    @property
    def axes(self) -> Axes:
        return tuple(axis for _, axes in self.shape for axis in axes)


def place(dims: Dims, layout: Layout) -> dict[str, Axes]:
    """The axes of each dimension of one op. Weights win: the stream gives up the axes that they use."""
    taken = {axis for dim in dims for axis in WEIGHT_AXES.get(dim, ())}
    stream = {dim: tuple(axis for axis in axes if axis not in taken) for dim, axes in layout.stream_axes.items()}
    return {dim: WEIGHT_AXES.get(dim) or stream.get(dim, ()) for dim in dims}


def placed(value: Value, axes_of: dict[str, Axes], partial: Axes = ()) -> Tensor:
    return Tensor(value, tuple((dim, axes_of[dim]) for dim in value.dims), partial)


def at_rest(value: Value, layout: Layout) -> Tensor:
    """Where a value lies when no op asks for anything else."""
    return placed(value, place(value.dims, layout))


def reshard(source: Tensor, target: Tensor) -> list[tuple[CollectiveKind, str, Tensor]]:
    """The collectives from one placement to another, an axis at a time, each with the whole buffer it works on.

    Whole to split is a slice, and free.
    """
    moves: list[tuple[CollectiveKind, str, Tensor]] = []
    before = {axis: dim for dim, axes in source.shape for axis in axes}
    after = {axis: dim for dim, axes in target.shape for axis in axes}
    for axis in source.partial:
        if axis not in target.partial:
            moves.append(("reduce_scatter" if axis in after else "all_reduce", axis, source))
    for axis, dim in before.items():
        if axis not in after:
            moves.append(("all_gather", axis, target))
        elif after[axis] != dim:
            moves.append(("all_to_all", axis, source))
    return moves
