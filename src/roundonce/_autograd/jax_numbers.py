"""The Python numbers in `pow` that JAX has made arrays of, as `jit` does of its arguments."""

import jax
import numpy as np

from roundonce._core.shape_dtype import Array, type_name
from roundonce._ops.base.operation import Operation
from roundonce._ops.powers import Pow, PowWithScalar

_LOW_BITS = 2**12 - 1  # of a float32, which rounding seldom leaves at 0


def _is_number(array: Array) -> bool:
    return isinstance(array, jax.Array) and not array.ndim and jax.typeof(array).weak_type


def with_numbers(operation: Operation) -> Operation:
    if type(operation) is not Pow:
        return operation
    is_base = not _is_number(operation.exponent)
    if is_base and not _is_number(operation.x):
        return operation
    array, number = (operation.exponent, operation.x) if is_base else (operation.x, operation.exponent)
    is_argument = getattr(number, "parent", True) is None  # no step of the traced program made it
    is_doubted = is_argument and type_name(number) == "float32"
    return PowWithScalar(array, number, is_base, is_doubted, operation.dtype)


def refuse_rounded(operation: Operation) -> None:
    """Take an operation on NumPy's arrays. JAX does not tell whether it has rounded, so the digits must."""
    if type(operation) is PowWithScalar and operation.is_doubted:
        numbers = operation.number[np.isfinite(operation.number)]
        for number in numbers[(numbers % 1 != 0) & (numbers.view(np.int32) & _LOW_BITS != 0)]:
            name = "x" if operation.is_base else "exponent"
            raise ValueError(
                f"{name} is a Python number that jit has rounded to {number:.9g}; make it static, "
                f"switch on jax_enable_x64, or pass jnp.float32({name}) if that is the number you mean"
            )
