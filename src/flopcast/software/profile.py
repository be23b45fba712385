"""A training stack as data. Each file in profiles/ fills these records; what it leaves out takes the default."""

from typing import Any, Literal, get_args

from msgspec import field, structs

from flopcast.job.schema import (
    Attention,
    CpStyle,
    GradientType,
    MasterType,
    MoeDispatch,
    OptimizerKernel,
    OptimizerType,
    Recompute,
    Schedule,
    ShardingLibrary,
    TpStyle,
    Train,
    WeightType,
)
from flopcast.software.library import AttentionKind, Library, load_library
from flopcast.software.loader import Facts

# What a checkpointed layer computes again; lower/recompute.py has the rule for each.
RecomputePolicy = Literal[
    "attention",
    "small ops",
    "layer",
    "layer but unused results",
    "layer but qkv",
    "layer but its last matmul",
    "layer but attention and every second matmul",
    "layer but attention and matmuls",
]
Part = Literal["weights", "gradients", "master", "moments"]
Tool = Literal["megatron", "torchtitan", "deepspeed", "nanotron", "transformers"]


class Defaults(Facts, frozen=True, kw_only=True):
    """For the fields of `train` that a job leaves out."""

    attention: Attention = "flash"
    weight_dtype: WeightType | None = None  # None is the job's 16-bit format, as for gradients
    grad_dtype: GradientType | None = None
    master_dtype: MasterType = "fp32"
    optimizer_dtype: OptimizerType = "fp32"
    loss_chunks: int = 1
    dropout: bool = False
    fused_cross_entropy: bool = False
    compiled: bool = False
    plain_if_whole_loss: bool = False  # a job that sets loss_chunks to 1 is not fused or compiled, unless it says so
    # workloads/training/choices.py has the plans that rule these two out.
    layer_graphs_on: tuple[str, ...] = ()  # the architectures on which cuda_graphs is `layers`
    fp8_weights_under: tuple[str, ...] = ()  # the precisions under which weight_dtype is fp8


class Kernels(Facts, frozen=True, kw_only=True):
    library: str  # a table of software/libraries.toml
    attention: AttentionKind | None = None  # where it is not the library's own
    caches_weight_casts: bool = False  # low-precision weights are cast once a step, not in every micro-batch
    merges_projections: bool = True  # Q, K and V are one GEMM, and so are gate and up
    copies_for_attention: bool = False  # Q, K, V and the output are copied to and from the flash kernel's layout
    fuses_pointwise: bool = False  # without a compiler
    unfused_rms_norm: bool = False  # without a compiler it is several ops, which keep an fp32 copy of the input
    keeps_gathered_inputs: bool = False  # otherwise it keeps the shard, and gathers again going backward
    keeps_gathered_keys: bool = False  # all-gather cp keeps the gathered K and V for the backward pass
    keeps_expert_outputs: bool = False  # the router's weights scale them, not the experts' hidden units
    # Every shape is fixed at compile time. Under a capacity factor, GEMMs with one-hot masks then move the tokens to
    # their experts and back. Without one, each GPU's experts get a buffer for the worst routing.
    static_expert_shapes: bool = False
    pads_vocab: bool = False  # to a size that keeps the LM head's GEMMs aligned
    misaligned_bf16_on_vector_units: bool = False  # its cuBLAS has no tensor-core kernel for such GEMMs
    fused_softmax_keys: int = 0  # the longest row that Megatron's fused softmax takes; 0 if the stack has another
    selective: RecomputePolicy = "attention"
    selective_with_experts: RecomputePolicy | None = None  # for MoE models, where it differs
    full: RecomputePolicy = "layer"
    eager_traffic_ratio: float = 1.0  # bytes that uncompiled pointwise ops move, over the least possible
    eager_flops: float = 0.0  # their instructions for each element that they move, as FLOPs at the vector units' peak
    compiled_traffic_ratio: float = 1.0  # for pointwise ops and casts under train.compiled
    scores_traffic_ratio: float = 1.0  # for the softmax and dropout of unfused attention
    fp4_time_ratio: float = 1.0  # of its fp4 GEMMs, over the inference kernels that were timed
    split_attention_share: float = 0.0  # the time that attention gains when cp cuts it into many calls to be merged
    unfused_loss_traffic_bytes: float = 30.0  # per logit, both passes
    # By frozen_dtype: the bytes that dequantising a weight moves, over one read and one write.
    dequantise_ratio: dict[str, float] = field(default_factory=dict)
    nf4_flops: float = 2.0  # the vector units' time to decode one nf4 weight, as FLOPs at their peak
    weight_copy_bytes: float = 0.0  # per parameter and micro-batch: casts, copies, gradient accumulation
    launch_s: float  # host time per kernel
    collective_launch_s: float  # host time per collective
    optimizer_traffic_ratio: float = 1.0  # bytes that clipping and the update move, over the least possible
    routing_s: float = 1e-3  # host time per MoE layer and pass: sorting tokens, and waiting for their counts
    expert_launch_s: float = 0.0  # host time per local expert and GEMM, unless one kernel serves them all
    expert_gap_s: float = 0.0  # GPU time that each of those launches loses, as its first wave fills and its last drains
    # The modules of software/eager.toml that it leaves unfused, each with a pattern for the model types.
    eager_modules: dict[str, str] = field(default_factory=dict)


