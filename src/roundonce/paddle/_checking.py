"""Checking Paddle's own calls, and their gradients, against a chip's profile."""

import functools
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from roundonce._arrays.paddle import is_traced
from roundonce._autograd.paddle_graph import on_gradient
from roundonce._core.formulas import FUNCTIONS
from roundonce._core.places import Place
from roundonce._core.shape_dtype import type_name
from roundonce._dispatch import chip
from roundonce.paddle._calls import Call, is_basic

_SAME_NAME = """
cast sum mean cumsum var std embedding index_put index_add tile matmul bmm set_value softmax log_softmax
logsumexp layer_norm rms_norm gelu silu cross_entropy
"""
# A kernel whose row in the chips' lists is not a profile's row is left out, though we may compute it.
_OPERATORS = {
    **{name: name for name in (*_SAME_NAME.split(), *FUNCTIONS)},
    "linear": "matmul",
    "dot": "vecdot",
    "conv2d": "conv",
    "conv3d": "conv",
    "conv2d_transpose": "conv_transpose",
    "p_norm": "norm",
    "elementwise_pow": "pow",
    "set_value_with_tensor": "set_value",
    "cross_entropy_with_softmax": "cross_entropy",
    "scaled_dot_product_attention": "attention",
}


def _operator(call: Call) -> str | None:
    if call.name != "setitem_":
        return _OPERATORS.get(call.kernel)
    return "set_value" if is_basic(call.args[1]) else "index_put"


def _data_type(call: Call, tensors: list[Tensor]) -> str:
    if call.name.startswith("embedding"):
        return type_name(tensors[1])
    named = call.keywords.get("x", call.keywords.get("input"))
    return type_name(named if isinstance(named, Tensor) else tensors[0])


def checked(call: Call, place: Place, compute: Callable[[Call], Any]) -> Any:
    """Check a call before it writes anything, and its gradient whenever that is computed."""
    operator, tensors = _operator(call), call.tensors()
    if not tensors:  # a factory, or a call in a static graph
        for made in call.outputs(returned := compute(call))[:1]:
            chip.check_support(call.kernel, operator, type_name(made), place)
        return returned
    chip.check_support(call.kernel, operator, dtype := _data_type(call, tensors), place)
    returned = compute(call)
    if call.name == "embedding" and call.args[-1] is True:
        operator = "embedding_sparse"
    reached: dict[str, int] = {}

    def check_gradient(position: int, grad: Tensor) -> None:
        if reached.setdefault("first", position) == position:  # several results have one gradient call
            counted = type_name(grad) if operator == "cast" else dtype
            chip.check_support(f"{call.kernel}_grad", operator and f"{operator}_grad", counted, place)

    for position, result in enumerate(call.outputs(returned)):
        if is_traced(result) and not result.is_leaf:
            on_gradient(result, functools.partial(check_gradient, position))
    return returned
