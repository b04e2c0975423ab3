"""Evenly spaced points, and how a sample moves with its distribution's shape while its quantile stays."""

import functools
import math

from roundonce._core.formulas import (
    Body,
    Value,
    at_least,
    derivative,
    floor,
    in_float64,
    log,
    log1p,
    loop,
    sqrt,
    stated,
    where,
)
from roundonce._ops.pointwise.gamma import digamma

_LARGE = 1e6  # past this shape, an expansion about the normal distribution serves


def _deepen(level: Body, fraction: Value, k: Value, *others: Value) -> tuple[Value, ...]:
    return k >= 0, level(fraction, others[0], k, *others[1:]), k - 1, *others


def _deepen_slope(level: Body, slope: Value, fraction: Value, k: Value, *others: Value) -> tuple[Value, ...]:
    at = fraction, others[0], k, *others[1:]
    change = derivative(level, 0, slope, *at) + derivative(level, 1, slope.like(1), *at)
    return k >= 0, change, level(*at), k - 1, *others


def _fraction(level: Body, depth: Value, *operands: Value) -> tuple[Value, Value]:
    """Return a continued fraction, and its logarithm's slope by the first operand.

    `level` takes the fraction below it, the first operand, its own depth, and the other operands.
    """
    value = loop(functools.partial(_deepen, level), depth.like(1), depth, *operands)
    slope = loop(functools.partial(_deepen_slope, level), depth.like(0), depth.like(1), depth, *operands)
    return value, slope / value


def _add_rising(total: Value, term: Value, weight: Value, a: Value, x: Value) -> tuple[Value, ...]:
    return term > 2.0**-60, total + term * weight, term * x / (a + 1), weight + 1 / (a + 1), a + 1, x


def _legendre(below: Value, a: Value, k: Value, x: Value) -> Value:
    return (x - a) + (2 * k + 1) + (k + 1) * (a - (k + 1)) / below


def _gamma_slope(a: Value, x: Value) -> Value:
    """It differentiates the series of the share below `x`, or the fraction of the share above."""
    is_valid = (a > 0) & (x > 0) & (a + x < math.inf)
    is_usual, is_right, gap = is_valid & (a <= _LARGE), x > a + 1, digamma(a + 1) - log(x)
    left = x / a * loop(_add_rising, a.like(0), where(is_usual & ~is_right, a.like(1), 0), gap, a, x)
    depth = where(is_usual & is_right, floor(20 + 120 / x + 2 * sqrt(a)), -1)
    fraction, slope = _fraction(_legendre, depth, a, x)
    u = (x - a) / a
    large = where(u.equals(0), 1, (1 + u) * log1p(u) / u) + 1 / (6 * a)
    found = where(is_usual, where(is_right, x / fraction * (1 / a - gap - slope), left), large)
    return where(is_valid, found, where(x.equals(0), x, math.nan))


def _beta_level(below: Value, a: Value, k: Value, b: Value, x: Value, side: Value) -> Value:
    p, q, y = where(side > 0, a, b), where(side > 0, b, a), where(side > 0, x, 1 - x)
    odd = (p + k) / (p + 2 * k) * ((p + q + k) / (p + (2 * k + 1))) * y
    even = (k + 1) / (p + (2 * k + 1)) * ((q - (k + 1)) / (p + (2 * k + 2))) * y
    return 1 - odd / (1 + even / below)


def _dirichlet_slope(x: Value, a: Value, total: Value) -> Value:
    """Return the slope of a beta sample by its first shape, over `1 - x`."""
    b = at_least(total - a, a * 2.0**-53)
    least, is_left = where(a < b, a, b), x < (a + 1) / (total + 2)
    depth = where((least > 0) & (least <= _LARGE), floor(130 + 2 * sqrt(least)), -1)
    fraction, slope = _fraction(_beta_level, depth, a, b, x, where(is_left, x.like(1), 0))
    change = log(x) + (digamma(a + b) - digamma(where(is_left, a + 1, a))) - slope
    usual = where(x.equals(0), x, x * change / (fraction * where(is_left, -a, b)))
    large = (b / total / total + (x - a / total) * (0.5 / a - 1.5 / total)) / (1 - x)
    return where(least > _LARGE, large, usual)


def _spaced_between(place: Value, start: Value, end: Value, last: Value) -> Value:
    step = (end - start) / last
    return where(2 * place < last, place * step + start, end - (last - place) * step)


FORMULAS: dict[str, Body] = {
    "spaced": lambda place, start, step: place * step + start,
    "spaced_between": _spaced_between,
    "gamma_slope": stated(in_float64(_gamma_slope)),
    "dirichlet_slope": stated(in_float64(_dirichlet_slope)),
}
