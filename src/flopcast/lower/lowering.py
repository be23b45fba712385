"""All the passes, in order. A program holds no sizes, so one serves every plan with its layout."""

from functools import lru_cache

from flopcast.graph.core import Graph
from flopcast.lower.attention_kernels import decode_kernel
from flopcast.lower.dataflow import Dataflow
from flopcast.lower.passes import backward_steps, forward_steps
from flopcast.lower.placement import Layout, place, scratch, unsplit
from flopcast.lower.program import Collective, Forward, Kernel, Loss, Matmul, Pointwise, Program, Step
from flopcast.lower.recompute import checkpointing

SAMPLING_PASSES = 3  # over the logits: widening them, the softmax and the draw


@lru_cache(maxsize=1024)
def lower_forward(graph: Graph, layout: Layout) -> Forward:
    """For serving, which has no backward pass."""
    flow = Dataflow(graph, layout)
    steps = tuple(served for step in forward_steps(flow, flow.nodes) for served in _as_served(step))
    narrowed = {tensor.value: tensor for step in steps if isinstance(step, Matmul) for tensor in step.operands[1]}
    weights = {weight.value: narrowed.get(weight.value, weight) for node in flow.nodes for weight in node.weights}
    mixers = tuple(node for node in flow.nodes if node.op.kind in ("attend", "scan"))
    kept = (op.state for op, _ in graph.ops if op.state and op.kind != "scan")
    tails = tuple(scratch("tail", tuple(place(dims, layout).items())) for dims in kept)
    return Forward(steps, tuple(weights.values()), mixers, tuple(map(decode_kernel, mixers)), tails)


def _as_served(step: Step) -> tuple[Step, ...]:
    """An engine samples from the gathered logits in place of a loss, and applies RoPE as it writes the KV cache."""
    if isinstance(step, Loss):
        shape = unsplit(step.logits.dims)
        sampling = Pointwise("sampling", "pointwise", (scratch("logits", shape, "fp32"),) * SAMPLING_PASSES, shape, 0)
        return Collective("all_gather", "tp", scratch("logits", shape)), sampling
    return () if isinstance(step, Kernel) and step.name == "rope" else (step,)


@lru_cache(maxsize=1024)
def lower(graph: Graph, layout: Layout) -> Program:
    flow = Dataflow(graph, layout)
    weight_gradients = (node.local_gradient(weight, layout) for node in flow.nodes for weight in node.weights)
    return Program(
        forward=tuple(forward_steps(flow, flow.nodes)),
        backward=tuple(backward_steps(flow)),
        deferrable=tuple(
            step for kernels in flow.kernels.values() for step in kernels.weight_gradient if isinstance(step, Kernel)
        ),
        checkpointing={
            "none": checkpointing(flow, None),
            "selective": checkpointing(flow, layout.selective),
            "full": checkpointing(flow, layout.full, layout.checkpoint_keeps),
        },
        weight_gradients=tuple(dict.fromkeys(weight_gradients)),
        output=flow.output,
    )
