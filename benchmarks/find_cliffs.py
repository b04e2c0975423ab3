"""Sweeps sums, scatters, lookups and copies over types, shapes, axes and kinds of data, beside PyTorch.

Both run on one thread, and are timed by the processor's clock. It prints the calls that are over their limit.
"""

import argparse
import itertools
import math
import re
import time
from functools import partial

import torch
from torch.nn import functional

import roundonce as ro

ELEMENTS = 2**22
TYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64


def _replacing(share, value):
    def make(shape):
        x = torch.randn(shape, dtype=torch.float64)
        x.view(-1)[torch.randint(x.numel(), (math.ceil(share * x.numel()),))] = value
        return x

    return make


DATA = {
    "normal": _replacing(0, 0),
    "positive": partial(torch.rand, dtype=torch.float64),
    "probabilities": lambda shape: (8 * torch.randn(shape, dtype=torch.float64)).softmax(-1),
    "log-normal": lambda shape: (4 * torch.randn(shape, dtype=torch.float64)).exp(),
    "integers": lambda shape: torch.randint(-3, 4, shape).double(),
    "one NaN": _replacing(1e-9, math.nan),
    "1% -inf": _replacing(0.01, -math.inf),
    "mostly zero": _replacing(3, 0),
}


def reductions(make):
    for width in 2, 3, 8, 16, 50, 256, 4096, ELEMENTS // 4:
        x = make((ELEMENTS // width, width))
        for axis, name in itertools.product((0, 1), ("sum", "mean")):
            calls = (partial(getattr(library, name), x, axis) for library in (ro, torch))
            yield f"{name} width {width} axis {axis}", *calls
    yield "sum all", partial(ro.sum, x), x.sum


def segments(make):
    for width, count in itertools.product((1, 4, 16, 128), (100, 10_000, 1_000_000)):
        x = make((ELEMENTS // width, width)).squeeze(1)
        if count > len(x):
            continue
        ids, weights = torch.randint(count, (len(x),)), torch.rand(len(x), dtype=torch.float64).to(x.dtype)
        column = weights.view(-1, *[1] * (x.ndim - 1))

        def stock(terms, ids=ids, count=count):
            return terms.new_zeros(count, *terms.shape[1:]).index_add_(0, ids, terms)

        def stock_mean(x=x, ids=ids, count=count, column=column):
            return stock(x) / ids.bincount(minlength=count).view(-1, *column.shape[1:])

        name = f"width {width} into {count}"
        yield f"segment_sum {name}", partial(ro.segment_sum, x, ids, count), partial(stock, x)
        yield f"segment_mean {name}", partial(ro.segment_mean, x, ids, count), stock_mean
        yield (
            f"segment_sum weighted {name}",
            partial(ro.segment_sum, x, ids, count, weights=weights),
            lambda x=x, column=column: stock(x * column),
        )


def scatters(make):
    for rows, count, axis in itertools.product((16, 2048), (64, 2048), (0, 1)):
        source = make((rows, ELEMENTS // rows))
        if axis == 0:
            source = source.T.contiguous()
        x = make((count, rows) if axis == 0 else (rows, count))
        ids, index = torch.randint(count, (ELEMENTS // rows,)), torch.randint(count, source.shape)
        name = f"{rows} lines into {count} axis {axis}"
        for operator, where in ("index_add", ids), ("scatter_add", index):
            ours = partial(getattr(ro, operator), x, where, source, axis=axis)
            yield f"{operator} {name}", ours, partial(getattr(x, operator), axis, where, source)
    x, values = make((1024, 1024)), make((ELEMENTS // 64, 64)).flatten()
    points = tuple(torch.randint(1024, (2, ELEMENTS)))
    for accumulate in False, True:
        ours = partial(ro.index_put, x, points, values, accumulate=accumulate)
        yield (
            f"index_put points accumulate={accumulate}",
            ours,
            partial(x.index_put, points, values, accumulate),
        )


def moves(make):
    for width in 1, 3, 16, 768:
        x = make((ELEMENTS // width, width))
        ids = torch.randint(len(x), (len(x),))
        yield f"embedding width {width}", partial(ro.embedding, ids, x), partial(functional.embedding, ids, x)
        for repeats in (2, 1), (1, 2):
            yield f"tile width {width} by {repeats}", partial(ro.tile, x, repeats), partial(x.repeat, repeats)
        for dtype, (layout, view) in itertools.product(TYPES, [("", x), ("transposed ", x.T)]):
            if dtype is not x.dtype:
                stock = partial(view.to, dtype, memory_format=torch.contiguous_format)
                yield f"cast {layout}width {width} to {dtype}", partial(ro.cast, view, dtype), stock


def seconds(call, repeats=4):
    samples = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        samples.append(time.process_time() - start)
    return min(samples)


def sweep(pattern, kinds, prints_all):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    ro.set_num_threads(1)
    ratios, over = [], 0
    for dtype, kind, family in itertools.product(TYPES, DATA, (reductions, segments, scatters, moves)):
        group = f"{str(dtype).removeprefix('torch.')}, {kind}, {family.__name__}"
        if not re.search(kinds, group) or (family is moves and kind != "normal"):
            continue
        for name, ours, stock in family(lambda shape, kind=kind, dtype=dtype: DATA[kind](shape).to(dtype)):
            if re.search(pattern, name):
                our_time = seconds(ours)
                ratios.append(our_time / seconds(stock, 2))
                is_over = ratios[-1] > (3 if dtype is torch.float64 else 2)
                over += is_over
                if is_over or prints_all:
                    print(f"{ratios[-1]:5.1f} times, {our_time * 1e3:6.1f} ms: {group}: {name}", flush=True)
    mean = math.exp(sum(map(math.log, ratios)) / max(len(ratios), 1))
    print(f"{over} of {len(ratios)} calls are over their limit. On average we take {mean:.2f} times as long.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the calls' names")
    parser.add_argument("--kinds", default="", help="a pattern of 'type, kind of data, family'")
    parser.add_argument("--all", dest="prints_all", action="store_true", help="print every call")
    sweep(**vars(parser.parse_args()))
