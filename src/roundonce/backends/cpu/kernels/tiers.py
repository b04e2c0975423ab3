"""Taking a batch through the tiers, until every one of its sums is proved to be rounded rightly."""

import math

from roundonce.backends.cpu.jobs import BLOCK, Addend, SumJob
from roundonce.backends.cpu.kernels import fpu, tier2, tier3
from roundonce.backends.cpu.kernels.batches import REDONE_LANES, Batch, divisor_of, list_base, list_terms
from roundonce.backends.cpu.kernels.compiler import helper
from roundonce.backends.cpu.kernels.machine import address_of, call, floats, ints, prefetch, wrapping_add
from roundonce.backends.cpu.kernels.records import Floats
from roundonce.backends.cpu.kernels.tier1 import AHEAD
from roundonce.backends.cpu.kernels.walking import move_strip, offset_of, to_addresses

# An exact sum over a smaller divisor can be rounded to float64 and again to 24 bits or fewer with no harm.
_SAFE_DIVISOR = 2**28
_STRIP_LANES = 128


@helper
def _add_listed(addend: Addend, batch: Batch, resumes: bool) -> None:
    call(
        addend.adder,
        batch.sums,
        batch.terms,
        batch.extras,
        batch.starts,
        batch.rows,
        batch.width,
        addend.strips.step,
        resumes,
    )


@helper
def _load(addend: Addend, batch: Batch, address: int, count: int) -> None:
    move_strip(addend.loader, address_of(batch.values), address, count, 8, addend.strips.step)


@helper
def _store(job: SumJob, batch: Batch) -> None:
    targets, sources = batch.spare, batch.spare + BLOCK
    to_addresses(targets, batch.numbers, batch.out, job.out.rows, batch.rows)
    for row in range(batch.rows):
        sources[row] = address_of(batch.sums + row * batch.width)
    call(job.storer, targets, sources, batch.rows, batch.width, job.out.step, 8)


@helper
def finish_in_float64(job: SumJob, batch: Batch) -> bool:
    """Sum a batch of at most a block of terms, and write it. If that would round twice, write nothing."""
    if not job.tries_float64 or job.divisor >= _SAFE_DIVISOR:
        return False
    list_terms(job, batch, batch.bounds[0], batch.bounds[batch.rows])
    fpu.clear_rounded()
    _add_listed(job.source, batch, False)
    if job.base.adder:
        list_base(job, batch)
        _add_listed(job.base, batch, True)
    if fpu.has_rounded():
        return False
    if job.divisor != 1:
        for row in range(batch.rows):
            sums, divisor = batch.sums + row * batch.width, float(divisor_of(job, batch, row))
            for lane in range(batch.width):
                sums[lane] /= divisor
    _store(job, batch)
    batch.settled[0] += batch.rows * batch.width
    return True


@helper
def _absorb(job: SumJob, batch: Batch, sums: Floats) -> None:
    if job.is_integer:
        for lane in range(batch.rows * batch.width):
            ints(batch.state)[lane] = wrapping_add(ints(batch.state)[lane], ints(sums)[lane])
    else:
        tier2.add(batch.state, sums, batch.rows * batch.width)


@helper
def merge_piece(job: SumJob, batch: Batch, piece: Floats) -> None:
    if job.is_integer:
        _absorb(job, batch, piece)
    else:
        tier2.merge(batch.state, piece, batch.width)


@helper
def _add_strip(batch: Batch, state: Floats, length: int) -> None:
    lanes = min(length, _STRIP_LANES)
    tier2.clear(batch.strip_state, lanes)
    for first in range(0, length, _STRIP_LANES):
        tier2.add(batch.strip_state, batch.values + first, min(lanes, length - first))
    tier2.fold(batch.strip_state, lanes)
    tier2.merge(state, batch.strip_state, 1)


@helper
def _add_in_pairs(job: SumJob, batch: Batch) -> None:
    if job.source.is_int64:  # the terms themselves need more than one float
        tier2.give_up(batch.state, batch.rows * batch.width)
        return
    for row in range(batch.rows):
        state = batch.state + row * batch.width
        for term in range(batch.starts[row], batch.starts[row + 1]):
            prefetch(batch.terms[term + AHEAD])
            _load(job.source, batch, batch.terms[term], batch.extras[term] if job.run else batch.width)
            if job.run:
                _add_strip(batch, state, batch.extras[term])
            elif job.weights.address:
                tier2.add_products(state, batch.values, floats(batch.extras)[term], batch.width)
            else:
                tier2.add(state, batch.values, batch.width)


