"""The evaluate primitive: a formula as a list of actions on blocks of rows, which stay in the cache."""

import functools
import struct

import numpy as np

from roundonce._backends.axes import merge, padded_strides, size_of
from roundonce._backends.cpu import formula_jobs as jobs
from roundonce._backends.cpu import long_rows, summing
from roundonce._backends.cpu.formula_jobs import FORMULA_LANES, Action
from roundonce._backends.cpu.jobs import CACHE_LINE, NO_STRIPS, SCRATCH_BYTES, Axes, Grid, Strips
from roundonce._backends.cpu.layout import convert_kernel, table
from roundonce._backends.cpu.moves import streams
from roundonce._backends.cpu.runtime.launch import Runner, tasks_for, workers_for
from roundonce._backends.cpu.runtime.loader import kernel
from roundonce._backends.host import host_array
from roundonce._backends.stages import stages_of
from roundonce._core import capture
from roundonce._core.dtypes import FLOAT32, INT_OF_SIZE, DType
from roundonce._core.formulas import Formula
from roundonce._core.plans import Evaluate
from roundonce._core.views import View

_BLOCK = 1024  # elements
_SHORT_STRIP = 8
_WORK_PER_ELEMENT = 16  # in bytes moved, roughly
_REDUCTIONS = {"sum": jobs.SUM, "mean": jobs.MEAN, "max": jobs.MAX}
_USES_OF_A_TABLE = 4  # for each entry, that repay making one for a single call


def _ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def _tabulated(formula: Formula, source: DType, result: DType, numbers: tuple[float, ...] = ()) -> View:
    """Return a formula's value for every bit pattern of its one array."""
    patterns, values = (
        host_array((256**source.size,), INT_OF_SIZE[each.size])._replace(dtype=each)
        for each in (source, result)
    )
    patterns.bits()[:] = np.arange(patterns.size)
    _run(Evaluate(formula, (values,), (patterns,), numbers), None, None)
    return values


_kept_table = functools.cache(_tabulated)


def _table_for(plan: Evaluate) -> tuple[int | None, View | None]:
    """Return the step that is looked up, if any, and its table."""
    formula, source = plan.formula, plan.inputs[0]
    place = formula.tabulable
    if place is None or source.dtype.size > 2:
        return None, None
    result = plan.outs[0].dtype if formula.outputs == [place] else FLOAT32
    if not plan.numbers:
        return place, _kept_table(formula.table, source.dtype, result)
    if source.size < _USES_OF_A_TABLE * 256**source.dtype.size:
        return None, None
    capture.spoil()
    return place, _tabulated(formula.table, source.dtype, result, plan.numbers)


def _lay_out(views: list[View], shape: tuple[int, ...], has_rows: bool) -> tuple[list[Strips], int, int]:
    """Return each array's strips, and the number of rows and their width."""
    strides = [padded_strides(view, len(shape)) for view in views]
    axes = list(zip(shape, *strides, strict=True))
    strip = axes.pop() if has_rows else None
    rows = merge(sorted(axes, key=lambda axis: -abs(axis[1])))
    if strip is None:
        strip = next((axis for axis in reversed(rows) if axis[0] >= _SHORT_STRIP), None)
        strip = strip or max(rows, default=(1, *[0] * len(views)))
        rows = [axis for axis in rows if axis is not strip]
    strips = [Strips(view.address, table([]), table(rows, i), strip[1 + i]) for i, view in enumerate(views)]
    return strips, size_of(rows), strip[0]


def _storer(source: DType, result: DType) -> int:
    """Unlike a plain move, it makes NaN canonical."""
    return (
        kernel("conversions.convert.convert_kernel", source, result)
        if source.is_float
        else convert_kernel(source, result)
    )


def _sparing_memory(actions: list[Action], has_whole_rows: bool, is_streamed: bool) -> list[Action]:
    """Load only once what every row shares, and fetch the first few other arrays ahead."""
    places, changed = iter(range(jobs.FETCHED_ARRAYS)), []
    for action in actions:
        if action.kind == jobs.LOAD and has_whole_rows and not any(action.array.rows[2::2]):
            action = action._replace(kind=jobs.LOAD_ONCE)
        elif 0 < action.array.step <= action.size and not (action.kind == jobs.STORE and is_streamed):
            action = action._replace(fetch=next(places, jobs.FETCHED_ARRAYS))
        changed.append(action)
    return changed


