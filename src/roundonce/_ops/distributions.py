"""Distributions in float64, as formulas of an element's 64 random bits and of their parameters.

A method that rejects candidates seeds a generator with those bits: that of L'Ecuyer, "Efficient and portable
combined random number generators" (1988), whose products float64 holds.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from roundonce._core.dtypes import FLOAT64
from roundonce._core.formulas import (
    Value,
    as_float,
    at_least,
    at_most,
    exp,
    floor,
    fmod,
    log,
    log1p,
    loop,
    sqrt,
    where,
)
from roundonce._ops.pointwise.gamma import poisson_mass
from roundonce._ops.pointwise.inverses import cos_pi, sin_pi

Stream: TypeAlias = Callable[[], Value]  # gives a new number between 0 and 1 each time
Attempt: TypeAlias = Callable[..., tuple[Value, Value]]  # gives a candidate, and whether it is accepted

_FIRST, _SECOND = (each - 2**64 for each in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_MULTIPLIERS, _MODULI = (40014, 40692), (2147483563, 2147483399)
_TRIES = 100  # each succeeds two times in three or more
_FEW = 10  # a count with a smaller mean is found by inversion


def mixed(state: Value) -> Value:
    z = (state ^ state >> 30) * _FIRST
    z = (z ^ z >> 27) * _SECOND
    return z ^ z >> 31


def _whole(integer: Value) -> Value:
    """Convert an integer below 2**53."""
    low, middle, high = (as_float(integer >> shift & 2**24 - 1).to(FLOAT64) for shift in (0, 24, 48))
    return (high * 2.0**24 + middle) * 2.0**24 + low


def _open_unit(bits: Value) -> Value:
    return (_whole(bits >> 12) + 0.5) * 2.0**-52


def _box_muller(first: Value, second: Value) -> Value:
    return sqrt(-2 * log(first)) * cos_pi(2 * second)


def _normal(bits: Value, mean: Value, std: Value) -> Value:
    return mean + std * _box_muller(_open_unit(bits), _open_unit(mixed(bits)))


def _cauchy(bits: Value, median: Value, width: Value) -> Value:
    return median - width * (cos_pi(_open_unit(bits)) / sin_pi(_open_unit(bits)))


def _try(attempt: Attempt, _: Value, tries: Value, *values: Value) -> tuple[Value, ...]:
    states, span = list(values[:2]), _MODULI[0] - 1

    def digit() -> Value:
        for place, modulus in enumerate(_MODULI):
            product = states[place] * _MULTIPLIERS[place]
            states[place] = product - floor(product / modulus) * modulus
        return states[0] - states[1] + where(states[0] < states[1], tries.like(span), 0)

    def unit() -> Value:
        return at_most((digit() + (digit() + 0.5) / span) / span, 1 - 2.0**-53)

    candidate, is_accepted = attempt(unit, *values[2:])
    return tries > 0, candidate, where(is_accepted, 0, tries - 1), *states, *values[2:]


def _accepted(attempt: Attempt, bits: Value, is_wanted: Value, *parameters: Value) -> Value:
    halves = _whole(bits >> 32), _whole(bits & 2**32 - 1)
    seeds = [fmod(half, half.like(modulus - 1)) + 1 for half, modulus in zip(halves, _MODULI, strict=True)]
    tries = where(is_wanted, seeds[0].like(_TRIES), 0)
    return loop(functools.partial(_try, attempt), tries.like(math.nan), tries, *seeds, *parameters)


def _try_gamma(unit: Stream, d: Value) -> tuple[Value, Value]:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
    z = _box_muller(unit(), unit())
    t = z / (3 * sqrt(d))
    is_under = log(unit()) < 0.5 * z * z + d * (3 * log1p(t) - t * (3 + t * (3 + t)))
    return d * ((1 + t) * (1 + t) * (1 + t)), (t > -1) & is_under


def _gamma_parts(bits: Value, shape: Value) -> tuple[Value, Value]:
    """Return a factor and the logarithm of another, which for a small shape would underflow."""
    factor = _accepted(_try_gamma, bits, shape >= 0, where(shape < 1, shape + 1, shape) - 1 / 3)
    return factor, where(shape < 1, log(_open_unit(mixed(bits))) / abs(shape), 0)


def _gamma(bits: Value, shape: Value, least: Value) -> Value:
    factor, logarithm = _gamma_parts(bits, shape)
    return at_least(factor * exp(logarithm), least)


def _log_gamma(bits: Value, shape: Value) -> Value:
    factor, logarithm = _gamma_parts(bits, shape)
    return at_least(log(factor) + logarithm, -(2.0**1022))


def _count_on(k: Value, unit: Value, mass: Value, top: Value, slope: Value) -> tuple[Value, ...]:
    following = mass * (top - slope * k) / (k + 1)
    return (unit > mass) & (following > 2.0**-70) & (k < 100), k + 1, unit - mass, following, top, slope


def _inverted(bits: Value, is_wanted: Value, mass_of_zero: Value, top: Value, slope: Value) -> Value:
    return loop(_count_on, top.like(0), where(is_wanted, _open_unit(bits), 0), mass_of_zero, top, slope)


def _under_hat(unit: Stream, a: Value, b: Value, middle: Value) -> tuple[Value, Value]:
    """Return a count and a height, by Hörmann's transformed rejection (1993)."""
    u = unit() - 0.5
    edge = 0.5 - abs(u)
    return floor((2 * a / edge + b) * u + middle), unit() / (a / (edge * edge) + b)


