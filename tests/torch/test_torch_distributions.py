"""The samplers under `reproducible`, against their distribution functions."""

import math

import pytest
import torch
from torch import distributions as D

import roundonce as ro
from roundonce.torch import paused, reproducible

COUNT = 20_000
LIMIT = 2 / math.sqrt(COUNT)  # a true sample's Kolmogorov distance passes this once in 1,500 times
SHAPES = [0.02, 0.5, 1, 3.7, 250, 1e5, 1e7]


@pytest.fixture(scope="module", autouse=True)
def _block():
    with reproducible():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def wide(*values):
    return torch.tensor(values, dtype=torch.float64)


def normal_share(z):
    return torch.special.ndtr(z)


def distance(samples, share, step=0):
    """Kolmogorov's distance. Counts have a step of 1."""
    with paused():
        x, places = samples.double().sort().values, torch.arange(len(samples)) / len(samples)
        return max((places + 1 / len(samples) - share(x)).max(), (share(x - step) - places).max())


def beta_share(a, b, x):
    """The series of positive terms."""
    k = torch.arange(3000, dtype=torch.float64)[:, None]
    logarithms = (a + b + k).lgamma() - (a + 1 + k).lgamma() - b.lgamma()
    logarithms = logarithms + (a + k) * x.log() + b * (-x).log1p()
    return logarithms.logsumexp(0).exp()


@pytest.mark.parametrize(
    ("fill", "share", "step"),
    [
        (lambda x: x.normal_(1, 3), lambda x: normal_share((x - 1) / 3), 0),
        (lambda x: torch.normal(x + 1, 3), lambda x: normal_share((x - 1) / 3), 0),
        (lambda x: x.cfloat().normal_().imag, lambda x: normal_share(x * 2**0.5), 0),
        (lambda x: x.cdouble().uniform_(1, 3).real, lambda x: (x - 1) / 2, 0),
        (lambda x: x.exponential_(3), lambda x: -(-3 * x).expm1(), 0),
        (lambda x: x.float().log_normal_(), lambda x: normal_share((x.log() - 1) / 2), 0),
        (lambda x: x.cauchy_(1, 3), lambda x: ((x - 1) / 3).atan() / math.pi + 0.5, 0),
        (lambda x: x.long().geometric_(0.3), lambda x: 1 - 0.7**x, 1),
        (lambda x: x.geometric_(1e-12), lambda x: -(-1e-12 * x).expm1(), 1),
    ],
)
def test_a_filled_tensor_has_its_distribution(fill, share, step):
    assert distance(fill(wide(0).repeat(COUNT)), share, step) < LIMIT


@pytest.mark.parametrize("shape", [*SHAPES, 1e14])
def test_gamma(shape):
    def share(x):
        return torch.igamma(wide(shape), x) if shape < 1e10 else normal_share((x - shape) / shape**0.5)

    assert distance(torch._standard_gamma(wide(shape).expand(COUNT)), share) < LIMIT


@pytest.mark.parametrize("rate", [0, 1e-3, 1, 9.9, 10, 47.5, 1e4, 1e15])
def test_poisson(rate):
    def share(k):
        return torch.igammac(k + 1, wide(rate)) if rate < 1e10 else normal_share((k - rate) / rate**0.5)

    samples = torch.poisson(wide(rate).expand(COUNT))
    assert distance(samples, share, 1) < LIMIT if rate else not samples.any()


@pytest.mark.parametrize(("n", "p"), [(1, 0.3), (19, 0.5), (20, 0.5), (100, 0.97), (900, 0.6), (1e12, 3e-11)])
def test_binomial(n, p):
    def share(k):
        steps = torch.arange(min(n, 1000), dtype=torch.float64)
        ratios = ((n - steps) / (steps + 1) * (p / (1 - p))).log()
        masses = (torch.cat([wide(0), ratios.cumsum(0)]) + n * math.log1p(-p)).exp()
        return torch.cat([wide(0), masses.cumsum(0)])[k.long() + 1]

    assert distance(torch.binomial(wide(n).expand(COUNT), wide(p).expand(COUNT)), share, 1) < LIMIT


def test_a_binomial_that_is_certain():
    found = torch.binomial(wide(0, 7, 7, 7), wide(0.5, 0, 1, math.nan))
    assert found[:3].tolist() == [0, 0, 7]
    assert found[3].isnan()


def test_beta_even_where_gamma_variables_underflow():
    assert distance(D.Beta(wide(0.3), wide(1)).sample([COUNT])[:, 0], lambda x: x**0.3) < LIMIT
    corners = D.Dirichlet(torch.tensor([1e-6, 3e-6])).sample([COUNT])
    assert abs((corners[:, 1] > 0.99).double().mean() - 0.75) < LIMIT
    assert ((corners > 0) & (corners < 1)).all()


def test_a_gamma_samples_gradient_keeps_its_quantile():
    shapes = wide(*SHAPES).repeat(40).requires_grad_()
    x = torch._standard_gamma(shapes)
    (found,), a, x = torch.autograd.grad(x.sum(), shapes), shapes.detach(), x.detach()
    step = a.sqrt().minimum(a * 0.1) * 1e-4
    change = (torch.igamma(a + step, x) - torch.igamma(a - step, x)) / (2 * step)
    torch.testing.assert_close(found, -change / D.Gamma(a, 1).log_prob(x).exp(), rtol=1e-5, atol=0)


def test_a_beta_samples_gradient_keeps_its_quantile():
    a, b = wide(0.1, 0.5, 2, 30, 0.7, 400).repeat(8), wide(3, 0.5, 5, 20, 2000, 700).repeat(8)
    x = D.Beta(a, b).sample().clamp(max=0.98)
    found = torch._dirichlet_grad(x, a, a + b) * (1 - x)
    with paused():
        change = (beta_share(a * (1 + 1e-5), b, x) - beta_share(a * (1 - 1e-5), b, x)) / (2e-5 * a)
        torch.testing.assert_close(found, -change / D.Beta(a, b).log_prob(x).exp(), rtol=1e-4, atol=0)
    a = wide(1e6, 1e6 + 1e-3)  # where the method changes
    near, far = torch._dirichlet_grad(wide(0.2504, 0.2504), a, a + 3e6).tolist()
    assert near == pytest.approx(far, rel=1e-5)


@pytest.mark.parametrize(
    "draw", [torch.poisson, torch._standard_gamma, lambda x: torch.binomial(x, 1 / (x + 1.5))]
)
def test_an_element_ignores_the_others_parameters_and_the_back_end(draw):
    def drawn(parameters):
        torch.manual_seed(1)
        return draw(parameters)

    found = drawn(wide(0.3, 4, 70, 1e9))
    assert drawn(wide(50, 0.1, 70))[2] == found[2]
    with ro.use(backend="reference"):
        assert drawn(wide(0.3, 4, 70, 1e9)).equal(found)


@pytest.mark.filterwarnings("ignore:Singular sample")  # Wishart says so of every sound one
def test_the_classes_that_rest_on_these_sample():
    one, eye = torch.full((3,), 2.5), torch.eye(3)
    families = [
        *[each(one) for each in (D.Chi2, D.StudentT, D.Poisson, D.Dirichlet, D.HalfCauchy)],
        *[each(one, one) for each in (D.Beta, D.Gamma, D.InverseGamma, D.FisherSnedecor, D.VonMises)],
        *[each(30, one / 4) for each in (D.Binomial, D.NegativeBinomial, D.Multinomial)],
        D.Wishart(one + 2, eye),
        D.LKJCholesky(3),
    ]
    assert all(each.support.check(each.sample([2])).all() for each in families)
