"""Embeddings' gradients, and bags."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._arrays.torch import gradient_type
from roundonce._arrays.torch_private import current_node
from roundonce._modes.lowering import require
from roundonce._ops.bags import BagGrad, BagSparseGrad, BagWeightsGrad
from roundonce._ops.base.running import run
from roundonce.torch import _operators
from roundonce.torch._table.entries import Entry, Summing, overloads, sums
from roundonce.torch._table.operands import INDICES, Type, at_least_float32, coalesced_of, float_name
from roundonce.torch._table.routing import composed
from roundonce.torch._table.widened import widened

_MODES = ("sum", "mean", "max")  # as PyTorch numbers them


def _table_type(grad: Tensor) -> torch.dtype:
    """Return the type in which the table whose gradient is being computed will keep it."""
    float_name(grad.dtype)
    node = current_node()
    if node is None or not node.name().startswith("Embedding"):
        return grad.dtype
    table = getattr(node.next_functions[0][0], "variable", None)
    return grad.dtype if table is None else gradient_type(table)


def _padding(padding_idx: int, rows: int) -> int | None:
    return padding_idx if 0 <= padding_idx < rows else None


def table_gradient(
    grad: Tensor, ids: Tensor, rows: int, padding_idx: int | None, by_frequency: bool, dtype: torch.dtype
) -> Any:
    if not by_frequency:
        return ro.embedding_grad(grad, ids, rows, padding_idx=padding_idx, dtype=dtype)
    result = ro.segment_mean(grad.unsqueeze(0).flatten(0, -2), ids.reshape(-1), rows, dtype=dtype)
    if padding_idx is not None:
        result[padding_idx] = 0
    return result


def _dense_backward(
    grad: Tensor, ids: Tensor, rows: int, padding_idx: int, by_frequency: bool, *, to: Type = None
) -> Any:
    require(ids.dtype in INDICES, "the ids are neither int32 nor int64")
    return table_gradient(grad, ids, rows, _padding(padding_idx, rows), by_frequency, to or _table_type(grad))


def _sparse_backward(
    grad: Tensor, ids: Tensor, rows: int, padding_idx: int, by_frequency: bool, *, to: Type = None
) -> Any:
    require(ids.dtype in INDICES and not by_frequency, "not with these types or options")
    if grad.requires_grad and torch.is_grad_enabled():  # autograd has yet to see this call
        return None
    used, values = ro.embedding_sparse_grad(
        grad, ids, rows, padding_idx=_padding(padding_idx, rows), dtype=to or _table_type(grad)
    )
    return coalesced_of(used[None], values, (rows, grad.shape[-1]))


def _within_bags(count: int, offsets: Tensor, *entries: Tensor | None) -> list[Any]:
    """Take out the offset that ends the last bag, if there is one, and what lies past it."""
    end = int(offsets[-1]) if len(offsets) > count else None
    return [offsets[:count], *[None if each is None else each[:end] for each in entries]]


def _bag(
    name: str,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding_idx: int = -1,
    *,
    to: Type = None,
) -> tuple[Tensor, ...] | None:
    dtype = float_name(to or table.dtype)
    if mode not in (0, 1) or (table.ndim, ids.ndim) != (2, 1):
        return None  # a maximum, or an error
    # On one column, PyTorch checks the call and makes the tables that its own backward would read.
    options = by_frequency, mode, sparse, weights, has_end, padding_idx
    column, *tables = _operators.operator(f"aten::{name}")(table[:, :1], ids, offsets, *options)
    starts, used, factors = _within_bags(len(column), offsets, ids, weights)
    padding = _padding(padding_idx, len(table))
    bags = ro.embedding_bag(
        used, table, starts, mode=_MODES[mode], weights=factors, padding_idx=padding, dtype=dtype
    )
    return bags, *tables


def _bag_backward(*args: Any, to: Type = None) -> Any:
    grad, ids, offsets, _, sizes, maxima, rows, by_frequency, mode, sparse, weights, *padded = args
    dtype, padding_idx = to or _table_type(grad), padded[0] if padded else -1
    is_scaled = by_frequency and mode != 2
    require(
        ids.ndim == 1 and not (sparse and (is_scaled or mode == 2)), "not with these options and sparse=True"
    )
    if mode == 2:
        filled = sizes[: len(grad)].nonzero()[:, 0]
        return ro.scatter_add(grad.new_zeros(rows, grad.shape[1], dtype=dtype), maxima[filled], grad[filled])
    starts, used, factors = _within_bags(len(grad), offsets, ids, weights)
    how = (
        _padding(padding_idx, rows),
        factors,
        _MODES[mode],
        "float64" if is_scaled else float_name(dtype),
        rows,
    )
    if is_scaled:
        distinct, values = run(BagSparseGrad(grad, used, starts, *how))
        scaled = ro.cast(values / used.bincount()[distinct, None], dtype)
        return scaled.new_zeros(rows, grad.shape[1]).index_copy_(0, distinct.long(), scaled)
    if not sparse:
        return run(BagGrad(grad, used, starts, *how))
    distinct, values = run(BagSparseGrad(grad, used, starts, *how))
    return coalesced_of(distinct[None], values, (rows, grad.shape[1]))


def _any_bag_backward(*args: Any, to: Type = None) -> Any:
    """By frequency, PyTorch's divisors are not always the documented ones."""
    by_frequency, mode, sparse = args[7:10]
    if by_frequency and mode != 2 and not sparse:
        return widened("aten::_embedding_bag_backward", *args, to=to or _table_type(args[0]))
    return _bag_backward(*args, to=to)


def _bag_weights_backward(
    grad: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _: Tensor,
    mode: int,
    padding_idx: int = -1,
    *,
    to: Type = None,
) -> Tensor:
    require(mode == 0 and ids.ndim == 1, "only a sum has weights")
    starts, used = _within_bags(len(grad), offsets, ids)
    dots, padding = grad.new_zeros(len(ids), dtype=to or grad.dtype), _padding(padding_idx, len(table))
    dots[: len(used)] = run(BagWeightsGrad(grad, used, starts, padding, table, float_name(dots.dtype)))
    return dots


@composed
def _renorm(table: Tensor, ids: Tensor, limit: float, order: float) -> Tensor:
    float_name(table.dtype)
    require(table.ndim == 2 and ids.dtype in INDICES, "the table is no matrix, or the ids are no integers")
    require(((ids >= -len(table)) & (ids < len(table))).all(), "an id is out of range")
    used = ids.long().where(ids >= 0, ids + len(table)).unique()  # type: ignore[no-untyped-call]
    rows = at_least_float32(table.detach()[used])
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    shortened = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    table.data.index_copy_(0, used, shortened.to(table.dtype))
    return table


_OF_BAGS = Summing(_bag_backward, "embedding_bag backward")
TABLE = [
    *overloads("embedding_renorm_", Entry(lambda *args, out: _renorm(*args))),
    *sums("embedding_dense_backward", Summing(_dense_backward, "embedding backward")),
    *overloads("embedding_sparse_backward", Entry(summing=Summing(_sparse_backward, "embedding backward"))),
    *overloads(
        "_embedding_bag_backward",
        Entry(_OF_BAGS.kernel(), summing=_OF_BAGS._replace(lowering=_any_bag_backward)),
    ),
    *sums(
        "_embedding_bag_per_sample_weights_backward",
        Summing(_bag_weights_backward, "embedding_bag weights backward", 2),
    ),
]
for _name in ("_embedding_bag", "_embedding_bag_forward_only"):
    TABLE += sums(_name, Summing(partial(_bag, _name), "embedding_bag", 1))
