"""The reduce primitive: choosing which axis the vector lanes run along."""

from roundonce.backends.cpu import jobs, summing
from roundonce.backends.cpu.launch import workers_for
from roundonce.backends.cpu.layout import Axis, Columns, merge, shared_axes, size_of, table
from roundonce.backends.cpu.moves import fill
from roundonce.plans import Reduce

_VECTOR = 8
_LONG_RUN = 32
_FOLDED_BLOCK = 65536  # elements


def _folds(kept: list[Axis], summed: list[Axis]) -> bool:
    """Whether lanes should hold terms of one sum, rather than a sum each."""
    if not summed:
        return False
    run, step = summed[-1]
    width, kept_step, _ = kept[-1] if kept else (1, 0, 0)
    return run >= _LONG_RUN and (width < _VECTOR or 0 < step < abs(kept_step))


def reduce(plan: Reduce) -> None:
    out, source, divisor = plan
    if source.size == 0:
        fill(out, 0 if divisor else float("nan"))
        return

    # The order of the terms is free, so walk every summed axis forwards, and broadcast ones outermost.
    axes = list(zip(source.shape[out.ndim :], source.strides[out.ndim :], strict=True))
    start = source.address + sum([(extent - 1) * stride for extent, stride in axes if stride < 0])
    summed = merge(sorted([(n, abs(stride)) for n, stride in axes], key=lambda axis: (axis[1] > 0, -axis[1])))
    kept = shared_axes([source.permute(range(out.ndim)), out], out.ndim)

    run, block, adder = 0, jobs.BLOCK, "rows_adder"
    if _folds(kept, summed):
        run, step = summed.pop()
        summed.append((-(-run // jobs.STRIP), jobs.STRIP * step))
        columns = Columns([], (1, step, 0))
        block, adder = min(jobs.BLOCK, _FOLDED_BLOCK // min(run, jobs.STRIP)), "strips_adder"
    else:
        # Take the fastest axis that fills a vector, if there is one.
        strip = next((axis for axis in reversed(kept) if axis[0] >= _VECTOR), kept[-1] if kept else None)
        columns = Columns([], kept.pop(kept.index(strip)) if strip else (1, 0, 0))

    terms = merge([axis[:2] for axis in kept] + summed)
    workers = workers_for(source.size * source.dtype.size + out.size * out.dtype.size)
    job = jobs.SumJob(
        source=summing.addend(
            columns.strips(source._replace(address=start), 0, table(terms)), source.dtype, out.dtype, adder
        ),
        base=jobs.NO_ADDEND,
        weights=jobs.NO_FLAT,
        out=columns.strips(out, 1, table(kept, 1)),
        storer=summing.storer(out.dtype),
        grid=columns.grid(jobs.LANES, size_of(terms), workers),
        terms=size_of(terms),
        pairs=jobs.NO_KEYS,
        row_terms=size_of(summed),
        run=run,
        block=block,
        divisor=divisor,
        is_integer=not out.dtype.is_float,
        tries_float64=summing.tries_float64(source.dtype, out.dtype),
        rounding=summing.rounding(out.dtype, (source.dtype,)),
    )
    summing.run_sums(job, workers)
