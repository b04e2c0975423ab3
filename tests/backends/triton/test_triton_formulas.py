import pytest
from doubles import EXACT, body_of, operands_of
from on_device import DEVICE
from random_formulas import assert_random_formula_agrees, evaluated
from support import assert_same_bits


@pytest.mark.parametrize("seed", range(6))
def test_random_formulas(seed):
    assert_random_formula_agrees("triton", seed, DEVICE)


@pytest.mark.parametrize("name", EXACT)
def test_functions_of_float64(name):
    arguments = body_of(name), *operands_of(name, 4)
    assert_same_bits(evaluated("triton", *arguments, device=DEVICE), evaluated("cpu", *arguments))
