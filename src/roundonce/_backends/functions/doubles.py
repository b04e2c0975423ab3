"""The functions of float64: fixed steps, none of them fused, that end within 2 or 3 units of the answer."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import TypeAlias

from roundonce._backends.functions import estimates
from roundonce._backends.functions.constants import LN2, PI, digits_of_two_over_pi, economised, pieces
from roundonce._backends.functions.triples import Triple, tidied, total
from roundonce._backends.functions.writer import clamped, nearest_integer, two_to, writer_of
from roundonce._core.formulas import (
    Value,
    at_least,
    at_most,
    floor,
    halves,
    polynomial,
    scaled_tail,
    two_product,
    two_sum,
    where,
    with_sign,
)

Pair: TypeAlias = tuple[Value, Value]  # an unevaluated sum

_LN2_HIGH = pieces(LN2, 1, 40)[0]  # its product with an exponent is exact
_LN2_LOW = float(LN2 - Fraction(_LN2_HIGH))
_EXP_LIMIT = 800.0
_FAR = 2.0**22  # an angle whose reduction needs more bits of π
_DIGIT_BITS, _WINDOW = 24, 9  # so many digits of 2/π matter to one angle


@functools.cache
def _tail(term: Callable[[int], Fraction], first: int, radius: float) -> list[float]:
    """Return a power series from its `first` term on, shortened for an interval about 0."""
    return economised(lambda k: term(k + first), 24, 0, radius, 2.0**-56)


def _cos_term(k: int) -> Fraction:
    return Fraction(-1) ** k / math.factorial(2 * k)


def _times(a: Pair, b: Pair) -> Pair:
    high, low = two_product(a[0], b[0])
    return high, low + (a[0] * b[1] + a[1] * b[0])


def _reduced(x: Value, low: Value) -> tuple[Value, Value, Value]:
    """Return k, r and a small rest, for exp(x + low) = 2**k (1 + r + rest)."""
    k = nearest_integer(x * float(1 / LN2))
    r, lost = two_sum(x - k * _LN2_HIGH, low - k * _LN2_LOW)
    return k, r, r * r * polynomial(r, _tail(estimates.exp_term, 2, 0.347)) + lost * (1 + r)


def _scaled(x: Value, k: Value) -> Value:
    half = floor(k * 0.5)
    return x * two_to(half) * two_to(k - half)


def _exp(x: Value, low: Value) -> Value:
    """An answer that is a float64 comes out exactly."""
    k, r, rest = _reduced(clamped(x, _EXP_LIMIT), where(abs(x) < _EXP_LIMIT, low, 0))
    high, lost = two_sum(x.like(1), r)
    return _scaled(high + (lost + rest), k)


def exp(x: Value) -> Value:
    return _exp(x, x.like(0))


def expm1(x: Value) -> Value:
    k, r, rest = _reduced(at_least(at_most(x, _EXP_LIMIT), -50), x.like(0))
    high, lost = two_sum(1 - two_to(-at_most(k, 100)), r)
    return where(x.equals(0), x, _scaled(high + (lost + rest), k))


def tanh(x: Value) -> Value:
    grown = expm1(2 * at_most(abs(x), 20))
    return with_sign(where(abs(x) < 1, grown / (grown + 2), 1 - 2 / (grown + 2)), x)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


def _log(x: Value, small: Value) -> Value:
    """Return log(x) + small, by the series of atanh."""
    k, m = estimates.normalised(x)
    excess = m - 1
    s = excess / (excess + 2)
    series = s * s * polynomial(s * s, _tail(estimates.log_term, 1, 0.0295))
    rest = s * (excess - series) - (k * _LN2_LOW + small)
    return estimates.at_the_edges(x, k * _LN2_HIGH + (excess - rest))


def log(x: Value) -> Value:
    return _log(x, x.like(0))


def log1p(x: Value) -> Value:
    rounded, lost = two_sum(x, x.like(1))
    return where(abs(x) < 2.0**-54, x, _log(rounded, lost / rounded))


def power(x: Value, y: Value) -> Value:
    k, m = estimates.normalised(abs(x))
    divisor, lost = two_sum(m, m.like(1))
    first = (m - 1) / divisor
    product, error = two_product(first, divisor)
    s = first, (((m - 1) - product) - error - first * lost) / divisor
    z, (lead, lead_low) = _times(s, s), pieces(Fraction(2, 3), 2)
    series, lost = two_sum(x.like(lead), z[0] * polynomial(z[0], _tail(estimates.log_term, 2, 0.0295)))
    cubic = _times(_times(s, z), (series, lost + lead_low))
    high, low, _ = total(k * _LN2_HIGH, 2 * s[0], cubic[0], 2 * s[1] + cubic[1] + k * _LN2_LOW)
    exponent, low = _times((clamped(y, 2.0**70), y.like(0)), (high, low))
    exponent = where((abs(x) > 0) & (abs(x) < math.inf), exponent, y * estimates.at_the_edges(abs(x), x))
    return estimates.signed_power(x, y, _exp(exponent, low))


def _modulo_4(x: Value) -> Value:
    return x - 4 * floor(x * 0.25 + 0.5)


def _quarter_turns(x: Value) -> Triple:
    """Return x / (π/2) modulo 4, for a positive x. The digits before `first` add only whole turns."""
    first = at_least(floor((x.apply("exponent") - (1023 + 52 + 2)) / _DIGIT_BITS), 0)
    parts = halves(x * two_to(-_DIGIT_BITS * first))

    def add_digit(k: Value, *turns: Value) -> Triple:
        digit, wanted = k.like(0), first + k
        for place, each in enumerate(digits_of_two_over_pi(_DIGIT_BITS, 40 + _WINDOW), 1):
            digit = where(wanted.equals(place), each, digit)
        digit *= two_to(-_DIGIT_BITS * k)
        return total(*turns, *[_modulo_4(part * digit) for part in parts])

    return writer_of(x).repeat(_WINDOW, add_digit, [x.like(0)] * 3)


def _of_quadrant(r: Value, low: Value, quadrant: Value) -> Value:
    """Return sin(r + low + quadrant π/2)."""
    z, quadrant = r * r, _modulo_4(quadrant)
    sine = r + (r * z * polynomial(z, _tail(estimates.sin_term, 1, 0.62)) + low * (1 - 0.5 * z))
    cosine = 1 - (0.5 * z - (z * z * polynomial(z, _tail(_cos_term, 2, 0.62)) - r * low))
    size = where(abs(quadrant).equals(1), cosine, sine)
    return where(quadrant < 0, -size, size)


def _sine(x: Value, offset: int) -> Value:
    """Return sin(x + offset π/2), for an x that is not negative."""

    def from_afar() -> Value:
        turns = _quarter_turns(x)
        whole = nearest_integer(turns[0])
        high, low, _ = tidied([turns[0] - whole, *turns[1:]])
        right_angle, rest = map(x.like, pieces(PI / 2, 2))
        return _of_quadrant(*_times((high, low), (right_angle, rest)), whole + offset)

    whole, exact = nearest_integer(x * float(2 / PI)), pieces(PI / 2, 3, 30)
    steps = [whole * -each for each in (*exact, float(PI / 2 - sum(map(Fraction, exact))))]
    r, low, _ = total(x + steps[0], *steps[1:])
    near = _of_quadrant(r, low, whole + offset)
    return writer_of(x).if_any((x > _FAR) & (x < math.inf), near, from_afar)


def erf(x: Value) -> Value:
    near = x * polynomial(x * x, _tail(estimates.erf_term, 0, 1))
    return where(abs(x) < 1, near, with_sign(1 - exp(-(x * x)) * scaled_tail(abs(x)), x))


def fmod(x: Value, y: Value) -> Value:
    """Exact. Each step takes off a quotient of 25 bits, whose product with the divisor's halves is exact."""
    (k, m), (own_k, own_m) = estimates.normalised(abs(y)), estimates.normalised(abs(x))
    high, low = halves(m)

    def step(rest: Value, gap: Value) -> Pair:
        shift = at_most(gap, 24)
        rest = rest * two_to(shift)
        quotient = nearest_integer(rest / m)
        return (rest - quotient * high) - quotient * low, gap - shift

    def finished(rest: Value) -> Value:
        return _scaled(where(rest < 0, rest + m, rest), k)

    def from_afar() -> Value:
        return finished(writer_of(x).repeat(87, lambda _, *state: step(*state), [rest, gap])[0])

    rest, gap = step(own_m, own_k - k)
    is_usual = (abs(x) >= abs(y)) & (abs(x) < math.inf) & (abs(y) > 0)
    size = writer_of(x).if_any(is_usual & (gap > 0), finished(rest), from_afar)
    return where(is_usual, with_sign(abs(size), x), where(abs(x) < abs(y), x, math.nan))


def exponent_of(x: Value) -> Value:
    k, m = estimates.normalised(abs(x))
    return where((abs(x) > 0) & (abs(x) < math.inf), where(m < 1, k, k + 1), 0)


BY_NAME: dict[str, Callable[..., Value]] = {
    **{each.__name__: each for each in (exp, expm1, log, log1p, tanh, sigmoid, erf, fmod, exponent_of)},
    "sqrt": lambda x: x.apply("square_root"),
    "rsqrt": lambda x: 1 / x.apply("square_root"),
    "sin": lambda x: with_sign(_sine(abs(x), 0), x),
    "cos": lambda x: _sine(abs(x), 1),
    "pow": power,
}
