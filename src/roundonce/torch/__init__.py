"""Exact gradients in PyTorch models that were written without roundonce. Every submodule is private."""

from roundonce.torch.embedding import Embedding, convert
from roundonce.torch.overrides import patch, watch

__all__ = ["Embedding", "convert", "patch", "watch"]
