"""Composite operators that `patch` takes whole, by the formulas of `roundonce.nn`."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from roundonce._core.shape_dtype import type_name
from roundonce._modes.lowering import DECLINED
from roundonce._modes.patch import Coverage
from roundonce._ops.layers.attention import Attention
from roundonce.torch._dispatcher import Proceed
from roundonce.torch._table.layers import check_attention
from roundonce.torch._table.losses import labelled
from roundonce.torch._whole import is_tracked, laid_out_as_query, may_take, whole


def _may_take(x: Tensor, *others: Tensor | None) -> bool:
    return (x.is_cpu or x.is_cuda) and x.numel() > 0 and may_take(x, *others)


def _to_keep(x: Tensor, *differentiated: Tensor) -> Tensor:
    """Our gradient reads an input that PyTorch's does not, and that the caller is thus free to change."""
    return x.clone() if is_tracked(*differentiated) else x


def cross_entropy(
    coverage: Coverage,
    proceed: Proceed,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Any:
    """PyTorch's parts round a sum before they divide it, which in float16 overflows."""
    options = reduction, ignored, smoothing
    if not coverage.takes([type_name(x)]) or reduction not in (1, 2):
        return proceed(x, target, weight, *options)

    if target.dtype == torch.int64 and weight is None and _may_take(x, target):
        with contextlib.suppress(*DECLINED):
            return whole(labelled(_to_keep(x, x), target, *options))
    floats = [each for each in (target, weight) if each is not None and each.is_floating_point()]
    if x.dtype != torch.float16 or any(each.dtype != x.dtype for each in floats):
        return proceed(x, target, weight, *options)
    wide = [
        each.float() if each is not None and each.is_floating_point() else each
        for each in (x, target, weight)
    ]
    return proceed(*wide, *options).to(x.dtype)


def attention(
    proceed: Proceed,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """With dropout, a CPU spells it out in products, which are taken in their turn."""
    arrays = query, key, value
    is_masked_well = mask is None or (not causal and mask.dtype in (torch.bool, torch.float32, query.dtype))
    fits = not dropout and is_masked_well and query.ndim == key.ndim == value.ndim

    if fits and _may_take(*arrays, mask):
        kept = _to_keep(mask, *arrays) if mask is not None and mask.dtype == torch.bool else mask
        with contextlib.suppress(*DECLINED):
            check_attention(*arrays, enable_gqa)
            return laid_out_as_query(whole(Attention(*arrays, kept, causal, scale)), query)
    return proceed(*arrays, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
