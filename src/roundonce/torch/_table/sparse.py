"""Kernels that sum a sparse tensor's entries: its duplicates, and its products with dense matrices."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._arrays.torch_private import sparse_parts
from roundonce._modes.lowering import Lowering, require
from roundonce._ops.scaled import single
from roundonce.torch._dispatcher import Proceed, has_memory
from roundonce.torch._table import scatters
from roundonce.torch._table.entries import Entry, Summing, Table, overloads
from roundonce.torch._table.operands import FLOATS, Type, coalesced_of, float_name
from roundonce.torch._table.products import check_factors
from roundonce.torch._table.widened import widened

KEYS = ("SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA")  # which no dense call passes


def _has_duplicates(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_sparse and x.dtype in FLOATS and not x.is_coalesced()


def _places(x: Tensor) -> Tensor:
    """Number each entry's place among the sparse axes, in C order."""
    indices, values = sparse_parts(x)
    places = indices.new_zeros(len(values))
    for extent, index in zip(x.shape, indices, strict=False):
        places = places * extent + index
    return places


def _coalesce(x: Tensor, *, to: Type = None) -> Tensor | None:
    require(not x.is_complex(), "it is covered in real numbers")
    if not _has_duplicates(x) or x.is_meta:
        return None
    indices, values = sparse_parts(x)
    distinct, ranks = torch.unique(_places(x), return_inverse=True)
    kept = indices.new_empty(len(indices), len(distinct)).index_copy_(1, ranks, indices)
    return coalesced_of(kept, ro.segment_sum(values, ranks, len(distinct), dtype=to or x.dtype), x.shape)


def _to_dense(x: Tensor, dtype: Type = None, _: bool | None = None, *, to: Type = None) -> Tensor | None:
    coalesced = None if dtype else _coalesce(x, to=to)
    return None if coalesced is None else coalesced.to_dense()


def _add(sign: int, x: Any, other: Any, *, alpha: Any = 1, to: Type = None, out: Tensor | None = None) -> Any:
    if not (_has_duplicates(other) and isinstance(x, Tensor) and has_memory(x) and x.shape == other.shape):
        return None
    if not (rank := other.sparse_dim()):
        return None
    operands = x.flatten(0, rank - 1), 0, _places(other), sparse_parts(other)[1]
    found = scatters.scatter(
        ro.index_add, *operands, alpha=sign * alpha, to=to, out=out if rank == 1 else None
    )
    return found if rank == 1 else found.view(x.shape)


def _sum(x: Tensor, *args: Any, dtype: Type = None, to: Type = None) -> Any:
    return widened("aten::sum.dim_IntList", x, *args, to=to) if x.is_sparse and dtype is None else None


def _any_product(
    add: Tensor | None, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1, to: Type = None
) -> Any:
    require((a.ndim, b.ndim) == (2, 2), "the factors are not matrices")
    if not has_memory(a):
        return _product(add, a, b, beta, alpha, to)
    require(add is None, "the sparse factor is the second")
    return _product(None, b.t(), a.T, beta, alpha, to).T.contiguous()


def _vector_product(
    add: Tensor | None, a: Tensor, vector: Tensor, *, beta: Any = 1, alpha: Any = 1, to: Type = None
) -> Any:
    require(
        all(each is None or (has_memory(each) and each.ndim == 1) for each in (add, vector)), "no vectors"
    )
    column = add if add is None else add[:, None]
    return _any_product(column, a, vector[:, None], beta=beta, alpha=alpha, to=to).flatten()


def _times(factor: float, x: Tensor) -> Tensor:
    """A float32 factor's product with a narrow float is exact in float64."""
    return x if factor == 1 else x.double() * single(factor)


def _product(add: Tensor | None, a: Tensor, b: Tensor, beta: Any, alpha: Any, to: Type) -> Any:
    """Each row of the result is a weighted bag of the rows of `b`, and of one row of `add`."""
    is_plain = a.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc) and not a.dense_dim()
    require(is_plain and has_memory(b) and (add is None or has_memory(add)), "not in these layouts")
    require(a.shape[1] == len(b) and b.numel(), "the factors do not fit")
    float_name(a.dtype, b, add)
    check_factors(a.dtype, alpha, beta)
    shape = len(a), b.shape[1]
    fits = add is None or all(
        own in (1, full) for own, full in zip(add.shape[::-1], shape[::-1], strict=False)
    )
    require(fits and (add is None or add.ndim <= 2), "the addend does not fit")
    (bags, ids), values = sparse_parts(a.to_sparse_coo())  # type: ignore[no-untyped-call]
    own, weights, table = torch.arange(len(a), device=b.device), _times(alpha, values), b
    if add is not None and beta != 0:
        bags, ids = torch.cat([bags, own]), torch.cat([ids, own + len(b)])
        weights = torch.cat([weights, _times(beta, values.new_ones(len(a)))])
        table = torch.cat([b, add.expand(shape)])
    bags, order = bags.sort()
    starts = torch.searchsorted(bags, own)
    return ro.embedding_bag(ids[order], table, starts, weights=weights[order], dtype=to or a.dtype)


def _coalescing(name: str, lowering: Lowering) -> Table:
    def kernel(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        ours = lowering(*args, **keywords)
        return proceed(*args, **keywords) if ours is None else ours

    return overloads(name, Entry(kernel, sparse=Summing(lowering, name.lstrip("_"))))


_PRODUCTS: dict[str, Lowering] = {
    "mm mm.out": partial(_any_product, None),
    "addmm addmm_ addmm.out": _any_product,
    "mv": partial(_vector_product, None),
    "addmv.out": _vector_product,
}
TABLE = [
    *_coalescing("_coalesce", _coalesce),
    *_coalescing("_to_dense", _to_dense),
    *overloads("add.Tensor add_.Tensor add.out", Entry(sparse=Summing(partial(_add, 1), "sparse add"))),
    *overloads("sub.Tensor sub_.Tensor sub.out", Entry(sparse=Summing(partial(_add, -1), "sparse add"))),
    *overloads("sum.dim_IntList", Entry(sparse=Summing(_sum, "sum", against="float64"))),
]
for _names, _lowering in _PRODUCTS.items():
    TABLE += overloads(_names, Entry(sparse=Summing(_lowering, "sparse product", is_product=True)))
