"""Matrix products."""

import collections
from typing import Any

from paddle import Tensor

import roundonce as ro
from roundonce._ops.products import Contraction, Matmul
from roundonce._ops.scaled import fit_float32, scaled
from roundonce.paddle._calls import Call
from roundonce.paddle._patch.overrides import applied, half_type, with_arguments, with_call
from roundonce.paddle._patch.widened import widened


def _matmul(
    x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
) -> Any:
    half_type(x, y)
    return ro.matmul(x.mT if transpose_x and x.ndim > 1 else x, y.mT if transpose_y and y.ndim > 1 else y)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    half_type(x, weight, bias)
    return ro.matmul(x, weight, add=bias)


def _of_ranks(x: Tensor, y: Tensor, *ranks: tuple[int, int]) -> None:
    half_type(x, y)
    if (x.ndim, y.ndim) not in ranks:
        expected = " or ".join(f"{first} and {second}" for first, second in ranks)
        raise ValueError(f"x and y have {x.ndim} and {y.ndim} dimensions, but need {expected}")


def _bmm(x: Tensor, y: Tensor, name: str | None = None) -> Any:
    _of_ranks(x, y, (3, 3))
    return ro.matmul(x, y)


def _mv(x: Tensor, vec: Tensor) -> Any:
    _of_ranks(x, vec, (2, 1))
    return ro.matmul(x, vec)


def _dot(x: Tensor, y: Tensor, name: str | None = None) -> Any:
    _of_ranks(x, y, (1, 1), (2, 2))
    return ro.vecdot(x, y)


def _addmm(call: Call, addend: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float) -> Any:
    dtype, rank = half_type(addend, x, y), 2 if call.kernel == "addmm" else 3
    _of_ranks(x, y, (rank, rank))
    if not fit_float32(alpha, beta):
        return widened(call)
    return applied(scaled(Matmul(x, y, addend, dtype), alpha, beta))


def _einsum(call: Call, operands: list[Tensor], equation: str) -> Any:
    *inputs, output = terms = equation.replace("->", ",").split(",")
    dtype = half_type(*operands)
    uses = collections.Counter("".join(terms))
    if len(operands) != 2 or "." in equation or 1 in uses.values() or any(len({*t}) < len(t) for t in terms):
        return widened(call._replace(function=lambda *args: call.function(*args)[:1]))
    extents: dict[str, int] = {}
    for term, operand in zip(inputs, operands, strict=True):
        extents |= {key: n for key, n in zip(term, operand.shape, strict=True) if extents.get(key, 1) == 1}
    (a, b), (a_labels, b_labels, labels) = operands, [tuple(map(ord, term)) for term in terms]
    shape = tuple([extents[key] for key in output])
    return (applied(Contraction(a, b, None, dtype, a_labels, b_labels, labels, shape, "matmul")),)


OVERRIDES = {
    **with_arguments(
        {
            "matmul": _matmul,
            "linear": _linear,
            "bmm": _bmm,
            "mv": _mv,
            "dot": _dot,
        }
    ),
    **dict.fromkeys(["addmm", "baddbmm"], with_call(_addmm)),
    "einsum": with_call(_einsum),
}
