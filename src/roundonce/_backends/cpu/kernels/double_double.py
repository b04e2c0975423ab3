"""Double-double sums, with a bound on what each has lost.

A state is three arrays, `PITCH` apart: high parts, low parts and error bounds. The true sum of a lane is
within twice its error bound of high + low, so an error bound of 0 means that this is exact. LLVM
vectorises these loops as they stand.
"""

import math

from roundonce._backends.cpu.compiler.intrinsics import bits_of, from_bits, fused_multiply_add
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats
from roundonce._backends.cpu.jobs import PITCH, Rounding
from roundonce._core.dtypes import FLOAT64

LOW, BOUND = PITCH, 2 * PITCH
FLOAT64_PRECISION = FLOAT64.precision
_TINY = 2.0**-800  # above this, no error term of a product or a quotient underflows
_HUGE = 2.0**200  # past every narrower type's range
_EXPONENT_BITS = 0x7FF << 52


@helper
def power_of_two(exponent: int) -> float:
    power: float = from_bits(exponent + 1023 << 52)
    return power


@helper
def two_sum(a: float, b: float) -> tuple[float, float]:
    """Return the rounded sum and its exact error, by Knuth's TwoSum."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@helper
def may_underflow(a: float, b: float) -> bool:
    """Whether the error of their product may."""
    return (abs(a * b) < _TINY) & (a != 0) & (b != 0)


@helper
def _add_low(state: Floats, lane: int, value: float) -> None:
    state[LOW + lane], lost = two_sum(state[LOW + lane], value)
    state[BOUND + lane] += abs(lost)


@helper
def clear(state: Floats, lanes: int) -> None:
    for lane in range(lanes):
        state[lane] = state[LOW + lane] = state[BOUND + lane] = 0.0


@helper
def give_up(state: Floats, lanes: int) -> None:
    for lane in range(lanes):
        state[BOUND + lane] = math.inf


@helper
def add(state: Floats, values: Floats, lanes: int) -> None:
    for lane in range(lanes):
        state[lane], error = two_sum(state[lane], values[lane])
        _add_low(state, lane, error)


@helper
def add_products(state: Floats, values: Floats, weight: float, lanes: int) -> None:
    for lane in range(lanes):
        value = values[lane]
        product = value * weight
        state[lane], error = two_sum(state[lane], product)
        _add_low(state, lane, error)
        _add_low(state, lane, fused_multiply_add(value, weight, -product))
        state[BOUND + lane] += math.inf if may_underflow(value, weight) else 0.0


@helper
def merge(state: Floats, other: Floats, pitch: int, lanes: int) -> None:
    """The other's arrays are `pitch` apart."""
    add(state, other, lanes)
    for lane in range(lanes):
        _add_low(state, lane, other[pitch + lane])
        state[BOUND + lane] += other[2 * pitch + lane]


@helper
def fold(state: Floats, lanes: int) -> None:
    """Merge all lanes into the first."""
    while lanes > 1:
        half = lanes // 2
        lanes -= half
        merge(state, state + lanes, PITCH, half)


@helper
def divide(state: Floats, divisors: Floats, lanes: int) -> None:
    """Divide twice over, keeping each remainder exactly: a quotient that is a true tie stays one."""
    for lane in range(lanes):
        divisor = divisors[lane]
        high, low = two_sum(state[lane], state[LOW + lane])
        quotient = high / divisor
        rest, rest_error = two_sum(fused_multiply_add(-quotient, divisor, high), low)
        correction = rest / divisor
        lost = state[BOUND + lane] + abs(rest_error) + abs(fused_multiply_add(-correction, divisor, rest))
        is_tiny = ((abs(high) < _TINY) & (high != 0)) | ((abs(rest) < _TINY) & (rest != 0))
        bound = lost / divisor + _TINY * 2.0**-200 if lost != 0 else 0.0
        state[lane] = quotient if abs(state[lane]) < math.inf else state[lane]
        state[LOW + lane] = correction
        state[BOUND + lane] = math.inf if is_tiny else bound


@helper
def _add_to_odd(high: float, low: float) -> float:
    total, error = two_sum(high, low)
    bits = bits_of(total)
    toward_zero = bits - ((bits ^ bits_of(error)) < 0)
    odd: float = from_bits(toward_zero | 1 if error != 0 else bits)
    return odd


@helper
def _round_narrow(high: float, low: float, smallest_normal: float, spacer: float) -> float:
    """Round high + low to a narrower type's spacing, by way of a float64 that is rounded to odd."""
    total = _add_to_odd(high, low)
    magnitude = min(abs(total), _HUGE)
    # Beside this, the last bit of a float64 is worth as much as the narrow type's.
    shifter = max(from_bits(bits_of(magnitude) & _EXPONENT_BITS), smallest_normal) * spacer
    return math.copysign((magnitude + shifter) - shifter, total)


@helper
def _are_exact(state: Floats, results: Floats, lanes: int, is_narrow: bool) -> bool:
    """Most double-doubles have lost nothing. Those need only be made fit for a last rounding."""
    doubts = 0
    for lane in range(lanes):
        high, low = state[lane], state[LOW + lane]
        results[lane] = _add_to_odd(high, low) if is_narrow else high + low
        doubts += (state[BOUND + lane] != 0) | (not abs(high) + abs(low) < _HUGE)
    return doubts == 0


@helper
def split(state: Floats, results: Floats, lanes: int, trusts_specials: bool) -> int:
    """As `settle` to float64, but only for lanes that have lost nothing. Their low parts keep the rest."""
    unsettled = 0
    for lane in range(lanes):
        high, low = two_sum(state[lane], state[LOW + lane])
        is_exact = (state[BOUND + lane] == 0) & (abs(high) + abs(low) < math.inf)
        is_special = trusts_specials & (not abs(state[lane]) < math.inf)
        results[lane] = state[lane] if is_special else high
        state[LOW + lane] = low if is_exact else 0.0
        state[BOUND + lane] = 0.0 if is_exact | is_special else 1.0
        unsettled += not (is_exact | is_special)
    return unsettled


@helper
def settle(
    state: Floats, results: Floats, lanes: int, rounding: Rounding, cannot_have_overflowed: bool
) -> int:
    """Round every lane whose interval rounds alike at both ends, and zero its bound. Count the others."""
    is_narrow = rounding.precision < FLOAT64_PRECISION
    if _are_exact(state, results, lanes, is_narrow):
        return 0
    smallest_normal = power_of_two(rounding.min_exponent)
    spacer = power_of_two(FLOAT64_PRECISION - rounding.precision)
    trusts_specials = (rounding.trusts_specials != 0) | cannot_have_overflowed
    unsettled = 0
    for lane in range(lanes):
        high, low = two_sum(state[lane], state[LOW + lane])
        bound = state[BOUND + lane]
        margin = 4 * bound + abs(low) * 2.0**-51 if bound != 0 else 0.0
        below, above = low - margin, low + margin
        below = _round_narrow(high, below, smallest_normal, spacer) if is_narrow else high + below
        above = _round_narrow(high, above, smallest_normal, spacer) if is_narrow else high + above
        agrees = (bits_of(below) == bits_of(above)) & (abs(low) + margin < math.inf)
        is_special = trusts_specials & (not abs(state[lane]) < math.inf)
        results[lane] = state[lane] if is_special else above
        state[BOUND + lane] = 0.0 if agrees | is_special else 1.0
        unsettled += not (agrees | is_special)
    return unsettled
