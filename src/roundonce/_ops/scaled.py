"""`alpha * (a @ b) + beta * add`, as in the frameworks' addmm, and its gradients."""

import operator
from collections.abc import Collection, Mapping

import numpy as np

from roundonce._core import capture
from roundonce._core.dtypes import FLOAT64
from roundonce._core.plans import Convert
from roundonce._core.shape_dtype import Array, ShapeDtype, type_name
from roundonce._core.views import View, memory_order
from roundonce._ops.base.batching import Batch
from roundonce._ops.base.evaluating import evaluate
from roundonce._ops.base.kinds import Number
from roundonce._ops.base.operation import Framework, Gradients, Operation
from roundonce._ops.base.planner import Planner
from roundonce._ops.products import Contraction, Matmul


def _times(planner: Planner, factor: float, x: View) -> View:
    if factor == 1:
        return x
    if factor == 0:
        capture.unread(x)
        planner.backend.convert(Convert(zero := planner.empty((), x.dtype), planner.constant(0, ())))
        return zero.broadcast_to(x.shape)
    product = planner.empty(x.shape, FLOAT64, memory_order(x.strides))
    evaluate(planner, operator.mul, [product], x.shape, x, factor, working=FLOAT64)
    return product


class ScaledContraction(Contraction, counts_as="matmul"):
    """The factors are float32, so their product with a narrow float is exact in float64.

    What is multiplied by 0 is not read, and so its NaNs do not spread.
    """

    alpha: Number
    beta: Number

    def plan(self, planner: Planner, result: View) -> None:
        if result.size:
            a, b = _times(planner, self.alpha, self.a), self.b if self.alpha else _times(planner, 0, self.b)
            add = self.add and _times(planner, self.beta, self.add)
            Contraction.plan(self.replace(a=a, b=b, add=add), planner, result)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        labels, gradients = self.labels(), {}
        for name in wanted:
            array, how = vars(self)[name], {"a": grads[0], "a_labels": labels.result, "add": None}
            if name == "add":
                one = on.zeros(ShapeDtype((), "float32")) + 1
                how |= {"b": one, "b_labels": (), "shape": self._stretching()[0], "alpha": self.beta}
            else:
                other = "b" if name == "a" else "a"
                how |= {"b": vars(self)[other], "b_labels": getattr(labels, other)}
                how |= {"result_labels": getattr(labels, name), "shape": tuple(array.shape)}
            gradient = on.apply(self.replace(**how, dtype=type_name(array)))
            gradients[name] = gradient.reshape(tuple(array.shape)) if name == "add" else gradient
        return gradients

    def jvp(self, on: Framework, tangents: Mapping[str, Array]) -> Array:
        total, beta = tangents.get("add"), self.beta
        for changes in [{name: tangents[name]} for name in self.factors if name in tangents] or [
            {"alpha": 0.0}
        ]:
            total, beta = on.apply(self.replace(add=total, beta=beta, **changes)), 1.0
        return total

    def vmap(self, batch: Batch) -> Array:
        return batch.one_by_one(self)


def single(factor: float) -> float:
    return float(np.float32(factor))


def fit_float32(*factors: complex) -> bool:
    largest = float(np.finfo(np.float32).max)
    return all(not isinstance(each, complex) and abs(each) <= largest for each in factors)


def scaled(product: Matmul, alpha: float, beta: float) -> Operation:
    """Round the factors to float32, as the frameworks do. The result is then exact, and rounded once."""
    if alpha == beta == 1:
        return product
    product.abstract().validate()
    how = *product.labels(), product.result().shape, "matmul", single(alpha), single(beta)
    return ScaledContraction(product.a, product.b, product.add, product.dtype, *how)
