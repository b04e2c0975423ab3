"""Experts, recurrent layers, Fourier transforms and the CTC loss under `reproducible`."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from support import assert_same_bits
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import roundonce as ro
from roundonce._ops import fourier
from roundonce._ops.roots_of_unity import roots_of_unity
from roundonce.torch import paused, reproducible


@pytest.fixture(scope="module", autouse=True)
def _block():
    with reproducible():
        yield


def normal(*shape, dtype=torch.float32):
    values = torch.from_numpy(np.random.default_rng(shape).standard_normal((*shape, 2)))
    return (torch.view_as_complex(values) if dtype.is_complex else values[..., 0]).to(dtype).contiguous()


def outcome(function, *inputs, others=()):
    """Return the results, and then the gradients."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    results = [each for each in tree_leaves(function(*inputs)) if getattr(each, "requires_grad", False)]
    grads = [
        normal(*each.shape, dtype=torch.complex64 if each.is_complex() else torch.float32) for each in results
    ]
    grads = [grad.to(each.dtype) for grad, each in zip(grads, results, strict=True)]
    return [*results, *torch.autograd.grad(results, [*inputs, *others], grads)]


def assert_as_near_as_stock(function, x, times):
    ours = outcome(function, x)
    with paused():
        theirs, truths = (
            outcome(function, x),
            outcome(function, x.to(torch.promote_types(x.dtype, torch.float64))),
        )
        for own, their, truth in zip(ours, theirs, truths, strict=True):
            assert (own.shape, own.dtype) == (their.shape, their.dtype)
            assert (own - truth).norm() <= times * max((their - truth).norm(), 2**-25 * truth.norm())


@pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_each_group_is_a_product_of_its_own(ranks):
    a, b = (
        normal(*[3] * (rank - 2), *shape).bfloat16()
        for rank, shape in zip(ranks, [(8, 16), (16, 8)], strict=True)
    )
    ends = torch.tensor([3, 3, 7], dtype=torch.int32) if 2 in ranks else None
    parts = list(enumerate([slice(0, 3), slice(3, 3), slice(3, 7)]))

    def one_by_one(a, b):
        if ranks == (2, 3):
            return torch.cat([*[a[part] @ b[at] for at, part in parts], a.new_zeros(1, 8)])
        if ranks == (3, 2):
            return torch.cat([*[a[at] @ b[:, part] for at, part in parts], a.new_zeros(8, 1)], 1)
        return a @ b if ends is None else torch.stack([a[:, part] @ b[part] for _, part in parts])

    for right in b, b.mT.contiguous().mT:
        assert_same_bits(
            tuple(outcome(lambda a, b: torch._grouped_mm(a, b, ends), a, right)),
            tuple(outcome(one_by_one, a, b)),
        )
    with pytest.raises(RuntimeError, match=r"(?i)offset"):
        torch._grouped_mm(a, b, torch.tensor([1]))
    for bad in [[5, 3, 7], [-1, 3, 7], [3, 3, 17]] * (ends is not None):
        with pytest.raises(RuntimeError, match="offs must ascend"):
            torch._grouped_mm(a, b, torch.tensor(bad, dtype=torch.int32))


def test_counts_and_weights_are_summed_exactly():
    x = torch.tensor([0.0] * 300 + [1, 2, 2, 3, -1, math.nan]).bfloat16()
    assert torch.histc(x, 3, 0, 2).tolist() == [300, 1, 2]
    assert torch.histc(torch.tensor([-3e38, 1, 3e38]), 2).tolist() == [1, 2]
    weights = torch.tensor([2.0**40, 1, -(2.0**40)])
    assert torch.histogram(torch.ones(3), 1, weight=weights).hist.tolist() == [1]
    assert torch.zeros(3).long().bincount(weights, 2).tolist() == [1, 0]
    with pytest.raises(RuntimeError, match="finite"):
        torch.histc(x)


