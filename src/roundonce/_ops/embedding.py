"""embedding, and its dense and sparse gradients."""

from collections.abc import Collection
from typing import Any

from roundonce._core.arguments import as_count, as_int
from roundonce._core.dtypes import BY_NAME, INT64
from roundonce._core.plans import NO_ROW, Convert, Gather, Index, Keys, Scatter
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch, Batched
from roundonce._ops.base.checks import Widest, check_summable, float_type_or
from roundonce._ops.base.kinds import Count, Data, Flag, Ids, Padding, Type
from roundonce._ops.base.operands import frontend_for
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.stacking import stacked_ids


def as_padding(padding_idx: Any) -> int | None:
    return None if padding_idx is None else as_int(padding_idx, "padding_idx")


def check_padding(padding_idx: int | None, rows: int) -> None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise IndexError(f"padding_idx: index {padding_idx} is outside the valid range [{-rows}, {rows})")


def check_table(weight: Array) -> None:
    if len(weight.shape) != 2:
        raise ValueError(f"weight must have 2 dimensions, but has shape {weight.shape}")


def check_sparse(sparse: bool, weight: Array, advice: str) -> None:
    if sparse and not (frontend := frontend_for(weight, "weight")).HAS_SPARSE_GRADIENTS:
        raise TypeError(f"sparse=True is for PyTorch; with {frontend.NAME}, {advice}")


def row_keys(planner: Planner, ids: View, rows: int, skipped: int | None) -> Keys:
    return planner.locate(
        ids.shape, Index("ids", ids, rows), skip=NO_ROW if skipped is None else skipped % rows
    )


def _first_padding(batch: Batch, padding_idx: int | None, rows: int) -> int | None:
    return None if padding_idx is None or batch.size == 0 else padding_idx % rows


class _Lookup(Operation):
    weight: Data
    ids: Ids
    padding_idx: Padding

    def zeroed_row(self) -> int | None:
        return self.padding_idx

    def backward(self) -> type["_TableGradient"]:
        return EmbeddingGrad

    def check(self, dtype: str) -> None:
        check_table(self.weight)
        check_padding(self.padding_idx, self.weight.shape[0])

    def result(self) -> ShapeDtype:
        return ShapeDtype((*self.ids.shape, *self.weight.shape[1:]), type_name(self.weight))

    def plan(self, planner: Planner, result: View) -> None:
        keys = row_keys(planner, self.ids, self.weight.shape[0], self.zeroed_row())
        planner.backend.gather(Gather(result, planner.apart_from_out(self.weight), keys))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        rows, dtype = self.weight.shape[0], type_name(self.weight)
        return {"weight": on.apply(self.backward()(grads[0], self.ids, rows, self.padding_idx, dtype))}

    def vmap(self, batch: Batch) -> Array:
        if not isinstance(self.weight, Batched):
            return batch.on.apply(self.replace(ids=batch.each(self.ids)))
        rows = self.weight.shape[0]
        padding = _first_padding(batch, self.padding_idx, rows)
        ids = stacked_ids(batch, self.ids, rows, "ids", padding)
        return batch.on.apply(
            self.replace(weight=batch.end_to_end(self.weight), ids=ids, padding_idx=padding)
        )


class Embedding(_Lookup, primitives=["gather"]):
    zero_padding: Flag
    sparse: Flag  # if so, the gradient is a pair, of rows and values

    def zeroed_row(self) -> int | None:
        return self.padding_idx if self.zero_padding else None

    def backward(self) -> type["_TableGradient"]:
        return EmbeddingSparseGrad if self.sparse else EmbeddingGrad

    def linear(self) -> Operation:
        return self.replace(zero_padding=True, sparse=False)

    def vmap(self, batch: Batch) -> Array:
        if not isinstance(self.weight, Batched):
            return super().vmap(batch)
        dense = self.replace(sparse=False)  # a sparse gradient could not pass back through a reshape
        shows_own_padding = self.padding_idx is not None and not self.zero_padding
        return batch.one_by_one(dense) if shows_own_padding else _Lookup.vmap(dense, batch)


def embedding(
    ids: Any,
    weight: Array,
    *,
    padding_idx: int | None = None,
    zero_padding: bool = False,
    sparse: bool = False,
    out: Array | None = None,
) -> Embedding:
    """Look up the rows of `weight` that `ids` names. With `zero_padding`, `padding_idx` gives zeros.

    >>> ro.embedding([2, 0], np.array([[1.0], [2.0], [3.0]]), padding_idx=0, zero_padding=True).tolist()
    [[3.0], [0.0]]
    """
    check_sparse(sparse, weight, "call embedding_sparse_grad")
    return Embedding(weight, ids, as_padding(padding_idx), bool(zero_padding), bool(sparse))


class EmbeddingAs(_Lookup, counts_as="embedding"):
    """Look up and convert at once, with zeros for padding: the gradient of `embedding_grad`."""

    dtype: Type

    def result(self) -> ShapeDtype:
        return ShapeDtype(super().result().shape, self.dtype)


