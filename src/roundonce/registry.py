"""Which back end runs a call: the support table, the per-thread settings and the fallback."""

import functools
import importlib
import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

from roundonce.dtypes import DType
from roundonce.errors import FallbackWarning, UnsupportedError
from roundonce.plans import Backend

HOST = "cpu"

# Each is a module that follows the `Backend` protocol, imported on first use.
BACKEND_MODULES = {
    "cpu": "roundonce.backends.cpu",
    "reference": "roundonce.backends.reference",
    "triton": "roundonce.backends.triton",
}
DEVICE_BACKENDS = {HOST: "cpu", "cuda": "triton", "xpu": "triton"}

# The primitives that each operator is planned over.
OPERATORS = {
    "cast": ("convert",),
    "sum": ("reduce",),
    "sum_grad": ("convert",),
    "mean": ("reduce",),
    "mean_grad": ("reduce", "convert"),
    "embedding": ("gather",),
    "embedding_grad": ("scatter",),
    "embedding_sparse_grad": ("scatter", "convert"),
    "index_put": ("scatter",),
    "index_put_grad": ("convert", "gather", "reduce", "scatter"),
    "index_add": ("scatter",),
    "scatter_add": ("scatter",),
    "segment_sum": ("scatter",),
    "segment_mean": ("scatter",),
    "tile": ("convert",),
    "tile_grad": ("reduce",),
}


class Settings(NamedTuple):
    backend: str | None = None
    fallback: str = "warn"
    check_indices: bool = True


class _ThreadState(threading.local):
    settings = Settings()


thread_state = _ThreadState()
_warned: set[tuple[str, DType]] = set()


def current_settings() -> Settings:
    return thread_state.settings


@contextmanager
def applying(settings: Settings) -> Iterator[None]:
    """Put settings in force on this thread, such as those that a forward call ran under."""
    outer, thread_state.settings = thread_state.settings, settings
    try:
        yield
    finally:
        thread_state.settings = outer


@functools.cache
def _load(backend: str) -> Backend:
    return cast(Backend, importlib.import_module(BACKEND_MODULES[backend]))


@functools.cache
def _missing_package(backend: str) -> str | None:
    try:
        _load(backend)
    except ModuleNotFoundError as error:
        return error.name
    return None


@functools.cache
def _types(backend: str, operator: str) -> frozenset[DType]:
    return frozenset.intersection(*map(_load(backend).types, OPERATORS[operator]))


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        available = ", ".join(map(repr, choices)) or "none"
        raise ValueError(f"unknown {name} {value!r}; available: {available}")


def _check_target(backend: str | None, profile: str | None) -> None:
    _check_choice("backend", backend, BACKEND_MODULES)
    _check_choice("profile", profile, ())


@contextmanager
def use(
    backend: str | None = None,
    profile: str | None = None,
    fallback: str | None = None,
    check_indices: bool | None = None,
) -> Iterator[None]:
    """Change how this thread's calls run, within a block. None keeps the enclosing setting.

    >>> with ro.use(backend="reference", check_indices=False):
    ...     ro.embedding([1, 9], np.array([[1.0], [2.0]])).tolist()
    [[2.0], [0.0]]
    """
    _check_target(backend, profile)
    _check_choice("fallback", fallback, ("warn", "error", "silent"))
    if not isinstance(check_indices, bool | None):
        raise TypeError(f"check_indices must be True, False or None, not {type(check_indices).__name__}")
    outer = thread_state.settings
    check = outer.check_indices if check_indices is None else check_indices
    with applying(Settings(backend or outer.backend, fallback or outer.fallback, check)):
        yield


def supported(backend: str | None = None, profile: str | None = None) -> dict[str, set[str]]:
    """Return the data types that each operator takes, on a back end or else on the one in use.

    >>> "bfloat16" in ro.supported("cpu")["embedding_grad"]
    True
    """
    _check_target(backend, profile)
    name = backend or thread_state.settings.backend or DEVICE_BACKENDS[HOST]
    if _missing_package(name):
        return {operator: set() for operator in OPERATORS}
    return {operator: {dtype.name for dtype in _types(name, operator)} for operator in OPERATORS}


def _callers_level() -> int:
    """Return the `stacklevel` that points a warning at the user's own line."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(1 for _ in itertools.takewhile(lambda name: name.startswith("roundonce."), modules))


def choose(operator: str, dtype: DType, device: str, allocator: str) -> tuple[Backend, str]:
    """Return the back end for a call, and the device on which it wants the arrays."""
    settings = thread_state.settings
    kind = device.partition(":")[0]
    name = settings.backend or DEVICE_BACKENDS.get(kind)
    if name is None:
        reason = f"there is no back end for {operator} on {kind} devices"
    elif missing := _missing_package(name):
        reason = f"the {name} back end, for {operator}, needs the package {missing}"
    elif dtype not in _types(name, operator):
        reason = f"the {name} back end does not take {operator} of {dtype}"
    elif (backend := _load(name)).runs_on(device, allocator):
        return backend, device
    elif backend.runs_on(HOST, allocator):
        return backend, HOST
    else:
        reason = f"the {name} back end does not run {operator} on {allocator}'s {kind} arrays"

    if settings.fallback == "error":
        raise UnsupportedError(f'{reason}, and fallback="error" forbids computing it on the CPU')
    if settings.fallback == "warn" and (operator, dtype) not in _warned:
        _warned.add((operator, dtype))
        warnings.warn(f"{reason}; computing it on the CPU", FallbackWarning, stacklevel=_callers_level())
    return _load(DEVICE_BACKENDS[HOST]), HOST
