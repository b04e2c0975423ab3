"""Inverse trigonometry and the special functions, with our gradients."""

import math
from functools import partial

import torch
from torch import Tensor

from roundonce._modes.lowering import require
from roundonce._ops.pointwise import bessel, polynomials
from roundonce.torch._table.elementary import formula, of_two, ours, plain
from roundonce.torch._table.entries import kernels, whole
from roundonce.torch._table.operands import Operand, as_floats, at_least_float32, float_name, fused

_PLAIN = "asin acos atan asinh acosh atanh angle sinc erfc lgamma digamma i0"
_SPECIAL = ("erfcx", "ndtr", "log_ndtr", "ndtri", "entr", *(name for name in bessel.FORMULAS if name != "i0"))
_OF_TWO = "atan2 hypot logaddexp2"


def _polygamma(order: int, x: Tensor) -> Tensor:
    require(order >= 0, "the order is negative")
    x = as_floats(x)
    if order < 2:
        return formula("trigamma" if order else "digamma", x.dtype, [x])
    return formula("polygamma", x.dtype, [x], order)


def _mvlgamma(x: Tensor, p: int) -> Tensor:
    require(p >= 1 and x.dtype is not torch.bool, "p is below 1, or the input holds bools")
    float_name((x := as_floats(x)).dtype)
    steps = torch.arange(p, dtype=torch.float64, device=x.device) / 2
    terms = (x.double().unsqueeze(-1) - steps).lgamma()
    return (terms.sum(-1) + p * (p - 1) / 4 * 1.1447298858494002).to(x.dtype)  # log(π)


def _ldexp(x: Tensor, n: Tensor, *, out: Tensor | None = None) -> Tensor:
    x = as_floats(x) if out is None else x.clone()
    return formula("ldexp", torch.result_type(x, n), [x, n])


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    return formula("mantissa", x.dtype, [x]), fused("exponent", at_least_float32(x).dtype, x.detach()).int()


def _round(x: Tensor, *, decimals: int) -> Tensor | None:
    if not decimals:
        return None
    float_name(x.dtype)
    scale = float(10 ** abs(decimals)) if abs(decimals) < 309 else math.inf
    return fused("round_to_parts" if decimals > 0 else "round_to_multiples", x.dtype, x, scale)


def _of_floats(name: str, x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    if name not in ("atan2", "zeta"):  # only these promote integers
        float_name(torch.result_type(x, y))
    return of_two(name, x, y, out=out)


def _by_second(name: str, x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor | None:
    """There is no derivative by the first operand. PyTorch is left to record that, and to say so."""
    is_tracked = torch.is_grad_enabled() and getattr(x, "requires_grad", False)
    return None if is_tracked else _of_floats(name, x, y, out=out)


TABLE = [
    *whole(
        {
            **{name: plain(name) for name in _PLAIN.split()},
            **{f"special_{name}": plain(name) for name in _SPECIAL},
            **{f"special_modified_bessel_{name}": plain(name) for name in ("i0", "i1")},
            **{name: ours(partial(_of_floats, name)) for name in _OF_TWO.split()},
            **{name: ours(partial(_by_second, name)) for name in ("igamma", "igammac")},
            "special_xlog1py": ours(partial(of_two, "xlog1py")),
            "special_zeta": ours(partial(_by_second, "zeta")),
            "polygamma.default polygamma.out": ours(_polygamma),
            "polygamma_.default": ours(lambda x, order: _polygamma(order, x.clone())),
            "mvlgamma": ours(_mvlgamma),
            "ldexp": ours(_ldexp),
            "frexp": ours(_frexp),
        }
    ),
    *kernels({f"special_{name}": ours(partial(of_two, name)) for name in polynomials.FORMULAS}),
    *kernels({"round.decimals round.decimals_out round_.decimals": _round}),
]
