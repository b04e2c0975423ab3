"""From what a user passed to an operation's final fields: one framework's arrays, and a type's name."""

from typing import Any

import numpy as np

from roundonce._arrays import Frontend, frontend_of
from roundonce._arrays import numpy as numpy_frontend
from roundonce._core.dtypes import as_dtype
from roundonce._core.shape_dtype import Array, type_name
from roundonce._ops.base import literals
from roundonce._ops.base.checks import Widest, check_array, check_kin
from roundonce._ops.base.kinds import INDEX_KINDS, Kind
from roundonce._ops.base.operation import Operation

_LITERALS = {
    Kind.DATA: literals.value_array,
    Kind.WEIGHTS: literals.float_array,
    Kind.BIAS: literals.value_array,
    Kind.MASK: literals.value_array,
    Kind.INDEX: literals.index_array,
    Kind.INDICES: literals.index_array,
    Kind.OFFSETS: literals.index_array,
}
_SIXTY_FOUR_BITS = Widest()


def frontend_for(data: object, name: str) -> Frontend:
    frontend = frontend_of(data)
    if frontend is None:
        found = type(data).__name__
        raise TypeError(f"{name} must be a NumPy array, or PyTorch's, Paddle's or JAX's, not {found}")
    return frontend


class Constant(np.ndarray[Any, Any]):
    """Python's numbers, or NumPy's indices, which go to whichever device does the work."""

    is_literal = False  # if so, its values are part of the call's pattern

    def placed(self, frontend: Frontend, device: str) -> Array:
        return frontend.from_numpy(np.require(np.asarray(self), requirements=["A", "C", "W"]), device)


def resolve(operation: Operation, out: Array | None, widest: Widest = _SIXTY_FOUR_BITS) -> Operation:
    """Leave only constants and arrays like the data, and name the result's type."""
    data, first = operation.data_array(), next(iter(operation.kinds))
    frontend = frontend_for(data, first)
    device = frontend.device(data)

    def own(value: Array, name: str, kind: Kind) -> Array:
        if name == first:
            return value
        if kind in _LITERALS and literals.is_literal(value):
            array = _LITERALS[kind](value, name)
            if operation.is_narrow and array.dtype == np.float64:
                with np.errstate(over="ignore"):
                    array = array.astype(np.float32)
            constant = array.view(Constant)
            constant.is_literal = True
            return constant
        if kind in INDEX_KINDS and isinstance(value, np.ndarray) and frontend.NAME != numpy_frontend.NAME:
            check_array(numpy_frontend.view(value, name), name, kind)
            return value.view(Constant)
        check_kin(value, name, frontend, device, first)
        return value

    if out is not None:
        check_kin(out, "out", frontend, device, first)
    operation = operation.map_arrays(own)
    for name, kind in operation.kinds.items():
        if kind is Kind.TYPE:
            if (asked := vars(operation)[name]) is not None:
                dtype = as_dtype(asked, name).name
            else:
                dtype = operation.resolve_dtype(widest) if out is None else type_name(out)
            return operation.replace(**{name: dtype})
    return operation


def adopt(operation: Operation, out: Array | None, widest: Widest = _SIXTY_FOUR_BITS) -> Operation:
    """Resolve an operation that a graph will keep. It gets copies of constants, which a caller may change."""
    operation = resolve(operation, out, widest)
    frontend = frontend_for(data := operation.data_array(), "the data")
    return operation.map_arrays(
        lambda each, *_: (
            each.copy().placed(frontend, frontend.device(data)) if type(each) is Constant else each
        )
    )
