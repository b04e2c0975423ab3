import pytest
from on_device import DEVICE
from random_formulas import assert_random_formula_agrees


@pytest.mark.parametrize("seed", range(6))
def test_random_formulas(seed):
    assert_random_formula_agrees("triton", seed, DEVICE)
