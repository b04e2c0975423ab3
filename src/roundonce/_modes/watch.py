"""How a `watch` measures a result, and tells the open reports."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from roundonce._core.report import Row, Unchecked
from roundonce._core.shape_dtype import Array
from roundonce._modes.report import Report

Origin: TypeAlias = tuple[str, str, str]  # the running module, the user's line, and the gradient's node
# A result and its exact value, as pairs of float64 arrays with one axis. They may be any framework's.
Pieces: TypeAlias = Iterable[tuple[Array, Array]]


def _length(values: Array) -> float:
    return math.sqrt(values @ values)


def relative_error(pieces: Pieces) -> float:
    """Return the length of the error over that of the exact answer. An infinity or NaN may be right."""
    error = size = 0.0
    with np.errstate(all="ignore"):
        for found, wanted in pieces:
            miss, length = _length(wanted - found), _length(wanted)
            if not math.isfinite(miss + length):
                is_wrong = (found != wanted) & ((found == found) | (wanted == wanted))
                miss, length = _length((wanted - found)[is_wrong]), _length(wanted[abs(wanted) < math.inf])
            error, size = math.hypot(error, miss), math.hypot(size, length)
    return error and (error / size if size and math.isfinite(error) else math.inf)


def row(
    kind: type[Row],
    operator: str,
    origin: Origin,
    terms: Array,
    result: Array,
    best: Array,
    beside_exact: Callable[[Array], Pieces],
) -> Row:
    """`best` is the exact value rounded once."""
    error, one_rounding = (relative_error(beside_exact(each)) for each in (result, best))
    return kind(
        operator, result.dtype, tuple(terms.shape), tuple(result.shape), *origin, error, one_rounding, 1
    )


def add(reports: Sequence[Report], rows: Iterable[Row], mending: Collection[Report]) -> None:
    """`mending` are the reports whose patch takes the call."""
    for each in rows:
        for report in reports:
            report._add(each, report in mending)
            if report in mending and each.one_rounding == math.inf:  # the right answer overflows too
                report._add(each, False)


def skip(reports: Sequence[Report], operator: str, reason: str, origin: Origin) -> None:
    for report in reports:
        report._skip(Unchecked(operator, reason, *origin, 0))
