"""Our names for PyTorch's operators, as profiles have them."""

import functools
import re

from roundonce.torch import _operators

_SAME = """
    cos cumsum embedding erf exp expm1 gelu index_add log log1p logsumexp mean pow rms_norm rsqrt scatter_add
    sigmoid silu sin sqrt sum tanh
"""
_OTHERS = {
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
_OURS = {name: name for name in _SAME.split()} | {
    name: ours for ours, theirs in _OTHERS.items() for name in theirs.split()
}

COPIES = ("aten::copy_", "aten::_to_copy")  # casts, if the types differ
# These only allocate, copy bytes or ask about a tensor, so no chip needs a kernel for each type.
_PLUMBING = """
    clone copy _to_copy _copy_from _lazy_clone empty empty_like empty_strided new_empty new_empty_strided
    resize resize_as set lift lift_fresh_copy _unsafe_view unsafe_split unsafe_split_with_sizes _pin_memory
    _local_scalar_dense record_stream is_pinned is_same_size is_set_to is_coalesced _has_same_storage_numel
    _nnz sparse_dim dense_dim _fused_sdp_choice _assert_tensor_metadata
""".split()  # noqa: SIM905


def call(name: str) -> str:
    """Return one name for an operator's overloads and its in-place form."""
    return re.sub("(?<!_)_$", "", _operators.label(name))


@functools.cache
def operator(name: str) -> str | None:
    return _OURS.get(call(name).removeprefix("_foreach_"))


def is_ours(name: str) -> bool:
    return name.startswith("aten::") and operator(name) is not None


@functools.cache
def is_plumbing(name: str) -> bool:
    return call(name) in _PLUMBING


@functools.cache
def gradient(node: str) -> str:
    """Name a node of the autograd graph as Paddle would: MulBackward0 is mul_grad."""
    forward = re.sub(r"Backwards?\d*$", "", node.rpartition("::")[2])
    return f"{re.sub('(?<=[a-z0-9])(?=[A-Z])', '_', forward).lower().removesuffix('_grad')}_grad"
