"""Products along an axis or into places, and `logcumsumexp`. They have our gradients."""

from functools import partial

import torch
from torch import Tensor

from roundonce._arrays.torch_private import reshape_without_base
from roundonce._core.arguments import as_axis
from roundonce._modes.lowering import Lowering, require
from roundonce._ops.base.axes import reduced_shape
from roundonce._ops.prefixes import Prefixes
from roundonce.torch._table.entries import whole
from roundonce.torch._table.operands import FLOATS, INTEGERS, Type, axes_of, float_name
from roundonce.torch._table.routing import composed
from roundonce.torch._table.taking import recorded


def _along(method: str, x: Tensor, dim: int) -> Tensor:
    float_name(x.dtype)
    result: Tensor = recorded(Prefixes(x if x.ndim else x[None], as_axis(dim, x.ndim or 1), method))
    return result if x.ndim else reshape_without_base(result, ())


def _factors(x: Tensor, dtype: Type, like: Tensor | None) -> Tensor | None:
    """Integers wrap, so PyTorch's own product will do."""
    if (dtype := dtype or (x if like is None else like).dtype) in INTEGERS:
        require(x.dtype in INTEGERS, "it multiplies floats as integers, so cast them first")
        return None
    require(like is None or like.dtype is dtype, "out has another type")
    return x.to(dtype)


def _prod(
    x: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: Type = None,
    like: Tensor | None = None,
) -> Tensor | None:
    if (factors := _factors(x, dtype, like)) is None:
        return None
    result = _along("prod", factors.reshape(-1), 0) if dim is None else _along("prod", factors, dim)
    return reshape_without_base(result, reduced_shape(x.shape, axes_of(x, dim), keepdim))  # type: ignore[no-any-return]


def _cumprod(
    x: Tensor, dim: int, *, dtype: Type = None, like: Tensor | None = None, out: Tensor | None = None
) -> Tensor | None:
    x = x if out is None else x.clone()  # the gradient reads it
    factors = _factors(x, dtype, like if out is None else out)
    return None if factors is None else _along("cumprod", factors, dim)


def multiplied_into(x: Tensor, ids: Tensor, rows: Tensor, include_self: bool) -> Tensor:
    """Each row of `x` that ids name becomes a product, in their order. Like counts share a call."""
    ids, order = ids.long().sort(stable=True)
    named, counts = ids.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    starts, padded = counts.cumsum(0) - counts, torch.cat([rows[order], rows.new_ones(1, *rows.shape[1:])])
    result = x.clone()
    for power in range(int(counts.max()).bit_length() if len(ids) else 0):
        if len(chosen := (counts >> power == 1).nonzero()[:, 0]):
            steps = torch.arange(2 ** (power + 1) - 1, device=x.device)
            factors = padded[(starts[chosen, None] + steps).where(steps < counts[chosen, None], len(ids))]
            factors = torch.cat([x[named[chosen], None], factors], 1) if include_self else factors
            result[named[chosen]] = _along("prod", factors, 1)[:, 0]
    return result


def _on_products(lowering: Lowering) -> Lowering:
    def function(
        x: Tensor, dim: int, index: Tensor, source: Tensor | float, reduce: str, *, include_self: bool = True
    ) -> Tensor | None:
        if reduce not in ("prod", "multiply") or x.dtype not in FLOATS or not index.numel():
            return None
        if not isinstance(source, Tensor):
            source = (
                torch.full((), source, dtype=torch.float64, device=x.device).to(x.dtype).expand(index.shape)
            )
        return lowering(x, dim, index, source, include_self)  # type: ignore[no-any-return]

    return composed(function)


@_on_products
def index_product(x: Tensor, dim: int, index: Tensor, source: Tensor, include_self: bool) -> Tensor:
    x.detach().index_reduce(dim, index, source.detach(), "amax")  # for PyTorch's checks
    own, rows = (torch.atleast_1d(each).movedim(dim, 0) for each in (x, source))  # type: ignore[no-untyped-call]
    products = multiplied_into(own, index.reshape(-1), rows, include_self)
    return products.movedim(0, dim).reshape(x.shape).clone(memory_format=torch.contiguous_format)


@_on_products
def scatter_product(x: Tensor, dim: int, index: Tensor, source: Tensor, include_self: bool) -> Tensor:
    x.detach().scatter_reduce(dim, index, source.detach(), "amax")  # for PyTorch's checks
    base, ids, factors = torch.atleast_1d(x, index, source)  # type: ignore[no-untyped-call]
    places = torch.arange(x.numel(), device=x.device).view(base.shape).gather(dim, ids).flatten()
    used = factors[tuple(map(slice, ids.shape))].flatten()
    return multiplied_into(base.flatten(), places, used, include_self).view(x.shape).clone()


TABLE = whole(
    {
        "prod": composed(_prod),
        "cumprod": composed(_cumprod),
        "logcumsumexp _logcumsumexp": composed(partial(_along, "logcumsumexp")),
    }
)
