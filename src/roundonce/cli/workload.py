"""One computation as each library spells it, and its exact answer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundonce.dtypes import BY_NAME, FLOAT64, DType

Float64s = NDArray[np.float64]


class Workload(NamedTuple):
    """Each spelling takes `inputs`, as its own library's arrays, and is linear in the floats among them."""

    name: str
    inputs: tuple[NDArray[Any], ...]
    ours: Callable[..., Any]
    numpy: Callable[..., Any]
    torch: Callable[..., Any]
    # A spelling for float64 inputs, if `numpy` would round them, and what to divide its result by.
    unrounded: Callable[..., Any] | None = None
    divisor: int = 1

    def tensors(self) -> list[Any]:
        from roundonce.frontends.torch import from_numpy

        # PyTorch aligns its own allocations, which its kernels are tuned for.
        return [from_numpy(array).clone() for array in self.inputs]

    def exact(self) -> Float64s:
        """Return the answer rounded to odd in float64, by a route that shares nothing with our kernels.

        Each value is cut into a coarse and a fine part, and each part is summed in float64 with room to
        spare. That is exact while the values together span no more than twice a part's bits.
        """
        floats = {i: array for i, array in enumerate(self.inputs) if BY_NAME[array.dtype.name].is_float}
        part_bits = FLOAT64.precision - sum(array.size for array in floats.values()).bit_length()
        largest = max(float(np.abs(array).max(initial=0)) for array in floats.values())
        unit = 2.0 ** (math.frexp(largest)[1] - part_bits)
        coarse, fine = list(self.inputs), list(self.inputs)
        for i, array in floats.items():
            fine[i] = array.astype(np.float64)
            coarse[i] = np.rint(fine[i] / unit) * unit
            fine[i] -= coarse[i]
        function = self.unrounded or self.numpy
        return _add_to_odd(np.asarray(function(*coarse)), np.asarray(function(*fine))) / self.divisor


def _add_to_odd(a: Float64s, b: Float64s) -> Float64s:
    total = np.asarray(a + b)
    error = (a - (total - (total - a))) + (b - (total - a))
    moves = (error != 0) & (total.view(np.int64) & 1 == 0)
    total[moves] = np.nextafter(total[moves], np.copysign(np.inf, error[moves]))
    return total


def as_float64(result: Any) -> Float64s:
    return np.asarray(result.double() if hasattr(result, "double") else result, np.float64)


def rounded_once(exact: Float64s, dtype: DType) -> Float64s:
    """Round to a narrower type's spacing. The values must be within its range."""
    unit = np.maximum(np.frexp(exact)[1] - 1, dtype.min_exponent) - (dtype.precision - 1)
    return np.asarray(np.ldexp(np.rint(np.ldexp(exact, -unit)), unit))


def relative_error(result: Any, exact: Float64s) -> float:
    """Return the length of the error over the length of the exact answer."""
    error, size = (math.sqrt(np.square(each).sum()) for each in (as_float64(result) - exact, exact))
    return error / size if size else error


def added_at(x: NDArray[Any], index: Any, values: NDArray[Any]) -> NDArray[Any]:
    """NumPy's scatter sum, into a copy of `x`."""
    result = x.copy()
    np.add.at(result, index, values)
    return result


def summed_by_id(values: NDArray[Any], ids: NDArray[Any], rows: int) -> NDArray[Any]:
    result = np.zeros((rows, values.shape[-1]), values.dtype)
    np.add.at(result, ids, values)
    return result