@pytest.mark.parametrize("function", [torch.cummax, torch.cummin])
def test_a_running_extreme_takes_the_last_of_its_ties(function):
    x = torch.tensor([[0.0, -0.0, 1, -1, 1, -1, math.nan, 5, math.nan], [-math.inf, math.inf] * 4 + [0]])
    with paused():
        expected = tuple(function(x.T, 0))
    assert_same_bits(tuple(function(x.T, 0)), expected)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_a_recurrent_layer_means_what_pytorchs_does(kind, options, is_packed):
    torch.manual_seed(0)
    layer, x = kind(3, 4, 2, batch_first=True, bidirectional=True, **options), normal(3, 4, 3)

    def run(x):
        return layer(nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1], True, False) if is_packed else x)

    found = outcome(run, x, others=[*layer.parameters()])
    with paused():
        torch.testing.assert_close(found, outcome(run, x, others=[*layer.parameters()]))
    with torch.inference_mode():
        assert_same_bits(
            layer(x[0, :2])[0] if is_packed else layer(x[0])[0],
            nn.utils.rnn.unpack_sequence(run(x)[0])[0] if is_packed else found[0][0].detach(),
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, None])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_has_the_same_bits_with_no_gradient(kind, dtype):
    torch.manual_seed(0)
    layer, x = kind(3, 33).to(dtype), 4 * normal(4, 9, 3).to(dtype)
    with torch.autocast("cpu", enabled=dtype is None):
        expected = tuple([each.detach() for each in tree_leaves(layer(x))])
        with torch.no_grad():
            assert_same_bits(tuple(tree_leaves(layer(x))), expected)


def test_packed_sizes_must_fit_the_data():
    with pytest.raises(RuntimeError, match="batch_sizes"):
        nn.GRU(3, 4)(nn.utils.rnn.PackedSequence(normal(3, 3), torch.tensor([1, 2])))


