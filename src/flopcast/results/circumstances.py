"""What results/effects.py asks about a job. Each answer is worked out only if a field that was given depends on it."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import structs

from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import catalogue_figures, is_design, load_chip
from flopcast.hardware.chip import Chip
from flopcast.hardware.cluster import load_cluster
from flopcast.hardware.network import load_fabric
from flopcast.job.kernels import Exchange, ExpertExchange
from flopcast.job.schema import Job, Split, System, Train

if TYPE_CHECKING:
    from flopcast.software.profile import Stack

FAR_FASTER = 8  # NVLink over a NIC: an H100's is 9 times as fast
# Values that say no more than leaving the field out.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("gpus", "expert_tp", "expert_imbalance", "oversubscription", "latency_ratio", "pue"), (1,)),
    "prefix_groups": (1,),
    **dict.fromkeys(("zero", "seed", "headroom_gib"), (0,)),
    **dict.fromkeys(("causal", "failures"), (True,)),
    "schedule": ("1f1b",),
    "padding": ("longest",),
    "limits_on": ("mean",),
    "length_distribution": ("uniform",),
    "sharding": ("cr",),
    "repeats": (1,),
}
_FROM_THE_GPU = ("gpus_per_node", "nvlink_domain", "scale_out", "scale_out_gbps_per_gpu", "nics_per_node")


def dispatches(pool: Split | None) -> bool:
    """Whether a serving pool's tokens travel to their experts."""
    return bool(pool and pool.attention_dp and pool.ep != 1)


def has_run_length(train: Train) -> bool:
    """Whether the job says how long it trains. A list of lengths counts its own examples."""
    is_listed = isinstance(train.lengths, str) or (train.lengths and train.lengths.tokens)
    return bool(train.tokens or train.steps or train.examples or is_listed)


_FROM_THE_INSTANCE = ("host_memory_gb", "peer_access")


