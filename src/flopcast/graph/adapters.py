"""LoRA, for any graph: freeze every weight, and add a low-rank detour around the chosen linear layers."""

from functools import lru_cache

from msgspec.structs import replace

from flopcast.graph import builders as nn
from flopcast.graph.core import Graph, Value, graph_of

_ATTENTION_DIMS = {"heads", "kv_heads", "scan_heads", "scan_groups", "q_rank", "kv_rank", "rope_dim"}


@lru_cache(maxsize=256)
def adapted(graph: Graph, *, only_attention: bool) -> Graph:
    """Routers and heads get no adapter. The detour's width is the dimension `lora`."""
    new = {each: replace(each, frozen=True) for each in graph.weights}
    for op, value in graph.ops:
        inputs = tuple(new.get(each, each) for each in op.inputs)
        new[value] = replace(value, op=replace(op, inputs=inputs))
        if op.kind == "einsum" and not op.precise and (not only_attention or _ATTENTION_DIMS & {*inputs[1].dims}):
            new[value] += _detour(inputs[0], op.name)
    return graph_of(new[graph.output])


def _detour(x: Value, spec: str) -> Value:
    before, after = spec.split(" -> ")
    return nn.linear(nn.linear(x, f"{before} -> lora", precise=True), f"lora -> {after}", precise=True)
