"""From indices to keys, and from masks to indices."""

from typing import Annotated

from roundonce._backends.cpu.compiler.intrinsics import atomic_max, bit_length, ints, wrapping_add
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Ints, Scratch, field_address, item, report
from roundonce._backends.cpu.jobs import BLOCK, COUNT, BagsJob, IndexColumn, LocateJob, MaskJob
from roundonce._backends.cpu.kernels.addressing import get_key, read_flat, set_key, share, write_keys
from roundonce._core.plans import NO_ROW


class Buffers(Scratch):
    values: Annotated[Ints, BLOCK]
    rows: Annotated[Ints, BLOCK]
    spare: Annotated[Ints, 2 * BLOCK]


@helper
def _values(column: IndexColumn, first: int, count: int, buffers: Buffers) -> Ints:
    array = column.values
    if column.is_plain and array.address % 8 == 0:
        values: Ints = ints(array.address) + first
        return values
    read_flat(array, first, count, buffers.values, buffers.spare)
    return buffers.values


@helper
def _combine_quickly(job: LocateJob, first: int, count: int, buffers: Buffers) -> bool:
    """Handle the usual block, of 32-bit keys from indices in `[0, extent)`. Say if it was one."""
    rows, signs = buffers.rows, 0
    for place in range(job.column_count):
        column = item(job.columns, place)
        values, extent = _values(column, first, count, buffers), column.extent & 0x7FFFFFFF
        for i in range(count):
            value = values[i]
            signs |= value | wrapping_add(~value, extent)
            rows[i] = wrapping_add((rows[i] & 0xFFFFFFFF) * extent, value) if place else value
    return signs >= 0


@helper
def _combine(job: LocateJob, first: int, count: int, buffers: Buffers) -> None:
    rows = buffers.rows
    for i in range(count):
        rows[i] = 0
    for place in range(job.column_count):
        column = item(job.columns, place)
        values, extent = _values(column, first, count, buffers), column.extent
        turn = extent if column.wraps else 0
        for i in range(count):
            value, row = values[i], rows[i]
            value += turn if value < 0 else 0
            rows[i] = row * extent + value if ((value | row) >= 0) & (value < extent) else NO_ROW
    signs = 0
    for i in range(count):
        signs |= rows[i]
    if signs < 0:
        report(job, "failed", 1)


def locate(job: LocateJob, phase: int, task: int, buffers: Buffers) -> None:
    rows, skip, highest = buffers.rows, job.skip, 0
    stop = share(job.keys.length, job.chunks, task + 1)
    is_usual = job.keys.size == 4 and job.column_count > 0
    for first in range(share(job.keys.length, job.chunks, task), stop, BLOCK):
        count = min(BLOCK, stop - first)
        is_usual = is_usual and _combine_quickly(job, first, count, buffers)
        if not is_usual:
            _combine(job, first, count, buffers)
        if skip != NO_ROW:
            for i in range(count):
                rows[i] = NO_ROW if rows[i] == skip else rows[i]
        if job.finds_bound:
            for i in range(count):
                highest = max(highest, rows[i])
        write_keys(job.keys, first, count, rows)
    atomic_max(field_address(job, "key_bits"), bit_length(highest))


@helper
def _give_bag(job: BagsJob, bag: int, first: int, stop: int) -> None:
    for i in range(first, stop):
        is_skipped = get_key(job.keys.address, job.keys.size, i) == NO_ROW
        set_key(job.bags.address, job.bags.size, i, NO_ROW if is_skipped else bag)


def number_bags(job: BagsJob, phase: int, task: int, buffers: Buffers) -> None:
    done, length = 0, job.keys.length
    for first in range(0, job.bag_count, BLOCK):
        count = min(BLOCK, job.bag_count - first)
        if job.offsets.address:
            read_flat(job.offsets, first, count, buffers.values, buffers.spare)
        for bag in range(first, first + count):
            start = buffers.values[bag - first] if job.offsets.address else bag * job.size
            if start < done or start > (length if bag else 0):
                report(job, "failed", 1)
                start = min(max(start, done), length) if bag else 0
            _give_bag(job, bag - 1, done, start)
            done = start
    _give_bag(job, job.bag_count - 1, done, length)


def find_true(job: MaskJob, phase: int, task: int, buffers: Buffers) -> None:
    """Count a chunk's true elements. Then, once the counts are cumulative, list them."""
    counts, positions = ints(job.counts), ints(job.positions)
    found = 0 if phase == COUNT or task == 0 else counts[task - 1]
    stop = share(job.length, job.chunks, task + 1)
    for first in range(share(job.length, job.chunks, task), stop, BLOCK):
        count = min(BLOCK, stop - first)
        read_flat(job.mask, first, count, buffers.values, buffers.spare)
        if phase == COUNT:
            for i in range(count):
                found += buffers.values[i]
            continue
        listed = 0
        for i in range(count):
            buffers.rows[listed] = first + i
            listed += buffers.values[i]
        # Another thread may have changed the mask since it was counted.
        for i in range(min(listed, counts[task] - found)):
            positions[found + i] = buffers.rows[i]
        found += listed
    if phase == COUNT:
        counts[task] = found
