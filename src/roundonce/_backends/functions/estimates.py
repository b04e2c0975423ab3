"""Each function in float64, within a relative error of `ERROR`, whether or not multiply-adds are fused.

Where a result is far outside float32's range, or within 2**-26 of a limit, any other that is will do.
"""

import math
from collections.abc import Callable
from fractions import Fraction

from roundonce._backends.functions.constants import LN2, PI, TWO_OVER_ROOT_PI, economised, pieces
from roundonce._backends.functions.triples import half_turns
from roundonce._backends.functions.writer import binade, clamped, nearest_integer, two_to, writer_of
from roundonce._core.dtypes import FLOAT32, FLOAT64
from roundonce._core.formulas import Value, where

ERROR = 2.0**-42
EXP_LIMIT, TANH_LIMIT, ERF_LIMIT = 120.0, 10.0, 4.0
_FAR = 2.0**22  # an angle whose reduction needs more bits of π
_TOLERANCE = 2.0**-45


def exp_term(k: int) -> Fraction:
    return Fraction(1, math.factorial(k))


def _expm1_term(k: int) -> Fraction:
    return exp_term(k + 1)


def log_term(k: int) -> Fraction:
    return Fraction(2, 2 * k + 1)


def sin_term(k: int) -> Fraction:
    return Fraction(-1) ** k * exp_term(2 * k + 1)


def erf_term(k: int) -> Fraction:
    return Fraction(-1) ** k * exp_term(k) / (2 * k + 1) * Fraction(round(TWO_OVER_ROOT_PI * 2**80), 2**80)


def _polynomial(z: Value, coefficients: list[float]) -> Value:
    """Horner's rule, on the even and the odd terms apart, so that two chains run side by side."""
    square, halves = z * z, []
    for part in (coefficients[::2], coefficients[1::2]):
        total = z.like(part[-1])
        for coefficient in reversed(part[:-1]):
            total = total.apply("multiply_add", square, coefficient)
        halves.append(total)
    return halves[1].apply("multiply_add", z, halves[0])


def _reduced(x: Value) -> tuple[Value, Value]:
    """Return 2**k and r, for x = k ln 2 + r."""
    k = nearest_integer(x * float(1 / LN2))
    return two_to(k), k.apply("multiply_add", -float(LN2), x)


def exp(x: Value) -> Value:
    scale, r = _reduced(clamped(x, EXP_LIMIT))
    return _polynomial(r, economised(exp_term, 20, 0, 0.3466, _TOLERANCE)) * scale


def _expm1(x: Value) -> Value:
    scale, r = _reduced(x)
    small = r * _polynomial(r, economised(_expm1_term, 20, 0, 0.3466, _TOLERANCE))
    return small.apply("multiply_add", scale, scale - 1)


def expm1(x: Value) -> Value:
    return where(x.equals(0), x, _expm1(clamped(x, EXP_LIMIT)))


def tanh(x: Value) -> Value:
    grown = _expm1(2 * clamped(x, TANH_LIMIT))
    return where(x.equals(0), x, grown / (grown + 2))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def rsqrt(x: Value) -> Value:
    """One of Newton's steps from float32. It is NaN at 0 and at infinity."""
    y = (1 / x.to(FLOAT32).apply("square_root")).to(FLOAT64)
    return y * (x * y).apply("multiply_add", -0.5 * y, 1.5)


def _logarithm(k: Value, excess: Value, tolerance: float = _TOLERANCE) -> Value:
    """Return the logarithm of 2**k (1 + excess), by the series of atanh."""
    s = excess / (excess + 2)
    series = _polynomial(s * s - 0.01472, economised(log_term, 16, 0.01472, 0.01473, tolerance))
    return k.apply("multiply_add", float(LN2), s * series)


def at_the_edges(x: Value, logarithm: Value) -> Value:
    edge = where(x.equals(0), -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), logarithm, edge)


def log(x: Value) -> Value:
    k = binade(x)
    return at_the_edges(x, _logarithm(k, x * two_to(-k) - 1))


def log1p(x: Value) -> Value:
    k = binade(x + 1)
    excess = x.apply("multiply_add", two_to(-k), two_to(-k) - 1)
    return where(x.equals(0), x, at_the_edges(x + 1, _logarithm(k, excess)))


def negated_if_odd(x: Value, whole: Value) -> Value:
    return where(nearest_integer(whole * 0.5).equals(whole * 0.5), x, -x)


def _sine(x: Value, offset: float) -> Value:
    """Return sin(x + offset π)."""

    def reduced_from_afar() -> Value:
        (first, second, _), whole = half_turns(x, offset, 8)
        return negated_if_odd((first + second) * float(PI), whole)

    whole = nearest_integer(x * float(1 / PI) + offset if offset else x * float(1 / PI))
    turns, r = whole - offset if offset else whole, x
    high, middle = pieces(PI, 2, 29)  # their products are exact
    for piece in (high, middle, float(PI - Fraction(high) - Fraction(middle))):
        r = turns.apply("multiply_add", -piece, r)
    r = writer_of(x).if_any(abs(x) > _FAR, negated_if_odd(r, whole), reduced_from_afar)
    return r * _polynomial(r * r - 1.234, economised(sin_term, 16, 1.234, 1.235, _TOLERANCE))


def sin(x: Value) -> Value:
    return where(x.equals(0), x, _sine(x, 0))


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


def erf(x: Value) -> Value:
    x = clamped(x, ERF_LIMIT)
    return x * _polynomial(x * x - 8, economised(erf_term, 90, 8, 8, _TOLERANCE / 2))


def normalised(x: Value) -> tuple[Value, Value]:
    """Return k and m, for any positive float64 x = 2**k m."""
    shift = where(x < 2.0**-900, 200, where(x > 2.0**900, -200, x.like(0)))
    x = x * two_to(shift)
    k = binade(x)
    return k - shift, x * two_to(-k)


def signed_power(x: Value, y: Value, size: Value) -> Value:
    """Given |x|**y, apply IEEE 754's rules for signs and special cases."""
    is_whole = y.apply("floor").equals(y)
    is_odd = is_whole & ~(y * 0.5).apply("floor").equals(y * 0.5)
    size = where(abs(x).equals(1) & y.equals(y), 1, size)
    result = where(is_odd & ((x < 0) | (1 / x < 0)), -size, size)
    result = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return where(x.equals(1) | y.equals(0), 1, result)


def power(x: Value, y: Value) -> Value:
    k, m = normalised(abs(x))
    return signed_power(x, y, exp(y * at_the_edges(abs(x), _logarithm(k, m - 1, 2.0**-54))))


BY_NAME: dict[str, Callable[..., Value]] = {
    each.__name__: each for each in (exp, expm1, log, log1p, rsqrt, tanh, sigmoid, erf, sin, cos)
} | {"pow": power}
