"""One computation as each library spells it, and its exact answer."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundonce._core.dtypes import BY_NAME, FLOAT64, DType
from roundonce._core.shape_dtype import Array

Float64s = NDArray[np.float64]
Spelling = Callable[..., Array]


class Workload(NamedTuple):
    """A spelling takes `inputs`, as its own library's arrays. But for products, it is linear in them."""

    operator: str
    inputs: tuple[np.ndarray, ...]
    ours: Spelling  # also takes `out=`
    # By a library's module name, then any variant. These take that module first. "torch" is the usual call.
    peers: Mapping[str, Spelling]
    sums: bool = False
    # A spelling for float64 inputs, if NumPy's would round them, and what to divide its result by.
    unrounded: Spelling | None = None
    divisor: int = 1
    unread_bytes: int = 0  # of the inputs
    # Like `peers`, but they take the module and then an earlier result, whose memory they use again.
    reusing: Mapping[str, Spelling] = {}
    # Each way to cut the work into independent parts: the axis to cut in each input, and last in the result.
    cuts: tuple[tuple[int | None, ...], ...] = ()
    products: int = 0  # how many multiplications a product makes

    def tensors(self, device: str = "cpu") -> list[Array]:
        from roundonce._arrays.torch import from_numpy

        # PyTorch aligns its own allocations, which its kernels are tuned for.
        return [from_numpy(array, device).clone() for array in self.inputs]

    def exact(self) -> Float64s:
        """Return the answer rounded to odd in float64, by a route that shares nothing with our kernels.

        Values are cut into ever finer parts, and each part is summed in float64 with room to spare. A product
        is only float64's own, which serves to measure an error but not to check a last bit.
        """
        places = [i for i, array in enumerate(self.inputs) if BY_NAME[array.dtype.name].is_float]
        rest = [array.astype(np.float64) if i in places else array for i, array in enumerate(self.inputs)]

        def apply(arrays: list[np.ndarray]) -> Float64s:
            return np.asarray((self.unrounded or self.peers["numpy"])(np, *arrays))

        if self.products or not self.sums:
            return apply(rest) / self.divisor
        part_bits = FLOAT64.precision - sum(rest[i].size for i in places).bit_length()
        totals: list[Float64s] = []
        while (largest := max(_largest_finite(rest[i]) for i in places)) or not totals:
            shifter = 1.5 * 2.0 ** (math.frexp(largest)[1] - part_bits + FLOAT64.precision - 1)
            part = list(rest)
            for i in places:
                part[i] = rest[i] + shifter
                part[i] -= shifter
                np.subtract(rest[i], part[i], out=rest[i], where=np.isfinite(rest[i]))
            totals.append(apply(part))
        total = totals.pop()
        while totals:
            total = _add_to_odd(totals.pop(), total)
        return total / self.divisor


def _largest_finite(values: Float64s) -> float:
    finite = np.isfinite(values)
    return float(max(values.max(initial=0, where=finite), -values.min(initial=0, where=finite)))


def _add_to_odd(a: Float64s, b: Float64s) -> Float64s:
    total = np.asarray(a + b)
    both = (a != 0) & (b != 0) & np.isfinite(total)
    a, b, sums = a[both], b[both], total[both]
    error = (a - (sums - (sums - a))) + (b - (sums - a))
    moves = (error != 0) & (sums.view(np.int64) & 1 == 0)
    total[both] = np.where(moves, np.nextafter(sums, np.copysign(np.inf, error)), sums)
    return total


def as_float64(result: Array) -> Float64s:
    return np.asarray(result.float().cpu() if hasattr(result, "cpu") else result, np.float64)


def rounded_once(exact: Float64s, dtype: DType) -> Float64s:
    """Round to a narrower type's spacing. Finite values must be within its range."""
    binade = (np.asarray(exact).view(np.int64) & 0x7FF << 52).view(np.float64)
    # Beside this, the last bit of a float64 is worth as much as the narrow type's.
    shifter = np.clip(binade, 2.0**dtype.min_exponent, 2.0**dtype.max_exponent) * (
        1.5 * 2.0 ** (FLOAT64.precision - dtype.precision)
    )
    return np.asarray(exact + shifter - shifter)


def relative_error(result: Array, exact: Float64s) -> float:
    """Return the length of the error over the length of the exact answer, where that is finite."""
    result, finite = as_float64(result), np.isfinite(exact)
    if not finite.all():
        result, exact = result[finite], exact[finite]
    parts = (result - exact).ravel("K"), exact.ravel("K")
    error, size = (math.sqrt(np.einsum("i,i", each, each)) for each in parts)
    return error / size if size else error
