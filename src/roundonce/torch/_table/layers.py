"""Attention, dropout and the norms of rows. Their parts vary by device, so they are taken whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import are_transforms_active
from roundonce._modes.lowering import Lowering, UncoveredError
from roundonce._ops.layers.attention import Attention
from roundonce._ops.layers.dropping import DroppingAttention
from roundonce._ops.layers.norms import LayerNorm, RmsNorm
from roundonce.torch._dispatcher import REPRODUCIBLE, seen_by
from roundonce.torch._table.entries import whole
from roundonce.torch._table.operands import float_name, narrow_name
from roundonce.torch._table.sampling import dropout_mask
from roundonce.torch._table.taking import taken
from roundonce.torch._whole import laid_out_as_query

_attend, _attend_dropping = taken(Attention), taken(DroppingAttention)


def check_attention(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    float_name(query.dtype, key, value)
    narrow_name(query.dtype)
    if not enable_gqa and len({each.shape[-3] for each in (query, key, value) if each.ndim > 2} - {1}) > 1:
        raise UncoveredError("the heads differ in number, but enable_gqa is not set")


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
    if are_transforms_active():
        raise UncoveredError("it has dropout, under a transform of torch.func")
    scores = (*Attention(*fields).result().shape[:-1], key.shape[-2])
    return _attend_dropping(*fields, *dropout_mask(dropout_p, scores, key.device))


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


TABLE = whole(
    {
        "scaled_dot_product_attention": _attention,
        "layer_norm": layer_norm,
        "rms_norm": _rms_norm,
        "dropout": _dropout,
    }
)
