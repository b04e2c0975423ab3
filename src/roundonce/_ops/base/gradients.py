"""The base of a formula's gradient for several arrays."""

from typing import Any

from roundonce._core.dtypes import BY_NAME
from roundonce._core.shape_dtype import ShapeDtype, shape_dtype
from roundonce._core.views import View
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


class Backward(Operation):
    """Its first `result_count` fields are the arrays. It also has `grad`, and `wrt` to name those wanted."""

    is_linear = False
    is_narrow = True

    def forward(self) -> Operation:
        raise NotImplementedError

    def fill(self, planner: Planner, *gradients: View | None) -> None:
        raise NotImplementedError

    def _inputs(self) -> list[tuple[str, Any]]:
        return list(vars(self).items())[: self.result_count]

    def check(self, dtype: str) -> None:
        forward, grad = self.forward(), vars(self)["grad"]
        forward.check(dtype)
        if grad.shape != forward.result().shape:
            raise ValueError(
                f"grad has shape {grad.shape}, but the result has shape {forward.result().shape}"
            )

    def results(self, rows: int = 0) -> tuple[ShapeDtype | None, ...]:
        return tuple(
            [shape_dtype(array) if name in vars(self)["wrt"] else None for name, array in self._inputs()]
        )

    def compute(self, planner: Planner, dtype: str) -> tuple[View | None, ...]:
        gradients = tuple(
            [planner.empty(each.shape, BY_NAME[each.dtype]) if each else None for each in self.results()]
        )
        self.fill(planner, *gradients)
        return gradients

    def by_name(self, on: Framework) -> Gradients:
        return dict(zip(dict(self._inputs()), on.apply(self), strict=True))
