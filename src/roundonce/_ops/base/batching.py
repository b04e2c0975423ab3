"""What the rules for vmap are written with.

An operation's `vmap(batch)` returns its results with the batch's axis first. The arrays that vary over the
batch are `Batched`. An operation with no such rule is run for each example.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from roundonce._core.arguments import Shape
from roundonce._core.shape_dtype import Array, ShapeDtype
from roundonce._ops.base.operation import Framework, Operation


def at_rank(shape: Shape, rank: int) -> Shape:
    """Add or drop leading axes of length 1."""
    return ((1,) * rank + tuple(shape))[len(shape) :]


class BatchingFramework(Framework, Protocol):
    def moveaxis(self, array: Array, source: int, destination: int) -> Array: ...

    def broadcast_to(self, array: Array, shape: Shape) -> Array:
        """Stretch an array. A gradient through this must be exact."""

    def stack(self, arrays: Sequence[Array]) -> Array: ...

    def arange(self, count: int) -> Array: ...


@dataclass(frozen=True)
class Batched:
    """An array with the batch's axis first, which shows the shape of one example."""

    array: Array

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape[1:])

    @property
    def dtype(self) -> Any:
        return self.array.dtype


@dataclass(frozen=True)
class Batch:
    on: BatchingFramework
    size: int

    def apply(self, operation: Operation, axes: Sequence[int | None]) -> tuple[Array | None, ...]:
        """Return the results, each with the batch's axis first, given its place in each array."""
        pairs = zip(operation.arrays(), axes, strict=True)
        example = operation.with_arrays(
            array if axis is None else Batched(self.on.moveaxis(array, axis, 0)) for array, axis in pairs
        )
        example.abstract().validate()  # so that errors speak of the shapes that the user knows
        results = example.vmap(self) if hasattr(example, "vmap") else self.one_by_one(example)
        if operation.result_count > 1:
            return tuple(results)
        return (self.shaped(results, example.result().shape),)

    def shaped(self, array: Array, shape: Shape) -> Array:
        """Reshape an array to hold the batch's examples of one shape."""
        return array.reshape((self.size, *shape))

    def each(self, array: Array, shape: Shape | None = None) -> Array:
        """Return an array for each example, reshaped if asked, even if they all share one."""
        shape = tuple(array.shape) if shape is None else shape
        if isinstance(array, Batched):
            return self.shaped(array.array, shape)
        return self.on.broadcast_to(array.reshape(shape), (self.size, *shape))

    def together(self, operation: Operation, **changes: Any) -> Any:
        """Make one call, in which every array has the batch's axis first."""
        return self.on.apply(operation.map_arrays(lambda array, *_: self.each(array)).replace(**changes))

    def end_to_end(self, array: Array) -> Array:
        """Join the examples along their first axis."""
        return self.each(array).reshape((self.size * array.shape[0], *array.shape[1:]))

    def one_by_one(self, operation: Operation) -> Any:
        """Make a call for each example."""
        if self.size == 0:
            nothing = [
                None if each is None else self.on.zeros(ShapeDtype((0, *each.shape), each.dtype))
                for each in operation.results()
            ]
            return nothing if operation.result_count > 1 else nothing[0]
        # Shared data goes through `each` too, which makes the sum of its gradients exact.
        data = operation.data_names()
        columns = [
            self.each(array) if isinstance(array, Batched) or name in data else [array] * self.size
            for name, array in operation.named_arrays()
        ]
        results = [self.on.apply(operation.with_arrays(arrays)) for arrays in zip(*columns, strict=True)]
        stack = functools.partial(self._stack, operation.name)
        return list(map(stack, zip(*results, strict=True))) if operation.result_count > 1 else stack(results)

    def _stack(self, name: str, results: Sequence[Array | None]) -> Array | None:
        if results[0] is None:
            return None
        if any(each.shape != results[0].shape for each in results if each is not None):
            raise ValueError(f"{name} cannot be mapped over examples whose results differ in shape")
        return self.on.stack(results)
