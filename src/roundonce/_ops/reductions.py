"""sum and mean, and their gradients."""

from collections.abc import Collection
from typing import Any

from roundonce._core.arguments import Ints, Shape, as_axes, as_shape
from roundonce._core.plans import Convert, Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.axes import after_batch, check_gradient, kept_axes, reduced_shape, term_count
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import Widest, check_float_result, check_summable, float_type_or
from roundonce._ops.base.kinds import Axes, Data, Extents, Flag, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.masked import MaskedReduction


class _Reduction(Operation):
    x: Data
    axis: Axes
    keepdims: Flag
    dtype: Type

    def result(self) -> ShapeDtype:
        return ShapeDtype(reduced_shape(self.x.shape, self.axis, self.keepdims), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        kept = kept_axes(self.x.shape, self.axis)
        divisor = term_count(self.x.shape, self.axis) if isinstance(self, Mean) else 1
        source = planner.apart_from_out(self.x).move_to_front(kept)
        planner.backend.reduce(Reduce(result.permute(kept) if self.keepdims else result, source, divisor))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        spread = MeanGrad if isinstance(self, Mean) else SumGrad
        shape, dtype = tuple(self.x.shape), type_name(self.x)
        return {"x": on.apply(spread(grads[0], shape, self.axis, self.keepdims, dtype))}

    def vmap(self, batch: Batch) -> Array:
        return batch.on.apply(self.replace(x=batch.each(self.x), axis=after_batch(self.axis)))


class _Spreading(Operation):
    grad: Data
    shape: Extents
    axis: Axes
    keepdims: Flag
    dtype: Type

    def check(self, dtype: str) -> None:
        check_gradient(self.grad.shape, self.shape, self.axis, self.keepdims)

    def result(self) -> ShapeDtype:
        return ShapeDtype(self.shape, self.dtype)

    def spread(self, planner: Planner, values: View, result: View) -> None:
        kept = kept_axes(self.shape, self.axis)
        target = result.move_to_front(kept_axes(self.shape, kept))
        source = values.permute(kept) if self.keepdims else values
        planner.backend.convert(Convert(target, source.broadcast_to(target.shape)))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        # With nothing to spread over, the result does not depend on `grad`, but an empty mean is NaN.
        is_mean = isinstance(self, MeanGrad) and all(self.shape[axis] != 0 for axis in self.axis)
        reduction = Mean if is_mean else Sum
        return {"grad": on.apply(reduction(grads[0], self.axis, self.keepdims, type_name(self.grad)))}

    def vmap(self, batch: Batch) -> Array:
        grad, shape = batch.each(self.grad), (batch.size, *self.shape)
        return batch.on.apply(self.replace(grad=grad, shape=shape, axis=after_batch(self.axis)))


class Sum(_Reduction, primitives=["reduce"]):
    def resolve_dtype(self, widest: Widest) -> str:
        return float_type_or(widest.integer, self.x)

    def check(self, dtype: str) -> None:
        check_summable(self.x, "x", dtype)


def sum(
    x: Array,
    axis: Ints | None = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    where: Any = None,
    out: Array | None = None,
) -> Sum | MaskedReduction:
    """Return the exact sum over `axis`, rounded once to `dtype`. `where` is a mask of the terms that count.

    >>> ro.sum(ro.cast(np.array([256, 1, 2**-100]), "bfloat16")).item()
    258.0
    """
    fields = x, as_axes(axis, x.ndim), bool(keepdims), dtype
    return Sum(*fields) if where is None else MaskedReduction(*fields, where, "sum", False)


class SumGrad(_Spreading, primitives=["convert"]):
    def plan(self, planner: Planner, result: View) -> None:
        self.spread(planner, planner.apart_from_out(self.grad), result)


def sum_grad(
    grad: Array,
    shape: Ints,
    axis: Ints | None = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> SumGrad:
    """Return the gradient of `sum` for an input of `shape`.

    >>> ro.sum_grad(np.array([1.0, 2.0]), (2, 3), axis=1).tolist()
    [[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]]
    """
    extents = as_shape(shape, "shape")
    return SumGrad(grad, extents, as_axes(axis, len(extents)), bool(keepdims), dtype)


def stretched(on: Framework, array: Array, shape: Shape) -> Array:
    """Repeat an array along a new first axis, so that its gradient is an exact sum."""
    return on.apply(SumGrad(array, shape, (0,), False, type_name(array)))


class Mean(_Reduction, primitives=["reduce"]):
    def resolve_dtype(self, widest: Widest) -> str:
        return float_type_or(widest.real, self.x)

    def check(self, dtype: str) -> None:
        check_float_result("a mean", dtype)


def mean(
    x: Array,
    axis: Ints | None = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    where: Any = None,
    out: Array | None = None,
) -> Mean | MaskedReduction:
    """Return the exact mean over `axis`, rounded once to `dtype`. `where` is a mask of the terms that count.

    >>> ro.mean(np.full((2, 5000), 60000, np.float16), axis=1).tolist()
    [60000.0, 60000.0]
    """
    fields = x, as_axes(axis, x.ndim), bool(keepdims), dtype
    return Mean(*fields) if where is None else MaskedReduction(*fields, where, "mean", False)


class MeanGrad(_Spreading, primitives=["reduce", "convert"]):
    def resolve_dtype(self, widest: Widest) -> str:
        return float_type_or(widest.real, self.grad)

    def check(self, dtype: str) -> None:
        super().check(dtype)
        check_float_result("a mean", dtype)

    def plan(self, planner: Planner, result: View) -> None:
        if result.size:
            shares = planner.empty(self.grad.shape, result.dtype)
            planner.backend.reduce(Reduce(shares, self.grad, term_count(self.shape, self.axis)))
            self.spread(planner, shares, result)


def mean_grad(
    grad: Array,
    shape: Ints,
    axis: Ints | None = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> MeanGrad:
    """Return the gradient of `mean` for an input of `shape`, each quotient rounded once.

    >>> ro.mean_grad(np.array(1.0), (4,)).tolist()
    [0.25, 0.25, 0.25, 0.25]
    """
    extents = as_shape(shape, "shape")
    return MeanGrad(grad, extents, as_axes(axis, len(extents)), bool(keepdims), dtype)
