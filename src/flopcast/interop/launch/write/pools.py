"""One script for a prefill pool, a decode pool and the router between them. $POOL chooses the part that it starts."""

import textwrap
from collections.abc import Callable

from msgspec.structs import asdict, replace

from flopcast.interop.launch.text import command_text, comment, present
from flopcast.interop.launch.write.common import Planned, refusal
from flopcast.interop.launch.write.engines import PlannedPool
from flopcast.job.schema import Plan, Split
from flopcast.workloads.serving.forecast import Fleet, ServingEvaluation
from flopcast.workloads.serving.launch import handover_refusals
from flopcast.workloads.serving.memory import step_limits
from flopcast.workloads.serving.resolve import Service

# From sglang_router/router_args.py and vllm_router/router_args.py: the command, and what follows a prefill URL.
_ROUTERS = {
    "sglang": ("python -m sglang_router.launch_router --pd-disaggregation", " 8998"),
    "vllm": ("vllm-router --vllm-pd-disaggregation", ""),
}
_POLICIES = {
    "random": "random",
    "round-robin": "round_robin",
    "least-loaded": "power_of_two",
    "cache-aware": "cache_aware",
}
_USAGE = (
    "Run it with POOL=prefill or POOL=decode on the nodes of that pool, and ADDRESS the node's own address.",
    "Then run it once with POOL=router, and each replica's URL in PREFILL_URLS or DECODE_URLS, separated by spaces.",
)


def pools_text(job: Planned, tool: str, write: Callable[[Planned], str]) -> str:
    """`write` gives the script of one pool. Arguments, such as --port, are passed on to each part."""
    evaluation = ServingEvaluation(job.result)
    assert evaluation.prefill is not None
    prefill = _pool(job, evaluation.service.pool("prefill"), evaluation.prefill, job.plan.prefill)
    decode = _pool(job, evaluation.service.pool("decode"), evaluation.fleet, job.plan)
    for field, reason in handover_refusals(prefill.replica, decode.replica):
        raise refusal(tool, field, reason)
    routing = job.serve.routing or evaluation.service.load.usual_routing
    parts = {"prefill": write(prefill), "decode": write(decode), "router": _router(tool, routing)}
    lines = ["#!/bin/bash", *map(comment, _USAGE), "case ${POOL:?prefill, decode or router} in"]
    for name, text in parts.items():
        lines += [f"{name})", textwrap.indent(text.removeprefix("#!/bin/bash\n"), "    "), "    ;;"]
    return "\n".join([*lines, '*) echo "POOL must be prefill, decode or router." >&2; exit 2 ;;', "esac"])


def _pool(job: Planned, service: Service, fleet: Fleet, split: Split) -> PlannedPool:
    """As a job of its own, with that pool's GPUs and limits."""
    replica, (_, system) = service.replica(fleet.degrees), service.cluster(fleet.gpus, job.notes.copy())
    limits = {"gpu_memory_utilization": service.utilization(fleet.degrees, job.serve)}
    serve = replace(job.serve, **limits, max_batch_tokens=step_limits(replica, job.serve)[0])
    plan = Plan(**{name: value for name, value in asdict(split).items() if name in Split.__struct_fields__})
    own = replace(job.result.job, system=system, serve=serve, plan=plan)
    return PlannedPool(replace(job.result, job=own, gpu_name=service.chip.name), job.model, job.notes, service, replica)


def _router(tool: str, routing: str) -> str:
    """Only prompts gain from a cache."""
    command, bootstrap_port = _ROUTERS[tool]
    policies = {"--policy": _POLICIES[routing], "--decode-policy": routing == "cache-aware" and "power_of_two"}
    lines = [
        f'for url in ${{PREFILL_URLS:?}}; do set -- "$@" --prefill "$url"{bootstrap_port}; done',
        'for url in ${DECODE_URLS:?}; do set -- "$@" --decode "$url"; done',
    ]
    return "\n".join([*lines, command_text(command, present(policies)) + ' "$@"'])
