"""Capturing a call as a list of steps: its kernels' launches, and the PyTorch functions between them.

A replay takes the same steps on new tensors, and keeps none. So PyTorch allocates working memory afresh, on
the current stream and from a graph's own pool, and Triton specialises each launch on its pointers' alignment.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from roundonce._arrays.torch_private import has, with_torch_function, without_torch_function
from roundonce._backends.triton.shielding import shielded
from roundonce._core.capture import Capture, Replay
from roundonce._core.dtypes import DType
from roundonce._core.views import View

Slots: TypeAlias = dict[int, torch.Tensor]

_ARGUMENTS = (torch.Tensor, int, float, str, type(None), DType, tl.constexpr, tl.dtype)

# Their answers follow from the call's pattern, or serve only to compare addresses.
_QUERIES = {"__get__", "__len__", "device", "dim", "element_size", "numel", "size", "stride"}
_QUERIES |= {"data_ptr", "untyped_storage"}
_MAY_DO_NOTHING = {"to", "resolve_neg", "contiguous"}
_SHAPED_BY_DATA = {"nonzero", "unique"}  # a replay would only find that it does not fit


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[Slots], Any]  # by position, and by name
    made: list[tuple[int, torch.Size]]  # the slot and the shape of each tensor that it returns
    answer: object  # what it returns instead
    spent: list[int]  # slots that no later step reads


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]


def _builder(value: Any, slot_of: Callable[[torch.Tensor], int]) -> Callable[[Slots], Any]:
    """Return a function that makes a nested value again, with a replay's tensors."""
    if isinstance(value, torch.Tensor):
        return operator.itemgetter(slot_of(value))
    if not _tensors(value):
        return lambda slots: value
    if isinstance(value, dict):
        named = {name: _builder(item, slot_of) for name, item in value.items()}
        return lambda slots: {name: build(slots) for name, build in named.items()}
    make = getattr(value, "_make", type(value))
    fixed = [None if _tensors(item) else item for item in value]
    varying = [(i, _builder(item, slot_of)) for i, item in enumerate(value) if fixed[i] is not item]

    def build(slots: Slots) -> Any:
        items = fixed.copy()
        for i, build_item in varying:
            items[i] = build_item(slots)
        return make(items)

    return build


def _replay_of(steps: list[_Step], given: list[int]) -> Replay:
    @shielded
    def replay(arrays: list[Any], addresses: list[int]) -> bool:
        slots = dict(zip(given, arrays, strict=True))
        return all(_take(step, slots) for step in steps)

    return replay


def _take(step: _Step, slots: Slots) -> bool:
    args, keywords = step.arguments(slots)
    returned = step.function(*args, **keywords)
    if not step.made and returned != step.answer:
        return False
    for (slot, shape), tensor in zip(step.made, _tensors(returned) if step.made else (), strict=True):
        if tensor.shape != shape:
            return False
        slots[slot] = tensor
    for slot in step.spent:
        del slots[slot]
    return True


class _Watcher(TorchFunctionMode):
    """It is the only mode that sees a captured call, whose caller may have switched the program's own off."""

    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            returned = func(*args, **(kwargs or {}))
            self._note(func, args, kwargs or {}, returned)
        return returned


class TensorCapture(Capture):
    def __init__(self, operands: Sequence[View]) -> None:
        super().__init__(operands)
        self._slots: Any = WeakIdKeyDictionary()  # working memory is freed as in any other call
        self._last_reads: dict[int, int] = {}  # for each slot, the step that last needs it
        self._steps: list[_Step] = []
        self._given = [self._slot_for(view.owner) for view in operands]
        self._is_launching = False

    def _slot_for(self, tensor: torch.Tensor) -> int:
        slot: int = self._slots.setdefault(tensor, len(self._last_reads))
        self._last_reads[slot] = len(self._steps)
        return slot

    def _read(self, tensor: torch.Tensor) -> int:
        self.is_spoiled |= tensor not in self._slots  # a replay would not have it
        self.addresses_used.add(tensor.data_ptr())
        return self._slot_for(tensor)

    def _add_step(self, function: Callable[..., Any], args: Any, keywords: Any, returned: Any) -> None:
        arguments = _builder((args, keywords), self._read)
        made = [(self._slot_for(tensor), tensor.shape) for tensor in _tensors(returned)]
        self._steps.append(_Step(function, arguments, made, None if made else returned, []))

    def _note(self, function: Any, args: Any, keywords: Any, returned: Any) -> None:
        name = getattr(function, "__name__", "")
        makes_tensors = bool(_tensors(returned))
        is_idle = name in _MAY_DO_NOTHING and returned is args[0]
        if self._is_launching or is_idle or (name in _QUERIES and not makes_tensors):
            return
        # Any other answer, such as an index check's, is one that a replay must get again.
        is_comparable = makes_tensors or isinstance(returned, int | float | None)
        self.is_spoiled |= name in _SHAPED_BY_DATA or not is_comparable
        if not self.is_spoiled:
            self._add_step(function, args, keywords, returned)

    def launch(self, launch: Callable[..., None], arguments: Any, keywords: Any) -> None:
        # Any other kind of argument, such as a descriptor, may hide a tensor.
        self.is_spoiled |= not all(isinstance(leaf, _ARGUMENTS) for leaf in _leaves((arguments, keywords)))
        self._is_launching = True  # Triton's interpreter copies tensors
        try:
            launch(*arguments, **keywords)
            self._add_step(launch, arguments, keywords, None)
        finally:
            self._is_launching = False

    def run(self, call: Callable[[], Any]) -> Any:
        if not has(with_torch_function, without_torch_function):
            self.is_spoiled = True
            return call()
        with with_torch_function(), _Watcher(self._note):  # an override runs with modes switched off
            return super().run(call)

    def finish(self, results: Sequence[View]) -> Replay | None:
        if not all(view.owner in self._slots for view in results):
            return None
        fresh = [self._slots[view.owner] for view in results]
        for slot, step in self._last_reads.items():
            if slot not in (*self._given, *fresh):
                self._steps[step].spent.append(slot)
        # A replay is given its results, so leave out the steps that allocated them.
        firsts = [next(step for step in self._steps if slot in dict(step.made)) for slot in fresh]
        steps = [step for step in self._steps if not any(step is first for first in firsts)]
        return _replay_of(steps, [*self._given, *fresh])
