"""Matrix products."""

import functools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import are_transforms_active, count_modes
from roundonce._modes.lowering import UncoveredError, require
from roundonce._ops.base.operation import Operation
from roundonce._ops.base.running import run
from roundonce._ops.products import Contraction, Matmul
from roundonce._ops.scaled import fit_float32, scaled, single
from roundonce.torch._dispatcher import REPRODUCIBLE, seen_by
from roundonce.torch._table.entries import Summing, kernels, sums, whole
from roundonce.torch._table.operands import (
    INTEGERS,
    NARROW,
    Type,
    float_name,
    insist,
    narrow_name,
)
from roundonce.torch._table.routing import composed
from roundonce.torch._table.taking import taken
from roundonce.torch._whole import is_traced_or_wrapped


@taken
def _product(a: Tensor, b: Tensor) -> Operation:
    return Matmul(a, b, None, float_name(a.dtype, b))


@taken
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Operation:
    dtype = float_name(x.dtype, weight, bias)
    if weight.ndim not in (1, 2) or x.shape[-1:] != weight.shape[-1:]:
        raise UncoveredError("the weight does not fit the input")
    # With no transposition between them, the weight's gradient lies in memory as the weight does.
    rows, summed, column = tuple(range(2, x.ndim + 1)), 0, (1,) * (weight.ndim - 1)
    labels = (*rows, summed), (*column, summed), (*rows, *column)
    return Contraction(x, weight, bias, dtype, *labels, (*x.shape[:-1], *weight.shape[:-1]), "matmul")


@composed
def _as_one_kernel(a: Tensor, b: Tensor) -> Tensor:
    """Spell a product as `mm` or `bmm`, which dispatch modes know.

    Nothing is broadcast, so each gradient is one product too, and has the plain call's bits.
    """
    shape = Matmul(a, b, None, "").result().shape
    a, b = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    rank = max(a.ndim, b.ndim) - 2
    a, b = (each[(None,) * (rank + 2 - each.ndim)] for each in (a, b))
    shared = [axis for axis in range(rank) if a.shape[axis] == b.shape[axis] != 1]
    columns = [axis for axis in range(rank) if a.shape[axis] == 1 != b.shape[axis]]
    rows = [axis for axis in range(rank) if axis not in shared + columns]
    order = [*shared, *rows, rank, *columns, rank + 1]
    extents = [(b if axis in (*columns, rank + 1) else a).shape[axis] for axis in order]
    batch, middle = [math.prod(extents[: len(shared)])] * bool(shared), len(shared) + len(rows) + 1
    left = a.permute(order).reshape(*batch, math.prod(extents[len(shared) : middle]), a.shape[-1])
    right = b.permute(order).reshape(*batch, b.shape[-2], math.prod(extents[middle:]))
    product = (torch.bmm if shared else torch.mm)(left, right).view(extents)
    return product.permute([*map(order.index, range(rank + 2))]).contiguous().view(shape)


def _is_for_a_mode(a: Tensor, b: Tensor, add: Tensor | None = None) -> bool:
    if not count_modes() or are_transforms_active() or is_traced_or_wrapped(a, b, add):
        return False
    float_name(a.dtype, b, add)
    return True


def _matmul(a: Tensor, b: Tensor) -> Any:
    if a.dtype in INTEGERS:
        return None
    if not _is_for_a_mode(a, b):
        return _product(a, b)
    Matmul(a, b, None, "").check(float_name(a.dtype))
    return _as_one_kernel(a, b)


def _linear_layer(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if x.dtype in INTEGERS:
        return None
    if _is_for_a_mode(x, weight, bias) and weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]:
        if bias is None:
            return _as_one_kernel(x, weight.t())
        if bias.shape == weight.shape[:1]:
            rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
            result = seen_by(REPRODUCIBLE, torch.addmm, bias, rows, weight.t())
            return result.view(*x.shape[:-1], len(weight))
    return _linear(x, weight, bias)


@composed
def _tensordot(a: Tensor, b: Tensor, a_axes: list[int], b_axes: list[int]) -> Tensor | None:
    """PyTorch rounds each product if it sums every axis, and the operands are not contiguous."""
    if not len(a_axes) == len(b_axes) == a.ndim == b.ndim:
        return None
    a, b = torch.broadcast_tensors(a.permute(a_axes), b.permute(b_axes))  # type: ignore[no-untyped-call]
    return a.flatten() @ b.flatten()


@composed
def _einsum(equation: str, operands: list[Tensor], *, path: list[int] | None = None) -> Any:
    """Contract from left to right, whether or not opt_einsum is installed."""
    return path and torch.ops.aten.einsum(equation, operands)


