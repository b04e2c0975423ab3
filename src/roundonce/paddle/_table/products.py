"""Matrix products."""

import collections
from functools import partial

from paddle import Tensor

import roundonce as ro
from roundonce._core.shape_dtype import Array
from roundonce._modes.lowering import require
from roundonce._ops.products import Contraction, Matmul
from roundonce._ops.scaled import fit_float32, scaled
from roundonce.paddle._table.entries import kernels
from roundonce.paddle._table.operands import Kernel, applied, half_type, widened


def _matmul(
    x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
) -> Array:
    half_type(x, y)
    return ro.matmul(x.mT if transpose_x and x.ndim > 1 else x, y.mT if transpose_y and y.ndim > 1 else y)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Array:
    half_type(x, weight, bias)
    return ro.matmul(x, weight, add=bias)


def _of_ranks(x: Tensor, y: Tensor, *ranks: tuple[int, int]) -> None:
    half_type(x, y)
    if (x.ndim, y.ndim) not in ranks:
        expected = " or ".join(f"{first} and {second}" for first, second in ranks)
        raise ValueError(f"x and y have {x.ndim} and {y.ndim} dimensions, but need {expected}")


def _ranked(product: Kernel, *ranks: tuple[int, int]) -> Kernel:
    def lowering(x: Tensor, y: Tensor, name: str | None = None) -> Array:
        _of_ranks(x, y, *ranks)
        return product(x, y)

    return lowering


def _addmm(rank: int, addend: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float) -> Array:
    dtype = half_type(addend, x, y)
    _of_ranks(x, y, (rank, rank))
    require(fit_float32(alpha, beta), "float32 does not hold a factor")
    return applied(scaled(Matmul(x, y, addend, dtype), alpha, beta))


def _einsum(proceed: Kernel, operands: list[Tensor], equation: str) -> Array:
    *inputs, output = terms = equation.replace("->", ",").split(",")
    dtype = half_type(*operands)
    uses = collections.Counter("".join(terms))
    if len(operands) != 2 or "." in equation or 1 in uses.values() or any(len({*t}) < len(t) for t in terms):
        return widened(lambda *args: proceed(*args)[:1], operands, equation)
    extents: dict[str, int] = {}
    for term, operand in zip(inputs, operands, strict=True):
        extents |= {key: n for key, n in zip(term, operand.shape, strict=True) if extents.get(key, 1) == 1}
    (a, b), (a_labels, b_labels, labels) = operands, [tuple(map(ord, term)) for term in terms]
    shape = tuple([extents[key] for key in output])
    return (applied(Contraction(a, b, None, dtype, a_labels, b_labels, labels, shape, "matmul")),)


TABLE = kernels(
    {
        "matmul": _matmul,
        "linear": _linear,
        "bmm": _ranked(ro.matmul, (3, 3)),
        "mv": _ranked(ro.matmul, (2, 1)),
        "dot": _ranked(ro.vecdot, (1, 1), (2, 2)),
        "addmm": partial(_addmm, 2),
        "baddbmm": partial(_addmm, 3),
        "einsum": _einsum,
    }
)
