"""The values that formulas are written in."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from roundonce._core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from roundonce._core.formulas.opcodes import FUNCTIONS

Operand: TypeAlias = "Value | float"


class Machine(Protocol):
    """What values hand their operations to: a recorder, a differentiator, or a writer of code."""

    def apply(self, operation: str, operands: Sequence["Value"], dtype: DType, detail: Any = None) -> "Value":
        """`dtype` is the result's. `detail` is a constant's value, a place, or the type to round to."""


def _binary(
    operation: str, is_reversed: bool = False, dtype: DType | None = None
) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        operands = [self.like(other), self] if is_reversed else [self, self.like(other)]
        return self.machine.apply(operation, operands, dtype or self.dtype)

    return apply


class Value:
    """Arithmetic is IEEE 754's, in the operands' one type. A Python number is rounded to that type.

    Integers wrap, and `>>` shifts zeros in.
    """

    def __init__(self, machine: Any, handle: Any, dtype: DType) -> None:
        self.machine: Machine = machine
        self.handle, self.dtype = handle, dtype

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __and__, __or__ = _binary("and"), _binary("or")
    __xor__, __rshift__ = _binary("xor"), _binary("shift")
    __lt__, __gt__ = _binary("less", False, BOOL), _binary("less", True, BOOL)
    equals = _binary("equal", False, BOOL)

    def __le__(self, other: Operand) -> "Value":
        return (self < other) | self.equals(other)

    def __ge__(self, other: Operand) -> "Value":
        return (self > other) | self.equals(other)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values; use where")

    def __neg__(self) -> "Value":
        return self.apply("negate")

    def __invert__(self) -> "Value":
        return self.apply("not")

    def __abs__(self) -> "Value":
        return self.apply("abs")

    def like(self, other: Operand) -> "Value":
        if isinstance(other, Value):
            return other
        return self.machine.apply("constant", [], self.dtype, float(other) if self.dtype.is_float else other)

    def apply(self, operation: str, *others: Operand) -> "Value":
        return self.machine.apply(operation, [self, *map(self.like, others)], self.dtype)

    def to(self, dtype: DType) -> "Value":
        """Convert between float32 and float64."""
        return self if dtype is self.dtype else self.machine.apply("convert", [self], dtype)

    def rounded(self, dtype: DType) -> "Value":
        """Round a float32 to the nearest value of a 16-bit type, as storing and loading it would."""
        return self if dtype is self.dtype else self.machine.apply("round", [self], self.dtype, dtype)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    model = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(model, Value)
    return model.machine.apply("where", [condition, model.like(if_true), model.like(if_false)], model.dtype)


def function(name: str, *operands: Value, rounded_to: DType | None = None) -> Value:
    """Return the exact value rounded once, as a float32, or a fixed formula's for a float64.

    Only `pow` may be rounded to a type narrower than float64 operands, and it takes no others.
    """
    rounded_to = rounded_to or operands[0].dtype
    return operands[0].machine.apply(
        name, operands, FLOAT64 if rounded_to is FLOAT64 else FLOAT32, rounded_to
    )


exp, expm1, log, log1p, sqrt, rsqrt, tanh, sigmoid, erf, sin, cos = (
    functools.partial(function, name) for name in FUNCTIONS[:-1]
)


def power(x: Value, exponent: Value) -> Value:
    """The result has the type of `x`."""
    return function("pow", x.to(FLOAT64), exponent.to(FLOAT64), rounded_to=x.dtype)


def floor(x: Value) -> Value:
    return x.apply("floor")


def fmod(x: Value, y: Value) -> Value:
    """Return the exact remainder that has the sign of `x`."""
    return x.to(FLOAT64).apply("fmod", y.to(FLOAT64)).to(x.dtype)


def exponent_of(x: Value) -> Value:
    """Return the k for which `abs(x)` is below 2**k and at least half of it, or 0 if there is none."""
    return x.to(FLOAT64).apply("exponent_of").to(x.dtype)


def is_nan(x: Value) -> Value:
    return ~x.equals(x)


def row_sum(x: Value) -> Value:
    """The reductions take float32. This one and the mean are exact, and rounded once."""
    return x.apply("sum")


def row_mean(x: Value) -> Value:
    return x.apply("mean")


def row_max(x: Value) -> Value:
    """It is NaN if an element is, and never -0."""
    return x.apply("max")


def column(beside: Value) -> Value:
    """Return each element's position in its row."""
    return beside.machine.apply("column", [], INT64)


def as_float(integer: Value) -> Value:
    """Round an integer from 0 to 2**31 - 1 to float32."""
    return integer.machine.apply("as_float", [integer], FLOAT32)


def tabulable(value: Value) -> Value:
    """Mark a value that is worth looking up, if it is all that the formula needs of its first input alone."""
    return value.apply("tabulable")
