"""One accelerator: its datasheet figures, and the constants of its architecture."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from flopcast.base.num import GIB
from flopcast.hardware.architecture import Architecture
from flopcast.job.schema import Dataflow, Degree, Section

Rate = Annotated[float, Meta(ge=1e9, le=1e24)]
Amount = Annotated[float, Meta(ge=0.01, le=1e9)]

RATES = {"bf16": "bf16_flops", "fp16": "fp16_flops", "fp8": "fp8_flops", "fp4": "fp4_flops", "int8": "int8_ops"}
MAX_GRID_CHIPS = 4096  # messages on a grid are routed link by link

# An H100 shows 79.65 GiB in nvidia-smi and 79.19 to a process (vLLM's start-up logs).
DRIVER_RESERVE_BYTES = 0.46 * GIB
LEAST_DRAM_BYTES = GIB  # a chip with less is taken to have SRAM alone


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
    memory_kind: Literal["dram", "sram"] | None = None
    sm_count: Degree | None = None
    boost_mhz: Amount | None = None
    l2_mb: Amount | None = None
    l1_plus_shared_kib_per_sm: Amount | None = None
    register_kib_per_sm: Amount | None = None
    l2_gb_s: Amount | None = None
    shared_gb_s: Amount | None = None
    register_gb_s: Amount | None = None
    dataflow: Dataflow | None = None
    scale_up_gb_s_per_direction: Amount | None = None
    host_link_gb_s: Amount | None = None
    domain_size: Degree | None = None
    power_w: Amount | None = None


class Nics(Struct, frozen=True):
    """The network cards of a part's usual node."""

    kind: str
    count: int
    gbps: float  # of one card


class Bridge(Struct, frozen=True):
    """The NVLink bridge that a PCIe card can take."""

    gpus: int
    gb_s: float  # of each card, per direction


class Chip(Struct, frozen=True, kw_only=True):
    name: str
    is_listed: bool  # it is a part in the catalogue, or is based on one
    departure: float  # the largest factor, up or down, between one of its rates and that part's; else 1
    architecture: Architecture
    peak_flops_s: dict[str, float]  # by the format of the matrix units
    vector_flops_s: float
    memory_bytes: float  # the driver's total
    memory_bytes_s: float
    has_dram: bool = True  # SRAM alone holds no driver, context or workspace
    sm_count: int
    dataflow: Dataflow
    register_bytes: float  # per SM
    shared_bytes: float  # per SM
    l2_bytes: float
    register_bytes_s: float  # summed over the SMs
    shared_bytes_s: float  # summed over the SMs
    l2_bytes_s: float
    scale_up_bytes_s: float  # per direction
    lacks_links: bool = False  # it is the user's own and names none, so a node's chips are joined by the host link
    host_link_bytes_s: float
    host_memory_bytes: float  # its share of its usual node's memory
    nics: Nics | None  # None is one for each GPU, at the architecture's rate
    bridge: Bridge | None
    domain_size: int | None
    power_w: float | None
    tdp_w: float  # what it is built to sustain, whatever limit `power_w` sets; infinite if that is not known
    limit_w_per_tflops: float  # the power limit, per 16-bit TFLOP/s of the part that it was set for
    clock_exponent: float = 0.5  # power goes roughly as the square of the clock: a 500 W H100 keeps 0.85 of its rate
    # These are set only for a chip that is derived from technology and budgets.
    grid_columns: int | None = None
    scale_up_hop_s: float | None = None
    scale_out_hop_s: float | None = None

    def overhead(self, size: float) -> float:
        """What a fixed allocation of a GPU's runtime takes here, in the unit of `size`."""
        return size if self.has_dram else 0.0

    @property
    def process_memory_bytes(self) -> float:
        return self.memory_bytes - self.overhead(DRIVER_RESERVE_BYTES)

    def capacity_bytes(self, non_framework_gib: float, headroom_bytes: float) -> float:
        """What a framework may allocate, beside the CUDA context and the user's headroom. Any job fits within this."""
        return self.process_memory_bytes - self.overhead(non_framework_gib * GIB) - headroom_bytes

    @property
    def is_pcie(self) -> bool:
        return self.architecture.link.startswith("pcie")

    @property
    def half_unit(self) -> Literal["bf16", "fp16"]:
        return "bf16" if "bf16" in self.peak_flops_s else "fp16"
