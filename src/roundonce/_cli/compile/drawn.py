"""Each operation's declared cases, drawn in the types that programs mix."""

from collections.abc import Sequence

import numpy as np

from roundonce._cli.compile.gradients import there_and_back
from roundonce._core.arguments import Shape
from roundonce._core.dtypes import BY_NAME, FLOAT32
from roundonce.testing._cases.record import Record
from roundonce.testing._data import FLOATS, Array
from roundonce.testing._generator import CaseGenerator

DRAWS = 120  # of each operation in each type, which meets every mix of its options but the rarest
_RARER = 10  # a private operation is reached through the others, or by few programs
_MOST_ELEMENTS = 3000


class UsualGenerator(CaseGenerator):
    """Data meets its own type and float32, and ids are int64 or int32. Only a cast goes further."""

    def __init__(self, seed: int, dtype: str, chosen: Sequence[str]) -> None:
        super().__init__(seed, dtype, "normal", _MOST_ELEMENTS)
        self._chosen = chosen

    def ids(self, shape: Shape | int, extent: int, wraps: bool = False) -> Array:
        return super().ids(shape, extent, wraps).astype(self.pick([np.int64, np.int32]))

    def float_type(self) -> str:
        return str(self.pick([self.dtype, self.dtype, "float32"])) if self.dtype in FLOATS else "float32"

    def narrow_type(self) -> str:
        return self.float_type() if FLOAT32.holds(BY_NAME[self.dtype]) else "float32"

    def sum_type(self) -> str | None:
        return self.float_type() if self.dtype in FLOATS else None

    def mean_type(self) -> str | None:
        return self.sum_type()

    def addend_type(self) -> str:
        return self.sum_type() or self.dtype

    def any_type(self) -> str:
        return str(self.pick([*self._chosen, "float32"]))


def rehearse(record: Record, dtype: str, chosen: Sequence[str]) -> None:
    for seed in range(DRAWS if record.name == record.counts_as else -(-DRAWS // _RARER)):
        there_and_back(record.draw(UsualGenerator(seed, dtype, chosen)))
