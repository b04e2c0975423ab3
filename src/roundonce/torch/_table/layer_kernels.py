"""The kernels behind two layers that we take whole, which a call or a graph older than the block reaches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from roundonce._modes.lowering import UncoveredError
from roundonce._ops.base.running import run
from roundonce._ops.layers.attention import Attention, AttentionGrad
from roundonce.torch._table import layers
from roundonce.torch._table.entries import kernels
from roundonce.torch._table.operands import float_name, narrow_name
from roundonce.torch._table.routing import composed, without_autocast
from roundonce.torch._whole import laid_out_as_query

_SCORES_AT_ONCE = 2**20


@composed
def _statistics(x: Tensor, rank: int, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.float(), list(range(-rank, 0)), correction=0, keepdim=True)
    return mean, (variance + eps).rsqrt()


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...] | None:
    if not x.numel():
        return None
    result = layers.layer_norm(x, shape, weight, bias, eps)
    # A CPU keeps the statistics in the parameters' type. Other devices keep float32, and get the same values.
    kept = next(each.dtype for each in (weight, bias, x) if each is not None)
    statistics = [each.to(kept).contiguous() for each in _statistics(x, len(shape), eps)]
    return result, *(statistics if x.is_cpu else [each.float() for each in statistics])


@composed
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
    width, kept = math.prod(shape), next(each.dtype for each in (weight, bias, x) if each is not None)
    if x.shape[x.ndim - len(shape) :] != tuple(shape) or grad.shape != x.shape:
        raise UncoveredError("the input does not end in the normalised shape")
    grad, scale = grad.float().reshape(-1, width), scale.float().reshape(-1, 1)
    unit = (x.float().reshape(-1, width) - mean.float().reshape(-1, 1)) * scale
    pull = grad if weight is None else grad * weight.float().flatten()
    of_x = (pull - pull.mean(1, True) - unit * (pull * unit).mean(1, True)) * scale
    of_weight, of_bias = (each.sum(0).to(kept).view(shape) for each in (grad * unit, grad))
    gradients = of_x.to(x.dtype).contiguous().view(x.shape), of_weight, of_bias
    return tuple([each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)])


@composed
@without_autocast
def _log_totals(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    """PyTorch's backward kernel reads these, if the block has closed by then."""
    batch, heads, rows, _ = query.shape
    columns = key.shape[2]
    keys = key.float().repeat_interleave(heads // key.shape[1], 1).mT
    totals = query.new_empty((batch, rows, heads), dtype=torch.float32).mT
    step = max(_SCORES_AT_ONCE // (batch * heads * columns), 1)
    for first in range(0, rows, step):
        part = slice(first, first + step)
        scores = query[:, :, part].float() @ keys * scale
        if mask is not None:
            scores = scores + mask.expand(batch, heads, rows, columns)[:, :, part]
        if is_causal:
            scores.masked_fill_(
                scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(first + 1), -math.inf
            )
        totals[:, :, part] = scores.logsumexp(-1)
    return totals.masked_fill_(totals == -math.inf, 0)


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
    result = laid_out_as_query(run(Attention(query, key, value, attn_mask, is_causal, scale)), query)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return result, _log_totals(query, key, attn_mask, is_causal, scale)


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
