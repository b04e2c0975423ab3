"""Resizing, sampling, unpooling and ranking in parts, under `reproducible`."""

import itertools
import math
from functools import partial

import pytest
import torch
from support import assert_same_bits
from torch.nn import functional as F

import roundonce as ro
from roundonce._ops import resampling
from roundonce.torch import reproducible
from roundonce.torch._table import ordering

LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape))).to(dtype)


def both_ways(function, *arrays):
    leaves = [each.detach().requires_grad_() for each in arrays]
    result = function(*leaves)
    grad = (torch.arange(result.numel()) % 7 - 3).view(result.shape).to(result.dtype)
    return result.detach(), *torch.autograd.grad(result, leaves, grad)


def assert_accurate(calls):
    """Each call is a function and its float32 arguments."""
    expected = [both_ways(function, *[each.double() for each in arrays]) for function, *arrays in calls]
    for dtype, tolerance in [(torch.float32, 2**-21), (torch.float64, 2**-44)]:
        with reproducible():
            found = [both_ways(function, *[each.to(dtype) for each in arrays]) for function, *arrays in calls]
        for (function, *_), *pair in zip(calls, found, expected, strict=True):
            assert pair[0][0].stride() == pair[1][0].stride(), function
            for ours, theirs in zip(*pair, strict=True):
                assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max(), function


def resizings(rank):
    modes = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[rank]
    options = [{"mode": mode} for mode in ("nearest", "nearest-exact")]
    for mode, aligns, antialias in itertools.product(modes, (False, True), {False, rank == 2}):
        options.append({"mode": mode, "align_corners": aligns, "antialias": antialias})
    if rank == 2 and hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
        options.append({"mode": "lanczos", "antialias": True})
    sizes = [{"size": each[:rank]} for each in [(3, 17, 1), (14, 4, 5), (7, 1, 9)]]
    sizes += [{"scale_factor": 1.7}, {"scale_factor": 0.45}]
    return [partial(F.interpolate, **how, **size) for how in options for size in sizes]


def test_resizing_and_its_gradient_are_accurate():
    images = [normal(2, 3, *(7, 9, 5)[:rank]) for rank in (1, 2, 3)]
    calls = [(function, x) for x in images for function in resizings(x.ndim - 2)]
    assert_accurate(
        calls + [(f, x.contiguous(memory_format=LAST[x.ndim])) for f, x in calls[::4] if x.ndim > 3]
    )


def test_bytes_are_resized_as_pytorch_does_on_the_cpu():
    x = (normal(2, 3, 19, 43) * 99 + 128).clamp(0, 255).byte()
    expected = [function(x) for function in resizings(2)]
    with reproducible():
        assert_same_bits(tuple(function(x) for function in resizings(2)), tuple(expected))


def test_a_resized_element_and_its_gradient_are_exact_sums():
    x = torch.tensor([[[[2.0**40, 1], [-(2.0**40), 2]]]], dtype=torch.bfloat16)
    with reproducible():
        assert F.interpolate(x, 1, mode="bilinear").item() == 0.75
        leaf = x.new_ones(1, 1, 1, 1, requires_grad=True)
        F.interpolate(leaf, 2, mode="bilinear").backward(x)
    assert leaf.grad.item() == 3


def samplings(rank):
    modes = ["bilinear", "nearest", "bicubic"][: 5 - rank]
    return [
        partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=aligns)
        for mode in modes
        for padding in ("zeros", "border", "reflection")
        for aligns in (False, True)
    ]


def test_sampling_and_its_gradients_are_accurate():
    pairs = [(normal(2, 3, 5, 8), normal(2, 6, 7, 2) * 1.5), (normal(2, 2, 4, 1, 5), normal(2, 3, 4, 5, 3))]
    calls = [(function, x, grid) for x, grid in pairs for function in samplings(x.ndim - 2)]
    for size, aligns in itertools.product([(2, 3, 4, 5), (2, 1, 3, 2, 4)], (False, True)):
        theta = normal(2, len(size) - 2, len(size) - 1)
        calls.append((partial(F.affine_grid, size=size, align_corners=aligns), theta))
    assert_accurate(calls)


def test_points_that_are_far_away_or_not_finite_stay_in_bounds():
    x, grid = normal(1, 2, 3, 4), torch.tensor([[[[math.nan, 0], [math.inf, 0], [0, -math.inf], [0, 3e38]]]])
    functions = [each for each in samplings(2) if each.keywords["padding_mode"] != "reflection"][:8]
    expected = [function(x, grid) for function in functions]
    with reproducible():
        found = [function(x, grid) for function in functions]
        assert all(both_ways(function, x, grid)[1].shape == x.shape for function in samplings(2))
    torch.testing.assert_close(
        [each[..., :3] for each in found], [each[..., :3] for each in expected], equal_nan=True
    )


def test_bits_do_not_depend_on_tiles_layout_or_batch(monkeypatch):
    x, grid = normal(3, 2, 7, 9), normal(3, 5, 4, 2)
    functions = [lambda x, _, f=f: f(x) + 0 * _[:, :1, :1, :1] for f in resizings(2)[::6]] + samplings(2)[::6]
    with reproducible():
        for function in functions:
            expected = both_ways(function, x, grid)
            assert_same_bits(function(x[1:2], grid[1:2]), expected[0][1:2])
            with monkeypatch.context() as patch:
                patch.setattr(resampling, "_TAPS", 40)
                assert_same_bits(both_ways(function, x.contiguous(memory_format=LAST[4]), grid), expected)


