"""What a plan is written with: one call's back end, its working arrays and its `out`."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from roundonce._arrays import Frontend
from roundonce._core import capture
from roundonce._core.arguments import Shape
from roundonce._core.dtypes import DType
from roundonce._core.plans import NO_ROW, Backend, Convert, Index, Keys, Locate
from roundonce._core.views import View, dense_strides
from roundonce._dispatch.catalogue import HOST
from roundonce._dispatch.settings import current_settings
from roundonce._ops.base import literals
from roundonce._ops.base.checks import check_size


class Planner:
    def __init__(self, frontend: Frontend, backend: Backend, device: str, out: View | None) -> None:
        """`device` is where the back end works, and `out` is given only if it is there too."""
        self.frontend, self.backend, self._device, self._out = frontend, backend, device, out

    def constant(self, number: float, shape: Shape) -> View:
        return self.table(literals.value_array(number, "a constant")).broadcast_to(shape)

    def table(self, values: NDArray[Any]) -> View:
        """Place a gapless array whose values follow from the call's shapes and Python values."""
        array = self.frontend.from_numpy(values, self._device)
        return capture.constant(self.frontend.view(array, "a constant"))

    def positions(self, shape: Shape, axis: int) -> View:
        """Return an array of `shape` in which each element is its own position along `axis`."""
        array = self.frontend.arange(0 if 0 in shape else shape[axis], self._device)
        steps = capture.constant(self.frontend.view(array, "positions"))
        return steps.restride(shape, [steps.dtype.size * (each == axis) for each in range(len(shape))])

    def locate(
        self, shape: Shape, *indices: Index, skip: int = NO_ROW, last_only: bool = False, check: bool = True
    ) -> Keys:
        check = check and current_settings().check_indices
        return self.backend.locate(Locate(shape, indices, self._device, check, skip, last_only))

    def is_known_to_be_zero(self, flags: View) -> bool:
        """Check integers as indices, which a replay does too. Another device is not waited for."""
        if self._device != HOST:
            return False
        try:
            self.backend.locate(Locate(flags.shape, (Index("flags", flags, 1),), HOST, check=True))
        except IndexError:
            return False
        return True

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
        check_size(shape, "the result")
        strides = dense_strides(shape, dtype.size, order)
        return capture.allocated(
            self.frontend.empty(shape, strides, dtype, self._device)._replace(is_new=True)
        )

    def result(self, shape: Shape, dtype: DType, order: Sequence[int] | None) -> View:
        """Return where to write: `out`, or a fresh array whose axes lie in `order`."""
        return self.empty(shape, dtype, order) if self._out is None else self._out

    def is_out(self, view: View) -> bool:
        return view is self._out

    def apart_from_out(self, view: View) -> View:
        """Return an input, copied if writing the result could change it."""
        if self._out is None or not view.may_overlap(self._out):
            return view
        distinct = tuple(n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True))
        copy = self.empty(distinct, view.dtype)
        self.backend.convert(Convert(copy, view.restride(distinct, view.strides)))
        return copy.broadcast_to(view.shape)

    def base_for(self, result: View, x: View) -> View:
        """Return a scatter's starting point, which may be the result itself."""
        return result if x.is_same(result) else self.apart_from_out(x)
