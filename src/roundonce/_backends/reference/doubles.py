"""The functions of float64, which their steps define. Here NumPy's scalars take those steps, one by one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roundonce._backends.functions.doubles import BY_NAME
from roundonce._core.dtypes import FLOAT64, DType
from roundonce._core.formulas import Value

_STEPS: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv},
    **{"less": operator.lt, "equal": operator.eq, "and": operator.and_, "or": operator.or_},
    **{"not": operator.invert, "negate": operator.neg, "abs": abs, "floor": np.floor, "square_root": np.sqrt},
    "where": lambda condition, a, b: a if condition else b,
    "exponent": lambda a: np.float64(int(a.view(np.uint64)) >> 52),
    "power_of_two": lambda a: ((a + (2.0**52 + 1023)).view(np.uint64) << np.uint64(52)).view(np.float64),
}


class _Calculator:
    def apply(self, operation: str, operands: Sequence[Value], dtype: DType, detail: Any = None) -> Value:
        if operation == "constant":
            return Value(self, np.float64(detail), dtype)
        return Value(self, _STEPS[operation](*[each.handle for each in operands]), dtype)

    def repeat(self, last: int, body: Callable[..., list[Value]], carried: list[Value]) -> list[Value]:
        for k in range(last, 0, -1):
            carried = body(carried[0].like(k), *carried)
        return carried

    def if_any(self, mask: Value, usual: Value, otherwise: Callable[[], Value]) -> Value:
        return otherwise() if mask.handle else usual


def calculated(name: str, operands: Sequence[float]) -> float:
    machine = _Calculator()
    with np.errstate(all="ignore"):
        return float(BY_NAME[name](*[Value(machine, np.float64(each), FLOAT64) for each in operands]).handle)
