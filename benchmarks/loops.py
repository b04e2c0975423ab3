"""What a small call costs: when it is repeated, and in loops whose arguments change from call to call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import roundonce as ro
from roundonce._arrays.torch import from_numpy
from roundonce._cli import workloads as spell
from roundonce._cli.bench import compare
from roundonce._cli.bench.checking import WrongResultError
from roundonce._cli.bench.data import Data
from roundonce._cli.timing import race

_IDS, _WIDTH = 64, 16
_MOST_STEPS = 1000


class SmallCall(NamedTuple):
    row: str
    ours_on_arrays: float
    ours_on_tensors: float
    stock: float


class Loop(NamedTuple):
    """Seconds for each step."""

    row: str
    ours: float
    stock: float


def small_calls(data: Data) -> Iterator[SmallCall]:
    x, ids = data.normal(5, 6, 10), data.uniform(5, 5)
    rows = [
        spell.cast(x, "float32"),
        spell.sum(x, 1),
        spell.mean(x, 1),
        spell.tile(x, (2, 1, 2)),
        spell.embedding(ids, x.reshape(5, 60)),
        spell.embedding_grad(x.reshape(5, 60), ids, 5),
        spell.index_put(x, [ids], x.copy(), accumulate=True),
        spell.matmul(x.reshape(5, 60), x.reshape(5, 60).copy().T),
    ]
    for row in rows:
        tensors = row.tensors()
        calls = {
            "arrays": functools.partial(row.ours, *row.inputs),
            "tensors": functools.partial(row.ours, *tensors),
            "stock": functools.partial(row.peers["torch"], torch, *tensors),
        }
        for call in [*calls.values()] * 2:  # the second call is the one whose plan is kept
            call()
        yield SmallCall(row.operator, *race(calls, compare.ROUNDS).values())


def _steps(data: Data) -> dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]]:
    """Return each loop's arguments, our step and PyTorch's. Values are integers, so that both are exact."""
    steps, rows = min(data.shapes.ids, _MOST_STEPS), 10 * data.shapes.segments
    ids = torch.from_numpy(data.uniform(rows, steps * _IDS)).view(steps, _IDS)
    lengths = torch.from_numpy(data.uniform(_IDS, steps))
    padded = (ids % 99 + 1) * (torch.arange(_IDS) <= lengths[:, None])
    grad, table, batches = (
        from_numpy(data.integers(*shape), "cpu") for shape in [(_IDS, _WIDTH), (rows, _WIDTH), (steps, 5, 60)]
    )
    ours, theirs = table.clone(), table.clone()
    return {
        "embedding_grad, a varying padding count": (
            map(torch.clone, padded),
            lambda ids: ro.embedding_grad(grad, ids, 100, padding_idx=0),
            lambda ids: torch.ops.aten.embedding_dense_backward(grad, ids, 100, 0, False),
        ),
        "embedding, fresh ids": (
            map(torch.clone, ids),
            lambda ids: ro.embedding(ids, table),
            lambda ids: torch.embedding(table, ids),
        ),
        "index_put add in place, fresh ids": (
            map(torch.clone, ids),
            lambda ids: ro.index_put(ours, (ids,), grad, accumulate=True, out=ours),
            lambda ids: theirs.index_put_((ids,), grad, accumulate=True),
        ),
        "sum, slices data[i]": (batches, lambda x: ro.sum(x, 1), lambda x: x.sum(1)),
    }


def _run_through(step: Callable[[Any], Any], arguments: list[Any]) -> None:
    for argument in arguments:
        step(argument)


def loops(data: Data) -> Iterator[Loop]:
    for name, (arguments, ours, stock) in _steps(data).items():
        arguments = list(arguments)
        pairs = [(ours(each), stock(each)) for each in arguments]
        distinct = {id(pair[0]): pair for pair in pairs}  # a step in place returns the same table each time
        if not all(torch.equal(*pair) for pair in distinct.values()):
            raise WrongResultError(f"{name} is not the exact answer rounded once")
        calls = {
            "ours": functools.partial(_run_through, ours, arguments),
            "stock": functools.partial(_run_through, stock, arguments),
        }
        yield Loop(name, *(seconds / len(arguments) for seconds in race(calls, compare.ROUNDS).values()))
