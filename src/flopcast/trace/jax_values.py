"""The operand that each of a jaxpr's variables stands for, and its value where that needs no data."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from flopcast.trace.known import MOST_ELEMENTS, Known, Knowns
from flopcast.trace.record import Array, Buffer, Operand, Role

_JOIN_MASKS = ("and", "or", "not", "select_n", "convert_element_type")


def operand(aval: Any, role: Role = "activation", known: Known | None = None) -> Operand:
    shape = tuple(map(int, getattr(aval, "shape", (0,))))  # a token has none
    dtype = getattr(aval, "dtype", np.dtype(bool))
    size_bytes = prod(shape) * (0.5 if "int4" in str(dtype) or "float4" in str(dtype) else float(dtype.itemsize))
    return Operand(Array(Buffer(size_bytes, role, prod(shape))), shape, str(dtype), size_bytes, known)


def seen_as(source: Operand, aval: Any, known: Known | None = None) -> Operand:
    return replace(operand(aval, known=known), array=source.array)


def is_split(sharding: Any) -> bool:
    return any(getattr(sharding, "spec", ()))


def constant(knowns: Knowns, aval: Any, value: Any) -> Operand:
    """A scalar is part of the program's text, and takes no room."""
    is_scalar = not getattr(aval, "shape", True)
    made = operand(aval, "constant", knowns.of(repr(value) if is_scalar else id(value), lambda: value, ()))
    made.array.buffer.size_bytes *= not is_scalar
    return made


def known_result(knowns: Knowns, eqn: Any, inputs: tuple[Operand, ...]) -> Known | None:
    sources = tuple(each.known for each in inputs if each.known)
    if len(sources) < len(inputs) or eqn.primitive.multiple_results or eqn.primitive.name == "axis_index":
        return None
    name, shape, params = eqn.primitive.name, eqn.outvars[0].aval.shape, eqn.params
    if name in ("pvary", "stop_gradient"):
        return sources[0]
    if name == "broadcast_in_dim":  # as a view, since a mask is often spread over the batch and the heads
        new_axes = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
        key = (name, shape, *new_axes)
        return knowns.of(key, lambda x: np.broadcast_to(np.expand_dims(np.asarray(x), new_axes), shape), sources)
    if name in _JOIN_MASKS and prod(shape[-2:]) <= MOST_ELEMENTS < prod(shape):  # only one head's is ever looked at
        key = (name, shape, repr(params))
        return knowns.of(key, lambda *x: np.broadcast_to(_evaluated(eqn, map(_first, x)), shape), sources)
    if prod(shape) > MOST_ELEMENTS or name.startswith("random"):
        return None
    return knowns.of((name, repr(params)), lambda *x: _evaluated(eqn, x), sources)


def _first(value: Any) -> Any:
    return np.asarray(value)[(slice(1),) * (np.ndim(value) - 2)]


def _evaluated(eqn: Any, values: Iterable[Any]) -> Any:
    params = {key: None if "sharding" in key else value for key, value in eqn.params.items()}
    typed = (np.asarray(each, var.aval.dtype) for each, var in zip(values, eqn.invars, strict=True))
    return np.asarray(eqn.primitive.bind(*typed, **params))
