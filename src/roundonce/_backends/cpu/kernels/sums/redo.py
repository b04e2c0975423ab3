"""Feeding superaccumulators with the terms of the sums that an error bound left unsettled."""

import math

from roundonce._backends.cpu.compiler.intrinsics import floats, ints, prefetch
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.jobs import BLOCK, Addend, SumJob
from roundonce._backends.cpu.kernels import double_double, superaccumulator
from roundonce._backends.cpu.kernels.addressing import offset_of
from roundonce._backends.cpu.kernels.sums.batches import (
    REDONE_LANES,
    SECOND_STRIP,
    Batch,
    divisor_of,
    list_terms,
    load_values,
)
from roundonce._backends.cpu.kernels.sums.parts import write_remainder
from roundonce._backends.cpu.kernels.sums.plain_sum import AHEAD


@helper
def _deposit(job: SumJob, addend: Addend, batch: Batch, count: int, is_strip: bool, weight: float) -> None:
    """Add the loaded values, times `weight` or their factors, to a superaccumulator each or all to one."""
    factor, factor_exponent = superaccumulator.split(weight)
    for i in range(count):
        if job.product_parts:
            weight = batch.values[SECOND_STRIP + i]
            factor, factor_exponent = superaccumulator.split(weight)
        lane = 0 if is_strip else i
        limbs, value = batch.superaccumulators + lane * job.rounding.limbs, batch.values[i]
        if addend.is_int64:
            significand, exponent = ints(batch.values)[i], 0
            value = float(significand)
        else:
            significand, exponent = superaccumulator.split(value)
        if not (abs(value) < math.inf and abs(weight) < math.inf):
            batch.not_finite[lane] += value * weight
        elif weight == 1:
            superaccumulator.add(limbs, significand, exponent - job.rounding.lowest_exponent)
        else:
            superaccumulator.add_product(
                limbs, significand, factor, exponent + factor_exponent - job.rounding.lowest_exponent
            )


@helper
def _redo(job: SumJob, batch: Batch, row: int, column: int, lanes: int) -> None:
    """Sum some neighbouring columns of one row in superaccumulators."""
    limb_count = job.rounding.limbs
    for i in range(lanes * limb_count):
        batch.superaccumulators[i] = 0
    for lane in range(lanes):
        batch.not_finite[lane] = 0.0
    if job.base.accumulate_kernel:
        base = job.base.strips
        load_values(
            job.base,
            batch.values,
            batch.base + offset_of(base.rows, batch.numbers[row]) + column * base.step,
            lanes,
        )
        _deposit(job, job.base, batch, lanes, False, 1.0)
    for first in range(batch.bounds[row], batch.bounds[row + 1], BLOCK):
        stop = min(first + BLOCK, batch.bounds[row + 1])
        list_terms(job, batch, first, stop)
        for term in range(stop - first):
            count = batch.extras[term] if job.run else lanes
            offset = column * job.source.strips.step
            prefetch(batch.terms[term + AHEAD] + offset)
            load_values(job.source, batch.values, batch.terms[term] + offset, count)
            if job.product_parts:
                factors = batch.factors[term] + column * job.factor.strips.step
                load_values(job.factor, batch.values + SECOND_STRIP, factors, count)
            weight = floats(batch.extras)[term] if job.weights.address else 1.0
            _deposit(job, job.source, batch, count, job.run != 0, weight)
        for lane in range(lanes):
            superaccumulator.carry(batch.superaccumulators + lane * limb_count, limb_count)
    for lane in range(lanes):
        result = batch.not_finite[lane]
        if result == 0:
            limbs = batch.superaccumulators + lane * limb_count
            result = superaccumulator.result(limbs, divisor_of(job, batch, row, column + lane), job.rounding)
            if job.part_step:
                write_remainder(job, batch, row, column + lane, limbs, result)
        batch.sums[row * batch.width + column + lane] = result


@helper
def redo_unsettled(job: SumJob, batch: Batch) -> None:
    for row in range(batch.rows):
        unsettled = batch.totals + (double_double.BOUND + row * batch.width)
        column = 0
        while column < batch.width:
            lanes = 1
            if unsettled[column]:
                lanes = min(REDONE_LANES, batch.width - column)
                while not unsettled[column + lanes - 1]:
                    lanes -= 1
                _redo(job, batch, row, column, lanes)
            column += lanes
