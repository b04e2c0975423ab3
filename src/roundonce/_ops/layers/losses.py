"""cross_entropy, and its gradient."""

import math
from collections.abc import Collection
from typing import Any

from roundonce._core.arguments import Shape, as_choice, as_int64, as_number
from roundonce._core.dtypes import FLOAT32, INT64
from roundonce._core.formulas import Value, column, exp, log, row_max, row_sum, where
from roundonce._core.plans import Convert, Index, Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.axes import check_gradient
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.evaluating import PerRow, evaluate
from roundonce._ops.base.kinds import Floats, Ids, Integer, Number, Text
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.layers.softmax import probabilities, unless_masked


def _sorted_out(label: Value, ignored: Value, classes: Value) -> tuple[Value, ...]:
    """Return the label to check, the label or -1 if it does not count, and whether it does."""
    counts = ~label.equals(ignored) & (label > -1) & (label < classes)
    return where(label.equals(ignored), 0, label), where(counts, label, -1), where(counts, label.like(1), 0)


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
        shape, classes = self.labels.shape, self.logits.shape[-1]
        checked, labels, counts = outs = [planner.empty(shape, INT64) for _ in range(3)]
        constants = planner.constant(self.ignore_index, shape), planner.constant(classes, shape)
        evaluate(planner, _sorted_out, outs, shape, self.labels, *constants, working=INT64)
        may_be_ignored = self.ignore_index >= 0 or self.labels.dtype.kind != "uint"
        planner.locate(shape, Index("labels", checked if may_be_ignored else self.labels, classes))
        count = planner.empty((), INT64) if self.reduction == "mean" else None
        if count:
            planner.backend.reduce(Reduce(count, counts))
        return PerRow(labels, INT64), count

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self) if self.reduction == "none" else batch.one_by_one(self)


class CrossEntropy(_Loss, primitives=["evaluate"]):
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


class CrossEntropyGrad(_Loss, counts_as="cross_entropy"):
    grad: Floats

    def check(self, dtype: str) -> None:
        super().check(dtype)
        check_gradient(self.grad.shape, self.loss_shape(), (), False)

    def result(self) -> ShapeDtype:
        return shape_dtype(self.logits)

    def plan(self, planner: Planner, result: View) -> None:
        labels, count = self.read_labels(planner)
        others = self.label_smoothing or None, PerRow(self.grad), count and PerRow(count)
        evaluate(planner, _gradient, [result], result.shape, self.logits, labels, *others)
