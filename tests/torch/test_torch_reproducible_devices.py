"""What PyTorch chooses by device is chosen in one way under `reproducible`. The GPU's tensors are fake."""

import math
import sys

import pytest
import torch
from support import assert_same_bits
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.optim import swa_utils
from torch.utils._python_dispatch import TorchDispatchMode

from roundonce._arrays.torch_private import FOREACH_DEVICES, has_kernel, operator_names
from roundonce.torch import _operators, fingerprint, paused, reproducible
from roundonce.torch._reproducible import autocasting
from roundonce.torch._table import TABLE, cells

LOWER = torch.bfloat16
# Each takes a matrix of the lower type, and one of float32.
CALLS = {
    **{name: lambda x, y, name=name: getattr(x, name)() for name in ("exp", "log1p", "rsqrt", "norm")},
    **{name: lambda x, y, name=name: getattr(x, name)() for name in ("tanh", "sqrt", "mean", "std", "trace")},
    **{
        name: lambda x, y, name=name: getattr(x, name)(0)
        for name in ("softmax", "cumsum", "logsumexp", "sum")
    },
    "total": lambda x, y: x.sum(),
    "told": lambda x, y: x.softmax(0, LOWER),
    "power": lambda x, y: x**2,
    "quotient": lambda x, y: 1 / x,
    "double": lambda x, y: y.double() @ y.double(),
    "linear": lambda x, y: functional.linear(y, y, y.select(0, 0)),
    "mv": lambda x, y: y.mv(y.select(0, 0)),
    "outer einsum": lambda x, y: torch.einsum("ij,ij->ij", y, y),
    "dot": lambda x, y: x.select(0, 0).dot(y.select(0, 0)),
    "addcmul": lambda x, y: x.addcmul(x, x),
    "index_put": lambda x, y: x.index_put((y.select(0, 0).long() * 0,), y),
    "conv1d": lambda x, y: functional.conv1d(y.view(1, 4, 4), y.view(4, 4, 1), padding="same"),
    "layer_norm": lambda x, y: functional.layer_norm(x, [4]),
    "group_norm": lambda x, y: functional.group_norm(x, 2),
    "softplus": lambda x, y: functional.softplus(x),
    "normalize": lambda x, y: functional.normalize(x),
    "cross_entropy": lambda x, y: functional.cross_entropy(x, y.select(0, 0).long() * 0),
    "reflect": lambda x, y: functional.pad(x, (1, 1), "reflect"),
    "max_pool3d": lambda x, y: functional.max_pool3d(x.view(1, 1, 4, 4), 1),
    "avg_pool3d": lambda x, y: functional.avg_pool3d(x.view(1, 1, 4, 4), 1),
    "cat": lambda x, y: torch.cat([x, x.half()]),
    "foreach": lambda x, y: torch._foreach_exp([x])[0],
}


def types_under_autocast(device):
    x, y = torch.ones(4, 4, dtype=LOWER, device=device), torch.ones(4, 4, device=device)
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, LOWER)
    torch.set_autocast_enabled(device, True)  # `torch.autocast` would look for a GPU
    try:
        return {name: call(x, y).dtype for name, call in CALLS.items()}
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


@pytest.fixture(scope="module")
def on_cuda():
    with FakeTensorMode():
        return types_under_autocast("cuda")


@pytest.fixture(scope="module", autouse=True)
def _block(on_cuda):
    """PyTorch's default is `foreach` on the devices of a list, so put the CPU on it."""
    with pytest.MonkeyPatch.context() as patch:
        for module in sys.modules["torch.optim.optimizer"], swa_utils:
            patch.setattr(module, FOREACH_DEVICES, lambda: ["cpu"])
        patch.setattr(_operators, "device_types", lambda: ["cpu", "cuda"])
        with reproducible():
            yield


def test_autocast_picks_cudas_types(on_cuda):
    assert types_under_autocast("cpu") == on_cuda


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the list is that release's")
def test_every_operator_that_cuda_casts_has_a_rule():
    listed = {
        name for name in operator_names() if name.startswith("aten::") and has_kernel(name, "AutocastCUDA")
    }
    assert {name for name in listed - autocasting._POLICIES.keys() if "cudnn" not in name} == set()


def test_a_pause_has_the_devices_own_autocast():
    x = torch.ones(2, 2, 2, 2)
    with torch.autocast("cpu", LOWER), paused():
        found = x.to(LOWER).exp(), functional.max_pool3d(x.to(LOWER), 1), torch.einsum("abij,abjk", x, x)
    assert [each.dtype for each in found] == [LOWER, torch.float32, LOWER]


