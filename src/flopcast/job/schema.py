"""A job as users write it. `None` means left out: resolving a job fills those fields and says so."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

MAX_GPUS = 2**22
MAX_LAYERS = 2048
NO_CAP = 2**26  # the `train.seq_len` of an RL job that gives none

Degree = Annotated[int, Meta(ge=1, le=MAX_GPUS)]
Length = Annotated[int, Meta(ge=1, le=2**26)]
Top = Annotated[int, Meta(ge=1, le=1000)]  # how many plans a search lists
LayerCount = Annotated[int, Meta(ge=0, le=MAX_LAYERS)]

WeightType = Literal["fp32", "bf16", "fp16", "fp8"]
MasterType = Literal["fp32", "bf16", "fp16", "none"]
OptimizerType = Literal["fp32", "bf16", "fp16", "fp8", "int8"]
Optimizer = Literal["adam", "muon", "sgd", "adafactor"]
OptimizerKernel = Literal["fused", "foreach", "bitsandbytes"]
FrozenType = Literal["fp32", "bf16", "fp16", "fp8", "int8", "nf4", "gptq-int4"]
LoraModule = Literal["q", "k", "v", "o", "gate", "up", "down", "head", "experts"]
ShardingLibrary = Literal["fsdp", "fsdp2", "deepspeed"]
FusedKernel = Literal[
    "rms_norm", "rope", "swiglu", "cross_entropy", "linear_cross_entropy", "chunked_cross_entropy", "lora"
]
Topology = Literal["switch", "ring", "mesh", "torus", "grid"]
Dataflow = Literal["best", "weight", "activation", "output"]
GradientType = Literal["fp32", "bf16", "fp16"]
Attention = Literal["flash", "sdpa", "unfused", "eager"]
Schedule = Literal["1f1b", "interleaved", "gpipe", "zero-bubble", "dualpipe"]
Recompute = Literal["none", "selective", "full"]
CpStyle = Literal["ring", "all-to-all", "all-gather"]
TpStyle = Literal["1d", "summa", "summa-attention"]
MoeDispatch = Literal["all-gather", "all-to-all", "deepep", "hybridep"]
AxisOrder = Literal["tp-dp-pp", "tp-pp-dp", "dp-tp-pp", "dp-pp-tp", "pp-tp-dp", "pp-dp-tp"]
Offload = Literal["none", "optimizer", "parameters"]
Quantized = Literal["layers", "mlps-and-o-proj", "mlps", "experts"]
CacheType = Literal["bf16", "fp16", "fp8", "int8"]
Objective = Literal["causal", "dpo", "kto", "reward", "distillation"]
Padding = Literal["longest", "seq_len", "none"]
Routing = Literal["random", "round-robin", "least-loaded", "cache-aware"]
Statistic = Literal["mean", "p50", "p90", "p95", "p99"]

HourlyRate = Annotated[float, Meta(ge=0, le=1e8)]
Price = Annotated[float, Meta(ge=0, le=1e6)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=10**12, extra={"decimal": True})]
Images = Annotated[int, Meta(ge=0, le=2**14)]
Pixels = Annotated[int, Meta(ge=1, le=2**16)]
ImageSize = Pixels | Annotated[list[Pixels], Meta(min_length=2, max_length=2)]  # a square's side, or height and width
AudioSeconds = Annotated[float, Meta(ge=0, le=1e5)]
Duration = Annotated[float, Meta(ge=1e-6, le=1e7, extra={"seconds": True})]
Pause = Annotated[float, Meta(ge=0, le=1e5, extra={"seconds": True})]


class Section(Struct, frozen=True, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """A part of a job. A field that is left out stays out when the job is written."""


class TierSpec(Section, frozen=True, kw_only=True):
    gpus: Degree | None = None
    gb_s_per_gpu: Annotated[float, Meta(ge=0.001, le=1e9)]
    topology: Topology | None = None
    link: str | None = None
    latency_us: Annotated[float, Meta(ge=0, le=1e7)] | None = None
    oversubscription: Annotated[float, Meta(ge=1, le=1e6)] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=16)] | None = None
    columns: Degree | None = None
    in_switch_sums: bool | None = None


class Ownership(Section, frozen=True, kw_only=True):
    """What it costs to own a GPU, with its share of the host and the network."""

    purchase_usd: Annotated[float, Meta(ge=0, le=1e9)]
    years: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    usd_per_kwh: Annotated[float, Meta(ge=0, le=10)] | None = None
    facility_usd_per_kw_month: Annotated[float, Meta(ge=0, le=1e5)] | None = None
    utilization: Annotated[float, Meta(ge=0.01, le=1)] | None = None


class System(Section, frozen=True, kw_only=True):
    gpu: str | dict[str, Any]
    instance: str | None = None
    nodes: Degree | None = None  # checking a job turns it into `gpus`
    gpus: Degree | None = None
    gpus_per_node: Degree | None = None
    peer_access: bool | None = None
    nvlink_bridges: bool | None = None
    nvlink_domain: Degree | None = None
    scale_out: str | None = None
    scale_out_gbps_per_gpu: Annotated[float, Meta(ge=0.01, le=1e9)] | None = None
    nics_per_node: Degree | None = None
    oversubscription: Annotated[float, Meta(ge=1, le=1e6)] | None = None
    rails: bool | None = None
    tiers: list[TierSpec] | None = None
    latency_ratio: Annotated[float, Meta(ge=0.001, le=1000)] | None = None  # multiplies every delay of the network
    host_memory_gb: Annotated[float, Meta(ge=0.01, le=1e9)] | None = None
    host_memory_gb_s: Annotated[float, Meta(ge=0.01, le=1e9)] | None = None
    headroom_gib: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    usd_per_gpu_hour: Price | None = None
    gpu_mtbf_hours: Annotated[float, Meta(ge=0.001, le=1e15)] | None = None
    restart_s: Annotated[float, Meta(ge=0, le=1e7)] | None = None
    storage_gb_s: Annotated[float, Meta(ge=0.001, le=1e9)] | None = None
    pue: Annotated[float, Meta(ge=1, le=10)] | None = None
    carbon_g_per_kwh: Annotated[float, Meta(ge=0, le=1e4)] | None = None
    host_power_w: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    megawatts: Annotated[float, Meta(ge=1e-4, le=1e5)] | None = None  # checking a job fills `gpus` from it
    ownership: Ownership | None = None  # and `usd_per_gpu_hour` from this

    @property
    def in_facility(self) -> bool:
        return bool(self.megawatts or self.ownership or self.host_power_w is not None)


class Lengths(Section, frozen=True, kw_only=True):
    """Of a dataset's examples: a mean and a spread, or a histogram."""

    mean: Length | None = None
    spread: Annotated[float, Meta(ge=0, le=4)] | None = None
    tokens: Annotated[list[Length], Meta(min_length=1)] | None = None
    counts: list[Count] | None = None
    shorter_share: Share | None = None


