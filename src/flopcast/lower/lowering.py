"""All the passes, in order. A program holds no sizes, so one serves every plan with its layout."""

from functools import lru_cache

from flopcast.graph.core import Graph
from flopcast.lower.dataflow import Dataflow
from flopcast.lower.passes import backward_steps, forward_steps
from flopcast.lower.placement import Layout
from flopcast.lower.program import Forward, Kernel, Matmul, Program
from flopcast.lower.recompute import checkpointing


@lru_cache(maxsize=1024)
def lower_forward(graph: Graph, layout: Layout) -> Forward:
    """For serving, which has no backward pass."""
    flow = Dataflow(graph, layout)
    steps = tuple(forward_steps(flow, flow.nodes))
    narrowed = {each.value: each for step in steps if isinstance(step, Matmul) for each in step.operands[1]}
    weights = {each.value: narrowed.get(each.value, each) for node in flow.nodes for each in node.weights}
    mixers = tuple(node for node in flow.nodes if node.op.kind in ("attend", "scan"))
    return Forward(steps, tuple(weights.values()), mixers)


@lru_cache(maxsize=1024)
def lower(graph: Graph, layout: Layout) -> Program:
    flow = Dataflow(graph, layout)
    return Program(
        forward=tuple(forward_steps(flow, flow.nodes)),
        backward=tuple(backward_steps(flow)),
        deferrable=tuple(
            step for each in flow.kernels.values() for step in each.weight_gradient if isinstance(step, Kernel)
        ),
        checkpointing={
            "none": checkpointing(flow, None),
            "selective": checkpointing(flow, layout.selective),
            "full": checkpointing(flow, layout.full),
        },
        weight_gradients=tuple(dict.fromkeys(node.held(each, layout) for node in flow.nodes for each in node.weights)),
        output=flow.output,
    )
