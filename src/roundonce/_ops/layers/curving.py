"""Attention's derivatives beyond its gradient, as products and a formula of all the scores at once."""

import functools
from collections.abc import Mapping

from roundonce._core.arguments import Shape
from roundonce._core.dtypes import FLOAT32
from roundonce._core.formulas import Value
from roundonce._core.shape_dtype import Array, ShapeDtype, shape_dtype, type_name
from roundonce._ops.base.operation import Framework
from roundonce._ops.layers.attending import probabilities_and_marks, slopes_and_statistics
from roundonce._ops.layers.rowwise import ROW_FORMULAS, RowFormula, rowwise
from roundonce._ops.products import Contraction

_ORDER = "kept", "boost", "dots", "scale", "allowed", "mask", "last"


def _weights(**given: Value) -> Value:
    return probabilities_and_marks(*map(given.get, _ORDER))[0]  # type: ignore[arg-type]


def _gradients(grad: Value, **given: Value) -> dict[str, Value]:
    found = slopes_and_statistics(*map(given.get, _ORDER), grad)  # type: ignore[arg-type, call-arg]
    return {"dots": found[0], "mask": found[3]}


ROW_FORMULAS["attention"] = RowFormula(_weights, _gradients, "attention")


class Curving:
    """The arrays have one rank, and broadcast along the batch axes. A mask of bools is named "allowed"."""

    def __init__(
        self, on: Framework, batch: Shape, arrays: Mapping[str, Array], **numbers: float | None
    ) -> None:
        self._on, self._arrays = on, arrays
        query, key = arrays["query"], arrays["key"]
        self._scores = ShapeDtype((*batch, query.shape[-2], key.shape[-2]), FLOAT32.name)
        masks = {name: arrays.get(name) for name in ("kept", "allowed", "mask")}
        operands = {"dots": self._dots((query, key)), **masks}
        self._weights = rowwise("attention", [len(batch) + 1], operands, None, **numbers)

    def _sum(self, spelling: str, like: ShapeDtype, *pairs: tuple[Array | None, Array | None]) -> Array:
        """Add up the products that have both factors. `spelling` labels the matrices' axes, as in einsum."""
        batch, total = range(len(like.shape) - 2), None
        labels = [(*batch, *[-ord(each) for each in word]) for word in spelling.split()]
        present = [(a, b) for a, b in pairs if a is not None and b is not None]
        for count, (a, b) in enumerate(present, 1):
            dtype = like.dtype if count == len(present) else FLOAT32.name
            how = labels[0], labels[1], labels[2], like.shape, "matmul"
            total = self._on.apply(Contraction(a, b, total, dtype, *how))
        return self._on.zeros(like) if total is None else total

    def _dots(self, *pairs: tuple[Array | None, Array | None]) -> Array:
        return self._sum("ik jk ij", self._scores, *pairs)

    def _moves(self, changes: Mapping[str, Array]) -> dict[str, Array]:
        """Return the changes of the formula's operands."""
        moves = {"mask": changes["mask"]} if "mask" in changes else {}
        if "query" in changes or "key" in changes:
            query, key = self._arrays["query"], self._arrays["key"]
            moves["dots"] = self._dots((changes.get("query"), key), (query, changes.get("key")))
        return moves

    def _weighed(self, spelling: str, like: ShapeDtype, moves: Mapping[str, Array], *pair: Array) -> Array:
        """Return the change of the weights times an array, given that array and its change."""
        (array, change), on = pair, self._on
        moved = self._weights.change(on, moves) if moves else None
        weights = None if change is None else on.apply(self._weights)
        return self._sum(spelling, like, (moved, array), (weights, change))

    def change(self, like: ShapeDtype, changes: Mapping[str, Array]) -> Array:
        value = self._arrays["value"]
        return self._weighed("ij jk ik", like, self._moves(changes), value, changes.get("value"))

    def curvature(self, wanted: list[str], grad: Array, changes: Mapping[str, Array]) -> dict[str, Array]:
        on, arrays, moves = self._on, self._arrays, self._moves(changes)
        pulls, pushes = self._dots((grad, arrays["value"])), dict(moves)
        if "grad" in changes or "value" in changes:
            pushes["grad"] = self._dots((changes.get("grad"), arrays["value"]), (grad, changes.get("value")))
        slopes = functools.cache(lambda: on.apply(self._weights.pulled("dots", pulls)))
        moved = functools.cache(lambda: self._weights.pulled("dots", pulls).change(on, pushes))

        def of(name: str) -> Array:
            like = shape_dtype(arrays[name])
            if name == "mask":
                return self._weights.pulled(name, pulls, type_name(like)).change(on, pushes)
            if name == "value":
                return self._weighed("ij ik jk", like, moves, grad, changes.get("grad"))
            other, spelling = ("key", "ij jk ik") if name == "query" else ("query", "ij ik jk")
            pair = (slopes(), changes[other]) if other in changes else (None, None)
            return self._sum(spelling, like, (moved(), arrays[other]), pair)

        return {name: of(name) for name in wanted}
