"""Casts, sums and norms."""

from functools import partial

import paddle
from paddle import Tensor

import roundonce as ro
from roundonce._core.arguments import as_axes
from roundonce._core.shape_dtype import Array
from roundonce._modes.lowering import require
from roundonce._ops.moments import Spread
from roundonce.paddle._arguments import Axes, as_ints, reduced_axes
from roundonce.paddle._table.entries import Stock, kernels
from roundonce.paddle._table.operands import applied, half_type, reshaped
from roundonce.paddle.moves import cast
from roundonce.paddle.reductions import mean, sum


def _add_n(inputs: list[Tensor]) -> Array:
    half_type(*inputs)
    return ro.sum(paddle.stack(inputs), 0)


def _cumsum(x: Tensor, axis: Axes, flatten: bool, exclusive: bool, reverse: bool) -> Array:
    if exclusive or reverse:
        return None  # no function of Paddle's asks for these
    if flatten or not x.ndim:
        return reshaped(ro.cumsum(x.flatten(), 0), [x.size] if flatten else [])
    along = as_ints(axis)
    return ro.cumsum(x, along[0] if isinstance(along, tuple) else along)


def _p_norm(x: Tensor, order: float, axis: int, _: float, keepdim: bool, as_vector: bool) -> Array:
    require(order == 2, "the norm is not Euclidean")
    return ro.norm(x, None if as_vector else reduced_axes(x, axis), keepdims=keepdim)


def _frobenius_norm(x: Tensor, axis: Axes, keepdim: bool, reduce_all: bool) -> Array:
    return ro.norm(x, None if reduce_all else reduced_axes(x, axis), keepdims=keepdim)


def _squared_norm(x: Tensor) -> Array:
    return ro.vecdot(flat := x.flatten(), flat, keepdims=True)


def _spread(
    operator: str,
    x: Tensor,
    axis: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    name: str | None = None,
    correction: float = 1,
) -> Array:
    require(
        x.ndim and not correction % 1 and (unbiased is None or correction == 1), "it has an odd correction"
    )
    ddof = int(correction if unbiased is None else bool(unbiased))
    axes = as_axes(reduced_axes(x, axis), x.ndim)
    return applied(Spread(x, axes, bool(keepdim), ddof, half_type(x), operator))


TABLE = kernels(
    {
        "cast": cast,
        "sum": sum,
        "mean mean_all": mean,
        "add_n": _add_n,
        "cumsum": _cumsum,
        "p_norm": _p_norm,
        "frobenius_norm": _frobenius_norm,
        "squared_l2_norm": _squared_norm,
    }
) + kernels({name: partial(_spread, name) for name in ("var", "std")}, Stock.IS_SPELLED_OUT)
