"""The gradients that a framework's arithmetic and functions get. Each step rounds to the gradient's type.

They are the steps that PyTorch takes, here in one pass. `ro.*` have gradients of their own.
"""

import decimal
import functools
import inspect
import math
from collections.abc import Collection, Sequence
from typing import Any

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import FLOAT32, FLOAT64, DType
from roundonce._core.formulas import (
    FUNCTIONS,
    Body,
    Value,
    cos,
    derivative,
    exp,
    function,
    log,
    power,
    sin,
    tabulable,
    where,
)
from roundonce._core.plans import Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View, memory_order
from roundonce._ops.base.batching import at_rank
from roundonce._ops.base.checks import broadcast_shape
from roundonce._ops.base.evaluating import Shared, evaluate
from roundonce._ops.base.kinds import Axes, Extents, Integer, Number, Operands, Text, Type
from roundonce._ops.base.operation import OPERATIONS, Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.cast import Cast
from roundonce._ops.pointwise import FORMULAS, pointwise
from roundonce._ops.powers import Pow, PowWithNumber

OPERANDS = ("x", "other", "factor")
WHOLE_POWER = "whole power"  # a step that only the machines of these formulas know


def _raised(x: Value, exponent: int) -> Value:
    return x.machine.apply(WHOLE_POWER, [x], x.dtype, exponent)


# A rule for each operand. Its parameters name what it reads: `g`, operands, `result`, and `numbers_for`.
RULES: dict[str, tuple[Body | None, ...]] = {
    "add": (lambda g: g, lambda g, factor: g * factor, None),
    "mul": (lambda g, other: g * other, lambda g, x: g * x),
    "div": (lambda g, other: g / other, lambda g, x, other: -g * (x / other / other)),
    "reciprocal": (None, lambda g, result: -g * (result * result)),  # of `other`, since `x` is 1
    "rectify": (None, lambda g, x: where(x <= 0, 0, g)),
    "dropout": (lambda g, other, factor: where(other.equals(0), 0, g * factor), None, None),
    "exp": (lambda g, result: g * result,),
    "expm1": (lambda g, result: g * (result + 1),),
    "log": (lambda g, x: g / x,),
    "log1p": (lambda g, x: g / (x + 1),),
    "sqrt": (lambda g, result: g / (2 * result),),
    "rsqrt": (lambda g, result: -0.5 * g * tabulable(_raised(result, 3)),),
    "tanh": (lambda g, result: FORMULAS["tanh_backward"](g, result),),
    "sigmoid": (lambda g, result: FORMULAS["sigmoid_backward"](g, result),),
    "erf": (lambda g, x: tabulable(2 / math.sqrt(math.pi) * exp(-_raised(x, 2))) * g,),
    "sin": (lambda g, x: g * tabulable(cos(x)),),
    "cos": (lambda g, x: g * tabulable(-sin(x)),),
    "pow": (
        lambda g, x, other: where(other.equals(0), 0, g * (other * power(x, other - 1))),
        lambda g, x, other, result: g * where(x.equals(0) & (other >= 0), 0, result * log(x)),
    ),
    "power": (lambda g, x, number, lowered: g * tabulable(number * power(x, lowered)),),
    "exponential": (
        lambda g, x, result, number, logarithm: g * where(number.equals(0) & (x >= 0), 0, result * logarithm),
    ),
}
_POWERS: dict[float, Body] = {
    0: lambda g: g.like(0),
    2: lambda g, x: g * (2 * _raised(x, 1)),
    3: lambda g, x: g * (3 * _raised(x, 2)),
}
_ONE_STEP = ("tanh", "sigmoid")  # only their results are rounded
_NUMBERS = ("number", "lowered", "logarithm")


def rules_for(formula: str, number: float) -> tuple[Body | None, ...]:
    """`number` is the exponent of a "power", or the base of an "exponential"."""
    return (_POWERS[number],) if formula == "power" and number in _POWERS else RULES[formula]


