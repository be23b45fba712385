"""A model's FLOPs for each token of its input."""

from math import prod
from typing import NamedTuple

from flopcast.graph.core import LENGTH_DIMS, TOKEN_DIMS, Graph, Value
from flopcast.models.model import Model


class Flops(NamedTuple):
    """Of the forward pass."""

    matmul: float  # GEMMs with weights
    frozen: float  # the backward pass's FLOPs that frozen weights save
    attention: float  # scores and their product with the values, over the keys that the mask leaves; and scans

    @property
    def training(self) -> float:
        """The numerator of MFU: the backward pass counts twice the forward, and recomputation not at all."""
        return 3 * (self.matmul + self.attention) - self.frozen


def model_flops(model: Model, seq_len: int) -> Flops:
    counted = [(block_flops(model, block, seq_len), float(count)) for block, count in model.counted_blocks()]
    for encoder in model.encoders:
        patches = encoder.sizes["seq"]
        for block, count in encoder.counted_blocks():
            flops = block_flops(encoder, block, patches)
            if not encoder.has_backward(block):
                flops = flops._replace(frozen=2 * (flops.matmul + flops.attention))
            counted.append((flops, count * encoder.sizes["tiles"] * patches / seq_len))
    return Flops(*(float(sum(count * flops[part] for flops, count in counted)) for part in range(len(Flops._fields))))


def block_flops(model: Model, block: Graph, seq_len: int) -> Flops:
    def length(value: Value) -> int:
        tokens = (model.sizes.get(dim, seq_len) for dim in value.dims if dim in LENGTH_DIMS)
        return seq_len if value.is_routed else prod(tokens)

    matmul = frozen = attention = 0.0
    for op, made in block.ops:
        share = length(made) / seq_len
        if op.stated:
            flops = op.stated.matmul_flops * op.stated.repeats / seq_len
            matmul, attention = (matmul, attention + flops) if op.kind == "attend" else (matmul + flops, attention)
        elif op.kind == "einsum":
            uses = prod(model.sizes[dim] for dim in made.dims if dim not in TOKEN_DIMS + op.inputs[1].dims)
            flops = 2 * share * uses * model.active_width(op.inputs[1])
            matmul += flops
            if op.inputs[1].frozen:
                frozen += flops
        elif op.kind == "attend":
            query, keys = op.inputs[:2]
            attention += (
                2 * share * (model.width(query) + model.width(made)) * float(op.mask.visible_keys(length(keys)))
            )
        attention += 2 * sum(prod(model.sizes[dim] for dim in dims) for dims in op.gemms)
    return Flops(matmul, frozen, attention)
