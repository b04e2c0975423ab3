"""The layers that are taken whole, since their parts vary by device, or their derivatives by release."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import are_transforms_active, count_modes, is_within_transform
from roundonce._core.arguments import Shape
from roundonce._modes.lowering import Lowering, UncoveredError, require
from roundonce._ops.layers.activations import Silu
from roundonce._ops.layers.attention import Attention
from roundonce._ops.layers.dropping import DroppingAttention
from roundonce._ops.layers.norms import LayerNorm, RmsNorm
from roundonce.torch._dispatcher import REPRODUCIBLE, seen_by
from roundonce.torch._table.entries import Entry, entries, whole
from roundonce.torch._table.operands import NARROW, float_name, narrow_name
from roundonce.torch._table.sampling import dropout_mask
from roundonce.torch._table.taking import taken
from roundonce.torch._whole import is_traced_or_wrapped, is_tracked, laid_out_as_query

_attend, _attend_dropping = taken(Attention), taken(DroppingAttention)


def check_attention(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    float_name(query.dtype, key, value)
    narrow_name(query.dtype)
    if not enable_gqa and len({each.shape[-3] for each in (query, key, value) if each.ndim > 2} - {1}) > 1:
        raise UncoveredError("the heads differ in number, but enable_gqa is not set")


def _kept(p: float, shape: Shape, beside: Tensor) -> tuple[Tensor, float]:
    if not (are_transforms_active() or count_modes()):
        return dropout_mask(p, shape, beside.device)
    require(0 <= p <= 1, "p is not a probability")
    ones = torch.ones((), dtype=torch.bfloat16, device=beside.device).expand(shape)
    return seen_by(REPRODUCIBLE, torch.native_dropout, ones, p, True)[1], 1 / (1 - p) if p < 1 else 0.0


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
    check_attention(query, key, value, enable_gqa)
    fields = query, key, value, mask, is_causal, scale
    if not dropout_p:
        return laid_out_as_query(_attend(*fields), query)
    scores = (*Attention(*fields).result().shape[:-1], key.shape[-2])
    return _attend_dropping(*fields, *_kept(dropout_p, scores, key))


_by_layer_norm, _by_rms_norm = taken(LayerNorm), taken(RmsNorm)


def _norm(by: Lowering, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    rank, shape = len(shape), tuple(shape)
    if not rank or x.shape[-rank:] != shape:
        raise UncoveredError("the input does not end in the normalised shape")
    if rank == 1:
        return by(x, weight, bias, eps)
    if any(each is not None and each.shape != shape for each in (weight, bias)):
        raise UncoveredError("a weight does not have the normalised shape")
    weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
    return by(x.flatten(-rank), weight, bias, eps).view(x.shape)


def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Any:
    return _norm(_by_layer_norm, x, shape, weight, bias, eps)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    return _norm(_by_rms_norm, x, shape, weight, None, 2.0**-23 if eps is None else eps)


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    if not 0 <= p <= 1:
        return None  # an error
    return seen_by(REPRODUCIBLE, torch.native_dropout, x, p, True)[0] if train and p else x


_by_silu = taken(lambda x: Silu(x, "silu"))


def _silu(x: Tensor, *, out: Tensor | None = None) -> Any:
    """Where a gradient is to be differentiated, PyTorch's own has other steps than its kernel's."""
    if x.dtype not in NARROW or not is_tracked(x) or is_traced_or_wrapped(x) or is_within_transform():
        return None
    return _by_silu(x if out is None else x.clone())  # the gradient reads it


TABLE = [
    *whole(
        {
            "scaled_dot_product_attention": _attention,
            "layer_norm": layer_norm,
            "rms_norm": _rms_norm,
            "dropout": _dropout,
        }
    ),
    *entries("silu", Entry(whole=_silu)),
]
