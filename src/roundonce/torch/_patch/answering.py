"""Answering a call of a kernel that sums, with PyTorch's own errors, warnings and rules for `out`."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import tree_leaves
from roundonce._modes.lowering import DECLINED, UncoveredError
from roundonce._modes.patch import Coverage
from roundonce.torch._dispatcher import Proceed, has_memory
from roundonce.torch._table.entries import Summing
from roundonce.torch._table.operands import NARROW
from roundonce.torch._table.routing import over_stock


def takes(coverage: Coverage, summing: Summing, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    tensors = [each for each in (*args, keywords.get("out")) if isinstance(each, Tensor)]
    types = [*[each.dtype for each in tensors], keywords.get("dtype")]
    names = [NARROW[each] for each in types if each in NARROW]
    return (args[0].is_cpu or args[0].is_cuda) and coverage.takes(names, summing.is_sum, summing.is_product)


def _clash(written: Tensor, read: object) -> bool:
    """Tell whether two tensors share memory in the way that PyTorch detects, and refuses."""
    if not (isinstance(read, Tensor) and has_memory(read)):
        return False
    start, pair = max(written.data_ptr(), read.data_ptr()), (written, read)
    is_dense = torch.ops.aten.is_non_overlapping_and_dense
    return all(start < each.data_ptr() + each.nbytes for each in pair) and all(map(is_dense, pair))


def answer(
    name: str, summing: Summing, proceed: Proceed, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    if summing.needs_stock:
        with contextlib.suppress(UncoveredError):
            return over_stock(summing.results, proceed, args, keywords)
        return proceed(*args, **keywords)
    is_method = name.partition(".")[0].endswith("_")
    out = args[0] if is_method else keywords.get("out")
    target = result = None
    if out is not None:
        if not has_memory(out) or any(
            n > 1 and not step for n, step in zip(out.shape, out.stride(), strict=True)
        ):
            return proceed(*args, **keywords)
        clashes = any(_clash(out, each) for each in tree_leaves(args[is_method:]))
        target = None if clashes else out.data  # with a version counter of its own, since PyTorch bumps out's
    with contextlib.suppress(*DECLINED):
        result = summing.results(args, keywords, out=target if is_method else None)
    if result is None or (out is not None and out.dtype != result.dtype):
        return proceed(*args, **keywords)
    if out is not None and result is not target:
        if target is None or (out.shape, out.device) != (result.shape, result.device):
            target = proceed(*args, **keywords).data  # which resizes `out`, warns or raises
        target.copy_(result)
    return result if out is None else out
