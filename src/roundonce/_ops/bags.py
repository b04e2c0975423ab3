"""embedding_bag, and its gradients.

With weights, the sum and its two gradients are the three derivatives of one sum of products of a bag's
gradient, a row of the table and a weight. So each one's gradients are the other two.
"""

from collections.abc import Callable, Collection
from typing import Any

from roundonce._core.arguments import Shape, as_choice
from roundonce._core.dtypes import BY_NAME, INT64
from roundonce._core.formulas import Value
from roundonce._core.plans import Bags, Convert, Gather, Keys, Scatter
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View, dense_strides
from roundonce._dispatch.settings import current_settings
from roundonce._ops.base.checks import check_float_result
from roundonce._ops.base.evaluating import evaluate, working_type
from roundonce._ops.base.kinds import Count, Flag, Floats, Ids, Offsets, Padding, Text, Type, Weights
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.embedding import as_padding, check_padding, check_sparse, check_table, row_keys
from roundonce._ops.products import Vecdot

_GATHERED = 2**18  # elements at a time, for the gradient of the weights


def _share(grad: Value, size: Value) -> Value:
    return grad / size


class _Bagged(Operation):
    """Its subclasses have `ids`, `offsets` and `padding_idx`, after their data."""

    def bagging(self) -> tuple[Array, Array | None, int | None]:
        return vars(self)["ids"], vars(self)["offsets"], vars(self)["padding_idx"]

    def bag_count(self) -> Shape:
        ids, offsets, _ = self.bagging()
        return tuple((ids if offsets is None else offsets).shape[:1])

    def check_bags(self, rows: int, dtype: str, weights: Array | None = None, mode: str = "sum") -> None:
        ids, offsets, padding_idx = self.bagging()
        if offsets is None and len(ids.shape) != 2:
            raise ValueError(f"without offsets, ids must have a row for each bag, but has shape {ids.shape}")
        if offsets is not None and (len(ids.shape), len(offsets.shape)) != (1, 1):
            raise ValueError(
                f"ids and offsets must have 1 dimension each, but have shapes {ids.shape} and {offsets.shape}"
            )
        if weights is not None and mode != "sum":
            raise ValueError(f'weights needs mode="sum", not {mode!r}')
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(f"weights has shape {weights.shape}, but ids has shape {ids.shape}")
        check_padding(padding_idx, rows)
        check_float_result("a bag", dtype)

    def check_gradient(self, grad: Array, width: Shape) -> None:
        if len(grad.shape) != 2 or grad.shape != (*self.bag_count(), *width):
            raise ValueError(f"grad has shape {grad.shape}, but needs a row for each bag")

    def keys(self, planner: Planner, row_count: int) -> tuple[Keys, Keys]:
        """Return each id's row and its bag. Both are NO_ROW, or neither."""
        ids, offsets, padding_idx = self.bagging()
        rows = row_keys(planner, ids, row_count, padding_idx)
        if offsets is not None and offsets.size == 0:
            nowhere = row_keys(planner, planner.constant(0, ids.shape), 1, 0)
            return nowhere, nowhere
        return rows, planner.backend.bags(Bags(rows, offsets, current_settings().check_indices))

    def gradients(
        self,
        on: Framework,
        wanted: Collection[str],
        grad: Array,
        weight: Array,
        weights: Array,
        mode: str = "sum",
    ) -> Gradients:
        bagging = self.bagging()
        rules: dict[str, Callable[[], Operation]] = {
            "grad": lambda: EmbeddingBag(weight, *bagging, weights, mode, type_name(grad), False),
            "weight": lambda: BagGrad(grad, *bagging, weights, mode, type_name(weight), weight.shape[0]),
            "weights": lambda: BagWeightsGrad(grad, *bagging, weight, type_name(weights)),
        }
        return {name: on.apply(rules[name]()) for name in wanted}