@pytest.mark.parametrize("rank", [2, 3])
def test_an_images_gradient_is_the_same_in_pieces(monkeypatch, rank):
    x, grid = normal(2, 2, *(5, 9, 3)[:rank]), normal(2, *(12, 6, 2)[:rank], rank)
    grid[0, 0, 0], grid[0, 1, 1], grid[0, 2, 2], grid[1] = math.nan, math.inf, 1e17, grid[1] / 20
    with reproducible():
        for function in samplings(rank)[:: 3 * rank - 1]:
            expected = both_ways(function, x, grid)[1]
            with monkeypatch.context() as patch:
                patch.setattr(resampling, "_TAPS", 60)
                found = both_ways(function, x.contiguous(memory_format=LAST[x.ndim]), grid)[1]
            assert_same_bits(found, expected)


def test_transforms_and_second_derivatives_get_the_same_bits():
    x, theta = normal(2, 2, 4, 5), normal(2, 2, 3)

    def function(x, theta):
        grid = F.affine_grid(theta, x.shape, align_corners=False)
        return F.interpolate(F.grid_sample(x, grid, align_corners=False), (7, 3), mode="bicubic")

    with reproducible():
        result, *gradients = both_ways(function, x, theta)
        grad = (torch.arange(result.numel()) % 7 - 3).view(result.shape).float()
        assert_same_bits(torch.func.vjp(function, x, theta)[1](grad), tuple(gradients))
        assert_same_bits(torch.vmap(function)(x[None], theta[None])[0], result)
        resize = partial(F.interpolate, size=(3, 4), mode="bilinear")
        assert torch.autograd.gradgradcheck(resize, x[:1, :1].double().requires_grad_(), fast_mode=True)


def test_the_last_of_repeated_indices_is_unpooled():
    x = normal(2, 3, 40, 40).contiguous(memory_format=LAST[4])
    indices = (torch.arange(1600) % 5).view(40, 40).expand_as(x)
    with reproducible():
        result = F.max_unpool2d(x, indices, 1)
    assert_same_bits(result.flatten(2), F.pad(x.flatten(2)[..., -5:], (0, 1595)))
    assert result.stride() == x.stride()


def test_other_pooling_is_accurate():
    x = normal(2, 3, 6, 10, 8)
    samples = normal(2, 3, 3).abs() % 1

    def fractional(x, rank):
        pool = getattr(F, f"fractional_max_pool{rank}d")
        return pool(x, 2, output_size=3, _random_samples=samples[..., :rank].to(x.dtype))

    calls = [(partial(F.interpolate, size=4, mode="area"), x)]
    for rank, image in [(1, x[..., 0, 0]), (2, x[..., 0]), (3, x)]:
        pool, unpool = (getattr(F, f"max_{name}{rank}d") for name in ("pool", "unpool"))
        calls.append((lambda x, pool=pool, unpool=unpool: unpool(*pool(x, 2, return_indices=True), 2), image))
        calls.append((partial(getattr(F, f"adaptive_max_pool{rank}d"), output_size=4), image))
        calls += [(partial(fractional, rank=rank), image)] * (rank > 1)
    assert_accurate([(function, image.contiguous()) for function, image in calls])
    expected = both_ways(lambda x: F.lp_pool2d(x, 2, 3), x[0])
    with reproducible():
        torch.testing.assert_close(both_ways(lambda x: F.lp_pool2d(x, 2, 3), x[0]), expected)
        narrow = x.bfloat16()
        samples = samples.bfloat16()
        assert_same_bits(fractional(narrow, 3), fractional(narrow.float(), 3).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int16])
def test_rows_are_ranked_alike_a_few_at_a_time(monkeypatch, dtype):
    x = (normal(3, 4, 20, 5) * 2).round().to(dtype)
    monkeypatch.setattr(ordering, "_AREA", 50)
    with reproducible():
        for largest in (False, True):
            values, indices = x.sort(dim=2, descending=largest)
            assert_same_bits(tuple(x.topk(6, 2, largest)), (values[:, :, :6], indices[:, :, :6]))
        assert_same_bits(tuple(x.kthvalue(3, 2)), tuple(each[:, :, 2] for each in x.sort(dim=2)))


def test_the_top_of_a_long_row_is_the_start_of_its_sort():
    x = (normal(3, 5000) * 2).round().bfloat16()
    x[0, [7, 4999]], x[1, -3], x[2] = math.nan, 99, x[2] * 0
    with reproducible():
        expected = tuple(each[:, :9] for each in x.sort(descending=True))
        assert_same_bits(tuple(x.topk(9)), expected)
        assert x[:0].topk(9).indices.shape == (0, 9)


def test_the_nearest_element_is_copied_and_its_gradient_is_a_sum():
    x = torch.full((1, 1, 4), -0.0, requires_grad=True)
    with reproducible():
        result = F.interpolate(x, 2)
        result.backward(result.detach())
    assert (result.signbit().all(), x.grad.signbit().any()) == (True, False)


def test_bad_calls_get_pytorchs_errors():
    x = normal(2, 3, 4, 4)
    with reproducible():
        with pytest.raises(RuntimeError, match="greater than 0"):
            F.interpolate(x, (0, 2), mode="bilinear")
        with pytest.raises(RuntimeError, match="same batch size"):
            F.grid_sample(x, normal(1, 2, 2, 2), align_corners=True)
        with pytest.raises(RuntimeError, match="invalid max index"):
            F.max_unpool2d(x, torch.full(x.shape, 64), 2)
        with pytest.raises((RuntimeError, ro.UnsupportedError)):
            torch.ops.aten.upsample_bicubic2d_backward(x, [5, 5], [2, 3, 4, 4], False)
        assert F.interpolate(x[:0], 3, mode="bicubic").shape == (0, 3, 3, 3)