@pytest.mark.parametrize(("cache_enabled", "expected"), [(True, 1), (False, 1 + 2**-9)])
def test_a_weights_uses_share_one_cast_until_autocast_ends(cache_enabled, expected):
    weight = torch.ones(1, 1, requires_grad=True)
    for value in 1, 2:
        with torch.autocast("cpu", LOWER, cache_enabled=cache_enabled):
            with torch.no_grad():
                assert weight @ weight == value**2
            uses = [weight @ torch.tensor([[each]]) for each in (1.0, 2**-9)]
        assert torch.autograd.grad(uses, weight)[0] == expected
        weight.data += 1


def trained(kind, averaging=None, **form):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(9, 30, dtype=each) for each in (LOWER, torch.float32)])
    optimiser, average = (
        kind(model.parameters(), lr=0.1, weight_decay=0.3, **form),
        swa_utils.AveragedModel(model, **averaging or {}),
    )
    for _ in range(7):
        for each in model.parameters():
            each.grad = torch.randn_like(each)
        optimiser.step()
        average.update_parameters(model)
    return fingerprint(model), fingerprint(average)


@pytest.mark.parametrize("name", ["Adagrad", "NAdam", "RAdam", "ASGD", "Adafactor"])
def test_an_optimiser_takes_its_plain_form_unless_told(name):
    kind = getattr(torch.optim, name)
    assert trained(kind)[0] == trained(kind, foreach=False)[0] != trained(kind, foreach=True)[0]


def test_an_average_takes_its_plain_form():
    found = trained(torch.optim.SGD)[1]
    assert found == trained(torch.optim.SGD, {"avg_fn": swa_utils.get_swa_avg_fn()})[1]
    assert found != trained(torch.optim.SGD, {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()})[1]


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_clippings_two_forms_agree(order):
    found = set()
    for foreach in False, True:
        torch.manual_seed(0)
        weights = [torch.zeros(50, dtype=each, requires_grad=True) for each in (LOWER, torch.float32, LOWER)]
        for each in weights:
            each.grad = torch.randn_like(each)
        norm = nn.utils.clip_grad_norm_(weights, 0.3, order, foreach=foreach)
        found.add(fingerprint(norm, [each.grad for each in weights]))
    assert len(found) == 1


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        self.names += [str(operator)] * (operator.namespace != "prim")
        return operator(*args, **(keywords or {}))


@pytest.mark.parametrize("gates", [3, 4])
def test_a_recurrent_cell_makes_the_same_calls_on_a_gpu(gates, monkeypatch):
    monkeypatch.setattr(cells, "linear", lambda x, weight, bias: x.mm(weight.t()))  # ours needs memory
    found = []
    for device in "cpu", "cuda":
        with FakeTensorMode(), torch.no_grad():
            x, weight = torch.ones(2, 5, device=device), torch.ones(5 * gates, 5, device=device)
            cell, state = (torch.gru_cell, x) if gates == 3 else (torch.lstm_cell, [x, x])
            with Calls() as calls:
                cell(x, state, weight, weight)
        found.append(calls.names)
    assert found[0] == found[1] != []


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)])
def test_a_recurrent_layer_makes_the_same_calls_on_a_gpu(name, gates, monkeypatch):
    monkeypatch.setattr(cells, "linear", lambda x, weight, bias: x.new_ones(*x.shape[:-1], len(weight)))
    found = []
    for device in "cpu", "cuda":
        with FakeTensorMode(), torch.no_grad():
            x, weight = torch.ones(2, 3, 5, device=device), torch.ones(5 * gates, 5, device=device)
            with Calls() as calls:
                getattr(torch, name)(
                    x, [x, x] if gates == 4 else x, [weight] * 4, False, 1, 0, True, True, False
                )
        found.append(calls.names)
    assert found[0] == found[1] != []


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_a_recurrent_cell_means_what_pytorchs_does(kind):
    torch.manual_seed(0)
    cell, x = kind(5, 4), torch.randn(3, 5)
    with paused():
        expected = cell(x, cell(x))
    found = cell(x, cell(x))
    with paused():
        torch.testing.assert_close(found, expected)
    with pytest.raises(RuntimeError, match="inconsistent input_size"):
        cell(x.T)


def test_a_window_of_minus_infinity_takes_its_first_index():
    x = torch.full((1, 2, 4, 4), -math.inf)
    x[0, 1, 3, 3] = 1

    def as_cudas_channels_last(*args):
        values, indices = torch.ops.aten.max_pool2d_with_indices(*args)
        return values, indices.masked_fill(values == -math.inf, 0)

    _, indices = TABLE["max_pool2d_with_indices"].kernel(as_cudas_channels_last, x, [2, 2])
    assert indices.flatten().tolist() == [0, 2, 8, 10, 0, 2, 8, 15]


def test_pooling_one_axis_takes_the_first_of_two_zeros_with_or_without_a_gradient():
    x = torch.tensor([[0.0, -0.0, -0.0, 0.0]])
    for each in x, x.clone().requires_grad_():
        assert_same_bits(functional.max_pool1d(each, 2).detach(), x[:, ::2])