class Overlap(Facts, frozen=True, kw_only=True):
    """The share of each kind of communication that may overlap computation, if that lasts long enough."""

    tp_chunked: float = 0.0  # gathers and scatters cut into pieces that interleave with their GEMM
    tp_backward: float = 0.0  # collectives beside the GEMM that does not need them
    cp_ring: float = 0.0
    pipeline_sends: float = 0.0
    dp: float = 0.0
    prefetch: float | None = None  # ZeRO's gathers and scatters in every pass, if not as `dp`
    ep: float = 0.7  # all-to-alls beside another micro-batch's kernels, which lose SMs to them; a judgement


class Traffic(Facts, frozen=True, kw_only=True):
    all_reduces_under_zero: tuple[
        int, ...
    ] = ()  # the ZeRO stages at which it all-reduces where a reduce-scatter would do
    syncs_every_micro_batch: bool = False  # without a pipeline, even what could wait for the end of the step
    defers_replica_sum: bool = False  # except for the all-reduce between shard groups
    pipeline_keeps_gathered: bool = False  # under a pipeline, ZeRO 2 and 3 gather and reduce once a step
    gathered_recipes: tuple[str, ...] = ()  # inputs under sequence parallelism travel in these, and so do fp32 weights
    splits_pipeline_sends: bool = False  # each tp rank sends a slice, and the receivers gather them
    deduplicates_tokens: bool = False  # moe_dispatch is DeepEP or HybridEP by default, on GPUs that have them
    serial_collectives: bool = False  # one runs at a time, so ZeRO cannot prefetch across the experts' all-to-alls
    bucket_parameters_per_replica: float = 0.0  # layers share a collective up to this size, so long rings stay busy
    dp_nics_per_domain: float | None = None  # the most NICs' worth that a data-parallel ring gets


class State(Facts, frozen=True, kw_only=True):
    """One tensor that is kept for every parameter, between steps."""

    part: Part
    bytes: float | None = None  # None takes the job's type for that part
    typed_as: Part | None = None  # takes the job's type for this other part
    sharded_from: int = 4  # the first ZeRO stage that shards it
    only_zero: tuple[int, ...] | None = None  # if set, it exists only at these stages, with replicas
    beside_fp32: bool = False  # it exists only where the job keeps that part in fp32


class Memory(Facts, frozen=True, kw_only=True):
    state: tuple[State, ...]
    unfused_loss_bytes: float = 8.0  # per logit, at the peak
    fused_loss_bytes: float = 2.0  # the 16-bit logits become their gradient in place
    plans_buffers: bool = False  # a compiler gives each buffer its memory only from its first use to its last
    weight_gradient_scratch: bool = False  # a 16-bit buffer for each distinct weight
    bucket_bytes: float = 0.0  # flat buffers for reducing gradients under ZeRO 2 and 3
    workspace_gib: float = 0.0  # libraries' scratch, which stays between steps
    gather_buffers: float = 0.0  # whole hidden states that stay allocated, for the gathers of sequence parallelism
    receive_buffers: bool = False  # every micro-batch has its own, for each chunk's input and its output's gradient
    zero_1_freed_bytes: float = 0.0  # per parameter: gradient copies that exist between steps, but not at the peak
    allocator_slack: float = 0.1  # reserved beyond allocated, as a share of what one micro-batch needs
    in_flight_slack: float = 0.1  # as a share of the activations of a pipeline's other micro-batches
    most_slack_layers: float = 1e6  # the activations of further layers have `in_flight_slack` too
    logits_slack: float = 0.0  # further slack, as a share of the logits: freed blocks of theirs that others have split
    state_slack: float = 0.01  # as a share of the weights, gradients and optimizer state
    held_blocks_per_layer: float = 0.0  # whole hidden states that the allocator keeps for tp's stream, if in flight
    most_held_blocks: float = 0.0
    gpu_pool_share: float = 1.0  # of a GPU's memory: the most that the framework's allocator ever takes
    non_framework_gib: float = 1.5  # the CUDA context and communication buffers


