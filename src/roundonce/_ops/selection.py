"""NumPy's advanced indexing: what a tuple of index arrays, masks and whole axes selects."""

from typing import Any, NamedTuple

from roundonce._core.arguments import Shape, as_int
from roundonce._core.plans import Index, Keys
from roundonce._core.shape_dtype import Array, type_name
from roundonce._core.views import View
from roundonce._ops.base import literals
from roundonce._ops.base.checks import broadcast_shape, check_size
from roundonce._ops.base.planner import Planner

_FAR = 2**62  # past the end of any axis


class Selection(NamedTuple):
    index_shape: Shape  # of the indices, broadcast together
    axes: Shape  # the array's axes that they index
    shape: Shape  # of `array[indices]`
    position: int  # of `index_shape` within `shape`
    indices: tuple[Index, ...] = ()  # once they are views

    def keys(self, planner: Planner, last_only: bool = False) -> Keys:
        indices = [each._replace(values=each.values.broadcast_to(self.index_shape)) for each in self.indices]
        return planner.locate(self.index_shape, *indices, last_only=last_only)

    def rows_of(self, array: View) -> View:
        """View the indexed array with its indexed axes first."""
        return array.move_to_front(self.axes)

    def by_key(self, selected: View) -> View:
        """View an array of the selection's shape with the indices' axes first."""
        return selected.move_to_front(range(self.position, self.position + len(self.index_shape)))

    def check_value_shape(self, shape: Shape, name: str) -> Shape:
        """Return a value's shape at the selection's rank, if it broadcasts."""
        extra = len(shape) - len(self.shape)
        aligned = (1,) * -extra + shape[max(extra, 0) :]
        fits = all(extent in (1, wanted) for extent, wanted in zip(aligned, self.shape, strict=True))
        if not fits or any(extent != 1 for extent in shape[: max(extra, 0)]):
            raise ValueError(f"{name} {shape} does not broadcast to the indexed shape {self.shape}")
        return aligned


def _axes_taken(entry: Any, place: int) -> int:
    array = literals.index_array(entry, f"indices[{place}]") if literals.is_literal(entry) else entry
    return len(array.shape) if hasattr(array, "dtype") and is_mask(array) else 1


def _without_ellipsis(entries: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    places = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    if not places:
        return entries
    if len(places) > 1:
        raise ValueError("indices holds more than one ...")
    before, after = entries[: places[0]], entries[places[0] + 1 :]
    count = ndim - sum(
        [_axes_taken(entry, place) for place, entry in enumerate(entries) if entry is not Ellipsis]
    )
    # NumPy would move the indices' axes to the front, and PyTorch would not.
    if (
        count == 0
        and before
        and after
        and [type(each) is slice for each in (before[0], before[-1], after[0])] == [True, False, False]
    ):
        raise ValueError(
            "indices holds a ... that stands for no axis between two arrays, which is ambiguous; leave it out"
        )
    return (*before, *[slice(None)] * count, *after)


def _as_bounds(entry: slice, place: int) -> Shape:
    def bound(value: Any, default: int) -> int:
        return (
            default
            if value is None
            else max(-_FAR, min(as_int(value, f"each bound of indices[{place}]"), _FAR))
        )

    if (step := bound(entry.step, 1)) == 0:
        raise ValueError(f"indices[{place}] is a slice whose step is 0")
    end = _FAR if step > 0 else -_FAR
    return place, bound(entry.start, -end), bound(entry.stop, end), step


def as_indices(indices: Any, ndim: int) -> tuple[tuple[Any, ...], Shape]:
    """Return a tuple with None for each slice, and the place, start, stop and step of all but `:`."""
    if isinstance(indices, list):
        raise TypeError(
            "indices must be a tuple: tuple(indices) for one entry per axis, or (indices,) for one"
        )
    entries, slices = indices if isinstance(indices, tuple) else (indices,), list[int]()
    for place, entry in enumerate(entries):
        if entry is None:
            raise TypeError(f"indices[{place}] is None; use integers, a bool mask, a slice or ...")
    entries = _without_ellipsis(entries, ndim)
    for place, entry in enumerate(entries):
        if type(entry) is slice and not (entry.start is entry.stop is entry.step is None):
            slices += _as_bounds(entry, place)
    return tuple([None if type(entry) is slice else entry for entry in entries]), tuple(slices)


def _ranges(shape: Shape, indices: tuple[Array, ...], slices: Shape) -> dict[int, range]:
    _spans(shape, indices)
    ranges = {}
    for first in range(0, len(slices), 4):
        place, start, stop, step = slices[first : first + 4]
        axis = sum([len(entry.shape) if is_mask(entry) else 1 for entry in indices[:place]])
        ranges[axis] = range(shape[axis])[start:stop:step]
    return ranges


def sliced_shape(shape: Shape, indices: tuple[Array, ...], slices: Shape) -> Shape:
    ranges = _ranges(shape, indices, slices)
    return tuple([len(ranges[axis]) if axis in ranges else extent for axis, extent in enumerate(shape)])


def sliced(view: View, indices: tuple[Array, ...], slices: Shape) -> View:
    for axis, taken in _ranges(view.shape, indices, slices).items():
        view = view.part(axis, taken.start, len(taken), taken.step)
    return view


def is_mask(entry: Array | None) -> bool:
    return entry is not None and type_name(entry) == "bool"


def _spans(shape: Shape, indices: tuple[Array, ...]) -> dict[int, range]:
    """Return the axes that each array indexes, by its place among the indices."""
    spans, axis = {}, 0
    for place, entry in enumerate(indices):
        end = axis + (len(entry.shape) if is_mask(entry) else 1)
        if end > len(shape):
            raise ValueError(f"indices names more axes than the {len(shape)} of shape {shape}")
        if is_mask(entry) and entry.shape != shape[axis:end]:
            raise ValueError(
                f"indices[{place}] is a mask of shape {entry.shape}, over axes of shape {shape[axis:end]}"
            )
        if entry is not None:
            spans[place] = range(axis, end)
        axis = end
    return spans


def _selection(shape: Shape, spans: dict[int, range], index_shapes: list[Shape]) -> Selection:
    places, axes = list(spans), tuple([axis for span in spans.values() for axis in span])
    index_shape = broadcast_shape(index_shapes, "indices")
    whole = tuple([extent for axis, extent in enumerate(shape) if axis not in axes])
    # As in NumPy, the indices' axes go first when a whole axis lies between two of them.
    position = places[0] if places and places[-1] - places[0] == len(places) - 1 else 0
    selected = whole[:position] + index_shape + whole[position:]
    check_size(selected, "what indices selects")
    return Selection(index_shape, axes, selected, position)


def select_by_shape(shape: Shape, indices: tuple[Array, ...]) -> Selection | None:
    """Check the indices' shapes, and return what they select unless that depends on a mask's values."""
    spans = _spans(shape, indices)
    if any(map(is_mask, indices)):
        return None
    return _selection(shape, spans, [indices[place].shape for place in spans])


def select(planner: Planner, shape: Shape, indices: tuple[View, ...]) -> Selection:
    spans, found = _spans(shape, indices), []
    for place, span in spans.items():
        name, entry = f"indices[{place}]", indices[place]
        if is_mask(entry):
            found.append(Index(name, planner.backend.nonzero(entry), entry.size, ascends=True))
        else:
            found.append(Index(name, entry, shape[span.start], wraps=True))
    return _selection(shape, spans, [index.values.shape for index in found])._replace(indices=tuple(found))