@helper
def accumulate(job: SumJob, batch: Batch, first: int, stop: int, tries_float64: bool) -> None:
    """Sum some of a batch's terms into its state. A block that float64 sums exactly enters as one term."""
    tier2.clear(batch.state, batch.rows * batch.width)
    while first < stop:
        list_terms(job, batch, first, min(first + job.block, stop))
        is_exact = False
        if tries_float64:
            fpu.clear_rounded()
            _add_listed(job.source, batch, False)
            is_exact = not fpu.has_rounded()
        if is_exact:
            _absorb(job, batch, batch.sums)
        else:
            _add_in_pairs(job, batch)
        first += job.block


@helper
def _deposit(job: SumJob, addend: Addend, batch: Batch, count: int, is_strip: bool, weight: float) -> None:
    """Add the loaded values, times `weight`, to a fixed-point accumulator each or all to the first."""
    factor, factor_exponent = tier3.split(weight)
    for i in range(count):
        lane = 0 if is_strip else i
        limbs, value = batch.limbs + lane * job.rounding.limbs, batch.values[i]
        if addend.is_int64:
            significand, exponent = ints(batch.values)[i], 0
            value = float(significand)
        else:
            significand, exponent = tier3.split(value)
        if not (abs(value) < math.inf and abs(weight) < math.inf):
            batch.not_finite[lane] += value * weight
        elif weight == 1:
            tier3.add(limbs, significand, exponent - job.rounding.lowest_exponent)
        else:
            tier3.add_product(
                limbs, significand, factor, exponent + factor_exponent - job.rounding.lowest_exponent
            )


@helper
def _redo(job: SumJob, batch: Batch, row: int, column: int, lanes: int) -> None:
    """Sum some neighbouring columns of one row in fixed point."""
    limb_count = job.rounding.limbs
    for i in range(lanes * limb_count):
        batch.limbs[i] = 0
    for lane in range(lanes):
        batch.not_finite[lane] = 0.0
    if job.base.adder:
        base = job.base.strips
        _load(
            job.base, batch, batch.base + offset_of(base.rows, batch.numbers[row]) + column * base.step, lanes
        )
        _deposit(job, job.base, batch, lanes, False, 1.0)
    for first in range(batch.bounds[row], batch.bounds[row + 1], BLOCK):
        stop = min(first + BLOCK, batch.bounds[row + 1])
        list_terms(job, batch, first, stop)
        for term in range(stop - first):
            count = batch.extras[term] if job.run else lanes
            offset = column * job.source.strips.step
            prefetch(batch.terms[term + AHEAD] + offset)
            _load(job.source, batch, batch.terms[term] + offset, count)
            weight = floats(batch.extras)[term] if job.weights.address else 1.0
            _deposit(job, job.source, batch, count, job.run != 0, weight)
        for lane in range(lanes):
            tier3.carry(batch.limbs + lane * limb_count, limb_count)
    for lane in range(lanes):
        result = batch.not_finite[lane]
        if result == 0:
            result = tier3.result(batch.limbs + lane * limb_count, divisor_of(job, batch, row), job.rounding)
        batch.sums[row * batch.width + column + lane] = result


@helper
def _redo_unsettled(job: SumJob, batch: Batch) -> None:
    for row in range(batch.rows):
        unsettled = batch.state + (tier2.SLACK + row * batch.width)
        column = 0
        while column < batch.width:
            lanes = 1
            if unsettled[column]:
                lanes = min(REDONE_LANES, batch.width - column)
                while not unsettled[column + lanes - 1]:
                    lanes -= 1
                _redo(job, batch, row, column, lanes)
            column += lanes


@helper
def finish(job: SumJob, batch: Batch) -> None:
    """Add the old values to a state that holds all of a batch's terms, round it and write it."""
    lanes = batch.rows * batch.width
    if job.base.adder:
        list_base(job, batch)
        _add_listed(job.base, batch, False)
        _absorb(job, batch, batch.sums)
        if job.base.is_int64 and not job.is_integer:
            tier2.give_up(batch.state, lanes)
    if job.is_integer:
        for lane in range(lanes):
            ints(batch.sums)[lane] = ints(batch.state)[lane]
        batch.settled[0] += lanes
    else:
        if job.divisor != 1:
            for row in range(batch.rows):
                tier2.divide(batch.state + row * batch.width, float(divisor_of(job, batch, row)), batch.width)
        unsettled = tier2.settle(batch.state, batch.sums, lanes, job.rounding)
        if unsettled:
            _redo_unsettled(job, batch)
        batch.settled[1] += lanes - unsettled
        batch.settled[2] += unsettled
    _store(job, batch)
