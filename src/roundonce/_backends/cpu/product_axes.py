"""Reducing a product to rows, columns, runs of terms and a batch, as its memory allows."""

from typing import NamedTuple

from roundonce._backends.axes import Axis, merge, size_of
from roundonce._core.dtypes import FLOAT64
from roundonce._core.plans import Matmul
from roundonce._core.views import View

# Where an axis of the results has each array's stride. A summed axis has those of `a` and `b` only.
A, B, OUT, ADD = range(1, 5)

_SINGLE = (1, 0, 0, 0, 0)
_LONG_RUN = 16
_FEW_RESULTS = 4  # in a matrix, up to which it is not worth sharing lines


class ProductAxes(NamedTuple):
    a: View
    b: View
    batch: list[Axis]
    rows: Axis
    columns: Axis
    runs: list[Axis]
    run: Axis
    is_paired: bool  # whether `a` steps along the columns too. With several rows, the columns are gapless.

    @property
    def depth(self) -> int:
        return size_of(self.runs) * self.run[0]

    def transposed(self) -> "ProductAxes":
        """Let `a` and `b` change places, which turns rows into columns."""

        def swap(axis: Axis) -> Axis:
            return (axis[0], axis[B], axis[A], *axis[OUT:])

        batch, runs = list(map(swap, self.batch)), list(map(swap, self.runs))
        return ProductAxes(
            self.b, self.a, batch, swap(self.columns), swap(self.rows), runs, swap(self.run), False
        )


def _longest(axes: list[Axis]) -> Axis:
    return max(axes, default=_SINGLE, key=lambda axis: (axis[0], -abs(axis[OUT])))


def _summed_axes(a: View, b: View, start: int) -> tuple[list[Axis], Axis]:
    """The run is the long axis that follows memory best, or else the longest."""
    if 0 in a.shape[start:]:
        return [(0, 0, 0)], (1, 0, 0)
    axes = zip(a.shape[start:], a.strides[start:], b.strides[start:], strict=True)
    runs = merge(sorted(axes, key=lambda axis: -abs(axis[A]) - abs(axis[B])))
    if not runs:
        return [], (1, 0, 0)
    run = max(reversed(runs), key=lambda axis: min(axis[0], _LONG_RUN))
    runs.remove(run)
    return runs, run


def product_axes(plan: Matmul) -> ProductAxes:
    """Any axis along which `b` stands still can be the rows, and likewise for `a` and the columns."""
    out, a, b, add = plan
    rank = out.ndim - 2
    a_strides, b_strides = (*a.strides[: rank + 1], 0), (*b.strides[:rank], 0, b.strides[rank])
    axes = zip(
        out.shape, a_strides, b_strides, out.strides, add.strides if add else [0] * out.ndim, strict=True
    )
    # Sorting by the factors first brings together the axes that could be rows, and those for columns.
    batch = merge(sorted(axes, key=lambda axis: (axis[A] == 0, axis[B] == 0, -abs(axis[OUT]))))
    runs, run = _summed_axes(a, b, rank + 1)

    rows = _longest([axis for axis in batch if axis[B] == 0])
    others = list(batch)
    if rows is not _SINGLE:
        others.remove(rows)
    columns = _longest([axis for axis in others if axis[A] == 0])
    # Vectors whose batch lies side by side, as in a depthwise convolution, would be packed one by one.
    sizes = a.dtype.size, b.dtype.size
    lanes = _longest([axis for axis in batch if axis[0] >= _LONG_RUN and (axis[A], axis[B]) == sizes])
    is_interleaved = lanes is not _SINGLE and min(rows[0], columns[0]) <= _FEW_RESULTS
    if is_interleaved and rows is not _SINGLE and a.size and a.dtype is b.dtype and a.dtype is not FLOAT64:
        others.remove(lanes)
        return ProductAxes(a, b, others, rows, lanes, runs, run, True)
    if rows[0] * columns[0] > _FEW_RESULTS and run[0] * size_of(runs) and not is_interleaved:
        if columns is not _SINGLE:
            others.remove(columns)
        return ProductAxes(a, b, others, rows, columns, runs, run, False)

    columns = max(
        batch, default=_SINGLE, key=lambda axis: (min(axis[0], _LONG_RUN), -abs(axis[A]) - abs(axis[B]))
    )
    if batch:
        batch.remove(columns)
    return ProductAxes(a, b, batch, _SINGLE, columns, runs, run, True)
