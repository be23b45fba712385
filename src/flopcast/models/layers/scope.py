"""What the ops of one part share: the names of its dimensions, its biases, and the group of its weights."""

from collections.abc import Mapping
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from flopcast.graph import builders as nn
from flopcast.graph.core import Dims, Value
from flopcast.models.parts import Norm


class Scope(Struct, frozen=True, kw_only=True):
    """A part writes `head_dim`, and gets whichever of the model's `head_dim`, `head_dim.2`, ... has its size."""

    sizes: dict[str, int]  # of the whole model. They grow as its parts are built
    dropout: bool = False
    source: Value | None = None  # the result of the tower before, for cross-attention
    names: Mapping[str, str] = {}
    group: str = ""
    biases: frozenset[str] = frozenset()

    def sized(self, **sizes: int) -> "Scope":
        """A size of 0 is a dimension that the part lacks."""
        names = {kind: self.dim(kind, size) for kind, size in sizes.items() if size}
        return replace(self, names={**self.names, **names})

    def named(self, group: str, biases: frozenset[str] = frozenset()) -> "Scope":
        return replace(self, group=group, biases=biases)

    def dim(self, kind: str, size: int) -> str:
        names = (kind if number == 1 else f"{kind}.{number}" for number in count(1))
        return next(name for name in names if self.sizes.setdefault(name, size) == size)

    def size(self, kind: str) -> int:
        return self.sizes[self.names[kind]]

    def dims(self, kinds: str) -> Dims:
        return tuple(self.names.get(kind, kind) for kind in kinds.split())

    def linear(self, x: Value, name: str, spec: str, *, precise: bool = False, tied: bool = False) -> Value:
        spec, group = " ".join(self.dims(spec)), f"{self.group}.{name}"
        return nn.linear(x, spec, bias=name in self.biases, tied=tied, precise=precise, group=group)

    def lookup(self, ids: Value, name: str, spec: str, *, tied: bool = False) -> Value:
        return nn.lookup(ids, " ".join(self.dims(spec)), tied=tied, group=f"{self.group}.{name}")

    def weight(self, name: str, kinds: str) -> Value:
        return nn.weight(name, self.dims(kinds))

    def join(self, kinds: str, *parts: Value) -> Value:
        return nn.join(" ".join(self.dims(kinds)), *parts)

    def pointwise(self, name: str, kinds: str, *inputs: Value, flops: float = 2, state: str = "") -> Value:
        """`kinds` are the result's features."""
        return nn.pointwise(name, inputs[0].dims[:2] + self.dims(kinds), *inputs, flops=flops, state=self.dims(state))

    def convolve(self, x: Value) -> Value:
        return nn.convolve(x, self.names["taps"], bias="convolution" in self.biases)

    def drop(self, x: Value) -> Value:
        return nn.dropout(x) if self.dropout else x


def normed(x: Value, norm: Norm | None) -> Value:
    if norm is None:
        return x
    normed_dims = len(x.dims) - 2 if norm.all_heads else 1
    weighted_dims = normed_dims if norm.weight or norm.bias else 0
    return nn.norm(x, bias=norm.weight and norm.bias, weighted_dims=weighted_dims)