class Train(Section, frozen=True, kw_only=True):
    seq_len: Length
    target_len: Length | None = None
    text_len: Length | None = None
    images: Images | None = None
    image_size: ImageSize | None = None
    audio_s: AudioSeconds | None = None
    frozen_towers: bool | list[Literal["vision", "audio", "projector", "text"]] | None = None
    global_batch: Length | None = None
    batch_tokens: Annotated[int, Meta(ge=1, le=2**40)] | None = None
    tokens: Annotated[int, Meta(ge=1, le=10**18, extra={"decimal": True})] | None = None
    examples: Count | None = None
    epochs: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    steps: Count | None = None
    lengths: str | Lengths | None = None
    packing: bool | Literal["wrapped", "unmasked"] | None = None
    padding: Padding | None = None
    pad_to_multiple_of: Length | None = None
    group_by_length: bool | None = None
    objective: Objective | None = None
    precomputed_reference: bool | None = None
    teacher: str | dict[str, Any] | None = None
    precision: str | None = None
    attention: Attention | None = None
    attention_dtype: Literal["fp8"] | None = None
    weight_dtype: WeightType | None = None
    grad_dtype: GradientType | None = None
    master_dtype: MasterType | None = None
    optimizer_dtype: OptimizerType | None = None
    optimizer: Optimizer | None = None
    lora_rank: Annotated[int, Meta(ge=1, le=2**16)] | None = None
    lora_targets: Literal["all", "attention"] | None = None
    lora_modules: list[LoraModule] | None = None
    lora_dropout: Annotated[float, Meta(ge=0, le=0.99)] | None = None
    lora_dtype: GradientType | None = None
    modules_to_save: list[Literal["embedding", "norms", "head"]] | None = None
    modules_to_save_dtype: GradientType | None = None
    frozen_dtype: FrozenType | None = None
    autocast: bool | None = None
    sharding_library: ShardingLibrary | None = None
    fused_kernels: list[FusedKernel] | None = None
    optimizer_kernel: OptimizerKernel | None = None
    reentrant_checkpointing: bool | None = None
    checkpoint_keeps: list[Literal["qkv", "attention", "o", "up", "down"]] | None = None
    expert_imbalance: Annotated[float, Meta(ge=1, le=1e4)] | None = None
    moe_dispatch: MoeDispatch | None = None
    capacity_factor: Annotated[float, Meta(ge=0.01, le=1e4)] | None = None
    loss_chunks: Annotated[int, Meta(ge=1, le=2**16)] | None = None
    dropout: bool | None = None
    fused_cross_entropy: bool | None = None
    compiled: bool | None = None
    cuda_graphs: bool | Literal["layers"] | None = None
    clip_gradients: bool | None = None
    failures: bool | None = None
    checkpoint_interval_s: Annotated[float, Meta(ge=0.001, le=1e9)] | None = None
    checkpoint_write_s: Annotated[float, Meta(ge=0, le=1e7)] | None = None


