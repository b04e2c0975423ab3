"""Which stand-in each of PyTorch's operators gets."""

import functools
from collections.abc import Callable
from typing import Any

from roundonce._arrays.torch_private import call_kernel, dispatch_key, operator_names
from roundonce.torch import _operators
from roundonce.torch._dispatcher import StandIn
from roundonce.torch._reproducible import (
    allowed,
    casts,
    cells,
    channel_norms,
    convolutions,
    elementary,
    layer_kernels,
    layers,
    lists,
    optimisers,
    ordering,
    pointwise,
    pooling,
    ranges,
    sampling,
    sums,
)
from roundonce.torch._reproducible.guards import guarded
from roundonce.torch._reproducible.names import entry, is_among, spellings
from roundonce.torch._reproducible.operands import INTEGERS
from roundonce.torch._reproducible.refusing import refusing, tensors_in
from roundonce.torch._reproducible.routing import routed

# Autograd differentiates the steps of these, and not the operator.
_DIFFERENTIATED = elementary.FAMILIES | channel_norms.FAMILIES
_FAMILIES = pointwise.FAMILIES | sampling.FAMILIES | ordering.FAMILIES | sums.FAMILIES
_FAMILIES |= ranges.FAMILIES | layers.FAMILIES | _DIFFERENTIATED | convolutions.FAMILIES
_FAMILIES |= layer_kernels.FAMILIES
_STAND_INS = ordering.STAND_INS | optimisers.STAND_INS | pooling.STAND_INS
_ADVICE = "to sum floats between ranks, use roundonce.distributed, and for DDP its ddp_hook"


def _unless_integers(otherwise: StandIn) -> StandIn:
    def stand_in(proceed: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        if getattr(args[0], "dtype", None) in INTEGERS or isinstance(args[0], list):
            types = {each.dtype for each in tensors_in(args, keywords)} | {keywords.get("dtype")}
            if types - {None} <= INTEGERS:
                return proceed(*args, **keywords)
        return otherwise(proceed, *args, **keywords)

    return stand_in


def _for_aten(name: str) -> StandIn:
    packet = spellings(name)[1]
    if packet.startswith(lists.PREFIX) and not name.endswith("out"):
        return lists.looping(packet) or refusing(name)
    if function := entry(_FAMILIES, name):
        return routed(name, function)
    return entry(_STAND_INS, name) or sums.restated(name) or refusing(name)


@functools.cache
def for_kernel(name: str) -> StandIn | None:
    """Return None if PyTorch's own kernel may run."""
    namespace = name.partition("::")[0]
    if namespace in allowed.MESSAGES:
        return _unless_integers(refusing(name, _ADVICE)) if "reduce" in name else None
    if namespace != "aten":
        return None if namespace in allowed.NAMESPACES else refusing(name)
    if is_among(allowed.ALLOWED, name):
        return guarded(name, None)
    stand_in = _for_aten(name)
    return guarded(name, _unless_integers(stand_in) if is_among(allowed.ON_INTEGERS, name) else stand_in)


@functools.cache
def _built_in() -> list[str]:
    return [name for name in operator_names() if name.startswith("aten::") and _operators.operator(name)]


@functools.cache
def for_composites() -> dict[str, StandIn]:
    composites = list(filter(_operators.is_composite, _built_in()))
    opaque = {name: refusing(name) for name in composites if spellings(name)[1].startswith(allowed.OPAQUE)}
    taken = layers.FAMILIES | cells.COMPOSITES | pooling.COMPOSITES | _DIFFERENTIATED
    return opaque | {name: routed(name, each) for name in composites if (each := entry(taken, name))}


def _factory(name: str, stand_in: StandIn) -> StandIn:
    """It takes the place of the step that finds a factory's device, whose kernel is the same for all."""
    kernel = functools.partial(
        call_kernel, _operators.operator(name), dispatch_key("CompositeExplicitAutograd")
    )
    return lambda proceed, *args, **keywords: stand_in(kernel, *args, **keywords)


@functools.cache
def for_factories() -> dict[str, StandIn]:
    names = [name for name in _built_in() if spellings(name)[1] == allowed.OPAQUE_FACTORY]
    stand_ins = {name: refusing(name) for name in names if not name.endswith("out")}
    stand_ins["aten::scalar_tensor"] = casts.making_scalar  # on the CPU it calls no `fill_`
    return {name: _factory(name, each) for name, each in stand_ins.items()}


@functools.cache
def before_autograd() -> dict[str, StandIn]:
    kernels = [name for name in _built_in() if not _operators.is_composite(name) and not name.endswith("out")]
    taken = _DIFFERENTIATED | convolutions.BEFORE_AUTOGRAD
    return {name: routed(name, each) for name in kernels if (each := entry(taken, name))}
