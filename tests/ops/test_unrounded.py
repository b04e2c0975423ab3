"""An unrounded sum's parts add up to it exactly, and are the same on every back end."""

from fractions import Fraction

import numpy as np
import pytest
from support import FLOATS, KINDS, assert_same_bits, lay_out, make_data, reference, threads

import roundonce as ro
from roundonce._ops.base.running import run
from roundonce._ops.unrounded import Rounded, Unrounded

LARGEST = np.finfo("float64").max


def parts(x, axis=(0,), factor=None):
    return run(Unrounded(x, factor, axis))


def check(*args):
    assert_same_bits(parts(*args), reference(parts, *args))


def test_each_part_is_the_rounding_of_what_is_left(backend):
    x = np.array([[1, 1, 3, 0], [2.0**-53, 2.0**-53, 4, 0], [0, 2.0**-200, 0, -0.0]])
    expected = [[1, 1 + 2.0**-52, 7, 0], [2.0**-53, -(2.0**-53), 0, 0], [0, 2.0**-200, 0, 0]]
    assert_same_bits(parts(x), np.array(expected))


def test_what_is_not_finite_is_the_only_part(backend):
    x = np.array([[np.inf, np.inf, LARGEST, LARGEST], [1e-9, -np.inf, LARGEST, LARGEST], [1, 1, 1, -LARGEST]])
    assert_same_bits(parts(x), np.array([[np.inf, np.nan, np.inf, LARGEST]]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_most_parts_that_a_type_can_need(backend, dtype):
    exponents = range(1023, -1075, -54) if dtype == "float64" else range(127, -134, -54)
    x = np.array([2.0**each for each in exponents])
    assert_same_bits(parts(x.astype(dtype)), x)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_empty_arrays(backend, shape):
    assert_same_bits(parts(np.ones(shape)), np.zeros((1, shape[1])))


@pytest.mark.parametrize("dtype", [*FLOATS[:4], "int64", "bool"])
def test_hard_data_in_short_and_long_rows(dtype):
    rng = np.random.default_rng(0)
    for kind in KINDS if dtype in FLOATS else ["small", "any bits"]:
        for shape, axis in [((5, 40), (0,)), ((600, 2), (0,)), ((3, 70), (1,)), ((4, 9, 3), (0, 2))]:
            check(lay_out(make_data(rng, kind, shape, dtype), rng.choice(["dense", "transposed"])), axis)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sums_of_products(dtype):
    rng = np.random.default_rng(0)
    for kind in KINDS:
        for axis in (0,), (1,):
            check(make_data(rng, kind, (40, 9), dtype), axis, make_data(rng, kind, (40, 1), dtype))


@pytest.mark.parametrize("shape", [(300_000,), (30_000, 16)])
def test_a_row_that_threads_share(shape):
    rng = np.random.default_rng(0)
    for spread in 0, 40, 120:
        whole = rng.integers(-255, 256, shape)
        exponents = rng.integers(-spread, spread + 1, shape)
        with threads(3):
            found = parts(np.ldexp(whole, exponents).astype("bfloat16"))
        exact = (whole.astype(object) << (exponents + spread).astype(object)).sum(0)
        assert np.all(np.frompyfunc(Fraction, 1, 1)(found).sum(0) * 2**spread == exact)


def test_any_split_rounds_to_the_bits_of_the_whole(backend):
    rng = np.random.default_rng(0)
    for kind in KINDS:
        x = make_data(rng, kind, (30, 4), "bfloat16")
        joined = np.concatenate([parts(each) for each in np.split(x, [7, 7, 20])])
        assert_same_bits(run(Rounded(joined, None, 30, "bfloat16")), ro.mean(x, 0))


@pytest.mark.parametrize("types", [("float64", "float32"), ("float32", "float64"), ("int8", "float32")])
def test_products_that_float64_may_not_hold_are_refused(types):
    with pytest.raises(TypeError):
        parts(np.ones(3, types[0]), (0,), np.ones(3, types[1]))
