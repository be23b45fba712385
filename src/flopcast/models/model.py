"""A model, and the counts that follow from its graphs alone."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod

from msgspec import Struct

from flopcast.graph.core import DTYPE_BYTES, Graph, Op, Value


class Model(Struct, frozen=True, eq=False):
    blocks: tuple[Graph, ...]  # the embedding, each distinct layer, the head
    layers: tuple[int, ...]  # for each layer in turn, its index in `blocks`
    sizes: Mapping[str, int]  # of every dimension but `batch` and `seq`
    max_seq_len: int | None

    def counted_blocks(self) -> Iterator[tuple[Graph, int]]:
        repeats = Counter((0, *self.layers, len(self.blocks) - 1))
        return ((self.blocks[index], count) for index, count in repeats.items())

    def counted_ops(self, kind: str) -> Iterator[tuple[Op, int]]:
        return ((op, count) for block, count in self.counted_blocks() for op, _ in block.ops if op.kind == kind)

    def width(self, value: Value) -> int:
        """Elements of a weight, or elements per token of an activation."""
        return prod(self.sizes[dim] for dim in value.dims if dim not in ("batch", "seq"))

    def parameters(self) -> int:
        owned = ((each, count) for block, count in self.counted_blocks() for each in block.weights)
        return sum(count * self.width(each) for each, count in owned if not each.tied)

    def matmul_flops_per_token(self) -> float:
        """Products with weights, forward only."""
        return float(sum(2 * count * self.width(op.inputs[1]) for op, count in self.counted_ops("einsum")))

    def attention_flops_per_token(self, seq_len: int) -> float:
        """Scores and their product with the values, forward only, over the keys that the mask leaves."""
        flops = 0.0
        for op, count in self.counted_ops("attend"):
            query, _, value = op.inputs
            heads, head_dim, value_dim = (self.sizes[dim] for dim in (*query.dims[-2:], value.dims[-1]))
            flops += count * 2 * heads * (head_dim + value_dim) * float(op.mask.visible_keys(seq_len))
        return flops

    def training_flops_per_token(self, seq_len: int) -> float:
        """The numerator of MFU: the backward pass counts twice the forward, and recomputation not at all."""
        return 3 * (self.matmul_flops_per_token() + self.attention_flops_per_token(seq_len))

    def head_in_layers(self, seq_len: int) -> float:
        """The FLOPs of the head, over those of an average layer."""
        head = sum(2 * self.width(op.inputs[1]) for op, _ in self.blocks[-1].ops if op.kind == "einsum")
        return head * len(self.layers) / (self.training_flops_per_token(seq_len) / 3 - head)

    def kv_bytes_per_token(self, *, windowed: bool) -> int:
        ops = [(op, count) for op, count in self.counted_ops("attend") if bool(op.mask.window) == windowed]
        return int(DTYPE_BYTES["half"]) * sum(n * self.width(each) for op, n in ops for each in op.inputs[1:])
