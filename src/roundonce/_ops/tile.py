"""tile and its gradient."""

from collections.abc import Collection
from typing import Any

from roundonce._core.arguments import Ints, Shape, as_shape
from roundonce._core.plans import Convert, Reduce
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import Widest, check_summable, float_type_or
from roundonce._ops.base.kinds import Data, Extents, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


def _align(shape: Shape, reps: Shape) -> tuple[Shape, Shape]:
    """Pad a shape and its repeats to one rank."""
    shape = (1,) * (len(reps) - len(shape)) + tuple(shape)
    return shape, (1,) * (len(shape) - len(reps)) + reps


def _tiled_shape(shape: Shape, reps: Shape) -> Shape:
    return tuple([extent * count for extent, count in zip(*_align(shape, reps), strict=True)])


def _by_copy(tiled: View, shape: Shape, reps: Shape) -> View:
    """View a tiled array with axes that choose the copy, followed by the axes of one copy."""
    shape, counts = _align(shape, reps)
    copy_strides = tuple([extent * stride for extent, stride in zip(shape, tiled.strides, strict=True)])
    return tiled.restride(counts + shape, copy_strides + tiled.strides)


class Tile(Operation, primitives=["convert"]):
    x: Data
    reps: Extents

    def result(self) -> ShapeDtype:
        return ShapeDtype(_tiled_shape(self.x.shape, self.reps), type_name(self.x))

    def plan(self, planner: Planner, result: View) -> None:
        copies = _by_copy(result, self.x.shape, self.reps)
        planner.backend.convert(Convert(copies, planner.apart_from_out(self.x).broadcast_to(copies.shape)))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"x": on.apply(TileGrad(grads[0], tuple(self.x.shape), self.reps, type_name(self.x)))}

    def vmap(self, batch: Batch) -> Array:
        return batch.on.apply(self.replace(x=batch.each(self.x, _align(self.x.shape, self.reps)[0])))


def tile(x: Array, reps: Ints, *, out: Array | None = None) -> Tile:
    """Repeat `x` along each axis, as `numpy.tile` does.

    >>> ro.tile(np.array([1, 2]), (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    return Tile(x, as_shape(reps, "reps"))


class TileAs(Tile, counts_as="tile"):
    """Tile and convert at once: the gradient of `tile_grad`."""

    dtype: Type

    def result(self) -> ShapeDtype:
        return ShapeDtype(super().result().shape, self.dtype)


class TileGrad(Operation, primitives=["reduce"]):
    grad: Data
    shape: Extents
    reps: Extents
    dtype: Type

    def resolve_dtype(self, widest: Widest) -> str:
        return float_type_or(widest.integer, self.grad)

    def check(self, dtype: str) -> None:
        if self.grad.shape != (tiled := _tiled_shape(self.shape, self.reps)):
            raise ValueError(
                f"grad has shape {self.grad.shape}, but tiling {self.shape} by {self.reps} gives {tiled}"
            )
        check_summable(self.grad, "grad", dtype)

    def result(self) -> ShapeDtype:
        return ShapeDtype(self.shape, self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        copies = _by_copy(planner.apart_from_out(self.grad), self.shape, self.reps)
        planner.backend.reduce(
            Reduce(result, copies.move_to_front(range(copies.ndim - result.ndim, copies.ndim)))
        )

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"grad": on.apply(TileAs(grads[0], self.reps, type_name(self.grad)))}

    def vmap(self, batch: Batch) -> Array:
        shape = (batch.size, *_align(self.shape, self.reps)[0])
        return batch.on.apply(self.replace(grad=batch.each(self.grad), shape=shape))


def tile_grad(
    grad: Array, shape: Ints, reps: Ints, *, dtype: Any = None, out: Array | None = None
) -> TileGrad:
    """Return the gradient of `tile` for an input of `shape`: the exact sum of the copies.

    >>> ro.tile_grad(np.array([1.0, 2.0, 3.0, 4.0]), (2,), 2).tolist()
    [4.0, 6.0]
    """
    return TileGrad(grad, as_shape(shape, "shape"), as_shape(reps, "reps"), dtype)
