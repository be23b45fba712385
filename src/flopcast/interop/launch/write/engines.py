"""The command lines of vLLM and SGLang. workloads/serving/launch.py says what they cannot launch."""

import json
import re
import shlex
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from flopcast.base.num import GIB
from flopcast.interop.launch.text import Settings, command_text, comment, present
from flopcast.interop.launch.write.common import Planned, refusal
from flopcast.io.files import existing_path
from flopcast.models.names import preset_of, published_format
from flopcast.models.published import UNKNOWN, format_in_name
from flopcast.models.sources import presets
from flopcast.software.engine import load_engine
from flopcast.workloads.serving.forecast import ServingEvaluation
from flopcast.workloads.serving.launch import export_refusals, job_refusals, plan_refusals
from flopcast.workloads.serving.memory import memory_of
from flopcast.workloads.serving.replica import Replica
from flopcast.workloads.serving.resolve import Service

_HALVES = {"bf16": "bfloat16", "fp16": "float16"}
# The values of --quantization that make `fp8` weights from a 16-bit checkpoint as it is loaded, by their recipe.
_VLLM_ONLINE = {"fp8-static": "fp8_per_tensor", "fp8-blockwise": "fp8_per_block"}
_SGLANG_ONLINE = {"fp8-static": "fp8"}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}

# The lines before a command that spans nodes, and the flags that end it. Only vLLM's first node serves requests.
_JOINING = {
    "vLLM": (['[ "${NODE_RANK:-0}" = 0 ] || set -- --headless "$@"'], '--master-addr "$MASTER_ADDR" "$@"'),
    "SGLang": ([], '--dist-init-addr "$MASTER_ADDR:29500"'),
}


class _Served(NamedTuple):
    """A job's replica, as its forecast built it."""

    service: Service
    replica: Replica


@dataclass(frozen=True)
class PlannedPool(Planned):
    """One of two pools, as a job of its own."""

    service: Service
    replica: Replica


def _served(job: Planned) -> _Served:
    if isinstance(job, PlannedPool):
        return _Served(job.service, job.replica)
    evaluation = ServingEvaluation(job.result)
    return _Served(evaluation.service, evaluation.service.replica(evaluation.fleet.degrees))


def vllm_layout(job: Planned) -> Settings:
    plan, has_experts = job.plan, job.plan.ep is not None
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
    plan, size, (service, replica) = job.plan, job.serve.max_batch_size, _served(job)
    ranks = replica.degrees.attention_ranks
    # One command's replicas must share a node.
    replicas = plan.dp if ranks == 1 and plan.pp == 1 and job.gpus == job.per_node and not _routing(job) else 1
    usual_size = load_engine("sglang").defaults_on(service.chip.memory_bytes, replica.family).max_batch_size
    is_usual = size == usual_size and not job.serve.draft_tokens and replica.role != "decode"
    # Told a number of requests, it would capture graphs up to that, and the memory fraction leaves no room for them.
    graphed = replica.graph_sizes[0]
    graph_flag = "--cuda-graph-max-bs" if is_old else "--cuda-graph-max-bs-decode"
    return {
        "--tp-size --tensor-parallel-size --tp": plan.tp,
        "--pp-size --pipeline-parallel-size": plan.pp,
        "--dp-size --data-parallel-size --dp": replicas * (ranks if is_old else 1),
        "--enable-dp-attention" if is_old else "--attn-dp-size": ranks > 1 and (is_old or ranks),
        "--ep-size --expert-parallel-size --ep": plan.ep,
        "--chunked-prefill-size": None if replica.role == "decode" else job.serve.max_batch_tokens * ranks,
        "--max-running-requests": None if is_usual else size * ranks,
        "--scheduler-recv-interval": job.serve.poll_steps if job.serve.poll_steps > 1 else None,
        graph_flag: graphed if size > graphed > 0 and not is_usual else None,
    }


