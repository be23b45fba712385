"""One GEMM through the memory hierarchy, under each tiling that fits the chip.

An SM holds one tile of the output in registers and streams its operands through shared memory, from L2. L2 in turn
holds a block of one of the three matrices while the other two stream from HBM. The levels follow DeepFlow (Ardalani
et al. 2022), with the loop orders solved in closed form.
"""

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from msgspec import Struct, structs

from flopcast.base.num import Array, Num, ceil_div, maximum, minimum, smooth_max, stacked, where
from flopcast.cost.device import Cost, Device
from flopcast.hardware.architecture import GemmKernels

# Rows and columns of the output that one SM works on at a time.
TILES = (
    *((16, 16), (16, 64), (64, 16), (32, 128), (64, 64), (64, 128), (128, 64), (128, 128)),
    *((128, 192), (192, 128), (128, 256), (256, 128), (256, 256), (512, 512)),
)
ONE_GROUP_TILE = 128 * 64  # the most outputs that a single group of warps takes
ACCUMULATOR_BYTES = 4.0
USABLE_SHARE = 0.5  # of the registers for accumulators, and of L2 for the resident block
SPLIT_DEPTH = 256.0  # split-K never cuts k into pieces shorter than this
ALIGNED_ELEMENTS = 8  # the fast kernels load 16 bytes at a time, so each row must start on a multiple of that
FEW_GEMMS = 32  # up to this many GEMMs, pricing all costs less than finding the repeats among them
# Which matrix stays put, and so which loop is innermost.
LOOPS = {"weight": "m", "activation": "n", "output": "k"}


class GemmShape(Struct, frozen=True, kw_only=True):
    """`batch` GEMMs of an m x k activation and a k x n weight. Bytes are of the whole batch, with scales."""

    m: Num
    k: Num
    n: Num
    batch: Num = 1.0
    activation_bytes: Num
    weight_bytes: Num
    output_bytes: Num
    alignment: Num = ALIGNED_ELEMENTS  # the elements in one load: the most of 1, 2, 4 and 8 that divides every row
    widths: tuple[float, float]  # bytes per element of the two operands


class TensorCores(Struct, frozen=True):
    """The matrix units in one number format."""

    peak_flops_s: float
    kernels: GemmKernels
    misaligned_flops_s: float | None = None  # the peak rate for misaligned rows, where those get no tensor cores


def alignment(row_lengths: Iterable[Num]) -> Num:
    return 1.0 * reduce(np.gcd, map(np.int64, row_lengths), ALIGNED_ELEMENTS)


def gemm_s(device: Device, cores: TensorCores, gemms: Sequence[GemmShape]) -> Array:
    """For each GEMM under its best tile: its time, and how long the matrix units and the memory are busy.

    The GEMMs must have the same widths, and may hold arrays.
    """
    names = [name for name in GemmShape.__struct_fields__ if name != "widths"]
    values = stacked([getattr(gemm, name) for name in names for gemm in gemms])
    sizes, row_of = _distinct(values.reshape(len(names), -1))
    batched = structs.replace(gemms[0], **dict(zip(names, sizes[..., None], strict=True)))
    cost = tiled(device, cores, batched, *fitting_tiles(device))
    best = np.arange(sizes.shape[1]), np.argmin(cost.time_s, axis=-1)
    time_s, compute_s, hbm_s = map(np.asarray, (cost.time_s, cost.limits_s["compute"], cost.limits_s["hbm"]))
    chosen_s = np.array([time_s[best], compute_s[best], hbm_s[:, 0]])  # what HBM moves is the same under every tile
    return chosen_s.take(row_of, axis=1).reshape(3, len(gemms), *values.shape[1:])


