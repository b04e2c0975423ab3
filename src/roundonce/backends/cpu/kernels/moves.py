"""Convert, gather and overwrite: list pairs of rows, and hand them to a mover."""

from typing import Annotated

from roundonce.backends.cpu.jobs import BLOCK, GATHER_ROWS, OVERWRITE_ROWS, MoveJob
from roundonce.backends.cpu.kernels.compiler import helper
from roundonce.backends.cpu.kernels.machine import call
from roundonce.backends.cpu.kernels.records import Ints, Scratch
from roundonce.backends.cpu.kernels.walking import (
    chunk_of,
    get_key,
    list_addresses,
    share,
    start_of,
    to_addresses,
    width_of,
)


class Lists(Scratch):
    targets: Annotated[Ints, BLOCK]
    sources: Annotated[Ints, BLOCK]


@helper
def _keys_in_range(job: MoveJob, lists: Lists, first: int, low: int, high: int) -> int:
    """List a block's keys that are in `[low, high)`, and their positions. Return how many."""
    count = 0
    for position in range(first, min(first + BLOCK, job.keys.length)):
        key = get_key(job.keys.address, job.keys.size, position)
        lists.targets[count], lists.sources[count] = key, position
        count += (low <= key) & (key < high)
    return count


def move_rows(job: MoveJob, phase: int, task: int, lists: Lists) -> None:
    target, source = start_of(job.target, job.grid, task), start_of(job.source, job.grid, task)
    width, chunk = width_of(job.grid, task), chunk_of(job.grid, task)
    low, high = share(job.rows, job.grid.chunks, chunk), share(job.rows, job.grid.chunks, chunk + 1)
    # To overwrite, a chunk owns rows of the target and goes through all the keys in order: the last wins.
    start, stop = (0, job.keys.length) if phase == OVERWRITE_ROWS else (low, high)
    for first in range(start, stop, BLOCK):
        if phase == OVERWRITE_ROWS:
            count = _keys_in_range(job, lists, first, low, high)
            to_addresses(lists.targets, lists.targets, target, job.target.rows, count)
            to_addresses(lists.sources, lists.sources, source, job.source.rows, count)
        else:
            count = min(BLOCK, stop - first)
            list_addresses(lists.targets, target, job.target.rows, first, count)
            if phase == GATHER_ROWS:
                for i in range(count):
                    lists.sources[i] = get_key(job.keys.address, job.keys.size, first + i)
                to_addresses(lists.sources, lists.sources, source, job.source.rows, count)
            else:
                list_addresses(lists.sources, source, job.source.rows, first, count)
        call(job.mover, lists.targets, lists.sources, count, width, job.target.step, job.source.step)
