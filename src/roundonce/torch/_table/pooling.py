"""Max pooling and its inverse. PyTorch's kernels take a window's first largest element, or its last NaN."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._modes.lowering import Lowering, require
from roundonce._ops.windows import channels_last_order
from roundonce.torch._dispatcher import Proceed
from roundonce.torch._table.entries import kernels, whole
from roundonce.torch._table.operands import Sizes, at_least_float32, float_name
from roundonce.torch._table.routing import composed


def _pooling(rank: int) -> Lowering:
    """CUDA's channels-last kernel gives index 0 for a window of -inf, wherever that lies."""
    pool = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")

    def lowering(proceed: Proceed, /, x: Tensor, *options: Any, **outs: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = proceed(x, *options, **outs)
        if values.is_floating_point() and values.numel() and not x.is_meta:
            _, firsts = pool(x.new_zeros(1, *x.shape[-rank:]), *options)
            torch.where(values.isneginf(), firsts, indices, out=indices.data)
        return values, indices

    return lowering


@composed
def _max_pool1d(x: Tensor, *options: Any) -> Tensor | None:
    """Where no gradient is wanted the CPU has a kernel apart, which takes the last of two zeros."""
    return None if x.is_quantized else torch.max_pool1d_with_indices(x, *options)[0]


def _fractional(rank: int, x: Tensor, window: Sizes, size: Sizes, samples: Tensor) -> Any:
    """Devices place the windows in different precisions, unless the data has float32's at least."""
    float_name(x.dtype, samples)
    pool = getattr(torch.ops.aten, f"fractional_max_pool{rank}d")
    values, indices = pool(at_least_float32(x), window, size, at_least_float32(samples))
    return values.to(x.dtype), indices


def _unpool(rank: int, x: Tensor, indices: Tensor, size: Sizes, *options: Sizes) -> Any:
    """Of several values with one index, the last stays."""
    float_name(x.dtype)
    fits = x.ndim - rank in (1, 2) and indices.shape == x.shape and 0 not in x.shape[1:]
    require(fits and {*map(len, (size, *options))} == {rank} and min(size) >= 0, "the shapes do not fit")
    require(not options or min(options[0]) > 0, "a stride is not positive")
    require(indices.dtype is torch.int64 and not (indices < 0).any(), "an index is negative, or no int64")
    planes = x.shape[:-rank]
    result = x.new_zeros(planes.numel(), math.prod(size))
    rows = torch.arange(len(result), device=x.device).view(*planes, *[1] * rank)
    result = ro.index_put(result, (rows, indices), x, out=result).view(*planes, *size)
    is_channels_last = rank == 2 and x.ndim == 4 and channels_last_order(x.shape, x.stride())
    return result.contiguous(memory_format=torch.channels_last) if is_channels_last else result


TABLE = [
    *kernels({f"fractional_max_pool{rank}d": partial(_fractional, rank) for rank in (2, 3)}),
    *kernels({f"max_unpool{rank}d": partial(_unpool, rank) for rank in (2, 3)}),
    *kernels({f"max_pool{rank}d_with_indices": _pooling(rank) for rank in (2, 3)}),
    *whole({"max_pool1d": _max_pool1d}),
]
