"""Random numbers from a key and a counter, so that each element is computed on its own.

The bits of element `i` are SplitMix64's output for the state `key + (i + 1) * gamma`. See Steele, Lea and
Flood, "Fast splittable pseudorandom number generators" (2014).
"""

import inspect
import math
from collections.abc import Callable

from roundonce._core.dtypes import BOOL, INT64
from roundonce._core.formulas import Value, as_float, column, function, log, where
from roundonce._core.shape_dtype import ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.checks import check_float_result
from roundonce._ops.base.evaluating import PerRow, Shared, evaluate
from roundonce._ops.base.kinds import Arrays, Count, Ids, Text, Type
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.planner import Planner

_GAMMA, _FIRST, _SECOND = (
    each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_WIDTH = 1024  # of the rows that elements are counted in


def _mixed(state: Value) -> Value:
    z = (state ^ state >> 30) * _FIRST
    z = (z ^ z >> 27) * _SECOND
    return z ^ z >> 31


def _at_most(x: Value, limit: Value | float) -> Value:
    return where(x > limit, limit, x)


def _unit(bits: Value) -> Value:
    """From 0 up to 1, in equal steps."""
    return as_float(bits >> 40) * 2.0**-24


def _open_unit(bits: Value) -> Value:
    """Strictly between 0 and 1, in finer steps near 0."""
    return _at_most((as_float(bits >> 33) + 0.5) * 2.0**-31, 1 - 2.0**-24)


def _normal(bits: Value, mean: Value, std: Value) -> Value:
    """Box and Muller's transform, with the radius from the high bits and the angle from the low ones."""
    angle = math.tau * _unit(bits * 2**40)
    return mean + std * (function("sqrt", -2 * log(_open_unit(bits))) * function("cos", angle))


DISTRIBUTIONS: dict[str, Callable[..., Value]] = {
    "bits": lambda bits, unused: bits,
    "bernoulli": lambda bits, p: where(_unit(bits) < p, bits.like(1), 0),
    "uniform": lambda bits, low, span, top: _at_most(low + span * _unit(bits), top),
    "normal": _normal,
    "exponential": lambda bits, rate: -function("log1p", -_open_unit(bits)) / rate,
}
PARAMETER_COUNTS = {name: len(inspect.signature(body).parameters) - 1 for name, body in DISTRIBUTIONS.items()}
FIXED_TYPES = {"bits": INT64.name, "bernoulli": BOOL.name}


def _drawn(key: Value, row: Value, *parameters: Value, distribution: str) -> Value:
    start = key + (row * _WIDTH + 1) * _GAMMA
    return DISTRIBUTIONS[distribution](_mixed(start + column(key) * _GAMMA), *parameters)


class Draw(Operation, counts_as="exp"):
    """A vector of `count` numbers. The key and each parameter is an array with no axes."""

    parameters: Arrays
    key: Ids
    count: Count
    distribution: Text
    dtype: Type

    is_linear = False
    is_narrow = True

    def check(self, dtype: str) -> None:
        name, count = self.distribution, len(self.parameters)
        if PARAMETER_COUNTS.get(name) != count:
            raise ValueError(f"there is no distribution {name!r} of {count} parameters")
        if any(each.shape for each in self.arrays()) or type_name(self.key) != INT64.name:
            raise ValueError("the key must be one int64, and each parameter one number")
        if name not in FIXED_TYPES:
            check_float_result(name, dtype)
        elif dtype != FIXED_TYPES[name]:
            raise TypeError(f"{name} gives {FIXED_TYPES[name]}, not {dtype}")

    def result(self) -> ShapeDtype:
        return ShapeDtype((self.count,), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        whole, rest = divmod(self.count, _WIDTH)
        numbers, (step,) = planner.positions((whole + 1,), 0), result.strides
        for first, rows, width in (0, whole, _WIDTH), (whole, 1, rest):
            if rows * width:
                start = result.part(0, first * _WIDTH, rows * width)
                part = start.restride((rows, width), (_WIDTH * step, step))
                counters = Shared(self.key, INT64), PerRow(numbers.part(0, first, rows), INT64)
                parameters = map(Shared, self.parameters)
                evaluate(
                    planner,
                    _drawn,
                    [part],
                    part.shape,
                    *counters,
                    *parameters,
                    distribution=self.distribution,
                )
