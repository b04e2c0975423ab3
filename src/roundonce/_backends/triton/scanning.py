"""The scan primitive. Terms are cut into digits so small that PyTorch's float64 `cumsum` of each is exact in
any order, and a prefix is then the exact sum of its digits' sums."""

import math

import torch

from roundonce._backends.triton.launch import as_view, empty
from roundonce._backends.triton.moves import convert
from roundonce._backends.triton.shielding import shielded
from roundonce._backends.triton.sums import reduce
from roundonce._core.dtypes import BOOL, FLOAT64, INT64, DType
from roundonce._core.plans import Convert, Reduce, Scan
from roundonce._core.views import View


def _lines(source: View, dtype: DType) -> torch.Tensor:
    copy = empty(source.shape, dtype, source.owner.device)
    convert(Convert(copy, source))
    lines: torch.Tensor = copy.owner.view(-1, source.shape[-1])
    return lines


def _digits(source: View, bits: int) -> tuple[list[torch.Tensor], list[float]]:
    """Return whole numbers below 2**bits, and their units. What is not finite is a digit of its own."""
    dtype, digits = source.dtype, []
    if not dtype.is_float:
        rest, places = _lines(source, INT64), range(0, 8 * dtype.size, bits)
        for place in places:
            digits.append(
                (rest >> place if place == places[-1] else rest >> place & (1 << bits) - 1).double()
            )
        return digits, [2.0**place for place in places]
    values = _lines(source, FLOAT64)
    rest = values.nan_to_num(0, 0, 0)
    digits.append(values - rest)
    places = range(dtype.min_exponent + 1 - dtype.precision, dtype.max_exponent + 1, bits)
    units = [math.ldexp(1, place) for place in reversed(places)]
    for unit in units:
        # A GPU may divide by a Python number by way of its reciprocal.
        digits.append((rest / rest.new_full((), unit)).trunc())
        rest = rest - digits[-1] * unit
    return digits, [1.0, *units]


@shielded
def scan(plan: Scan) -> None:
    out, source = plan
    if out.size == 0:
        return
    if not out.dtype.is_float:
        sums = _lines(source, BOOL if out.dtype is BOOL else INT64).cumsum(1)
        convert(Convert(out, as_view(sums, out.shape, INT64)))
        return
    digits, units = _digits(source, FLOAT64.precision - out.shape[-1].bit_length())
    shape = (*out.shape, len(units))
    sums = torch.stack([each.cumsum(1) for each in digits], -1)
    factors = torch.stack([sums.new_full((), unit) for unit in units])
    reduce(
        Reduce(
            out,
            as_view(sums, shape, FLOAT64),
            factor=as_view(factors, shape[-1:], FLOAT64).broadcast_to(shape),
        )
    )
