"""The benchmark's rows. A row's name begins with its operator's."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from roundonce._cli import workloads as spell
from roundonce._cli.bench.data import Data
from roundonce._cli.demo import words
from roundonce._cli.workload import Workload

Row: TypeAlias = Callable[[Data], Workload]

_REPS = (16, 4)
_TOKENS, _HEAD_WIDTH = 128, 64


def _zipf(data: Data) -> np.ndarray:
    return data.zipf(data.shapes.table[0], data.shapes.ids)


def _table_grad(data: Data, ids: np.ndarray, rows: int = 0) -> Workload:
    return spell.embedding_grad(data.terms(len(ids), data.shapes.table[1]), ids, rows or data.shapes.table[0])


def _points(data: Data, accumulate: bool) -> Workload:
    grid, count = data.shapes.grid, data.shapes.points
    indices = [data.uniform(extent, count, axis) for axis, extent in enumerate(grid)]
    return spell.index_put(data.normal(*grid, draw=1), indices, data.terms(count), accumulate)


def _segments(data: Data, width: int) -> Workload:
    count, segments = data.shapes.segment_rows, data.shapes.segments
    return spell.segment_sum(data.terms(count, width), data.uniform(segments, count), segments)


MAIN_ROWS: dict[str, Row] = {
    "cast down": lambda data: spell.cast(data.single(*data.shapes.matrix), data.dtype),
    "cast up": lambda data: spell.cast(data.normal(*data.shapes.matrix), "float32"),
    "sum all": lambda data: spell.sum(data.terms(*data.shapes.matrix), None),
    "sum axis 0": lambda data: spell.sum(data.terms(*data.shapes.matrix), 0),
    "sum axis 1": lambda data: spell.sum(data.terms(*data.shapes.matrix), 1),
    "mean axis 1": lambda data: spell.mean(data.terms(*data.shapes.matrix), 1),
    "embedding": lambda data: spell.embedding(_zipf(data), data.normal(*data.shapes.table)),
    "embedding_grad Zipf": lambda data: _table_grad(data, _zipf(data)),
    "embedding_grad uniform": lambda data: _table_grad(
        data, data.uniform(data.shapes.table[0], data.shapes.ids)
    ),
    "embedding_grad sorted": lambda data: _table_grad(data, np.sort(_zipf(data))),
    "embedding_grad equal": lambda data: _table_grad(
        data, np.full(data.shapes.ids, data.shapes.table[0] // 2)
    ),
    "index_put add rows": lambda data: spell.index_put(
        data.normal(*data.shapes.table),
        [_zipf(data)],
        data.terms(data.shapes.ids, data.shapes.table[1]),
        True,
    ),
    "index_put add points": lambda data: _points(data, accumulate=True),
    "index_put set points": lambda data: _points(data, accumulate=False),
    "segment_sum": lambda data: _segments(data, 64),
    "tile": lambda data: spell.tile(data.normal(*data.shapes.tile), _REPS),
    "tile_grad": lambda data: spell.tile_grad(
        data.terms(*np.multiply(_REPS, data.shapes.tile).tolist()), _REPS
    ),
}
MOVING_ROWS = {"cast down", "cast up", "embedding", "index_put set points", "tile"}  # the others sum


def _odd(data: Data) -> tuple[int, int]:
    return data.shapes.matrix[0] - 1, data.shapes.matrix[1] - 3


def _split(data: Data, *last: int) -> np.ndarray:
    """Return about a matrix's worth of values, in a shape that ends as given."""
    return data.normal(int(np.prod(data.shapes.matrix) // np.prod(last)), *last)


def _narrow_lookup(data: Data, width: int) -> Workload:
    shapes = data.shapes
    return spell.embedding(
        data.uniform(shapes.segments, shapes.segment_rows), data.normal(shapes.segments, width)
    )


def _segments_with(data: Data, ids: np.ndarray) -> Workload:
    return spell.segment_sum(data.normal(len(ids), 8), ids, data.shapes.segments)


# Shapes that users have and the main rows do not.
OTHER_ROWS: dict[str, Row] = {
    "cast odd": lambda data: spell.cast(data.single(*_odd(data)), data.dtype),
    "cast transposed": lambda data: spell.cast(data.single(*data.shapes.matrix).T, data.dtype),
    "sum odd, axis 0": lambda data: spell.sum(data.normal(*_odd(data)), 0),
    "sum odd, axis 1": lambda data: spell.sum(data.normal(*_odd(data)), 1),
    "sum transposed": lambda data: spell.sum(data.normal(*data.shapes.matrix).T, 0),
    "sum last axis of 3": lambda data: spell.sum(_split(data, 3), 1),
    "sum first axis of 3": lambda data: spell.sum(_split(data, 3).reshape(3, -1), 0),
    "sum middle axis": lambda data: spell.sum(_split(data, 32, 96), 1),
    "embedding width 1": lambda data: _narrow_lookup(data, 1),
    "embedding width 8": lambda data: _narrow_lookup(data, 8),
    "embedding_grad odd": lambda data: spell.embedding_grad(
        data.normal(data.shapes.ids, data.shapes.table[1] - 1), _zipf(data), data.shapes.table[0]
    ),
    "embedding_grad 2 rows": lambda data: _table_grad(data, data.uniform(2, data.shapes.ids), 2),
    "embedding_grad 99% zero": lambda data: spell.embedding_grad(
        data.mostly_zero(data.shapes.ids, data.shapes.table[1]), _zipf(data), data.shapes.table[0]
    ),
    "segment_sum width 1": lambda data: _segments(data, 1),
    "segment_sum width 8": lambda data: _segments(data, 8),
    "segment_sum sorted": lambda data: _segments_with(
        data, np.sort(data.uniform(data.shapes.segments, data.shapes.segment_rows))
    ),
    "segment_sum equal": lambda data: _segments_with(data, np.ones(data.shapes.segment_rows, np.int64)),
    "tile transposed": lambda data: spell.tile(data.normal(*data.shapes.tile).T, _REPS),
}


def _probabilities(data: Data) -> Workload:
    return spell.sum(data.probabilities(data.single(*data.shapes.matrix)), 1)


def _on_text(data: Data) -> Workload:
    return _table_grad(data, words.read(None).ids[: data.shapes.ids] % data.shapes.table[0])


def _log_normal_points(data: Data) -> Workload:
    x, _, *indices = _points(data, accumulate=True).inputs
    return spell.index_put(x, indices, data.log_normal(data.shapes.points), accumulate=True)


def _log_normal_segments(data: Data) -> Workload:
    count, segments = data.shapes.segment_rows, data.shapes.segments
    return spell.segment_sum(data.log_normal(count, 8), data.uniform(segments, count), segments)


# Values that users have and the main rows do not, each with its type.
DATA_ROWS: dict[str, tuple[str, Row]] = {
    "sum probabilities": ("bfloat16", _probabilities),
    "sum masked by -inf": (
        "bfloat16",
        lambda data: spell.sum(data.of_type(data.masked(*data.shapes.matrix)), 1),
    ),
    "embedding_grad text": ("bfloat16", _on_text),
    "sum float32 probabilities": ("float32", _probabilities),
    "sum log-normal, axis 0": ("float32", lambda data: spell.sum(data.log_normal(*data.shapes.matrix), 0)),
    "index_put log-normal points": ("float32", _log_normal_points),
    "segment_sum log-normal": ("float32", _log_normal_segments),
}


def _to_float8(float8: str, data: Data) -> Workload:
    return spell.cast(data.normal(*data.shapes.matrix), float8)


def _from_float8(float8: str, data: Data) -> Workload:
    return spell.cast(Data(data.shapes, float8).normal(*data.shapes.matrix), data.dtype)


FLOAT8_ROWS: dict[str, Row] = {
    f"cast {way} {float8}": functools.partial(build, float8)
    for way, build in (("to", _to_float8), ("from", _from_float8))
    for float8 in ("float8_e4m3fn", "float8_e5m2")
}


def _linear(rows: int, layout: str, data: Data) -> Workload:
    outputs, inputs = data.shapes.matrix if rows == 1 else data.shapes.layer
    if rows > 128:  # stock PyTorch would take many seconds a call
        outputs = inputs
    x, grad = data.normal(rows, inputs, draw=1), data.normal(rows, outputs, draw=2)
    w = data.normal(outputs, inputs)
    return spell.matmul(*{"x @ w.T": (x, w.T), "grad @ w": (grad, w), "grad.T @ x": (grad.T, x)}[layout])


def _heads(data: Data, draw: int) -> np.ndarray:
    return data.normal(data.shapes.heads, _TOKENS, _HEAD_WIDTH, draw=draw)


def row_count(rows: int) -> str:
    return f"{rows} row{'s' * (rows > 1)}"


PRODUCT_ROWS: dict[str, Row] = {
    f"matmul {row_count(rows)}, {layout}": functools.partial(_linear, rows, layout)
    for rows in (1, 8, 128, 2048)
    for layout in ("x @ w.T", "grad @ w", "grad.T @ x")
} | {
    "matmul attention, q @ k.T": lambda data: spell.matmul(_heads(data, 0), _heads(data, 1).mT),
    "matmul attention, p @ v": lambda data: spell.matmul(
        data.probabilities(data.masked(data.shapes.heads, _TOKENS, _TOKENS)), _heads(data, 1)
    ),
    "vecdot": lambda data: spell.vecdot(*np.split(data.normal(*data.shapes.matrix), 2)),
}

ROWS = (
    MAIN_ROWS | OTHER_ROWS | FLOAT8_ROWS | PRODUCT_ROWS | {name: row for name, (_, row) in DATA_ROWS.items()}
)
OPERATORS = sorted({name.split()[0] for name in ROWS})
