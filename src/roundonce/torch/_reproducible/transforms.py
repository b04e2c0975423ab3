"""Meeting calls before torch.func does, since its transforms would split them up in their own ways."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import call_kernel, dispatch_key, innermost_transform, operator_names
from roundonce._ops.products import Matmul
from roundonce.torch import _operators
from roundonce.torch._dispatcher import REPRODUCIBLE, StandIn, seen_by
from roundonce.torch._reproducible.operands import FLOATS, one_type
from roundonce.torch._reproducible.refusing import UncoveredError
from roundonce.torch._reproducible.routing import routed
from roundonce.torch._whole import applied

# Composite operators that call one of ours. We spell them out, so that their parts come before a transform.
_LEADING_TO_OURS = """
    _batch_norm_impl_index _convolution_mode adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d gru gru_cell inner instance_norm kl_div
    linalg_matmul linalg_matrix_power log_sigmoid lstm lstm_cell matrix_power prelu rnn_relu rnn_relu_cell
    rnn_tanh rnn_tanh_cell selu selu_ special_erfinv special_exp2 special_log1p special_logit special_xlogy
"""


def _spelled_out(name: str) -> StandIn:
    parts = functools.partial(call_kernel, _operators.operator(name), dispatch_key(_operators.COMPOSITE))

    def stand_in(proceed: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        return seen_by(REPRODUCIBLE, parts, *args, **keywords)

    return stand_in


def _with_addend(
    ranks: tuple[int, int], add: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> Any:
    """vmap would round the product before it adds."""
    if innermost_transform() != "Vmap" or a.dtype not in FLOATS:
        return None
    one_type(a, b, add)
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
        raise UncoveredError("the factors do not fit")
    if alpha != 1 or beta not in (0, 1):
        raise UncoveredError("under vmap, alpha must be 1, and beta 0 or 1")
    return applied(Matmul(a, b, add if beta else torch.zeros_like(add), FLOATS[a.dtype]))


_RANKS = {"aten::addmm": (2, 2), "aten::addmv": (2, 1), "aten::baddbmm": (3, 3)}


@functools.cache
def _own() -> dict[str, StandIn]:
    labels = set(_LEADING_TO_OURS.split())
    leading = [
        name
        for name in operator_names()
        if _operators.label(name) in labels and _operators.is_composite(name)
    ]
    products = {name: routed(name, functools.partial(_with_addend, ranks)) for name, ranks in _RANKS.items()}
    return {name: _spelled_out(name) for name in leading} | products


def before_transforms(before_autograd: Mapping[str, StandIn]) -> dict[str, StandIn]:
    return {**_own(), **before_autograd}
