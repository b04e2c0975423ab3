"""What the CPU back end costs apart from its throughput: hard data, growth, memory and start-up."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import roundonce as ro
from roundonce._cli import workloads as spell
from roundonce._cli.bench import compare
from roundonce._cli.bench.checking import WrongResultError, check_product
from roundonce._cli.bench.data import Data, rng_for
from roundonce._cli.bench.rows import MAIN_ROWS, MOVING_ROWS, row_count
from roundonce._cli.bench.sizes import Shapes
from roundonce._cli.timing import race, sampler
from roundonce._cli.workload import Workload
from roundonce._core.dtypes import BY_NAME

_DTYPE = "bfloat16"  # float16 has too little range to defeat the first tier
_SORTED_ROWS = {"embedding_grad sorted"}  # sorting the ids would part the terms that cancel


class HardData(Data):
    """Terms span the type's whole range and cancel to 0 along every axis, which defeats the fast tiers."""

    def terms(self, *shape: int, draw: int = 0) -> np.ndarray:
        half = tuple(max(extent // 2, 1) for extent in shape)
        reach = BY_NAME[self.dtype].max_exponent - 3
        exponents = rng_for(shape, draw).integers(-reach, reach, half, np.int16)
        values = self.of_type(np.ldexp(self.single(*half, draw=draw), exponents))
        for axis in np.flatnonzero(np.array(shape) > 1):
            values = np.concatenate([values, -values], axis)
        return values

    def uniform(self, extent: int, count: int, draw: int = 0) -> np.ndarray:
        return np.tile(super().uniform(extent, count // 2, draw), 2)

    def zipf(self, extent: int, count: int) -> np.ndarray:
        return np.tile(super().zipf(extent, count // 2), 2)


class Strain(NamedTuple):
    """Times are in seconds, given `out=`."""

    row: str
    normal: float
    hard: float | None
    whole: float  # this and the next begin with none of their data in the cache
    tenth: float
    extra_bytes: int


class ProductData(NamedTuple):
    """Seconds for `x @ w.T` on one kind of data, and on normal data in the same rounds."""

    row: str
    dtype: str
    seconds: float
    normal: float


class StartUp(NamedTuple):
    """Seconds, after the dependencies have been imported."""

    importing: float
    cold_call: float
    warm_call: float


def _a_tenth(shapes: Shapes) -> Shapes:
    def shrink(size: Any) -> Any:
        return max(size // 10, 1) if isinstance(size, int) else (shrink(size[0]), size[1])

    return Shapes(*map(shrink, shapes))


def _into_out(row: Workload) -> Callable[[], Any]:
    call = functools.partial(row.ours, *row.inputs, out=row.ours(*row.inputs))
    for _ in range(2):  # the second call is the one whose plan is kept
        call()
    return call


def _from_memory(shapes: Shapes, *calls: Callable[[], Any]) -> list[float]:
    """Time each call just after other data has filled the cache."""
    filler = Data(shapes, "float32").normal(shapes.segment_rows, 64)

    def sample(call: Callable[[], Any]) -> float:
        ro.sum(filler)
        return sampler(call)(1)

    rounds = [[sample(call) for call in calls] for _ in range(compare.ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _working_bytes(call: Callable[[], Any]) -> int:
    from roundonce._backends.cpu.runtime import memory  # a run on a GPU needs no LLVM

    memory.release()  # so that what is kept between calls counts too
    tracemalloc.start()  # all our working memory comes from NumPy, which reports to it
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _strain(name: str, shapes: Shapes, whole: Workload, tenth: Workload, hard: Any = None) -> Strain:
    calls = {"normal": _into_out(whole)} | ({"hard": hard} if hard else {})
    seconds = race(calls, compare.ROUNDS)
    whole_seconds, tenth_seconds = _from_memory(shapes, calls["normal"], _into_out(tenth))
    extra_bytes = _working_bytes(calls["normal"])
    return Strain(name, seconds["normal"], seconds.get("hard"), whole_seconds, tenth_seconds, extra_bytes)


def strain(name: str, shapes: Shapes) -> Strain:
    build, on_hard_data = MAIN_ROWS[name], None
    if name not in MOVING_ROWS | _SORTED_ROWS:
        hard = build(HardData(shapes, _DTYPE))
        on_hard_data = _into_out(hard)
        if (on_hard_data() != (hard.inputs[0] if hard.operator == "index_put" else 0)).any():
            raise WrongResultError(f"{name} does not cancel on hard data")
    whole, tenth = (build(Data(each, _DTYPE)) for each in (shapes, _a_tenth(shapes)))
    return _strain(name, shapes, whole, tenth, on_hard_data)


def product_growth(shapes: Shapes) -> Iterator[Strain]:
    data, width = Data(shapes, _DTYPE), shapes.layer[1]

    def linear(rows: int, inputs: int, outputs: int) -> Workload:
        return spell.matmul(data.normal(rows, inputs, draw=1), data.normal(outputs, inputs).T)

    for name, whole in {
        "matmul more rows": linear(1280, width, width),
        "matmul more inputs": linear(128, 10 * width, width),
        "matmul more outputs": linear(128, width, 10 * width),
    }.items():
        yield _strain(name, shapes, whole, linear(128, width, width))


def product_operands(data: Data, rows: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return `x` and `w`, for each kind of data."""
    outputs, inputs = data.shapes.layer
    x, w = data.normal(rows, inputs, draw=1), data.normal(outputs, inputs)
    hard = HardData(data.shapes, data.dtype)

    def holding(value: float) -> np.ndarray:
        changed = x.copy()
        changed[rows // 2, inputs // 2] = value
        return changed

    return {
        "normal": (x, w),
        "small integers": (data.integers(rows, inputs, draw=1), data.integers(outputs, inputs)),
        "one-hot": (data.of_type(data.uniform(inputs, rows)[:, None] == np.arange(inputs)), w),
        "99% zero": (data.mostly_zero(rows, inputs), w),
        "masked probabilities": (data.probabilities(data.masked(rows, inputs)), w),
        "a NaN": (holding(np.nan), w),
        "an infinity": (holding(np.inf), w),
        "hard": (hard.terms(rows, inputs, draw=1), abs(hard.terms(outputs, inputs))),
    }


def product_data(data: Data) -> Iterator[ProductData]:
    for rows in (1, 128):
        calls = {}
        for kind, (x, w) in product_operands(data, rows).items():
            row = spell.matmul(x, w.T)
            calls[kind] = _into_out(row)
            check_product(f"matmul on {kind} data in {data.dtype}", row, calls[kind]())
        seconds = race(calls, compare.ROUNDS)
        normal = seconds.pop("normal")
        for kind, taken in seconds.items():
            yield ProductData(f"matmul {row_count(rows)}, {kind}", data.dtype, taken, normal)


_START = """
import time, numpy, ml_dtypes
start = time.perf_counter()
import roundonce
imported = time.perf_counter()
roundonce.embedding_grad(numpy.ones((100, 64), "bfloat16"), numpy.arange(100), 100)
print(imported - start, time.perf_counter() - imported)
"""


def start_up() -> StartUp:
    """Time a first call that needs most of the kernels, with an empty cache and then a full one."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "ROUNDONCE_CACHE_DIR": cache}
        cold, warm = (
            subprocess.check_output([sys.executable, "-c", _START], env=environment).split() for _ in range(2)
        )
    return StartUp(float(warm[0]), float(cold[1]), float(warm[1]))
