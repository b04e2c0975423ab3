"""sum and mean with `where`, and their gradients."""

from collections.abc import Collection

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import INT64, INT_OF_SIZE
from roundonce._core.formulas import Value, where
from roundonce._core.plans import Convert, Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View, memory_order
from roundonce._ops.base.axes import (
    after_batch,
    check_gradient,
    kept_axes,
    reduced_shape,
    term_count,
    with_kept_axes,
)
from roundonce._ops.base.batching import Batch, at_rank
from roundonce._ops.base.checks import (
    Widest,
    check_broadcasts,
    check_float_result,
    check_summable,
    float_type_or,
)
from roundonce._ops.base.evaluating import evaluate
from roundonce._ops.base.kinds import Axes, Data, Extents, Flag, Mask, Text, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


def _kept_bits(bits: Value, mask: Value) -> Value:
    return where(mask.equals(0), 0, bits)


def _at_least_one(count: Value) -> Value:
    return where(count.equals(0), 1, count)


def _select(planner: Planner, out: View, values: View, mask: View) -> None:
    bits = INT_OF_SIZE[out.dtype.size]
    evaluate(
        planner,
        _kept_bits,
        [out._replace(dtype=bits)],
        out.shape,
        values._replace(dtype=bits),
        mask,
        working=bits,
    )


def _counts(planner: Planner, mask: View, shape: Shape, axes: Shape, avoids_zero: bool) -> View:
    counts = planner.empty(reduced_shape(shape, axes, False), INT64)
    planner.backend.reduce(Reduce(counts, mask.broadcast_to(shape).move_to_front(kept_axes(shape, axes))))
    if not avoids_zero:
        return counts
    divisors = planner.empty(counts.shape, INT64)
    evaluate(planner, _at_least_one, [divisors], counts.shape, counts, working=INT64)
    return divisors


class MaskedReduction(Operation, counts_as="sum"):
    x: Data
    axis: Axes
    keepdims: Flag
    dtype: Type
    where: Mask
    operator: Text  # "sum" or "mean"
    is_derivative: Flag  # if so, a mean of no terms is 0

    def supported_as(self) -> str:
        return self.operator

    def resolve_dtype(self, widest: Widest) -> str:
        return float_type_or(widest.real if self.operator == "mean" else widest.integer, self.x)

    def check(self, dtype: str) -> None:
        check_broadcasts(self.where, "where", self.x.shape, "that of x")
        if self.operator == "mean":
            check_float_result("a mean", dtype)
        check_summable(self.x, "x", dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype(reduced_shape(self.x.shape, self.axis, self.keepdims), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        shape, kept = self.x.shape, kept_axes(self.x.shape, self.axis)
        terms = planner.empty(shape, self.x.dtype, memory_order(self.x.strides))
        _select(planner, terms, self.x, self.where)
        plan = Reduce(result.permute(kept) if self.keepdims else result, terms.move_to_front(kept))
        if self.operator == "mean" and (terms.size or not self.is_derivative):
            divisors = _counts(planner, self.where, shape, self.axis, avoids_zero=self.is_derivative)
            plan = plan._replace(divisor=term_count(shape, self.axis), divisors=divisors)
        planner.backend.reduce(plan)

    def linear(self) -> Operation:
        return self.replace(is_derivative=True)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        how = tuple(self.x.shape), self.axis, self.keepdims, type_name(self.x), self.where, self.operator
        return {"x": on.apply(MaskedSpreading(grads[0], *how))}

    def vmap(self, batch: Batch) -> Array:
        mask = batch.each(self.where, at_rank(self.where.shape, len(self.x.shape)))
        return batch.on.apply(self.replace(x=batch.each(self.x), where=mask, axis=after_batch(self.axis)))


class MaskedSpreading(Operation, counts_as="sum_grad"):
    grad: Data
    shape: Extents
    axis: Axes
    keepdims: Flag
    dtype: Type
    where: Mask
    operator: Text

    def supported_as(self) -> str:
        return f"{self.operator}_grad"

    def check(self, dtype: str) -> None:
        check_gradient(self.grad.shape, self.shape, self.axis, self.keepdims)
        check_broadcasts(self.where, "where", self.shape, "shape")
        check_float_result("a gradient", dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype(self.shape, self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        if result.size == 0:
            return
        grad = self.grad.permute(kept_axes(self.shape, self.axis)) if self.keepdims else self.grad
        shares = planner.empty(grad.shape, result.dtype)
        if self.operator == "mean":
            counts = _counts(planner, self.where, self.shape, self.axis, avoids_zero=True)
            planner.backend.reduce(Reduce(shares, grad, term_count(self.shape, self.axis), divisors=counts))
        else:
            planner.backend.convert(Convert(shares, grad))
        _select(planner, result, with_kept_axes(shares, self.axis, False), self.where)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        how = self.axis, self.keepdims, type_name(self.grad), self.where, self.operator
        return {"grad": on.apply(MaskedReduction(grads[0], *how, True))}

    def vmap(self, batch: Batch) -> Array:
        mask = batch.each(self.where, at_rank(self.where.shape, len(self.shape)))
        how = {"shape": (batch.size, *self.shape), "axis": after_batch(self.axis)}
        return batch.on.apply(self.replace(grad=batch.each(self.grad), where=mask, **how))
