"""Scatter sums that add their terms into tables, in the order that they come."""

import math
from typing import NamedTuple

from roundonce._backends.axes import axes_of
from roundonce._backends.cpu import jobs, summing
from roundonce._backends.cpu.layout import convert_kernel, flat, key_list
from roundonce._backends.cpu.moves import convert, fill
from roundonce._backends.cpu.runtime.launch import Runner, tasks_for, working_array
from roundonce._backends.steps import write_base
from roundonce._core.dtypes import BOOL, FLOAT64, INT64
from roundonce._core.plans import Scatter
from roundonce._core.views import View

_WORDS_PER_KEY = 2  # the most that all the tables together may have
_WORDS_FOR_LINES = 2**19  # which they may have whatever the source's size
_LONG_LINE = 64  # keys
_NARROW_COMPENSATED_ROW = 4  # a wider one is quicker sorted, and summed in vectors


class _Layout(NamedTuple):
    """A table has lines, each of which takes all the keys, and has a row of `width` cells for each."""

    lines: int
    width: int
    line_cells: int
    most_words: int
    row_rank: int  # of the axes that stand for lines; 0 if there is one line

    def arrange(self, view: View) -> View:
        return view.move_to_front(range(view.ndim - self.row_rank, view.ndim))


def _layout(plan: Scatter, row_rank: int) -> _Layout:
    out, source, keys = plan.out, plan.source, plan.keys.rows.size
    width = math.prod(source.shape[source.ndim - row_rank :])
    if plan.source_rows is None and width > 1 and keys >= _LONG_LINE:
        # Where neighbouring terms have different keys, a whole row would be a cache miss for each element.
        (*_, (_, key_step)), (*_, (_, step)) = (
            axes_of(source, 0, source.ndim - row_rank),
            axes_of(source, source.ndim - row_rank),
        )
        if 0 < abs(key_step) < abs(step):
            most_words = max(
                source.size * source.dtype.size // INT64.size, min(_WORDS_FOR_LINES, source.size)
            )
            return _Layout(width, 1, out.size // width, most_words, row_rank)
    return _Layout(1, width, plan.keys.bound * width, _WORDS_PER_KEY * keys, 0)


def _succeeds(plan: Scatter, layout: _Layout, workers: int, module: str, cell_words: int) -> bool:
    out, base, source, keys, combine, weights = plan[:6]
    cells = layout.lines * layout.line_cells
    line_chunks = min(layout.lines, tasks_for(workers))
    table_count = min(-(-workers // line_chunks), layout.most_words // (cells * cell_words))
    if table_count == 0:
        return False
    wide = summing.accumulator(out.dtype)
    tables = working_array((table_count, cells, cell_words), INT64)
    job = jobs.TableJob(
        source=flat(layout.arrange(source), convert_kernel(source.dtype, wide)),
        base=jobs.NO_FLAT if base is None else flat(layout.arrange(base), convert_kernel(base.dtype, wide)),
        weights=jobs.NO_FLAT if weights is None else flat(weights, convert_kernel(weights.dtype, FLOAT64)),
        out=flat(layout.arrange(out), summing.storer(out.dtype)),
        keys=key_list(keys),
        source_rows=key_list(plan.source_rows) if plan.source_rows else jobs.NO_KEYS,
        width=layout.width,
        cells=cells,
        line_cells=layout.line_cells,
        tables=tables.address,
        table_count=table_count,
        line_chunks=line_chunks,
        chunks=tasks_for(workers),
        product_parts=0 if weights is None else summing.product_parts(source.dtype, weights.dtype),
        is_integer=not out.dtype.is_float,
        is_mean=combine == "mean",
        rounding=summing.rounding(out.dtype, (FLOAT64,)),
    )
    runner = Runner(f"sums.{module}.sum_in_tables", job, workers)
    runner.run(table_count * line_chunks, jobs.FILL_TABLES)
    if runner["failed"] or runner.run(job.chunks, jobs.MERGE_TABLES)["failed"]:
        return False
    write_base(plan, convert, fill)
    runner.run(job.chunks, jobs.WRITE_TABLE)
    return True


def sum_in_tables(plan: Scatter, row_rank: int, workers: int) -> bool:
    """If tables do not suit the plan, or cannot settle every sum, write nothing and say so."""
    out, base, source, _, combine, weights, source_rows = plan
    layout = _layout(plan, row_rank)
    if layout.width > jobs.NARROW_ROW or out.dtype is BOOL or (source_rows and len(axes_of(source)) > 1):
        return False
    is_plain = combine == "sum" and weights is None and summing.tries_float64(source.dtype, out.dtype)
    if is_plain and _succeeds(plan, layout, workers, "tables", 1):
        return True
    return (
        out.dtype.is_float
        and layout.width <= _NARROW_COMPENSATED_ROW
        and all(summing.watches_overflow(each.dtype) for each in (source, base) if each)
        and _succeeds(plan, layout, workers, "compensated_tables", jobs.COMPENSATED_CELL)
    )
