"""The shapes of reductions."""

import math

from roundonce._core.arguments import Shape
from roundonce._core.views import View


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    if keepdims:
        return tuple([1 if axis in axes else extent for axis, extent in enumerate(shape)])
    return tuple([extent for axis, extent in enumerate(shape) if axis not in axes])


def kept_axes(shape: Shape, axes: Shape) -> Shape:
    return tuple([axis for axis in range(len(shape)) if axis not in axes])


def term_count(shape: Shape, axes: Shape) -> int:
    return math.prod([shape[axis] for axis in axes])


def after_batch(axes: Shape) -> Shape:
    return tuple([axis + 1 for axis in axes])


def check_gradient(grad: Shape, shape: Shape, axes: Shape, keepdims: bool) -> None:
    if grad != (reduced := reduced_shape(shape, axes, keepdims)):
        raise ValueError(
            f"grad has shape {grad}, but reducing shape {shape} with axis={axes} "
            f"and keepdims={keepdims} gives {reduced}"
        )


def with_kept_axes(reduced: View, axes: Shape, keepdims: bool) -> View:
    """View a reduction's result with an axis of length 1 for each that was reduced."""
    for axis in () if keepdims else axes:
        reduced = reduced.insert(axis)
    return reduced


def as_rows(view: View, axis: int) -> View:
    """Move an axis to the end."""
    return view.move_to_front(kept_axes(view.shape, (axis,)))
