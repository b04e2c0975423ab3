"""Max pooling. PyTorch's kernels take a window's first largest element, or its last NaN, but for these."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundonce._modes.lowering import Lowering
from roundonce.torch._table.entries import kernels, whole
from roundonce.torch._table.routing import composed


def _pooling(rank: int) -> Lowering:
    """CUDA's channels-last kernel gives index 0 for a window of -inf, wherever that lies."""
    pool = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")

    def lowering(
        proceed: Callable[..., Any], /, x: Tensor, *options: Any, **outs: Tensor
    ) -> tuple[Tensor, Tensor]:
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


TABLE = [
    *kernels({f"max_pool{rank}d_with_indices": _pooling(rank) for rank in (2, 3)}),
    *whole({"max_pool1d": _max_pool1d}),
]
