"""Activation checkpointing: which tensors a block keeps, and which nodes it runs again."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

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
    return [node for node in _of_kind(nodes, "einsum") if node.outputs[0].value.has("head_dim")]


def _cheap_to_recompute(nodes: Nodes) -> Nodes:
    """Norms and activations before a GEMM, and the expansion of a latent."""
    read = {node.inputs[0].value for node in _of_kind(nodes, "einsum")}
    region: Nodes = []
    for node in nodes:
        expands = node.op.kind == "einsum" and node.inputs[0].value.has("q_rank", "kv_rank")
        expanded = {tensor.value for before in region if before.op.kind == "einsum" for tensor in before.outputs}
        feeds = node.outputs[0].value in read or any(tensor.value in expanded for tensor in node.inputs)
        if expands or (node.op.kind == "pointwise" and feeds):
            region.append(node)
    return region


def _all_but_matmuls(nodes: Nodes) -> Nodes:
    """Every pointwise op, and the experts' first GEMMs, whose results grow with top-k."""
    expands = [node for node in _of_kind(nodes, "einsum") if node.outputs[0].value.has("expert_ffn")]
    return [node for node in nodes[:-1] if node.op.kind == "pointwise" or node in expands]  # the last is a sum


class Policy(NamedTuple):
    region: Callable[[Nodes], Nodes] = list  # what is checkpointed
    kept: Callable[[Nodes], Nodes] = lambda _: []  # the nodes in the region whose results are saved anyway
    # The region runs again before its readers' gradients, so those readers save only the inputs that they gathered.
    replays_for_readers: bool = False
    stops_early: bool = False  # the replay ends once the last tensor that is needed has been saved
    prunes: bool = False  # JAX drops each op of the replay whose result no gradient needs


POLICIES: dict[RecomputePolicy, Policy] = {
    "attention": Policy(lambda nodes: _of_kind(nodes, "attend")),
    "small ops": Policy(_cheap_to_recompute, replays_for_readers=True),
    "layer": Policy(),
    "layer but its last matmul": Policy(stops_early=True),
    "layer but unused results": Policy(prunes=True),
    "layer but qkv": Policy(kept=_projections_to_heads),
    "layer but attention and every second matmul": Policy(
        kept=lambda nodes: _of_kind(nodes, "attend") + _of_kind(nodes, "einsum")[::2]
    ),
    "layer but attention and matmuls": Policy(_all_but_matmuls, replays_for_readers=True),
}


def _projections(nodes: Nodes, side: Literal["inputs", "outputs"], *dims: str) -> Nodes:
    return [node for node in _of_kind(nodes, "einsum") if getattr(node, side)[0].value.has(*dims)]


_MLP_WIDTHS = ("ffn", "shared_ffn", "expert_ffn")
# The nodes behind each word of train.checkpoint_keeps.
_KEPT: dict[str, Callable[[Nodes], Nodes]] = {
    "qkv": _projections_to_heads,
    "attention": lambda nodes: _of_kind(nodes, "attend"),
    "o": lambda nodes: _projections(nodes, "inputs", "heads"),
    "up": lambda nodes: _projections(nodes, "outputs", *_MLP_WIDTHS),
    "down": lambda nodes: _projections(nodes, "inputs", *_MLP_WIDTHS),
}


def checkpointing(flow: Dataflow, name: RecomputePolicy | None, keeps: Iterable[str] = ()) -> Checkpointing:
    policy = POLICIES[name] if name else Policy(lambda _: [])
    region = policy.region(flow.nodes)
    kept = policy.kept(flow.nodes) + [node for word in keeps for node in _KEPT[word](flow.nodes)]
    saved: list[Tensor] = []
    for node in flow.nodes:
        if node in region:
            entering = (tensor for tensor in node.activations if flow.producers.get(tensor.value) not in region)
            saved += _at_rest(entering, flow)
            saved += _at_rest(node.outputs, flow) if node in kept else []
            continue
        for tensor in (flow.stored(node, tensor) for tensor in node.saves):
            is_replayed = policy.replays_for_readers and flow.producers.get(tensor.value) in region
            if not is_replayed or flow.is_gathered(tensor):
                saved.append(tensor)
        saved += flow.kernels[node].keeps
    replayed = [node for node in region if node not in kept]
    replayed = _needed_by_gradients(replayed, flow) if policy.prunes else replayed
    recomputed = forward_steps(flow, _until_last_save(replayed) if policy.stops_early else replayed)
    return Checkpointing(tuple(each for each in dict.fromkeys(saved) if not each.value.tied), tuple(recomputed))


def _until_last_save(nodes: Nodes) -> Nodes:
    """A GEMM saves its operands before it runs."""
    end = 0
    for position, node in enumerate(nodes):
        if node.op.kind == "einsum":
            end = position
        elif node.saves:
            end = position + 1
    return nodes[:end]


def _needed_by_gradients(nodes: Nodes, flow: Dataflow) -> Nodes:
    wanted = {tensor.value for node in flow.nodes for tensor in node.saves + flow.kernels[node].keeps}
    needed: Nodes = []
    for node in reversed(nodes):
        if any(tensor.value in wanted for tensor in node.outputs):
            needed.append(node)
            wanted.update(tensor.value for tensor in node.activations)
    return needed[::-1]


def _at_rest(tensors: Iterable[Tensor], flow: Dataflow) -> list[Tensor]:
    return [at_rest(tensor.value, flow.layout) for tensor in tensors]
