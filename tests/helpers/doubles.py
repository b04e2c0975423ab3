"""The float64 opcodes, each with its exact function and with operands from all over its range."""

import math
from fractions import Fraction

import mpmath as mp
import numpy as np

from roundonce._core import formulas

EDGES = [0, 1, 0.5, 2, 3, 5e-324, 1e-310, 1e-17, 709.7, 710, 745, 746, 2.0**22, 1.7e308, math.inf, math.nan]
EDGES += [math.pi, 1e22, 6381956970095103 * 2.0**797]  # no float64 is nearer to a multiple of π/2


def _fmod(x, y):
    x, y = Fraction(float(x)), Fraction(float(y))
    return mp.mpf(float(x - int(x / y) * y))


EXACT = {
    **{name: getattr(mp, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos")},
    "erf": lambda x: mp.erf(max(min(x, 30), -30)),
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "floor": mp.floor,
    "exponent_of": lambda x: mp.frexp(x)[1],
    "pow": mp.power,
    "fmod": _fmod,
}


def body_of(name):
    return getattr(formulas, name.replace("pow", "power"))


def whole_range(rng, count):
    sizes = [2 ** rng.uniform(-1074, 1024, count), rng.uniform(0, 750, count), rng.uniform(0, 7, count)]
    sizes += [
        1 + 2 ** rng.uniform(-53, 0, count) * rng.choice([-1, 1], count),
        2 ** rng.uniform(-60, 30, count),
    ]
    return np.concatenate([EDGES, -np.float64(EDGES), np.concatenate(sizes) * rng.choice([-1, 1], 5 * count)])


def operands_of(name, count):
    rng = np.random.default_rng(0)
    x = whole_range(rng, count)
    if name not in ("pow", "fmod"):
        return [x]
    with np.errstate(all="ignore"):
        near = rng.uniform(-745, 710, len(x)) / np.log(abs(x)) if name == "pow" else x / 1e3
    edges = np.float64([0, -0.0, 1, -1, 2, -3, 0.5, math.inf, -math.inf, math.nan])
    pairs = [(x, rng.permutation(x)), (abs(x), near), (edges.repeat(len(edges)), np.tile(edges, len(edges)))]
    return list(map(np.concatenate, zip(*pairs, strict=True)))
