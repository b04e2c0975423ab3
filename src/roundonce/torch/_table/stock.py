"""What is known of PyTorch's own kernels, each for a reason in its meaning or its source.

Views need no entry. Nor do composite operators and factories, since we see the calls that they make. What
none of these settles by itself is in `_reproducible/guards.py`.
"""

from roundonce._arrays.torch_private import INDEX_PUT_KERNEL
from roundonce.torch._table.entries import Entry, Stock, entries

_MOVES = Stock.SAME | Stock.ROUNDS_NOTHING
_FILLS = _MOVES | Stock.FILLS | Stock.NARROWS

_KNOWN = {
    # They compute no value.
    """
    _assert_async _assert_scalar _assert_tensor_metadata _coalesced _dimI _dimV _has_same_storage_numel
    _linalg_check_errors _nnz _print _sparse_coo_tensor_with_dims_and_tensors dense_dim is_coalesced is_pinned
    is_same_size is_set_to record_stream resize_as_sparse sparse_dim sparse_resize sparse_resize_and_clear
    """: _MOVES | Stock.COMPUTES_NOTHING | Stock.IS_PLUMBING,
    "_to_sparse copy_sparse_to_sparse": _MOVES | Stock.COMPUTES_NOTHING,
    # They allocate, or copy bytes.
    "empty empty_like new_empty new_empty_strided": _FILLS | Stock.IS_PLUMBING,
    """
    _copy_from _lazy_clone _local_scalar_dense _pin_memory _to_copy _unsafe_view clone copy lift
    lift_fresh_copy resize resize_as set unsafe_split unsafe_split_with_sizes
    """: _MOVES | Stock.IS_PLUMBING,
    "_fused_sdp_choice empty_strided": Stock.ROUNDS_NOTHING | Stock.IS_PLUMBING,
    # They move, repeat or select elements.
    """
    _chunk_cat _conj_physical _copy_from_and_resize _pack_padded_sequence _reshape_copy _resize_output _stack
    _unsafe_index _unsafe_masked_index alias_copy as_strided as_strided_copy as_strided_scatter block_diag cat
    channel_shuffle complex conj_physical constant_pad_nd detach detach_copy diag_embed diagonal_backward
    diagonal_copy diagonal_scatter embedding expand_copy flip gather im2col index index_select masked_scatter
    masked_scatter_backward masked_select narrow_copy native_channel_shuffle permute_copy pixel_shuffle
    pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave
    replication_pad1d replication_pad2d replication_pad3d roll rot90 select_backward select_copy
    select_scatter slice_backward slice_copy slice_scatter split_copy split_with_sizes_copy squeeze
    squeeze_copy stack t t_copy take transpose transpose_copy tril triu unbind_copy unfold_copy unsqueeze
    unsqueeze_copy view_copy
    """: _MOVES,
    """
    _efficientzerotensor _new_zeros_with_same_feature_meta eye fill full full_like index_fill masked_fill
    nan_to_num new_full new_ones new_zeros ones ones_like scalar_tensor scatter.value scatter.value_out
    scatter_.value tril_indices triu_indices zero zeros zeros_like
    """: _FILLS,
    # They are exact. The documentation promises the first of equal extremes, as the pooling loops take.
    """
    __ilshift__ __irshift__ __lshift__ __rshift__ _is_all_true _is_any_true adaptive_max_pool2d
    adaptive_max_pool3d all any argmax argmin bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor bucketize ceil count_nonzero eq equal floor frac gcd ge gt heaviside isin
    isinf isnan isneginf isposinf lcm le logical_and logical_not logical_or logical_xor lt ne neg nextafter
    nonzero nonzero_static round.default round.out round_.default searchsorted sign trunc unique_consecutive
    where
    """: _MOVES | Stock.NARROWS,
    # They choose among their operands, but ties, zeros or NaNs may depend on an order.
    """
    _aminmax amax amin aminmax clamp clamp_max clamp_min copysign fmax fmin hardtanh max maximum median min
    minimum relu threshold
    """: Stock.ROUNDS_NOTHING | Stock.NARROWS,
    """
    _cummax_helper _cummin_helper _foreach_copy _foreach_zero _to_sparse_bsc _to_sparse_bsr _to_sparse_csc
    _to_sparse_csr _unique _unique2 abs allclose cummax cummin hardtanh_backward index_copy kthvalue
    max_pool2d_with_indices max_pool3d_with_indices mode nanmedian sgn signbit sort sparse_mask
    threshold_backward topk unique_dim
    """: Stock.ROUNDS_NOTHING,
    INDEX_PUT_KERNEL: Stock.NARROWS,
    # Loss scaling takes one IEEE multiplication for each element, with no sum to fuse it with.
    "_amp_foreach_non_finite_check_and_unscale _amp_update_scale": Stock.SAME,
    # Their source only calls other operators, which we see.
    """
    _safe_softmax _unsafe_index_put allclose deg2rad dist index_put log_softmax normal.float_float_out
    normal.out normal_functional rad2deg rand rand_like randint randint_like randn randn_like softmax
    _unsafe_masked_index_put_accumulate
    """: Stock.SAME,
    # Integer arithmetic wraps, so it has no order.
    """
    _int_mm addbmm addmm addmv addr baddbmm bincount bmm cumprod dot index_add index_reduce linalg_cross mm mv
    nansum prod scatter.reduce scatter.value_reduce scatter_.reduce scatter_.value_reduce scatter_add
    scatter_reduce trace unique_dim unique_dim_consecutive vdot
    """: Stock.SAME_ON_INTEGERS,
}
TABLE = [row for names, stock in _KNOWN.items() for row in entries(names, Entry(stock=stock))]
