"""All the passes, in order. A program holds no sizes, so one serves every plan with its layout."""

from functools import lru_cache

from flopcast.graph.core import Graph
from flopcast.lower.dataflow import Dataflow
from flopcast.lower.passes import backward_steps, forward_steps
from flopcast.lower.placement import Layout
from flopcast.lower.program import Kernel, Program
from flopcast.lower.recompute import checkpointing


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
