"""From indices to keys, and from masks to indices."""

from typing import Annotated

from roundonce.backends.cpu.jobs import BLOCK, COUNT, LocateJob, MaskJob
from roundonce.backends.cpu.kernels.machine import atomic_max, ints
from roundonce.backends.cpu.kernels.records import Ints, Scratch, field_address, item, report
from roundonce.backends.cpu.kernels.walking import read_flat, set_key, share
from roundonce.plans import NO_ROW


class Buffers(Scratch):
    values: Annotated[Ints, BLOCK]
    rows: Annotated[Ints, BLOCK]
    spare: Annotated[Ints, 2 * BLOCK]


def locate(job: LocateJob, phase: int, task: int, buffers: Buffers) -> None:
    values, rows = buffers.values, buffers.rows
    stop = share(job.keys.length, job.chunks, task + 1)
    lowest, highest = 0, NO_ROW
    for first in range(share(job.keys.length, job.chunks, task), stop, BLOCK):
        count = min(BLOCK, stop - first)
        for i in range(count):
            rows[i] = 0
        for place in range(job.column_count):
            column = item(job.columns, place)
            read_flat(column.values, first, count, values, buffers.spare)
            extent = column.extent
            turn = extent if column.wraps else 0
            for i in range(count):
                value = values[i] + (turn if values[i] < 0 else 0)
                is_valid = ((value | rows[i]) >= 0) & (value < extent)
                rows[i] = rows[i] * extent + value if is_valid else NO_ROW
        for i in range(count):
            key = NO_ROW if rows[i] == job.skip else rows[i]
            lowest, highest = lowest | rows[i], max(highest, key)
            set_key(job.keys.address, job.keys.size, first + i, key)
    atomic_max(field_address(job, "bound"), highest + 1)
    if lowest < 0:
        report(job, "failed", 1)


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
