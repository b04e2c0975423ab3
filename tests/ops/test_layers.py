"""The layers' accuracy, and that a row depends on nothing but what it sees."""

import contextlib
import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_same_bits
from torch.nn import functional

import roundonce as ro
from roundonce import nn
from roundonce._core.formulas import FUNCTIONS
from roundonce.torch import patch, reproducible

TYPES = [torch.float32, torch.bfloat16, torch.float16]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def with_gradients(function, arrays, grad=None):
    tracked = [each.detach().requires_grad_() for each in arrays]
    result = function(*tracked)
    grad = normal(*result.shape, seed=9).bfloat16() if grad is None else grad
    return result.detach(), *torch.autograd.grad(result, tracked, grad.to(result.dtype))


LABELS = torch.arange(200).masked_fill(torch.arange(200) % 7 == 0, -100)
SEES = (normal(2, 1, 40, 50) > -1) | torch.eye(40, 50, dtype=torch.bool)
ROWS, WEIGHTS = 3 * normal(200, 300), [normal(300, seed=seed) for seed in range(2)]
HEADS = [normal(2, 4, 40, 16), normal(2, 2, 50, 16), normal(2, 2, 50, 24)]


def _attention(**keywords):
    return lambda *arrays: functional.scaled_dot_product_attention(*arrays, enable_gqa=True, **keywords)


def _stock_attention(*arrays, mask):
    return functional.scaled_dot_product_attention(*arrays, mask)


def _loss(**keywords):
    return (
        lambda x: nn.cross_entropy(x, LABELS, **keywords),
        lambda x: functional.cross_entropy(x, LABELS, **keywords),
        [ROWS],
    )


def _layer_norm(x, *weights):
    return functional.layer_norm(x, [300], *weights)


# Ours, PyTorch's, and their arrays.
LAYERS = {
    "softmax": (nn.softmax, lambda x: x.softmax(-1), [ROWS]),
    "softmax down columns": (lambda x: nn.softmax(x, 0), lambda x: x.softmax(0), [ROWS]),
    "log_softmax": (nn.log_softmax, lambda x: x.log_softmax(-1), [ROWS]),
    "logsumexp": (nn.logsumexp, lambda x: x.logsumexp(-1), [ROWS]),
    "layer_norm": (nn.layer_norm, _layer_norm, [ROWS, *WEIGHTS]),
    "layer_norm with a large offset": (nn.layer_norm, _layer_norm, [ROWS + 1000, *WEIGHTS]),
    "rms_norm": (
        nn.rms_norm,
        lambda x, weight: functional.rms_norm(x, [300], weight, 1e-6),
        [ROWS, WEIGHTS[0]],
    ),
    "gelu": (nn.gelu, functional.gelu, [ROWS]),
    "gelu by tanh": (
        lambda x: nn.gelu(x, approximate="tanh"),
        lambda x: functional.gelu(x, approximate="tanh"),
        [ROWS],
    ),
    "silu": (nn.silu, functional.silu, [ROWS]),
    "cross_entropy": _loss(reduction="none"),
    "smoothed cross_entropy": _loss(reduction="none", label_smoothing=0.1),
    "attention": (nn.attention, _attention(), HEADS),
    "causal attention": (
        lambda *arrays: nn.attention(*arrays, causal=True),
        _attention(is_causal=True),
        HEADS,
    ),
    "masked attention": (
        lambda *arrays: nn.attention(*arrays, mask=SEES, scale=0.5),
        _attention(attn_mask=SEES, scale=0.5),
        HEADS,
    ),
    "biased attention": (
        lambda q, k, v, bias: nn.attention(q, k, v, mask=bias),
        lambda q, k, v, bias: _attention(attn_mask=bias)(q, k, v),
        [*HEADS, normal(4, 1, 50)],
    ),
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", LAYERS)
def test_errors_are_at_most_half_as_large_again_as_pytorchs(name, dtype):
    ours, stock, arrays = LAYERS[name]
    arrays = [each.to(dtype) for each in arrays]
    truths = with_gradients(stock, [each.double() for each in arrays])
    for own, theirs, truth in zip(
        with_gradients(ours, arrays), with_gradients(stock, arrays), truths, strict=True
    ):
        assert own.dtype == dtype
        assert (own - truth).norm() <= 1.5 * (theirs - truth).norm()


GRADIENTS = {
    **{
        name: (getattr(ro, name), getattr(torch, name), [ROWS.abs() / 3])
        for name in FUNCTIONS
        if name != "pow"
    },
    "pow": (ro.pow, torch.pow, [ROWS.abs() + 0.1, WEIGHTS[0]]),
    "a power of a number": (lambda y: ro.pow(3, y), lambda y: 3**y, [ROWS]),
    "a cube": (lambda x: ro.pow(x, 3), lambda x: x**3, [ROWS]),
    "norm": (lambda x: ro.norm(x, 0), lambda x: x.norm(dim=0), [ROWS]),
    "a joint norm": (
        lambda *xs: ro.norm(list(xs)),
        lambda *xs: torch.cat([x.flatten() for x in xs]).norm(),
        HEADS,
    ),
    "var": (lambda x: ro.var(x, (0, 2), ddof=1), lambda x: x.var((0, 2)), HEADS[:1]),
    "std": (lambda x: ro.std(x, 1, keepdims=True), lambda x: x.std(1, correction=0, keepdim=True), [ROWS]),
    "a mean loss": _loss(label_smoothing=0.2),
    "a summed loss": _loss(reduction="sum"),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_other_gradients_are_accurate(name):
    ours, stock, arrays = GRADIENTS[name]
    truths = with_gradients(stock, [each.double() for each in arrays])
    for own, truth in zip(with_gradients(ours, arrays), truths, strict=True):
        assert (own - truth).norm() <= 3e-7 * truth.norm()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("hidden", [False, -torch.inf])
def test_a_text_has_the_same_bits_alone_padded_and_token_by_token(dtype, hidden):
    arrays = [normal(2, 9, 8, seed=seed).to(dtype) for seed in range(4)]
    alone = with_gradients(lambda *each: nn.attention(*each, causal=True), arrays[:3], arrays[3])

    padded = [functional.pad(each, (0, 0, 3, 2), value=torch.nan) for each in arrays]
    is_text = functional.pad(torch.ones(9, dtype=torch.bool), (3, 2))
    sees = is_text & is_text[:, None]
    mask = sees if hidden is False else torch.where(sees, 0, hidden)
    found = with_gradients(lambda *each: nn.attention(*each, mask=mask, causal=True), padded[:3], padded[3])
    for own, expected in zip(found, alone, strict=True):
        assert_same_bits(own, functional.pad(expected, (0, 0, 3, 2)))

    query, key, value, _ = arrays
    steps = [nn.attention(query[:, i : i + 1], key[:, : i + 1], value[:, : i + 1]) for i in range(9)]
    assert_same_bits(torch.cat(steps, 1), alone[0])


@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "gelu", "silu"]
)
def test_a_row_has_the_same_bits_alone_and_among_any_others(name):
    x = ROWS.clone()
    x[::2] = torch.nan
    result, gradient = with_gradients(
        getattr(nn, name), [x], torch.ones(()).expand(getattr(nn, name)(x).shape)
    )
    assert_same_bits(
        with_gradients(getattr(nn, name), [x[7]], torch.ones_like(result[7])), (result[7], gradient[7])
    )


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_masked_classes_and_ignored_rows_change_nothing(smoothing):
    def run(x, labels):
        return with_gradients(lambda x: nn.cross_entropy(x, labels, label_smoothing=smoothing), [x])

    loss, gradient = run(ROWS, LABELS)
    larger = functional.pad(functional.pad(ROWS, (0, 9), value=-torch.inf), (0, 0, 0, 2), value=torch.nan)
    found = run(larger, functional.pad(LABELS, (0, 2), value=-100))
    assert_same_bits(found, (loss, functional.pad(gradient, (0, 9, 0, 2))))


