"""The operators that a GPU runs as one kernel, and that meta tensors would run as several."""

from collections.abc import Callable
from typing import Any

import torch


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"attention: query {[*query.shape]}, key {[*key.shape]} and value {[*value.shape]} differ")
    q, k, v = (each if each.dim() == 4 else each.reshape(1, -1, *each.shape[-2:]) for each in (query, key, value))
    if attn_mask is not None and attn_mask.requires_grad:  # only this kernel learns a bias, and it has no GQA
        k, v = (x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        fused, attn_mask = torch.ops.aten._scaled_dot_product_efficient_attention, attn_mask.expand(*q.shape[:3], -1)
    else:
        fused = torch.ops.aten._scaled_dot_product_cudnn_attention
    result = fused(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]
    return result if query.dim() == 4 else result.reshape(*query.shape[:-1], -1)


def _dropout(x: Any, p: float, train: bool) -> Any:
    return torch.native_dropout(x, p, True)[0] if train and p else x


FUSED: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": _attention, "dropout": _dropout}
