"""The kernels behind two layers that we take whole, which a call or a graph older than the block reaches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from roundonce._modes.lowering import UncoveredError, require
from roundonce._ops.base.running import run
from roundonce._ops.layers.attention import Attention, AttentionGrad, LogTotals
from roundonce._ops.layers.channels import ChannelStatistics
from roundonce._ops.layers.rowwise import rowwise
from roundonce.torch._table import layers
from roundonce.torch._table.channel_norms import saved
from roundonce.torch._table.entries import kernels
from roundonce.torch._table.operands import float_name, narrow_name
from roundonce.torch._whole import laid_out_as_query


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...] | None:
    if not x.numel():
        return None
    result, rank = layers.layer_norm(x, shape, weight, bias, eps), len(shape)
    mean, _, scale, _ = run(ChannelStatistics(x.reshape(-1, math.prod(shape)), 1, eps))
    kept = (*x.shape[:-rank], *[1] * rank)
    return result, *saved([each.view(kept).clone() for each in (mean, scale)], x, weight, bias)


def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...] | None:
    """It is not told `eps`, so it cannot be the layer's own gradient."""
    if not x.numel():
        return None
    narrow_name(x.dtype)
    first, kept = x.ndim - len(shape), next(each.dtype for each in (weight, bias, x) if each is not None)
    require(x.shape[first:] == tuple(shape) and grad.shape == x.shape, "the input does not end in that shape")
    rows = (*x.shape[:first], *[1] * len(shape))
    require(mean.numel() == scale.numel() == math.prod(rows), "there is not one statistic for each row")
    ones = x.new_ones((), dtype=kept).expand(*shape)
    arrays = {"x": x, "weight": ones if weight is None else weight, "bias": ones}
    statistics = {"mean": mean.reshape(rows), "scale": scale.reshape(rows)}
    layer = rowwise("layer_norm by statistics", range(first, x.ndim), arrays | statistics)
    pairs = zip(arrays, wanted, strict=True)
    return tuple([run(layer.pulled(name, grad)) if is_wanted else None for name, is_wanted in pairs])


def _check_flash(query: Tensor, key: Tensor, value: Tensor, dropout_p: float, mask: Tensor | None) -> None:
    float_name(query.dtype, key, value)
    narrow_name(query.dtype)
    is_masked_well = mask is None or mask.dtype in (query.dtype, torch.float32)
    if (
        dropout_p
        or not is_masked_well
        or any(each.ndim != 4 or not each.numel() for each in (query, key, value))
    ):
        raise UncoveredError("the kernel does not take these arguments")


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    _check_flash(query, key, value, dropout_p, attn_mask)
    fields = query, key, value, attn_mask, is_causal, scale
    # PyTorch's backward kernel reads the totals, if the block has closed by then.
    totals = run(LogTotals(*fields))
    return laid_out_as_query(run(Attention(*fields)), query), totals.mT.contiguous().mT


def _flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_totals: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    _check_flash(query, key, value, dropout_p, attn_mask)
    wanted = "query", "key", "value"
    return tuple(run(AttentionGrad(query, key, value, attn_mask, is_causal, scale, grad, wanted))[:3])


TABLE = kernels(
    {
        "native_layer_norm": _layer_norm,
        "native_layer_norm_backward.default": _layer_norm_backward,
        "_scaled_dot_product_flash_attention_for_cpu": _flash,
        "_scaled_dot_product_flash_attention_for_cpu_backward": _flash_backward,
    }
)
