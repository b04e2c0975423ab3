"""Each operator's valid calls, declared once as a function of a `Maker`, beside its meaning in NumPy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from support import FLOATS, INDEX_TYPES, INTEGERS, KINDS, LAYOUTS, TYPES, lay_out, make_data

import roundonce as ro

# On both sides of the vector widths, and of the sizes of a block, a tile and a strip.
_EXTENTS = [0, *[1, 2, 3, 5] * 3, 7, 8, 9, 16, 31, 32, 33, 45, 70, 513, 1100, 2049, 4100]


class Case(NamedTuple):
    function: Callable
    args: tuple
    keywords: dict
    meaning: Callable  # computes the result from small integers, in NumPy's float64

    def run(self, **keywords):
        return self.function(*self.args, **self.keywords, **keywords)


class Maker:
    def __init__(self, seed, dtype, kind, most_elements):
        self.rng = np.random.default_rng(seed)
        self.dtype, self.kind, self.most_elements = dtype, kind, most_elements

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, rank=None):
        rank = self.pick([0, 1, 1, 2, 2, 2, 3, 3, 4]) if rank is None else rank
        while (
            math.prod(filter(None, shape := tuple(self.pick(_EXTENTS) for _ in range(rank))))
            > self.most_elements
        ):
            pass
        return shape

    def arrange(self, array):
        array = lay_out(array, self.pick([*LAYOUTS, "dense", "dense"]))
        if array.ndim and self.rng.random() < 0.15:  # broadcast, and so read-only
            axis = self.rng.integers(array.ndim)
            return np.broadcast_to(array[(slice(None),) * axis + (slice(1),)], array.shape)
        return array

    def data(self, shape, dtype=None):
        return self.arrange(make_data(self.rng, self.kind, shape, dtype or self.dtype))

    def ids(self, shape, extent, wraps=False):
        dtype = self.pick([name for name in INDEX_TYPES if np.iinfo(name).max >= extent])
        low = -extent if wraps and dtype.startswith("int") else 0
        ids = np.asarray(self.rng.integers(low, max(extent, 1), shape))
        if self.rng.random() < 0.3:  # one row takes most terms
            ids = np.where(self.rng.random(shape) < 0.9, extent // 2, ids)
        return self.arrange(ids.astype(dtype))

    def axes(self, rank):
        some = [
            int(axis) - rank * self.pick([0, 1]) for axis in self.rng.permutation(rank) if self.pick([0, 1])
        ]
        return self.pick([None, tuple(some), *some])

    def sum_type(self):
        if self.kind == "small":
            return "float64"
        return self.pick([None, None, None, *(FLOATS if self.dtype in FLOATS else TYPES)])

    def mean_type(self):
        return "float64" if self.kind == "small" else self.pick([None, None, None, *FLOATS])

    def any_type(self):
        return "float64" if self.kind == "small" else self.pick(TYPES)

    def addend_type(self):
        if self.kind == "small" or self.pick([0, 1]):
            return self.dtype
        return self.pick(TYPES if self.dtype in FLOATS else [*INTEGERS, "bool"])


def wide(array):
    return np.array(array, np.float64)


def added_at(x, index, values):
    result = wide(x)
    np.add.at(result, index, wide(values))
    return result


def cast(make):
    x = make.data(make.shape())
    return Case(ro.cast, (x, make.any_type()), {}, lambda: wide(x))


def _reduction(make):
    shape = make.shape()
    axis, keepdims = make.axes(len(shape)), make.pick([False, True])
    kept = np.zeros(shape).sum(axis, keepdims=True).shape
    terms = math.prod(shape[each] for each in (range(len(shape)) if axis is None else np.atleast_1d(axis)))
    return shape, {"axis": axis, "keepdims": keepdims}, kept, terms


def sum(make):
    shape, how, _, _ = _reduction(make)
    x = make.data(shape)
    return Case(ro.sum, (x,), {**how, "dtype": make.sum_type()}, lambda: wide(x).sum(**how))


def mean(make):
    shape, how, _, terms = _reduction(make)
    x = make.data(shape)
    return Case(ro.mean, (x,), {**how, "dtype": make.mean_type()}, lambda: wide(x).sum(**how) / terms)


def _reduction_grad(make, function, dtype):
    shape, how, kept, terms = _reduction(make)
    grad = make.data(np.zeros(shape).sum(**how).shape)
    divisor = terms if function is ro.mean_grad else 1
    meaning = lambda: np.broadcast_to(wide(grad).reshape(kept) / divisor, shape)  # noqa: E731
    return Case(function, (grad, shape), {**how, "dtype": dtype}, meaning)


def sum_grad(make):
    return _reduction_grad(make, ro.sum_grad, make.any_type())


def mean_grad(make):
    return _reduction_grad(make, ro.mean_grad, make.mean_type())


def _lookup(make):
    *ids_shape, width = make.shape(make.pick([1, 2, 2, 3]))
    rows = make.pick([1, 2, 3, 17, *[300] * (width < 50)])
    padding = make.pick([None, None, 0, -1, rows // 2])
    ids = make.ids(tuple(ids_shape), rows)
    counts = np.ones(ids.shape, bool) if padding is None else ids != padding % rows
    return ids, rows, width, padding, counts


def embedding(make):
    ids, rows, width, padding, counts = _lookup(make)
    weight, zeroes = make.data((rows, width)), make.pick([False, True])
    keywords = {"padding_idx": padding, "zero_padding": zeroes}
    return Case(
        ro.embedding, (ids, weight), keywords, lambda: wide(weight)[ids] * (counts | (not zeroes))[..., None]
    )


def embedding_grad(make, function=ro.embedding_grad):
    ids, rows, width, padding, counts = _lookup(make)
    grad = make.data((*ids.shape, width))

    def meaning():
        dense = added_at(np.zeros((rows, width)), ids[counts], grad[counts])
        return (
            dense
            if function is ro.embedding_grad
            else (np.unique(ids[counts]), dense[np.unique(ids[counts])])
        )

    return Case(function, (grad, ids, rows), {"padding_idx": padding, "dtype": make.sum_type()}, meaning)


def embedding_sparse_grad(make):
    return embedding_grad(make, ro.embedding_sparse_grad)


def _try_indices(make, shape):
    has_mask = make.rng.random() < 0.3
    index_shape = () if has_mask else make.shape(make.pick([0, 1, 1, 1, 2]))
    indices, axis = [], 0
    while axis < len(shape) and (not indices or make.pick([0, 1, 1])):
        span = 1
        if make.rng.random() < 0.3 or shape[axis] == 0:
            indices.append(slice(None))
        elif has_mask:
            span, has_mask = make.pick(range(len(shape) - axis + 1)), False
            indices.append(
                make.arrange(np.asarray(make.rng.random(shape[axis : axis + span]) < make.pick([0, 0.5, 1])))
            )
        else:
            own_shape = tuple(make.pick([n, n, 1]) for n in index_shape)[make.pick([0, 0, 1]) :]
            indices.append(make.ids(own_shape, shape[axis], wraps=True))
        axis += span
    return tuple(indices)


def _selection(make):
    """Return a shape, indices into it, the flat positions that they select, and a value's shape."""
    while True:
        shape = make.shape()
        indices = _try_indices(make, shape)
        cells = np.asarray(np.arange(math.prod(shape)).reshape(shape)[indices])
        if cells.size <= make.most_elements:
            break
    value_shape = make.pick([cells.shape, tuple(make.pick([n, 1]) for n in cells.shape)[make.pick([0, 1]) :]])
    return shape, indices, cells, value_shape


