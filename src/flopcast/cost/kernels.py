"""How long one kernel takes: a launch floor, then the slower of its arithmetic and its memory traffic."""

from msgspec import Struct

from flopcast.hardware.chip import AttentionKernel, Chip
from flopcast.num import Num, ceil_div, maximum, minimum, smooth_max

TILE = 128.0  # rows and columns of the output that one SM works on at a time
FILL_DEPTH = 128.0  # loading a tile's first operands and storing its result take as long as this much more k
SPLIT_DEPTH = 4096.0  # deeper products are split along k, which shortens their last wave
ATTENTION_BACKWARD_RATIO = 2.5  # five products against two: the scores are computed again (Dao 2023)
ATTENTION_FILL_KEYS = 256.0  # a row of queries starts, ends and crosses the diagonal at the cost of two key tiles


class Device(Struct, frozen=True, kw_only=True):
    """The rates that kernels reach on one chip, in one number format."""

    matmul_flops_s: float
    attention_flops_s: float
    vector_flops_s: float
    memory_bytes_s: float
    sm_count: int
    floor_s: float


def device_of(chip: Chip, precision: str, attention: AttentionKernel) -> Device:
    architecture = chip.architecture
    sustained_flops_s = chip.peak_flops_s[precision] * chip.sustained_share
    return Device(
        matmul_flops_s=sustained_flops_s * architecture.matmul_efficiency,
        attention_flops_s=sustained_flops_s * architecture.attention_efficiency(attention),
        vector_flops_s=chip.vector_flops_s,
        memory_bytes_s=chip.memory_bytes_s * architecture.memory_efficiency,
        sm_count=chip.sm_count,
        floor_s=architecture.kernel_floor_s,
    )


def matmul_s(device: Device, m: Num, k: Num, n: Num, moved_bytes: Num, batch: Num = 1.0) -> Num:
    """Whole tiles are computed, and on average half of the SMs stand idle during the last wave."""
    rows, columns = ceil_div(m, TILE / 2) / 2, ceil_div(n, TILE / 2) / 2  # an edge takes a half-size tile
    depth = batch * rows * columns * (k + FILL_DEPTH) + device.sm_count / 2 * minimum(k, SPLIT_DEPTH)
    compute_s = 2 * TILE * TILE * depth / device.matmul_flops_s
    return device.floor_s + smooth_max(compute_s, moved_bytes / device.memory_bytes_s)


def flash_attention_s(
    device: Device,
    rows: Num,
    keys: Num,
    widths: Num,
    moved_bytes: Num,
    *,
    calls: Num = 1.0,
    backward: bool = False,
) -> Num:
    """`rows` queries over all heads each see `keys` keys; `widths` is the key's head size plus the value's."""
    flops = 2 * rows * (keys + calls * ATTENTION_FILL_KEYS) * widths
    compute_s = (ATTENTION_BACKWARD_RATIO if backward else 1.0) * flops / device.attention_flops_s
    return calls * device.floor_s + smooth_max(compute_s, moved_bytes / device.memory_bytes_s)


def streaming_s(device: Device, moved_bytes: Num, flops: Num = 0.0) -> Num:
    return device.floor_s + maximum(flops / device.vector_flops_s, moved_bytes / device.memory_bytes_s)