def _distinct(columns: Array) -> tuple[Array, Array]:
    """The distinct columns, and the position of each among them. Most plans of a search share most GEMMs."""
    if columns.shape[1] <= FEW_GEMMS:
        return columns, np.arange(columns.shape[1])
    # Sorting by one weighted sum is far quicker than by each row. Should two sums collide, a repeat is priced twice.
    order = np.argsort((columns * np.exp(-np.arange(len(columns)))[:, None]).sum(axis=0))
    ordered = columns[:, order]
    is_new = np.concatenate(([True], (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)))
    position = np.empty_like(order)
    position[order] = np.cumsum(is_new) - 1
    return ordered[:, is_new], position


def best_tile(device: Device, cores: TensorCores, gemm: GemmShape) -> tuple[float, float]:
    rows, columns = fitting_tiles(device)
    best = int(np.argmin(tiled(device, cores, gemm, rows, columns).time_s))
    return float(rows[best]), float(columns[best])


def fitting_tiles(device: Device) -> tuple[Array, Array]:
    return _fitting_tiles(device.chip.register_bytes, device.chip.shared_bytes / device.chip.architecture.staged_bytes)


@cache
def _fitting_tiles(register_bytes: float, most_sides: float) -> tuple[Array, Array]:
    rows, columns = np.array(TILES, np.float64).T
    fits = (rows * columns * ACCUMULATOR_BYTES <= register_bytes * USABLE_SHARE) & (rows + columns <= most_sides)
    fits[0] = True
    return rows[fits], columns[fits]


def tiled(device: Device, cores: TensorCores, gemm: GemmShape, rows: Num, columns: Num) -> Cost:
    """The cost of a GEMM whose output is cut into tiles of `rows` x `columns`.

        tiles   = batch * ceil(m / rows) * ceil(n / columns)                  tile quantization
        filled  = tiles * splits / SMs                                        splits > 1 is split-K
        waves   = max(1, filled + last_wave_share * (ceil(filled) - filled))  wave quantization
        compute = 2 * rows * columns * SMs * waves * (k / splits + fill_depth) / (peak * efficiency)
        time    = floor + smooth_max(max(compute, shared, registers), L2, HBM, latency) + narrow loads

    Each memory level's term is its bytes over its bandwidth, and latency = k / splits * depth_s. `smooth_max` is the
    4-norm, a roofline with a rounded corner. Misaligned rows take 8 / alignment times as many loads into shared memory,
    and the SM waits for the extra ones. `Device.throttled_s` then stretches the time at the power limit.

    The levels are DeepFlow's (Ardalani et al. 2022). The constants are fitted to timed GEMMs, and are in
    hardware/architectures.toml.
    """
    chip, architecture, kernels = device.chip, device.chip.architecture, cores.kernels
    m, k, n, sms, (activation_width, weight_width) = gemm.m, gemm.k, gemm.n, chip.sm_count, gemm.widths
    tiles = gemm.batch * ceil_div(m, rows) * ceil_div(n, columns)
    # With fewer tiles than SMs, split-K cuts each tile along k. SMs run the pieces in waves, and the last is not full.
    splits = maximum(1.0, np.floor(minimum(sms / tiles, minimum(kernels.most_splits, k / SPLIT_DEPTH))))
    filled = tiles * splits / sms
    waves = maximum(1.0, filled + architecture.last_wave_share * (np.ceil(filled) - filled))
    depth = k / splits

    # The bytes that one SM moves for each step along k: loaded from L2, staged in shared memory and held in registers.
    # In a large tile, two groups of warps both read the longer side.
    loaded = minimum(rows, m) * activation_width + minimum(columns, n) * weight_width
    sides = rows * activation_width, columns * weight_width
    staged = sides[0] + sides[1] + where(rows * columns > ONE_GROUP_TILE, maximum(*sides), 0.0)
    held = 2 * rows * columns * register_elements_per_flop(device, m, k, n) * max(gemm.widths)
    steps, output = sms * waves * depth, gemm.output_bytes * splits
    flops_s: Num = cores.peak_flops_s * kernels.efficiency
    if cores.misaligned_flops_s:
        flops_s = where(gemm.alignment < ALIGNED_ELEMENTS, cores.misaligned_flops_s * kernels.efficiency, flops_s)
    narrow_loads_s = steps * loaded * ((ALIGNED_ELEMENTS / gemm.alignment - 1) / chip.shared_bytes_s)
    on_chip_s = {
        "compute": 2 * rows * columns * sms * waves * (depth + kernels.fill_depth) / flops_s,
        "shared": steps * staged / chip.shared_bytes_s,
        "registers": steps * held / chip.register_bytes_s,
    }
    by_dataflow = hbm_bytes_by_dataflow(device, gemm)
    hbm_bytes = reduce(minimum, by_dataflow.values())
    other_s = {
        "l2": (steps * loaded + output) / chip.l2_bytes_s,
        "hbm": device.hbm_s(hbm_bytes),
        "latency": depth * kernels.depth_s,
    }
    floor_s = architecture.gemm_floor_s + where(splits > 1, architecture.split_s, 0.0)
    traffic = {
        "registers": tiles * k * held,
        "shared": tiles * k * staged,
        "l2": tiles * k * loaded + output,
        "hbm": hbm_bytes,
    }
    flops = 2 * gemm.batch * m * k * n
    full_clock_s = floor_s + smooth_max(reduce(maximum, on_chip_s.values()), *other_s.values()) + narrow_loads_s
    on_chip_s["shared"] = on_chip_s["shared"] + narrow_loads_s
    time_s = device.throttled_s(full_clock_s, flops / flops_s, other_s["hbm"], kernels.power_ratio)

    def tiling() -> dict[str, Any]:
        stays = min(by_dataflow, key=lambda name: float(by_dataflow[name]))
        tile = {"rows": int(rows), "columns": int(columns), "splits": int(splits), "waves": float(filled)}
        return tile | {"stationary": stays, "innermost_loop": LOOPS[stays]}

    return Cost(time_s, flops, traffic, on_chip_s | other_s | {"launch": floor_s}, tiling)


