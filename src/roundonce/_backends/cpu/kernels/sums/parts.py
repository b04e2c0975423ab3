"""Writing the later parts of unrounded sums. The first is the rounded sum, and is stored like any other."""

import math

from roundonce._backends.cpu.compiler.intrinsics import floats
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Ints
from roundonce._backends.cpu.jobs import SumJob
from roundonce._backends.cpu.kernels import double_double, superaccumulator
from roundonce._backends.cpu.kernels.addressing import offset_of
from roundonce._backends.cpu.kernels.sums.batches import Batch


@helper
def _write(job: SumJob, batch: Batch, row: int, column: int, number: int, part: float) -> None:
    first = batch.out + offset_of(job.out.rows, batch.numbers[row]) + column * job.out.step
    floats(first + number * job.part_step)[0] = part
    batch.last_part = max(batch.last_part, number)


@helper
def write_low_parts(job: SumJob, batch: Batch) -> None:
    """Of double-doubles that have been through `double_double.split`."""
    for row in range(batch.rows):
        for column in range(batch.width):
            low = batch.totals[double_double.LOW + row * batch.width + column]
            if low != 0:
                _write(job, batch, row, column, 1, low)


@helper
def write_remainder(job: SumJob, batch: Batch, row: int, column: int, limbs: Ints, part: float) -> None:
    """Of a superaccumulator that has been rounded to `part`, which left it the sum's magnitude."""
    number = 0
    while part != 0 and abs(part) < math.inf:
        significand, exponent = superaccumulator.split(abs(part))
        superaccumulator.add(limbs, -significand, exponent - job.rounding.lowest_exponent)
        superaccumulator.carry(limbs, job.rounding.limbs)
        part = math.copysign(1.0, part) * superaccumulator.result(limbs, 1, job.rounding)
        number += 1
        if part != 0:
            _write(job, batch, row, column, number, part)
