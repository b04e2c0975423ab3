"""The benchmark's inputs. Every process that asks for one gets the same. Copy one before changing it."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roundonce._arrays.numpy import native_type
from roundonce._cli.bench.sizes import Shapes
from roundonce._core.dtypes import BY_NAME

_drawn: dict[tuple[str, int], np.ndarray] = {}


def rng_for(*purpose: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(purpose).encode()))


def _normal(dtype: str, draw: int, count: int) -> np.ndarray:
    """Return the start of a stream of values. It is kept, since drawing takes longer than any row."""
    if len(_drawn.get((dtype, draw), ())) < count:
        _drawn[dtype, draw] = (
            rng_for(draw).standard_normal(count, np.float32)
            if dtype == "float32"
            else _normal("float32", draw, count).astype(native_type(BY_NAME[dtype]))
        )
    return _drawn[dtype, draw][:count]


@dataclass(frozen=True)
class Data:
    """Arrays of different `draw`s are independent."""

    shapes: Shapes
    dtype: str

    def of_type(self, values: np.ndarray) -> np.ndarray:
        return values.astype(native_type(BY_NAME[self.dtype]), copy=False)

    def single(self, *shape: int, draw: int = 0) -> NDArray[np.float32]:
        return _normal("float32", draw, math.prod(shape)).reshape(shape)

    def normal(self, *shape: int, draw: int = 0) -> np.ndarray:
        return _normal(self.dtype, draw, math.prod(shape)).reshape(shape)

    def terms(self, *shape: int, draw: int = 0) -> np.ndarray:
        """Return values that are to be summed."""
        return self.normal(*shape, draw=draw)

    def integers(self, *shape: int, draw: int = 0) -> np.ndarray:
        return self.of_type(np.rint(2 * self.single(*shape, draw=draw)))

    def log_normal(self, *shape: int) -> np.ndarray:
        """Return positive values of many magnitudes, whose sums round even in float64."""
        return self.of_type(np.exp(4 * self.single(*shape)))

    def masked(self, *shape: int) -> NDArray[np.float32]:
        """Return attention's scores under a padding mask: three rows in four end in -inf."""
        rows, columns = shape[-2:]
        is_seen = np.arange(columns) < (np.arange(rows)[:, None] % 4 + 1) * columns / 4
        return np.where(is_seen, self.single(*shape), np.float32(-np.inf))

    def probabilities(self, scores: NDArray[np.float32]) -> np.ndarray:
        powers = np.exp(4 * scores)
        powers /= powers.sum(-1, keepdims=True)
        return self.of_type(powers)

    def mostly_zero(self, *shape: int) -> np.ndarray:
        values = self.normal(*shape).copy()
        values[rng_for(shape).integers(100, size=shape, dtype=np.int8) > 0] = 0
        return values

    def uniform(self, extent: int, count: int, draw: int = 0) -> NDArray[np.int64]:
        return rng_for(extent, count, draw).integers(extent, size=count)

    def zipf(self, extent: int, count: int) -> NDArray[np.int64]:
        rng = rng_for(extent, count)
        frequencies = 1 / (1 + rng.permutation(extent))
        return rng.choice(extent, count, p=frequencies / frequencies.sum())
