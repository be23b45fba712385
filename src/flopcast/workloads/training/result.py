"""What a training forecast returns. docs/results.md explains each key."""

from typing import Any

from msgspec import field

from flopcast.job.schema import Job
from flopcast.job.versions import current_version
from flopcast.results.result import Result

PredictionFields = dict[str, Any]  # some of the arguments of `Prediction`, which refuses a key that it lacks


class Stage(Result, frozen=True, kw_only=True):
    """One GPU of the pipeline."""

    layers: int
    state_gib: float
    peak_memory_gib: float
    peak_reserved_gib: float


class Prediction(Result, frozen=True, kw_only=True):
    """The forecast of one training plan. docs/results.md explains each key."""

    model_name: str
    gpu_name: str
    fits: bool
    memory_is_tight: bool  # it fits, but by less than the margin that a default search keeps

    step_time_s: float  # of a tuned run
    typical_step_time_s: float  # the median on clusters that the fit has not seen
    step_time_range_s: tuple[float, float]
    step_breakdown_s: dict[str, float]
    limited_by: str
    tokens_per_s: float
    tokens_per_s_per_mw: float | None = None
    mfu: float
    mfu_peak_flops: float
    model_flops_per_token: float
    parameters: int
    active_parameters: int
    trained_parameters: int

    peak_memory_gib: float
    peak_reserved_gib: float
    non_framework_gib: float
    usable_memory_gib: float
    memory_margin_gib: float
    memory_breakdown_gib: dict[str, float]
    worst_stage: int
    stages: list[Stage]
    host_memory_gib: float | None = None
    usable_host_memory_gib: float | None = None

    padding_share: float | None = None
    worst_batch_tokens: int | None = None
    cut_share: float | None = None
    cut_examples: int | None = None

    steps: int | None = None
    tokens: int | None = None
    hours: float | None = None
    days: float | None = None
    gpu_hours: float | None = None
    cost_usd: float | None = None
    goodput: float | None = None
    run_breakdown_days: dict[str, float] | None = None
    mtbf_hours: float | None = None
    failures: float | None = None
    checkpoint_gib: float | None = None
    checkpoint_write_s: float | None = None
    checkpoint_interval_s: float | None = None
    energy_kwh: float | None = None
    energy_breakdown_kwh: dict[str, float] | None = None
    gpu_power_w: float | None = None
    carbon_kg: float | None = None

    too_close_to_call: bool | None = None  # in a search: it may really be as fast as the winner

    job: Job
    assumed: list[str]
    warnings: list[str]
    format_version: int = field(default_factory=current_version)

    @property
    def needed_gib(self) -> float:
        """On the fullest GPU: the allocator's reserve, the CUDA context and the communication buffers."""
        return self.peak_reserved_gib + self.non_framework_gib

    @property
    def free_gib(self) -> float:
        """On the fullest GPU. It is negative when the plan overflows."""
        return self.usable_memory_gib - self.needed_gib

    @property
    def overflows_host(self) -> bool:
        return (self.host_memory_gib or 0) > (self.usable_host_memory_gib or 0)

    @property
    def is_safe(self) -> bool:
        """It keeps the headroom that the job asks for or, without one, the default margin."""
        return self.fits and not (self.memory_is_tight and self.job.system.headroom_gib is None)
