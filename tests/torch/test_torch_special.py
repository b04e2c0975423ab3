"""The special functions and the functions of float64, with their gradients, judged by mpmath.

Where PyTorch's float64 is within 4 units of ours, mpmath is not asked.
"""

import math

import mpmath as mp
import numpy as np
import pytest
import torch
from support import assert_same_bits
from torch import special
from torch.nn import functional as F

import roundonce as ro
from roundonce.torch import paused, reproducible

EDGES = [0, 1, 0.5, 2, 3, 8, 10, 1e-300, math.inf, math.nan]
COUNT = 40


def spread(largest=1e300):
    def make(rng):
        sizes = [10 ** rng.uniform(-300, math.log10(largest), COUNT), 10 ** rng.uniform(-3, 3, COUNT)]
        sizes += [rng.uniform(0, 12, COUNT), 1 + rng.choice([-1, 1], COUNT) * 2 ** rng.uniform(-52, 0, COUNT)]
        drawn = np.concatenate(sizes).clip(0, largest) * rng.choice([-1, 1], 4 * COUNT)
        return np.concatenate([EDGES, -np.float64(EDGES), drawn])

    return make


def shuffled(make):
    return lambda rng: rng.permutation(make(rng))


def finite(make, offset=0):
    return lambda rng: offset + abs(np.nan_to_num(make(rng), nan=1, posinf=2, neginf=3))


def shapes(rng):
    return np.concatenate([[0, 0, 1, math.inf, 2, -1, 2e6, 2e6], 10 ** rng.uniform(-12, 3, COUNT)])


def near_shapes(rng):
    sizes = shapes(np.random.default_rng(0))[8:] * rng.uniform(0.5, 2, COUNT) + rng.choice([0, 0.7, 3], COUNT)
    return np.concatenate([[0, 1, 0, 1, math.inf, 1, 2e6 - 900, 2e6 + 3000], sizes])


def erfcinv(c):
    guess = -special.ndtri(torch.tensor(float(c) / 2, dtype=torch.float64)).item() / math.sqrt(2)
    return mp.findroot(lambda t: mp.log(mp.erfc(t) / c), guess)


def lower_share(a, x):
    return x**a * mp.exp(-x) * mp.rgamma(a + 1) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def ncdf(x):
    return mp.erfc(-x / mp.sqrt(2)) / 2


def softplus(x):
    return mp.log1p(mp.exp(x))


def wave(x, *_):
    return min(1, abs(x) ** -0.5) if abs(x) > 0.5 else 0


def pole(order):
    return lambda x: mp.factorial(order) / abs(x - mp.nint(x)) ** (order + 1) if x < 0 else 0


