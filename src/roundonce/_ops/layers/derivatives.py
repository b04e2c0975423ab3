"""A layer's derivatives beyond its gradient. They are seldom wanted, so they spare code rather than time."""

from collections.abc import Collection, Iterable, Mapping

from roundonce._core.shape_dtype import Array, shape_dtype, type_name
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.layers.rowwise import Rowwise
from roundonce._ops.pointwise import pointwise


class Layer(Operation):
    """A mixin, which comes after the bases that have fields."""

    def rows(self, on: Framework) -> Rowwise:
        """Return the same call as a formula of rows. Its arrays may be reshaped, and keep their names."""
        raise NotImplementedError

    def jvp(self, on: Framework, tangents: Mapping[str, Array]) -> Array:
        rows = self.rows(on)
        return rows.change(on, _fitted(rows, tangents)).reshape(self.result().shape)

    def curvature(
        self, on: Framework, wanted: Iterable[str], grad: Array, changes: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Return how some gradients change with the arrays, and with `grad` if that is among the changes."""
        rows, found = self.rows(on), {}
        for name in wanted:
            like = shape_dtype(vars(self)[name])
            if name in rows.roles:
                gradient = rows.pulled(name, grad.reshape(rows.result().shape))
                found[name] = gradient.change(on, _fitted(gradient, changes)).reshape(like.shape)
            else:
                found[name] = on.zeros(like)
        return found


def _fitted(rows: Rowwise, changes: Mapping[str, Array]) -> dict[str, Array]:
    return {
        name: each.reshape(tuple(rows.operand(name).shape))
        for name, each in changes.items()
        if name in rows.roles
    }


def cast(on: Framework, array: Array, dtype: str) -> Array:
    """Unlike `Cast`, it needs no more of a back end than the layers do."""
    return array if type_name(array) == dtype else on.apply(pointwise("mul", [array], dtype, [1]))


class LayerGrad(Operation):
    """The mixin of a layer's gradient, whose results belong to its first fields. It has a field `grad`."""

    def forward(self) -> Layer:
        raise NotImplementedError

    def _owners(self) -> list[str]:
        return list(self.kinds)[: self.result_count]

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        layer, grad = self.forward(), vars(self)["grad"]
        changes = {name: each for name, each in zip(self._owners(), grads, strict=True) if each is not None}
        found = layer.curvature(on, [name for name in wanted if name != "grad"], grad, changes)
        if "grad" in wanted:
            found["grad"] = cast(on, layer.jvp(on, changes), type_name(grad)).reshape(tuple(grad.shape))
        return found

    def jvp(self, on: Framework, tangents: Mapping[str, Array]) -> Array:
        present = [name for name, each in zip(self._owners(), self.results(), strict=True) if each]
        found = self.forward().curvature(on, present, vars(self)["grad"], tangents)
        results = tuple(map(found.get, self._owners()))
        return results if self.result_count > 1 else results[0]
