"""Average pooling and its gradient. Both sum boxes of an array, and copy no windows."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import DType
from roundonce._core.formulas import Value
from roundonce._core.plans import Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View, memory_order
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import check_float_result
from roundonce._ops.base.evaluating import evaluate, working_type
from roundonce._ops.base.kinds import Extents, Flag, Floats, Integer, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.windows import Progression, channels_last_order, padded, spanning

Integers = NDArray[np.int64]

_FEW_BOXES = 64  # at the edges, which cost less than a padded copy


class _Ranges(NamedTuple):
    """Along one axis, each result's terms. Their pattern repeats, and they may reach past the edges."""

    starts: Integers
    stops: Integers
    period: int

    def within(self, length: int, margin: int = 0) -> "_Ranges":
        starts, stops = ((each + margin).clip(0, length) for each in (self.starts, self.stops))
        return _Ranges(starts, stops, self.period)


class _Run(NamedTuple):
    """Along one axis, results that sum equally many terms, and begin at even steps."""

    results: Progression
    terms: Progression  # with one more axis, which is summed
    length: int


def _runs(starts: Integers, stops: Integers, period: int) -> list[_Run]:
    """Sort the results, whose ranges of terms repeat with a period except where an edge cuts them."""
    phases = defaultdict(list)
    for phase in range(min(period, len(starts))):
        own, lengths = starts[phase::period], stops[phase::period] - starts[phase::period]
        cuts = [0, *(np.flatnonzero(np.diff(lengths)) + 1).tolist(), len(own)]
        for first, end in itertools.pairwise(cuts):
            step = own[first + 1] - own[first] if end - first > 1 and lengths[first] else 0
            phases[first, end - first, int(own[first]), int(step), int(lengths[first])].append(phase)
    return [
        _Run(
            (first * period + own[0], [(count, period), (len(own), 1)]),
            (start if length else 0, [(count, step), (len(own), 0), (length, 1)]),
            length,
        )
        for (first, count, start, step, length), own in phases.items()
    ]


def _sum(
    planner: Planner,
    out: View,
    x: View,
    ranges: Sequence[_Ranges],
    divisor: int = 1,
    divisors: View | None = None,
) -> None:
    first = x.ndim - len(ranges)
    margins: Sequence[int] = [
        min(max(-int(starts[0]), int(stops[-1]) - length, 0), length)
        for (starts, stops, _), length in zip(ranges, x.shape[first:], strict=True)
    ]
    has_many = math.prod([2 * margin + 1 for margin in margins]) > _FEW_BOXES
    x, margins = padded(planner, x, margins if has_many else [0] * len(ranges))
    runs = [_runs(*each) for each in map(_Ranges.within, ranges, x.shape[first:], margins)]
    for box in itertools.product(*runs):
        results, terms, _ = zip(*box, strict=True)
        source = spanning(x, first, terms)
        kept = [axis for axis in range(source.ndim) if axis < first or (axis - first) % 3 < 2]
        own = divisors and spanning(divisors, first, results)
        planner.backend.reduce(
            Reduce(spanning(out, first, results), source.move_to_front(kept), divisor, None, own)
        )


def _quotient(x: Value, count: Value) -> Value:
    return x / count


