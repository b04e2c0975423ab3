"""Processes that start in a block are in it, and a `DataLoader` may use no others."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import NamedTuple, TypeAlias

from roundonce._arrays import torch_private
from roundonce._arrays.torch_private import LOADER_WITH_WORKERS, USING_WORKERS
from roundonce._modes.reproducible import blocks
from roundonce.torch._pausing import replaced
from roundonce.torch._refusing import refuse

_Opener: TypeAlias = Callable[..., contextlib.AbstractContextManager[None]]

_BLOCK = "_roundonce_block"  # an attribute of the process
_REASON = "its workers started outside the block: make the DataLoader anew, within it"


def _open_until_exit(reproducible: _Opener, is_strict: bool) -> None:
    stack = contextlib.ExitStack()
    stack.enter_context(reproducible(strict=is_strict))
    atexit.register(stack.close)  # before PyTorch drops its operators


class _Block(NamedTuple):
    """A forked child has the block already. Any other opens it as it unpickles this."""

    reproducible: _Opener
    is_strict: bool

    def __reduce__(self) -> tuple[Callable[..., None], tuple[object, ...]]:
        return _open_until_exit, tuple(self)


def _start(start: Callable[[BaseProcess], None], reproducible: _Opener, process: BaseProcess) -> None:
    if holders := blocks.holders:
        # It comes first, since unpickling the rest may run the user's code.
        process.__dict__ = (
            {_BLOCK: None} | vars(process) | {_BLOCK: _Block(reproducible, holders[-1].is_strict)}
        )
    start(process)


def _use(method: Callable[..., object], loading: object, /, *args: object, **keywords: object) -> object:
    is_strict = any(each.is_strict for each in blocks.holders[-1:])
    for worker in torch_private.workers(loading):
        block = getattr(worker, _BLOCK, None)
        if block is None or (is_strict and not block.is_strict):
            refuse("A DataLoader", [], _REASON)
    return method(loading, *args, **keywords)


@contextlib.contextmanager
def covering_workers(reproducible: _Opener) -> Iterator[None]:
    torch_private.require(LOADER_WITH_WORKERS)
    with contextlib.ExitStack() as stack:
        starting = functools.partial(_start, BaseProcess.start, reproducible)
        stack.enter_context(replaced(BaseProcess, "start", starting))
        for name in USING_WORKERS:
            using = functools.partial(_use, getattr(LOADER_WITH_WORKERS, name))
            stack.enter_context(replaced(LOADER_WITH_WORKERS, name, using))
        yield
