"""Elementwise arithmetic, in one pass. The gradient of an operand that was broadcast is an exact sum."""

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor

import roundonce as ro
from roundonce._arrays.paddle import from_numpy, is_traced
from roundonce._autograd.paddle_graph import recorded
from roundonce._core.formulas import FUNCTIONS
from roundonce._core.shape_dtype import type_name
from roundonce._ops.base.batching import at_rank
from roundonce._ops.base.running import run
from roundonce._ops.pointwise import pointwise
from roundonce.paddle._arguments import holds_floats
from roundonce.paddle._calls import HALVES
from roundonce.paddle._patch.overrides import half_type, reshaped, with_arguments

# From the result's gradient and a type to an operand's gradient, before any sum. None passes it on as it is.
Slope: TypeAlias = Callable[[Any, str], Any]

_WIDE = "float32"
_READ_AS_THEY_ARE = (*HALVES, paddle.float32)


@functools.lru_cache(maxsize=256)
def _number(value: float, sign: float, place: int) -> Any:
    """The plan cache lets a tensor vary. It must tell operands apart, so each place has its own."""
    with np.errstate(over="ignore"):
        return from_numpy(np.array(value, np.float32), "cpu")


def _operand(value: Any, place: int) -> Any:
    if isinstance(value, Real):
        return _number(float(value), math.copysign(1, value), place)
    if not isinstance(value, Tensor) or (value.ndim and not holds_floats(value)):
        raise TypeError("an operand must be floats, or one number")
    return value if value.dtype in _READ_AS_THEY_ARE else ro.cast(value, _WIDE)


def _gradient(slope: Slope | None, shape: tuple[int, ...], dtype: str, grad: Any) -> Any:
    if shape == tuple(grad.shape):
        return slope(grad, dtype) if slope else ro.cast(grad, dtype)
    axes = tuple([axis for axis, extent in enumerate(at_rank(shape, grad.ndim)) if extent == 1])
    return reshaped(ro.sum(slope(grad, _WIDE) if slope else grad, axes, dtype=dtype), shape)


def _fused(
    formula: str,
    dtype: str,
    values: Sequence[Any],
    slopes: Sequence[Slope | None],
    needed: Sequence[Sequence[Any]] = ((), ()),
) -> Any:
    """Run a formula. The first operands each have a slope, and the values that it reads."""
    operands = [_operand(each, place) for place, each in enumerate(values)]
    operation = pointwise(formula, operands, dtype)
    tracked = [place for place, each in enumerate(operands[: len(slopes)]) if is_traced(each)]
    if not tracked:
        return run(operation)
    with paddle.no_grad():
        result = run(operation)
    inputs = [operands[place] for place in tracked]
    gradients = [
        functools.partial(_gradient, slopes[place], tuple(each.shape), type_name(each))
        for place, each in zip(tracked, inputs, strict=True)
    ]
    read = [("an operand", each) for place in tracked for each in needed[place] if isinstance(each, Tensor)]
    return recorded(formula, [result], inputs, read, lambda grad: [each(grad) for each in gradients])[0]


def add(x: Any, y: Any, dtype: str, alpha: float = 1) -> Any:
    slope = None if alpha == 1 else functools.partial(_times, alpha)
    return _fused("add", dtype, (x, y, alpha), (None, slope))


def _times(factor: Any, grad: Any, dtype: str) -> Any:
    return multiply(grad, factor, dtype)


def multiply(x: Any, y: Any, dtype: str) -> Any:
    slopes = functools.partial(_times, y), functools.partial(_times, x)
    return _fused("mul", dtype, (x, y), slopes, ([y], [x]))


def _over(y: Any, grad: Any, dtype: str) -> Any:
    return divide(grad, y, dtype)


def _divisors_slope(x: Any, y: Any, grad: Any, dtype: str) -> Any:
    return multiply(multiply(divide(grad, y, _WIDE), -1, _WIDE), divide(x, y, _WIDE), dtype)


def divide(x: Any, y: Any, dtype: str) -> Any:
    slopes = functools.partial(_over, y), functools.partial(_divisors_slope, x, y)
    return _fused("div", dtype, (x, y), slopes, ([y], [x, y]))


def _rectified(x: Any, y: Any, dtype: str) -> Any:
    """Return `y`, but 0 where `x` is at most 0."""
    gate = x.detach()
    slope = functools.partial(_rectified, gate)
    return _fused("rectify", dtype, (gate, y), (None, slope), ([], [gate]))


def dropped(kept: Any, boost: float, x: Any, dtype: str) -> Any:
    return _fused("dropout", dtype, (x, kept, boost), [functools.partial(dropped, kept, boost)])


def _scale(x: Tensor, scale: Any = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Any:
    dtype, scale = half_type(x), scale.item() if isinstance(scale, Tensor) else scale
    if not bias:
        return multiply(x, scale, dtype)
    return add(bias, x, dtype, scale) if bias_after_scale else multiply(add(x, bias, _WIDE), scale, dtype)


def _pow(x: Any, y: Any) -> Any:
    numbers = (float(each) if isinstance(each, Real) else each for each in (x, y))
    return ro.pow(*numbers, dtype=half_type(x, y))


def _function(operator: str) -> Callable[..., Any]:
    return lambda x, name=None: getattr(ro, operator)(x)


OVERRIDES = with_arguments(
    {
        **{name: _function(name) for name in FUNCTIONS},
        "pow": _pow,
        "elementwise_pow": _pow,
        "add": lambda x, y: add(x, y, half_type(x, y)),
        "subtract": lambda x, y: add(x, y, half_type(x, y), -1),
        "multiply": lambda x, y, name=None: multiply(x, y, half_type(x, y)),
        "divide": lambda x, y: divide(x, y, half_type(x, y)),
        "square": lambda x: multiply(x, x, half_type(x)),
        "reciprocal": lambda x: divide(1, x, half_type(x)),
        "scale": _scale,
        "relu": lambda x: _rectified(x, x, half_type(x)),
    }
)
