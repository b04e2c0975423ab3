"""Checking Paddle's own calls, and their gradients, against a chip's profile."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from paddle import Tensor

from roundonce._autograd.paddle_graph import on_gradient
from roundonce._core.places import Place
from roundonce._core.shape_dtype import type_name
from roundonce._dispatch import chip
from roundonce._modes.chip import GradientCheck
from roundonce.paddle._calls import Call, tracked
from roundonce.paddle._table import entry_of


def _data_type(call: Call, tensors: list[Tensor]) -> str:
    if call.name.startswith("embedding"):
        return type_name(tensors[1])
    named = call.keywords.get("x", call.keywords.get("input"))
    return type_name(named if isinstance(named, Tensor) else tensors[0])


def checked(call: Call, place: Place, compute: Callable[[Call], Any]) -> Any:
    """Check a call before it writes anything, and its gradient whenever that is computed."""
    operator, tensors = entry_of(call).operator, call.tensors()
    if not tensors:  # a factory, or a call in a static graph
        for made in call.outputs(returned := compute(call))[:1]:
            chip.check_support(call.kernel, operator, type_name(made), place)
        return returned
    chip.check_support(call.kernel, operator, dtype := _data_type(call, tensors), place)
    returned = compute(call)
    check = GradientCheck(call.kernel, operator, place, call.name == "embedding" and call.args[-1] is True)

    def hook(passes: Iterator[int], grad: Tensor) -> None:
        check(next(passes), type_name(grad) if operator == "cast" else dtype)

    for _, result in tracked(call.outputs(returned)):
        on_gradient(result, functools.partial(hook, itertools.count()))  # Paddle does not number its passes
    return returned
