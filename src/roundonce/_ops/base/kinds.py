"""The kinds of field that an operation has, and the annotation that declares each."""

import enum
from typing import Annotated, Any, TypeAlias

from roundonce._core.arguments import Shape
from roundonce._core.shape_dtype import Array


class Kind(enum.Enum):
    """What a field holds, which decides how it is checked and how a framework carries it."""

    DATA = enum.auto()
    FLOATS = enum.auto()  # data too, but floats, and never Python's
    WEIGHTS = enum.auto()  # floats, or None
    BIAS = enum.auto()  # floats, bools or None
    ARRAYS = enum.auto()  # a tuple of floats, each with a name of its own
    OPERANDS = enum.auto()  # likewise, but they may be bools
    MASK = enum.auto()
    INDEX = enum.auto()
    OFFSETS = enum.auto()  # integers, or None
    INDICES = enum.auto()  # a tuple of integer arrays and masks, with None for a whole axis
    AXIS = enum.auto()
    AXES = enum.auto()
    COUNT = enum.auto()
    EXTENTS = enum.auto()
    INTEGER = enum.auto()
    NUMBER = enum.auto()
    NUMBERS = enum.auto()
    SCALE = enum.auto()  # a number, or None
    FLAG = enum.auto()
    PADDING = enum.auto()
    TYPE = enum.auto()
    TEXT = enum.auto()
    NAMES = enum.auto()


LIST_KINDS = (Kind.ARRAYS, Kind.OPERANDS)
DATA_KINDS = (Kind.DATA, Kind.FLOATS, Kind.WEIGHTS, Kind.BIAS, *LIST_KINDS)
INDEX_KINDS = (Kind.INDEX, Kind.INDICES, Kind.OFFSETS, Kind.MASK)
ARRAY_KINDS = (*DATA_KINDS, *INDEX_KINDS)
OPTIONAL_KINDS = (Kind.WEIGHTS, Kind.BIAS, Kind.OFFSETS)

Data: TypeAlias = Annotated[Array, Kind.DATA]
Floats: TypeAlias = Annotated[Array, Kind.FLOATS]
Weights: TypeAlias = Annotated[Array, Kind.WEIGHTS]
Bias: TypeAlias = Annotated[Array, Kind.BIAS]
Arrays: TypeAlias = Annotated[tuple[Array, ...], Kind.ARRAYS]
Operands: TypeAlias = Annotated[tuple[Array, ...], Kind.OPERANDS]
Mask: TypeAlias = Annotated[Array, Kind.MASK]
Offsets: TypeAlias = Annotated[Array, Kind.OFFSETS]
Ids: TypeAlias = Annotated[Array, Kind.INDEX]
Indices: TypeAlias = Annotated[tuple[Array, ...], Kind.INDICES]
Axis: TypeAlias = Annotated[int, Kind.AXIS]
Axes: TypeAlias = Annotated[Shape, Kind.AXES]
Count: TypeAlias = Annotated[int, Kind.COUNT]
Extents: TypeAlias = Annotated[Shape, Kind.EXTENTS]
Integer: TypeAlias = Annotated[int, Kind.INTEGER]
Number: TypeAlias = Annotated[float, Kind.NUMBER]
Numbers: TypeAlias = Annotated[tuple[float, ...], Kind.NUMBERS]
Scale: TypeAlias = Annotated[float | None, Kind.SCALE]
Flag: TypeAlias = Annotated[bool, Kind.FLAG]
Padding: TypeAlias = Annotated[int | None, Kind.PADDING]
# Any framework's spelling, or None, until it is resolved to a name.
Type: TypeAlias = Annotated[Any, Kind.TYPE]
Text: TypeAlias = Annotated[str, Kind.TEXT]
Names: TypeAlias = Annotated[tuple[str, ...], Kind.NAMES]
