"""Where a value's dimensions sit on the mesh, and the collectives that move it from one placement to another."""

from msgspec import Struct

from flopcast.graph.core import LENGTH_DIMS, Dims, Dtype, Value, kind_of
from flopcast.job.kernels import CollectiveKind
from flopcast.job.schema import Attention, CpStyle, TpStyle
from flopcast.precision.recipe import Format, Recipe
from flopcast.software.eager import Module
from flopcast.software.profile import RecomputePolicy

Axes = tuple[str, ...]
Recipes = tuple[tuple[str, Recipe], ...]
Shape = tuple[tuple[str, Axes], ...]  # each dimension, with the mesh axes that split it

# The GPUs of a pipeline stage form a second mesh for the experts.
EXPERT_AXES = ("ep", "expert_tp")
_HEADS = ("heads", "kv_heads", "output_groups", "scan_heads", "scan_groups", "channels")
_WIDTHS = ("ffn", "shared_ffn", "vocab", "condition")
_SUMMA_WIDTHS = (*_WIDTHS, "embed", "token_embed")
WEIGHT_AXES: dict[TpStyle, dict[str, Axes]] = {
    "1d": dict.fromkeys(_HEADS + _WIDTHS, ("tp",)) | {"expert": ("ep",), "expert_ffn": ("expert_tp",)},
    "summa": dict.fromkeys(_HEADS + _SUMMA_WIDTHS, ("tp",)),
    "summa-attention": dict.fromkeys(("head_dim", *_SUMMA_WIDTHS), ("tp",)),
}


class Layout(Struct, frozen=True, kw_only=True):
    """The choices that change a block's steps. Degrees and sizes do not: they only change the steps' cost."""

    sequence_parallel: bool = False
    tp_style: TpStyle = "1d"
    cp_style: CpStyle = "ring"
    attention: Attention = "flash"
    merges_projections: bool = True
    copies_for_attention: bool = False
    fuses_pointwise: bool = True
    fuses_gates: bool = False  # an MLP's activation and its product are one kernel, even if nothing else is fused
    unfused_rms_norm: bool = False
    eager_modules: tuple[tuple[str, Module], ...] = ()  # by name, those that run as several kernels
    casts_weights: bool = False  # autocast: a GEMM of 16-bit inputs reads a 16-bit copy of an fp32 weight
    keeps_gathered_inputs: bool = False
    keeps_gathered_keys: bool = False
    keeps_expert_outputs: bool = False
    one_hot_dispatch: bool = False  # GEMMs with masks move the tokens to their experts and back
    selective: RecomputePolicy = "attention"
    full: RecomputePolicy = "layer"
    checkpoint_keeps: tuple[str, ...] = ()  # what `full` saves beyond its policy
    training: bool = True
    recipe: Recipe | None = None  # of the block's linear layers; None is 16 bits
    recipes: Recipes = ()  # in its place, those of single groups of weights, as a checkpoint has them
    shares_tokens: bool = False  # serving: every tp rank has every token, so none need travel to its experts
    frozen_format: Format | None = None  # frozen weights are stored in it, and widened before each use
    dequantise_flops: float = 2.0  # for each of those weights
    frozen_as_recipe: bool = False  # they are stored as the recipe's GEMMs read them, and never cast
    fp8_attention: bool = False
    fuses_casts: bool = False
    casts_in_dispatch: bool = False  # a fused MoE kernel casts the tokens as it copies them to their experts
    gathers_quantised: bool = False  # sequence parallelism gathers inputs after their cast, not before

    @property
    def stream_axes(self) -> dict[str, Axes]:
        along = ("cp", "tp") if self.sequence_parallel and not self.is_summa else ("cp",)
        return {
            "batch": ("dp",),
            "slot": () if self.shares_tokens else EXPERT_AXES,
            **dict.fromkeys(LENGTH_DIMS, along),
        }

    @property
    def is_summa(self) -> bool:
        """tp and cp form a grid, on which no activation and no weight matrix has a copy."""
        return self.tp_style != "1d"


class Tensor(Struct, frozen=True, cache_hash=True):
    """A value, or its gradient, as one GPU holds it."""

    value: Value
    shape: Shape
    partial: Axes = ()  # the axes over which it is an unfinished sum
    format: Format | None = None  # None is the value's own type

    @property
    def dims(self) -> Dims:
        return tuple(dim for dim, _ in self.shape)

    @property
    def axes(self) -> Axes:
        return tuple(axis for _, axes in self.shape for axis in axes)


def place(dims: Dims, layout: Layout) -> dict[str, Axes]:
    """The axes of each dimension of one op. Weights win: the stream gives up the axes that they use."""
    weight_axes = {dim: WEIGHT_AXES[layout.tp_style].get(kind_of(dim), ()) for dim in dims}
    taken = {axis for axes in weight_axes.values() for axis in axes}
    stream = {dim: tuple(axis for axis in axes if axis not in taken) for dim, axes in layout.stream_axes.items()}
    return {dim: weight_axes[dim] or stream.get(dim, ()) for dim in dims}


def placed(value: Value, axes_of: dict[str, Axes], partial: Axes = ()) -> Tensor:
    return Tensor(value, tuple((dim, axes_of[dim]) for dim in value.dims), partial)


def unsplit(dims: Dims) -> Shape:
    """A shape that only data parallelism splits, as in a traced model."""
    return tuple((dim, ("dp",) if dim == "batch" else ()) for dim in dims)


def scratch(name: str, shape: Shape, dtype: Dtype = "half") -> Tensor:
    """A tensor that kernels use and the graph does not name."""
    return Tensor(Value(name, tuple(dim for dim, _ in shape), dtype), shape)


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
            moves.append(("all_to_all", axis, target if source.partial else source))
    return moves
