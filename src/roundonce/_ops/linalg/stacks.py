"""Batches of matrices, in which the factorisations' plans are written.

Every step is an exact sum or a formula in float64, and is rounded as it is stored. No step depends on the
size of the batch, or on another matrix of it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from roundonce._core.dtypes import FLOAT32, FLOAT64, INT64, DType
from roundonce._core.formulas import Value, as_float, column, is_nan, row_max, where
from roundonce._core.plans import Convert, Index, Keys, Matmul, Moments, Reduce, Scatter
from roundonce._core.views import View, dense_strides
from roundonce._ops.base.evaluating import evaluate
from roundonce._ops.base.planner import Planner

BLOCK = 64  # rows that are worked one by one between two products. The bits depend on it.

Operand: TypeAlias = "Stack | float"
Steps: TypeAlias = Callable[..., Any]  # a formula, which must be the same object in every call
_Place: TypeAlias = tuple[int | slice, int | slice]


class Stack:
    """A view with three axes: the batch, rows and columns. An index names the last two, and drops neither."""

    def __init__(self, planner: Planner, view: View) -> None:
        self.planner, self.view = planner, view
        self.count, self.rows, self.columns = view.shape
        self.dtype = view.dtype

    def of(self, view: View) -> "Stack":
        return Stack(self.planner, view)

    def __getitem__(self, place: _Place) -> "Stack":
        view = self.view
        for axis, each in enumerate(place, 1):
            taken = range(view.shape[axis])[each if isinstance(each, slice) else slice(each, each + 1)]
            view = view.part(axis, taken.start, len(taken), taken.step)
        return self.of(view)

    def __setitem__(self, place: _Place, source: "Stack | int") -> None:
        out = self[place].view
        view = source.view if isinstance(source, Stack) else self.planner.constant(source, ())
        self.planner.backend.convert(Convert(out, view.broadcast_to(out.shape)))

    @property
    def t(self) -> "Stack":
        return self.of(self.view.permute((0, 2, 1)))

    def diagonal(self) -> "Stack":
        """Return it as a row, as vectors are unless they must broadcast the other way."""
        between, down, across = self.view.strides
        shape = self.count, 1, min(self.rows, self.columns)
        return self.of(self.view.restride(shape, (between, 0, down + across)))

    def regrouped(self, *shape: int) -> "Stack":
        """Give a fresh stack another shape."""
        return self.of(self.view.restride(shape, dense_strides(shape, self.dtype.size)))

    def new(self, rows: int, columns: int, dtype: DType | None = None) -> "Stack":
        return self.of(self.planner.empty((self.count, rows, columns), dtype or self.dtype))

    def copy(self, dtype: DType | None = None) -> "Stack":
        copy = self.new(self.rows, self.columns, dtype)
        copy[:, :] = self
        return copy

    def filled(self, rows: int, columns: int, value: int = 0, dtype: DType | None = None) -> "Stack":
        result = self.new(rows, columns, dtype)
        result[:, :] = value
        return result

    def identity(self, rows: int, columns: int) -> "Stack":
        result = self.filled(rows, columns)
        result.diagonal()[:, :] = 1
        return result

    def positions(self, count: int) -> "Stack":
        return self.of(self.planner.positions((self.count, 1, count), 2))

    def set(self, steps: Steps, *operands: Operand) -> "Stack":
        """It may be one of the operands itself."""
        fill([self], steps, *operands)
        return self

    def set_product(self, a: "Stack", b: "Stack", add: "Stack | None" = None) -> "Stack":
        if self.view.size:
            self.planner.backend.matmul(Matmul(self.view, a.view, b.t.view, add.view if add else None))
        return self

    def times(self, other: "Stack", add: "Stack | None" = None) -> "Stack":
        return self.new(self.rows, other.columns).set_product(self, other, add)

    def minus(self, a: "Stack", b: "Stack") -> "Stack":
        """Return `self - a @ b`, rounded once."""
        if a.columns == 0:
            return self.copy()
        if a.rows <= b.columns:
            return mapped(_negated, a).times(b, self)
        return a.times(mapped(_negated, b), self)

    def sums(self, dtype: DType = FLOAT64, factor: "Stack | None" = None) -> "Stack":
        """Return a column of the rows' sums."""
        result = self.new(self.rows, 1, dtype)
        self.planner.backend.reduce(
            Reduce(result.view.permute((0, 1)), self.view, 1, factor.view if factor else None)
        )
        return result

    def norm(self) -> "Stack":
        result = self.new(1, 1, FLOAT64)
        self.planner.backend.moments(Moments(result.view.permute((0,)), (self.view,), "norm"))
        return result

    def keys(self, places: "Stack") -> Keys:
        """Name rows of each matrix by a row of whole numbers."""
        shape = self.count, places.columns
        rows = (places if places.dtype is INT64 else places.copy(INT64)).view.permute((0, 2))
        matrices = Index("the batch", self.planner.positions(shape, 0), self.count)
        return self.planner.locate(shape, matrices, Index("pivots", rows, self.rows))

    def moved(self, places: "Stack") -> "Stack":
        """Return the rows in another order, given where each goes."""
        result = self.new(self.rows, self.columns)
        self.planner.backend.scatter(Scatter(result.view, None, self.view, self.keys(places), "last"))
        return result


def fill(outs: list[Stack], steps: Steps, *operands: "Operand | None", by_rows: bool = False) -> None:
    """With `by_rows` the outs are columns, and the formula gives one value for each row."""
    views = [each.view if isinstance(each, Stack) else each for each in operands]
    shape = _shape(*outs, *operands)
    places = [each.view.permute((0, 1)) if by_rows else each.view for each in outs]
    evaluate(outs[0].planner, steps, places, shape, *views, working=FLOAT64)


def _shape(*operands: "Operand | None") -> tuple[int, ...]:
    shapes = [each.view.shape for each in operands if isinstance(each, Stack)]
    return tuple([0 if 0 in extents else max(extents) for extents in zip(*shapes, strict=True)])


def mapped(steps: Steps, first: Stack, *others: Operand, dtype: DType | None = None) -> Stack:
    """Return a formula's values, by default in the type of its first operand."""
    _, rows, columns = _shape(first, *others)
    return first.new(rows, columns, dtype).set(steps, first, *others)


def blocks(count: int, size: int = BLOCK) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, count)) for start in range(0, count, size))


def _negated(x: Value) -> Value:
    return -x


def product(x: Value, y: Value) -> Value:
    return x * y


def quotient(x: Value, y: Value) -> Value:
    return x / y


def sign(x: Value) -> Value:
    """It is 1 for a zero."""
    return where(x < 0, -1, x.like(1))


def binade(x: Value) -> Value:
    """Return the largest normal power of two below `x`, or else the smallest."""
    found = x.like(2.0**-1022)
    for step in (512, 512, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1):
        found = where(found * 2.0**step < x, found * 2.0**step, found)
    return found


def first_largest(size: Value, pieces: int) -> Value:
    """Return the place in its row of the first largest size, or NaN, to 24 bits for each piece."""
    is_left = size.equals(size) | is_nan(size)
    for _ in range(pieces):
        piece = where(is_left, where(is_nan(size), math.inf, size.to(FLOAT32)), -math.inf)
        is_left = is_left & piece.equals(row_max(piece))
        size = size - piece.to(FLOAT64)
    return -row_max(where(is_left, -as_float(column(size)), -math.inf))
