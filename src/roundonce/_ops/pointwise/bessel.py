"""Bessel's functions of orders 0 and 1: a series near 0, and a fit beyond. The steps are in float64."""

import math
from fractions import Fraction
from functools import partial

from roundonce._core.formulas import (
    Body,
    Value,
    cos,
    exp,
    fits,
    log,
    polynomial,
    sin,
    sqrt,
    where,
    wide_curve,
    with_sign,
)

_EULER_LESS_LOG_2 = -0.11593151565841245


def _series(order: int, x: Value, sign: int, count: int, is_harmonic: bool = False) -> Value:
    """Return I (sign 1) or J (sign -1), or the like sum in K and Y, whose terms have harmonic numbers."""

    def coefficient(k: int) -> float:
        harmonic = sum(Fraction(1, 2 * n) for last in (k, k + order) for n in range(1, last + 1))
        return float(
            (harmonic if is_harmonic else 1) / Fraction(math.factorial(k) * math.factorial(k + order))
        )

    total = polynomial(x * x * (0.25 * sign), list(map(coefficient, range(count))))
    return 0.5 * x * total if order else total


def _i(order: int, is_scaled: bool, x: Value) -> Value:
    near, far = _series(order, x, 1, 23), polynomial(16 / abs(x) - 1, fits.FAR_I[order]) / sqrt(abs(x))
    near, far = (near * exp(-abs(x)), far) if is_scaled else (near, far * exp(abs(x)))
    return where(abs(x) < 8, near, with_sign(far, x) if order else far)


def _with_logarithm(order: int, x: Value, sign: int) -> Value:
    return (log(x) + _EULER_LESS_LOG_2) * _series(order, x, sign, 14) - _series(order, x, sign, 14, True)


def _k(order: int, is_scaled: bool, x: Value) -> Value:
    near = 1 / x + _with_logarithm(1, x, 1) if order else -_with_logarithm(0, x, 1)
    far = polynomial(2 / x - 1, fits.FAR_K[order]) / sqrt(x)
    near, far = (near * exp(x), far) if is_scaled else (near, far * exp(-x))
    return where(x.equals(0), math.inf, where(x < 1, near, far))


def _waves(order: int, x: Value) -> tuple[Value, Value]:
    """Return J and Y, from 2 on."""
    p, q = (polynomial(4 / x - 1, each[order]) / sqrt(x) for each in (fits.FAR_P, fits.FAR_Q))
    even, odd = cos(x) + sin(x), sin(x) - cos(x)
    even, odd = (odd, -even) if order else (even, odd)
    return p * even - q / x * odd, p * odd + q / x * even


def _j(order: int, x: Value) -> Value:
    far, _ = _waves(order, abs(x))
    return where(abs(x) < 2, _series(order, x, -1, 14), with_sign(far, x) if order else far)


def _y(order: int, x: Value) -> Value:
    near = _with_logarithm(order, x, -1) * (2 / math.pi)
    near = near - (2 / math.pi) / x if order else near
    return where(x.equals(0), -math.inf, where(x < 2, near, _waves(order, x)[1]))


_i0: Body = wide_curve(partial(_i, 0, False), lambda x: _i1(x))
_i1: Body = wide_curve(partial(_i, 1, False), lambda x: where(abs(x) < 2.0**-500, 0.5, _i0(x) - _i1(x) / x))

FORMULAS: dict[str, Body] = {
    "i0": _i0,
    "i1": _i1,
    **{f"i{n}e": wide_curve(partial(_i, n, True)) for n in (0, 1)},
    **{f"bessel_j{n}": wide_curve(partial(_j, n)) for n in (0, 1)},
    **{f"bessel_y{n}": wide_curve(partial(_y, n)) for n in (0, 1)},
    **{f"modified_bessel_k{n}": wide_curve(partial(_k, n, False)) for n in (0, 1)},
    **{f"scaled_modified_bessel_k{n}": wide_curve(partial(_k, n, True)) for n in (0, 1)},
    "spherical_bessel_j0": wide_curve(
        lambda x: where(x.equals(0), 1, where(abs(x).equals(math.inf), 0, sin(x) / x))
    ),
}