class EmbeddingBag(_Bagged, primitives=["scatter", "evaluate"]):
    weight: Floats
    ids: Ids
    offsets: Offsets
    padding_idx: Padding
    weights: Weights
    mode: Text
    dtype: Type
    sparse: Flag  # if so, the table's gradient is a pair, of rows and values

    factors = ("weight", "weights")

    def check(self, dtype: str) -> None:
        check_table(self.weight)
        self.check_bags(self.weight.shape[0], dtype, self.weights, self.mode)

    def result(self) -> ShapeDtype:
        return ShapeDtype((*self.bag_count(), *self.weight.shape[1:]), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        rows, bags = self.keys(planner, self.weight.shape[0])
        table, weights = (
            planner.apart_from_out(self.weight),
            self.weights and planner.apart_from_out(self.weights),
        )
        planner.backend.scatter(
            Scatter(result, None, table, bags, "mean" if self.mode == "mean" else "sum", weights, rows)
        )

    def linear(self) -> Operation:
        return self.replace(sparse=False)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        dense = [name for name in wanted if name != "weight" or not self.sparse]
        gradients = dict(self.gradients(on, dense, grads[0], self.weight, self.weights, self.mode))
        if len(dense) < len(wanted):
            how = self.weights, self.mode, type_name(self.weight), self.weight.shape[0]
            gradients["weight"] = on.apply(
                BagSparseGrad(grads[0], self.ids, self.offsets, self.padding_idx, *how)
            )
        return gradients


def embedding_bag(
    ids: Any,
    weight: Array,
    offsets: Any = None,
    *,
    mode: str = "sum",
    weights: Any = None,
    padding_idx: int | None = None,
    sparse: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> EmbeddingBag:
    """Return the exact sum or mean of each bag's rows, rounded once. A bag of none gives zeros.

    A bag is a row of `ids`, or begins at each of the `offsets`. Ids equal to `padding_idx` are left out.

    >>> ro.embedding_bag([0, 1, 1], np.array([[1.0], [2.0]]), [0, 2, 2], mode="mean").tolist()
    [[1.5], [0.0], [2.0]]
    """
    check_sparse(sparse, weight, "leave it out")
    mode = as_choice(mode, "mode", ("sum", "mean"))
    return EmbeddingBag(weight, ids, offsets, as_padding(padding_idx), weights, mode, dtype, bool(sparse))


class _TableGradient(_Bagged):
    grad: Floats
    ids: Ids
    offsets: Offsets
    padding_idx: Padding
    weights: Weights
    mode: Text
    dtype: Type
    num_embeddings: Count

    factors = ("grad", "weights")

    def check(self, dtype: str) -> None:
        self.check_bags(self.num_embeddings, dtype, self.weights, self.mode)
        self.check_gradient(self.grad, self.grad.shape[1:])

    def scatter(self, planner: Planner, result: View, rows: Keys, bags: Keys) -> None:
        shares = self.grad
        if self.mode == "mean":
            working = working_type(self.grad.dtype, result.dtype)
            sizes, shares = planner.empty(self.bag_count(), INT64), planner.empty(self.grad.shape, working)
            planner.backend.scatter(Scatter(sizes, None, planner.constant(1, self.ids.shape), bags, "sum"))
            evaluate(planner, _share, [shares], shares.shape, self.grad, sizes.insert(1), working=working)
        planner.backend.scatter(Scatter(result, None, shares, rows, "sum", self.weights, bags))


class BagGrad(_TableGradient, counts_as="embedding_bag"):
    def result(self) -> ShapeDtype:
        return ShapeDtype((self.num_embeddings, *self.grad.shape[1:]), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        self.scatter(planner, result, *self.keys(planner, self.num_embeddings))

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return self.gradients(on, wanted, self.grad, grads[0], self.weights, self.mode)


class BagSparseGrad(_TableGradient, counts_as="embedding_bag"):
    result_count = 2
    sized_by = "ids"

    def results(self, rows: int = 0) -> tuple[ShapeDtype, ...]:
        return ShapeDtype((rows,), INT64.name), ShapeDtype((rows, *self.grad.shape[1:]), self.dtype)

    def compute(self, planner: Planner, dtype: str) -> tuple[View, ...]:
        keys, bags = self.keys(planner, self.num_embeddings)
        distinct, ranks = planner.backend.unique(keys)
        rows, values = (
            planner.empty(each.shape, BY_NAME[each.dtype]) for each in self.results(distinct.size)
        )
        planner.backend.convert(Convert(rows, distinct))
        self.scatter(planner, values, ranks, bags)
        return rows, values


class BagWeightsGrad(_Bagged, counts_as="embedding_bag"):
    """The dot product of each id's row with its bag's gradient."""

    grad: Floats
    ids: Ids
    offsets: Offsets
    padding_idx: Padding
    weight: Floats
    dtype: Type

    factors = ("grad", "weight")

    def check(self, dtype: str) -> None:
        check_table(self.weight)
        self.check_bags(self.weight.shape[0], dtype)
        self.check_gradient(self.grad, self.weight.shape[1:])

    def result(self) -> ShapeDtype:
        return ShapeDtype(tuple(self.ids.shape), self.dtype)

    def plan(self, planner: Planner, result: View) -> None:
        keys, tables = self.keys(planner, self.weight.shape[0]), (self.weight, self.grad)
        count, width = result.size, self.weight.shape[1]
        step = max(min(_GATHERED // max(width, 1), count), 1)
        buffers, dots = (
            [planner.empty((step, width), table.dtype) for table in tables],
            planner.empty((count,), result.dtype),
        )
        for first in range(0, count, step):
            pair = [buffer.part(0, 0, min(step, count - first)) for buffer in buffers]
            for gathered, table, own in zip(pair, tables, keys, strict=True):
                some = own.rows.restride((count,), (own.rows.dtype.size,)).part(0, first, gathered.shape[0])
                planner.backend.gather(Gather(gathered, table, own._replace(rows=some)))
            Vecdot(pair[0], pair[1], None, self.dtype, -1, False).plan(
                planner, dots.part(0, first, pair[0].shape[0])
            )
        planner.backend.convert(
            Convert(result, dots.restride(result.shape, dense_strides(result.shape, dots.dtype.size)))
        )

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return self.gradients(on, wanted, self.grad, self.weight, grads[0])
