"""The command lines of vLLM and SGLang."""

import json
import shlex

from flopcast.launch.read.checkpoints import preset_of, published_format
from flopcast.launch.text import Settings, command_text, comment, present
from flopcast.launch.write.common import Planned, refusal
from flopcast.models.sources import presets

_HALVES = {"bf16": "bfloat16", "fp16": "float16"}
# Only fp8 is quantised as the weights are loaded. The others name what a checkpoint must already hold.
_METHODS = {"fp8": "fp8", "int4": "awq", "nvfp4": "modelopt_fp4", "mxfp4": "mxfp4", "int8": "w8a8_int8"}


def vllm_layout(job: Planned) -> Settings:
    plan, has_experts = job.plan, job.plan.ep is not None
    if has_experts and plan.ep not in (1, plan.tp):
        raise refusal(
            "vLLM", "plan.ep", f"it spreads experts over all {plan.tp} GPUs or none; set ep to {plan.tp} or 1"
        )
    ranks = plan.tp if plan.attention_dp else 1
    return {
        "--tensor-parallel-size -tp": plan.tp // ranks,
        "--pipeline-parallel-size -pp": plan.pp,
        "--data-parallel-size -dp": ranks if has_experts else plan.dp,
        "--enable-expert-parallel -ep": (plan.ep or 1) > 1,
        "--max-num-batched-tokens": job.serve.max_batch_tokens,
        "--max-num-seqs": job.serve.max_batch_size,
    }


def sglang_layout(job: Planned, is_old: bool = False) -> Settings:
    """Before 1.0, a switch turned the replicas into attention ranks."""
    plan = job.plan
    ranks = plan.tp if plan.attention_dp else 1
    replicas = plan.dp if ranks == 1 and plan.pp == 1 else 1
    return {
        "--tp-size --tensor-parallel-size --tp": plan.tp,
        "--pp-size --pipeline-parallel-size": plan.pp,
        "--dp-size --data-parallel-size --dp": replicas * (ranks if is_old else 1),
        "--enable-dp-attention" if is_old else "--attn-dp-size": ranks > 1 and (is_old or ranks),
        "--ep-size --expert-parallel-size --ep": plan.ep,
        "--chunked-prefill-size": job.serve.max_batch_tokens * ranks,
        # Its own default follows from the cache, and a larger figure would reserve memory.
        "--max-running-requests": None if job.is_assumed("serve.max_batch_size") else job.serve.max_batch_size * ranks,
    }


