"""The embedding layer, and swapping it into a model."""

from typing import Any

import torch
from torch import Tensor

import roundonce as ro


def table_gradient(
    grad: Tensor, ids: Tensor, rows: int, padding_idx: int | None, by_frequency: bool, dtype: torch.dtype
) -> Any:
    if not by_frequency:
        return ro.embedding_grad(grad, ids, rows, padding_idx=padding_idx, dtype=dtype)
    result = ro.segment_mean(grad.unsqueeze(0).flatten(0, -2), ids.reshape(-1), rows, dtype=dtype)
    if padding_idx is not None:
        result[padding_idx] = 0
    return result
