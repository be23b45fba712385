"""What an RL forecast and an RL search return."""

from msgspec import field

from flopcast.job.schema import Job
from flopcast.job.versions import current_version
from flopcast.results.result import Result

# The keys of `phases_s`, in the order in which they run, and their names for people.
PHASES = {
    "weight_sync": "weight sync",
    "generation": "generation",
    "rewards": "rewards",
    "log_probs": "log-probabilities",
    "reference": "reference",
    "values": "values",
    "critic_update": "critic update",
    "update": "update",
}


class RlPrediction(Result, frozen=True, kw_only=True):
    """The forecast of one arrangement of an RL job. docs/rl.md explains each key."""

    model_name: str
    gpu_name: str
    gpus: int
    training_gpus: int
    generation_gpus: int
    fits: bool
    memory_is_tight: bool

    # An engine that does not fit leaves these out.
    step_time_s: float | None = None
    step_time_range_s: tuple[float, float] | None = None
    phases_s: dict[str, float] | None = None
    switching_s: float | None = None
    tail_s: float | None = None
    idle_share: float | None = None
    limited_by: str | None = None
    tokens_per_s: float | None = None
    preemptions: int | None = None
    hours: float | None = None
    days: float | None = None
    gpu_hours: float | None = None
    cost_usd: float | None = None

    steps: int
    memory_gib: dict[str, float]
    usable_memory_gib: float
    host_memory_gib: float
    usable_host_memory_gib: float
    kv_cache_tokens: int

    job: Job
    assumed: list[str]
    warnings: list[str]
    format_version: int = field(default_factory=current_version)

    @property
    def is_safe(self) -> bool:
        return self.fits and not self.memory_is_tight


class RlChange(RlPrediction, frozen=True, kw_only=True):
    """The best arrangement of a changed job."""

    change: str
    settings: list[str]  # as `--set` takes them
    speedup: float | None = None  # of a step, if the job itself fits


class RlSearchResult(Result, frozen=True, kw_only=True):
    """The best arrangements for an RL job. docs/rl.md explains each key."""

    plans: list[RlPrediction]  # best first; empty when nothing fits
    gains: list[RlChange] | None = None  # changes to the run itself, and what each gains
    closest: RlPrediction | None = None  # when nothing fits, the arrangement that needs the least memory
    fixes: list[RlChange] | None = None  # when nothing fits, nearby jobs that do, cheapest first
    layouts: int
    seconds: float
    warnings: list[str]
