"""The functions that are fixed formulas in the correctly rounded ones."""

import math
from collections.abc import Sequence

from roundonce._core.dtypes import FLOAT64
from roundonce._core.formulas import (
    FUNCTIONS,
    Body,
    Value,
    at_least,
    at_most,
    cos,
    curve,
    exp,
    expm1,
    exponent_of,
    floor,
    function,
    in_float64,
    is_nan,
    log,
    log1p,
    nearest,
    polynomial,
    power,
    sigmoid,
    sin,
    sqrt,
    stated,
    tabulable,
    where,
    wide_curve,
    with_sign,
)
from roundonce._ops.pointwise.normal import inverse_erf, inverse_slope

_LOG_2 = 0.6931471805599453
# Least-squares fits in w = -log(1 - x * x), split as in Giles, "Approximating the erfinv function" (2011).
# The first of each pair is in w - 2.5, and the second, from w = 5 on, in sqrt(w) - 3.
_ERFINV_OVER_X = (
    (
        *(2.79895562e-08, 3.43073433e-07, -3.52223649e-06, -4.38963429e-06, 0.000218577379),
        *(-0.00125372984, -0.00417767872, 0.246640744, 1.50140942),
    ),
    (
        *(-0.000189761661, 9.67398502e-05, 0.00133485322, -0.00366962068, 0.00574593956),
        *(-0.00762332018, 0.00943794934, 1.00167413, 2.83297694),
    ),
)
_ERFINV_SLOPE_TIMES_GAP = (  # the gap is 1 - x * x
    (
        *(-5.44144341e-10, 5.23296295e-09, -6.08118498e-08, 1.15761236e-06, -1.77042184e-05),
        *(0.000200417999, -0.00175774365, 0.0125169018, -0.0778444707, 0.576032817),
    ),
    (
        *(5.01423119e-06, -4.85157107e-05, 0.000161667427, -0.000259693683, -1.78950506e-06),
        *(0.00171053805, -0.0084571233, 0.0317775533, -0.106714107, 0.334200174),
    ),
)


def _fitted(gap: Value, centre: Sequence[float], tail: Sequence[float]) -> Value:
    w = -log(where(gap.equals(0), 1, gap))
    return where(w < 5, polynomial(w - 2.5, centre[::-1]), polynomial(sqrt(w) - 3, tail[::-1]))


def _erfinv(x: Value) -> Value:
    if x.dtype is FLOAT64:
        return with_sign(inverse_erf(abs(x), 1 - abs(x)), x)
    gap = (1 - x) * (1 + x)
    return x * where(gap.equals(0), math.inf, _fitted(gap, *_ERFINV_OVER_X))


def _erfinv_slope(x: Value) -> Value:
    if x.dtype is FLOAT64:
        return inverse_slope(_erfinv(x), 1 - abs(x))
    gap = (1 - x) * (1 + x)
    return _fitted(gap, *_ERFINV_SLOPE_TIMES_GAP) / gap


erfinv: Body = curve(_erfinv, lambda x: _steepness(x))
_steepness: Body = curve(_erfinv_slope, lambda x: 2 * erfinv(x) * (_steepness(x) * _steepness(x)))


def _exact(name: str) -> Body:
    return lambda x: function(name, x)


def _log_to(base: float) -> Body:
    def value(x: Value) -> Value:
        """Programs take the floor of these, so a power of the base must give its exponent."""
        rough = log(x) / scale
        whole = nearest(rough) + 0.0
        is_near = abs(rough - whole) <= abs(whole) * 2.0**-22  # a subnormal power of 10 may not be
        is_power = abs(power(x.like(base), whole) - x) <= x * 2.0**-52  # float64's may be a unit off
        return tabulable(where(is_near & is_power, whole, rough))

    scale = {2: _LOG_2, 10: 2.302585092994046}[int(base)]
    return stated(value, lambda change, x: change / scale / x)


def _near_sinh(x: Value) -> Value:
    """It overflows a little too soon."""
    return (expm1(x) - expm1(-x)) * 0.5


def _sinh(x: Value) -> Value:
    is_far = abs(x) > 80
    near = _near_sinh(where(is_far, x * 0.5, x))
    return where(is_far, 2 * near * abs(near), near)


