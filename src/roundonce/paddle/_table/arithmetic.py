"""Arithmetic and the exact functions, with the gradients that PyTorch's calls have."""

import functools
import math
from numbers import Real
from typing import TypeAlias

import numpy as np
import paddle
from paddle import Tensor

import roundonce as ro
from roundonce._arrays.paddle import from_numpy
from roundonce._core.formulas import FUNCTIONS
from roundonce._core.shape_dtype import Array
from roundonce._modes.lowering import Lowering
from roundonce._ops.stepwise import Stepwise
from roundonce.paddle._arguments import holds_floats
from roundonce.paddle._calls import HALVES
from roundonce.paddle._table.entries import kernels
from roundonce.paddle._table.operands import applied, half_type

Operand: TypeAlias = Tensor | float

_READ_AS_THEY_ARE = (*HALVES, paddle.float32)


@functools.lru_cache(maxsize=256)
def _number(value: float, sign: float, place: int) -> Array:
    """The plan cache lets a tensor vary. It must tell operands apart, so each place has its own."""
    with np.errstate(over="ignore"):
        return from_numpy(np.array(value, np.float32), "cpu")


def _operand(value: object, place: int) -> Array:
    if isinstance(value, Real):
        return _number(float(value), math.copysign(1, value), place)
    if not isinstance(value, Tensor) or (value.ndim and not holds_floats(value)):
        raise TypeError("an operand must be floats, or one number")
    return value if value.dtype in _READ_AS_THEY_ARE else ro.cast(value, "float32")


def computed(formula: str, *operands: Operand, dtype: str | None = None, number: float = 0.0) -> Array:
    arrays = tuple([_operand(each, place) for place, each in enumerate(operands)])
    return applied(Stepwise(arrays, formula, number, dtype or half_type(*operands)))


def _scale(x: Tensor, scale: Operand = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Array:
    factor: Array = scale.item() if isinstance(scale, Tensor) else scale
    if not bias:
        return computed("mul", x, factor)
    if bias_after_scale:
        return computed("add", bias, x, factor)
    return computed("mul", computed("add", x, bias, 1, dtype="float32"), factor, dtype=half_type(x))


def _pow(x: Array, y: Array) -> Array:
    if isinstance(y, Real):
        return computed("power", x, number=float(y))
    if isinstance(x, Real):
        return computed("exponential", y, number=float(x))
    is_alike = isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype == y.dtype
    return computed("pow", x, y) if is_alike else ro.pow(x, y, dtype=half_type(x, y))


def _function(formula: str) -> Lowering:
    return lambda x, name=None: computed(formula, x)


TABLE = kernels(
    {
        **{name: _function(name) for name in FUNCTIONS if name != "pow"},
        "pow elementwise_pow": _pow,
        "add": lambda x, y: computed("add", x, y, 1),
        "subtract": lambda x, y: computed("add", x, y, -1),
        "multiply": lambda x, y, name=None: computed("mul", x, y),
        "divide": lambda x, y: computed("div", x, y),
        "square": lambda x: _pow(x, 2),
        "reciprocal": lambda x: computed("reciprocal", 1, x),
        "scale": _scale,
        "relu": lambda x: computed("rectify", x.detach(), x),
    }
)
