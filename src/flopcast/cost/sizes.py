"""Local extents: the sizes of a model's dimensions, divided by the degrees of the axes that split them."""

from collections.abc import Iterable, Mapping
from math import prod

from flopcast.graph.core import DTYPE_BYTES
from flopcast.lower.placement import Axes, Shape, Tensor
from flopcast.lower.program import Extent
from flopcast.num import Num, ceil_div


class Sizes:
    """For one plan or for many. Blocks are priced for one replica: `batch` is the micro-batch and `dp` is 1."""

    def __init__(self, dims: Mapping[str, Num], degrees: Mapping[str, Num]) -> None:
        self.dims, self.degrees = dims, degrees
        self._elements: dict[Shape, Num] = {(): 1.0}

    def degree(self, axes: Axes) -> Num:
        return prod((self.degrees[axis] for axis in axes), start=1.0)

    def elements(self, shape: Shape) -> Num:
        """Rounding up covers padding, and copies KV heads when there are fewer of them than ranks."""
        if shape not in self._elements:
            dim, axes = shape[-1]
            self._elements[shape] = self.elements(shape[:-1]) * ceil_div(self.dims[dim], self.degree(axes))
        return self._elements[shape]

    def extent(self, extent: Extent) -> Num:
        return sum(map(self.elements, extent), 0.0)

    def bytes(self, tensors: Iterable[Tensor]) -> Num:
        return sum((self.elements(each.shape) * DTYPE_BYTES[each.value.dtype] for each in tensors), 0.0)
