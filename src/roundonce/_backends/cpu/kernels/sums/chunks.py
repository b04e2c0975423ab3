"""Reduce and scatter: cutting a job's terms into chunks for threads, and each chunk into batches."""

from roundonce._backends.cpu.compiler.intrinsics import atomic_add, atomic_max, floats
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats
from roundonce._backends.cpu.jobs import BLOCK, LANES, PIECE_PARTS, SUM_CHUNKS, TIER_COUNTS, SumJob
from roundonce._backends.cpu.kernels.addressing import chunk_of, get_key, share, start_of, width_of
from roundonce._backends.cpu.kernels.sums import accumulators
from roundonce._backends.cpu.kernels.sums.batches import Batch, count_terms, first_term, row_of
from roundonce._backends.cpu.kernels.sums.tiers import (
    BINNED,
    DOUBLE_DOUBLE,
    WITH_ERROR_BOUND,
    accumulate,
    finish,
    finish_plainly,
    repays_bins,
)

_SKIPPED_BATCHES = 7  # that go straight to the next tier, after one whose plain sum was in vain


@helper
def _begin_batch(job: SumJob, batch: Batch, term: int, lowest_start: int) -> None:
    """Make a batch of the row that `term` belongs to."""
    row = row_of(job, term)
    batch.rows, batch.numbers[0] = 1, row
    batch.bounds[0], batch.bounds[1] = first_term(job, row, lowest_start), first_term(job, row + 1, term)


@helper
def _grow_batch(job: SumJob, batch: Batch, stop: int) -> None:
    """Add the rows that follow, while they fit."""
    rows, most = batch.rows, min(BLOCK, LANES // batch.width)
    stop = min(stop, batch.bounds[0] + job.block)
    if job.row_terms:
        first, number = batch.bounds[0], batch.numbers[0]
        batch.rows = max(min(most, (stop - first) // job.row_terms), 1)
        for row in range(batch.rows):
            batch.numbers[row], batch.bounds[row + 1] = number + row, first + (row + 1) * job.row_terms
        return
    # Rows' lengths are unpredictable, so each term is listed as its row's end, without a branch.
    pairs, size, terms = job.pairs.address, job.pairs.size, count_terms(job)
    for term in range(batch.bounds[rows], stop):
        if rows == most:
            break
        row = get_key(pairs, size, 2 * term)
        batch.numbers[rows], batch.bounds[rows + 1] = row, term + 1
        rows += (get_key(pairs, size, 2 * min(term + 1, terms - 1)) != row) | (term + 1 == terms)
    batch.rows = rows


@helper
def _chunk_start(job: SumJob, batch: Batch, chunk: int) -> int:
    """Chunks are even, except that only a long row may span several."""
    terms = count_terms(job)
    term = share(terms, job.grid.chunks, chunk)
    if term == 0 or term == terms:
        return term
    _begin_batch(job, batch, term, 0)
    return term if job.partials and batch.bounds[1] - batch.bounds[0] > job.block else batch.bounds[0]


@helper
def _piece(job: SumJob, task: int, begins_row: bool) -> Floats:
    """A task may end one long row, and begin another."""
    piece: Floats = floats(job.partials) + (2 * task + begins_row) * PIECE_PARTS * width_of(job.grid, 0)
    return piece


@helper
def _sum_chunk(job: SumJob, task: int, batch: Batch, start: int, stop: int) -> None:
    term, unpromising = start, 0
    while term < stop:
        _begin_batch(job, batch, term, 0 if term == start else term)
        first, end = batch.bounds[0], batch.bounds[1]
        is_long = end - first > job.block
        if not is_long:
            _grow_batch(job, batch, stop)
            end = batch.bounds[batch.rows]
        is_done = False
        if unpromising:
            unpromising -= 1
        elif not is_long:
            is_done = finish_plainly(job, batch)
            unpromising = 0 if is_done or not job.tries_float64 else _SKIPPED_BATCHES
        if not is_done:
            # Short rows are quicker in double-double, though bins may then have to redo them.
            method = BINNED if repays_bins(job, batch, 1) else DOUBLE_DOUBLE
            if job.factor.accumulate_kernel or (is_long and job.magnitude_kernel):
                method = WITH_ERROR_BOUND
            accumulate(job, batch, term, min(end, stop), is_long and job.tries_float64 != 0, method)
            if term == first and end <= stop:
                finish(job, batch, False)
            else:
                accumulators.save_piece(batch, _piece(job, task, term == first))
        term = end


@helper
def _join_pieces(job: SumJob, task: int, batch: Batch, start: int, stop: int) -> None:
    """Finish the long row, if any, that this task's chunk began and could not end."""
    if start == stop:
        return
    _begin_batch(job, batch, stop - 1, 0)
    if batch.bounds[0] < start or batch.bounds[1] <= stop:
        return
    accumulators.clear(batch)
    accumulators.merge_piece(job, batch, _piece(job, task, True))
    for chunk in range(chunk_of(job.grid, task) + 1, job.grid.chunks):
        task += job.grid.tiles
        if share(count_terms(job), job.grid.chunks, chunk) < batch.bounds[1]:
            accumulators.merge_piece(job, batch, _piece(job, task, False))
    finish(job, batch, job.row_terms != 0 and job.magnitude_kernel != 0)


def sum_rows(job: SumJob, phase: int, task: int, batch: Batch) -> None:
    batch.source = start_of(job.source.strips, job.grid, task)
    batch.factor = start_of(job.factor.strips, job.grid, task)
    batch.base = start_of(job.base.strips, job.grid, task)
    batch.out = start_of(job.out, job.grid, task)
    batch.divisors = start_of(job.divisors, job.grid, task)
    batch.width = width_of(job.grid, task)
    for tier in range(TIER_COUNTS):
        batch.settled[tier] = 0
    batch.last_part = 0
    chunk = chunk_of(job.grid, task)
    start, stop = _chunk_start(job, batch, chunk), _chunk_start(job, batch, chunk + 1)
    if phase == SUM_CHUNKS:
        _sum_chunk(job, task, batch, start, stop)
    else:
        _join_pieces(job, task, batch, start, stop)
    if batch.last_part:
        atomic_max(job.last_part, batch.last_part)
    for tier in range(TIER_COUNTS):
        if batch.settled[tier]:
            atomic_add(job.tier_counts + 8 * tier, batch.settled[tier])
