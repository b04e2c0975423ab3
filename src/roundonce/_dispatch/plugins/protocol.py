"""The plans as plug-ins see them. `roundonce.plugin` makes these public."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from roundonce._arrays.numpy import native_type
from roundonce._core.dtypes import BY_NAME

PROTOCOL = 1


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array's memory. Strides are in bytes, and may be negative, zero or unaligned.

    >>> x = np.arange(3, dtype=np.int8)
    >>> Buffer(x.ctypes.data, (2, 3), (0, 1), "int8", "cpu", x).numpy().tolist()
    [[0, 1, 2], [0, 1, 2]]
    """

    address: int  # of the element whose indices are all 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    owner: Any  # keeps the memory alive; its own shape and strides may differ

    def numpy(self) -> np.ndarray:
        """Return the same memory as a NumPy array, if it is on the host."""
        if self.device != "cpu":
            raise ValueError(f"a buffer on {self.device} cannot be viewed as a NumPy array")
        native = native_type(BY_NAME[self.dtype])
        if 0 in self.shape:
            return np.empty(self.shape, native)
        layout = {"data": (self.address, False), "shape": self.shape, "strides": self.strides, "version": 3}
        memory = SimpleNamespace(__array_interface__={**layout, "typestr": f"=u{native.itemsize}"}, of=self)
        return np.asarray(memory).view(native)


@dataclass(frozen=True, eq=False)
class Convert:
    """`out[...] = source`. They have one shape, and may differ in type."""

    out: Buffer
    source: Buffer


@dataclass(frozen=True, eq=False)
class Gather:
    """`out[k] = table[rows[k]]`, or zeros where `rows[k]` is NO_ROW.

    `rows` is gapless int64. `out` has its axes and then those of one row. `table` ends in the axes of one
    row, and those before them are numbered together, in C order.
    """

    out: Buffer
    table: Buffer
    rows: Buffer


@dataclass(frozen=True, eq=False)
class Reduce:
    """`out[i] = sum(source[i]) / divisor`. `source` has the axes of `out` and then those to sum."""

    out: Buffer
    source: Buffer
    divisor: int  # 0 for an empty mean, which is NaN


@dataclass(frozen=True, eq=False)
class Scatter:
    """`out = base`, or zeros, with `source[k]` combined into row `rows[k]` unless that is NO_ROW.

    `source` has the axes of `rows` and then those of one row. `out` is numbered as a gather's table is.
    """

    out: Buffer
    base: Buffer | None  # None for a mean
    source: Buffer
    rows: Buffer
    combine: Literal["last", "sum", "mean"]
    weights: Buffer | None  # for a sum: a factor for each `source[k]`


@dataclass(frozen=True, eq=False)
class Matmul:
    """`out[..., i, j] = sum(a[..., i, k] * b[..., j, k] for every k) + add[..., i, j]`, all in floats.

    `a` and `b` begin with the batch axes of `out`. Then comes the axis of `i` or `j`, and then the one or
    more axes of `k`. `add` has the shape of `out`.
    """

    out: Buffer
    a: Buffer
    b: Buffer
    add: Buffer | None
