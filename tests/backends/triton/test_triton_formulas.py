import numpy as np
import pytest
from doubles import EXACT, body_of, operands_of
from on_device import DEVICE
from random_formulas import assert_random_formula_agrees, evaluated, factorial
from support import assert_same_bits


@pytest.mark.parametrize("seed", range(6))
def test_random_formulas(seed):
    assert_random_formula_agrees("triton", seed, DEVICE)


@pytest.mark.parametrize("name", EXACT)
def test_functions_of_float64(name):
    arguments = body_of(name), *operands_of(name, 4)
    assert_same_bits(evaluated("triton", *arguments, device=DEVICE), evaluated("cpu", *arguments))


def test_each_element_leaves_a_loop_in_its_own_time():
    assert evaluated("triton", factorial, np.float64([0, 5, 3]), device=DEVICE).tolist() == [1, 120, 6]
