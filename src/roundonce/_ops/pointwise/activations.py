"""The activations as formulas."""

from roundonce._core.formulas import Body, Value, curve, exp, expm1, log1p, sigmoid, stated, tanh, where
from roundonce._ops.layers.activations import CURVES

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
