"""Calls with no terms, no freedom or a factor of 0 give what PyTorch's kernels give."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

from roundonce.torch import patch, reproducible


@pytest.fixture(
    params=[reproducible, functools.partial(patch, float32=True, matmul=True)], ids=["all", "sums"]
)
def check(request):
    def same_as_stock(function):
        expected = function()
        with request.param():
            found = function()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)

    return same_as_stock


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_a_correction_that_leaves_no_terms_divides_by_zero(check):
    x = torch.tensor([[1, 2], [1, 1], [1, torch.inf], [0, 2**-149]])

    def spreads():
        found = [each(x, 1, correction=count) for each in (torch.var, torch.std) for count in (2, 3)]
        found += [torch.var_mean(x, 1, correction=2)[0], torch.std_mean(x.half(), 1, correction=2)[0]]
        return (*found, x[:2].var(1, correction=-2), x[:0].var(correction=-1))

    check(spreads)


def test_the_weights_of_an_empty_batch_norm_get_zeros(check):
    def gradients(is_training):
        arrays = [torch.ones(shape, requires_grad=True) for shape in [(0, 2, 3), (2,), (2,)]]
        x, weight, bias = arrays
        result = functional.batch_norm(x, torch.zeros(2), torch.ones(2), weight, bias, is_training)
        return torch.autograd.grad(result, arrays, torch.ones_like(x))

    check(lambda: (*gradients(True), *gradients(False)))


def test_a_factor_of_zero_ignores_what_pytorch_ignores(check):
    nan, two = torch.full((1, 1), torch.nan), torch.full((1, 1), 2.0)
    check(
        lambda: (
            torch.addmm(nan, two, two, beta=0),
            torch.addmm(two, nan, nan, alpha=0, beta=3),
            torch.addr(nan, two[0], two[0], beta=0),
            torch.addr(two, nan[0], two[0], alpha=0),
        )
    )


def test_activations_have_pytorchs_layouts_and_errors():
    x = torch.arange(6.0).view(2, 3)
    activations = functional.rrelu, functional.logsigmoid, functional.elu, functional.mish

    def outcomes():
        for each in activations[1:]:
            with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
                each(x.long())
        with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
            torch.xlogy(x, x.clone().requires_grad_(), out=torch.empty(0))
        return [each(x.T).stride() for each in activations]

    expected = outcomes()
    with reproducible():
        assert outcomes() == expected
        assert torch.equal(functional.logsigmoid(TwoTensor(x, x.clone())).a, functional.logsigmoid(x))
