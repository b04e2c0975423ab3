"""Python's operators and built-in functions, on a kernel's numbers.

They mean what they do in Python, except where that needs big integers or exceptions:

- `+`, `-` and `*` of integers must not overflow, `<<` drops high bits, and a shift is by 0 to 63.
- An integer `//` or `%` that would trap gives 0, and a float's division by 0 is IEEE's.
- An integer that meets a float is rounded to one first, in comparisons, `min` and `max` too. So are both
  sides of `/`.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from roundonce._backends.cpu.compiler.values import (
    CompileError,
    Range,
    Value,
    as_word,
    describe,
    in_register,
    is_constant,
    is_pointer,
    number_type,
    widen,
    widest,
)
from roundonce._backends.cpu.compiler.vectors import (
    F64,
    I64,
    Vec,
    builder,
    each_lane,
    llvm_call,
    magnitude,
    where,
)

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def _operation(
    fold: Callable[..., Value], emit: Callable[..., Value], narrowest: type = int, takes_floats: bool = True
) -> Callable[..., Value]:
    """Make an operation that brings its operands to one type, and folds if all are constants."""

    def apply(*operands: Value) -> Value:
        kind = widest(operands, narrowest)
        if kind is float and not takes_floats:
            raise CompileError("expected int, not float")
        widened = [widen(each, kind) for each in operands]
        if all(map(is_constant, widened)):
            with contextlib.suppress(ArithmeticError, ValueError):  # where Python raises, a kernel does not
                return fold(*widened)
        return emit(*map(in_register, widened))

    return apply


def _without_overflow(instruction: str) -> Callable[[Vec, Vec], Vec]:
    """LLVM can count a loop's turns, and so vectorise it, only if its indices do not wrap."""

    def emit(a: Vec, b: Vec) -> Vec:
        if a.is_float:
            return Vec(getattr(builder(), f"f{instruction}")(a.value, b.value))
        return Vec(getattr(builder(), instruction)(a.value, b.value, flags=["nsw"]))

    return emit


def _on_bits(fold: Callable[..., Value], instruction: str, narrowest: type) -> Callable[..., Value]:
    def emit(a: Vec, b: Vec) -> Vec:
        if instruction in ("shl", "ashr") and not 0 <= getattr(b.value, "constant", 0) < 64:
            raise CompileError("a shift must be by 0 to 63")
        return Vec(getattr(builder(), instruction)(a.value, b.value))

    return _operation(fold, emit, narrowest, takes_floats=False)


def _negated(a: Vec) -> Vec:
    return Vec(builder().fneg(a.value) if a.is_float else builder().neg(a.value))


def _with_sign(a: Vec, sign: Vec) -> Vec:
    return Vec(llvm_call("llvm.copysign.f64", F64, a.value, sign.value))


