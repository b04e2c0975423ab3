"""Index bookkeeping: from indices and masks to keys, and from keys to sorted groups."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundonce._backends.axes import axes_of
from roundonce._backends.cpu import jobs
from roundonce._backends.cpu.layout import convert_kernel, flat, key_list
from roundonce._backends.cpu.moves import convert
from roundonce._backends.cpu.runtime.launch import Runner, tasks_for, workers_for, working_array
from roundonce._backends.host import host_array
from roundonce._backends.steps import first_bad_index, wraps
from roundonce._core import capture
from roundonce._core.dtypes import INT32, INT64
from roundonce._core.plans import NO_ROW, Bags, Convert, Index, Keys, Locate, bad_offsets
from roundonce._core.views import View

NARROW_LIMIT = 2**31  # keys and positions below this take 4 bytes
_WORK_PER_KEY = 16  # in bytes moved, roughly
_WIDEST_DIGIT = 11  # more places to write to would not stay in the cache
_FEW_ROWS, _FEW_KEYS = 2**17, 2**14


class Pairs(NamedTuple):
    """Each key that names a row, beside its position: sorted by row and then by position."""

    entries: jobs.KeyList
    memory: tuple[View, View]


def sort(keys: Keys) -> Pairs:
    source = key_list(keys)
    workers = workers_for(source.length * _WORK_PER_KEY)
    # A digit's counters must not outnumber the keys, or the time would depend on the table's size.
    widest = min(max((source.length // workers).bit_length(), 6), _WIDEST_DIGIT)
    key_bits = 0 if keys.ascends else max((keys.bound - 1).bit_length(), 1)
    passes = max(-(-key_bits // widest), 1)
    bits = -(-key_bits // passes)
    counts = working_array((1 + (workers << bits),), INT64)  # of the pairs, and then of each digit
    buffers = [working_array((source.length, 2), keys.rows.dtype) for _ in range(min(passes, 2))]
    pairs = jobs.KeyList(buffers[0].address, source.size, source.length, counts.address)
    job = jobs.SortJob(source, pairs, buffers[-1].address, passes, bits, workers, counts.address + INT64.size)
    runner = Runner("indices.grouping.sort", job, workers)
    if workers == 1:
        runner.run(1, jobs.WHOLE_SORT)
    else:
        for phase in range(passes * jobs.PASS_STEPS):
            runner.run(1 if phase % jobs.PASS_STEPS == jobs.ALLOT else workers, phase)
    return Pairs(pairs, (buffers[0], counts))


def _on_host(values: View) -> NDArray[np.int64]:
    copy = host_array(values.shape, INT64)
    convert(Convert(copy, values))
    return np.asarray(copy.owner)


def _column(index: Index) -> jobs.IndexColumn:
    values = index.values
    is_plain = values.dtype is INT64 and axes_of(values) == [(values.size, 8)]
    return jobs.IndexColumn(
        flat(values, convert_kernel(values.dtype, INT64)), index.extent, wraps(index), is_plain
    )


def locate(plan: Locate) -> Keys:
    length = math.prod(plan.shape)
    extent = math.prod([index.extent for index in plan.indices])
    is_narrow = max(length, extent) < NARROW_LIMIT
    rows = working_array(plan.shape, INT32 if is_narrow else INT64)
    if length == 0:
        return Keys(rows, 0)
    columns = list(map(_column, plan.indices))
    workers = workers_for(length * _WORK_PER_KEY)
    # Only many keys into a far larger table gain from their real bound. It is found to a power of two, so
    # that one capture serves fresh keys.
    finds_bound = length >= _FEW_KEYS and extent > max(4 * length, _FEW_ROWS)
    job = jobs.LocateJob(
        key_list(Keys(rows, 0)), tasks_for(workers), plan.skip, finds_bound, len(columns), tuple(columns)
    )
    runner = Runner("indices.locating.locate", job, workers).run(job.chunks)
    if plan.check and runner["failed"]:
        raise first_bad_index(plan, _on_host)
    keys = Keys(rows, min(1 << runner["key_bits"], extent) if finds_bound else extent, plan.ascends)
    if plan.last_only and not keys.ascends:
        pairs = sort(keys)
        runs = jobs.RunsJob(pairs.entries, rows.address, 0)
        Runner("indices.grouping.walk_runs", runs, 1).run(1, jobs.KEEP_LAST)
    return keys


def bags(plan: Bags) -> Keys:
    rows, offsets = plan.keys.rows, plan.offsets
    count = math.prod(rows.shape[:-1]) if offsets is None else offsets.size
    numbers = Keys(
        working_array(rows.shape, rows.dtype if count < NARROW_LIMIT else INT64), count, ascends=True
    )
    starts = jobs.NO_FLAT if offsets is None else flat(offsets, convert_kernel(offsets.dtype, INT64))
    job = jobs.BagsJob(key_list(plan.keys), key_list(numbers), starts, count, rows.shape[-1])
    runner = Runner("indices.locating.number_bags", job, 1).run(1)
    if offsets is not None and plan.check and runner["failed"]:
        raise bad_offsets(_on_host(offsets).tolist(), rows.size)
    return numbers


def nonzero(mask: View) -> View:
    capture.spoil()  # the shapes of all that follows depend on the mask
    if mask.size == 0:
        return working_array((0,), INT64)
    workers = workers_for(mask.size * INT64.size)
    counts = working_array((tasks_for(workers),), INT64)
    job = jobs.MaskJob(
        flat(mask, convert_kernel(mask.dtype, INT64)), mask.size, counts.size, counts.address, 0
    )
    Runner("indices.locating.find_true", job, workers).run(job.chunks, jobs.COUNT)
    positions = working_array((int(counts.owner.cumsum(out=counts.owner)[-1]),), INT64)
    Runner("indices.locating.find_true", job._replace(positions=positions.address), workers).run(
        job.chunks, jobs.PLACE
    )
    return positions


def unique(keys: Keys) -> tuple[View, Keys]:
    capture.spoil()  # the shapes of all that follows depend on the keys
    pairs = sort(keys)
    distinct = working_array((pairs.entries.length,), INT64)
    ranks = working_array(keys.rows.shape, keys.rows.dtype)
    job = jobs.RunsJob(pairs.entries, ranks.address, distinct.address)
    ranks.owner.fill(NO_ROW)
    length = Runner("indices.grouping.walk_runs", job, 1).run(1, jobs.RANK_KEYS)["length"]
    return distinct.restride((length,), distinct.strides), Keys(ranks, length)
