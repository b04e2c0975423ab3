"""Keeping the PyTorch calls that a primitive makes to itself."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from roundonce._arrays import torch as frontend

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def shielded(primitive: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """No block takes, refuses or counts those calls, and running out of memory in one is a `MemoryError`."""

    @functools.wraps(primitive)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            result: Result = frontend.unseen(primitive, *args, **keywords)
        except torch.OutOfMemoryError as error:
            raise MemoryError("the device has too little memory for this call's working arrays") from error
        return result

    return call
