"""embedding, and its dense and sparse gradients."""

from collections.abc import Callable, Collection
from typing import Self

from roundonce.autograd.batches import Batch, Batched
from roundonce.autograd.operation import (
    Count,
    Data,
    Flag,
    Framework,
    Gradients,
    Index,
    Operation,
    Padding,
    Text,
    Type,
)
from roundonce.autograd.rules.dense import converted, float_type_or
from roundonce.dtypes import INT64
from roundonce.frontends.blank import Blank, type_name
from roundonce.ops import embedding, gathers
from roundonce.ops.call import Array


class StackedIds(Operation, kernel=gathers.stacked_ids):
    examples: Index
    ids: Index
    extent: Count
    argument: Text
    dtype: Type

    def result(self) -> Blank:
        return Blank(tuple(self.ids.shape), self.dtype)

    def over(self, batch: Batch) -> Array:
        ids = batch.on.moveaxis(batch.each(self.ids), 0, -1)
        return batch.on.moveaxis(batch.on.apply(self.replace(ids=ids)), -1, 0)


def stacked_ids(batch: Batch, ids: Array, extent: int, name: str, padding_idx: int | None = None) -> Array:
    """Return ids for the examples' tables laid end to end. All padding ids name the first table's."""
    examples = batch.on.arange(batch.size)
    stacked = batch.on.apply(StackedIds(examples, batch.each(ids), extent, name, type_name(examples)))
    if padding_idx is None:
        return stacked
    padding = padding_idx % extent
    return stacked - (stacked - padding) * (stacked % extent == padding)


def _first_tables(padding_idx: int | None, extent: int) -> int | None:
    return None if padding_idx is None else embedding.padding_row(padding_idx, extent)


class Embedding(Operation, kernel=embedding.embedding):
    weight: Data
    ids: Index
    padding_idx: Padding
    zero_padding: Flag
    sparse: Flag

    def result(self) -> Blank:
        return Blank((*self.ids.shape, *self.weight.shape[1:]), type_name(self.weight))

    def gradients(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        """A sparse gradient is a pair, of rows and values."""
        backward = EmbeddingSparseGrad if self.sparse else EmbeddingGrad
        rows, dtype = self.weight.shape[0], type_name(self.weight)
        return {"weight": on.apply(backward(grads[0], self.ids, rows, self.padding_idx, dtype))}

    def linear(self) -> Self:
        return self.replace(zero_padding=True, sparse=False)

    def over(self, batch: Batch) -> Array:
        if not isinstance(self.weight, Batched):
            return batch.on.apply(self.replace(ids=batch.each(self.ids)))
        dense = self.replace(sparse=False)  # a sparse gradient could not pass back through a reshape
        if (
            self.padding_idx is not None and not self.zero_padding
        ):  # each table has its own padding to look up
            return batch.one_by_one(dense)
        rows = self.weight.shape[0]
        padding = _first_tables(self.padding_idx, rows)
        ids = stacked_ids(batch, self.ids, rows, "ids", padding)
        return batch.on.apply(
            dense.replace(weight=batch.end_to_end(self.weight), ids=ids, padding_idx=padding)
        )


class _TableGradient(Operation):
    grad: Data
    ids: Index
    num_embeddings: Count
    padding_idx: Padding
    dtype: Type

    def settled(self, integer: str, real: str) -> Self:
        return self.replace(dtype=self.dtype or float_type_or(integer, self.grad))


class EmbeddingGrad(_TableGradient, kernel=embedding.embedding_grad):
    def result(self) -> Blank:
        return Blank((self.num_embeddings, *self.grad.shape[-1:]), self.dtype)

    def gradients(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        rows = on.apply(Embedding(grads[0], self.ids, self.padding_idx, zero_padding=True, sparse=False))
        return {"grad": converted(on, rows, type_name(self.grad))}

    def over(self, batch: Batch) -> Array:
        padding = _first_tables(self.padding_idx, self.num_embeddings)
        ids = stacked_ids(batch, self.ids, self.num_embeddings, "ids", padding)
        rows = batch.size * self.num_embeddings
        return batch.on.apply(EmbeddingGrad(batch.each(self.grad), ids, rows, padding, self.dtype))


class EmbeddingSparseGrad(_TableGradient, kernel=embedding.embedding_sparse_grad):
    result_count = 2

    def results(self, count_rows: Callable[[Operation], int]) -> tuple[Blank, ...]:
        count = count_rows(self)
        return Blank((count,), INT64.name), Blank((count, *self.grad.shape[-1:]), self.dtype)

    def gradients(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        lookup = SparseEmbedding(
            grads[1], self.ids, self.num_embeddings, self.padding_idx, type_name(self.grad)
        )
        return {"grad": on.apply(lookup)}


class SparseEmbedding(Operation, kernel=gathers.sparse_embedding):
    values: Data
    ids: Index
    num_embeddings: Count
    padding_idx: Padding
    dtype: Type

    def result(self) -> Blank:
        return Blank((*self.ids.shape, *self.values.shape[1:]), self.dtype)

    def gradients(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        dtype = type_name(self.values)
        _, values = on.apply(
            EmbeddingSparseGrad(grads[0], self.ids, self.num_embeddings, self.padding_idx, dtype)
        )
        return {"values": values}
