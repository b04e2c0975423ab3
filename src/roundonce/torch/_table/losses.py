"""Cross entropy, and the negative log-likelihood that PyTorch spells it in."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._modes.lowering import require
from roundonce._ops.layers.losses import CrossEntropy
from roundonce.torch._table.entries import Summing, sums, whole
from roundonce.torch._table.operands import FLOATS, Type, at_least_float32, float_name, narrow_name
from roundonce.torch._table.routing import composed
from roundonce.torch._table.taking import recorded
from roundonce.torch._table.widened import widened

_REDUCTIONS = ("none", "mean", "sum")  # as PyTorch numbers them


def _reduced(losses: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    """Apply PyTorch's code for "none", "mean" or "sum"."""
    return (losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()).to(dtype)


@composed
def _weighted_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    """Classes are last. The targets are their probabilities, or labels."""
    losses = -at_least_float32(x).log_softmax(-1)
    losses, classes = losses if weight is None else losses * weight, x.shape[-1]
    if target.dtype in FLOATS:
        shares = at_least_float32(target) * (1 - smoothing) + smoothing / classes
        return _reduced((losses * shares).sum(-1), reduction, x.dtype)
    assert weight is not None
    is_ignored = target == ignored
    labels = target.long().masked_fill(is_ignored, 0)
    terms = losses.gather(-1, labels[..., None])[..., 0]
    if smoothing:
        terms = (1 - smoothing) * terms + smoothing * losses.mean(-1)
    terms = terms.masked_fill(is_ignored, 0)
    if _REDUCTIONS[reduction] != "mean":
        return _reduced(terms, reduction, x.dtype)
    return (terms.sum() / at_least_float32(weight)[labels].masked_fill(is_ignored, 0).sum()).to(x.dtype)


def labelled(x: Tensor, target: Tensor, reduction: int, ignored: int, smoothing: float) -> CrossEntropy:
    """Translate a call whose targets are labels."""
    narrow_name(x.dtype)
    x = x.movedim(1, -1) if x.ndim > 2 else x
    target = target[0] if x.ndim == 1 and target.shape == (1,) else target
    has_labels = x.ndim and target.dtype in (torch.int64, torch.uint8) and target.shape == x.shape[:-1]
    require(has_labels and 0 <= smoothing <= 1, "the targets are neither labels nor probabilities")
    return CrossEntropy(x, target, ignored, float(smoothing), _REDUCTIONS[reduction])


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
        x, target = loss.logits, loss.labels
    require(weight is None or weight.shape == x.shape[-1:], "there is not one weight for each class")
    return _weighted_cross_entropy(x, target, weight, reduction, ignored, smoothing)


def _total_weight(labels: Tensor, weight: Tensor | None, ignored: int, dtype: torch.dtype) -> Any:
    counted = labels[labels.long() != ignored].long()
    return ro.sum(torch.ones_like(counted) if weight is None else weight[counted], dtype=dtype)


def _nll(
    x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int, *, to: Type = None
) -> tuple[Tensor, Tensor] | None:
    float_name(dtype := to or x.dtype)
    if reduction not in (1, 2):
        return None
    rows, classes = (x, labels.long()) if x.ndim > 1 else (x[None], labels.long().reshape(1))
    counts = classes != ignored
    terms = -rows.gather(1, (classes * counts)[:, None])[:, 0][counts]
    total = partial(_total_weight, labels, weight, ignored)
    if weight is None:
        return (ro.mean if reduction == 1 else ro.sum)(terms, dtype=dtype), total(dtype)
    dot = partial(ro.vecdot, terms, weight[classes[counts]])
    if reduction == 2:
        return dot(dtype=dtype), total(dtype)
    return ro.cast(dot(dtype=torch.float64) / total(torch.float64), dtype), total(dtype)


def _nll_backward(name: str, *args: Any, to: Type = None) -> Any:
    """A total weight past 65,504 is infinite in float16, and would make every gradient 0."""
    *_, labels, weight, reduction, ignored, total = args
    if total.dtype != torch.float16 or reduction != 1 or not total.isinf():
        return None
    return widened(f"aten::{name}", *args[:-1], _total_weight(labels, weight, ignored, torch.float64), to=to)


TABLE = [
    *whole({"cross_entropy_loss": _cross_entropy}),
    *sums(
        "nll_loss_forward nll_loss2d_forward",
        Summing(_nll, "nll_loss", parts=("", "total weight"), needs_stock=True),
    ),
]
for _name in ("nll_loss_backward", "nll_loss2d_backward"):
    TABLE += sums(_name, Summing(partial(_nll_backward, _name), _name, against="float64"))
