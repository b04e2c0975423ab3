"""Which stand-in each of PyTorch's operators gets."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from roundonce._arrays.torch_private import call_kernel, dispatch_key, operator_names
from roundonce.torch import _operators
from roundonce.torch._dispatcher import StandIn
from roundonce.torch._reproducible import (
    allowed,
    convolutions,
    elementary,
    layers,
    lists,
    optimisers,
    ordering,
    pointwise,
    ranges,
    sampling,
    spatial,
    sums,
)
from roundonce.torch._reproducible.operands import INTEGERS
from roundonce.torch._reproducible.refusing import refusing, tensors_in
from roundonce.torch._reproducible.routing import routed

Entry = TypeVar("Entry")

# Autograd differentiates the steps of these, and not the operator.
_DIFFERENTIATED = elementary.FAMILIES | spatial.FAMILIES
_FAMILIES = pointwise.FAMILIES | sampling.FAMILIES | ordering.FAMILIES | sums.FAMILIES
_FAMILIES |= ranges.FAMILIES | layers.FAMILIES | _DIFFERENTIATED | convolutions.FAMILIES
_STAND_INS = ordering.STAND_INS | optimisers.STAND_INS
_ADVICE = "to sum floats between ranks, use roundonce.distributed, and for DDP its ddp_hook"


def _spellings(name: str) -> tuple[str, str, str]:
    """Return the names that an operator goes by in our tables: its overload's, its own and its family's."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return (
        f"{packet}.{overload or 'default'}",
        packet,
        packet if packet.endswith("__") else packet.rstrip("_"),
    )


def _entry(table: Mapping[str, Entry], name: str) -> Entry | None:
    return next((table[each] for each in _spellings(name) if each in table), None)


def _is_among(names: Iterable[str], name: str) -> bool:
    return any(each in names for each in _spellings(name))


def _unless_integers(otherwise: StandIn) -> StandIn:
    def stand_in(proceed: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        if getattr(args[0], "dtype", None) in INTEGERS or isinstance(args[0], list):
            types = {each.dtype for each in tensors_in(args, keywords)} | {keywords.get("dtype")}
            if types - {None} <= INTEGERS:
                return proceed(*args, **keywords)
        return otherwise(proceed, *args, **keywords)

    return stand_in


def _for_aten(name: str) -> StandIn:
    packet = _spellings(name)[1]
    if packet.startswith(lists.PREFIX) and not name.endswith("out"):
        return lists.looping(packet) or refusing(name)
    if function := _entry(_FAMILIES, name):
        return routed(name, function)
    return _entry(_STAND_INS, name) or sums.restated(name) or refusing(name)


@functools.cache
def for_kernel(name: str) -> StandIn | None:
    """Return None if PyTorch's own kernel may run."""
    namespace = name.partition("::")[0]
    if namespace in allowed.MESSAGES:
        return _unless_integers(refusing(name, _ADVICE)) if "reduce" in name else None
    if namespace != "aten":
        return None if namespace in allowed.NAMESPACES else refusing(name)
    if _is_among(allowed.ALLOWED, name):
        return None
    return _unless_integers(_for_aten(name)) if _is_among(allowed.ON_INTEGERS, name) else _for_aten(name)


@functools.cache
def _built_in() -> list[str]:
    return [name for name in operator_names() if name.startswith("aten::") and _operators.operator(name)]


@functools.cache
def for_composites() -> dict[str, StandIn]:
    composites = list(filter(_operators.is_composite, _built_in()))
    opaque = {name: refusing(name) for name in composites if _spellings(name)[1].startswith(allowed.OPAQUE)}
    taken = layers.FAMILIES | _DIFFERENTIATED
    return opaque | {name: routed(name, each) for name in composites if (each := _entry(taken, name))}


def _refusing_factory(name: str) -> StandIn:
    """It takes the place of the step that finds a factory's device, whose kernel is the same for all."""
    kernel = functools.partial(
        call_kernel, _operators.operator(name), dispatch_key("CompositeExplicitAutograd")
    )
    return lambda proceed, *args, **keywords: refusing(name)(kernel, *args, **keywords)


@functools.cache
def for_factories() -> dict[str, StandIn]:
    names = [name for name in _built_in() if _spellings(name)[1] == allowed.OPAQUE_FACTORY]
    return {name: _refusing_factory(name) for name in names if not name.endswith("out")}


@functools.cache
def before_autograd() -> dict[str, StandIn]:
    kernels = [name for name in _built_in() if not _operators.is_composite(name) and not name.endswith("out")]
    taken = _DIFFERENTIATED | convolutions.BEFORE_AUTOGRAD
    return {name: routed(name, each) for name in kernels if (each := _entry(taken, name))}
