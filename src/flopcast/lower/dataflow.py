"""A block's nodes with their kernels, and where each value comes from: what the later passes share."""

from collections import defaultdict

from msgspec.structs import replace

from flopcast.graph.core import Graph, Value
from flopcast.lower.fuse import fuse
from flopcast.lower.kernels import kernels_of
from flopcast.lower.placement import EXPERT_AXES, Layout, Tensor, at_rest, reshard
from flopcast.lower.program import Collective, Kernel, Timing
from flopcast.lower.shard import Node, shard
from flopcast.precision.recipe import Format


class Dataflow:
    def __init__(self, graph: Graph, layout: Layout) -> None:
        self.layout = layout
        self.nodes = fuse(shard(graph, layout), layout)
        consumers: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for activation in node.activations:
                consumers[activation.value].append(node)
        self.kernels = {node: kernels_of(node, layout, consumers) for node in self.nodes}
        self.producers = {tensor.value: node for node in self.nodes for tensor in node.outputs}
        self.output = at_rest(graph.output, layout)
        self._homes = {tensor.value: tensor for node in self.nodes for tensor in node.outputs}

    def home(self, value: Value) -> Tensor:
        """The value as its op leaves it, or as it enters the block."""
        return self._homes.get(value) or at_rest(value, self.layout)

    def is_gathered(self, tensor: Tensor) -> bool:
        return {kind for kind, _, _ in reshard(self.home(tensor.value), tensor)} == {"all_gather"}

    def stored(self, node: Node, tensor: Tensor) -> Tensor:
        """The form in which a node keeps an input. A gathered one is kept as its shard, and gathered again."""
        home = self.home(tensor.value)
        kept = home if self.is_gathered(tensor) and tensor in node.inputs and not self._keeps_gathered(node) else tensor
        if node.op.stated and tensor.value.role == "activation" and tensor.value.dtype != "mask":
            # A traced loop keeps a copy for each trip. Outside one, all the views of a value count once.
            trips = node.op.stated.repeats
            kept = replace(tensor, shape=(*tensor.shape, (f"trips:{trips}", ()))) if trips > 1 else home
        if (recipe := node.recipe(self.layout)) and recipe.low_weight_gradient:
            return replace(kept, format=recipe.activation)
        # NeMo's recipes for frozen fp8 weights also keep the inputs of the MLP's activation in fp8.
        in_mlp = self.layout.frozen_as_recipe and node.op.kind == "pointwise" and tensor.value.has("ffn")
        in_attention = self.layout.fp8_attention and node.op.kind == "attend"
        return replace(kept, format=Format(8)) if (in_mlp and tensor.value.dtype == "half") or in_attention else kept

    def _keeps_gathered(self, node: Node) -> bool:
        layout = self.layout
        if node.op.kind == "attend":
            return layout.keeps_gathered_keys and layout.cp_style == "all-gather" and not layout.is_summa
        return layout.keeps_gathered_inputs and node.op.kind == "einsum" and not layout.is_summa

    def collectives(
        self,
        source: Tensor,
        target: Tensor,
        node: Node | None,
        beside: Kernel | None,
        *,
        independent: bool = False,
    ) -> list[Collective]:
        """The reshard from one placement to another, with the kernel of `node` that it may hide behind."""
        if (
            node
            and (recipe := node.recipe(self.layout))
            and self.layout.gathers_quantised
            and not source.value.is_routed
        ):
            target = replace(target, format=recipe.activation)
        return [
            Collective(kind, axis, buffer, self._timing(node, kind, axis, independent), beside)
            for kind, axis, buffer in reshard(source, target)
        ]

    def _timing(self, node: Node | None, kind: str, axis: str, independent: bool) -> Timing:
        if node is None or kind == "all_to_all" or axis in EXPERT_AXES:
            return "blocking"
        if self.layout.is_summa and node.op.kind == "einsum":
            return "panels"
        if node.op.kind == "attend" and self.layout.cp_style == "ring":
            return "ring"
        if node.op.kind == "einsum" and independent:
            return "independent"
        return "chunked" if node.op.kind == "einsum" and kind != "all_reduce" else "blocking"
