"""`mode`, `nanmedian`, and the distinct slices of a tensor. They order elements as `sort` does."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from roundonce._modes.lowering import require
from roundonce.torch._table.entries import kernels
from roundonce.torch._table.operands import FLOATS
from roundonce.torch._table.routing import composed


def _picking(
    rank: Callable[[Tensor], Tensor], x: Tensor, dim: int = -1, keepdim: bool = False
) -> tuple[Tensor, ...] | None:
    """`rank` takes sorted rows, and returns a position in each."""
    if not x.ndim or not x.numel():
        return None
    values, order = x.movedim(dim, -1).sort(stable=True)
    position = rank(values)
    picked = (each.gather(-1, position).movedim(-1, dim) for each in (values, order))
    return tuple(
        [
            (each if keepdim else each.squeeze(dim)).clone(memory_format=torch.contiguous_format)
            for each in picked
        ]
    )


def _end_of_longest_run(rows: Tensor) -> Tensor:
    places = torch.arange(rows.shape[-1], device=rows.device)
    starts = (places * (rows != rows.roll(1, -1))).cummax(-1).values
    return (places - starts).argmax(-1, keepdim=True)


def _middle_number(rows: Tensor) -> Tensor:
    return ((~rows.isnan()).sum(-1, keepdim=True) - 1).clamp(min=0) // 2


def _nanmedian(x: Tensor) -> Tensor | None:
    found = _picking(_middle_number, x.reshape(-1))
    return None if found is None else found[0]


def _distinct(
    find: Callable[..., tuple[Tensor, ...]], x: Tensor, dim: int, *options: bool
) -> tuple[Tensor, ...] | None:
    """Integers in the floats' order stand for them. A slice with a NaN equals no other."""
    require(x.dtype in FLOATS, "it is covered in real types")
    if not x.ndim or not x.numel():
        return None
    slices = x.movedim(dim, 0)
    rows = slices.reshape(len(slices), -1).double()
    bits = (rows + 0.0).masked_fill(rows.isnan(), math.nan).view(torch.int64)
    places = torch.arange(len(rows), device=x.device)
    keys = torch.cat([bits ^ (bits >> 63 & 2**63 - 1), (places * rows.isnan().any(1))[:, None]], 1)
    _, inverse, counts = find(keys, dim=0, return_inverse=True, return_counts=True)
    firsts = torch.zeros_like(counts).scatter_reduce(0, inverse, places, "amin", include_self=False)
    return slices[firsts].movedim(0, dim), inverse, counts


TABLE = kernels(
    {
        "mode": composed(partial(_picking, _end_of_longest_run)),
        "nanmedian.dim nanmedian.dim_values": composed(partial(_picking, _middle_number)),
        "nanmedian": composed(_nanmedian),
        "unique_dim": partial(_distinct, torch.unique),
        "unique_dim_consecutive": partial(_distinct, torch.unique_consecutive),
    }
)
