"""Our names for PyTorch's operators, as profiles have them."""

from roundonce.torch._table.entries import Entry, entries

_SAME = """
    cos cumsum embedding erf exp expm1 gelu index_add log log1p logsumexp mean pow rms_norm rsqrt scatter_add
    sigmoid silu sin sqrt sum tanh
"""
_NAMES = {name: name for name in _SAME.split()} | {
    "attention": "scaled_dot_product_attention",
    "conv": "convolution",
    "cross_entropy": "cross_entropy_loss",
    "embedding_bag": "_embedding_bag _embedding_bag_forward_only",
    "index_put": "index_put _index_put_impl _unsafe_index_put",
    "layer_norm": "native_layer_norm",
    "log_softmax": "_log_softmax",
    "matmul": "mm bmm mv addmm addbmm baddbmm addmv _addmm_activation _int_mm _scaled_mm",
    "norm": "norm linalg_vector_norm",
    "softmax": "_softmax _safe_softmax",
    "std": "std std_mean",
    "tile": "repeat",
    "var": "var var_mean",
    "vecdot": "dot vdot linalg_vecdot",
}
TABLE = [row for ours, theirs in _NAMES.items() for row in entries(theirs, Entry(operator=ours))]
