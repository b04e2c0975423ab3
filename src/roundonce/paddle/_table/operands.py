"""What lowerings are written with."""

from collections.abc import Callable, Iterable

import paddle
from paddle import Tensor

import roundonce as ro
from roundonce._arrays.paddle import is_traced
from roundonce._autograd import paddle as autograd
from roundonce._core.shape_dtype import Array, type_name
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.running import run
from roundonce.paddle._arguments import holds_floats
from roundonce.paddle._calls import HALVES, Call, mapped

Kernel = Callable[..., Array]


def half_type(*operands: object) -> str:
    """Return the type of some floats' result, if it has 16 bits. As in Paddle, those with axes decide it."""
    floats = [each for each in operands if isinstance(each, Tensor) and holds_floats(each)]
    deciding = [each for each in floats if each.ndim] or floats
    if len({each.dtype for each in deciding}) != 1 or deciding[0].dtype not in HALVES:
        raise TypeError("the result would not have 16 bits")
    return type_name(deciding[0])


def applied(operation: Operation) -> Array:
    """Run an operation that has no public function, or in a form that its function does not offer."""
    return autograd.call(operation, None) if any(map(is_traced, operation.arrays())) else run(operation)


def widened(kernel: Kernel, /, *args: object, to: str | None = None, **keywords: object) -> Array:
    """Run a kernel in float32, and round its results. `to` is their type, if not the operands'."""
    call = Call("", kernel, args, keywords)
    dtype = to or half_type(*call.tensors())
    wide = call.with_tensors(lambda each: ro.cast(each, "float32") if each.dtype in HALVES else each)

    def narrowed(result: object) -> object:
        is_wide = isinstance(result, Tensor) and result.dtype == paddle.float32
        return ro.cast(result, dtype) if is_wide else result

    return mapped(narrowed, wide.run())


def reshaped(x: Tensor, shape: Iterable[int]) -> Array:
    return x if (shape := list(shape)) == list(x.shape) else x.reshape(shape)


def write(result: Tensor, x: Tensor) -> Array:
    """Put a result in `x`'s memory, and in its place in the graph."""
    return paddle.assign(result, x) if is_traced(result) else ro.cast(result, x.dtype, out=x)
