"""The orthogonal polynomials, by their recurrences in float64. The degree is rounded towards 0."""

import functools
import math
from collections.abc import Callable

from roundonce._core.formulas import Body, Value, floor, in_float64, is_nan, loop, stated, where

_MOST = 2.0**31  # degrees, so that every call ends

# Each takes x, the degree k, and the values at k and at k - 1.
_RECURRENCES: dict[str, Callable[[Value, Value, Value, Value], Value]] = {
    "chebyshev": lambda x, k, now, before: 2 * x * now - before,
    "hermite_polynomial_h": lambda x, k, now, before: 2 * x * now - 2 * k * before,
    "hermite_polynomial_he": lambda x, k, now, before: x * now - k * before,
    "laguerre_polynomial_l": lambda x, k, now, before: ((2 * k + 1 - x) * now - k * before) / (k + 1),
    "legendre_polynomial_p": lambda x, k, now, before: ((2 * k + 1) * x * now - k * before) / (k + 1),
}
# Chebyshev's four kinds differ only in their values at degree -1.
_BEFORE: dict[str, Body] = {
    "t": lambda x: x,
    "u": lambda x: x.like(0),
    "v": lambda x: x.like(1),
    "w": lambda x: x.like(-1),
}


@functools.cache
def _raising(family: str) -> Callable[..., tuple[Value, ...]]:
    def step(now: Value, before: Value, k: Value, x: Value, degree: Value) -> tuple[Value, ...]:
        return (k < degree) & ~is_nan(now), _RECURRENCES[family](x, k, now, before), now, k + 1, x, degree

    return step


def _polynomial(family: str, kind: str = "u", is_shifted: bool = False) -> Body:
    def value(x: Value, degree: Value) -> Value:
        x, is_known = 2 * x - 1 if is_shifted else x, degree < _MOST
        found = loop(
            _raising(family), x.like(1), _BEFORE[kind](x), x.like(0), x, where(is_known, floor(degree), 0)
        )
        return where(degree <= -1, 0, where(is_known, found, math.nan))

    return stated(in_float64(value))


FORMULAS: dict[str, Body] = {
    **{family: _polynomial(family) for family in _RECURRENCES if family != "chebyshev"},
    **{f"chebyshev_polynomial_{kind}": _polynomial("chebyshev", kind) for kind in _BEFORE},
    **{f"shifted_chebyshev_polynomial_{kind}": _polynomial("chebyshev", kind, True) for kind in _BEFORE},
}
