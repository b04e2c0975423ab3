"""index_put and its gradients."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple, Self

from roundonce._core.arguments import Ints, Shape, as_shape
from roundonce._core.dtypes import BY_NAME
from roundonce._core.plans import Convert, Gather, Keys, Reduce, Scatter
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch, Batched, at_rank
from roundonce._ops.base.checks import check_summable
from roundonce._ops.base.kinds import Axes, Data, Extents, Flag, Indices, Names, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.selection import (
    Selection,
    as_indices,
    is_mask,
    select,
    select_by_shape,
    sliced,
    sliced_shape,
)


def _aligned_view(view: View, aligned: Shape) -> View:
    """Add or drop leading axes of length 1."""
    return view.permute(range(max(view.ndim - len(aligned), 0), view.ndim)).broadcast_to(aligned)


class _BatchedSelection(NamedTuple):
    indices: tuple[Array, ...]
    axis: int  # of the batch, in the indexed array
    position: int  # of the batch, in what the indices select
    rank: int  # of what they select from one example


def _select_batch(batch: Batch, indices: tuple[Array, ...], ndim: int) -> _BatchedSelection | None:
    """Return indices for the whole batch, unless its masks differ, and so may select different numbers."""
    places = [place for place, entry in enumerate(indices) if entry is not None]
    arrays = [indices[place] for place in places]
    if any(is_mask(each) and isinstance(each, Batched) for each in arrays):
        return None
    index_rank = max([1 if is_mask(each) else len(each.shape) for each in arrays], default=0)
    rank = ndim + index_rank - sum([len(each.shape) if is_mask(each) else 1 for each in arrays])
    # One more index picks the example. Beside the first, it leaves the indices' axes where they were.
    first = places[0] if places else 0
    examples = batch.shaped(batch.on.arange(batch.size), (1,) * index_rank)
    rest = [
        batch.each(entry, at_rank(entry.shape, index_rank)) if isinstance(entry, Batched) else entry
        for entry in indices[first:]
    ]
    are_adjacent = places == list(range(first, first + len(places)))
    return _BatchedSelection((*indices[:first], examples, *rest), first, first if are_adjacent else 0, rank)


class _Indexing(Operation):
    """Slices are taken first, as a view. Only subclasses have that field, so that saved graphs still load."""

    def bounds(self) -> Shape:
        bounds: Shape = vars(self).get("slices", ())
        return bounds

    def window(self, view: View) -> View:
        return sliced(view, vars(self)["indices"], self.bounds())

    def window_shape(self) -> Shape:
        return sliced_shape(self.data_array().shape, vars(self)["indices"], self.bounds())

    def write(
        self,
        planner: Planner,
        result: View,
        base: View,
        selection: Selection,
        values: View,
        keys: Keys,
        how: Literal["last", "sum"],
    ) -> None:
        def scatter(target: View, start: View) -> None:
            rows = selection.rows_of(target), selection.rows_of(start)
            planner.backend.scatter(Scatter(*rows, selection.by_key(values), keys, how))

        if not self.bounds():
            scatter(result, base)
            return
        window = self.window(result)
        if base.is_same(result):
            scatter(window, window)
        elif planner.is_out(result):  # which must stay as it is if the scatter is declined
            changed = planner.empty(window.shape, result.dtype)
            scatter(changed, self.window(base))
            planner.backend.convert(Convert(result, base))
            planner.backend.convert(Convert(window, changed))
        else:
            planner.backend.convert(Convert(result, base))
            scatter(window, window)

    def for_batch(self, selection: _BatchedSelection, **changes: Any) -> Self:
        if bounds := self.bounds():
            changes["slices"] = tuple(
                [each + (i % 4 == 0 and each >= selection.axis) for i, each in enumerate(bounds)]
            )
        return self.replace(indices=selection.indices, **changes)


class IndexPut(_Indexing, primitives=["scatter"]):
    x: Data
    indices: Indices
    value: Data
    accumulate: Flag

    def _aligned(self, selection: Selection) -> Shape:
        return selection.check_value_shape(self.value.shape, "value of shape")

    def check(self, dtype: str) -> None:
        if selection := select_by_shape(self.window_shape(), self.indices):
            self._aligned(selection)
        if self.accumulate:
            check_summable(self.value, "value", dtype)
            check_summable(self.x, "x", dtype)

    def result(self) -> ShapeDtype:
        return shape_dtype(self.x)

    def plan(self, planner: Planner, result: View) -> None:
        selection = select(planner, self.window_shape(), self.indices)
        aligned, keys = self._aligned(selection), selection.keys(planner)
        values = _aligned_view(planner.apart_from_out(self.value), aligned).broadcast_to(selection.shape)
        base = planner.base_for(result, self.x)
        self.write(planner, result, base, selection, values, keys, "sum" if self.accumulate else "last")

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        wrt = tuple([name for name in wanted if name == "value" or not self.accumulate])
        if not wrt:
            return {"x": grads[0]}
        value_type = type_name(self.value if "value" in wrt else self.x)
        how = tuple(self.value.shape), self.accumulate, value_type, wrt
        x_grad, value_grad = on.apply(_gradient(self.bounds(), grads[0], self.indices, *how))
        return {"x": grads[0] if self.accumulate else x_grad, "value": value_grad}

    def vmap(self, batch: Batch) -> Array:
        selection = _select_batch(batch, self.indices, len(self.x.shape))
        if selection is None:
            return batch.one_by_one(self)
        on, shape = batch.on, at_rank(self.value.shape, selection.rank)
        is_shared = not isinstance(self.value, Batched)
        value = self.value.reshape((1, *shape)) if is_shared else batch.each(self.value, shape)
        x, value = (
            on.moveaxis(batch.each(self.x), 0, selection.axis),
            on.moveaxis(value, 0, selection.position),
        )
        return on.moveaxis(on.apply(self.for_batch(selection, x=x, value=value)), selection.axis, 0)


class SlicedIndexPut(IndexPut, counts_as="index_put"):
    slices: Axes


def _put(slices: Shape, x: Array, indices: tuple[Array, ...], value: Array, accumulate: bool) -> IndexPut:
    return (
        SlicedIndexPut(x, indices, value, accumulate, slices)
        if slices
        else IndexPut(x, indices, value, accumulate)
    )


def index_put(
    x: Array, indices: Any, value: Any, *, accumulate: bool = False, out: Array | None = None
) -> IndexPut:
    """Return `x` with `x[indices] = value`, where the last repeat wins, or with every repeat added.

    >>> ro.index_put(np.zeros(3, np.float16), ([0, 2, 2],), [1, 2, 3], accumulate=True).tolist()
    [1.0, 0.0, 5.0]
    """
    entries, slices = as_indices(indices, x.ndim)
    return _put(slices, x, entries, value, bool(accumulate))


class IndexPutGrad(_Indexing, primitives=["convert", "gather", "reduce", "scatter"]):
    grad: Data
    indices: Indices
    value_shape: Extents
    accumulate: Flag
    value_dtype: Type
    wrt: Names

    result_count = 2

    def _aligned(self, selection: Selection) -> Shape:
        aligned = selection.check_value_shape(self.value_shape, "value_shape")
        if "value" in self.wrt and aligned != selection.shape:
            check_summable(self.grad, "grad", self.value_dtype)
        return aligned

    def check(self, dtype: str) -> None:
        if selection := select_by_shape(self.window_shape(), self.indices):
            self._aligned(selection)

    def results(self, rows: int = 0) -> tuple[ShapeDtype | None, ...]:
        return (
            shape_dtype(self.grad) if "x" in self.wrt else None,
            ShapeDtype(self.value_shape, self.value_dtype) if "value" in self.wrt else None,
        )

    def _x_grad(self, planner: Planner, selection: Selection, keys: Keys) -> View:
        result = planner.empty(self.grad.shape, self.grad.dtype)
        if self.accumulate:
            planner.backend.convert(Convert(result, self.grad))
        else:
            self.write(
                planner, result, self.grad, selection, planner.constant(0, selection.shape), keys, "last"
            )
        return result

    def _value_grad(self, planner: Planner, selection: Selection, keys: Keys, aligned: Shape) -> View:
        result = planner.empty(self.value_shape, BY_NAME[self.value_dtype])
        target, is_broadcast = _aligned_view(result, aligned), aligned != selection.shape
        selected = planner.empty(selection.shape, self.grad.dtype) if is_broadcast else target
        planner.backend.gather(
            Gather(selection.by_key(selected), selection.rows_of(self.window(self.grad)), keys)
        )
        if is_broadcast:
            kept = [axis for axis, extent in enumerate(aligned) if extent != 1]
            planner.backend.reduce(Reduce(target.permute(kept), selected.move_to_front(kept)))
        return result

    def compute(self, planner: Planner, dtype: str) -> tuple[View | None, ...]:
        selection = select(planner, self.window_shape(), self.indices)
        aligned = self._aligned(selection)
        keys = selection.keys(planner, last_only="value" in self.wrt and not self.accumulate)
        return (
            self._x_grad(planner, selection, keys) if "x" in self.wrt else None,
            self._value_grad(planner, selection, keys, aligned) if "value" in self.wrt else None,
        )

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        x, value = grads
        x = on.zeros(shape_dtype(self.grad)) if x is None else x
        value = on.zeros(ShapeDtype((), type_name(self.grad))) if value is None else value
        return {"grad": on.apply(_put(self.bounds(), x, self.indices, value, self.accumulate))}

    def vmap(self, batch: Batch) -> Any:
        selection = _select_batch(batch, self.indices, len(self.grad.shape))
        if selection is None:
            return batch.one_by_one(self)
        on, shape, at = batch.on, at_rank(self.value_shape, selection.rank), selection.position
        grad = on.moveaxis(batch.each(self.grad), 0, selection.axis)
        x_grad, value_grad = on.apply(
            self.for_batch(selection, grad=grad, value_shape=(*shape[:at], batch.size, *shape[at:]))
        )
        return (
            None if x_grad is None else on.moveaxis(x_grad, selection.axis, 0),
            None if value_grad is None else batch.shaped(on.moveaxis(value_grad, at, 0), self.value_shape),
        )


class SlicedIndexPutGrad(IndexPutGrad, counts_as="index_put_grad"):
    slices: Axes


def _gradient(slices: Shape, *fields: Any) -> IndexPutGrad:
    fields += (slices,) if slices else ()
    return (SlicedIndexPutGrad if slices else IndexPutGrad)(*fields)


def index_put_grad(
    grad: Array,
    indices: Any,
    value_shape: Ints,
    *,
    accumulate: bool = False,
    value_dtype: Any = None,
    wrt: Collection[str] = ("x", "value"),
) -> IndexPutGrad:
    """Return the gradients of `index_put` for `x` and `value`. One that `wrt` leaves out is None.

    >>> x_grad, value_grad = ro.index_put_grad(np.ones(2), ([0, 0, 0],), (3,))
    >>> x_grad.tolist(), value_grad.tolist()
    ([0.0, 1.0], [0.0, 0.0, 1.0])
    """
    names = (wrt,) if isinstance(wrt, str) else wrt
    if not isinstance(names, Collection):
        raise TypeError(f'wrt must be a sequence of "x" and "value", not {type(wrt).__name__}')
    if any(name not in ("x", "value") for name in names):
        raise ValueError(f'wrt may name only "x" and "value", not {wrt!r}')
    shape = as_shape(value_shape, "value_shape")
    entries, slices = as_indices(indices, grad.ndim)
    return _gradient(slices, grad, entries, shape, bool(accumulate), value_dtype, tuple(names))