def hbm_bytes_by_dataflow(device: Device, gemm: GemmShape) -> dict[str, Num]:
    """HBM bytes if a block of each matrix stays in L2. The other two are read, or summed into, once for each block."""
    m, k, n, room = gemm.m, gemm.k, gemm.n, device.chip.l2_bytes * USABLE_SHARE
    activations, weights, output = gemm.activation_bytes, gemm.weight_bytes, gemm.output_bytes

    def blocks(first: Num, second: Num, width: float) -> tuple[Num, Num]:
        """The number of blocks along each side of the resident matrix. A block is square, unless a side is short."""
        side = (room / width) ** 0.5
        area = side * side
        return maximum(1.0, first * minimum(second, side) / area), maximum(1.0, second * minimum(first, side) / area)

    def operand_stays(resident: Num, streamed: Num, length: Num, width: float) -> Num:
        whole_depth = resident + streamed * maximum(1.0, length * k * width / room) + output
        across, deep = blocks(length, k, width)
        return minimum(whole_depth, resident + streamed * across + output * (2 * deep - 1))

    along_m, along_n = blocks(m, n, ACCUMULATOR_BYTES)
    options = {
        "output": activations * along_n + weights * along_m + output,
        "weight": operand_stays(weights, activations, n, gemm.widths[1]),
        "activation": operand_stays(activations, weights, m, gemm.widths[0]),
    }
    dataflow = device.chip.dataflow
    return {name: size for name, size in options.items() if dataflow in ("best", name)}


def register_elements_per_flop(device: Device, m: Num, k: Num, n: Num) -> Num:
    """An x by y array streams two operands. The third stays in it for as many steps as the dataflow lets it."""
    x, y = device.chip.architecture.matrix_unit
    reuses = {"weight": ceil_div(m, x), "activation": ceil_div(n, x), "output": ceil_div(k, y)}
    reuse = reduce(maximum, (reuse for name, reuse in reuses.items() if device.chip.dataflow in ("best", name)))
    return (2 * y / x + 1 / reuse) / (2 * y - 1)
