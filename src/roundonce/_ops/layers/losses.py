"""cross_entropy, and its gradient; also with weights for the classes, or with probabilities as targets."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from roundonce._core.arguments import Shape, as_choice, as_int64, as_number
from roundonce._core.dtypes import FLOAT32, INT64
from roundonce._core.formulas import Value, column, exp, log, row_max, row_mean, row_sum, where
from roundonce._core.plans import Convert, Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, is_float, shape_dtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.axes import check_gradient
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.evaluating import PerRow, evaluate
from roundonce._ops.base.kinds import Floats, Ids, Integer, Number, Text
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.layers.derivatives import Layer, LayerGrad
from roundonce._ops.layers.labels import TotalWeight, read_labels, total_of
from roundonce._ops.layers.rowwise import ROW_FORMULAS, RowFormula, Rowwise, rowwise
from roundonce._ops.layers.softmax import log_probabilities, probabilities, unless_masked
from roundonce._ops.pointwise import pointwise
from roundonce._ops.reductions import Mean, Sum, SumGrad


def _open_classes(x: Value) -> Value:
    return row_sum(unless_masked(x, x.like(1)))


def _loss(x: Value, label: Value, smoothing: Value | None) -> Value:
    shifted = x - row_max(x)
    log_total = log(row_sum(exp(shifted)))
    loss = log_total - row_max(where(column(x).equals(label), shifted, -math.inf))
    if smoothing is not None:
        loss = (1 - smoothing) * loss + smoothing * (
            log_total - row_sum(unless_masked(x, shifted)) / _open_classes(x)
        )
    return where(label < 0, 0, loss)


def _gradient(x: Value, label: Value, smoothing: Value | None, grad: Value, count: Value | None) -> Value:
    target = where(column(x).equals(label), x.like(1) if smoothing is None else 1 - smoothing, 0)
    if smoothing is not None:
        target += smoothing / _open_classes(x)
    share = grad if count is None else grad / count
    return where(label < 0, 0, unless_masked(x, (probabilities(x) - target) * share))


def _loss_of_shares(
    logits: Value, smoothing: Value, floor: Value, targets: Value, weight: Value | None = None
) -> Value:
    shares = targets * (1 - smoothing) + floor
    return row_sum(-log_probabilities(logits) * (shares if weight is None else shares * weight))


def _gradients_of_shares(
    grad: Value, logits: Value, smoothing: Value, floor: Value, targets: Value, weight: Value | None = None
) -> dict[str, Value]:
    shares, surprise = targets * (1 - smoothing) + floor, grad * -log_probabilities(logits)
    weighed = shares if weight is None else shares * weight
    return {
        "logits": (probabilities(logits) * row_sum(weighed) - weighed) * grad,
        "targets": (surprise if weight is None else surprise * weight) * (1 - smoothing),
        "weight": surprise * shares,
    }


def _weighted_loss(
    logits: Value, weight: Value, label: Value, smoothing: Value | None = None, floor: Value | None = None
) -> Value:
    terms = -log_probabilities(logits) * weight
    loss = row_sum(where(column(logits).equals(label), terms, 0))
    return where(
        label < 0, 0, loss if smoothing is None else (1 - smoothing) * loss + smoothing * row_mean(terms)
    )


def _weighted_gradients(
    grad: Value,
    logits: Value,
    weight: Value,
    label: Value,
    smoothing: Value | None = None,
    floor: Value | None = None,
) -> dict[str, Value]:
    shares = where(column(logits).equals(label), logits.like(1) if smoothing is None else 1 - smoothing, 0)
    weighed = (shares if floor is None else shares + floor) * weight
    return {"logits": where(label < 0, 0, (probabilities(logits) * row_sum(weighed) - weighed) * grad)}


ROW_FORMULAS["cross_entropy"] = RowFormula(
    lambda logits, label, smoothing=None: _loss(logits, label, smoothing),
    lambda grad, logits, label, smoothing=None: {"logits": _gradient(logits, label, smoothing, grad, None)},
    "cross_entropy",
    is_reduced=True,
)
ROW_FORMULAS["weighted cross_entropy"] = RowFormula(
    _weighted_loss, _weighted_gradients, "cross_entropy", True
)
ROW_FORMULAS["soft cross_entropy"] = RowFormula(_loss_of_shares, _gradients_of_shares, "cross_entropy", True)


def _reduced(
    apply: Callable[[Operation], Array], losses: Array, reduction: str, total: Operation | None, dtype: str
) -> Array:
    """A mean divides by `total`, if there is one."""
    axes = tuple(range(len(losses.shape)))
    if reduction == "none":
        return losses
    if reduction == "sum" or total is None:
        return apply((Sum if reduction == "sum" else Mean)(losses, axes, False, dtype))
    return apply(pointwise("div", [apply(Sum(losses, axes, False, FLOAT32.name)), apply(total)], dtype))


def general_cross_entropy(
    apply: Callable[[Operation], Array],
    logits: Array,
    targets: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Array:
    """Run the loss by `apply`, which is to record each operation's gradient. Classes are the last axis.

    The targets are probabilities, or else labels, which need `weight`. A mean of those is weighted too, and
    `weight` then has no gradient.
    """
    axis, dtype, total = len(logits.shape) - 1, type_name(logits), None
    arrays, kept = {"logits": logits, "weight": weight}, dtype if reduction == "none" else FLOAT32.name
    numbers = {"smoothing": smoothing, "floor": smoothing / max(logits.shape[-1], 1)}
    if is_float(type_name(targets)):
        rows = rowwise("soft cross_entropy", [axis], arrays | {"targets": targets}, kept, **numbers)
    else:
        rows = rowwise("weighted cross_entropy", [axis], arrays, kept, **numbers if smoothing else {})
        rows = rows.replace(labels=targets, ignore_index=ignore_index)
        total = TotalWeight(weight, targets, weight, axis, ignore_index, FLOAT32.name)
    return _reduced(apply, apply(rows), reduction, total, dtype)


class _Loss(Operation):
    logits: Floats
    labels: Ids
    ignore_index: Integer
    label_smoothing: Number
    reduction: Text

    is_linear = False
    is_narrow = True

    def check(self, dtype: str) -> None:
        if not self.logits.shape or self.labels.shape != self.logits.shape[:-1]:
            raise ValueError(
                f"labels has shape {self.labels.shape}, but logits has shape {self.logits.shape}"
            )

        if self.logits.shape[-1] == 0:
            raise ValueError(f"logits has shape {self.logits.shape}, and so no classes")

    def loss_shape(self) -> Shape:
        return tuple(self.labels.shape) if self.reduction == "none" else ()

    def read_labels(self, planner: Planner) -> tuple[PerRow, View | None]:
        """Return the labels, with -1 for those that do not count, and for a mean, how many do."""
        labels, counts = read_labels(planner, self.labels, self.ignore_index, self.logits.shape[-1])
        return PerRow(labels, INT64), total_of(planner, counts, INT64) if self.reduction == "mean" else None

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self) if self.reduction == "none" else batch.one_by_one(self)


class CrossEntropy(_Loss, Layer, primitives=["evaluate"]):
    def result(self) -> ShapeDtype:
        return ShapeDtype(self.loss_shape(), type_name(self.logits))

    def plan(self, planner: Planner, result: View) -> None:
        labels, count = self.read_labels(planner)
        losses = result if self.reduction == "none" else planner.empty(self.labels.shape, FLOAT32)
        evaluate(
            planner, _loss, [losses], self.logits.shape, self.logits, labels, self.label_smoothing or None
        )
        if losses is not result:
            total = planner.empty((), FLOAT32)
            planner.backend.reduce(Reduce(total, losses, losses.size if count else 1, divisors=count))
            planner.backend.convert(Convert(result, total))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        how = self.ignore_index, self.label_smoothing, self.reduction
        return {"logits": on.apply(CrossEntropyGrad(self.logits, self.labels, *how, grads[0]))}

    def rows(self, on: Framework) -> Rowwise:
        axis, smoothing = len(self.labels.shape), self.label_smoothing or None
        dtype = None if self.reduction == "none" else FLOAT32.name
        rows = rowwise("cross_entropy", [axis], {"logits": self.logits}, dtype, smoothing=smoothing)
        return rows.replace(labels=self.labels, ignore_index=self.ignore_index)

    def _count(self) -> TotalWeight:
        axis = len(self.labels.shape)
        return TotalWeight(self.logits, self.labels, None, axis, self.ignore_index, FLOAT32.name)

    def jvp(self, on: Framework, tangents: Mapping[str, Array]) -> Array:
        changes = self.rows(on).change(on, tangents)
        return _reduced(on.apply, changes, self.reduction, self._count(), type_name(self.logits))

    def curvature(
        self, on: Framework, wanted: Iterable[str], grad: Array, changes: Mapping[str, Array]
    ) -> dict[str, Array]:
        def for_each_row(grad: Array) -> Array:
            if self.reduction == "mean":
                grad = on.apply(pointwise("div", [grad, on.apply(self._count())], FLOAT32.name))
            shape = tuple(self.labels.shape)
            spread = SumGrad(grad, shape, tuple(range(len(shape))), False, FLOAT32.name)
            return grad if self.reduction == "none" else on.apply(spread)

        changes = {name: for_each_row(each) if name == "grad" else each for name, each in changes.items()}
        return super().curvature(on, wanted, for_each_row(grad), changes)


def cross_entropy(
    logits: Array,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> CrossEntropy:
    """Return the negative log-probability of each label, or their "mean" or "sum". Classes are the last axis.

    >>> ro.nn.cross_entropy(np.zeros((9000, 3000), np.float16), [7] * 9000).item()
    8.0078125
    """
    smoothing = as_number(label_smoothing, "label_smoothing")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {smoothing}")
    reduction = as_choice(reduction, "reduction", ("mean", "sum", "none"))
    return CrossEntropy(logits, labels, as_int64(ignore_index, "ignore_index"), smoothing, reduction)


class CrossEntropyGrad(_Loss, LayerGrad, counts_as="cross_entropy"):
    grad: Floats

    def forward(self) -> Layer:
        return CrossEntropy(self.logits, self.labels, self.ignore_index, self.label_smoothing, self.reduction)

    def check(self, dtype: str) -> None:
        super().check(dtype)
        check_gradient(self.grad.shape, self.loss_shape(), (), False)

    def result(self) -> ShapeDtype:
        return shape_dtype(self.logits)

    def plan(self, planner: Planner, result: View) -> None:
        labels, count = self.read_labels(planner)
        others = self.label_smoothing or None, PerRow(self.grad), count and PerRow(count)
        evaluate(planner, _gradient, [result], result.shape, self.logits, labels, *others)
