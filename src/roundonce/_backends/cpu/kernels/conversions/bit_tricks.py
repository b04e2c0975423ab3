"""Integer operations on vectors, from which the conversions between floats are built."""

from typing import Any

from roundonce._backends.cpu.compiler.vectors import (
    I16,
    Operand,
    Vec,
    builder,
    concatenate,
    llvm_call,
    vector_type,
)


def _intrinsic(name: str, left: Vec, right: Operand) -> Vec:
    suffix = f"{'' if left.count == 1 else f'v{left.count}'}{left.element}"
    return Vec(llvm_call(f"llvm.{name}.{suffix}", left.value.type, left.value, left.like(right).value))


def unsigned_min(left: Vec, right: Operand) -> Vec:
    return _intrinsic("umin", left, right)


def excess(left: Vec, right: Operand) -> Vec:
    """Subtract unsigned integers, and stop at zero."""
    return _intrinsic("usub.sat", left, right)


def drop_bits(bits: Vec, count: int) -> Vec:
    """Shift right, rounding to nearest with ties to even."""
    return (bits + (bits >> count & 1) + ((1 << count - 1) - 1)) >> count


def round_to_odd(bits: Vec, dropped: int) -> Vec:
    """Clear the low bits, and set the next one if any was set. A later rounding then acts as if alone."""
    low = (1 << dropped) - 1
    return (bits | (bits & low) + low) & ~low


def reinterpret(values: Vec, element: Any) -> Vec:
    """See the same bits as integers of another width."""
    count = values.count * values.element.width // element.width
    return Vec(builder().bitcast(values.value, vector_type(element, count)))


def as_words(low: Vec, high: Vec) -> Vec:
    """Join bytes into 16-bit lanes."""
    if low.count == 1:
        return low.to("zext", I16) | high.to("zext", I16) << 8
    pairs = concatenate([low, high]).pick([i // 2 + i % 2 * low.count for i in range(2 * low.count)])
    return reinterpret(pairs, I16)
