"""At a tie the first operand gets the gradient, whatever this release of PyTorch would do."""

import math

import pytest
import torch

from roundonce.torch import reproducible

CALLS = {  # with the gradients of x = [0, 1, 2] and y = [1, 1, 1]
    "clamp": (lambda x, y: x.clamp(1, 2) + 0 * y, [0, 1, 1], [0, 0, 0]),
    "clamp_": (lambda x, y: x.clone().clamp_(max=1) + 0 * y, [1, 1, 0], [0, 0, 0]),
    "clamp to tensors": (lambda x, y: x.clamp(y, y + 1), [0, 1, 1], [1, 0, 0]),
    "clamp to a NaN": (lambda x, y: x.clamp(torch.tensor(math.nan), y), [0, 0, 0], [0, 0, 1]),
    "clamp_min": (torch.clamp_min, [0, 1, 1], [1, 0, 0]),
    "clamp_max": (torch.clamp_max, [1, 1, 0], [0, 0, 1]),
    "fmax": (torch.fmax, [0, 1, 1], [1, 0, 0]),
    "fmin": (torch.fmin, [1, 1, 0], [0, 0, 1]),
}


@pytest.mark.parametrize(("call", "of_x", "of_y"), CALLS.values(), ids=CALLS)
def test_a_tie(call, of_x, of_y):
    x, y = torch.arange(3.0, requires_grad=True), torch.ones(3, requires_grad=True)
    with reproducible():
        result = call(x, y)
        result.backward(torch.ones(3))
    assert str(result.tolist()) == str(call(x, y).tolist())
    assert (x.grad.tolist(), y.grad.tolist()) == (of_x, of_y)
