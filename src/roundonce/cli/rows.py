"""The benchmark's rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import roundonce as ro
from roundonce.cli.layer import cast
from roundonce.cli.sizes import Shapes
from roundonce.cli.workload import Workload, added_at, summed_by_id

_SEGMENT_WIDTH = 64
_REPS = (16, 4)


def _overwritten(x: NDArray[Any], index: Any, values: NDArray[Any]) -> NDArray[Any]:
    result = x.copy()
    result[index] = values
    return result


def _sum(name: str, x: NDArray[Any], axis: int | None) -> Workload:
    return Workload(name, (x,), lambda x: ro.sum(x, axis), lambda x: x.sum(axis), lambda x: x.sum(axis))


def _embedding_grad(kind: str, grad: NDArray[Any], ids: NDArray[Any], rows: int) -> Workload:
    return Workload(
        f"embedding_grad, {kind}",
        (grad, ids),
        lambda grad, ids: ro.embedding_grad(grad, ids, rows),
        lambda grad, ids: summed_by_id(grad, ids, rows),
        lambda grad, ids: torch.ops.aten.embedding_dense_backward(grad, ids, rows, -1, False),
    )


def _index_put(name: str, x: NDArray[Any], value: NDArray[Any], indices: Any, accumulate: bool) -> Workload:
    return Workload(
        name,
        (x, value, *indices),
        lambda x, value, *indices: ro.index_put(x, indices, value, accumulate=accumulate),
        lambda x, value, *indices: (added_at if accumulate else _overwritten)(x, indices, value),
        lambda x, value, *indices: x.index_put(indices, value, accumulate=accumulate),
    )


def _tile_grad(grad: NDArray[Any], shape: tuple[int, int]) -> Workload:
    def backward(grad: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(tiled, x, grad, retain_graph=True)[0]

    x = torch.zeros(shape, dtype=getattr(torch, grad.dtype.name), requires_grad=True)
    tiled = x.tile(_REPS)
    return Workload(
        "tile_grad",
        (grad,),
        lambda grad: ro.tile_grad(grad, shape, _REPS),
        lambda grad: grad.reshape(_REPS[0], shape[0], _REPS[1], shape[1]).sum((0, 2)),
        backward,
    )


def rows(shapes: Shapes, dtype: str) -> Iterator[Workload]:
    """Make the rows one at a time, as they are large. float32 has only those that sum."""
    rng = np.random.default_rng(0)
    moves_too = dtype != "float32"

    def normal(*shape: int) -> Any:
        return ro.cast(rng.standard_normal(shape, np.float32), dtype)

    matrix = normal(*shapes.matrix)
    if moves_too:
        yield cast("cast down", rng.standard_normal(shapes.matrix, np.float32), dtype)
        yield cast("cast up", matrix, "float32")
    yield _sum("sum all", matrix, None)
    yield _sum("sum axis 0", matrix, 0)
    yield _sum("sum axis 1", matrix, 1)
    yield Workload(
        "mean axis 1",
        (matrix,),
        lambda x: ro.mean(x, 1),
        lambda x: x.mean(1),
        lambda x: x.mean(1),
        lambda x: x.sum(1),
        shapes.matrix[1],
    )

    count, width = shapes.table
    table, grad = normal(count, width), normal(shapes.ids, width)
    frequencies = 1 / (1 + rng.permutation(count))
    zipf = rng.choice(count, shapes.ids, p=frequencies / frequencies.sum())
    if moves_too:
        yield Workload(
            "embedding",
            (zipf, table),
            ro.embedding,
            lambda ids, w: w[ids],
            lambda ids, w: torch.embedding(w, ids),
        )
    yield _embedding_grad("Zipf", grad, zipf, count)
    yield _embedding_grad("uniform", grad, rng.integers(count, size=shapes.ids), count)
    yield _embedding_grad("sorted", grad, np.sort(zipf), count)
    yield _embedding_grad("all equal", grad, np.full(shapes.ids, count // 2), count)
    yield _index_put("index_put, add rows", table, grad, [zipf], True)

    grid, values = normal(*shapes.grid), normal(shapes.points)
    points = [rng.integers(extent, size=shapes.points) for extent in shapes.grid]
    yield _index_put("index_put, add points", grid, values, points, True)
    if moves_too:
        yield _index_put("index_put, set points", grid, values, points, False)

    yield Workload(
        "segment_sum",
        (
            normal(shapes.segment_rows, _SEGMENT_WIDTH),
            rng.integers(shapes.segments, size=shapes.segment_rows),
        ),
        lambda data, ids: ro.segment_sum(data, ids, shapes.segments),
        lambda data, ids: summed_by_id(data, ids, shapes.segments),
        lambda data, ids: data.new_zeros(shapes.segments, _SEGMENT_WIDTH).index_add_(0, ids, data),
    )
    if moves_too:
        yield Workload(
            "tile",
            (normal(*shapes.tile),),
            lambda x: ro.tile(x, _REPS),
            lambda x: np.tile(x, _REPS),
            lambda x: x.tile(_REPS),
        )
    yield _tile_grad(normal(_REPS[0] * shapes.tile[0], _REPS[1] * shapes.tile[1]), shapes.tile)
