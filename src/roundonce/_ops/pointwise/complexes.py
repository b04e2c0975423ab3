"""Functions of complex numbers, each as two formulas of the operands' real and imaginary parts."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import TypeAlias

from roundonce._core.formulas import (
    Body,
    Value,
    cos,
    exp,
    in_float64,
    log,
    log1p,
    sin,
    sqrt,
    stated,
    where,
    with_sign,
)
from roundonce._ops.pointwise.inverses import atan2, hypot

Parts: TypeAlias = tuple[Value, Value]
Function: TypeAlias = Callable[..., Parts]


def _part(function: Function, place: int) -> Body:
    return wraps(function)(lambda *values: function(*values)[place])


def _is_zero(a: Value, b: Value) -> Value:
    return a.equals(0) & b.equals(0)


def _mul(a: Value, b: Value, c: Value, d: Value) -> Parts:
    return a * c - b * d, a * d + b * c


def _div(a: Value, b: Value, c: Value, d: Value) -> Parts:
    """Smith's way, which squares nothing."""
    is_flat = abs(c) >= abs(d)
    ratio = where(is_flat, d, c) / where(is_flat, c, d)
    size = where(is_flat, c + d * ratio, d + c * ratio)
    real, imaginary = (
        where(is_flat, a + b * ratio, a * ratio + b),
        where(is_flat, b - a * ratio, b * ratio - a),
    )
    return where(_is_zero(c, d), a / 0, real / size), where(_is_zero(c, d), b / 0, imaginary / size)


def _analytic(function: Function, slope: Function) -> Function:
    """Give a function of one complex number the derivatives that follow from its complex slope."""

    def rule(place: int, sign: int, change: Value, a: Value, b: Value) -> Value:
        return change * (sign * slope(a, b)[place])

    real = stated(_part(function, 0), partial(rule, 0, 1), partial(rule, 1, -1))
    imaginary = stated(_part(function, 1), partial(rule, 1, 1), partial(rule, 0, 1))
    return lambda a, b: (real(a, b), imaginary(a, b))


def _exponential(a: Value, b: Value) -> Parts:
    """The size alone may overflow where a part does not."""
    size = exp(where(a > 80, 0.5 * a, a))
    again = where(a > 80, size, 1)
    return size * cos(b) * again, where(b.equals(0), b, size * sin(b) * again)


@in_float64
def _log_of_size(a: Value, b: Value) -> Value:
    large, small = where(abs(a) < abs(b), b, a), where(abs(a) < abs(b), a, b)
    near = 0.5 * log1p((large - 1) * (large + 1) + small * small)
    return where((hypot(a, b) > 0.7) & (hypot(a, b) < 2), near, log(hypot(a, b)))


def _root(a: Value, b: Value) -> Parts:
    large = in_float64(lambda a, b: sqrt(0.5 * abs(a) + hypot(0.5 * a, 0.5 * b)))(a, b)
    small = where(large.equals(0), 0, where(abs(b).equals(math.inf), math.inf, abs(b) / (2 * large)))
    return where(a < 0, small, large), with_sign(where(a < 0, large, small), b)


_exp: Function = _analytic(_exponential, lambda a, b: _exp(a, b))
_log = _analytic(
    lambda a, b: (_log_of_size(a, b), atan2(b, a)), lambda a, b: _div(a.like(1), a.like(0), a, b)
)
_sqrt: Function = _analytic(_root, lambda a, b: _div(a.like(0.5), a.like(0), *_sqrt(a, b)))


def _pow(a: Value, b: Value, c: Value, d: Value) -> Parts:
    real, imaginary = _exp(*_mul(*_log(a, b), c, d))
    is_one, is_nothing = _is_zero(a, b) & _is_zero(c, d), _is_zero(a, b) & (c > 0)
    return where(is_one, 1, where(is_nothing, 0, real)), where(is_one | is_nothing, 0, imaginary)


def _sgn(a: Value, b: Value) -> Parts:
    return where(_is_zero(a, b), 0, a / hypot(a, b)), where(_is_zero(a, b), 0, b / hypot(a, b))


_FUNCTIONS: dict[str, Function] = {
    "mul": _mul,
    "div": _div,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "pow": _pow,
    "sgn": _sgn,
    "polar": lambda size, angle: (size * cos(angle), size * sin(angle)),
}
FORMULAS: dict[str, Body] = {
    f"{name}.{part}": _part(function, place)
    for name, function in _FUNCTIONS.items()
    for place, part in enumerate(("real", "imag"))
}