def commands_needed(job: Planned, layout: Settings) -> int:
    """How many times the command must be started to fill the GPUs."""
    degrees = [
        each
        for name, each in layout.items()
        if name.startswith(("--tensor", "--pipeline", "--data", "--tp", "--pp", "--dp"))
    ]
    gpus = degrees[0] * degrees[1] * (1 if layout.get("--enable-dp-attention") else degrees[2])
    return int(job.gpus // gpus)


def vllm_text(job: Planned) -> str:
    serve, layout = job.serve, vllm_layout(job)
    if serve.max_batch_tokens < serve.max_batch_size:
        raise refusal("vLLM", "serve.max_batch_tokens", "it must be at least max_batch_size; raise it")
    model, common = _engine(job, "vLLM")
    if common["--quantization"] == _METHODS["int8"]:
        common["--quantization"] = "compressed-tensors"
    drafts = {"method": "mtp"} if job.decoder.extra_tokens else {"method": "eagle", "model": "DRAFT_MODEL"}
    flags = {
        "--max-model-len": serve.max_model_len,
        "--gpu-memory-utilization": serve.gpu_memory_utilization,
        "--speculative-config": (
            serve.draft_tokens and json.dumps(drafts | {"num_speculative_tokens": serve.draft_tokens})
        )
        or None,
    }
    return _script(job, "vLLM", f"vllm serve {model}", layout, common | flags)


def sglang_text(job: Planned) -> str:
    serve, layout = job.serve, sglang_layout(job)
    model, common = _engine(job, "SGLang")
    common["--kv-cache-dtype"] = common["--kv-cache-dtype"] and {"fp8": "fp8_e4m3", "bf16": "bf16"}.get(serve.kv_cache)
    flags = {"--context-length": serve.max_model_len, "--mem-fraction-static": serve.gpu_memory_utilization}
    if steps := serve.draft_tokens:
        flags |= {"--speculative-algorithm": "EAGLE", "--speculative-num-steps": steps, "--speculative-eagle-topk": 1}
        flags |= {"--speculative-num-draft-tokens": steps + 1}
        flags |= {"--speculative-draft-model-path": None if job.decoder.extra_tokens else "DRAFT_MODEL"}
    return _script(job, "SGLang", f"python -m sglang.launch_server --model-path {model}", layout, common | flags)


def _engine(job: Planned, tool: str) -> tuple[str, Settings]:
    """The checkpoint as a word for the shell, and the flags that both engines have."""
    serve = job.serve
    if job.plan.prefill:
        raise refusal(tool, "plan.prefill", "one command starts one pool; export each pool as a job of its own")
    if serve.batching == "static":
        raise refusal(tool, "serve.batching", "it only batches continuously; leave it out")
    if serve.kv_cache == "int8":
        raise refusal(tool, "serve.kv_cache", "its 8-bit cache is fp8; use that")
    if serve.weights not in (*_HALVES, *_METHODS):
        raise refusal(tool, "serve.weights", f"{serve.weights} is none of {', '.join((*_HALVES, *_METHODS))}")
    if serve.draft_tokens and not job.decoder.extra_tokens:
        job.notes.warn("Replace DRAFT_MODEL with the checkpoint of the draft model.")
    if job.is_assumed("serve.max_model_len"):
        job.notes.warn(
            f"The context is limited to the longest request, {serve.max_model_len:,}; see serve.max_model_len."
        )
    name, stored = _checkpoint(job)
    half = serve.weights if serve.weights in _HALVES else serve.kv_cache if serve.kv_cache in _HALVES else None
    is_usable = name and (stored == serve.weights or (stored is None and serve.weights in (*_HALVES, "fp8")))
    if not is_usable:
        job.notes.warn(f"Set MODEL to a checkpoint of {job.result.model_name} with {serve.weights} weights.")
    flags = {
        "--dtype": _HALVES.get(half or ""),
        "--quantization": None if is_usable and stored else _METHODS.get(serve.weights),
        "--kv-cache-dtype": serve.kv_cache != half and _HALVES.get(serve.kv_cache, serve.kv_cache),
    }
    return shlex.quote(name) if is_usable else '"${MODEL:?the checkpoint to serve}"', flags


def _checkpoint(job: Planned) -> tuple[str, str | None]:
    """Its name, if the job has one, and its format unless that is 16-bit."""
    name = job.result.model_name
    if name in presets():
        return presets()[name].get("hub_id", ""), published_format(name, name)
    if "/" not in name or name.startswith("-") or name.endswith("(changed)") or not name.isprintable():
        return "", None
    stored = published_format(name, preset_of(name))
    return name.removesuffix("/config.json"), None if stored == "bf16" else stored


def _script(job: Planned, tool: str, start: str, layout: Settings, flags: Settings) -> str:
    lines, copies = ["#!/bin/bash", job.title(tool)], commands_needed(job, layout)
    if copies > 1:
        lines.append(comment(f"Start {copies} of these, each on {job.gpus // copies} GPUs, behind a load balancer."))
        job.notes.warn(f"The command starts one of {copies} replicas; start each on its own GPUs.")
    if job.gpus // copies > job.per_node:
        job.notes.warn(f"The command spans several nodes of {job.per_node} GPUs; add {tool}'s flags for joining them.")
    needed = {name.split()[0]: each for name, each in layout.items() if each is True or each != 1 or "max" in name}
    return "\n".join([*lines, command_text(start, present(needed | flags))])
