"""Tier 1 for narrow rows: each thread adds its share of the terms into a table of its own."""

from typing import Annotated

from roundonce.backends.cpu.jobs import BLOCK, FILL_TABLES, MERGE_TABLES, TableJob
from roundonce.backends.cpu.kernels import fpu
from roundonce.backends.cpu.kernels.compiler import helper
from roundonce.backends.cpu.kernels.machine import bits_of, from_bits, ints, prefetch, wrapping_add
from roundonce.backends.cpu.kernels.records import Ints, Scratch, report
from roundonce.backends.cpu.kernels.walking import get_key, move_listed, read_flat, share, to_addresses

# Marks a cell that no key names. As a float it is -0, which any term plus 0 replaces; integers count from it.
_UNTOUCHED = -(2**63)
_AHEAD = 32


class Buffers(Scratch):
    values: Annotated[Ints, BLOCK]
    cells: Annotated[Ints, BLOCK]
    spare: Annotated[Ints, 2 * BLOCK]


@helper
def _add(job: TableJob, cell: int, term: int) -> int:
    total: int = (
        wrapping_add(cell, term) if job.is_integer else bits_of(from_bits(cell) + (from_bits(term) + 0.0))
    )
    return total


@helper
def _fill(job: TableJob, task: int, buffers: Buffers) -> None:
    table, width, keys = ints(job.tables) + task * job.cells, job.width, job.keys
    for cell in range(job.cells):
        table[cell] = _UNTOUCHED
    first, stop = share(keys.length, job.table_count, task), share(keys.length, job.table_count, task + 1)
    while first < stop and not fpu.has_rounded():
        count = min(BLOCK // width, stop - first)
        read_flat(job.source, first * width, count * width, buffers.values, buffers.spare)
        for i in range(count):
            prefetch(table + get_key(keys.address, keys.size, min(first + i + _AHEAD, stop - 1)) * width)
            cell = get_key(keys.address, keys.size, first + i) * width
            if cell >= 0:
                table[cell] = _add(job, table[cell], buffers.values[i * width])
                for j in range(1, width):
                    table[cell + j] = _add(job, table[cell + j], buffers.values[i * width + j])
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
            totals[i] = _UNTOUCHED if totals[i] == _UNTOUCHED else _add(job, totals[i], buffers.values[i])


@helper
def _write(job: TableJob, first: int, count: int, buffers: Buffers) -> None:
    totals = ints(job.tables) + first
    if job.is_integer and job.base.address:
        read_flat(job.base, first, count, buffers.values, buffers.spare)
    touched = 0
    for i in range(count):
        total = totals[i]
        if job.is_integer:
            total = wrapping_add(total ^ _UNTOUCHED, buffers.values[i] if job.base.address else 0)
        buffers.cells[touched], buffers.values[touched] = first + i, total
        touched += totals[i] != _UNTOUCHED
    to_addresses(buffers.cells, buffers.cells, job.out.address, job.out.axes, touched)
    move_listed(job.out.mover, buffers.values, buffers.cells, touched, buffers.spare, False)


def sum_in_tables(job: TableJob, phase: int, task: int, buffers: Buffers) -> None:
    fpu.clear_rounded()
    if phase == FILL_TABLES:
        _fill(job, task, buffers)
    else:
        stop = share(job.cells, job.chunks, task + 1)
        for first in range(share(job.cells, job.chunks, task), stop, BLOCK):
            if phase == MERGE_TABLES:
                _merge(job, first, min(BLOCK, stop - first), buffers)
            else:
                _write(job, first, min(BLOCK, stop - first), buffers)
    if fpu.has_rounded():
        report(job, "rounded", 1)
