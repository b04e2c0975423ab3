"""Peers in processes of their own, so that their threads and settings disturb no one else's."""

import contextlib
import functools
import importlib.util
import math
import os
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from roundonce._cli import children
from roundonce._cli.bench.data import Data
from roundonce._cli.bench.peers import REMOTE_CALLS, Calls
from roundonce._cli.bench.rows import PRODUCT_ROWS, ROWS
from roundonce._cli.timing import Sampler, sampler, settle

HUGE_PAGES = ", huge pages"


class PeerError(Exception):
    """A peer's process raised an error, or ended."""


def _seconds(call: Callable[[], object], count: int) -> float:
    try:
        return sampler(call)(count)
    except (RuntimeError, ValueError, TypeError):  # it has no kernel for this type
        return math.inf


def _serve(pipe: Connection, library: str) -> None:
    os.environ.update(JAX_PLATFORMS="cpu", THP_MEM_ALLOC_ENABLE="1")  # PyTorch reads it once, as it starts
    children.silence()
    calls: Calls = {}
    try:
        for name, argument in iter(pipe.recv, None):
            if name in calls:
                reply: object = _seconds(calls[name], argument)
            else:
                calls.clear()
                calls |= REMOTE_CALLS[library](ROWS[name](argument))
                reply = list(calls)
            settle()
            pipe.send(reply)
    except Exception:
        pipe.send(PeerError(f"{library} failed:\n{traceback.format_exc()}"))


class Remote:
    def __init__(self, library: str, pipe: Connection) -> None:
        self.library, self._pipe = library, pipe

    def takes(self, row: str) -> bool:
        """Spare a process the building of a row for which it has no call."""
        return self.library != ("paddle" if row in PRODUCT_ROWS else "numkong")

    def prepare(self, row: str, data: Data) -> None:
        """Have the row built. `samplers` waits for that."""
        self._pipe.send((row, data))

    def samplers(self) -> dict[str, Sampler]:
        suffix = HUGE_PAGES if self.library == "torch" else ""
        return {name + suffix: functools.partial(self._sample, name) for name in self._reply()}

    def _sample(self, spelling: str, count: int) -> float:
        self._pipe.send((spelling, count))
        return float(self._reply())

    def _reply(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise PeerError(f"the process that runs {self.library} ended unexpectedly") from error
        if isinstance(reply, PeerError):
            raise reply
        return reply


def installed() -> list[str]:
    return [library for library in REMOTE_CALLS if importlib.util.find_spec(library)]


@contextlib.contextmanager
def started() -> Iterator[list[Remote]]:
    with contextlib.ExitStack() as stack:
        yield [Remote(each, stack.enter_context(children.child(_serve, each))[1]) for each in installed()]
