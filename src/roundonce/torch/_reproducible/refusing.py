"""What becomes of a call that is not covered."""

import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from roundonce._arrays.torch_private import current_node, has, tree_leaves
from roundonce._core.places import users_place
from roundonce._core.shared import Shared
from roundonce.errors import UnsupportedError


class UncoveredError(ValueError):
    """We cover the operator, but not this call of it. The call may also be one that PyTorch refuses."""


class Block:
    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        self.warned: set[str] = set()


blocks = Shared(contextlib.nullcontext)  # the last that was opened decides


_in_flight: set[FrameType] = set()
_MAKING_ONE_CALL = ("torch.nn.functional", "torch.nn.modules.", "torch.autograd.graph")
_BETWEEN = ("roundonce.", "torch._dynamo.eval_frame", "torch._ops")  # a caller and a stand-in


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@contextlib.contextmanager
def letting_calls_finish() -> Iterator[None]:
    """Refuse no part of a layer's call, or of a backward pass, that another thread is in the middle of."""
    for thread, innermost in sys._current_frames().items():
        if thread != threading.get_ident():
            frames = (frame for frame, _ in traceback.walk_stack(innermost))
            _in_flight.update(each for each in frames if _module(each).startswith(_MAKING_ONE_CALL))
    try:
        yield
    finally:
        _in_flight.clear()


def _is_in_flight() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((each for each in frames if not _module(each).startswith(_BETWEEN)), None) in _in_flight


def tensors_in(args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Tensor]:
    return [each for each in tree_leaves((args, keywords)) if isinstance(each, Tensor)]


def refuse(name: str, tensors: list[Tensor], reason: str = "") -> None:
    """Raise, or warn if the block allows it."""
    # Another thread may have closed the last block while this call was on its way.
    if not (holders := blocks.holders) or (not holders[-1].is_strict and name in holders[-1].warned):
        return
    if _in_flight and _is_in_flight():
        return
    types = ", ".join(dict.fromkeys(str(each.dtype).removeprefix("torch.") for each in tensors))
    node, (file, line) = has(current_node) and current_node(), users_place()
    message = (
        f"{name}{f' of {types}' if types else ''}, {f'in {node.name()} ' if node else ''}at {file}:{line}, "
        f"is not known to give the same bits everywhere{f' ({reason})' if reason else ''}"
    )
    if holders[-1].is_strict:
        raise UnsupportedError(f"{message}. With reproducible(strict=False) it would warn, and run")
    holders[-1].warned.add(name)
    warnings.warn_explicit(message, UserWarning, file, line)


def refusing(name: str, reason: str = "") -> Callable[..., Any]:
    """Return the stand-in of an operator that we do not cover."""

    def stand_in(proceed: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        tensors = tensors_in(args, keywords)
        if not any(each.is_meta for each in tensors):  # which have no bits
            refuse(name, tensors, reason)
        return proceed(*args, **keywords)

    return stand_in
