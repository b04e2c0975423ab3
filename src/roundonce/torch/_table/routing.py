"""From an operator's one lowering to an override for each overload: fresh, in place or with `out`.

A lowering takes the operator's inputs, and returns its results, or None if PyTorch's own will do on every
machine. It raises `UncoveredError` for a call that it cannot take. It may have these parameters too:

- the keyword `out`, the tensor of an in-place call, which it may fill and return;
- the keyword `like`, the caller's `out`, for its type and device;
- first of all `proceed`, PyTorch's kernel. It then gets the call as it came, and what it returns is final.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from roundonce._arrays.torch_private import tree_leaves
from roundonce._modes.lowering import DECLINED, Lowering, UncoveredError, parameters
from roundonce.errors import UnsupportedError
from roundonce.torch import _operators
from roundonce.torch._dispatcher import REPRODUCIBLE, Override, Proceed, seen_by
from roundonce.torch._table.casts import converted, is_open

# Answers a call that a lowering has declined, given the reason, PyTorch's kernel and the arguments.
Otherwise: TypeAlias = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_STRIDED = torch.strided


def composed(lowering: Lowering) -> Lowering:
    """Mark a lowering that calls covered operators. In any other, PyTorch's own kernels run."""
    return functools.update_wrapper(functools.partial(seen_by, REPRODUCIBLE, lowering), lowering)


def without_autocast(lowering: Lowering) -> Lowering:
    """Autocast has had its turn at the operator, and must not change the steps that it is written in."""

    @functools.wraps(lowering)
    def plain(x: Tensor, *args: Any, **keywords: Any) -> Any:
        if not (torch.amp.is_autocast_available(kind := x.device.type) and torch.is_autocast_enabled(kind)):
            return lowering(x, *args, **keywords)
        with torch.autocast(kind, enabled=False):
            return lowering(x, *args, **keywords)

    return plain


def functional(lowering: Lowering, args: tuple[Any, ...], keywords: Mapping[str, Any], **offered: Any) -> Any:
    """Run a lowering on a call's inputs, with those of the offered keywords that it has."""
    offered["like"], names = keywords.get("out"), parameters(lowering)
    inputs = {key: each for key, each in keywords.items() if key != "out"}
    return lowering(*args, **inputs, **{key: each for key, each in offered.items() if key in names})


def over_stock(
    results: Callable[..., Any], proceed: Proceed, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Let PyTorch check the call and lay out its results, and then write ours over them."""
    try:
        ours = results(args, keywords)  # before an input is overwritten
    except (UncoveredError, UnsupportedError):
        raise
    except (*DECLINED, RuntimeError):
        proceed(*args, **keywords)  # says what is wrong with the call, in its own words
        raise
    theirs = proceed(*args, **keywords)
    if ours is not None:
        for result, own in zip(tree_leaves(theirs), tree_leaves(ours), strict=True):
            result.data.copy_(own)
    return theirs


def _deliver(result: Tensor, out: Tensor, is_in_place: bool) -> Tensor:
    if result is not out:
        if not torch.can_cast(result.dtype, out.dtype) or (is_in_place and result.shape != out.shape):
            raise UncoveredError("the result does not fit the tensor that it is to be written to")
        cast = converted(result, out.dtype) if is_open(result.dtype, out.dtype) else result
        (out if result.shape == out.shape else out.resize_(result.shape)).copy_(cast)
    return out


def routed(name: str, lowering: Lowering, otherwise: Otherwise) -> Override:
    written, names = _operators.written(name), parameters(lowering)
    is_in_place = name.partition(".")[0].endswith("_")
    out_names = [] if is_in_place else [each for _, each in written if not each.startswith("running_")]
    takes_out, takes_like = is_in_place and "out" in names, bool(out_names) and "like" in names

    def around_stock(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        try:
            return lowering(proceed, *args, **keywords)
        except UncoveredError as error:
            reason = str(error)
        return otherwise(reason, proceed, args, keywords)

    def answer(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        for each in args:
            if isinstance(each, Tensor) and (each.layout is not _STRIDED or each.is_meta or each.is_nested):
                raise UncoveredError("a tensor is sparse or nested: make it dense")
        if is_in_place:
            result = lowering(*args, **keywords, out=args[0]) if takes_out else lowering(*args, **keywords)
            return None if result is None else _deliver(result, args[0], True)
        if not out_names:
            return lowering(*args, **keywords)
        inputs = {key: value for key, value in keywords.items() if key not in out_names}
        outs = [keywords[each] for each in out_names]
        if outs[0].is_meta:
            return None
        results = lowering(*args, **inputs, **{"like": outs[0]} if takes_like else {})
        if results is None or len(outs) == 1:
            return None if results is None else _deliver(results, outs[0], False)
        return tuple([_deliver(result, out, False) for result, out in zip(results, outs, strict=True)])

    def override(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
        try:
            result = answer(args, keywords)
        except DECLINED as error:
            reason = str(error)
        else:
            return proceed(*args, **keywords) if result is None else result
        return otherwise(reason, proceed, args, keywords)

    return around_stock if "proceed" in names else override
