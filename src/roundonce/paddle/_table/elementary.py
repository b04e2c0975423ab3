"""Paddle's activations, functions and losses that have a formula of ours."""

from paddle import Tensor

from roundonce._core.shape_dtype import Array
from roundonce._modes.lowering import Lowering, require
from roundonce._ops.pointwise import pointwise
from roundonce.paddle._table.entries import kernels
from roundonce.paddle._table.operands import applied, half_type


def _of(x: Tensor, formula: str, *numbers: float) -> Array:
    return applied(pointwise(formula, [x], half_type(x), numbers))


def _plain(formula: str) -> Lowering:
    return lambda x, name=None: _of(x, formula)


def _hardsigmoid(x: Tensor, slope: float, offset: float) -> Array:
    require(slope in (0.1666667, 1 / 6) and offset == 0.5, "it has another slope")  # the first is the default
    return _of(x, "hardsigmoid")


def _huber_loss(x: Tensor, label: Tensor, delta: float) -> Array:
    require(x.shape == label.shape and delta > 0, "it broadcasts, or its quadratic part has no width")
    return applied(pointwise("huber_loss", [x, label], half_type(x, label), [delta]))


TABLE = kernels(
    {
        **{name: _plain(name) for name in ("log2", "log10", "tan", "sinh", "cosh", "erfinv", "hardswish")},
        "logsigmoid": _plain("log_sigmoid"),
        "logit": lambda x, eps: _of(x, "clamped_logit", eps) if eps > 0 else _of(x, "logit"),
        "leaky_relu": lambda x, slope: _of(x, "leaky_relu", slope),
        "elu": lambda x, alpha: _of(x, "elu", alpha, 1, 1),
        "celu": lambda x, alpha: _of(x, "elu", alpha, 1, 1 / alpha),
        "selu": lambda x, scale, alpha: _of(x, "elu", alpha, scale, 1),
        "softplus": lambda x, beta=1, threshold=20, name=None: _of(x, "softplus", beta, threshold),
        "mish": lambda x, threshold: _of(x, "mish"),  # past Paddle's 20, tanh has rounded to 1
        "hardsigmoid": _hardsigmoid,
        "huber_loss": _huber_loss,
    }
)
