"""Exact gradients in PyTorch models that were written without roundonce. Every submodule is private."""

from roundonce.torch.overrides import patch, watch

__all__ = ["patch", "watch"]
