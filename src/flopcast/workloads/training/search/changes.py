"""The changes to a job that save memory, each as words and as fields."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from flopcast.base.errors import and_joined
from flopcast.base.notes import Notes
from flopcast.base.num import GIB
from flopcast.hardware.catalogue import catalogue, load_chip
from flopcast.hardware.chip import Chip
from flopcast.hardware.cluster import load_cluster
from flopcast.job.edit import Fields
from flopcast.job.schema import Job, Plan, Train
from flopcast.software.stacks import load_stack
from flopcast.workloads.training.result import Prediction
from flopcast.workloads.training.search.variants import rungs

SHORTEST_SEQ_LEN = 512
LOSS_CHUNKS = 8
LORA_RANK = 16
LIGER = ("rms_norm", "rope", "swiglu", "linear_cross_entropy")
LEAST_MEMORY_RATIO = 1.1  # parts of one nominal size differ by up to 7 % in what the driver leaves
HOST_BYTES_PER_PARAMETER = 20  # weights, gradients and Adam's state in fp32, with a margin
MOST_HOST_GB = 4096
LEAST_SPEED_RATIO = 0.5  # a part with more memory is no fix if it is far slower


class Change(NamedTuple):
    words: str
    fields: Fields
    alters_training: bool = False


def fields_of(changes: Sequence[Change]) -> Fields:
    return {field: value for change in changes for field, value in change.fields.items()}


def described(changes: Sequence[Change]) -> str:
    """The changes in words, with their fields as `--set` takes them."""
    fields = fields_of(changes)
    settings = ", ".join(f"{field}={_as_typed(value)}" for field, value in fields.items())
    caveat = "; alters the training" if any(change.alters_training for change in changes) else ""
    words = and_joined(change.words for change in changes)
    return f"{words} ({settings}){caveat}"


def _as_typed(value: object) -> str:
    if value is None:
        return "null"
    return ",".join(value) if isinstance(value, list) else str(value).lower()


def freed_fields(plan: Plan) -> list[Change]:
    fixed = (name for name, value in structs.asdict(plan).items() if value is not None)
    return [Change(f"let the search choose {name}", {f"plan.{name}": None}) for name in fixed]


def freed_plan(plan: Plan) -> list[Change]:
    singles = freed_fields(plan)
    return [Change("let the search choose the whole plan", {"plan": None})] if len(singles) > 1 else singles


def savings(resolved: Job) -> Iterator[Change]:
    """The savings of memory that the job has not made yet, the most harmless first."""
    train = resolved.train
    assert train
    half = "fp16" if train.precision == "fp16" else "bf16"
    if train.attention in ("unfused", "eager"):
        yield Change("use flash attention", {"train.attention": "flash"})
    if not train.fused_cross_entropy:
        yield Change("fuse the loss", {"train.fused_cross_entropy": True})
    if (train.loss_chunks or 1) == 1:
        yield Change("compute the loss in chunks", {"train.loss_chunks": LOSS_CHUNKS})
    yield from offloads(resolved)
    if resolved.system.headroom_gib:
        yield Change("keep only the default margin", {"system.headroom_gib": None})
    if train.lora_rank and train.frozen_dtype != "nf4":
        yield Change("keep the frozen weights in 4 bits", {"train.frozen_dtype": "nf4"}, alters_training=True)
    if train.grad_dtype == "fp32":
        yield Change("keep 16-bit gradients", {"train.grad_dtype": half}, alters_training=True)
    if train.optimizer_dtype != "fp8":
        bits, dtype = (16, "bf16") if train.optimizer_dtype == "fp32" else (8, "fp8")
        yield Change(f"keep {bits}-bit optimizer moments", {"train.optimizer_dtype": dtype}, alters_training=True)


def offloads(resolved: Job) -> Iterator[Change]:
    possible = load_stack(resolved.software or "", resolved.train).launch.offloads
    if "activations" in possible and not resolved.plan.offload_activations:
        yield Change("offload activations", {"plan.offload_activations": True})
    further = {None: ("optimizer", "parameters"), "optimizer": ("parameters",)}.get(resolved.plan.offload, ())
    yield from (Change(f"offload the {state}", {"plan.offload": state}) for state in further if state in possible)


def trainer_savings(fixed: Plan, resolved: Job) -> Iterator[Change]:
    """The Trainer's savings that leave what is learned as it is, the cheapest first."""
    train = resolved.train
    assert train
    kernels = train.fused_kernels or []
    if train.attention in ("unfused", "eager"):
        yield Change("use fused attention", {"train.attention": "sdpa"})
    if train.optimizer_kernel == "foreach" and train.optimizer_dtype != "int8":
        yield Change("use the fused optimizer", {"train.optimizer_kernel": "fused"})
    # The trainers of other objectives keep their own loss under Liger's switch.
    keeps_loss = train.objective not in (None, "causal") or {"linear_cross_entropy", "chunked_cross_entropy"} & {
        *kernels
    }
    if missing := [name for name in LIGER[: -1 if keeps_loss else None] if name not in kernels]:
        words = "use Liger's kernels" if keeps_loss else "use Liger's kernels with its fused loss"
        yield Change(words, {"train.fused_kernels": [name for name in kernels if name != "cross_entropy"] + missing})
    if train.precomputed_reference is False and not train.lora_rank:
        yield Change("precompute the reference's log-probabilities", {"train.precomputed_reference": True})
    if resolved.system.headroom_gib:
        yield Change("keep only the default margin", {"system.headroom_gib": None})
    if (fixed.micro_batch or 1) > 1:
        yield Change("accumulate smaller micro-batches", {"plan.micro_batch": None})
    if fixed.recompute == "none":
        yield Change("turn on activation checkpointing", {"plan.recompute": "full"})
    if fixed.zero in (0, 1, 2):
        yield Change("shard the weights", {"plan.zero": 3} | ({"plan.shard_group": None} if fixed.shard_group else {}))


