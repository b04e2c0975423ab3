"""Bringing equal keys together, with a stable radix sort."""

from roundonce._backends.cpu.compiler.intrinsics import ints, prefetch
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import report
from roundonce._backends.cpu.jobs import (
    ALLOT,
    CACHE_LINE,
    COUNT,
    KEEP_LAST,
    PASS_STEPS,
    WHOLE_SORT,
    RunsJob,
    SortJob,
)
from roundonce._backends.cpu.kernels.addressing import count_pairs, get_key, set_key, share
from roundonce._core.plans import NO_ROW


@helper
def _pairs_after(job: SortJob, passes: int) -> int:
    return job.spare if job.passes - passes & 1 else job.pairs.address


@helper
def _sort_chunk(job: SortJob, done: int, step: int, task: int, size: int) -> None:
    """The first pass reads keys, and drops those that name no row. The others read pairs."""
    source, length, spacing = job.keys.address, job.keys.length, 1
    if done:
        source, length, spacing = _pairs_after(job, done), count_pairs(job.pairs), 2
    pairs, shift, last_digit = _pairs_after(job, done + 1), done * job.bits, (1 << job.bits) - 1
    counts = ints(job.counts) + (task << job.bits)
    entries = range(share(length, job.chunks, task), share(length, job.chunks, task + 1))
    if step == COUNT:
        for digit in range(last_digit + 1):
            counts[digit] = 0
        for i in entries:
            key = get_key(source, size, spacing * i)
            counts[key >> shift & last_digit] += key != NO_ROW
        return
    for i in entries:
        key = get_key(source, size, spacing * i)
        if key != NO_ROW:
            digit = key >> shift & last_digit
            place = counts[digit]
            counts[digit] = place + 1
            prefetch(pairs + 2 * size * place + CACHE_LINE)
            set_key(pairs, size, 2 * place, key)
            set_key(pairs, size, 2 * place + 1, i if spacing == 1 else get_key(source, size, 2 * i + 1))


@helper
def _allot(job: SortJob) -> None:
    counts, digits, start = ints(job.counts), 1 << job.bits, 0
    for digit in range(digits):
        for chunk in range(job.chunks):
            slot = chunk * digits + digit
            counts[slot], start = start, start + counts[slot]
    ints(job.pairs.counted)[0] = start


def sort(job: SortJob, phase: int, task: int, scratch: int) -> None:
    for each in range(job.passes * PASS_STEPS) if phase == WHOLE_SORT else range(phase, phase + 1):
        done, step = divmod(each, PASS_STEPS)
        if step == ALLOT:
            _allot(job)
        elif job.keys.size == 4:
            _sort_chunk(job, done, step, task, 4)
        else:
            _sort_chunk(job, done, step, task, 8)


def walk_runs(job: RunsJob, phase: int, task: int, scratch: int) -> None:
    """Drop all but the last key of each run of equal ones, or replace each key by its run's number."""
    pairs, size, length = job.pairs.address, job.pairs.size, count_pairs(job.pairs)
    runs = 0
    for i in range(length):
        key, position = get_key(pairs, size, 2 * i), get_key(pairs, size, 2 * i + 1)
        is_last = i + 1 == length or get_key(pairs, size, 2 * i + 2) != key
        if phase != KEEP_LAST:
            set_key(job.keys, size, position, runs)
            ints(job.distinct)[runs] = key
        elif not is_last:
            set_key(job.keys, size, position, NO_ROW)
        runs += is_last
    report(job, "length", runs)
