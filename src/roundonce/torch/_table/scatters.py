"""Sums and means into places that indices or lengths name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._arrays.torch_private import INDEX_PUT_KERNEL
from roundonce._modes.lowering import Lowering, require
from roundonce.torch._dispatcher import Proceed
from roundonce.torch._table.entries import Entry, Summing, Table, overloads, sums
from roundonce.torch._table.operands import INDICES, INTEGERS, Type, at_least_float32, float_name
from roundonce.torch._table.ordering import overwrite, with_plus_zeros
from roundonce.torch._table.prefixes import index_product, multiplied_into, scatter_product
from roundonce.torch._table.routing import composed, functional, over_stock

_EXTREMES = ("amax", "amin", "max", "min")


def _as_mask(index: Tensor) -> Tensor:
    index[index]  # for PyTorch's warning that bytes are deprecated
    return index.bool()


def _index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    _: bool = False,
    *,
    to: Type = None,
    out: Tensor | None = None,
) -> Any:
    if not accumulate:
        return None
    float_name(x.dtype, values)
    indices = [_as_mask(each) if each is not None and each.dtype is torch.uint8 else each for each in indices]
    given = [index for index in indices if index is not None]
    masks = [index for index in given if index.dtype == torch.bool and index.ndim]
    positions = [index for index in given if index.dtype in INDICES]
    require(0 < len(given) == len(masks) + len(positions), "an index is neither positions nor a mask")
    whole_axes = x.ndim - len(positions) - sum(mask.ndim for mask in masks)
    rank = whole_axes + max([bool(masks), *(index.ndim for index in positions)])
    require(values.ndim <= rank, "the values have too many axes")

    def beside_x(tensor: Tensor) -> Tensor:
        return tensor.to(x.device) if tensor.is_cpu else tensor

    entries = tuple([slice(None) if index is None else beside_x(index) for index in indices])
    value = values if values.ndim else beside_x(values)
    return ro.index_put(x.to(to or x.dtype), entries, value, accumulate=True, out=out)


def _any_index_put(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: bool, out: Any
) -> Any:
    if not values.numel() or (accumulate and x.dtype in INTEGERS):
        return None
    return (
        _index_put(x, indices, values, True, out=out)
        if accumulate
        else overwrite(x, indices, values, out=out)
    )


def scatter(
    operator: Callable[..., Tensor],
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Any = 1,
    to: Type = None,
    out: Tensor | None = None,
) -> Tensor:
    float_name(x.dtype, source)
    fits = index.dtype in INDICES and (operator is not ro.index_add or source.ndim == x.ndim)
    require(fits, "the index or the source does not fit")
    require(
        not isinstance(alpha, complex) and abs(alpha) <= torch.finfo(x.dtype).max, "alpha is out of range"
    )
    operands = (index, source) if alpha == 1 else _scaled(index, source, dim, alpha)
    return operator(x.to(to or x.dtype), *operands, axis=dim, out=out)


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


def _adds(x: Tensor, reduce: str) -> bool:
    """An extreme is left to PyTorch, and a product is no sum."""
    if reduce in _EXTREMES:
        return False
    float_name(x.dtype)
    require(reduce in ("add", "sum", "mean"), f"not with reduce={reduce!r}")
    return True


def _index_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    to: Type = None,
) -> Tensor | None:
    if not _adds(x, reduce):
        return None
    own, rows = (_with_axis(each).movedim(dim, 0) for each in (x, source))
    means = _reduced_rows(own, index.reshape(-1), rows, reduce, include_self, to or x.dtype)
    return means.movedim(0, dim).reshape(x.shape)


def _scatter_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str,
    *,
    include_self: bool = True,
    to: Type = None,
) -> Any:
    if not index.numel() or not _adds(x, reduce):
        return None
    require(not isinstance(source, complex), "the value is complex")
    if not isinstance(source, Tensor):
        source = torch.full((), source, dtype=torch.float64, device=x.device).to(x.dtype).expand(index.shape)
    base, ids, terms = map(_with_axis, (x, index, source))
    if reduce != "mean":
        start = base if include_self else base.scatter(dim, ids, 0)
        return ro.scatter_add(start.to(to or x.dtype), ids, terms, axis=dim).reshape(x.shape)
    places = torch.arange(x.numel(), device=x.device).view(base.shape).gather(dim, ids).flatten()
    used = terms[tuple(map(slice, ids.shape))].flatten()
    return _reduced_rows(base.flatten(), places, used, reduce, include_self, to or x.dtype).view(x.shape)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False, *, to: Type = None) -> Any:
    if index.numel() != source.numel() or source.dtype is not x.dtype or index.dtype is not torch.int64:
        return None  # an error
    flat = x.reshape(-1).to(to or x.dtype)
    return ro.index_put(flat, (index.reshape(-1),), source.reshape(-1), accumulate=accumulate).view(x.shape)


def _adding_put(
    x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False, *, to: Type = None
) -> Any:
    return _put(x, index, source, True, to=to) if accumulate else None


def _bincount(ids: Tensor, weights: Tensor | None = None, minlength: int = 0, *, to: Type = None) -> Any:
    if weights is None:
        return None
    dtype = to or (weights.dtype if weights.dtype is torch.float32 else torch.float64)
    terms = weights if weights.is_floating_point() else weights.double()
    return ro.segment_sum(terms, ids, len(ids.bincount(minlength=minlength)), dtype=dtype)


class _Segments:
    """Each line has a spare segment before its first and after its last, for what they leave out."""

    def __init__(self, data: Tensor, lengths: Any, offsets: Tensor | None) -> None:
        bounds = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets
        self._lines, self._count = bounds.shape[:-1], bounds.shape[-1] - 1
        table = bounds.reshape(-1, self._count + 1).long().contiguous()
        places = torch.arange(data.shape[bounds.ndim - 1], device=data.device).repeat(len(table), 1)
        ids = torch.searchsorted(table, places, right=True)
        ids += (self._count + 2) * torch.arange(len(table), device=data.device)[:, None]
        self.ids, self.rows = ids.flatten(), data.flatten(0, bounds.ndim - 1)
        self.shape = len(table) * (self._count + 2), *self.rows.shape[1:]

    def sizes(self) -> Tensor:
        return self.ids.bincount(minlength=self.shape[0]).view(-1, *[1] * (self.rows.ndim - 1))

    def without_spares(self, found: Tensor) -> Tensor:
        lines = found.unflatten(0, (-1, self._count + 2))  # type: ignore[no-untyped-call]
        return lines[:, 1:-1].reshape(*self._lines, self._count, *self.shape[1:])  # type: ignore[no-any-return]

    def spread(self, results: Tensor) -> Tensor:
        """Give each row its segment's result, or 0."""
        lines = results.new_zeros(math.prod(self._lines), self._count + 2, *self.shape[1:])
        lines[:, 1:-1] = results.reshape(lines[:, 1:-1].shape)
        return lines.flatten(0, 1)[self.ids]


