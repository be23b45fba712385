"""Defaults that can start: the stack of a job that names none, and what a stack falls back to on a GPU."""

from msgspec.structs import replace

from flopcast.base.num import GIB
from flopcast.hardware.chip import Chip
from flopcast.job.schema import Plan, Train
from flopcast.software.profile import Stack
from flopcast.workloads.training.launch import megatron, torchtitan


def usual_software(train: Train, plan: Plan, chip: Chip) -> tuple[str, str]:
    """The default stack and the reason for it."""
    if chip.architecture.needs_xla:
        return "maxtext", "" if chip.architecture.vendor == "Google" else "it stands in for the vendor's stack on XLA"
    is_fine_tune = train.lora_rank or train.examples or train.objective not in (None, "causal")
    # The Trainer trains only in 16 bits.
    if is_fine_tune and (train.precision or "bf16").lower() in ("bf16", "fp16"):
        if axes := [axis for axis in ("tp", "pp", "cp", "ep") if (getattr(plan, axis) or 1) > 1]:
            return "megatron", f"as in Megatron-Bridge or NeMo, since transformers has no {axes[0]}"
        return "transformers", "for a fine-tune; name megatron for Megatron-Bridge or NeMo"
    return "megatron", ""


def as_it_runs(stack: Stack, chip: Chip, train: Train) -> Stack:
    """The stack, with the kernels that its tool picks on this GPU."""
    if chip.architecture.needs_xla:  # its links work without a kernel, on many collectives at once
        stack = replace(stack, traffic=replace(stack.traffic, serial_collectives=False))
    elif (outside_gib := (1 - stack.memory.gpu_pool_share) * chip.memory_bytes / GIB) > stack.memory.non_framework_gib:
        stack = replace(stack, memory=replace(stack.memory, non_framework_gib=outside_gib))
    uses_sdpa = stack.trainer and (train.attention or stack.defaults.attention) == "sdpa"
    is_recent = chip.architecture.name.startswith(("hopper", "blackwell"))
    if is_recent and (uses_sdpa or stack.launch.release == torchtitan.NEWEST):
        # SDPA calls cuDNN there. Its speed in training runs also stands in for torchtitan's FlashAttention-3 and 4.
        return replace(stack, kernels=replace(stack.kernels, attention="transformer-engine"))
    if stack.launch.tool != "megatron":
        return stack
    if not chip.architecture.has_flash_attention:
        stack = replace(stack, defaults=replace(stack.defaults, attention="unfused"))
    if megatron.fuses_experts(train):
        eager = {name: types for name, types in stack.kernels.eager_modules.items() if not name.startswith("expert")}
        stack = replace(stack, kernels=replace(stack.kernels, expert_gap_s=0.0, eager_modules=eager))
    return stack
