"""A recipe applied to one linear layer: the formats of its operands, and the kernels that cast them."""

from collections.abc import Iterable

from msgspec.structs import replace

from flopcast.lower.placement import Layout, Tensor
from flopcast.lower.program import Cast, Kernel
from flopcast.precision.recipe import Format, Recipe


def in_format(tensors: Iterable[Tensor], form: Format | None) -> tuple[Tensor, ...]:
    return tuple(replace(tensor, format=form) for tensor in tensors)


def casts(
    what: str, steps: Iterable[str], tensors: tuple[Tensor, ...], recipe: Recipe, *, fused: bool = False
) -> tuple[Kernel, ...]:
    """A kernel for each step, such as "high -> low": it reads the 16-bit form and writes the quantised one.

    A fused cast is part of the op that makes its input, and so neither reads that nor is launched.
    """
    is_weight = tensors[0].value.role == "weight"
    forms = {"high": tensors, "low": in_format(tensors, recipe.weight if is_weight else recipe.activation)}
    kernels = []
    for index, step in enumerate(steps):
        reads, writes = (side.split() for side in step.split("->"))
        joined = fused and index == 0
        moves = tuple(tensor for word in ([] if joined else reads) + writes for tensor in forms[word])
        kernels.append(Cast(f"cast of the {what}", "casts", moves, recipe.gemm, joined, is_weight))
    return tuple(kernels)


def input_casts(layout: Layout, recipe: Recipe) -> tuple[str, ...]:
    """The casts of a linear layer's input in the forward pass."""
    return recipe.activation_casts.forward if layout.training else recipe.inference_casts


def reads_input_once(layout: Layout, recipe: Recipe) -> bool:
    """Whether a fused cast is the input's only reader, so that the 16-bit form need never be written."""
    steps = input_casts(layout, recipe) + (recipe.activation_casts.backward if layout.training else ())
    needs_it_later = layout.training and not recipe.low_weight_gradient
    return sum(step.startswith("high") for step in steps) == 1 and not needs_it_later
