"""Cross entropy, and the negative log-likelihood that PyTorch spells it in."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from roundonce._modes.lowering import require
from roundonce._ops.base.running import run
from roundonce._ops.layers.labels import NllLoss, TotalWeight
from roundonce._ops.layers.losses import CrossEntropy, general_cross_entropy
from roundonce.torch._table.entries import Entry, Summing, overloads, sums, whole
from roundonce.torch._table.operands import FLOATS, Type, float_name, narrow_name
from roundonce.torch._table.routing import composed
from roundonce.torch._table.taking import recorded
from roundonce.torch._table.widened import widened
from roundonce.torch._whole import is_traced_or_wrapped, is_tracked

_REDUCTIONS = ("none", "mean", "sum")  # as PyTorch numbers them
_RANKS = 1, 2, 4  # of the scores that the two kernels take


def labelled(x: Tensor, target: Tensor, reduction: int, ignored: int, smoothing: float) -> CrossEntropy:
    """Translate a call whose targets are labels."""
    narrow_name(x.dtype)
    x = x.movedim(1, -1) if x.ndim > 2 else x
    target = target[0] if x.ndim == 1 and target.shape == (1,) else target
    has_labels = x.ndim and target.dtype in (torch.int64, torch.uint8) and target.shape == x.shape[:-1]
    require(has_labels and 0 <= smoothing <= 1, "the targets are neither labels nor probabilities")
    return CrossEntropy(x, target, ignored, float(smoothing), _REDUCTIONS[reduction])


@composed
def _narrowed(x: Tensor) -> Tensor:
    return x.float() if x.dtype is torch.float64 else x


def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0,
) -> Any:
    if target.dtype in FLOATS and target.shape == x.shape and ignored < 0 and x.ndim and 0 <= smoothing <= 1:
        narrow_name(x.dtype)
        x, target = (each.movedim(min(1, x.ndim - 1), -1) for each in (x, target))
    else:
        loss = labelled(x, target, reduction, ignored, smoothing)
        if weight is None:
            return recorded(loss)
        _check_constant(weight)
        x, target = loss.logits, loss.labels
    require(weight is None or weight.shape == x.shape[-1:], "there is not one weight for each class")
    target, weight = _narrowed(target), None if weight is None else _narrowed(weight)
    return general_cross_entropy(recorded, x, target, weight, ignored, smoothing, _REDUCTIONS[reduction])


def _nll_loss(
    ranks: tuple[int, ...], x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> NllLoss:
    dtype = float_name(x.dtype, weight)
    labels = labels[0] if x.ndim == 1 and labels.shape == (1,) else labels
    require(x.ndim in ranks and labels.dtype in (torch.int64, torch.uint8), "the targets are not labels")
    return NllLoss(x, labels, weight, min(1, x.ndim - 1), ignored, dtype, _REDUCTIONS[reduction])


def _check_constant(weight: Tensor | None) -> None:
    require(
        weight is None or not is_tracked(weight),
        "with labels the classes' weights have no gradient, so detach them",
    )


def _whole_nll(
    ranks: tuple[int, ...],
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignored: int = -100,
) -> Any:
    if is_traced_or_wrapped(x, labels, weight):  # it will come to the kernels
        return None
    _check_constant(weight)
    return recorded(_nll_loss(ranks, x, labels, weight, reduction, ignored))


def _total_weight(loss: NllLoss, dtype: torch.dtype) -> Any:
    scores, axis = loss.x.movedim(loss.axis, -1), loss.labels.ndim
    return run(TotalWeight(scores, loss.labels, loss.weight, axis, loss.ignore_index, float_name(dtype)))


def _nll(
    x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int, *, to: Type = None
) -> tuple[Tensor, Tensor] | None:
    name = float_name(to or x.dtype)
    if reduction not in (1, 2):
        return None
    loss = _nll_loss(_RANKS, x, labels, weight, reduction, ignored)
    return run(loss.replace(dtype=name)), _total_weight(loss, to or x.dtype)


def _nll_backward(name: str, *args: Any, to: Type = None) -> Any:
    """A total weight past 65,504 is infinite in float16, and would make every gradient 0."""
    *_, labels, weight, reduction, ignored, total = args
    if total.dtype != torch.float16 or reduction != 1 or not total.isinf():
        return None
    loss = _nll_loss(_RANKS, args[1], labels, weight, reduction, ignored)
    return widened(f"aten::{name}", *args[:-1], _total_weight(loss, torch.float64), to=to)


TABLE = [
    *whole({"cross_entropy_loss": _cross_entropy}),
    *overloads("nll_loss", Entry(whole=partial(_whole_nll, _RANKS[:2]))),
    *overloads("nll_loss2d", Entry(whole=partial(_whole_nll, _RANKS[2:]))),
    *sums(
        "nll_loss_forward nll_loss2d_forward",
        Summing(_nll, "nll_loss", parts=("", "total weight"), needs_stock=True),
    ),
]
for _name in ("nll_loss_backward", "nll_loss2d_backward"):
    TABLE += sums(_name, Summing(partial(_nll_backward, _name), _name, against="float64"))
