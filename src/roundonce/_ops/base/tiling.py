"""Working through large arrays a piece at a time, so that the working arrays stay small."""

import math
from collections.abc import Iterator, Sequence

from roundonce._core import capture
from roundonce._core.views import View

AREA = 2**17  # elements of a working array


def tiles(views: Sequence[View], rank: int, cost: int) -> Iterator[Sequence[View]]:
    """Split the first `rank` axes, which the views share. Each of their positions takes `cost` elements."""
    shape = views[0].shape[:rank]
    size = math.prod(shape) * max(cost, 1)
    if size > max(AREA, cost):
        capture.abandon()
        axis = next(axis for axis, extent in enumerate(shape) if extent > 1)
        step = max(AREA * shape[axis] // size, 1)
        for start in range(0, shape[axis], step):
            count = min(step, shape[axis] - start)
            yield from tiles([each.part(axis, start, count) for each in views], rank, cost)
    elif size:
        yield views
