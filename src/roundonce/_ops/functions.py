"""The correctly rounded functions of one argument, and their gradients."""

import types
from collections.abc import Collection
from typing import Any, Protocol

from roundonce._core.dtypes import DType
from roundonce._core.formulas import DIVISORS, SLOPES, Value, function, tabulable
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import check_float_result
from roundonce._ops.base.evaluating import evaluate
from roundonce._ops.base.kinds import Floats, Text, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


def _gradient(x: Value, grad: Value, name: str) -> Value:
    return grad * tabulable(SLOPES[name](x)) if name in SLOPES else grad / DIVISORS[name](x)


def _value(x: Value, name: str, dtype: DType) -> Value:
    return tabulable(function(name, x, rounded_to=dtype))


class Elementwise(Operation):
    """An operation whose result is like `x`, as are its other arrays."""

    x: Floats

    is_linear = False
    is_narrow = True
    keeps_order = True

    def check(self, dtype: str) -> None:
        check_float_result(self.supported_as(), dtype)
        for name, array in self.named_arrays():
            if array.shape != self.x.shape:
                raise ValueError(f"{name} has shape {array.shape}, but x has shape {self.x.shape}")

    def result(self) -> ShapeDtype:
        return shape_dtype(self.x)

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self)


class _Function(Elementwise):
    dtype: Type

    def result(self) -> ShapeDtype:
        return ShapeDtype(tuple(self.x.shape), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        evaluate(planner, _value, [result], result.shape, self.x, name=self.name, dtype=result.dtype)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"x": on.apply(FunctionGrad(self.x, grads[0], self.name))}


class FunctionGrad(Elementwise, counts_as="exp"):
    grad: Floats
    operator: Text

    def supported_as(self) -> str:
        return self.operator

    def plan(self, planner: Planner, result: View) -> None:
        evaluate(planner, _gradient, [result], result.shape, self.x, self.grad, name=self.operator)


class Definition(Protocol):
    def __call__(self, x: Array, *, dtype: Any = None, out: Array | None = None) -> Operation: ...


def defined(name: str, meaning: str) -> Definition:
    rules = types.new_class(name.capitalize(), (_Function,), {"primitives": ["evaluate"]})

    def define(x: Array, *, dtype: Any = None, out: Array | None = None) -> Any:
        return rules(x, dtype)

    define.__name__ = define.__qualname__ = name
    define.__doc__ = f"Return {meaning}, exact and rounded once. `x` and the result are floats up to float32."
    define.__annotations__["return"] = rules
    return define
