"""Further functions, activations and losses. They are met before autograd, and have our gradients."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from roundonce._core import lazy
from roundonce._modes.lowering import Lowering, UncoveredError, require
from roundonce._ops.pointwise import pointwise
from roundonce._ops.reductions import Mean, Sum
from roundonce.torch._table.entries import kernels, whole
from roundonce.torch._table.operands import (
    Operand,
    as_arrays,
    as_floats,
    float_name,
)
from roundonce.torch._table.routing import composed
from roundonce.torch._whole import applied


def _is_sharded(x: object) -> bool:
    return hasattr(x, "device_mesh")


def ours(function: Lowering) -> Lowering:
    """A tensor that wraps others unwraps them first, so only a DTensor has a gradient of ours."""

    @wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not any(hasattr(each, "__tensor_flatten__") for each in tensors):
            return function(*args, **keywords)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            require(all(map(_is_sharded, tensors)), "its gradient is not covered on tensors that wrap others")
            return function(*args, **keywords)
        return None

    return composed(checked)


def formula(name: str, dtype: torch.dtype, operands: Sequence[Operand], *numbers: float) -> Tensor:
    result = float_name(dtype)  # before any operand is cast
    if any(map(_is_sharded, operands)):
        shards = lazy.module(
            "roundonce.torch._shards"
        )  # only a program with DTensors pays for importing them
        found: Tensor = shards.on_each(lambda *parts: formula(name, dtype, parts, *numbers), operands)
    else:
        found = applied(pointwise(name, as_arrays(operands, dtype), result, numbers))
    return found


def of_one(
    translate: Callable[..., tuple[str, *tuple[float, ...]]], takes_integers: bool = False
) -> Lowering:
    """`translate` takes the operator's options, and returns a formula and its numbers."""

    def function(x: Tensor, *options: float, out: Tensor | None = None) -> Tensor:
        name, *numbers = translate(*options)
        if out is not None and torch.is_grad_enabled():
            x = x.clone()  # the gradient reads it
        elif takes_integers:
            x = as_floats(x)
        return formula(name, x.dtype, [x], *numbers)

    return ours(function)


def plain(name: str, takes_integers: bool = True) -> Lowering:
    return of_one(lambda: (name,), takes_integers)


def _log_sigmoid(x: Tensor) -> Tensor:
    return formula("log_sigmoid", x.dtype, [x]).contiguous()


def _logit(eps: float | None = None) -> tuple[str, *tuple[float, ...]]:
    return ("logit",) if eps is None or eps < 0 else ("clamped_logit", eps)


def _celu(alpha: float = 1) -> tuple[str, float, float, float]:
    if not alpha:
        raise UncoveredError("alpha is 0")
    return "elu", alpha, 1, 1 / alpha


def of_two(name: str, x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    dtype = torch.result_type(x, y)
    dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
    x, y = (each.clone() if each is out and out is not None else each for each in (x, y))
    return formula(name, dtype, [x, y])


def _softshrink(x: Tensor, limit: float = 0.5) -> Tensor:
    name = float_name(x.dtype)
    require(0 <= limit <= torch.finfo(x.dtype).max, f"lambd is negative, or too large for {name}")
    return formula("softshrink", x.dtype, [x], limit)


def _rrelu(
    x: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    require(lower <= upper, "lower is above upper")
    x = x.contiguous() if out is None else x.clone()
    if not training:
        return formula("leaky_relu", x.dtype, [x], (lower + upper) / 2)
    slopes = torch.empty_like(x).uniform_(lower, upper, generator=generator)
    return formula("leaky_relu", x.dtype, [x, slopes])


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    if not x.ndim or x.size(dim) % 2:
        raise UncoveredError("the axis has no halves")
    return formula("glu", x.dtype, x.split_with_sizes([x.size(dim) // 2] * 2, dim))


def _loss(
    name: str, dtype: torch.dtype, operands: Sequence[Operand], reduction: int, *numbers: float
) -> Tensor:
    result = float_name(dtype)
    losses = formula(
        name, torch.promote_types(dtype, torch.float32) if reduction else dtype, operands, *numbers
    )
    if reduction and _is_sharded(losses):
        return (losses.mean() if reduction == 1 else losses.sum()).to(dtype)
    axes = tuple(range(losses.ndim))
    return applied((Mean if reduction == 1 else Sum)(losses, axes, False, result)) if reduction else losses


def _compared(name: str, *defaults: float) -> Lowering:
    def function(x: Tensor, target: Tensor, reduction: int = 1, *widths: float) -> Tensor:
        if widths and (widths[0] <= 0 if name == "huber_loss" else widths[0] < 0):
            raise UncoveredError("the quadratic part has no width")
        return _loss(name, torch.result_type(x, target), [x, target], reduction, *widths or defaults)

    return ours(function)


def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    if not ((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)).all():
        raise UncoveredError("an input is not a probability")
    return _loss("binary_cross_entropy", x.dtype, [x, target, 1 if weight is None else weight], reduction)


def _with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, boost: Tensor | None = None, reduction: int = 1
) -> Tensor:
    factors = [1 if each is None else each for each in (weight, boost)]
    return _loss("binary_cross_entropy_with_logits", target.dtype, [x, target, *factors], reduction)


_FUNCTIONS = "erfinv exp2 log2 log10 tan sinh cosh"
_ACTIVATIONS = "hardsigmoid hardswish mish"

TABLE = whole(
    {
        **{name: plain(name) for name in _FUNCTIONS.split()},
        **{name: plain(name, takes_integers=False) for name in _ACTIVATIONS.split()},
        "log_sigmoid": ours(_log_sigmoid),
        "leaky_relu": of_one(lambda slope=0.01: ("leaky_relu", slope)),
        "elu": of_one(lambda alpha=1, scale=1, input_scale=1: ("elu", alpha, scale, input_scale)),
        "celu": of_one(_celu),
        "softplus": of_one(lambda beta=1, limit=20: ("softplus", beta, limit)),
        "logit": of_one(_logit, takes_integers=True),
        "hardshrink": ours(lambda x, limit=0.5: formula("hardshrink", x.dtype, [x], limit)),
        "softshrink": ours(_softshrink),
        "rrelu": ours(_rrelu),
        "glu": ours(_glu),
        "_prelu_kernel": ours(partial(of_two, "leaky_relu")),
        **{name: ours(partial(of_two, name)) for name in ("xlogy", "logaddexp")},
        **{name: _compared(name) for name in ("mse_loss", "soft_margin_loss")},
        **{name: _compared(name, 1) for name in ("huber_loss", "smooth_l1_loss")},
        "binary_cross_entropy": ours(_binary_cross_entropy),
        "binary_cross_entropy_with_logits": ours(_with_logits),
    }
)
# A tensor that wraps others calls this kernel. Its second result is only for PyTorch's gradient.
TABLE += kernels({"log_sigmoid_forward.default": lambda x: (_log_sigmoid(x), x.new_zeros(x.shape))})
