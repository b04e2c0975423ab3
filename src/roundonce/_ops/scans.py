"""cumsum, and its gradient."""

from collections.abc import Collection
from typing import Any

from roundonce._core.arguments import as_axis
from roundonce._core.plans import Scan
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.axes import as_rows
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import Widest, check_summable, float_type_or
from roundonce._ops.base.kinds import Axis, Data, Flag, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


class Cumsum(Operation, primitives=["scan"]):
    x: Data
    axis: Axis
    dtype: Type
    from_the_end: Flag  # which is the gradient

    keeps_order = True

    def resolve_dtype(self, widest: Widest) -> str:
        return float_type_or(widest.integer, self.x)

    def check(self, dtype: str) -> None:
        check_summable(self.x, "x", dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype(tuple(self.x.shape), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        views = [result, planner.apart_from_out(self.x)]
        lines = [as_rows(view.flip(self.axis) if self.from_the_end else view, self.axis) for view in views]
        planner.backend.scan(Scan(*lines))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"x": on.apply(Cumsum(grads[0], self.axis, type_name(self.x), not self.from_the_end))}

    def vmap(self, batch: Batch) -> Array:
        return batch.together(self, axis=self.axis + 1)


def cumsum(x: Array, axis: int, *, dtype: Any = None, out: Array | None = None) -> Cumsum:
    """Return the sum of every prefix along `axis`, each rounded once.

    >>> ro.cumsum(ro.cast(np.ones(5000), "bfloat16"), 0)[-1].item()
    4992.0
    """
    return Cumsum(x, as_axis(axis, x.ndim), dtype, False)
