"""Megatron-LM's flags, and the same layout as NeMo's keys."""

from collections.abc import Mapping
from itertools import accumulate, groupby

from flopcast.base.errors import InputError
from flopcast.interop.launch.read.megatron import CP_STYLES, DISPATCHERS, FP8_RECIPES, SHARDING, SMALL_OPS
from flopcast.interop.launch.text import Settings, command_text, present
from flopcast.interop.launch.write.common import Planned
from flopcast.interop.launch.write.megatron_network import network_flags
from flopcast.models.nearest import hybrid_pattern, prediction_pattern
from flopcast.models.parts import Mamba2, Mlp
from flopcast.workloads.training.launch.megatron import fuses_experts, has_multicast, has_narrow_state

TOOL, ANY_CONNECTIONS = "Megatron-LM", "any"
_TRIAL = {"--mock-data": True, "--tokenizer-type": "NullTokenizer", "--train-iters": 20, "--lr": "1e-4"}
_TRIAL |= {"--log-interval": 1, "--eval-iters": 0, "--eval-interval": 1000}
# Without this, each of the dataloader's workers builds a seq_len x seq_len mask that attention never reads.
_TRIAL |= {"--no-create-attention-mask-in-dataloader": True}
# As in Megatron-Bridge's recipes. A step whose tokens overflow the buffer is run again without the graph.
_FUSED_EXPERTS: Settings = {"--moe-expert-rank-capacity-factor": 1.5, "--moe-paged-stash": True}
_FUSED_EXPERTS |= {"--use-transformer-engine-op-fuser": True, "--moe-mlp-glu-interleave-size": 32}
# Other ways to say what `megatron_layout` says, which must go when it is applied to a script.
RIVALS = """--num-layers-per-virtual-pipeline-stage --decoder-first-pipeline-num-layers
    --decoder-last-pipeline-num-layers --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split
    --recompute-activations --checkpoint-activations --use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward
    --use-custom-fsdp --hierarchical-context-parallel-sizes --hybrid-override-pattern"""


def megatron_text(job: Planned) -> str:
    tower, work = job.model.spec.main, job.work
    if job.train.attention_dtype:
        way_out = "leave it out, or set fp8_dot_product_attention in Megatron-Bridge or NeMo"
        raise InputError(f"train.attention_dtype: {TOOL} has no flag for it; {way_out}.")
    shapes = network_flags(tower, job.train.seq_len)
    flags = present(shapes | _train_flags(job) | _expert_flags(job) | graph_flags(job) | megatron_layout(job))
    flags |= _TRIAL | {"--vocab-size": tower.embedding.vocab}
    lines = ["#!/bin/bash", job.title(TOOL), "# Run it on every node. It takes 20 steps on mock data."]
    lines += ["# Add your data, optimizer settings, rotary base and norm epsilon: a job has none of them."]
    if job.train.fused_cross_entropy:
        lines.append("# The fused loss needs Transformer Engine 2.19 or later.")
    if connections(job) == 1:
        lines.append("export CUDA_DEVICE_MAX_CONNECTIONS=1")
    if "--tp-comm-overlap" in flags and not has_multicast(work.machine.cluster):
        lines.append("export UB_SKIPMC=1")
    if "--use-transformer-engine-op-fuser" in flags:
        lines.append("export NVTE_CUTEDSL_FUSED_GROUPED_MLP=1")
    script = "pretrain_hybrid.py" if hybrid_pattern(tower) else "pretrain_gpt.py"
    return "\n".join([*lines, command_text(f"{job.torchrun()} \\\n    {script}", flags)])


def connections(job: Planned) -> int | str | None:
    """CUDA_DEVICE_MAX_CONNECTIONS. Tensor parallelism needs kernels to start in order; FSDP and ep_overlap do not."""
    if job.plan.zero > 1 or job.plan.ep_overlap:
        return None
    return 1 if job.plan.tp * job.plan.cp > 1 else ANY_CONNECTIONS


