"""index_add and scatter_add, and their gradients."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from roundonce._core.arguments import Shape, as_axis
from roundonce._core.plans import Convert, Gather, Index, Keys, Scatter
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch, Batched
from roundonce._ops.base.checks import check_summable
from roundonce._ops.base.kinds import Axis, Data, Extents, Ids, Type
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner


def _at_least_1d(shape: Shape) -> Shape:
    return tuple(shape) or (1,)


def _with_an_axis(view: View) -> View:
    return view if view.ndim else view.broadcast_to((1,))


def _check_slices(shape: Shape, index: Shape, source: Shape, axis: int) -> None:
    if len(index) != 1:
        raise ValueError(f"index must have 1 dimension, but has shape {index}")
    if source != (expected := shape[:axis] + index + shape[axis + 1 :]):
        raise ValueError(f"source has shape {source}, but x, index and axis={axis} need {expected}")


def _check_elements(shape: Shape, index: Shape, source: Shape, axis: int) -> None:
    if 0 in index:  # as in PyTorch, its shape then does not matter
        return
    if not len(shape) == len(index) == len(source):
        raise ValueError(f"x, index and source need one rank, but have shapes {shape}, {index} and {source}")
    for each, extent in enumerate(index):
        if extent > source[each]:
            raise ValueError(f"index of shape {index} is longer than source of shape {source} on axis {each}")
        if each != axis and extent > shape[each]:
            raise ValueError(f"index of shape {index} is longer than x of shape {shape} on axis {each}")


def _check(by_slice: bool, shape: Shape, index: Shape, source: Shape, axis: int) -> None:
    shape, index, source = map(_at_least_1d, (shape, index, source))
    (_check_slices if by_slice else _check_elements)(shape, index, source, as_axis(axis, len(shape)))


class _Pairing(NamedTuple):
    """Where each part of a source goes, along some axes of the data."""

    axes: Sequence[int]
    keys: Keys
    source: View  # as much of it as is used

    def arrange(self, view: View) -> View:
        return _with_an_axis(view).move_to_front(self.axes)


def _pair(planner: Planner, by_slice: bool, shape: Shape, index: View, source: View, axis: int) -> _Pairing:
    shape, index, source = _at_least_1d(shape), _with_an_axis(index), _with_an_axis(source)
    axis %= len(shape)
    if by_slice:
        return _Pairing([axis], planner.locate(index.shape, Index("index", index, shape[axis])), source)
    if index.size == 0:
        index, source = (view.restride([0] * len(shape), [0] * len(shape)) for view in (index, source))
    # Along an axis where the index is only broadcast, whole rows move together.
    axes = [
        each
        for each, extent in enumerate(shape)
        if each == axis or index.strides[each] or index.shape[each] != extent or extent == 0
    ]
    positions = index.permute(axes)
    indices = [
        Index("index", positions if each == axis else planner.positions(positions.shape, place), shape[each])
        for place, each in enumerate(axes)
    ]
    return _Pairing(
        axes, planner.locate(positions.shape, *indices), source.restride(index.shape, source.strides)
    )


def _each(batch: Batch, array: Array) -> Array:
    return batch.each(array, _at_least_1d(array.shape))


def _batch_index(batch: Batch, index: Array, by_slice: bool, source: Shape, axis: int) -> tuple[Array, bool]:
    """Return an index for the whole batch, and whether it still has one entry per slice."""
    if not by_slice:
        return _each(batch, index), False
    if not isinstance(index, Batched):
        return index, True
    along_axis = tuple([extent if each == axis else 1 for each, extent in enumerate(source)])
    return batch.on.broadcast_to(batch.each(index, along_axis), (batch.size, *source)), False


class _Addition(Operation):
    x: Data
    index: Ids
    source: Data
    axis: Axis

    @property
    def by_slice(self) -> bool:
        return isinstance(self, IndexAdd)

    def check(self, dtype: str) -> None:
        _check(self.by_slice, self.x.shape, self.index.shape, self.source.shape, self.axis)
        check_summable(self.source, "source", dtype)
        check_summable(self.x, "x", dtype)

    def result(self) -> ShapeDtype:
        return shape_dtype(self.x)

    def plan(self, planner: Planner, result: View) -> None:
        pairing = _pair(planner, self.by_slice, self.x.shape, self.index, self.source, self.axis)
        views = result, planner.base_for(result, self.x), planner.apart_from_out(pairing.source)
        out, base, terms = map(pairing.arrange, views)
        planner.backend.scatter(Scatter(out, base, terms, pairing.keys, "sum"))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        if "source" not in wanted:
            return {"x": grads[0]}
        read = IndexAddGrad if self.by_slice else ScatterAddGrad
        shape, dtype = tuple(self.source.shape), type_name(self.source)
        return {"x": grads[0], "source": on.apply(read(grads[0], self.index, shape, self.axis, dtype))}

    def vmap(self, batch: Batch) -> Array:
        shape = _at_least_1d(self.source.shape)
        index, by_slice = _batch_index(batch, self.index, self.by_slice, shape, self.axis)
        add = IndexAdd if by_slice else ScatterAdd
        return batch.on.apply(add(_each(batch, self.x), index, _each(batch, self.source), self.axis + 1))


class IndexAdd(_Addition, primitives=["scatter"]):
    pass


def index_add(x: Array, index: Any, source: Any, *, axis: int = 0, out: Array | None = None) -> IndexAdd:
    """Return `x` with slice `i` of `source` added to its slice `index[i]`, along `axis`.

    >>> ro.index_add(np.ones(2, np.float32), [1, 1], np.array([2, 3], np.float16)).tolist()
    [1.0, 6.0]
    """
    return IndexAdd(x, index, source, as_axis(axis, max(x.ndim, 1)))


class ScatterAdd(_Addition, primitives=["scatter"]):
    pass


def scatter_add(x: Array, index: Any, source: Any, *, axis: int = 0, out: Array | None = None) -> ScatterAdd:
    """Return `x` with each element of `source` added where `index` sends it along `axis`.

    >>> ro.scatter_add(np.zeros((2, 2)), [[1, 0], [1, 1]], [[1, 2], [3, 4]]).tolist()
    [[0.0, 2.0], [4.0, 4.0]]
    """
    return ScatterAdd(x, index, source, as_axis(axis, max(x.ndim, 1)))


class _ReadingBack(Operation):
    """The gradient for a source of `shape`. Profiles count the additions as index_put, and so this as its."""

    grad: Data
    index: Ids
    shape: Extents
    axis: Axis
    dtype: Type

    @property
    def by_slice(self) -> bool:
        return isinstance(self, IndexAddGrad)

    def check(self, dtype: str) -> None:
        _check(self.by_slice, self.grad.shape, self.index.shape, self.shape, self.axis)

    def result(self) -> ShapeDtype:
        return ShapeDtype(self.shape, self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        pairing = _pair(planner, self.by_slice, self.grad.shape, self.index, result, self.axis)
        if pairing.source.size < result.size:
            planner.backend.convert(Convert(result, planner.constant(0, result.shape)))
        planner.backend.gather(
            Gather(pairing.arrange(pairing.source), pairing.arrange(self.grad), pairing.keys)
        )

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        add = IndexAdd if self.by_slice else ScatterAdd
        return {"grad": on.apply(add(on.zeros(shape_dtype(self.grad)), self.index, grads[0], self.axis))}

    def vmap(self, batch: Batch) -> Array:
        shape = _at_least_1d(self.shape)
        index, by_slice = _batch_index(batch, self.index, self.by_slice, shape, self.axis)
        read = IndexAddGrad if by_slice else ScatterAddGrad
        return batch.on.apply(
            read(_each(batch, self.grad), index, (batch.size, *shape), self.axis + 1, self.dtype)
        )


class IndexAddGrad(_ReadingBack, counts_as="index_put_grad"):
    pass


class ScatterAddGrad(_ReadingBack, counts_as="index_put_grad"):
    pass
