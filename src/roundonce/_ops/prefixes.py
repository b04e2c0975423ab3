"""prod, cumprod and logcumsumexp, and their gradients.

A run of elements has a *state* of a few float64 numbers, and neighbouring runs are joined in pairs. Which
pairs make a prefix follows from its length alone, so its bits depend on nothing that comes after it.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from roundonce._core import capture
from roundonce._core.dtypes import FLOAT64
from roundonce._core.formulas import Value, exp, log1p, where
from roundonce._core.plans import Convert
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.axes import as_rows, reduced_shape
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.evaluating import evaluate
from roundonce._ops.base.kinds import Axis, Floats, Text
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.base.tiling import tiles

State: TypeAlias = tuple[Value, ...]

_BLOCK = 2**16  # elements of a line that are joined at a time; the bits depend on it
# A scaled number is `m * _BASE**e`, where `m` lies within the square root of `_BASE` of 1, if it can.
_BASE = 2.0**512


def _rescaled(m: Value, e: Value) -> State:
    is_large, is_small = abs(m) > 2.0**256, abs(m) < 2.0**-256
    shift = where(is_large, 1, where(is_small, m.like(-1), 0))
    return m * where(is_large, 1 / _BASE, where(is_small, m.like(_BASE), 1)), e + shift


def _scaled(x: Value) -> State:
    return _rescaled(*_rescaled(x, x.like(0)))


def _unscaled(m: Value, e: Value) -> Value:
    for step in range(3):
        m *= where(e > step, _BASE, where(e < -step, m.like(1 / _BASE), 1))
    return m


def _times(m: Value, e: Value, other_m: Value, other_e: Value) -> State:
    return _rescaled(m * other_m, e + other_e)


def _plus(m: Value, e: Value, other_m: Value, other_e: Value) -> State:
    top = where(other_m.equals(0) | ((e > other_e) & ~m.equals(0)), e, other_e)
    return _rescaled(_unscaled(m, e - top) + _unscaled(other_m, other_e - top), top)


def _chained(*states: Value) -> State:
    """Each state is the scaled `a` and `b` of a map `t -> a * t + b`."""
    m, e = _times(*states[2:6])
    return *_times(*states[:2], *states[4:6]), *_plus(where(states[2].equals(0), 0, m), e, *states[6:])


def _decay(low: Value, top: Value) -> Value:
    return exp(where(low.equals(top), 0, low - top))


def _log_sum(top: Value, rest: Value, other_top: Value, other_rest: Value) -> State:
    """A state stands for `exp(top) * (1 + rest)`."""
    is_first = top > other_top
    high, low = where(is_first, top, other_top), where(is_first, other_top, top)
    lesser = (1 + where(is_first, other_rest, rest)) * _decay(low, high)
    return high, where(is_first, rest, other_rest) + lesser


def _weighted_sum(top: Value, weight: Value, other_top: Value, other_weight: Value) -> State:
    """A state stands for `exp(top) * weight`."""
    high = where(top > other_top, top, other_top)
    return high, weight * _decay(top, high) + other_weight * _decay(other_top, high)


def _pull(x: Value, grad: Value, *before: Value) -> State:
    """Return an element's gradient over the sum up to it."""
    top, rest = _log_sum(before[0], before[1], x, x.like(0))
    return -top, grad / (1 + rest)


def _log_sum_slope(x: Value, grad: Value, *states: Value) -> Value:
    top, weight = _weighted_sum(*states[2:], *_pull(x, grad, *states[:2]))
    return weight * exp(x + top)


class _Scan(NamedTuple):
    empty: tuple[float, ...]  # the state of no elements
    single: Callable[..., State]  # that of one
    joined: Callable[..., State]


class _Method(NamedTuple):
    """The backward scan reads an element, its gradient and the state before it.

    The slope reads those, and then the backward scan's state of all that follows the element.
    """

    forward: _Scan
    value: Callable[..., Value]
    backward: _Scan
    slope: Callable[..., Value]


_PRODUCT = _Scan((1, 0), _scaled, _times)
METHODS = {
    "prod": _Method(
        _PRODUCT,
        _unscaled,
        _PRODUCT._replace(single=lambda x, *_: _scaled(x)),
        lambda x, grad, *states: _unscaled(*_times(*_scaled(grad), *_times(*states))),
    ),
    "cumprod": _Method(
        _PRODUCT,
        _unscaled,
        _Scan(
            (1, 0, 0, 0), lambda x, grad, *_: (*_scaled(x), *_times(*_scaled(x), *_scaled(grad))), _chained
        ),
        lambda x, grad, *states: _unscaled(*_times(*states[:2], *_plus(*_scaled(grad), *states[4:]))),
    ),
    "logcumsumexp": _Method(
        _Scan((-math.inf, -1), lambda x: (x, where(x.equals(x), 0, x)), _log_sum),
        lambda top, rest: top + log1p(rest),
        _Scan((-math.inf, 0), _pull, _weighted_sum),
        _log_sum_slope,
    ),
}


def _run(planner: Planner, body: Callable[..., Value | State], outs: Sequence[View], *arrays: View) -> None:
    if outs[0].size:
        evaluate(planner, body, outs, outs[0].shape, *arrays, working=FLOAT64)


