"""Data, layouts and comparisons that the tests share."""

# ruff: noqa: F401  (the tests import the package's generators from here)

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np

import roundonce as ro
from roundonce.testing import assert_exact
from roundonce.testing._arrays import to_numpy, to_torch
from roundonce.testing._data import (
    FLOATS,
    INDEX_TYPES,
    INTEGERS,
    KINDS,
    LAYOUTS,
    TYPES,
    bits,
    lay_out,
    make_data,
    random_bits,
)


def from_bits(values, dtype):
    return np.asarray(values, f"u{np.dtype(dtype).itemsize}").view(dtype)


def assert_same_bits(actual, expected):
    assert not isinstance(actual, np.generic), "a result is an array, even with no axes"
    assert_exact(actual, expected)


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
        with mock.patch("roundonce._backends.cpu.runtime.launch.BYTES_PER_WORKER", 1):
            yield
    finally:
        ro.set_num_threads(before)


@contextlib.contextmanager
def torch_threads(count):
    """Give PyTorch as many too."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threads(count):
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def counting_tiers():
    """Give a list that ends up holding how many results each tier settled."""
    from roundonce._backends.cpu import summing  # the GPU tests share this file, and need no LLVM

    counts, before = [], summing.tier_counts.owner.copy()
    yield counts
    counts += (summing.tier_counts.owner - before).tolist()


def tiers_used(function, *args, **keywords):
    with counting_tiers() as counts:
        check(function, *args, **keywords)
    return counts


def run_python(source, **environment):
    """Run a program in a fresh process, and return what it printed."""
    folders = [Path(__file__).parent, Path(ro.__file__).parents[1]]  # the package may not be installed
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **environment}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
