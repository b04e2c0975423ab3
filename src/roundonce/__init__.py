"""Kernels for 16-bit machine learning: every result is the exact answer, rounded once.

The names in `__all__` are the public interface. Every submodule is private.
"""

from roundonce.errors import FallbackWarning, UnsupportedError
from roundonce.ops.cast import cast
from roundonce.ops.embedding import embedding, embedding_grad, embedding_sparse_grad
from roundonce.ops.index_put import index_put, index_put_grad
from roundonce.ops.reductions import mean, mean_grad, sum, sum_grad
from roundonce.ops.scatters import index_add, scatter_add, segment_mean, segment_sum
from roundonce.ops.tile import tile, tile_grad
from roundonce.registry import supported, use
from roundonce.threads import get_num_threads, set_num_threads

__all__ = [
    "FallbackWarning",
    "UnsupportedError",
    "cast",
    "embedding",
    "embedding_grad",
    "embedding_sparse_grad",
    "get_num_threads",
    "index_add",
    "index_put",
    "index_put_grad",
    "mean",
    "mean_grad",
    "scatter_add",
    "segment_mean",
    "segment_sum",
    "set_num_threads",
    "sum",
    "sum_grad",
    "supported",
    "tile",
    "tile_grad",
    "use",
]