@functools.cache
def arrays_read(rule: Body) -> tuple[str, ...]:
    """Return their names, with `g` first."""
    return tuple([name for name in inspect.signature(rule).parameters if name not in _NUMBERS])


def numbers_for(formula: str, number: float) -> dict[str, float]:
    if formula == "exponential":  # libm's logarithm might differ between machines
        exact = decimal.Context(40, traps=[]).ln(decimal.Decimal.from_float(number))
        return {"number": number, "logarithm": float(exact)}
    return {"number": number, "lowered": number - 1} if formula == "power" and number not in _POWERS else {}


class _Rounding:
    """The machine that rounds each step of another."""

    def __init__(self, below: Value, dtype: DType) -> None:
        self._below, self._dtype = below.machine, dtype

    def apply(self, operation: str, operands: Sequence[Value], dtype: DType, detail: Any = None) -> Value:
        values: list[Value] = [each.handle for each in operands]
        if operation == WHOLE_POWER and detail < 3:
            return operands[0] * operands[0] if detail == 2 else operands[0]
        if operation == WHOLE_POWER:
            return power(operands[0], operands[0].like(detail))
        if operation in FUNCTIONS:
            value = function(operation, *values, rounded_to=self._dtype)
        else:
            value = self._below.apply(operation, values, dtype, detail)
        is_inexact = operation in ("add", "subtract", "multiply", "divide")
        return Value(self, value.rounded(self._dtype) if is_inexact else value, dtype)


def _by_rule(rule: Body, names: Sequence[str], steps: DType, *values: Value) -> Value:
    machine = _Rounding(values[0], steps)
    given = {name: Value(machine, each, each.dtype) for name, each in zip(names, values, strict=True)}
    found: Value = rule(**given).handle
    return found


def _changed(body: Body, place: int, *values: Value) -> Value:
    return derivative(body, place, values[-1], *values[:-1])


def _gradient(*values: Value, rule: Body, names: Sequence[str], wrt: Shape, steps: DType) -> Value:
    """The values are those that `names` lists, and then one change for each derivative."""
    pairs = zip([*names, *wrt], values, strict=True)
    body: Body = functools.partial(_by_rule, rule, names, steps)
    for place in wrt:
        body = functools.partial(_changed, body, place)
    return body(*[each if name == "lowered" else each.to(FLOAT32) for name, each in pairs])


def _in_type_of(array: Array, on: Framework, gradient: "StepwiseGrad") -> Array:
    found = on.apply(gradient)
    return found if type_name(found) == type_name(array) else on.apply(Cast(found, type_name(array)))


class Stepwise(Operation, counts_as="exp"):
    """An operation that `RULES` names, with the gradients that it lists."""

    operands: Operands
    formula: Text
    number: Number
    dtype: Type

    is_linear = False
    is_narrow = True

    def _plain(self) -> Operation:
        name, arrays = self.formula, self.operands
        if len(RULES.get(name, ())) != len(arrays):
            raise ValueError(f"there is no formula {name!r} of {len(arrays)} arrays")
        if name in ("power", "exponential"):
            return PowWithNumber(arrays[0], self.number, name == "exponential", self.dtype)
        if name in FUNCTIONS:
            return (Pow if name == "pow" else OPERATIONS[name])(*arrays, self.dtype)
        return pointwise("div" if name == "reciprocal" else name, arrays, self.dtype)

    def supported_as(self) -> str:
        return self._plain().supported_as()

    def check(self, dtype: str) -> None:
        self._plain().check(dtype)

    def result(self) -> ShapeDtype:
        return self._plain().result()

    def compute(self, planner: Planner, dtype: str) -> tuple[View | None, ...]:
        return self._plain().compute(planner, dtype)

    def _reads(self, wanted: Collection[str]) -> dict[int, tuple[str, ...]]:
        rules = zip(self.named_arrays(), rules_for(self.formula, self.number), strict=True)
        return {i: arrays_read(rule) for i, ((name, _), rule) in enumerate(rules) if rule and name in wanted}

    def needed_for(self, wanted: Collection[str]) -> list[Array | None]:
        read = {name for names in self._reads(wanted).values() for name in names}
        pairs = zip(OPERANDS, self.operands, strict=False)
        return [array if name in read or "result" in read else None for name, array in pairs]

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        known, found = {"g": grads[0], **dict(zip(OPERANDS, self.operands, strict=False))}, {}
        for place, names in self._reads(wanted).items():
            if "result" in names:
                known["result"] = on.apply(self)
            arrays, like = tuple([known[name] for name in names]), self.operands[place]
            gradient = StepwiseGrad(arrays, self.formula, self.number, place, (), tuple(like.shape))
            found[f"operands[{place}]"] = _in_type_of(like, on, gradient)
        return found


