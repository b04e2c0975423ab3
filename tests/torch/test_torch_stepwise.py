"""Arithmetic and the exact functions have the printed gradients, whoever takes the steps."""

import contextlib
import inspect
import types
from unittest import mock

import numpy as np
import pytest
import torch
from printed import printed_in
from support import assert_same_bits, make_data, to_numpy, to_torch

from roundonce._ops.base.running import run
from roundonce._ops.stepwise import Stepwise
from roundonce.torch import reproducible
from roundonce.torch._table import stepwise

PRINTED = printed_in("layers.md", "reproducible.md")
FUNCTIONS = ["reciprocal", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "erf", "sin", "cos"]
CALLS = {
    **{name: (name, lambda a, b, name=name: getattr(a, name)(), 0) for name in FUNCTIONS},
    "a + b": ("add", lambda a, b: a.add(b, alpha=0.3), 0.3),
    "a - b": ("add", torch.sub, -1),
    "a * b": ("mul", torch.mul, 0),
    "a / b": ("div", torch.div, 0),
    "a ** b": ("pow", torch.pow, 0),
    **{f"a ** {n}": ("power", lambda a, b, n=n: a**n, n) for n in (0, 1, 2, 3, 0.5, -1.7)},
    **{f"{n} ** a": ("exponential", lambda a, b, n=n: torch.pow(n, a), n) for n in (1.7, 0, -2)},
}
TAKEN = {name: call for name, (_, call, _) in CALLS.items()} | {
    "a / 3": lambda a, b: a / 3.3,
    "3 / a": lambda a, b: torch.div(3.3, a),
    "a / a": lambda a, b: a / a,
    "a / row": lambda a, b: a / b[0],
    "a / one": lambda a, b: a / b[0, 0],
    "one / 3": lambda a, b: a[0, 0] / 3.3,
    "a / constant": lambda a, b: a / b.detach(),
    "constant / b": lambda a, b: a.detach() / b,
    "a ** constant": lambda a, b: a ** b.detach(),
    "column ** b": lambda a, b: a[:, :1] ** b,
}


@pytest.fixture(autouse=True, scope="module")
def _block():
    with reproducible(), np.errstate(all="ignore"):
        yield


def by_autograd():
    return mock.patch.object(stepwise, "may_take", return_value=False)


def hard(dtype, kinds=("normal", "whole range", "special")):
    rng = np.random.default_rng(0)
    a, b, g = (to_torch(np.stack([make_data(rng, kind, (300,), dtype) for kind in kinds])) for _ in range(3))
    return a.requires_grad_(), b.requires_grad_(), g


def assert_same(found, expected):
    """A NaN's bits are left open."""
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*[to_numpy(each.detach().where(each == each, torch.nan)) for each in pair])


def gradients(y, inputs, g, **options):
    return [
        each for each in torch.autograd.grad(y, inputs, g, allow_unused=True, **options) if each is not None
    ]


class AtOnce:
    apply = staticmethod(run)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("spelling", CALLS)
def test_every_way_gives_the_printed_gradient(spelling, dtype):
    (formula, call, n), (a, b, g) = CALLS[spelling], hard(dtype)
    printed = types.FunctionType(
        PRINTED[f"{formula}_backward"].__code__, vars(torch) | {"ln": lambda n: float(np.log(float(n)))}
    )
    with torch.no_grad():
        known = {"g": g, "x": a, "a": a, "b": b, "y": call(a, b), "n": n, "alpha": n}
        expected = printed(*[known[name] for name in inspect.signature(printed).parameters])
    expected = expected if isinstance(expected, tuple) else (expected,)
    for way in (contextlib.nullcontext, by_autograd):
        with way():
            assert_same(gradients(call(a, b), [a, b], g), expected)
    assert_same(gradients(call(a, b), [a, b], g, create_graph=True), expected)

    operands = {"add": (a, b, torch.tensor(float(n))), "reciprocal": (torch.ones(()), a)}
    operation = Stepwise(operands.get(formula, (a, b)[: len(expected)]), formula, float(n), dtype)
    with torch.no_grad():  # as another framework asks for it
        found = operation.vjp(AtOnce(), [name for name, each in operation.named_arrays() if each.ndim], g)
    assert_same(found.values(), expected)


@pytest.mark.parametrize("spelling", TAKEN)
def test_higher_derivatives_and_saved_tensors_are_autograds(spelling):
    def outcome():
        (a, b, g), saved = hard("bfloat16", ["normal"] * 3), []
        a, b = a.abs() + 0.5, b.abs() + 0.5
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            y = TAKEN[spelling](a, b)
        loss = (y * y * g + a * b).sum()
        found = [*saved, y, *gradients(loss, [a, b], None, retain_graph=True)]
        for _ in range(3):  # every tensor has several uses, so the order of their sum shows
            first, second = slopes = gradients(loss, [a, b], None, create_graph=True)
            loss, found = (first * second * y + first * a + second * b).sum(), [*found, *slopes]
        return found

    with by_autograd():
        expected = outcome()
    assert_same(outcome(), expected)


def test_odd_cases_have_the_same_gradient():
    a, b, g = hard("bfloat16")
    y = a.rsqrt()
    assert y.grad_fn.name() != "RsqrtBackward0"
    expected = gradients(y, a, g, retain_graph=True)
    assert_same(gradients(y, a, g[None], is_grads_batched=True)[0], expected)
    assert_same(gradients(a.clone().rsqrt_(), a, g), expected)
    assert_same(torch.func.vjp(torch.rsqrt, a)[1](g), expected)
    wide = PRINTED["div_backward"](g.float(), a.detach().float(), b.detach().float())
    assert_same(gradients(a / b.float(), [a, b], g.float()), [each.bfloat16() for each in wide])
    assert not gradients((a / 3).sqrt().sgn(), a, g)[0].nan_to_num().any()  # its zeros have no memory
    with pytest.raises(RuntimeError, match="size of tensor a"):
        a / b.T
