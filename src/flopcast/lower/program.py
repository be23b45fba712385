"""A lowered block: the kernels and collectives that one GPU runs, and the tensors that it keeps."""

from typing import Literal

from msgspec import Struct

from flopcast.graph.core import Mask
from flopcast.job.kernels import CollectiveKind
from flopcast.job.schema import Recompute
from flopcast.lower.placement import Axes, Shape, Tensor
from flopcast.lower.shard import Node
from flopcast.precision.recipe import GemmKind, Recipe

Part = Literal["matmul", "attention", "pointwise", "casts", "loss", "routing"]
Extent = tuple[Shape, ...]  # the summed sizes of these shapes

# How a collective may run beside its kernel. "chunked": the kernel depends on it, so both must be cut into pieces.
# "independent": the kernel does not need it. "ring": attention works through the blocks as they arrive.
# "panels": SUMMA broadcasts or reduces one panel while the kernel works on another.
Timing = Literal["blocking", "chunked", "independent", "ring", "panels"]

WIDENING = "widening of the weight"  # the name of the kernel that dequantises a frozen weight
SOFTMAX = "softmax"  # the names of unfused attention's softmax kernels start with this


class Kernel(Struct, frozen=True, eq=False):
    name: str
    part: Part  # where its time is reported
    moves: tuple[Tensor, ...]  # read from or written to memory, once each


class Matmul(Kernel, frozen=True, eq=False):
    operands: tuple[tuple[Tensor, ...], ...]  # the m x k and k x n matrices, and their product
    m: Extent
    k: Extent
    n: Extent
    batch: Shape = ()
    recipe: Recipe | None = None
    grouped: bool = False  # each of the batch has weights of its own, as experts do
    row_lengths: tuple[Extent, ...] = ()  # those of m, k and n that run along memory, and so set the alignment


class Cast(Kernel, frozen=True, eq=False):
    gemm: GemmKind  # the GEMMs that it feeds
    fused: bool
    of_weights: bool


class FlashAttention(Kernel, frozen=True, eq=False):
    query: Tensor
    value: Tensor
    mask: Mask
    backward: bool
    ring: Axes  # a ring calls the kernel once for each rank along these
    latent: bool = False  # as in DecodeAttention


class DecodeAttention(Kernel, frozen=True, eq=False):
    """The new token of each of `batch` requests attends to a KV cache of `seq` tokens."""

    heads: Shape
    kv_heads: Shape
    key: Extent  # of one head
    value: Extent
    mask: Mask
    latent: bool  # the values are the leading part of the keys, and take no memory of their own
    borrowed: bool = False  # the cache is an earlier layer's
    length: str = "seq"  # the dimension that counts the keys. In cross-attention they do not grow


class Pointwise(Kernel, frozen=True, eq=False):
    over: Shape
    flops_per_element: float
    hosts_cast: GemmKind | None = None  # a cast is fused into this kernel, and sets its pace
    is_vectorised: bool = True


class LayoutCopy(Pointwise, frozen=True, eq=False):
    """A transpose or a copy that puts tensors in the order that attention needs."""


class Loss(Kernel, frozen=True, eq=False):
    logits: Tensor


class Routing(Kernel, frozen=True, eq=False):
    scores: Tensor


class Permutation(Kernel, frozen=True, eq=False):
    """An MoE layer's copy of tokens into the experts' slots, or its sum of their results back."""


class Collective(Struct, frozen=True, eq=False):
    kind: CollectiveKind
    axis: str
    buffer: Tensor  # the whole of it: the gathered result, or the input before it is scattered
    timing: Timing = "blocking"
    beside: Kernel | None = None


Step = Kernel | Collective


class Kernels(Struct, frozen=True):
    """The steps of one op, beside those that move its inputs and its output."""

    forward: tuple[Step, ...]
    input_gradient: tuple[Step, ...] = ()
    weight_gradient: tuple[Step, ...] = ()  # only where the input's gradient does not wait for it
    keeps: tuple[Tensor, ...] = ()  # beyond what the op itself saves


class Checkpointing(Struct, frozen=True):
    """One recompute setting: what stays from the forward pass, and what runs again before the backward pass."""

    saved: tuple[Tensor, ...]
    recomputed: tuple[Step, ...]


class Program(Struct, frozen=True, eq=False):
    """A block lowered for training."""

    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    deferrable: tuple[Kernel, ...]  # the backward kernels that no earlier block waits for
    checkpointing: dict[Recompute, Checkpointing]
    weight_gradients: tuple[Tensor, ...]  # `partial` names the axes over which a step must sum each
    output: Tensor


class Forward(Struct, frozen=True, eq=False):
    """A block lowered for serving."""

    steps: tuple[Step, ...]
    weights: tuple[Tensor, ...]  # in the formats in which they are stored
    mixers: tuple[Node, ...]  # attention and scans, which keep something of each request between steps
    decode: tuple[DecodeAttention | Pointwise, ...]  # what a decode step runs for each of the mixers
    tails: tuple[Tensor, ...]  # the last few tokens, which convolutions and unfinished pools keep of each request
