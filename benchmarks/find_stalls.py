"""Search PyTorch's OpInfo operators for kernels whose 16-bit accumulators stall.

Each operator's samples are stretched along one axis or by one argument at a time, and filled with positive
values. They run forward and backward under `watch`, which measures each kernel against float64.

    python benchmarks/find_stalls.py [PATTERN]
"""

import itertools
import math
import multiprocessing
import re
import resource
import signal
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from roundonce.torch import watch

TERMS = 1200  # a bfloat16 accumulator stalls within 512 of these
MOST_ELEMENTS = 400_000
SAMPLES, SECONDS = 6, 40  # of each operator
STALLED = 0.03


def tiled(tensor, extents):
    reps = [math.ceil(TERMS / extent) if extent in extents else 1 for extent in tensor.shape]
    if tensor.numel() * math.prod(reps) > MOST_ELEMENTS:
        raise MemoryError
    return tensor.repeat(reps) if max(reps, default=1) > 1 else tensor


def is_size(value):
    return type(value) in (int, float) and 0 < value < 20


def stretchings(arguments):
    """Give functions that each enlarge the arguments in another way."""
    leaves, layout = tree_flatten(arguments)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    extents = sorted({extent for each in tensors for extent in each.shape} - {0})

    def along(extent, with_numbers=False, only_indices=False):
        def stretch(leaf):
            if isinstance(leaf, torch.Tensor):
                return leaf if only_indices and leaf.is_floating_point() else tiled(leaf, [extent])
            is_extent = with_numbers and type(leaf) is int and leaf == extent
            return leaf * math.ceil(TERMS / extent) if is_extent else leaf

        return lambda: tree_unflatten([*map(stretch, leaves)], layout)

    def by_argument(group, key, with_input):
        def stretch():
            args, keywords = list(arguments[0]), dict(arguments[1])
            value = (args, keywords)[group][key]
            rank = len(value) if isinstance(value, list | tuple) else max(args[0].ndim - 2, 1)
            factor = math.ceil(TERMS ** (1 / min(rank, 3)))
            larger = [each * factor for each in value] if isinstance(value, list | tuple) else value * factor
            (args, keywords)[group][key] = larger
            if with_input:
                args[0] = args[0].tile([factor] * min(rank, args[0].ndim))
            return args, keywords

        return stretch

    for extent in extents:
        yield along(extent)
        if extent in [each for each in leaves if type(each) is int]:
            yield along(extent, with_numbers=True)
        if not all(each.is_floating_point() for each in tensors):
            yield along(extent, only_indices=True)
    for group, entries in enumerate([enumerate(arguments[0]), arguments[1].items()]):
        for key, value in entries:
            if is_size(value) or (isinstance(value, list | tuple) and value and all(map(is_size, value))):
                yield from (by_argument(group, key, with_input) for with_input in (False, True))


def positive(like):
    return (0.5 + torch.rand(like.shape) / 2).to(like.dtype)


def run(op, arguments, is_strided):
    def fill(leaf):
        if not (isinstance(leaf, torch.Tensor) and leaf.is_floating_point()):
            return leaf
        values = positive(leaf)
        if is_strided and leaf.ndim > 1:  # kernels have other paths for channels that lie last
            values = values.movedim(1, -1).contiguous().movedim(-1, 1)
        return values.requires_grad_(
            op.supports_autograd and (leaf.requires_grad or leaf.grad_fn is not None)
        )

    leaves, layout = tree_flatten(arguments)
    args, keywords = tree_unflatten([*map(fill, leaves)], layout)
    results = [each for each in tree_leaves(op(*args, **keywords)) if getattr(each, "requires_grad", False)]
    if results and results[0].numel() < 10 * MOST_ELEMENTS:
        results[0].backward(positive(results[0]))


def search(op, dtype):
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd))
    samples = [each for each in samples if not isinstance(each.input, torch.Tensor) or each.input.numel()]
    count = 1 if isinstance(op, UnaryUfuncInfo) else 3 if isinstance(op, BinaryUfuncInfo) else SAMPLES
    for number, sample in enumerate(samples[:: -max(len(samples) // count, 1)][:count]):
        for stretch in itertools.islice(stretchings(([sample.input, *sample.args], sample.kwargs)), 16):
            try:
                run(op, stretch(), number % 2)
            except Exception:  # most stretchings are not valid calls
                continue


def search_and_print(op, dtype, report):
    """This has a process of its own, since an invalid call may crash PyTorch, or take for ever."""
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"{op.full_name}: out of time"))
    signal.alarm(SECONDS)
    try:
        search(op, dtype)
    finally:
        worst = {}
        for verdict, rows in [("taken over", report.rows), ("LEFT ALONE", report.unmended)]:
            for row in rows:
                if row.error > max(STALLED, 4 * row.one_rounding):
                    worst.setdefault((verdict, row.operator), row)
        for (verdict, kernel), row in worst.items():
            print(f"{verdict}  {row.error:8.1%}  {kernel}, in {op.full_name} {row.terms_shape}", flush=True)


def main(pattern=""):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with watch() as report:
        for op in op_db:
            dtype = next(
                (each for each in (torch.bfloat16, torch.half) if op.supports_dtype(each, "cpu")), None
            )
            if dtype and re.search(pattern, op.full_name):
                child = multiprocessing.get_context("fork").Process(
                    target=search_and_print, args=(op, dtype, report)
                )
                child.start()
                child.join(3 * SECONDS)
                child.kill()
                if child.exitcode != 0:
                    print(f"{op.full_name}: not searched to the end", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
