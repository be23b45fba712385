"""Fields of a job that have no effect, and figures that suggest a slip of the unit. Every result is checked once.

A field is reported only if its value is not the one that flopcast would fill in, so a resolved job runs quietly.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from msgspec import structs

from flopcast.base.errors import and_joined
from flopcast.job.schema import Job
from flopcast.results.circumstances import Circumstances, dispatches, has_run_length
from flopcast.results.result import amended

R = TypeVar("R")
_IN_TB_S = "For terabytes a second, write {value:g} TB/s."
# For each field: the range in which a value is doubtful, its unit, and the way out.
DOUBTFUL = {
    "system.gpu.memory_gb_s": (0, 25, "GB/s", _IN_TB_S),
    **dict.fromkeys(("system.gpu.l2_gb_s", "system.gpu.shared_gb_s"), (0, 100, "GB/s", _IN_TB_S)),
    "system.gpu.scale_up_gb_s_per_direction": (0, 4, "GB/s", _IN_TB_S),
    "system.gpu.memory_gb": (8000, 500_000, "GB", "nvidia-smi shows MiB; divide that by 1,024."),
    "system.gpu.usable_gib": (8000, 500_000, "GiB", "For the figure of nvidia-smi, write {value:g} MiB."),
    "system.gpu.l2_mb": (4000, 300_000, "MB", "For kilobytes, divide by 1,024."),
    "system.gpu.boost_mhz": (0, 10, "MHz", "For gigahertz, write {value:g} GHz."),
    "system.gpu.power_w": (0, 5, "W", "For kilowatts, write {value:g} kW."),
    "system.host_memory_gb": (0, 8, "GB", "For terabytes, write {value:g} TB."),
    "system.usd_per_gpu_hour": (30, 500, "dollars an hour for one GPU", "Divide a node's price by its GPUs."),
    "system.carbon_g_per_kwh": (0, 1.5, "grams a kWh", "For kilograms, multiply by 1,000."),
}


class Idle(NamedTuple):
    fields: list[str]
    when: Callable[[Circumstances], object]
    why: str


def _idle(fields: str, when: Callable[[Circumstances], object], why: str) -> Idle:
    """A field without a dot is in the section of the last dotted field before it."""
    section, dotted = "", []
    for field in fields.split():
        section = field.rpartition(".")[0] or section
        dotted.append(f"{section}.{field.rpartition('.')[2]}".lstrip("."))
    return Idle(dotted, when, why)


_SCALE_OUT = "system.scale_out scale_out_gbps_per_gpu nics_per_node oversubscription rails"
_LINKS = "system.gpus_per_node nvlink_domain tiers latency_ratio system.gpu.scale_up_gb_s_per_direction domain_size"
_FAILURES = "system.gpu_mtbf_hours restart_s storage_gb_s train.checkpoint_interval_s checkpoint_write_s"
_BILL = "system.usd_per_gpu_hour pue carbon_g_per_kwh"
_NO_DISPATCH = "it needs attention_dp, and ep above 1"
_MOE = "train.capacity_factor expert_imbalance moe_dispatch serve.expert_skew plan.expert_tp ep_overlap"
_MOE += " plan.prefill.expert_tp"
_PEFT = "lora_dtype modules_to_save_dtype"
_TRAINER = f"train.autocast sharding_library fused_kernels optimizer_kernel reentrant_checkpointing {_PEFT}"
_BATCHING = "packing padding pad_to_multiple_of group_by_length"
_NO_DATASET = "the dataset is not given, so every sequence is seq_len tokens; give train.examples and train.lengths"
_UPCASTS = "under autocast, FSDP keeps what it trains in fp32 and runs it in 16 bits"
_HOST_MEMORY = "system.host_memory_gb host_memory_gb_s"
_TILING = "system.gpu.dataflow l2_mb l1_plus_shared_kib_per_sm register_kib_per_sm shared_gb_s register_gb_s"
_RATES = "system.gpu.bf16_flops fp16_flops fp8_flops fp4_flops int8_ops vector_fp32_flops sm_count boost_mhz"

# A field is reported under the first row that holds for it.
IDLE = (
    _idle("research", lambda job: not job.is_searched or job.serve, "only a search for training tries more plans"),
    # The network.
    _idle(f"{_SCALE_OUT} {_LINKS}", lambda job: job.is_alone, "no GPU sends anything to another"),
    _idle("system.peer_access nvlink_bridges", lambda job: job.is_alone or job.domain == 1, "no two GPUs share a host"),
    _idle("system.peer_access", lambda job: not job.uses_pcie, "the GPUs have faster links than PCIe"),
    _idle(_SCALE_OUT, lambda job: not job.leaves_domain, "no communication leaves the NVLink domain"),
    _idle("system.gpus_per_node", lambda job: job.ignores_nodes, "the job lies inside one NVLink domain"),
    _idle("system.rails", lambda job: not job.rails_matter, "without oversubscription, the NICs limit as before"),
    _idle(
        "system.gpu.scale_up_gb_s_per_direction", lambda job: job.system.tiers, "system.tiers gives the links' rates"
    ),
    _idle("system.gpu.scale_up_gb_s_per_direction", lambda job: job.domain == 1, "a domain has one GPU"),
    _idle("system.gpu.host_link_gb_s", lambda job: not job.uses_host_link, "nothing crosses that link"),
    # The GPU.
    _idle("system.gpu.memory_gb", lambda job: job.given("system.gpu.usable_gib"), "usable_gib takes its place"),
    _idle(
        f"{_RATES} {_TILING} l2_gb_s memory_gb_s memory_kind power_w",
        lambda job: job.is_collective,
        "only links limit a collective",
    ),
    _idle("system.gpu.fp8_flops", lambda job: not job.multiplies_in("fp8"), "no GEMM is in fp8"),
    _idle("system.gpu.fp4_flops", lambda job: not job.multiplies_in("fp4"), "no GEMM is in fp4"),
    _idle("system.gpu.int8_ops", lambda job: not job.multiplies_in("int8"), "no GEMM is in int8"),
    _idle("system.gpu.fp16_flops", lambda job: not job.uses_fp16_rate, "no GEMM is in fp16"),
    # Training.
    _idle(
        f"{_BILL} {_FAILURES} train.failures",
        lambda job: job.train and not has_run_length(job.train),
        "there is no token budget; give train.tokens (--tokens 15T), steps, or examples and lengths",
    ),
    _idle("train.steps epochs", lambda job: job.train.tokens, "train.tokens gives the length of the run"),
    _idle("train.epochs", lambda job: job.train.steps, "train.steps gives the length of the run"),
    _idle(f"train.epochs {_BATCHING}", lambda job: not job.train.lengths, _NO_DATASET),
    _idle("train.epochs", lambda job: not job.train.examples, "give train.examples, the size of the dataset"),
    _idle(
        "train.padding pad_to_multiple_of group_by_length",
        lambda job: job.train.packing in ("wrapped", "unmasked"),
        "this packing fills every sequence",
    ),
    _idle(
        "train.padding", lambda job: job.train.padding == "none" and job.has_one_sequence, "nothing is padded anyway"
    ),
    _idle("train.group_by_length", lambda job: job.plan.micro_batch == job.plan.dp == 1, "each example runs alone"),
    _idle(
        "train.precomputed_reference", lambda job: job.train.objective not in ("dpo", "kto"), "there is no reference"
    ),
    _idle(_FAILURES, lambda job: not job.train, "only training counts failures and checkpoints"),
    _idle(_HOST_MEMORY, lambda job: not job.offloads, "nothing is offloaded to the host"),
    _idle("system.host_memory_gb_s", lambda job: job.plan.offload in (None, "none"), "the optimizer stays on the GPU"),
    _idle(_MOE, lambda job: not job.has_experts, "the model has no experts"),
    _idle("train.expert_imbalance moe_dispatch", lambda job: job.plan.ep == 1, "ep is 1"),
    _idle(_TRAINER, lambda job: not job.stack.trainer, "only the transformers stack has that choice"),
    _idle("train.modules_to_save_dtype", lambda job: not job.train.modules_to_save, "there are no modules_to_save"),
    _idle(f"train.autocast weight_dtype {_PEFT}", lambda job: job.uses_deepspeed, "DeepSpeed casts the whole model"),
    _idle(f"train.{_PEFT}", lambda job: job.upcasts_shards, _UPCASTS),
    _idle("train.weight_dtype", lambda job: job.upcasts_shards and not job.has_frozen_weights, _UPCASTS),
    _idle("train.sharding_library", lambda job: not job.uses_deepspeed and not job.is_sharded, "nothing is sharded"),
    _idle(
        "train.reentrant_checkpointing checkpoint_keeps",
        lambda job: job.plan.recompute != "full",
        "no layer is checkpointed",
    ),
    _idle(
        "train.optimizer_kernel",
        lambda job: job.train.optimizer == "adafactor" or job.train.optimizer_dtype == "int8",
        "that optimizer has one kernel",
    ),
    _idle("train.lora_targets", lambda job: job.train.lora_modules, "lora_modules takes its place"),
    _idle("train.fused_cross_entropy", lambda job: job.fuses_loss_anyway, "the loss is fused already"),
    _idle("train.attention_dtype", lambda job: job.train.attention in ("unfused", "eager"), "attention is unfused"),
    _idle("train.compiled", lambda job: job.is_fused_anyway, "the stack's kernels are fused without a compiler"),
    _idle(
        "train.dropout", lambda job: job.given("model.model_type") == "traced", "a trace has the dropout that it ran"
    ),
    _idle("plan.sequence_parallel tp_overlap", lambda job: job.plan.tp == 1 and not job.is_summa, "tp is 1"),
    _idle("plan.sequence_parallel", lambda job: job.is_summa, "SUMMA splits the sequence itself"),
    _idle(
        "plan.tp_overlap", lambda job: not job.stack.overlap.tp_chunked, "the stack cannot overlap that communication"
    ),
    _idle(
        "train.grad_dtype",
        lambda job: job.ignores_grad_dtype,
        "this stack uses it only to send gradients, and none are sent",
    ),
    _idle("plan.cp_style", lambda job: job.plan.cp == 1, "cp is 1"),
    _idle("plan.schedule", lambda job: job.plan.pp == 1, "pp is 1"),
    _idle("plan.dp_overlap", lambda job: not job.has_copies, "no two GPUs hold the same weights"),
    _idle(
        "plan.zero",
        lambda job: not (job.has_copies or job.offload_needs_zero or job.runs_zero_3_hooks),
        "no two GPUs hold the same weights",
    ),
    _idle("system.megawatts host_power_w ownership", lambda job: job.kernel is not None, "a kernel job has no bill"),
    _idle("plan.order", lambda job: not job.can_be_ordered, "in any order, these ranks get the same links"),
    _idle("plan.placement", lambda job: not job.can_be_placed, "these ranks can fill the domains in one way only"),
    # Serving.
    _idle(
        "serve.other_gpus other_weights other_kv_caches hourly_rates spare_capacity",
        lambda job: not job.is_searched,
        "only a search chooses a fleet",
    ),
    _idle("serve.disaggregated", lambda job: job.plan.prefill, "plan.prefill gives a pool for prompts"),
    _idle(
        "serve.limits_on",
        lambda job: not (job.serve.max_ttft_s or job.serve.max_tpot_s),
        "there is no limit; give serve.max_ttft_s or max_tpot_s",
    ),
    _idle(
        "serve.draft_acceptance draft_layers", lambda job: not job.serve.draft_tokens, "there are no serve.draft_tokens"
    ),
    _idle("serve.length_distribution", lambda job: not job.serve.length_spread, "length_spread is 0"),
    _idle("serve.prefix_groups", lambda job: not job.serve.shared_prefix_len, "there is no serve.shared_prefix_len"),
    _idle("serve.think_time_s", lambda job: job.serve.turns in (None, 1), "each session has one turn"),
    _idle("serve.kv_offload_gb", lambda job: not job.serve.prefix_caching, "no requests share a cached prefix"),
    _idle("serve.routing", lambda job: not job.is_routed, "there is one replica"),
    _idle("serve.seed", lambda job: not job.is_random, "nothing is drawn at random"),
    _idle("serve.quantized", lambda job: job.serve.weights in ("bf16", "fp16"), "the weights are not quantised"),
    _idle(
        "serve.poll_steps",
        lambda job: job.serve.batching == "static" or job.serve.concurrency == 1,
        "no request joins a running batch",
    ),
    _idle("serve.redundant_experts", lambda job: not job.spreads_experts, "ep is 1"),
    _idle("plan.ep_overlap", lambda job: job.serve and not dispatches(job.plan), _NO_DISPATCH),
    _idle("plan.prefill.ep_overlap", lambda job: not dispatches(job.plan.prefill), _NO_DISPATCH),
    _idle("serve.moe_dispatch", lambda job: not job.dispatches_tokens, _NO_DISPATCH),
    _idle("plan.attention_dp", lambda job: job.plan.tp == 1, "tp is 1"),
    _idle("plan.prefill.attention_dp", lambda job: job.given("plan.prefill.tp") == 1, "that pool's tp is 1"),
    # Kernels.
    _idle(_BILL, lambda job: job.kernel, "a kernel has no cost or energy in its result"),
    _idle("system.gpus", lambda job: job.kernel and job.is_alone, "this op runs on one GPU"),
    _idle(
        "system.headroom_gib system.gpu.memory_gb usable_gib",
        lambda job: job.op not in (None, "lstm"),
        "this op's memory is not checked",
    ),
    _idle(_TILING, lambda job: job.op == "pointwise" or job.is_decode, "this op streams through memory, in no tiles"),
    _idle("system.gpu.memory_kind", lambda job: job.op == "pointwise", "this op streams through either kind alike"),
    _idle("system.gpu.dataflow", lambda job: job.op == "attention", "attention has a dataflow of its own"),
    _idle(
        "system.gpu.vector_fp32_flops", lambda job: job.is_bare_gemm or job.is_decode, "this op needs no vector unit"
    ),
    _idle("kernel.fused", lambda job: len(job.kernel.ops) == 1, "there is only one op"),
    _idle(
        "kernel.sustained repeats",
        lambda job: job.op == "pointwise" or job.is_decode,
        "memory limits this op, and not the clock",
    ),
    _idle("kernel.causal", lambda job: job.is_decode, "a new token sees all before it"),
    _idle("kernel.sharding", lambda job: job.kernel.tp == 1, "tp is 1"),
    _idle("kernel.dtype", lambda job: getattr(job.kernel, "recipe", None), "the recipe gives the format"),
    _idle("software", lambda job: job.is_alike_in_every_library, "this op is priced alike in every library"),
)


def with_input_warnings(asked: Job, result: R, *, is_searched: bool = False) -> R:
    """The result, with warnings on the fields of `asked` that have no effect on it, or that look mistyped.

    A search's result gets them on each of its plans.
    """
    found: Any = result
    if hasattr(found, "plans"):
        plans = [with_input_warnings(asked, plan, is_searched=True) for plan in found.plans]
        closest = found.closest and with_input_warnings(asked, found.closest, is_searched=True)
        found = structs.replace(found, plans=plans, closest=closest)
    else:
        job = Circumstances(asked, found.job, is_searched=is_searched)
        idle = () if asked.rl else idle_fields(job)  # RL checks its trainer's job
        if warnings := [each for each in (*doubtful_magnitudes(job), *idle) if each not in found.warnings]:
            found = amended(found, warnings=[*found.warnings, *warnings])
    return cast(R, found)


def has_no_effect(field: str, resolved: Job) -> bool:
    job = Circumstances(resolved, resolved, is_searched=False)
    return any(field in row.fields and row.when(job) for row in IDLE)


def idle_fields(job: Circumstances) -> Iterator[str]:
    """One sentence for each cause."""
    by_cause: dict[str, list[str]] = {}
    left = job.settings()
    for fields, when, why in IDLE:
        if (given := [field for field in fields if field in left]) and when(job):
            for field in given:
                if not job.is_usual(field, left.pop(field)):
                    by_cause.setdefault(why, []).append(field)
    for why, idle in by_cause.items():
        subject = f"{and_joined(idle)} {'have' if len(idle) > 1 else 'has'}"
        yield f"{subject} no effect{' on this plan' if job.is_searched else ''}: {why}."


def doubtful_magnitudes(job: Circumstances) -> Iterator[str]:
    for field, (low, high, unit, way_out) in DOUBTFUL.items():
        if low < (value := job.given(field) or 0) < high:
            yield f"{field} is read as {value:g} {unit}, which no real machine has. {way_out.format(value=value)}"
