"""Sharing a job's tasks between threads."""

import functools
import threading
from typing import Any

from roundonce.backends.cpu import teams
from roundonce.backends.cpu.jobs import CACHE_LINE, SCRATCH_BYTES, Launch, pack
from roundonce.backends.cpu.loader import kernel
from roundonce.backends.host import host_array
from roundonce.dtypes import INT8
from roundonce.threads import get_num_threads
from roundonce.views import View

BYTES_PER_WORKER = 128 * 1024  # less work than this does not pay for waking a thread
TASKS_PER_WORKER = 8  # enough to even out threads that run at different speeds


def workers_for(work_bytes: int) -> int:
    return max(1, min(get_num_threads(), work_bytes // BYTES_PER_WORKER))


def tasks_for(workers: int) -> int:
    return 1 if workers == 1 else workers * TASKS_PER_WORKER


class _Scratch(threading.local):
    """Each calling thread keeps buffers for the largest team that it has led."""

    workers = 0

    def reserve(self, workers: int) -> View:
        if workers > self.workers:
            self.memory, self.workers = host_array((workers * SCRATCH_BYTES + CACHE_LINE,), INT8), workers
        return self.memory


_scratch = _Scratch()


@functools.cache
def _worker() -> Any:
    return teams.Worker(kernel("worker.work"))


class Runner:
    """A job, packed for a daemon's kernel."""

    def __init__(self, name: str, job: Any, workers: int) -> None:
        self._kernel = kernel(name)
        self._fields: tuple[str, ...] = job._fields
        self._words = pack(job)
        self._workers = workers

    def run(self, tasks: int, phase: int = 0) -> "Runner":
        workers = max(1, min(self._workers, tasks))
        grain = max(1, tasks // tasks_for(workers))
        job = self._words.buffer_info()[0]
        # Held here, since Python's exit frees thread-local data while a daemon's kernel may be running.
        scratch = _scratch.reserve(workers)
        aligned = scratch.address + -scratch.address % CACHE_LINE
        launch = pack(Launch(self._kernel, job, phase, tasks, grain, workers, aligned))
        teams.run(_worker(), launch.buffer_info()[0], workers)
        return self

    def __getitem__(self, field: str) -> int:
        """Return a field as the kernel left it."""
        return self._words[self._fields.index(field)]
