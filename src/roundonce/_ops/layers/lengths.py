"""The norms of vectors in any order, and the two ways to rescale by one: weight_norm and renorm."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from roundonce._core.dtypes import FLOAT32, FLOAT64
from roundonce._core.formulas import Value, function, is_nan, row_max, row_sum, sqrt, stated, where
from roundonce._core.shape_dtype import Array
from roundonce._ops.layers.rowwise import ROW_FORMULAS, RowFormula, Rowwise, rowwise

# It takes a row and the order, and returns the norm and its slopes.
_Norm: TypeAlias = Callable[[Value, Value], tuple[Value, Value]]

_RENORM_EPS = 1e-7  # PyTorch's


def _signed(x: Value, size: Value) -> Value:
    return where(x.equals(0), 0, where(x < 0, -size, size))


def _extreme(x: Value, is_largest: bool) -> Value:
    return row_max(abs(x)) if is_largest else 0 - row_max(-abs(x))


def _unit(x: Value, is_largest: bool) -> Value:
    """Return what to divide by, so that no power overflows. No derivative depends on it."""
    extreme = _extreme(x, is_largest)
    return stated(lambda size: where((size > 0) & (size < math.inf), size, 1))(extreme)


def _euclidean(x: Value, order: Value) -> tuple[Value, Value]:
    unit = _unit(x, True)
    root = sqrt(row_sum((x / unit) * (x / unit)))
    return unit * root, where(root.equals(0), 0, x / unit / root)


def _of_extreme(is_largest: bool) -> _Norm:
    def norm(x: Value, order: Value) -> tuple[Value, Value]:
        extreme = _extreme(x, is_largest)
        is_hit = abs(x).equals(extreme)
        return extreme, where(is_hit, _signed(x, 1 / row_sum(where(is_hit, x.like(1), 0))), 0)

    return norm


def _of_powers(is_positive: bool) -> _Norm:
    def power(base: Value, exponent: Value) -> Value:
        return function("pow", base.to(FLOAT64), exponent, rounded_to=FLOAT32)

    def norm(x: Value, order: Value) -> tuple[Value, Value]:
        unit, order = _unit(x, is_positive), order.to(FLOAT64)
        ratio = abs(x).to(FLOAT64) / unit.to(FLOAT64)
        total = row_sum(where(x.equals(0), 0 if is_positive else math.inf, power(ratio, order)))
        length = unit * power(total, 1 / order)
        slopes = _signed(x, power(ratio, order - 1) * power(total, 1 / order - 1))
        return length, where(length.equals(0), 0, slopes)

    return norm


_NORMS: dict[float | str, _Norm] = {
    0: lambda x, order: (row_sum(where(x.equals(0), 0, x.like(1))), x.like(0)),
    1: lambda x, order: (row_sum(abs(x)), where(is_nan(x), 0, _signed(x, x.like(1)))),
    2: _euclidean,
    math.inf: _of_extreme(True),
    -math.inf: _of_extreme(False),
    "positive": _of_powers(True),
    "negative": _of_powers(False),
}


def _as_norm(norm: _Norm) -> RowFormula:
    return RowFormula(
        lambda x, order: norm(x, order)[0],
        lambda grad, x, order: {"x": grad * norm(x, order)[1]},
        "norm",
        True,
    )


def _as_renorm(norm: _Norm) -> RowFormula:
    def value(x: Value, order: Value, limit: Value) -> Value:
        length, _ = norm(x, order)
        return where(length > limit, x / (length + _RENORM_EPS) * limit, x)

    def gradients(grad: Value, x: Value, order: Value, limit: Value) -> dict[str, Value]:
        length, slopes = norm(x, order)
        divisor = length + _RENORM_EPS
        return {
            "x": where(
                length > limit, (grad - slopes * row_sum(grad * (x / divisor))) * (limit / divisor), grad
            )
        }

    return RowFormula(value, gradients, "norm")


def _direction(x: Value) -> tuple[Value, Value]:
    length, slopes = _euclidean(x, x.like(2))
    return length, where(length.equals(0), math.nan, slopes)


def _of_weight_norm(grad: Value, x: Value, size: Value) -> dict[str, Value]:
    length, unit = _direction(x)
    return {"x": (grad - unit * row_sum(grad * unit)) * (size / length), "size": grad * unit}


ROW_FORMULAS["weight_norm"] = RowFormula(lambda x, size: _direction(x)[1] * size, _of_weight_norm, "norm")
for _kind, _norm in _NORMS.items():
    ROW_FORMULAS.update({f"norm {_kind}": _as_norm(_norm), f"renorm {_kind}": _as_renorm(_norm)})


def _kind_of(order: float) -> float | str:
    return next((each for each in _NORMS if each == order), "positive" if order > 0 else "negative")


def vector_norm(x: Array, order: float, axes: Sequence[int], dtype: str) -> Rowwise:
    return rowwise(f"norm {_kind_of(order)}", sorted(axes), {"x": x}, dtype, order=order)


def renorm(x: Array, order: float, axes: Sequence[int], limit: float) -> Rowwise:
    """Shrink the vectors along `axes` that are longer than `limit`."""
    return rowwise(f"renorm {_kind_of(order)}", axes, {"x": x}, order=order, limit=limit)


def weight_norm(x: Array, size: Array, axes: Sequence[int]) -> Rowwise:
    """Give the vectors along `axes` the Euclidean length `size`, which has length 1 along those."""
    return rowwise("weight_norm", axes, {"x": x, "size": size})
