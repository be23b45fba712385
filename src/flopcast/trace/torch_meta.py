"""The shapes of an operator's results. Many meta kernels are slow Python, and every layer asks the same of them."""

from collections.abc import Hashable
from typing import Any

import torch

from flopcast.trace.torch_tensors import tensors_in


class MetaKernels:
    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.is_view or op._schema.is_mutable or op.namespace != "aten":
            return op(*args, **kwargs)
        if (key := (op, _key(args), _key(tuple(kwargs.items())))) in self._results:
            return _like(self._results[key])
        result = _on_meta(op, args, kwargs)
        given = {each.untyped_storage()._cdata for each in tensors_in((args, kwargs))}
        if all(each.untyped_storage()._cdata not in given for each in tensors_in(result)):
            self._results[key] = _like(result)
        return result


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else (type(value), value)


def _like(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return type(value)(map(_like, value)) if isinstance(value, list | tuple) else value


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    if op.overloadpacket is getattr(torch.ops.aten, "_grouped_mm", None):  # its own meta kernel takes only bf16
        (left, right), offsets = args[:2], args[2] if len(args) > 2 else kwargs.get("offs")
        groups = {(2, 2): offsets is not None and offsets.shape[:1], (3, 3): left.shape[:1]}
        return left.new_empty((*(groups.get((left.dim(), right.dim())) or ()), left.shape[-2], right.shape[-1]))
    return op(*args, **kwargs)
