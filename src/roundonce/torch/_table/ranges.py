"""Evenly spaced floats. PyTorch computes them from the start of each vector, whose width varies."""

from typing import Any

import torch
from torch import Tensor

from roundonce._modes.lowering import UncoveredError
from roundonce.torch._table import casts
from roundonce.torch._table.entries import kernels
from roundonce.torch._table.operands import FLOATS, INTEGERS, fused


def _counting(count: int) -> Tensor:
    return torch.arange(count, device="cpu").double()


def _rounded(values: Tensor, like: Tensor) -> Any:
    if like.dtype not in FLOATS and like.dtype not in INTEGERS:
        raise UncoveredError("it is covered in real types of 16 bits or more")
    return casts.converted(values, like.dtype)


def _arange(start: float, end: float, step: float = 1, *, like: Tensor) -> Any:
    if like.dtype in INTEGERS:
        return None
    count = len(torch.arange(start, end, step, dtype=torch.float64, device="cpu"))  # which checks the bounds
    return _rounded(fused("spaced", torch.float64, _counting(count), start, step), like)


def _linspace(start: Any, end: Any, count: int, *, like: Tensor) -> Any:
    """Each half is counted from its own end, so both ends are exact."""
    if count < 1 or any(getattr(each, "ndim", 0) for each in (start, end)):
        return None  # nothing, or an error
    if count == 1:
        start = start.item() if isinstance(start, Tensor) else start
        return like.new_full((1,), casts.settled(start, like.dtype))
    as_end = int if like.dtype in INTEGERS else float
    points = fused("spaced_between", torch.float64, _counting(count), as_end(start), as_end(end), count - 1)
    return _rounded(points, like)


def _logspace(start: Any, end: Any, count: int, base: float = 10, *, like: Tensor) -> Any:
    exponents = _linspace(start, end, count, like=torch.empty(0, dtype=torch.float64, device="cpu"))
    return None if exponents is None else _rounded(fused("pow", torch.float64, base, exponents), like)


TABLE = kernels(
    {
        "arange.start_out": _arange,
        "arange.out": lambda end, *, like: _arange(0, end, like=like),
        "linspace": _linspace,
        "logspace": _logspace,
    }
)
