"""NumPy's indices go with any framework's data."""

import jax
import numpy as np
import pytest
import torch
from cases import cases
from frameworks import Call, Jax, Paddle, PyTorch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits

import roundonce as ro
from roundonce._ops.base.kinds import Kind
from roundonce._ops.base.operation import OPERATIONS


def index_names(operator):
    return {name for name, kind in OPERATIONS[operator].kinds.items() if kind in (Kind.INDEX, Kind.INDICES)}


@pytest.fixture(autouse=True)
def _every_type_without_compiling():
    with jax.enable_x64(True), ro.use(backend="reference"):
        yield


@pytest.mark.parametrize("framework", [PyTorch, Paddle, Jax])
@pytest.mark.parametrize("operator", list(filter(index_names, ro.supported())))
@settings(max_examples=5)
@given(data=st.data())
def test_results_and_gradients_are_those_of_the_frameworks_own_indices(framework, operator, data):
    call = Call(data.draw(cases(operator, ["float32"], ["normal"], most_elements=40)))
    own = list(map(framework.array, call.arrays))
    mixed = [
        array if name in index_names(operator) else converted
        for name, array, converted in zip(call.names, call.arrays, own, strict=True)
    ]
    both = call.there_and_back(framework)
    assert all(isinstance(each, framework.array_class) for each in call(*mixed))
    assert_same_bits(both(*mixed), both(*own))


def test_a_gradient_ignores_later_changes_to_the_indices():
    table, ids = torch.ones(2, 1, requires_grad=True), np.array([1, 1])
    rows = ro.embedding(ids, table)
    ids[:] = 0
    rows.sum().backward()
    assert table.grad.tolist() == [[0], [2]]


@pytest.mark.parametrize(
    ("error", "message", "ids"),
    [
        (TypeError, "ids must hold integers", np.zeros(1)),
        (TypeError, "ids: type object", np.zeros(1, object)),
        (TypeError, "ids is a masked array", np.ma.array([0])),
        (TypeError, "foreign byte order", np.zeros(1, ">i4")),
        (IndexError, "ids: index 2", np.array([2])),
        (MemoryError, "limit", np.broadcast_to(0, (2**50,))),
    ],
)
def test_bad_ones_get_the_usual_errors(error, message, ids):
    with pytest.raises(error, match=message):
        ro.embedding(ids, torch.ones(2, 1))


@pytest.mark.parametrize(
    "indices",
    [
        (...,),
        (..., 1),
        ([1, 0], ..., slice(None, None, -2)),
        (..., [[True, False, True, True]] * 3),
        (0, ..., [2, 3]),
    ],
)
def test_an_ellipsis_means_what_it_does_in_numpy(backend, indices):
    expected = np.zeros((2, 3, 4))
    value = 1.0 + np.arange(expected[indices].size).reshape(expected[indices].shape)
    result = ro.index_put(expected, indices, value)
    expected[indices] = value
    assert_same_bits(result, expected)