class _TableGradient(Operation):
    grad: Data
    ids: Ids
    num_embeddings: Count
    padding_idx: Padding
    dtype: Type

    def resolve_dtype(self, widest: Widest) -> str:
        return float_type_or(widest.integer, self.grad)

    def check(self, dtype: str) -> None:
        if not self.grad.shape or self.grad.shape[:-1] != self.ids.shape:
            raise ValueError(
                f"grad has shape {self.grad.shape}, but needs that of ids, {self.ids.shape}, and a width"
            )
        check_summable(self.grad, "grad", dtype)
        check_padding(self.padding_idx, self.num_embeddings)


class EmbeddingGrad(_TableGradient, primitives=["scatter"]):
    def result(self) -> ShapeDtype:
        return ShapeDtype((self.num_embeddings, *self.grad.shape[-1:]), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        keys = row_keys(planner, self.ids, self.num_embeddings, self.padding_idx)
        planner.backend.scatter(Scatter(result, None, planner.apart_from_out(self.grad), keys, "sum"))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"grad": on.apply(EmbeddingAs(grads[0], self.ids, self.padding_idx, type_name(self.grad)))}

    def vmap(self, batch: Batch) -> Array:
        padding = _first_padding(batch, self.padding_idx, self.num_embeddings)
        ids = stacked_ids(batch, self.ids, self.num_embeddings, "ids", padding)
        rows = batch.size * self.num_embeddings
        return batch.on.apply(EmbeddingGrad(batch.each(self.grad), ids, rows, padding, self.dtype))


def embedding_grad(
    grad: Array,
    ids: Any,
    num_embeddings: int,
    *,
    padding_idx: int | None = None,
    dtype: Any = None,
    out: Array | None = None,
) -> EmbeddingGrad:
    """Return the table's gradient: for each row, the exact sum of the gradients of its lookups.

    >>> ro.embedding_grad(np.ones((5000, 1), np.float16), [1] * 5000, 2).tolist()
    [[0.0], [5000.0]]
    """
    return EmbeddingGrad(
        grad, ids, as_count(num_embeddings, "num_embeddings"), as_padding(padding_idx), dtype
    )


class EmbeddingSparseGrad(_TableGradient, primitives=["scatter"]):
    result_count = 2
    sized_by = "ids"

    def results(self, rows: int = 0) -> tuple[ShapeDtype, ...]:
        return ShapeDtype((rows,), INT64.name), ShapeDtype((rows, *self.grad.shape[-1:]), self.dtype)

    def compute(self, planner: Planner, dtype: str) -> tuple[View, ...]:
        distinct, ranks = planner.backend.unique(
            row_keys(planner, self.ids, self.num_embeddings, self.padding_idx)
        )
        rows, values = (
            planner.empty(each.shape, BY_NAME[each.dtype]) for each in self.results(distinct.size)
        )
        planner.backend.convert(Convert(rows, distinct))
        planner.backend.scatter(Scatter(values, None, self.grad, ranks, "sum"))
        return rows, values

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        lookup = SparseEmbedding(
            grads[1], self.ids, self.num_embeddings, self.padding_idx, type_name(self.grad)
        )
        return {"grad": on.apply(lookup)}


def embedding_sparse_grad(
    grad: Array, ids: Any, num_embeddings: int, *, padding_idx: int | None = None, dtype: Any = None
) -> EmbeddingSparseGrad:
    """Return the rows that were looked up, sorted and unique, and their gradients.

    >>> rows, values = ro.embedding_sparse_grad(np.ones((3, 1)), [7, 2, 7], 10**15)
    >>> rows.tolist(), values.tolist()
    ([2, 7], [[1.0], [2.0]])
    """
    rows = as_count(num_embeddings, "num_embeddings")
    return EmbeddingSparseGrad(grad, ids, rows, as_padding(padding_idx), dtype)


class SparseEmbedding(Operation, counts_as="embedding"):
    """Look `ids` up in a table of one row for each distinct id: the gradient of `embedding_sparse_grad`."""

    values: Data
    ids: Ids
    num_embeddings: Count
    padding_idx: Padding
    dtype: Type

    def check(self, dtype: str) -> None:
        check_padding(self.padding_idx, self.num_embeddings)

    def result(self) -> ShapeDtype:
        return ShapeDtype((*self.ids.shape, *self.values.shape[1:]), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        distinct, ranks = planner.backend.unique(
            row_keys(planner, self.ids, self.num_embeddings, self.padding_idx)
        )
        if self.values.shape[:-1] != distinct.shape:
            raise ValueError(f"values has shape {self.values.shape}, but ids names {distinct.size} rows")
        planner.backend.gather(Gather(result, self.values, ranks))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        dtype = type_name(self.values)
        _, values = on.apply(
            EmbeddingSparseGrad(grads[0], self.ids, self.num_embeddings, self.padding_idx, dtype)
        )
        return {"values": values}
