"""How the chip report names PyTorch's calls."""

import functools
import re

from roundonce.torch import _operators

COPIES = ("aten::copy_", "aten::_to_copy")  # casts, if the types differ


def call(name: str) -> str:
    """Return one name for an operator's overloads and its in-place form."""
    return re.sub("(?<!_)_$", "", _operators.label(name))


@functools.cache
def gradient(node: str) -> str:
    """Name a node of the autograd graph as Paddle would: MulBackward0 is mul_grad."""
    forward = re.sub(r"Backwards?\d*$", "", node.rpartition("::")[2])
    return f"{re.sub('(?<=[a-z0-9])(?=[A-Z])', '_', forward).lower().removesuffix('_grad')}_grad"
