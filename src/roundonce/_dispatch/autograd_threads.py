"""Carrying `use` to autograd's own threads, where a GPU's backward pass runs.

PyTorch gives those threads a copy of the thread state in which the pass was started. So from this module's
import on, each `use` block leaves its settings there too.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from roundonce._arrays import torch_private
from roundonce._dispatch.settings import DEFAULTS, applying, current_settings, observers

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

SETTINGS_KEY = "roundonce.settings"


def _publish() -> None:
    if not torch.compiler.is_dynamo_compiling():
        settings = current_settings()
        torch_private.stash(SETTINGS_KEY, None if settings is DEFAULTS else settings)


def inheriting(
    function: Callable[Arguments, Result], *args: Arguments.args, **keywords: Arguments.kwargs
) -> Result:
    """Call a function under this thread's settings or, if it has none, those of its backward pass."""
    if current_settings() is DEFAULTS and (settings := torch_private.stashed(SETTINGS_KEY)):
        with applying(settings):
            return function(*args, **keywords)
    return function(*args, **keywords)


if torch_private.has(*torch_private.FOR_THREAD_STATE):
    observers.append(_publish)
    _publish()  # the import may be inside a block
