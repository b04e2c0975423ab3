"""The composite operators that are taken whole, since their parts vary with layout, device and version."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch import PLAIN_CLASSES
from roundonce._arrays.torch_private import are_transforms_active
from roundonce._ops.layers.attention import Attention
from roundonce._ops.layers.dropping import DroppingAttention
from roundonce._ops.layers.losses import CrossEntropy
from roundonce._ops.layers.norms import LayerNorm, RmsNorm
from roundonce._ops.operation import Operation
from roundonce._ops.products import Contraction, Matmul
from roundonce.torch._dispatcher import REPRODUCIBLE, seen_by
from roundonce.torch._reproducible.elementary import reduced
from roundonce.torch._reproducible.operands import FLOATS, INTEGERS, narrow_name, one_type, replayed, widened
from roundonce.torch._reproducible.refusing import UncoveredError
from roundonce.torch._reproducible.routing import Function, composed
from roundonce.torch._reproducible.sampling import dropout_mask
from roundonce.torch._whole import applied, is_overseen, laid_out_as_query, may_take

_REDUCTIONS = ("none", "mean", "sum")


def _whole(operation: Operation) -> Any:
    if is_overseen(*operation.arrays()):
        raise UncoveredError("a tracer, a dispatch mode or a subclass would see its parts")
    return applied(operation)


def _taken(define: Callable[..., Operation]) -> Function:
    """Generating text makes many small calls that need no gradient, and those take a shorter way."""
    at_once = replayed(define)

    def function(*args: Any) -> Any:
        for each in args:
            if isinstance(each, Tensor) and (
                type(each) not in PLAIN_CLASSES or (each.requires_grad and torch.is_grad_enabled())
            ):
                return _whole(define(*args))
        return at_once(*args) if may_take() else _whole(define(*args))

    return function


def _product_type(a: Tensor, *others: Tensor | None) -> str:
    one_type(a, *others)
    if a.dtype not in FLOATS:
        raise UncoveredError("it is covered in real floats of 16 bits or more")
    return FLOATS[a.dtype]


@_taken
def _product(a: Tensor, b: Tensor) -> Operation:
    return Matmul(a, b, None, _product_type(a, b))


@_taken
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Operation:
    dtype = _product_type(x, weight, bias)
    if weight.ndim not in (1, 2) or x.shape[-1:] != weight.shape[-1:]:
        raise UncoveredError("the weight does not fit the input")
    # With no transposition between them, the weight's gradient lies in memory as the weight does.
    rows, summed, column = tuple(range(2, x.ndim + 1)), 0, (1,) * (weight.ndim - 1)
    labels = (*rows, summed), (*column, summed), (*rows, *column)
    return Contraction(x, weight, bias, dtype, *labels, (*x.shape[:-1], *weight.shape[:-1]), "matmul")


@composed
def _tensordot(a: Tensor, b: Tensor, a_axes: list[int], b_axes: list[int]) -> Tensor | None:
    """PyTorch rounds each product if it sums every axis, and the operands are not contiguous."""
    if not len(a_axes) == len(b_axes) == a.ndim == b.ndim:
        return None
    a, b = torch.broadcast_tensors(a.permute(a_axes), b.permute(b_axes))  # type: ignore[no-untyped-call]
    return a.flatten() @ b.flatten()


@composed
def _einsum(equation: str, operands: list[Tensor], *, path: list[int] | None = None) -> Any:
    """Contract from left to right, whether or not opt_einsum is installed."""
    return path and torch.ops.aten.einsum(equation, operands)


@composed
def _chain(factors: list[Tensor]) -> Tensor | None:
    """PyTorch chooses the order by the shapes, and so by the batch."""
    are_matrices = all(each.ndim == 2 for each in factors[1:-1]) and {each.ndim for each in factors} <= {1, 2}
    return functools.reduce(torch.matmul, factors) if len(factors) > 2 and are_matrices else None


@composed
def _vecdot(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    """PyTorch rounds each product unless there is only one pair of vectors."""
    _product_type(a, b)
    a, b = (each.movedim(dim, -1) for each in torch.broadcast_tensors(a, b))  # type: ignore[no-untyped-call]
    return (a[..., None, :] @ b[..., None])[..., 0, 0].clone() if a.ndim else a * b


_attend, _attend_dropping = _taken(Attention), _taken(DroppingAttention)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    one_type(query, key, value)
    narrow_name(query.dtype)
    if not enable_gqa and query.ndim > 2 < key.ndim and 1 < key.shape[-3] < query.shape[-3]:
        raise UncoveredError("the heads differ in number, but enable_gqa is not set")
    fields = query, key, value, mask, is_causal, scale
    if not dropout_p:
        return laid_out_as_query(_attend(*fields), query)
    if are_transforms_active():
        raise UncoveredError("it has dropout, under a transform of torch.func")
    scores = (*Attention(*fields).result().shape[:-1], key.shape[-2])
    return _attend_dropping(*fields, *dropout_mask(dropout_p, scores, key.device))


_by_layer_norm, _by_rms_norm = _taken(LayerNorm), _taken(RmsNorm)


def _norm(by: Function, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    rank, shape = len(shape), tuple(shape)
    if not rank or x.shape[-rank:] != shape:
        raise UncoveredError("the input does not end in the normalised shape")
    if rank == 1:
        return by(x, weight, bias, eps)
    if any(each is not None and each.shape != shape for each in (weight, bias)):
        raise UncoveredError("a weight does not have the normalised shape")
    weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
    return by(x.flatten(-rank), weight, bias, eps).view(x.shape)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Any:
    return _norm(_by_layer_norm, x, shape, weight, bias, eps)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    return _norm(_by_rms_norm, x, shape, weight, None, 2.0**-23 if eps is None else eps)


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    if not 0 <= p <= 1:
        return None  # an error
    return seen_by(REPRODUCIBLE, torch.native_dropout, x, p, True)[0] if train and p else x


@composed
def _weighted_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    """Classes are last. The targets are their probabilities, or labels."""
    losses = -widened(x).log_softmax(-1)
    losses, classes = losses if weight is None else losses * weight, x.shape[-1]
    if target.dtype in FLOATS:
        shares = widened(target) * (1 - smoothing) + smoothing / classes
        return reduced((losses * shares).sum(-1), reduction, x.dtype)
    assert weight is not None
    is_ignored = target == ignored
    labels = target.long().masked_fill(is_ignored, 0)
    terms = losses.gather(-1, labels[..., None])[..., 0]
    if smoothing:
        terms = (1 - smoothing) * terms + smoothing * losses.mean(-1)
    terms = terms.masked_fill(is_ignored, 0)
    if _REDUCTIONS[reduction] != "mean":
        return reduced(terms, reduction, x.dtype)
    return (terms.sum() / widened(weight)[labels].masked_fill(is_ignored, 0).sum()).to(x.dtype)


def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0,
) -> Any:
    narrow_name(x.dtype)
    is_soft = target.dtype in FLOATS and target.shape == x.shape and ignored < 0
    if x.ndim > 2:
        x, target = x.movedim(1, -1), target.movedim(1, -1) if is_soft else target
    elif x.ndim == 1 and not is_soft and target.shape == (1,):
        target = target[0]
    has_labels = target.dtype in (torch.int64, torch.uint8) and target.shape == x.shape[:-1]
    if not (is_soft or has_labels) or not 0 <= smoothing <= 1 or not x.ndim:
        raise UncoveredError("the targets are neither labels nor probabilities")
    if weight is not None and weight.shape != x.shape[-1:]:
        raise UncoveredError("there is not one weight for each class")
    if is_soft or weight is not None:
        return _weighted_cross_entropy(x, target, weight, reduction, ignored, smoothing)
    return _whole(CrossEntropy(x, target, ignored, float(smoothing), _REDUCTIONS[reduction]))


FAMILIES: dict[str, Function] = {
    "matmul": lambda a, b: None if a.dtype in INTEGERS else _product(a, b),
    "linear": lambda x, *others: None if x.dtype in INTEGERS else _linear(x, *others),
    "tensordot": _tensordot,
    "einsum": _einsum,
    **dict.fromkeys(["linalg_multi_dot", "chain_matmul"], _chain),
    "linalg_vecdot": _vecdot,
    "scaled_dot_product_attention": _attention,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "dropout": _dropout,
    "cross_entropy_loss": _cross_entropy,
}
