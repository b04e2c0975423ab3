"""Checks of the plain Python arguments: counts, shapes and axes."""

import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Ints: TypeAlias = int | Sequence[int]

_LARGEST_COUNT = 2**63 - 1


def is_symbolic(value: object) -> bool:
    """Say whether this is a size that PyTorch's compiler leaves open. Looking at its value would fix it."""
    return type(value).__name__ == "SymInt"


def as_int(value: Any, name: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


def as_count(value: Any, name: str) -> int:
    if getattr(value, "ndim", None) == 0 and "bool" not in str(value.dtype):
        value = value.item()  # which a compiler can follow
    if is_symbolic(value):
        return cast(int, value)
    count = as_int(value, name)
    if not 0 <= count <= _LARGEST_COUNT:
        raise ValueError(f"{name} must be between 0 and 2**63 - 1, not {count}")
    return count


def as_int64(value: object, name: str) -> int:
    integer = as_int(value, name)
    if not -_LARGEST_COUNT - 1 <= integer <= _LARGEST_COUNT:
        raise ValueError(f"{name} must fit 64 bits, which {integer} does not")
    return integer


def is_number(value: object) -> bool:
    """Say whether this is a Python number, or one that PyTorch's compiler leaves open."""
    return isinstance(value, (int, float, np.integer)) or type(value).__name__ in ("SymInt", "SymFloat")


def as_number(value: Any, name: str) -> float:
    if not (is_number(value) or isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    value = int(value) if isinstance(value, np.integer) else value
    if isinstance(value, int) and (value.bit_length() > 1023 or float(value) != value):
        raise ValueError(f"{name} is read as float64, which cannot hold this integer exactly")
    return float(value)


def as_choice(value: object, name: str, choices: Sequence[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def _entries(value: Any) -> Iterable[object]:
    is_sequence = isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) == 1
    return value if is_sequence else (value,)


def as_shape(value: object, name: str) -> Shape:
    return tuple([as_count(entry, f"each entry of {name}") for entry in _entries(value)])


def as_axis(value: object, ndim: int) -> int:
    axis = as_int(value, "axis")
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for an array with {ndim} dimensions")
    return axis % ndim


def as_axes(value: object, ndim: int) -> Shape:
    """Return the axes named, sorted and non-negative. None names them all."""
    if value is None:
        return tuple(range(ndim))
    axes = sorted([as_axis(entry, ndim) for entry in _entries(value)])
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {value} names an axis twice")
    return tuple(axes)
