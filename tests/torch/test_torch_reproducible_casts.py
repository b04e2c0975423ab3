"""Under `reproducible` a value changes type in one way, by whichever route."""

import math

import pytest
import torch
from support import assert_same_bits
from torch.nn import functional

import roundonce as ro
from roundonce.torch import reproducible
from roundonce.torch._reproducible import literals
from roundonce.torch._table import casts

E4M3, HALF, BFLOAT = torch.float8_e4m3fn, torch.float16, torch.bfloat16
# Just past a tie, by less than float32 sees. Rounded twice, each gives 1.
PAST_A_TIE = {HALF: 2**-11, BFLOAT: 2**-8, E4M3: 2**-4, torch.float8_e5m2: 2**-3}


@pytest.fixture(scope="module", autouse=True)
def _block():
    with reproducible():
        yield


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def assigned(x, index, value):
    x[index] = value
    return x


def gradient(x, dtype):
    leaf = torch.zeros(x.shape, dtype=dtype, requires_grad=True)
    return torch.autograd.grad(leaf.to(x.dtype), leaf, x)[0]


def room(x, dtype):
    return torch.zeros(x.shape, dtype=dtype)


COPIES = {
    "to": lambda x, dtype: x.to(dtype),
    "type_as": lambda x, dtype: x.type_as(room(x, dtype)),
    "strided": lambda x, dtype: x.repeat_interleave(2)[::2].to(dtype),
    "copy_": lambda x, dtype: room(x, dtype).copy_(x),
    "foreach": lambda x, dtype: (outs := [room(x, dtype)], torch._foreach_copy_(outs, [x]))[0][0],
    "assignment": lambda x, dtype: assigned(room(x, dtype), slice(None), x),
    "element": lambda x, dtype: torch.stack([assigned(room(x, dtype), 0, each)[0] for each in x]),
    "fill_": lambda x, dtype: torch.stack([room(x, dtype).fill_(each)[0] for each in x]),
    "numpy": lambda x, dtype: torch.tensor(x.numpy(), dtype=dtype),
    "slice_scatter": lambda x, dtype: room(x, dtype).slice_scatter(x),
    "complex": lambda x, dtype: torch.complex(x, x).to(dtype),
    "sparse": lambda x, dtype: x.to_sparse().to(dtype).values(),
}
HIDDEN = {
    "cat": lambda x, dtype: torch.cat([x[:1], x[1:]], out=room(x, dtype)),
    "stack": lambda x, dtype: torch.stack([*x], out=room(x, dtype)),
    "add_": lambda x, dtype: room(x, dtype).add_(x),
    "mul": lambda x, dtype: torch.mul(x, 1, out=torch.empty(0, dtype=dtype)),
    "addcmul_": lambda x, dtype: room(x, dtype).addcmul_(x, torch.ones_like(x)),
    "maximum": lambda x, dtype: torch.maximum(x, x, out=room(x, dtype)),
    "copysign": lambda x, dtype: torch.copysign(x, x, out=room(x, dtype)),
    "sum": lambda x, dtype: x[None].sum(0, dtype=dtype),
    "gradient": gradient,
    "masked_fill": lambda x, dtype: room(x, dtype).masked_fill(x > 0, x[0]),
    "mask": lambda x, dtype: assigned(room(x, dtype), x > 0, x[0]),
    "index_fill": lambda x, dtype: room(x, dtype).index_fill(0, torch.arange(len(x)), x[0]),
    "where": lambda x, dtype: torch.where(x > 0, x[0], room(x, dtype)),
    "clamp": lambda x, dtype: room(x, dtype).clamp(x[0]),
}


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(
    ("route", "dtype"),
    [(route, dtype) for route in COPIES for dtype in PAST_A_TIE if dtype.itemsize > 1 or route != "sparse"]
    + [(route, dtype) for route in HIDDEN for dtype in (HALF, BFLOAT)],
)
def test_float64_is_rounded_once(route, dtype):
    half_unit = PAST_A_TIE[dtype]
    result = (COPIES | HIDDEN)[route](doubles(*[1 + half_unit + 2**-40] * 3), dtype)
    assert result.dtype is dtype
    assert result.float().tolist() == [1 + 2 * half_unit] * 3


