"""segment_sum and segment_mean, and their gradients.

With weights, the sum and its two gradients are the three derivatives of one sum of products of a
segment's gradient, a row of data and a weight. So each one's gradients are the other two.
"""

from collections.abc import Callable, Collection
from typing import Any

from roundonce._core.arguments import Shape, as_count
from roundonce._core.dtypes import FLOAT64, INT64
from roundonce._core.plans import Gather, Index, Keys, Scatter
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._dispatch.settings import current_settings
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import Widest, check_array, check_float_result, check_summable, float_type_or
from roundonce._ops.base.kinds import Count, Data, Ids, Kind, Type, Weights
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.stacking import stacked_ids


def _keys(planner: Planner, ids: View, segments: int, last_only: bool = False) -> Keys:
    return planner.locate(ids.shape, Index("segment_ids", ids, segments), last_only=last_only)


def _joined(batch: Batch, operation: Operation, ids: Array, segments: int, **changes: int) -> Array:
    """Apply an operation to the examples' rows laid end to end, and their segments too."""
    data = {name: batch.end_to_end(vars(operation)[name]) for name in operation.data_names()}
    ids = stacked_ids(batch, ids, segments, "segment_ids").reshape((batch.size * ids.shape[0],))
    return batch.on.apply(operation.replace(segment_ids=ids, **data, **changes))


def _product_gradients(
    on: Framework, wanted: Collection[str], ids: Array, grad: Array, data: Array, weights: Array
) -> Gradients:
    rules: dict[str, Callable[[], Operation]] = {
        "grad": lambda: SegmentSum(data, ids, grad.shape[0], type_name(grad), weights),
        "data": lambda: SegmentSumGrad(grad, ids, type_name(data), weights),
        "weights": lambda: SegmentWeightsGrad(grad, ids, type_name(weights), data),
    }
    return {name: on.apply(rules[name]()) for name in wanted}


class _Combining(Operation):
    data: Data
    segment_ids: Ids
    num_segments: Count
    dtype: Type

    def check_per_row(self, array: Array, name: str) -> None:
        if array.shape != self.data.shape[:1] or not self.data.shape:
            raise ValueError(
                f"{name} has shape {array.shape}, but needs one entry per row of data {self.data.shape}"
            )

    def result(self) -> ShapeDtype:
        return ShapeDtype((self.num_segments, *self.data.shape[1:]), self.dtype)

    def vmap(self, batch: Batch) -> Array:
        count = self.num_segments
        return _joined(batch, self, self.segment_ids, count, num_segments=batch.size * count)


class SegmentSum(_Combining, primitives=["scatter"]):
    weights: Weights

    factors = ("data", "weights")

    def resolve_dtype(self, widest: Widest) -> str:
        default = widest.integer if self.weights is None else type_name(self.weights)
        # Python's floats may be wider than any of the framework's arrays.
        return float_type_or(widest.real if default == FLOAT64.name else default, self.data)

    def check(self, dtype: str) -> None:
        self.check_per_row(self.segment_ids, "segment_ids")
        if self.weights is not None:
            self.check_per_row(self.weights, "weights")
            check_float_result("a sum with weights", dtype)
        check_summable(self.data, "data", dtype)

    def plan(self, planner: Planner, result: View) -> None:
        keys = _keys(planner, self.segment_ids, self.num_segments)
        weights = self.weights and planner.apart_from_out(self.weights)
        planner.backend.scatter(
            Scatter(result, None, planner.apart_from_out(self.data), keys, "sum", weights)
        )

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return _product_gradients(on, wanted, self.segment_ids, grads[0], self.data, self.weights)


def segment_sum(
    data: Array,
    segment_ids: Any,
    num_segments: int,
    *,
    weights: Any = None,
    dtype: Any = None,
    out: Array | None = None,
) -> SegmentSum:
    """Sum the rows of `data` by segment, each times its weight if given. Ids need not be sorted.

    >>> ro.segment_sum(np.array([1.0, 2.0, 3.0]), [2, 0, 2], 3, weights=[1.0, 0.5, 2.0]).tolist()
    [1.0, 0.0, 7.0]
    """
    return SegmentSum(data, segment_ids, as_count(num_segments, "num_segments"), dtype, weights)


class SegmentMean(_Combining, primitives=["scatter"]):
    def resolve_dtype(self, widest: Widest) -> str:
        return float_type_or(widest.real, self.data)

    def check(self, dtype: str) -> None:
        self.check_per_row(self.segment_ids, "segment_ids")
        check_float_result("a mean", dtype)

    def plan(self, planner: Planner, result: View) -> None:
        keys = _keys(planner, self.segment_ids, self.num_segments)
        planner.backend.scatter(Scatter(result, None, planner.apart_from_out(self.data), keys, "mean"))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"data": on.apply(SegmentMeanGrad(grads[0], self.segment_ids, type_name(self.data)))}


