"""layer_norm and rms_norm, and their gradients."""

from collections.abc import Collection
from typing import Any

from roundonce._core import capture
from roundonce._core.arguments import as_number
from roundonce._core.dtypes import FLOAT32
from roundonce._core.formulas import Value, row_mean, rsqrt
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch, Batched
from roundonce._ops.base.evaluating import evaluate, sum_into
from roundonce._ops.base.gradients import Backward
from roundonce._ops.base.kinds import Floats, Names, Number, Text, Weights
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


def _normalised(x: Value, eps: Value, is_centred: bool) -> tuple[Value, Value]:
    spread = x
    for _ in range(2 * is_centred):  # the second time removes the first mean's rounding
        spread -= row_mean(spread)
    scale = rsqrt(row_mean(spread * spread) + eps)
    return spread * scale, scale


def _value(x: Value, weight: Value | None, bias: Value | None, eps: Value, is_centred: bool) -> Value:
    y, _ = _normalised(x, eps, is_centred)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _gradient(
    x: Value, weight: Value | None, grad: Value, eps: Value, is_centred: bool
) -> tuple[Value, Value]:
    unit, scale = _normalised(x, eps, is_centred)
    grad = grad if weight is None else grad * weight
    centred = grad - row_mean(grad) if is_centred else grad
    return (centred - unit * row_mean(grad * unit)) * scale, unit


class _Norm(Operation):
    x: Floats
    weight: Weights
    bias: Weights
    eps: Number

    is_linear = False
    is_narrow = True

    def check(self, dtype: str) -> None:
        if not self.x.shape:
            raise ValueError("x must have at least 1 dimension, but has shape ()")
        for name, array in self.named_arrays()[1:]:
            if array.shape != self.x.shape[-1:]:
                raise ValueError(
                    f"{name} has shape {array.shape}, but the rows of x need {self.x.shape[-1:]}"
                )

    def result(self) -> ShapeDtype:
        return shape_dtype(self.x)

    def plan(self, planner: Planner, result: View) -> None:
        evaluate(
            planner,
            _value,
            [result],
            result.shape,
            *vars(self).values(),
            is_centred=self.name == "layer_norm",
        )

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return NormGrad(self.x, self.weight, self.bias, self.eps, grads[0], self.name, tuple(wanted)).by_name(
            on
        )

    def vmap(self, batch: Batch) -> Array:
        if isinstance(self.weight, Batched) or isinstance(self.bias, Batched):
            return batch.one_by_one(self)
        return batch.on.apply(self.replace(x=batch.each(self.x)))


class LayerNorm(_Norm, primitives=["evaluate"]):
    pass


def layer_norm(x: Array, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> LayerNorm:
    """Give the last axis mean 0 and variance 1, and then multiply by `weight` and add `bias`.

    >>> ro.nn.layer_norm(np.float16([2000, 2002])).tolist()
    [-1.0, 1.0]
    """
    return LayerNorm(x, weight, bias, as_number(eps, "eps"))


class RmsNorm(_Norm, primitives=["evaluate"]):
    pass


def rms_norm(x: Array, weight: Any = None, *, eps: float = 1e-6) -> RmsNorm:
    """Divide by the root of the mean square over the last axis, and then multiply by `weight`.

    >>> ro.nn.rms_norm(np.float16([-3000, 3000])).tolist()
    [-1.0, 1.0]
    """
    return RmsNorm(x, weight, None, as_number(eps, "eps"))


class NormGrad(Backward, counts_as="layer_norm"):
    x: Floats
    weight: Weights
    bias: Weights
    eps: Number
    grad: Floats
    operator: Text
    wrt: Names

    result_count = 3

    def supported_as(self) -> str:
        return self.operator

    def forward(self) -> Operation:
        return _Norm(self.x, self.weight, self.bias, self.eps)

    def fill(self, planner: Planner, *gradients: View | None) -> None:
        x_grad, weight_grad, bias_grad = gradients
        capture.unread(self.bias)
        unit, arguments = (
            weight_grad and planner.empty(self.x.shape, FLOAT32),
            (self.x, self.weight, self.grad, self.eps),
        )
        evaluate(
            planner,
            _gradient,
            [x_grad, unit],
            self.x.shape,
            *arguments,
            is_centred=self.operator == "layer_norm",
        )
        sum_into(planner, weight_grad, unit, self.grad)
        sum_into(planner, bias_grad, self.grad)
