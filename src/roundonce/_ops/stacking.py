"""Batching a call whose ids name rows, by laying the examples' tables end to end."""

from roundonce._core.plans import Convert, Index
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.checks import check_size
from roundonce._ops.base.kinds import Count, Ids, Text, Type
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.planner import Planner


class StackedIds(Operation, counts_as="cast"):
    """`ids[i]` is for table `examples[i]`. Each is checked against its own; an unchecked bad one gives -1."""

    examples: Ids
    ids: Ids
    extent: Count
    argument: Text
    dtype: Type

    def check(self, dtype: str) -> None:
        if len(self.examples.shape) != 1 or self.examples.shape != self.ids.shape[:1]:
            raise ValueError(
                f"examples has shape {self.examples.shape}, but {self.argument} has shape {self.ids.shape}"
            )
        check_size((*self.examples.shape, self.extent), "the batch of tables")

    def result(self) -> ShapeDtype:
        return ShapeDtype(tuple(self.ids.shape), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        shape = self.ids.shape
        tables = self.examples.restride(shape, self.examples.strides + (0,) * (len(shape) - 1))
        keys = planner.locate(
            shape, Index("examples", tables, shape[0]), Index(self.argument, self.ids, self.extent)
        )
        planner.backend.convert(Convert(result, keys.rows))

    def vmap(self, batch: Batch) -> Array:
        ids = batch.on.moveaxis(batch.each(self.ids), 0, -1)
        return batch.on.moveaxis(batch.on.apply(self.replace(ids=ids)), -1, 0)


def stacked_ids(batch: Batch, ids: Array, extent: int, name: str, padding: int | None = None) -> Array:
    """Return ids for the examples' tables laid end to end. All padding ids name the first table's."""
    examples = batch.on.arange(batch.size)
    stacked = batch.on.apply(StackedIds(examples, batch.each(ids), extent, name, type_name(examples)))
    if padding is None:
        return stacked
    return stacked - (stacked - padding) * (stacked % extent == padding)