def commands_needed(job: Planned, layout: Settings) -> int:
    """How many times the command must be started to fill the GPUs."""
    degrees = [
        value
        for name, value in layout.items()
        if name.startswith(("--tensor", "--pipeline", "--data", "--tp", "--pp", "--dp"))
    ]
    gpus = degrees[0] * degrees[1] * (1 if layout.get("--enable-dp-attention") else degrees[2])
    return int(job.gpus // gpus)


def vllm_text(job: Planned) -> str:
    serve, served = job.serve, _launchable(job, "vLLM")
    (model, flags), replica = _model_flags(job, served, _VLLM_ONLINE), served.replica
    usual = replica.engine.defaults_on(served.service.chip.memory_bytes, replica.family)
    fraction = _memory_fraction(job, served)
    is_usually_full = fraction == usual.gpu_memory_utilization == 1
    flags |= {
        "--kv-cache-dtype": _cache_flag(job, served, "fp8"),
        "--max-model-len": _context(job, served) or "auto",
        # It fills the GPU by default, but falls back to less where it cannot measure what is free.
        "--gpu-memory-utilization": None if is_usually_full else fraction,
        "--enforce-eager": not serve.cuda_graphs,
    }
    if replica.dispatches:
        kernels = replica.all_to_all
        backend = kernels and ((replica.role == "decode" and kernels.decode_backend) or kernels.backend)
        flags["--all2all-backend"] = backend or "allgather_reducescatter"
        flags["--enable-dbo"] = replica.degrees.ep_overlap
    if copies := replica.expert_copies:
        flags |= {"--enable-eplb": True, "--eplb-config": json.dumps({"num_redundant_experts": copies})}
    if serve.draft_tokens:
        drafts = {"method": "mtp"} if job.model.spec.main.extra_tokens else {"method": "eagle", "model": "DRAFT_MODEL"}
        drafts = drafts if serve.draft_layers else {"method": "ngram"}
        flags["--speculative-config"] = json.dumps(drafts | {"num_speculative_tokens": serve.draft_tokens})
    if serve.prefix_caching is not None:
        flags["--enable-prefix-caching" if serve.prefix_caching else "--no-enable-prefix-caching"] = True
    if serve.kv_offload_gb and serve.prefix_caching:
        if replica.role != "both":
            raise refusal("vLLM", "serve.kv_offload_gb", "its flag replaces the connector between pools; leave it out")
        flags["--kv-offloading-size"] = round(serve.kv_offload_gb * 1e9 / GIB / replica.degrees.attention_ranks, 4)
    layout = vllm_layout(job)
    # Replicas on other nodes need no joining, and its own balancer ignores the caches.
    if job.plan.ep is None and (job.gpus > job.per_node or _routing(job)):
        layout["--data-parallel-size -dp"] = 1
    start = f"vllm serve {model}"
    if role := _KV_ROLES.get(replica.role):
        start = f'export VLLM_NIXL_SIDE_CHANNEL_HOST="${{ADDRESS:?}}"\n{start}'
        flags["--kv-transfer-config"] = json.dumps({"kv_connector": "NixlConnector", "kv_role": role})
    return _script(job, "vLLM", start, layout, flags)


def sglang_text(job: Planned) -> str:
    serve, served = job.serve, _launchable(job, "SGLang")
    (model, flags), replica = _model_flags(job, served, _SGLANG_ONLINE), served.replica
    start = f"python -m sglang.launch_server --model-path {model}"
    flags |= {
        "--kv-cache-dtype": _cache_flag(job, served, "fp8_e4m3"),
        "--context-length": _context(job, served),
        "--mem-fraction-static": _memory_fraction(job, served),
        "--is-embedding": not replica.model.generates or None,
        **dict.fromkeys(("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"), not serve.cuda_graphs),
    }
    if replica.degrees.attention_ranks > 1:  # each rank runs the dense MLPs and the head for its own requests
        flags |= {"--moe-dense-tp-size": 1, "--enable-dp-lm-head": True, "--moe-a2a-backend": "none"}
    if kernels := replica.all_to_all:
        flags |= {"--moe-a2a-backend": kernels.backend, "--moe-runner-backend": kernels.moe_runner}
        flags["--enable-two-batch-overlap"] = replica.degrees.ep_overlap
    if copies := replica.expert_copies:
        flags |= {"--enable-eplb": True, "--ep-num-redundant-experts": copies}
    if replica.dispatch_buffers:
        tokens = serve.max_batch_size * (1 + replica.draft.tokens)
        buffered = -(-tokens // 4) * 4  # DeepEP aligns its buffers to 4 tokens
        start = f"export SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK={buffered}\n{start}"
    if replica.role != "both":
        start += ' --host "${ADDRESS:?}"'
        flags["--disaggregation-mode"] = replica.role
        if kernels and not kernels.one_sided:
            flags["--deepep-mode"] = replica.dispatch_modes[0].replace("-", "_")
    flags["--disable-radix-cache"] = serve.prefix_caching is False
    if serve.kv_offload_gb and serve.prefix_caching and replica.role != "decode":
        each_gb = max(1, round(serve.kv_offload_gb / replica.degrees.gpus))
        flags |= {"--enable-hierarchical-cache": True, "--hicache-size": each_gb}
    if steps := serve.draft_tokens:
        flags["--speculative-algorithm"] = "EAGLE" if serve.draft_layers else "NGRAM"
        flags["--speculative-num-draft-tokens"] = steps + 1
        if serve.draft_layers:
            flags |= {"--speculative-num-steps": steps, "--speculative-eagle-topk": 1}
            flags["--speculative-draft-model-path"] = None if job.model.spec.main.extra_tokens else "DRAFT_MODEL"
    return _script(job, "SGLang", start, sglang_layout(job), flags)


def _routing(job: Planned) -> str | None:
    """The router that the forecast relies on, if any load balancer will not do."""
    return job.serve.routing or ("cache-aware" if job.serve.prefix_caching else None)


def _launchable(job: Planned, tool: str) -> _Served:
    serve, (service, replica) = job.serve, (served := _served(job))
    memory = service.memory(replica.degrees, serve)
    for field, reason in (
        *export_refusals(replica, serve),
        *job_refusals(replica, serve),
        *plan_refusals(replica, serve, memory),
    ):
        raise refusal(tool, field, reason)
    if memory.fit.is_tight:
        job.notes.warn(f"Memory is tight: the context fits by less than the forecast's error, so {tool} may not start.")
    if serve.draft_tokens and serve.draft_layers and not job.model.spec.main.extra_tokens:
        job.notes.warn("Replace DRAFT_MODEL with the checkpoint of the draft model.")
    return served


def _memory_fraction(job: Planned, served: _Served) -> float:
    """Engines have no flag for headroom, so it lowers their share of memory until the cache is as small as forecast."""
    serve, (service, replica) = job.serve, served
    if not job.result.job.system.headroom_gib:
        return float(serve.gpu_memory_utilization)

    def cache_bytes(thousandths: int) -> float:
        return memory_of(replica, structs.replace(serve, gpu_memory_utilization=thousandths / 1000), 0.0).pool_bytes

    return bisect_right(range(1, 1001), service.memory(replica.degrees, serve).pool_bytes, key=cache_bytes) / 1000


def _context(job: Planned, served: _Served) -> int | None:
    """None leaves it to the checkpoint, where the job's config has no limit and the longest request stood in."""
    context, limit = int(job.serve.max_model_len), job.model.max_seq_len
    has_short_cache = served.replica.family in served.service.engine.memory.long_context_share
    if limit is None and context == served.service.load.longest[1] and not has_short_cache:
        return None
    if limit and context < limit:
        job.notes.warn(f"Requests past {context:,} tokens will be rejected; the model itself takes {limit:,}.")
    return context


def _cache_flag(job: Planned, served: _Served, fp8_name: str) -> str | None:
    """Without the flag, an engine takes the format that the checkpoint asks for."""
    if job.serve.kv_cache == "fp8":
        return fp8_name
    return _HALVES.get(job.serve.kv_cache) if served.service.checkpoint.kv_cache else None


def _model_flags(job: Planned, served: _Served, online: dict[str, str]) -> tuple[str, Settings]:
    """The checkpoint as a word for the shell, and the flags that give its weights their format.

    A quantised checkpoint names its own method, and the engines stop at a --quantization that differs from it.
    """
    serve, recipe = job.serve, served.replica.recipe
    weights = {"awq": "int4", "gptq": "int4"}.get(serve.weights, serve.weights)
    name, stored = _checkpoint(job, served.service.checkpoint.weights)
    method = online.get(recipe.name) if name and stored is None and weights == "fp8" else None
    is_half = recipe.weight is None
    is_as_stored = stored is None if is_half else stored in (UNKNOWN, format_in_name(weights) or weights)
    flags: Settings = {
        "--dtype": _HALVES[recipe.name] if is_half else "float16" if serve.kv_cache == "fp16" else None,
        "--quantization": method,
    }
    if not (is_half or method or (name and stored == weights)):  # nothing else in the command says the format
        stem = re.sub(r"[^A-Za-z\d.]+", "-", job.result.model_name.rpartition("/")[2][:60]).strip("-.")
        flags["--served-model-name"] = f"{stem or 'model'}-{weights}"
    if name and (is_as_stored or method):
        repository, _, revision = (name, "", "") if existing_path(name) else name.partition("@")
        return shlex.quote(repository), flags | {"--revision": revision or None}
    scales = " in blocks of 128 x 128" if recipe.name == "fp8-blockwise" else ""
    job.notes.warn(f"Set MODEL to a checkpoint of {job.result.model_name} with {serve.weights} weights{scales}.")
    return '"${MODEL:?the checkpoint to serve}"', flags


def _checkpoint(job: Planned, published_in: str | None) -> tuple[str, str | None]:
    """Its name, if the job has one, and its format unless that is 16-bit."""
    name = job.result.model_name
    if name in presets():
        return presets()[name].get("hub_id", ""), published_in
    if name.startswith("-") or name.endswith("(changed)") or not name.isprintable():
        return "", None
    if Path(name).name == "config.json":
        name = str(Path(name).parent)
    path = existing_path(name)
    if not (path.is_dir() if path else "/" in name):
        return "", None
    stored = published_in or published_format(name, None if path else preset_of(name))
    return name, None if stored == "bf16" else stored


def _nodes(job: Planned, gpus: int) -> int:
    """The fewest that take equal parts of a command's GPUs, each part whole stages or a piece of one."""
    per_node, pp = job.result.job.system.gpus_per_node, job.plan.pp
    counts = (count for count in range(-(-gpus // per_node), gpus + 1) if gpus % count == 0)
    return next(count for count in counts if pp % count == 0 or count % pp == 0)


def _script(job: Planned, tool: str, start: str, layout: Settings, flags: Settings) -> str:
    lines, copies = ["#!/bin/bash", job.title(tool)], commands_needed(job, layout)
    if copies > 1:
        gpus = job.gpus // copies
        each = f"{gpus} GPUs" if gpus > 1 else "one GPU"
        balancer = f"a {routing} router" if (routing := _routing(job)) else "a load balancer"
        balancer = "the router" if isinstance(job, PlannedPool) else balancer
        lines.append(comment(f"Start {copies} of these, each on {each}, behind {balancer}."))
    joining = ""
    if (nodes := _nodes(job, job.gpus // copies)) > 1:
        how = f"Run it on each of {nodes} nodes, with NODE_RANK from 0 and MASTER_ADDR the address of node 0."
        preamble, address = _JOINING[tool]
        lines += [comment(how), *preamble]
        joining = f' \\\n    --nnodes {nodes} --node-rank "${{NODE_RANK:-0}}" {address}'
    if isinstance(job, PlannedPool) and not joining.endswith('"$@"'):
        joining += ' "$@"'
    needed = {name.split()[0]: value for name, value in layout.items() if value is True or value != 1 or "max" in name}
    return "\n".join([*lines, command_text(start, present(needed | flags)) + joining])