def index_put(make):
    shape, indices, cells, value_shape = _selection(make)
    accumulate = make.pick([False, True, True])
    x = make.data(shape)
    value = make.data(
        value_shape, make.addend_type() if accumulate or make.kind == "small" else make.any_type()
    )

    def meaning():
        result, values = wide(x).ravel(), np.broadcast_to(wide(value), cells.shape).ravel()
        if accumulate:
            return added_at(result, cells.ravel(), values).reshape(shape)
        for cell, number in zip(cells.flat, values, strict=True):
            result[cell] = number
        return result.reshape(shape)

    return Case(ro.index_put, (x, indices, value), {"accumulate": accumulate}, meaning)


def index_put_grad(make):
    shape, indices, cells, value_shape = _selection(make)
    grad, accumulate = make.data(shape), make.pick([False, True])

    def meaning():
        x_grad, selected = wide(grad).ravel(), wide(grad).ravel()[cells.ravel()]
        if not accumulate:
            winners = {cell: place for place, cell in enumerate(cells.flat)}
            selected *= [winners[cell] == place for place, cell in enumerate(cells.flat)]
            x_grad[cells.ravel()] = 0
        owners = np.broadcast_to(np.arange(math.prod(value_shape)).reshape(value_shape), cells.shape)
        value_grad = added_at(np.zeros(math.prod(value_shape)), owners.ravel(), selected)
        return x_grad.reshape(shape), value_grad.reshape(value_shape)

    keywords = {"accumulate": accumulate, "value_dtype": make.sum_type()}
    return Case(ro.index_put_grad, (grad, indices, value_shape), keywords, meaning)


