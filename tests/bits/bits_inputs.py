"""Inputs that are the same on every machine: bit patterns from a hash, with no libm and no generator."""

import hashlib
import math

import ml_dtypes
import numpy as np
import torch

KINDS = ("ordinary", "extreme", "nonfinite")
# Where functions have a zero, a pole or a corner, saturate, or overflow.
LANDMARKS = (0.0, -0.0, 1, -1, 0.5, -0.5, 2, 3, -3, 6, 10, -16.5, 20, -20, 89, -89, -104)
DEFAULT_SHAPE = (6, 67)


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


class Inputs:
    """Calling it gives the next tensor, whose gradient is recorded too."""

    def __init__(self, type_name, kind):
        self.dtype, self.tracked = getattr(torch, type_name), []
        self._type, self._kind, self._calls = numpy_type(type_name), kind, 0

    def __call__(self, *shape):
        return self._tracking(self._values(shape))

    def positive(self, *shape):
        values = self._values(shape)
        return self._tracking(np.abs(values) if self._kind == "ordinary" else values)

    def probabilities(self, *shape):
        values = np.abs(self._values(shape, exponents=(-6, 0)))
        return self._tracking(np.where(values <= 1, values, 1))

    def constant(self, *shape):
        return self._tensor(self._values(shape))

    def ids(self, count, *shape):
        return torch.from_numpy(self._integers(count, shape))

    def mask(self, *shape):
        return torch.from_numpy(self._integers(4, shape) > 0)

    def gradient_for(self, result):
        """It is ordinary beside extreme inputs, whose own effect it would drown."""
        name = str(result.dtype).removeprefix("torch.")
        source = Inputs(name, "nonfinite" if self._kind == "nonfinite" else "ordinary")
        source._calls = self._calls = self._calls + 1000
        return source.constant(result.numel()).view(result.shape)

    def _integers(self, count, shape):
        self._calls += 1
        stream = hashlib.shake_128(str(self._calls).encode()).digest(8 * math.prod(shape))
        return (np.frombuffer(stream, "<u8") % np.uint64(count)).astype(np.int64).reshape(shape)

    def _floats(self, count, low, high):
        """Every step is exact, and the type holds the result."""
        info = ml_dtypes.finfo(self._type)
        exponents = np.maximum(self._integers(high - low, (count,)) + low, info.minexp - info.nmant)
        lost = np.maximum(info.minexp - exponents, 0)
        digits = (self._integers(2**info.nmant, (count,)) + 2**info.nmant) >> lost
        sizes = np.ldexp(digits.astype(np.float64), (exponents + lost - info.nmant).astype(np.int32))
        return np.minimum(sizes, float(info.max)) * (1 - 2 * self._integers(2, (count,)))

    def _values(self, shape, exponents=(-4, 2)):
        shape, info = shape or DEFAULT_SHAPE, ml_dtypes.finfo(self._type)
        values = self._floats(count := math.prod(shape), *exponents)
        planted = ()
        if self._kind == "extreme":  # in stretches, so that not every sum overflows
            third, lowest = count // 3, info.minexp - info.nmant
            values[:third] = self._floats(third, lowest, info.maxexp)
            values[third : 2 * third] = self._floats(third, -8, 8)
            planted = (*LANDMARKS, float(info.max), -float(info.max), float(info.smallest_subnormal))
        elif self._kind == "nonfinite" and count >= 16:
            values[0] = math.inf  # so that two operands' infinities meet
            planted = (0.0, -math.inf, math.nan, math.inf, -0.0)[: count // 16]
        for place, value in zip(self._integers(count or 1, (len(planted),)), planted[:count], strict=False):
            values[place] = value
        return values.reshape(shape)

    def _tensor(self, values):
        patterns = values.astype(self._type).view(f"i{self._type.itemsize}")
        return torch.from_numpy(patterns).view(self.dtype)

    def _tracking(self, values):
        self.tracked.append(self._tensor(values).requires_grad_())
        return self.tracked[-1]
