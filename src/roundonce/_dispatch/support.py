"""The support table, and the back end that it chooses for a call."""

import functools
from typing import cast

from roundonce._core import capture, lazy
from roundonce._core.dtypes import DType
from roundonce._core.places import users_place, warn_at
from roundonce._core.plans import Backend
from roundonce._dispatch import call_counts, catalogue, profiles
from roundonce._dispatch.catalogue import HOST
from roundonce._dispatch.fallback import fall_back
from roundonce._dispatch.names import OPERATORS
from roundonce._dispatch.profiles import NameOrPath, Profile
from roundonce._dispatch.settings import targeting, thread_state
from roundonce.errors import FallbackWarning


def _refusal(name: str | None, profile: Profile | None, operator: str, dtype: DType) -> str | None:
    """Say why the support table leaves a call out, if it does."""
    if reason := profiles.refusal(profile, operator, dtype.name):
        return reason
    if name is None or dtype in catalogue.types(name, operator):
        return None
    if isinstance(problem := catalogue.load(name), str):
        return f"{problem}, so it does not take {operator} of {dtype}"
    return f"the {name} back end does not take {operator} of {dtype}"


def supported(backend: str | None = None, profile: NameOrPath | None = None) -> dict[str, set[str]]:
    """Return the data types that each operator takes without falling back. None means the setting in use.

    >>> sorted(ro.supported("cpu", "kl3")["tile_grad"])
    ['bfloat16', 'float32']
    """
    settings = targeting(backend, profile)
    name = settings.backend or HOST
    if name not in catalogue.BUILT_IN and isinstance(problem := catalogue.load(name), str):
        warn_at(users_place(), f"{problem}, so it takes nothing", FallbackWarning)
    return {
        operator: {each.name for each in taken if not _refusal(name, settings.profile, operator, each)}
        for operator, (_, taken) in sorted(OPERATORS.items())
    }


def _ready(name: str, operator: str, dtype: DType, device: str) -> Backend:
    backend = catalogue.load(name)
    if name in catalogue.BUILT_IN:
        return cast(Backend, backend)
    adapter = lazy.module("roundonce._dispatch.plugins.adapter")
    reason = f"the {name} back end declined a call to {operator} of {dtype}"
    return cast(Backend, adapter.Adapter(backend, device, functools.partial(fall_back, reason)))


def choose(operator: str, dtype: DType, device: str, allocator: str) -> tuple[Backend, str]:
    """Return the back end for a call, and the device on which it wants the arrays."""
    settings = thread_state.settings
    if (tally := call_counts.current) and settings.checks_support:
        capture.spoil()  # a replay would not come this way
        tally.count_ours(operator, dtype.name)
    kind = device.partition(":")[0]
    name = settings.backend or catalogue.default_for(kind, allocator)
    if reason := _refusal(name, settings.profile, operator, dtype):
        fall_back(reason)
    elif name is None:
        problems = "".join(f" ({each})" for each in catalogue.plugin_problems())
        fall_back(f"there is no back end for {operator} of {dtype} on {kind} devices{problems}")
    else:
        for place in (device, HOST):
            if catalogue.runs(name, operator, place, allocator):
                return _ready(name, operator, dtype, place), place
        fall_back(f"the {name} back end does not run {operator} of {dtype} on {allocator}'s {kind} arrays")
    return _ready(HOST, operator, dtype, HOST), HOST
