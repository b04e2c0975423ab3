"""Opening and closing blocks: in any order, under Ctrl-C, and while other threads make calls."""

import contextlib
import itertools
import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess

import pytest
import torch
from support import assert_same_bits
from telling import TERMS, is_stock
from torch import nn
from torch.nn import functional

import roundonce as ro
from roundonce._arrays.torch_private import has_kernel, operator_names
from roundonce.torch import _dispatcher, _operators, fingerprint, patch, paused, reproducible, watch

aten = torch.ops.aten


def state():
    keys = _operators.BEFORE_BACKEND, _operators.BEFORE_TRANSFORMS, "AutogradCPU"
    built_in = [name for name in operator_names() if name.startswith("aten::")]
    return (
        [(name, key) for name in built_in for key in keys if has_kernel(name, key)],
        (torch.backends.mha.get_fastpath_enabled(), torch._C._get_graph_executor_optimize()),
        (torch.is_anomaly_enabled(), dict(vars(nn.Module)), BaseProcess.start),
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (reproducible, reproducible),
        (reproducible, lambda: patch(matmul=True)),
        (lambda: patch(matmul=True), reproducible),
        (paused, watch),
    ],
)
def test_blocks_may_overlap_without_nesting(first, second):
    before, stack = state(), contextlib.ExitStack()
    stack.enter_context(first())
    with second():
        stack.close()
        assert (
            torch.is_anomaly_enabled() if second is watch else not torch.backends.mha.get_fastpath_enabled()
        )
        assert is_stock() == (second is not reproducible)
    assert state() == before


@pytest.mark.parametrize("step", ["register", "unregister"])
def test_ctrl_c_leaves_nothing_behind(step, monkeypatch):
    before, original, calls = state(), getattr(_dispatcher._Slot, step), itertools.count()

    def interrupted(slot):
        if next(calls) == 500:
            signal.raise_signal(signal.SIGINT)
        return original(slot)

    monkeypatch.setattr(_dispatcher._Slot, step, interrupted)
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt), reproducible():
            pass
    finally:
        signal.signal(signal.SIGINT, outer)
    assert state() == before
    with reproducible():
        assert not is_stock()


def test_reopening_looks_at_none_of_pytorchs_own_schemas(monkeypatch):
    with reproducible():
        pass
    asked = set()
    monkeypatch.setattr(_operators.torch_private, "schema", lambda op: asked.add(op.namespace) or op._schema)
    with reproducible():
        assert "aten" not in asked


def layer_norm_case(dtype):
    arrays = [torch.randn(shape).to(dtype).requires_grad_() for shape in [(5, 3, 8), (3, 8), (3, 8)]]
    return (
        arrays,
        lambda x, *others: functional.layer_norm(x, [3, 8], *others),
        lambda x, *others: aten.native_layer_norm(x, [3, 8], *others, 1e-5),
    )


def attention_case(dtype, mask=None, is_causal=True):
    arrays = [torch.randn(2, 6, heads, 8).to(dtype).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    how = {"attn_mask": mask, "is_causal": is_causal}
    return (
        arrays,
        lambda *arrays: functional.scaled_dot_product_attention(*arrays, **how, enable_gqa=True),
        lambda *arrays: aten._scaled_dot_product_flash_attention_for_cpu(*arrays, **how),
    )


def masked_case(dtype):
    return attention_case(dtype, torch.randn(6, 6).index_fill(0, torch.tensor(2), -math.inf).to(dtype), False)


@pytest.mark.parametrize("case", [layer_norm_case, attention_case, masked_case])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_a_layers_kernel_is_covered_and_a_graph_may_cross_the_blocks_edge(case, dtype, tolerance):
    torch.manual_seed(0)
    arrays, layer, kernel = case(dtype)
    stock = kernel(*arrays)
    grad = torch.randn_like(stock[0])
    expected = torch.autograd.grad(stock[0], arrays, grad, retain_graph=True)
    with reproducible():
        ours = kernel(*arrays)
        assert_same_bits(ours[0].detach(), layer(*arrays).detach())
        entering = torch.autograd.grad(stock[0], arrays, grad)
    leaving = torch.autograd.grad(ours[0], arrays, grad)
    for found, wanted in (ours, stock), (entering, expected), (leaving, expected):
        torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def test_a_backward_pass_in_flight_finishes_and_the_next_call_is_in_the_block():
    has_begun, is_open = threading.Event(), threading.Event()

    def request():
        x = torch.ones(2, requires_grad=True)
        y = torch.linalg.eigvals(x.diag()).real
        y.register_hook(lambda _: has_begun.set() or (is_open.wait(60) and None))
        y.sum().backward()
        with pytest.raises(ro.UnsupportedError, match="airy_ai"):
            torch.special.airy_ai(x)

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(request)
        has_begun.wait(60)
        with reproducible():
            is_open.set()
            outcome.result()


def test_a_call_that_waits_before_autograd_outlives_the_block():
    def closing(proceed, *args):
        stack.close()
        return proceed(*args)

    stack = contextlib.ExitStack()
    stack.enter_context(_dispatcher.overriding(_dispatcher.WATCH, {"aten::elu": closing}))
    stack.enter_context(_dispatcher.overriding(_dispatcher.WATCH, {"aten::elu": closing}, at_autograd=True))
    assert functional.elu(TERMS)[1] == 1


def test_a_spent_iterator_is_not_passed_over():
    parameters = nn.Linear(1, 1).parameters()
    fingerprint(parameters)
    for spent in parameters, iter([]):
        with pytest.raises(ValueError, match=r"objects\[1\] is an iterator with nothing left"):
            fingerprint(TERMS, spent)
    assert fingerprint(TERMS, nn.ReLU().parameters()) == fingerprint(TERMS)
