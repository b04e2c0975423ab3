"""Convert, gather and overwrite: list pairs of rows, and hand them to a convert kernel."""

from typing import Annotated

from roundonce._backends.cpu.compiler.intrinsics import call
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Ints, Scratch
from roundonce._backends.cpu.jobs import (
    BLOCK,
    COPY_ROWS,
    COPY_UNNAMED_ROWS,
    GATHER_ROWS,
    OVERWRITE_ROWS,
    MoveJob,
)
from roundonce._backends.cpu.kernels.addressing import (
    chunk_of,
    count_pairs,
    first_pair,
    get_key,
    list_addresses,
    read_keys,
    share,
    start_of,
    to_addresses,
    width_of,
)


class Lists(Scratch):
    keys: Annotated[Ints, BLOCK]
    targets: Annotated[Ints, BLOCK]
    sources: Annotated[Ints, BLOCK]


@helper
def _keys_in_range(job: MoveJob, lists: Lists, first: int, count: int, low: int, high: int) -> int:
    """List the keys of a block that are in `[low, high)`, and their positions. Return how many."""
    targets, sources = lists.targets, lists.sources
    read_keys(job.keys, first, count, lists.keys)
    signs = 0
    for i in range(count):
        key = lists.keys[i]
        targets[i], sources[i] = key, first + i
        signs |= key - low | high - 1 - key
    if signs >= 0:
        return count
    listed = 0
    for i in range(count):
        key = lists.keys[i]
        targets[listed], sources[listed] = key, first + i
        listed += (key - low | high - 1 - key) >= 0
    return listed


@helper
def _unnamed_rows(job: MoveJob, lists: Lists, first: int, count: int) -> int:
    """List the rows of a block that none of the sorted pairs names. Return how many."""
    pairs, length = job.keys, count_pairs(job.keys)
    listed = pair = 0
    for row in range(first, first + count):
        pair = first_pair(pairs, row, pair)
        lists.targets[listed] = lists.sources[listed] = row
        listed += pair == length or get_key(pairs.address, pairs.size, 2 * pair) != row
    return listed


def move_rows(job: MoveJob, phase: int, task: int, lists: Lists) -> None:
    target, source = start_of(job.target, job.grid, task), start_of(job.source, job.grid, task)
    width, chunk = width_of(job.grid, task), chunk_of(job.grid, task)
    low, high = share(job.rows, job.grid.chunks, chunk), share(job.rows, job.grid.chunks, chunk + 1)
    # To overwrite, a chunk owns rows of the target and goes through all the keys in order: the last wins.
    start, stop = (0, job.keys.length) if phase == OVERWRITE_ROWS else (low, high)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        if phase == OVERWRITE_ROWS:
            count = _keys_in_range(job, lists, first, count, low, high)
        elif phase == COPY_UNNAMED_ROWS:
            count = _unnamed_rows(job, lists, first, count)
        elif phase == GATHER_ROWS:
            read_keys(job.keys, first, count, lists.sources)
        if phase in (COPY_ROWS, GATHER_ROWS):
            list_addresses(lists.targets, target, job.target.rows, first, count)
        else:
            to_addresses(lists.targets, target, job.target.rows, count)
        if phase == COPY_ROWS:
            list_addresses(lists.sources, source, job.source.rows, first, count)
        else:
            to_addresses(lists.sources, source, job.source.rows, count)
        call(
            job.convert_kernel,
            lists.targets,
            lists.sources,
            count,
            width,
            job.target.step,
            job.source.step,
            job.streams,
        )
