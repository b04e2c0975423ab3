"""`patch`: our operators in place of PyTorch's kernels that sum."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from roundonce._arrays import torch_private
from roundonce._core.shared import Shared
from roundonce.torch import _operators
from roundonce.torch._dispatcher import PATCH, standing_in, standing_in_everywhere
from roundonce.torch._fused_layers import fast_path_off
from roundonce.torch._patch import addends, layers, whole_calls
from roundonce.torch._patch.coverage import Coverage
from roundonce.torch._pausing import resumed
from roundonce.torch._restated import PRODUCTS, SPELLINGS, SUMS, answer, norms, restate, sparse

_Proceed = Callable[..., Any]


def _coverage() -> Coverage:
    return Coverage(bool(_float32.holders), bool(_products.holders))


def _kernel(name: str, is_always_whole: bool, proceed: _Proceed, /, *args: Any, **keywords: Any) -> Any:
    call = restate(name, args, keywords) if is_always_whole or whole_calls.is_whole(args[0]) else None
    if call is None or not _coverage().takes(name, call):
        return proceed(*args, **keywords)
    return answer(name, call, proceed, args, keywords)


def _repeat(proceed: _Proceed, x: Tensor, repeats: list[int]) -> Any:
    # PyTorch's backward sums, and so rounds, once per new axis. With none new, it takes a single sum.
    if x.dtype in _coverage().types and x.requires_grad:
        for _ in range(len(repeats) - x.ndim):
            x = x.unsqueeze(0)
    return proceed(x, repeats)


def _cross_entropy(*args: Any) -> Any:
    return layers.cross_entropy(_coverage(), *args)


def _bilinear(*args: Any) -> Any:
    return addends.bilinear(_coverage(), *args)


@_operators.Remembered
def _guard(name: str) -> _Proceed | None:
    is_ours = any(name in each for each in (SUMS, PRODUCTS, SPELLINGS, sparse.MIXED))
    return whole_calls.left_alone if not is_ours and whole_calls.may_sum_within(name) else None


@contextlib.contextmanager
def _taking(names: Iterable[str]) -> Iterator[None]:
    composite = {name: _operators.is_composite(name) for name in names if _operators.operator(name)}
    notes = {name: whole_calls.at_autograd for name in composite if not composite[name]}
    with (
        standing_in(PATCH, {name: partial(_kernel, name, composite[name]) for name in composite}),
        standing_in(PATCH, notes, at_autograd=True),
    ):
        yield


@contextlib.contextmanager
def _taking_sums() -> Iterator[None]:
    at_autograd: dict[str, _Proceed] = {
        **dict.fromkeys(SPELLINGS, whole_calls.at_autograd),
        "aten::repeat": _repeat,
        **norms.AT_AUTOGRAD,
    }
    with (
        _taking(SUMS),
        standing_in_everywhere(PATCH, _guard.__getitem__),
        standing_in(PATCH, dict.fromkeys(SPELLINGS, whole_calls.left_alone), keys=sparse.KEYS),
        standing_in(PATCH, {"aten::cross_entropy_loss": _cross_entropy, "aten::bilinear": _bilinear}),
        standing_in(PATCH, at_autograd, at_autograd=True),
        standing_in(PATCH, {name: partial(_kernel, name, True) for name in sparse.MIXED}, keys=sparse.KEYS),
    ):
        yield


@contextlib.contextmanager
def _taking_products() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_taking(PRODUCTS))
        stack.enter_context(standing_in(PATCH, {"aten::scaled_dot_product_attention": layers.attention}))
        stack.enter_context(standing_in(PATCH, {"aten::linear": addends.linear}))
        stack.enter_context(standing_in(PATCH, addends.UNDER_TRANSFORMS, keys=[_operators.BEFORE_TRANSFORMS]))
        stack.enter_context(fast_path_off.held_by(stack))
        yield


_sums, _products, _float32 = Shared(_taking_sums), Shared(_taking_products), Shared(contextlib.nullcontext)


@contextlib.contextmanager
def patch(*, float32: bool = False, matmul: bool = False) -> Iterator[None]:
    """Take over the sums that PyTorch accumulates in 16 bits, on every thread.

    `float32` adds the same sums of float32, and `matmul` the matrix products and attention.

    >>> import torch, roundonce.torch
    >>> ids, ones = torch.zeros(5000, dtype=torch.int64), torch.ones(5000, dtype=torch.bfloat16)
    >>> with roundonce.torch.patch():
    ...     torch.zeros(1, dtype=torch.bfloat16).index_put((ids,), ones, accumulate=True).item()  # not 256
    4992.0
    """
    wanted = Coverage.of(float32=float32, matmul=matmul)
    torch_private.require(*torch_private.FOR_PATCH)
    with contextlib.ExitStack() as stack:
        stack.enter_context(resumed())
        for part in [_sums, *[_float32] * wanted.float32, *[_products] * wanted.matmul]:
            stack.enter_context(part.held_by(stack))
        yield
