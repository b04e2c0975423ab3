"""`trunc_normal_`, whose method changes between PyTorch's versions."""

import contextlib
import math

import torch
from torch import Tensor

from roundonce._arrays.torch_private import TRUNCATED_NORMAL
from roundonce.torch._pausing import replaced

_BELOW_ONE = 1 - 2.0**-24
_LEAST_SHARE = 2.0**-6  # of erf's size, that a range must span for float32 to have many values in it
_CELLS = 2**16
_DEPTH = 40  # the table ends where the density has fallen by this power of e


def _from_table(units: Tensor, mean: float, std: float, a: float, b: float) -> Tensor:
    """Invert the running sums of the density, in float64 offsets from the range's likeliest point."""
    peak = min(max(mean, a), b)
    z = (peak - mean) / std
    reach = 2 * _DEPTH / (abs(z) + math.sqrt(z * z + 2 * _DEPTH))
    low, high = max((a - peak) / std, -reach), min((b - peak) / std, reach)
    width = (high - low) / _CELLS
    middles = (torch.arange(_CELLS, device=units.device).double() + 0.5) * width + low
    masses = (-middles * (middles * 0.5 + z)).float().exp().double()
    ends = masses.cumsum(0)
    drawn = units.contiguous() * ends[-1]
    cells = torch.searchsorted(ends, drawn, right=True).clamp_max(_CELLS - 1)
    places = (cells + 1).double() - (ends[cells] - drawn) / masses[cells]
    return ((places * width + low) * std + peak).clamp(a, b)


@torch.no_grad()
def _truncated_normal(
    tensor: Tensor, mean: float, std: float, a: float, b: float, generator: torch.Generator | None = None
) -> Tensor:
    if tensor.is_meta:
        return tensor
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_ needs std > 0 and a <= b, but has std={std}, a={a} and b={b}")
    ends = torch.tensor([(each - mean) / std for each in (a, b)], dtype=torch.float32, device="cpu")
    low, high = (ends * math.sqrt(0.5)).erf().clamp(-_BELOW_ONE, _BELOW_ONE).tolist()
    if tensor.dtype is torch.float64 or high - low < _LEAST_SHARE * max(abs(low), abs(high)):
        units = torch.empty_like(tensor, dtype=torch.float64).uniform_(generator=generator)
        return tensor.copy_(_from_table(units, mean, std, a, b))
    units = torch.empty_like(tensor, dtype=torch.float32).uniform_(low, high, generator=generator)
    return tensor.copy_((units.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))


def truncating_our_way() -> contextlib.AbstractContextManager[None]:
    """It is Python's code and no operator, so it is replaced where `trunc_normal_` looks it up."""
    return replaced(torch.nn.init, TRUNCATED_NORMAL, _truncated_normal)
