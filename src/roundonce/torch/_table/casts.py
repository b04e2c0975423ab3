"""Changes of type that PyTorch leaves to the processor or the release, wherever it makes them.

Every explicit cast ends in `copy_`. A kernel casts by itself too: an operand or a number to the type that it
computes in, and its result to the type of `out`. Those get values that no cast can round in two ways.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import schema
from roundonce._core.dtypes import FLOAT8_E4M3FN, FLOAT32
from roundonce._ops.base.running import run
from roundonce._ops.cast import Cast, SaturatingCast
from roundonce.torch import _operators
from roundonce.torch._dispatcher import REPRODUCIBLE, Override, Proceed, has_memory, seen_by
from roundonce.torch._refusing import refuse
from roundonce.torch._table.operands import INTEGERS

_E4M3 = torch.float8_e4m3fn
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # which our cast does not take
_SHORT = frozenset([torch.bfloat16, torch.float16, _E4M3, torch.float8_e5m2])
_LONG = (torch.int64, torch.uint64)
_DOUBLES = (torch.float64, torch.complex128)


@functools.cache
def is_open(source: torch.dtype, target: torch.dtype) -> bool:
    """Tell whether PyTorch's cast may round twice, or overflow in more than one way."""
    if source is target or torch.bool in (source, target):
        return False
    if target in INTEGERS:
        return source not in INTEGERS
    if source in INTEGERS and target is torch.bfloat16:  # the other short types end before float32 rounds
        return source.itemsize >= 4
    return target is _E4M3 or (source in _DOUBLES and target.to_real().itemsize < 4)


def _to_unsigned(x: Tensor, dtype: torch.dtype) -> Tensor:
    x, end = x.double().nan_to_num(0).clamp_min(0), 2.0 ** (8 * dtype.itemsize)
    wrapped = converted(torch.where(x < 2.0**63, x, x - 2.0**64), torch.int64)
    return wrapped.masked_fill(x >= end, -1).to(dtype)


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round once. Floats saturate to integers and to float8_e4m3fn, and as an integer NaN is 0."""
    if not (is_open(x.dtype, dtype) and has_memory(x) and x.data_ptr()):
        return x.to(dtype)
    if dtype.is_complex:
        parts = torch.view_as_real(x.to(torch.complex128).resolve_conj())
        return torch.view_as_complex(converted(parts, dtype.to_real()))
    if x.is_complex():
        return converted(x.real, dtype)
    if dtype in _UNSIGNED:
        return _to_unsigned(x, dtype)
    if x.dtype is torch.uint64:  # past 2**53, rounding to odd at 2**11 leaves a float64
        bits = x.view(torch.int64)
        x = torch.where(bits >> 53 == 0, bits, (bits | (bits & 2047) + 2047) & -2048).view(torch.uint64)
    if x.dtype in _UNSIGNED or (x.is_floating_point() and x.element_size() == 1):
        x = x.double()
    if dtype not in _SHORT and dtype not in INTEGERS:
        refuse("aten::copy_", [x], f"PyTorch rounds it twice on the way to {dtype}: cast it to float32 first")
        return x.to(dtype)
    result: Tensor = run((SaturatingCast if dtype is _E4M3 else Cast)(x, str(dtype).removeprefix("torch.")))
    return result


def settled(number: Any, dtype: torch.dtype) -> Any:
    """Take a Python number as far towards a type as processors and releases could differ."""
    if dtype is _E4M3 and type(number) in (int, float) and abs(number) > FLOAT8_E4M3FN.largest:
        return FLOAT8_E4M3FN.largest if number > 0 else -FLOAT8_E4M3FN.largest
    if dtype is torch.float16 and type(number) is float and abs(number) <= FLOAT32.largest:
        return struct.unpack("f", struct.pack("f", number))[0]  # Arm would not stop at float32
    return number


def _as_filling(number: Any, dtype: torch.dtype) -> Any:
    """PyTorch refuses a float that an integer type cannot hold, but overlooks the first one past the end."""
    if type(number) is float and dtype in _LONG and number == torch.iinfo(dtype).max + 1:
        return torch.iinfo(dtype).max
    return settled(number, dtype)


def copying(proceed: Callable[..., Tensor], /, x: Tensor, source: Any, *args: Any, **keywords: Any) -> Tensor:
    if not isinstance(source, Tensor):  # a number that PyTorch has wrapped
        if type(source) is not float or x.dtype not in INTEGERS:
            return proceed(x, settled(source, x.dtype), *args, **keywords)
        source = torch.tensor(source, dtype=torch.float64, device="cpu")
    if is_open(source.dtype, x.dtype) and not x.is_meta:
        if x.is_sparse and source.is_sparse:  # which copies the values
            copy: Tensor = seen_by(REPRODUCIBLE, torch.ops.aten.copy_sparse_to_sparse_, x, source)
            return copy
        if has_memory(source) and not x.is_quantized:
            source = converted(source, x.dtype)
    return proceed(x, source, *args, **keywords)


def making_scalar(proceed: Callable[..., Tensor], /, number: Any, **keywords: Any) -> Tensor:
    return proceed(_as_filling(number, keywords.get("dtype") or torch.get_default_dtype()), **keywords)


def joining(proceed: Callable[..., Tensor], /, parts: list[Tensor], *args: Any, **keywords: Any) -> Tensor:
    types = {each.dtype for each in parts}
    if len(types) > 1 or (types and "out" in keywords):
        common = functools.reduce(torch.promote_types, types)
        target = keywords["out"].dtype if "out" in keywords else common
        if torch.can_cast(common, target):
            parts = [converted(each, target) if is_open(each.dtype, target) else each for each in parts]
    return proceed(parts, *args, **keywords)


def with_whole_terms(override: Override) -> Override:
    """A sum of floats that is asked for in an integer type casts each term."""

    def summing(proceed: Callable[..., Tensor], /, x: Tensor, *args: Any, **keywords: Any) -> Any:
        dtype = keywords.get("dtype") or keywords.get("out", x).dtype
        if dtype in INTEGERS and is_open(x.dtype, dtype):
            x = converted(x, dtype)
        return override(proceed, x, *args, **keywords)

    return summing


def _common_type(tensors: Sequence[Tensor]) -> torch.dtype:
    """Return the floats' promoted type, or bool if there are none. Those with axes decide."""
    floats = [each for each in tensors if each.dtype not in INTEGERS]
    types = {each.dtype for each in floats if each.ndim} or {each.dtype for each in floats}
    return functools.reduce(torch.promote_types, types or [torch.bool])


