"""The formulas' verifier and derivatives, and random formulas on the reference and the CPU."""

import math

import numpy as np
import pytest
from random_formulas import assert_random_formula_agrees, evaluated, factorial

from roundonce._core.dtypes import FLOAT64, INT8, INT64
from roundonce._core.formulas import (
    FUNCTIONS,
    Formula,
    Parameter,
    derivative,
    exp,
    function,
    power,
    row_max,
    row_mean,
    row_sum,
    stated,
    where,
)

FLOAT, WIDE, INTEGER = Parameter(), Parameter(FLOAT64), Parameter(INT64)
BACKENDS = ["reference", "cpu"]


@pytest.mark.parametrize(
    ("body", "parameters", "message"),
    [
        (lambda x, y: x + y, [FLOAT, WIDE], "no 'add' from"),
        (row_sum, [WIDE], "no 'sum' from"),
        (lambda x: x & x, [FLOAT], "no 'and' from"),
        (lambda n: n / n, [INTEGER], "no 'divide' from"),
        (lambda x: where(x, x, x), [FLOAT], "no 'where' from"),
        (lambda x: x.rounded(INT8), [FLOAT], "rounds to bfloat16 or float16"),
        (lambda n: n >> n, [INTEGER], "shifts by a constant"),
        (lambda n: n + 2**63, [INTEGER], "does not hold the constant"),
        (lambda x: x > 0, [FLOAT], "result is a number"),
        (lambda x: x if x > 0 else -x, [FLOAT], "cannot branch"),
        (lambda x: Formula(lambda y: x + y, FLOAT), [FLOAT], "belongs to another formula"),
    ],
)
def test_the_verifier_refuses(body, parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Formula(body, *parameters)


@pytest.mark.parametrize("backend", BACKENDS)
def test_integers_are_combined_bit_by_bit(backend):
    arrays = np.int64([6, -1]), np.int64([3, 5])
    assert evaluated(backend, lambda a, b: (a & b) * 100 + (a | b), *arrays).tolist() == [207, 499]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_chain(backend):
    def chain(x):
        for _ in range(1000):
            x = x * 1.001 + 0.001
        return x

    x = np.float32([0, 1, -3])
    assert evaluated(backend, chain, x).tolist() == chain(x).tolist()


def slope(body, order=1):
    return slope(lambda x: derivative(body, 0, x.like(1), x), order - 1) if order else body


SMOOTH = {
    **{name: lambda x, name=name: function(name, x) for name in FUNCTIONS if name != "pow"},
    "pow": lambda x: power(x, x),
    "arithmetic": lambda x: abs(-x) * x / (x - 3) + x,
    "conversions": lambda x: (x.to(FLOAT64) * x.to(FLOAT64) * 3).to(x.dtype) * x,
    "reductions": lambda x: row_sum(x * x) * row_max(x) + row_mean(x * x * x) * x,
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", SMOOTH)
def test_each_rule_agrees_with_differences(name, order):
    x, step = np.float32([0.5, 0.75, 1.25]), 2**-7
    below, above = (
        evaluated("reference", slope(SMOOTH[name], order - 1), x + each) for each in (-step, step)
    )
    found = evaluated("reference", slope(SMOOTH[name], order), x)
    np.testing.assert_allclose(found, (above - below) / (2 * step), rtol=1e-3, atol=1e-4)


def test_a_branch_that_is_left_out_adds_no_nan():
    body = slope(lambda x: where(x > 0, function("sqrt", x), x * 3))
    assert evaluated("reference", body, np.float32([-1, 0, 4, -math.inf])).tolist() == [3, 3, 0.25, 3]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stated_rule_replaces_the_derived_one_and_has_derivatives_itself(backend):
    body, x = stated(exp, lambda change, x: change * x * x), np.float32([3, 5])
    found = [evaluated(backend, slope(body, order), x).tolist() for order in (1, 2, 3, 4)]
    assert found == [[9, 25], [6, 10], [2, 2], [0, 0]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_element_leaves_a_loop_in_its_own_time(backend):
    assert evaluated(backend, factorial, np.float64([0, 5, 1, 18, math.nan])).tolist() == [
        1,
        120,
        1,
        math.factorial(18),
        1,
    ]


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas(seed):
    assert_random_formula_agrees("cpu", seed)
