"""What the frameworks' tables hold.

A *lowering* takes the arguments of one of a framework's kernels, and gives its results by our operations.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Lowering: TypeAlias = Callable[..., Any]


class UncoveredError(ValueError):
    """We cover the operator, but not this call of it. The call may also be one that the framework refuses."""


# Lowerings and our operations raise these before they write, so the framework's kernel can still answer.
DECLINED = (IndexError, TypeError, ValueError)


@functools.cache
def parameters(lowering: Lowering) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(lowering).parameters


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise UncoveredError(complaint)
