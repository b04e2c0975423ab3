"""Random numbers from a key and a counter, so that each element is computed on its own.

The bits of element `i` are SplitMix64's output for the state `key + (i + 1) * gamma`. See Steele, Lea and
Flood, "Fast splittable pseudorandom number generators" (2014).
"""

import inspect
import math
from collections.abc import Callable

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from roundonce._core.formulas import Value, as_float, at_most, column, function, log, where
from roundonce._core.shape_dtype import ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.checks import check_float_result
from roundonce._ops.base.evaluating import PerRow, Shared, evaluate
from roundonce._ops.base.kinds import Arrays, Count, Ids, Text, Type
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.distributions import IN_FLOAT64, mixed

_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_WIDTH = 1024  # of the rows that elements are counted in
RARE = 2.0**-14  # 24 random bits may overstate a smaller probability by more than a thousandth


def _unit(bits: Value) -> Value:
    """From 0 up to 1, in equal steps."""
    return as_float(bits >> 40) * 2.0**-24


def _open_unit(bits: Value) -> Value:
    """Strictly between 0 and 1, in finer steps near 0."""
    return at_most((as_float(bits >> 33) + 0.5) * 2.0**-31, 1 - 2.0**-24)


def _normal(bits: Value, mean: Value, std: Value) -> Value:
    """Box and Muller's transform, with the radius from the high bits and the angle from the low ones."""
    angle = math.tau * _unit(bits * 2**40)
    return mean + std * (function("sqrt", -2 * log(_open_unit(bits))) * function("cos", angle))


def _fine_bernoulli(bits: Value, p: Value) -> Value:
    """The next 24 bits decide within the step that a rare `p` lies in."""
    is_within = (p >= RARE) | (_unit(bits * 2**24) * 2.0**-24 < p - _unit(bits))
    return where((_unit(bits) < p) & is_within, bits.like(1), 0)


_IN_FLOAT32: dict[str, Callable[..., Value]] = {
    "bits": lambda bits, unused: bits,
    "bernoulli": lambda bits, p: where(_unit(bits) < p, bits.like(1), 0),
    "fine_bernoulli": _fine_bernoulli,
    "uniform": lambda bits, low, span, top: at_most(low + span * _unit(bits), top),
    "normal": _normal,
    "exponential": lambda bits, rate: -function("log1p", -_open_unit(bits)) / rate,
}
PARAMETER_COUNTS = {
    name: len(inspect.signature(body).parameters) - 1 for name, body in (_IN_FLOAT32 | IN_FLOAT64).items()
}
FIXED_TYPES = {"bits": INT64.name, "bernoulli": BOOL.name, "fine_bernoulli": BOOL.name}


def steps_type(distribution: str, dtype: str) -> DType:
    return FLOAT32 if distribution in _IN_FLOAT32 and dtype != FLOAT64.name else FLOAT64


def _drawn(key: Value, row: Value, *parameters: Value, distribution: str) -> Value:
    start = key + (row * _WIDTH + 1) * _GAMMA
    body = (IN_FLOAT64 if parameters[0].dtype is FLOAT64 else _IN_FLOAT32)[distribution]
    return body(mixed(start + column(key) * _GAMMA), *parameters)


class Draw(Operation, counts_as="exp"):
    """A vector of `count` numbers. The key has no axes. Each parameter has none, or is such a vector."""

    parameters: Arrays
    key: Ids
    count: Count
    distribution: Text
    dtype: Type

    is_linear = False

    def check(self, dtype: str) -> None:
        name, count = self.distribution, len(self.parameters)
        if PARAMETER_COUNTS.get(name) != count:
            raise ValueError(f"there is no distribution {name!r} of {count} parameters")
        fits = all(tuple(each.shape) in ((), (self.count,)) for each in self.parameters)
        if not fits or self.key.shape or type_name(self.key) != INT64.name:
            raise ValueError(
                "the key must be one int64, and each parameter one number or one for each element"
            )
        if name not in FIXED_TYPES:
            check_float_result(name, dtype)
        elif dtype != FIXED_TYPES[name]:
            raise TypeError(f"{name} gives {FIXED_TYPES[name]}, not {dtype}")

    def result(self) -> ShapeDtype:
        return ShapeDtype((self.count,), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        whole, rest = divmod(self.count, _WIDTH)
        numbers, working = (
            planner.positions((whole + 1,), 0),
            steps_type(self.distribution, result.dtype.name),
        )

        def as_rows(vector: View, first: int, shape: Shape) -> View:
            (step,) = vector.strides
            return vector.part(0, first * _WIDTH, math.prod(shape)).restride(shape, (_WIDTH * step, step))

        for first, shape in (0, (whole, _WIDTH)), (whole, (1, rest)):
            if math.prod(shape):
                counters = Shared(self.key, INT64), PerRow(numbers.part(0, first, shape[0]), INT64)
                parameters = [
                    as_rows(each, first, shape) if each.ndim else Shared(each, working)
                    for each in self.parameters
                ]
                outs, name = [as_rows(result, first, shape)], self.distribution
                evaluate(
                    planner, _drawn, outs, shape, *counters, *parameters, working=working, distribution=name
                )
