"""The forward and backward steps of a block, with every collective derived from the placements."""

from collections import defaultdict
from collections.abc import Collection

from flopcast.graph.core import Value
from flopcast.lower.dataflow import Dataflow
from flopcast.lower.kernels import main_kernel, summing
from flopcast.lower.placement import Tensor
from flopcast.lower.program import Step
from flopcast.lower.shard import Node


def forward_steps(flow: Dataflow, running: Collection[Node]) -> list[Step]:
    """The steps of the `running` nodes: all of them, or those that a recomputation repeats.

    A collective belongs to the op that needs it: a reduction to the op that left the partial sum, a gather or an
    all-to-all to the op that asks for another placement. Consumers of one placement share it.
    """
    steps: list[Step] = []
    done: set[Tensor] = set()

    def fetch(tensor: Tensor, consumer: Node | None) -> None:
        home, producer = flow.home(tensor.value), flow.producers.get(tensor.value)
        is_producers = producer is not None and (bool(home.partial) or producer.op.kind in ("attend", "scan"))
        owner = producer if is_producers else consumer
        if owner in running and owner is not None and tensor not in done:
            done.add(tensor)
            beside = main_kernel(flow.kernels[owner].forward, last=is_producers)
            steps.extend(flow.collectives(home, tensor, owner, beside))

    for node in flow.nodes:
        for tensor in node.activations:
            fetch(tensor, node)
        if node in running:
            steps += flow.kernels[node].forward
    fetch(flow.output, None)
    return steps


def backward_steps(flow: Dataflow) -> list[Step]:
    steps: list[Step] = []
    # The gradients that have reached each value, by placement, with the nodes that sent them.
    arrived: dict[Value, dict[Tensor, list[Node | None]]] = defaultdict(lambda: defaultdict(list))
    arrived[flow.output.value][flow.output].append(None)
    regathered: set[Tensor] = set()

    def collect(value: Value, producer: Node | None) -> None:
        """Sum a value's gradients before reducing them, so that its consumers share one collective."""
        wanted = Tensor(value, flow.home(value).shape)
        gradients = arrived.pop(value, {})
        for gradient, senders in gradients.items():
            steps.extend(summing(gradient) for _ in senders[1:])
            owner = senders[-1] if gradient.partial else producer
            kernels = flow.kernels[owner] if owner else None
            # The weight's gradient does not wait for the reduction of the input's, and so can overlap it.
            independent = kernels.weight_gradient if kernels and gradient.partial else ()
            input_gradient = kernels.input_gradient if kernels else ()
            # A panel of the input's gradient is reduced while the following panel is computed.
            beside = main_kernel(input_gradient if flow.layout.is_summa else independent or input_gradient)
            steps.extend(flow.collectives(gradient, wanted, owner, beside, independent=bool(independent)))
        steps.extend(summing(wanted) for _ in list(gradients)[1:])

    for node in reversed(flow.nodes):
        kernels = flow.kernels[node]
        for output in node.outputs:
            collect(output.value, node)
        for tensor in node.saves:
            if tensor not in regathered:
                regathered.add(tensor)
                # SUMMA gathers the input again panel by panel, beside the GEMM that reads it.
                in_panels = flow.layout.is_summa and kernels.weight_gradient
                beside = main_kernel(kernels.weight_gradient if in_panels else kernels.input_gradient)
                steps += flow.collectives(flow.stored(node, tensor), tensor, node, beside, independent=True)
        steps += kernels.input_gradient + kernels.weight_gradient
        for tensor in node.activations:
            arrived[tensor.value][node.gradient_of(tensor)].append(node)
    for value in list(arrived):
        collect(value, None)
    return steps