ALL, SOME = spread(), spread(1e6)
SAME_NAME = "asin acos atan asinh acosh atanh log10 tan sinh cosh expm1 log1p sqrt"
# A function, the exact one, and its operands.
CASES = {
    **{name: (getattr(torch, name), getattr(mp, name), ALL) for name in SAME_NAME.split()},
    "log2": (torch.log2, lambda x: mp.log(x, 2), ALL),
    "exp2": (torch.exp2, lambda x: 2**x, SOME),
    "logit": (torch.logit, lambda x: mp.log(x / (1 - x)), ALL),
    "softplus": (F.softplus, softplus, SOME),
    "sinc": (torch.sinc, mp.sincpi, SOME),
    "entr": (special.entr, lambda x: -x * mp.log(x), ALL),
    "erfc": (torch.erfc, mp.erfc, SOME),
    "erfcx": (special.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), SOME),
    "erfinv": (torch.erfinv, mp.erfinv, ALL),
    "ndtr": (special.ndtr, ncdf, SOME),
    "log_ndtr": (special.log_ndtr, lambda x: mp.log(ncdf(x)) if x < 0 else mp.log1p(-ncdf(-x)), SOME),
    "ndtri": (special.ndtri, lambda p: mp.sqrt(2) * mp.sign(p - 0.5) * erfcinv(2 * min(p, 1 - p)), ALL),
    "lgamma": (torch.lgamma, lambda x: mp.log(abs(mp.gamma(x))), SOME),
    "digamma": (torch.digamma, mp.digamma, spread(100)),
    "trigamma": (lambda x: x.polygamma(1), lambda x: mp.psi(1, x), spread(100)),
    "polygamma": (lambda x: x.polygamma(4), lambda x: mp.psi(4, x), spread(100)),
    "zeta": (special.zeta, mp.zeta, finite(spread(30), 1.001), shuffled(finite(spread(50), 1e-3))),
    "i0": (torch.i0, lambda x: mp.besseli(0, x), SOME),
    "i1": (special.i1, lambda x: mp.besseli(1, x), SOME),
    "i0e": (special.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), SOME),
    "i1e": (special.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), SOME),
    "j0": (special.bessel_j0, mp.j0, SOME),
    "j1": (special.bessel_j1, mp.j1, SOME),
    "y0": (special.bessel_y0, lambda x: mp.bessely(0, x), SOME),
    "y1": (special.bessel_y1, lambda x: mp.bessely(1, x), SOME),
    "k0": (special.modified_bessel_k0, lambda x: mp.besselk(0, x), SOME),
    "k1e": (special.scaled_modified_bessel_k1, lambda x: mp.besselk(1, x) * mp.exp(x), SOME),
    "atan2": (torch.atan2, mp.atan2, ALL, shuffled(ALL)),
    "hypot": (torch.hypot, mp.hypot, ALL, shuffled(ALL)),
    "xlog1py": (special.xlog1py, lambda x, y: x * mp.log1p(y), ALL, shuffled(ALL)),
    "logaddexp2": (torch.logaddexp2, lambda x, y: mp.log(2**x + 2**y, 2), spread(20), shuffled(spread(20))),
    "igamma": (torch.igamma, lower_share, shapes, near_shapes),
    "igammac": (torch.igammac, lambda a, x: 1 - lower_share(a, x), shapes, near_shapes),
}
# The size of the terms, where a value (0) or a gradient (1 or 2) is their small difference.
TERMS = {
    **{(name, 0): wave for name in ("j0", "j1", "y0", "y1")},
    ("sinc", 1): lambda x: wave(x) ** 2,
    ("entr", 1): lambda x: 1,
    ("ndtr", 0): lambda x: 1,
    ("lgamma", 0): lambda x: (x < 0) * (2 + abs(x)),
    **dict.fromkeys([("lgamma", 1), ("digamma", 0)], lambda x: (x < 0) * 3),
    ("trigamma", 1): pole(2),
    ("polygamma", 0): pole(4),
    **dict.fromkeys([("i0e", 1), ("i1e", 1)], lambda x: wave(x) if abs(x) < 8 else 0),
    ("logaddexp2", 0): lambda x, y: abs(max(x, y)),
}
NO_SLOPE = {"j0", "j1", "y0", "y1", "k0", "k1e"}
FIXED_FIRST = {"zeta", "igamma", "igammac"}


def value_and_gradients(name, inputs):
    inputs = [each.clone() for each in inputs]
    tracked = [] if name in NO_SLOPE else [each.requires_grad_() for each in inputs[name in FIXED_FIRST :]]
    value = CASES[name][0](*inputs)
    gradients = torch.autograd.grad(value, tracked, torch.ones_like(value)) if tracked else []
    return {0: value.detach(), **dict(enumerate(gradients, 1 + (name in FIXED_FIRST)))}


def inputs_of(name):
    rng = np.random.default_rng(0)
    return [torch.from_numpy(make(rng)) for make in CASES[name][2:]]


def exactly(function, place, row):
    """Return None at a pole, and outside the domain."""
    row = list(map(mp.mpf, row))
    try:
        if place:
            x, before, after = row[place - 1], row[: place - 1], row[place:]
            answer = mp.diff(lambda x: function(*before, x, *after), x, h=abs(x) * mp.mpf(2) ** -100)
        else:
            answer = function(*row)
    except (ValueError, ZeroDivisionError):
        return None
    return answer if isinstance(answer, mp.mpf) and mp.isfinite(answer) else None


