"""Calls with a complex operand, as calls on real and imaginary parts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from roundonce._modes.lowering import Lowering, require
from roundonce.torch._table.elementary import formula, ours
from roundonce.torch._table.entries import Entry, entries, whole
from roundonce.torch._table.operands import Operand, Type, axes_of, device_of, fused, placed

Number: TypeAlias = Tensor | complex

_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def _real_type(dtype: torch.dtype) -> torch.dtype:
    require(dtype in _PARTS, "it is covered in complex64 and complex128, so convert to one of those")
    return _PARTS[dtype]


def _pairs(x: Tensor) -> Tensor:
    _real_type(x.dtype)
    return torch.view_as_real(x.resolve_conj())


def _joined(pairs: Tensor) -> Tensor:
    """A view would be no fresh result."""
    return torch.complex(*pairs.unbind(-1))


def _parts(x: Number, dtype: torch.dtype) -> Sequence[Operand]:
    if not isinstance(x, Tensor):
        return x.real, x.imag
    return _pairs(x.to(dtype)).unbind(-1) if x.is_complex() else (x.to(_real_type(dtype)), 0.0)


def _applied(name: str, *operands: Number) -> Tensor:
    dtype = torch.result_type(operands[0], operands[-1])
    parts = [part for each in operands for part in _parts(each, dtype)]
    return torch.complex(*[formula(f"{name}.{each}", _real_type(dtype), parts) for each in ("real", "imag")])


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    require(size.dtype is angle.dtype and size.dtype in _PARTS.values(), "convert both to float32 or float64")
    return torch.complex(*[formula(f"polar.{each}", size.dtype, [size, angle]) for each in ("real", "imag")])


def _add(x: Number, y: Number, alpha: complex = 1) -> Tensor:
    dtype = torch.result_type(x, y)
    if alpha.imag:
        y = _applied("mul", y.to(dtype), alpha) if isinstance(y, Tensor) else y * alpha
    pairs = zip(_parts(x, dtype), _parts(y, dtype), strict=True)
    factor = 1 if alpha.imag else alpha.real
    sums = [fused("add", _real_type(dtype), *pair, factor) for pair in pairs]
    return torch.complex(*[placed(each, device_of((x, y))) for each in sums])


def _pow(x: Number, exponent: Number) -> Tensor:
    """Whole powers, and roots, are nearer the answer than an exponential is."""
    if isinstance(exponent, Tensor) or exponent not in (-2, -1, -0.5, 0.5, 1, 2, 3):
        return _applied("pow", x, exponent)
    assert isinstance(x, Tensor)
    x, size = x.to(torch.result_type(x, exponent)), abs(exponent)
    result = _applied("sqrt", x) if size == 0.5 else x.clone()
    for _ in range(1, int(size)):
        result = _applied("mul", result, x)
    return _applied("div", 1, result) if exponent.real < 0 else result


def _along(reduce: Callable[..., Tensor]) -> Lowering:
    def lowering(x: Tensor, dim: Any = None, *keepdim: bool, dtype: Type = None, like: Any = None) -> Tensor:
        dtype = dtype or (x if like is None else like).dtype
        _real_type(dtype)
        pairs, axes = _pairs(x.to(dtype)), axes_of(x, dim)
        if not axes:
            return _joined(pairs)
        return _joined(reduce(pairs, axes[0] if reduce is torch.cumsum else axes, *keepdim))

    return lowering


def _product(add: Tensor | None, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    """Each complex number of `b` becomes a real matrix of two by two, so each part is one exact sum."""
    require(a.ndim == b.ndim > 1 and a.shape[:-2] == b.shape[:-2], "the factors do not fit")
    require(not (beta.imag or alpha.imag), "alpha or beta is complex, so multiply by it in a call of its own")
    left, (real, imaginary) = _pairs(a).flatten(-2), _pairs(b).unbind(-1)
    right = torch.stack([_pairs(b), torch.stack([-imaginary, real], -1)], -3).flatten(-2).flatten(-3, -2)
    if add is None:
        pairs = (torch.mm if a.ndim == 2 else torch.bmm)(left, right)
    else:
        start = _pairs(add.expand(*a.shape[:-1], b.size(-1))).flatten(-2)
        kernel = torch.addmm if a.ndim == 2 else torch.baddbmm
        pairs = kernel(start, left, right, beta=beta.real, alpha=alpha.real)
    return _joined(torch.unflatten(pairs, -1, (b.size(-1), 2)))


def _of_rank(rank: int, add: Tensor | None, a: Tensor, b: Tensor, **factors: complex) -> Tensor:
    require(a.ndim == rank, "the factors do not fit")
    return _product(add, a, b, **factors)


def _with_vector(add: Tensor | None, a: Tensor, b: Tensor, **factors: complex) -> Tensor:
    column = None if add is None else add.unsqueeze(-1)
    return _of_rank(2, column, a, b.unsqueeze(-1), **factors).squeeze(-1).clone()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return _with_vector(None, a.unsqueeze(0), b).squeeze(0).clone()


def _by_parts(name: str, *args: Any, alpha: complex = 1) -> Tensor:
    """For an operator that only moves and sums its complex arguments' elements."""
    require(
        not any(torch.is_tensor(each) and each.is_floating_point() for each in args), "an operand is real"
    )
    require(alpha == 1, "alpha is not 1, so multiply by it in a call of its own")
    both = [
        _pairs(each).unbind(-1) if torch.is_tensor(each) and each.is_complex() else [each] * 2
        for each in args
    ]
    return torch.complex(*[getattr(torch.ops.aten, name)(*part) for part in zip(*both, strict=True)])


_SUMMING_COPIES = ("index_add", "unfold_backward", "reflection_pad1d_backward")
_LOWERINGS: dict[str, Lowering] = {
    **{name: partial(_applied, name) for name in ("mul", "exp", "log", "sqrt", "sgn")},
    "add": _add,
    "sub": lambda x, y, alpha=1: _add(x, y, -alpha),
    "rsub": lambda x, y, alpha=1: _add(y, x, -alpha),
    "div": lambda x, y, rounding_mode=None: None if rounding_mode else _applied("div", x, y),
    "reciprocal": lambda x: _pow(x, -1),
    "rsqrt": lambda x: _pow(x, -0.5),
    "pow": _pow,
    "abs.default abs.out": lambda x: formula("hypot", _real_type(x.dtype), _pairs(x).unbind(-1)),
    "angle": lambda x: formula("atan2", _real_type(x.dtype), _pairs(x).unbind(-1)[::-1]),
    **{name: _along(getattr(torch, name)) for name in ("sum", "mean", "cumsum")},
    **{"mm": partial(_of_rank, 2, None), "addmm": partial(_of_rank, 2)},
    **{"bmm": partial(_of_rank, 3, None), "baddbmm": partial(_of_rank, 3)},
    **{"mv": partial(_with_vector, None), "addmv": _with_vector},
    **{"dot": _dot, "vdot": lambda a, b: _dot(a.conj(), b)},
    **{name: partial(_by_parts, name) for name in _SUMMING_COPIES},
    "matmul linear": lambda *_: None,  # PyTorch spells these out in the kernels above
}
TABLE = [
    *whole({"polar": ours(_polar)}),
    *[row for names, each in _LOWERINGS.items() for row in entries(names, Entry(complex=ours(each)))],
]
