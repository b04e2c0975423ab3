"""matmul and vecdot, and their gradients.

Each is a contraction: as in einsum, every axis of `a`, of `b` and of the result has a label, and axes with
one label move together. An axis of length 1 stays put, so an operand is broadcast along it, and a result is
summed. That treats all three arrays alike, so a gradient is the same contraction with two of them swapped.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from roundonce._backends.axes import Axis as Strides
from roundonce._backends.axes import merge
from roundonce._core import plans
from roundonce._core.arguments import Shape, as_axis, as_int
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch, Batched, at_rank
from roundonce._ops.base.checks import (
    Widest,
    broadcast_shape,
    check_broadcasts,
    check_float_result,
    check_size,
    wider_type,
)
from roundonce._ops.base.kinds import Axes, Axis, Extents, Flag, Floats, Text, Type, Weights
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.reductions import Sum, SumGrad

_SUMMED, _ROW, _COLUMN = -1, -2, -3  # labels; those of batch axes count up from 0, from the right


class _Labels(NamedTuple):
    a: Shape
    b: Shape
    result: Shape


def _batch_labels(rank: int) -> Shape:
    return tuple(reversed(range(rank)))


def _insert(values: Shape, place: int, value: int) -> Shape:
    return (*values[:place], value, *values[place:])


def _longest(axes: list[Strides]) -> Strides:
    """Take the longest axis out of a list."""
    return axes.pop(axes.index(max(axes))) if axes else (1, 0, 0, 0, 0)


def _as_matrices(labels: _Labels, out: View, a: View, b: View, add: View | None) -> plans.Matmul:
    """Sort the labels into batch axes, rows, columns and summed axes, and merge those that step as one."""
    views = out, a, b, out if add is None else add.broadcast_to(out.shape)
    extents: dict[int, int] = {}
    strides: list[dict[int, int]] = [{}, {}, {}, {}]  # of each view, by the labels along which it moves
    for view, own, steps in zip(
        views, (labels.result, labels.a, labels.b, labels.result), strides, strict=True
    ):
        for label, extent, stride in zip(own, view.shape, view.strides, strict=True):
            if extent != 1:
                extents[label], steps[label] = extent, stride
    batch, rows, columns, summed = groups = [list[Strides]() for _ in range(4)]
    for label, extent in extents.items():
        axis = (extent, *[steps.get(label, 0) for steps in strides])
        if label not in strides[0]:
            summed.append(axis)
        elif label not in strides[2] or (label in strides[1] and axis[3] == 0):
            rows.append(axis)
        else:
            (batch if axis[2] else columns).append(axis)
    batch, rows, columns, summed = (
        merge(sorted(each, key=lambda axis: (-abs(axis[1]), -abs(axis[2])))) for each in groups
    )
    row, column = _longest(rows), _longest(columns)
    batch += rows + columns
    if not summed or any(axis[0] == 0 for axis in summed):
        summed = [(0 if summed else 1, 0, 0, 0, 0)]

    def along(place: int, *axes: Strides) -> View:
        return views[place].restride([axis[0] for axis in axes], [axis[1 + place] for axis in axes])

    return plans.Matmul(
        along(0, *batch, row, column),
        along(1, *batch, row, *summed),
        along(2, *batch, column, *summed),
        None if add is None else along(3, *batch, row, column),
    )


class _Product(Operation):
    a: Floats
    b: Floats
    add: Weights
    dtype: Type

    factors = ("a", "b")

    def labels(self) -> _Labels:
        raise NotImplementedError

    def resolve_dtype(self, widest: Widest) -> str:
        return wider_type({"a": self.a, "b": self.b})

    def check(self, dtype: str) -> None:
        check_float_result("a product", dtype)
        shape = self.result().shape
        if self.add is not None:
            check_broadcasts(self.add, "add", shape, "the result's")

    def plan(self, planner: Planner, result: View) -> None:
        if result.size:
            a, b = planner.apart_from_out(self.a), planner.apart_from_out(self.b)
            add = self.add and planner.apart_from_out(self.add)
            planner.backend.matmul(_as_matrices(self.labels(), result, a, b, add))

    def _stretching(self) -> tuple[Shape, Shape]:
        """Return the shape of `add` at the result's rank, and the axes along which it is broadcast."""
        shape = at_rank(self.add.shape, len(self.result().shape))
        return shape, tuple([axis for axis, extent in enumerate(shape) if extent == 1])

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        labels, gradients = self.labels(), {}
        for name, other in {"a": "b", "b": "a"}.items():
            if name in wanted:
                array, own = vars(self)[name], (labels.result, getattr(labels, other), getattr(labels, name))
                how = type_name(array), *own, tuple(array.shape), self.supported_as()
                gradients[name] = on.apply(Contraction(grads[0], vars(self)[other], None, *how))
        if "add" in wanted:
            total = on.apply(Sum(grads[0], self._stretching()[1], True, type_name(self.add)))
            gradients["add"] = total.reshape(tuple(self.add.shape))
        return gradients

    def jvp(self, on: Framework, tangents: Mapping[str, Array]) -> Array:
        total = tangents.get("add")
        if len(tangents) == 1 and total is not None:
            shape, axes = self._stretching()
            return on.apply(SumGrad(total.reshape(shape), self.result().shape, axes, True, self.dtype))
        for name in self.factors:
            if name in tangents:
                total = on.apply(self.replace(add=total, **{name: tangents[name]}))
        return total

    def vmap(self, batch: Batch) -> Array:
        labels, shape = self.labels(), self.result().shape
        label = max([0, *labels.a, *labels.b, *labels.result]) + 1
        (a, a_labels), (b, b_labels) = (
            (batch.each(array), (label, *own)) if isinstance(array, Batched) else (array, own)
            for array, own in [(self.a, labels.a), (self.b, labels.b)]
        )
        add = batch.each(self.add, self._stretching()[0]) if isinstance(self.add, Batched) else self.add
        how = a_labels, b_labels, (label, *labels.result), (batch.size, *shape), self.supported_as()
        return batch.on.apply(Contraction(a, b, add, self.dtype, *how))


