"""All that checks and rules need to know of an array, of any framework: its shape and its type."""

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import BY_NAME

Array: TypeAlias = Any


@dataclass(frozen=True)
class ShapeDtype:
    shape: Shape
    dtype: str


@functools.lru_cache(maxsize=256, typed=True)  # NumPy takes microseconds to spell a type
def _spelling(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


def type_name(array: Array) -> str:
    return _spelling(array.dtype)


def shape_dtype(array: Array) -> ShapeDtype:
    return ShapeDtype(tuple(array.shape), type_name(array))


def is_float(dtype: str) -> bool:
    return dtype in BY_NAME and BY_NAME[dtype].is_float
