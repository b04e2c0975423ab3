"""`paused`: a thread's calls are stock, and so are their gradients, whenever and wherever those run."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from autograd_thread import on_autograds_thread
from support import assert_same_bits, threads
from telling import TERMS, is_stock
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import roundonce as ro
from roundonce.torch import patch, paused, reproducible, watch


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def spread():
    """Return a leaf, and a result whose gradient for it is the sum of `TERMS`."""
    leaf = torch.ones((), requires_grad=True)
    return leaf, leaf.expand(3)


def slope(leaf, result):
    return torch.autograd.grad(result, leaf, TERMS)[0].item()


def test_it_holds_for_its_thread_alone_and_leaves_nothing_behind():
    before = torch.fx.traceback.format_stack, torch.Tensor.register_hook
    with reproducible():
        with paused():
            with paused():
                assert is_stock()
            assert is_stock()
            assert not on_another_thread(is_stock)
            with reproducible():
                assert not is_stock()
            assert is_stock()
        assert not is_stock()
        with pytest.raises(KeyError), paused():
            raise KeyError
        assert not is_stock()
    with paused():
        assert is_stock()
    assert (torch.fx.traceback.format_stack, torch.Tensor.register_hook) == before
    assert not torch.is_anomaly_enabled()


def test_everything_that_the_block_replaces_is_stock():
    def program():
        torch.manual_seed(0)
        layer, x = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), torch.randn(2, 5, 16)
        nn.init.trunc_normal_(layer.linear1.weight)
        table, ids = nn.Embedding(50, 16), torch.randint(50, (3000,))
        optimiser = torch.optim.Adagrad([*layer.parameters(), table.weight])
        spectrum = torch.fft.rfft(functional.elu(layer(x)) + table(ids).tanh().mean(0))
        (spectrum * spectrum).abs().lgamma().sum().backward()
        optimiser.step()
        with torch.no_grad():
            fused = layer.eval()(x), torch.vmap(layer.linear1)(x), table.weight.clone()
        return *fused, torch.kaiser_window(5), torch.tensor([1e30]).int()

    with threads(2):
        expected = program()
        with reproducible(), paused():
            assert_same_bits(program(), expected)


def test_it_pauses_patch_and_not_watch():
    table, ids = nn.Embedding(1, 1, dtype=torch.bfloat16), torch.zeros(300, dtype=torch.int64)
    with patch(), watch() as report:
        with paused():
            rows = table(ids)
        rows.sum().backward()
    assert table.weight.grad.item() == 256
    assert report.rows[0].operator == "embedding backward"
    assert report.rows[0].line.startswith("test_torch_paused.py:")


@pytest.fixture(scope="class")
def _block():
    with reproducible():
        yield


@pytest.mark.usefixtures("_block")
class TestGradients:
    @pytest.mark.parametrize("run", [lambda function: function(), on_another_thread, on_autograds_thread])
    @pytest.mark.parametrize("backward_in", [contextlib.nullcontext, paused])
    def test_a_gradient_follows_its_call(self, run, backward_in):
        ours = spread()
        with paused():
            stock = spread()
        with backward_in():
            assert run(lambda: (slope(*ours), slope(*stock))) == (1, 0)

    def test_threads_whose_nodes_have_the_same_numbers_are_told_apart(self):
        stock, ours = on_another_thread(paused()(spread)), on_another_thread(spread)
        assert (slope(*ours), slope(*stock)) == (1, 0)

    def test_an_operator_that_is_not_covered_has_two_derivatives(self):
        def curvature(y):
            return torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True), x)[0]

        x = torch.tensor([2.5], requires_grad=True)
        with paused():
            y, expected = x.cfloat().tan().real, curvature(x.cfloat().tan().real)
        assert_same_bits(curvature(y), expected)
        with pytest.raises(ro.UnsupportedError, match="tan"):
            x.cfloat().tan()

    def test_a_function_of_the_users_follows_its_call(self):
        class Telling(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, grad: grad * (2 if is_stock() else 3))

        x = torch.ones((), requires_grad=True)
        with paused():
            y = Telling.apply(x)
        assert torch.autograd.grad(Telling.apply(y), x)[0] == 6

    def test_a_hook_is_paused_if_it_was_registered_so(self):
        seen = {}
        with paused():
            leaf, result = spread()
            result.register_hook(lambda _: seen.update(within=is_stock()))
        result.register_hook(lambda _: seen.update(after=is_stock()))
        leaf.register_post_accumulate_grad_hook(lambda _: seen.update(leaf=is_stock()))
        result.backward(TERMS)
        assert seen == {"within": True, "after": False, "leaf": False}

    @pytest.mark.parametrize("is_reentrant", [False, True])
    @pytest.mark.parametrize("around", [contextlib.nullcontext, paused])
    @pytest.mark.parametrize("backward_in", [contextlib.nullcontext, paused])
    def test_a_checkpoint_is_recomputed_as_it_ran(self, is_reentrant, around, backward_in):
        def part(x):
            x = functional.dropout(x).softmax(0)
            with paused():
                return functional.dropout(x.atan()).log_softmax(0)

        def gradient(call):
            torch.manual_seed(0)
            x = torch.randn(64, requires_grad=True)
            with around():
                y = call(x)
            on_another_thread(lambda: backward(y))
            return x.grad

        def backward(y):
            with backward_in():
                y.backward(torch.arange(64.0))

        assert_same_bits(gradient(lambda x: checkpoint(part, x, use_reentrant=is_reentrant)), gradient(part))


def test_a_gradient_is_paused_in_a_later_block():
    with reproducible(), paused():
        stock = spread()
    with reproducible():
        assert slope(*stock) == 0
