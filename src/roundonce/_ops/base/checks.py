"""Checks that hold for every operator, and the rules for results' types that several share."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from roundonce._arrays import Frontend, frontend_of
from roundonce._core.arguments import Shape
from roundonce._core.dtypes import BY_NAME, DATA_TYPES, FLOAT32, FLOAT64, INT64, unsupported_type
from roundonce._core.shape_dtype import Array, is_float, type_name
from roundonce._ops.base.kinds import INDEX_KINDS, Kind

MOST_ELEMENTS = 2**46


class Widest(NamedTuple):
    """A framework's widest types, which results take when they have none of their own."""

    integer: str = INT64.name
    real: str = FLOAT64.name


def float_type_or(default: str, array: Array) -> str:
    return type_name(array) if is_float(type_name(array)) else default


def check_size(shape: Shape, what: str, error: type[Exception] = MemoryError) -> None:
    # Zeros are left out because an empty array's strides must fit 64 bits too.
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise error(f"{what} has shape {shape}, which is past the limit of 2**46 elements")


def check_kin(array: Array, name: str, frontend: Frontend, device: str, first_name: str) -> None:
    """Check that an array is of the same framework, and on the same device, as a call's first."""
    own = frontend_of(array)
    if own is not frontend:
        found = type(array).__name__ if own is None else f"a {own.NAME} one"
        raise TypeError(f"{name} must be a {frontend.NAME} array like {first_name}, not {found}")
    if (own_device := frontend.device(array)) != device:
        raise TypeError(f"{name} is on {own_device}, but {first_name} is on {device}")


def check_array(array: Any, name: str, kind: Kind) -> None:
    """Check the type and the size of a view or a `ShapeDtype`."""
    dtype = BY_NAME.get(type_name(array))
    if dtype is None:
        raise unsupported_type(name, array.dtype)
    if kind in INDEX_KINDS:
        if kind is Kind.MASK and dtype.kind != "bool":
            raise TypeError(f"{name} must hold bools, not {dtype}")
        if dtype.is_float or (dtype.kind == "bool" and kind in (Kind.INDEX, Kind.OFFSETS)):
            raise TypeError(f"{name} must hold integers, not {dtype}")
        check_size(array.shape, name)
        return
    if dtype.name == "uint16":
        how = getattr(frontend_of(getattr(array, "owner", None)), "BFLOAT16_VIEW", "view(bfloat16)")
        raise TypeError(
            f"{name} has type uint16, which is not a data type; if it holds bfloat16 bits, pass {name}.{how}"
        )
    takes_bools = kind in (Kind.BIAS, Kind.OPERANDS)
    if not (dtype.is_float or kind is Kind.DATA or (takes_bools and dtype.kind == "bool")):
        raise TypeError(f"{name} must hold {'bools or ' * takes_bools}floats, not {dtype}")
    if dtype not in DATA_TYPES:
        raise unsupported_type(name, dtype)
    check_size(array.shape, name, ValueError)


def check_summable(terms: Array, name: str, result: str) -> None:
    if is_float(type_name(terms)) and not is_float(result):
        raise TypeError(
            f"{name} is {type_name(terms)}, and a sum of floats needs a float result type, not {result}"
        )


def check_float_result(what: str, result: str) -> None:
    if not is_float(result):
        raise TypeError(f"{what} needs a float result, but dtype or out asks for {result}")


def check_narrow(dtype: str, name: str) -> None:
    if is_float(dtype) and not FLOAT32.holds(BY_NAME[dtype]):
        raise TypeError(f"{name} is {dtype}, but this operator takes floats up to float32")


def wider_type(arrays: Mapping[str, Array]) -> str:
    """Return the widest of some floats' types. The checks refuse all but floats."""
    types = {name: type_name(array) for name, array in arrays.items()}
    if not all(map(is_float, types.values())):
        return next(iter(types.values()))
    first = max(types, key=lambda name: BY_NAME[types[name]].size)
    for name, dtype in types.items():
        if dtype != types[first] and BY_NAME[dtype].size == BY_NAME[types[first]].size:
            raise TypeError(
                f"{first} is {types[first]} and {name} is {dtype}, and neither is wider; give dtype or out"
            )
    return types[first]


def check_broadcasts(array: Array, name: str, shape: Shape, whose: str) -> None:
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if len(array.shape) > len(shape) or any(extent not in (1, wanted) for extent, wanted in pairs):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {whose}, {shape}")


def broadcast_shape(shapes: list[Shape], what: str) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent != 1 and extent != result[axis]:
                raise ValueError(f"{what} of shapes {', '.join(map(str, shapes))} do not broadcast together")
    return tuple(result)
