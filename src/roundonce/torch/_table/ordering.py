"""Operators whose answer could depend on an order: ties, the sign of a zero, and writes to one place.

Ties take the lowest index, NaN is positive and the largest value, and a maximum or minimum of zero is +0.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._core.arguments import as_axis
from roundonce._modes.lowering import UncoveredError
from roundonce.torch._dispatcher import Proceed
from roundonce.torch._table.entries import kernels
from roundonce.torch._table.operands import FLOATS, NARROW, at_least_float32, fused

_AREA = 2**19  # elements that are ranked at a time
_BLOCK = 128
_MASKS = (torch.bool, torch.uint8)
# Each returns one of its operands, or NaN, so only a zero's sign is left open.
EXTREMES = (
    *("max", "min", "amax", "amin", "aminmax", "_aminmax", "maximum", "minimum", "fmax", "fmin"),
    *("clamp", "clamp_min", "clamp_max", "relu", "hardtanh", "median"),
)


def with_plus_zeros(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
    results = proceed(*args, **keywords)
    for each in results if isinstance(results, tuple) else [results]:
        if each.dtype in FLOATS and each.layout is torch.strided:
            each.data.add_(0.0)  # whose version is not the result's
    return results


def _reading_sign(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
    """The last argument gives a sign. That of a computed NaN is the processor's choice."""
    *others, signs = args
    if not isinstance(signs, Tensor):
        signs = 1.0 if signs != signs else signs
    elif signs.dtype in FLOATS and signs.layout is torch.strided:
        signs = signs.masked_fill(signs.isnan(), 1)
    return proceed(*others, signs, **keywords)


def _comparable(x: Tensor) -> Tensor:
    """A radix sort would tell zeros, and NaNs, apart by their bits."""
    return torch.where(x.isnan(), math.nan, x + 0.0) if x.dtype in FLOATS else x


