"""Histograms. A count is exact, and so is a sum of weights, and each is rounded once."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import roundonce as ro
from roundonce._modes.lowering import require
from roundonce.torch._table.entries import Entry, Stock, entries, kernels
from roundonce.torch._table.operands import Sizes, float_name
from roundonce.torch._table.routing import composed


def _span(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[float, float]:
    low, high = given or ([each.item() for each in x.aminmax()] if x.numel() else (0, 1))
    require(-math.inf < low <= high < math.inf, "the range is not finite")
    return (low, high) if low < high else (low - margin, high + margin)


@composed
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    dtype, x = float_name(x.dtype), x.flatten()
    require(bins > 0, "there are no bins")
    low, high = _span(x, None if low == high and x.numel() else (low, high), 1)
    is_narrow = x.dtype is not torch.float64 and (high - low) * bins < torch.finfo(torch.float32).max
    x, start, end = (
        each.to(torch.float32 if is_narrow else torch.float64)
        for each in (x, x.new_full((), low), x.new_full((), high))
    )
    places = ((x - start) * bins / (end - start)).long().clamp(0, bins - 1)
    counts = places.where((x >= start) & (x <= end), bins).bincount(minlength=bins + 1)
    found: Tensor = ro.cast(counts[:bins], dtype)
    return found


def _points(x: Tensor, rank: int) -> Tensor:
    float_name(x.dtype)
    require(x.ndim > 1 and x.shape[-1] == rank > 0, "the bins do not fit the points")
    return x.flatten(0, -2)


def _edges(x: Tensor, bins: Sizes, *, range: Sequence[float] | None = None, **_: object) -> list[Tensor]:
    columns = _points(x, len(bins)).unbind(1)
    require(
        min(bins) > 0 and (range is None or len(range) == 2 * len(bins)), "the range does not fit the bins"
    )
    spans = [_span(each, range and range[2 * at : 2 * at + 2], 0.5) for at, each in enumerate(columns)]
    return [
        torch.linspace(*span, count + 1, dtype=x.dtype, device=x.device)
        for span, count in zip(spans, bins, strict=True)
    ]


def _between(
    x: Tensor, edges: list[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    dtype, points = float_name(x.dtype, weight, *edges), _points(x, len(edges))
    require(all(each.ndim == 1 and len(each) > 1 for each in edges), "there are no bins")
    require(weight is None or weight.shape == x.shape[:-1], "the weights do not fit the points")
    ids, shape = x.new_zeros(len(points), dtype=torch.int64), [len(each) - 1 for each in edges]
    is_inside = ids == 0
    for column, each in zip(points.unbind(1), edges, strict=True):
        is_inside &= (column >= each[0]) & (column <= each[-1])
        ids = ids * (len(each) - 1) + torch.bucketize(
            column.contiguous(), each[1:-1].contiguous(), right=True
        )
    terms = x.new_ones(len(points)) if weight is None else weight.flatten()
    terms, ids = terms[is_inside], ids[is_inside]
    wide = "float32" if density and x.dtype is not torch.float64 else dtype
    totals: Tensor = ro.segment_sum(terms, ids, math.prod(shape), dtype=wide).view(shape)
    if density:
        totals = totals / totals.sum()
        for axis, each in enumerate(edges):
            totals = totals / each.to(totals.dtype).diff().view(-1, *[1] * (len(edges) - 1 - axis))
    return totals.to(x.dtype)


def _evenly(
    x: Tensor,
    bins: Sizes,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Tensor:
    return _between(x, _edges(x, bins, range=range), weight=weight, density=density)


def _histogram(
    x: Tensor,
    bins: Tensor | int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    points, weight = x.reshape(-1, 1), None if weight is None else weight.flatten()
    edges = [bins.clone()] if isinstance(bins, Tensor) else _edges(points, [bins], range=range)
    return _between(points, edges, weight=weight, density=density), edges[0]


TABLE = [
    *entries("histc", Entry(_histc, stock=Stock.SAME_ON_INTEGERS)),
    *kernels(
        {
            "histogram": composed(_histogram),
            "_histogramdd_bin_edges.default": composed(_edges),
            "_histogramdd_from_bin_cts": composed(_evenly),
            "_histogramdd_from_bin_tensors": composed(_between),
        }
    ),
]
