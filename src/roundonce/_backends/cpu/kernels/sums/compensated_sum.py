"""Double-double sums of float64 terms, kept in registers.

These are accumulate kernels, as in `plain_sum`, but they always add to a state of `double_double`.
"""

from collections.abc import Sequence

from roundonce._backends.cpu.compiler.intrinsics import address_of, prefetch
from roundonce._backends.cpu.compiler.loops import repeat, when
from roundonce._backends.cpu.compiler.structs import Floats, Ints
from roundonce._backends.cpu.compiler.vectors import F64, I64, Vec, constant, load, magnitude, store, traced
from roundonce._backends.cpu.jobs import PITCH
from roundonce._backends.cpu.kernels.sums.plain_sum import AHEAD_BYTES, NARROW, last_lanes

_SIDE_BY_SIDE = 8  # terms
_TERMS_AHEAD = 16

State = Sequence[Vec]  # the high parts, low parts and error bounds


def _two_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _plus_low(state: State, values: Vec) -> State:
    low, lost = _two_sum(state[1], values)
    return state[0], low, state[2] + magnitude(lost)


def _plus(state: State, values: Vec) -> State:
    high, error = _two_sum(state[0], values)
    return _plus_low((high, *state[1:]), error)


def _merged(state: State, other: State) -> State:
    high, low, bound = _plus_low(_plus(state, other[0]), other[1])
    return high, low, bound + other[2]


def _folded(state: State) -> State:
    if (half := state[0].count // 2) == 0:
        return state
    halves = ([part.pick(list(range(first, first + half))) for part in state] for first in (0, half))
    return _folded(_merged(*halves))


def _load(address: Vec, lanes: int) -> State:
    return [load(address + 8 * PITCH * part, F64, lanes) for part in range(3)]


def _store(address: Vec, state: State) -> None:
    for part, values in enumerate(state):
        store(address + 8 * PITCH * part, values)


def _add_columns(totals: Vec, terms: Vec, count: Vec, offset: Vec, lanes: int, step: Vec | None) -> None:
    def add(term: Vec, *state: Vec) -> State:
        entry = address_of(terms) + term * 8
        prefetch(load(entry + 8 * _TERMS_AHEAD, I64, 1) + offset)
        return _plus(state, load(load(entry, I64, 1) + offset, F64, lanes, step))

    _store(address_of(totals), repeat(0, count, 1, add, _load(address_of(totals), lanes)))


_add_gapless = traced(lambda totals, terms, count, at: _add_columns(totals, terms, count, at, NARROW, None))
_add_spaced = traced(
    lambda totals, terms, count, at, step: _add_columns(totals, terms, count, at, NARROW, step)
)
_add_single = traced(lambda totals, terms, count, at: _add_columns(totals, terms, count, at, 1, None))


def rows_kernel(totals: Floats, terms: Ints, _: Ints, starts: Ints, rows: int, width: int, step: int) -> None:
    for row in range(rows):
        own = totals + row * width
        for first in range(starts[row], starts[row + 1], _SIDE_BY_SIDE):
            group = terms + first, min(_SIDE_BY_SIDE, starts[row + 1] - first)
            for column in range(0, width - NARROW + 1, NARROW):
                if step == 8:
                    _add_gapless(own + column, *group, column * 8)
                else:
                    _add_spaced(own + column, *group, column * step, step)
            for column in range(width - width % NARROW, width):
                _add_single(own + column, *group, column * step)


def _add_strip(total: Vec, start: Vec, length: Vec, step: Vec, is_gapless: bool) -> None:
    def read(first: Vec) -> Vec:
        return load(start + first * step, F64, NARROW, None if is_gapless else step)

    def add(first: Vec, *state: Vec) -> State:
        prefetch(start + first * step + AHEAD_BYTES)
        return _plus(state, read(first))

    zeros = constant(0.0, F64, NARROW)
    rest = last_lanes(read(length - NARROW), length & NARROW - 1)
    lanes = repeat(0, length & -NARROW, NARROW, add, (rest, zeros, zeros))
    _store(total, _merged(_load(total, 1), _folded(lanes)))


@traced
def _add_any_strip(total: Vec, start: Vec, length: Vec, step: Vec) -> None:
    with when(step.equals(8)):
        _add_strip(address_of(total), start, length, step.like(8), True)
    with when(step.differs(8)):
        _add_strip(address_of(total), start, length, step, False)


def runs_kernel(
    totals: Floats, terms: Ints, lengths: Ints, starts: Ints, rows: int, _: int, step: int
) -> None:
    for row in range(rows):
        for term in range(starts[row], starts[row + 1]):
            _add_any_strip(totals + row, terms[term], lengths[term], step)
