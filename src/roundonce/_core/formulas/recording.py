"""Recording a Python function of values as a list of verified steps."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from roundonce._core.dtypes import BOOL, FLOAT32, FLOAT64, DType
from roundonce._core.formulas.opcodes import REDUCTIONS, Step, verify
from roundonce._core.formulas.values import Value, where


class _Recorder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._places: dict[str, int] = {}  # by spelling, which tells 0.0 from -0.0

    def add(self, step: Step) -> Value:
        verify(step, self.steps)
        place = self._places.setdefault(repr(step), len(self.steps))
        if place == len(self.steps):
            self.steps.append(step)
        return Value(self, place, step.dtype)

    def is_per_row(self, value: Value) -> bool:
        return self.steps[int(value.handle)].is_per_row

    def apply(self, operation: str, operands: Sequence[Value], dtype: DType, detail: Any = None) -> Value:
        if any(each.machine is not self for each in operands):
            raise ValueError(f"an operand of {operation!r} belongs to another formula")
        if operation == "stated":
            return operands[0]
        places = tuple([each.handle for each in operands])
        follows_rows = operation != "column" and all(self.steps[each].is_per_row for each in places)
        return self.add(Step(operation, places, dtype, follows_rows or operation in REDUCTIONS, detail))


def _needed_for(steps: Sequence[Step], results: Iterable[int], given: Collection[int] = ()) -> set[int]:
    needed = set(results)
    for place in reversed(range(len(steps))):
        if place in needed and place not in given:
            needed.update(steps[place].operands)
    return needed


class Parameter(NamedTuple):
    """An array, which is converted to `dtype` as it is read, or a Python number, which is rounded to it."""

    dtype: DType = FLOAT32
    is_per_row: bool = False
    is_number: bool = False
    is_shared: bool = False  # by all the rows: the array has no axes


class Formula:
    """It is recorded from a function of values, which returns one or several. Absent parameters are None."""

    def __init__(self, body: Callable[..., Any], *parameters: Parameter | None, flags: int = 0) -> None:
        """The first `flags` results are bools, as a loop's step needs."""
        recorder, counts = _Recorder(), {"input": 0, "number": 0}

        def declared(parameter: Parameter) -> Value:
            kind = "number" if parameter.is_number else "input"
            counts[kind] += 1
            return recorder.add(Step(kind, (), parameter.dtype, parameter.is_per_row, counts[kind] - 1))

        values = [each and declared(each) for each in parameters]
        results = body(*values)
        results = results if type(results) is tuple else [results]
        if any(each.dtype is BOOL for each in results[flags:]):
            raise TypeError("a formula's result is a number: choose one with where")
        # Without these, elements are on their own, and the arrays may have any shape.
        self.has_rows = any(step.operation in (*REDUCTIONS, "column") for step in recorder.steps) or any(
            each.is_per_row and not (each.is_number or each.is_shared) for each in filter(None, parameters)
        )
        elements = [value for value in values if value is not None and not recorder.is_per_row(value)]
        if elements and not self.has_rows:  # a result that does not vary is still one for each element
            anywhere = elements[0].equals(elements[0])
            results = [where(anywhere, each, each) if recorder.is_per_row(each) else each for each in results]
        outputs = [each.handle for each in results]
        kept = sorted(_needed_for(recorder.steps, [*range(sum(counts.values())), *outputs]))
        places = {old: new for new, old in enumerate(kept)}
        self.steps = [
            step._replace(operands=tuple(map(places.__getitem__, step.operands)))
            for step in map(recorder.steps.__getitem__, kept)
        ]
        self.inputs = [place for place, step in enumerate(self.steps) if step.operation == "input"]
        self.outputs = [places[each] for each in outputs]
        marked = (place for place, step in enumerate(self.steps) if step.operation == "tabulable")
        self.tabulable = max(filter(self._stands_for_first_input, marked), default=None)

    def _stands_for_first_input(self, place: int) -> bool:
        read = _needed_for(self.steps, [place]).intersection(self.inputs)
        rest = _needed_for(self.steps, self.outputs, [place])
        is_kept_whole = self.steps[place].dtype is FLOAT32 or self.outputs == [place]
        return is_kept_whole and not self.has_rows and read == {self.inputs[0]} and self.inputs[0] not in rest

    @functools.cached_property
    def table(self) -> "Formula":
        """The formula of the tabulable value alone."""
        assert self.tabulable is not None
        part = object.__new__(Formula)
        part.steps, part.inputs, part.outputs = self.steps, self.inputs[:1], [self.tabulable]
        part.has_rows, part.tabulable = False, None
        return part

    def __repr__(self) -> str:
        return hashlib.sha256(repr((self.steps, self.outputs)).encode()).hexdigest()[:16]


@functools.cache
def formula(body: Callable[..., Any], *parameters: Parameter | None, **choices: Any) -> Formula:
    """Return the one formula for a function and some constant keywords of it."""
    return Formula(functools.partial(body, **choices), *parameters)


def loop(step: Callable[..., tuple[Value, ...]], *state: Value) -> Value:
    """Replace some float64 values for as long as `step` says, and return the first. It has no derivative.

    `step` is given them, and returns a flag and then the next ones. It must stop, whatever it is given.
    """
    turn = Formula(step, *[Parameter(FLOAT64)] * len(state), flags=1)
    return state[0].machine.apply("loop", state, FLOAT64, turn)
