"""Differentiating a formula, to any order: each value is paired with its change, and each opcode has a rule.

Changes run forward, so a branch that `where` leaves out adds nothing, not even a NaN. In a formula of single
elements, the change of the result is also a gradient, if the operand's change is the result's gradient.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from roundonce._core.dtypes import FLOAT64, DType
from roundonce._core.formulas.values import (
    Value,
    cos,
    exp,
    floor,
    fmod,
    log,
    power,
    row_mean,
    row_sum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tabulable,
    where,
)

Body: TypeAlias = Callable[..., Value]


def _bell(x: Value) -> Value:
    """Return the slope of the sigmoid, from the tail in which nothing cancels."""
    tail = sigmoid(where(x > 0, -x, x))
    return tail * (1 - tail)


# A function's change is its operand's times a slope, or over a divisor.
SLOPES: dict[str, Body] = {
    "exp": exp,
    "expm1": exp,
    "rsqrt": lambda x: -0.5 * rsqrt(x) / x,
    "tanh": lambda x: 4 * _bell(2 * x),
    "sigmoid": _bell,
    "erf": lambda x: 2 / math.sqrt(math.pi) * exp(-(x * x)),
    "sin": cos,
    "cos": lambda x: -sin(x),
}
DIVISORS: dict[str, Body] = {"log": lambda x: x, "log1p": lambda x: 1 + x, "sqrt": lambda x: 2 * sqrt(x)}


def by_base(change: Value, x: Value, exponent: Value) -> Value:
    return where(exponent.equals(0), 0, change * (exponent * power(x, exponent - 1)))


def by_exponent(change: Value, x: Value, exponent: Value) -> Value:
    return where(x.equals(0) & ~(exponent < 0), 0, change * (power(x, exponent) * log(x)))


def _of_function(name: str) -> Body:
    return lambda change, x: change * SLOPES[name](x) if name in SLOPES else change / DIVISORS[name](x)


def _of_max(change: Value, x: Value) -> Value:
    is_peak = x.equals(x.apply("max"))
    return row_sum(where(is_peak, change, 0)) / row_sum(where(is_peak, x.like(1), 0))


# For each float operand, the result's change, given that operand's and then the operands.
_RULES: dict[str, Sequence[Body]] = {
    "add": [lambda change, a, b: change] * 2,
    "subtract": [lambda change, a, b: change, lambda change, a, b: -change],
    "multiply": [lambda change, a, b: change * b, lambda change, a, b: a * change],
    "divide": [lambda change, a, b: change / b, lambda change, a, b: -change * (a / b / b)],
    "negate": [lambda change, x: -change],
    "abs": [lambda change, x: where(x > 0, change, where(x < 0, -change, 0))],
    "sum": [lambda change, x: row_sum(change)],
    "mean": [lambda change, x: row_mean(change)],
    "max": [_of_max],
    "pow": [by_base, by_exponent],
    "fmod": [lambda change, a, b: change, lambda change, a, b: -change * floor((a - fmod(a, b)) / b + 0.5)],
    **dict.fromkeys(["floor", "exponent_of", "loop"], ()),
    **{name: [_of_function(name)] for name in SLOPES | DIVISORS},
}


class _Pair(NamedTuple):
    value: Value
    change: Value | None  # None where nothing changes, which unlike 0 may meet an infinity


class _Differentiator:
    def __init__(self, below: Value) -> None:
        self._below = below.machine

    def apply(self, operation: str, operands: Sequence[Value], dtype: DType, detail: Any = None) -> Value:
        values, changes = [each.handle.value for each in operands], [each.handle.change for each in operands]
        value, change = self._below.apply(operation, values, dtype, detail), None
        if dtype.is_float and any(each is not None for each in changes):
            change = self._change(operation, values, changes, dtype, detail)
        return Value(self, _Pair(value, change), dtype)

    def _change(
        self, operation: str, values: list[Value], changes: list[Any], dtype: DType, detail: Any
    ) -> Value | None:
        if operation == "where":
            return where(values[0], *[0 if each is None else each for each in changes[1:]])
        if operation in ("convert", "round", "tabulable"):
            return self._below.apply(operation, changes, dtype, detail)
        if operation == "pow":  # whose operands may be wider than its result
            values = [each.to(dtype) for each in values]
            changes = [None if each is None else each.to(dtype) for each in changes]
        if operation == "stated":
            values, changes = values[1:], changes[1:]
        pairs = zip(detail if operation == "stated" else _RULES[operation], changes, strict=False)
        terms = [rule(change, *values) for rule, change in pairs if rule and change is not None]
        return functools.reduce(Value.__add__, terms) if terms else None


def derivative(body: Body, place: int, change: Value, *operands: Value) -> Value:
    """Return how a function's result changes, given the change of one of its operands."""
    machine = _Differentiator(change)
    pairs = [_Pair(each, change if i == place else None) for i, each in enumerate(operands)]
    result = body(*[Value(machine, each, each.value.dtype) for each in pairs])
    found: Value | None = result.handle.change
    return result.handle.value.like(0) if found is None else found


def stated(body: Body, *rules: Body | None) -> Body:
    """Give a function rules in place of the derived ones. An operand that has none counts as a constant.

    A rule takes the change of its operand and then all the operands, and returns the result's change.
    """

    @functools.wraps(body)
    def function(*operands: Value) -> Value:
        result = body(*operands)
        return result.machine.apply("stated", [result, *operands], result.dtype, rules)

    return function


def curve(body: Body, slope: Body | None = None) -> Body:
    """Mark a function of one array, and its slope, as worth looking up. Its other operands are numbers."""

    def rule(change: Value, x: Value, *numbers: Value) -> Value:
        return change * tabulable(
            slope(x, *numbers) if slope else derivative(body, 0, x.like(1), x, *numbers)
        )

    return stated(functools.wraps(body)(lambda *operands: tabulable(body(*operands))), rule)


def in_float64(body: Body) -> Body:
    """Take a function's steps in float64, and round its result to its first operand's type."""
    return functools.wraps(body)(
        lambda *values: body(*[each.to(FLOAT64) for each in values]).to(values[0].dtype)
    )


def wide_curve(body: Body, slope: Body | None = None) -> Body:
    return curve(in_float64(body), slope and in_float64(slope))
