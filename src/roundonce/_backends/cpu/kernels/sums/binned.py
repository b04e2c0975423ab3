"""The binned accumulator: exact sums, in vectors, of values that float32 holds.

Bin `k` is a float64 that holds a multiple of its unit, `2**(40 * k - 149)`, and bins lie `PITCH` apart. A
term leaves in each bin, from the top, what rounding to that unit keeps of it. That is at most 2**39 units, so
4,000 terms fit between carries. An infinity or a NaN ends up in the top bin, and the rest then mean nothing.
"""

from typing import Any

from roundonce._backends.cpu.compiler.intrinsics import hidden_one, multiply_add
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats
from roundonce._backends.cpu.compiler.vectors import F64, Vec, load, store, traced, where
from roundonce._backends.cpu.jobs import BINS, PITCH
from roundonce._backends.cpu.kernels.double_double import power_of_two
from roundonce._backends.cpu.kernels.sums.plain_sum import NARROW, WIDE

MOST_TERMS = 2048  # between carries
_BELOW_TOP = BINS - 2  # the top bin is beyond float32's range, and takes only carries


@helper
def _offset(k: int) -> float:
    """Beside this, the last bit of a float64 is worth the unit of bin `k`."""
    offset: float = 1.5 * power_of_two(40 * k - 149 + 52)
    return offset


@traced
def _take(totals: Vec, values: Vec, offset: Vec) -> Vec:
    """Add some values to totals that include the offset, and leave in their place what was rounded off."""
    terms = load(values, F64, totals.count)
    rounded = totals + terms
    rest = multiply_add(totals - rounded, hidden_one(), terms)
    store(values, where(rest < offset, rest, rest.like(offset)))  # an infinity would leave a NaN
    return rounded


def _columns_taker(lanes: int) -> Any:
    resume = traced(lambda sums, offset: load(sums, F64, lanes) + offset)
    save = traced(lambda sums, totals, offset: store(sums, totals - offset))

    @helper
    def take_columns(sums: Floats, offset: float, values: Floats, terms: int, column: int, width: int) -> int:
        while column + lanes <= width:
            totals = resume(sums + column, offset)
            for term in range(terms):
                totals = _take(totals, values + (term * width + column), offset)
            save(sums + column, totals, offset)
            column += lanes
        return column

    return take_columns


_wide, _narrow, _single = map(_columns_taker, (WIDE, NARROW, 1))
_spread = traced(lambda offset: offset.spread(WIDE))
_total = traced(lambda totals, offset: (totals - offset).total())


@helper
def _take_rows(bins: Floats, k: int, values: Floats, terms: int, width: int) -> None:
    work = bins + k * PITCH, _offset(k), values, terms
    _single(*work, _narrow(*work, _wide(*work, 0, width), width), width)


@helper
def clear(bins: Floats, lanes: int) -> None:
    for k in range(BINS):
        for lane in range(lanes):
            bins[k * PITCH + lane] = 0.0


@helper
def carry(bins: Floats, lanes: int) -> None:
    for k in range(1, BINS):
        _take_rows(bins, k, bins + (k - 1) * PITCH, 1, lanes)


@helper
def add_rows(bins: Floats, values: Floats, terms: int, width: int) -> None:
    """Add each column of gapless values to a lane, using them up."""
    for k in range(_BELOW_TOP, -1, -1):
        _take_rows(bins, k, values, terms, width)


@helper
def add_strip(bins: Floats, values: Floats, count: int) -> None:
    """Add all the values to one lane, using them up. They must have room for a whole last vector."""
    for i in range(count, -(-count // WIDE) * WIDE):
        values[i] = 0.0
    for k in range(_BELOW_TOP, -1, -1):
        offset = _offset(k)
        totals = _spread(offset)
        for first in range(0, count, WIDE):
            totals = _take(totals, values + first, offset)
        bins[k * PITCH] += _total(totals, offset)


@helper
def merge(bins: Floats, other: Floats, pitch: int, lanes: int) -> None:
    for k in range(BINS):
        for lane in range(lanes):
            bins[k * PITCH + lane] += other[k * pitch + lane]
    carry(bins, lanes)
