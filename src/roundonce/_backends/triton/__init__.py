"""The accelerator back end. Its kernels are Triton's, and its memory and its sort are PyTorch's."""

import torch

from roundonce._backends.triton import release  # noqa: F401  (first, to refuse an old Triton)
from roundonce._backends.triton.capture import TensorCapture as Capture
from roundonce._backends.triton.evaluation import evaluate
from roundonce._backends.triton.indices import bags, locate, nonzero, unique
from roundonce._backends.triton.launch import IS_INTERPRETED
from roundonce._backends.triton.moments import moments
from roundonce._backends.triton.moves import convert, gather
from roundonce._backends.triton.products import has_float64, matmul
from roundonce._backends.triton.scanning import scan
from roundonce._backends.triton.sums import expand, reduce, scatter
from roundonce._core.dtypes import DATA_TYPES, FLOAT64, INT_OF_SIZE, DType

__all__ = [
    "Capture",
    "bags",
    "convert",
    "evaluate",
    "expand",
    "gather",
    "lacks",
    "locate",
    "matmul",
    "moments",
    "nonzero",
    "reduce",
    "runs_on",
    "scan",
    "scatter",
    "types",
    "unique",
]


def _fits_kernels(dtype: DType) -> bool:
    """The kernels read any format from its row, but their words are sized for float64."""
    if dtype.is_float and (dtype.precision > FLOAT64.precision or dtype.max_exponent > FLOAT64.max_exponent):
        return False
    return dtype.size in INT_OF_SIZE


def types(primitive: str) -> frozenset[DType]:
    return frozenset(filter(_fits_kernels, DATA_TYPES))


def lacks(primitive: str, device: str) -> bool:
    return primitive in ("evaluate", "moments", "scan") and not has_float64(torch.device(device))


def runs_on(device: str, allocator: str) -> bool:
    return allocator == "PyTorch" and (device != "cpu" or IS_INTERPRETED)
