"""Running an operation on JAX's memory, at once or from within a compiled program."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from roundonce._arrays.jax import NAME
from roundonce._autograd.jax_numbers import refuse_rounded
from roundonce._autograd.jax_sharding import placement
from roundonce._core.dtypes import BY_NAME
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import numpy_address
from roundonce._dispatch import support
from roundonce._dispatch.catalogue import HOST
from roundonce._dispatch.settings import Settings, applying
from roundonce._ops.base.checks import check_size
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.running import run

_ALIGNMENT = 64  # JAX adopts memory that starts at a multiple of this, and copies any other


@dataclass(frozen=True, eq=False)
class Call:
    """All that is static in a call.

    The operation holds a `ShapeDtype` for each of JAX's arrays. Python numbers stay in it as NumPy's arrays,
    since JAX in 32-bit mode would round them.
    """

    operation: Operation
    settings: Settings
    results: tuple[jax.ShapeDtypeStruct | None, ...]

    def __repr__(self) -> str:
        return self.operation.name

    def per_array(self, values: Sequence[Any], otherwise: Sequence[Any]) -> list[Any]:
        """Spread values for JAX's arrays over all of the operation's."""
        given = iter(values)
        pairs = zip(self.operation.arrays(), otherwise, strict=True)
        return [next(given) if isinstance(array, ShapeDtype) else other for array, other in pairs]

    def on(self, arrays: Sequence[Array]) -> Operation:
        return self.operation.with_arrays(self.per_array(arrays, self.operation.arrays()))

    @property
    def outputs(self) -> list[jax.ShapeDtypeStruct]:
        return [result for result in self.results if result is not None]


def _fill(call: Call, outputs: Sequence[NDArray[Any]], arrays: Sequence[Any]) -> None:
    operation = call.on([np.asarray(array) for array in arrays])
    refuse_rounded(operation)
    with applying(call.settings):
        if operation.result_count == 1:
            run(operation, outputs[0])
            return
        results = operation.present(run(operation))
    for output, result in zip(outputs, results, strict=True):
        if output.dtype != result.dtype and result.max(initial=0) > np.iinfo(output.dtype).max:
            raise TypeError(f"row {result.max()} does not fit {output.dtype}; switch on jax_enable_x64")
        output[...] = result


def _aligned(like: jax.ShapeDtypeStruct) -> NDArray[Any]:
    check_size(like.shape, "the result")
    memory = np.empty(math.prod(like.shape) * like.dtype.itemsize + _ALIGNMENT, np.uint8)
    array: NDArray[Any] = np.ndarray(like.shape, like.dtype, memory, -numpy_address(memory) % _ALIGNMENT)
    return array


def _computed(call: Call, *arrays: Any) -> list[NDArray[Any]]:
    outputs = list(map(_aligned, call.outputs))
    _fill(call, outputs, arrays)
    return outputs


def _allow_fallback(call: Call, platform: str) -> None:
    """Warn or refuse, as the settings say, unless the arrays are on the host."""
    if platform != HOST:
        dtype = BY_NAME[type_name(call.operation.data_array())]
        with applying(call.settings):
            support.choose(call.operation.supported_as(), dtype, platform, NAME)


def run_now(*arrays: Any, call: Call) -> list[Any]:
    platform, sharding = placement(arrays, repr(call))
    _allow_fallback(call, platform)
    return [jax.device_put(output, sharding) for output in _computed(call, *arrays)]


def run_compiled(*arrays: Any, call: Call, platform: str) -> Any:
    _allow_fallback(call, platform)
    if platform != HOST:
        return jax.pure_callback(lambda *on_host: _computed(call, *on_host), call.outputs, *arrays)

    def fill(context: object, outputs: Sequence[Any], *buffers: Any) -> None:
        _fill(call, list(map(np.asarray, outputs)), buffers)

    return buffer_callback(fill, call.outputs)(*arrays)
