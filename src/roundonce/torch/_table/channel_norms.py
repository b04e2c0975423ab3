"""The norms over channels, written in covered operators.

They stand in before autograd, which so differentiates their steps.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from roundonce._modes.lowering import UncoveredError
from roundonce.torch._table.entries import whole
from roundonce.torch._table.operands import at_least_float32, narrow_name
from roundonce.torch._table.routing import composed


def _by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if any(each is not None and each.shape != x.shape[1:2] for each in (weight, bias)):
        raise UncoveredError("there is not one value for each channel")
    axes = (..., *[None] * (x.ndim - 2))
    x = x if weight is None else x * weight[axes]
    return x if bias is None else x + bias[axes]


def _standardised(rows: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(at_least_float32(rows), rows.shape[-1:], eps=eps)


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Tensor:
    narrow_name(x.dtype)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise UncoveredError("the channels do not fall into that many groups")
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    return _by_channel(_standardised(rows, eps).view(x.shape), weight, bias).to(x.dtype)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
    narrow_name(x.dtype)
    is_training, momentum, eps, _ = options
    if not x.numel():
        return _by_channel(x.clone(), weight, bias).to(x.dtype)
    if (mean is None or variance is None) and not (is_training and mean is variance):
        raise UncoveredError("a running statistic is missing")
    if not is_training:
        units = _by_channel(
            _by_channel(at_least_float32(x), None, -mean), (at_least_float32(variance) + eps).rsqrt(), None
        )
        return _by_channel(units, weight, bias).to(x.dtype)
    channels = at_least_float32(x).transpose(0, 1)
    units = _standardised(channels.flatten(1), eps).view(channels.shape).transpose(0, 1).contiguous()
    result = _by_channel(units, weight, bias).to(x.dtype)
    if mean is not None:
        found = torch.var_mean(channels.detach().flatten(1), 1)
        for running, own in zip((variance, mean), found, strict=True):
            running.data.copy_(at_least_float32(running.data).lerp(own, momentum))
    return result


def _weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    wide = at_least_float32(direction)
    return (wide * (size / torch.norm_except_dim(wide, 2, dim))).to(direction.dtype)


TABLE = whole(
    {
        "_weight_norm": composed(_weight_norm),
        "group_norm": composed(_group_norm),
        "batch_norm": composed(_batch_norm),
    }
)
