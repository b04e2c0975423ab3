"""cast, which is also its own gradient."""

from collections.abc import Collection
from typing import Any

from roundonce._core.dtypes import as_dtype
from roundonce._core.plans import Convert
from roundonce._core.shape_dtype import Array, ShapeDtype, is_float, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.kinds import Data, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


class Cast(Operation, primitives=["convert"]):
    x: Data
    dtype: Type

    keeps_order = True

    def result(self) -> ShapeDtype:
        return ShapeDtype(tuple(self.x.shape), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        if not self.x.is_same(result):
            planner.backend.convert(Convert(result, planner.apart_from_out(self.x)))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"x": on.apply(Cast(grads[0], type_name(self.x)))}

    def vmap(self, batch: Batch) -> Array:
        return batch.on.apply(self.replace(x=batch.each(self.x)))


class SaturatingCast(Cast, counts_as="cast"):
    """Its derivatives are those of a plain cast, which ignore the rounding."""

    def plan(self, planner: Planner, result: View) -> None:
        planner.backend.convert(Convert(result, planner.apart_from_out(self.x), saturate=True))

    def linear(self) -> Operation:
        return Cast(self.x, self.dtype)


def cast(x: Array, dtype: Any, *, saturate: bool = False, out: Array | None = None) -> Cast:
    """Convert `x` to `dtype`, rounding once. A fresh result keeps the order of `x`'s axes in memory.

    With `saturate`, infinities and overflow give a float type's largest finite value of their sign.

    >>> ro.cast(np.array([1 + 2**-8 + 2**-30]), "bfloat16").tolist()
    [1.0078125]
    >>> ro.cast(np.array([500.0, -np.inf]), "float8_e4m3fn", saturate=True).tolist()
    [448.0, -448.0]
    """
    target = as_dtype(dtype).name
    return (SaturatingCast if saturate and is_float(target) else Cast)(x, target)