class _Pooling(Operation):
    """Along the last axes, whose extents in the result are `size`. With no `window` it is adaptive."""

    x: Floats
    size: Extents
    window: Extents
    stride: Extents
    padding: Extents
    counts_padding: Flag
    divisor: Integer  # or 0, to divide by each window's count
    dtype: Type

    def check(self, dtype: str) -> None:
        check_float_result("an average", dtype)
        rank, options = len(self.size), (self.window, self.stride, self.padding)
        if not 0 < rank <= len(self.x.shape) or {*map(len, options)} not in ({0}, {rank}):
            raise ValueError(f"x has shape {self.x.shape}, which does not fit size {self.size} and {options}")
        if 0 in (*self.window, *self.stride):
            raise ValueError(f"window and stride must be positive, not {self.window} and {self.stride}")

    def result(self) -> ShapeDtype:
        return ShapeDtype((*self.x.shape[: -len(self.size)], *self.size), self.dtype)

    def order(self, strides: Callable[[Array], Shape]) -> list[int] | None:
        has_batch = len(self.x.shape) == len(self.size) + 2
        return channels_last_order(self.x.shape, strides(self.x)) if has_batch else None

    def windows(self, axis: int, length: int, count: int) -> _Ranges:
        places = np.arange(count, dtype=np.int64)
        if self.window:
            starts = places * self.stride[axis] - self.padding[axis]
            return _Ranges(starts, starts + self.window[axis], 1)
        stops = ((places + 1) * length + count - 1) // count
        return _Ranges(places * length // count, stops, count // math.gcd(length, count))

    def counted(self, axis: int, length: int, count: int) -> _Ranges:
        """Return what each window counts."""
        margin = self.padding[axis] if self.window and self.counts_padding else 0
        return self.windows(axis, length, count).within(length + 2 * margin, margin)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        transpose = AvgPoolGrad if isinstance(self, AvgPool) else AvgPool
        changes = {"x": grads[0], "size": tuple(self.x.shape[-len(self.size) :]), "dtype": type_name(self.x)}
        return {"x": on.apply(transpose(*(vars(self) | changes).values()))}

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self)


class AvgPool(_Pooling, counts_as="mean"):
    """Each average is exact, and rounded once."""

    def plan(self, planner: Planner, result: View) -> None:
        if not result.size:
            return
        x, lengths = planner.apart_from_out(self.x), self.x.shape[-len(self.size) :]
        axes = list(zip(itertools.count(), lengths, self.size, strict=False))
        counts = [stops - starts for starts, stops, _ in itertools.starmap(self.counted, axes)]
        divisor, divisors = abs(self.divisor) or math.prod([int(each.max()) for each in counts]), None
        if not self.divisor and any(np.ptp(each) for each in counts):
            table = functools.reduce(
                np.multiply, np.ix_(*[each if np.ptp(each) else each[:1] for each in counts])
            )
            divisors = planner.table(table).broadcast_to(result.shape)
        _sum(planner, result, x, list(itertools.starmap(self.windows, axes)), divisor, divisors)
        if self.divisor < 0:
            evaluate(
                planner, _quotient, [result], result.shape, result, -1.0, working=working_type(result.dtype)
            )


class AvgPoolGrad(_Pooling, counts_as="mean_grad"):
    """Each window's share is a quotient in float32 at least, and an element gets their exact sum."""

    def _holders(self, axis: int, length: int, count: int) -> _Ranges:
        """Return the windows that hold each element."""
        positions = np.arange(length, dtype=np.int64)
        if self.window:
            ends, stride = positions + self.padding[axis], self.stride[axis]
            return _Ranges((ends - self.window[axis]) // stride + 1, ends // stride + 1, stride)
        return self.windows(axis, count, length)  # adaptive windows hold each other

    def _shares(self, planner: Planner, working: DType) -> View:
        grad, first = self.x, self.x.ndim - len(self.size)
        shares = planner.empty(grad.shape, working, memory_order(grad.strides))
        counted = map(self.counted, itertools.count(), self.size, grad.shape[first:])
        for box in itertools.product(*itertools.starmap(_runs, counted)):
            places, _, counts = zip(*box, strict=True)
            target, source = (spanning(each, first, places) for each in (shares, grad))
            count = float(self.divisor or math.prod(counts))
            evaluate(planner, _quotient, [target], target.shape, source, count, working=working)
        return shares

    def plan(self, planner: Planner, result: View) -> None:
        if result.size:
            shares = (
                self._shares(planner, working_type(self.x.dtype, result.dtype)) if self.x.size else self.x
            )
            counts = shares.shape[-len(self.size) :]
            _sum(planner, result, shares, list(map(self._holders, itertools.count(), self.size, counts)))
