"""Norms and variances: float64 estimates of each result's sum and sum of squares, and what they decide."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated

from roundonce._backends.cpu.compiler.intrinsics import (
    address_of,
    atomic_add,
    call,
    floats,
    ints,
    multiply_add,
    prefetch_bytes,
)
from roundonce._backends.cpu.compiler.loops import repeat
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints, Scratch
from roundonce._backends.cpu.compiler.vectors import F64, Vec, load, store, traced
from roundonce._backends.cpu.formula_jobs import (
    MOMENT_LANES,
    MOMENT_STRIP,
    NORM,
    VAR,
    EstimatesJob,
    MomentsJob,
)
from roundonce._backends.cpu.jobs import BLOCK, CACHE_LINE
from roundonce._backends.cpu.kernels.addressing import (
    list_addresses,
    move_listed,
    move_strip,
    offset_of,
    share,
)
from roundonce._backends.cpu.kernels.moments.exact import WORDS, exact_moment
from roundonce._backends.cpu.kernels.products.bounds import FLOAT64_UNIT, is_undecided, spacing_of
from roundonce._backends.cpu.kernels.products.simd import LANES, read_widened, square_root, tree_sum, zeros
from roundonce._core.dtypes import DType

_CHAINS = 4
_AHEAD_BYTES = 4096
_ROWS_AT_ONCE = 8


class Buffers(Scratch):
    values: Annotated[Floats, _ROWS_AT_ONCE * MOMENT_LANES]
    centres: Annotated[Floats, MOMENT_LANES]
    sums: Annotated[Floats, 2 * MOMENT_LANES]  # and then those of squares
    addresses: Annotated[Ints, BLOCK]
    spare: Annotated[Ints, BLOCK]
    limbs: Annotated[Ints, WORDS]


def along_kernel(source: DType, is_centred: bool) -> Callable[..., None]:
    """Add a gapless strip, less a centre, to a sum and to a sum of squares. A norm needs only the second."""
    width = max(CACHE_LINE // source.size, _CHAINS * LANES)

    @traced
    def add_all(sums: Vec, at: Vec, count: Vec, centres: Vec) -> None:
        centre = load(centres, F64, 1)

        def add(lanes: int, i: Vec, *state: Vec) -> list[Vec]:
            totals = list(state)
            if lanes == width:
                prefetch_bytes(at + i * source.size + _AHEAD_BYTES, width * source.size)
            for chain, values in enumerate(read_widened(at + i * source.size, source, lanes)):
                place = 2 * chain % len(totals)
                if is_centred:
                    values -= centre
                    totals[place] += values
                totals[place + 1] = multiply_add(values, values, totals[place + 1])
            return totals

        state = repeat(0, count & -width, width, partial(add, width), [zeros()] * 2 * _CHAINS)
        state = [tree_sum(state[::2]), tree_sum(state[1::2])]
        state = repeat(count & -width, count & -LANES, LANES, partial(add, LANES), state)
        state = repeat(count & -LANES, count, 1, partial(add, 1), [*map(Vec.total, state)])
        for place, total in zip((sums, sums + 8 * MOMENT_LANES), state, strict=True):
            store(place, load(place, F64, 1) + total)

    def add_strip(sums: int, at: int, count: int, centres: int) -> None:
        add_all(sums, at, count, centres)

    return add_strip


@helper
def _sum_along(job: EstimatesJob, start: int, first: int, stop: int, buffers: Buffers) -> None:
    terms = job.terms
    while first < stop:
        run, within = divmod(first, terms.run)
        count = min(MOMENT_STRIP, stop - first, terms.run - within)
        at = start + offset_of(terms.runs, run) + within * terms.step
        if not job.is_gapless:
            move_strip(terms.loader, address_of(buffers.values), at, count, 8, terms.step)
            at = address_of(buffers.values)
        call(job.along_kernel, buffers.sums, at, count, buffers.centres)
        first += count


@helper
def _sum_across(job: EstimatesJob, start: int, first: int, stop: int, lanes: int, buffers: Buffers) -> None:
    sums, squares, centres = buffers.sums, buffers.sums + MOMENT_LANES, buffers.centres
    together = min(BLOCK, _ROWS_AT_ONCE * MOMENT_LANES // lanes)
    for number in range((stop - first + together - 1) // together):
        term = first + number * together
        count = min(together, stop - term)
        list_addresses(buffers.addresses, start, job.terms.runs, term, count)
        for i in range(count):
            buffers.spare[i] = address_of(buffers.values + i * lanes)
        call(job.terms.loader, buffers.spare, buffers.addresses, count, lanes, 8, job.lane_step, False)
        for i in range(count):
            values = buffers.values + i * lanes
            for lane in range(lanes):
                difference = values[lane] - centres[lane]
                sums[lane] += difference
                squares[lane] += difference * difference


def estimate(job: EstimatesJob, phase: int, task: int, buffers: Buffers) -> None:
    terms, width = job.terms, max(job.lanes, 1)
    tiles = (width + MOMENT_LANES - 1) // MOMENT_LANES
    group, piece = divmod(task, job.pieces)
    column = group % tiles * MOMENT_LANES
    result, lanes = group // tiles * width + column, min(MOMENT_LANES, width - column)
    start = terms.address + offset_of(terms.results, result)
    for lane in range(lanes):
        buffers.sums[lane] = buffers.sums[MOMENT_LANES + lane] = buffers.centres[lane] = 0.0
    if job.is_centred:
        move_strip(terms.loader, address_of(buffers.centres), start, lanes, 8, job.lane_step)
    first, stop = (
        share(terms.run_count * terms.run, job.pieces, piece),
        share(terms.run_count * terms.run, job.pieces, piece + 1),
    )
    if job.lanes:
        _sum_across(job, start, first, stop, lanes, buffers)
    else:
        _sum_along(job, start, first, stop, buffers)
    for part in range(2):
        kept = floats(job.sums) + ((2 * piece + part) * job.results + result)
        for lane in range(lanes):
            kept[lane] = buffers.sums[part * MOMENT_LANES + lane]


@helper
def _statistic(job: MomentsJob, result: int, buffers: Buffers) -> float:
    if job.sums:
        total = squares = 0.0
        for piece in range(job.pieces):
            total += floats(job.sums)[2 * piece * job.results + result]
            squares += floats(job.sums)[(2 * piece + 1) * job.results + result]
        if not squares < math.inf:  # no sum of narrower squares overflows
            return squares if job.statistic == NORM else math.nan
        value, bound = squares, squares * job.roundings * FLOAT64_UNIT
        if job.statistic != NORM:
            freedom = float(job.term_count - job.ddof)
            value, bound = (squares - total * total / job.term_count) / freedom, 4 * bound / freedom
        if squares == 0:
            return 0.0
        if job.statistic != VAR and value > 0:
            value = square_root(value)
            bound /= value
        smallest_normal, spacer, half_unit = spacing_of(job.rounding)
        if value > 0 and not is_undecided(value, bound, 1.0, smallest_normal, spacer, half_unit):
            return value
    atomic_add(job.exact_count, 1)
    return exact_moment(job, result, buffers.limbs, buffers.values)


def finish(job: MomentsJob, phase: int, task: int, buffers: Buffers) -> None:
    stop = share(job.results, job.chunks, task + 1)
    for first in range(share(job.results, job.chunks, task), stop, BLOCK):
        count = min(BLOCK, stop - first)
        for i in range(count):
            buffers.sums[i] = _statistic(job, first + i, buffers)
        list_addresses(buffers.addresses, job.out.address, job.out.rows, first, count)
        move_listed(job.storer, ints(buffers.sums), buffers.addresses, count, buffers.spare, False)
