"""Convolutions and average pooling beside PyTorch's float64, which is exact on small integers."""

import itertools

import numpy as np
import pytest
import torch
from cases import RECORDS, CaseGenerator
from support import assert_same_bits
from torch.nn import functional as F

import roundonce as ro
from roundonce._ops import convolving, windows
from roundonce._ops.average_pooling import AvgPool, AvgPoolGrad
from roundonce._ops.base.running import run
from roundonce._ops.convolutions import FEATURES, IMAGE, WEIGHT, Convolution


def stock(function, x, weight, bias=None, **options):
    return getattr(F, f"{function.__name__}{x.ndim - 2}d")(x, weight, bias, **options)


def integers(rng, *shape, infinities=0):
    values = rng.integers(-3, 4, shape).astype(np.float32)
    values.flat[rng.integers(values.size, size=int(infinities))] = np.inf
    return torch.from_numpy(values)


CALLS = [
    (ro.conv, (2, 4, 19), (6, 2, 3), {"stride": 2, "dilation": 3, "groups": 2, "padding": 4}),
    (ro.conv, (2, 3, 7, 8), (5, 3, 3, 2), {"stride": (1, 3), "padding": 1}),
    (ro.conv, (2, 9, 10, 11), (9, 1, 5, 5), {"padding": 2, "groups": 9}),
    (ro.conv, (1, 2, 6, 6), (3, 2, 6, 6), {}),
    (ro.conv, (2, 2, 4, 5, 4), (3, 2, 2, 3, 2), {"padding": (0, 1, 0), "stride": (2, 1, 1)}),
    (ro.conv_transpose, (2, 4, 9), (4, 3, 4), {"stride": 3, "padding": 1, "output_padding": 2, "groups": 2}),
    (ro.conv_transpose, (2, 3, 4, 5), (3, 2, 3, 2), {"stride": 2, "dilation": (1, 4), "padding": (2, 0)}),
    (ro.conv_transpose, (1, 2, 5, 5), (2, 2, 3, 3), {"dilation": 2, "output_padding": 1}),
    (ro.conv_transpose, (1, 2, 2, 3, 2), (2, 3, 2, 2, 3), {"stride": 2}),
]


@pytest.mark.parametrize("infinite", [None, "x", "weight", "grad"])
@pytest.mark.parametrize(("function", "x_shape", "weight_shape", "options"), CALLS)
def test_results_and_gradients_are_float64s(function, x_shape, weight_shape, options, infinite):
    rng = np.random.default_rng(0)
    x, weight = (
        integers(rng, *shape, infinities=infinite == name)
        for name, shape in [("x", x_shape), ("weight", weight_shape)]
    )
    shape = function(x, weight, **options).shape
    bias, grad = integers(rng, shape[1]), integers(rng, *shape, infinities=infinite == "grad")

    def both_ways(call, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in (x, weight, bias)]
        result = call(*leaves, **options)
        return result.detach(), *torch.autograd.grad(result, leaves, grad.to(dtype))

    expected = both_ways(lambda *args, **how: stock(function, *args, **how), torch.float64)
    for found, meant in zip(both_ways(function, torch.float32), expected, strict=True):
        np.testing.assert_array_equal(found, meant)


@pytest.mark.parametrize(("function", "x_shape", "weight_shape", "options"), [CALLS[1], CALLS[6]])
def test_gradients_to_the_third_order(function, x_shape, weight_shape, options):
    def derivatives(call, dtype):
        rng = np.random.default_rng(0)
        leaves = [integers(rng, *shape).to(dtype).requires_grad_() for shape in (x_shape, weight_shape)]
        found = [call(*leaves, **options)]
        for _ in range(3):  # the directions are leaves too, or nothing would be left to differentiate
            leaves += (grads := [integers(rng, *each.shape).to(dtype).requires_grad_() for each in found])
            found = torch.autograd.grad(found, leaves[: -len(grads)], grads, create_graph=True)
        return found

    expected = derivatives(lambda *args, **how: stock(function, *args, **how), torch.float64)
    for found, meant in zip(derivatives(function, torch.float32), expected, strict=True):
        assert found.any()
        np.testing.assert_array_equal(found.detach(), meant.detach())


