"""Which module and source line a call comes from. A backward call comes from its forward call's."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from roundonce._arrays.torch_private import (
    current_node,
    forward_stack,
    next_node_number,
    node_number,
    tree_leaves,
)
from roundonce._core.places import Place, users_place
from roundonce._core.shared import Shared

_LIBRARIES = (
    *(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])),
    contextlib.__file__,
)
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')
_MODULE_KEY = "roundonce.module"


class Origin(NamedTuple):
    module: str
    line: str
    node: str  # of the autograd graph, in a backward pass


class _Running(NamedTuple):
    module: nn.Module
    name: str
    first_node: int


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.running: list[_Running] = []
        self.names: dict[int, str] = {}  # of the outermost running module's parts, by id


_thread = _ThreadState()


def _enter(module: nn.Module, _: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if not _thread.running:
        _thread.names = {id(part): name for name, part in module.named_modules(prefix=type(module).__name__)}
    name = _thread.names.get(id(module)) or type(module).__name__
    _thread.running.append(_Running(module, name, next_node_number()))


def nodes_behind(output: Any, first: int) -> Iterator[Any]:
    """Give the nodes, from the number `first` on, that lead to an output, and those of their parameters."""
    made = range(first, next_node_number())
    nodes: list[Any] = [each.grad_fn for each in tree_leaves(output) if isinstance(each, torch.Tensor)]
    seen = {None}
    while nodes:
        node = nodes.pop()
        if node not in seen and node_number(node) in made:
            seen.add(node)
            yield node
            nodes += [parent for parent, _ in node.next_functions]
        elif hasattr(node, "variable"):  # a parameter's, which is not numbered
            yield node


def _leave(module: nn.Module, _: Any, output: Any) -> None:
    """Name the module on the nodes that it made, unless one of its parts has."""
    if torch.compiler.is_compiling() or not _thread.running or _thread.running[-1].module is not module:
        return
    _, name, first = _thread.running.pop()
    for node in nodes_behind(output, first):
        node.metadata.setdefault(_MODULE_KEY, name)


_anomaly_undone = contextlib.ExitStack()
_anomaly_mode = Shared(lambda: _anomaly_undone)


@contextlib.contextmanager
def keeping_stacks() -> Iterator[None]:
    """Have PyTorch keep each node's forward stack, as its anomaly mode does."""
    with _anomaly_mode.held_by(object()):
        if not torch.is_anomaly_enabled():
            _anomaly_undone.callback(torch.set_anomaly_enabled, False, torch.is_anomaly_check_nan_enabled())
            torch.set_anomaly_enabled(True, False)
        yield


@contextlib.contextmanager
def recording() -> Iterator[None]:
    global _thread
    _thread = _ThreadState()  # an earlier block may have ended in the middle of a module
    with (
        keeping_stacks(),
        nn.modules.module.register_module_forward_pre_hook(_enter),
        nn.modules.module.register_module_forward_hook(_leave, always_call=True),
    ):
        yield


def place_of(node: Any) -> Place:
    """Return the user's line that made a node. PyTorch keeps its stack as text, which names only files."""
    frames = filter(None, map(_FRAME.match, reversed(forward_stack(node) or [])))
    found = next((each for each in frames if not each[1].startswith(_LIBRARIES)), None)
    return Place(found[1], int(found[2])) if found else users_place()


def current() -> Origin:
    node = current_node()
    if node is None or _thread.running:  # checkpointing runs modules during a backward pass
        return Origin(_thread.running[-1].name if _thread.running else "", str(users_place()), "")
    return Origin(node.metadata.get(_MODULE_KEY, ""), str(place_of(node)), node.name().rpartition("::")[2])
