"""A batch's running sums: a double-double for each lane and, once a block needs one, a binned accumulator."""

import math

from roundonce._backends.cpu.compiler import fpu
from roundonce._backends.cpu.compiler.intrinsics import (
    address_of,
    call,
    floats,
    fused_multiply_add,
    ints,
    prefetch,
    wrapping_add,
)
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats
from roundonce._backends.cpu.jobs import BINS, BLOCK, DOUBLE_DOUBLE_PARTS, PITCH, SumJob
from roundonce._backends.cpu.kernels import double_double
from roundonce._backends.cpu.kernels.addressing import move_listed
from roundonce._backends.cpu.kernels.sums import binned
from roundonce._backends.cpu.kernels.sums.batches import SECOND_STRIP, Batch, load_values
from roundonce._backends.cpu.kernels.sums.plain_sum import AHEAD

_STRIP_LANES = 128
_TILE_TERMS, _TILE_WIDTH = 16, 128  # loaded at once; the first-level cache holds them
_BINNED, _OVERFLOWED = 1, 2  # the flags of a piece


@helper
def clear(batch: Batch) -> None:
    double_double.clear(batch.totals, batch.rows * batch.width)
    batch.is_binned = False
    batch.has_overflowed = False
    fpu.clear_rounded()


@helper
def absorb(job: SumJob, batch: Batch, sums: Floats) -> None:
    """Add one exact term to each lane."""
    if job.is_integer:
        for lane in range(batch.rows * batch.width):
            ints(batch.totals)[lane] = wrapping_add(ints(batch.totals)[lane], ints(sums)[lane])
    else:
        double_double.add(batch.totals, sums, batch.rows * batch.width)


@helper
def _add_strip(batch: Batch, totals: Floats, values: Floats, length: int) -> None:
    lanes = min(length, _STRIP_LANES)
    double_double.clear(batch.strip_totals, lanes)
    for first in range(0, length, _STRIP_LANES):
        double_double.add(batch.strip_totals, values + first, min(lanes, length - first))
    double_double.fold(batch.strip_totals, lanes)
    double_double.merge(totals, batch.strip_totals, PITCH, 1)


@helper
def _multiply(job: SumJob, batch: Batch, factor: int, count: int) -> None:
    """Replace the loaded values by their products, with the rounding errors in the second strip."""
    values, factors = batch.values, batch.values + SECOND_STRIP
    load_values(job.factor, factors, factor, count)
    if job.product_parts == 1:
        for i in range(count):
            values[i] *= factors[i]
        return
    for i in range(count):
        a, b = values[i], factors[i]
        values[i] = product = a * b
        # With a float64 factor, a NaN sends its lane to the superaccumulator.
        factors[i] = math.nan if double_double.may_underflow(a, b) else fused_multiply_add(a, b, -product)


@helper
def _add_points(job: SumJob, batch: Batch) -> None:
    """Each term is one element, so they are all loaded at once."""
    values, count = batch.values, batch.starts[batch.rows]
    move_listed(job.source.loader, ints(address_of(values)), batch.terms, count, batch.spare, True)
    for row in range(batch.rows):
        for term in range(batch.starts[row], batch.starts[row + 1]):
            if job.weights.address:
                double_double.add_products(batch.totals + row, values + term, floats(batch.extras)[term], 1)
            else:
                double_double.add(batch.totals + row, values + term, 1)