def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
    to: Type = None,
) -> Any:
    if not _adds(data, reduce) or (lengths is None and offsets is None):
        return None
    dtype, segments = to or data.dtype, _Segments(data, lengths, offsets)
    ids, rows, sizes = segments.ids, segments.rows, segments.sizes()
    start = rows.new_full(segments.shape, initial or 0)
    if reduce == "sum":
        found = ro.index_add(start.to(dtype), ids, rows)
    elif initial:  # it is a term, but is not counted
        found = ro.cast(ro.index_add(start.double(), ids, rows) / sizes.clamp(min=1), dtype)
    else:
        found = ro.segment_mean(rows, ids, len(start), dtype=dtype)
        found = found.masked_fill(sizes == 0, math.nan) if initial is None else found
    return segments.without_spares(found)


@composed
def _segment_product(data: Tensor, reduce: str, *, initial: float | None = None, **how: Any) -> Tensor | None:
    if reduce != "prod":
        return None
    torch.segment_reduce(data.detach(), "max", initial=0, **how)  # for PyTorch's checks
    segments = _Segments(data, how.get("lengths"), how.get("offsets"))
    start = data.new_full(segments.shape, 1 if initial is None else initial)
    return segments.without_spares(multiplied_into(start, segments.ids, segments.rows, True)).clone()


@composed
def _segment_backward(
    grad: Tensor,
    result: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    **_: Any,
) -> Tensor:
    """Equal extremes share their segment's gradient."""
    require(reduce != "prod", "call segment_reduce eagerly, on plain tensors")
    segments = _Segments(data, lengths, offsets)
    ids, rows, grads = segments.ids, segments.rows, segments.spread(grad)
    if reduce == "mean":
        grads = at_least_float32(grads) / segments.sizes()[ids]
    elif reduce != "sum":
        is_extreme = (rows == segments.spread(result)) | rows.isnan()
        ties = ids.new_zeros(segments.shape).index_add_(0, ids, is_extreme.long())
        grads = (at_least_float32(grads) / ties[ids]).where(is_extreme, 0)
    return grads.to(data.dtype).reshape(data.shape)


def _reducing(
    names: str, lowering: Lowering, operator: str, terms: int, product: Lowering | None = None
) -> Table:
    summing = Summing(lowering, operator, terms, needs_stock=True)

    def results(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        found = product and functional(product, args, keywords)
        return summing.results(args, keywords) if found is None else found

    def kernel(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        return over_stock(results, partial(with_plus_zeros, proceed), args, keywords)

    return overloads(names, Entry(kernel, product, summing))


TABLE = [
    *overloads(INDEX_PUT_KERNEL, Entry(_any_index_put, summing=Summing(_index_put, "index_put", 2))),
    *sums("index_add index_add_ index_add.out", Summing(partial(scatter, ro.index_add), "index_add", 3)),
    *sums(
        "scatter_add scatter_add_ scatter_add.out",
        Summing(partial(scatter, ro.scatter_add), "scatter_add", 3),
    ),
    *overloads("put put_ put.out", Entry(_put, summing=Summing(_adding_put, "put", 2, needs_stock=True))),
    *overloads("bincount bincount.out", Entry(_bincount)),
    *overloads("bincount", Entry(summing=Summing(_bincount, "bincount"))),
    *_reducing(
        "index_reduce index_reduce_ index_reduce.out", _index_reduce, "index_reduce", 3, index_product
    ),
    *_reducing("segment_reduce", _segment_reduce, "segment_reduce", 0, _segment_product),
    *overloads("_segment_reduce_backward", Entry(_segment_backward)),
]
for _overloads, _terms in {
    "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out": 3,
    "scatter.reduce scatter_.reduce scatter.reduce_out": 3,
    "scatter.value_reduce scatter_.value_reduce scatter.value_reduce_out": 2,
}.items():
    TABLE += _reducing(_overloads, _scatter_reduce, "scatter_reduce", _terms, scatter_product)
