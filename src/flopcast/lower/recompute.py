"""Activation checkpointing: which tensors a block keeps, and which nodes it runs again."""

from collections.abc import Callable, Iterable

from flopcast.lower.dataflow import Dataflow
from flopcast.lower.passes import forward_steps
from flopcast.lower.placement import Tensor, at_rest
from flopcast.lower.program import Checkpointing
from flopcast.lower.shard import Node
from flopcast.software.profile import RecomputePolicy

Nodes = list[Node]


def _of_kind(nodes: Nodes, kind: str) -> Nodes:
    return [node for node in nodes if node.op.kind == kind]


def _projections_to_heads(nodes: Nodes) -> Nodes:
    return [node for node in _of_kind(nodes, "einsum") if "head_dim" in node.outputs[0].value.dims]


def _cheap_to_redo(nodes: Nodes) -> Nodes:
    """Norms and activations before a product, and the expansion of a latent."""
    read = {node.inputs[0].value for node in _of_kind(nodes, "einsum")}
    region: Nodes = []
    for node in nodes:
        expands = node.op.kind == "einsum" and node.inputs[0].value.dims[-1] in ("q_rank", "kv_rank")
        expanded = {each.value for before in region if before.op.kind == "einsum" for each in before.outputs}
        feeds = node.outputs[0].value in read or any(each.value in expanded for each in node.inputs)
        if expands or (node.op.kind == "pointwise" and feeds):
            region.append(node)
    return region


# Each policy gives the checkpointed region, and the nodes in it whose results are kept all the same.
POLICIES: dict[RecomputePolicy, Callable[[Nodes], tuple[Nodes, Nodes]]] = {
    "attention": lambda nodes: (_of_kind(nodes, "attend"), []),
    "small ops": lambda nodes: (_cheap_to_redo(nodes), []),
    "layer": lambda nodes: (nodes, []),
    "layer but qkv": lambda nodes: (nodes, _projections_to_heads(nodes)),
    "layer but attention and every second matmul": lambda nodes: (
        nodes,
        _of_kind(nodes, "attend") + _of_kind(nodes, "einsum")[::2],
    ),
}


def checkpointing(flow: Dataflow, policy: RecomputePolicy | None) -> Checkpointing:
    region, kept = POLICIES[policy](flow.nodes) if policy else ([], [])
    saved: list[Tensor] = []
    for node in flow.nodes:
        if node not in region:
            saved += [flow.stored(node, each) for each in node.saves]
            saved += flow.kernels[node].keeps
        else:
            entering = (each for each in node.activations if flow.producers.get(each.value) not in region)
            saved += _at_rest(entering, flow)
            saved += _at_rest(node.outputs, flow) if node in kept else []
    if policy == "small ops":  # they run again before their readers' gradients, so those save nothing either
        saved = [each for each in saved if flow.producers.get(each.value) not in region]
    redone = forward_steps(flow, [node for node in region if node not in kept])
    return Checkpointing(tuple(dict.fromkeys(saved)), tuple(redone))


def _at_rest(tensors: Iterable[Tensor], flow: Dataflow) -> list[Tensor]:
    return [at_rest(each.value, flow.layout) for each in tensors]
