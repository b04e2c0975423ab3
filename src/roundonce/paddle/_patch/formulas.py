"""Paddle's activations, functions and losses that have a formula of ours."""

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from roundonce._ops.pointwise import pointwise
from roundonce.paddle._calls import Call
from roundonce.paddle._patch.overrides import applied, half_type, with_arguments, with_call
from roundonce.paddle._patch.widened import widened


def _of(x: Tensor, formula: str, *numbers: float) -> Any:
    return applied(pointwise(formula, [x], half_type(x), numbers))


def _plain(formula: str) -> Callable[..., Any]:
    return lambda x, name=None: _of(x, formula)


def _hardsigmoid(call: Call, x: Tensor, slope: float, offset: float) -> Any:
    is_usual = slope in (0.1666667, 1 / 6) and offset == 0.5  # the first is Paddle's default
    return _of(x, "hardsigmoid") if is_usual else widened(call)


def _huber_loss(call: Call, x: Tensor, label: Tensor, delta: float) -> Any:
    if x.shape != label.shape or delta <= 0:
        return widened(call)
    return applied(pointwise("huber_loss", [x, label], half_type(x, label), [delta]))


OVERRIDES = {
    **with_arguments(
        {
            **{
                name: _plain(name) for name in ("log2", "log10", "tan", "sinh", "cosh", "erfinv", "hardswish")
            },
            "logsigmoid": _plain("log_sigmoid"),
            "logit": lambda x, eps: _of(x, "clamped_logit", eps) if eps > 0 else _of(x, "logit"),
            "leaky_relu": lambda x, slope: _of(x, "leaky_relu", slope),
            "elu": lambda x, alpha: _of(x, "elu", alpha, 1, 1),
            "celu": lambda x, alpha: _of(x, "elu", alpha, 1, 1 / alpha),
            "selu": lambda x, scale, alpha: _of(x, "elu", alpha, scale, 1),
            "softplus": lambda x, beta=1, threshold=20, name=None: _of(x, "softplus", beta, threshold),
            "mish": lambda x, threshold: _of(x, "mish"),  # past Paddle's 20, tanh has rounded to 1
        }
    ),
    "hardsigmoid": with_call(_hardsigmoid),
    "huber_loss": with_call(_huber_loss),
}
