"""Overwriting single elements, for which listing addresses for a convert kernel costs more than the move."""

from collections.abc import Callable

from roundonce._backends.cpu.compiler.vectors import load, store, traced
from roundonce._backends.cpu.jobs import MoveJob
from roundonce._backends.cpu.kernels.addressing import get_key
from roundonce._backends.cpu.kernels.conversions.formats import convert, element_type
from roundonce._core.dtypes import DType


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
