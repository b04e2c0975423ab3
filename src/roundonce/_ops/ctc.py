"""The loss of connectionist temporal classification, and its gradient.

A path takes one *state* at each time. The states are a target's labels, with a blank before, between and
after them. Sums over paths are kept as float64 logarithms, so that their errors do not grow with their size.
"""

import math
from collections.abc import Collection

from roundonce._core.dtypes import FLOAT64, DType
from roundonce._core.formulas import Value, exp, log1p, where
from roundonce._core.plans import Convert, Gather, Index, Scatter
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.evaluating import PerRow, evaluate, working_type
from roundonce._ops.base.kinds import Flag, Floats, Ids
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner

_NEVER, _REACH = -math.inf, 2  # a path moves on by at most two states


def _log_sum(first: Value, *others: Value, narrow: DType) -> Value:
    top, smaller = first, []
    for each in others:
        smaller.append(where(each < top, each, top))
        top = where(each < top, top, each)
    terms = [exp((each - where(top.equals(_NEVER), 0, top)).to(narrow)) for each in smaller]
    return top + log1p(sum(terms[1:], terms[0])).to(FLOAT64)


def _start(place: Value, start: Value) -> Value:
    return where(place.equals(start + _REACH), place.like(0), _NEVER)


def _step(
    stay: Value,
    move: Value,
    skip: Value,
    label: Value,
    skipped_from: Value,
    score: Value,
    length: Value,
    time: Value,
    onward: Value | None,
    total: Value | None,
    *,
    narrow: DType,
) -> tuple[Value, ...]:
    """Return the sum over the paths that reach each state, and the share of all paths that pass it."""
    before = _log_sum(stay, move, where(label.equals(skipped_from), _NEVER, skip), narrow=narrow)
    after = where(time < length, before + score, stay)
    return (after,) if onward is None or total is None else (after, exp((before + onward - total).to(narrow)))


def _total(blank: Value, label: Value, *, narrow: DType) -> Value:
    return _log_sum(blank, label, narrow=narrow)


def _loss(total: Value, *, zero_infinity: bool) -> Value:
    return where(total.equals(_NEVER), 0, 0 - total) if zero_infinity else 0 - total


def _slope(
    score: Value, share: Value, grad: Value, total: Value, time: Value, length: Value, *, zero_infinity: bool
) -> Value:
    slope = where(total.equals(_NEVER), 0 if zero_infinity else math.nan, (exp(score) - share) * grad)
    return where(time < length, slope, 0)


def _at(array: View, time: int) -> View:
    return array.part(0, time % array.shape[0], 1).permute((1, 2))


class _Paths:
    """Its sums have a margin of `_REACH` states on both sides, which no path takes."""

    def __init__(self, planner: Planner, call: "_Ctc") -> None:
        self._planner, self._call = planner, call
        (self._times, rows, classes), self._shape = call.scores.shape, call.states.shape
        self.narrow, self._wide = working_type(call.scores.dtype), (rows, self._shape[1] + 2 * _REACH)
        examples = Index("examples", planner.positions(self._shape, 0), rows)
        self.keys = planner.locate(self._shape, examples, Index("targets", call.states, classes))
        self._scores = planner.empty((self._times, *self._shape), call.scores.dtype)
        planner.backend.gather(
            Gather(self._scores.permute((1, 2, 0)), call.scores.permute((1, 2, 0)), self.keys)
        )
        self._labels = planner.empty(self._wide, FLOAT64)
        planner.backend.convert(Convert(self._labels, planner.constant(-1, self._wide)))
        planner.backend.convert(Convert(self._states(self._labels), call.states))

    def _states(self, array: View, shift: int = 0) -> View:
        return array.part(1, _REACH + shift, self._shape[1])

    def _sums(self, count: int, time: int, start: View) -> View:
        planner, shape = self._planner, (count, *self._wide)
        sums, places = planner.empty(shape, FLOAT64), planner.positions(self._wide, 1)
        planner.backend.convert(Convert(sums, planner.constant(_NEVER, shape)))
        evaluate(
            planner, _start, [_at(sums, time)], self._wide, places, PerRow(start, FLOAT64), working=FLOAT64
        )
        return sums

    def _advance(
        self, old: View, outs: list[View], time: int, way: int, *others: View | PerRow | None
    ) -> None:
        sums = [self._states(old, -way * distance) for distance in range(_REACH + 1)]
        labels = self._states(self._labels), self._states(self._labels, -way * _REACH)
        now = _at(self._scores, time), PerRow(self._call.lengths, FLOAT64), time
        arguments = *sums, *labels, *now, *others
        evaluate(self._planner, _step, outs, self._shape, *arguments, working=FLOAT64, narrow=self.narrow)

    def onward(self, kept: int) -> tuple[View, View]:
        """Return the sums over the paths from each state on, at the first `kept` times, and the total."""
        sums = self._sums(kept, self._times, self._call.ends)
        for time in reversed(range(self._times)):
            self._advance(_at(sums, time + 1), [self._states(_at(sums, time))], time, -1, None, None)
        total = self._planner.empty(self._shape[:1], FLOAT64)
        firsts = [self._states(_at(sums, 0), state).permute((0,)) for state in (0, 1)]
        evaluate(self._planner, _total, [total], total.shape, *firsts, working=FLOAT64, narrow=self.narrow)
        return sums, total

    def shares(self) -> tuple[View, View]:
        """Return each state's probability at each time, and the sum over all paths."""
        onward, total = self.onward(self._times + 1)
        sums = self._sums(2, 0, self._planner.constant(0, total.shape))
        shares = self._planner.empty(self._scores.shape, self.narrow)
        for time in range(self._times):
            outs = [self._states(_at(sums, time + 1)), _at(shares, time)]
            self._advance(
                _at(sums, time), outs, time, 1, self._states(_at(onward, time)), PerRow(total, FLOAT64)
            )
        return shares, total


