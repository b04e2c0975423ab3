"""Formulas of rows that are too long to hold: each reduction is a pass of its own, a piece at a time."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from roundonce._backends.cpu.reduction import expand, reduce
from roundonce._backends.host import host_array
from roundonce._core import capture
from roundonce._core.dtypes import FLOAT32
from roundonce._core.formulas import Formula, Parameter, Value, formula, row_max
from roundonce._core.formulas.opcodes import REDUCTIONS
from roundonce._core.plans import Evaluate, Expand, Reduce
from roundonce._core.views import View

_LONG = 2**20  # elements
_PIECE = 2**18


def _shape(plan: Evaluate) -> tuple[int, ...]:
    return max([view.shape for view in (*plan.outs, *plan.inputs)], key=len)


def are_long(plan: Evaluate) -> bool:
    """A piece does not know its columns, and it takes an array of elements to tell its width."""
    steps = plan.formula.steps
    return (
        plan.formula.has_rows
        and _shape(plan)[-1] > _LONG
        and all(step.operation != "column" for step in steps)
        and not all(steps[place].is_per_row for place in plan.formula.inputs)
    )


@functools.cache
def _up_to(whole: Formula, last: int) -> Formula:
    """Return the formula of a step's elements. The reductions up to it are further inputs."""
    steps = whole.steps
    given = [place for place, step in enumerate(steps) if step.operation in ("input", "number")]
    given += [place for place, step in enumerate(steps[: last + 1]) if step.operation in REDUCTIONS]

    def body(*values: Value) -> Value:
        known, machine = dict(zip(given, values, strict=True)), values[0].machine
        for place, (name, operands, dtype, _, detail) in enumerate(steps[: last + 1]):
            if place not in known:
                known[place] = machine.apply(name, [known[each] for each in operands], dtype, detail)
        return known[last]

    kinds = [(steps[place], steps[place].operation == "number") for place in given]
    return Formula(
        body,
        *[Parameter(step.dtype, step.is_per_row, is_number, step.is_per_row) for step, is_number in kinds],
    )


def _evaluate_row(plan: Evaluate, width: int, run: Callable[[Evaluate], None]) -> None:
    whole, reduced = plan.formula, dict[int, View]()

    def fill(out: View, place: int, start: int = 0) -> View:
        inputs = [view.part(0, start, out.size) if view.ndim else view for view in plan.inputs]
        inputs += [view for each, view in reduced.items() if each <= place]
        run(Evaluate(_up_to(whole, place), (out,), tuple(inputs), plan.numbers))
        return out

    def largest(terms: View) -> View:
        out = host_array((), FLOAT32)
        run(Evaluate(formula(row_max, Parameter()), (out,), (terms,)))
        return out

    def joined(views: Sequence[View]) -> View:
        out = host_array((sum(view.size for view in views),), views[0].dtype)
        np.concatenate([view.bits().ravel() for view in views], out=out.bits().reshape(-1))
        return out

    area = host_array((_PIECE,), FLOAT32)
    for place, step in enumerate(whole.steps):
        if step.operation not in REDUCTIONS:
            continue
        pieces = (
            fill(area.part(0, 0, min(_PIECE, width - start)), step.operands[0], start)
            for start in range(0, width, _PIECE)
        )
        if step.operation == "max":
            total = largest(joined([largest(each) for each in pieces]))
        else:
            total, parts = host_array((), FLOAT32), joined([expand(Expand(each, 0)) for each in pieces])
            reduce(Reduce(total, parts, width if step.operation == "mean" else 1))
        reduced[place] = total
    for out, place in zip(plan.outs, whole.outputs, strict=True):
        fill(out if out.ndim else out.insert(0), place)


def evaluate_in_pieces(plan: Evaluate, run: Callable[[Evaluate], None]) -> None:
    capture.abandon()
    *rows, width = _shape(plan)

    def at(view: View, row: Sequence[int]) -> View:
        for axis, position in enumerate(row if view.ndim else ()):
            view = view.part(axis, position, 1)
        return view.permute(range(len(row), view.ndim))

    for row in itertools.product(*map(range, rows)):
        outs, inputs = (tuple([at(view, row) for view in views]) for views in (plan.outs, plan.inputs))
        _evaluate_row(plan._replace(outs=outs, inputs=inputs), width, run)
