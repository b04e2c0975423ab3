"""Unchanged models trained under `reproducible`. No machine or release may change a fingerprint here.

`make test-same-bits` runs the tests that are named "recorded" on other processors too.
"""

import io
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import torch_threads
from torch import nn

from roundonce.torch import fingerprint, reproducible

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/same_bits.py")))

RECORDED = {
    "gpt2": "5a29944083c252c8fedfc47be21ed72a09e86cce2b135a5eb61488110e3dce76",
    "llama": "c746bc06bd4cb3de964ce1b264170a35a15ae8e367d81c33e4145d370db50a01",
    "bert": "272e7c6654ec6695e2621061511bc08d83b80c3739b6936965e21815042ba7a2",
    "float32": "a848ba78f88fe33e6e76148332c82fec76a5444aa68de598fab8dd984da09abc",
    "autocast": "0bec0eb63f2d07181a9f2694516f858d46fd2622ada04ea72974caff170c9b88",
    "graph": "b4031886b15ae6a866bb2c8c5ed994d27f8a3e16019f5fad04595b4851d65184",
}
EACH_MODEL = pytest.mark.parametrize("name", example.MODELS)


@pytest.fixture(autouse=True)
def _one_thread_and_no_trace_in_the_random_stream():
    with torch_threads(1), torch.random.fork_rng():
        yield


@EACH_MODEL
def test_the_example_prints_the_recorded_fingerprint(name, capsys):
    example.main(name)
    assert capsys.readouterr().out.splitlines()[-1] == RECORDED[name]


@EACH_MODEL
def test_more_threads_and_resuming_half_way_change_nothing(name):
    half, file = example.STEPS // 2, io.BytesIO()
    with reproducible(), torch_threads(2):
        model, optimizer = example.start(name)
        losses = example.train(model, optimizer, half)
        torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], file)
    with reproducible(), torch_threads(3):
        model, optimizer = example.start(name)
        weights, moments, random_state = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(random_state)
        losses += example.train(model, optimizer, half)
    assert fingerprint(model, optimizer) == RECORDED[name]

    # Stock PyTorch draws other weights, batches and dropout, so only the size of the fall can be compared.
    stock = example.train(*example.start(name))
    our_fall, stock_fall = (each[0] - sum(each[-10:]) / 10 for each in (losses, stock))
    assert our_fall > 0.9 * stock_fall > 1


@pytest.mark.parametrize(("way", "name"), [("float32", "llama"), ("autocast", "gpt2")])
def test_other_precisions_give_the_recorded_fingerprint(way, name):
    with reproducible():
        model, optimizer = example.start(name, torch.float32)
        model.forward = torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast")(model.forward)
        example.train(model, optimizer, 5)
    assert fingerprint(model, optimizer) == RECORDED[way]


class GraphAttention(nn.Module):
    """The usual spellings: gathers by index, a softmax over each node's edges, and scattered sums."""

    def __init__(self, width):
        super().__init__()
        self.message, self.score = nn.Linear(2 * width, width), nn.Linear(width, 1)

    def forward(self, x, edges):
        source, target = edges
        messages = self.message(torch.cat([x[source], x.index_select(0, target)], 1)).relu()
        weights = self.score(messages).exp()
        totals = weights.new_zeros(len(x), 1).index_add(0, target, weights)
        weighted = messages * weights / totals[target]
        return torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(weighted), weighted).tanh()


def test_a_graph_network_gives_the_recorded_fingerprint_for_any_order_of_its_edges():
    with reproducible():
        torch.manual_seed(0)
        layers, features = [GraphAttention(8) for _ in range(2)], torch.randn(30, 8, requires_grad=True)
        edges = torch.randint(30, (2, 2000))
        orders = [edges, edges[:, torch.randperm(2000)]]

    def outputs_and_gradients(edges):
        x = layers[1](layers[0](features, edges), edges)
        leaves = [features, *layers[0].parameters(), *layers[1].parameters()]
        return fingerprint(x, torch.autograd.grad(x.square().sum(), leaves))

    assert len(set(map(outputs_and_gradients, orders))) == 2
    with reproducible():
        assert set(map(outputs_and_gradients, orders)) == {RECORDED["graph"]}