def segment_mean(
    data: Array, segment_ids: Any, num_segments: int, *, dtype: Any = None, out: Array | None = None
) -> SegmentMean:
    """Average the rows of `data` by segment. An empty segment's mean is 0.

    >>> ro.segment_mean(np.array([1.0, 2.0, 4.0]), [2, 0, 2], 3).tolist()
    [2.0, 0.0, 2.5]
    """
    return SegmentMean(data, segment_ids, as_count(num_segments, "num_segments"), dtype)


def _gathered(planner: Planner, table: View, keys: Keys) -> View:
    rows = planner.empty((*keys.rows.shape, *table.shape[1:]), table.dtype)
    planner.backend.gather(Gather(rows, table, keys))
    return rows


class _Distributing(Operation):
    """Profiles count the segment sums as index_put, and so their gradients as its."""

    grad: Data
    segment_ids: Ids
    dtype: Type

    def keys(self, planner: Planner, last_only: bool = False) -> Keys:
        return _keys(planner, self.segment_ids, self.grad.shape[0], last_only)

    def own_rows(self, planner: Planner, keys: Keys, shape: Shape) -> Keys:
        """Return keys that send each element of `shape` to its own row, unless that row is in no segment."""
        indices = [Index("rows", planner.positions(shape, 0), shape[0])]
        if not current_settings().check_indices:  # such a row's gradient is 0 even beside a NaN
            found = planner.empty(shape[:1], INT64)
            planner.backend.gather(Gather(found, planner.constant(1, self.grad.shape[:1]), keys))
            flags = planner.frontend.view(found.owner - 1, "flags")
            indices.append(Index("flags", flags.restride(shape, flags.strides + (0,) * (len(shape) - 1)), 1))
        return planner.locate(shape, *indices)

    def check_factor(self, array: Array, name: str, shape: Shape, dtype: str) -> None:
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, but grad and segment_ids need {shape}")
        check_float_result("a sum with weights", dtype)

    def check(self, dtype: str) -> None:
        if len(self.segment_ids.shape) != 1 or not self.grad.shape:
            raise ValueError(
                f"segment_ids of shape {self.segment_ids.shape} cannot name rows of grad {self.grad.shape}"
            )

    def result(self) -> ShapeDtype:
        return ShapeDtype((*self.segment_ids.shape, *self.grad.shape[1:]), self.dtype)

    def vmap(self, batch: Batch) -> Array:
        return _joined(batch, self, self.segment_ids, self.grad.shape[0])


class SegmentSumGrad(_Distributing, counts_as="index_put_grad"):
    weights: Weights

    factors = ("grad", "weights")

    def check(self, dtype: str) -> None:
        super().check(dtype)
        if self.weights is not None:
            self.check_factor(self.weights, "weights", self.segment_ids.shape, dtype)

    def plan(self, planner: Planner, result: View) -> None:
        keys = self.keys(planner)
        if self.weights is None:
            planner.backend.gather(Gather(result, self.grad, keys))
            return
        # A weighted sum of one term is a product, rounded once.
        rows, own_rows = (
            _gathered(planner, self.grad, keys),
            self.own_rows(planner, keys, self.segment_ids.shape),
        )
        planner.backend.scatter(Scatter(result, None, rows, own_rows, "sum", self.weights))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return _product_gradients(on, wanted, self.segment_ids, self.grad, grads[0], self.weights)


class SegmentWeightsGrad(_Distributing, counts_as="index_put_grad"):
    """Each row's dot product with its segment's gradient."""

    data: Data

    factors = ("grad", "data")

    def check(self, dtype: str) -> None:
        super().check(dtype)
        check_array(self.grad, "grad", Kind.FLOATS)
        self.check_factor(self.data, "data", super().result().shape, dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype(tuple(self.segment_ids.shape), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        keys = self.keys(planner)
        rows, own_rows = _gathered(planner, self.grad, keys), self.own_rows(planner, keys, self.data.shape)
        planner.backend.scatter(Scatter(result, None, self.data, own_rows, "sum", rows))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return _product_gradients(on, wanted, self.segment_ids, self.grad, self.data, grads[0])


class SegmentMeanGrad(_Distributing, counts_as="index_put_grad"):
    def check(self, dtype: str) -> None:
        super().check(dtype)
        check_float_result("a mean", dtype)

    def plan(self, planner: Planner, result: View) -> None:
        shares, keys = planner.empty(self.grad.shape, result.dtype), self.keys(planner)
        # The mean of a segment that holds its gradient once, and else zeros, is the quotient rounded once.
        once = _gathered(planner, self.grad, self.keys(planner, last_only=True))
        planner.backend.scatter(Scatter(shares, None, once, keys, "mean"))
        del once
        planner.backend.gather(Gather(result, shares, keys))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        segments, dtype = self.grad.shape[0], type_name(self.grad)
        return {"grad": on.apply(SegmentMean(grads[0], self.segment_ids, segments, dtype))}
