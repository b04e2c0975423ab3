"""Compiled kernels on disk. A file that is missing, damaged or unwritable only costs a compilation."""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        os.lseek(descriptor, MOST_BYTES, os.SEEK_SET)  # past the code: nobody may write a byte that is locked
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None
else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


MOST_BYTES = 2**27  # all the kernels for one processor take about a tenth of this
PATIENCE_SECONDS = 300  # with a process that is compiling, and may have been suspended

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DIGEST = "[0-9a-f]" * 16
_UNUSABLE = (OSError, RuntimeError)  # the second is for a user with no home


def folder() -> Path:
    if chosen := os.environ.get("ROUNDONCE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "roundonce")


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        content = (folder() / key).read_bytes()
    except _UNUSABLE:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder() / key)  # which tells `_prune` that it is in use
    return code


def _prune() -> None:
    """Delete the kernels that were used longest ago. The folder may hold other files, which stay."""
    files = [(path.stat(), path) for path in folder().glob(f"{_DIGEST}/*-{_DIGEST}")]
    excess = sum(status.st_size for status, _ in files) - MOST_BYTES
    for status, path in sorted(files, key=lambda file: file[0].st_mtime):
        if excess > 0 and status.st_size:  # an empty one is being compiled
            path.unlink(missing_ok=True)
            excess -= status.st_size


def _wait_for_lock(descriptor: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return _lock(descriptor)
        time.sleep(0.05)


@contextlib.contextmanager
def _alone_with(key: str) -> Iterator[None]:
    """Lock a kernel's own file. The lock ends with its process, however that ends."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*_UNUSABLE):
            path = folder() / key
            path.parent.mkdir(parents=True, exist_ok=True)
            _wait_for_lock(stack.enter_context(path.open("ab")).fileno())
        yield


def fetch(key: str, compile_it: Callable[[], bytes]) -> bytes:
    """Of the processes that miss a kernel at the same time, one compiles it and the others wait."""
    if code := read(key):
        return code
    with _alone_with(key):
        if code := read(key):
            return code
        code = compile_it()
        # The checksum also covers a write that is cut short, or that another process reads too early.
        with contextlib.suppress(*_UNUSABLE):
            (folder() / key).write_bytes(_checksum(key, code) + code)
            _prune()
        return code
