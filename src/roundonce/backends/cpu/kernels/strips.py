"""Movers, which copy listed strips of elements from one type to another. All else that is typed is tier 1."""

from collections.abc import Callable

from roundonce.backends.cpu.kernels.formats import convert, element_type
from roundonce.backends.cpu.kernels.lanes import Lanes, load, store, traced
from roundonce.backends.cpu.kernels.machine import address_of, on_stack, prefetch
from roundonce.backends.cpu.kernels.records import Ints
from roundonce.dtypes import DType

WIDE, NARROW = 32, 8  # lanes


def mover(source: DType, target: DType) -> Callable[..., None]:
    source_size, target_size = source.size, target.size

    def read(address: Lanes, count: int, step: Lanes | None = None) -> Lanes:
        return convert(load(address, element_type(source), count, step), source, target)

    move_wide = traced(lambda to, at: store(to, read(at, WIDE)))
    move_narrow = traced(lambda to, at: store(to, read(at, NARROW)))
    move_spaced = traced(lambda to, at, step: store(to, read(at, NARROW, step)))
    move_one = traced(lambda to, at: store(to, read(at, 1)))
    read_repeated = traced(lambda at: read(at, 1).spread(WIDE))
    write = traced(lambda to, values: store(to, values))

    def move(targets: Ints, sources: Ints, rows: int, width: int, target_step: int, source_step: int) -> None:
        """A source address of 0 stands for zeros. A strip's last vector overlaps the one before it."""
        zero = address_of(on_stack(0))
        if width == 1:
            for row in range(rows):
                move_one(targets[row], sources[row] if sources[row] else zero)
            return
        for row in range(rows):
            to = targets[row]
            at, step = (sources[row], source_step) if sources[row] else (zero, 0)
            if target_step != target_size or width < NARROW:
                for i in range(width):
                    move_one(to + i * target_step, at + i * step)
            elif step == source_size and width >= WIDE:
                upcoming = sources[min(row + 2, rows - 1)]
                for start in range(0, width, WIDE):
                    i = min(start, width - WIDE)
                    prefetch(upcoming + i * source_size)
                    move_wide(to + i * target_size, at + i * source_size)
            elif step == 0 and width >= WIDE:
                repeated = read_repeated(at)
                for start in range(0, width, WIDE):
                    write(to + min(start, width - WIDE) * target_size, repeated)
            else:
                for start in range(0, width, NARROW):
                    i = min(start, width - NARROW)
                    if step == source_size:
                        move_narrow(to + i * target_size, at + i * source_size)
                    else:
                        move_spaced(to + i * target_size, at + i * step, step)

    return move
