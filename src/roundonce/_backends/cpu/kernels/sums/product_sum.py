"""Plain sums of products, in vectors. Factors have at most 32 bits, so each product is exact in float64.

These are accumulate kernels, as in `plain_sum`. Each term has a strip of factors, `factor_step` bytes apart,
at its address in `factors`. A bounded kernel also leaves in `bounds` the most that each sum can have lost:
2**-53 of its products' magnitudes for each addition that one of them goes through.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from roundonce._backends.cpu.compiler.intrinsics import multiply_add, prefetch_bytes
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints
from roundonce._backends.cpu.compiler.vectors import F64, I64, Vec, concatenate, constant, load, store, traced
from roundonce._backends.cpu.jobs import Spacing
from roundonce._backends.cpu.kernels.conversions.formats import element_type, to_term
from roundonce._core.dtypes import FLOAT64, DType

_WIDE, _NARROW = 16, 8  # lanes
_SIDE_BY_SIDE = 8  # terms
_TERMS_AHEAD = 16
_AHEAD_BYTES = 3072  # within a strip
_ROUNDING = 2.0**-53


class _Operand(NamedTuple):
    dtype: DType
    spacing: Spacing

    def read(self, address: Vec, step: Vec, count: int) -> Vec:
        if self.spacing == "repeated" and count > 1:
            return self.read(address, step, 1).spread(count)
        is_gapless = self.spacing == "gapless"
        if count > _NARROW:
            stride = step.like(self.dtype.size) if is_gapless else step
            return concatenate([self.read(address + stride * i, step, _NARROW) for i in (0, _NARROW)])
        values = load(address, element_type(self.dtype), count, None if is_gapless else step)
        return to_term(values, self.dtype, FLOAT64)

    def fetch(self, address: Vec, count: int) -> None:
        if self.spacing == "gapless":
            prefetch_bytes(address, count * self.dtype.size)


def _steps(source: _Operand, factor: _Operand, count: int) -> tuple[Any, ...]:
    """Return how to prefetch `count` lanes, make zeros for them, and read each operand."""

    @traced
    def fetch(at: Vec, factor_at: Vec) -> None:
        source.fetch(at, count)
        factor.fetch(factor_at, count)

    return (
        fetch,
        traced(lambda: constant(0, F64, count)),
        traced(lambda at, step: source.read(at, step, count)),
        traced(lambda at, step: factor.read(at, step, count)),
    )


_plus = traced(lambda totals, a, b: multiply_add(a, b, totals))
_total = traced(lambda totals: totals.total())


@traced
def _plus_magnitude(magnitudes: Vec, a: Vec, b: Vec) -> Vec:
    """LLVM drops this from a kernel that leaves no bound."""
    return magnitudes + ((a * b).to("bitcast", I64) & 2**63 - 1).to("bitcast", F64)


@traced
def _add_to(sums: Vec, totals: Vec, scale: Vec) -> None:
    store(sums, load(sums, F64, totals.count) + totals * scale)


def _columns_helper(source: _Operand, factor: _Operand, count: int, is_bounded: bool) -> Any:
    """Build a helper that adds some terms to as many whole vectors of columns as fit."""
    fetch, zeros, read_source, read_factor = _steps(source, factor, count)

    @helper
    def add_columns(
        sums: Floats,
        bounds: Floats,
        scale: float,
        terms: Ints,
        factors: Ints,
        length: int,
        width: int,
        step: int,
        factor_step: int,
        column: int,
    ) -> int:
        while column + count <= width:
            totals, magnitudes = zeros(), zeros()
            offset, factor_offset = column * step, column * factor_step
            for term in range(length):
                fetch(terms[term + _TERMS_AHEAD] + offset, factors[term + _TERMS_AHEAD] + factor_offset)
                a = read_source(terms[term] + offset, step)
                b = read_factor(factors[term] + factor_offset, factor_step)
                totals, magnitudes = _plus(totals, a, b), _plus_magnitude(magnitudes, a, b)
            _add_to(sums + column, totals, 1.0)
            if is_bounded:
                _add_to(bounds + column, magnitudes, scale)
            column += count
        return column

    return add_columns


def rows_kernel(
    source: DType, source_spacing: Spacing, factor: DType, factor_spacing: Spacing, is_bounded: bool
) -> Callable[..., None]:
    """Each row has `width` sums, one for each column of its terms."""
    operands = _Operand(source, source_spacing), _Operand(factor, factor_spacing)
    wide, narrow, single = (_columns_helper(*operands, count, is_bounded) for count in (_WIDE, 4, 1))

    def add_rows(
        sums: Floats,
        terms: Ints,
        lengths: Ints,
        starts: Ints,
        rows: int,
        width: int,
        step: int,
        resumes: int,
        factors: Ints,
        factor_step: int,
        bounds: Floats,
    ) -> None:
        for lane in range(rows * width):
            sums[lane] = 0.0
            if is_bounded:
                bounds[lane] = 0.0
        for row in range(rows):
            additions = _SIDE_BY_SIDE + 1 + (starts[row + 1] - starts[row]) // _SIDE_BY_SIDE
            results = sums + row * width, bounds + row * width, additions * _ROUNDING
            for first in range(starts[row], starts[row + 1], _SIDE_BY_SIDE):
                length = min(_SIDE_BY_SIDE, starts[row + 1] - first)
                group = terms + first, factors + first, length, width, step, factor_step
                single(*results, *group, narrow(*results, *group, wide(*results, *group, 0)))

    return add_rows


def runs_kernel(
    source: DType, source_spacing: Spacing, factor: DType, factor_spacing: Spacing, is_bounded: bool
) -> Callable[..., None]:
    """Each row has one sum, of all the elements of its terms."""
    operands = _Operand(source, source_spacing), _Operand(factor, factor_spacing)
    fetch, zeros, read_source, read_factor = _steps(*operands, _WIDE)
    _, _, read_one, read_one_factor = _steps(*operands, 1)

    def add_strips(
        sums: Floats,
        terms: Ints,
        lengths: Ints,
        starts: Ints,
        rows: int,
        width: int,
        step: int,
        resumes: int,
        factors: Ints,
        factor_step: int,
        bounds: Floats,
    ) -> None:
        for row in range(rows):
            totals, magnitudes, total, magnitude = zeros(), zeros(), 0.0, 0.0
            additions = 5  # that join the lanes
            for term in range(starts[row], starts[row + 1]):
                at, factor_at, length = terms[term], factors[term], lengths[term]
                for _ in range(length // _WIDE):
                    fetch(at + _AHEAD_BYTES, factor_at + _AHEAD_BYTES)
                    a, b = read_source(at, step), read_factor(factor_at, factor_step)
                    totals, magnitudes = _plus(totals, a, b), _plus_magnitude(magnitudes, a, b)
                    at, factor_at = at + _WIDE * step, factor_at + _WIDE * factor_step
                for i in range(length % _WIDE):
                    product = read_one(at + i * step, 0) * read_one_factor(factor_at + i * factor_step, 0)
                    total, magnitude = total + product, magnitude + abs(product)
                additions += length // _WIDE + length % _WIDE
            sums[row] = _total(totals) + total
            if is_bounded:
                bounds[row] = (_total(magnitudes) + magnitude) * (additions * _ROUNDING)

    return add_strips
