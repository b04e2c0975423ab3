"""norm, var and std, and their gradients."""

import math
import operator
from collections.abc import Collection
from typing import Any, Literal, cast

from roundonce._core.arguments import Ints, as_axes, as_count, as_int
from roundonce._core.dtypes import BY_NAME, FLOAT64, DType
from roundonce._core.formulas import Value, where
from roundonce._core.plans import Moments, Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._core.views import View, memory_order
from roundonce._ops.base.axes import (
    after_batch,
    check_gradient,
    kept_axes,
    reduced_shape,
    term_count,
    with_kept_axes,
)
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import Widest, check_float_result, wider_type
from roundonce._ops.base.evaluating import evaluate, working_type
from roundonce._ops.base.kinds import Arrays, Axes, Flag, Floats, Integer, Text, Type, Weights
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


def _working_name(operation: Operation) -> str:
    return working_type(*[BY_NAME[type_name(each)] for each in operation.arrays()]).name


class _Moment(Operation):
    x: Floats
    axis: Axes
    keepdims: Flag
    ddof: Integer
    dtype: Type

    is_linear = False

    def check(self, dtype: str) -> None:
        check_float_result(self.name, dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype(reduced_shape(self.x.shape, self.axis, self.keepdims), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        kept, statistic = (
            kept_axes(self.x.shape, self.axis),
            cast(Literal["norm", "var", "std"], self.supported_as()),
        )
        if result.size:
            out, source = result.permute(kept) if self.keepdims else result, planner.apart_from_out(self.x)
            planner.backend.moments(Moments(out, (source.move_to_front(kept),), statistic, self.ddof))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        name = self.supported_as()
        root = None if name == "var" else on.apply(self.replace(dtype=_working_name(self)))
        return {"x": on.apply(MomentGrad(self.x, grads[0], root, self.axis, self.keepdims, self.ddof, name))}

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self, axis=after_batch(self.axis))


class Norm(_Moment, primitives=["moments", "evaluate"]):
    pass


class Var(_Moment, primitives=["moments", "evaluate"]):
    pass


class Std(_Moment, primitives=["moments", "evaluate"]):
    pass


class Spread(_Moment, counts_as="var"):
    """The frameworks' var or std. `ddof` may be negative, and if it leaves no terms, the divisor is 0."""

    operator: Text

    def supported_as(self) -> str:
        return self.operator

    def plan(self, planner: Planner, result: View) -> None:
        if term_count(self.x.shape, self.axis) > max(self.ddof, 0):
            super().plan(planner, result)
            return
        spread = planner.empty(result.shape, FLOAT64)  # in which a narrow float's cannot round to 0
        Std(self.x, self.axis, self.keepdims, 0, FLOAT64.name).plan(planner, spread)
        evaluate(planner, operator.truediv, [result], result.shape, spread, 0, working=FLOAT64)


class JointNorm(Operation, counts_as="norm"):
    x: Arrays
    dtype: Type

    is_linear = False

    def resolve_dtype(self, widest: Widest) -> str:
        return wider_type(dict(self.named_arrays()))

    def check(self, dtype: str) -> None:
        check_float_result("norm", dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype((), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        planner.backend.moments(Moments(result, tuple(map(planner.apart_from_out, self.x)), "norm"))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        root = on.apply(self.replace(dtype=_working_name(self)))
        return {
            name: on.apply(MomentGrad(x, grads[0], root, as_axes(None, len(x.shape)), False, 0, "norm"))
            for name, x in self.named_arrays()
            if name in wanted
        }


def norm(
    x: Array, axis: Ints | None = None, *, keepdims: bool = False, dtype: Any = None, out: Array | None = None
) -> JointNorm | Norm:
    """Return the Euclidean norm over `axis`, rounded once. A list of arrays has one joint norm.

    >>> ro.norm(np.float16([3000, 4000])).item()
    5000.0
    >>> ro.norm([np.float16([3000]), np.float16([[4000]])]).item()
    5000.0
    """
    if not isinstance(x, list | tuple):
        return Norm(x, as_axes(axis, x.ndim), bool(keepdims), 0, dtype)
    if axis is not None or keepdims:
        raise ValueError("x is a list of arrays, whose joint norm takes no axis and no keepdims")
    return JointNorm(tuple(x), dtype)


def var(
    x: Array,
    axis: Ints | None = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Var:
    """Return the variance over `axis`, rounded once. The divisor is the number of terms less `ddof`.

    >>> ro.var(ro.cast(np.ones(5000), "bfloat16")).item()
    0.0
    """
    return Var(x, as_axes(axis, x.ndim), bool(keepdims), as_count(as_int(ddof, "ddof"), "ddof"), dtype)


def std(
    x: Array,
    axis: Ints | None = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Std:
    """Return the square root of the exact variance, rounded once.

    >>> ro.std(np.float16([60000, -60000])).item()
    60000.0
    """
    return Std(x, as_axes(axis, x.ndim), bool(keepdims), as_count(as_int(ddof, "ddof"), "ddof"), dtype)


def _norm_gradient(x: Value, grad: Value, root: Value) -> Value:
    return where(root.equals(0), 0, grad * (x / root))


def _spread_gradient(x: Value, grad: Value, root: Value | None, mean: Value, freedom: Value) -> Value:
    if root is None:
        return (x - mean) * (2 * grad / freedom)
    return where(root.equals(0), 0, (x - mean) * (grad / (freedom * root)))


class MomentGrad(Operation, counts_as="norm"):
    x: Floats
    grad: Floats
    root: Weights  # the norm or the standard deviation, in the formula's type
    axis: Axes
    keepdims: Flag
    ddof: Integer
    operator: Text

    is_linear = False
    keeps_order = True

    def supported_as(self) -> str:
        return self.operator

    def check(self, dtype: str) -> None:
        for each in self.arrays()[1:]:
            check_gradient(each.shape, self.x.shape, self.axis, self.keepdims)

    def result(self) -> ShapeDtype:
        return shape_dtype(self.x)

    def plan(self, planner: Planner, result: View) -> None:
        x, working = self.x, working_type(self.x.dtype, (self.root or self.x).dtype)
        grad, root = (
            each and with_kept_axes(each, self.axis, self.keepdims) for each in (self.grad, self.root)
        )
        if self.operator == "norm":
            evaluate(planner, _norm_gradient, [result], x.shape, x, grad, root, working=working)
            return
        count, nearly_centred = (
            term_count(x.shape, self.axis),
            planner.empty(x.shape, working, memory_order(x.strides)),
        )
        evaluate(
            planner,
            operator.sub,
            [nearly_centred],
            x.shape,
            x,
            self._mean(planner, x, working),
            working=working,
        )
        others = (
            self._mean(planner, nearly_centred, working),
            count - self.ddof if count > self.ddof else math.nan,
        )
        evaluate(
            planner, _spread_gradient, [result], x.shape, nearly_centred, grad, root, *others, working=working
        )

    def _mean(self, planner: Planner, terms: View, dtype: DType) -> View:
        mean = planner.empty(reduced_shape(terms.shape, self.axis, False), dtype)
        kept = kept_axes(terms.shape, self.axis)
        planner.backend.reduce(Reduce(mean, terms.move_to_front(kept), term_count(terms.shape, self.axis)))
        return with_kept_axes(mean, self.axis, False)

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self, axis=after_batch(self.axis))
