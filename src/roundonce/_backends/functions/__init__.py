"""The correctly rounded functions, written once for every back end that generates code.

A float64 estimate decides nearly every result. The rest are computed again in triples of float64.
"""

import math
from collections.abc import Sequence

from roundonce._backends.functions import estimates, precise
from roundonce._backends.functions.triples import tidied
from roundonce._backends.functions.writer import Writer, two_to
from roundonce._core.dtypes import FLOAT32, FLOAT64, DType
from roundonce._core.formulas import Value, where


def rounded(x: Value, dtype: DType) -> Value:
    """Round a float64 to a type's precision, as if its exponent had no upper limit. Return a float32."""
    if dtype is FLOAT32:
        return x.to(FLOAT32)
    size = where(abs(x) > 2.0**200, 2.0**200, abs(x))
    normal = where(size > 2.0**dtype.min_exponent, size, 2.0**dtype.min_exponent)
    # Beside this, the last bit of a float64 is worth as much as the type's.
    shifter = two_to(normal.apply("exponent") - (1023 - FLOAT64.precision + dtype.precision))
    size = (size + shifter) - shifter
    return where(x.equals(0), x, where(x < 0, -size, size)).to(FLOAT32)


def overflowing(x: Value, dtype: DType) -> Value:
    """Make infinite a float32 that is past a narrower type's range."""
    return x if dtype is FLOAT32 else where(abs(x) > dtype.largest, x * math.inf, x)


def settled(name: str, operands: Sequence[Value], dtype: DType) -> Value:
    """Round the precise value of a function of float64 operands."""
    high, low, *_ = tidied(precise.BY_NAME[name](*operands))
    # If `high` is a midpoint, `low` takes it to one side. If not, a step of two units crosses none.
    step = where(low.equals(0), 0, where(low < 0, -abs(high), abs(high)) * 2.0**-52)
    before, after = rounded(high - step, dtype), rounded(high + step, dtype)
    is_midpoint = (before.to(FLOAT64) + after.to(FLOAT64)).equals(2 * high)
    is_at_overflow = abs(high).equals(2.0**128 - 2.0 ** (127 - dtype.precision))
    return where(is_midpoint | is_at_overflow, after, rounded(high, dtype))


def correctly_rounded(writer: Writer, name: str, operands: Sequence[Value], dtype: DType) -> Value:
    if name == "sqrt" and dtype is FLOAT32:
        return operands[0].apply("square_root")
    wide = [each.to(FLOAT64) for each in operands]
    # No float32's root, or its reciprocal, is so near a midpoint that float64's roundings matter.
    if name == "sqrt":
        return rounded(wide[0].apply("square_root"), dtype)
    estimate = estimates.BY_NAME[name](*wide)
    low, high = (rounded(estimate * (1 + side * estimates.ERROR), dtype) for side in (-1, 1))
    if name == "rsqrt":
        return writer.if_any(~low.equals(high), low, lambda: rounded(1 / wide[0].apply("square_root"), dtype))
    return writer.rarely(abs(low) < abs(high), low, name, wide, dtype)