class StepwiseGrad(Operation, counts_as="exp"):
    """The gradient of the operand in `place`, from the arrays that its rule reads.

    Each place in `wrt` differentiates it by that array, and brings one more: that array's change. If `shape`
    is smaller than the arrays', the result is the exact sum of the rounded terms.
    """

    operands: Operands
    formula: Text
    number: Number
    place: Integer
    wrt: Axes
    shape: Extents

    is_linear = False
    is_narrow = True

    def _rule(self) -> Body:
        rules = dict(enumerate(rules_for(self.formula, self.number))) if self.formula in RULES else {}
        rule, own = rules.get(self.place), len(self.operands) - len(self.wrt)
        if rule is None or len(arrays_read(rule)) != own:
            raise ValueError(f"{self.formula!r} has no gradient in place {self.place} from {own} arrays")
        if not all(0 <= place < own + order for order, place in enumerate(self.wrt)):
            raise ValueError(f"{self.formula}'s gradient has no derivative by the arrays {self.wrt}")
        return rule

    def _whole_shape(self) -> Shape:
        return broadcast_shape([*[tuple(each.shape) for each in self.operands], self.shape], "operands")

    def check(self, dtype: str) -> None:
        self._rule()
        self._whole_shape()

    def result(self) -> ShapeDtype:
        return ShapeDtype(self.shape, type_name(self.operands[0]))

    def order(self, strides: Any) -> list[int] | None:
        orders = (memory_order(strides(each)) for each in self.operands if tuple(each.shape) == self.shape)
        return next(filter(None, orders), None)

    def plan(self, planner: Planner, result: View) -> None:
        whole, rule = self._whole_shape(), self._rule()
        aligned, numbers = at_rank(self.shape, len(whole)), numbers_for(self.formula, self.number)
        terms = result.broadcast_to(whole) if aligned == whole else planner.empty(whole, result.dtype)
        # Only the first can be looked up, and one that has no axes is shared.
        (grad, *others), own = self.operands, arrays_read(rule)
        values = [grad, *[each if each.ndim else Shared(each) for each in others], *numbers.values()]
        order = [*range(len(own)), *range(len(self.operands), len(values)), *range(len(own), len(others) + 1)]
        if len(own) == 2 and others[0].ndim:
            order[:2] = 1, 0
        evaluate(
            planner,
            _gradient,
            [terms],
            whole,
            *[values[each] for each in order],
            working=FLOAT64 if "lowered" in numbers else FLOAT32,
            rule=rule,
            names=(*[own[each] for each in order[: len(own)]], *numbers),
            wrt=tuple(map(order.index, self.wrt)),
            steps=FLOAT32 if self.formula in _ONE_STEP or result.dtype.size != 2 else result.dtype,
        )
        if aligned != whole:
            kept = [axis for axis, extent in enumerate(aligned) if extent != 1]
            total = result.broadcast_to(aligned).permute(kept)
            planner.backend.reduce(Reduce(total, terms.move_to_front(kept)))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        changed = self.replace(operands=(*self.operands, grads[0]))
        return {
            name: _in_type_of(array, on, changed.replace(wrt=(*self.wrt, place), shape=tuple(array.shape)))
            for place, (name, array) in enumerate(self.named_arrays())
            if name in wanted
        }
