"""What is done to the rows of a block besides arithmetic: looking elements up, and reducing them."""

import math
from collections.abc import Callable

from llvmlite import ir

from roundonce._backends.cpu.compiler import fpu
from roundonce._backends.cpu.compiler.intrinsics import address_of, floats, on_stack, prefetch
from roundonce._backends.cpu.compiler.loops import repeat
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Ints
from roundonce._backends.cpu.compiler.vectors import (
    F32,
    F64,
    I32,
    I64,
    Vec,
    constant,
    join,
    load,
    magnitude,
    store,
    traced,
    where,
)
from roundonce._backends.cpu.formula_jobs import FORMULA_LANES, FormulaJob
from roundonce._backends.cpu.kernels import superaccumulator
from roundonce._backends.cpu.kernels.conversions.formats import element_type
from roundonce._backends.cpu.kernels.products.bounds import FLOAT64_UNIT
from roundonce._backends.cpu.kernels.products.simd import LANES, cut, larger, largest_lane, tree_sum, zeros
from roundonce._core.dtypes import DType

_PIECE = 4096  # terms
_ROUNDINGS = _PIECE // FORMULA_LANES + 8  # in a piece, and to join its lanes and divide
_SAFE_DIVISOR = 2**28
_TOGETHER = 16  # lookups
_AHEAD_BYTES = 2048


def lookup_kernel(source: DType, result: DType) -> Callable[..., None]:
    """It takes lists of strips, as a convert kernel does."""

    @traced
    def look_up_strip(to: Vec, at: Vec, width: Vec, to_step: Vec, step: Vec, table: Vec) -> None:
        def look_up(count: int, to_step: Vec, step: Vec, first: Vec) -> None:
            prefetch(at + first * step + _AHEAD_BYTES)
            places = [
                load(at + (first + i) * step, element_type(source), 1).to("zext", I64) for i in range(count)
            ]
            found = [load(table + place * result.size, element_type(result), 1) for place in places]
            store(to + first * to_step, join(found) if count > 1 else found[0])

        gapless = where(
            to_step.equals(result.size) & step.equals(source.size), width & -_TOGETHER, width.like(0)
        )
        sizes = width.like(result.size), width.like(source.size)
        repeat(0, gapless, _TOGETHER, lambda first: look_up(_TOGETHER, *sizes, first))
        repeat(gapless, width, 1, lambda first: look_up(1, to_step, step, first))

    def look_up_rows(
        targets: Ints, sources: Ints, rows: int, width: int, to_step: int, step: int, table: int
    ) -> None:
        for row in range(rows):
            look_up_strip(targets[row], sources[row], width, to_step, step, table)

    return look_up_rows


def _fold(row: Vec, count: Vec, padding: float, add: Callable[..., list[Vec]], state: list[Vec]) -> list[Vec]:
    """Go through float32 values, with `padding` in place of what lies past the last."""
    whole = count & -FORMULA_LANES
    lanes = Vec(ir.Constant(ir.VectorType(I32, FORMULA_LANES), list(range(FORMULA_LANES))))

    def read(i: Vec) -> Vec:
        return load(row + i * 4, F32, FORMULA_LANES)

    def add_last(i: Vec, *old: Vec) -> list[Vec]:
        return add(
            where(lanes < (count - i).to("trunc", I32), read(i), constant(padding, F32, FORMULA_LANES)), *old
        )

    state = repeat(0, whole, FORMULA_LANES, lambda i, *old: add(read(i), *old), state)
    return repeat(whole, count, FORMULA_LANES, add_last, state)


@traced
def row_max(row: Vec, count: Vec) -> Vec:
    def add(values: Vec, peaks: Vec, nans: Vec) -> list[Vec]:
        return [larger(values, peaks), nans | values.differs(values).to("sext", I32)]

    start = [constant(-math.inf, F32, FORMULA_LANES), constant(0, I32, FORMULA_LANES)]
    peaks, nans = _fold(row, count, -math.inf, add, start)
    return where(nans.total().differs(0), math.nan, largest_lane(peaks) + 0.0).to("fpext", F64)


def _sum_piece(row: Vec, count: Vec, sizes_to: Vec | None) -> Vec:
    def add(values: Vec, sizes: Vec, *sums: Vec) -> list[Vec]:
        wide = [each.to("fpext", F64) for each in cut(values, LANES)]
        return [sizes + magnitude(values) if sizes_to else sizes, *map(Vec.__add__, sums, wide)]

    start = [constant(0.0, F32, FORMULA_LANES), *[zeros()] * (FORMULA_LANES // LANES)]
    sizes, *sums = _fold(row, count, 0.0, add, start)
    if sizes_to:
        store(sizes_to, load(sizes_to, F64, 1) + sizes.total().to("fpext", F64))
    return tree_sum(sums).total()


_sum_with_sizes = traced(lambda row, count, sizes: _sum_piece(row, count, address_of(sizes)))
_plain_sum = traced(lambda row, count: _sum_piece(row, count, None))
_float32_bits = traced(lambda value: value.to("fptrunc", F32).to("bitcast", I32).to("zext", I64))
_float32_at = traced(lambda address: load(address, F32, 1).to("fpext", F64))
store_float32 = traced(lambda address, value: store(address, value.to("fptrunc", F32)))


@helper
def _exact_sum(job: FormulaJob, row: int, count: int, divisor: int, limbs: Ints) -> float:
    fpu.clear_rounded()
    floats(address_of(limbs))[0] = _plain_sum(row, count)
    if not fpu.has_rounded() and job.trusts_flag and divisor < _SAFE_DIVISOR:
        plain: float = floats(address_of(limbs))[0] / divisor
        return plain
    for i in range(job.rounding.limbs):
        limbs[i] = 0
    for first in range(0, count, _PIECE):
        for i in range(first, min(first + _PIECE, count)):
            significand, exponent = superaccumulator.split(_float32_at(row + 4 * i))
            superaccumulator.add(limbs, significand, exponent - job.rounding.lowest_exponent)
        superaccumulator.carry(limbs, job.rounding.limbs)
    return superaccumulator.result(limbs, divisor, job.rounding)


@helper
def row_sum(job: FormulaJob, row: int, count: int, divisor: int, limbs: Ints) -> float:
    """Return a float64 that rounds to float32 as the exact sum over `divisor` does."""
    total, sizes = 0.0, floats(address_of(on_stack(0)))
    for first in range(0, count, _PIECE):
        total += _sum_with_sizes(row + 4 * first, min(_PIECE, count - first), sizes)
    # The sizes were summed in float32, which loses less than a thousandth.
    bound = sizes[0] * (_ROUNDINGS + count // _PIECE) * (1.01 * FLOAT64_UNIT)
    is_decided = _float32_bits((total - bound) / divisor) == _float32_bits((total + bound) / divisor)
    if is_decided or not abs(total) < math.inf:
        return total / divisor
    return _exact_sum(job, row, count, divisor, limbs)
