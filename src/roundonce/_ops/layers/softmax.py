"""softmax, log_softmax and logsumexp, and their gradients."""

import math
from collections.abc import Callable, Collection

from roundonce._core.arguments import as_axis
from roundonce._core.formulas import Body, Value, exp, log, row_max, row_sum, where
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.axes import as_rows, check_gradient, kept_axes, reduced_shape
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.evaluating import PerRow, evaluate
from roundonce._ops.base.kinds import Axis, Flag, Floats, Text
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.layers.derivatives import Layer, LayerGrad
from roundonce._ops.layers.rowwise import ROW_FORMULAS, RowFormula, Rowwise, rowwise


def unless_masked(x: Value, value: Value) -> Value:
    return where(x.equals(-math.inf), 0, value)


def probabilities(x: Value) -> Value:
    weights = exp(x - row_max(x))
    return weights / row_sum(weights)


def log_probabilities(x: Value) -> Value:
    shifted = x - row_max(x)
    return shifted - log(row_sum(exp(shifted)))


def _log_of_total(x: Value) -> Value:
    shift = where(abs(row_max(x)) < math.inf, row_max(x), 0)
    return shift + log(row_sum(exp(x - shift)))


_GRADIENTS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "softmax": lambda x, grad, p: p * (grad - row_sum(unless_masked(x, grad * p))),
    "log_softmax": lambda x, grad, p: grad - p * row_sum(unless_masked(x, grad)),
    "logsumexp": lambda x, grad, p: grad * p,
}


def _gradient(x: Value, grad: Value, layer: str) -> Value:
    return unless_masked(x, _GRADIENTS[layer](x, grad, probabilities(x)))


def _as_rows(layer: str, value: Body) -> RowFormula:
    return RowFormula(value, lambda grad, x: {"x": _gradient(x, grad, layer)}, layer, layer == "logsumexp")


_VALUES: dict[str, Body] = {
    "softmax": probabilities,
    "log_softmax": log_probabilities,
    "logsumexp": _log_of_total,
}
ROW_FORMULAS.update({layer: _as_rows(layer, value) for layer, value in _VALUES.items()})


class _AlongAxis(Operation):
    x: Floats
    axis: Axis

    is_linear = False
    is_narrow = True

    def result(self) -> ShapeDtype:
        return shape_dtype(self.x)

    def without_axis(self, reduced: View) -> View:
        is_kept = reduced.ndim == self.x.ndim
        return reduced.permute(kept_axes(reduced.shape, (self.axis,))) if is_kept else reduced

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self, axis=self.axis + 1)


class _Normalising(_AlongAxis, Layer):
    def rows(self, on: Framework) -> Rowwise:
        return rowwise(self.name, [self.axis], {"x": self.x})

    def plan(self, planner: Planner, result: View) -> None:
        x = as_rows(self.x, self.axis)
        evaluate(planner, _VALUES[self.name], [as_rows(result, self.axis)], x.shape, x)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"x": on.apply(SoftmaxGrad(self.x, self.axis, grads[0], self.name))}


class Softmax(_Normalising, primitives=["evaluate"]):
    pass


def softmax(x: Array, axis: int = -1) -> Softmax:
    """Return `exp(x)` over its sum along `axis`. `-inf` masks a position.

    >>> ro.nn.softmax(np.float16([60000, 60000, -np.inf])).tolist()
    [0.5, 0.5, 0.0]
    """
    return Softmax(x, as_axis(axis, x.ndim))


class LogSoftmax(_Normalising, primitives=["evaluate"]):
    pass


def log_softmax(x: Array, axis: int = -1) -> LogSoftmax:
    """Return the logarithm of `softmax`, also where that underflows.

    >>> ro.nn.log_softmax(np.float16([0, -1000])).tolist()
    [0.0, -1000.0]
    """
    return LogSoftmax(x, as_axis(axis, x.ndim))


class Logsumexp(_Normalising, primitives=["evaluate"]):
    keepdims: Flag

    def result(self) -> ShapeDtype:
        return ShapeDtype(reduced_shape(self.x.shape, (self.axis,), self.keepdims), type_name(self.x))

    def plan(self, planner: Planner, result: View) -> None:
        x = as_rows(self.x, self.axis)
        evaluate(planner, _log_of_total, [self.without_axis(result)], x.shape, x)


def logsumexp(x: Array, axis: int = -1, *, keepdims: bool = False) -> Logsumexp:
    """Return the logarithm of the sum of `exp(x)` along `axis`, without overflow.

    >>> ro.nn.logsumexp(np.float16([1000, 1000])).item()
    1000.5
    """
    return Logsumexp(x, as_axis(axis, x.ndim), bool(keepdims))


class SoftmaxGrad(_AlongAxis, LayerGrad, counts_as="softmax"):
    grad: Floats
    operator: Text

    def forward(self) -> Layer:
        if self.operator == "logsumexp":
            return Logsumexp(self.x, self.axis, False)
        return (Softmax if self.operator == "softmax" else LogSoftmax)(self.x, self.axis)

    def supported_as(self) -> str:
        return self.operator

    def check(self, dtype: str) -> None:
        axes = (self.axis,) if self.operator == "logsumexp" else ()
        check_gradient(self.grad.shape, self.x.shape, axes, len(self.grad.shape) == len(self.x.shape))

    def plan(self, planner: Planner, result: View) -> None:
        x, is_reduced = as_rows(self.x, self.axis), self.operator == "logsumexp"
        grad = PerRow(self.without_axis(self.grad)) if is_reduced else as_rows(self.grad, self.axis)
        evaluate(planner, _gradient, [as_rows(result, self.axis)], x.shape, x, grad, layer=self.operator)