@pytest.mark.parametrize("function", [nn.layer_norm, lambda x: ro.var(x, 1), lambda x: ro.std(x, 1)])
def test_a_large_offset_costs_no_accuracy(function):
    x = (ROWS + 2**20) - 2**20
    for shifted, plain in zip(
        with_gradients(function, [x + 2**20]), with_gradients(function, [x]), strict=True
    ):
        assert (shifted - plain).norm() <= 2e-7 * plain.norm()


def test_pythons_numbers_round_to_float32():
    x, numbers = np.float32([[1, 2], [3, 5]]), [0.1, -1e300]
    rounded = np.float32([0.1, -np.inf])
    assert_same_bits(nn.attention(x, x, x, mask=numbers), nn.attention(x, x, x, mask=rounded))
    assert_same_bits(nn.layer_norm(x, numbers), nn.layer_norm(x, rounded))


def test_fully_masked_rows_and_the_lowest_float():
    lowest, x = np.finfo(np.float32).min, np.float32([[1], [3]])
    assert np.isnan(nn.softmax(np.float32([-np.inf] * 2))).all()
    assert nn.logsumexp(np.float32([-np.inf] * 2)) == -np.inf
    assert nn.softmax(np.float32([lowest] * 2)).tolist() == [0.5, 0.5]
    mask = np.float32([[-np.inf] * 2, [lowest] * 2])
    assert_same_bits(nn.attention(x, x, x, mask=mask), np.float32([[0], [2]]))
    assert np.isnan(nn.attention(x, x, np.float32([[1], [np.nan]]), mask=np.float32([0, lowest]))).all()
    assert np.isnan(nn.cross_entropy(x, [-100, -100]))


ATTENTIONS = {
    "nn": (contextlib.nullcontext, lambda *arrays, mask: nn.attention(*arrays, mask=mask)),
    "patch": (lambda: patch(matmul=True), _stock_attention),
    "reproducible": (reproducible, _stock_attention),
}


