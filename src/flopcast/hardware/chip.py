"""One accelerator: its datasheet figures, and the constants of its architecture."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from flopcast.job.schema import Degree, Section
from flopcast.num import GIB

Rate = Annotated[float, Meta(ge=1e9, le=1e24)]
Amount = Annotated[float, Meta(ge=0.01, le=1e9)]
AttentionKernel = Literal["cudnn", "flash2", "triton"]

# An H100 shows 79.65 GiB in nvidia-smi and 79.19 to a process (vLLM's start-up logs).
DRIVER_RESERVE_BYTES = 0.46 * GIB


class Figures(Section, frozen=True, kw_only=True):
    """A chip as the catalogue and users describe it. docs/reference.md gives the meaning of each key."""

    base: str | None = None
    name: str | None = None
    architecture: str | None = None
    bf16_flops: Rate | None = None
    fp16_flops: Rate | None = None
    fp8_flops: Rate | None = None
    fp4_flops: Rate | None = None
    int8_ops: Rate | None = None
    vector_fp32_flops: Rate | None = None
    memory_gb: Amount | None = None
    usable_gib: Amount | None = None
    memory_gb_s: Amount | None = None
    sm_count: Degree | None = None
    l2_mb: Amount | None = None
    l1_plus_shared_kib_per_sm: Amount | None = None
    scale_up_gb_s_per_direction: Amount | None = None
    host_link_gb_s: Amount | None = None
    domain_size: Degree | None = None
    power_w: Amount | None = None


class Architecture(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    matmul_efficiency: float  # share of the peak rate that large products sustain in a training run
    memory_efficiency: float  # share of the memory bandwidth that a streaming kernel gets
    kernel_floor_s: float  # GPU time of a kernel that does nothing
    cudnn_attention_efficiency: float  # share of the peak rate inside each flash kernel's main loop
    flash2_attention_efficiency: float
    triton_attention_efficiency: float
    straggler_share: float  # how much longer a step waits for its slowest GPU, for each doubling beyond a node
    link_efficiency: float  # share of the scale-up bandwidth that a large collective gets
    link_topology: Literal["switch", "mesh", "torus"]
    collective_floor_s: float  # time of an empty collective
    large_message_start_s: float  # what a collective pays to reach the full bandwidth
    link_hop_s: float  # delay of one ring step inside a domain
    # The usual values, for a chip or a job that does not give its own.
    host_link_gb_s: float
    sm_count: int
    gpus_per_node: int
    scale_out_gbps_per_gpu: float

    def attention_efficiency(self, kernel: AttentionKernel) -> float:
        return float(getattr(self, f"{kernel}_attention_efficiency"))


class Chip(Struct, frozen=True, kw_only=True):
    name: str
    architecture: Architecture
    peak_flops_s: dict[str, float]  # by number format
    vector_flops_s: float
    memory_bytes: float  # the driver's total
    memory_bytes_s: float
    sm_count: int
    scale_up_bytes_s: float  # per direction
    host_link_bytes_s: float
    domain_size: int | None
    power_w: float | None
    power_share: float  # the power limit over the part's rated one, at most 1

    @property
    def process_memory_bytes(self) -> float:
        return max(0.0, self.memory_bytes - DRIVER_RESERVE_BYTES)

    @property
    def sustained_share(self) -> float:
        """Clock under a lowered power limit. Power goes roughly as its square: a 500 W H100 keeps 0.85."""
        return float(self.power_share**0.5)
