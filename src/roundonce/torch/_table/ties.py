"""Which operand of a clamp, `fmax` or `fmin` gets the gradient at a tie: the first.

PyTorch's own choice changed between 2.13 and 2.16.
"""

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from roundonce.torch._table.entries import Entry, entries

Bound: TypeAlias = Tensor | float | None


def _is_recorded(*operands: Bound) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in operands
    )


def _chosen(value: Tensor, *choices: tuple[Bound, Tensor]) -> Tensor:
    """Return `value`, whose gradient goes to each operand where its mask holds."""
    result = value
    for operand, mask in choices:
        if isinstance(operand, Tensor):
            result = torch.where(mask, operand.to(value.dtype), result)
    return result + value.where(value.isnan(), 0)  # which keeps a NaN, and makes a zero positive


def _clamp(x: Tensor, low: Bound = None, high: Bound = None) -> Tensor | None:
    if not _is_recorded(x, low, high):
        return None
    plain = [each.detach() if isinstance(each, Tensor) else each for each in (low, high)]
    value = torch.clamp(x.detach(), *plain)  # type: ignore[arg-type]
    if low is None or high is None:
        bound = high if low is None else low
        assert bound is not None
        masks = (x <= bound, x > bound) if low is None else (x >= bound, x < bound)
        return _chosen(value, *zip((x, bound), masks, strict=True))
    choices: list[tuple[Bound, Tensor]] = [(x, (x >= low) & (x <= high))]
    if isinstance(low, Tensor):
        choices += [(low, (x < low) & (low < high)), (high, (x > high) | (low > high))]
    return _chosen(value, *choices)


def _extreme(
    function: Callable[[Tensor, Tensor], Tensor],
    wins: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
) -> Tensor | None:
    if not _is_recorded(x, y):
        return None
    is_first = wins(x, y) | y.isnan()
    return _chosen(function(x.detach(), y.detach()), (x, is_first), (y, ~is_first))


TABLE = [
    *entries("clamp clamp_min", Entry(whole=_clamp)),
    *entries("clamp_max", Entry(whole=lambda x, high: _clamp(x, None, high))),
    *entries("fmax", Entry(whole=functools.partial(_extreme, torch.fmax, operator.ge))),
    *entries("fmin", Entry(whole=functools.partial(_extreme, torch.fmin, operator.le))),
]
