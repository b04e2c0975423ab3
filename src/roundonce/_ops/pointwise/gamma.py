"""The gamma function's logarithm, its derivatives, and its incomplete forms. The steps are in float64."""

import math
from fractions import Fraction

from roundonce._core.formulas import (
    Body,
    Value,
    exp,
    expm1,
    fits,
    floor,
    in_float64,
    log,
    log1p,
    loop,
    nearest,
    polynomial,
    power,
    sqrt,
    stated,
    two_sum,
    where,
    wide_curve,
    with_sign,
)
from roundonce._ops.pointwise.inverses import cos_pi, sin_pi
from roundonce._ops.pointwise.normal import erfc

_FAR = 10  # from here on, the asymptotic series serve
_EVEN_BERNOULLI = "1/6 -1/30 1/42 -1/30 5/66 -691/2730 7/6 -3617/510 43867/798 -174611/330 854513/138"
_BERNOULLI = {2 * k: Fraction(each) for k, each in enumerate(_EVEN_BERNOULLI.split(), 1)}
_ROOT, _REST_OF_ROOT = 1.4616321449683622, 9.549995429965697e-17  # of digamma
_HALF_LOG_TWO_PI = 0.9189385332046728
_UNIT = 2.0**-54


def _is_pole(x: Value) -> Value:
    return (x <= 0) & floor(x).equals(x)


def _stirling_rest(x: Value) -> Value:
    return polynomial(1 / (x * x), [float(each / (n * (n - 1))) for n, each in _BERNOULLI.items()]) / x


def _lgamma_from_right(x: Value) -> Value:
    """For x > -1/2. Whole steps take a small one to within a half of 2."""
    t, product = x - nearest(x), where(x <= 0.5, x * (x + 1), where(x < 1.5, x, 1))
    for k in range(2, _FAR):
        product = where(nearest(x) > k, product * (t + k), product)
    logarithm = log(where(x < _FAR, abs(product), x))
    near = t * polynomial(t, fits.LGAMMA) + where(x < 1.5, -logarithm, logarithm)
    return where(x < _FAR, near, (x - 0.5) * (logarithm - 1) + (_stirling_rest(x) + (_HALF_LOG_TWO_PI - 0.5)))


def _lgamma(x: Value) -> Value:
    right = _lgamma_from_right(where(x <= -0.5, -x, x))
    value = where(x <= -0.5, log(math.pi / abs(x * sin_pi(x))) - right, right)
    return where(abs(x).equals(math.inf), math.inf, value)


def _digamma_from_right(x: Value) -> Value:
    t, steps = x - floor(x), where(x < 1, -1 / x, 0)
    for k in range(_FAR - 2, 0, -1):
        steps = where(floor(x) > k, steps + 1 / (t + k), steps)
    near = ((t - (_ROOT - 1)) - _REST_OF_ROOT) * polynomial(t - 0.5, fits.DIGAMMA) + steps
    series = polynomial(1 / (x * x), [0, *[float(each / n) for n, each in _BERNOULLI.items()]])
    return where(x < _FAR, near, log(x) - (0.5 / x + series))


def _digamma(x: Value) -> Value:
    right = _digamma_from_right(where(x <= -0.5, 1 - x, where(x < 0, 1 + x, x)))
    value = right - where(x <= -0.5, math.pi * cos_pi(x) / sin_pi(x), where(x < 0, 1 / x, 0))
    return where(_is_pole(x), where(x.equals(0), -1 / x, math.nan), value)


def _trigamma(x: Value) -> Value:
    right = where(x < 0, 1 - x, x)
    far = 1 / (right + _FAR)
    total = far * (1 + far * (0.5 + far * polynomial(far * far, list(map(float, _BERNOULLI.values())))))
    for k in reversed(range(_FAR)):
        total += 1 / ((right + k) * (right + k))
    steepness = math.pi / sin_pi(x)
    return where(x < 0, steepness * steepness - total, total)


def _term(s: Value, q: Value, k: Value) -> Value:
    base, lost = two_sum(q, k)
    return power(base, -s) * where(lost.equals(0), 1, exp(-s * (lost / base)))


def _add_term(total: Value, s: Value, q: Value, k: Value) -> tuple[Value, ...]:
    return k >= 0, total + _term(s, q, k), s, q, k - 1


def _zeta_from_right(s: Value, q: Value) -> Value:
    """Euler and Maclaurin's sum, after so many terms that it converges or is nothing beside them."""
    count = q.like(_FAR)
    far, series = q + count, q.like(0)
    for n, each in reversed(_BERNOULLI.items()):
        series = float(each / math.factorial(n)) + series * ((s + (n - 1)) / far) * ((s + n) / far)
    last = _term(s - 1, q, count)
    rest = where(last.equals(0), 0, last * (1 / (s - 1) + (0.5 + series * (s / far)) / far))
    return loop(_add_term, rest, s, q, count - 1)


