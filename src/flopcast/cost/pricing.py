"""From a kernel of a program, at some sizes, to its cost. Whole runs and single kernels are both priced here."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Literal

from msgspec import Struct, structs

from flopcast.base.num import Array, Num, maximum, where
from flopcast.cost.attention import AttentionShape, decode, flash
from flopcast.cost.device import Cost, Device, streaming
from flopcast.cost.experts import permutation, routing
from flopcast.cost.gemm import GemmShape, TensorCores, alignment, best_tile, gemm_s, tiled
from flopcast.cost.rows import Row
from flopcast.cost.sizes import Sizes
from flopcast.hardware.architecture import GemmKernels
from flopcast.lower.placement import Tensor
from flopcast.lower.program import (
    SOFTMAX,
    WIDENING,
    Cast,
    DecodeAttention,
    Extent,
    FlashAttention,
    Kernel,
    Loss,
    Matmul,
    Permutation,
    Pointwise,
    Routing,
)
from flopcast.precision.recipe import GemmKind
from flopcast.software.library import Library

# The share of the streaming bandwidth that a kernel gets without vector loads. A judgement, in line with the
# eager_traffic_ratio of about 2 that is fitted to four stacks.
SCALAR_LOAD_SHARE = 0.5
# Without its fused softmax, Megatron casts the scores to fp32, scales, masks and normalises them, and casts them back.
PLAIN_SOFTMAX_KERNELS = 5.0
PLAIN_SOFTMAX_TRAFFIC_RATIO = 7.2  # 72 bytes a score in both passes, for the fused kernel's 10


class Runtime(Struct, frozen=True, kw_only=True, eq=False):
    """A device, and how some software uses it."""

    device: Device
    library: Library
    half_unit: str  # the 16-bit format of whatever no recipe covers
    kv_width: float = 2.0  # bytes per element of the KV cache
    attention_unit: str | None = None  # the format of attention's GEMMs; None follows the KV cache
    moe_kernels: GemmKind = "half"  # each format's fused MoE kernels route and permute at their own speed
    query_tokens: int = 1  # of each request in a decode step: more than one when a draft is verified
    pointwise_traffic_ratio: float = 1.0
    pointwise_flops: float = 0.0  # the least for each element that a pointwise kernel reads or writes
    cast_traffic_ratio: float = 1.0
    scores_traffic_ratio: float = 1.0
    loss_traffic_bytes: float = 0.0  # per logit, both passes
    loss_chunks: int = 1
    recomputes_logits: bool = False  # each chunk's, in the backward pass
    widening_traffic_ratio: float = 1.0
    exact_fp32: bool = False  # GEMMs of fp32 operands run on the vector units, as without TF32
    grouped_kernels: bool = True  # experts have kernels of their own, and not the usual ones on several streams
    padded: Literal["nothing", "vocab", "all"] = "vocab"  # the sizes that are padded, so that GEMMs stay aligned
    # software/profile.py explains these facts of a stack.
    fp4_time_ratio: float = 1.0
    expert_gap_s: float = 0.0
    split_attention_share: float = 0.0
    misaligned_bf16_on_vector_units: bool = False
    fused_softmax_keys: int = 0


class KernelPricer:
    def __init__(self, runtime: Runtime, sizes: Sizes) -> None:
        self._runtime, self._sizes = runtime, sizes
        self._moe_kernels = runtime.device.chip.architecture.gemm[runtime.moe_kernels]
        self.rows: dict[Kernel, Row] = {}

    def price(self, kernels: Iterable[Kernel]) -> None:
        """Add these kernels to `rows`, for one or many sets of sizes. Similar GEMMs share one pass over the tiles."""
        alike: dict[tuple[TensorCores, tuple[float, float]], dict[Matmul, GemmShape]] = defaultdict(dict)
        for kernel in kernels:
            if isinstance(kernel, Matmul):
                cores, shape = self.gemm_shape(kernel)
                alike[cores, shape.widths][kernel] = shape
            else:
                cost = self.cost(kernel)
                self.rows[kernel] = structs.replace(
                    Row.of(kernel.name, kernel.part, cost),
                    time_s=cost.time_s * self._split_ratio(kernel),
                    multiplying_s=cost.limits_s["compute"] if isinstance(kernel, FlashAttention) else 0.0,
                    hbm_s=cost.limits_s["hbm"],
                    step=kernel,
                )
        for (cores, _), shapes in alike.items():
            times_s = gemm_s(self._runtime.device, cores, [*shapes.values()])
            columns = times_s.tolist() if times_s.ndim == 2 else times_s
            for (kernel, shape), time_s, compute_s, hbm_s in zip(shapes.items(), *columns, strict=True):
                gaps_s = self._runtime.expert_gap_s * shape.batch if kernel.grouped else 0.0
                self.rows[kernel] = Row(
                    name=kernel.name,
                    part=kernel.part,
                    time_s=time_s + gaps_s,
                    cost=partial(self.cost, kernel),
                    multiplying_s=cores.kernels.power_ratio * compute_s,
                    hbm_s=hbm_s,
                    step=kernel,
                )

    def _split_ratio(self, kernel: Kernel) -> Num:
        """How much slower attention runs when its queries' sequence is split over GPUs."""
        if not isinstance(kernel, FlashAttention):
            return 1.0
        return 1 + self._runtime.split_attention_share * (1 - 1 / self._sizes.degree(kernel.query.shape[1][1]))

    def launches(self, kernel: Kernel) -> Num:
        match kernel:
            case FlashAttention():
                return self._sizes.degree(kernel.ring)
            case Cast():
                return 0.0 if kernel.fused else self._runtime.library.launches_per_cast
        return where(self._lacks_fused_softmax(kernel), PLAIN_SOFTMAX_KERNELS, 1.0)

    def cost(self, kernel: Kernel, tile: tuple[float, float] | None = None) -> Cost:
        """A kernel's cost in detail. A GEMM needs either a single set of sizes or a given tile."""
        runtime, sizes, device = self._runtime, self._sizes, self._runtime.device
        match kernel:
            case Matmul():
                cores, shape = self.gemm_shape(kernel)
                return tiled(device, cores, shape, *(tile or best_tile(device, cores, shape)))
            case FlashAttention():
                work, calls = self.attention(kernel), self.launches(kernel)
                return flash(device, runtime.library.attention, work, backward=kernel.backward, calls=calls)
            case DecodeAttention():
                return decode(device, self.attention(kernel))
            case Pointwise():
                return self._pointwise(kernel)
            case Cast():
                return self._cast(kernel)
            case Loss():
                return streaming(device, sizes.elements(kernel.logits.shape) * runtime.loss_traffic_bytes / 2)
            case Routing():
                tokens, experts = sizes.elements(kernel.scores.shape[:-1]), sizes.dims["route"]
                return routing(device, self._moe_kernels, tokens, experts, sizes.dims["top_k"])
            case Permutation():
                moved_bytes = sizes.bytes(kernel.moves) + self._second_sort_bytes(kernel)
                return permutation(device, self._moe_kernels, moved_bytes)
        raise NotImplementedError(f"no cost rule for {type(kernel).__name__}")

    def _pointwise(self, kernel: Pointwise) -> Cost:
        runtime, sizes = self._runtime, self._sizes
        ratios = {"pointwise": runtime.pointwise_traffic_ratio, "attention": runtime.scores_traffic_ratio}
        usual = runtime.widening_traffic_ratio if kernel.name == WIDENING else ratios.get(kernel.part, 1.0)
        traffic_ratio = where(self._lacks_fused_softmax(kernel), PLAIN_SOFTMAX_TRAFFIC_RATIO, usual)
        flops = kernel.flops_per_element * sizes.elements(kernel.over)
        if runtime.pointwise_flops and kernel.part in ratios:
            touched = sizes.extent(tuple(tensor.shape for tensor in kernel.moves))
            flops = maximum(flops, runtime.pointwise_flops * touched)
        efficiency = self._cast_efficiency(kernel.hosts_cast) if kernel.hosts_cast else 1.0
        efficiency *= 1.0 if kernel.is_vectorised else SCALAR_LOAD_SHARE
        return streaming(runtime.device, traffic_ratio * sizes.buffer_bytes(kernel.moves), flops, efficiency=efficiency)

    def _cast(self, kernel: Cast) -> Cost:
        device = self._runtime.device
        floors = max(0.0, self._cast_ratio(kernel.gemm) - (1 if kernel.fused else 0))  # a fused cast saves one kernel
        floor_s = device.chip.architecture.gemm[kernel.gemm].cast_floor_s * floors
        moved_bytes = self._runtime.cast_traffic_ratio * self._sizes.bytes(kernel.moves)
        return streaming(device, moved_bytes, efficiency=self._cast_efficiency(kernel.gemm), floor_s=floor_s)

    def _second_sort_bytes(self, kernel: Permutation) -> Num:
        """Tokens arrive in the order of their senders. Under static shapes, their whole buffer is sorted by expert."""
        if (ratio := self._sizes.dims.get("buffer_ratio")) is None:
            return 0.0
        routed_bytes = self._sizes.bytes(tensor for tensor in kernel.moves if tensor.value.is_routed)
        return where(self._sizes.degrees["ep"] > 1, 2 * ratio * routed_bytes, 0.0)

    def gemm_shape(self, kernel: Matmul) -> tuple[TensorCores, GemmShape]:
        sizes, chip, recipe = self._sizes, self._runtime.device.chip, kernel.recipe
        kernels = self._gemm_kernels(kernel)
        left, right, result = kernel.operands
        shape = GemmShape(
            m=sizes.extent(kernel.m),
            k=sizes.extent(kernel.k),
            n=sizes.extent(kernel.n),
            batch=sizes.elements(kernel.batch),
            activation_bytes=sizes.bytes(left),
            weight_bytes=sizes.bytes(right),
            output_bytes=sizes.bytes(result),
            alignment=alignment(map(sizes.extent, self._unpadded_rows(kernel))),
            widths=(_width(left[0]), _width(right[0])),
        )
        if self._runtime.exact_fp32 and left[0].value.dtype == right[0].value.dtype == "fp32":
            return TensorCores(chip.vector_flops_s, kernels), shape
        unit = recipe.unit if recipe else self._runtime.half_unit
        falls_back = unit == "bf16" and self._runtime.misaligned_bf16_on_vector_units
        return TensorCores(chip.peak_flops_s[unit], kernels, chip.vector_flops_s if falls_back else None), shape

    def _gemm_kernels(self, kernel: Matmul) -> GemmKernels:
        """The constants of the kernels that run this GEMM, which depend on its format and on whether it is grouped."""
        architecture = self._runtime.device.chip.architecture
        kind = kernel.recipe.gemm if kernel.recipe else "half"
        kernels = architecture.gemm[kind]
        if kernel.grouped and self._runtime.grouped_kernels:
            kernels = structs.replace(
                kernels, efficiency=kernels.grouped_efficiency, fill_depth=kernels.grouped_fill_depth, most_splits=1
            )
        if kind == "weight-only":
            return structs.replace(kernels, efficiency=kernels.efficiency * architecture.weight_only_share)
        if kind == "fp4":
            return structs.replace(kernels, efficiency=kernels.efficiency / self._runtime.fp4_time_ratio)
        return kernels

    def _unpadded_rows(self, kernel: Matmul) -> Iterable[Extent]:
        """Kernels for narrow formats, and the fused ones of MoE layers, take only aligned rows."""
        runtime = self._runtime
        is_special = (kernel.recipe and kernel.recipe.weight) or (kernel.grouped and runtime.grouped_kernels)
        if is_special or runtime.padded == "all" or runtime.library.pads_gemms:
            return ()
        if runtime.padded == "vocab":
            return (row for row in kernel.row_lengths if "vocab" not in dict(row[0]))
        return kernel.row_lengths

    def _lacks_fused_softmax(self, kernel: Kernel) -> bool | Array:
        """Megatron's kernel takes rows up to some length, in multiples of four heads of the micro-batch."""
        most_keys = self._runtime.fused_softmax_keys
        if not (most_keys and isinstance(kernel, Pointwise) and kernel.name.startswith(SOFTMAX)):
            return False
        heads, keys = self._sizes.elements(kernel.over[:2]), self._sizes.elements(kernel.over[-1:])
        return (heads % 4 != 0) | (keys > most_keys)

    def _cast_efficiency(self, gemm: str) -> float:
        tuned = self._runtime.device.chip.architecture.gemm[gemm].cast_efficiency
        return min(1.0, tuned / self._cast_ratio(gemm))

    def _cast_ratio(self, gemm: str) -> float:
        return self._runtime.library.cast_ratio.get(gemm, 1.0)

    def attention(self, kernel: FlashAttention | DecodeAttention) -> AttentionShape:
        """The one place where kernel jobs, traces and models get attention's shape."""
        runtime, sizes, mask = self._runtime, self._sizes, kernel.mask
        if isinstance(kernel, FlashAttention):
            batch, queries, heads, _ = (sizes.elements((dim,)) for dim in kernel.query.shape)
            _, keys, kv_heads, _ = (sizes.elements((dim,)) for dim in kernel.value.shape)
            key_dim, value_dim = (sizes.dims[tensor.dims[-1]] for tensor in (kernel.query, kernel.value))
            # Queries along a dimension of their own are the last tokens, as in a prefill after a cached prefix.
            is_square = kernel.query.dims[1] == kernel.value.dims[1]
            visible = mask.visible_keys(keys) if is_square else mask.visible_to_last(queries, keys)
            if "attended_share" in sizes.dims:  # each example attends to itself, but a dense mask skips nothing
                keys, masked_share = keys * sizes.dims["attended_share"], sizes.dims["masked_share"]
                visible = masked_share * keys / mask.stride + (1 - masked_share) * mask.visible_keys(keys)
        else:  # a draft's tokens share one pass over the cache, as further heads would
            batch, queries, keys = sizes.dims["batch"], 1.0, sizes.dims[kernel.length]
            heads, kv_heads = sizes.elements(kernel.heads) * runtime.query_tokens, sizes.elements(kernel.kv_heads)
            key_dim, value_dim = sizes.extent(kernel.key), sizes.extent(kernel.value)
            visible = mask.visible_to_last(queries, keys)
        is_fp8 = runtime.kv_width == 1 and "fp8" in runtime.device.chip.peak_flops_s
        return AttentionShape(
            batch=batch,
            heads=heads,
            kv_heads=kv_heads,
            queries=queries,
            keys=keys / kernel.mask.stride,
            visible=visible,
            key_dim=float(key_dim),
            value_dim=float(value_dim),
            mask=mask,
            unit=runtime.attention_unit or ("fp8" if is_fp8 else runtime.half_unit),
            kv_width=runtime.kv_width,
            latent=kernel.latent,
        )


def _width(tensor: Tensor) -> float:
    return tensor.format.bits / 8 if tensor.format else 2.0
