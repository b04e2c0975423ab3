"""A process that runs a framework's kernels, so that one which crashes or hangs takes only that along."""

import contextlib
import signal
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from roundonce._cli import children
from roundonce.testing._arrays import to_numpy
from roundonce.testing._data import Array

PATIENCE = 300  # seconds for one program, which may import a framework and compile


class RefusedError(Exception):
    """The framework raised an exception."""


class CrashedError(Exception):
    """The process died or hung."""


def _serve(pipe: Connection) -> None:
    children.silence()
    while True:
        source, expressions = pipe.recv()
        names: dict[str, object] = {}
        try:
            exec(source, names)
            pipe.send([to_numpy(eval(each, names)).copy() for each in expressions])
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")


class Worker:
    """Starts its process when first needed, and again after a crash."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._running = None
        self._stack.close()

    def evaluate(self, source: str, expressions: Sequence[str]) -> list[Array]:
        """Run some lines, and return the arrays that expressions then give."""
        process, pipe = self._running = self._running or self._stack.enter_context(children.child(_serve))
        try:
            pipe.send((source, expressions))
            reply = pipe.recv() if pipe.poll(PATIENCE) else None
        except (EOFError, OSError):
            process.join(5)  # to learn how it ended
            self.close()
            raise CrashedError(_ending(process.exitcode or 0)) from None
        if reply is None:
            self.close()
            raise CrashedError(f"no answer in {PATIENCE} seconds")
        if isinstance(reply, str):
            raise RefusedError(reply)
        return list(reply)


def _ending(code: int) -> str:
    with contextlib.suppress(ValueError):
        return f"killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"
