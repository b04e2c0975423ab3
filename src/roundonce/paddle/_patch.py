"""Which calls `patch` takes, and the way from a call to its lowering and back."""

from typing import Any

import paddle
from paddle import Tensor

from roundonce._arrays.paddle import device
from roundonce._core.shape_dtype import Array
from roundonce._modes.lowering import UncoveredError, parameters
from roundonce.paddle._arguments import as_type, check_writable
from roundonce.paddle._calls import HALVES, Call, has_kernel, lacks_gradient
from roundonce.paddle._table import TABLE, entry_of
from roundonce.paddle._table.operands import widened, write

# Paddle's newer kernels take these keywords too.
_ALIASES = {"input": "x", "other": "y", "mat2": "y", "tensor": "y", "dim": "axis", "values": "value"}


def is_narrow(call: Call) -> bool:
    """Tell whether a call reads 16-bit floats on the CPU, or casts to them there."""
    for each in (tensors := call.tensors()):
        if each.dtype in HALVES:
            return device(each) == "cpu"
    return bool(call.name == "cast" and tensors and _is_half(call.args[-1]) and device(tensors[0]) == "cpu")


def _is_half(dtype: object) -> bool:
    try:
        return as_type(dtype) in HALVES
    except TypeError:
        return False


def _lowered(call: Call) -> Array:
    if (lowering := entry_of(call).lowering) is None:
        like = next(each for each in call.tensors() if each.dtype in HALVES)
        is_stock = has_kernel(call.name, like) and not (call.is_tracked() and lacks_gradient(call.name, like))
        return None if is_stock else widened(call.function, *call.args, **call.keywords)
    names = parameters(lowering)
    keywords = {key if key in names else _ALIASES.get(key, key): each for key, each in call.keywords.items()}
    try:
        return lowering(*[call.function] * ("proceed" in names), *call.args, **keywords)
    except UncoveredError:
        return widened(call.function, *call.args, **keywords)


def _in_place(call: Call) -> Array:
    args = list(call.args)
    check_writable(x := args[call.written])
    if call.is_tracked():
        args[call.written] = x.clone()  # a gradient may need what it held
    result = _lowered(Call(call.kernel, getattr(paddle._C_ops, call.kernel), tuple(args), call.keywords))
    if not isinstance(result, Tensor) or result.dtype != x.dtype:
        return None
    if result.shape != x.shape:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the result has shape {tuple(result.shape)}")
    return write(result, x)


def taken(call: Call) -> Any:
    """Return a call's result, or None, with nothing written, if we cannot take it."""
    if not entry_of(call).is_taken:
        return None
    keywords = {key: value for key, value in call.keywords.items() if key != "name"}
    out = keywords.pop("out", None)
    try:
        result = (_lowered if call.name in TABLE else _in_place)(call._replace(keywords=keywords))
    except TypeError:  # a kind of argument that Paddle may yet take, or else knows how to refuse
        return None
    return result if out is None or result is None else paddle.assign(result, out)


def patched(call: Call) -> Any:
    result = taken(call)
    return call.run() if result is None else result
