"""What every kernel's call meets first, be it ours or PyTorch's: the machine, overlaps and hidden casts."""

from collections.abc import Callable
from typing import Any

from roundonce._arrays.torch_private import INDEX_PUT_KERNEL, has_kernel
from roundonce.torch._dispatcher import StandIn
from roundonce.torch._reproducible import allowed, casts, ordering
from roundonce.torch._reproducible.machines import on_known_machines
from roundonce.torch._reproducible.names import entry, is_among
from roundonce.torch._reproducible.overlaps import reading_first

_CASTING: dict[str, StandIn] = {
    **dict.fromkeys(["copy_", "fill_.Tensor"], casts.copying),
    **dict.fromkeys(["cat", "_stack"], casts.joining),
}
_NARROWING = allowed.FILLS | allowed.EXACT | {*ordering.EXTREMES, "copysign", "threshold", "where"}
_NARROWING |= {INDEX_PUT_KERNEL}


def _proceeding(proceed: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    return proceed(*args, **keywords)


def _with_casts_pinned(name: str, stand_in: StandIn) -> StandIn:
    if is_among(("sum", "cumsum"), name):
        return casts.with_whole_terms(stand_in)
    if is_among(_NARROWING, name):
        stand_in = casts.with_settled_operands(name, stand_in)
    return casts.with_result_rounded_once(name, stand_in)


def guarded(name: str, stand_in: StandIn | None) -> StandIn | None:
    """None stands for PyTorch's own kernel. One that is written in other operators is guarded in those."""
    casting = entry(_CASTING, name)
    if not (stand_in or casting) and (
        is_among(allowed.BOOKKEEPING, name) or not (has_kernel(name, "CPU") or has_kernel(name, "CUDA"))
    ):
        return None
    stand_in = casting or _with_casts_pinned(name, stand_in or _proceeding)
    return on_known_machines(name, reading_first(name, stand_in, is_among(allowed.FILLS, name)))