def megatron_layout(job: Planned) -> Settings:
    plan, chunks = job.plan, job.chunks()
    is_fsdp, is_split = plan.zero > 1, plan.sequence_parallel and plan.tp > 1
    every = max(plan.stage_layers or chunks)
    method, layers = None, None
    if plan.recompute == "full":
        is_partial = (plan.recompute_layers or every) < every
        method, layers = ("block", plan.recompute_layers // plan.virtual_stages) if is_partial else ("uniform", 1)
    has_experts = plan.ep is not None
    small_ops = [each for each in SMALL_OPS if each != "mla_up_proj" or "kv_rank" in job.model.sizes]
    return {
        "--tensor-model-parallel-size": plan.tp,
        "--pipeline-model-parallel-size": plan.pp,
        "--context-parallel-size": plan.cp,
        "--cp-comm-type": _key_for(CP_STYLES, plan.cp_style) if plan.cp > 1 else None,
        "--expert-model-parallel-size": plan.ep,
        "--expert-tensor-parallel-size": plan.expert_tp,
        "--micro-batch-size": plan.micro_batch,
        "--global-batch-size": job.train.global_batch,
        **_stages(job, chunks),
        "--sequence-parallel": is_split,
        "--tp-comm-overlap": plan.tp_overlap and is_split,
        "--use-distributed-optimizer": plan.zero > 0,
        "--use-megatron-fsdp": is_fsdp,
        "--data-parallel-sharding-strategy": _key_for(SHARDING, plan.zero) if is_fsdp else None,
        **(_fsdp_flags(job) if is_fsdp else {}),
        "--num-distributed-optimizer-instances": job.copies if job.copies > 1 else None,
        "--overlap-grad-reduce": plan.dp_overlap,
        "--overlap-param-gather": plan.dp_overlap and plan.zero > 0,
        "--overlap-moe-expert-parallel-comm": plan.ep_overlap,
        "--recompute-granularity": None if plan.recompute == "none" else plan.recompute,
        "--recompute-method": method,
        "--recompute-num-layers": layers,
        "--recompute-modules": small_ops if plan.recompute == "selective" and has_experts else None,
        "--optimizer-cpu-offload": plan.offload == "optimizer",
        "--cpu-offloading-num-layers": len(job.model.layers) - 1 if plan.offload_activations else None,
    }


def _fsdp_flags(job: Planned) -> Settings:
    """Megatron-FSDP has flags of its own for the types of its state."""
    flags: Settings = {"--ckpt-format": "fsdp_dtensor", "--megatron-fsdp-main-grads-dtype": job.train.grad_dtype}
    if job.train.master_dtype != "fp32":
        flags["--megatron-fsdp-main-params-dtype"] = job.train.master_dtype
    if job.plan.zero == 3:  # otherwise each GPU builds the whole model before it is sharded
        flags["--init-model-with-meta-device"] = True
    return flags


def _stages(job: Planned, chunks: list[int]) -> Settings:
    """A hybrid's pattern holds its stages, and Megatron refuses any other way to say them beside it."""
    virtual, layout = "--num-virtual-stages-per-pipeline-rank", "--pipeline-model-parallel-layout"
    if pattern := hybrid_pattern(job.model.spec.main):
        stages = (pattern[end - count : end] for count, end in zip(chunks, accumulate(chunks), strict=True))
        return {
            virtual: None,
            layout: None,
            "--hybrid-layer-pattern": "|".join(stages) + prediction_pattern(job.model.spec.main),
        }
    if len(set(chunks)) > 1:
        return {virtual: None, layout: _layout(chunks, job.model.spec.main.extra_tokens)}
    return {virtual: job.plan.virtual_stages if job.plan.virtual_stages > 1 else None, layout: None}


def nemo_layout(job: Planned) -> Settings:
    flags = megatron_layout(job)
    same = ("tensor-model-parallel-size", "pipeline-model-parallel-size", "context-parallel-size", "micro-batch-size")
    keys = {name.replace("-", "_"): flags[f"--{name}"] for name in (*same, "expert-model-parallel-size")}
    keys |= {f"activations_checkpoint_{key}": flags[f"--recompute-{key}"] for key in ("granularity", "method")}
    keys |= {
        "activations_checkpoint_num_layers": flags["--recompute-num-layers"],
        "virtual_pipeline_model_parallel_size": job.plan.virtual_stages if job.plan.virtual_stages > 1 else None,
        "sequence_parallel": flags["--sequence-parallel"],
        "ub_tp_comm_overlap": flags["--tp-comm-overlap"],
        "optim.name": "mcore_distributed_optim" if job.plan.zero else "fused_adam",
        "optim.overlap_grad_sync": flags["--overlap-grad-reduce"],
        "optim.overlap_param_sync": flags["--overlap-param-gather"],
    }
    return {f"model.{name}": value for name, value in keys.items()}


def _key_for(table: Mapping[str, object], value: object) -> str:
    return next(key for key, entry in table.items() if entry == value)


def _layout(chunks: list[int], extra_tokens: int) -> str:
    """E is the embedding, t a layer, m a layer of multi-token prediction and L the loss."""

    def layers(count: int) -> str:
        return "t" * count if count < 3 else f"t*{count}"

    # A repeated group cannot hold a repeat of its own.
    runs = ((count, len(list(alike))) for count, alike in groupby(chunks[1:-1]))
    middle = "".join(f"({'t' * count}|)*{n}" if n > 2 else f"{layers(count)}|" * n for count, n in runs)
    return f"E{layers(chunks[0])}|{middle}{layers(chunks[-1])}{'m' * extra_tokens}L"


def _train_flags(job: Planned) -> Settings:
    train, is_fp16 = job.train, job.train.precision == "fp16"
    is_fp8 = train.precision in FP8_RECIPES.values()
    narrow = {"--main-params-dtype": train.master_dtype == "fp16" and "fp16"}
    moments = train.optimizer_dtype in ("bf16", "fp16", "fp8") and train.optimizer_dtype
    narrow |= {"--exp-avg-dtype": moments, "--exp-avg-sq-dtype": moments}
    return {
        "--seq-length": train.seq_len,
        "--fp16" if is_fp16 else "--bf16": True,
        "--fp8-format": is_fp8 and ("hybrid" if train.precision == "fp8-tensorwise" else "e4m3"),
        "--fp8-recipe": is_fp8 and train.precision.removeprefix("fp8-"),
        "--fp8-param-gather": train.weight_dtype == "fp8",
        "--fp4-format": train.precision == "nvfp4" and "e2m1",
        "--grad-reduce-in-bf16": train.grad_dtype == "bf16" and not is_fp16,
        "--accumulate-allreduce-grads-in-fp32": train.grad_dtype == "fp32" and is_fp16,
        "--use-precision-aware-optimizer": has_narrow_state(train) or bool(job.plan.offload),
        **narrow,
        "--optimizer": train.optimizer != "adam" and train.optimizer,
        "--clip-grad": None if train.clip_gradients else "0",
        "--attention-backend": train.attention == "unfused" and "unfused",
        **dict.fromkeys(("--attention-dropout", "--hidden-dropout"), "0.1" if train.dropout else "0"),
        "--cross-entropy-loss-fusion": train.fused_cross_entropy,
        "--cross-entropy-fusion-impl": train.fused_cross_entropy and "te",  # the native one keeps fp32 logits
    }


def _expert_flags(job: Planned) -> Settings:
    if job.plan.ep is None:
        return {}
    gpus, network = job.plan.ep * job.plan.expert_tp, job.result.job.system.scale_out
    flags = dispatch_flags(job)
    is_flex = flags["--moe-token-dispatcher-type"] == "flex"
    if is_flex and gpus > job.work.machine.cluster.domain and network not in (None, "infiniband", "roce"):
        other = "train.moe_dispatch all-to-all needs none"
        job.notes.warn(f"Over {network}, the flex dispatcher needs a port of DeepEP to that network; {other}.")
    return {
        "--moe-grouped-gemm": True,
        "--moe-permute-fusion": True,
        **flags,
        "--moe-expert-capacity-factor": job.train.capacity_factor,
        "--moe-pad-expert-input-to-capacity": bool(job.train.capacity_factor),
    }


def dispatch_flags(job: Planned) -> Settings:
    dispatch = job.train.moe_dispatch or "all-to-all"
    if dispatch in DISPATCHERS.values():
        return {"--moe-token-dispatcher-type": _key_for(DISPATCHERS, dispatch), "--moe-flex-dispatcher-backend": None}
    return {
        "--moe-token-dispatcher-type": "flex",
        "--moe-flex-dispatcher-backend": dispatch,
        "--moe-router-dtype": "fp32",
    }


def graph_flags(job: Planned) -> Settings:
    """A dropless MoE has no fixed shapes, so its experts either stay outside the graphs or get a buffer with room."""
    train, tower = job.train, job.model.spec.main
    if train.cuda_graphs == "layers":
        mlp = ["mlp"] if tower.parts(Mlp) and not job.plan.ep_overlap else []
        other = ["mamba"] if tower.parts(Mamba2) else mlp
        routing = ["moe_router"] if train.capacity_factor else ["moe_router", "moe_preprocess"]
        modules = ["attn", *other, *routing] if job.model.has_experts else None
        return {"--cuda-graph-impl": "transformer_engine", "--cuda-graph-modules": modules}
    if not train.cuda_graphs:
        return {}
    flags: Settings = {"--cuda-graph-impl": "full_iteration", "--no-check-for-nan-in-loss-and-grad": True}
    return flags | (_FUSED_EXPERTS if job.model.has_experts and fuses_experts(train) else {})
