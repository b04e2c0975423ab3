"""Choices that PyTorch makes in Python, by device or by release. In the block there is one everywhere."""

import contextlib
from collections.abc import Iterator

from roundonce.torch._reproducible.truncating import truncating_our_way


@contextlib.contextmanager
def one_choice_everywhere() -> Iterator[None]:
    with truncating_our_way():
        yield
