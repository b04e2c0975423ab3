"""A batch is some whole rows of a sum job, or a piece of one long row, within one tile of columns."""

from typing import Annotated

from roundonce._backends.cpu.compiler.intrinsics import address_of, ints
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints, Scratch
from roundonce._backends.cpu.jobs import (
    BINS,
    BLOCK,
    DOUBLE_DOUBLE_PARTS,
    LANES,
    PITCH,
    STRIP,
    TIER_COUNTS,
    Addend,
    SumJob,
)
from roundonce._backends.cpu.kernels.addressing import (
    addresses_of,
    count_pairs,
    first_pair,
    get_key,
    list_addresses,
    move_listed,
    move_strip,
    offset_of,
    to_addresses,
)
from roundonce._backends.cpu.kernels.sums.plain_sum import AHEAD
from roundonce._backends.cpu.kernels.superaccumulator import MOST_LIMBS

REDONE_LANES = 32  # that superaccumulators work on side by side
SECOND_STRIP = STRIP + 24  # not a multiple of a page from the first, to spare the cache


class Batch(Scratch):
    # Where the tile begins, in row 0 of each array.
    source: int
    factor: int
    base: int
    out: int
    divisors: int
    width: int
    rows: int
    is_binned: int
    has_overflowed: int
    last_part: int
    settled: Annotated[Ints, TIER_COUNTS]  # by each tier
    numbers: Annotated[Ints, BLOCK]  # of the rows, in the result
    bounds: Annotated[Ints, BLOCK + 1]  # each row's first term, and the end of the last

    # One block of terms, as an accumulate kernel takes it.
    terms: Annotated[Ints, BLOCK + AHEAD]
    factors: Annotated[Ints, BLOCK + AHEAD]
    extras: Annotated[Ints, BLOCK]  # weights, or the lengths of strips
    starts: Annotated[Ints, BLOCK + 1]
    spare: Annotated[Ints, 2 * BLOCK]

    sums: Annotated[Floats, LANES]
    totals: Annotated[Floats, DOUBLE_DOUBLE_PARTS * PITCH]
    bins: Annotated[Floats, BINS * PITCH]
    strip_totals: Annotated[Floats, DOUBLE_DOUBLE_PARTS * PITCH]
    values: Annotated[Floats, SECOND_STRIP + STRIP]
    superaccumulators: Annotated[Ints, REDONE_LANES * MOST_LIMBS]
    not_finite: Annotated[Floats, REDONE_LANES]


@helper
def count_terms(job: SumJob) -> int:
    return job.terms if job.row_terms else count_pairs(job.pairs)


@helper
def row_of(job: SumJob, term: int) -> int:
    if job.row_terms:
        return term // job.row_terms
    return get_key(job.pairs.address, job.pairs.size, 2 * term)


@helper
def first_term(job: SumJob, row: int, low: int) -> int:
    """Return the first term from `low` on that belongs to `row` or a later one."""
    return row * job.row_terms if job.row_terms else first_pair(job.pairs, row, low)


@helper
def divisor_of(job: SumJob, batch: Batch, row: int, lane: int) -> int:
    if job.divisors.address:
        start = batch.divisors + offset_of(job.divisors.rows, batch.numbers[row])
        divisor: int = ints(start + lane * job.divisors.step)[0]
        return divisor
    return job.divisor if job.divisor else batch.bounds[row + 1] - batch.bounds[row]


@helper
def list_terms(job: SumJob, batch: Batch, first: int, stop: int) -> None:
    count, listed = stop - first, min(stop + AHEAD, count_terms(job)) - first
    if job.row_terms:
        list_addresses(batch.terms, batch.source, job.source.strips.rows, first, listed)
        if job.product_parts:
            list_addresses(batch.factors, batch.factor, job.factor.strips.rows, first, listed)
    else:
        for i in range(listed):
            batch.terms[i] = get_key(job.pairs.address, job.pairs.size, 2 * (first + i) + 1)
        if job.weights.address:
            addresses_of(batch.spare, batch.terms, job.weights.address, job.weights.axes, count)
            move_listed(
                job.weights.convert_kernel, batch.extras, batch.spare, count, batch.spare + BLOCK, True
            )
        if job.source_rows.address:
            for i in range(listed):
                batch.terms[i] = get_key(job.source_rows.address, job.source_rows.size, batch.terms[i])
        to_addresses(batch.terms, batch.source, job.source.strips.rows, listed)
    if job.run:
        strips = (job.run + STRIP - 1) // STRIP
        for i in range(count):
            batch.extras[i] = job.run if strips == 1 else min(STRIP, job.run - (first + i) % strips * STRIP)
    for row in range(batch.rows + 1):
        batch.starts[row] = min(max(batch.bounds[row] - first, 0), count)


@helper
def list_base(job: SumJob, batch: Batch) -> None:
    """List each row's old value as its one term."""
    addresses_of(batch.terms, batch.numbers, batch.base, job.base.strips.rows, batch.rows)
    for row in range(batch.rows + 1):
        batch.starts[row] = row


@helper
def load_values(addend: Addend, values: Floats, address: int, count: int) -> None:
    move_strip(addend.loader, address_of(values), address, count, 8, addend.strips.step)