def _order(x: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    return _comparable(x).sort(stable=True, dim=dim, descending=descending).indices


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> tuple[Tensor, Tensor]:
    order = _order(x, dim, descending)
    return x.gather(dim, order), order


def _in_parts(find: Callable[[Tensor], Tensor], x: Tensor, count: int) -> Tensor:
    """Find so many indices in each row, for a few rows at a time."""
    if x.numel() <= max(_AREA, x.size(-1)):
        return find(x).contiguous()
    found = x.new_empty((*x.shape[:-1], count), dtype=torch.int64)
    axis = next(axis for axis, extent in enumerate(x.shape) if extent > 1)
    step = max(_AREA * x.size(axis) // x.numel(), 1)
    for part, target in zip(torch.split(x, step, axis), torch.split(found, step, axis), strict=True):
        target.copy_(_in_parts(find, part, count))
    return found


def _contenders(x: Tensor, count: int) -> Tensor:
    """The largest elements lie in the blocks whose maxima are largest, or after the last block."""
    end = x.size(-1) // _BLOCK * _BLOCK
    blocks = _top(x.unfold(-1, _BLOCK, _BLOCK).amax(-1), count, True).sort().values
    places = blocks.unsqueeze(-1) * _BLOCK + torch.arange(_BLOCK, device=x.device)
    rest = torch.arange(end, x.size(-1), device=x.device).expand(*x.shape[:-1], -1)
    return torch.cat([places.flatten(-2), rest], -1)


def _top(x: Tensor, count: int, largest: bool) -> Tensor:
    if largest and x.dtype in FLOATS and 0 < 4 * _BLOCK * count <= x.size(-1):
        places = _contenders(x, count)
        return places.gather(-1, _top(x.gather(-1, places), count, True))
    if x.dtype not in NARROW or x.shape[-1] >= 2**32:
        return _order(x, -1, largest)[..., :count]
    # With its index below its ordered bits, no element ties with another.
    ranks = _comparable(x).float().view(torch.int32)
    ranks = ranks.bitwise_xor_((ranks >> 31).bitwise_and_(2**31 - 1)).long().mul_(2**32)
    ranks.add_(torch.arange(x.shape[-1], device=x.device), alpha=-1 if largest else 1)
    return ranks.topk(count, largest=largest).indices


def largest_first(x: Tensor, count: int, largest: bool = True) -> Tensor:
    """Return the indices of the top of each row."""
    if count == 1 and largest:
        return x.argmax(-1, keepdim=True)
    return _in_parts(partial(_top, count=count, largest=largest), x, count)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    if not x.ndim or not 0 <= k <= x.size(dim) or x.dtype is torch.bool:
        return None  # one element, or an error
    order = largest_first(x.transpose(dim, -1), k, largest).transpose(dim, -1).contiguous()
    return x.gather(dim, order), order


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.ndim or not 1 <= k <= x.size(dim):
        return None
    place = _in_parts(lambda part: _order(part)[..., k - 1 : k], x.movedim(dim, -1), 1).movedim(-1, dim)
    return tuple([(each if keepdim else each.squeeze(dim)).clone() for each in (x.gather(dim, place), place)])


def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    if not x.ndim or not x.size(dim):
        return None
    values, places = _kthvalue(x, (x.size(dim) + 1) // 2, dim, keepdim)
    first = x.isnan().max(dim, keepdim)
    return values.masked_fill(first.values, math.nan if x.dtype in FLOATS else 0), first.indices.where(
        first.values, places
    )


def _running(function: Callable[..., Any], x: Tensor, dim: int) -> Any:
    """Here ties take the highest index, as in PyTorch's loop."""
    if not x.ndim or not x.numel():
        return None
    is_record = ((x == function(x, dim).values) | x.isnan()).transpose(dim, -1)
    places = (is_record * torch.arange(x.size(dim), device=x.device)).transpose(dim, -1).cummax(dim).values
    return x.gather(dim, places), places


def _written(x: Tensor, indices: tuple[Any, ...], values: Tensor, out: Tensor | None) -> Any:
    """Of several writes to one place, the last in C order stays."""
    if values.dtype is not x.dtype:
        raise UncoveredError("the values differ in type from the tensor")
    return ro.index_put(x, indices, values, out=out)


def _from_zero(index: Tensor) -> Tensor:
    if index.dtype not in (torch.int32, torch.int64) or (index < 0).any():
        raise UncoveredError("an index is negative, or no integer")
    return index


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None) -> Any:
    if not (x.ndim and index.ndim == source.ndim == x.ndim and index.numel()) or index.size(dim) == 1:
        return None  # no two writes meet, or it is an error
    if any(extent > room for extent, room in zip(index.shape, source.shape, strict=True)):
        return None
    indices = [
        torch.arange(extent, device=x.device).view(-1, *[1] * (x.ndim - 1 - axis))
        for axis, extent in enumerate(index.shape)
    ]
    indices[dim] = _from_zero(index)
    return _written(x, tuple(indices), source[tuple(map(slice, index.shape))], out)


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None) -> Any:
    if index.numel() < 2 or index.ndim != 1 or not x.ndim:
        return None if index.numel() < 2 or x.ndim else _written(x, (), source[-1], out)
    axis = as_axis(dim, x.ndim)
    if source.shape != (*x.shape[:axis], len(index), *x.shape[axis + 1 :]):
        return None
    return _written(x, (*[slice(None)] * axis, _from_zero(index)), source, out)


def overwrite(x: Tensor, indices: list[Tensor | None], values: Tensor, *, out: Tensor | None = None) -> Any:
    given = [each for each in indices if each is not None]
    if values.numel() <= 1 or all(each.numel() <= 1 for each in given):
        return None
    masks = [each for each in given if each.dtype in _MASKS]
    is_repeated = any(each.ndim > 1 and each.dtype not in _MASKS for each in given)
    if not is_repeated and any(each.count_nonzero() > 1 for each in masks):
        return None  # a mask names each place once
    entries = (
        slice(None) if each is None else each.to(x.device, torch.bool if each.dtype in _MASKS else None)
        for each in indices
    )
    return _written(x, tuple(entries), values, out)


def _unique(function: Callable[..., Any], x: Tensor, is_sorted: bool = True, *rest: Any) -> Any:
    return function(_comparable(x), True, *rest)


def _threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Any:
    """Devices compare with a number in different precisions, unless the type holds it."""
    return None if threshold == 0 or x.dtype not in NARROW else grad.masked_fill(x.float() <= threshold, 0)


def _threshold(x: Tensor, threshold: float, value: float) -> Any:
    return None if threshold == 0 or x.dtype not in NARROW else x.masked_fill(x.float() <= threshold, value)


def _hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    if x.dtype is grad.dtype and x.dtype in NARROW:
        return fused("hardtanh_backward", x.dtype, grad, x, low, high)
    return grad.masked_fill((at_least_float32(x) <= low) | (at_least_float32(x) >= high), 0)


TABLE = kernels(
    {
        "sort": _sort,
        "topk": _topk,
        "kthvalue": _kthvalue,
        **{name: partial(_running, getattr(torch, name)) for name in ("cummax", "cummin")},
        "median.dim median.dim_values": _median,
        "scatter.src scatter_.src scatter.src_out": _scatter,
        "index_copy": _index_copy,
        **dict.fromkeys(EXTREMES, with_plus_zeros),
        "signbit copysign": _reading_sign,
        **{name: partial(_unique, getattr(torch, name)) for name in ("_unique", "_unique2")},
        "hardtanh_backward": _hardtanh_backward,
        "threshold": _threshold,
        "threshold_backward": _threshold_backward,
    }
)
