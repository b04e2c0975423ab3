"""Paddle's own functions, with their signatures and exact results. Every submodule is private."""

from roundonce.paddle.lookups import Embedding, embedding
from roundonce.paddle.moves import cast, index_put, index_put_, tile
from roundonce.paddle.reductions import mean, sum

__all__ = ["Embedding", "cast", "embedding", "index_put", "index_put_", "mean", "sum", "tile"]