def test_a_comparison_rounds_a_float64_without_axes_once():
    assert (torch.tensor([1 + 2**-10], dtype=HALF) == doubles(1 + 2**-11 + 2**-40)[0]).item()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_complex_number_is_rounded_once():
    x = doubles(1 + 2**-11 + 2**-40)
    assert torch.view_as_real(torch.complex(x, -x).chalf()).tolist() == [[1 + 2**-10, -1 - 2**-10]]


@pytest.mark.parametrize(
    ("dtype", "top"), [(torch.int32, 30), (torch.int64, 62), (torch.uint32, 31), (torch.uint64, 63)]
)
def test_an_integer_is_rounded_once(dtype, top):
    tie = 2**top + 2 ** (top - 8)
    x, expected = torch.tensor([tie + 1, tie, 3], dtype=dtype), [2**top + 2 ** (top - 7), 2**top, 3]
    assert x.bfloat16().tolist() == expected
    if dtype.is_signed:
        assert torch.cat([x, x.bfloat16()]).tolist() == expected * 2
        assert x.bfloat16().eq(x).all()


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_floats_saturate_to_integers_and_nan_gives_zero(name):
    dtype = getattr(torch, name)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    finite = [1e30, -1e30, 3e9, 1e19, 2.0**63, 2.0**64, 300.9, -1.5, -0.5, 7.9]
    x = doubles(math.nan, math.inf, -math.inf, *finite)
    expected = [0, high, low, *[min(max(int(each), low), high) for each in finite]]
    for route, cast in COPIES.items():
        if route != "sparse" or dtype.is_signed:
            assert cast(x, dtype).tolist() == expected, route
    for narrow in torch.float32, BFLOAT, HALF, torch.float8_e5m2:
        assert x[:3].to(narrow).to(dtype).tolist() == expected[:3]
    if dtype.is_signed:
        assert x[None].sum(0, dtype=dtype).tolist() == x[None].cumsum(0, dtype=dtype)[0].tolist() == expected


def test_the_first_float_past_int64_saturates():
    found = torch.full((2,), 2.0**63, dtype=torch.int64), torch.scalar_tensor(2.0**63, dtype=torch.int64)
    assert {each.max().item() for each in found} == {2**63 - 1}


def test_float8_e4m3fn_overflows_to_448():
    x = torch.tensor([500, -math.inf, -3, 1e30])
    expected = torch.tensor([448.0, -448, -3, 448])
    for source in x, x.double(), x.half(), x.bfloat16(), x.to(torch.float8_e5m2):
        assert_same_bits(source.to(E4M3).float(), expected)
    assert torch.tensor([500, -500]).to(E4M3).float().tolist() == [448, -448]
    assert_same_bits(torch.mul(x, 1, out=room(x, E4M3)).float(), expected)
    assert torch.full((2,), -500, dtype=E4M3).float().tolist() == [-448, -448]


NUMBERS = {
    "fill_": lambda x, number: x.fill_(number),
    "full": lambda x, number: torch.full((2,), number, dtype=x.dtype),
    "scalar_tensor": lambda x, number: torch.scalar_tensor(number, dtype=x.dtype),
    "copy_": lambda x, number: x.copy_(number),
    "masked_fill": lambda x, number: x.masked_fill(x == 0, number),
    "index_fill": lambda x, number: x.index_fill(0, torch.arange(2), number),
    "scatter": lambda x, number: x.scatter(0, torch.arange(2), number),
    "where": lambda x, number: torch.where(x == 0, number, x),
    "pad": lambda x, number: functional.pad(x, (1, -2), value=number),
    "clamp": lambda x, number: x.clamp(number),
    "threshold": lambda x, number: functional.threshold(x, 0, number),
    "nan_to_num": lambda x, number: (x / x).nan_to_num(number),
    "linspace": lambda x, number: torch.linspace(number, 2, 1, dtype=x.dtype),
    "eq": lambda x, number: ((x + 1) == number).to(x.dtype),
}


