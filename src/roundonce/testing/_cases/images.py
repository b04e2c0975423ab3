"""The cases of resizing and of sampling images, and of their gradients."""

import math
from typing import Any

import numpy as np

from roundonce._ops.grid_sampling import MODES, PADDINGS, GridSample
from roundonce._ops.resizing import NEAREST, Resize
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._data import FLOATS, Array
from roundonce.testing._generator import Case, CaseGenerator

_resize, _grid_sample = map(internal, (Resize, GridSample))


def _shapes(make: CaseGenerator, rank: int, taps: int) -> list[tuple[int, ...]]:
    """Return the batch and channels, an image's extents, and the result's."""
    while True:
        others = tuple([make.pick([0, *[1, 1, 2, 3, 9] * 3]) for _ in range(2)])
        lengths, places = (tuple([make.pick([1, 1, 2, 3, 5, 12]) for _ in range(rank)]) for _ in range(2))
        elements = math.prod([*filter(None, others), *map(max, lengths, places)])
        if elements * taps**rank <= max(make.most_elements, taps**rank):
            return [others, lengths, places]


def _resizing(make: CaseGenerator) -> Case:
    rank, mode = make.pick([1, 2, 2, 3]), make.pick([*NEAREST, "linear", "linear", "cubic", "lanczos"])
    others, lengths, size = _shapes(make, rank, 2)
    antialias = mode == "lanczos" or (mode not in NEAREST and make.pick([False, True]))
    scales = tuple([make.pick([0.0, 0.0, 0.0, 0.4, 1.7]) for _ in range(rank)])
    how = mode, antialias, make.pick([False, True]), scales, make.pick([False, True])
    return Case(_resize, (make.data((*others, *lengths)), size, *how, make.mean_type() or make.dtype), {})


def _sampling(make: CaseGenerator) -> Case:
    rank, mode, wrt = make.pick([1, 2, 2, 3]), make.pick([*MODES]), make.pick(["", "", "x", "grid"])
    others, lengths, places = _shapes(make, rank, len(MODES[mode]))
    arrays = make.data((*others, *lengths)), make.data((others[0], *places, rank))
    how = wrt, mode, make.pick(PADDINGS), make.pick([False, True]), make.mean_type() or make.dtype
    return Case(_grid_sample, (*arrays, make.data((*others, *places)) if wrt else None, *how), {})


def _onto_one_pixel(x: Array, _: Array) -> tuple[Any, ...]:
    lines, grid = x.T[None], np.zeros((1, len(x), 1), x.dtype)
    return lines[..., :1], grid, lines, "x", "nearest", "zeros", False, x.dtype.name


RECORDS = [
    Record(
        "resize",
        _resizing,
        [
            Form(
                _resize,
                lambda x, _: (x.T, (1,), "nearest", False, False, (0.0,), True, x.dtype.name),
                sums="sum",
            )
        ],
        only=FLOATS,
        has_meaning=False,
    ),
    Record(
        "grid_sample",
        _sampling,
        [Form(_grid_sample, _onto_one_pixel, sums="sum")],
        only=FLOATS,
        has_meaning=False,
    ),
]
