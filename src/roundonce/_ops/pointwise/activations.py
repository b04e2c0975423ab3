"""The activations as formulas."""

import math
from collections.abc import Callable

from roundonce._core.formulas import Body, Value, curve, erf, exp, expm1, log1p, sigmoid, stated, tanh, where

_ROOT_HALF, _DENSITY = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu(x: Value) -> tuple[Value, Value]:
    """These return the value and the slope."""
    share = 0.5 * (1 + erf(x * _ROOT_HALF))
    return x * share, share + x * (exp(-0.5 * (x * x)) * _DENSITY)


def _gelu_by_tanh(x: Value) -> tuple[Value, Value]:
    share = sigmoid(x * (_LINEAR + _CUBIC * (x * x)))
    return x * share, share + (x * (share * (1 - share))) * (_LINEAR + (3 * _CUBIC) * (x * x))


def _silu(x: Value) -> tuple[Value, Value]:
    share = sigmoid(x)
    return x * share, share + x * (share * (1 - share))


CURVES: dict[str, Callable[[Value], tuple[Value, Value]]] = {
    "none": _gelu,
    "tanh": _gelu_by_tanh,
    "silu": _silu,
}


softplus = curve(lambda x: where(x > 0, x, 0) + log1p(exp(-abs(x))), sigmoid)


def _ramp(x: Value) -> Value:
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _of_layer(name: str) -> dict[str, Body]:
    """The layers' own operations take no float64."""
    return {
        f"layer {name}": lambda x: CURVES[name](x)[0],
        f"layer {name} backward": lambda grad, x: grad * CURVES[name](x)[1],
    }


FORMULAS: dict[str, Body] = {
    **{key: body for name in CURVES for key, body in _of_layer(name).items()},
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "elu": curve(_elu),
    "softplus": curve(
        lambda x, beta, limit: where(x * beta > limit, x, softplus(x * beta) / beta),
        lambda x, beta, limit: where(x * beta > limit, 1, sigmoid(x * beta)),
    ),
    "log_sigmoid": curve(lambda x: 0 - softplus(-x)),
    "mish": curve(lambda x: x * tanh(softplus(x))),
    "hardsigmoid": stated(_ramp, lambda change, x: where(abs(x) < 3, change / 6, 0)),
    "hardswish": stated(
        lambda x: x * _ramp(x),
        lambda change, x: where(x <= -3, 0, where(x >= 3, change, change * ((x + 1.5) / 3))),
    ),
    "hardshrink": lambda x, limit: where(abs(x) <= limit, 0, x),
    "softshrink": lambda x, limit: where(abs(x) <= limit, 0, where(x > 0, x - limit, x + limit)),
    "glu": lambda x, gate: x * sigmoid(gate),
}
