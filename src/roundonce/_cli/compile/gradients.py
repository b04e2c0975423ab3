"""A call and then its gradients, by the operator's own rule and so with no framework."""

import contextlib

import numpy as np

from roundonce._autograd import DEFINITIONS
from roundonce._core.shape_dtype import ShapeDtype, is_float, type_name
from roundonce._ops.base.operands import resolve
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.running import run
from roundonce.testing._data import Array
from roundonce.testing._generator import Case


class _NumPy:
    def apply(self, operation: Operation) -> object:
        return run(operation)

    def zeros(self, like: ShapeDtype) -> Array:
        return np.zeros(like.shape, like.dtype)


def there_and_back(case: Case, also_frozen: bool = False) -> None:
    """With `also_frozen`, go back again without the last argument's gradient, and so on."""
    result = case.run()
    operation = resolve(DEFINITIONS[case.function.__name__](*case.args, **case.keywords), None)
    floats = [name for name, array in operation.named_arrays() if is_float(type_name(array))]
    if operation.result_count > 1 or not all(
        is_float(type_name(each)) for each in (operation.data_array(), result)
    ):
        return
    with contextlib.suppress(NotImplementedError):  # it has no gradient
        # A sum's gradient comes back as one number, broadcast, and a transposition's in the other order.
        dense = np.ones(result.shape, result.dtype)
        for grad in (dense, np.broadcast_to(np.ones((), result.dtype), result.shape), dense.copy("F")):
            operation.vjp(_NumPy(), floats, grad)
        for count in range(1, len(floats)) if also_frozen else ():
            operation.vjp(_NumPy(), floats[:count], dense)
