"""The numeric rules in Python integers and fractions. Floats stand only for NaN and the infinities."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import TypeAlias

from roundonce._core.dtypes import FLOAT64, DType

Number: TypeAlias = int | Fraction | float


def _scaled(number: int | Fraction, exponent: int) -> int | Fraction:
    return number * (1 << exponent) if exponent >= 0 else Fraction(number, 1 << -exponent)


def decode(bits: int, dtype: DType) -> Number:
    negative, magnitude = divmod(bits, dtype.sign_bit)
    if dtype.kind == "bool":
        return int(bits != 0)
    if dtype.kind == "uint":
        return bits
    if dtype.kind == "int":
        return magnitude - negative * dtype.sign_bit
    if dtype.has_infinity and magnitude == dtype.overflow_bits:
        return -math.inf if negative else math.inf
    if magnitude > dtype.largest_bits:
        return math.nan
    hidden_bit = 1 << (dtype.precision - 1)
    field, fraction = divmod(magnitude, hidden_bit)
    significand = fraction + hidden_bit if field else fraction
    exponent = max(field, 1) - dtype.bias - (dtype.precision - 1)
    return _scaled(-significand if negative else significand, exponent)


def _round_magnitude(magnitude: int | Fraction, dtype: DType) -> int:
    """Round as if the exponent had no upper limit."""
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    if magnitude < _scaled(1, exponent):
        exponent -= 1
    exponent = max(exponent, dtype.min_exponent)
    significand = round(_scaled(magnitude, dtype.precision - 1 - exponent))  # ties to even
    # The significand's hidden bit, and any carry out of it, add to the exponent field.
    return ((exponent - dtype.min_exponent) << (dtype.precision - 1)) + significand


def encode(number: Number, dtype: DType, saturate: bool = False) -> int:
    """Round once to a float type, wrap to an integer type, or test against zero."""
    if dtype.kind == "bool":
        return int(number != 0)
    if not dtype.is_float:
        return int(number) % (2 * dtype.sign_bit)
    if number == 0:
        return 0
    if number != number:
        return dtype.nan_bits
    sign = dtype.sign_bit if number < 0 else 0
    if not isinstance(number, float):
        magnitude = _round_magnitude(-number if sign else number, dtype)
        if magnitude <= dtype.largest_bits:
            return sign | magnitude
    if saturate:
        return sign | dtype.largest_bits
    return sign | dtype.overflow_bits if dtype.has_infinity else dtype.nan_bits


def convert(bits: int, source: DType, target: DType, saturate: bool = False) -> int:
    number = decode(bits, source)
    if source.is_float and target.is_float and bits == source.sign_bit:
        return target.sign_bit
    if source.is_float and target.kind in ("int", "uint"):
        low = -target.sign_bit if target.kind == "int" else 0
        number = 0 if number != number else min(max(number, low), low + 2 * target.sign_bit - 1)
    return encode(number, target, saturate)


def multiply(a: Number, b: Number) -> Number:
    if isinstance(a, float) or isinstance(b, float):
        return math.prod(n if isinstance(n, float) else (n > 0) - (n < 0) for n in (a, b))
    return a * b


def add(a: Number, b: Number) -> Number:
    not_finite = [each for each in (a, b) if isinstance(each, float)]
    return sum(not_finite) if not_finite else a + b


def _root(square: Fraction) -> Fraction:
    """Return a number that rounds as the root does, to any type: it is exact, or odd at over 60 bits."""
    shift = 64 + square.denominator.bit_length()
    root = math.isqrt(math.floor(square * 4**shift))
    return Fraction(root | (root * root != square * 4**shift), 2**shift)


def moment(terms: list[Number], statistic: str, ddof: int, dtype: DType) -> int:
    """Return the bits of a norm, a variance or a standard deviation."""
    finite = [term for term in terms if not isinstance(term, float)]
    if statistic == "norm":
        if len(finite) < len(terms):
            return encode(sum(abs(term) for term in terms if isinstance(term, float)), dtype)
        return encode(_root(Fraction(sum(term * term for term in finite))), dtype)
    if len(finite) < len(terms) or len(terms) <= ddof:
        return encode(math.nan, dtype)
    mean = Fraction(sum(finite), len(terms))
    variance = Fraction(sum((term - mean) ** 2 for term in finite), len(terms) - ddof)
    return encode(variance if statistic == "var" else _root(variance), dtype)


def total(terms: Iterable[Number], divisor: int, dtype: DType) -> int:
    """Return the bits of `sum(terms) / divisor`."""
    terms = list(terms)
    if dtype.kind == "bool":
        return int(any(terms))
    if divisor == 0:
        return encode(math.nan, dtype)
    if not_finite := [term for term in terms if isinstance(term, float)]:
        return encode(sum(not_finite), dtype)
    return encode(Fraction(sum(terms)) / divisor, dtype)


def parts(terms: list[Number]) -> list[int]:
    """Return the bits of float64 numbers that add up to the sum, each the rounding of what is left of it."""
    found = [total(terms, 1, FLOAT64)]
    if isinstance(decode(found[0], FLOAT64), float):
        return found
    left = sum(terms)
    while left := left - decode(found[-1], FLOAT64):
        found.append(encode(left, FLOAT64))
    return found