class Circumstances:
    """`asked` is the job as the user gave it. The sections here are those of the resolved one."""

    def __init__(self, asked: Job, resolved: Job, *, is_searched: bool) -> None:
        self.asked, self.resolved, self.is_searched = asked, resolved, is_searched
        self.system, self.plan = resolved.system, resolved.plan
        self.train: Any = resolved.train
        self.serve: Any = resolved.serve
        self.kernel: Any = resolved.kernel
        self.op: str | None = resolved.kernel and resolved.kernel.op

    def settings(self) -> dict[str, Any]:
        """What the user gave, by dotted field. A GPU with a name is a whole datasheet, written for any job."""
        asked, gpu = self.asked, self.system.gpu
        parts: dict[str, Any] = {"": asked, "system.": asked.system, "train.": asked.train, "serve.": asked.serve}
        parts |= {"kernel.": asked.kernel, "plan.": asked.plan, "plan.prefill.": asked.plan.prefill}
        tables = {prefix: structs.asdict(part) for prefix, part in parts.items() if part is not None}
        if isinstance(gpu, dict) and "name" not in gpu and not is_design(gpu):
            tables["system.gpu."] = gpu
        return {prefix + key: value for prefix in tables for key, value in tables[prefix].items() if value is not None}

    def given(self, field: str) -> Any:
        """The field's value in the resolved job, which has the figures of a GPU's file too."""
        value: Any = self.resolved
        for key in field.split("."):
            value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
        return value

    def is_usual(self, field: str, value: Any) -> bool:
        """Whether the value is what flopcast takes when the field is left out."""
        name = field.rpartition(".")[2]
        if name in _FROM_THE_GPU or (self.system.instance and name in _FROM_THE_INSTANCE):
            nics = None if name == "nics_per_node" else self.system.nics_per_node
            bare = System(gpu=self.system.gpu, instance=self.system.instance, nics_per_node=nics)
            if name != "gpus_per_node":
                bare = structs.replace(bare, gpus_per_node=self.system.gpus_per_node)
            return bool(self.given(field) == getattr(load_cluster(bare, 1, Notes())[1], name))
        match name:
            case "compiled":
                return bool(value == self.stack.defaults.compiled)
            case _ if field.startswith("train.") and name in self._trainer_defaults:
                return bool(value == self._trainer_defaults[name])
            case "grad_dtype":
                half = self.train.precision if self.train.precision in ("bf16", "fp16") else self._chip.half_unit
                return bool(value == (self.stack.defaults.grad_dtype or half))
            case "cp_style":
                return value in ("ring", *self.stack.launch.cp_styles[:1])
            case "disaggregated":
                return bool(value)
            case "poll_steps":
                from flopcast.software.engine import load_engine

                return value in {1, *(usual.poll_steps for usual in load_engine(self.resolved.software or "").defaults)}
            case "dtype":
                return bool(value == "fp16")  # which chooses the 16-bit format around the recipe
            case "software":
                return bool(value in ("torch", "trtllm", "nccl", "deepep"))
        return bool(value in _NEUTRAL.get(name, (False,)))

    @cached_property
    def group_gpus(self) -> int:
        """The most GPUs that communicate. Serving replicas send each other nothing."""
        if self.serve and not self.plan.prefill:
            return (self.plan.tp or 1) * (self.plan.pp or 1)
        is_spread = not self.kernel or self.is_collective or self.op in ("sharded_gemm", "lstm")
        return (self.system.gpus or 1) if is_spread else 1

    @property
    def has_one_sequence(self) -> bool:
        """In each micro-batch."""
        return self.plan.micro_batch == 1 and self.train.lengths.shorter_share is None

    @property
    def is_alone(self) -> bool:
        return self.group_gpus == 1

    @property
    def domain(self) -> int:
        size = self.system.tiers[0].gpus if self.system.tiers else self.system.nvlink_domain
        per_node = self.system.gpus_per_node or 1
        used = getattr(self.kernel, "gpus_per_node_used", None) or per_node
        return max(1, (size or self.group_gpus) * used // per_node)

    @property
    def leaves_domain(self) -> bool:
        return self.group_gpus > self.domain

    @property
    def uses_pcie(self) -> bool:
        bridged = self._chip.bridge.gpus if self.system.nvlink_bridges and self._chip.bridge else 1
        return (self._chip.is_pcie or self._chip.lacks_links) and min(self.group_gpus, self.domain) > bridged

    @property
    def ignores_nodes(self) -> bool:
        """A node sets the usual domain, and has the NICs, the host memory and the link to storage."""
        writes_checkpoints = self.train and has_run_length(self.train)
        has_own_domain = self.domain != self.system.gpus_per_node and not self.given("kernel.gpus_per_node_used")
        return has_own_domain and not (self.leaves_domain or self.offloads or writes_checkpoints)

    @property
    def rails_matter(self) -> bool:
        """Rails move communication off an oversubscribed spine, and onto NVLink, which is mostly far faster."""
        if self.system.oversubscription or self.system.tiers:
            return True
        nic_bytes_s = (self.system.scale_out_gbps_per_gpu or 0) * 1e9 / 8
        return self.domain > 1 and FAR_FASTER * nic_bytes_s > self._chip.scale_up_bytes_s

    @property
    def uses_host_link(self) -> bool:
        """The host link carries training's inputs, caps some kinds of NIC, and joins GPUs that lack NVLink."""
        fabric = self.leaves_domain and self.system.scale_out and load_fabric(self.system.scale_out, "")
        if self.train or self.offloads or (fabric and math.isfinite(fabric.host_link_share)):
            return True
        return not self.is_alone and self._chip.scale_up_bytes_s == self._chip.host_link_bytes_s

    @property
    def can_be_placed(self) -> bool:
        degrees = (self.plan.dp, self.plan.tp, self.plan.pp, self.plan.cp)
        return 1 < self.domain < self.group_gpus and sum(degree != 1 for degree in degrees) > 1

    @property
    def can_be_ordered(self) -> bool:
        plan, gpu = self.plan, self.system.gpu
        is_grid = isinstance(gpu, dict) and "grid" in gpu.get("scale_up", ())
        is_uneven = self.can_be_placed or is_grid or any(tier.topology == "grid" for tier in self.system.tiers or ())
        return is_uneven and sum(degree != 1 for degree in (plan.tp, (plan.dp or 1) * (plan.cp or 1), plan.pp)) > 1

    def multiplies_in(self, unit: str) -> bool:
        """A recipe's name has the format of its GEMMs. Weights alone in int8 are widened first."""
        fields = ("train.precision", "train.attention_dtype", "serve.weights", "serve.kv_cache", "kernel.recipe")
        formats = ("kernel.dtype", *(fields if unit != "int8" else ()))
        return any(unit in (self.given(field) or "") for field in formats)

    @property
    def uses_fp16_rate(self) -> bool:
        """An fp16 rate without a bf16 rate stands in for it, or scales all the rates of the GPU's base."""
        base = self.given("system.gpu.base")
        leads = not self.given("system.gpu.bf16_flops") and (not base or "fp16_flops" in catalogue_figures(base))
        return leads or self.multiplies_in("fp16")

    @property
    def offloads(self) -> bool:
        if self.serve:
            return bool(self.serve.kv_offload_gb and self.serve.prefix_caching)
        return self.plan.offload not in (None, "none") or bool(self.plan.offload_activations)

    @property
    def offload_needs_zero(self) -> bool:
        """Whether the plan's ZeRO stage is one that tools require for its offload, even on one GPU."""
        return (self.plan.offload, self.plan.zero) in (("optimizer", 1), ("optimizer", 2), ("parameters", 3))

    @property
    def uses_deepspeed(self) -> bool:
        return bool(self.stack.trainer and self.train.sharding_library == "deepspeed")

    @property
    def is_sharded(self) -> bool:
        return bool(self.plan.zero) and (not self.is_alone or self.plan.offload == "parameters")

    @property
    def runs_zero_3_hooks(self) -> bool:
        return self.plan.zero == 3 and self.uses_deepspeed

    @property
    def fuses_loss_anyway(self) -> bool:
        has_kernel = any("cross_entropy" in kernel for kernel in self.train.fused_kernels or ())
        return bool(self.stack.trainer and (has_kernel or self.train.compiled))

    @property
    def upcasts_shards(self) -> bool:
        return bool(self.stack.trainer and self.is_sharded and self.train.autocast)

    @property
    def has_frozen_weights(self) -> bool:
        return bool(self.train.lora_rank or self.train.frozen_towers)

    @property
    def _trainer_defaults(self) -> dict[str, Any]:
        half = self.train.precision if self.train.precision in ("bf16", "fp16") else self._chip.half_unit
        return self.stack.trainer.defaults(self.train, half) if self.stack.trainer else {}

    @property
    def has_experts(self) -> bool:
        return self.plan.ep is not None  # only an MoE model's resolved plan has ep

    @property
    def is_summa(self) -> bool:
        return self.plan.tp_style not in (None, "1d")

    @property
    def has_copies(self) -> bool:
        """Whether several GPUs of one pipeline stage hold copies of a weight."""
        plan = self.plan
        dp, tp, cp = (degree or 1 for degree in (plan.dp, plan.tp, plan.cp))
        has_expert_copies = self.has_experts and dp * tp * cp > math.prod((plan.ep or 1, plan.expert_tp or 1))
        return dp > 1 or (cp > 1 and not self.is_summa) or has_expert_copies

    @property
    def ignores_grad_dtype(self) -> bool:
        """Some stacks keep gradients in a format of their own, and a plan may send none."""
        follows = (state.typed_as or state.part for state in self.stack.memory.state if not state.bytes)
        sums_norms = self.plan.tp != 1 and (self.plan.sequence_parallel or self.is_summa)
        sums_ends = self.plan.pp != 1 and (self.plan.schedule == "dualpipe" or self._has_tied_head)
        return not (
            "gradients" in follows or self.stack.trainer or self.has_copies or self.offloads or sums_norms or sums_ends
        )

    @property
    def is_fused_anyway(self) -> bool:
        kernels = self.stack.kernels
        casts_gain = self.stack.library.fuses_casts or kernels.compiled_traffic_ratio != 1
        has_casts = self.train.precision not in ("bf16", "fp16")
        is_alike = kernels.fuses_pointwise and kernels.compiled_traffic_ratio == kernels.eager_traffic_ratio
        return is_alike and not (has_casts and casts_gain)

    @property
    def is_random(self) -> bool:
        serve = self.serve
        is_drawn = serve.length_spread or serve.think_time_s or (serve.prefix_groups or 1) > 1
        return bool(serve.rate or serve.trace or is_drawn or serve.routing == "random")

    @property
    def is_routed(self) -> bool:
        """Attention ranks have a cache each, so a router chooses among them too."""
        pools = (pool for pool in (self.plan, self.plan.prefill) if pool)
        return any(pool.dp != 1 or (pool.attention_dp and self.serve.prefix_caching) for pool in pools)

    @property
    def dispatches_tokens(self) -> bool:
        return dispatches(self.plan) or dispatches(self.plan.prefill)

    @property
    def spreads_experts(self) -> bool:
        return any(pool and (pool.ep or 1) > 1 for pool in (self.plan, self.plan.prefill))

    @property
    def is_collective(self) -> bool:
        return isinstance(self.kernel, Exchange | ExpertExchange)

    @property
    def is_bare_gemm(self) -> bool:
        neighbours = self.given("kernel.before") or self.given("kernel.after")
        return self.op in ("gemm", "conv", "sharded_gemm") and not neighbours

    @property
    def is_alike_in_every_library(self) -> bool:
        """Libraries differ in casts, attention, the host's time in training, and the formats that they emulate."""
        if self.op not in ("gemm", "conv", "moe", "pointwise", "sharded_gemm") or not self.is_alone:
            return self.is_decode or self.op in ("send_recv", "expert_dispatch", "expert_combine")
        native = ("bf16", "fp16") if self.op == "moe" else self._chip.peak_flops_s
        is_native = self.given("kernel.dtype") in (None, *native)
        return is_native and not self.given("kernel.recipe") and not self.kernel.has_backward

    @property
    def is_decode(self) -> bool:
        return getattr(self.kernel, "phase", None) == "decode"

    @cached_property
    def stack(self) -> "Stack":
        from flopcast.software.stacks import load_stack

        return load_stack(self.resolved.software or "")

    @property
    def _has_tied_head(self) -> bool:
        from flopcast.models.sources import load_model

        return load_model(self.resolved.model or "", Notes()).spec.main.is_tied

    @cached_property
    def _chip(self) -> Chip:
        return load_chip(self.system.gpu, Notes())[0]
