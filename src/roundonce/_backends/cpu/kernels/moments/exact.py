"""A norm or a variance in superaccumulators, for float64 and for what an estimate leaves undecided.

The variance is (n Σx² - (Σx)²) / n / (n - ddof). The squares' limbs reach `GUARD_LIMBS` below their last
bit, so that the quotient keeps bits enough for its root.
"""

import math

from roundonce._backends.cpu.compiler.intrinsics import address_of, bit_length
from roundonce._backends.cpu.compiler.lowering import helper
from roundonce._backends.cpu.compiler.structs import Floats, Ints, item
from roundonce._backends.cpu.formula_jobs import GUARD_LIMBS, MOMENT_STRIP, NORM, VAR, MomentsJob, Terms
from roundonce._backends.cpu.kernels import superaccumulator
from roundonce._backends.cpu.kernels.addressing import move_strip, offset_of

_MOST_LIMBS = superaccumulator.MOST_LIMBS + GUARD_LIMBS + 8
WORDS = 3 * _MOST_LIMBS
_ROOT_BITS = 56


@helper
def _deposit(job: MomentsJob, terms: Terms, result: int, squares: Ints, total: Ints, values: Floats) -> float:
    """Add one array's terms, and return the sum of the magnitudes that are not finite."""
    lowest, not_finite = job.rounding.lowest_exponent // 2 + 16 * GUARD_LIMBS, 0.0
    for run in range(terms.run_count):
        start = terms.address + offset_of(terms.results, result) + offset_of(terms.runs, run)
        for first in range(0, terms.run, MOMENT_STRIP):
            count = min(MOMENT_STRIP, terms.run - first)
            move_strip(terms.loader, address_of(values), start + first * terms.step, count, 8, terms.step)
            for i in range(count):
                if not abs(values[i]) < math.inf:
                    not_finite += abs(values[i])
                    continue
                significand, exponent = superaccumulator.split(values[i])
                superaccumulator.add(total, significand, exponent - lowest)
                superaccumulator.add_product(
                    squares + GUARD_LIMBS, significand, significand, 2 * (exponent - lowest)
                )
            if (run * terms.run + first) % 2**24 + count >= 2**24:
                superaccumulator.carry(total, job.rounding.limbs)
                superaccumulator.carry(squares, job.rounding.limbs)
    superaccumulator.carry(total, job.rounding.limbs)
    superaccumulator.carry(squares, job.rounding.limbs)
    return not_finite


@helper
def _divide(limbs: Ints, count: int, divisor: int) -> None:
    """Divide in place, and round to odd."""
    remainder = 0
    for i in range(count - 1, -1, -1):
        if remainder | limbs[i]:
            upper, remainder = divmod(remainder << 16 | limbs[i] >> 16, divisor)
            lower, remainder = divmod(remainder << 16 | limbs[i] & 0xFFFF, divisor)
            limbs[i] = upper << 16 | lower
    limbs[0] |= remainder != 0


@helper
def _variance(job: MomentsJob, variance: Ints, squares: Ints, total: Ints) -> None:
    count = job.rounding.limbs
    if total[count - 1] < 0:
        for i in range(count):
            total[i] = -total[i]
        superaccumulator.carry(total, count)
    for i in range(count):
        if squares[i]:
            superaccumulator.add_product(variance + i, squares[i], job.term_count, 0)
        for j in range(count if total[i] else 0):
            if total[j]:
                superaccumulator.add_product(variance + (GUARD_LIMBS + i + j), total[i], -total[j], 0)
    superaccumulator.carry(variance, count)
    _divide(variance, count, job.term_count)
    _divide(variance, count, job.term_count - job.ddof)


@helper
def _root(job: MomentsJob, limbs: Ints) -> float:
    """Take the square root two bits at a time, as by hand."""
    top = job.rounding.limbs - 1
    while top >= 0 and limbs[top] == 0:
        top -= 1
    if top < 0:
        return 0.0
    place, root, remainder = 32 * top + bit_length(limbs[top]) + 1 & -2, 0, 0
    for _ in range(_ROOT_BITS):
        place -= 2
        remainder, root = remainder << 2 | limbs[place >> 5] >> (place & 31) & 3, root << 1
        if remainder > 2 * root:
            remainder, root = remainder - 2 * root - 1, root + 1
    remainder |= limbs[place >> 5] & (1 << (place & 31)) - 1
    for i in range(place >> 5):
        remainder |= limbs[i]
    exponent = (job.rounding.lowest_exponent + place) // 2
    return superaccumulator.rounded(root | (remainder != 0), exponent, job.rounding)


@helper
def exact_moment(job: MomentsJob, result: int, limbs: Ints, values: Floats) -> float:
    squares, total, variance = limbs, limbs + _MOST_LIMBS, limbs + 2 * _MOST_LIMBS
    for i in range(job.rounding.limbs):
        squares[i] = total[i] = variance[i] = 0
    not_finite = 0.0
    for place in range(job.source_count):
        not_finite += _deposit(job, item(job.sources, place), result, squares, total, values)
    if not_finite != 0:
        return not_finite if job.statistic == NORM else math.nan
    if job.statistic == NORM:
        return _root(job, squares)
    _variance(job, variance, squares, total)
    return (
        superaccumulator.result(variance, 1, job.rounding) if job.statistic == VAR else _root(job, variance)
    )
