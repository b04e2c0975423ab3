"""Sums and means into places that indices or lengths name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._arrays.torch_private import INDEX_PUT_KERNEL
from roundonce.torch._restated.call import FLOATS, INDICES, Restated, each_of


def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, _: bool = False
) -> Restated | None:
    if not accumulate or x.dtype not in FLOATS or values.dtype != x.dtype:
        return None
    has_bytes = any(index is not None and index.dtype == torch.uint8 for index in indices)  # PyTorch warns
    indices = [
        index.bool() if index is not None and index.dtype == torch.uint8 else index for index in indices
    ]
    given = [index for index in indices if index is not None]
    masks = [index for index in given if index.dtype == torch.bool and index.ndim]
    positions = [index for index in given if index.dtype in INDICES]
    if not given or len(masks) + len(positions) < len(given):
        return None
    whole_axes = x.ndim - len(positions) - sum(mask.ndim for mask in masks)
    if values.ndim > whole_axes + max([bool(masks), *(index.ndim for index in positions)]):
        return None

    def beside_x(tensor: Tensor) -> Tensor:
        return tensor.to(x.device) if tensor.is_cpu else tensor

    def compute(wanted: torch.dtype, out: Tensor | None = None) -> Tensor:
        entries = tuple([slice(None) if index is None else beside_x(index) for index in indices])
        value = values if values.ndim else beside_x(values)
        result: Tensor = ro.index_put(x.to(wanted), entries, value, accumulate=True, out=out)
        return result

    return Restated("index_put", values, x.dtype, compute, needs_stock=has_bytes, writes_in_place=True)


def scatter(
    operator: Callable[..., Tensor],
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Restated | None:
    if x.dtype not in FLOATS or source.dtype != x.dtype or index.dtype not in INDICES:
        return None
    if operator is ro.index_add and source.ndim != x.ndim:
        return None
    if isinstance(alpha, complex) or not abs(alpha) <= torch.finfo(x.dtype).max:
        return None

    def compute(wanted: torch.dtype, out: Tensor | None = None) -> Tensor:
        operands = (index, source) if alpha == 1 else _scaled(index, source, dim, alpha)
        return operator(x.to(wanted), *operands, axis=dim, out=out)

    return Restated(operator.__name__, source, x.dtype, compute, writes_in_place=True)


def _scaled(index: Tensor, source: Tensor, dim: int, alpha: float) -> tuple[Tensor, Tensor]:
    """Return an index and float64 terms that add `alpha * source`, with no product of a float32 rounded."""
    low = math.fmod(alpha, math.ulp(alpha) * 2**26)  # either part leaves room for the factor
    terms = source.double().reshape(source.shape or 1)
    if not low:
        return index, terms * alpha
    return torch.hstack([index, index]), torch.cat([terms * (alpha - low), terms * low], dim)


def _with_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def _reduced_rows(
    x: Tensor, ids: Tensor, rows: Tensor, reduce: str, include_self: bool, dtype: torch.dtype
) -> Tensor:
    """A row of `x` that no id names stays as it is."""
    stays = torch.ones(len(x), dtype=torch.bool, device=x.device)
    own = (stays if include_self else stays.index_fill(0, ids.long(), False)).nonzero()[:, 0]
    operator = ro.segment_mean if reduce == "mean" else ro.segment_sum
    result: Tensor = operator(torch.cat([x[own], rows]), torch.cat([own, ids]), len(x), dtype=dtype)
    return result


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True, **_: Tensor
) -> Restated | None:
    if reduce != "mean" or x.dtype not in FLOATS:
        return None

    def compute(wanted: torch.dtype) -> Tensor:
        own, rows = (_with_axis(each).movedim(dim, 0) for each in (x, source))
        means = _reduced_rows(own, index.reshape(-1), rows, reduce, include_self, wanted)
        return means.movedim(0, dim).reshape(x.shape)

    return Restated("index_reduce", source, x.dtype, compute, needs_stock=True)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str, *, include_self: bool = True, **_: Tensor
) -> Restated | None:
    if reduce not in ("add", "sum", "mean") or x.dtype not in FLOATS or not index.numel():
        return None
    if isinstance(source, complex):
        return None
    if not isinstance(source, Tensor):
        source = torch.full((), source, dtype=torch.float64, device=x.device).to(x.dtype).expand(index.shape)

    def compute(wanted: torch.dtype) -> Tensor:
        base, ids, terms = map(_with_axis, (x, index, source))
        if reduce != "mean":
            start = base if include_self else base.scatter(dim, ids, 0)
            return ro.scatter_add(start.to(wanted), ids, terms, axis=dim).reshape(x.shape)  # type: ignore[no-any-return]
        places = torch.arange(x.numel(), device=x.device).view(base.shape).gather(dim, ids).flatten()
        used = terms[tuple(map(slice, ids.shape))].flatten()
        return _reduced_rows(base.flatten(), places, used, reduce, include_self, wanted).view(x.shape)

    return Restated("scatter_reduce", source, x.dtype, compute, needs_stock=True)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False, **_: Tensor) -> Restated | None:
    if not accumulate or x.dtype not in FLOATS:
        return None

    def compute(wanted: torch.dtype) -> Any:
        return ro.index_put(x.flatten().to(wanted), index.flatten(), source.flatten(), accumulate=True).view(
            x.shape
        )

    return Restated("put", source, x.dtype, compute, needs_stock=True)


def _bincount(ids: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Restated | None:
    if weights is None or weights.dtype not in FLOATS:
        return None

    def compute(wanted: torch.dtype) -> Any:
        return ro.segment_sum(weights, ids, len(ids.bincount(minlength=minlength)), dtype=wanted)

    return Restated(
        "bincount", weights, weights.dtype if weights.dtype == torch.float32 else torch.float64, compute
    )


def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Restated | None:
    if reduce not in ("sum", "mean") or data.dtype not in FLOATS or (lengths is None and offsets is None):
        return None

    def compute(wanted: torch.dtype) -> Tensor:
        bounds = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets  # type: ignore[union-attr]
        count, length = bounds.shape[-1] - 1, data.shape[bounds.ndim - 1]
        table = bounds.reshape(-1, count + 1).long().contiguous()
        places = torch.arange(length, device=data.device).repeat(len(table), 1)
        # Each line has a spare segment before its first and after its last, for what they leave out.
        ids = torch.searchsorted(table, places, right=True)
        ids += (count + 2) * torch.arange(len(table), device=data.device)[:, None]
        rows, total = data.flatten(0, bounds.ndim - 1), len(table) * (count + 2)
        start = rows.new_full((total, *rows.shape[1:]), initial or 0)
        sizes = ids.flatten().bincount(minlength=total).view(-1, *[1] * (rows.ndim - 1))
        if reduce == "sum":
            found = ro.index_add(start.to(wanted), ids.flatten(), rows)
        elif initial:  # it is a term, but is not counted
            found = ro.cast(ro.index_add(start.double(), ids.flatten(), rows) / sizes.clamp(min=1), wanted)
        else:
            found = ro.segment_mean(rows, ids.flatten(), total, dtype=wanted)
            found = found.masked_fill(sizes == 0, math.nan) if initial is None else found
        kept: Tensor = found.unflatten(0, (-1, count + 2))[:, 1:-1]
        return kept.reshape(*bounds.shape[:-1], count, *rows.shape[1:])

    return Restated("segment_reduce", data, data.dtype, compute, needs_stock=True)


KERNELS = {
    **each_of(INDEX_PUT_KERNEL, index_put),
    **each_of("index_add index_add_ index_add.out", partial(scatter, ro.index_add)),
    **each_of("scatter_add scatter_add_ scatter_add.out", partial(scatter, ro.scatter_add)),
    **each_of("index_reduce index_reduce_ index_reduce.out", _index_reduce),
    **each_of("scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out", _scatter_reduce),
    **each_of("scatter.reduce scatter_.reduce scatter.reduce_out", _scatter_reduce),
    **each_of("scatter.value_reduce scatter_.value_reduce scatter.value_reduce_out", _scatter_reduce),
    **each_of("put put_ put.out", _put),
    **each_of("bincount", _bincount),
    **each_of("segment_reduce", _segment_reduce),
}
