"""The short path for a call that repeats an earlier one in all but its arrays' contents.

Checking and planning take far longer than a small call's kernels, and depend only on layouts, types and
settings. So the CPU back end's launches are recorded the second time that they are needed, and replayed.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from roundonce import registry, threads
from roundonce.frontends import PLAIN_ARRAYS
from roundonce.profiles import raw_blocklist

Arguments = ParamSpec("Arguments")

_MOST_PATTERNS = 512
_SEEN_ONCE, _NOT_REPLAYABLE = object(), object()


class _Shortcut(NamedTuple):
    allocate: Callable[[], tuple[Any, int]]
    replay: Callable[[list[int]], bool]


shortcuts: dict[tuple[Any, ...], Any] = {}


class _NoPatternError(Exception):
    pass


def _describe(values: Any, pattern: list[Any], arrays: list[Any], addresses: list[int]) -> None:
    for value in values:
        kind = type(value)
        if kind is int or kind is str or value is None:
            pattern.append(value)
        elif frontend := PLAIN_ARRAYS.get(kind):
            layout, address = frontend.identify(value)
            if not address:
                raise _NoPatternError
            pattern.append(layout)
            arrays.append(value)
            addresses.append(address)
        elif kind is tuple and len(value) <= 64:
            pattern.append((kind, len(value)))
            _describe(value, pattern, arrays, addresses)
        elif kind is bool or isinstance(value, type | np.dtype) or kind.__name__ == "dtype":
            pattern.append((kind, value))
        elif kind.__name__ == "Size":  # a tensor's shape
            _describe([tuple(value)], pattern, arrays, addresses)
        else:
            raise _NoPatternError


def _record(call: Callable[[], Any], arrays: list[Any]) -> tuple[Any, object]:
    """Return the call's result, and a shortcut for it if there can be one."""
    from roundonce.backends.cpu import launch, recording

    try:
        operands = [PLAIN_ARRAYS[type(each)].view(each, "an operand") for each in arrays]
    except TypeError:  # an array that stands for a shape or a flag may be of any type
        return call(), _NOT_REPLAYABLE
    recorder = recording.current.recorder = recording.Recorder(operands)
    try:
        result = call()
    finally:
        recording.current.recorder = None
    frontend = PLAIN_ARRAYS[type(result)]
    view = frontend.view(result, "the result")
    program = recorder.finish(view)
    if program is None:
        return result, _NOT_REPLAYABLE
    return result, _Shortcut(frontend.allocator(view), functools.partial(launch.replay, program))


def repeatable(operator: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """Give the short path to an operator that returns one array."""

    @functools.wraps(operator)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        settings = registry.thread_state.settings
        if keywords.get("out") is not None or settings.backend not in (None, "cpu"):
            return operator(*args, **keywords)
        pattern, addresses = [operator, settings, raw_blocklist(), threads.count, len(args), *keywords], [0]
        arrays: list[Any] = []
        try:
            _describe((*args, *keywords.values()), pattern, arrays, addresses)
        except (_NoPatternError, RecursionError):
            arrays.clear()
        if not arrays:
            return operator(*args, **keywords)

        key = tuple(pattern)
        shortcut: Any = shortcuts.get(key)
        if type(shortcut) is _Shortcut:
            result, addresses[0] = shortcut.allocate()
            if addresses[0] and shortcut.replay(addresses):
                return result
            del result
            shortcuts[key] = _NOT_REPLAYABLE  # its plan depends on the data
        elif shortcut is _SEEN_ONCE:
            result, shortcuts[key] = _record(functools.partial(operator, *args, **keywords), arrays)
            return result
        result = operator(*args, **keywords)
        if shortcut is None:
            if len(shortcuts) >= _MOST_PATTERNS:
                shortcuts.clear()
            shortcuts[key] = _SEEN_ONCE
        return result

    return call