def _run(plan: Evaluate, looked_up: int | None, lookup: View | None) -> None:
    formula, outs, inputs, numbers = plan
    steps, views = formula.steps, [*outs, *inputs]
    strips, rows, width = _lay_out(views, max([view.shape for view in views], key=len), formula.has_rows)
    tile = width if formula.has_rows else min(width, _BLOCK)
    pitch = _ceiling(max(tile, 1), FORMULA_LANES) * FORMULA_LANES
    block_rows = max(1, min(_BLOCK // pitch, jobs.MOST_ROWS))
    buffers, used = Axes([0] * len(steps)), jobs.HEADER_BYTES

    def action(kind: int, address: int, place: int, detail: int = 0, array: Strips = NO_STRIPS) -> Action:
        step = steps[place]
        return Action(kind, address, buffer(place), step.dtype.size, step.is_per_row, detail, array)

    def buffer(place: int) -> int:
        nonlocal used
        if not buffers[place]:
            count = jobs.MOST_ROWS if steps[place].is_per_row else block_rows * pitch
            buffers[place], used = used, used + count * steps[place].dtype.size + CACHE_LINE
        return buffers[place]

    actions = [
        action(jobs.LOAD, convert_kernel(view.dtype, steps[place].dtype), place, array=array)
        for place, view, array in zip(formula.inputs, inputs, strips[len(outs) :], strict=True)
    ]
    is_all_looked_up = formula.outputs == [looked_up]
    if looked_up is not None and lookup is not None:
        sizes = [INT_OF_SIZE[view.dtype.size] for view in (inputs[0], lookup)]
        kind = jobs.LOOK_UP_RESULT if is_all_looked_up else jobs.LOOK_UP
        first = action(
            kind, kernel("formulas.rows.lookup_kernel", *sizes), looked_up, array=strips[len(outs)]
        )
        actions[0] = first._replace(table=lookup.address)
    for number, stage in enumerate(stages_of(formula, looked_up)):
        for place in stage.reductions:
            actions.append(
                action(_REDUCTIONS[steps[place].operation], 0, steps[place].operands[0], buffer(place))
            )
        if stage.writes:
            compute = kernel("formulas.arithmetic.stages_kernel", formula, looked_up)
            for place in stage.writes:
                buffer(place)
            actions.append(action(jobs.COMPUTE, compute, stage.writes[0], number))
    for place, out, array in zip(formula.outputs, outs, strips, strict=False):
        storer = 0 if is_all_looked_up else _storer(steps[place].dtype, out.dtype)
        actions.append(action(jobs.STORE, storer, place, array=array))

    workers = workers_for(rows * width * _WORK_PER_ELEMENT)
    tiles = _ceiling(width, tile) if width else 1
    actions = _sparing_memory(actions, tiles == 1, streams(outs[0]))
    tasks = min(_ceiling(rows, block_rows) * tiles, tasks_for(workers))
    job = jobs.FormulaJob(
        Grid(width, tile, tiles, tasks, tasks),
        rows,
        block_rows,
        pitch,
        buffers,
        Axes(struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))),
        streams(outs[0]),
        summing.rounding(FLOAT32, (FLOAT32,)),
        summing.reports_rounding(),
        len(actions),
        tuple(actions),
    )
    scratch_bytes = max(SCRATCH_BYTES, _ceiling(used, CACHE_LINE) * CACHE_LINE)
    Runner("formulas.blocks.evaluate", job, workers, scratch_bytes=scratch_bytes).run(tasks)


def evaluate(plan: Evaluate) -> None:
    if long_rows.are_long(plan):
        long_rows.evaluate_in_pieces(plan, lambda piece: _run(piece, None, None))
    elif any(out.size for out in plan.outs):
        _run(plan, *_table_for(plan))