class Matmul(_Product, primitives=["matmul"]):
    def labels(self) -> _Labels:
        rows, columns = (_ROW,) * (len(self.a.shape) > 1), (_COLUMN,) * (len(self.b.shape) > 1)
        a, b = (_batch_labels(max(len(each.shape) - 2, 0)) for each in (self.a, self.b))
        return _Labels((*a, *rows, _SUMMED), (*b, _SUMMED, *columns), (*max(a, b, key=len), *rows, *columns))

    def check(self, dtype: str) -> None:
        a, b = self.a.shape, self.b.shape
        if not (a and b):
            raise ValueError(f"{'b' if a else 'a'} must have at least 1 dimension, but has shape ()")
        if a[-1] != b[-2:][0]:
            raise ValueError(
                f"a has shape {a} and b has shape {b}, so the summed axes differ: {a[-1]} and {b[-2:][0]}"
            )
        super().check(dtype)

    def result(self) -> ShapeDtype:
        a, b = tuple(self.a.shape), tuple(self.b.shape)
        batch = broadcast_shape([a[:-2], b[:-2]], "the batch axes of a and b,")
        return ShapeDtype((*batch, *a[-2:-1], *b[-2:][1:]), self.dtype)


def matmul(a: Array, b: Array, *, add: Any = None, dtype: Any = None, out: Array | None = None) -> Matmul:
    """Return `a @ b + add`, exact and rounded once. Shapes are as in `numpy.matmul`, and `add` broadcasts.

    >>> a = ro.cast(np.array([[256, 1, 2**-50]]), "bfloat16")
    >>> ro.matmul(a, ro.cast(np.array([1, 1, 2**-50]), "bfloat16")).tolist()  # just past a tie
    [258.0]
    """
    return Matmul(a, b, add, dtype)


class Vecdot(_Product, primitives=["matmul"]):
    axis: Axis  # of each operand, and of the result if it is kept
    keepdims: Flag

    def _place(self, rank: int) -> int:
        return as_axis(self.axis, rank)

    def labels(self) -> _Labels:
        ranks = len(self.a.shape), len(self.b.shape)
        a, b, both = (
            _insert(_batch_labels(rank - 1), self._place(rank), _SUMMED) for rank in (*ranks, max(ranks))
        )
        return _Labels(a, b, both if self.keepdims else _batch_labels(max(ranks) - 1))

    def check(self, dtype: str) -> None:
        a, b = self.a.shape, self.b.shape
        if a[self._place(len(a))] != b[self._place(len(b))]:
            raise ValueError(f"a has shape {a} and b has shape {b}, which differ along axis {self.axis}")
        super().check(dtype)

    def result(self) -> ShapeDtype:
        others = [
            tuple([extent for axis, extent in enumerate(shape) if axis != self._place(len(shape))])
            for shape in (self.a.shape, self.b.shape)
        ]
        shape = broadcast_shape(others, "the other axes of a and b,")
        return ShapeDtype(
            _insert(shape, self._place(len(shape) + 1), 1) if self.keepdims else shape, self.dtype
        )


def vecdot(
    a: Array, b: Array, axis: int = -1, *, keepdims: bool = False, dtype: Any = None, out: Array | None = None
) -> Vecdot:
    """Return the exact dot products along `axis`, rounded once. Shapes are as in `numpy.vecdot`.

    >>> ro.vecdot(np.float16([[60000, 1, -60000]]), np.float16([2, 3, 2])).tolist()
    [3.0]
    """
    return Vecdot(a, b, None, dtype, as_int(axis, "axis"), bool(keepdims))


class Contraction(_Product, counts_as="matmul"):
    """Any contraction: a product's gradient, or a batch of products."""

    a_labels: Axes
    b_labels: Axes
    result_labels: Axes
    shape: Extents
    operator: Text  # the public one that it comes from

    def supported_as(self) -> str:
        return self.operator

    def labels(self) -> _Labels:
        return _Labels(self.a_labels, self.b_labels, self.result_labels)

    def check(self, dtype: str) -> None:
        shapes, extents = (self.a.shape, self.b.shape, self.shape), dict[int, int]()
        for own, shape in zip(self.labels(), shapes, strict=True):
            if len(set(own)) != len(shape) or any(
                extent != 1 and extents.setdefault(label, extent) != extent
                for label, extent in zip(own, shape, strict=True)
            ):
                raise ValueError(
                    f"a, b and the result have shapes {shapes}, which do not fit {self.labels()}"
                )
        kept = {label for label, extent in zip(self.result_labels, self.shape, strict=True) if extent != 1}
        check_size((math.prod(extents[label] for label in extents.keys() - kept),), "each sum", ValueError)
        super().check(dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype(self.shape, self.dtype)