@pytest.mark.parametrize("way", ATTENTIONS)
def test_an_infinite_value_reaches_only_its_own_column(way):
    block, attention = ATTENTIONS[way]
    inf, zeros = torch.inf, torch.zeros(3, 1)
    value = torch.tensor([[inf, 1, 3, inf], [0, 1, -inf, -inf], [1, 1, torch.nan, 0]])
    expected = torch.tensor([[inf, 1, 3, inf], [inf, 1, -inf, torch.nan], [inf, 1, torch.nan, torch.nan]])
    mask = torch.ones(3, 3, dtype=torch.bool).tril()
    with block():
        assert attention(zeros[:1], zeros[:1], value[:1, :2], mask=None).tolist() == [[inf, 1]]
        for _ in range(3):  # so that the plan for finite values is replayed
            assert attention(zeros, zeros, torch.ones(3, 4), mask=mask).unique().tolist() == [1]
        assert_same_bits(attention(zeros, zeros, value, mask=mask), expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("flawed", range(4), ids=["query", "key", "value", "grad"])
def test_attention_has_the_infinities_of_float64_on_what_it_sees(flawed, causal):
    def row_by_row(query, key, value):
        ends = range(1, 6) if causal else [5] * 5
        rows = [(key[:end] @ row / 2).softmax(0) @ value[:end] for row, end in zip(query, ends, strict=True)]
        return torch.stack(rows)

    for seed, flaw in enumerate([torch.inf, -torch.inf, torch.nan] * 2):
        arrays = [normal(5, 4, seed=4 * seed + place) for place in range(4)]
        arrays[flawed][2, 1] = flaw
        found = with_gradients(lambda *each: nn.attention(*each, causal=causal), arrays[:3], arrays[3])
        truths = with_gradients(row_by_row, [each.double() for each in arrays[:3]], arrays[3].double())
        for own, truth in zip(found, truths, strict=True):
            torch.testing.assert_close(own, truth.float(), equal_nan=True)


def test_an_infinity_does_not_hide_a_nan_weight():
    query, grad = torch.tensor([[torch.nan], [0]]), torch.tensor([[1], [torch.inf]])
    arrays = [query, torch.ones(2, 1), torch.ones(2, 1)]
    *_, value_grad = with_gradients(lambda *each: nn.attention(*each, causal=True), arrays, grad)
    assert_same_bits(value_grad, torch.tensor([[torch.nan], [torch.inf]]))


@pytest.mark.parametrize("causal", [False, True])
def test_attentions_memory_grows_with_the_length(causal):
    from roundonce._ops.base.running import plan_and_run
    from roundonce._ops.layers.attention import AttentionGrad

    def peak(length):
        x = np.ones((length, 2), np.float16)
        tracemalloc.start()
        nn.attention(x, x, x, causal=causal)
        plan_and_run(AttentionGrad(x, x, x, None, causal, None, x, ("query", "key", "value")))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1100)  # compiles
    assert peak(5000) < 5000**2  # a quarter of the scores' bytes


X = np.ones((2, 3), np.float16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.softmax(X.astype(float)), TypeError, "x is float64, but .* up to float32"),
        (lambda: nn.softmax(X.astype(int)), TypeError, "x must hold floats"),
        (lambda: nn.softmax(X, 2), ValueError, "axis 2 is out of range"),
        (lambda: nn.layer_norm(X, None, X[:, 0]), ValueError, r"bias has shape \(2,\)"),
        (lambda: nn.rms_norm(X, eps="small"), TypeError, "eps must be a Python number"),
        (lambda: nn.gelu(X, approximate=True), ValueError, "approximate must be 'none' or 'tanh'"),
        (lambda: nn.cross_entropy(X, [0, 3]), IndexError, r"labels: index 3 is outside .*\[0, 3\)"),
        (lambda: nn.cross_entropy(X, [0, -1]), IndexError, "labels: index -1"),
        (lambda: nn.cross_entropy(X, np.uint64([0, 2**64 - 100])), IndexError, "labels: index"),
        (lambda: nn.cross_entropy(X, [0]), ValueError, r"labels has shape \(1,\)"),
        (lambda: nn.cross_entropy(X[:, :0], [-100] * 2), ValueError, "no classes"),
        (lambda: nn.cross_entropy(X, X), TypeError, "labels must hold integers"),
        (lambda: nn.cross_entropy(X, [0, 0], label_smoothing=2), ValueError, "label_smoothing"),
        (lambda: nn.cross_entropy(X, [0, 0], reduction="max"), ValueError, "reduction"),
        (lambda: nn.attention(X[0], X, X), ValueError, "query must have at least 2"),
        (lambda: nn.attention(X, X.T, X), ValueError, "differ in width"),
        (lambda: nn.attention(X, X, X.T), ValueError, "differ in length"),
        (lambda: nn.attention(np.stack([X] * 3), np.stack([X] * 2), X), ValueError, "heads"),
        (lambda: nn.attention(X, X, X, mask=X), ValueError, r"mask has shape \(2, 3\)"),
        (lambda: nn.attention(X, X, X, mask=np.ones(2, int)), TypeError, "mask must hold bools or floats"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_unchecked_bad_label_is_ignored():
    with ro.use(check_indices=False):
        assert_same_bits(nn.cross_entropy(X, [0, 3]), nn.cross_entropy(X, [0, -100]))
