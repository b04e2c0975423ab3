"""Jobs that move data and sum nothing: convert, gather and overwrite."""

from roundonce.backends.axes import axes_of, copy_axes, shared_axes, size_of
from roundonce.backends.cpu import jobs
from roundonce.backends.cpu.launch import Runner, workers_for
from roundonce.backends.cpu.layout import (
    Columns,
    key_list,
    mover,
    table,
)
from roundonce.backends.host import host_array
from roundonce.dtypes import FLOAT64
from roundonce.plans import Convert, Gather, Keys
from roundonce.views import View

_TILE = 16384
_SHORT_STRIP = 8


def _work_bytes(elements: int, out: View, source: View) -> int:
    return elements * (out.dtype.size + source.dtype.size)


def convert(plan: Convert) -> None:
    out, source = plan
    if out.size == 0:
        return
    rows, strip = copy_axes(plan)
    planes = []
    if strip[0] < _SHORT_STRIP and rows and rows[-1][0] >= 4 * _SHORT_STRIP:
        planes, strip = [strip], rows.pop()
    columns = Columns(planes, strip)
    workers = workers_for(_work_bytes(out.size, out, source))
    job = jobs.MoveJob(
        mover(source.dtype, out.dtype),
        columns.strips(out, 0, table(rows, 0)),
        columns.strips(source, 1, table(rows, 1)),
        columns.grid(_TILE, size_of(rows), workers),
        size_of(rows),
        jobs.NO_KEYS,
    )
    Runner("moves.move_rows", job, workers).run(job.grid.tasks, jobs.COPY_ROWS)


def fill(out: View, value: float) -> None:
    source = host_array((), FLOAT64)
    source.owner[0] = value
    if value == 0:
        source = source._replace(dtype=out.dtype)  # zero has the same bits in every type
    convert(Convert(out, source.broadcast_to(out.shape)))


def _move_by_key(out: View, source: View, keys: Keys, phase: int) -> None:
    by_key = out if phase == jobs.GATHER_ROWS else source
    if by_key.size == 0:
        return
    row_rank = by_key.ndim - keys.rows.ndim
    columns = Columns.of(shared_axes([out, source], row_rank), 2)
    workers = workers_for(_work_bytes(by_key.size, out, source) + keys.rows.size * jobs.CACHE_LINE)
    if phase == jobs.GATHER_ROWS:
        rows = keys.rows.size
        grid = columns.grid(_TILE, rows, workers)
    else:
        # Each chunk owns some rows of the result and reads all the keys, so have no more than needed.
        rows = keys.bound
        grid = columns.grid(_TILE, min(rows, workers), workers)
    job = jobs.MoveJob(
        mover(source.dtype, out.dtype),
        columns.strips(out, 0, table(axes_of(out, 0, out.ndim - row_rank))),
        columns.strips(source, 1, table(axes_of(source, 0, source.ndim - row_rank))),
        grid,
        rows,
        key_list(keys),
    )
    Runner("moves.move_rows", job, workers).run(grid.tasks, phase)


def gather(plan: Gather) -> None:
    _move_by_key(plan.out, plan.table, plan.keys, jobs.GATHER_ROWS)


def overwrite(out: View, source: View, keys: Keys) -> None:
    _move_by_key(out, source, keys, jobs.OVERWRITE_ROWS)
