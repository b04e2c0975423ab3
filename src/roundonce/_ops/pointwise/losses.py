"""The terms of the losses that compare single elements."""

import math

from roundonce._core.formulas import Body, Value, at_least, log, log1p, sigmoid, stated, where
from roundonce._ops.pointwise.activations import softplus
from roundonce._ops.pointwise.elementary import logit


def _huber(x: Value, target: Value, delta: Value) -> Value:
    gap = x - target
    return where(abs(gap) >= delta, delta * (abs(gap) - 0.5 * delta), 0.5 * gap * gap)


def _smooth_l1(x: Value, target: Value, beta: Value) -> Value:
    gap = x - target
    return where(abs(gap) >= beta, abs(gap) - 0.5 * beta, 0.5 * gap * (gap / beta))


# The floors are PyTorch's, and that of the slope is not that of the loss.
_surprise = stated(
    lambda p, target: (target - 1) * at_least(log1p(-p), -100) - target * at_least(log(p), -100),
    lambda change, p, target: change * (p - target) / at_least((1 - p) * p, 1e-12),
    lambda change, p, target: -change * logit(p),
)
_surprise_of_logit = stated(
    lambda x, target, boost: where(
        x > -math.inf, target * boost * softplus(-x) + (1 - target) * softplus(x), math.nan
    ),
    lambda change, x, target, boost: change * ((1 - target) * sigmoid(x) - target * boost * sigmoid(-x)),
    lambda change, x, target, boost: change * where(boost.equals(1), -x, (boost - 1) * softplus(-x) - x),
    lambda change, x, target, boost: change * (target * softplus(-x)),
)


FORMULAS: dict[str, Body] = {
    "mse_loss": lambda x, target: (x - target) * (x - target),
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
    "soft_margin_loss": lambda x, target: softplus(-x * target),
    "binary_cross_entropy": lambda p, target, weight: _surprise(p, target) * weight,
    "binary_cross_entropy_with_logits": lambda x, target, weight, boost: (
        _surprise_of_logit(x, target, boost) * weight
    ),
}
