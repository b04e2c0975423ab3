"""The back ends that there are, our own and plug-ins, each imported on first use."""

import functools
import importlib
from typing import Protocol, cast

from roundonce._core import lazy
from roundonce._core.dtypes import DType
from roundonce._dispatch.names import OPERATORS

HOST = "cpu"

# Each is a module that follows the `plans.Backend` protocol.
BUILT_IN = {
    "cpu": "roundonce._backends.cpu",
    "reference": "roundonce._backends.reference",
    "triton": "roundonce._backends.triton",
}
_BY_DEVICE = {HOST: "cpu", "cuda": "triton", "xpu": "triton"}


class Provider(Protocol):
    """What our back ends and plug-ins have in common."""

    def types(self, primitive: str) -> frozenset[DType]: ...

    def runs_on(self, device: str, allocator: str) -> bool: ...


def _plugins() -> list[str]:
    """The search for entry points is slow to import, and imports more as it runs: call it in `lazy.once`."""
    return list(lazy.module("roundonce._dispatch.plugins").installed())


@lazy.once
def load(name: str) -> Provider | str:
    """Return a back end, or say why it cannot be used. An unknown name is a ValueError."""
    if name in BUILT_IN:
        try:
            return cast(Provider, importlib.import_module(BUILT_IN[name]))
        except ModuleNotFoundError as error:
            return f"the {name} back end needs the package {error.name}"
        except ImportError as error:
            return f"the {name} back end failed to load ({error})"
    if name not in _plugins():
        available = ", ".join(map(repr, sorted({*BUILT_IN, *_plugins()})))
        raise ValueError(f"unknown backend {name!r}; available: {available}")
    from roundonce._dispatch import plugins

    return plugins.load(name)


@functools.cache
def types(name: str, operator: str) -> frozenset[DType]:
    """A private operation may take more of these than the operator that it counts as."""
    backend = load(name)
    if isinstance(backend, str):
        return frozenset()
    return frozenset.intersection(*map(backend.types, OPERATORS[operator].primitives))


def runs(name: str, operator: str, device: str, allocator: str) -> bool:
    """A back end of our own may say that a device `lacks` what a primitive needs."""
    backend = cast(Provider, load(name))
    if not backend.runs_on(device, allocator):
        return False
    lacks = getattr(backend, "lacks", None)
    return not (lacks and any(lacks(primitive, device) for primitive in OPERATORS[operator].primitives))


@lazy.once
def plugin_problems() -> list[str]:
    """Load every plug-in, and say what is wrong with those that cannot be used."""
    outcomes = [
        f"the {name} plug-in is ignored, since a built-in back end has that name"
        if name in BUILT_IN
        else load(name)
        for name in _plugins()
    ]
    return [each for each in outcomes if isinstance(each, str)]


@lazy.once
def default_for(kind: str, allocator: str) -> str | None:
    """Return the back end for a kind of device: our own, or else the first plug-in that runs there."""
    if kind == HOST or (kind in _BY_DEVICE and allocator == "PyTorch"):
        return _BY_DEVICE[kind]
    for name in _plugins():
        if (
            name not in BUILT_IN
            and not isinstance(backend := load(name), str)
            and backend.runs_on(kind, allocator)
        ):
            return name
    return _BY_DEVICE.get(kind)