@pytest.mark.parametrize("route", NUMBERS)
def test_a_python_number_goes_through_float32(route, monkeypatch):
    """x86 does so by itself and Arm does not, so see too that PyTorch is handed the rounded number."""
    number, settle, handed = 1 + 2**-11 + 2**-40, casts.settled, []
    monkeypatch.setattr(casts, "settled", lambda *args: handed.append(settle(*args)) or handed[-1])
    assert NUMBERS[route](torch.zeros(2, dtype=HALF), number).eq(1).all()
    assert 1 + 2**-11 in handed


def test_the_bindings_are_handed_rounded_numbers_where_they_would_round_otherwise(monkeypatch):
    number, settle, handed = 1 + 2**-11 + 2**-40, casts.settled, []
    x, stock = torch.zeros(2, dtype=HALF), torch.tensor
    literals._does_pytorch_differ()
    monkeypatch.setattr(literals, "_does_pytorch_differ", lambda: True)
    monkeypatch.setattr(casts, "settled", lambda *args: handed.append(settle(*args)) or handed[-1])
    with literals.literals_through_float32():
        for build in (
            lambda: torch.tensor([[number], (number,)], dtype=HALF),
            lambda: torch.tensor([doubles(number)[0]], dtype=HALF),
            lambda: torch.tensor(data=number, dtype=HALF),
            lambda: torch.as_tensor([number], dtype=HALF),
            lambda: torch.asarray([number], dtype=HALF),
            lambda: x.new_tensor([number]),
            lambda: assigned(x, 0, number)[0],
        ):
            handed.clear()
            assert build().eq(1).all()
            assert 1 + 2**-11 in handed
        assert x.new_tensor([number], dtype=torch.float64).item() == number
        assert torch.tensor([500, -1e9], dtype=E4M3).float().tolist() == [448, -448]
        with torch.device("meta"):
            assert torch.tensor([1.0]).is_meta
    assert torch.tensor is stock


def test_pytorchs_errors_stay():
    x = torch.zeros(2, dtype=HALF)
    for call in (
        lambda: x.fill_(1e300),
        lambda: x.long().fill_(math.nan),
        lambda: torch.neg(x.double(), out=x),
        lambda: torch.cat([x], out=x.long()),
        lambda: x.index_put_((torch.arange(2),), x.double()),
    ):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            call()
        assert not isinstance(caught.value, ro.UnsupportedError)
    assert not x.any()


def test_float64_is_refused_on_its_way_to_a_type_that_we_lack():
    with pytest.raises(ro.UnsupportedError, match="float32 first"):
        doubles(1).to(torch.float8_e4m3fnuz)
    assert doubles(1).float().to(torch.float8_e4m3fnuz).float() == 1


@pytest.mark.parametrize("dtype", [HALF, BFLOAT, torch.float32, torch.float64])
def test_nans_sign_is_read_as_positive(dtype):
    x = torch.tensor([math.nan, -0.0, 2], dtype=dtype)
    x = torch.cat([x, -x]).repeat(9)
    expected, ones = torch.tensor([False, True, False, False, False, True] * 9), torch.ones_like(x)
    assert x.signbit().equal(expected)
    assert torch.signbit(x, out=expected.clone()).equal(expected)
    for found in ones.copysign(x), ones.clone().copysign_(x), torch.copysign(ones, x, out=x.clone()):
        assert found.eq(-1).equal(expected)
    assert (-ones).copysign(-math.nan).eq(1).all()
