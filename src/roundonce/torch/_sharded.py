"""The lookup in a table that tensor parallelism has made a DTensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import roundonce as ro
from roundonce._dispatch.settings import applying, current_settings
from roundonce.torch._table.lookups import table_gradient


def _local(ids: Tensor) -> Tensor:
    return ids.to_local() if isinstance(ids, DTensor) else ids


class _Lookup(torch.autograd.Function):
    """PyTorch's own lookup, which only moves values, with our gradient."""

    @staticmethod
    def forward(ids: Tensor, weight: DTensor, padding_idx: int | None, by_frequency: bool) -> Tensor:
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ids, weight, context.padding_idx, context.by_frequency = inputs
        context.mesh, context.placements = weight.device_mesh, weight.placements
        context.shape, context.settings = weight.shape, current_settings()
        context.save_for_backward(ids)

    @staticmethod
    def backward(context: Any, grad: DTensor) -> Any:
        """Each rank takes every id, and its own columns of the gradient, so no sum is left between ranks."""
        (ids,), mesh, (rows, width) = context.saved_tensors, context.mesh, context.shape

        def by_columns(axis: int) -> list[Any]:
            return [Shard(axis) if each.is_shard(1) else Replicate() for each in context.placements]

        all_ids = ids.full_tensor() if isinstance(ids, DTensor) else ids
        columns = grad.redistribute(mesh, by_columns(grad.ndim - 1)).to_local()
        with applying(context.settings):
            sums = table_gradient(
                columns, all_ids, rows, context.padding_idx, context.by_frequency, grad.dtype
            )
        table = DTensor.from_local(sums, mesh, by_columns(1), shape=context.shape, stride=(width, 1))
        return None, table.redistribute(mesh, context.placements), None, None


def look_up(layer: nn.Embedding, ids: Tensor) -> Tensor:
    if layer.max_norm is not None:
        raise ValueError("max_norm cannot be used with a weight that is a DTensor")
    weight = layer.weight
    # Split by rows, PyTorch would give zeros for a bad id.
    ro.embedding(_local(ids), torch.empty(len(weight), 0, dtype=weight.dtype, device=weight.device))
    rows: Tensor = _Lookup.apply(ids, weight, layer.padding_idx, layer.scale_grad_by_freq)  # type: ignore[no-untyped-call]
    return rows
