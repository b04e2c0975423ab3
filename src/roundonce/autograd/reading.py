"""From a user's arguments to an operation, in which every argument has one plain form."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from roundonce.arguments import as_axes, as_axis, as_count, as_int, as_shape
from roundonce.autograd.operation import Kind, Operation
from roundonce.autograd.rules import OPERATIONS
from roundonce.dtypes import FLOAT64, INT64, as_dtype
from roundonce.frontends import Frontend
from roundonce.frontends.blank import type_name
from roundonce.ops import literals
from roundonce.ops.call import Array, check_kin
from roundonce.ops.embedding import check_sparse
from roundonce.ops.index_put import wanted_gradients
from roundonce.ops.selection import entries_of, is_whole_axis

_LITERALS = {
    Kind.DATA: literals.value_array,
    Kind.WEIGHTS: literals.float_array,
    Kind.INDEX: literals.index_array,
}


@functools.cache
def _signature(operator: str) -> inspect.Signature:
    return inspect.signature(OPERATIONS[operator].kernel)


class Reading:
    """The arguments of a call to a public operator, whose data is an array of `frontend`."""

    def __init__(self, frontend: Frontend, operator: str, args: Any, keywords: dict[str, Any]) -> None:
        bound = _signature(operator).bind(*args, **keywords)
        bound.apply_defaults()
        self._frontend, self._class, self._values = frontend, OPERATIONS[operator], bound.arguments
        self._first = next(iter(self._class.kinds))
        self.data = self._values[self._first]
        self.device = frontend.device(self.data)
        self.out = self._values.get("out")
        if self.out is not None:
            check_kin(self.out, "out", frontend, self.device, self._first)
        check_sparse(frontend, self._values.get("sparse", False))

    def operation(
        self, constant: Callable[[Any], Array], integer: str = INT64.name, real: str = FLOAT64.name
    ) -> Operation:
        """`constant` makes an array of Python numbers, from NumPy's. The types are the framework's widest."""
        fields = {name: self._read(name, kind, constant) for name, kind in self._class.kinds.items()}
        return self._class(**fields).settled(integer, real)

    def _read(self, name: str, kind: Kind, constant: Callable[[Any], Array]) -> Any:
        value = self._values[name]
        match kind:
            case Kind.DATA | Kind.INDEX:
                return self._array(value, name, kind, constant)
            case Kind.WEIGHTS:
                return None if value is None else self._array(value, name, kind, constant)
            case Kind.INDICES:
                named = [(entry, f"{name}[{place}]") for place, entry in enumerate(entries_of(value))]
                return tuple(
                    None if is_whole_axis(*each) else self._array(*each, Kind.INDEX, constant)
                    for each in named
                )
            case Kind.AXIS:
                return as_axis(value, max(self.data.ndim, 1))
            case Kind.AXES:
                has_shape = "shape" in self._values
                return as_axes(
                    value, len(self._read("shape", Kind.EXTENTS, constant)) if has_shape else self.data.ndim
                )
            case Kind.COUNT:
                return as_count(value, name)
            case Kind.EXTENTS:
                return as_shape(value, name)
            case Kind.PADDING:
                return None if value is None else as_int(value, name)
            case Kind.TYPE:
                if value is None and self._class.name != "cast":
                    return None if self.out is None else type_name(self.out)
                return as_dtype(value, name).name
            case Kind.NAMES:
                return tuple(wanted_gradients(value))
            case _:
                return bool(value)

    def _array(self, value: Any, name: str, kind: Kind, constant: Callable[[Any], Array]) -> Array:
        if literals.is_literal(value):
            return constant(_LITERALS[kind](value, name))
        check_kin(value, name, self._frontend, self.device, self._first)
        return value
