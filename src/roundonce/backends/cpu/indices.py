"""Index bookkeeping: from indices and masks to keys, and from keys to sorted groups."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundonce.backends.cpu import jobs
from roundonce.backends.cpu.launch import Runner, tasks_for, workers_for
from roundonce.backends.cpu.layout import flat, key_list, mover
from roundonce.backends.cpu.moves import convert
from roundonce.backends.host import host_array
from roundonce.backends.steps import first_bad_index
from roundonce.dtypes import INT32, INT64
from roundonce.plans import NO_ROW, Convert, Keys, Locate
from roundonce.views import View

NARROW_LIMIT = 2**31  # keys and positions below this take 4 bytes
_WORK_PER_KEY = 16  # in bytes moved, roughly
_WIDEST_DIGIT = 17


class Pairs(NamedTuple):
    """Each key that names a row, beside its position: sorted by row and then by position."""

    entries: jobs.KeyList
    memory: View


def sort(keys: Keys) -> Pairs:
    source = key_list(keys)
    workers = workers_for(source.length * _WORK_PER_KEY)
    # A digit's counters must not outnumber the keys, or the time would depend on the table's size.
    widest = min(max((source.length // workers).bit_length(), 6), _WIDEST_DIGIT)
    key_bits = 0 if keys.ascends else max((keys.bound - 1).bit_length(), 1)
    passes = max(-(-key_bits // widest), 1)
    bits = -(-key_bits // passes)
    counts = host_array((workers << bits,), INT64)
    buffers = [host_array((source.length, 2), keys.rows.dtype) for _ in range(min(passes, 2))]
    for done in range(passes):
        pairs = buffers[done % 2]
        job = jobs.SortJob(source, pairs.address, done * bits, bits, workers, counts.address)
        runner = Runner("grouping.sort_pass", job, workers)
        runner.run(workers, jobs.COUNT).run(1, jobs.ALLOT).run(workers, jobs.PLACE)
        source = jobs.KeyList(pairs.address, source.size, runner["length"])
    return Pairs(source, pairs)


def _on_host(values: View) -> NDArray[np.int64]:
    copy = host_array(values.shape, INT64)
    convert(Convert(copy, values))
    return np.asarray(copy.owner)


def locate(plan: Locate) -> Keys:
    length = math.prod(plan.shape)
    is_narrow = max(length, math.prod([index.extent for index in plan.indices])) < NARROW_LIMIT
    rows = host_array(plan.shape, INT32 if is_narrow else INT64)
    if length == 0:
        return Keys(rows, 0)
    columns = [
        jobs.IndexColumn(
            flat(values, mover(values.dtype, INT64)), extent, wraps and values.dtype.kind != "uint"
        )
        for _, values, extent, wraps, _ in plan.indices
    ]
    workers = workers_for(length * _WORK_PER_KEY)
    job = jobs.LocateJob(key_list(Keys(rows, 0)), tasks_for(workers), plan.skip, len(columns), tuple(columns))
    runner = Runner("locating.locate", job, workers).run(job.chunks)
    if plan.check and runner["failed"]:
        raise first_bad_index(plan, _on_host)
    keys = Keys(rows, runner["bound"], plan.ascends)
    if plan.last_only and not keys.ascends:
        pairs = sort(keys)
        Runner("grouping.walk_runs", jobs.RunsJob(pairs.entries, rows.address, 0), 1).run(1, jobs.KEEP_LAST)
    return keys


def nonzero(mask: View) -> View:
    if mask.size == 0:
        return host_array((0,), INT64)
    workers = workers_for(mask.size * INT64.size)
    counts = host_array((tasks_for(workers),), INT64)
    job = jobs.MaskJob(flat(mask, mover(mask.dtype, INT64)), mask.size, counts.size, counts.address, 0)
    Runner("locating.find_true", job, workers).run(job.chunks, jobs.COUNT)
    positions = host_array((int(counts.owner.cumsum(out=counts.owner)[-1]),), INT64)
    Runner("locating.find_true", job._replace(positions=positions.address), workers).run(
        job.chunks, jobs.PLACE
    )
    return positions


def unique(keys: Keys) -> tuple[View, Keys]:
    pairs = sort(keys)
    distinct = host_array((pairs.entries.length,), INT64)
    ranks = host_array(keys.rows.shape, keys.rows.dtype)
    job = jobs.RunsJob(pairs.entries, ranks.address, distinct.address)
    ranks.owner.fill(NO_ROW)
    length = Runner("grouping.walk_runs", job, 1).run(1, jobs.RANK_KEYS)["length"]
    return distinct.restride((length,), distinct.strides), Keys(ranks, length)