class Offer(Section, frozen=True, kw_only=True):
    gpu: str | dict[str, Any]
    usd_per_gpu_hour: Price | None = None


class Serve(Section, frozen=True, kw_only=True):
    input_len: Length | None = None
    output_len: Length | None = None
    images: Images | None = None
    image_size: ImageSize | None = None
    audio_s: AudioSeconds | None = None
    length_spread: Annotated[float, Meta(ge=0, le=4)] | None = None
    length_distribution: Literal["uniform", "lognormal"] | None = None
    concurrency: Degree | Literal["max"] | None = None
    rate: Annotated[float, Meta(ge=1e-6, le=1e8)] | None = None
    trace: str | None = None
    requests: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**32)] | None = None
    batching: Literal["continuous", "static"] | None = None
    weights: str | None = None
    quantized: Quantized | None = None
    kv_cache: CacheType | None = None
    max_batch_tokens: Annotated[int, Meta(ge=32, le=2**26)] | None = None
    max_batch_size: Degree | None = None
    max_model_len: Length | None = None
    gpu_memory_utilization: Annotated[float, Meta(ge=0.01, le=1)] | None = None
    poll_steps: Annotated[int, Meta(ge=1, le=10**4)] | None = None
    cuda_graphs: bool | None = None
    expert_skew: Annotated[float, Meta(ge=0, le=10)] | None = None
    moe_dispatch: Literal["all-to-all", "all-gather"] | None = None
    redundant_experts: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    prefix_hit_rate: Share | None = None
    shared_prefix_len: Annotated[int, Meta(ge=0, le=2**26)] | None = None
    prefix_groups: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    turns: Annotated[int, Meta(ge=1, le=256)] | None = None
    think_time_s: Pause | None = None
    routing: Routing | None = None
    prefix_caching: bool | None = None
    kv_offload_gb: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    draft_tokens: Annotated[int, Meta(ge=0, le=64)] | None = None
    draft_acceptance: Share | None = None
    draft_layers: LayerCount | None = None
    # For a search.
    max_ttft_s: Duration | None = None
    max_tpot_s: Duration | None = None
    limits_on: Statistic | None = None
    spare_capacity: Annotated[float, Meta(ge=0, le=0.9)] | None = None
    disaggregated: bool | None = None
    other_gpus: list[Offer] | None = None
    other_weights: Annotated[list[str], Meta(max_length=8)] | None = None
    other_kv_caches: Annotated[list[CacheType], Meta(max_length=4)] | None = None
    hourly_rates: Annotated[list[HourlyRate], Meta(min_length=2, max_length=744)] | None = None


