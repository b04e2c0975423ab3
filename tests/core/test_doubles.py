"""The functions of float64: near the exact answer, and with the same bits on the reference and the CPU."""

import math

import mpmath as mp
import numpy as np
import pytest
from doubles import EXACT, body_of, operands_of
from random_formulas import evaluated
from support import assert_same_bits

UNITS = {"sqrt": 0.5, "floor": 0, "exponent_of": 0, "fmod": 0, "exp": 1, "pow": 1}
AT_EDGES = {
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "exponent_of": lambda x: np.frexp(x)[1] * 1.0,
    "pow": np.power,
}


@pytest.mark.parametrize("name", EXACT)
def test_accuracy(name):
    operands = operands_of(name, 150)
    found = evaluated("cpu", body_of(name), *operands)
    with np.errstate(all="ignore"):
        rough = (AT_EDGES.get(name) or getattr(np, name))(*operands)
    is_edge = (rough == 0) | ~np.isfinite([rough, *operands]).all(0) | (operands[0] == 0)
    is_edge &= (name != "sigmoid") | ~(abs(operands[0]) < 800)  # NumPy's quotient overflows too soon
    np.testing.assert_array_equal(found[is_edge], rough[is_edge])
    assert (np.signbit(found) == np.signbit(rough))[rough == 0].all()
    with mp.workprec(120):
        for result, *row in zip(found[~is_edge], *[each[~is_edge] for each in operands], strict=True):
            exact = EXACT[name](*map(mp.mpf, row))
            assert abs(result - exact) / math.ulp(float(exact)) <= UNITS.get(name, 2.5), row


def test_a_power_that_is_a_float64_is_exact():
    pairs = [(base, n) for base in range(2, 200) for n in range(1, 53) if base**n < 2**53]
    pairs += [(2, n) for n in range(-1074, 1024)] + [(10, n) for n in range(23)]
    found = evaluated("cpu", body_of("pow"), *np.float64(pairs).T)
    assert found.tolist() == [math.ldexp(1, n) if base == 2 else base**n for base, n in pairs]


@pytest.mark.parametrize("name", EXACT)
def test_the_reference_agrees(name):
    arguments = body_of(name), *operands_of(name, 4)
    assert_same_bits(evaluated("cpu", *arguments), evaluated("reference", *arguments))
