"""Products that leave out the terms which a mask hides.

A hidden term has a weight of 0, which does not cancel an infinity or a NaN. So those are taken out of the
operand, and two more products count the ones that each result sees.
"""

import math
from collections.abc import Callable

from roundonce._core.dtypes import FLOAT32, INT64
from roundonce._core.formulas import Value, row_max, where
from roundonce._core.views import View
from roundonce._ops.base.evaluating import evaluate
from roundonce._ops.base.planner import Planner
from roundonce._ops.products import Matmul

_NO_WEIGHT = 2.0**60  # more than any count


def mark(weight: Value) -> Value:
    """Return what a term that is seen counts for. An infinity times a weight of 0 is NaN."""
    return where(weight > 0, weight.like(1), _NO_WEIGHT)


def _has_flaw(x: Value) -> Value:
    return where(row_max(x * 0).equals(0), x.like(0), 1)


def _split(x: Value) -> tuple[Value, Value, Value]:
    """A NaN counts as an infinity of both signs."""
    zero = x.like(0)
    return where(abs(x) < math.inf, x, 0), where(x < math.inf, zero, 1), where(x > -math.inf, zero, 1)


def _joined(total: Value, rising: Value, falling: Value) -> Value:
    infinity, count = total.like(math.inf), rising + falling
    signed = where(rising > 0, infinity, 0) - where(falling > 0, infinity, 0)
    return where(count.equals(0), total, where((count < _NO_WEIGHT) & total.equals(total), signed, math.nan))


def _may_have_flaws(planner: Planner, array: View) -> bool:
    if not array.size:
        return False
    flags = planner.empty(array.shape[:-1], INT64)
    evaluate(planner, _has_flaw, [flags], array.shape, array)
    return not planner.is_known_to_be_zero(flags)


def multiply(planner: Planner, out: View, a: View, b: View) -> None:
    a = a.broadcast_to((*out.shape[:-2], *a.shape[-2:]))
    Matmul(a, b, None, FLOAT32.name).plan(planner, out)


class Factor:
    """The right operand of such products."""

    def __init__(self, planner: Planner, array: View, is_masked: bool) -> None:
        self._planner, self._parts = planner, [array]
        self.needs_marks = is_masked and _may_have_flaws(planner, array)
        if self.needs_marks:
            self._parts = [planner.empty(array.shape, array.dtype) for _ in range(3)]
            evaluate(planner, _split, self._parts, array.shape, array)

    def weigh(self, out: View, weights: View, marks: View | None, rows_of: Callable[[View], View]) -> None:
        """Multiply `weights` by some rows. `marks` holds 0 for a hidden term, and else its `mark`."""
        finite, *signs = map(rows_of, self._parts)
        multiply(self._planner, out, weights, finite)
        if signs:
            assert marks is not None
            counts = [self._planner.empty(out.shape, FLOAT32) for _ in signs]
            for count, flags in zip(counts, signs, strict=True):
                multiply(self._planner, count, marks, flags)
            evaluate(self._planner, _joined, [out], out.shape, out, *counts)
