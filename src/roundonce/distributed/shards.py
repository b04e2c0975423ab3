"""sum and mean of an array that is split along its first axis."""

import builtins
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import roundonce as ro
from roundonce._core.arguments import Ints, Shape, as_axes
from roundonce._core.dtypes import as_dtype
from roundonce._ops.base.running import run
from roundonce._ops.unrounded import Rounded, Unrounded
from roundonce.distributed._communicator import Communicator, Group, wait
from roundonce.distributed._tensors import describe, empty, plain

SLAB = 1 << 20  # results that are worked on at a time
_SHORT_COLUMN = 16  # bytes; so few values are sent as they are
_HUGE = 2.0**512  # no sum of smaller values overflows, and larger ones lose nothing by scaling
_SCALE = 2.0**128


def _parts(rows: Tensor) -> Tensor:
    parts: Tensor = run(Unrounded(rows, None, (0,)))
    return parts


class _Sums(NamedTuple):
    operator: Callable[..., Any]
    length: int  # of each, over all ranks
    is_short: bool  # on every rank

    def terms(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
        """Return what to send in place of `rows`, and how many of its last rows are scaled."""
        if self.is_short:
            return rows, 0
        if not dtype.is_floating_point:  # wrapping, like OR, can be done in any order
            return ro.sum(rows, 0, keepdims=True, dtype=dtype), 0
        parts = _parts(rows)
        if rows.dtype != torch.float64 or parts[0].isfinite().all():
            return parts, 0
        is_huge = rows.abs() >= _HUGE  # our share may have overflowed, though the whole will not
        scaled = _parts(torch.where(is_huge, rows / _SCALE, 0))
        return torch.cat([_parts(torch.where(is_huge, 0, rows)), scaled]), len(scaled)

    def round(self, terms: Tensor, weights: list[float], out: Tensor) -> None:
        if self.is_short or not out.is_floating_point():
            self.operator(terms, 0, out=out)
        else:
            scales = terms.new_tensor(weights) if _SCALE in weights else None
            divisor = self.length if self.operator is ro.mean else 1
            run(Rounded(terms, scales, divisor, as_dtype(out.dtype).name), out)


def _reduce_slab(communicator: Communicator, sums: _Sums, rows: Tensor, result: Tensor) -> None:
    shares = result.tensor_split(communicator.size)
    with communicator.together() as report:
        terms, scaled = sums.terms(rows, result.dtype)
        outgoing = [plain(part) for part in terms.tensor_split(communicator.size, dim=1)]
        report.counts = len(terms), scaled
    heights, scaled_heights = report.all_counts
    weights = []
    for height, scaled in zip(heights, scaled_heights, strict=True):
        weights += [1.0] * (height - scaled) + [_SCALE] * scaled
    with communicator.together():
        inbox = empty((len(weights), len(shares[communicator.rank])), terms)
    wait(communicator.exchange(outgoing, torch.split(inbox, heights)))
    with communicator.deferring():
        sums.round(inbox, weights, shares[communicator.rank])
    wait(communicator.share(shares))


def _as_matrix(shard: Tensor, summed: Shape) -> Tensor:
    """Return a column for each sum. It is a view, unless the summed or the kept axes lie apart in memory."""
    kept = [axis for axis in range(shard.ndim) if axis not in summed]
    in_memory_order = sorted(summed, key=shard.stride, reverse=True)
    height, width = (math.prod(shard.shape[axis] for axis in axes) for axes in (summed, kept))
    return shard.permute(*in_memory_order, *kept).reshape(height, width)


def _reduce(
    operator: Callable[..., Any], shard: Tensor, axis: Ints | None, keepdims: bool, dtype: Any, group: Group
) -> Tensor:
    communicator = Communicator(operator.__name__, group, shard)
    with communicator.together() as report:
        shape = communicator.check(shard, "shard").shape
        if not shape:
            raise ValueError("shard has no first axis to be split along: it has 0 dimensions")
        shard, summed, keepdims = shard.detach(), as_axes(axis, len(shape)), bool(keepdims)
        like = operator(shard.new_empty(0), dtype=dtype)
        report.common |= {"shard's shape after its first axis": shape[1:], **describe(shard, "shard")}
        report.common |= {"axis": summed, "keepdims": keepdims, "the result's type": as_dtype(like.dtype)}
        if 0 in summed:
            rows = _as_matrix(shard, summed)
            kept = [1 if i in summed else n for i, n in enumerate(shape) if keepdims or i not in summed]
            result = empty(tuple(kept), like)
        else:
            rows = operator(shard, summed, keepdims=keepdims, dtype=dtype)
        report.counts = len(rows), 0
    heights = report.all_counts[0]
    if 0 not in summed:
        return communicator.concatenate(rows, heights)

    sums = _Sums(operator, builtins.sum(heights), max(heights) * shard.element_size() <= _SHORT_COLUMN)
    for start in range(0, result.numel(), SLAB):
        _reduce_slab(communicator, sums, rows[:, start : start + SLAB], result.view(-1)[start : start + SLAB])
    communicator.raise_deferred()
    return result


def sum(
    shard: Tensor, axis: Ints | None = None, *, keepdims: bool = False, dtype: Any = None, group: Group = None
) -> Tensor:
    """Return, on every rank, `ro.sum` of the ranks' shards joined along their first axis.

    >>> rod.sum(torch.tensor([256, 1, 2**-100], dtype=torch.bfloat16)).item()
    258.0
    """
    return _reduce(ro.sum, shard, axis, keepdims, dtype, group)


def mean(
    shard: Tensor, axis: Ints | None = None, *, keepdims: bool = False, dtype: Any = None, group: Group = None
) -> Tensor:
    """Return, on every rank, `ro.mean` of the ranks' shards joined along their first axis.

    >>> rod.mean(torch.full((5000, 2), 60000, dtype=torch.float16), axis=0).tolist()
    [60000.0, 60000.0]
    """
    return _reduce(ro.mean, shard, axis, keepdims, dtype, group)
