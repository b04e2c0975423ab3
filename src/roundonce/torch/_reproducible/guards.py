"""What every kernel's call meets first, be it ours or PyTorch's: the machine, overlaps and hidden casts."""

from typing import Any

from roundonce._arrays.torch_private import has_kernel
from roundonce.torch._dispatcher import Override, Proceed
from roundonce.torch._operators import written
from roundonce.torch._reproducible.machines import on_known_machines
from roundonce.torch._reproducible.overlaps import reading_first
from roundonce.torch._table import casts, entry_of, spellings
from roundonce.torch._table.entries import Stock

_CASTING: dict[str, Override] = {
    **dict.fromkeys(["copy_", "fill_.Tensor"], casts.copying),
    **dict.fromkeys(["cat", "_stack"], casts.joining),
}
_WIDENING = "aten::_local_scalar_dense"  # to a Python float, which a flushing thread would make 0
_READING_NO_NUMBER = ("aten::zero_", "aten::neg")


def _proceeding(proceed: Proceed, /, *args: Any, **keywords: Any) -> Any:
    return proceed(*args, **keywords)


def _with_casts_pinned(name: str, override: Override) -> Override:
    if spellings(name)[2] in ("sum", "cumsum"):
        return casts.with_whole_terms(override)
    if Stock.NARROWS in entry_of(name).stock:
        override = casts.with_settled_operands(name, override)
    return casts.with_result_rounded_once(name, override)


def guarded(name: str, override: Override | None) -> Override | None:
    """None stands for PyTorch's own kernel. One that is written in other operators is guarded in those."""
    stock, casting = entry_of(name).stock, next(filter(None, map(_CASTING.get, spellings(name))), None)
    if not (override or casting or name == _WIDENING):
        only_moves = Stock.ROUNDS_NOTHING in stock and Stock.NARROWS not in stock and not written(name)
        is_spelled_out = not (has_kernel(name, "CPU") or has_kernel(name, "CUDA"))
        if only_moves or is_spelled_out or Stock.COMPUTES_NOTHING in stock or name in _READING_NO_NUMBER:
            return None
    override = casting or _with_casts_pinned(name, override or _proceeding)
    return on_known_machines(name, reading_first(name, override, Stock.FILLS in stock))