def _cosh(x: Value) -> Value:
    near = _near_sinh(x * 0.5)
    return 1 + 2 * near * near


sinh: Body = curve(_sinh, lambda x: cosh(x))
cosh: Body = curve(_cosh, sinh)

logit = stated(
    lambda x: tabulable(where(x < 0.25, log(x / (1 - x)), log1p((2 * x - 1) / (1 - x)))),
    lambda change, x: where((x < 0) | (x > 1), math.nan, change / (x * (1 - x))),
)


def _clamped_logit(x: Value, eps: Value) -> Value:
    return where(x < eps, logit(eps), where(1 - x < eps, -logit(eps), logit(x)))


def _xlogy(x: Value, y: Value) -> Value:
    return where(x.equals(0) & ~is_nan(y), 0, x * log(y))


xlogy: Body = stated(
    _xlogy,
    lambda change, x, y: where(x.equals(0) & (y <= 0), 0, xlogy(change, y)),
    lambda change, x, y: change * x / y,
)


def _logaddexp(x: Value, y: Value) -> Value:
    return where(x > y, x, y) + log1p(exp(where(x.equals(y), 0, -abs(x - y))))


def _share(x: Value, y: Value) -> Value:
    """Return the sigmoid of `x - y`, which far out feels what rounding the difference loses."""
    gap = x - y
    lost = (x - (gap - (gap - x))) - (y + (gap - x))
    share = sigmoid(gap)
    return where(is_nan(lost), share, share + share * (1 - share) * lost)


def _logaddexp2(x: Value, y: Value) -> Value:
    return where(x > y, x, y) + log1p(power(x.like(2), where(x.equals(y), 0, -abs(x - y)))) / _LOG_2


def _share2(change: Value, x: Value, y: Value) -> Value:
    return change / (1 + power(x.like(2), y - x))


xlog1py: Body = stated(
    lambda x, y: where(x.equals(0) & ~is_nan(y), 0, x * log1p(y)),
    lambda change, x, y: where(x.equals(0) & (y <= -1), 0, xlog1py(change, y)),
    in_float64(lambda change, x, y: change * x / (1 + y)),
)


def _ldexp(x: Value, n: Value) -> Value:
    """The power of 2 alone may be out of range."""
    n = where(abs(n) < math.inf, at_least(at_most(n, 2200), -2200), n)
    part = where((abs(n) > 1000) & (abs(n) < math.inf), floor(n / 3), 0)
    return x * power(x.like(2), n - 2 * part) * power(x.like(2), part) * power(x.like(2), part)


ldexp: Body = stated(
    in_float64(_ldexp),
    lambda change, x, n: ldexp(change, n),
    in_float64(lambda change, x, n: change * ldexp(x, n) * _LOG_2),
)

FORMULAS: dict[str, Body] = {
    **{name: _exact(name) for name in FUNCTIONS if name != "pow"},
    "pow": power,
    "ldexp": ldexp,
    "mantissa": lambda x: ldexp(x, -exponent_of(x)),
    "exponent": exponent_of,
    "round_to_parts": stated(lambda x, count: nearest(x * count) / count),
    "round_to_multiples": stated(lambda x, unit: nearest(x / unit) * unit),
    "entr": wide_curve(
        lambda x: where(x < 0, -math.inf, where(x.equals(0), 0, -x * log(x))), lambda x: -1 - log(x)
    ),
    "xlog1py": xlog1py,
    "logaddexp2": stated(
        in_float64(_logaddexp2), in_float64(_share2), in_float64(lambda change, x, y: _share2(change, y, x))
    ),
    "exp2": curve(lambda x: power(x.like(2), x)),
    "log2": _log_to(2),
    "log10": _log_to(10),
    "tan": curve(lambda x: sin(x) / cos(x), lambda x: 1 / (cos(x) * cos(x))),
    "sinh": sinh,
    "cosh": cosh,
    "erfinv": erfinv,
    "logit": logit,
    "clamped_logit": _clamped_logit,
    "xlogy": xlogy,
    "logaddexp": stated(
        _logaddexp, lambda change, x, y: change * _share(x, y), lambda change, x, y: change * _share(y, x)
    ),
}