def _integer_divmod(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    known = getattr(b.value, "constant", 0)
    if known > 0 and known.bit_count() == 1:
        return shift_right(a, known.bit_length() - 1), a & known - 1
    if known <= 0:
        would_trap = b.equals(0) | a.equals(-(2**63)) & b.equals(-1)
        a, b = where(would_trap, 0, a), where(would_trap, 1, b)
    quotient, remainder = a / b, Vec(builder().srem(a.value, b.value))
    was_rounded_up = remainder < 0 if known > 0 else remainder.differs(0) & (bit_xor(remainder, b) < 0)
    return quotient - was_rounded_up.to("zext", I64), where(was_rounded_up, remainder + b, remainder)


def _float_divmod(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """These are CPython's steps."""
    zero, remainder = a.like(0.0), Vec(builder().frem(a.value, b.value))
    was_rounded_up = remainder.differs(0.0) & bit_xor(remainder < 0.0, b < 0.0)
    quotient = (a - remainder) / b - where(was_rounded_up, 1.0, zero)
    whole = each_lane("floor", quotient)
    whole += where(quotient - whole > 0.5, 1.0, zero)
    zero_quotient = _with_sign(zero, _with_sign(a.like(1.0), a) * _with_sign(a.like(1.0), b))
    return (
        where(quotient.equals(0.0), zero_quotient, whole),
        _with_sign(remainder + where(was_rounded_up, b, zero), b),
    )


_add_numbers = _operation(operator.add, _without_overflow("add"))
subtract = _operation(operator.sub, _without_overflow("sub"))
multiply = _operation(operator.mul, _without_overflow("mul"))
divide = _operation(operator.truediv, Vec.__truediv__, float)
divide_with_remainder = _operation(
    divmod, lambda a, b: (_float_divmod if a.is_float else _integer_divmod)(a, b)
)
shift_left, shift_right = _on_bits(operator.lshift, "shl", int), _on_bits(operator.rshift, "ashr", int)
bit_and, bit_or = _on_bits(operator.and_, "and_", bool), _on_bits(operator.or_, "or_", bool)
bit_xor = _on_bits(operator.xor, "xor", bool)
negate, plus = _operation(operator.neg, _negated), _operation(operator.pos, lambda a: a)


def add(a: Value, b: Value) -> Value:
    return Vec(builder().gep(a.value, [as_word(b)], inbounds=True)) if is_pointer(a) else _add_numbers(a, b)


def invert(a: Value) -> Value:
    if number_type(a) is bool:
        raise CompileError("~ of a bool is -1 or -2: use `not`")
    return bit_xor(a, -1)


def power(base: Value, exponent: Value) -> Value:
    widest([base, exponent])
    if is_constant((base, exponent)):
        return base**exponent
    if not isinstance(exponent, int) or exponent != 2:
        raise CompileError("** takes constants, or the exponent 2")
    return multiply(base, base)


def compare(symbol: str, a: Value, b: Value) -> Value:
    def emit(a: Vec, b: Vec) -> Vec:
        floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return Vec((floats if a.is_float else builder().icmp_signed)(symbol, a.value, b.value))

    if is_constant((a, b)) and not (number_type(a) and number_type(b)):
        return _COMPARISONS[symbol](a, b)
    return _operation(_COMPARISONS[symbol], emit)(a, b)


def truth(a: Value) -> Value:
    if isinstance(a, Range):
        raise CompileError("expected a number, not range")
    if is_constant(a):
        return bool(a)
    return a if number_type(a) is bool else compare("!=", a, 0)


def logical_not(a: Value) -> Value:
    return bit_xor(truth(a), True)


def contains(items: Value, a: Value) -> Value:
    if not isinstance(items, tuple) or isinstance(items, Range):
        raise CompileError(f"`in` takes a tuple, not {describe(items)}")
    return functools.reduce(bit_or, [compare("==", a, each) for each in items], False)


def _extreme(fold: Callable[..., Value], symbol: str) -> Callable[..., Value]:
    """The earlier of two stays unless the later beats it, so a NaN is kept only in first place."""

    def emit(best: Vec, other: Vec) -> Vec:
        return where(compare(symbol, other, best), other, best)

    of_two = _operation(fold, emit, bool)

    def of_all(first: Value, *others: Value) -> Value:
        if not others and type(first) is not tuple:
            raise CompileError(f"{fold.__name__} takes several numbers, or a tuple")
        return functools.reduce(of_two, (first, *others) if others else first)

    return of_all


def _range(*bounds: Value) -> Range:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1) if len(bounds) == 2 else bounds
    if isinstance(step, int) and step == 0:
        raise CompileError("the step of a range must not be 0")
    return Range(widen(start, int), widen(stop, int), widen(step, int))


FUNCTIONS: dict[Any, Callable[..., Value]] = {
    abs: _operation(abs, lambda a: magnitude(a) if a.is_float else where(a < 0, _negated(a), a)),
    bool: truth,
    divmod: divide_with_remainder,
    float: _operation(float, lambda a: a, float),
    int: _operation(int, lambda a: a.to("fptosi", I64) if a.is_float else a),
    max: _extreme(max, ">"),
    min: _extreme(min, "<"),
    range: _range,
    math.copysign: _operation(math.copysign, _with_sign, float),
    math.fabs: _operation(math.fabs, magnitude, float),
    math.isfinite: _operation(math.isfinite, lambda a: magnitude(a) < math.inf, float),
    math.isinf: _operation(math.isinf, lambda a: magnitude(a).equals(math.inf), float),
    math.isnan: _operation(math.isnan, lambda a: a.differs(a), float),
    math.sqrt: _operation(math.sqrt, lambda a: each_lane("sqrt", a), float),
}
