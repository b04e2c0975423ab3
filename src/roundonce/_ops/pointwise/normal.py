"""The normal distribution's tails and their inverses. The steps are in float64."""

import math

from roundonce._core.formulas import (
    Body,
    Value,
    at_most,
    erf,
    exp,
    log,
    log1p,
    loop,
    scaled_tail,
    sqrt,
    two_product,
    where,
    wide_curve,
    with_sign,
)

_ROOT_HALF, _HALF_ROOT_PI, _ROOT_TWO_PI = math.sqrt(0.5), math.sqrt(math.pi) / 2, math.sqrt(2 * math.pi)


def _exp_of_square(x: Value, factor: float) -> Value:
    """Far out it would feel the square's rounding. The factor is a power of 2."""
    square, lost = two_product(*[at_most(abs(x), 50)] * 2)
    return exp(factor * square) * (1 + factor * lost)


def _gaussian(factor: float) -> Body:
    def slope(x: Value) -> Value:
        return 2 * factor * x * curve(x)

    curve: Body = wide_curve(lambda x: _exp_of_square(x, factor), slope)
    return curve


_falling, _rising, _bell = _gaussian(-1), _gaussian(1), _gaussian(-0.5)


def erfc(x: Value) -> Value:
    tail = _falling(x) * scaled_tail(abs(x))
    return where(x < 0.5, 1 - erf(x), tail)


def _erfcx(x: Value) -> Value:
    tail = scaled_tail(where(x < 0, -x, x))
    return where(x < 0, 2 * _rising(x) - tail, tail)


def _tail_over_bell(x: Value) -> Value:
    return 0.5 * scaled_tail(where(x < 0, -x, x) * _ROOT_HALF)


def _log_ndtr(x: Value) -> Value:
    return where(x < 0, log(_tail_over_bell(x)) - 0.5 * x * x, log1p(-_bell(x) * _tail_over_bell(x)))


def _log_ndtr_slope(x: Value) -> Value:
    return where(x < 0, 1 / _tail_over_bell(x), _bell(x) / (1 - _bell(x) * _tail_over_bell(x))) / _ROOT_TWO_PI


def _newton(t: Value, share: Value, log_rest: Value, steps: Value) -> tuple[Value, ...]:
    """Near 0 it solves for erf, and further out for the logarithm of erfc."""
    near = (share - erf(t)) * exp(t * t)
    far = (log(scaled_tail(t)) - (t * t + log_rest)) * scaled_tail(t)
    return steps > 0, t + _HALF_ROOT_PI * where(share < 0.6, near, far), share, log_rest, steps - 1


def inverse_erf(share: Value, rest: Value) -> Value:
    """Return the t >= 0 whose erf is `share`, and whose erfc is `rest`.

    The first guess is from Winitzki, "A handy approximation for the error function and its inverse" (2008).
    """
    w = -log(rest * (1 + share))
    offset = 4.33 - 0.5 * w
    guess = where(share < 0.05, share * _HALF_ROOT_PI, sqrt(sqrt(offset * offset + w * 6.8) - offset))
    return where(rest.equals(0), math.inf, loop(_newton, guess, share, log(rest), share.like(3)))


def inverse_slope(t: Value, rest: Value) -> Value:
    return where(rest.equals(0), math.inf, _HALF_ROOT_PI * scaled_tail(where(t < 0, -t, t)) / rest)


def _twice_the_tail(p: Value) -> Value:
    return 2 * where(p < 0.5, p, 1 - p)


_ndtri: Body = wide_curve(
    lambda p: with_sign(inverse_erf(abs(2 * p - 1), _twice_the_tail(p)) * math.sqrt(2), p - 0.5),
    lambda p: math.sqrt(8) * inverse_slope(_ndtri(p) * _ROOT_HALF, _twice_the_tail(p)),
)

FORMULAS: dict[str, Body] = {
    "erfc": wide_curve(erfc, lambda x: _falling(x) / -_HALF_ROOT_PI),
    "erfcx": wide_curve(_erfcx),
    "ndtr": wide_curve(lambda x: 0.5 * (1 + erf(x * _ROOT_HALF)), lambda x: _bell(x) / _ROOT_TWO_PI),
    "log_ndtr": wide_curve(_log_ndtr, _log_ndtr_slope),
    "ndtri": _ndtri,
}