def test_an_inputs_gradient_is_rounded_once():
    x = torch.ones(1, 1, 3, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.tensor([[[2**-50, 1, 256]]], dtype=torch.bfloat16)
    ro.conv(x, weight, padding=1).backward(torch.ones_like(x))
    assert x.grad.tolist() == [[[1, 258, 256]]]


def test_a_repeated_call_is_not_planned_again(monkeypatch):
    x, weight = np.ones((2, 3, 6, 6), np.float32), np.ones((3, 3, 3, 3), np.float32)

    def calls():
        pool = AvgPoolGrad(x, (6, 6), (9, 9), (1, 1), (4, 4), False, 0, "float32")
        return ro.conv(x, weight, padding=1), ro.conv_transpose(x, weight, stride=2), run(pool)

    *_, expected = (calls() for _ in range(3))
    monkeypatch.delattr(convolving.Planner, "empty")
    assert_same_bits(calls(), expected)


def test_a_replay_notices_a_weight_that_has_become_infinite():
    x, weight = np.ones((1, 1, 3), np.float32), np.ones((1, 1, 2), np.float32)
    for last, expected in [*[(1, [1, 2, 2, 1])] * 3, *[(np.inf, [1, *[np.inf] * 3])] * 3, (2, [1, 3, 3, 2])]:
        weight[..., -1] = last
        assert ro.conv_transpose(x, weight).ravel().tolist() == expected


@pytest.mark.parametrize("operator", ["conv", "conv_transpose", "convolution"])
def test_tiles_and_parts_of_any_size_give_the_same_bits(monkeypatch, operator):
    for seed in range(15):
        case = RECORDS[operator].draw(CaseGenerator(seed, "float64", "small", 1500))
        for area, is_finite in [(1, False), (40, True)]:
            monkeypatch.setattr(convolving, "AREA", area)
            monkeypatch.setattr(windows, "_SMALL_COPY", area)
            monkeypatch.setattr(convolving, "_is_known_to_be_finite", lambda *_, answer=is_finite: answer)
            np.testing.assert_array_equal(case.run(), case.meaning())


@pytest.mark.parametrize("function", [ro.conv, ro.conv_transpose])
def test_channels_stay_last(function):
    rng = np.random.default_rng(0)
    x, weight = integers(rng, 2, 9, 5, 6), integers(rng, 9, 9, 3, 3)
    formats = torch.contiguous_format, torch.channels_last
    for pair in itertools.product(formats, formats):
        arrays = [each.clone(memory_format=own) for each, own in zip((x, weight), pair, strict=True)]
        result = function(arrays[0].requires_grad_(), arrays[1], padding=1)
        for each in (result, *torch.autograd.grad(result, arrays[0], result)):
            assert each.is_contiguous(memory_format=formats[torch.channels_last in pair])
        assert_same_bits(result.detach(), function(x, weight, padding=1))


@pytest.mark.parametrize("area", [1, 5000, 2**21])
def test_a_depthwise_convolution_with_its_channels_last(monkeypatch, area):
    monkeypatch.setattr(convolving, "AREA", area)
    rng, found = np.random.default_rng(0), []
    x, weight, bias = (integers(rng, *shape) for shape in [(2, 19, 5, 6), (19, 1, 3, 3), (19,)])
    for call in (ro.conv, F.conv2d):
        leaves = [
            each.detach().requires_grad_() for each in (x.to(memory_format=torch.channels_last), weight)
        ]
        result = call(*leaves, bias, padding=1, groups=19)
        found.append((result.detach(), *torch.autograd.grad(result, leaves, result.detach())))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("area", [1, 2**21])
@pytest.mark.parametrize(
    ("function", "x_shape", "weight_shape", "options"),
    [
        (ro.conv, (3, 35, 6, 7), (35, 1, 3, 3), {"stride": 2, "padding": (1, 4), "groups": 35}),
        (ro.conv, (2, 17, 70), (17, 1, 4), {"dilation": 3, "stride": 2, "groups": 17}),
        (ro.conv, (1, 16, 3), (16, 1, 2), {"dilation": 400, "padding": 200, "groups": 16}),
        (ro.conv_transpose, (2, 16, 3, 2, 4), (16, 1, 4, 1, 2), {"stride": 2, "groups": 16}),
        (ro.conv, (2, 5, 24, 23), (7, 5, 1, 1), {}),
        (ro.conv, (2, 3, 4, 8), (6, 3, 1, 1), {"stride": (1, 2)}),
    ],
)
def test_windows_that_are_read_where_they_lie(monkeypatch, area, function, x_shape, weight_shape, options):
    monkeypatch.setattr(convolving, "AREA", area * 100)
    rng = np.random.default_rng(0)
    x, weight = integers(rng, *x_shape), integers(rng, *weight_shape)
    bias = integers(rng, function(x, weight, **options).shape[1])

    def both_ways(call, x):
        leaves = [each.detach().requires_grad_() for each in (x, weight)]
        result = call(*leaves, bias, **options)
        return result.detach(), *torch.autograd.grad(result, leaves, result.detach())

    expected = both_ways(lambda *args, **how: stock(function, *args, **how), x)
    for each in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
        assert all(map(torch.equal, both_ways(function, each), expected))


def convolutions_three_ways(x_shape, weight_shape, padding, dilation):
    x, weight, rank = np.ones(x_shape, np.float32), np.ones(weight_shape, np.float32), len(x_shape) - 2
    y = ro.conv(x, weight, padding=padding, dilation=dilation)
    ro.conv_transpose(y, weight, padding=padding, dilation=dilation)
    how = (1,) * rank, (padding,) * rank, (dilation,) * rank, 1, (IMAGE, FEATURES, WEIGHT)
    run(Convolution(x, y, None, "float32", *how, weight_shape, "conv"))


def pool_both_ways():
    how = (31, 31), (1, 1), (0, 0), True, 0, "float32"
    y = run(AvgPool(np.ones((1, 1, 200, 200), np.float32), (170, 170), *how))
    run(AvgPoolGrad(y, (200, 200), *how))


@pytest.mark.parametrize(
    "work",
    [
        lambda: convolutions_three_ways((1, 2, 2**14), (2, 2, 3), 0, 2048),
        lambda: convolutions_three_ways((1, 2, 32, 32), (2, 2, 3, 3), 2048, 2048),
        lambda: convolutions_three_ways((1, 1, 128, 128), (1, 1, 31, 31), 15, 1),
        pool_both_ways,
    ],
    ids=["dilated", "mostly padding", "a large window", "pooling"],
)
def test_memory_does_not_grow_with_the_window(work, monkeypatch):
    sizes, empty = [], convolving.Planner.empty

    def counted(*args):
        sizes.append((view := empty(*args)).size)
        return view

    monkeypatch.setattr(convolving, "AREA", 2**18)
    monkeypatch.setattr(convolving.Planner, "empty", counted)
    work()
    assert 0 < sum(sizes) < 4 * 2**18


X, W = np.ones((2, 4, 5), np.float32), np.ones((6, 4, 3), np.float32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "one to three spatial axes", lambda: ro.conv(X[0], W[0])),
        (ValueError, "weight has shape .* as many axes", lambda: ro.conv(X, W[0])),
        (ValueError, r"stride is \(1, 1\), but x has 1", lambda: ro.conv(X, W, stride=(1, 1))),
        (ValueError, "dilation must be positive", lambda: ro.conv(X, W, dilation=0)),
        (ValueError, "groups must be positive", lambda: ro.conv(X, W, groups=0)),
        (ValueError, "padding must be between", lambda: ro.conv(X, W, padding=-1)),
        (TypeError, "padding must be an integer", lambda: ro.conv(X, W, padding="same")),
        (ValueError, "channels do not fit groups=2", lambda: ro.conv(X, W, groups=2)),
        (ValueError, "channels do not fit groups=4", lambda: ro.conv(X, W[:, :1], groups=4)),
        (ValueError, "channels do not fit", lambda: ro.conv_transpose(X, W)),
        (ValueError, "bias has shape .* 6 channels", lambda: ro.conv(X, W, X[0, 0])),
        (ValueError, "no window fits", lambda: ro.conv(X, W, dilation=3)),
        (ValueError, "no window fits", lambda: ro.conv_transpose(X, W[:4], padding=4)),
        (ValueError, "output_padding must be less", lambda: ro.conv_transpose(X, W[:4], output_padding=1)),
        (TypeError, "weight must hold floats", lambda: ro.conv(X, W.astype(int))),
        (TypeError, "needs a float result", lambda: ro.conv(X, W, dtype="int32")),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_out_may_be_the_input():
    x = np.arange(8, dtype=np.float32).reshape(1, 1, 8)
    for function in (ro.conv, ro.conv_transpose):
        expected = function(x, x[..., :3], x[0, 0, 1:2], padding=1)
        assert_same_bits(function(x, x[..., :3], x[0, 0, 1:2], padding=1, out=x), expected)