def _zeta(s: Value, q: Value) -> Value:
    """The terms left of 0 are the difference of two sums on the right."""
    part, is_left = q - floor(q), q < 0
    left = _zeta_from_right(s, where(is_left, floor(q) + 1 - q, 1)) - _zeta_from_right(s, 1 + abs(q))
    right = _zeta_from_right(s, where(is_left, part, q))
    value = where(is_left, where(floor(s).equals(s), right + power(s.like(-1), s) * left, math.nan), right)
    return where(s < 1, math.nan, where(s.equals(1) | _is_pole(q), math.inf, value))


def _polygamma(x: Value, order: Value) -> Value:
    factorial = nearest(exp(_lgamma_from_right(order + 1)))
    return -power(x.like(-1), order) * factorial * _zeta(order + 1, x)


polygamma: Body = wide_curve(_polygamma, lambda x, order: polygamma(x, order + 1))
trigamma = wide_curve(_trigamma, lambda x: polygamma(x, x.like(2)))
digamma = wide_curve(_digamma, trigamma)
lgamma = wide_curve(_lgamma, digamma)
zeta: Body = stated(in_float64(_zeta), None, in_float64(lambda change, s, q: -change * s * zeta(s + 1, q)))


def _deviance(a: Value, x: Value) -> Value:
    """Return u - log(1 + u), for 1 + u = x / a."""
    u, s = (x - a) / a, (x - a) / (x + a)
    near = s * (u - s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(18)]))
    return where(abs(s) < 1 / 3, near, where(u < math.inf, u - log(x / a), u))


def poisson_mass(a: Value, x: Value) -> Value:
    """Return x**a exp(-x) / gamma(a + 1)."""
    far = exp(-a * _deviance(a, x) - _stirling_rest(a)) / sqrt(2 * math.pi * a)
    near = power(x, a) * exp(-0.5 * x) * exp(-0.5 * x) / exp(_lgamma_from_right(a + 1))
    return where(a < _FAR, where(x > 2000, 0, near), far)


def _add_rising(total: Value, term: Value, a: Value, x: Value) -> tuple[Value, ...]:
    return term > total * _UNIT, total + term, term * x / (a + 1), a + 1, x


def _deepen(fraction: Value, k: Value, a: Value, x: Value) -> tuple[Value, ...]:
    return k > 0, (x - a) + (2 * k - 1) + k * (a - k) / fraction, k - 1, a, x


def _upper_of_small(a: Value, x: Value) -> Value:
    """For `a` and `x` up to 1, where the lower share may be all but 1."""
    t, series = a - nearest(a), a.like(0)
    exponent = a * log(x) - (t * polynomial(t, fits.LGAMMA) - where(a <= 0.5, log1p(a), 0))
    for n in range(19, 0, -1):
        series = (series + 1 / (a + n)) * (-x / n)
    return -expm1(exponent) - exp(exponent) * a * series


def _incomplete(a: Value, x: Value, is_upper: bool) -> Value:
    """The smaller share comes from a series, Legendre's fraction, or for a large `a`, Temme's expansion."""
    is_usual, is_large = (a > 0) & (x > 0) & (a + x < math.inf), a > 1e6
    is_right = (x > a) & (x > 1)
    by_series, by_fraction = (is_usual & ~is_large & side for side in (~is_right, is_right))
    lower = loop(_add_rising, a.like(1), where(by_series, x / (a + 1), 0), a + 1, x)
    depth = where(by_fraction, floor(20 + 120 / x + 2 * sqrt(a)), 0)
    upper = a / loop(_deepen, (x - a) + (2 * depth + 1), depth, a, x)
    eta = with_sign(sqrt(2 * _deviance(a, x)), x - a)
    series = polynomial(eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600])
    series += polynomial(eta, [-1 / 540, -1 / 288, 1 / 378]) / a
    bend = where(abs(eta) < 0.1, exp(-a * _deviance(a, x)) * series / sqrt(2 * math.pi * a), 0)
    far = 0.5 * erfc(sqrt(a * _deviance(a, x))) + where(is_right, bend, -bend)
    share = where(is_usual, where(is_large, far, poisson_mass(a, x) * where(is_right, upper, lower)), 0)
    is_right = (is_usual & is_right) | (~is_usual & (x > a))
    share = where(is_right if is_upper else ~is_right, share, 1 - share)
    share = where(by_series & (a < 1), _upper_of_small(a, x), share) if is_upper else share
    is_undefined = ~((a >= 0) & (x >= 0)) | (a.equals(x) & (a.equals(0) | a.equals(math.inf)))
    return where(is_undefined, math.nan, share)


def _density(change: Value, a: Value, x: Value) -> Value:
    at_zero = where(a < 1, math.inf, where(a > 1, 0, a * math.nan))
    return change * where(x.equals(0), at_zero, poisson_mass(a, x) * a / x)


FORMULAS: dict[str, Body] = {
    "lgamma": lgamma,
    "digamma": digamma,
    "trigamma": trigamma,
    "polygamma": polygamma,
    "zeta": zeta,
    "igamma": stated(in_float64(lambda a, x: _incomplete(a, x, False)), None, in_float64(_density)),
    "igammac": stated(
        in_float64(lambda a, x: _incomplete(a, x, True)),
        None,
        in_float64(lambda change, *at: _density(-change, *at)),
    ),
}
