"""PyTorch's operators that give the same bits everywhere, each for a reason in its meaning or its source.

A name covers every overload, in place too, unless it names one. Views need no entry. Nor do composite
operators and factories, since we see the calls that they make. What none of them settles by itself is in
`guards.py`.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They move, repeat or select elements.
_MOVES = _names("""
    _chunk_cat _conj_physical _copy_from _copy_from_and_resize _lazy_clone _local_scalar_dense
    _pack_padded_sequence _pin_memory _reshape_copy _resize_output _stack _to_copy _unsafe_index
    _unsafe_masked_index _unsafe_view alias_copy as_strided as_strided_copy as_strided_scatter block_diag cat
    channel_shuffle clone complex conj_physical constant_pad_nd copy detach detach_copy diag_embed
    diagonal_backward diagonal_copy diagonal_scatter embedding expand_copy flip gather im2col index
    index_select lift lift_fresh_copy masked_scatter masked_scatter_backward masked_select narrow_copy
    native_channel_shuffle permute_copy pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
    reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d resize
    resize_as roll rot90 select_backward select_copy select_scatter set slice_backward slice_copy
    slice_scatter split_copy split_with_sizes_copy squeeze squeeze_copy stack t t_copy take transpose
    transpose_copy tril triu unbind_copy unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze
    unsqueeze_copy view_copy where
""")
# They write one value, so it does not matter which of two writes comes last.
FILLS = _names("""
    _efficientzerotensor _new_zeros_with_same_feature_meta empty empty_like eye fill full full_like index_fill
    masked_fill nan_to_num new_empty new_empty_strided new_full new_ones new_zeros ones ones_like
    scalar_tensor scatter.value scatter.value_out scatter_.value tril_indices triu_indices zero zeros
    zeros_like
""")
# Their results are exact. The documentation promises the first of equal extremes, as the pooling loops take.
EXACT = _names("""
    __ilshift__ __irshift__ __lshift__ __rshift__ _is_all_true _is_any_true adaptive_max_pool2d
    adaptive_max_pool3d all any argmax argmin bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor bucketize ceil count_nonzero eq equal floor frac gcd ge gt
    heaviside isin isinf isnan isneginf isposinf lcm le logical_and logical_not logical_or logical_xor lt
    ne neg nextafter nonzero nonzero_static round.default
    round.out round_.default searchsorted sign trunc unique_consecutive
""")
# They compute no value.
BOOKKEEPING = _names("""
    _assert_async _assert_scalar _assert_tensor_metadata _coalesced _dimI _dimV _has_same_storage_numel
    _linalg_check_errors _nnz _print _sparse_coo_tensor_with_dims_and_tensors _to_sparse copy_sparse_to_sparse
    dense_dim is_coalesced is_pinned is_same_size is_set_to record_stream resize_as_sparse sparse_dim
    sparse_resize sparse_resize_and_clear
""")
# Loss scaling takes one IEEE multiplication for each element, with no sum to fuse it with.
_ONE_PRODUCT = _names("_amp_foreach_non_finite_check_and_unscale _amp_update_scale")
# Their source only calls other operators, which we see.
_SPELLED_OUT = _names("""
    _safe_softmax _unsafe_index_put allclose deg2rad dist index_put log_softmax normal.float_float_out
    normal.out normal_functional rad2deg rand rand_like randint randint_like randn randn_like softmax
""")

ALLOWED = _MOVES | FILLS | EXACT | BOOKKEEPING | _ONE_PRODUCT | _SPELLED_OUT

# Integer arithmetic wraps, so it has no order. These give integers when all their tensors hold integers.
ON_INTEGERS = _names("""
    _int_mm addbmm addmm addmv addr baddbmm bincount bmm cumprod dot index_add index_reduce linalg_cross mm mv
    nansum prod scatter.reduce scatter.value_reduce scatter_.reduce scatter_.value_reduce scatter_add
    scatter_reduce trace unique_dim unique_dim_consecutive vdot
""")

NAMESPACES = frozenset(["roundonce", "profiler", "fsdp"])  # the last are copies, written in other operators
# Messages between ranks are moves, but for those that reduce, which are allowed on integers.
MESSAGES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")

# This factory computes by itself, unlike the others.
OPAQUE_FACTORY = "kaiser_window"
# These composite operators compute without calling others.
OPAQUE = ("fbgemm_", "_sobol_engine_", "_wrapped_", "quantized_", "_saturate_weight", "_choose_q", "choose_q")
