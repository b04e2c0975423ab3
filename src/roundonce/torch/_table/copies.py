"""The gradients of kernels that copy an element to many places: padding, windows, maxima and upsampling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._modes.lowering import Lowering
from roundonce.torch import _operators
from roundonce.torch._table.entries import Summing, Table, sums
from roundonce.torch._table.images import resize_backward
from roundonce.torch._table.operands import Sizes, Type, float_name, overlap

aten = torch.ops.aten


def _places(shape: Sizes, beside: Tensor) -> Tensor:
    """Number the elements of one channel, in a type that every kernel takes."""
    return torch.arange(math.prod(shape), dtype=torch.float64, device=beside.device).view(1, 1, *shape)


def _gathered(grad: Tensor, shape: Sizes, rank: int, sources: Tensor, to: Type) -> Any:
    """`sources` says where in the last `rank` axes of `shape` each element of a channel came from."""
    ids, dtype = sources.flatten().long(), float_name(to or grad.dtype)
    totals = ro.segment_sum(grad.reshape(-1, len(ids)).T, ids, math.prod(shape[-rank:]), dtype=dtype)
    return totals.T.reshape(shape)


def _padding(name: str, grad: Tensor, x: Tensor, padding: Sizes, *, to: Type = None) -> Any:
    rank, pad = len(padding) // 2, _operators.operator(f"aten::{name}")
    return _gathered(grad, x.shape, rank, pad(_places(x.shape[-rank:], x), padding), to)


def _unfold(grad: Tensor, shape: Sizes, dim: int, size: int, step: int, *, to: Type = None) -> Any:
    dtype = float_name(to or grad.dtype)
    if step >= size or not shape:
        return None
    axis = dim % len(shape)
    ids = torch.arange(shape[axis], device=grad.device).unfold(0, size, step).flatten()
    rows = grad.movedim((axis, -1), (0, 1)).flatten(0, 1)
    return ro.segment_sum(rows, ids, shape[axis], dtype=dtype).movedim(0, axis)


def _fold(columns: Tensor, size: Sizes, window: Sizes, *options: Sizes, to: Type = None) -> Any:
    dtype = float_name(to or columns.dtype)
    ids = aten.im2col(_places(size, columns) + 1, window, *options).flatten().long()  # 0 is the padding
    totals = ro.segment_sum(columns.reshape(-1, len(ids)).T, ids, math.prod(size) + 1, dtype=dtype)
    return totals[1:].T.reshape(*columns.shape[:-2], -1, *size)


def _maxima(rank: int, grad: Tensor, x: Tensor, *options: Any, to: Type = None) -> Any:
    float_name(grad.dtype)
    zeros = x.new_zeros(x.shape, dtype=to or grad.dtype).flatten(-rank)
    return ro.scatter_add(zeros, options[-1].flatten(-rank), grad.flatten(-rank), axis=-1).view(x.shape)


def _max_pool(rank: int, grad: Tensor, x: Tensor, *options: Any, to: Type = None) -> Any:
    window, stride, _, dilation = options[:4]
    return (
        _maxima(rank, grad, x, *options, to=to) if set(dilation) != {1} or overlap(window, stride) else None
    )


def _each(names: Sequence[str], lowering: Lowering, operator: str) -> Table:
    return sums(" ".join(names), Summing(lowering, operator, needs_stock=True))


TABLE = _each(["unfold_backward"], _unfold, "unfold backward") + _each(["col2im"], _fold, "fold")
for _rank in (1, 2, 3):
    for _name in (f"reflection_pad{_rank}d", f"replication_pad{_rank}d"):
        TABLE += _each([f"{_name}_backward"], partial(_padding, _name), f"{_name} backward")
    for _name in ("upsample_nearest", "_upsample_nearest_exact"):
        _lowering = partial(resize_backward, f"{_name}{_rank}d")
        TABLE += _each([f"{_name}{_rank}d_backward"], _lowering, "upsample_nearest backward")
for _rank in (2, 3):
    _others = [f"{kind}_max_pool{_rank}d_backward" for kind in ("adaptive", "fractional")]
    TABLE += _each(
        [f"max_pool{_rank}d_with_indices_backward"], partial(_max_pool, _rank), "max_pool backward"
    )
    TABLE += _each(_others, partial(_maxima, _rank), "max_pool backward")
