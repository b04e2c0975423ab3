"""Kernels that sum a sparse tensor's entries: its duplicates, and its products with dense matrices."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import roundonce as ro
from roundonce._arrays.torch_private import sparse_parts
from roundonce._ops.scaled import single
from roundonce.torch._dispatcher import has_memory
from roundonce.torch._restated import scatters
from roundonce.torch._restated.call import FLOATS, Restated, Restater, coalesced_of, each_of
from roundonce.torch._restated.products import has_exact_factors
from roundonce.torch._restated.widened import widened

PRODUCT = "sparse product"
KEYS = ("SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA")  # which no dense call passes


def _has_duplicates(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_sparse and x.dtype in FLOATS and not x.is_coalesced()


def _places(x: Tensor) -> Tensor:
    """Number each entry's place among the sparse axes, in C order."""
    indices, values = sparse_parts(x)
    places = indices.new_zeros(len(values))
    for extent, index in zip(x.shape, indices, strict=False):
        places = places * extent + index
    return places


def _coalesced(x: Tensor, dtype: torch.dtype) -> Tensor:
    indices, values = sparse_parts(x)
    distinct, ranks = torch.unique(_places(x), return_inverse=True)
    kept = indices.new_empty(len(indices), len(distinct)).index_copy_(1, ranks, indices)
    return coalesced_of(kept, ro.segment_sum(values, ranks, len(distinct), dtype=dtype), x.shape)


def _coalesce(x: Tensor) -> Restated | None:
    return (
        Restated("coalesce", sparse_parts(x)[1], x.dtype, partial(_coalesced, x))
        if _has_duplicates(x)
        else None
    )


def _to_dense(x: Tensor, dtype: torch.dtype | None = None, _: bool | None = None) -> Restated | None:
    if dtype is not None or not (call := _coalesce(x)):
        return None
    return call._replace(operator="to_dense", compute=lambda wanted: _coalesced(x, wanted).to_dense())


def _add(sign: int, x: Any, other: Any, *, alpha: Any = 1, **_: Tensor) -> Restated | None:
    if not (_has_duplicates(other) and isinstance(x, Tensor) and has_memory(x) and x.shape == other.shape):
        return None
    if not (rank := other.sparse_dim()):
        return None
    terms = sparse_parts(other)[1]
    call = scatters.scatter(
        ro.index_add, x.flatten(0, rank - 1), 0, _places(other), terms, alpha=sign * alpha
    )
    if call is None or rank == 1:
        return call and call._replace(operator="sparse add")
    return Restated("sparse add", terms, x.dtype, lambda wanted: call.compute(wanted).view(x.shape))


def _sum(x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Restated | None:
    return widened("aten::sum.dim_IntList", x, *args) if x.is_sparse and dtype is None else None


def _any_product(
    add: Tensor | None, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1, **_: Tensor
) -> Restated | None:
    if (a.ndim, b.ndim) != (2, 2) or (add is not None and (add.ndim > 2 or not has_memory(add))):
        return None
    if not has_memory(a):
        return _product(add, a, b, beta, alpha)
    call = _product(None, b.t(), a.T, beta, alpha) if add is None else None
    return call and call._replace(compute=lambda wanted: call.compute(wanted).T.contiguous())


def _vector_product(add: Tensor | None, a: Tensor, vector: Tensor, **factors: Any) -> Restated | None:
    if not all(each is None or (has_memory(each) and each.ndim == 1) for each in (add, vector)):
        return None
    call = _any_product(add if add is None else add[:, None], a, vector[:, None], **factors)
    return call and call._replace(compute=lambda wanted: call.compute(wanted).flatten())


def _times(factor: float, x: Tensor) -> Tensor:
    """A float32 factor's product with a narrow float is exact in float64."""
    return x if factor == 1 else x.double() * single(factor)


def _product(add: Tensor | None, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Restated | None:
    dense = [b] if add is None else [b, add]
    if a.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc) or not all(
        map(has_memory, dense)
    ):
        return None
    if a.dense_dim() or a.shape[1] != len(b) or not b.numel():
        return None
    if a.dtype not in FLOATS or any(each.dtype != a.dtype for each in dense):
        return None
    fits = add is None or all(
        own in (1, full) for own, full in zip(add.shape[::-1], (b.shape[1], len(a)), strict=False)
    )
    if not (fits and has_exact_factors(a.dtype, alpha, beta)):
        return None
    (rows, columns), values = sparse_parts(a.to_sparse_coo())  # type: ignore[no-untyped-call]

    def compute(wanted: torch.dtype) -> Any:
        """Each row of the result is a weighted bag of the rows of `b`, and of one row of `add`."""
        own, bags, ids, weights, table = (
            torch.arange(len(a), device=b.device),
            rows,
            columns,
            _times(alpha, values),
            b,
        )
        if add is not None and beta != 0:
            bags, ids = torch.cat([rows, own]), torch.cat([columns, own + len(b)])
            weights = torch.cat([weights, _times(beta, values.new_ones(len(a)))])
            table = torch.cat([b, add.expand(len(a), b.shape[1])])
        bags, order = bags.sort()
        return ro.embedding_bag(
            ids[order], table, torch.searchsorted(bags, own), weights=weights[order], dtype=wanted
        )

    return Restated(PRODUCT, values, a.dtype, compute)


COALESCING = {**each_of("_coalesce", _coalesce), **each_of("_to_dense", _to_dense)}
MIXED: dict[str, Restater] = {  # these take dense operands too
    **each_of("add.Tensor add_.Tensor add.out", partial(_add, 1)),
    **each_of("sub.Tensor sub_.Tensor sub.out", partial(_add, -1)),
    **each_of("mm mm.out", partial(_any_product, None)),
    **each_of("addmm addmm_ addmm.out", _any_product),
    **each_of("mv", partial(_vector_product, None)),
    **each_of("addmv.out", _vector_product),
}
KERNELS = COALESCING | MIXED | each_of("sum.dim_IntList", _sum)
