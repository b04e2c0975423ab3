"""Count the float32 operators of PyTorch's OpInfo that `reproducible` covers. See counting.py."""

import re

import torch
from counting import count, inaccuracy, tensors_in, with_gradients
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

from roundonce.torch import reproducible

SAMPLES = 5  # of each operator, spread over all that it has
OPS = {op.full_name: op for op in op_db if op.supports_dtype(torch.float32, "cpu")}
UNSET = re.compile("empty|resize")  # their results hold anything
RANDOM = re.compile(
    "rand|normal|uniform|bernoulli|multinomial|exponential|cauchy|geometric|dropout|rrelu|fractional|lowrank"
    "|multi_head|scaled_dot"
)
SIGNED = re.compile("svd|eigh|qr")  # their vectors' signs are a convention, so sizes are compared


def outcome(op, sample, dtype=torch.float32):
    def copied(tensor):
        copy = tensor.detach().to(dtype if tensor.dtype is torch.float32 else tensor.dtype, copy=True)
        return copy.requires_grad_(tensor.requires_grad)

    first, args, keywords = tree_map_only(torch.Tensor, copied, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = op(first, *args, **keywords)
    if SIGNED.search(op.name):
        results = [each.abs() for each in tensors_in(results)]
    results = with_gradients(results, tensors_in([first, args, keywords]))
    return [each.new_zeros(each.shape) for each in results] if UNSET.search(op.name) else results


def in_stock(*arguments):
    try:
        return outcome(*arguments)
    except Exception:
        return None


def try_operator(name, checks_values):
    op = OPS[name]
    tracks = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    with reproducible(strict=False):  # so that the samples too are the same in both processes
        drawn = list(op.sample_inputs("cpu", torch.float32, requires_grad=tracks))
    pairs = [(each, in_stock(op, each)) for each in drawn[:: -(-len(drawn) // SAMPLES) or 1]]
    if not (pairs := [pair for pair in pairs if pair[1] is not None]):
        return None
    with reproducible():
        found = [outcome(op, sample) for sample, _ in pairs]
    fault = None
    for ours, (sample, stock) in zip(found, pairs, strict=True) if checks_values else ():
        if RANDOM.search(op.name):
            ours, stock = ([each.new_zeros(each.shape) for each in some] for some in (ours, stock))
        fault = fault or inaccuracy(
            ours, stock, None if RANDOM.search(op.name) else in_stock(op, sample, torch.float64)
        )
    return tensors_in(found), fault


if __name__ == "__main__":
    count(__doc__, OPS, try_operator, 0.9)