@pytest.fixture(scope="module")
def stock():
    found = {name: value_and_gradients(name, inputs_of(name)) for name in CASES}
    with reproducible():
        yield found


def units_off(name, place, row, found, precision):
    with mp.workprec(precision):
        if (exact := exactly(CASES[name][1], place, row)) is None:
            return math.inf
        unit = math.ulp(float(max(abs(exact), TERMS.get((name, place), lambda *_: 0)(*row))))
        if name.startswith("igamma"):  # a far tail is the exponential of a rounded number
            unit *= max(1, -mp.log(abs(exact)) / 2)
        return 0 if found == float(exact) else abs(found - exact) / unit


@pytest.mark.parametrize("name", CASES)
def test_float64(stock, name):
    inputs = inputs_of(name)
    results = value_and_gradients(name, inputs)
    for place, found in results.items():
        columns = [each.tolist() for each in (results[0], found, stock[name][place], *inputs)]
        for value, ours, theirs, *row in zip(*columns, strict=True):
            if repr(ours) == repr(theirs) or abs(ours - theirs) <= 4 * math.ulp(theirs) < math.inf:
                continue
            if name == "trigamma" and ours == math.inf:
                assert row[0] % 1 == 0  # a pole, which stock misses by the rounding of π
            elif not place or all(map(math.isfinite, [value, *row])):
                # A difference quotient may need many more bits.
                errors = (units_off(name, place, row, ours, precision) for precision in (200, 1300))
                assert any(error <= 8 for error in errors), (place, row, ours, theirs)


def stepped(x):
    weight = x.detach().clone().requires_grad_()
    weight.grad = x.detach().flip(0)
    torch.optim.AdamW([weight], fused=True).step()
    return weight.detach() * x


def of_every_degree(x):
    names = [name for name in dir(special) if "_polynomial_" in name and "shifted" not in name]
    names.append("shifted_chebyshev_polynomial_u")
    degrees = torch.arange(-1, 7)[:, None, None]
    return torch.stack([getattr(special, name)(x.detach(), degrees) for name in names]) * x


OTHERS = {
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(0) + x.logsumexp((0, 1), True),
    "activations": lambda x: F.gelu(x) + F.silu(x) + F.mse_loss(x, x.tanh()),
    "powers": lambda x: x.abs() ** 0.5 + x.abs() ** 1.3 + 2**x + torch.logspace(-1, 1, 4, dtype=x.dtype),
    "remainders": lambda x: x % -0.3 + x.fmod(0.3) + x.detach() // 0.3 + x.div(0.3, rounding_mode="trunc"),
    "parts": lambda x: x.frexp()[0].ldexp(x.frexp()[1] + 9) + x.round(decimals=2) + x.lerp(x * x, 0.3),
    "fused Adam": stepped,
    "polynomials": of_every_degree,
}


@pytest.mark.usefixtures("stock")
@pytest.mark.parametrize("name", OTHERS)
def test_other_calls_in_float64(name):
    def outcome():
        result = OTHERS[name](x)
        return result, *torch.autograd.grad(result.square().sum(), x)

    x = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 4))).requires_grad_()
    found = outcome()
    with paused():
        torch.testing.assert_close(found, outcome(), rtol=1e-13, atol=1e-14)


@pytest.mark.usefixtures("stock")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the NumPy in Triton's interpreter
@pytest.mark.parametrize("name", ["acos", "ndtri", "zeta", "igammac"])
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_the_back_ends_agree(name, backend):
    if backend == "triton" and (not pytest.importorskip("triton") or torch.cuda.is_available()):
        pytest.skip("only Triton's interpreter takes the host's tensors")
    inputs = [
        each[-3:].abs() / (1 + each[-3:].abs() * (name in ("acos", "ndtri"))) for each in inputs_of(name)
    ]
    expected = CASES[name][0](*inputs)
    with ro.use(backend=backend):
        assert_same_bits(CASES[name][0](*inputs), expected)