@helper
def add_double_double(job: SumJob, batch: Batch) -> None:
    """Add the listed terms."""
    if job.source.is_int64:  # the terms themselves need more than one float
        double_double.give_up(batch.totals, batch.rows * batch.width)
        return
    if batch.width == 1 and not (job.run or job.product_parts):
        _add_points(job, batch)
        return
    for row in range(batch.rows):
        totals = batch.totals + row * batch.width
        for term in range(batch.starts[row], batch.starts[row + 1]):
            prefetch(batch.terms[term + AHEAD])
            count = batch.extras[term] if job.run else batch.width
            load_values(job.source, batch.values, batch.terms[term], count)
            if job.product_parts:
                _multiply(job, batch, batch.factors[term], count)
            for part in range(max(job.product_parts, 1)):
                values = batch.values + part * SECOND_STRIP
                if job.run:
                    _add_strip(batch, totals, values, count)
                elif job.weights.address:
                    double_double.add_products(totals, values, floats(batch.extras)[term], count)
                else:
                    double_double.add(totals, values, count)


@helper
def _begin_bins(batch: Batch) -> None:
    if not batch.is_binned:
        binned.clear(batch.bins, batch.rows * batch.width)
        batch.is_binned = True


@helper
def _bin_strips(job: SumJob, batch: Batch, row: int) -> None:
    for term in range(batch.starts[row], batch.starts[row + 1]):
        for first in range(0, batch.extras[term], binned.MOST_TERMS):
            count = min(binned.MOST_TERMS, batch.extras[term] - first)
            load_values(job.source, batch.values, batch.terms[term] + first * job.source.strips.step, count)
            binned.add_strip(batch.bins + row, batch.values, count)
            binned.carry(batch.bins + row, 1)


@helper
def _bin_columns(job: SumJob, batch: Batch, row: int) -> None:
    targets, sources, step = batch.spare, batch.spare + BLOCK, job.source.strips.step
    for first in range(batch.starts[row], batch.starts[row + 1], _TILE_TERMS):
        count = min(_TILE_TERMS, batch.starts[row + 1] - first)
        for column in range(0, batch.width, _TILE_WIDTH):
            width = min(_TILE_WIDTH, batch.width - column)
            for i in range(count):
                targets[i] = address_of(batch.values + i * width)
                sources[i] = batch.terms[first + i] + column * step
            call(job.source.loader, targets, sources, count, width, 8, step, False)
            binned.add_rows(batch.bins + (row * batch.width + column), batch.values, count, width)


@helper
def add_binned(job: SumJob, batch: Batch) -> None:
    """Add the listed terms."""
    _begin_bins(batch)
    for row in range(batch.rows):
        if job.run:
            _bin_strips(job, batch, row)
        else:
            _bin_columns(job, batch, row)
    binned.carry(batch.bins, batch.rows * batch.width)


@helper
def fold_bins(batch: Batch) -> None:
    """Move the bins into the double-doubles. From the top down, what is lost is far below the sum."""
    if batch.is_binned:
        for place in range(BINS - 1, -1, -1):
            double_double.add(batch.totals, batch.bins + place * PITCH, batch.rows * batch.width)


@helper
def save_piece(batch: Batch, piece: Floats) -> None:
    """Store one row's sums without gaps, after a word that says whether they have bins or overflowed."""
    words = ints(piece)
    words[0] = batch.is_binned * _BINNED | batch.has_overflowed * _OVERFLOWED
    for part in range(DOUBLE_DOUBLE_PARTS + BINS * batch.is_binned):
        array = (
            batch.totals + part * PITCH
            if part < DOUBLE_DOUBLE_PARTS
            else batch.bins + (part - DOUBLE_DOUBLE_PARTS) * PITCH
        )
        for lane in range(batch.width):
            words[1 + part * batch.width + lane] = ints(array)[lane]


@helper
def merge_piece(job: SumJob, batch: Batch, piece: Floats) -> None:
    if job.is_integer:
        absorb(job, batch, piece + 1)
    else:
        double_double.merge(batch.totals, piece + 1, batch.width, batch.width)
    batch.has_overflowed |= ints(piece)[0] & _OVERFLOWED
    if ints(piece)[0] & _BINNED:
        _begin_bins(batch)
        binned.merge(batch.bins, piece + (1 + DOUBLE_DOUBLE_PARTS * batch.width), batch.width, batch.width)
