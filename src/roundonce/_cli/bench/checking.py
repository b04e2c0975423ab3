"""Checking a result before it is timed. Of a large one, parts are checked that are spread across it."""

import math

import numpy as np

import roundonce as ro
from roundonce._cli.workload import Workload, as_float64, relative_error, rounded_once
from roundonce._core.dtypes import as_dtype
from roundonce._core.shape_dtype import Array
from roundonce.testing._arrays import to_numpy

# About how many terms go into the parts that are checked.
_TERMS = 2**21
_TERMS_IN_REFERENCE = 2**15
_TERMS_PER_RESULT = 8  # that take as long to check as its rounding does


class WrongResultError(Exception):
    """One of our results is not the exact answer rounded once."""


def _parts(row: Workload, results: list[Array], terms: int) -> tuple[Workload, list[Array]]:
    """Return the same work on fewer rows or columns, always with the first and last, and its results."""
    arrays = [*row.inputs, *results]
    cuts = sorted(row.cuts, key=lambda cut: results[0].shape[cut[-1]])
    work = max(row.products, _TERMS_PER_RESULT * results[0].size, *(array.size for array in row.inputs))
    wanted = terms / work * math.prod(results[0].shape[cut[-1]] for cut in cuts)
    for done, cut in enumerate(cuts):
        extent = results[0].shape[cut[-1]]
        count = min(extent, max(2, math.ceil(wanted ** (1 / (len(cuts) - done)))))
        wanted /= count
        picks = np.linspace(0, extent - 1, count).round().astype(int)
        axes = [*cut[:-1], *[cut[-1]] * len(results)]
        arrays = [
            array if axis is None else np.moveaxis(np.moveaxis(array, axis, 0)[picks], 0, axis)
            for array, axis in zip(arrays, axes, strict=True)
        ]
    return row._replace(inputs=tuple(arrays[: len(row.inputs)])), arrays[len(row.inputs) :]


def check_product(title: str, row: Workload, result: Array) -> None:
    part, (ours,) = _parts(row, [to_numpy(result)], _TERMS_IN_REFERENCE)
    with ro.use(backend="reference"):
        expected = part.ours(*part.inputs)
    if ours.tobytes() != expected.tobytes():
        raise WrongResultError(f"{title} is not the exact answer rounded once")


def errors(title: str, row: Workload, result: Array, stock_result: Array) -> tuple[float, float]:
    """Check our result, and return its error and stock PyTorch's."""
    results = [to_numpy(result), to_numpy(stock_result)]
    part, (ours, stock) = _parts(row, results, _TERMS)
    exact = part.exact()
    if row.products:
        check_product(title, row, results[0])
    elif not np.array_equal(as_float64(ours), rounded_once(exact, as_dtype(ours.dtype))):
        raise WrongResultError(f"{title} is not the exact answer rounded once")
    return relative_error(ours, exact), relative_error(stock, exact)
