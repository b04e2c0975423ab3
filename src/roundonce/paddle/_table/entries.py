"""What the table says of one of Paddle's kernels, and how a family's file says it.

A lowering takes the kernel's arguments, after the kernel itself if its first parameter is `proceed`. It
serves the in-place form too, unless that is listed. It returns the results, or None if the call is Paddle's.
So is one for which it raises `TypeError`. If it raises `UncoveredError`, Paddle's float32 kernel answers.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from roundonce._modes.lowering import Lowering


class Stock(enum.Flag):
    """What is known of Paddle's own kernel."""

    NOTHING = 0
    ROUNDS_NOTHING = enum.auto()  # and nor does its gradient
    IS_RANDOM = enum.auto()
    IS_STEP = enum.auto()  # an optimiser's
    IS_SPELLED_OUT = enum.auto()  # it is a function that calls several kernels, each of which rounds
    WIDENS = enum.auto()  # the float32 kernel may answer, where there is none for 16 bits


class Entry(NamedTuple):
    lowering: Lowering | None = None
    operator: str | None = None  # ours that does the same, as profiles name it
    stock: Stock = Stock.NOTHING

    @property
    def is_taken(self) -> bool:
        return self.lowering is not None or Stock.WIDENS in self.stock

    def joined(self, other: "Entry") -> "Entry":
        return Entry(
            self.lowering or other.lowering, self.operator or other.operator, self.stock | other.stock
        )


Table: TypeAlias = list[tuple[str, Entry]]


def entries(names: str, entry: Entry) -> Table:
    return [(name, entry) for name in names.split()]


def kernels(lowerings: Mapping[str, Lowering], stock: Stock = Stock.NOTHING) -> Table:
    return [row for names, each in lowerings.items() for row in entries(names, Entry(each, stock=stock))]
