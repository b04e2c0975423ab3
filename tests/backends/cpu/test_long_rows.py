"""Formulas of rows that are taken a piece at a time."""

import numpy as np
from support import assert_same_bits

from roundonce._backends.cpu import long_rows
from roundonce._ops.base.running import plan_and_run
from roundonce._ops.layers.lengths import vector_norm
from roundonce._ops.layers.norms import layer_norm
from roundonce._ops.layers.softmax import softmax


def test_the_bits_are_those_of_whole_rows(monkeypatch):
    x = np.random.default_rng(0).normal(size=(2, 3, 50)).astype(np.float32)
    x[0, 0, [1, 45]], x[0, 1, 30], x[0, 2], x[1, 0, 49] = (2**60, -(2**60)), np.nan, -0.0, -np.inf
    norms = [vector_norm(x, order, [2], "float32") for order in (0, 3, -np.inf)]
    calls = [*norms, norms[1].pulled("x", x[..., 0]), vector_norm(x[1, 1:], 1, [0, 1], "bfloat16")]
    calls += [softmax(x), layer_norm(x, x[1, 1], x[1, 2])]
    expected = tuple(map(plan_and_run, calls))
    monkeypatch.setattr(long_rows, "_LONG", 20)
    monkeypatch.setattr(long_rows, "_PIECE", 16)
    assert_same_bits(tuple(map(plan_and_run, calls)), expected)
