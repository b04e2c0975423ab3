"""Running a formula on a back end, and drawing one that uses any opcode."""

import operator
import random

import numpy as np
from support import assert_same_bits, make_data, to_numpy, to_torch

from roundonce._arrays import frontend_of
from roundonce._core import formulas
from roundonce._core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64
from roundonce._core.plans import Evaluate
from roundonce._dispatch import catalogue


def evaluated(backend, body, *arrays, device=None):
    """The result is like the first array. With a `device`, the back end is given tensors there."""
    given = [each.copy() for each in (arrays[0], *arrays)]
    given = [to_torch(each, device) for each in given] if device else given
    out, *inputs = (frontend_of(each).view(each, "an array") for each in given)
    formula = formulas.Formula(body, *[formulas.Parameter(each.dtype) for each in inputs])
    catalogue.load(backend).evaluate(Evaluate(formula, (out,), tuple(inputs), ()))
    return to_numpy(given[0]) if device else given[0]


def _times_count(product, count):
    return count > 0, product * count, count - 1


def factorial(n):
    return formulas.loop(_times_count, n.like(1), n)


def _moves(pick, rng):
    """`pick` gives an earlier value of a type."""
    number, real = rng.choice([FLOAT32, FLOAT32, FLOAT64, INT64]), rng.choice([FLOAT32, FLOAT64])
    logical = rng.choice([BOOL, INT64])
    return [
        lambda: rng.choice([operator.add, operator.sub, operator.mul])(pick(number), pick(number)),
        lambda: pick(real) / pick(real),
        lambda: pick(real) * rng.choice([0.1, -0.0, 3, 1e-40]),
        lambda: rng.choice([operator.neg, abs])(pick(real)),
        lambda: rng.choice([operator.lt, operator.ge, formulas.Value.equals])(pick(number), pick(number)),
        lambda: rng.choice([operator.and_, operator.or_, operator.xor])(pick(logical), pick(logical)),
        lambda: formulas.where(rng.choice([pick(BOOL), ~pick(BOOL)]), pick(number), pick(number)),
        lambda: formulas.as_float(pick(INT64) >> rng.randrange(33, 64)),
        lambda: pick(FLOAT32).to(FLOAT64) + pick(FLOAT64),
        lambda: pick(FLOAT64).to(FLOAT32),
        lambda: pick(FLOAT32).rounded(rng.choice([BFLOAT16, FLOAT16])),
        lambda: formulas.function(rng.choice(["sqrt", "exp", "log"]), pick(FLOAT32)),
        lambda: pick(FLOAT32) - pick(FLOAT32).apply(rng.choice(formulas.REDUCTIONS)),
    ]


def _random_body(seed):
    def body(x, y, n):
        rng, values = random.Random(seed), [x, y, n, x.to(FLOAT64), x < y, formulas.column(x)]

        def pick(dtype):
            return rng.choice([each for each in values if each.dtype is dtype][-4:])

        for _ in range(24):
            values.append(rng.choice(_moves(pick, rng))())
        # Each column shows another of the values, so that no NaN or large term hides the rest.
        result = x
        for place, each in enumerate(values):
            shown = formulas.where(each, x, y) if each.dtype is BOOL else each
            shown = formulas.as_float(shown & 2**24 - 1) if each.dtype is INT64 else shown.to(FLOAT32)
            result = formulas.where(formulas.column(x).equals(place), shown, result)
        return result

    return body


def assert_random_formula_agrees(backend, seed, device=None):
    rng, kinds = np.random.default_rng(seed), ["normal", "normal", "whole range", "special"]
    x, y = (np.stack([make_data(rng, kind, (30,), "float32") for kind in kinds]) for _ in range(2))
    arguments = _random_body(seed), x, y, rng.integers(-(2**63), 2**63, x.shape)
    assert_same_bits(evaluated(backend, *arguments, device=device), evaluated("reference", *arguments))
