"""The demo's embedding layer, as a chain of steps that each feed the next.

It adds word vectors to position vectors, except where a word is masked out, averages each window of
words, and sums the windows.
"""

from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import roundonce as ro
from roundonce.cli.words import Text
from roundonce.cli.workload import Workload, added_at, summed_by_id

WIDTH = 128
WINDOW = 16
_MASKED_SHARE = 0.15

# Yields each step, and is sent our result of it.
Steps = Generator[Workload, Any, None]


def _torch() -> Any:
    import torch

    return torch


def cast(name: str, x: NDArray[Any], dtype: str) -> Workload:
    return Workload(
        name,
        (x,),
        lambda x: ro.cast(x, dtype),
        lambda x: x.astype(dtype),
        lambda x: x.to(getattr(_torch(), dtype)),
        unrounded=lambda x: x,
    )


def steps(text: Text, dtype: str) -> Steps:
    rng = np.random.default_rng(0)
    rows, window = len(text.vocabulary), min(WINDOW, len(text.ids))
    windows = len(text.ids) // window
    shape, reps = (windows, window, WIDTH), (windows, 1, 1)
    kept = rng.random((windows, window)) >= _MASKED_SHARE
    ids = text.ids[: kept.size].reshape(kept.shape)[kept]

    def random(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    table = yield cast("cast", random(rows, WIDTH), dtype)
    vectors = yield Workload(
        "embedding",
        (ids, table),
        ro.embedding,
        lambda ids, w: w[ids],
        lambda ids, w: _torch().embedding(w, ids),
    )
    positions = yield Workload(
        "tile",
        (ro.cast(random(window, WIDTH), dtype),),
        lambda x: ro.tile(x, reps),
        lambda x: np.tile(x, reps),
        lambda x: x.tile(reps),
    )
    hidden = yield Workload(
        "index_put",
        (positions, kept, vectors),
        lambda x, mask, value: ro.index_put(x, (mask,), value, accumulate=True),
        added_at,
        lambda x, mask, value: x.index_put((mask,), value, accumulate=True),
    )
    pooled = yield Workload(
        "mean",
        (hidden,),
        lambda x: ro.mean(x, 1),
        lambda x: x.mean(1),
        lambda x: x.mean(1),
        lambda x: x.sum(1),
        window,
    )
    yield Workload("sum", (pooled,), lambda x: ro.sum(x, 0), lambda x: x.sum(0), lambda x: x.sum(0))

    pooled_grad = yield Workload(
        "sum_grad",
        (ro.cast(random(WIDTH), dtype),),
        lambda grad: ro.sum_grad(grad, pooled.shape, 0),
        lambda grad: np.broadcast_to(grad, pooled.shape).copy(),
        lambda grad: grad.expand(pooled.shape).contiguous(),
    )
    hidden_grad = yield Workload(
        "mean_grad",
        (pooled_grad,),
        lambda grad: ro.mean_grad(grad, shape, 1),
        lambda grad: np.broadcast_to(grad[:, None] / grad.dtype.type(window), shape).copy(),
        lambda grad: grad[:, None].expand(shape) / window,
        lambda grad: np.broadcast_to(grad[:, None], shape),
        window,
    )
    vectors_grad = yield Workload(
        "index_put_grad",
        (hidden_grad, kept),
        lambda grad, mask: ro.index_put_grad(grad, (mask,), vectors.shape, accumulate=True, wrt=("value",))[
            1
        ],
        lambda grad, mask: grad[mask],
        lambda grad, mask: grad[mask],
    )
    yield Workload(
        "tile_grad",
        (hidden_grad,),
        lambda grad: ro.tile_grad(grad, shape[1:], reps),
        lambda grad: grad.sum(0),
        lambda grad: grad.sum(0),
    )
    table_grad = yield Workload(
        "embedding_grad",
        (vectors_grad, ids),
        lambda grad, ids: ro.embedding_grad(grad, ids, rows),
        lambda grad, ids: summed_by_id(grad, ids, rows),
        lambda grad, ids: _torch().ops.aten.embedding_dense_backward(grad, ids, rows, -1, False),
    )
    yield cast("cast back", table_grad, "float32")
