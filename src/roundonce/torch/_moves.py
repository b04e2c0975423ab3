"""The kernels that do no arithmetic on floats, and so have no error and no sum within them."""

from roundonce.torch import _operators

_MAKING = """
    empty_like new_empty new_empty_strided new_full new_ones new_zeros full_like ones_like zeros_like fill
    zero _new_zeros_with_same_feature_meta empty full ones zeros eye scalar_tensor empty_strided
"""
_COPYING = """
    copy _copy_from _to_copy clone _lazy_clone lift set resize resize_as _unsafe_view unsafe_split
    _pin_memory unsafe_split_with_sizes record_stream cat stack _stack _chunk_cat repeat repeat_interleave
    flip roll rot90 tril triu block_diag diag_embed constant_pad_nd im2col pixel_shuffle pixel_unshuffle
    channel_shuffle select_backward slice_backward diagonal_backward select_scatter slice_scatter
    diagonal_scatter as_strided_scatter _pack_padded_sequence _to_sparse _coalesced sparse_mask
    copy_sparse_to_sparse _foreach_copy _foreach_zero
    _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc
"""
_CHOOSING = """
    embedding index _unsafe_index index_select index_copy index_fill gather take masked_select masked_fill
    masked_scatter masked_scatter_backward where sort topk kthvalue mode median nanmedian max min amax amin
    aminmax maximum minimum fmax fmin cummax cummin _cummax_helper _cummin_helper clamp clamp_min clamp_max
    relu threshold threshold_backward hardtanh hardtanh_backward nan_to_num nextafter abs neg sign sgn
    copysign max_pool2d_with_indices max_pool3d_with_indices _unique _unique2 unique_dim unique_consecutive
"""
_ASKING = """
    eq ne lt le gt ge equal allclose all any isnan isinf isposinf isneginf signbit isin argmax argmin
    nonzero count_nonzero searchsorted bucketize logical_and logical_or logical_not logical_xor
    _local_scalar_dense _assert_async _assert_tensor_metadata _fused_sdp_choice _has_same_storage_numel
    is_same_size is_set_to is_pinned is_coalesced _nnz sparse_dim dense_dim
"""
_NAMES = frozenset(f"{_MAKING} {_COPYING} {_CHOOSING} {_ASKING}".split())


def is_move(name: str) -> bool:
    label = _operators.label(name).removesuffix("_")
    return name.startswith("aten::") and (label in _NAMES or label.endswith("_copy"))
