"""The reduce primitive, and its unrounded form."""

import math

from roundonce._backends.axes import merge, reduction_axes, size_of
from roundonce._backends.cpu import jobs, summing
from roundonce._backends.cpu.layout import Columns, convert_kernel, table
from roundonce._backends.cpu.moves import fill, streams
from roundonce._backends.cpu.runtime.launch import workers_for
from roundonce._backends.cpu.runtime.loader import kernel
from roundonce._backends.host import host_array
from roundonce._core.dtypes import FLOAT32, FLOAT64, INT64, DType
from roundonce._core.plans import Expand, Reduce
from roundonce._core.views import View

# Elements in one float64 sum. The more bits they have, the sooner such a sum rounds and must be redone.
_FOLDED_BLOCK, _SHORT_FOLDED_BLOCK = 65536, 16384


def _distinct_bytes(view: View) -> int:
    return (
        math.prod([n for n, stride in zip(view.shape, view.strides, strict=True) if stride]) * view.dtype.size
    )


def _spacing(strips: jobs.Strips, dtype: DType) -> jobs.Spacing:
    return "gapless" if strips.step == dtype.size else "spaced" if strips.step else "repeated"


def _product_addends(
    source: jobs.Strips, factor: jobs.Strips, dtypes: tuple[DType, ...], result: DType, name: str
) -> tuple[jobs.Addend, jobs.Addend]:
    """Give the source a kernel for plain sums and the factor a bounded one, where they can succeed."""
    first, second = dtypes
    variant = f"sums.product_sum.{name}", first, _spacing(source, first), second, _spacing(factor, second)
    # Sums of wider products nearly always round, and a float64 result needs a far tighter bound.
    plain = kernel(*variant, False) if max(first.size, second.size) <= 2 else 0
    bounded = kernel(*variant, True) if FLOAT64 not in (*dtypes, result) else 0
    return (
        jobs.Addend(source, plain, convert_kernel(first, FLOAT64), False),
        jobs.Addend(factor, bounded, convert_kernel(second, FLOAT64), False),
    )


def reduce(plan: Reduce, part_step: int = 0, last_part: int = 0) -> None:
    if plan.factor is not None and _distinct_bytes(plan.factor) > _distinct_bytes(plan.source):
        plan = plan._replace(source=plan.factor, factor=plan.source)  # loops follow the source's memory
    out, source, divisor, factor, divisors = plan
    if source.size == 0:
        fill(out, 0 if divisor else float("nan"))
        return

    start, summed, kept, strip = reduction_axes(plan)
    run, block, accumulate_kernel = 0, jobs.BLOCK, "rows_kernel"
    if strip is None:
        run, *steps = summed.pop()
        summed.append((-(-run // jobs.STRIP), *[jobs.STRIP * step for step in steps]))
        strip = (1, steps[0], 0, *(steps[1:] or [0]))
        elements = _SHORT_FOLDED_BLOCK if source.dtype is FLOAT32 or factor else _FOLDED_BLOCK
        block, accumulate_kernel = min(jobs.BLOCK, elements // min(run, jobs.STRIP)), "runs_kernel"
    columns = Columns([], strip)
    terms = merge([axis[:2] + axis[3:] * (factor is not None) for axis in kept] + summed)
    strips = columns.strips(source._replace(address=start), 0, table(terms))
    dtypes = (source.dtype,) if factor is None else (source.dtype, factor.dtype)
    if factor is None:
        addends = summing.addend(strips, source.dtype, out.dtype, accumulate_kernel), jobs.NO_ADDEND
    else:
        factor_strips = columns.strips(factor, 2, table(terms, 1))
        addends = _product_addends(strips, factor_strips, dtypes, out.dtype, accumulate_kernel)
    workers = workers_for(source.size * sum([each.size for each in dtypes]) + out.size * out.dtype.size)
    is_short = not (run or factor or divisors) and divisor == 1 and size_of(summed) <= summing.SHORT_ROW
    job = jobs.SumJob(
        source=addends[0],
        factor=addends[1],
        product_parts=0 if factor is None else summing.product_parts(*dtypes),
        base=jobs.NO_ADDEND,
        weights=jobs.NO_FLAT,
        out=columns.strips(out, 1, table(kept, 1)),
        storer=summing.storer(out.dtype),
        streams=streams(out),
        grid=summing.grid(columns, size_of(terms), workers),
        terms=size_of(terms),
        pairs=jobs.NO_KEYS,
        source_rows=jobs.NO_KEYS,
        row_terms=size_of(summed),
        run=run,
        block=block,
        divisor=divisor if divisors is None else max(divisor, 2),
        divisors=jobs.NO_STRIPS if divisors is None else columns.strips(divisors, 2, table(kept, 2)),
        magnitude_kernel=0
        if factor
        else summing.magnitude_kernel(accumulate_kernel, out.dtype, source.dtype),
        compensated_kernel=0
        if factor
        else summing.compensated_kernel(accumulate_kernel, out.dtype, source.dtype),
        watches_overflow=not factor and summing.watches_overflow(source.dtype),
        roundings=min(run, jobs.STRIP) // (32 if strips.step == source.dtype.size else 8) + 8 if run else 1,
        is_integer=not out.dtype.is_float,
        tries_float64=addends[0].accumulate_kernel != 0 and summing.tries_float64(source.dtype, out.dtype),
        short_rows=summing.short_rows(source.dtype, out.dtype) if is_short else jobs.NO_SHORT_ROWS,
        rounding=summing.rounding(out.dtype, dtypes),
        part_step=part_step,
        last_part=last_part,
    )
    summing.run_sums(job, workers)


def expand(plan: Expand) -> View:
    """Make room for the most parts that such terms can need. Pages that none reaches stay untouched."""
    source, rank, factor = plan
    limbs = summing.rounding(FLOAT64, tuple([view.dtype for view in (source, factor) if view])).limbs
    parts = host_array((32 * limbs // FLOAT64.precision + 1, *source.shape[:rank]), FLOAT64, is_zeroed=True)
    last = host_array((), INT64, is_zeroed=True)
    reduce(Reduce(parts.permute(range(1, rank + 1)), source, 1, factor), parts.strides[0], last.address)
    return parts.part(0, 0, int(last.owner[0]) + 1)
