"""Telling a whole call from part of one.

PyTorch's kernels call one another. Making one step of a kernel exact can spoil its answer: `index_reduce`
divides a sum that stalls at 256 by a count that stalls there too. So only a whole call is taken over.

A kernel runs with autograd's dispatch key turned off, so a call that passes that key is a whole one.
Inference mode turns the key off for every call, so we also meet each kernel that may call others.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from roundonce.torch import _operators
from roundonce.torch._dispatcher import PATCH, Proceed, seeing_within
from roundonce.torch._table import rounds_nothing

# These have no sum of floats that we would take, and would only be slowed.
_PASSED_OVER = (
    *("aten::_foreach_", "roundonce::", "profiler::", "prims::", "c10d::", "_c10d_functional", "symm_mem::"),
    *("quantized::", "_quantized::", "onednn::", "mkldnn::"),
)


class _ThreadState(threading.local):
    has_passed_autograd = False
    is_in_sparse_kernel = False


_thread = _ThreadState()


def at_autograd(proceed: Proceed, x: Any, *args: Any, **keywords: Any) -> Any:
    """Note a whole call, unless it is of a sparse tensor, whose kernels are made of dense calls."""
    outer = _thread.has_passed_autograd
    _thread.has_passed_autograd = isinstance(x, Tensor) and x.layout == torch.strided
    try:
        return proceed(x, *args, **keywords)
    finally:
        _thread.has_passed_autograd = outer


def may_sum_within(name: str) -> bool:
    if name.startswith(_PASSED_OVER) or rounds_nothing(name):
        return False
    tags = _operators.operator(name).tags
    if torch.Tag.generated in tags:  # it only calls another overload
        return False
    return torch.Tag.pointwise not in tags or "mvlgamma" in name


def _is_sparse(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided


def left_alone(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
    """Run a kernel as it is. One of sparse tensors may still hand those on to a call that we take."""
    if not any(map(_is_sparse, args)):
        return proceed(*args, **keywords)
    outer, _thread.is_in_sparse_kernel = _thread.is_in_sparse_kernel, True
    try:
        return seeing_within(PATCH, proceed)(*args, **keywords)
    finally:
        _thread.is_in_sparse_kernel = outer


def is_whole(x: object) -> bool:
    if _thread.has_passed_autograd or _is_sparse(x):
        return True
    skips_autograd = torch.is_inference_mode_enabled() or (isinstance(x, Tensor) and x.is_inference())
    return skips_autograd and not _thread.is_in_sparse_kernel
