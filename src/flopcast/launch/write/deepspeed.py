"""DeepSpeed's JSON, and the same sharding as Accelerate's keys."""

import json

from flopcast.launch.read.accelerate import DEEPSPEED, FSDP, STRATEGIES
from flopcast.launch.read.deepspeed import ZERO
from flopcast.launch.text import Settings, nested
from flopcast.launch.write.common import Planned, refusal

TOOL = "DeepSpeed"


def trainer_layout(job: Planned) -> Settings:
    """As flags of transformers' Trainer."""
    return {
        "--per_device_train_batch_size": job.plan.micro_batch,
        "--gradient_accumulation_steps": job.micro_batches,
        "--gradient_checkpointing": job.plan.recompute == "full",
    }


def deepspeed_layout(job: Planned) -> Settings:
    plan = job.plan
    if job.copies > 1:
        raise refusal(TOOL, "plan.shard_group", "release 0.20 has dropped MiCS; leave it out")
    return {
        "train_micro_batch_size_per_gpu": plan.micro_batch,
        "gradient_accumulation_steps": job.micro_batches,
        f"{ZERO}stage": plan.zero,
        f"{ZERO}overlap_comm": plan.dp_overlap,
        f"{ZERO}offload_optimizer.device": plan.offload and "cpu",
        f"{ZERO}offload_param.device": "cpu" if plan.offload == "parameters" else None,
    }


def accelerate_layout(job: Planned, has_switch: bool, recomputes: bool) -> Settings:
    """FSDP2 has a switch where FSDP has a strategy. Unless the file `recomputes`, that is left to the script."""
    plan = job.plan
    if job.result.job.software == "deepspeed":
        offloads = {"optimizer": bool(plan.offload), "param": plan.offload == "parameters"}
        devices = {f"{DEEPSPEED}offload_{name}_device": "cpu" if each else "none" for name, each in offloads.items()}
        steps = f"{DEEPSPEED}gradient_accumulation_steps --gradient_accumulation_steps"
        layout = {name: each for name, each in trainer_layout(job).items() if name not in steps}
        return layout | {steps: job.micro_batches, f"{DEEPSPEED}zero_stage": plan.zero, **devices}
    strategy = next(name for name, each in STRATEGIES.items() if each == (plan.zero, job.copies > 1)).upper()
    sharding = (
        {f"{FSDP}reshard_after_forward": plan.zero == 3} if has_switch else {f"{FSDP}sharding_strategy": strategy}
    )
    layout = trainer_layout(job)
    if recomputes:
        layout[f"{FSDP}activation_checkpointing"] = layout.pop("--gradient_checkpointing")
    return layout | sharding | {f"{FSDP}offload_params": bool(plan.offload)}


def deepspeed_text(job: Planned) -> str:
    plan, train = job.plan, job.train
    if plan.pp > 1:
        job.notes.warn("DeepSpeed's pipeline needs a script that builds the model as a PipelineModule.")
    if plan.tp > 1 and plan.zero > 2:
        raise refusal(TOOL, "plan.zero", "its AutoTP has no zero 3; use 2, or set tp to 1")
    half = "fp16" if train.precision == "fp16" else "bf16"
    settings = {
        "train_batch_size": train.global_batch,
        **deepspeed_layout(job),
        f"{half}.enabled": True,
        "data_types.grad_accum_dtype": train.grad_dtype if train.grad_dtype != half else None,
        "gradient_clipping": 1.0 if train.clip_gradients else 0.0,
        "optimizer": {
            "type": {"adam": "AdamW", "muon": "Muon", "sgd": "SGD"}[train.optimizer],
            "params": {"lr": 0.0001},
        },
        "zero_allow_untested_optimizer": train.optimizer == "sgd" or None,
        "tensor_parallel.autotp_size": plan.tp if plan.tp > 1 else None,
        "pipeline.stages": plan.pp if plan.pp > 1 else None,
        "sequence_parallel_size": plan.cp if plan.cp > 1 else None,
        "expert_parallel": {"enabled": True, "autoep_size": plan.ep} if (plan.ep or 1) > 1 else None,
        "activation_checkpointing.cpu_checkpointing": plan.offload_activations or None,
    }
    rest = [f"{job.gpus} GPUs", f"sequences of {train.seq_len}", f"recompute {plan.recompute}"]
    rest += [f"LoRA of rank {train.lora_rank}"] * bool(train.lora_rank)
    job.notes.warn(f"DeepSpeed's JSON leaves these to the script: {job.result.model_name}, {', '.join(rest)}.")
    return json.dumps(nested({key: value for key, value in settings.items() if value is not None}), indent=2)
