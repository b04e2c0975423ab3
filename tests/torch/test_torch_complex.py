"""Complex arithmetic under `reproducible`, against PyTorch's own in complex128."""

import math

import pytest
import torch
from torch.nn import functional as F

import roundonce as ro
from roundonce.torch import paused, reproducible

UNARY = ["abs", "angle", "sgn", "reciprocal", "exp", "log", "sqrt", "rsqrt", "sum", "mean"]
CALLS = {
    **{name: lambda x, y, name=name: getattr(x, name)() for name in UNARY},
    **{name: lambda x, y, name=name: getattr(x, name)(y[0]) for name in ("add", "sub", "mul", "div", "pow")},
    "conjugates": lambda x, y: x.conj() * y.conj() + x.mH.sum(1) - y.conj().imag,
    "numbers": lambda x, y: (2j - x) * 0.3 + 1.5 / y + x.add(y, alpha=0.5 - 1j),
    "real operands": lambda x, y: x.real * y + 1j * x.imag + (y.real + 1j) / y.imag,
    "whole powers": lambda x, y: x**2 + x**3 + y**-2 + y**0.5 + y**0 + 2**x,
    "in place": lambda x, y: (x * 1).mul_(y).add_(x).div_(y).exp_() + (y * 1).pow_(2).sqrt_(),
    "polar": lambda x, y: torch.polar(x.abs(), y.real[0]),
    "sums": lambda x, y: x.cumsum(-1) + y.mean(0) + x.sum(-1, keepdim=True) + x[0, 0].sum(),
    "products": lambda x, y: x @ y.mH + (x @ y[0]) + torch.vdot(x[0], y[1]) + x[0] @ y[0],
    "batches": lambda x, y: torch.einsum("ab,ac->abc", x, y) @ y.T + F.linear(x, y, y[:, 0])[:, None],
    "spectrogram": lambda x, y: torch.fft.rfft(F.pad(x.real, (0, 0, 0, 1))).abs() ** 2,
    "second derivative": lambda x, y: torch.autograd.grad((x.sqrt() * y).abs().sum(), x, create_graph=True)[
        0
    ],
}


@pytest.fixture(scope="module", autouse=True)
def _block():
    with reproducible():
        yield


def outcome(call, operands):
    operands = [each.clone().requires_grad_() for each in operands]
    result = call(*operands)
    pull = torch.full_like(result, 1 - 2j if result.is_complex() else 1)
    return result, *torch.autograd.grad(result, operands, pull, materialize_grads=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.complex64) for name in CALLS]
    + [(name, torch.complex128) for name in ("div", "log", "sums")],
    ids=str,
)
def test_values_and_gradients(name, dtype):
    with paused():
        operands = torch.randn(2, 3, 5, dtype=dtype, generator=torch.Generator().manual_seed(0))
    found = outcome(CALLS[name], operands)
    with paused():
        for own, exact in zip(found, outcome(CALLS[name], operands.cdouble()), strict=True):
            assert (own.shape, own.is_complex(), own.real.dtype) == (
                exact.shape,
                exact.is_complex(),
                dtype.to_real(),
            )
            assert (own - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("name", ["abs", "angle", "sgn", "reciprocal", "exp", "log", "sqrt"])
def test_the_ends_of_the_range(name):
    parts = torch.tensor([0, -0.0, 1, -1, 1e-30, -1e-20, 89, -1e30, 1e38])
    z = torch.complex(parts[:, None], parts)
    found = getattr(z, name)()
    with paused():
        exact = getattr(z.cdouble(), name)().to(found.dtype)
        parts = [torch.view_as_real(each.cfloat()) for each in (found, exact)]
        torch.testing.assert_close(*parts, rtol=5e-7, atol=1e-37, equal_nan=True)


def test_sums_and_products_are_exact():
    z = torch.tensor([1e30 + 1j, 1 - 1e30j, -1e30 + 1e30j])
    assert z.sum() == z.cumsum(0)[-1] == z @ torch.ones_like(z) == 1 + 1j


def test_a_magnitude_of_zero_has_no_slope():
    z = torch.tensor([0j, complex(math.inf, math.nan)], requires_grad=True)
    assert z.abs().tolist() == [0, math.inf]
    assert torch.autograd.grad(z.abs()[0], z)[0][0] == 0


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_is_refused_with_a_remedy():
    z = torch.ones(2, dtype=torch.complex64)
    with pytest.raises(ro.UnsupportedError, match="convert to"):
        z.chalf() * z.chalf()
