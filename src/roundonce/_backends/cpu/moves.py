"""Jobs that move data and sum nothing: convert, gather and overwrite."""

import math

from roundonce._backends.axes import axes_of, copy_axes, shared_axes, size_of
from roundonce._backends.cpu import jobs
from roundonce._backends.cpu.layout import Columns, convert_kernel, key_list, moved_types, table
from roundonce._backends.cpu.runtime.launch import Runner, workers_for
from roundonce._backends.host import host_array
from roundonce._core.dtypes import FLOAT64
from roundonce._core.plans import Convert, Gather, Keys
from roundonce._core.views import View

STREAMED_BYTES = 32 * 2**20
_TILE = 16384
_SHORT_STRIP = 8


def streams(out: View) -> bool:
    """Whether a result is too large to stay in the cache, and is better written past it."""
    return out.size * out.dtype.size >= STREAMED_BYTES


def _streams_in_order(out: View) -> bool:
    """A new page is in the cache when it is first written, since the system has just cleared it."""
    return streams(out) and not out.is_new


def _work_bytes(elements: int, out: View, source: View) -> int:
    return elements * (out.dtype.size + source.dtype.size)


def convert(plan: Convert) -> None:
    out, source = plan.out, plan.source
    if out.size == 0:
        return
    rows, strip = copy_axes(plan)
    planes = []
    if strip[0] < _SHORT_STRIP and rows and rows[-1][0] >= 4 * _SHORT_STRIP:
        planes, strip = [strip], rows.pop()
    columns = Columns(planes, strip)
    workers = workers_for(_work_bytes(out.size, out, source))
    job = jobs.MoveJob(
        convert_kernel(source.dtype, out.dtype, plan.saturate),
        columns.strips(out, 0, table(rows, 0)),
        columns.strips(source, 1, table(rows, 1)),
        columns.grid(_TILE, size_of(rows), workers),
        size_of(rows),
        jobs.NO_KEYS,
        _streams_in_order(out),
    )
    Runner("moves.rows.move_rows", job, workers).run(job.grid.tasks, jobs.COPY_ROWS)


def _zeros_like(view: View) -> View:
    return View(
        0, view.shape, (0,) * view.ndim, view.dtype, None
    )  # convert kernels read the address 0 as zeros


def fill(out: View, value: float) -> None:
    source = _zeros_like(out)
    if value != 0:
        source = host_array((), FLOAT64).broadcast_to(out.shape)
        source.owner[0] = value
    convert(Convert(out, source))


def _move_by_key(out: View, source: View, row_rank: int, keys: jobs.KeyList, rows: int, phase: int) -> None:
    """`rows` are shared out between the chunks."""
    columns = Columns.of(shared_axes([out, source], row_rank), 2)
    moved_rows = keys.length if phase == jobs.OVERWRITE_ROWS else rows
    elements = moved_rows * columns.strip[0] * size_of(columns.planes)
    if elements == 0:
        return
    workers = workers_for(_work_bytes(elements, out, source) + moved_rows * jobs.CACHE_LINE)
    # To overwrite, each chunk reads all the keys, so it needs work enough for every key to repay that.
    useful_chunks = min(workers, 1 + columns.strip[0] * out.dtype.size // 16)
    grid = columns.grid(_TILE, min(rows, useful_chunks) if phase == jobs.OVERWRITE_ROWS else rows, workers)
    job = jobs.MoveJob(
        convert_kernel(source.dtype, out.dtype),
        columns.strips(out, 0, table(axes_of(out, 0, out.ndim - row_rank))),
        columns.strips(source, 1, table(axes_of(source, 0, source.ndim - row_rank))),
        grid,
        rows,
        keys,
        _streams_in_order(out)
        if phase == jobs.GATHER_ROWS
        else streams(out) and phase != jobs.OVERWRITE_ROWS,
    )
    if (
        phase == jobs.OVERWRITE_ROWS
        and elements == moved_rows
        and job.target.rows[0] == job.source.rows[0] == 1
    ):
        Runner("moves.points.overwriter", job, 1, *moved_types(source.dtype, out.dtype)).run(1)
    else:
        Runner("moves.rows.move_rows", job, workers).run(grid.tasks, phase)


def gather(plan: Gather) -> None:
    out, source, keys = plan
    _move_by_key(out, source, out.ndim - keys.rows.ndim, key_list(keys), keys.rows.size, jobs.GATHER_ROWS)


def overwrite(out: View, source: View, keys: Keys) -> None:
    _move_by_key(out, source, source.ndim - keys.rows.ndim, key_list(keys), keys.bound, jobs.OVERWRITE_ROWS)


def copy_unnamed_rows(out: View, base: View | None, row_rank: int, pairs: jobs.KeyList) -> None:
    """Write `base`, or zeros, to the rows that no pair names."""
    rows = math.prod(out.shape[: out.ndim - row_rank])
    _move_by_key(out, base or _zeros_like(out), row_rank, pairs, rows, jobs.COPY_UNNAMED_ROWS)
