"""The roots of unity, from integers and single IEEE steps, so that they are the same on every machine."""

import functools
import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Doubles: TypeAlias = NDArray[np.float64]

_HALVINGS = 6  # of a right angle
_POINTS = 4 << _HALVINGS
_BITS, _KEPT = 160, 120  # after the point; the bits that are dropped hold the errors


@functools.cache
def _landmarks() -> Doubles:
    """Return the cosines and sines of `_POINTS` even angles, and then what their rounding has left out."""
    one, cos = 1 << _BITS, 0
    for _ in range(_HALVINGS):
        cos = math.isqrt((one + cos) << _BITS - 1)
    sin, points = math.isqrt(one * one - cos * cos), [(one, 0)]
    while len(points) < _POINTS:
        x, y = points[-1]
        points.append((x * cos - y * sin >> _BITS, x * sin + y * cos >> _BITS))
    exact = [[(each >> _BITS - _KEPT - 1) + 1 >> 1 for each in part] for part in zip(*points, strict=True)]
    rests = [[each - int(float(each)) for each in part] for part in exact]
    return np.array([[each / (1 << _KEPT) for each in part] for part in exact + rests])


def roots_of_unity(steps: NDArray[np.int64], count: int) -> Doubles:
    """Return the cosines and then the sines of `2 * pi * steps / count`, each within `2**-53`."""
    scaled = steps % count * _POINTS
    nearest = (scaled + count // 2) // count
    angle = (scaled - nearest * count) / (count * _POINTS) * math.tau
    square = angle * angle
    drop = square * (1 / 2 - square * (1 / 24 - square * (1 / 720)))  # 1 less the cosine
    rise = angle - angle * square * (1 / 6 - square * (1 / 120 - square * (1 / 5040)))
    cos, sin, cos_rest, sin_rest = _landmarks()[:, nearest % _POINTS]
    return np.stack([cos + (cos_rest - cos * drop - sin * rise), sin + (sin_rest - sin * drop + cos * rise)])
