"""`trunc_normal_`, whose method changes between PyTorch's versions, and the inverse error function."""

import contextlib
import functools
import math

import torch
from torch import Tensor

from roundonce._arrays.torch_private import TRUNCATED_NORMAL
from roundonce.errors import UnsupportedError
from roundonce.torch._pausing import replaced

# Least-squares fits of erfinv(x) / x in w = -log(1 - x * x), split as in Giles, "Approximating the erfinv
# function" (2011). The first is in w - 2.5, and the second, from w = 5 on, in sqrt(w) - 3.
_CENTRE = (
    *(2.79895562e-08, 3.43073433e-07, -3.52223649e-06, -4.38963429e-06, 0.000218577379),
    *(-0.00125372984, -0.00417767872, 0.246640744, 1.50140942),
)
_TAIL = (
    *(-0.000189761661, 9.67398502e-05, 0.00133485322, -0.00366962068, 0.00574593956),
    *(-0.00762332018, 0.00943794934, 1.00167413, 2.83297694),
)
_BELOW_ONE = 1 - 2.0**-24


def _polynomial(x: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    return functools.reduce(lambda total, each: total * x + each, coefficients[1:], x * 0 + coefficients[0])


def erfinv(x: Tensor) -> Tensor:
    """It takes float32, under `reproducible`."""
    w = -((1 - x) * (1 + x)).log()
    ratio = torch.where(w < 5, _polynomial(w - 2.5, _CENTRE), _polynomial(w.clamp_min(5).sqrt() - 3, _TAIL))
    return x * ratio.masked_fill(w == math.inf, math.inf)


@torch.no_grad()
def _truncated_normal(
    tensor: Tensor, mean: float, std: float, a: float, b: float, generator: torch.Generator | None = None
) -> Tensor:
    if tensor.is_meta:
        return tensor
    ends = torch.tensor([(each - mean) / std for each in (a, b)], dtype=torch.float32, device="cpu")
    low, high = (ends * math.sqrt(0.5)).erf().clamp(-_BELOW_ONE, _BELOW_ONE).tolist()
    if low == high and a < b:
        raise UnsupportedError(f"trunc_normal_: a={a} and b={b} are too far in the tail to be reproducible")
    units = torch.empty_like(tensor, dtype=torch.float32).uniform_(low, high, generator=generator)
    return tensor.copy_((erfinv(units) * (std * math.sqrt(2)) + mean).clamp(a, b))


def truncating_our_way() -> contextlib.AbstractContextManager[None]:
    """It is Python's code and no operator, so it is replaced where `trunc_normal_` looks it up."""
    return replaced(torch.nn.init, TRUNCATED_NORMAL, _truncated_normal)
