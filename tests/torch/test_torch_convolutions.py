"""PyTorch's convolutions and average pooling under `reproducible`."""

import math

import pytest
import torch
from support import assert_same_bits
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import roundonce as ro
from roundonce.torch import reproducible


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape))).to(dtype)


def both_ways(function, *arrays):
    leaves = [each.detach().requires_grad_() for each in arrays]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, result.detach())


def test_a_transposed_convolution_puts_no_zeros_beside_an_infinity():
    with reproducible():
        result = F.conv_transpose1d(torch.ones(1, 1, 2), torch.tensor([[[1, math.inf]]]), stride=2)
    assert result.tolist() == [[[1, math.inf, 1, math.inf]]]


def test_every_way_of_calling_gives_our_bits():
    arrays = [normal(*shape, dtype=torch.bfloat16) for shape in [(2, 4, 7, 8), (4, 2, 3, 3), (4,)]]
    how = {"stride": 2, "padding": 1, "groups": 2}
    pairs = {F.conv2d: ro.conv, F.conv_transpose2d: ro.conv_transpose}
    expected = {
        each: both_ways(lambda *args, each=each: pairs[each](*args, **how), *arrays) for each in pairs
    }
    with reproducible():
        for theirs, ours in expected.items():

            def function(*args, theirs=theirs):
                return theirs(*args, **how)

            assert_same_bits(both_ways(function, *arrays), ours)
            with FlopCounterMode(display=False):
                assert_same_bits(both_ways(function, *arrays), ours)
            result, pull_back = torch.func.vjp(function, *arrays)
            assert_same_bits((result, *pull_back(result)), ours)
            assert_same_bits(torch.vmap(function, (0, None, None))(*arrays), ours[0])
        grad, x_grad, *_ = expected[F.conv2d]
        assert_same_bits(torch.nn.grad.conv2d_input(arrays[0].shape, arrays[1], grad, **how), x_grad)


def test_results_lie_in_memory_as_pytorchs_do():
    x, weight = normal(2, 4, 6, 6), normal(4, 4, 3, 3)
    last = x.contiguous(memory_format=torch.channels_last)

    def strides():
        results = [
            F.conv1d(last[:, :, 0], weight[..., 0]),
            F.conv2d(x, weight.to(memory_format=torch.channels_last)),
        ]
        for each in (x, last, last.mT):
            results += F.conv2d(each, weight), F.conv_transpose2d(each, weight), F.avg_pool2d(each, 2)
        return [each.stride() for each in results]

    expected = strides()
    with reproducible():
        assert strides() == expected


POOLS = [
    lambda x: F.avg_pool1d(x[0], 4, 3, 2, ceil_mode=True),
    lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    lambda x: F.avg_pool2d(x[0], (5, 2), 1, (2, 1), count_include_pad=False),
    lambda x: F.avg_pool2d(x, 2, 3, divisor_override=-7),
    lambda x: F.avg_pool2d(x, 9, 1, 4),
    lambda x: F.avg_pool2d(x, (7, 10), (1, 2), (3, 5), True, False),
    lambda x: F.avg_pool3d(x, 3, (1, 2, 3), 1, True, False),
    lambda x: F.adaptive_avg_pool2d(x, (4, 5)),
    lambda x: F.adaptive_avg_pool2d(x, (6, 23)),
    lambda x: F.adaptive_avg_pool3d(x, (2, 3, 4)),
]


def test_average_pooling_and_its_gradient_are_accurate():
    x = normal(2, 3, 8, 10).abs()
    x[1, 1, 4, 4] = math.inf
    expected = [both_ways(pool, x.double()) for pool in POOLS]
    with reproducible():
        found = [[both_ways(pool, x.to(dtype)) for pool in POOLS] for dtype in (torch.float32, torch.float64)]
    for each, unit in zip(found, (2**-23, 2**-52), strict=True):
        torch.testing.assert_close(each, expected, rtol=8 * unit, atol=0, check_dtype=False)


def test_bad_calls_get_pytorchs_errors():
    x = normal(2, 4, 6, 6)
    with reproducible():
        with pytest.raises(RuntimeError, match="to have 3 channels"):
            F.conv2d(x, normal(4, 3, 3, 3))
        with pytest.raises(RuntimeError, match="pad should be"):
            F.avg_pool2d(x, 2, padding=2)
        with pytest.raises((RuntimeError, ro.UnsupportedError)):
            torch.ops.aten.avg_pool2d_backward(x, x, [2], [2], [0], False, True, None)


def test_an_empty_batch_gives_weights_a_gradient_of_zero():
    with reproducible():
        _, x_grad, *others = both_ways(
            F.conv2d, torch.empty(0, 2, 3, 3), torch.ones(2, 2, 1, 1), torch.ones(2)
        )
    assert x_grad.shape == (0, 2, 3, 3)
    assert [each.any() for each in others] == [False, False]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Converting a tensor to a Python")
@pytest.mark.parametrize("call", [torch.conv1d, torch.conv_transpose1d])
def test_a_traced_convolution_has_eagers_bits(call):
    torch.manual_seed(0)
    examples, inputs = torch.randn(2, 2, 4, 4, 4)
    inputs = inputs.requires_grad_().unbind()
    with reproducible():
        traced = torch.jit.trace(lambda x, weight: call(x, weight), examples.unbind())
        found, expected = (
            [y := each(*inputs), *torch.autograd.grad(y, inputs, y)] for each in (traced, call)
        )
    assert all(map(torch.equal, found, expected))