@composed
def _chain(factors: list[Tensor]) -> Tensor | None:
    """PyTorch chooses the order by the shapes, and so by the batch."""
    are_matrices = all(each.ndim == 2 for each in factors[1:-1]) and {each.ndim for each in factors} <= {1, 2}
    return functools.reduce(torch.matmul, factors) if len(factors) > 2 and are_matrices else None


@composed
def _vecdot(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    """PyTorch rounds each product unless there is only one pair of vectors."""
    float_name(a.dtype, b)
    a, b = (each.movedim(dim, -1) for each in torch.broadcast_tensors(a, b))  # type: ignore[no-untyped-call]
    return (a[..., None, :] @ b[..., None])[..., 0, 0].clone() if a.ndim else a * b


@composed
def _outer(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    a, alpha = (a, alpha) if alpha else (a * 0, 1)  # unlike addmm, it reads what an alpha of 0 multiplies
    return torch.addmm(x, a.unsqueeze(-1), b.unsqueeze(0), beta=beta, alpha=alpha)


def check_factors(dtype: torch.dtype, alpha: complex, beta: complex) -> None:
    is_exact = (alpha == 1 and beta in (0, 1)) or (dtype in NARROW and fit_float32(alpha, beta))
    require(is_exact, "not with this alpha and beta")


def _kernel(
    operator: str,
    ranks: tuple[int, int],
    add: Tensor | None,
    a: Tensor,
    b: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    to: Type = None,
) -> Any:
    dtype = float_name(a.dtype, b, add)
    require((a.ndim, b.ndim) == ranks and (a.ndim < 3 or len(a) == len(b)), "the factors do not fit")
    check_factors(a.dtype, alpha, beta)
    left, right = (a.transpose(0, 1).flatten(1), b.flatten(0, 1)) if operator == "addbmm" else (a, b)
    if to is None or a.dtype not in NARROW:
        return run(scaled(Matmul(left, right, add, dtype), alpha, beta))
    if add is None:  # to measure from; the exact one is far slower
        return left.to(to) @ right.to(to)
    return getattr(torch, operator)(add.to(to), a.to(to), b.to(to), alpha=single(alpha), beta=single(beta))


def _grouped(
    a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Tensor | None = None, dtype: Type = None
) -> Any:
    """The `ends` cut the rows of `a`, the columns of `b`, or the summed axis of both. The rest is 0."""
    ranks, name = (a.ndim, b.ndim), narrow_name(a.dtype)
    require(b.dtype is a.dtype is (dtype or a.dtype) and bias is None, "not with these types, or with a bias")
    require({*ranks} <= {2, 3} and a.shape[-1] == b.shape[-2], "the factors do not fit")
    if ends is None:
        require(ranks == (3, 3) and len(a) == len(b), "the groups have no offsets")
        return run(Matmul(a, b, None, name))
    require(2 in ranks and ends.ndim == 1 and ends.dtype is torch.int32, "the offsets are no list of int32")
    require(all(len(each) == len(ends) for each in (a, b) if each.ndim == 3), "a group has no matrix")
    stops, length = [0, *ends.tolist()], a.shape[-2] if b.ndim == 3 else b.shape[-1 if a.ndim == 3 else 0]
    insist(
        stops == sorted(stops) and stops[-1] <= length,
        f"grouped_mm: offs must ascend from 0 to at most {length}",
    )
    result = a.new_zeros(*ends.shape * (ranks == (2, 2)), a.shape[-2], b.shape[-1])
    for group, part in enumerate(map(slice, stops, stops[1:])):
        if ranks == (2, 2):
            left, right, out = a[:, part], b[part], result[group]
        elif ranks == (2, 3):
            left, right, out = a[part], b[group], result[part]
        else:
            left, right, out = a[group], b[:, part], result[:, part]
        if left.numel() and right.numel():
            run(Matmul(left, right, None, name), out)
    return result


TABLE = [
    *whole(
        {
            "matmul": _matmul,
            "linear": _linear_layer,
            "tensordot": _tensordot,
            "einsum": _einsum,
            "linalg_multi_dot chain_matmul": _chain,
            "linalg_vecdot": _vecdot,
        }
    ),
    *kernels({"addr": _outer, "_grouped_mm": _grouped}),
]
for _name, _ranks in {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1), "vdot": (1, 1)}.items():
    _summing = Summing(
        partial(_kernel, _name, _ranks, None), _name, 0, "float64", is_sum=False, is_product=True
    )
    TABLE += sums(f"{_name} {_name}.out", _summing)
for _name, _ranks in {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1), "addbmm": (3, 3)}.items():
    _is_sum = _name == "addbmm"  # PyTorch rounds after each matrix
    _summing = Summing(
        partial(_kernel, _name, _ranks), _name, 1, "float64", is_sum=_is_sum, is_product=not _is_sum
    )
    TABLE += sums(f"{_name} {_name}_ {_name}.out", _summing)
