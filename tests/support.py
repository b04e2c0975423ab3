"""Data, layouts and comparisons that the tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import roundonce as ro

FLOATS = ["bfloat16", "float16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "int32", "int64"]
TYPES = [*FLOATS, *INTEGERS, "bool"]
INDEX_TYPES = [*INTEGERS, "uint16", "uint32", "uint64"]
KINDS = ["normal", "small", "ties", "cancelling", "whole range", "subnormal", "huge", "special", "any bits"]
LAYOUTS = ["dense", "transposed", "sliced", "reversed", "unaligned"]


def bits(array):
    return np.asarray(array).view(f"u{array.dtype.itemsize}")


def from_bits(values, dtype):
    return np.asarray(values, f"u{np.dtype(dtype).itemsize}").view(dtype)


def random_bits(rng, shape, dtype):
    return rng.integers(0, 256 ** np.dtype(dtype).itemsize, shape, f"u{np.dtype(dtype).itemsize}").view(dtype)


def _floats(rng, kind, shape, dtype):
    info = ml_dtypes.finfo(dtype)
    signs = rng.choice([-1.0, 1.0], shape)
    fractions = signs * (1 + rng.integers(0, 2**info.nmant, shape) / 2**info.nmant)
    lowest = info.minexp - info.nmant

    def powers(low, high):
        return np.ldexp(1.0, rng.integers(low, high, shape))

    def mostly(usual, rare):
        return np.where(rng.random(shape) < 0.8, usual, rare)

    return {
        "normal": lambda: rng.standard_normal(shape),
        "small": lambda: rng.integers(-4, 5, shape) * signs,
        # Sums land on and beside midpoints, and far smaller terms decide the side.
        "ties": lambda: signs * mostly(rng.choice([1, 2.0 ** -(info.nmant + 1)], shape), powers(lowest, -10)),
        "cancelling": lambda: signs * rng.choice(np.ldexp(1.0, rng.integers(lowest, info.maxexp, 4)), shape),
        "whole range": lambda: fractions * powers(lowest, info.maxexp - 1),
        "subnormal": lambda: fractions * powers(lowest, info.minexp + 1),
        "huge": lambda: mostly(fractions * 2.0 ** (info.maxexp - 1), fractions),
        "special": lambda: mostly(fractions, rng.choice([np.inf, np.inf, -np.inf, np.nan, -0.0], shape)),
    }[kind]()


def make_data(rng, kind, shape, dtype):
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.3)
    if dtype not in FLOATS and kind in ("normal", "small"):
        return np.asarray(rng.integers(-4, 5, shape)).astype(dtype)
    if dtype not in FLOATS or kind == "any bits":
        return np.asarray(random_bits(rng, shape, dtype))
    with np.errstate(all="ignore"):
        return np.asarray(_floats(rng, kind, shape, dtype)).astype(dtype)


def lay_out(array, layout):
    """Return a copy of an array whose memory is arranged as `layout` says."""
    shape, dtype = array.shape, array.dtype
    if layout == "unaligned":
        result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(dtype).reshape(shape)
    elif layout == "transposed":
        result = np.zeros(shape[::-1], dtype).T
    elif layout == "sliced":
        result = np.zeros([2 * n + 1 for n in shape], dtype)[(*[slice(1, None, 2)] * len(shape), ...)]
    else:
        step = -1 if layout == "reversed" else 1
        result = np.zeros(shape, dtype)[(*[slice(None, None, step)] * len(shape), ...)]
    bits(result)[...] = bits(array)
    return result


def to_torch(value, device="cpu"):
    """Convert the arrays in an argument, keeping their strides where PyTorch can."""
    if isinstance(value, tuple):
        return tuple(to_torch(each, device) for each in value)
    if not isinstance(value, np.ndarray):
        return value
    if min(value.strides, default=0) < 0 or not (value.flags.aligned and value.flags.writeable):
        value = value.copy()
    tensor = torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))
    storage = tensor.untyped_storage().to(device=torch.device(device))
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(storage, 0, tensor.shape, tensor.stride())


def to_numpy(array):
    if not isinstance(array, torch.Tensor):
        return array
    same_size = getattr(torch, f"int{8 * array.element_size()}")
    return array.view(same_size).cpu().numpy().view(str(array.dtype).removeprefix("torch."))


def assert_same_bits(actual, expected):
    if isinstance(expected, tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same_bits(one, other)
    elif expected is None:
        assert actual is None
    else:
        actual, expected = to_numpy(actual), to_numpy(expected)
        assert isinstance(actual, np.ndarray)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        wrong = np.argwhere(bits(actual) != bits(expected))
        at = tuple(wrong[0]) if len(wrong) else None
        assert at is None, f"{len(wrong)} wrong; at {at}: {actual[at]!r}, not {expected[at]!r}"


def reference(function, *args, **keywords):
    with ro.use(backend="reference"):
        return function(*args, **keywords)


def check(function, *args, **keywords):
    """Run a call on the CPU back end, compare it with the reference, and return the result."""
    result = function(*args, **keywords)
    assert_same_bits(result, reference(function, *args, **keywords))
    return result


@contextlib.contextmanager
def threads(count):
    """Use this many threads, however small the work."""
    before = ro.get_num_threads()
    ro.set_num_threads(count)
    try:
        with mock.patch("roundonce.backends.cpu.launch.BYTES_PER_WORKER", 1):
            yield
    finally:
        ro.set_num_threads(before)


@contextlib.contextmanager
def counting_tiers():
    """Give a list that ends up holding how many results each tier settled."""
    from roundonce.backends.cpu import summing  # the GPU tests share this file, and need no LLVM

    counts, before = [], summing.tier_counts.owner.copy()
    yield counts
    counts += (summing.tier_counts.owner - before).tolist()


def tiers_used(function, *args, **keywords):
    with counting_tiers() as counts:
        check(function, *args, **keywords)
    return counts


def run_python(source, **environment):
    """Run a program in a fresh process, and return what it printed."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **environment}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
