"""Which calls `patch` takes, and what is common to their overrides."""

from typing import Any

import paddle
from paddle import Tensor

from roundonce._arrays.paddle import device
from roundonce.paddle._arguments import as_type, check_writable
from roundonce.paddle._calls import HALVES, Call
from roundonce.paddle._patch import (
    arithmetic,
    formulas,
    indexing,
    layers,
    optimisers,
    products,
    reductions,
    widened,
)
from roundonce.paddle._patch.overrides import Override, write

_OVERRIDES: dict[str, Override] = {}
for _family in (widened, arithmetic, formulas, reductions, indexing, products, layers, optimisers):
    _OVERRIDES |= _family.OVERRIDES

# Paddle's newer kernels take these keywords too.
_ALIASES = {"input": "x", "other": "y", "mat2": "y", "tensor": "y", "dim": "axis", "values": "value"}


def is_narrow(call: Call) -> bool:
    """Tell whether a call reads 16-bit floats on the CPU, or casts to them there."""
    for each in (tensors := call.tensors()):
        if each.dtype in HALVES:
            return device(each) == "cpu"
    return bool(call.name == "cast" and tensors and _is_half(call.args[-1]) and device(tensors[0]) == "cpu")


def _is_half(dtype: Any) -> bool:
    try:
        return as_type(dtype) in HALVES
    except TypeError:
        return False


def has_override(call: Call) -> bool:
    return call.name in _OVERRIDES or call.kernel in _OVERRIDES


def _in_place(call: Call) -> Any:
    args = list(call.args)
    check_writable(x := args[call.written])
    if call.is_tracked():
        args[call.written] = x.clone()  # a gradient may need what it held
    function = getattr(paddle._C_ops, call.kernel)
    result = _OVERRIDES[call.kernel](Call(call.kernel, function, tuple(args), call.keywords))
    if not isinstance(result, Tensor) or result.dtype != x.dtype:
        raise TypeError("the result cannot be written over x")
    if result.shape != x.shape:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the result has shape {tuple(result.shape)}")
    return write(result, x)


def taken(call: Call) -> Any:
    """Return a call's result, or NotImplemented, with nothing written, if we cannot take it."""
    if not has_override(call):
        return NotImplemented
    keywords = {key: value for key, value in call.keywords.items() if key != "name"}
    out = keywords.pop("out", None)
    if call.kernel not in layers.KEEP_THEIR_KEYWORDS:
        keywords = {_ALIASES.get(key, key): value for key, value in keywords.items()}
    try:
        result = _OVERRIDES.get(call.name, _in_place)(call._replace(keywords=keywords))
    except TypeError:  # a kind of argument that Paddle may yet take, or else knows how to refuse
        return NotImplemented
    return result if out is None else paddle.assign(result, out)


def patched(call: Call) -> Any:
    result = taken(call)
    return call.run() if result is NotImplemented else result
