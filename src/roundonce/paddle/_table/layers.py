"""Paddle's layers, by the formulas of `roundonce.nn`."""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, _C_ops

import roundonce as ro
from roundonce._arrays.paddle import is_traced
from roundonce._core.arguments import as_axes, as_axis
from roundonce._core.shape_dtype import Array
from roundonce._ops.base.axes import reduced_shape
from roundonce._ops.layers.attention import Attention
from roundonce._ops.layers.dropping import DroppingAttention
from roundonce._ops.layers.labels import TotalWeight
from roundonce._ops.layers.losses import general_cross_entropy
from roundonce._ops.layers.rowwise import rowwise
from roundonce.paddle._arguments import Axes, holds_floats, reduced_axes
from roundonce.paddle._table.arithmetic import Operand, computed
from roundonce.paddle._table.entries import Stock, kernels
from roundonce.paddle._table.operands import Kernel, applied, half_type, reshaped, widened


def _along_an_axis(layer: Kernel) -> Kernel:
    return lambda x, axis=-1: layer(x, axis) if x.ndim else reshaped(layer(reshaped(x, [1]), axis), [])


def _logsumexp(x: Tensor, axis: Axes = None, keepdim: bool = False) -> Array:
    axes = as_axes(reduced_axes(x, axis), x.ndim)
    found = applied(rowwise("logsumexp", axes, {"x": x}))
    return reshaped(found, reduced_shape(tuple(x.shape), axes, bool(keepdim)))


def _as_rows(x: Tensor, first_axis: int, *weights: Tensor | None) -> list[Array]:
    half_type(x)
    width = math.prod(x.shape[first_axis:])
    flat = [each if each is None else reshaped(each, [each.size]) for each in weights]
    return [reshaped(x, [*x.shape[:first_axis], width]), *flat]


def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, first_axis: int
) -> Array:
    return reshaped(ro.nn.layer_norm(*_as_rows(x, first_axis, weight, bias), eps=epsilon), x.shape)


def _rms_norm(x: Tensor, weight: Tensor | None, shape: Sequence[int], epsilon: float) -> Array:
    if list(x.shape[x.ndim - len(shape) :]) != list(shape):
        raise ValueError(f"input has shape {tuple(x.shape)}, which does not end in {tuple(shape)}")
    rows, weight = _as_rows(x, x.ndim - len(shape), weight)
    squares = ro.vecdot(rows.detach(), rows.detach(), dtype="float32")
    inverse = ro.rsqrt(computed("add", epsilon, squares, 1 / max(rows.shape[-1], 1), dtype="float32"))
    return reshaped(ro.nn.rms_norm(rows, weight, eps=epsilon), x.shape), inverse.flatten()


def _gelu(x: Tensor, approximate: bool | str = False, name: str | None = None) -> Array:
    kind = approximate if isinstance(approximate, str) else "tanh" if approximate else "none"
    return ro.nn.gelu(x, approximate=kind)


def _swiglu(x: Tensor, y: Tensor | None) -> Array:
    gate, value = x.chunk(2, -1) if y is None else (x, y)
    return computed("mul", ro.nn.silu(gate), value, dtype=half_type(x, y))


def _softmax_and_loss(
    x: Tensor, label: Tensor, is_soft: bool, has_logits: bool, is_stable: bool, ignored: int, axis: int
) -> Array:
    """Paddle's kernel would limit the loss to 64."""
    if not (has_logits and x.size):
        return _C_ops.cross_entropy_with_softmax(x, label, is_soft, has_logits, is_stable, ignored, axis)
    if not is_soft:
        rows, labels = x.moveaxis(axis, -1), label.squeeze(axis)
        losses = ro.nn.cross_entropy(rows, labels, ignore_index=ignored, reduction="none").unsqueeze(axis)
    elif label.shape != x.shape:
        raise ValueError(f"label has shape {tuple(label.shape)}, but input has shape {tuple(x.shape)}")
    else:
        logs = ro.nn.log_softmax(x, axis).masked_fill(label == 0, 0)  # a masked class's is -inf
        losses = ro.vecdot(logs, -label.detach(), axis, keepdims=True)
    return ro.nn.softmax(x.detach(), axis), losses


@functools.lru_cache(maxsize=1)
def _with_our_kernel(loss: types.FunctionType) -> Kernel:
    """Copy Paddle's function, which has its own ways to weigh and to count the rows."""
    ours = types.SimpleNamespace(**vars(_C_ops) | {"cross_entropy_with_softmax": _softmax_and_loss})
    return types.FunctionType(loss.__code__, loss.__globals__ | {"_C_ops": ours}, None, loss.__defaults__)


