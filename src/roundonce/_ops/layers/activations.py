"""gelu and silu, and their gradients."""

from collections.abc import Collection

from roundonce._core.arguments import as_choice
from roundonce._core.formulas import Value, tabulable
from roundonce._core.shape_dtype import Array
from roundonce._core.views import View
from roundonce._ops.base.evaluating import evaluate
from roundonce._ops.base.kinds import Floats, Text
from roundonce._ops.base.operation import Framework, Gradients
from roundonce._ops.base.planner import Planner
from roundonce._ops.functions import Elementwise
from roundonce._ops.layers.derivatives import Layer, LayerGrad
from roundonce._ops.layers.rowwise import ROW_FORMULAS, RowFormula, Rowwise, rowwise
from roundonce._ops.pointwise.activations import CURVES


def _value(x: Value, curve: str) -> Value:
    return tabulable(CURVES[curve](x)[0])


def _gradient(x: Value, grad: Value, curve: str) -> Value:
    return grad * tabulable(CURVES[curve](x)[1])


def _as_rows(curve: str) -> RowFormula:
    operator = "silu" if curve == "silu" else "gelu"
    parts = CURVES[curve]
    return RowFormula(lambda x: parts(x)[0], lambda grad, x: {"x": grad * parts(x)[1]}, operator)


ROW_FORMULAS.update({f"activation {curve}": _as_rows(curve) for curve in CURVES})


class _Activation(Elementwise, Layer):
    curve: Text

    def rows(self, on: Framework) -> Rowwise:
        return rowwise(f"activation {self.curve}", (), {"x": self.x})

    def plan(self, planner: Planner, result: View) -> None:
        evaluate(planner, _value, [result], result.shape, self.x, curve=self.curve)

    def vjp(self, on: Framework, wanted: Collection[str], *grads: Array) -> Gradients:
        return {"x": on.apply(ActivationGrad(self.x, grads[0], self.curve))}


class Gelu(_Activation, primitives=["evaluate"]):
    pass


def gelu(x: Array, *, approximate: str = "none") -> Gelu:
    """Return `x` times the normal distribution function of `x`, or with "tanh", the usual approximation.

    >>> ro.nn.gelu(np.float16([-1, 1])).tolist()
    [-0.15869140625, 0.84130859375]
    """
    return Gelu(x, as_choice(approximate, "approximate", ("none", "tanh")))


class Silu(_Activation, primitives=["evaluate"]):
    pass


def silu(x: Array) -> Silu:
    """Return `x * sigmoid(x)`.

    >>> ro.nn.silu(np.float16([0, 20])).tolist()
    [0.0, 20.0]
    """
    return Silu(x, "silu")


class ActivationGrad(Elementwise, LayerGrad, counts_as="gelu"):
    grad: Floats
    curve: Text

    def forward(self) -> Layer:
        return _Activation(self.x, self.curve)

    def supported_as(self) -> str:
        return "silu" if self.curve == "silu" else "gelu"

    def plan(self, planner: Planner, result: View) -> None:
        evaluate(planner, _gradient, [result], result.shape, self.x, self.grad, curve=self.curve)