def test_the_roots_of_unity_are_accurate_and_exact_where_they_can_be():
    cos, sin = roots_of_unity(np.arange(12), 12)
    assert (cos[[0, 2, 3, 4, 6, 8, 9, 10]] * 2).tolist() == [2, 1, 0, -1, -2, -1, 0, 1]
    assert sin.tolist() == np.roll(cos, 3).tolist()
    pi = Fraction(314159265358979323846264338327950288, 10**35)
    for step, found in enumerate(roots_of_unity(np.arange(67), 67).T):
        terms = [(2 * pi * step / 67) ** n / math.factorial(n) * (-1) ** (n // 2) for n in range(50)]
        assert max(abs(Fraction(found[odd]) - sum(terms[odd::2])) for odd in (0, 1)) < 2**-53


# One stage, a large prime's, several, and a chirp.
@pytest.mark.parametrize("length", [1, 2, 15, 127, 400, 4096, 131, 2 * 1009])
def test_a_transform_is_as_accurate_as_pytorchs(length):
    assert_as_near_as_stock(torch.fft.rfft, normal(3, length), 4)
    assert_as_near_as_stock(lambda x: torch.fft.ifft(x.conj()), normal(3, length, dtype=torch.complex64), 4)
    assert_as_near_as_stock(lambda x: torch.fft.irfft(x, length), normal(3, length, dtype=torch.complex64), 4)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63 or np.__version__ < "2", reason="no wider transform")
@pytest.mark.parametrize("length", [14, 15, 400, 131])
def test_a_transform_of_float64_is_as_accurate_as_pytorchs(length):
    x = normal(3, length, dtype=torch.complex128)
    truth, own = np.fft.fft(x.numpy().astype(np.clongdouble)), torch.fft.fft(x).numpy()
    with paused():
        assert np.linalg.norm(own - truth) <= 4 * np.linalg.norm(torch.fft.fft(x).numpy() - truth)


@pytest.mark.parametrize("norm", ["forward", "backward", "ortho"])
@pytest.mark.parametrize("name", ["fftn", "rfftn", "ifftn", "irfftn", "hfftn", "ihfftn"])
def test_several_axes_and_every_norm(name, norm):
    x = normal(5, 3, 6, dtype=torch.float32 if name in ("fftn", "rfftn", "ihfftn") else torch.complex64)
    assert_as_near_as_stock(lambda x: getattr(torch.fft, name)(x, (7, 4), (2, 0), norm), x, 4)
    for axes in (1, 2), (0, 2), (0,):
        found = getattr(torch.fft, name)(x, None, axes)
        with paused():
            assert found.stride() == getattr(torch.fft, name)(x, None, axes).stride()


@pytest.mark.parametrize("length", [70, 262])
def test_a_row_has_the_same_spectrum_alone_and_in_any_block(length, monkeypatch):
    x = normal(5, length)
    together = torch.view_as_real(torch.fft.rfft(x))
    assert not together[:, [0, -1], 1].any()
    assert_same_bits(torch.view_as_real(torch.fft.rfft(x[3])), together[3])
    assert_same_bits(torch.view_as_real(torch.vmap(torch.fft.rfft)(x)), together)
    monkeypatch.setattr(fourier, "_BLOCK", 2 * length)
    assert_same_bits(torch.view_as_real(torch.fft.rfft(x.T.contiguous().T)), together)


def test_torch_func_finds_the_gradient_that_autograd_does():
    def total(x):
        return torch.fft.irfft(torch.stft(x, 4, window=torch.ones(4), return_complex=True)).square().sum()

    x = normal(12).requires_grad_()
    assert_same_bits(torch.func.grad(total)(x).detach(), torch.autograd.grad(total(x), x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_spectrogram_and_its_inverse(dtype):
    def there_and_back(x):
        window = torch.hann_window(40, dtype=x.real.dtype)
        spectra = torch.stft(x, 40, 16, window=window, return_complex=True)
        return spectra, torch.istft(spectra, 40, 16, window=window, return_complex=x.is_complex())

    assert_as_near_as_stock(there_and_back, normal(2, 300, dtype=dtype), 4)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_a_window_is_pytorchs_but_for_rounding(name):
    window = getattr(torch, f"{name}_window")
    for arguments in itertools.product([1, 9], [False, True]):
        found = window(*arguments)
        with paused():
            torch.testing.assert_close(found, window(*arguments))


@pytest.mark.parametrize("beta", [0, 0.5, -5, 12, 50, 700])
def test_the_kaiser_window_is_accurate(beta):
    found = torch.kaiser_window(33, False, beta, dtype=torch.float64).numpy()
    np.testing.assert_allclose(found, np.kaiser(33, beta), rtol=2**-50 * (2 + abs(beta)))


TARGETS = torch.tensor([[1, 1, 2, 0], [2, 1, 9, 9], [0, 0, 0, 0], [1, 1, 1, 1], [9, 9, 9, 9]])
TIMES, COUNTS = [40, 17, 9, 6, 0], [4, 2, 0, 4, 0]  # the fourth has too little time


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_ctc_loss_is_as_accurate_as_pytorchs(reduction):
    scores, joined = normal(40, 5, 4).log_softmax(2), torch.tensor([1, 1, 2, 0, 2, 1, 1, 1, 1, 1]).int()

    def loss(scores, targets=TARGETS, lengths=(TIMES, COUNTS)):
        return functional.ctc_loss(scores, targets, *lengths, 3, reduction, zero_infinity=True)

    assert_as_near_as_stock(loss, scores, 1.5)
    assert_same_bits(loss(scores, joined, map(torch.tensor, (TIMES, COUNTS))), loss(scores))


def test_a_rows_ctc_loss_is_the_same_alone_and_infinite_if_no_path_fits():
    scores = normal(40, 5, 4).log_softmax(2).requires_grad_()
    losses = functional.ctc_loss(scores, TARGETS, TIMES, COUNTS, 3, "none")
    alone = functional.ctc_loss(scores[:17, 1], TARGETS[1, :2], [17], [2], 3, "none")
    grads = [torch.autograd.grad(each.sum(), scores)[0] for each in (losses, alone)]
    assert_same_bits((losses[1].detach(), grads[0][:, 1]), (alone.detach(), grads[1][:, 1]))
    assert losses[3] == math.inf
    assert grads[0][:6, 3].isnan().all()
    assert not grads[0][6:, 3].any()
    with pytest.raises(RuntimeError, match="not among the 4 classes"):
        functional.ctc_loss(scores, TARGETS, TIMES, [4] * 5)
    with pytest.raises(RuntimeError, match="input_lengths must be at most"):
        functional.ctc_loss(scores, TARGETS, [len(scores) + 1] * 5, [1] * 5)


def test_the_reference_takes_a_chirp_to_the_same_bits():
    x = normal(131)
    with ro.use(backend="reference"):
        expected = torch.view_as_real(torch.fft.rfft(x))
    assert_same_bits(torch.view_as_real(torch.fft.rfft(x)), expected)
