"""Python numbers and lists as arrays, with no value changed on the way."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundonce._core.dtypes import BY_NAME, FLOAT64

_EXACT_INTEGERS = 2**FLOAT64.precision
_NESTING = (list, tuple, range)
_MOST_AXES = 64


def is_literal(value: object) -> bool:
    return isinstance(value, (int, float, np.generic, *_NESTING))


def _leaf_types(literal: Any, depth: int = 0) -> set[type]:
    if not isinstance(literal, _NESTING) or depth == _MOST_AXES:
        return {type(literal)}
    kinds = set(map(type, literal))
    if any(issubclass(kind, _NESTING) for kind in kinds):
        return set().union(*(_leaf_types(each, depth + 1) for each in literal))
    return kinds


def _array(literal: Any, name: str) -> NDArray[Any]:
    # NumPy would merge arrays, and its own narrow floats, by conversions that can change a value.
    kinds = _leaf_types(literal)
    for kind in kinds:
        is_plain = issubclass(kind, int | float | np.integer | np.bool_)
        if not (is_plain or (issubclass(kind, np.generic) and len(kinds) == 1)):
            raise TypeError(f"{name} must be an array or Python numbers, but holds a {kind.__name__}")
    try:
        return np.array(literal)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its nested lists differ in length or depth") from error


def _integers_in(literal: Any) -> list[int]:
    return [int(item) for item in np.array(literal, object).flat if isinstance(item, numbers.Integral)]


def _check_not_rounded(literal: Any, floats: NDArray[np.float64], name: str) -> None:
    if (np.abs(floats) >= _EXACT_INTEGERS).any() and any(float(n) != n for n in _integers_in(literal)):
        raise ValueError(f"{name} is read as float64, which cannot hold one of its integers exactly")


def index_array(literal: Any, name: str) -> NDArray[Any]:
    array = _array(literal, name)
    if array.dtype.kind in "iub":
        return array
    integers = _integers_in(literal)
    if len(integers) < array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    # NumPy gives no integer type to an empty list, or to integers too wide for one.
    for value in integers:
        if not -(2**63) <= value < 2**63:
            raise IndexError(f"{name}: index {value} is outside the range of any array, [-2**63, 2**63)")
    return np.array(integers, np.int64).reshape(array.shape)


def value_array(literal: Any, name: str) -> NDArray[Any]:
    array = _array(literal, name)
    if array.dtype == np.float64:
        if array.size == 0:
            return array.astype(bool)  # an empty list has no type, and bool goes into any other
        _check_not_rounded(literal, array, name)
    elif array.dtype == object or (array.dtype.kind == "u" and array.itemsize > 1):
        integers = _integers_in(literal)
        if len(integers) < array.size or any(not -(2**63) <= value < 2**63 for value in integers):
            raise TypeError(f"{name} must hold floats, bools or integers that fit int64")
        return array.astype(np.int64)
    elif array.dtype.name not in BY_NAME:
        raise TypeError(f"{name} must hold real numbers of a supported type, not {array.dtype}")
    return array


def float_array(literal: Any, name: str) -> NDArray[Any]:
    array = value_array(literal, name)
    if array.dtype.kind in "iub":
        array = array.astype(np.float64)
        _check_not_rounded(literal, array, name)
    return array
