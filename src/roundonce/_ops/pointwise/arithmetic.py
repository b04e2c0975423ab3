"""The steps that frameworks' own kernels fuse, reorder or round in more than one way."""

from roundonce._core.formulas import Body, Value, exp, row_sum, rsqrt, where


def lerp(x: Value, end: Value, weight: Value) -> Value:
    return where(abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


# These reduce the last axis.
ON_ROWS: dict[str, Body] = {
    "softmax_backward": lambda grad, y: y * (grad - row_sum(grad * y)),
    "log_softmax_backward": lambda grad, y: grad - exp(y) * row_sum(grad),
}
FORMULAS: dict[str, Body] = {
    "add": lambda x, y, alpha: x + alpha * y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "addcmul": lambda x, a, b, value: x + (value * a) * b,
    "addcdiv": lambda x, a, b, value: x + value * (a / b),
    "lerp": lerp,
    "inverse_root": lambda x, eps: rsqrt(x + eps),
    "dropout": lambda x, kept, boost: where(kept.equals(0), 0, x * boost),
    "rectify": lambda x, y: where(x <= 0, 0, y),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (y * (1 - y)),
    **ON_ROWS,
}
