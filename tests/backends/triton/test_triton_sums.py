"""Long rows, the two ways of summing, and the parts of the plans that few operators reach."""

import itertools

import numpy as np
import pytest
from on_device import DEVICE, check, check_plan, on_triton
from support import KINDS, assert_same_bits, lay_out, make_data, reference, to_torch

import roundonce as ro
from roundonce._backends.triton import launch, sums
from roundonce._core.dtypes import FLOAT_TYPES
from roundonce._core.plans import NO_ROW, Keys, Reduce, Scatter
from roundonce._ops.base.running import run
from roundonce._ops.unrounded import Rounded, Unrounded

FLOATS = [dtype.name for dtype in FLOAT_TYPES]


@pytest.fixture
def unproved(monkeypatch):
    """Collects, for each launch of the fast kernel, which of its programs were left to the slow one."""
    flags = []

    def spy(kernel, programs, device, *arguments, **constants):
        launch.launch(kernel, programs, device, *arguments, **constants)
        if kernel is sums.sum_in_pairs:
            flags.extend(arguments[-1].tolist())

    monkeypatch.setattr(sums, "launch", spy)
    return flags


@pytest.mark.usefixtures("short_pieces")
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [("bfloat16", kind) for kind in KINDS]
    + [("float16", "special"), ("float32", "normal"), ("float64", "normal"), ("int64", "any bits")],
)
def test_long_rows_in_pieces(dtype, kind):
    x = make_data(np.random.default_rng(0), kind, 2400, dtype)
    rows, ids = x[:600].reshape(-1, 5), np.repeat([0, 1, 2, 4, 5], [3, 45, 17, 54, 1])
    check(ro.mean, x)
    check(ro.index_add, rows[:6].copy(), ids, rows)


def unrounded(x, axis, factor=None):
    return run(Unrounded(x, factor, axis))


@pytest.mark.usefixtures("short_pieces")
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [("bfloat16", kind) for kind in ("normal", "whole range", "special")]
    + [("float64", "normal"), ("int64", "any bits")],
)
def test_unrounded_sums(dtype, kind):
    x = make_data(np.random.default_rng(0), kind, (150, 9), dtype)
    check(unrounded, x[:6].reshape(3, 2, 9), (1,))
    check(unrounded, x, (0,))
    check(unrounded, x, (0, 1))


def test_unrounded_sums_at_the_edges():
    largest = np.finfo("float64").max
    check(unrounded, np.array([[largest, 1], [largest, 2.0**-60], [1, -(2.0**-130)]]), (0,))
    check(unrounded, np.ones((0, 2)), (0,))
    check(unrounded, np.ones((2, 0)), (0,))
    x, factor = make_data(np.random.default_rng(0), "whole range", (2, 3, 5), "float32")
    check(unrounded, x, (1,), factor)
    check(lambda *arrays: run(Rounded(*arrays, 7, "float16")), x.astype(float), np.array([1, 2.0**-60, 1]))


def test_long_rows_at_their_real_length():
    rng = np.random.default_rng(0)
    grad, ids = make_data(rng, "normal", (700, 40), "bfloat16"), np.minimum(rng.zipf(1.5, 700), 30)
    check(ro.embedding_grad, grad, ids, 31)
    check(ro.sum, grad, 0)
    check(ro.sum, grad)


@pytest.mark.parametrize(
    ("terms", "is_redone"),
    [([256, 1, 2.0**-100], 0), ([2.0**100, 256, 1, 2.0**-100, -(2.0**100)], 1), ([3e38, 3e38, -3e38], 1)],
)
def test_only_what_pairs_cannot_prove_is_redone_even_in_place(unproved, terms, is_redone):
    x, source = np.zeros((1, 40), "bfloat16"), np.tile(np.array(terms[1:], "bfloat16")[:, None], 40)
    x[:] = terms[0]
    ids = np.zeros(len(source), int)
    expected = reference(ro.index_add, x, ids, source)
    total = to_torch(x, DEVICE)
    with on_triton():
        ro.index_add(total, *to_torch((ids, source), DEVICE), out=total)
    assert_same_bits(total, expected)
    assert unproved == [is_redone]