class Launch(Facts, frozen=True, kw_only=True):
    """The plans that the stack can start."""

    tool: Tool | None = None  # whose own rules apply too, from workloads/training/launch/
    release: float | None = None  # of the tool, where a built-in profile has two
    precisions: tuple[str, ...] = ()  # beyond bf16 and fp16
    axes: tuple[Literal["tp", "pp", "cp", "ep"], ...] = ()
    zero: tuple[int, ...] = (0,)
    zero_with_pipeline: tuple[int, ...] = (0,)
    zero_with_shard_group: tuple[int, ...] = ()
    zero_with_dp_overlap: tuple[int, ...] = (0, 1, 2, 3)
    schedules: tuple[Schedule, ...] = ("1f1b",)
    cp_styles: tuple[CpStyle, ...] = ()
    recompute: tuple[Recompute, ...] = ("none", "full")
    partial_recompute: bool = False
    uneven_stages: bool = False
    splits_by_weights: bool = False  # it cuts a pipeline by nanotron's rule, and takes no other split
    runs_stock_models: bool = False  # those of transformers, so a search leaves out axes that would need other code
    sequence_parallel: bool = False
    tp_overlap: bool = False
    tp_overlap_needs_compiler: bool = False
    tp_overlap_needs_plain_layers: bool = False  # in 16 bits, and without adapters
    tp_overlap_crosses_domains: bool = False  # most write straight into their peers' memory, which needs NVLink
    copies_kv_heads: bool = False  # tp may exceed the number of KV heads
    free_expert_tp: bool = False  # it is then tp by default; otherwise it is 1 under ep, and tp without
    experts_need_sequence_parallel: bool = False
    ep_overlap_schedules: tuple[Schedule, ...] = ()  # if any, it also works without a pipeline
    moe_dispatch: tuple[MoeDispatch, ...] = ("all-to-all",)
    cuda_graphs: tuple[Literal["layers", "passes"], ...] = ()  # the second is a job's `true`
    offloads: tuple[Literal["optimizer", "parameters", "activations"], ...] = ()
    offload_needs_zero: bool = False  # stage 1 for the optimizer and 3 for the parameters, even on one GPU
    tp_styles: tuple[TpStyle, ...] = ("1d",)
    any_placement: bool = False


# What a search tries when it is told not to mind the software.
_STAGES = (0, 1, 2, 3)
ANYTHING = Launch(
    axes=("tp", "pp", "cp", "ep"),
    zero=_STAGES,
    zero_with_pipeline=_STAGES,
    zero_with_shard_group=_STAGES,
    schedules=get_args(Schedule),
    cp_styles=get_args(CpStyle),
    recompute=get_args(Recompute),
    partial_recompute=True,
    uneven_stages=True,
    sequence_parallel=True,
    tp_overlap=True,
    copies_kv_heads=True,
    free_expert_tp=True,
    experts_need_sequence_parallel=True,
    ep_overlap_schedules=("interleaved", "dualpipe"),
    offloads=("optimizer", "parameters", "activations"),
    tp_styles=get_args(TpStyle),
    any_placement=True,
)


class Evidence(Facts, frozen=True, kw_only=True):
    """What the profile has been held against. Four in five measured runs lie within each error, as a share."""

    architectures: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # as workloads/training/evidence.py names them
    most_gpus: int = 0
    step_time_error: float = 0.0  # with the run's model left out of the fit
    expert_step_time_error: float = 0.0  # `step_time_error` for MoE models
    memory_error: float = 0.0  # nineteen in twenty runs without a pipeline reserve at most this much more than forecast
    pipeline_memory_error: float = 0.0  # `memory_error` for runs with a pipeline
    caveat: str = ""


class TrainerFacts(Facts, frozen=True, kw_only=True):
    """A stack that runs stock PyTorch modules under the Hugging Face Trainer. See workloads/training/trainer.py."""

    # The defaults of the fields of `train` with these names. Where releases differ, each is the dearer choice.
    autocast: bool = True
    sharding_library: ShardingLibrary = "fsdp"
    optimizer_kernel: OptimizerKernel = "foreach"
    reentrant_checkpointing: bool = True

    keeps_frozen_gradients: bool = False  # a sharded frozen layer's input and its gradient last until the pass ends
    gather_hook_s: float = 0.0  # host time under ZeRO 3, for each weight tensor and pass
    adapter_unit_s: float = 0.0  # host time for a pass through one LoRA matrix, where each is an FSDP unit of its own
    sharding: dict[str, dict[str, Any]] = field(default_factory=dict)  # by library: the keys that it overrides

    def defaults(self, train: Train, half: str) -> dict[str, Any]:
        """For the fields of `train` whose default depends on the job's other choices."""
        is_deepspeed = (train.sharding_library or self.sharding_library) == "deepspeed"  # it casts the whole model
        autocast = self.autocast and not is_deepspeed
        # TRL, transformers 4 and from_config load fp32, and the loss scaler of fp16 needs it.
        is_mixed = (autocast if train.autocast is None else train.autocast) and not is_deepspeed
        return {
            "autocast": autocast,
            "sharding_library": self.sharding_library,
            "optimizer_kernel": "bitsandbytes" if train.optimizer_dtype == "int8" else self.optimizer_kernel,
            "reentrant_checkpointing": self.reentrant_checkpointing,
            "weight_dtype": "fp32" if is_mixed and not train.lora_rank else half,
        } | ({"lora_dtype": half if is_deepspeed else "fp32"} if train.lora_rank else {})


class Stack(Facts, frozen=True, kw_only=True):
    name: str
    description: str = ""
    defaults: Defaults = Defaults()
    kernels: Kernels
    overlap: Overlap = Overlap()
    traffic: Traffic = Traffic()
    memory: Memory
    launch: Launch = Launch()
    trainer: TrainerFacts | None = None
    evidence: Evidence = Evidence()

    @property
    def library(self) -> Library:
        library = load_library(self.kernels.library)
        return structs.replace(library, attention=self.kernels.attention or library.attention)