class Rl(Section, frozen=True, kw_only=True):
    """Reinforcement learning. `train` and `plan` are then the trainer's."""

    algorithm: Literal["grpo", "dapo", "ppo"] | None = None
    trainer: Literal["fsdp", "megatron"] | None = None
    engine: str | None = None
    steps: Count | None = None
    # The rollouts of one step.
    rollouts: Annotated[int, Meta(ge=1, le=2**20)]
    group_size: Annotated[int, Meta(ge=1, le=2**12)] | None = None
    oversampling: Annotated[float, Meta(ge=1, le=64)] | None = None
    prompt_len: Length
    response_len: Length | None = None
    response_spread: Annotated[float, Meta(ge=0, le=4)] | None = None
    longest_response: Length | None = None
    turns: Annotated[int, Meta(ge=1, le=256)] | None = None
    tool_time_s: Pause | None = None
    tool_len: Annotated[int, Meta(ge=0, le=2**26)] | None = None
    reward_time_s: Pause | None = None
    # Where and when they are generated.
    colocated: bool | None = None
    generation_gpus: Degree | None = None
    steps_off_policy: Annotated[int, Meta(ge=0, le=64)] | None = None
    generation_tp: Degree | None = None
    generation_ep: Degree | None = None
    generation_attention_dp: bool | None = None
    generation_weights: str | None = None
    generation_kv_cache: CacheType | None = None
    generation_cuda_graphs: bool | None = None
    max_batch_size: Degree | None = None
    gpu_memory_utilization: Annotated[float, Meta(ge=0.01, le=1)] | None = None
    engine_sleeps: bool | None = None
    merge_lora: bool | None = None
    # What the trainer does with them.
    micro_batch_tokens: Length | None = None
    offload_between_phases: bool | None = None
    log_probs: bool | None = None
    reference: bool | None = None
    update_epochs: Annotated[int, Meta(ge=1, le=1000)] | None = None
    padded: bool | None = None
    padded_critic: bool | None = None


class Placement(Section, frozen=True, kw_only=True):
    """How many ranks of each axis share an NVLink domain."""

    tp: Degree = 1
    cp: Degree = 1
    dp: Degree = 1
    pp: Degree = 1


class Split(Section, frozen=True, kw_only=True):
    """The fields of a plan that split a pool of GPUs for serving."""

    dp: Degree | None = None
    tp: Degree | None = None
    pp: Annotated[int, Meta(ge=1, le=512)] | None = None
    ep: Degree | None = None
    expert_tp: Degree | None = None
    attention_dp: bool | None = None
    ep_overlap: bool | None = None


class PrefillSplit(Split, frozen=True, kw_only=True):
    gpu: str | dict[str, Any] | None = None
    usd_per_gpu_hour: Price | None = None


class Plan(Split, frozen=True, kw_only=True):
    prefill: PrefillSplit | None = None  # a pool for prompts alone; the plan's own GPUs then only decode
    cp: Degree | None = None
    micro_batch: Length | None = None
    schedule: Schedule | None = None
    virtual_stages: Annotated[int, Meta(ge=1, le=256)] | None = None
    stage_layers: list[LayerCount] | None = None
    zero: Annotated[int, Meta(ge=0, le=3)] | None = None
    shard_group: Degree | None = None
    recompute: Recompute | None = None
    recompute_layers: LayerCount | None = None
    sequence_parallel: bool | None = None
    cp_style: CpStyle | None = None
    tp_overlap: bool | None = None
    dp_overlap: bool | None = None
    tp_style: TpStyle | None = None
    panels: Annotated[int, Meta(ge=1, le=2**16)] | None = None
    placement: Placement | None = None
    order: AxisOrder | None = None  # nearest first; cp lies just inside dp
    offload: Offload | None = None
    offload_activations: bool | None = None


def model_parallel_gpus(plan: Plan) -> int:
    """The GPUs that one copy of the model is split over. A degree that is left out counts as 1."""
    return (plan.tp or 1) * (plan.pp or 1) * (plan.cp or 1)


class Job(Section, frozen=True, kw_only=True):
    """A job has `train`, `rl`, `serve` or `kernel`. A section may be a dict; `predict` and `search` check both."""

    model: str | dict[str, Any] | None = None
    system: System
    software: str | dict[str, Any] | None = None
    train: Train | None = None
    rl: Rl | None = None
    serve: Serve | None = None
    kernel: Any = None  # one of the records in job/kernels.py
    plan: Plan = Plan()
    research: bool | None = None  # a search also tries what the software cannot launch
    calibration: str | dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        """As a job file has it, without the fields that are left out."""
        plain: dict[str, Any] = to_builtins(self)
        return plain

    def __or__(self, changes: Mapping[str, Any]) -> "Job":
        """A checked copy with other values, as `{"plan.tp": 2}` or `{"plan": {"tp": 2}}`. None leaves a field out."""
        from flopcast.job.edit import dotted, edited

        return edited(self, dotted(changes, "job")) if isinstance(changes, Mapping) else NotImplemented
