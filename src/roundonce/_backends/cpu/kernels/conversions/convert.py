"""Convert kernels, which copy listed strips of elements from one type to another.

There is one for each pair of types. They share their loops.
"""

from collections.abc import Callable
from typing import NamedTuple

from roundonce._backends.cpu.compiler.intrinsics import address_of, call, on_stack, prefetch, prefetch_bytes
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Ints
from roundonce._backends.cpu.compiler.vectors import (
    I64,
    Vec,
    builder,
    inlined,
    join,
    load,
    store,
    stream,
    where,
)
from roundonce._backends.cpu.jobs import CACHE_LINE
from roundonce._backends.cpu.kernels.conversions.formats import convert, element_type
from roundonce._core.dtypes import DType

WIDE, NARROW = 32, 8  # lanes
_AHEAD_BYTES = 4096
_LONG_STRIP = 8192


class _Moves(NamedTuple):
    """All that the loops know of two types: their sizes, and the addresses of the code that moves them."""

    source_size: int
    target_size: int
    one: int
    narrow: int
    spaced: int
    scattered: int
    wide: int
    repeated: int
    fetch: int


@helper
def _move_long(moves: _Moves, to: int, at: int, step: int, width: int, upcoming: int, streams: int) -> None:
    """Move a gapless strip, or repeat one element if `step` is 0."""
    source_size, size = moves.source_size, moves.target_size
    # A line that is written both ways is slow, so a ragged strip must be long to gain.
    is_ragged = (to | width * size) % CACHE_LINE != 0 or width % WIDE != 0
    is_streamed = streams != 0 and (not is_ragged or width >= _LONG_STRIP) and to % size == 0
    head = -to % CACHE_LINE // size if is_streamed else 0
    last = width - WIDE
    if step == 0:
        converted = address_of(on_stack(0))
        call(moves.one, converted, at)
        for i in range(0, head, WIDE):
            call(moves.repeated, to + i * size, converted, False)
        i = head
        while i <= last:
            call(moves.repeated, to + i * size, converted, is_streamed)
            i += WIDE
        if i < width:
            call(moves.repeated, to + last * size, converted, False)
        return
    for i in range(0, head, WIDE):
        call(moves.wide, to + i * size, at + i * source_size, False)
    i = head
    while i <= last:
        call(moves.fetch, upcoming + i * source_size)
        call(moves.wide, to + i * size, at + i * source_size, is_streamed)
        i += WIDE
    if i < width:
        call(moves.wide, to + last * size, at + last * source_size, False)


@helper
def _move_strips(
    moves: _Moves,
    targets: Ints,
    sources: Ints,
    rows: int,
    width: int,
    target_step: int,
    source_step: int,
    streams: int,
) -> None:
    """A source address of 0 stands for zeros. A strip's last vector overlaps the one before it."""
    source_size, target_size = moves.source_size, moves.target_size
    zero = address_of(on_stack(0))
    if width == 1:
        for row in range(0, rows - NARROW + 1, NARROW):
            call(moves.scattered, targets + row, sources + row, zero)
        for row in range(rows - rows % NARROW, rows):
            call(moves.one, targets[row], sources[row] if sources[row] else zero)
        return
    ahead = 1 + _AHEAD_BYTES // max(width * source_size, 4 * CACHE_LINE)
    for row in range(rows):
        to = targets[row]
        at, step = (sources[row], source_step) if sources[row] else (zero, 0)
        upcoming = sources[row + ahead] if ahead > 1 and row + ahead < rows else at + _AHEAD_BYTES
        prefetch(upcoming + (width * step - 1))  # a strip that begins within a line ends in one more
        if target_step != target_size or width < NARROW:
            prefetch(upcoming)
            for i in range(width):
                call(moves.one, to + i * target_step, at + i * step)
        elif width >= WIDE and (step == source_size or step == 0):
            _move_long(moves, to, at, step, width, upcoming, streams)
        elif step == source_size:
            prefetch(upcoming)
            for i in range(0, width - NARROW, NARROW):
                call(moves.narrow, to + i * target_size, at + i * source_size)
            call(moves.narrow, to + (width - NARROW) * target_size, at + (width - NARROW) * source_size)
        else:
            for start in range(0, width, NARROW):
                i = min(start, width - NARROW)
                call(moves.spaced, to + i * target_size, at + i * step, step)


def _write(to: Vec, values: Vec, is_streamed: Vec) -> None:
    with builder().if_else(is_streamed.differs(0).value) as (past_cache, into_cache):
        with past_cache:
            stream(to, values)
        with into_cache:
            store(to, values)


def convert_kernel(source: DType, target: DType, saturate: bool = False) -> Callable[..., None]:
    source_size, target_size = source.size, target.size

    def read(address: Vec, count: int, step: Vec | None = None) -> Vec:
        return convert(load(address, element_type(source), count, step), source, target, saturate)

    one = inlined(lambda to, at: store(to, read(at, 1)))
    narrow = inlined(lambda to, at: store(to, read(at, NARROW)))
    spaced = inlined(lambda to, at, step: store(to, read(at, NARROW, step)))
    wide = inlined(lambda to, at, is_streamed: _write(to, read(at, WIDE), is_streamed))
    fetch = inlined(lambda at: prefetch_bytes(at, WIDE * source_size))

    @inlined
    def repeated(to: Vec, converted: Vec, is_streamed: Vec) -> None:
        _write(to, load(converted, element_type(target), 1).spread(WIDE), is_streamed)

    @inlined
    def scattered(targets: Vec, sources: Vec, zero: Vec) -> None:
        """Do all the loads first: some processors make each wait for the addresses of earlier stores."""
        tos, ats = load(targets, I64, NARROW), load(sources, I64, NARROW)
        ats = where(ats.differs(0), ats, zero.spread(NARROW))
        values = join([load(ats.pick([i]), element_type(source), 1) for i in range(NARROW)])
        converted = convert(values, source, target, saturate)
        for i in range(NARROW):
            store(tos.pick([i]), converted.pick([i]))

    def move(
        targets: Ints, sources: Ints, rows: int, width: int, target_step: int, source_step: int, streams: int
    ) -> None:
        moves = _Moves(
            source_size, target_size, one(), narrow(), spaced(), scattered(), wide(), repeated(), fetch()
        )
        _move_strips(moves, targets, sources, rows, width, target_step, source_step, streams)

    return move


def saturating_kernel(source: DType, target: DType) -> Callable[..., None]:
    return convert_kernel(source, target, saturate=True)
