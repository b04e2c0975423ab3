"""Labels, which name a class for each row, and the negative log-likelihood of them."""

import operator
from collections.abc import Collection, Mapping

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import FLOAT64, INT64, DType
from roundonce._core.formulas import Value, column, where
from roundonce._core.plans import Gather, Index, Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype
from roundonce._core.views import View
from roundonce._ops.base.axes import as_rows, check_gradient, reduced_shape
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import check_float_result
from roundonce._ops.base.evaluating import PerRow, evaluate, working_type
from roundonce._ops.base.kinds import Axis, Extents, Floats, Ids, Integer, Text, Type, Weights
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


def _sorted_out(label: Value, ignored: Value, classes: Value) -> tuple[Value, ...]:
    """Return the label to check, the label or -1 if it does not count, and whether it does."""
    counts = ~label.equals(ignored) & (label > -1) & (label < classes)
    return where(label.equals(ignored), 0, label), where(counts, label, -1), where(counts, label.like(1), 0)


def read_labels(planner: Planner, given: View, ignored: int, classes: int) -> tuple[View, View]:
    """Return the labels, with -1 for those that do not count, and a 1 for each that does."""
    shape = given.shape
    checked, labels, counts = outs = [planner.empty(shape, INT64) for _ in range(3)]
    constants = planner.constant(ignored, shape), planner.constant(classes, shape)
    evaluate(planner, _sorted_out, outs, shape, given, *constants, working=INT64)
    may_be_ignored = ignored >= 0 or given.dtype.kind != "uint"
    planner.locate(shape, Index("labels", checked if may_be_ignored else given, classes))
    return labels, counts


def total_of(planner: Planner, terms: View, dtype: DType) -> View:
    total = planner.empty((), dtype)
    planner.backend.reduce(Reduce(total, terms))
    return total


def _at_least_zero(label: Value) -> Value:
    return where(label < 0, 0, label)


def _kept(x: Value, counts: Value, factor: Value | None, is_negated: bool) -> Value:
    x = -x if is_negated else x
    return where(counts.equals(0), 0, x if factor is None else x * factor)


def _share(grad: Value, total: Value | None, weight: Value | None) -> Value:
    share = -grad if total is None else -grad / total
    return share if weight is None else share * weight


def _at_label(share: Value, label: Value) -> Value:
    return where(column(label).equals(label), share, 0)


class _Labels:
    """What a plan reads by one call's labels."""

    def __init__(self, planner: Planner, call: "_Labelled", working: DType) -> None:
        self._planner, self._shape, self._working = planner, call.labels.shape, working
        classes = call.scores_shape()[call.axis]
        self.labels, self.counts = read_labels(planner, call.labels, call.ignore_index, classes)
        places = planner.empty(self._shape, INT64)
        evaluate(planner, _at_least_zero, [places], self._shape, self.labels, working=INT64)
        self._index = Index("labels", places, classes)
        self.weights = call.weight and self.picked(call.weight, planner.empty(self._shape, working))

    def picked(self, rows: View, out: View, factor: View | None = None, is_negated: bool = False) -> View:
        """Take each label's element of its row, or of the one row, and 0 if the label does not count."""
        planner, shape = self._planner, self._shape
        indices = [Index("rows", planner.positions(shape, i), n) for i, n in enumerate(rows.shape[:-1])]
        found = planner.empty(shape, rows.dtype)
        planner.backend.gather(Gather(found, rows, planner.locate(shape, *indices, self._index)))
        arguments = found, self.counts, factor
        evaluate(planner, _kept, [out], shape, *arguments, working=self._working, is_negated=is_negated)
        return out


