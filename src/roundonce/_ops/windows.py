"""What convolutions and pooling share: views of windows, and the order of a result's axes in memory."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from roundonce._core.arguments import Shape
from roundonce._core.views import View

# Positions along an axis: the first, and a count and a step for each of the axes that take its place.
Progression: TypeAlias = tuple[int, Sequence[tuple[int, int]]]


def spanning(view: View, first: int, progressions: Sequence[Progression]) -> View:
    """Replace the axes from `first` on."""
    address, shape, strides = view.address, list(view.shape[:first]), list(view.strides[:first])
    for stride, (start, axes) in zip(view.strides[first:], progressions, strict=True):
        address += start * stride
        shape += [count for count, _ in axes]
        strides += [step * stride if count > 1 else 0 for count, step in axes]
    return view.restride(shape, strides)._replace(address=address)


def channels_last_order(shape: Shape, strides: Shape) -> list[int] | None:
    """Return the order of an array's axes in memory, if its channels are innermost."""
    order = [0, *range(2, len(shape)), 1]
    is_nested = all(strides[a] >= strides[b] * shape[b] for a, b in itertools.pairwise(order))
    return order if 0 < strides[1] < strides[2] and is_nested else None
