"""What torch.compile traces in place of an operator: one node, which it expands into custom ops."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from roundonce._autograd import DEFINITIONS
from roundonce._core import lazy
from roundonce._dispatch.settings import Settings, applying, current_settings

# The compiler imports this module as it is, but these register operators, which must not be cut short.
_torch = lazy.module("roundonce._autograd.torch")
_torch_ops = lazy.module("roundonce._autograd.torch_ops")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(operator: str, settings: str, args: Any, keywords: dict[str, Any]) -> Any:
    with applying(_torch_ops.settings_from_text(settings)):
        return _torch.call(DEFINITIONS[operator](*args, **keywords), keywords.get("out"))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _type_name(dtype: Any) -> str:
    return str(np.dtype(dtype))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _settings_text(*fields: Any) -> str:
    # Past the cache, since PyTorch 2.6 hands over a frozenset as a set.
    return str(_torch_ops.settings_as_text.__wrapped__(Settings(*fields)))


def _storable(value: Any) -> Any:
    """Respell what a graph cannot hold."""
    if isinstance(value, (torch.Tensor, np.ndarray)):  # the compiler will not ask NumPy 2.6 if one is a dtype
        return value
    if isinstance(value, (type, np.dtype)):
        return _type_name(value)
    return list(value) if isinstance(value, (range, set, frozenset)) else value


def trace(operator: str, eager: Callable[..., Any], data: Any, args: Any, keywords: dict[str, Any]) -> Any:
    if not isinstance(data, torch.Tensor):
        return _outside_the_graph(eager, args, keywords)
    # Reading each setting here makes the compiler guard on it.
    settings = _settings_text(*current_settings())
    return _node(
        operator, settings, [_storable(each) for each in args], {k: _storable(v) for k, v in keywords.items()}
    )
