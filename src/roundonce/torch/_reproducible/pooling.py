"""Max pooling. PyTorch's kernels take a window's first largest element, or its last NaN, but for these."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundonce.torch._dispatcher import StandIn
from roundonce.torch._reproducible.routing import Function, composed


def _pooling(rank: int, pool: Callable[..., tuple[Tensor, Tensor]]) -> StandIn:
    """CUDA's channels-last kernel gives index 0 for a window of -inf, wherever that lies."""

    def stand_in(proceed: Function, /, x: Tensor, *options: Any, **outs: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = proceed(x, *options, **outs)
        if values.is_floating_point() and values.numel() and not x.is_meta:
            _, firsts = pool(x.new_zeros(1, *x.shape[-rank:]), *options)
            torch.where(values.isneginf(), firsts, indices, out=indices.data)
        return values, indices

    return stand_in


@composed
def _max_pool1d(x: Tensor, *options: Any) -> Tensor | None:
    """Where no gradient is wanted the CPU has a kernel apart, which takes the last of two zeros."""
    return None if x.is_quantized else torch.max_pool1d_with_indices(x, *options)[0]


STAND_INS: dict[str, StandIn] = {
    "max_pool2d_with_indices": _pooling(2, torch.ops.aten.max_pool2d_with_indices),
    "max_pool3d_with_indices": _pooling(3, torch.ops.aten.max_pool3d_with_indices),
}
COMPOSITES: dict[str, Function] = {"max_pool1d": _max_pool1d}