class _Ctc(Operation):
    scores: Floats  # log-probabilities, by time, row and class
    states: Ids  # each row's
    lengths: Ids  # each row's count of times
    ends: Ids  # the place of each row's last state
    zero_infinity: Flag

    is_linear = False

    def check(self, dtype: str) -> None:
        scores, states = tuple(self.scores.shape), tuple(self.states.shape)
        if len(scores) != 3 or len(states) != 2 or states[0] != scores[1] or not states[1]:
            raise ValueError(f"scores has shape {scores}, which does not fit states of shape {states}")
        for name, array in self.named_arrays()[2:]:
            if tuple(array.shape) != states[:1]:
                raise ValueError(f"{name} has shape {tuple(array.shape)}, but there are {states[0]} rows")


class CtcLoss(_Ctc, counts_as="exp"):
    def result(self) -> ShapeDtype:
        return ShapeDtype((self.scores.shape[1],), type_name(self.scores))

    def plan(self, planner: Planner, result: View) -> None:
        paths, how = _Paths(planner, self), self.zero_infinity
        evaluate(
            planner,
            _loss,
            [result],
            result.shape,
            paths.onward(2)[1],
            working=paths.narrow,
            zero_infinity=how,
        )

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        fields = self.scores, self.states, self.lengths, self.ends, self.zero_infinity
        return {"scores": on.apply(CtcLossGrad(*fields, grads[0]))}


class CtcLossGrad(_Ctc, counts_as="exp"):
    """As in the frameworks, it is the gradient by the logits whose `log_softmax` the scores are."""

    grad: Floats

    def result(self) -> ShapeDtype:
        return shape_dtype(self.scores)

    def plan(self, planner: Planner, result: View) -> None:
        paths, shape = _Paths(planner, self), result.shape
        (shares, total), narrow = paths.shares(), paths.narrow
        is_in_place = result.dtype is narrow and not planner.is_out(result)
        by_class = result if is_in_place else planner.empty(shape, narrow)
        planner.backend.scatter(
            Scatter(by_class.permute((1, 2, 0)), None, shares.permute((1, 2, 0)), paths.keys, "sum")
        )
        grad, lengths = planner.apart_from_out(self.grad), planner.apart_from_out(self.lengths)
        times = PerRow(planner.positions(shape[:2], 0), FLOAT64), PerRow(lengths, FLOAT64)
        arguments = self.scores, by_class, PerRow(grad, narrow), PerRow(total, narrow), *times
        evaluate(
            planner, _slope, [result], shape, *arguments, working=narrow, zero_infinity=self.zero_infinity
        )

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        raise NotImplementedError("the gradient of ctc_loss has no derivative of its own")