def _settled_operand(x: Any, dtype: torch.dtype, takes_indices: bool) -> Any:
    """A tensor keeps its type, so that PyTorch promotes and complains as it would have."""
    if not isinstance(x, Tensor):
        return settled(x, dtype)
    if not is_open(x.dtype, dtype) or x.is_complex():
        return x
    return x if takes_indices and x.dtype in INTEGERS else converted(converted(x, dtype), x.dtype)


def _argument_names(name: str) -> set[str]:
    return {each.name for each in schema(_operators.operator(name)).arguments}


def with_settled_operands(name: str, override: Override) -> Override:
    """For a kernel that fills, selects or compares, and so narrows all its operands to one type."""
    names = _argument_names(name)
    takes_indices, fills = bool(names & {"index", "indices", "sorter"}), "value" in names

    def settling(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if fills and tensors[0].dtype in _LONG:
            args = (*args[:-1], _as_filling(args[-1], tensors[0].dtype))
        elif any(each.dtype in _SHORT for each in tensors) and (dtype := _common_type(tensors)) in _SHORT:
            args = tuple([_settled_operand(each, dtype, takes_indices) for each in args])
        return override(proceed, *args, **keywords)

    return settling


def with_result_rounded_once(name: str, override: Override) -> Override:
    """A result that is written to a shorter type is computed in its own, and then cast."""
    written = _operators.written(name)
    # With a `dtype`, the type that is written is the one to compute in.
    if len(written) != 1 or _argument_names(name) & {"dtype", "generator"}:
        return override
    ((place, key),) = written

    def rounding(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        out = args[place] if place < len(args) else keywords.get(key)
        if not isinstance(out, Tensor) or out.dtype not in _SHORT:
            return override(proceed, *args, **keywords)
        if {getattr(each, "dtype", out.dtype) for each in args} == {out.dtype}:  # the usual call
            return override(proceed, *args, **keywords)
        dtype = _common_type([each for each in args if isinstance(each, Tensor)])
        if not is_open(dtype, out.dtype) or not has_memory(out):
            return override(proceed, *args, **keywords)

        def into(spare: Tensor, call: Callable[..., Any]) -> Tensor:
            if place < len(args):
                call(*args[:place], spare, *args[place + 1 :], **keywords)
            else:
                call(*args, **keywords | {key: spare})
            return spare

        into(out.clone(), proceed)  # which raises if this operator takes no other type
        result = converted(into(out.to(dtype), functools.partial(override, proceed)), out.dtype)
        return (out if result.shape == out.shape else out.resize_(result.shape)).copy_(result)

    return rounding
