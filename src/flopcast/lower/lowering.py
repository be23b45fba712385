"""All the passes, in order. A program holds no sizes, so one serves every plan with its layout."""

from functools import lru_cache

from flopcast.graph.core import Graph
from flopcast.lower.dataflow import Dataflow
from flopcast.lower.passes import backward_steps, forward_steps
from flopcast.lower.placement import Layout
from flopcast.lower.program import Program
from flopcast.lower.recompute import checkpointing


@lru_cache(maxsize=1024)
def lower(graph: Graph, layout: Layout) -> Program:
    flow = Dataflow(graph, layout)
    return Program(
        forward=tuple(forward_steps(flow, flow.nodes)),
        backward=tuple(backward_steps(flow)),
        checkpointing={
            "none": checkpointing(flow, None),
            "selective": checkpointing(flow, layout.selective),
            "full": checkpointing(flow, layout.full),
        },
        weight_gradients=tuple(node.gradient_of(each) for node in flow.nodes for each in node.weights),
        output=flow.output,
    )
