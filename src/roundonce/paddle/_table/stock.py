"""What is known of Paddle's own kernels, and our names for them in profiles."""

from roundonce._core.formulas import FUNCTIONS
from roundonce.paddle._table.entries import Entry, Stock, entries

_MOVES = """
assign assign_out assign_value copy copy_to share_data reshape view_shape view_dtype view_slice flatten
squeeze unsqueeze transpose slice strided_slice split split_with_num unbind unstack stack concat tril triu
flip roll full full_like empty_like zeros_like ones_like fill numel shape shape64 getitem.view
"""
_RANDOM = """
dropout rrelu gumbel_softmax bernoulli poisson multinomial exponential uniform_inplace gaussian_inplace random
"""
_WIDENED = """
concat where masked_fill tril triu diag diag_embed unstack meshgrid pad pad3d crop scatter scatter_nd_add
put_along_axis fill_diagonal

max min amax amin argmax argmin topk max_with_index min_with_index cummax cummin kthvalue median nonzero
multinomial isclose allclose equal_all searchsorted unique

abs sign clip maximum minimum fmax fmin heaviside floor ceil round rint trunc remainder floor_divide
trunc_divide copysign lerp asin acos atan atan2 asinh acosh atanh lgamma digamma stanh

relu6 prelu softsign softshrink hardshrink hardtanh tanh_shrink thresholded_relu

sigmoid_cross_entropy_with_logits bce_loss nll_loss kldiv_loss log_loss label_smooth clip_by_norm
"""

# A kernel whose row in the chips' lists is not a profile's row is left out, though we may compute it.
_SAME = """
cast sum mean cumsum var std embedding index_add tile softmax log_softmax bmm logsumexp layer_norm rms_norm
gelu silu
"""
_PROFILED = {name: name for name in (*_SAME.split(), *FUNCTIONS)} | {
    "attention": "scaled_dot_product_attention",
    "conv": "conv2d conv3d",
    "conv_transpose": "conv2d_transpose",
    "cross_entropy": "cross_entropy cross_entropy_with_softmax",
    "index_put": "index_put setitem_",
    "matmul": "matmul linear",
    "norm": "p_norm",
    "pow": "pow elementwise_pow",
    "set_value": "set_value set_value_with_tensor setitem_.view",
    "vecdot": "dot",
}

TABLE = [
    *entries(_MOVES, Entry(stock=Stock.ROUNDS_NOTHING)),
    *entries(_RANDOM, Entry(stock=Stock.IS_RANDOM)),
    *entries(_WIDENED, Entry(stock=Stock.WIDENS)),
    *[row for ours, theirs in _PROFILED.items() for row in entries(theirs, Entry(operator=ours))],
]
