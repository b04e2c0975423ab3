"""What overrides are written with. One that raises TypeError leaves the call to Paddle."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

import roundonce as ro
from roundonce._arrays.paddle import is_traced
from roundonce._autograd import paddle as autograd
from roundonce._core.shape_dtype import type_name
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.running import run
from roundonce.paddle._arguments import holds_floats
from roundonce.paddle._calls import HALVES, Call

Override: TypeAlias = Callable[[Call], Any]


def with_call(function: Callable[..., Any]) -> Override:
    """Make an override of a function that takes the call, and then its kernel's parameters."""
    return lambda call: function(call, *call.args, **call.keywords)


def with_arguments(functions: dict[str, Callable[..., Any]]) -> dict[str, Override]:
    """Make overrides of functions that have only their kernels' parameters."""

    def override(function: Callable[..., Any]) -> Override:
        return lambda call: function(*call.args, **call.keywords)

    return {name: override(function) for name, function in functions.items()}


def half_type(*operands: Any) -> str:
    """Return the type of some floats' result, if it has 16 bits. As in Paddle, those with axes decide it."""
    floats = [each for each in operands if isinstance(each, Tensor) and holds_floats(each)]
    deciding = [each for each in floats if each.ndim] or floats
    if len({each.dtype for each in deciding}) != 1 or deciding[0].dtype not in HALVES:
        raise TypeError("the result would not have 16 bits")
    return type_name(deciding[0])


def applied(operation: Operation) -> Any:
    """Run an operation that has no public function, or in a form that its function does not offer."""
    return autograd.call(operation, None) if any(map(is_traced, operation.arrays())) else run(operation)


def reshaped(x: Tensor, shape: Iterable[int]) -> Any:
    return x if (shape := list(shape)) == list(x.shape) else x.reshape(shape)


def write(result: Tensor, x: Tensor) -> Any:
    """Put a result in `x`'s memory, and in its place in the graph."""
    return paddle.assign(result, x) if is_traced(result) else ro.cast(result, x.dtype, out=x)
