"""From views to the loops that kernels run: merging axes, and cutting them into tasks."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from roundonce.backends.cpu.jobs import NO_AXES, Axes, Flat, Grid, KeyList, Strips
from roundonce.backends.cpu.launch import tasks_for
from roundonce.backends.cpu.loader import kernel
from roundonce.dtypes import INT_OF_SIZE, DType
from roundonce.plans import Keys
from roundonce.views import View

# An extent, then its stride in each of some arrays.
Axis: TypeAlias = tuple[int, ...]

CACHE_LINE = 64
_SCATTERED_TILE = 32  # columns that each lie on a cache line of their own must all stay in the cache


def merge(axes: Iterable[Axis]) -> list[Axis]:
    """Drop axes of length 1, and join neighbours that step as one. The slowest axis comes first."""
    merged: list[Axis] = []
    for axis in axes:
        extent = axis[0]
        if extent == 1:
            continue
        if merged and merged[-1][1:] == tuple([extent * stride for stride in axis[1:]]):
            merged[-1] = (merged[-1][0] * extent, *axis[1:])
        else:
            merged.append(axis)
    return merged


def axes_of(view: View, start: int = 0, stop: int | None = None) -> list[Axis]:
    return merge(zip(view.shape[start:stop], view.strides[start:stop], strict=True))


def shared_axes(views: Sequence[View], count: int) -> list[Axis]:
    """Return the last `count` axes of some views, in the memory order of the first."""
    if count == 0:
        return []
    axes = zip(views[0].shape[-count:], *[view.strides[-count:] for view in views], strict=True)
    return merge(sorted(axes, key=lambda axis: -abs(axis[1])))


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod([axis[0] for axis in axes])


def table(axes: Sequence[Axis], array: int = 0) -> Axes:
    if not axes:
        return NO_AXES
    words = Axes([len(axes)])
    for axis in reversed(axes):
        words += axis[0], axis[1 + array]
    return words


def mover(source: DType, target: DType) -> int:
    if source is target:
        source = target = INT_OF_SIZE[source.size]
    return kernel("strips.mover", source, target)


def flat(view: View, mover: int) -> Flat:
    return Flat(view.address, table(axes_of(view)), mover)


def key_list(keys: Keys) -> KeyList:
    return KeyList(keys.rows.address, keys.rows.dtype.size, keys.rows.size)


class Columns(NamedTuple):
    """The axes that several arrays share within a row: the fastest as a strip, and the rest as planes."""

    planes: list[Axis]
    strip: Axis

    @classmethod
    def of(cls, axes: list[Axis], arrays: int) -> "Columns":
        return cls(axes[:-1], axes[-1] if axes else (1, *[0] * arrays))

    def strips(self, view: View, array: int, rows: Axes) -> Strips:
        return Strips(view.address, table(self.planes, array), rows, self.strip[1 + array])

    def grid(self, widest: int, rows: int, workers: int) -> Grid:
        width, *steps = self.strip
        tile = _SCATTERED_TILE if max(map(abs, steps)) > CACHE_LINE else widest
        tiles = -(-width // tile)
        columns = tiles * size_of(self.planes)
        chunks = min(rows, -(-tasks_for(workers) // columns))
        return Grid(width, tile, tiles, chunks, columns * chunks)
