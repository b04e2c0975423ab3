"""The steps that frameworks' own kernels fuse, reorder or round in more than one way."""

import math

from roundonce._core.dtypes import FLOAT64
from roundonce._core.formulas import (
    Body,
    Value,
    exp,
    floor,
    fmod,
    in_float64,
    nearest,
    row_sum,
    rsqrt,
    stated,
    where,
    with_sign,
)


def lerp(x: Value, end: Value, weight: Value) -> Value:
    return where(abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


def _is_past(x: Value, y: Value) -> Value:
    """Tell whether the quotient's floor is one below its truncation."""
    return ~fmod(x, y).equals(0) & ((fmod(x, y) < 0) ^ (y < 0))


@in_float64
def _whole_quotient(x: Value, y: Value, down: Value) -> Value:
    quotient = nearest((x - fmod(x, y)) / y) - where(_is_past(x, y), down, 0)
    return where(
        y.equals(0) | (abs(x).equals(math.inf) & down.equals(0)), x / y, with_sign(abs(quotient), x / y)
    )


def _truncated_quotient(x: Value, y: Value) -> Value:
    return with_sign(floor(abs(x / y)), x / y) if x.dtype is FLOAT64 else _whole_quotient(x, y, x.like(0))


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
    "fmod": fmod,
    "remainder": lambda x, y: where(_is_past(x, y), fmod(x, y) + y, fmod(x, y)),
    "floor_divide": stated(lambda x, y: _whole_quotient(x, y, x.like(1))),
    "trunc_divide": stated(_truncated_quotient),
    "dropout": lambda x, kept, boost: where(kept.equals(0), 0, x * boost),
    "rectify": lambda x, y: where(x <= 0, 0, y),
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (y * (1 - y)),
    **ON_ROWS,
}
