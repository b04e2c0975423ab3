"""Meeting calls before torch.func does, since its transforms would split them up in their own ways."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import call_kernel, dispatch_key, is_mapped, operator_names
from roundonce._modes.lowering import Lowering, UncoveredError
from roundonce._ops.products import Matmul
from roundonce.torch import _operators
from roundonce.torch._dispatcher import REPRODUCIBLE, Override, Proceed, seen_by
from roundonce.torch._reproducible.catalogue import lowered
from roundonce.torch._table.operands import FLOATS, float_name
from roundonce.torch._whole import applied

# Composite operators that call one of ours. We spell them out, so that their parts come before a transform.
_LEADING_TO_OURS = """
    _batch_norm_impl_index _convolution_mode adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d inner kl_div linalg_matmul
    linalg_matrix_power log_sigmoid matrix_power nll_loss_nd prelu
    linalg_matrix_norm linalg_norm norm_except_dim pairwise_distance triplet_margin_loss
    rnn_relu_cell rnn_tanh_cell selu selu_ special_exp2 special_erfinv special_logit special_xlogy
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh special_digamma special_erfc special_gammainc
    special_gammaincc special_gammaln special_i0 special_multigammaln special_polygamma special_psi
    special_sinc
    fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn fft_irfft fft_irfft2
    fft_irfftn fft_hfft fft_hfft2 fft_hfftn fft_ihfft fft_ihfft2 fft_ihfftn stft istft
    _lu_with_info cross det inverse linalg_cholesky linalg_cond linalg_det linalg_eigh linalg_eigvalsh
    linalg_inv linalg_lu_factor linalg_matrix_rank linalg_pinv linalg_slogdet
    linalg_solve linalg_solve_ex linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve logdet lu_solve
    matrix_exp nuclear_norm orgqr pinverse qr slogdet svd
"""
# vmap's own rules for these kernels round between their steps.
_SPLIT_BY_VMAP = """
    addbmm addmm addmv baddbmm native_layer_norm native_layer_norm_backward nll_loss2d_backward
    nll_loss2d_forward nll_loss_backward nll_loss_forward
"""
_RANKS = {"aten::addmm": (2, 2), "aten::addmv": (2, 1), "aten::baddbmm": (3, 3)}  # of their factors


def _spelled_out(name: str) -> Override:
    parts = functools.partial(call_kernel, _operators.operator(name), dispatch_key(_operators.COMPOSITE))

    def override(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        return seen_by(REPRODUCIBLE, parts, *args, **keywords)

    return override


class _EachAlone(torch.autograd.Function):
    """Only its rule for vmap ever runs. The transforms further out see the calls that the rule makes."""

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: Lowering, *args: Any) -> Any:
        columns = [
            each.unbind(axis) if isinstance(axis, int) else [each] * info.batch_size
            for each, axis in zip(args, in_dims[1:], strict=True)
        ]
        if not (results := [call(*example) for example in zip(*columns, strict=True)]):
            raise UncoveredError("it is under vmap, with no examples")
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(
            [None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True)]
        ), 0


def _under_vmap(name: str, /, *args: Any, **keywords: Any) -> Any:
    if not any(is_mapped(each) for each in args if isinstance(each, Tensor)) or args[0].dtype not in FLOATS:
        return None
    if name in _RANKS and not keywords:
        add, a, b = args
        float_name(a.dtype, b, add)
        if (a.ndim, b.ndim) == _RANKS[name] and a.shape[:-2] == b.shape[:-2]:
            return applied(Matmul(a, b, add, FLOATS[a.dtype]))
    call = functools.partial(_operators.operator(name), **keywords)
    return seen_by(REPRODUCIBLE, _EachAlone.apply, call, *args)


@functools.cache
def _own() -> dict[str, Override]:
    labels = set(_LEADING_TO_OURS.split())
    leading = [
        name
        for name in operator_names()
        if _operators.label(name) in labels and _operators.is_composite(name)
    ]
    split = [f"aten::{each}" for each in _SPLIT_BY_VMAP.split()]
    return {name: _spelled_out(name) for name in leading} | {
        name: lowered(name, functools.partial(_under_vmap, name)) for name in split
    }


def before_transforms(before_autograd: Mapping[str, Override]) -> dict[str, Override]:
    return {**_own(), **before_autograd}
