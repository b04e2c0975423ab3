"""The cases of matmul and vecdot, and of their gradients."""

from typing import Any

import numpy as np

import roundonce as ro
from roundonce._core.arguments import Shape
from roundonce._ops.products import Contraction
from roundonce._ops.scaled import ScaledContraction
from roundonce.testing._cases.columns import factors
from roundonce.testing._cases.record import Form, Record, internal
from roundonce.testing._data import Array
from roundonce.testing._generator import Case, CaseGenerator, wide

_contraction, _scaled = internal(Contraction), internal(ScaledContraction)


def _operands(make: CaseGenerator, a_shape: Shape, b_shape: Shape) -> tuple[Array, Array, str | None]:
    a, b = make.data(a_shape), make.data(b_shape, make.pick([make.dtype, make.float_type()]))
    has_no_default = a.dtype != b.dtype and a.itemsize == b.itemsize
    return a, b, make.float_type() if has_no_default else make.mean_type()


def _addend(make: CaseGenerator, shape: Shape) -> Any:
    return make.pick([None, make.data(make.broadcastable(shape), make.float_type())])


def _plus(product: Array, add: Array | None) -> Array:
    return np.asarray(product if add is None else product + wide(add))


def _matmul(make: CaseGenerator) -> Case:
    *batch, rows, depth, columns = make.shape(make.pick([3, 3, 4, 5]))
    a_shape, b_shape = (
        make.pick([(depth,), *[make.broadcastable(tuple(batch)) + matrix] * 5])
        for matrix in [(rows, depth), (depth, columns)]
    )
    a, b, dtype = _operands(make, a_shape, b_shape)
    add = _addend(make, np.shape(np.zeros(a_shape) @ np.zeros(b_shape)))
    return Case(ro.matmul, (a, b), {"add": add, "dtype": dtype}, lambda: _plus(wide(a) @ wide(b), add))


def _vecdot(make: CaseGenerator) -> Case:
    depth, *others = make.shape(make.pick([1, 2, 2, 3]))
    shapes = [list(make.broadcastable(tuple(others))) for _ in range(2)]
    rank = min(map(len, shapes)) + 1
    axis = make.pick(range(-rank, rank))
    for shape in shapes:
        shape.insert(axis % (len(shape) + 1), depth)
    a, b, dtype = _operands(make, tuple(shapes[0]), tuple(shapes[1]))
    how: dict[str, Any] = {"axis": axis, "keepdims": make.pick([False, True])}
    return Case(
        ro.vecdot, (a, b), {**how, "dtype": dtype}, lambda: np.asarray(np.vecdot(wide(a), wide(b), **how))
    )


def _contract(make: CaseGenerator) -> Case:
    extents = make.shape(make.pick([2, 3, 4, 5]))
    labels = [
        tuple(int(each) for each in make.rng.permutation(len(extents)) if make.pick([0, 1, 1]))
        for _ in range(3)
    ]
    a_shape, b_shape, shape = (tuple(make.pick([extents[each]] * 3 + [1]) for each in own) for own in labels)
    a, b, dtype = _operands(make, a_shape, b_shape)
    add = _addend(make, shape)

    def meaning() -> Array:
        kept = [label for label, extent in zip(labels[2], shape, strict=True) if extent != 1]
        total = np.einsum(wide(a), labels[0], wide(b), labels[1], np.ones(shape), labels[2], kept)
        return _plus(np.reshape(total, shape), add)

    fields = dict(zip(["a_labels", "b_labels", "result_labels"], labels, strict=True))
    keywords = {"add": add, "dtype": dtype or make.dtype, **fields, "shape": shape, "operator": "matmul"}
    return Case(_contraction, (a, b), keywords, meaning)


def _scale(make: CaseGenerator) -> Case:
    plain = _contract(make)
    alpha, beta = (make.pick([0.0, 1.0, -3.0, 1 + 2.0**-23]) for _ in range(2))
    return Case(_scaled, plain.args, {**plain.keywords, "alpha": alpha, "beta": beta})


def _squares_by_batch(x: Array, ids: Array) -> tuple[Any, ...]:
    """Sum over two axes that do not merge, as the gradient of a weight that a batch shares may."""
    pair = np.stack([x, np.zeros_like(x)], 1).swapaxes(0, 1)
    return pair, pair, None, x.dtype.name, (0, 1, 2), (0, 1, 3), (2, 3), (x.shape[1],) * 2, "matmul"


def _dots(other: str) -> dict[str, str]:
    calls = {"numpy": "np.vecdot", "jax": "jax.numpy.vecdot", "paddle": "paddle.linalg.vecdot"}
    stock = {name: f"{call}(x, {other}, axis=0)" for name, call in calls.items()}
    return {**stock, "torch": f"torch.linalg.vecdot(x, {other}, dim=0)"}


RECORDS = [
    Record(
        "matmul",
        _matmul,
        [
            Form(
                ro.matmul,
                lambda x, _: (np.ones((1, len(x)), x.dtype), x),
                {"": "one_row @ x"},
                "sum",
                variant="sums",
            ),
            Form(ro.matmul, lambda x, _: (x.T, x), {"": "columns @ x"}, variant="squares", data=factors),
        ],
        lambda x, _: ro.matmul(x, x.T[None], add=x[:, 0]),
    ),
    Record(
        "vecdot",
        _vecdot,
        [
            Form(ro.vecdot, lambda x, _: (x, np.ones_like(x), 0), _dots("ones"), "sum", variant="sums"),
            Form(ro.vecdot, lambda x, _: (x, x, 0), _dots("x"), variant="squares", data=factors),
        ],
        lambda x, _: ro.vecdot(x, x[:, :1], 0, keepdims=True),
    ),
    Record("contraction", _contract, [Form(_contraction, _squares_by_batch, data=factors)]),
    Record(
        "scaled_contraction",
        _scale,
        [Form(_scaled, lambda x, ids: (*_squares_by_batch(x, ids), 3.0, 1.0), data=factors)],
        has_meaning=False,
    ),
]
