"""Taking a batch through the tiers, until every one of its sums is proved to be rounded rightly."""

from roundonce.backends.cpu.jobs import BLOCK, Addend, SumJob
from roundonce.backends.cpu.kernels import fpu, tier2
from roundonce.backends.cpu.kernels.batches import Batch, divisor_of, list_base, list_terms, load_values
from roundonce.backends.cpu.kernels.compiler import helper
from roundonce.backends.cpu.kernels.machine import address_of, call, floats, ints, prefetch, wrapping_add
from roundonce.backends.cpu.kernels.records import Floats
from roundonce.backends.cpu.kernels.redo import redo_unsettled
from roundonce.backends.cpu.kernels.tier1 import AHEAD
from roundonce.backends.cpu.kernels.walking import addresses_of

# An exact sum over a smaller divisor can be rounded to float64 and again to 24 bits or fewer with no harm.
_SAFE_DIVISOR = 2**28
_STRIP_LANES = 128


@helper
def _add_listed(adder: int, addend: Addend, batch: Batch, resumes: bool) -> None:
    call(
        adder,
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
def _store(job: SumJob, batch: Batch, storer: int, sum_size: int) -> None:
    targets, sources = batch.spare, batch.spare + BLOCK
    addresses_of(targets, batch.numbers, batch.out, job.out.rows, batch.rows)
    for row in range(batch.rows):
        sources[row] = address_of(batch.sums + row * batch.width)
    call(storer, targets, sources, batch.rows, batch.width, job.out.step, sum_size, job.streams)


@helper
def _sums_exactly(job: SumJob, batch: Batch, source_adder: int, base_adder: int) -> bool:
    list_terms(job, batch, batch.bounds[0], batch.bounds[batch.rows])
    fpu.clear_rounded()
    _add_listed(source_adder, job.source, batch, False)
    if base_adder:
        list_base(job, batch)
        _add_listed(base_adder, job.base, batch, True)
    return not fpu.has_rounded()


@helper
def finish_plainly(job: SumJob, batch: Batch) -> bool:
    """Sum a batch of at most a block of terms, and write it. If that would round twice, write nothing."""
    if not job.tries_float64 or job.divisor >= _SAFE_DIVISOR:
        return False
    short = job.short_rows
    is_short = batch.bounds[batch.rows] - batch.bounds[0] <= short.terms * batch.rows
    if is_short and _sums_exactly(job, batch, short.source_adder, short.base_adder):
        _store(job, batch, short.storer, 4)
        batch.settled[0] += batch.rows * batch.width
        return True
    if not _sums_exactly(job, batch, job.source.adder, job.base.adder):
        return False
    if job.divisor != 1:
        for row in range(batch.rows):
            sums, divisor = batch.sums + row * batch.width, float(divisor_of(job, batch, row))
            for lane in range(batch.width):
                sums[lane] /= divisor
    _store(job, batch, job.storer, 8)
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
            load_values(job.source, batch, batch.terms[term], batch.extras[term] if job.run else batch.width)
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
            _add_listed(job.source.adder, job.source, batch, False)
            is_exact = not fpu.has_rounded()
        if is_exact:
            _absorb(job, batch, batch.sums)
        else:
            _add_in_pairs(job, batch)
        first += job.block


@helper
def finish(job: SumJob, batch: Batch) -> None:
    """Add the old values to a state that holds all of a batch's terms, round it and write it."""
    lanes = batch.rows * batch.width
    if job.base.adder:
        list_base(job, batch)
        _add_listed(job.base.adder, job.base, batch, False)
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
            redo_unsettled(job, batch)
        batch.settled[1] += lanes - unsettled
        batch.settled[2] += unsettled
    _store(job, batch, job.storer, 8)
