"""Sums, moments and norms, and the kernels that `patch` restates too."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._arrays.torch_private import INDEX_PUT_KERNEL
from roundonce._ops.layers.softmax import Logsumexp
from roundonce._ops.moments import Norm, Spread
from roundonce._ops.reductions import Mean, Sum
from roundonce._ops.running import run
from roundonce.torch._dispatcher import StandIn
from roundonce.torch._reproducible import ordering
from roundonce.torch._reproducible.operands import (
    FLOATS,
    INTEGERS,
    as_floats,
    axes_of,
    narrow_name,
    replayed,
    widened,
)
from roundonce.torch._reproducible.refusing import UncoveredError, tensors_in
from roundonce.torch._reproducible.routing import Function, composed, routed
from roundonce.torch._restated import PRODUCTS, SUMS, answer, restate
from roundonce.torch._restated.sparse import COALESCING as SPARSE_KERNELS

Axes = Sequence[int] | None


def _float_name(x: Tensor, dtype: torch.dtype | None, like: Tensor | None = None) -> str:
    dtype = dtype or (x if like is None else like).dtype
    if dtype not in FLOATS:
        raise UncoveredError("it is covered with results that are real floats of 16 bits or more")
    return FLOATS[dtype]


_reduced = replayed(lambda x, rules, dim, keepdim, dtype: rules(x, axes_of(x, dim), keepdim, dtype))


def _reduction(
    rules: Any, x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None, like: Any = None
) -> Any:
    """Unlike `patch`, it never narrows the terms first, since PyTorch does that for some layouts only."""
    if rules is Sum and (dtype or (x if like is None else like).dtype) in INTEGERS:
        return None
    return _reduced(x, rules, dim, keepdim, _float_name(x, dtype, like))


def _cumsum(x: Tensor, dim: int, *, dtype: Any = None, like: Tensor | None = None) -> Any:
    if not x.ndim or (dtype or (x if like is None else like).dtype) in INTEGERS:
        return None
    return ro.cumsum(x, dim, dtype=_float_name(x, dtype, like)).contiguous()


def _spread(name: str, x: Tensor, dim: Axes = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    correction = 1 if correction is None else correction
    if correction % 1:
        raise UncoveredError("the correction is no integer")
    return run(Spread(x, axes_of(x, dim), keepdim, int(correction), _float_name(x, None), name))


def _with_mean(name: str, x: Tensor, dim: Axes = None, **how: Any) -> Any:
    return _spread(name, x, dim, **how), _reduction(Mean, x, dim, how.get("keepdim", False))


@composed
def _other_norm(x: Tensor, order: float, dim: Axes, keepdim: bool) -> Tensor:
    sizes, dim = widened(x).abs(), list(dim or ())
    if math.isinf(order):
        return (sizes.amax if order > 0 else sizes.amin)(dim, keepdim)
    if order in (0, 1):
        return (sizes if order else sizes != 0).sum(dim, keepdim, dtype=sizes.dtype)
    return sizes.pow(order).sum(dim, keepdim).pow(1 / order)


def _norm(x: Tensor, order: Any = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    _float_name(x, None)
    name = _float_name(x, dtype)
    if order in (2, None):
        return run(Norm(x, axes_of(x, dim), keepdim, 0, name))
    return _other_norm(x, order, dim, keepdim).to(dtype or x.dtype) if x.numel() else None


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Any:
    x, axes = as_floats(x), axes_of(x, dim)
    narrow_name(x.dtype)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.permute([*kept, *axes]).unsqueeze(-1).flatten(len(kept))
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape) if keepdim or axis in kept]
    return run(Logsumexp(rows, len(kept), False)).view(shape).clone()


@composed
def _outer(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    a, alpha = (a, alpha) if alpha else (a * 0, 1)  # unlike addmm, it reads what an alpha of 0 multiplies
    return torch.addmm(x, a.unsqueeze(-1), b.unsqueeze(0), beta=beta, alpha=alpha)


def _bincount(ids: Tensor, weights: Tensor, minlength: int = 0) -> Any:
    count = len(ids.bincount(minlength=minlength))
    return ro.segment_sum(weights if weights.dtype is torch.float32 else weights.double(), ids, count)


FAMILIES: dict[str, Function] = {
    "sum": partial(_reduction, Sum),
    "mean": partial(_reduction, Mean),
    "cumsum": _cumsum,
    "var": partial(_spread, "var"),
    "std": partial(_spread, "std"),
    "var_mean": partial(_with_mean, "var"),
    "std_mean": partial(_with_mean, "std"),
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "logsumexp": _logsumexp,
    "addr": _outer,
    "bincount": _bincount,
}


def _index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: bool, out: Any) -> Any:
    if accumulate and x.dtype not in INTEGERS:
        raise UncoveredError("it is covered in real floats of 16 bits or more")
    return None if accumulate else ordering.overwrite(x, indices, values, out=out)


# A call of one of these that is not restated has no sum, and at most one product or quotient for each result.
_ELSE_PLAIN = ("unfold_backward", "max_pool", "nll_loss", "_embedding_bag_forward_only", "_embedding_bag")
_EXTREMES = ("amax", "amin", "max", "min")


def restated(name: str) -> StandIn | None:
    if name not in SUMS | PRODUCTS:
        return None
    short = name.removeprefix("aten::")
    is_plain = short.startswith(_ELSE_PLAIN) and not short.startswith("_embedding_bag_backward")

    def function(*args: Any, out: Tensor | None = None, **keywords: Any) -> Any:
        if call := restate(name, args, keywords):
            if call.is_widened and not is_plain:  # PyTorch's own sum in float64
                raise UncoveredError("not with these options")
            return call.compute(call.dtype, *[out] * (call.writes_in_place and out is not None))
        if short == INDEX_PUT_KERNEL and args[2].numel():
            return _index_put(*args, out=out)
        tensors = tensors_in(args, keywords)
        if all(each.numel() for each in tensors) and not (is_plain and tensors[0].dtype in FLOATS):
            raise UncoveredError("not with these types or options")
        return None

    unchecked = routed(name, function)

    def stand_in(proceed: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        call = None if name in PRODUCTS else restate(name, args, keywords)
        if call and (call.needs_stock or name in SPARSE_KERNELS):
            return answer(name, call, proceed, args, keywords)
        if name in SPARSE_KERNELS and not args[0].is_complex():  # it has no duplicates, or holds integers
            return proceed(*args, **keywords)
        if "reduce" in short and any(each in _EXTREMES for each in args if isinstance(each, str)):
            return ordering.with_plus_zeros(proceed, *args, **keywords)
        return unchecked(proceed, *args, **keywords)

    return stand_in
