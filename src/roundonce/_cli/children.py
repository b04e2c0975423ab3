"""Child processes that talk through a pipe, and that end with a block."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess


def _main(serve: Callable[..., None], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    serve(*arguments)


@contextlib.contextmanager
def child(serve: Callable[..., None], *arguments: object) -> Iterator[tuple[BaseProcess, Connection]]:
    """Spawn a process that calls `serve(pipe, *arguments)`, and give it with our end of the pipe."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(serve, theirs, *arguments), daemon=True)
    with ours:
        with theirs:
            process.start()
        try:
            yield process, ours
        finally:
            process.kill()
            process.join()


def silence() -> None:
    """Frameworks log to both of a process's streams."""
    with open(os.devnull, "w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
