"""What both kinds of table share: reading a block of terms, and writing a block of finished cells."""

from typing import Annotated

from roundonce._backends.cpu.compiler.intrinsics import address_of, call, floats, prefetch
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints, Scratch
from roundonce._backends.cpu.jobs import BLOCK, CACHE_LINE, DOUBLE_DOUBLE_PARTS, NARROW_ROW, PITCH, TableJob
from roundonce._backends.cpu.kernels.addressing import (
    move_listed,
    move_strip,
    offset_of,
    read_flat,
    read_keys,
    share,
    to_addresses,
)

AHEAD = 128  # keys, whose cells are prefetched
CACHED_WORDS = 2**15  # a line of a table that is no longer needs no prefetching
_LONG_STRIP = 16


class Buffers(Scratch):
    values: Annotated[Ints, BLOCK * NARROW_ROW]
    keys: Annotated[Ints, BLOCK + AHEAD]
    spare: Annotated[Ints, 2 * BLOCK]
    totals: Annotated[Ints, BLOCK]
    is_touched: Annotated[Ints, BLOCK]
    factors: Annotated[Floats, BLOCK]  # weights or counts
    errors: Annotated[Floats, BLOCK * NARROW_ROW]
    state: Annotated[Floats, DOUBLE_DOUBLE_PARTS * PITCH]
    other_state: Annotated[Floats, DOUBLE_DOUBLE_PARTS * PITCH]


@helper
def part_of(total: int, parts: int, part: int) -> tuple[int, int]:
    return share(total, parts, part), share(total, parts, part + 1)


@helper
def _read_table_rows(job: TableJob, first: int, count: int, buffers: Buffers) -> None:
    """Read the rows that some positions stand for. The source's elements lie along one axis."""
    start, step, width, values = job.source.address, job.source.axes[2], job.width, buffers.values
    sources, targets = buffers.spare, buffers.spare + BLOCK
    read_keys(job.source_rows, first, count, sources)
    for i in range(count):
        sources[i] = start + sources[i] * (width * step) if sources[i] >= 0 else 0
        targets[i] = address_of(values + i * width)
    call(job.source.convert_kernel, targets, sources, count, width, 8, step, False)


@helper
def read_block(job: TableJob, line: int, first: int, stop: int, buffers: Buffers) -> int:
    """Read the next terms and their keys, and return how many. The keys that follow may be any numbers."""
    keys, count = job.keys, min(BLOCK, stop - first)
    if job.source_rows.address:
        _read_table_rows(job, first, count, buffers)
    else:
        start = (line * keys.length + first) * job.width
        read_flat(job.source, start, count * job.width, buffers.values, buffers.spare)
    for offset in range(0, BLOCK * keys.size, CACHE_LINE):
        prefetch(keys.address + (first + BLOCK + AHEAD) * keys.size + offset)
    read_keys(keys, first, min(count + AHEAD, stop - first), buffers.keys)
    for i in range(stop - first, count + AHEAD):
        buffers.keys[i] = 0
    return count


@helper
def _fill_gaps(job: TableJob, first: int, count: int, buffers: Buffers) -> bool:
    """Give untouched cells their old values. Say if those survive as floats, as a NaN's payload would not."""
    totals, old, has_base = floats(buffers.totals), floats(buffers.values), job.base.address != 0
    if has_base:
        read_flat(job.base, first, count, buffers.values, buffers.spare)
    nans = 0
    for i in range(count):
        value, is_touched = old[i] if has_base else 0.0, buffers.is_touched[i] != 0
        totals[i] = totals[i] if is_touched else value
        nans += (value != value) & (not is_touched)
    return nans == 0


@helper
def write_block(job: TableJob, first: int, count: int, buffers: Buffers) -> None:
    """Write the totals of the cells that are touched. The others already hold their old values."""
    out, totals = job.out, buffers.totals
    extent, stride = out.axes[1], out.axes[2]
    if extent >= _LONG_STRIP and not job.is_integer and _fill_gaps(job, first, count, buffers):
        done = 0
        while done < count:
            run = min(count - done, extent - (first + done) % extent)
            to = out.address + offset_of(out.axes, first + done)
            move_strip(out.convert_kernel, to, address_of(totals + done), run, stride, 8)
            done += run
        return
    listed = 0
    for i in range(count):
        buffers.keys[listed], totals[listed] = first + i, totals[i]
        listed += buffers.is_touched[i]
    to_addresses(buffers.keys, out.address, out.axes, listed)
    move_listed(out.convert_kernel, totals, buffers.keys, listed, buffers.spare, False)