def _tiling(make):
    both = make.shape(make.pick([0, 2, 2, 4, 6]))
    shape, reps = both[::2], both[1::2]
    return make.pick([(shape, reps), (shape[1:], reps), (shape, reps[1:])])


def tile(make):
    shape, reps = _tiling(make)
    x = make.data(shape)
    return Case(ro.tile, (x, reps), {}, lambda: np.tile(wide(x), reps))


def tile_grad(make):
    shape, reps = _tiling(make)
    owners = np.tile(np.arange(math.prod(shape)).reshape(shape), reps)
    grad = make.data(owners.shape)
    meaning = lambda: added_at(np.zeros(math.prod(shape)), owners, grad).reshape(shape)  # noqa: E731
    return Case(ro.tile_grad, (grad, shape, reps), {"dtype": make.sum_type()}, meaning)


def _along_axis(make):
    shape = make.shape(make.pick([1, 2, 2, 3]))
    axis, extent = make.pick(range(len(shape))), make.pick([1, 2, 5])
    return shape, axis, (*shape[:axis], extent, *shape[axis + 1 :])


def index_add(make):
    shape, axis, x_shape = _along_axis(make)
    x, index, source = (
        make.data(x_shape),
        make.ids(shape[axis], x_shape[axis]),
        make.data(shape, make.addend_type()),
    )
    meaning = lambda: added_at(x, (slice(None),) * axis + (index,), source)  # noqa: E731
    return Case(ro.index_add, (x, index, source), {"axis": axis - make.pick([0, len(shape)])}, meaning)


def scatter_add(make):
    shape, axis, x_shape = _along_axis(make)
    x = make.data(tuple(n + make.pick([0, 0, 1]) for n in x_shape))
    source = make.data(tuple(n + make.pick([0, 0, 1]) for n in shape), make.addend_type())
    index = make.ids(shape, x_shape[axis])

    def meaning():
        own = tuple(np.indices(shape))
        return added_at(x, (*own[:axis], index, *own[axis + 1 :]), source[own])

    return Case(ro.scatter_add, (x, index, source), {"axis": axis}, meaning)


def _segments(make):
    shape = make.shape(make.pick([1, 2, 2, 3]))
    count = make.pick([1, 2, 7, *[200] * (math.prod(shape[1:]) < 50)])
    data, ids = make.data(shape), make.ids(shape[0], count)

    def total(factors):
        return added_at(np.zeros((count, *shape[1:])), ids, (wide(data).T * wide(factors)).T)

    return (data, ids, count), total


def segment_sum(make):
    args, total = _segments(make)
    if make.pick([0, 1]):
        return Case(ro.segment_sum, args, {"dtype": make.sum_type()}, lambda: total(1))
    weights = make.data(args[1].shape, make.pick(FLOATS))
    return Case(ro.segment_sum, args, {"weights": weights, "dtype": make.mean_type()}, lambda: total(weights))


def segment_mean(make):
    (data, ids, count), total = _segments(make)
    sizes = np.maximum(np.bincount(ids.astype(int), minlength=count), 1)
    return Case(
        ro.segment_mean, (data, ids, count), {"dtype": make.mean_type()}, lambda: (total(1).T / sizes).T
    )


def cases(operator, dtypes=TYPES, kinds=KINDS, most_elements=9000):
    makers = st.builds(
        Maker, st.integers(0, 2**32), st.sampled_from(dtypes), st.sampled_from(kinds), st.just(most_elements)
    )
    return makers.map(globals()[operator])
