"""Bringing equal keys together, with a stable radix sort."""

from roundonce.backends.cpu.jobs import ALLOT, COUNT, KEEP_LAST, RunsJob, SortJob
from roundonce.backends.cpu.kernels.machine import ints
from roundonce.backends.cpu.kernels.records import report
from roundonce.backends.cpu.kernels.walking import get_key, set_key, share
from roundonce.plans import NO_ROW


def sort_pass(job: SortJob, phase: int, task: int, scratch: int) -> None:
    digits = 1 << job.bits
    if phase == ALLOT:
        counts, start = ints(job.counts), 0
        for digit in range(digits):
            for chunk in range(job.chunks):
                slot = chunk * digits + digit
                counts[slot], start = start, start + counts[slot]
        report(job, "length", start)
        return

    counts = ints(job.counts) + task * digits
    source, size = job.source.address, job.source.size
    spacing = 1 if job.shift == 0 else 2
    entries = range(
        share(job.source.length, job.chunks, task), share(job.source.length, job.chunks, task + 1)
    )
    if phase == COUNT:
        for digit in range(digits):
            counts[digit] = 0
        for i in entries:
            key = get_key(source, size, spacing * i)
            counts[key >> job.shift & digits - 1] += key != NO_ROW
    else:
        for i in entries:
            key = get_key(source, size, spacing * i)
            if key != NO_ROW:
                digit = key >> job.shift & digits - 1
                place = counts[digit]
                counts[digit] = place + 1
                set_key(job.pairs, size, 2 * place, key)
                set_key(
                    job.pairs, size, 2 * place + 1, i if spacing == 1 else get_key(source, size, 2 * i + 1)
                )


def walk_runs(job: RunsJob, phase: int, task: int, scratch: int) -> None:
    """Drop all but the last key of each run of equal ones, or replace each key by its run's number."""
    pairs, size = job.pairs.address, job.pairs.size
    runs = 0
    for i in range(job.pairs.length):
        key, position = get_key(pairs, size, 2 * i), get_key(pairs, size, 2 * i + 1)
        is_last = i + 1 == job.pairs.length or get_key(pairs, size, 2 * i + 2) != key
        if phase != KEEP_LAST:
            set_key(job.keys, size, position, runs)
            ints(job.distinct)[runs] = key
        elif not is_last:
            set_key(job.keys, size, position, NO_ROW)
        runs += is_last
    report(job, "length", runs)