def _soft_loss(logits: Array, shares: Array, reduction: str) -> Array:
    """A masked class that has no share adds nothing, where its infinity would give NaN."""
    wide, lowest = ro.cast(logits, "float32"), paddle.finfo(logits.dtype).min
    is_masked = wide.isneginf() & (ro.cast(shares, "float32") == 0)
    finite = ro.cast(wide.masked_fill(is_masked, lowest), logits.dtype)
    return general_cross_entropy(applied, finite, shares, None, -1, 0.0, reduction)


def _weighted_loss(logits: Tensor, labels: Tensor, weight: Tensor, ignored: int, reduction: str) -> Array:
    total = TotalWeight(weight, labels, weight, labels.ndim, ignored, "float32")
    if reduction == "mean" and not applied(total):  # Paddle then divides by 1
        reduction = "sum"
    return general_cross_entropy(applied, logits, labels, weight, ignored, 0.0, reduction)


def _cross_entropy(
    proceed: types.FunctionType,
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
) -> Array:
    dtype, place = half_type(input), as_axis(axis, input.ndim)
    is_last = place == input.ndim - 1
    if soft_label or holds_floats(label):
        is_ours = soft_label and holds_floats(label) and label.shape == input.shape
        is_ours = is_ours and weight is None and ignore_index < 0 and not label_smoothing
    elif label_smoothing:
        is_ours = weight is None and ignore_index < 0 and label.ndim < input.ndim and is_last
    else:
        is_ours = weight is None or (weight.shape == [input.shape[axis]] and not is_traced(weight))
    if not (is_ours and use_softmax and input.size and reduction in ("mean", "sum", "none")):
        how = ignore_index, reduction, soft_label, axis, use_softmax, label_smoothing
        return widened(_with_our_kernel(proceed), input, label, weight, *how, to=dtype)
    logits = input if is_last else input.moveaxis(axis, -1)
    if soft_label:
        found = _soft_loss(logits, label.detach().moveaxis(axis, -1), reduction)
        return found.unsqueeze(axis) if reduction == "none" else found
    labels = label.squeeze(axis) if label.ndim == input.ndim else label
    shape = [*label.shape, *[1] * bool(label_smoothing)] if reduction == "none" else []
    if weight is not None:
        return reshaped(_weighted_loss(logits, labels, weight, ignore_index, reduction), shape)
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    if reduction == "mean":
        ignored = int((labels == ignore_index).sum())
        # Paddle counts the rows of a negative `ignore_index`, and gives 0 if no row is left.
        if ignored and (ignore_index < 0 or ignored == labels.size):
            losses = ro.nn.cross_entropy(ro.cast(logits, "float32"), labels, **options, reduction="none")
            return ro.mean(losses, dtype=dtype)
    return reshaped(ro.nn.cross_entropy(logits, labels, **options, reduction=reduction), shape)


def _dropout(
    proceed: Kernel, x: Tensor, seed: object, p: Operand, is_test: bool, mode: str, *others: object
) -> Array:
    """Paddle draws what it would have drawn. Its 16-bit kernel would round `1 - p`."""
    dtype, share = half_type(x), 1 - float(p)
    if is_test:
        return computed("mul", x, 1 if mode == "upscale_in_train" else share)
    kept = proceed(paddle.ones(x.shape, "float32"), seed, p, False, "downgrade_in_infer", *others)
    boost = 1 / share if share and mode == "upscale_in_train" else 1
    return computed("dropout", x, ro.cast(kept, dtype), boost)


def _swap_heads(x: Array) -> Array:
    """Paddle has positions before heads, and we after."""
    return x.swapaxes(-2, -3)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: str | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
) -> Array:
    half_type(query, key, value)
    if query.ndim not in (3, 4) or not (enable_gqa or query.shape[-2] == key.shape[-2]):
        return None  # Paddle refuses it
    query, key, value = map(_swap_heads, (query, key, value))
    fields = query, key, value, None if is_causal else attn_mask, bool(is_causal), scale or None
    if not (training and dropout_p):
        return _swap_heads(applied(Attention(*fields)))
    # Paddle's own dropout draws what it would have drawn.
    ones = paddle.ones([*query.shape[:-1], key.shape[-2]], "float32")
    kept = paddle.nn.functional.dropout(ones, dropout_p).astype("bool")
    boost = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
    return _swap_heads(applied(DroppingAttention(*fields, kept, boost)))


TABLE = kernels(
    {
        "softmax": _along_an_axis(ro.nn.softmax),
        "log_softmax": _along_an_axis(ro.nn.log_softmax),
        "logsumexp": _logsumexp,
        "layer_norm": _layer_norm,
        "rms_norm": _rms_norm,
        "gelu": _gelu,
        "silu swish": ro.nn.silu,
        "swiglu": _swiglu,
        "dropout": _dropout,
        "cross_entropy_with_softmax": functools.partial(widened, _softmax_and_loss),
    }
) + kernels(
    {"cross_entropy": _cross_entropy, "scaled_dot_product_attention": _attention}, Stock.IS_SPELLED_OUT
)
