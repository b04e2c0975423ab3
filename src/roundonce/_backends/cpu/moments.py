"""The moments primitive: an estimate from each array, and then a launch that rounds or redoes results."""

import math

from roundonce._backends.axes import Axis, merge, size_of
from roundonce._backends.cpu import formula_jobs as jobs
from roundonce._backends.cpu import summing
from roundonce._backends.cpu.jobs import NO_AXES, Rounding, Strips
from roundonce._backends.cpu.layout import convert_kernel, table
from roundonce._backends.cpu.moves import fill
from roundonce._backends.cpu.runtime.launch import Runner, tasks_for, workers_for, working_array
from roundonce._backends.cpu.runtime.loader import kernel
from roundonce._backends.host import host_array
from roundonce._core.dtypes import FLOAT32, FLOAT64, INT64, DType
from roundonce._core.plans import Moments
from roundonce._core.views import View

# How many results were computed exactly. Tests read it, to show which data needs that.
exact_count = host_array((1,), INT64)
exact_count.owner.fill(0)

_LONG_RUN, _VECTOR = 32, 8
_LONGEST_PIECE = {False: 2**20, True: 2**12}  # terms, by whether each has a lane of its own
_EXACT_WORK = 256  # for each term, in bytes moved
_STATISTICS = {"norm": jobs.NORM, "var": jobs.VAR, "std": jobs.STD}


def _rounding(result: DType, widest: DType) -> Rounding:
    squares = summing.rounding(result, (widest, widest))
    lowest = squares.lowest_exponent - 32 * jobs.GUARD_LIMBS
    return squares._replace(lowest_exponent=lowest, limbs=squares.limbs + jobs.GUARD_LIMBS + 2)


def _terms(source: View, kept: list[Axis], summed: list[Axis], has_runs: bool = True) -> jobs.Terms:
    *runs, (run, step) = summed if summed and has_runs else [*summed, (1, 0)]
    loader = convert_kernel(source.dtype, FLOAT64)
    return jobs.Terms(source.address, table(kept), table(runs), size_of(runs), run, step, loader)


def _estimates(source: View, kept: list[Axis], summed: list[Axis], is_centred: bool) -> jobs.EstimatesJob:
    (run, step), (width, lane_step) = summed[-1] if summed else (1, 0), kept[-1][:2] if kept else (1, 0)
    is_across = run < _LONG_RUN or (width >= _VECTOR and abs(lane_step) < abs(step))
    is_gapless, count = step == source.dtype.size, size_of(summed)
    groups = size_of(kept) // width * -(-width // jobs.MOMENT_LANES) if is_across else size_of(kept)
    shares = -(-tasks_for(workers_for(source.size * source.dtype.size)) // groups)
    pieces = max(min(shares, count // _LONG_RUN), -(-count // _LONGEST_PIECE[is_across]))
    along = (
        kernel("moments.estimates.along_kernel", source.dtype if is_gapless else FLOAT64, is_centred)
        if not is_across
        else 0
    )
    terms = _terms(source, kept, summed, not is_across)
    return jobs.EstimatesJob(
        terms, size_of(kept), width * is_across, lane_step, pieces, is_centred, along, is_gapless, 0
    )


def _roundings(job: jobs.EstimatesJob) -> int:
    """Bound the roundings that any term meets within a piece."""
    terms = job.terms.run_count * job.terms.run // job.pieces + 1
    if job.lanes:
        return terms
    return jobs.MOMENT_STRIP // _VECTOR + 2 * terms // min(job.terms.run, jobs.MOMENT_STRIP)


def moments(plan: Moments) -> None:
    out, rank = plan.out, plan.out.ndim
    sources = [source for source in plan.sources if source.size]
    count = sum(math.prod(source.shape[rank:]) for source in sources)
    if count <= plan.ddof:
        fill(out, 0 if plan.statistic == "norm" else math.nan)
        return
    axes = zip(out.shape, sources[0].strides, out.strides, strict=False)
    kept = merge(sorted(axes, key=lambda axis: -abs(axis[1])))
    summed = [
        merge(
            sorted(zip(each.shape[rank:], each.strides[rank:], strict=True), key=lambda axis: -abs(axis[1]))
        )
        for each in sources
    ]
    widest = FLOAT64 if any(source.dtype is FLOAT64 for source in sources) else FLOAT32
    estimates = []
    if FLOAT64 not in (widest, out.dtype):
        estimates = [
            _estimates(*each, plan.statistic != "norm")
            for each in zip(sources, [kept] * len(sources), summed, strict=True)
        ]
    pieces = sum(job.pieces for job in estimates)
    sums, done = working_array((pieces, 2, out.size), FLOAT64), 0
    for source, job in zip(sources, estimates, strict=False):
        groups = out.size // job.lanes * -(-job.lanes // jobs.MOMENT_LANES) if job.lanes else out.size
        job = job._replace(sums=sums.address + done * sums.strides[0])
        runner = Runner("moments.estimates.estimate", job, workers_for(source.size * source.dtype.size))
        runner.run(groups * job.pieces)
        done += job.pieces

    workers = workers_for(out.size * (32 if estimates else count * _EXACT_WORK))
    last = jobs.MomentsJob(
        Strips(out.address, NO_AXES, table(kept, 1), 0),
        summing.storer(out.dtype),
        out.size,
        min(out.size, tasks_for(workers)),
        _STATISTICS[plan.statistic],
        count,
        plan.ddof,
        sums.address if estimates else 0,
        pieces,
        max(map(_roundings, estimates), default=0) + pieces + 32,
        _rounding(out.dtype, widest),
        len(sources),
        tuple([_terms(source, kept, each) for source, each in zip(sources, summed, strict=True)]),
        exact_count.address,
    )
    Runner("moments.estimates.finish", last, workers).run(last.chunks)
