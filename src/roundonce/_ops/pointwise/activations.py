"""The activations that have no public function."""

from roundonce._core.formulas import Body, Value, curve, exp, expm1, log1p, sigmoid, stated, tanh, where

softplus = curve(lambda x: where(x > 0, x, 0) + log1p(exp(-abs(x))), sigmoid)


def _ramp(x: Value) -> Value:
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


FORMULAS: dict[str, Body] = {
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
    "glu": lambda x, gate: x * sigmoid(gate),
}
