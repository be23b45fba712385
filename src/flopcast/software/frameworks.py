"""An RL framework as data: the stacks behind its trainers, its defaults, and what it spends between phases."""

from typing import Any

from msgspec import field, structs, to_builtins

from flopcast.base.bundled import bundled, merged
from flopcast.job.validate import checked
from flopcast.software.loader import Facts, Profiles
from flopcast.software.profile import Stack


class Backend(Facts, frozen=True, kw_only=True):
    stack: str  # the training stack whose kernels it runs
    train: dict[str, Any] = field(default_factory=dict)  # defaults for the fields of `train`
    moe_train: dict[str, Any] = field(default_factory=dict)  # further ones for MoE models
    overlay: dict[str, Any] = field(default_factory=dict)  # the keys of that stack in which it differs

    def overlaid(self, stack: Stack, name: str) -> Stack:
        own = checked(merged(to_builtins(stack), self.overlay), Stack, "software.trainers.overlay")
        return structs.replace(own, name=name)


class Backends(Facts, frozen=True, kw_only=True):
    fsdp: Backend
    megatron: Backend


class Evidence(Facts, frozen=True, kw_only=True):
    step_time_error: float = 0.5  # four in five measured steps lie within this share
    architectures: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # as workloads/rl/forecast.py names them
    most_gpus: int = 0


class Framework(Facts, frozen=True, kw_only=True):
    name: str
    description: str = ""
    trainers: Backends
    micro_batch_tokens: int  # the most that is tried, unless a sequence is longer
    max_batch_size: int | None = None  # where it is not the engine's own default
    always_offloads: bool = False  # a colocated trainer leaves the GPUs for every generation
    merges_lora: bool = True  # by default; otherwise its engine applies the adapters
    lacks: tuple[str, ...] = ()  # of the algorithms and the trainers, or "dynamic sampling"
    pads_critic: bool = False  # by default, under FSDP
    trainer_ratio: float = 1.0  # the time of its passes, over the stack's on fixed batches and a plain loss
    update_s: float = 0.0  # host time of each optimizer step: splitting its batch, and fetching its norm and metrics
    offload_ratio: float = 1.0  # the time of its copies to and from the host, over that of pinned memory
    multi_node_step_s: float = 0.0  # added to each step of an engine that spans nodes: Ray's RPCs and plain NCCL
    sync_tensor_s: float = 0.0  # host time to convert, hand over and load one tensor of a checkpoint
    switch_s: float  # a step's fixed time for the engine to sleep and wake, and for both sides to empty their caches
    reward_s: float  # for each rollout: a rule-based reward, its advantage, and the driver's copies
    evidence: Evidence = Evidence()


FRAMEWORKS = Profiles(
    "frameworks",
    "RL framework",
    Framework,
    lambda: bundled("software/frameworks.toml"),
    kept_evidence=("step_time_error",),
)