def deepspeed_sharding(resolved: Job) -> list[Change]:
    """Under the Trainer, FSDP keeps whole gradients while it accumulates, and DeepSpeed does not."""
    assert resolved.train
    could_help = (resolved.system.gpus or 1) > 1 and resolved.train.sharding_library != "deepspeed"
    return [Change("shard with DeepSpeed", {"train.sharding_library": "deepspeed"})] if could_help else []


def lighter_training(train: Train, *, has_experts: bool) -> Iterator[Change]:
    """Ways to fine-tune in less memory under the Trainer, each of which alters more of what is learned."""
    if train.weight_dtype == "fp32" and train.sharding_library != "deepspeed":
        half = "fp16" if train.precision == "fp16" else "bf16"
        frozen = {"train.frozen_dtype": half} if train.frozen_dtype == "fp32" else {}
        yield Change("load the weights in 16 bits", {"train.weight_dtype": half} | frozen, alters_training=True)
    if train.optimizer == "adam" and train.optimizer_dtype != "int8":
        yield Change("use 8-bit Adam", {"train.optimizer_dtype": "int8"}, alters_training=True)
    yield from with_adapters(train, has_experts=has_experts)


def with_adapters(train: Train, *, has_experts: bool) -> Iterator[Change]:
    if adapters := {} if train.lora_rank else {"train.lora_rank": LORA_RANK}:
        yield Change("train LoRA adapters", adapters, alters_training=True)
    if train.frozen_dtype not in ("nf4", "gptq-int4") and not has_experts:  # bitsandbytes skips experts
        yield Change("use QLoRA", adapters | {"train.frozen_dtype": "nf4"}, alters_training=True)


def more_host_memory(result: Prediction) -> list[Change]:
    """Enough host memory for a node's share of all the state, where the usual node has less and such nodes exist."""
    system = result.job.system
    if system.host_memory_gb or not load_stack(result.job.software or "").launch.offloads:
        return []
    cluster = load_cluster(system, system.gpus or 1, Notes())[0]
    needed_gb = HOST_BYTES_PER_PARAMETER * result.parameters / GIB / math.ceil(cluster.gpus / cluster.gpus_per_node)
    size_gb = 2 ** math.ceil(math.log2(max(1, needed_gb)))
    if cluster.chip.architecture.has_unified_memory or not cluster.host_memory_bytes / GIB < size_gb <= MOST_HOST_GB:
        return []
    return [Change(f"use nodes with {size_gb:,} GB of host memory", {"system.host_memory_gb": size_gb})]


def shorter_sequences(train: Train) -> list[Change]:
    """Lengths that are powers of two, longest first. The batch grows to keep its tokens, unless it counts examples."""
    changes = []
    for seq_len in reversed(rungs(SHORTEST_SEQ_LEN, train.seq_len - 1, 1)):
        sequences = (train.global_batch or (train.batch_tokens or 0) // train.seq_len) * (train.seq_len // seq_len)
        sizes = {"seq_len": seq_len, "global_batch": sequences, "batch_tokens": sequences * seq_len}
        if train.lengths and not train.packing and train.global_batch:
            sizes = {"seq_len": seq_len}
        fields = {f"train.{name}": size for name, size in sizes.items() if getattr(train, name) not in (None, size)}
        changes.append(Change(f"shorten sequences to {seq_len:,} tokens", fields, alters_training=True))
    return changes


def more_gpus(plan: Plan, gpus: int) -> Change:
    """A fixed dp is freed, since it is the degree that fills the GPUs."""
    return Change(f"use {gpus:,} GPUs", {"system.gpus": gpus} | ({"plan.dp": None} if plan.dp else {}))


def larger_gpus(result: Prediction) -> list[Change]:
    """The vendor's parts with more memory, smallest first. One with fast links is not swapped for a PCIe card."""
    system = result.job.system
    own = load_chip(system.gpu, Notes())[0]
    chips = (load_chip(name, Notes())[0] for name in catalogue() if own.is_listed)
    larger = [
        chip
        for chip in chips
        if chip.memory_bytes > LEAST_MEMORY_RATIO * own.memory_bytes
        and chip.architecture.vendor == own.architecture.vendor
        and _speed_ratio(chip, own) > LEAST_SPEED_RATIO
        and (own.is_pcie or not chip.is_pcie)
    ]
    of_this_gpu = ("usd_per_gpu_hour", "instance", "nvlink_bridges")
    dropped = {f"system.{name}": None for name in of_this_gpu if getattr(system, name) is not None}
    return [
        Change(f"use {chip.name} GPUs", {"system.gpu": chip.name, **dropped})
        for chip in sorted(larger, key=lambda chip: chip.memory_bytes)
    ]


def _speed_ratio(chip: Chip, own: Chip) -> float:
    compute_ratio = chip.peak_flops_s[chip.half_unit] / own.peak_flops_s[own.half_unit]
    return min(compute_ratio, chip.memory_bytes_s / own.memory_bytes_s)
