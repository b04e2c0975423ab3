"""Conversions between one-byte floats and a 16-bit float, the carrier, in lanes no wider than they are.

Subnormals are the hard part, since few processors can shift each narrow lane by its own count.
"""

from roundonce._backends.cpu import target
from roundonce._backends.cpu.compiler.vectors import I8, I16, I32, Vec, where
from roundonce._backends.cpu.kernels.conversions import avx2
from roundonce._backends.cpu.kernels.conversions.bit_tricks import (
    as_words,
    drop_bits,
    excess,
    reinterpret,
    unsigned_min,
)
from roundonce._core.dtypes import BFLOAT16, DType

_MOST_PRECISION = 5  # beyond it, a normalised magnitude would not fit a byte


def can_carry(carrier: DType, dtype: DType) -> bool:
    """The byte must be the upper half of the carrier, or have rounding boundaries that are normal in it."""
    if not (dtype.is_float and dtype.size == 1 and dtype.precision <= _MOST_PRECISION):
        return False
    if dtype.exponent_width == carrier.exponent_width:
        return dtype.has_infinity
    return dtype.min_exponent - dtype.precision >= carrier.min_exponent


def _replace(condition: Vec, word: int, low: Vec, high: Vec) -> tuple[Vec, Vec]:
    return where(condition, word & 0xFF, low), where(condition, word >> 8, high)


def _normalised(magnitude: Vec, source: DType, carrier: DType) -> tuple[Vec, Vec]:
    """Return the low and high bytes of a finite magnitude in a carrier with a wider exponent."""
    # A step doubles a subnormal and raises a normal number's exponent, which adds 1 to the bias.
    steps = source.precision - 1
    steps += (carrier.bias - source.bias - steps) % 2  # the rest of the bias must fall in the high byte
    for _ in range(steps):
        magnitude += unsigned_min(magnitude, 1 << source.precision - 1)
    rebias = (carrier.bias - source.bias - steps << carrier.precision - 1) >> 8
    shift = carrier.precision - source.precision
    return magnitude << shift, (magnitude >> 8 - shift) + where(
        magnitude.differs(0), rebias, magnitude.like(0)
    )


def widen(bits: Vec, source: DType, carrier: DType) -> Vec:
    """Convert exactly. NaN becomes canonical."""
    magnitude = bits & 0x7F
    low, high = bits.like(0), bits
    if source.exponent_width != carrier.exponent_width:
        low, high = _normalised(magnitude, source, carrier)
        if source.has_infinity:
            low, high = _replace(magnitude > source.largest_bits, carrier.overflow_bits, low, high)
        high |= bits & -0x80
    is_nan = magnitude > (source.overflow_bits if source.has_infinity else source.largest_bits)
    return as_words(*_replace(is_nan, carrier.nan_bits, low, high))


def can_narrow(carrier: DType, result: DType, lanes: int) -> bool:
    """If not, the way is through float32."""
    has_tables = target.IS_X86 and "+avx2" in target.FEATURES and lanes == avx2.BYTES
    return can_carry(carrier, result) and (has_tables or result.exponent_width == carrier.exponent_width)


def _round_both_ways(bits: Vec, carrier: DType, result: DType) -> tuple[Vec, Vec]:
    """Return the magnitude's nearest pattern, with ties up and with ties down. Overflow may be negative.

    Binade 1 begins at half of the smallest subnormal, and the first normal one stands for all above it.
    """
    fraction_bits = carrier.precision  # once the sign is shifted out
    binade_0 = carrier.bias + result.min_exponent - result.precision - 1
    fixed = excess(bits + bits, binade_0 << fraction_bits)
    first_normal = result.precision + 1
    limits = reinterpret(bits.like(first_normal << 8), I8)
    binades = unsigned_min(reinterpret(fixed >> fraction_bits - 8, I8), limits)  # in each word's high byte

    def high_bytes(table: list[int]) -> Vec:
        return reinterpret(avx2.look_up([0, *table], binades), I16)

    significand = fixed - high_bytes([below << fraction_bits - 8 for below in range(first_normal)])
    scale = high_bytes([1 << below for below in range(first_normal)]) >> fraction_bits - 6
    return avx2.multiply_rounding(significand, scale), avx2.multiply_rounding(significand - 1, scale)


def _finish(rounded: Vec, signed: Vec, is_nan: Vec, result: DType, saturate: bool) -> Vec:
    rounded = unsigned_min(rounded, result.largest_bits if saturate else result.overflow_bits)
    if saturate or result.has_infinity:
        return where(is_nan, result.nan_bits, rounded | signed & -0x80)
    return rounded | where(rounded > result.largest_bits, 0, signed & -0x80)


def narrow(bits: Vec, carrier: DType, result: DType, saturate: bool) -> Vec:
    """Round to nearest."""
    if result.exponent_width == carrier.exponent_width:
        magnitude = bits & 0x7FFF
        rounded, signed = drop_bits(magnitude, 8).to("trunc", I8), (bits >> 8).to("trunc", I8)
        return _finish(rounded, signed, magnitude > carrier.overflow_bits, result, saturate)
    halves = avx2.halves(bits)
    up, down = map(avx2.pack, *(_round_both_ways(half, carrier, result) for half in halves))
    payloads = avx2.pack(*(excess(half + half, (carrier.overflow_bits << 1) - 0x10000) for half in halves))
    even = up & (down | -2)
    return _finish(even, avx2.pack(*halves), payloads > 0, result, saturate).pick(avx2.packing_order(8))


def narrow_float32(values: Vec, result: DType, saturate: bool) -> Vec:
    """Go by way of bfloat16, rounded to odd. It is cheaper with the lanes out of order."""
    words, order = reinterpret(values.to("bitcast", I32), I16), avx2.packing_order(4)
    low, high = (words.pick([2 * lane + half for lane in order]) for half in (0, 1))
    return narrow(high | unsigned_min(low, 1), BFLOAT16, result, saturate).pick(order)