class _Labelled(Operation):
    """The classes lie along `axis` of the scores. `weight` has a constant for each."""

    x: Floats
    labels: Ids
    weight: Weights
    axis: Axis
    ignore_index: Integer
    dtype: Type

    is_linear = False

    def scores_shape(self) -> Shape:
        return tuple(self.x.shape)

    def check(self, dtype: str) -> None:
        check_float_result("a loss", dtype)
        shape = self.scores_shape()
        if not 0 <= self.axis < len(shape) or not shape[self.axis]:
            raise ValueError(f"the scores have shape {shape}, and so no classes along axis {self.axis}")
        if self.labels.shape != reduced_shape(shape, (self.axis,), False):
            raise ValueError(f"labels has shape {self.labels.shape}, but the scores have shape {shape}")
        if self.weight is not None and self.weight.shape != (shape[self.axis],):
            raise ValueError(
                f"weight has shape {self.weight.shape}, but there are {shape[self.axis]} classes"
            )

    def read(self, planner: Planner) -> tuple[_Labels, DType]:
        working = working_type(self.x.dtype, (self.weight or self.x).dtype)
        return _Labels(planner, self, working), working

    def transposed(self, on: Framework, grad: Array) -> Array:
        return on.zeros(shape_dtype(self.x))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {
            name: self.transposed(on, grads[0]) if name == "x" else on.zeros(shape_dtype(self.weight))
            for name in wanted
        }

    def jvp(self, on: Framework, tangents: Mapping[str, Array]) -> Array:
        is_constant = "x" not in tangents or isinstance(self, TotalWeight)
        return on.zeros(self.result()) if is_constant else on.apply(self.replace(x=tangents["x"]))


class TotalWeight(_Labelled, counts_as="sum"):
    """The exact sum of the weights of the labels that count, or their number.

    Of `x` it reads only the length of the last axis, which holds the classes.
    """

    def scores_shape(self) -> Shape:
        return *self.labels.shape, *self.x.shape[-1:]

    def result(self) -> ShapeDtype:
        return ShapeDtype((), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        labels, _ = self.read(planner)
        planner.backend.reduce(Reduce(result, labels.weights or labels.counts))


class NllLoss(_Labelled, counts_as="sum"):
    """Minus the score of each label, times its weight. A sum is exact, and so is a mean without weights."""

    reduction: Text

    def result(self) -> ShapeDtype:
        return ShapeDtype(tuple(self.labels.shape) if self.reduction == "none" else (), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        (labels, working), rows = self.read(planner), as_rows(self.x, self.axis)
        if self.reduction == "none":
            labels.picked(rows, result, labels.weights, is_negated=True)
            return
        terms = labels.picked(rows, planner.empty(self.labels.shape, working), is_negated=True)
        if self.reduction == "sum":
            planner.backend.reduce(Reduce(result, terms, factor=labels.weights))
        elif labels.weights is None:
            count = total_of(planner, labels.counts, INT64)
            planner.backend.reduce(Reduce(result, terms, terms.size, divisors=count))
        else:
            dot, total = planner.empty((), FLOAT64), total_of(planner, labels.weights, FLOAT64)
            planner.backend.reduce(Reduce(dot, terms, factor=labels.weights))
            evaluate(planner, operator.truediv, [result], (), dot, total, working=FLOAT64)

    def transposed(self, on: Framework, grad: Array) -> Array:
        like = shape_dtype(self.x)
        how = self.axis, self.ignore_index, like.dtype, self.reduction, like.shape
        return on.apply(NllLossGrad(grad, self.labels, self.weight, *how))

    def vmap(self, batch: Batch) -> Array:
        is_by_rows = self.reduction == "none" and self.weight is None
        return batch.together(self, axis=self.axis + 1) if is_by_rows else batch.one_by_one(self)


class NllLossGrad(_Labelled, counts_as="sum"):
    """Here `x` is the loss's gradient."""

    reduction: Text
    shape: Extents

    def scores_shape(self) -> Shape:
        return self.shape

    def check(self, dtype: str) -> None:
        super().check(dtype)
        check_gradient(self.x.shape, self.labels.shape if self.reduction == "none" else (), (), False)

    def result(self) -> ShapeDtype:
        return ShapeDtype(self.shape, self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        (labels, working), rows = self.read(planner), as_rows(result, self.axis)
        shares, is_mean = planner.empty(self.labels.shape, working), self.reduction == "mean"
        total = total_of(planner, labels.weights or labels.counts, working) if is_mean else None
        evaluate(planner, _share, [shares], shares.shape, self.x, total, labels.weights, working=working)
        arguments = shares.insert(shares.ndim), PerRow(labels.labels, INT64)
        evaluate(planner, _at_label, [rows], rows.shape, *arguments, working=working)

    def transposed(self, on: Framework, grad: Array) -> Array:
        how = self.axis, self.ignore_index, shape_dtype(self.x).dtype, self.reduction
        return on.apply(NllLoss(grad, self.labels, self.weight, *how))
