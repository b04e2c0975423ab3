"""Overwriting single elements, for which listing addresses for a mover would cost more than the move."""

from collections.abc import Callable

from roundonce.backends.cpu.jobs import MoveJob
from roundonce.backends.cpu.kernels.formats import convert, element_type
from roundonce.backends.cpu.kernels.lanes import load, store, traced
from roundonce.backends.cpu.kernels.walking import get_key
from roundonce.dtypes import DType


def overwriter(source: DType, target: DType) -> Callable[..., None]:
    move = traced(lambda to, at: store(to, convert(load(at, element_type(source), 1), source, target)))

    def overwrite(job: MoveJob, phase: int, task: int, scratch: int) -> None:
        """There is one task, and each array's rows lie along one axis."""
        to, target_stride = job.target.address, job.target.rows[2]
        at, source_stride = job.source.address, job.source.rows[2]
        keys, size = job.keys.address, job.keys.size
        for i in range(job.keys.length):
            key = get_key(keys, size, i)
            if key >= 0:
                move(to + key * target_stride, at + i * source_stride)

    return overwrite
