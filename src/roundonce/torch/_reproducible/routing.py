"""From one function for a family of operators to a stand-in for each overload: fresh, in place or with `out`.

The function takes the operator's inputs, and returns its results, or None if PyTorch's own will do. If it has
a keyword `out`, that is the tensor of an in-place call, which it may fill and return. If it has a keyword
`like`, that is the caller's `out`, for its type and device.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundonce._arrays.torch_private import tree_map_only
from roundonce.torch import _operators
from roundonce.torch._dispatcher import REPRODUCIBLE, StandIn, seen_by
from roundonce.torch._reproducible.casts import converted, is_open
from roundonce.torch._reproducible.refusing import UncoveredError, refuse, tensors_in

Function = Callable[..., Any]

_STRIDED = torch.strided
# Our operators raise these before they write.
_REFUSALS = (IndexError, TypeError, ValueError)


def composed(function: Function) -> Function:
    """Mark a function that is written in covered operators. In any other, PyTorch's own kernels run."""
    return functools.update_wrapper(functools.partial(seen_by, REPRODUCIBLE, function), function)


def without_autocast(function: Function) -> Function:
    """Autocast has had its turn at the operator, and must not change the steps that it is written in."""

    @functools.wraps(function)
    def plain(x: Tensor, *args: Any, **keywords: Any) -> Any:
        if not (torch.amp.is_autocast_available(kind := x.device.type) and torch.is_autocast_enabled(kind)):
            return function(x, *args, **keywords)
        with torch.autocast(kind, enabled=False):
            return function(x, *args, **keywords)

    return plain


def _deliver(result: Tensor, out: Tensor, is_in_place: bool) -> Tensor:
    if result is not out:
        if not torch.can_cast(result.dtype, out.dtype) or (is_in_place and result.shape != out.shape):
            raise UncoveredError("the result does not fit the tensor that it is to be written to")
        cast = converted(result, out.dtype) if is_open(result.dtype, out.dtype) else result
        (out if result.shape == out.shape else out.resize_(result.shape)).copy_(cast)
    return out


def _uncovered(name: str, reason: str, proceed: Function, args: Any, keywords: dict[str, Any]) -> Any:
    """Let PyTorch say first what is wrong with a bad call. It does so on copies, since we may yet refuse."""
    tensors = tensors_in(args, keywords)
    if any(each.is_meta for each in tensors):
        return proceed(*args, **keywords)
    if not _operators.written(name):
        result = proceed(*args, **keywords)
        refuse(name, tensors, reason)
        return result
    with torch.random.fork_rng([]):
        spare_args, spare_keywords = tree_map_only(Tensor, torch.clone, (args, keywords))
        proceed(*spare_args, **spare_keywords)
    refuse(name, tensors, reason)
    return proceed(*args, **keywords)


def routed(name: str, function: Function) -> StandIn:
    written, parameters = _operators.written(name), inspect.signature(function).parameters
    is_in_place = name.partition(".")[0].endswith("_")
    out_names = [] if is_in_place else [each for _, each in written]
    takes_out, takes_like = is_in_place and "out" in parameters, bool(out_names) and "like" in parameters

    def answer(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        for each in args:
            if isinstance(each, Tensor) and (each.layout is not _STRIDED or each.is_meta or each.is_nested):
                raise UncoveredError("a tensor is sparse or nested")
        if is_in_place:
            result = function(*args, **keywords, out=args[0]) if takes_out else function(*args, **keywords)
            return None if result is None else _deliver(result, args[0], True)
        if not out_names:
            return function(*args, **keywords)
        inputs = {key: value for key, value in keywords.items() if key not in out_names}
        outs = [keywords[each] for each in out_names]
        if outs[0].is_meta:
            return None
        results = function(*args, **inputs, **{"like": outs[0]} if takes_like else {})
        if results is None or len(outs) == 1:
            return None if results is None else _deliver(results, outs[0], False)
        return tuple([_deliver(result, out, False) for result, out in zip(results, outs, strict=True)])

    def stand_in(proceed: Function, /, *args: Any, **keywords: Any) -> Any:
        try:
            result = answer(args, keywords)
        except _REFUSALS as error:
            reason = str(error)
        else:
            return proceed(*args, **keywords) if result is None else result
        return _uncovered(name, reason, proceed, args, keywords)

    return stand_in