@pytest.mark.parametrize("count", [3, 2**37 + 1, 2**46 - 1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_quotients_by_huge_divisors(count, dtype):
    scales = np.array([1, 2.0**-40, 2.0**-90], dtype)
    terms = make_data(np.random.default_rng(0), "normal", (500, 3), dtype) * scales
    check_plan(lambda view: Reduce(view(np.empty(500)), view(terms), count))


def check_products(a, b, rank, dtype, divisor=1):
    """Sum the products over all but the first `rank` axes."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    out = np.ones(shape[:rank], dtype)
    check_plan(
        lambda view: Reduce(view(out), view(a).broadcast_to(shape), divisor, view(b).broadcast_to(shape))
    )


@pytest.mark.parametrize(("seed", "types"), list(enumerate(itertools.product(FLOATS, FLOATS))), ids=str)
def test_products_of_every_two_types(seed, types):
    rng = np.random.default_rng(seed)
    # Each row has one kind of data. The first few alone are summed in pairs.
    a, b = (np.stack([make_data(rng, kind, (4, 3), dtype) for kind in KINDS]) for dtype in types)
    check_products(a, b, 2, rng.choice(FLOATS))
    check_products(a[:2], b[:2], 2, types[0], divisor=3)


@pytest.mark.usefixtures("short_pieces")
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "rank"),
    [
        ((5, 1, 40), (1, 9, 40), 2),  # a matrix product
        ((3, 1, 7), (1, 20, 7), 2),
        ((2, 5, 3, 4), (2, 1, 3, 1), 1),
        ((1300,), (1300,), 0),  # in pieces
        ((9, 150), (9, 150), 1),
        ((6,), (6,), 1),  # nothing to sum
        ((), (), 0),
        ((3, 0), (3, 0), 1),
    ],
)
def test_products_whose_factors_differ_in_layout(a_shape, b_shape, rank, dtype):
    rng = np.random.default_rng(0)
    a, b = make_data(rng, "normal", a_shape, dtype), make_data(rng, "normal", b_shape, dtype)
    check_products(a, lay_out(b, "sliced"), rank, dtype)
    check_products(lay_out(a, "transposed"), b, rank, dtype)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([0, 1], [np.inf, 1]),
        ([np.inf, 1], [-(2.0**-149), 1]),
        ([2.0**100, 2.0**100, 1], [2.0**100, -(2.0**100), 3]),  # products overflow float32
        ([2.0**-75, 2.0**-149], [2.0**-75, 2.0**-149]),  # the least one breaks a tie
        ([1 + 2.0**-23, -1], [1 - 2.0**-23, 1]),
    ],
)
def test_products_at_the_edges_of_float32(a, b):
    check_products(np.float32(a), np.float32(b), 0, "float32")


@pytest.mark.usefixtures("short_pieces")
@pytest.mark.parametrize("form", ["sum", "weighted onto a base", "mean"])
@pytest.mark.parametrize(
    ("dtype", "kind", "table_shape", "keys_shape"),
    [
        ("bfloat16", "normal", (7, 5), (6, 15)),
        ("float8_e4m3fn", "special", (200, 2, 3), (9,)),
        ("float32", "whole range", (3,), (70,)),
        ("float64", "normal", (4, 3), (1,)),
        ("float16", "normal", (4, 3), (0,)),
    ],
)
def test_scatters_that_read_rows_by_key(dtype, kind, table_shape, keys_shape, form):
    rng = np.random.default_rng(1)
    table = lay_out(make_data(rng, kind, table_shape, dtype), "transposed")
    base, weights = (make_data(rng, "normal", shape, dtype) for shape in [(4, *table_shape[1:]), keys_shape])
    keys = rng.choice([NO_ROW, 0, 0, 0, 1, 3], keys_shape)
    rows = np.where(keys == NO_ROW, NO_ROW, rng.integers(len(table), size=keys_shape)).astype(np.int32)

    def plan(view):
        def as_keys(array, bound):
            return Keys(view(array.ravel()).restride(array.shape, array.strides), bound)

        is_weighted = form.startswith("weighted")
        return Scatter(
            view(np.ones_like(base)),
            view(base) if is_weighted else None,
            view(table),
            as_keys(keys, 4),
            "mean" if form == "mean" else "sum",
            view(weights) if is_weighted else None,
            as_keys(rows, len(table)),
        )

    check_plan(plan)
