"""Paddle's ways of writing arguments."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.base.framework import convert_np_dtype_to_dtype_
from paddle.utils.decorator_utils import ParamAliasDecorator

from roundonce._arrays.paddle import is_traced
from roundonce._core.dtypes import FLOAT_TYPES

Axes: TypeAlias = paddle.Tensor | Sequence[int | paddle.Tensor] | int | None

_FLOATS = [getattr(paddle, dtype.name, None) for dtype in FLOAT_TYPES]


def aliases(**others: str) -> ParamAliasDecorator:
    """Let each named parameter also be passed by the other name that Paddle has for it."""
    return ParamAliasDecorator({name: [other] for name, other in others.items()})


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, paddle.Tensor):
        raise TypeError(f"{name} must be a Paddle tensor in dynamic mode, not {type(value).__name__}")


def check_writable(x: paddle.Tensor) -> None:
    if x.is_leaf and is_traced(x):
        raise ValueError(
            "x is a leaf that tracks gradients, so it can only be written under paddle.no_grad()"
        )


def holds_floats(tensor: paddle.Tensor) -> bool:
    """Paddle's `is_floating_point` leaves float8 out."""
    return tensor.dtype in _FLOATS


def as_type(dtype: Any) -> Any:
    """Read a type as Paddle does, for which "uint16" is bfloat16."""
    try:
        if isinstance(dtype, paddle.base.core.VarDesc.VarType):
            return paddle.pir.core.vartype_to_datatype[dtype]
        return dtype if isinstance(dtype, paddle.dtype) else convert_np_dtype_to_dtype_(dtype)
    except (KeyError, TypeError, ValueError):
        raise TypeError(f"dtype must be one of Paddle's types, not {dtype!r}") from None


def as_ints(value: Any) -> Any:
    """Take the tensors out of axes or repeats, which may be one tensor or have them as entries."""
    if isinstance(value, list | tuple):
        return tuple([each.item() if isinstance(each, paddle.Tensor) else each for each in value])
    return as_ints(value.tolist()) if isinstance(value, paddle.Tensor | np.ndarray | np.generic) else value


def reduced_axes(x: paddle.Tensor, axis: Axes) -> Any:
    """Return a reduction's axes in our terms. In Paddle none means all, and a 0-d tensor has an axis 0."""
    axes = as_ints(axis)
    return None if axes == () or (x.ndim == 0 and axes in (0, -1, (0,), (-1,))) else axes
