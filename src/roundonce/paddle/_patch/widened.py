"""Calls for which we have no operator and Paddle no 16-bit kernel: its float32 one runs, and we round."""

from typing import Any

import paddle
from paddle import Tensor

import roundonce as ro
from roundonce.paddle._calls import HALVES, Call, has_kernel, lacks_gradient, mapped
from roundonce.paddle._patch.overrides import half_type

_NAMES = """
concat where masked_fill tril triu diag diag_embed unstack meshgrid pad pad3d crop scatter scatter_nd_add
put_along_axis fill_diagonal

max min amax amin argmax argmin topk max_with_index min_with_index cummax cummin kthvalue median nonzero
multinomial isclose allclose equal_all searchsorted unique

abs sign clip maximum minimum fmax fmin heaviside floor ceil round rint trunc remainder floor_divide
trunc_divide copysign lerp asin acos atan atan2 asinh acosh atanh lgamma digamma stanh

relu6 prelu softsign softshrink hardshrink hardtanh tanh_shrink thresholded_relu

sigmoid_cross_entropy_with_logits bce_loss nll_loss kldiv_loss log_loss label_smooth clip_by_norm
"""


def widened(call: Call, dtype: str | None = None) -> Any:
    """`dtype` is the results', if the operands are not to decide it."""
    dtype = dtype or half_type(*call.tensors())
    wide = call.with_tensors(lambda each: ro.cast(each, "float32") if each.dtype in HALVES else each)

    def narrowed(result: Any) -> Any:
        is_wide = isinstance(result, Tensor) and result.dtype == paddle.float32
        return ro.cast(result, dtype) if is_wide else result

    return mapped(narrowed, wide.run())


def _if_lacking(call: Call) -> Any:
    like = next(each for each in call.tensors() if each.dtype in HALVES)
    if has_kernel(call.name, like) and not (call.is_tracked() and lacks_gradient(call.name, like)):
        raise TypeError("Paddle has the kernels")
    return widened(call)


OVERRIDES = dict.fromkeys(_NAMES.split(), _if_lacking)
