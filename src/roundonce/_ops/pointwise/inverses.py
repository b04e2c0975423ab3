"""Inverse trigonometry, and the functions of angles and lengths. Their steps are in float64."""

import math

from roundonce._core.formulas import (
    Body,
    Value,
    curve,
    fits,
    floor,
    in_float64,
    is_negative,
    log1p,
    nearest,
    polynomial,
    sin,
    sqrt,
    stated,
    where,
    wide_curve,
    with_sign,
)

_REST_OF_PI = 1.2246467991473532e-16
_HUGE = 2.0**60  # beside which 1 is nothing
_SINC = [(-1) ** k * math.prod([math.pi] * 2 * k) / math.factorial(2 * k + 1) for k in range(12)]


def _hypot(x: Value, y: Value) -> Value:
    rough = abs(x) + abs(y)
    scale = where(rough > 2.0**500, 2.0**-600, where(rough < 2.0**-450, 2.0**600, x.like(1)))
    a, b = x * scale, y * scale
    return where(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf, sqrt(a * a + b * b) / scale)


def _atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    ratio = where(is_steep, abs(x), abs(y)) / where(is_steep, abs(y), abs(x))
    ratio = where(abs(x).equals(abs(y)), where(x.equals(0), 0, x.like(1)), ratio)
    angle = ratio + ratio * (ratio * ratio) * polynomial(ratio * ratio, fits.ATAN)
    turns = where(is_steep, 0.5, where(is_negative(x), 1, x.like(0)))
    angle = where(is_steep ^ is_negative(x), -angle, angle)
    return with_sign(turns * math.pi + (angle + turns * _REST_OF_PI), y)


def _over_square(side: Value, x: Value, y: Value) -> Value:
    return where(x.equals(0) & y.equals(0), 0, side / hypot(x, y) / hypot(x, y))


hypot: Body = stated(
    in_float64(_hypot),
    in_float64(lambda change, x, y: change * (x / hypot(x, y))),
    in_float64(lambda change, x, y: change * (y / hypot(x, y))),
)
atan2 = stated(
    in_float64(_atan2),
    in_float64(lambda change, y, x: change * _over_square(x, x, y)),
    in_float64(lambda change, y, x: change * _over_square(-y, x, y)),
)


def _leg(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


def _asinh(x: Value) -> Value:
    size = abs(x)
    excess = where(size > _HUGE, size, size + size * size / (1 + sqrt(1 + size * size)))
    return with_sign(log1p(excess) + where(size > _HUGE, 0.6931471805599453, x.like(0)), x)


def _acosh(x: Value) -> Value:
    excess = where(x > _HUGE, x, (x - 1) + sqrt((x - 1) * (x + 1)))
    return where(x < 1, math.nan, log1p(excess) + where(x > _HUGE, 0.6931471805599453, x.like(0)))


def _with_parity(size: Value, x: Value) -> Value:
    return where(nearest(x).equals(2 * floor(nearest(x) * 0.5)), size, -size)


# These are of π x, which is reduced before it is rounded.
sin_pi: Body = curve(
    lambda x: _with_parity(sin(math.pi * (x - nearest(x))), x), lambda x: math.pi * cos_pi(x)
)
cos_pi: Body = curve(
    lambda x: _with_parity(sin(math.pi * (0.5 - abs(x - nearest(x)))), x), lambda x: -math.pi * sin_pi(x)
)

FORMULAS: dict[str, Body] = {
    "hypot": hypot,
    "atan2": atan2,
    "atan": wide_curve(lambda x: _atan2(x, x.like(1)), lambda x: 1 / (1 + x * x)),
    "asin": wide_curve(lambda x: _atan2(x, _leg(x)), lambda x: 1 / _leg(x)),
    "acos": wide_curve(lambda x: _atan2(_leg(x), x), lambda x: -1 / _leg(x)),
    "asinh": wide_curve(_asinh, lambda x: 1 / hypot(x, x.like(1))),
    "acosh": wide_curve(_acosh, lambda x: 1 / (sqrt(abs(x) - 1) * sqrt(abs(x) + 1))),
    "atanh": wide_curve(
        lambda x: with_sign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x), lambda x: 1 / ((1 - x) * (1 + x))
    ),
    "angle": lambda x: where(x < 0, math.pi, where(x >= 0, 0, x)),
    "sinc": wide_curve(lambda x: where(abs(x) < 0.5, polynomial(x * x, _SINC), sin_pi(x) / math.pi / x)),
}
