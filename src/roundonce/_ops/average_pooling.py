"""Average pooling and its gradient. Both sum boxes of an array where it lies, with no copy of the windows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundonce._core.arguments import Shape
from roundonce._core.formulas import Value
from roundonce._core.plans import Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View, memory_order
from roundonce._ops.batching import Batch
from roundonce._ops.call import Call
from roundonce._ops.checks import check_float_result
from roundonce._ops.evaluating import evaluate, working_type
from roundonce._ops.kinds import Extents, Flag, Floats, Integer, Type
from roundonce._ops.operation import Framework, Gradients, Operation
from roundonce._ops.windows import Progression, channels_last_order, spanning

Integers = NDArray[np.int64]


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


def _sum(call: Call, out: View, x: View, runs: Sequence[list[_Run]], is_mean: bool = False) -> None:
    first = x.ndim - len(runs)
    for box in itertools.product(*runs):
        results, terms, lengths = zip(*box, strict=True)
        source = spanning(x, first, terms)
        kept = [axis for axis in range(source.ndim) if axis < first or (axis - first) % 3 < 2]
        divisor = math.prod(lengths) if is_mean else 1
        call.backend.reduce(Reduce(spanning(out, first, results), source.move_to_front(kept), divisor))


def _quotient(x: Value, count: Value) -> Value:
    return x / count


class _Windows(NamedTuple):
    """Those along one axis. The pattern repeats after `period` of them, which cover `stride` elements."""

    starts: Integers
    stops: Integers
    counts: Integers
    period: int
    stride: int

    def forward(self) -> list[_Run]:
        return _runs(self.starts, self.stops, self.period)

    def backward(self, length: int) -> list[_Run]:
        """The terms of an element's gradient are the windows that hold it."""
        first, end = (np.searchsorted(each, np.arange(length), "right") for each in (self.stops, self.starts))
        return _runs(first, end, self.stride)

    def by_count(self) -> list[tuple[Progression, int]]:
        return [
            (run.results, run.length) for run in _runs(self.starts, self.starts + self.counts, self.period)
        ]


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

    def _windows(self, axis: int, length: int, count: int) -> _Windows:
        places = np.arange(count, dtype=np.int64)
        if not self.window:
            starts, stops = places * length // count, ((places + 1) * length + count - 1) // count
            common = math.gcd(length, count)
            return _Windows(starts, stops, stops - starts, count // common, length // common)
        padding, stride = self.padding[axis], self.stride[axis]
        starts = places * stride - padding
        stops = np.minimum(starts + self.window[axis], length + padding)
        inside = starts.clip(0, length), stops.clip(0, length)
        return _Windows(*inside, stops - starts if self.counts_padding else inside[1] - inside[0], 1, stride)

    def windows(self, image: View, averages: View) -> list[_Windows]:
        rank = len(self.size)
        return list(map(self._windows, range(rank), image.shape[-rank:], averages.shape[-rank:]))

    def divide(self, call: Call, out: View, x: View, windows: list[_Windows]) -> None:
        working = working_type(out.dtype, x.dtype)
        for box in itertools.product(*[each.by_count() for each in windows]):
            places, counts = zip(*box, strict=True)
            target, source = (spanning(each, x.ndim - len(box), places) for each in (out, x))
            count = float(self.divisor or math.prod(counts))
            evaluate(call, _quotient, [target], target.shape, source, count, working=working)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        transpose = AvgPoolGrad if isinstance(self, AvgPool) else AvgPool
        changes = {"x": grads[0], "size": tuple(self.x.shape[-len(self.size) :]), "dtype": type_name(self.x)}
        return {"x": on.apply(transpose(*(vars(self) | changes).values()))}

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self)


class AvgPool(_Pooling, counts_as="mean"):
    """An adaptive average is exact. Any other is an exact sum, in float32 at least, over its count."""

    def plan(self, call: Call, result: View) -> None:
        if not result.size:
            return
        x, windows = call.apart_from_out(self.x), self.windows(self.x, result)
        sums, working = result, working_type(x.dtype, result.dtype)
        if self.window and result.dtype is not working:
            sums = call.empty(result.shape, working, memory_order(result.strides))
        _sum(call, sums, x, [each.forward() for each in windows], is_mean=not self.window)
        if self.window:
            self.divide(call, result, sums, windows)


class AvgPoolGrad(_Pooling, counts_as="mean_grad"):
    """Each window's share is a quotient in float32 at least, and an element gets their exact sum."""

    def plan(self, call: Call, result: View) -> None:
        if result.size:
            grad, windows = self.x, self.windows(result, self.x)
            shares = call.empty(
                grad.shape, working_type(grad.dtype, result.dtype), memory_order(grad.strides)
            )
            self.divide(call, shares, grad, windows)
            _sum(call, result, shares, list(map(_Windows.backward, windows, self.size)))
