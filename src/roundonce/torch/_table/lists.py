"""The `foreach` operators, as loops over the plain ones. So an optimiser's two forms give the same bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundonce._modes.lowering import Lowering
from roundonce.torch._dispatcher import REPRODUCIBLE, Proceed, seen_by
from roundonce.torch._table.routing import without_autocast

PREFIX = "_foreach_"
_OTHER_NAMES = {
    "maximum": "clamp_min",
    "minimum": "clamp_max",
    "maximum_": "clamp_min_",
    "minimum_": "clamp_max_",
}


def _with_value(name: str) -> Callable[..., Tensor]:
    return lambda x, a, b, value=1: getattr(x, name)(a, b, value=value)


def _plain(name: str) -> Callable[..., Any] | None:
    if name.startswith("addc"):
        return _with_value(name)
    if name == "norm":
        return lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype)
    name = _OTHER_NAMES.get(name, name)
    return getattr(Tensor if name.endswith("_") else torch, name, None)


def looping(packet: str) -> Lowering | None:
    name = packet.removeprefix(PREFIX)
    if (plain := _plain(name)) is None:
        return None

    @without_autocast
    def loop(first: Tensor, columns: list[list[Any]], keywords: dict[str, Any]) -> list[Any]:
        return [seen_by(REPRODUCIBLE, plain, *row, **keywords) for row in zip(*columns, strict=True)]

    def lowering(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        if name.startswith("addc") and isinstance(args[-1], Tensor):  # one number for each tensor
            args = (*args[:-1], args[-1].tolist())
        count, *others = {len(each) for each in args if isinstance(each, list)}
        if others or not count:
            return proceed(*args, **keywords)  # which says what is wrong
        columns = [each if isinstance(each, list) else [each] * count for each in args]
        tensors = next(each for each in args if isinstance(each, list) and isinstance(each[0], Tensor))
        results = loop(tensors[0], columns, keywords)
        return None if name.endswith("_") else results

    return lowering
