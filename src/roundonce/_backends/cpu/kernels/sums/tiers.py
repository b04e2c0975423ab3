"""Taking a batch through the tiers, until every one of its sums is proved to be rounded rightly."""

import math

from roundonce._backends.cpu.compiler import fpu
from roundonce._backends.cpu.compiler.intrinsics import address_of, call, ints
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, report
from roundonce._backends.cpu.jobs import BLOCK, Addend, SumJob
from roundonce._backends.cpu.kernels import double_double
from roundonce._backends.cpu.kernels.addressing import addresses_of
from roundonce._backends.cpu.kernels.products.bounds import FLOAT64_UNIT, is_undecided, spacing_of
from roundonce._backends.cpu.kernels.sums import accumulators
from roundonce._backends.cpu.kernels.sums.batches import (
    SECOND_STRIP,
    Batch,
    divisor_of,
    list_base,
    list_terms,
)
from roundonce._backends.cpu.kernels.sums.parts import write_low_parts
from roundonce._backends.cpu.kernels.sums.redo import redo_unsettled

# An exact sum over a smaller divisor can be rounded to float64 and again to 24 bits or fewer with no harm.
_SAFE_DIVISOR = 2**28
_LAST_ROUNDINGS = 10  # to join lanes, add an old value and divide
_FEW_VALUES = 16  # in a row
_FEW_LANES = 64  # if one in more than this many is unsettled, it is cheaper to redo alone

# How a block of terms is added when its plain sum rounds.
WITH_ERROR_BOUND, DOUBLE_DOUBLE, BINNED = range(3)


@helper
def _add_listed(job: SumJob, accumulate_kernel: int, addend: Addend, batch: Batch, resumes: bool) -> None:
    _add_to(batch.sums, job, accumulate_kernel, addend, batch, resumes)


@helper
def _add_to(sums: Floats, job: SumJob, kernel: int, addend: Addend, batch: Batch, resumes: bool) -> None:
    call(
        kernel,
        sums,
        batch.terms,
        batch.extras,
        batch.starts,
        batch.rows,
        batch.width,
        addend.strips.step,
        resumes,
        batch.factors,
        job.factor.strips.step,
        batch.values,
    )


@helper
def _store(job: SumJob, batch: Batch, storer: int, sum_size: int) -> None:
    targets, sources = batch.spare, batch.spare + BLOCK
    addresses_of(targets, batch.numbers, batch.out, job.out.rows, batch.rows)
    for row in range(batch.rows):
        sources[row] = address_of(batch.sums + row * batch.width)
    call(storer, targets, sources, batch.rows, batch.width, job.out.step, sum_size, job.streams)


@helper
def _sums_exactly(job: SumJob, batch: Batch, source_kernel: int, base_kernel: int) -> bool:
    list_terms(job, batch, batch.bounds[0], batch.bounds[batch.rows])
    fpu.clear_rounded()
    _add_listed(job, source_kernel, job.source, batch, False)
    if base_kernel:
        list_base(job, batch)
        _add_listed(job, base_kernel, job.base, batch, True)
    return not fpu.has_rounded()


@helper
def _bound_errors(job: SumJob, batch: Batch) -> None:
    """Leave in `values` a bound on the error of each plain sum of the listed terms, and of two more steps."""
    _add_to(batch.values, job, job.magnitude_kernel, job.source, batch, False)
    for row in range(batch.rows):
        scale = ((batch.starts[row + 1] - batch.starts[row]) * job.roundings + _LAST_ROUNDINGS) * FLOAT64_UNIT
        for lane in range(row * batch.width, (row + 1) * batch.width):
            batch.values[lane] *= scale


@helper
def _list_divisors(job: SumJob, batch: Batch) -> None:
    """Put one for each lane in the second strip."""
    divisors, width = batch.values + SECOND_STRIP, batch.width
    if job.divisor and not job.divisors.address:
        for lane in range(batch.rows * width):
            divisors[lane] = float(job.divisor)
        return
    for row in range(batch.rows):
        own, shared = divisors + row * width, float(divisor_of(job, batch, row, 0))
        for lane in range(width):
            own[lane] = float(divisor_of(job, batch, row, lane)) if job.divisors.address else shared


@helper
def _divide(job: SumJob, batch: Batch, values: Floats) -> None:
    """By the listed divisors."""
    for lane in range(batch.rows * batch.width if job.divisor != 1 else 0):
        values[lane] /= batch.values[SECOND_STRIP + lane]


@helper
def _settle_by_bound(job: SumJob, batch: Batch) -> bool:
    """Make the plain sums, which have rounded, fit to store. Give up if their bounds leave many undecided."""
    lanes, sums, bounds = batch.rows * batch.width, batch.sums, batch.values
    if job.base.accumulate_kernel:
        list_terms(job, batch, batch.bounds[0], batch.bounds[batch.rows])
    _bound_errors(job, batch)
    _divide(job, batch, bounds)
    smallest_normal, spacer, half_unit = spacing_of(job.rounding)
    marks, unsettled = batch.totals + double_double.BOUND, 0
    for lane in range(lanes):
        bound = bounds[lane] + abs(sums[lane]) * (2 * FLOAT64_UNIT)  # for adding the old value
        is_open = is_undecided(sums[lane], bound, 1.0, smallest_normal, spacer, half_unit)
        marks[lane] = 1.0 if is_open & (abs(sums[lane]) < math.inf) else 0.0
        unsettled += marks[lane] != 0
    if unsettled * _FEW_LANES > lanes:
        return False
    if unsettled:
        redo_unsettled(job, batch)
    batch.settled[0] -= unsettled
    batch.settled[3] += unsettled
    return True


