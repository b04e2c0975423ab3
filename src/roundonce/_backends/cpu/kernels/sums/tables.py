"""The plain sum for narrow rows: each thread adds its share of the terms into a table of its own."""

from roundonce._backends.cpu.compiler import fpu
from roundonce._backends.cpu.compiler.intrinsics import (
    bits_of,
    floats,
    from_bits,
    ints,
    prefetch,
    wrapping_add,
)
from roundonce._backends.cpu.compiler.lowering import helper, separate_helper
from roundonce._backends.cpu.compiler.structs import Ints, report
from roundonce._backends.cpu.compiler.vectors import F64, Vec, load, store, traced
from roundonce._backends.cpu.jobs import BLOCK, FILL_TABLES, MERGE_TABLES, TableJob
from roundonce._backends.cpu.kernels.addressing import read_flat
from roundonce._backends.cpu.kernels.sums.table_blocks import (
    AHEAD,
    CACHED_WORDS,
    Buffers,
    part_of,
    read_block,
    write_block,
)

# Marks a cell that no key names. As a float it is -0, which any term plus 0 replaces; integers count from it.
_UNTOUCHED = -(2**63)


@helper
def _add(job: TableJob, cell: int, term: int) -> int:
    total: int = (
        wrapping_add(cell, term) if job.is_integer else bits_of(from_bits(cell) + (from_bits(term) + 0.0))
    )
    return total


@traced
def _add_four(cells: Vec, terms: Vec) -> None:
    store(cells, load(cells, F64, 4) + (load(terms, F64, 4) + 0.0))


@separate_helper
def _add_points(table: Ints, keys: Ints, values: Ints, count: int, is_cached: bool) -> None:
    for i in range(count):
        if not is_cached:
            prefetch(table + keys[i + AHEAD])
        if keys[i] >= 0:
            floats(table)[keys[i]] += floats(values)[i] + 0.0


@helper
def _add_block(job: TableJob, table: Ints, keys: Ints, values: Ints, count: int) -> None:
    width = job.width
    if width == 1 and not job.is_integer:
        _add_points(table, keys, values, count, job.line_cells <= CACHED_WORDS)
        return
    in_vectors = 0 if job.is_integer else width & ~3
    for i in range(count):
        prefetch(table + keys[i + AHEAD] * width)
        if keys[i] >= 0:
            cells, terms = table + keys[i] * width, values + i * width
            for j in range(0, in_vectors, 4):
                _add_four(cells + j, terms + j)
            j = in_vectors
            while j < width:
                cells[j] = _add(job, cells[j], terms[j])
                j += 1


@helper
def _fill(job: TableJob, task: int, buffers: Buffers) -> None:
    chunk, number = divmod(task, job.table_count)
    first_line, last_line = part_of(job.cells // job.line_cells, job.line_chunks, chunk)
    for line in range(first_line, last_line):
        table = ints(job.tables) + (number * job.cells + line * job.line_cells)
        for cell in range(job.line_cells):
            table[cell] = _UNTOUCHED
        first, stop = part_of(job.keys.length, job.table_count, number)
        while first < stop:
            if fpu.has_rounded():
                return
            count = read_block(job, line, first, stop, buffers)
            _add_block(job, table, buffers.keys, buffers.values, count)
            first += count


@helper
def _merge(job: TableJob, first: int, count: int, buffers: Buffers) -> None:
    totals = ints(job.tables) + first
    for other in range(1, job.table_count):
        table = totals + other * job.cells
        for i in range(count):
            if job.is_integer:
                totals[i] = wrapping_add(totals[i], table[i] ^ _UNTOUCHED)
            else:
                totals[i] = bits_of(from_bits(totals[i]) + from_bits(table[i]))
    # A float's old value may round, so it is added before anything is written. An integer's is added last,
    # since the sum could then equal the mark.
    if job.base.address and not job.is_integer:
        read_flat(job.base, first, count, buffers.values, buffers.spare)
        for i in range(count):
            total = bits_of(from_bits(totals[i]) + (from_bits(buffers.values[i]) + 0.0))
            totals[i] = _UNTOUCHED if totals[i] == _UNTOUCHED else total


@helper
def _write(job: TableJob, first: int, count: int, buffers: Buffers) -> None:
    totals = ints(job.tables) + first
    for i in range(count):
        buffers.totals[i], buffers.is_touched[i] = totals[i], totals[i] != _UNTOUCHED
    if job.is_integer:
        if job.base.address:
            read_flat(job.base, first, count, buffers.values, buffers.spare)
        for i in range(count):
            buffers.totals[i] = wrapping_add(
                totals[i] ^ _UNTOUCHED, buffers.values[i] if job.base.address else 0
            )
    write_block(job, first, count, buffers)


def sum_in_tables(job: TableJob, phase: int, task: int, buffers: Buffers) -> None:
    fpu.clear_rounded()
    if phase == FILL_TABLES:
        _fill(job, task, buffers)
    else:
        start, stop = part_of(job.cells, job.chunks, task)
        for first in range(start, stop, BLOCK):
            if phase == MERGE_TABLES:
                _merge(job, first, min(BLOCK, stop - first), buffers)
            else:
                _write(job, first, min(BLOCK, stop - first), buffers)
    if fpu.has_rounded():
        report(job, "failed", 1)
