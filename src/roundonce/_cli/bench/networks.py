"""The rest of a network, against stock PyTorch: functions, moments, scans, bags and layers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import roundonce as ro
from roundonce._arrays.torch import from_numpy
from roundonce._cli.bench import compare
from roundonce._cli.bench.checking import WrongResultError
from roundonce._cli.bench.data import Data
from roundonce._cli.timing import median_seconds, sampler
from roundonce._core.formulas import FUNCTIONS
from roundonce._core.shape_dtype import Array
from roundonce.testing._arrays import to_numpy

_BAG, _BAG_WIDTH, _HEAD_WIDTH = 16, 128, 64
_ALL, _TWO = slice(None), slice(2)


class Row(NamedTuple):
    ours: Callable[..., Array]
    stock: Callable[..., Tensor]
    arrays: Callable[[Data], list[np.ndarray]]
    # A part of each array that gives a part of the result, which comes last.
    parts: tuple[Any, ...] = (_TWO, _TWO)


class Result(NamedTuple):
    row: str
    dtype: str
    ours: float
    stock: float
    stock_float32: float


def _rows(data: Data) -> list[np.ndarray]:
    return [data.normal(*data.shapes.layer)]


def _positive(data: Data) -> list[np.ndarray]:
    return [np.abs(*_rows(data))]


def _with_weights(count: int, data: Data) -> list[np.ndarray]:
    return [*_rows(data), *data.normal(count, data.shapes.layer[1], draw=1)]


def _labelled(data: Data) -> list[np.ndarray]:
    return [*_rows(data), data.uniform(*reversed(data.shapes.layer))]


def _heads(data: Data) -> list[np.ndarray]:
    shape = 1, max(data.shapes.heads // 8, 1), data.shapes.layer[1] * 2 // 3, _HEAD_WIDTH
    return [data.normal(*shape, draw=draw) for draw in range(3)]


def _bags(is_weighted: bool, data: Data) -> list[np.ndarray]:
    rows, count = data.shapes.table[0], data.shapes.ids // 8
    ids = data.uniform(rows, count * _BAG).reshape(count, _BAG)
    return [ids, data.normal(rows, _BAG_WIDTH), *[data.normal(count, _BAG, draw=1)] * is_weighted]


def _bag_row(mode: str, is_weighted: bool = False) -> Row:
    return Row(
        lambda ids, table, weights=None: ro.embedding_bag(ids, table, mode=mode, weights=weights),
        lambda ids, table, weights=None: functional.embedding_bag(
            ids, table, mode=mode, per_sample_weights=weights
        ),
        functools.partial(_bags, is_weighted),
        (_TWO, (_ALL, _TWO), *[_TWO] * is_weighted, (_TWO, _TWO)),
    )


def _along(name: str, stock: Callable[..., Tensor], axis: int) -> Row:
    part = _TWO if axis else (..., _TWO)
    return Row(lambda x: getattr(ro, name)(x, axis), lambda x: stock(x, dim=axis), _rows, (part, part))


def _attention(causal: bool) -> Row:
    head, first_rows = (_ALL, slice(1)), (_ALL, slice(1), _TWO)
    stock = functools.partial(functional.scaled_dot_product_attention, is_causal=causal)
    return Row(
        functools.partial(ro.nn.attention, causal=causal), stock, _heads, (first_rows, head, head, first_rows)
    )


_OF_POSITIVE = ("log", "log1p", "sqrt", "rsqrt")
_ALONG = {
    "norm": torch.linalg.vector_norm,
    "var": functools.partial(torch.var, correction=0),
    "cumsum": torch.cumsum,
}

OPERATOR_ROWS = {
    **{
        name: Row(getattr(ro, name), getattr(torch, name), _positive if name in _OF_POSITIVE else _rows)
        for name in FUNCTIONS
        if name != "pow"
    },
    **{
        f"pow {y}": Row(
            functools.partial(ro.pow, exponent=y), functools.partial(torch.pow, exponent=y), _positive
        )
        for y in (2, 1.7)
    },
    **{f"{name} axis {axis}": _along(name, stock, axis) for name, stock in _ALONG.items() for axis in (0, 1)},
    "embedding_bag sum": _bag_row("sum"),
    "embedding_bag mean": _bag_row("mean"),
    "embedding_bag weighted": _bag_row("sum", is_weighted=True),
}
LAYER_ROWS = {
    **{
        name: Row(getattr(ro.nn, name), functools.partial(getattr(torch, name), dim=-1), _rows)
        for name in ("softmax", "log_softmax", "logsumexp")
    },
    "layer_norm": Row(
        ro.nn.layer_norm,
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        functools.partial(_with_weights, 2),
        (_TWO, _ALL, _ALL, _TWO),
    ),
    "rms_norm": Row(
        ro.nn.rms_norm,
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        functools.partial(_with_weights, 1),
        (_TWO, _ALL, _TWO),
    ),
    "gelu": Row(ro.nn.gelu, functional.gelu, _rows),
    "gelu tanh": Row(
        functools.partial(ro.nn.gelu, approximate="tanh"),
        functools.partial(functional.gelu, approximate="tanh"),
        _rows,
    ),
    "silu": Row(ro.nn.silu, functional.silu, _rows),
    "cross_entropy": Row(
        functools.partial(ro.nn.cross_entropy, reduction="none"),
        functools.partial(functional.cross_entropy, reduction="none"),
        _labelled,
        (_TWO, _TWO, _TWO),
    ),
    "attention": _attention(causal=False),
    "attention causal": _attention(causal=True),
}
OPERATORS = {name.split()[0] for name in OPERATOR_ROWS | LAYER_ROWS}


def _check(title: str, row: Row, tensors: list[Tensor]) -> None:
    *parts, of_result = row.parts
    with ro.use(backend="reference"):
        expected = row.ours(*[to_numpy(each[part]) for each, part in zip(tensors, parts, strict=True)])
    if to_numpy(row.ours(*tensors)[of_result]).tobytes() != expected.tobytes():
        raise WrongResultError(f"{title} differs from the reference")


def _there_and_back(function: Callable[..., Tensor], tensors: list[Tensor]) -> Callable[[], object]:
    tensors = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
    tracked, grad = [each for each in tensors if each.requires_grad], torch.randn_like(function(*tensors))
    return lambda: torch.autograd.grad(function(*tensors), tracked, grad)


def measure(name: str, data: Data, device: str) -> Iterator[Result]:
    """Layers and bags have a second result, for the forward and the backward pass together."""
    row = (OPERATOR_ROWS | LAYER_ROWS)[name]
    tensors = [from_numpy(array, device).clone() for array in row.arrays(data)]
    _check(f"{name} in {data.dtype}", row, tensors)
    wide = [each.float() if each.is_floating_point() else each for each in tensors]
    contenders = {"ours": (row.ours, tensors), "stock": (row.stock, tensors)}
    contenders |= {} if data.dtype == "float32" else {"wide": (row.stock, wide)}
    ways: dict[str, Callable[..., Callable[[], object]]] = {
        name: lambda call, inputs: functools.partial(call, *inputs)
    }
    if name in LAYER_ROWS or name.startswith("embedding_bag"):
        ways[f"{name}, and back"] = _there_and_back
    for title, way in ways.items():
        calls = {each: way(*pair) for each, pair in contenders.items()}
        for _ in range(2):  # the second call is the one whose plan is kept
            calls["ours"]()
        wait = functools.partial(compare.wait_for, device)
        seconds = median_seconds({each: sampler(call, wait) for each, call in calls.items()}, compare.ROUNDS)
        yield Result(
            title, data.dtype, seconds["ours"], seconds["stock"], seconds.get("wide", seconds["stock"])
        )