@helper
def finish_plainly(job: SumJob, batch: Batch) -> bool:
    """Sum a batch of at most a block of terms, and write it. If that would round twice, write nothing."""
    if not job.tries_float64 or job.divisor >= _SAFE_DIVISOR:
        return False
    short = job.short_rows
    is_short = batch.bounds[batch.rows] - batch.bounds[0] <= short.terms * batch.rows
    if is_short and _sums_exactly(job, batch, short.source_kernel, short.base_kernel):
        _store(job, batch, short.storer, 4)
        batch.settled[0] += batch.rows * batch.width
        return True
    is_exact = _sums_exactly(job, batch, job.source.accumulate_kernel, job.base.accumulate_kernel)
    if job.divisor != 1:
        _list_divisors(job, batch)
    _divide(job, batch, batch.sums)
    if not (is_exact or (job.magnitude_kernel and _settle_by_bound(job, batch))):
        return False
    _store(job, batch, job.storer, 8)
    batch.settled[0] += batch.rows * batch.width
    return True


@helper
def repays_bins(job: SumJob, batch: Batch, width: int) -> bool:
    values = (batch.bounds[batch.rows] - batch.bounds[0]) * max(job.run, 1) * width
    return job.rounding.fits_bins != 0 and values > _FEW_VALUES * batch.rows


@helper
def accumulate(job: SumJob, batch: Batch, first: int, stop: int, tries_float64: bool, method: int) -> None:
    """Sum some of a batch's terms into its totals. A block that float64 sums exactly enters as one term."""
    accumulators.clear(batch)
    while first < stop:
        list_terms(job, batch, first, min(first + job.block, stop))
        is_exact = False
        if tries_float64:
            fpu.clear_rounded()
            _add_listed(job, job.source.accumulate_kernel, job.source, batch, False)
            is_exact = not fpu.has_rounded()
        if not is_exact and method == WITH_ERROR_BOUND:
            if job.magnitude_kernel:
                _bound_errors(job, batch)
            else:
                _add_listed(job, job.factor.accumulate_kernel, job.source, batch, False)
            for lane in range(batch.rows * batch.width):
                batch.totals[double_double.BOUND + lane] += batch.values[lane]
        if is_exact or method == WITH_ERROR_BOUND:
            accumulators.absorb(job, batch, batch.sums)
        elif method == BINNED:
            accumulators.add_binned(job, batch)
        elif job.compensated_kernel and (job.run or batch.width > 1):
            _add_to(batch.totals, job, job.compensated_kernel, job.source, batch, True)
        else:
            accumulators.add_double_double(job, batch)
        batch.has_overflowed |= fpu.has_overflowed()
        first += job.block


@helper
def _add_base(job: SumJob, batch: Batch) -> None:
    if job.base.accumulate_kernel:
        list_base(job, batch)
        _add_listed(job, job.base.accumulate_kernel, job.base, batch, False)
        accumulators.absorb(job, batch, batch.sums)
        if job.base.is_int64 and not job.is_integer:
            double_double.give_up(batch.totals, batch.rows * batch.width)


@helper
def _settle(job: SumJob, batch: Batch) -> int:
    """Round what can be proved, and count the rest."""
    _add_base(job, batch)
    accumulators.fold_bins(batch)
    lanes = batch.rows * batch.width
    if job.divisor != 1:
        _list_divisors(job, batch)
        double_double.divide(batch.totals, batch.values + SECOND_STRIP, lanes)
    is_in_range = job.watches_overflow != 0 and not (batch.has_overflowed | fpu.has_overflowed())
    unsettled: int = 0
    if job.part_step:
        trusts_specials = is_in_range | (job.rounding.trusts_specials != 0)
        unsettled = double_double.split(batch.totals, batch.sums, lanes, trusts_specials)
        write_low_parts(job, batch)
    else:
        unsettled = double_double.settle(batch.totals, batch.sums, lanes, job.rounding, is_in_range)
    return unsettled


@helper
def finish(job: SumJob, batch: Batch, may_give_up: bool) -> None:
    """Add the old values to totals that hold all of a batch's terms, round them and write them."""
    lanes = batch.rows * batch.width
    if job.is_integer:
        _add_base(job, batch)
        for lane in range(lanes):
            ints(batch.sums)[lane] = ints(batch.totals)[lane]
        batch.settled[0] += lanes
    else:
        unsettled = _settle(job, batch)
        method = BINNED if repays_bins(job, batch, batch.width) else DOUBLE_DOUBLE
        had_loose_bound = (job.factor.accumulate_kernel | job.magnitude_kernel) != 0
        if unsettled * _FEW_LANES > lanes and (method == BINNED or had_loose_bound) and not job.part_step:
            if may_give_up:
                report(job, "gave_up", 1)
                return
            accumulate(job, batch, batch.bounds[0], batch.bounds[batch.rows], False, method)
            unsettled = _settle(job, batch)
        if unsettled:
            redo_unsettled(job, batch)
        batch.settled[2 if batch.is_binned else 1] += lanes - unsettled
        batch.settled[3] += unsettled
    _store(job, batch, job.storer, 8)
