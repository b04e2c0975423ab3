"""Plain sums in vectors. The caller asks the processor whether any of it rounded.

Every accumulate kernel takes the same arguments. Row `r` has the terms from `starts[r]` up to
`starts[r + 1]`; a term is a strip of elements `step` bytes apart, at the address in `terms`. The list goes on
for `AHEAD` entries more, which are only prefetched. Only `product_sum` reads the last three arguments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from roundonce._backends.cpu import target
from roundonce._backends.cpu.compiler.intrinsics import (
    address_of,
    hidden_one,
    multiply_add,
    prefetch,
    prefetch_bytes,
)
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Ints
from roundonce._backends.cpu.compiler.vectors import (
    F32,
    F64,
    I32,
    I64,
    Vec,
    concatenate,
    constant,
    join,
    load,
    magnitude,
    store,
    traced,
    where,
)
from roundonce._backends.cpu.kernels.conversions.formats import element_type, to_term
from roundonce._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType

WIDE, NARROW = 32, 8  # lanes
AHEAD = 32
_LONG_TERMS_AHEAD = 16
_SIDE_BY_SIDE = 8  # terms
AHEAD_BYTES = 6144  # within a strip
_SHORT_TERM = 256  # bytes; such terms are soon used up, so are fetched from further ahead


class _Terms(NamedTuple):
    """How one type's elements are added to vectors of sums."""

    source: DType
    accumulator: DType
    may_reorder: bool
    takes_magnitudes: bool = False

    @property
    def element(self) -> Any:
        return element_type(self.accumulator) if self.accumulator.is_float else I64

    def _are_paired(self, count: int) -> bool:
        """A 32-bit word holds two bfloat16 values. It is quickest to part them with a shift and a mask."""
        return self.may_reorder and self.source is BFLOAT16 and self.accumulator is FLOAT64 and count == WIDE

    def read(self, address: Vec, count: int, step: Vec | None = None) -> Vec:
        """The lanes may be out of order, until `in_order`."""
        if count == WIDE and self.source is FLOAT16 and self.accumulator is FLOAT64:
            # Read whole, the vector would have to be cut up again between its two conversions.
            return concatenate([self.read(address + 2 * lane, NARROW) for lane in range(0, WIDE, NARROW)])
        if not self._are_paired(count):
            values = load(address, element_type(self.source), count, step)
            return to_term(values, self.source, self.accumulator)
        words = [load(address + 4 * NARROW * half, I32, NARROW) for half in range(2)]
        parts = [part for word in words for part in (word << 16, word & -(1 << 16))]
        return concatenate([part.to("bitcast", F32).to("fpext", F64) for part in parts])

    def in_order(self, sums: Vec) -> Vec:
        if not self._are_paired(sums.count):
            return sums
        return sums.pick([i // 16 * 16 + i % 2 * NARROW + i % 16 // 2 for i in range(WIDE)])

    def add(self, sums: Vec, values: Vec, weight: Vec | None = None) -> Vec:
        if self.takes_magnitudes:
            values, weight = magnitude(values), weight and magnitude(weight)
        if weight is not None:
            return multiply_add(values, weight, sums)
        if self.accumulator is FLOAT64 and target.HAS_AVX512:
            # On Zen 5 an addition would queue behind the conversions, while the multipliers stand idle.
            # Zen 3, with AVX2, is faster adding.
            return multiply_add(values, hidden_one(), sums)
        return sums + values


def _columns_helper(kind: _Terms, lanes: int, is_gapless: bool, is_weighted: bool) -> Any:
    """Build a helper that adds some terms to as many whole vectors of columns as fit."""
    size, sum_size = kind.source.size, kind.accumulator.size if kind.accumulator.is_float else 8
    zeros = traced(lambda: constant(0, kind.element, lanes))
    save = traced(lambda sums, totals: store(sums, kind.in_order(totals)))
    add_to = traced(lambda sums, totals: store(sums, kind.in_order(totals) + load(sums, kind.element, lanes)))
    fetch = traced(lambda address: prefetch_bytes(address, lanes * size))

    @traced
    def plus(totals: Vec, address: Vec, step: Vec, weight: Vec) -> Vec:
        values = kind.read(address, lanes, None if is_gapless else step)
        return kind.add(totals, values, load(weight, F64, 1) if is_weighted else None)

    @helper
    def add_columns(
        sums: int, terms: Ints, weights: Ints, count: int, column: int, width: int, step: int, is_first: bool
    ) -> int:
        upcoming = terms + (AHEAD if width * size <= _SHORT_TERM else _LONG_TERMS_AHEAD)
        while column + lanes <= width:
            totals = zeros()
            for term in range(count):
                fetch(upcoming[term] + column * step)
                if column == 0:  # a term that begins within a cache line ends in one more
                    prefetch(upcoming[term] + (width * step - 1))
                totals = plus(totals, terms[term] + column * step, step, weights + term)
            if is_first:
                save(sums + column * sum_size, totals)
            else:
                add_to(sums + column * sum_size, totals)
            column += lanes
        return column

    return add_columns


def rows_kernel(
    source: DType, accumulator: DType, takes_magnitudes: bool = False, is_weighted: bool = False
) -> Callable[..., None]:
    """Each row has `width` sums, one for each column of its terms, in `width` words of `sums`."""
    # In narrower registers, putting the lanes back in order costs more than it saves.
    size, kind = source.size, _Terms(source, accumulator, target.HAS_AVX512, takes_magnitudes)
    wide, narrow, spaced, single = (
        _columns_helper(kind, lanes, is_gapless, is_weighted)
        for lanes, is_gapless in [(WIDE, True), (NARROW, True), (NARROW, False), (1, True)]
    )

    def add_rows(
        sums: Ints, terms: Ints, weights: Ints, starts: Ints, rows: int, width: int, step: int, resumes: int
    ) -> None:
        for row in range(rows):
            for first in range(starts[row], starts[row + 1], _SIDE_BY_SIDE):
                group = (
                    address_of(sums + row * width),
                    terms + first,
                    weights + first,
                    min(_SIDE_BY_SIDE, starts[row + 1] - first),
                )
                is_first = first == starts[row] and not resumes
                if step == size:
                    column = narrow(*group, wide(*group, 0, width, size, is_first), width, size, is_first)
                else:
                    column = spaced(*group, 0, width, step, is_first)
                single(*group, column, width, step, is_first)

    return add_rows


def weighted_rows_kernel(
    source: DType, accumulator: DType, takes_magnitudes: bool = False
) -> Callable[..., None]:
    return rows_kernel(source, accumulator, takes_magnitudes, is_weighted=True)


def last_lanes(values: Vec, count: Vec) -> Vec:
    """Make all other lanes zero."""
    from_end = join([constant(lane, I64) for lane in reversed(range(values.count))])
    return where(from_end < count, values, values.like(0))


def runs_kernel(source: DType, accumulator: DType, takes_magnitudes: bool = False) -> Callable[..., None]:
    """Each row has one sum, of all the elements of its terms.

    A strip's last vector overlaps what comes before it in its run, which is longer than a vector.
    """
    # A bound has room for float32's roundings, and vectors of that have twice the lanes.
    is_rough = takes_magnitudes and source.is_float
    size, kind = source.size, _Terms(source, FLOAT32 if is_rough else accumulator, True, takes_magnitudes)
    wide_zeros, narrow_zeros = (
        traced(lambda lanes=lanes: constant(0, kind.element, lanes)) for lanes in (WIDE, NARROW)
    )
    plus = traced(lambda totals, address: kind.add(totals, kind.read(address, totals.count)))
    plus_spaced = traced(lambda totals, address, step: kind.add(totals, kind.read(address, NARROW, step)))
    fetch = traced(lambda address: prefetch_bytes(address + AHEAD_BYTES, WIDE * size))

    @traced
    def plus_last(totals: Vec, end: Vec, step: Vec, count: Vec) -> Vec:
        return kind.add(totals, last_lanes(kind.read(end - step * NARROW, NARROW, step), count))

    @traced
    def plus_last_gapless(totals: Vec, end: Vec, count: Vec) -> Vec:
        return kind.add(totals, last_lanes(kind.read(end - size * NARROW, NARROW), count))

    @traced
    def save(to: Vec, wide: Vec, narrow: Vec) -> None:
        parts = [wide.pick(list(range(first, first + NARROW))) for first in range(0, WIDE, NARROW)]
        total = ((parts[0] + parts[1]) + (parts[2] + parts[3]) + narrow).total()
        store(to, total.to("fpext", F64) if is_rough else total)

    def add_strips(
        sums: Ints, terms: Ints, lengths: Ints, starts: Ints, rows: int, width: int, step: int, resumes: int
    ) -> None:
        for row in range(rows):
            wide, narrow = wide_zeros(), narrow_zeros()
            for term in range(starts[row], starts[row + 1]):
                at, left = terms[term], lengths[term]
                while step == size and left >= WIDE:
                    fetch(at)
                    wide, at, left = plus(wide, at), at + WIDE * size, left - WIDE
                while left >= NARROW:
                    narrow = plus(narrow, at) if step == size else plus_spaced(narrow, at, step)
                    at, left = at + NARROW * step, left - NARROW
                if left and step == size:
                    narrow = plus_last_gapless(narrow, at + left * size, left)
                elif left:
                    narrow = plus_last(narrow, at + left * step, step, left)
            save(sums + row, wide, narrow)

    return add_strips
