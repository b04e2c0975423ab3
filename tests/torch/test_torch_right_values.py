"""Edge values of the functions, losses, fused optimisers and `trunc_normal_`, under `reproducible`."""

import math
from fractions import Fraction

import mpmath
import pytest
import torch
from torch.nn import functional

from roundonce.torch import reproducible


@pytest.fixture(autouse=True, scope="module")
def _block():
    with reproducible():
        yield


def derivative(function, at, order):
    x = torch.tensor(float(at), requires_grad=True)
    result = function(x)
    for _ in range(order):
        (result,) = torch.autograd.grad(result, x, create_graph=True)
    return result.item()


def huber(x):
    return functional.huber_loss(x, torch.zeros(()))


@pytest.mark.parametrize(
    ("function", "at", "order", "right"),
    [
        (lambda x: torch.logaddexp(x, torch.zeros(())), -17, 0, math.log1p(math.exp(-17))),
        (lambda x: torch.logaddexp(x, torch.tensor(-1e7)), -1e7, 1, 0.5),
        (lambda x: torch.logaddexp(x, torch.zeros(())), 0, 2, 0.25),
        (torch.cosh, 89, 0, math.cosh(89)),
        (torch.cosh, 1, 3, math.sinh(1)),
        (functional.elu, -16.5, 1, math.exp(-16.5)),
        (torch.logit, 0, 1, math.inf),
        (torch.erfinv, 1, 1, math.inf),
        (torch.erfinv, 0.5, 2, float(mpmath.diff(mpmath.erfinv, 0.5, 2))),
        (huber, math.inf, 1, 1),
        (huber, -math.inf, 1, -1),
        (huber, 0, 2, 1),
        (functional.softplus, 0, 2, 0.25),
        (functional.mish, 0, 2, 0.64),
        (lambda x: functional.binary_cross_entropy_with_logits(x, torch.ones(())), 0, 2, 0.25),
    ],
)
def test_values_and_derivatives(function, at, order, right):
    assert derivative(function, at, order) == pytest.approx(right, rel=4e-7)


@pytest.mark.parametrize(("function", "base", "powers"), [(torch.log2, 2, 127), (torch.log10, 10, 37)])
def test_the_logarithm_of_a_power_of_its_base_is_whole(function, base, powers):
    exponents = range(-powers, powers + 1)
    assert function(torch.tensor([float(base) ** each for each in exponents])).tolist() == list(exponents)


def test_the_gradient_of_a_shared_slope_is_an_exact_sum_of_products():
    torch.manual_seed(0)
    x, grad, slope = -torch.rand(300, 1), torch.randn(300, 1), torch.ones(1, requires_grad=True)
    x, grad = torch.cat([x, x, x[:1]]), torch.cat([grad, -grad.nextafter(2 * grad), grad[:1] * 2**-20])
    functional.prelu(x, slope).backward(grad)
    exact = sum(Fraction(a) * Fraction(b) for (a,), (b,) in zip(x.tolist(), grad.tolist(), strict=True))
    assert slope.grad.item() == torch.tensor(float(exact)).item()


def test_an_activation_in_place_has_the_same_gradient():
    leaves = [torch.linspace(-3, 3, 50, requires_grad=True) for _ in range(2)]
    for x, inplace in zip(leaves, (False, True), strict=True):
        functional.elu(x * 1, inplace=inplace).sum().backward()
    assert torch.equal(leaves[0].grad, leaves[1].grad)


def stepped(optimiser, weight, grads, **options):
    weight = weight.clone().requires_grad_()
    optimiser = optimiser([weight], **options)
    for weight.grad in grads:
        optimiser.step()
    return weight.detach()


def test_a_fused_optimiser_rounds_only_what_it_stores():
    ones, grad = torch.ones(2).half(), torch.tensor([0, 1e-3]).half()
    assert stepped(torch.optim.Adam, ones, [grad], fused=True).tolist() == [1, 1 - 2**-10]
    one = torch.ones(1).bfloat16()
    assert stepped(torch.optim.AdamW, one, [one], lr=1.5e-3, weight_decay=1, fused=True) == 1 - 2**-8


@pytest.mark.parametrize(
    ("optimiser", "options"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        (torch.optim.AdamW, {}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ],
)
def test_a_fused_optimiser_takes_the_plain_ones_steps_in_float32(optimiser, options):
    torch.manual_seed(0)
    weight, *grads = torch.randn(5, 7, 30).bfloat16()
    wide = [each.float() for each in grads]
    fused, plain = (stepped(optimiser, weight.float(), wide, fused=each, **options) for each in (True, False))
    assert torch.equal(fused, plain)
    first = stepped(optimiser, weight.float(), wide[:1], **options)
    assert torch.equal(stepped(optimiser, weight, grads[:1], fused=True, **options), first.bfloat16())


def test_fused_sgd_in_float64():
    weight, *grads = torch.rand(4, 30, dtype=torch.float64)
    fused, plain = (
        stepped(torch.optim.SGD, weight, grads, momentum=0.9, fused=each) for each in (True, False)
    )
    assert torch.equal(fused, plain)


def test_a_fused_optimiser_unscales_a_gradient_before_it_rounds():
    weight = torch.zeros(1, dtype=torch.float16, requires_grad=True)
    optimiser = torch.optim.SGD([weight], lr=2.0**20, fused=True)
    weight.grad, optimiser.grad_scale = torch.tensor([2.0**-14]).half(), torch.tensor(2.0**16)
    optimiser.step()
    assert (weight.item(), weight.grad.item()) == (-(2.0**-10), 0)


@pytest.mark.parametrize(
    ("dtype", "mean", "std", "a", "b"),
    [
        (torch.float32, 0, 1, 5, 8),
        (torch.float32, 0, 1, -math.inf, -40),
        (torch.float32, 0, 1, 1, 1.001),
        (torch.float64, 1e6, 1e-3, 0, 2e6),
        (torch.float64, 0, 1, -1, 2),
    ],
)
def test_trunc_normal_follows_its_distribution(dtype, mean, std, a, b):
    torch.manual_seed(0)
    drawn = torch.nn.init.trunc_normal_(torch.empty(20_000, dtype=dtype), mean, std, a, b).sort().values
    low, high, *shares = (mpmath.ncdf(each, mean, std) for each in (a, b, *drawn[::200].tolist()))
    gaps = [abs((each - low) / (high - low) - place / 100) for place, each in enumerate(shares)]
    assert max(gaps) < 1.95 / math.sqrt(20_000)  # Kolmogorov's test, at p = 0.001
    assert a <= drawn[0] <= drawn[-1] <= torch.tensor(b, dtype=dtype)
    assert len(drawn.unique()) > 5000


@pytest.mark.parametrize(("std", "a"), [(0, -2), (1, 3)])
def test_trunc_normal_refuses_what_is_no_distribution(std, a):
    with pytest.raises(ValueError, match="needs std > 0 and a <= b"):
        torch.nn.init.trunc_normal_(torch.empty(3), 0, std, a, 2)
