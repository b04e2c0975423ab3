"""Casts, sums and norms."""

from typing import Any

import paddle
from paddle import Tensor

import roundonce as ro
from roundonce._core.arguments import as_axes
from roundonce._ops.moments import Spread
from roundonce.paddle._arguments import as_ints, reduced_axes
from roundonce.paddle._calls import Call
from roundonce.paddle._patch.overrides import applied, half_type, reshaped, with_arguments, with_call
from roundonce.paddle._patch.widened import widened
from roundonce.paddle.moves import cast
from roundonce.paddle.reductions import mean, sum


def _add_n(inputs: list[Tensor]) -> Any:
    half_type(*inputs)
    return ro.sum(paddle.stack(inputs), 0)


def _cumsum(x: Tensor, axis: Any, flatten: bool, exclusive: bool, reverse: bool) -> Any:
    if exclusive or reverse:
        raise TypeError("no function of Paddle's asks for these")
    if flatten or not x.ndim:
        return reshaped(ro.cumsum(x.flatten(), 0), [x.size] if flatten else [])
    axis = as_ints(axis)
    return ro.cumsum(x, axis[0] if isinstance(axis, tuple) else axis)


def _p_norm(call: Call, x: Tensor, order: float, axis: int, _: float, keepdim: bool, as_vector: bool) -> Any:
    if order != 2:
        return widened(call)
    return ro.norm(x, None if as_vector else reduced_axes(x, axis), keepdims=keepdim)


def _frobenius_norm(x: Tensor, axis: Any, keepdim: bool, reduce_all: bool) -> Any:
    return ro.norm(x, None if reduce_all else reduced_axes(x, axis), keepdims=keepdim)


def _squared_norm(x: Tensor) -> Any:
    return ro.vecdot(flat := x.flatten(), flat, keepdims=True)


def _spread(
    call: Call,
    x: Tensor,
    axis: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    name: str | None = None,
    correction: float = 1,
) -> Any:
    if correction % 1 or (unbiased is not None and correction != 1) or not x.ndim:
        return widened(call)
    ddof = int(correction if unbiased is None else bool(unbiased))
    axes = as_axes(reduced_axes(x, axis), x.ndim)
    return applied(Spread(x, axes, bool(keepdim), ddof, half_type(x), call.name))


OVERRIDES = {
    **with_arguments(
        {
            "cast": cast,
            "sum": sum,
            "mean": mean,
            "mean_all": mean,
            "add_n": _add_n,
            "cumsum": _cumsum,
            "frobenius_norm": _frobenius_norm,
            "squared_l2_norm": _squared_norm,
        }
    ),
    "p_norm": with_call(_p_norm),
    **dict.fromkeys(["var", "std"], with_call(_spread)),
}
