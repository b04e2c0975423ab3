"""Constants and polynomials, worked out in rational arithmetic when a kernel is compiled."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

_BITS = 400


def _inverse_tangent(denominator: int, sign: int, bits: int = _BITS) -> Fraction:
    """Return atan (sign -1) or atanh (sign 1) of the reciprocal."""
    terms = (sign**k * ((1 << bits) // ((2 * k + 1) * denominator ** (2 * k + 1))) for k in range(bits // 3))
    return Fraction(sum(terms), 1 << bits)


def _pi(bits: int) -> Fraction:
    return 16 * _inverse_tangent(5, -1, bits) - 4 * _inverse_tangent(239, -1, bits)


@functools.cache
def digits_of_two_over_pi(bits: int, count: int) -> list[int]:
    whole = int(2 ** (bits * count + 1) / _pi(bits * count + 64))
    return [(whole >> bits * place) % 2**bits for place in reversed(range(count))]


PI = _pi(_BITS)
LN2 = 2 * _inverse_tangent(3, 1)
TWO_OVER_ROOT_PI = Fraction(math.isqrt(int(4 / PI * 4**_BITS)), 1 << _BITS)


def pieces(number: Fraction, count: int, bits: int = 53) -> list[float]:
    """Return floats of at most `bits` bits, each the nearest to what the others before it left."""
    found = []
    for _ in range(count):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        found.append(float(round(number / unit) * unit))
        number -= Fraction(found[-1])
    return found


def _substituted(coefficients: list[Fraction], offset: Fraction, scale: Fraction) -> list[Fraction]:
    """Return the coefficients of `p(offset + scale * t)`."""
    result: list[Fraction] = []
    for coefficient in reversed(coefficients):
        zero = Fraction(0)
        result = [offset * a + scale * b for a, b in zip([*result, zero], [zero, *result], strict=True)]
        result[0] += coefficient
    return result


@functools.cache
def economised(
    taylor: Callable[[int], Fraction], terms: int, centre: float, radius: float, tolerance: float
) -> list[float]:
    """Shorten a power series in z, within a tolerance on an interval. The result is in powers of z - centre.

    Each leading term is traded for a multiple of a Chebyshev polynomial, whose size is that multiple.
    """
    coefficients = _substituted(list(map(taylor, range(terms))), Fraction(centre), Fraction(radius))
    chebyshev = [[1], [0, 1]]
    while len(chebyshev) < terms:
        chebyshev.append(
            [2 * a - b for a, b in zip([0, *chebyshev[-1]], [*chebyshev[-2], 0, 0], strict=True)]
        )
    spent = Fraction(0)
    while True:
        leading = chebyshev[len(coefficients) - 1]
        multiple = coefficients[-1] / leading[-1]
        spent += abs(multiple)
        if spent > tolerance:
            return [float(each / Fraction(radius) ** k) for k, each in enumerate(coefficients)]
        coefficients = [a - multiple * b for a, b in zip(coefficients, leading, strict=True)][:-1]
