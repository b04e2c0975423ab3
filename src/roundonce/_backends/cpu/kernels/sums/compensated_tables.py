"""Tables of double-doubles, for narrow rows whose plain sums round, and for means and weighted sums.

A cell holds a lane of `double_double`, and then its number of terms. The job fails if anything overflows, so
a sum that is not finite is right.
"""

from roundonce._backends.cpu.compiler import fpu
from roundonce._backends.cpu.compiler.intrinsics import bits_of, floats, fused_multiply_add, ints, prefetch
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, report
from roundonce._backends.cpu.jobs import (
    BLOCK,
    COMPENSATED_CELL,
    DOUBLE_DOUBLE_PARTS,
    FILL_TABLES,
    MERGE_TABLES,
    PITCH,
    TableJob,
)
from roundonce._backends.cpu.kernels import double_double
from roundonce._backends.cpu.kernels.addressing import read_flat
from roundonce._backends.cpu.kernels.double_double import may_underflow, two_sum
from roundonce._backends.cpu.kernels.sums.table_blocks import (
    AHEAD,
    CACHED_WORDS,
    Buffers,
    part_of,
    read_block,
    write_block,
)

_HIGH, _LOW, _BOUND, _COUNT = range(COMPENSATED_CELL)


@helper
def _add_low(cell: Floats, value: float) -> None:
    cell[_LOW], lost = two_sum(cell[_LOW], value)
    cell[_BOUND] += abs(lost)


@helper
def _add(cell: Floats, value: float) -> None:
    cell[_HIGH], error = two_sum(cell[_HIGH], value)
    _add_low(cell, error)
    cell[_COUNT] += 1.0


@helper
def _weigh(job: TableJob, count: int, width: int, buffers: Buffers) -> None:
    """Replace the terms by their products, and note those products' errors."""
    values, doubts = floats(buffers.values), 0
    for i in range(count):
        for j in range(i * width, (i + 1) * width):
            value, weight = values[j], buffers.factors[i]
            values[j] = value * weight
            if job.product_parts == 2:
                buffers.errors[j] = fused_multiply_add(value, weight, -(value * weight))
                doubts += may_underflow(value, weight)
    if doubts:
        report(job, "failed", 1)


@helper
def _add_block(job: TableJob, table: Floats, count: int, width: int, buffers: Buffers) -> None:
    keys, values, pitch = buffers.keys, floats(buffers.values), width * COMPENSATED_CELL
    if job.product_parts:
        _weigh(job, count, width, buffers)
    is_cached, has_errors = job.line_cells * COMPENSATED_CELL <= CACHED_WORDS, job.product_parts == 2
    for i in range(count):
        if not is_cached:
            prefetch(table + keys[i + AHEAD] * pitch)
        if keys[i] >= 0:
            for j in range(width):
                cell = table + (keys[i] * pitch + j * COMPENSATED_CELL)
                _add(cell, values[i * width + j])
                if has_errors:
                    _add_low(cell, buffers.errors[i * width + j])


@helper
def _add_points(job: TableJob, table: Floats, count: int, buffers: Buffers) -> None:
    _add_block(job, table, count, 1, buffers)


@helper
def _fill(job: TableJob, task: int, buffers: Buffers) -> None:
    chunk, number = divmod(task, job.table_count)
    first_line, last_line = part_of(job.cells // job.line_cells, job.line_chunks, chunk)
    for line in range(first_line, last_line):
        table = floats(job.tables) + (number * job.cells + line * job.line_cells) * COMPENSATED_CELL
        for word in range(job.line_cells * COMPENSATED_CELL):
            table[word] = 0.0
        first, stop = part_of(job.keys.length, job.table_count, number)
        while first < stop:
            count = read_block(job, line, first, stop, buffers)
            if job.product_parts:
                read_flat(job.weights, first, count, ints(buffers.factors), buffers.spare)
            if job.width == 1:
                _add_points(job, table, count, buffers)
            else:
                _add_block(job, table, count, job.width, buffers)
            first += count


@helper
def _settle(job: TableJob, cells: Floats, first: int, count: int, buffers: Buffers) -> None:
    """Join the tables' cells, and leave in the first table the rounded sums and the counts."""
    state, counts = buffers.state, buffers.factors
    for i in range(count):
        counts[i] = 0.0
    for number in range(job.table_count):
        table, into = cells + number * job.cells * COMPENSATED_CELL, buffers.other_state if number else state
        for i in range(count):
            for part in range(DOUBLE_DOUBLE_PARTS):
                into[part * PITCH + i] = table[i * COMPENSATED_CELL + part]
            counts[i] += table[i * COMPENSATED_CELL + _COUNT]
        if number:
            double_double.merge(state, into, PITCH, count)
    if job.base.address:
        read_flat(job.base, first, count, buffers.values, buffers.spare)
        double_double.add(state, floats(buffers.values), count)
    if job.is_mean:
        for i in range(count):
            buffers.errors[i] = max(counts[i], 1.0)
        double_double.divide(state, buffers.errors, count)
    if double_double.settle(state, buffers.errors, count, job.rounding, True):
        report(job, "failed", 1)
    for i in range(count):
        cells[i * COMPENSATED_CELL + _HIGH], cells[i * COMPENSATED_CELL + _COUNT] = (
            buffers.errors[i],
            counts[i],
        )


def sum_in_tables(job: TableJob, phase: int, task: int, buffers: Buffers) -> None:
    fpu.clear_rounded()
    if phase == FILL_TABLES:
        _fill(job, task, buffers)
    else:
        start, stop = part_of(job.cells, job.chunks, task)
        for first in range(start, stop, BLOCK):
            cells, count = floats(job.tables) + first * COMPENSATED_CELL, min(BLOCK, stop - first)
            if phase == MERGE_TABLES:
                _settle(job, cells, first, count, buffers)
                continue
            for i in range(count):
                buffers.totals[i] = bits_of(cells[i * COMPENSATED_CELL + _HIGH])
                buffers.is_touched[i] = cells[i * COMPENSATED_CELL + _COUNT] != 0
            write_block(job, first, count, buffers)
    if fpu.has_overflowed():
        report(job, "failed", 1)
