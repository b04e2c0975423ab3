"""The moments primitive: exact sums, rounded to float64, bound each result and nearly always decide it.

The host computes the others, and all that involve float64.
"""

import math

import torch

from roundonce._backends.triton.evaluation import evaluate
from roundonce._backends.triton.launch import as_view, empty
from roundonce._backends.triton.moves import convert, fill
from roundonce._backends.triton.shielding import shielded
from roundonce._backends.triton.sums import reduce
from roundonce._core import capture, lazy
from roundonce._core.dtypes import FLOAT64, INT_OF_SIZE
from roundonce._core.formulas import Parameter, Value, formula, where
from roundonce._core.plans import Convert, Evaluate, Moments, Reduce
from roundonce._core.views import View

_ERROR = 2.0**-49  # of the sum of squares: more than all the roundings on the way
_ARRAY, _NUMBER = Parameter(FLOAT64), Parameter(FLOAT64, True, True)


def _interval(
    squares: Value, total: Value, count: Value, freedom: Value, error: Value, statistic: str
) -> tuple[Value, ...]:
    spread = squares if statistic == "norm" else squares - total * total / count
    ends = [spread - squares * error, spread + squares * error]
    return tuple([where(squares < math.inf, where(each < 0, 0, each) / freedom, spread) for each in ends])


def _dense(view: View) -> torch.Tensor:
    copy = empty(view.shape, view.dtype, view.owner.device)
    convert(Convert(copy, view))
    flat: torch.Tensor = copy.owner
    return flat


def _on_host(plan: Moments, sources: list[View], places: torch.Tensor) -> torch.Tensor:
    """Return the bits of some results."""
    capture.spoil()
    views = []
    for source in sources:
        bits = _dense(source).view(getattr(torch, INT_OF_SIZE[source.dtype.size].name))
        rows = bits.view(plan.out.size, -1)[places].cpu()
        views.append(as_view(rows, tuple(rows.shape), source.dtype))
    results = torch.empty(
        len(places), dtype=getattr(torch, INT_OF_SIZE[plan.out.dtype.size].name), device="cpu"
    )
    on_host = plan._replace(out=as_view(results, (len(places),), plan.out.dtype), sources=tuple(views))
    lazy.module("roundonce._backends.cpu").moments(on_host)
    return results.to(places.device)


@shielded
def moments(plan: Moments) -> None:
    out, device = plan.out, plan.out.owner.device
    sources = [source for source in plan.sources if source.size]
    count = sum(math.prod(source.shape[out.ndim :]) for source in sources)
    if count <= plan.ddof:
        fill(out, 0 if plan.statistic == "norm" else math.nan)
        return
    ends = tuple([empty(out.shape, out.dtype, device) for _ in range(2)])
    low, high = (each.owner.view(getattr(torch, INT_OF_SIZE[out.dtype.size].name)) for each in ends)
    if FLOAT64 in [view.dtype for view in (out, *sources)]:
        is_undecided = torch.ones_like(low, dtype=torch.bool)
    else:
        squares = None
        for source in sources:  # each adds a rounding
            squares, before = empty(out.shape, FLOAT64, device), squares
            reduce(Reduce(squares, source, factor=source), before)
        assert squares is not None
        total = squares
        if plan.statistic != "norm":
            total = empty(out.shape, FLOAT64, device)
            reduce(Reduce(total, sources[0]))
        numbers = count, 1 if plan.statistic == "norm" else count - plan.ddof, _ERROR * len(sources)
        bounds = formula(_interval, _ARRAY, _ARRAY, _NUMBER, _NUMBER, _NUMBER, statistic=plan.statistic)
        wide = tuple([empty(out.shape, FLOAT64, device) for _ in ends])
        evaluate(Evaluate(bounds, wide, (squares, total), numbers))
        for end, value in zip(ends, wide, strict=True):
            if plan.statistic != "var":
                value.owner.sqrt_()  # formulas have no root in float64
            convert(Convert(end, value))
        is_undecided = low != high
    if is_undecided.any().item():
        places = is_undecided.nonzero().flatten()
        low[places] = _on_host(plan, sources, places)
    convert(Convert(out, ends[0]))
