"""Small formulas that larger ones share. They work in either float type, unless they say otherwise."""

import functools
from collections.abc import Sequence

from roundonce._core.formulas import fits
from roundonce._core.formulas.values import Operand, Value, where


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The constant term is first."""
    *others, leading = coefficients
    return functools.reduce(lambda total, each: total * x + each, reversed(others), x.like(leading))


def at_most(x: Value, limit: Operand) -> Value:
    """NaN stays, here and in the next."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: Operand) -> Value:
    return where(x < limit, limit, x)


def is_negative(x: Value) -> Value:
    """-0 is, and no NaN is."""
    return (x < 0) | (1 / x < 0)


def with_sign(size: Value, x: Value) -> Value:
    return where(is_negative(x), -size, size)


def nearest(x: Value) -> Value:
    """Round to an integer, ties to even."""
    shifter = 2.0 ** (x.dtype.precision - 1)
    return where(abs(x) < shifter, with_sign((abs(x) + shifter) - shifter, x), x)


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the rounded sum, and what rounding lost."""
    rounded = a + b
    from_b = rounded - a
    return rounded, (a - (rounded - from_b)) + (b - from_b)


def halves(a: Value) -> tuple[Value, Value]:
    """Split a float64 below 2**996 into two of 26 bits."""
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


def two_product(a: Value, b: Value) -> tuple[Value, Value]:
    """Dekker's exact product of float64 values."""
    (a_high, a_low), (b_high, b_low), rounded = halves(a), halves(b), a * b
    return rounded, ((a_high * b_high - rounded) + a_high * b_low + a_low * b_high) + a_low * b_low


def scaled_tail(x: Value) -> Value:
    """Return exp(x * x) erfc(x), for a float64 that is not negative."""
    near = at_most(x, 2.0**100)
    return polynomial((near - 4) / (near + 4), fits.ERFCX) / (x + 0.5)
