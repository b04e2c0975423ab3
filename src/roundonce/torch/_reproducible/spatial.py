"""Convolution, average pooling and the norms over channels, written in covered operators.

They stand in before autograd, which so differentiates their steps.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from roundonce.torch._reproducible.operands import narrow_name, one_type, widened
from roundonce.torch._reproducible.refusing import UncoveredError
from roundonce.torch._reproducible.routing import Function, composed, without_autocast

Sizes = Sequence[int]


def _for_each_axis(rank: int, *options: Sizes) -> list[list[int]]:
    return [[*each] * rank if len(each) == 1 else [*each] for each in options]


def _split(x: Tensor, axis: int, *sizes: int) -> Tensor:
    return torch.unflatten(x, axis, sizes)


def _padded(x: Tensor, before: Sizes, after: Sizes) -> Tensor:
    return functional.pad(x, [each for pair in reversed([*zip(before, after, strict=True)]) for each in pair])


def _windows(x: Tensor, window: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    """Step along the last axes, and put each window's axes after them."""
    for size, step, gap in zip(window, stride, dilation, strict=True):
        x = x.unfold(-len(window), gap * (size - 1) + 1, step)[..., ::gap]
    return x


def _spread_out(x: Tensor, stride: Sizes) -> Tensor:
    spread = x.new_zeros(
        *x.shape[:2], *[(n - 1) * step + 1 for n, step in zip(x.shape[2:], stride, strict=True)]
    )
    spread[tuple([slice(None, None, step) for step in (1, 1, *stride)])] = x
    return spread


def _check_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> None:
    narrow_name(x.dtype)
    one_type(x, weight, bias)
    stride, padding, dilation, is_transposed, extra, groups = options
    if x.ndim != weight.ndim or x.ndim < 3 or groups < 1 or len(weight) % groups:
        raise UncoveredError("the weight does not fit the input")
    shared, own = weight.shape[1] * groups, len(weight)
    inputs, outputs = (own, shared) if is_transposed else (shared, own)
    if x.shape[1] != inputs or (bias is not None and bias.shape != (outputs,)):
        raise UncoveredError("the channels do not fit")
    if min([*stride, *dilation]) < 1 or min([*padding, *extra]) < 0:
        raise UncoveredError("a step is not positive, or the padding is negative")


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Each result is one exact sum, with its bias."""
    _check_convolution(x, weight, bias, *options)
    (stride, padding, dilation, is_transposed, extra, groups), window = options, weight.shape[2:]
    rank = len(window)
    stride, before, dilation, extra = _for_each_axis(rank, stride, padding, dilation, extra)
    after = before
    if is_transposed:
        x, stride = _spread_out(x, stride), [1] * rank
        weight = _split(weight, 0, groups, -1).transpose(1, 2).flatten(0, 1).flip([*range(2, x.ndim)])
        before = [gap * (size - 1) - pad for size, gap, pad in zip(window, dilation, before, strict=True)]
        after = [pad + more for pad, more in zip(before, extra, strict=True)]
    windows = _split(_windows(_padded(x, before, after), window, stride, dilation), 1, groups, -1)
    # Groups, then the batch and the places, then each group's channels and the window.
    rows = windows.movedim((1, 2), (0, 2 + rank)).flatten(2 + rank)
    matrices = rows.flatten(1, -2), _split(weight.flatten(1), 0, groups, -1).mT
    sums = torch.bmm(*matrices) if bias is None else torch.baddbmm(bias.reshape(groups, 1, -1), *matrices)
    return _split(sums, 1, *rows.shape[1:-1]).movedim((0, -1), (1, 2)).flatten(1, 2).contiguous()


def _avg_pool2d(
    x: Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    narrow_name(x.dtype)
    # On a tensor with no memory, PyTorch checks the call and finds the result's shape.
    options: Any = window, stride, padding, ceil_mode, counts_padding, divisor
    *_, rows, columns = functional.avg_pool2d(torch.empty_like(x, device="meta"), *options).shape
    window, stride, padding = _for_each_axis(2, window, stride or window, padding)

    def sums(terms: Tensor) -> Tensor:
        windows = _windows(_padded(terms, [0, 0], window), window, stride, [1, 1])
        return windows[..., :rows, :columns, :, :].sum((-2, -1))

    area = torch.ones(x.shape[-2:], dtype=torch.float32, device=x.device)
    area = _padded(area, padding, padding)
    counts = divisor or sums(torch.ones_like(area) if counts_padding else area)
    return (sums(_padded(widened(x), padding, padding)) / counts).to(x.dtype)


def _adaptive_avg_pool2d(x: Tensor, size: Sizes) -> Tensor:
    narrow_name(x.dtype)
    if x.ndim not in (3, 4) or any(n % max(count, 1) for n, count in zip(x.shape[-2:], size, strict=True)):
        raise UncoveredError("it is covered where the result's size divides the input's")
    return _split(_split(x, -1, size[1], -1), -3, size[0], -1).mean((-3, -1))


def _by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if any(each is not None and each.shape != x.shape[1:2] for each in (weight, bias)):
        raise UncoveredError("there is not one value for each channel")
    axes = (..., *[None] * (x.ndim - 2))
    x = x if weight is None else x * weight[axes]
    return x if bias is None else x + bias[axes]


def _standardised(rows: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(widened(rows), rows.shape[-1:], eps=eps)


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
        units = _by_channel(_by_channel(widened(x), None, -mean), (widened(variance) + eps).rsqrt(), None)
        return _by_channel(units, weight, bias).to(x.dtype)
    channels = widened(x).transpose(0, 1)
    units = _standardised(channels.flatten(1), eps).view(channels.shape).transpose(0, 1).contiguous()
    result = _by_channel(units, weight, bias).to(x.dtype)
    if mean is not None:
        found = torch.var_mean(channels.detach().flatten(1), 1)
        for running, own in zip((variance, mean), found, strict=True):
            running.data.copy_(widened(running.data).lerp(own, momentum))
    return result


def _weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    wide = widened(direction)
    return (wide * (size / torch.norm_except_dim(wide, 2, dim))).to(direction.dtype)


FAMILIES: dict[str, Function] = {
    "_weight_norm": composed(_weight_norm),
    "convolution": composed(without_autocast(_convolution)),
    "avg_pool2d": composed(_avg_pool2d),
    "_adaptive_avg_pool2d": composed(_adaptive_avg_pool2d),
    "group_norm": composed(_group_norm),
    "batch_norm": composed(_batch_norm),
}
