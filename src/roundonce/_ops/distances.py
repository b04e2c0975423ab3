"""The distances between all pairs of rows, and their gradient, in float64 steps and exact sums."""

import math
from collections.abc import Callable, Collection

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import FLOAT64
from roundonce._core.formulas import Value, is_nan, power, sqrt, where
from roundonce._core.plans import Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.evaluating import PerRow, evaluate
from roundonce._ops.base.kinds import Flag, Floats, Number
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.base.tiling import tiles

_PLAIN = (0, 1, 2, math.inf)  # orders that need no power


def _term(a: Value, b: Value, order: Value, *, plain: float | None) -> Value:
    size = abs(a - b)
    if plain == 0:
        return where(size > 0, 1, size)
    return power(size, order) if plain is None else size * size if plain == 2 else size


def _larger(a: Value, b: Value) -> Value:
    return where((a > b) | is_nan(a), a, b)


def _root(total: Value, order: Value, *, plain: float | None) -> Value:
    return power(total, 1 / order) if plain is None else sqrt(total) if plain == 2 else total


def _pull(a: Value, b: Value, grad: Value, distance: Value, order: Value, *, plain: float | None) -> Value:
    gap = a - b
    if plain is None:
        size = power(abs(gap) / distance, order - 1)
    elif plain == math.inf:  # as in PyTorch, each of the largest gets the whole gradient
        size = where(abs(gap).equals(distance), 1, where(is_nan(distance), distance, 0))
    else:
        size = abs(gap) / distance if plain == 2 else where(is_nan(gap), gap, 1) if plain else gap.like(0)
    return where(gap.equals(0) | distance.equals(0), 0, grad * where(gap < 0, -size, size))


class _Pairs(Operation):
    a: Floats  # batch axes, rows and features
    b: Floats  # the same, with a count of rows of its own
    p: Number  # the order of the norm

    is_linear = False

    def _shape(self) -> Shape:
        return (*self.a.shape[:-1], self.b.shape[-2])

    def check(self, dtype: str) -> None:
        a, b = tuple(self.a.shape), tuple(self.b.shape)
        if len(a) < 2 or len(a) != len(b) or (a[:-2], a[-1]) != (b[:-2], b[-1]):
            raise ValueError(f"a has shape {a}, which does not fit b of shape {b}")
        if not self.p >= 0:
            raise ValueError(f"p must be 0 or more, not {self.p}")

    def _paired(self, planner: Planner) -> list[View]:
        (a, b), (*_, rows, columns) = map(planner.apart_from_out, (self.a, self.b)), self._shape()
        return [a.insert(a.ndim - 1, columns), b.insert(b.ndim - 2, rows)]

    def _run(self, planner: Planner, body: Callable[..., Value], out: View, *arrays: View | PerRow) -> None:
        plain = self.p if self.p in _PLAIN else None
        evaluate(planner, body, [out], out.shape, *arrays, self.p, working=FLOAT64, plain=plain)

    def _measure(self, planner: Planner, out: View, a: View, b: View) -> None:
        terms, total = planner.empty(a.shape, FLOAT64), planner.empty(out.shape, FLOAT64)
        self._run(planner, _term, terms, a, b)
        while self.p == math.inf and (count := terms.shape[-1]) > 1:
            halves = [terms.part(-1, start, count - count // 2) for start in (0, count // 2)]
            terms = planner.empty(halves[0].shape, FLOAT64)
            evaluate(planner, _larger, [terms], terms.shape, *halves, working=FLOAT64)
        planner.backend.reduce(Reduce(total, terms))
        self._run(planner, _root, out, total)

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self)


class Distances(_Pairs, counts_as="exp"):
    def result(self) -> ShapeDtype:
        return ShapeDtype(self._shape(), type_name(self.a))

    def plan(self, planner: Planner, result: View) -> None:
        for tile in tiles([result, *self._paired(planner)], result.ndim, self.a.shape[-1]):
            self._measure(planner, *tile)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        sides = {"a": (self.a, self.b), "b": (self.b, self.a)}
        return {name: on.apply(DistancesGrad(*sides[name], self.p, grads[0], name == "b")) for name in wanted}


class DistancesGrad(_Pairs, counts_as="exp"):
    """The gradient of `a`."""

    grad: Floats
    is_transposed: Flag  # whether the rows of `a` lie along the last axis of `grad`

    def check(self, dtype: str) -> None:
        super().check(dtype)
        *batch, rows, columns = self._shape()
        shape = (*batch, columns, rows) if self.is_transposed else self._shape()
        if tuple(self.grad.shape) != shape:
            raise ValueError(f"grad has shape {self.grad.shape}, but the result has shape {shape}")

    def result(self) -> ShapeDtype:
        return shape_dtype(self.a)

    def plan(self, planner: Planner, result: View) -> None:
        rank, grads = result.ndim - 1, planner.apart_from_out(self.grad)
        grads = grads.permute([*range(rank - 1), rank, rank - 1]) if self.is_transposed else grads
        for out, grad, a, b in tiles(
            [result, grads, *self._paired(planner)], rank, math.prod(self.b.shape[-2:])
        ):
            distances = planner.empty(grad.shape, FLOAT64)
            self._measure(planner, distances, a, b)
            terms = planner.empty(a.shape, FLOAT64)
            self._run(planner, _pull, terms, a, b, PerRow(grad, FLOAT64), PerRow(distances, FLOAT64))
            planner.backend.reduce(Reduce(out, terms.move_to_front([*range(rank), rank + 1])))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        raise NotImplementedError(
            "cdist and pdist have no second derivative: take the norm of the differences instead"
        )
