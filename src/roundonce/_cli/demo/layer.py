"""The demo's model, as a chain of steps that each feed the next.

It adds word vectors to position vectors, except where a word is masked out, averages each window of
words, puts the averages through a linear layer, and sums the results.
"""

from collections.abc import Generator

import numpy as np

import roundonce as ro
from roundonce._cli import workloads
from roundonce._cli.demo.words import Text
from roundonce._cli.workload import Workload
from roundonce._core.shape_dtype import Array

WIDTH = 128
WINDOW = 16
_MASKED_SHARE = 0.15


def steps(text: Text, dtype: str) -> Generator[Workload, Array, None]:
    """Yield each step, and be sent our result of it."""
    rng = np.random.default_rng(0)
    rows, window = len(text.vocabulary), min(WINDOW, len(text.ids))
    windows = len(text.ids) // window
    shape, reps = (windows, window, WIDTH), (windows, 1, 1)
    kept = rng.random((windows, window)) >= _MASKED_SHARE
    ids = text.ids[: kept.size].reshape(kept.shape)[kept]

    def random(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    table = yield workloads.cast(random(rows, WIDTH), dtype)
    vectors = yield workloads.embedding(ids, table)
    positions = yield workloads.tile(ro.cast(random(window, WIDTH), dtype), reps)
    hidden = yield workloads.index_put(positions, [kept], vectors, accumulate=True)
    pooled = yield workloads.mean(hidden, 1)
    weight = ro.cast(random(WIDTH, WIDTH) / WIDTH**0.5, dtype)
    outputs = yield workloads.matmul(pooled, weight.T)._replace(operator="matmul x @ w.T")
    yield workloads.sum(outputs, 0)

    outputs_grad = yield Workload(
        "sum_grad",
        (ro.cast(random(WIDTH), dtype),),
        lambda grad: ro.sum_grad(grad, outputs.shape, 0),
        {
            "numpy": lambda _, grad: np.broadcast_to(grad, outputs.shape).copy(),
            "torch": lambda _, grad: grad.expand(outputs.shape).contiguous(),
        },
    )
    pooled_grad = yield workloads.matmul(outputs_grad, weight)._replace(operator="matmul grad @ w")
    yield workloads.matmul(outputs_grad.T, pooled)._replace(operator="matmul grad.T @ x")
    hidden_grad = yield Workload(
        "mean_grad",
        (pooled_grad,),
        lambda grad: ro.mean_grad(grad, shape, 1),
        {
            "numpy": lambda _, grad: np.broadcast_to(grad[:, None] / grad.dtype.type(window), shape).copy(),
            "torch": lambda _, grad: grad[:, None].expand(shape) / window,
        },
    )
    vectors_grad = yield Workload(
        "index_put_grad",
        (hidden_grad, kept),
        lambda grad, mask: ro.index_put_grad(grad, (mask,), vectors.shape, accumulate=True, wrt=("value",))[
            1
        ],
        dict.fromkeys(("numpy", "torch"), lambda _, grad, mask: grad[mask]),
    )
    yield workloads.tile_grad(hidden_grad, reps)
    table_grad = yield workloads.embedding_grad(vectors_grad, ids, rows)
    yield workloads.cast(table_grad, "float32")._replace(operator="cast back")