def _fields(states: View, start: int, count: int, step: int = 1) -> list[View]:
    """An array of states has their numbers along its first axis, and the runs along its last."""
    runs = states.part(-1, start, count, step)
    return [runs.part(0, place, 1).permute(range(1, runs.ndim)) for place in range(runs.shape[0])]


def _accumulate(planner: Planner, scan: _Scan, out: View, states: View) -> None:
    planner.backend.convert(Convert(out.part(-1, 0, 1), states.part(-1, 0, 1)))
    if odd := states.shape[-1] // 2:
        pairs, even = planner.empty((*states.shape[:-1], odd), FLOAT64), (states.shape[-1] - 1) // 2
        _run(
            planner,
            scan.joined,
            _fields(pairs, 0, odd),
            *_fields(states, 0, odd, 2),
            *_fields(states, 1, odd, 2),
        )
        _accumulate(planner, scan, out.part(-1, 1, odd, 2), pairs)
        _run(
            planner,
            scan.joined,
            _fields(out, 2, even, 2),
            *_fields(out, 1, even, 2),
            *_fields(states, 2, even, 2),
        )


def _prefixes(planner: Planner, scan: _Scan, start: View | None, *arrays: View) -> View:
    """Return the state before each element, and after the last."""
    *rows, count = arrays[0].shape
    states, out = (planner.empty((len(scan.empty), *rows, count + 1), FLOAT64) for _ in range(2))
    if start:
        planner.backend.convert(Convert(states.part(-1, 0, 1), start))
    else:
        for field, number in zip(_fields(states, 0, 1), scan.empty, strict=True):
            planner.backend.convert(Convert(field, planner.constant(float(number), field.shape)))
    _run(planner, scan.single, _fields(states, 1, count), *arrays)
    _accumulate(planner, scan, out, states)
    return out


def _last(planner: Planner, states: View) -> View:
    last = planner.empty((*states.shape[:-1], 1), FLOAT64)
    planner.backend.convert(Convert(last, states.part(-1, states.shape[-1] - 1, 1)))
    return last


def _blocks(lines: Sequence[View]) -> list[list[View]]:
    if (length := lines[0].shape[-1]) > _BLOCK:
        capture.abandon()
    starts = range(0, length or 1, _BLOCK)
    return [[each.part(-1, start, min(_BLOCK, length - start)) for each in lines] for start in starts]


class _Prefixes(Operation):
    x: Floats
    axis: Axis
    method: Text

    is_linear = False

    def _shape(self) -> tuple[int, ...]:
        return reduced_shape(self.x.shape, (self.axis,) if self.method == "prod" else (), True)

    def check(self, dtype: str) -> None:
        if self.method not in METHODS or not 0 <= self.axis < len(self.x.shape):
            raise ValueError(f"there is no {self.method!r} along axis {self.axis} of shape {self.x.shape}")

    def _lines(self, planner: Planner, *others: View) -> Iterator[Sequence[View]]:
        lines = [as_rows(each, self.axis) for each in (planner.apart_from_out(self.x), *others)]
        return tiles(lines, self.x.ndim - 1, min(self.x.shape[self.axis], _BLOCK) + 1)

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self, axis=self.axis + 1)


class Prefixes(_Prefixes, counts_as="exp"):
    """A "prod" is the last of the "cumprod", and keeps its axis."""

    def result(self) -> ShapeDtype:
        return ShapeDtype(self._shape(), type_name(self.x))

    def plan(self, planner: Planner, result: View) -> None:
        method, is_whole = METHODS[self.method], self.method == "prod"
        for x, out in self._lines(planner, result):
            start = None
            for block, *part in _blocks([x] if is_whole else [x, out]):
                states = _prefixes(planner, method.forward, start, block)
                start = _last(planner, states)
                if part:
                    _run(planner, method.value, part, *_fields(states, 1, block.shape[-1]))
            if is_whole and start:
                _run(planner, method.value, [out], *_fields(start, 0, 1))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"x": on.apply(PrefixesGrad(self.x, self.axis, self.method, grads[0]))}


class PrefixesGrad(_Prefixes, counts_as="exp"):
    """It divides by no element, so a zero is like any other."""

    grad: Floats

    def check(self, dtype: str) -> None:
        super().check(dtype)
        if tuple(self.grad.shape) != self._shape():
            raise ValueError(f"grad has shape {self.grad.shape}, but the result has shape {self._shape()}")

    def result(self) -> ShapeDtype:
        return shape_dtype(self.x)

    def plan(self, planner: Planner, result: View) -> None:
        method, grads = METHODS[self.method], planner.apart_from_out(self.grad).broadcast_to(result.shape)
        for lines in self._lines(planner, grads, result):
            blocks, end = _blocks(lines), None
            starts: list[View | None] = [None]
            for x, *_ in blocks[:-1]:
                starts.append(_last(planner, _prefixes(planner, method.forward, starts[-1], x)))
            for (x, grad, out), start in zip(blocks[::-1], starts[::-1], strict=True):
                known = x, grad, *_fields(_prefixes(planner, method.forward, start, x), 0, x.shape[-1])
                after = _prefixes(planner, method.backward, end, *[each.flip(-1) for each in known])
                end = _last(planner, after)
                _run(planner, method.slope, [out], *known, *_fields(after.flip(-1), 1, x.shape[-1]))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        raise NotImplementedError(
            f"{self.method} has no second derivative: write it with log, exp and sum or cumsum instead"
        )
