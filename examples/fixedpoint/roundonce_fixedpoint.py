"""A roundonce back end for float16 sums. A float16 is a multiple of 2**-24, so int64 adds them exactly."""

import math

import numpy as np

from roundonce.plugin import NO_ROW, Reduce, Scatter

PROTOCOL = 1
TYPES = {"reduce": ["float16"], "scatter": ["float16"]}
DEVICES = ["cpu"]

# Two bits finer than float16's finest step, so that a quotient keeps enough to be rounded correctly.
SCALE = 2.0**26
MOST_TERMS = 2**21 - 1  # each is below 2**42 when scaled


def split(values):
    """Return the finite values in fixed point, and the infinities and NaNs apart from them."""
    values = values.astype(np.float64)
    finite = np.isfinite(values)
    return (np.where(finite, values, 0) * SCALE).astype(np.int64), np.where(finite, 0, values)


def rounded(totals, not_finite, divisor):
    """Return `totals / divisor` as float16, rounded once."""
    quotients, remainders = np.divmod(totals, divisor)
    sticky = quotients | (remainders != 0)  # an inexact quotient must not look like a tie
    values = np.where(not_finite == 0, sticky / SCALE, not_finite)
    return np.where(np.isnan(values) | (divisor == 0), np.nan, values).astype(np.float16)


@np.errstate(all="ignore")
def reduce(plan: Reduce):
    out, source = plan.out.numpy(), plan.source.numpy()
    if out.dtype != np.float16 or source.size // out.size > MOST_TERMS:
        return NotImplemented
    summed = tuple(range(out.ndim, source.ndim))
    totals, not_finite = (part.sum(summed) for part in split(source))
    out[...] = rounded(totals, not_finite, plan.divisor)


@np.errstate(all="ignore")
def scatter(plan: Scatter):
    out, source, rows = plan.out.numpy(), plan.source.numpy(), plan.rows.numpy()
    if {out.dtype.name, source.dtype.name} != {"float16"} or plan.weights or rows.size > MOST_TERMS:
        return NotImplemented
    width = math.prod(source.shape[rows.ndim :])
    terms, rows = source[rows != NO_ROW].reshape(-1, width), rows[rows != NO_ROW]
    table = (plan.base.numpy().copy() if plan.base else np.zeros(out.shape, out.dtype)).reshape(-1, width)
    if plan.combine == "last":
        named, from_the_end = np.unique(rows[::-1], return_index=True)
        table[named] = terms[::-1][from_the_end]
    else:
        named, slots, counts = np.unique(rows, return_inverse=True, return_counts=True)
        sums = split(table[named])
        for running, part in zip(sums, split(terms), strict=True):
            np.add.at(running, slots, part)
        table[named] = rounded(*sums, counts[:, None] if plan.combine == "mean" else 1)
    out[...] = table.reshape(out.shape)