def _try_poisson(unit: Stream, rate: Value) -> tuple[Value, Value]:
    b = 0.931 + 2.53 * sqrt(rate)
    k, height = _under_hat(unit, 0.02483 * b - 0.059, b, rate + 0.43)
    return k, (k >= 0) & (height * (1.1239 + 1.1328 / (b - 3.4)) <= poisson_mass(k, rate))


def _poisson(bits: Value, rate: Value) -> Value:
    few = _inverted(bits, rate < _FEW, exp(-rate), rate, rate.like(0))
    many = _accepted(_try_poisson, bits, (rate >= _FEW) & (rate < 2.0**106), rate)
    return where(rate < _FEW, few, where(rate < 2.0**106, many, rate))


def _relative_mass(k: Value, n: Value, p: Value) -> Value:
    return poisson_mass(k, n * p) * poisson_mass(n - k, n - n * p)


def _try_binomial(unit: Stream, n: Value, p: Value, peak: Value) -> tuple[Value, Value]:
    spread = sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    k, height = _under_hat(unit, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)
    return k, (k >= 0) & (k <= n) & (height * (2.83 + 5.1 / b) * spread * peak <= _relative_mass(k, n, p))


def _binomial(bits: Value, count: Value, chance: Value) -> Value:
    """It counts the rarer outcome."""
    n, p = at_least(floor(count), 0), at_least(where(chance > 0.5, 1 - chance, chance), 0)
    mean, odds = n * p, p / (1 - p)
    few = _inverted(bits, mean < _FEW, exp(n * log1p(-p)), n * odds, odds)
    peak = _relative_mass(floor((n + 1) * p), n, p)
    many = _accepted(_try_binomial, bits, (mean >= _FEW) & (mean < 2.0**106), n, p, peak)
    rarer = where(mean < _FEW, few, where(mean < 2.0**106, many, mean))
    return where(chance > 0.5, n - rarer, rarer)


IN_FLOAT64: dict[str, Callable[..., Value]] = {
    "uniform": lambda bits, low, span, top: at_most(low + span * (_whole(bits >> 11) * 2.0**-53), top),
    "normal": _normal,
    "exponential": lambda bits, rate: -log(_open_unit(bits)) / rate,
    "log_normal": lambda bits, mean, std: exp(_normal(bits, mean, std)),
    "cauchy": _cauchy,
    "geometric": lambda bits, p: floor(log(_open_unit(bits)) / log1p(-p)) + 1,
    "gamma": _gamma,
    "log_gamma": _log_gamma,
    "poisson": _poisson,
    "binomial": _binomial,
}
