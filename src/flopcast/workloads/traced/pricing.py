"""The price of each call of a trace, by the kernels and collectives that built-in models are priced by."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from flopcast.cost.device import Cost, streaming
from flopcast.cost.gemm import alignment, best_tile, tiled
from flopcast.cost.groups import group_of
from flopcast.cost.pricing import KernelPricer, Runtime
from flopcast.cost.rows import Row
from flopcast.cost.sizes import ONE_GPU, Sizes
from flopcast.graph import builders as nn
from flopcast.graph.core import DTYPE_BYTES, Graph, Mask, Value, graph_of
from flopcast.hardware.chip import Chip
from flopcast.hardware.cluster import Cluster
from flopcast.job.kernels import Exchange, Gemm
from flopcast.lower.lowering import lower
from flopcast.lower.placement import Layout, scratch, unsplit
from flopcast.lower.program import Cast, Matmul
from flopcast.software.traced import load_traced
from flopcast.trace.counts import contention, whole_bytes
from flopcast.trace.record import FUSIBLE, Attention, Call, Operand, TracedGemm, Transfer
from flopcast.trace.steps import RECIPE_MULTIPLE
from flopcast.workloads.kernels.attention import lowered_attention
from flopcast.workloads.kernels.collective import timed_collective
from flopcast.workloads.kernels.linear import kernels_of, launch_s, layout_of, rows_of
from flopcast.workloads.traced.convolution import as_cudnn_tiles, compiles_to_channels_last, implicit_gemm, transposed
from flopcast.workloads.traced.eager import eager_cost, scalar_cost

# TF32 has half the 16-bit rate (NVIDIA's A100 and H100 datasheets). A TPU rounds fp32 operands to bf16 by default.
TF32_SHARE = 0.5
STRICT_TPU_PASSES = 6  # of bf16 GEMMs, at JAX's highest precision
_UNITS = {"bfloat16": "bf16", "float16": "fp16", "int8": "int8", "uint8": "int8"}
_WIDTHS = {"fp32": 4.0, "tf32": 4.0, "fp8": 1.0, "int8": 1.0}


class Linear(NamedTuple):
    """A layer, and which of its three GEMMs a call is."""

    layer: TracedGemm
    gemm: int  # 0 forward, 1 the input's gradient, 2 the weight's
    follows_pointwise: bool = False  # so a compiler can join the cast of its operand to that op


def fp32_rates(chip: Chip) -> dict[str, float]:
    """The peak rates for fp32 operands: if they may be rounded for the matrix units, and if they may not."""
    half = chip.peak_flops_s[chip.half_unit]
    if chip.architecture.needs_xla:
        return {"tf32": half, "fp32": half / STRICT_TPU_PASSES}
    has_tf32 = chip.half_unit == "bf16"  # both came with Ampere
    rounded = max(chip.vector_flops_s, half * TF32_SHARE if has_tf32 else 0.0)
    return {"tf32": rounded, "fp32": chip.vector_flops_s}


def with_fp32(runtime: Runtime) -> Runtime:
    chip = runtime.device.chip
    chip = replace(chip, peak_flops_s=fp32_rates(chip) | chip.peak_flops_s)
    return replace(runtime, device=replace(runtime.device, chip=chip))


def unit_of(call: Call) -> str:
    """That of the widest operand of a GEMM or of attention."""
    wide, operands = "fp32" if call.strict_fp32 else "tf32", call.inputs[: 3 if call.kind == "attention" else 2]
    units = ("fp8" if x.dtype.startswith("float8") else _UNITS.get(x.dtype, wide) for x in operands)
    return max(units, key=lambda unit: _WIDTHS.get(unit, 2.0))


def linear_layers(calls: Sequence[Call], keep: Sequence[str]) -> dict[Call, Linear]:
    """The GEMMs that a recipe covers, unless their scope contains a word of `keep`."""
    found: dict[Call, Linear] = {}
    fusible = {output.array for call in calls if call.kind in FUSIBLE for output in call.outputs}
    layers: dict[Hashable, TracedGemm] = {}  # by what their weights' gradients look like
    for call in calls:
        if not isinstance(work := call.work, TracedGemm) or work.form == "convolution":
            continue
        left, right = (operand.is_weight for operand in call.inputs[:2])
        if left != right:
            m, n = (work.m, work.n) if right else (work.n, work.m)
            is_backward = call.phase == "backward"
            layer = TracedGemm(work.batch, m, *((n, work.k) if is_backward else (work.k, n)))
            if not (layer.k % RECIPE_MULTIPLE or layer.n % RECIPE_MULTIPLE or any(x in call.scope for x in keep)):
                found[call] = Linear(layer, int(is_backward), call.inputs[int(left)].array in fusible)
                layers[call.scope, work.batch, m, *sorted((layer.k, layer.n))] = layer
        elif (
            call.phase == "backward" and (key := (call.scope, work.batch, work.k, *sorted((work.m, work.n)))) in layers
        ):
            found[call] = Linear(layers[key], 2)
    return found


class CallPricer:
    """Every layer repeats the same few calls, so each distinct one is priced once."""

    def __init__(self, runtime: Runtime, cluster: Cluster, layout: Layout | None, *, compiled: bool) -> None:
        self._runtime, self._cluster, self._layout, self._compiled = with_fp32(runtime), cluster, layout, compiled
        self._device, self._kernels = self._runtime.device, load_traced().kernels
        self._is_xla = runtime.library.name == "xla" or runtime.device.chip.architecture.needs_xla
        self._prices: dict[Hashable, list[Row]] = {}

    def price(self, calls: Sequence[Call], keep: Sequence[str]) -> list[tuple[Call, Row]]:
        linears = linear_layers(calls, keep) if self._layout else {}
        transposes = not (self._compiled and compiles_to_channels_last(calls))
        return [(call, row) for call in calls for row in self._rows(call, linears.get(call), transposes)]

    def _rows(self, call: Call, linear: Linear | None, transposes: bool) -> list[Row]:
        operands = tuple((x.dtype, x.size_bytes, x.shape, x.strides) for x in (*call.inputs, *call.outputs))
        work = (call.flops, call.extra_bytes, call.work, call.filter, call.strict_fp32, call.epilogue, call.in_foreach)
        if (key := (call.name, call.kind, work, operands, linear, transposes)) not in self._prices:
            self._prices[key] = self._priced(call, linear) + ([] if self._is_xla else self._around(call, transposes))
        return self._prices[key]

    def _priced(self, call: Call, linear: Linear | None) -> list[Row]:
        match call.work:
            case Transfer():
                return self._collective(call, call.work)
            case Attention():
                return [self._row(call, "attention", self._attention(call, call.work))]
            case TracedGemm() if linear and self._layout:
                fuses = self._compiled and linear.follows_pointwise and self._runtime.library.fuses_casts
                return self._in_recipe(call, linear, replace(self._layout, fuses_casts=fuses))
            case TracedGemm():
                return [self._row(call, "matmul", self._gemm(call, call.work))]
        if call.kind == "hold" or not (call.moved_bytes or call.flops):
            return []
        if call.in_foreach:  # one launch serves all the tensors
            cost = streaming(self._device, call.moved_bytes, call.flops, floor_s=0.0)
            return [Row.of(call.name, "pointwise", replace(cost, flops=call.flops))]
        if call.filter:
            cost = self._depthwise(call)
        elif self._compiled or self._is_xla:
            cost = streaming(self._device, call.moved_bytes, call.flops)
        else:
            cost = eager_cost(call, self._device, self._kernels)
        return [self._row(call, "matmul" if call.is_cheap else "pointwise", cost)]

    def _depthwise(self, call: Call) -> Cost:
        ratio = self._kernels.depthwise_gradient_ratio if call.name.endswith("gradient") else 1.0
        flops = ratio * self._kernels.depthwise_ratio * call.flops
        return streaming(self._device, call.moved_bytes, flops, efficiency=1 / ratio)

    def _around(self, call: Call, transposes: bool) -> list[Row]:
        """The passes over memory that PyTorch adds to a GEMM or a convolution, within the same launch by the host."""
        device, passes = self._device, {}
        if call.epilogue:  # torch.compile calls cuBLAS and cuDNN as they are
            passes[call.epilogue] = streaming(device, 2 * call.outputs[0].size_bytes)
        if transposes and (copied := transposed(call)) and self._unit(call) != "fp32":
            passes["layout transposes"] = streaming(device, 2 * sum(operand.size_bytes for operand in copied))
        if call.filter and len(call.inputs) > 2 and not self._compiled:
            result = call.outputs[0]
            passes["bias"] = scalar_cost(2 * result.size_bytes, 3 * result.elements, device, self._kernels)
        return [Row.of(name, "pointwise", cost) for name, cost in passes.items()]

    def _row(self, call: Call, part: str, cost: Cost) -> Row:
        """With the FLOPs that the trace counted, and the host's time in eager mode."""
        row = Row.of(call.name, part, replace(cost, flops=call.flops))
        return replace(row, host_s=launch_s(self._runtime.library, part))

    def _unit(self, call: Call) -> str:
        unit = unit_of(call)
        return unit if unit in self._runtime.device.chip.peak_flops_s else self._runtime.half_unit

    def _gemm(self, call: Call, work: TracedGemm) -> Cost:
        """Operands count as they are stored: a convolution's windows overlap, and a pinned matrix is not read."""
        unit, (left, right, *addends) = self._unit(call), call.inputs
        work = implicit_gemm(work, call.filter) if call.filter else work
        stored = [left.size_bytes + sum(addend.size_bytes for addend in addends), right.size_bytes]
        stored.append(sum(output.size_bytes for output in call.outputs))
        scale = call.moved_bytes / max(1.0, sum(stored)) / DTYPE_BYTES["half"]
        sizes = {name: scale * size for name, size in zip(("left", "right", "result"), stored, strict=True)}
        tensors = tuple(scratch(name, unsplit((name,))) for name in sizes)
        sizes |= {"groups": work.batch, "m": work.m, "k": work.k, "n": work.n}
        is_narrow = unit in ("fp8", "int8")
        recipe = layout_of(Gemm(op="gemm", m=1, k=1, n=1, dtype=unit), self._runtime).recipe if is_narrow else None  # type: ignore[arg-type]
        m, k, n = ((unsplit((name,)),) for name in "mkn")
        operands, groups = tuple((tensor,) for tensor in tensors), unsplit(("groups",))
        # The result's rows run along n. Those of the inputs are known only from strides.
        rows = (n,) if work.form == "plain" and unit in ("bf16", "fp16") else ()
        kernel = Matmul(call.name, "matmul", tensors, operands, m, k, n, groups, recipe, work.form == "grouped", rows)
        runtime = replace(self._runtime, half_unit=unit)
        cores, shape = KernelPricer(runtime, Sizes(sizes, ONE_GPU)).gemm_shape(kernel)
        shape = replace(shape, widths=(_WIDTHS.get(unit, 2.0),) * 2)
        if unit == "fp32":  # a tile takes as long to fill, which is fewer steps along k at a slower rate
            share = cores.peak_flops_s / self._device.chip.peak_flops_s[self._runtime.half_unit]
            cores = replace(cores, kernels=replace(cores.kernels, fill_depth=share * cores.kernels.fill_depth))
        if call.filter:
            cores, shape = as_cudnn_tiles(cores, shape, self._device.chip)
        elif rows:
            shape = replace(shape, alignment=min(shape.alignment, alignment(_row_lengths(left, right))))
        return tiled(runtime.device, cores, shape, *best_tile(runtime.device, cores, shape))

    def _in_recipe(self, call: Call, linear: Linear, layout: Layout) -> list[Row]:
        """One of the layer's GEMMs, with the casts that come before it."""
        layer = linear.layer
        sizes = {"batch": 1.0, "seq": layer.m, "expert": layer.batch, "slot": layer.m, "embed": layer.k, "out": layer.n}
        kernels = kernels_of(lower(_linear_graph(layer.batch > 1), layout), backward=linear.gemm > 0)
        passes: list[list[Row]] = [[]]
        for row in rows_of(kernels, self._runtime, Sizes(sizes, ONE_GPU), eager=True):
            if isinstance(row.step, Matmul):
                passes[-1].append(self._row(call, "matmul", row.cost()))
                passes.append([])
            elif isinstance(row.step, Cast):
                passes[-1].append(row)
        return passes[linear.gemm]

    def _attention(self, call: Call, work: Attention) -> Cost:
        forward, backward, decode = lowered_attention(
            work.mask if self._compiled or not work.reads_mask else Mask(causal=False)
        )
        of_forward = decode if work.queries == 1 else forward
        kernel = backward if call.name.endswith("gradient") else of_forward
        dims = {"batch": work.batch, "target": work.queries, "seq": work.keys, "heads": work.heads}
        dims |= {"kv_heads": work.kv_heads, "head_dim": work.head_dim, "value_dim": work.value_dim}
        runtime = replace(self._runtime, attention_unit=self._unit(call))
        return KernelPricer(runtime, Sizes(dims, ONE_GPU)).cost(kernel)

    def _collective(self, call: Call, transfer: Transfer) -> list[Row]:
        axes = [axis for axis in transfer.axes if axis.size > 1]
        if not axes or not transfer.local_bytes:
            return []
        group = group_of(self._cluster, math.prod(axis.size for axis in axes), min(axis.stride for axis in axes))
        # Only on a ring or a torus do the pairs of a permutation share links.
        shares_links = transfer.pairs and any(span.fabric.topology in ("ring", "torus") for span in group.spans)
        sharing = max(1, contention(transfer)[0]) if shares_links else 1
        section = Exchange(op=transfer.kind, bytes=math.ceil(whole_bytes(transfer)), concurrent=sharing)
        return [timed_collective(call.name, "collectives", section, group, self._runtime.library)]


def _row_lengths(*matrices: Operand) -> list[int]:
    """Their leading dimensions, where the trace has strides."""
    return [max(matrix.strides[-2:]) for matrix in matrices if len(matrix.strides) > 1 and min(matrix.shape[-2:]) > 1]


@cache
def _linear_graph(is_grouped: bool) -> Graph:
    """The neighbours are only there for casts to join."""
    rows = ("expert", "slot") if is_grouped else ("batch", "seq")
    x = nn.activation(Value("input", (*rows, "embed")), "gelu")
    return graph_of(nn.activation(nn.linear(x, "embed -> out"), "gelu"))
