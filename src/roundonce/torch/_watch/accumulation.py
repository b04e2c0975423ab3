"""Following the sums of gradients. Each addition is one rounding, so only the total shows the error.

Autograd adds into `.grad` from pass to pass, and within a pass it adds up the gradients of a tensor's uses.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from roundonce._arrays.torch_private import current_node, version
from roundonce.torch._dispatcher import has_memory
from roundonce.torch._table.operands import HALVES

_IN_PLACE, _FRESH = "aten::add_.Tensor", "aten::add.Tensor"


class _Total(NamedTuple):
    value: Tensor  # in float64
    version: int  # that the gradient has as long as nothing else writes to it


totals: Any = WeakIdKeyDictionary()  # by gradient


def is_addition(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    if name not in (_IN_PLACE, _FRESH) or keywords or current_node() is None:
        return False
    if not all(isinstance(each, Tensor) and has_memory(each) for each in args):
        return False
    return args[0].dtype in HALVES and (args[0].dtype, args[0].shape) == (args[1].dtype, args[1].shape)


def total_of(gradient: Tensor) -> Tensor | None:
    """Return what a gradient should be, if it is the result of additions."""
    total = totals.get(gradient)
    return total.value if total and total.version == version(gradient) else None


def exact_sum(*terms: Tensor) -> Tensor:
    first, second = (each if (total := total_of(each)) is None else total for each in terms)
    return first.to(torch.float64) + second


def note(name: str, gradient: Tensor, total: Tensor) -> None:
    totals[gradient] = _Total(total, version(gradient) + (name == _IN_PLACE))  # autograd has yet to count it
